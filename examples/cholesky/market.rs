//! Reads a real, square matrix from the Matrix Market format.

use std::io::Read;

use overlane::BoxError;

use crate::input;
use crate::square::Square;

pub fn read(bytes: impl Read) -> Result<Square, BoxError> {
    let mut lines = input::lines(bytes);
    let (_, banner) = lines.next().transpose()?.unwrap_or_default();
    let (is_sparse, is_mirrored) = form(&banner)?;
    let is_comment = |line: &str| matches!(line.trim_start().chars().next(), None | Some('%'));
    let mut lines = lines.filter(|line| !line.as_ref().is_ok_and(|(_, line)| is_comment(line)));
    let mut numbers = |count: usize| -> Result<(usize, Vec<f64>), BoxError> {
        let (at, line) = lines.next().ok_or("it ends early")??;
        // Fortran writes a D for the exponent.
        let number = |word: &str| word.replace(['d', 'D'], "e").parse().ok();
        match line.split_whitespace().map(number).collect::<Option<Vec<_>>>() {
            Some(found) if found.len() == count => Ok((at, found)),
            _ => Err(format!("line {at} must have {count} numbers").into()),
        }
    };
    let (at, sizes) = numbers(2 + usize::from(is_sparse))?;
    if !sizes.iter().all(|&size| size >= 0.0 && size.fract() == 0.0) {
        return Err(format!("line {at} must have the sizes, as whole numbers").into());
    }
    let mut matrix = Square::zeros(&[sizes[0] as u64, sizes[1] as u64])?;
    let n = matrix.n;
    let mut add = |i: usize, j: usize, value| {
        matrix[(i, j)] += value;
        if is_mirrored && i != j {
            matrix[(j, i)] += value;
        }
    };
    if is_sparse {
        for _ in 0..sizes[2] as u64 {
            let (at, entry) = numbers(3)?;
            let index = |it: f64| {
                (it.fract() == 0.0 && (1.0..=n as f64).contains(&it)).then(|| it as usize - 1)
            };
            let (i, j) = index(entry[0])
                .zip(index(entry[1]))
                .ok_or_else(|| format!("line {at} is outside the matrix"))?;
            add(i, j, entry[2]);
        }
    } else {
        for (i, j) in (0..n).flat_map(|j| (if is_mirrored { j } else { 0 }..n).map(move |i| (i, j)))
        {
            add(i, j, numbers(1)?.1[0]);
        }
    }
    match lines.next().transpose()? {
        Some((at, _)) => Err(format!("line {at} is past the last entry").into()),
        None => Ok(matrix),
    }
}

/// Whether entries come with their places, and whether only one triangle is given.
fn form(banner: &str) -> Result<(bool, bool), String> {
    match Vec::from_iter(banner.to_lowercase().split_whitespace())[..] {
        [
            "%%matrixmarket",
            "matrix",
            form @ ("coordinate" | "array"),
            "real" | "double" | "integer",
            kind @ ("general" | "symmetric"),
        ] => Ok((form == "coordinate", kind == "symmetric")),
        ["%%matrixmarket", ..] => Err(format!(
            "line 1 is {banner:?}; it must end with real or integer, and then general or symmetric"
        )),
        _ => Err(format!(
            "it is neither .npy nor Matrix Market, as it starts with {:?}; if it is an archive (.npz, .tar), unpack it",
            String::from_iter(banner.chars().take(16))
        )),
    }
}
