//! Where the matrix comes from: a Matrix Market file, a `.npy` file, or a formula.

use std::path::Path;

use overlane::BoxError;

/// A dense matrix of this many rows takes 128 GiB.
pub const MOST_ROWS: usize = 1 << 17;

/// A symmetric matrix.
pub struct Symmetric {
    pub n: usize,
    /// Column after column. A made matrix has none.
    elements: Option<Vec<f64>>,
}

impl Symmetric {
    /// Its diagonal outweighs the rest, so it is positive definite.
    pub fn made(n: usize) -> Self {
        Self { n, elements: None }
    }

    pub fn get(&self, i: usize, j: usize) -> f64 {
        match &self.elements {
            Some(elements) => elements[j * self.n + i],
            None if i == j => self.n as f64,
            None => ((i + 1) * (j + 1) % 1021) as f64 / 1021.0 - 0.5,
        }
    }

    pub fn read(path: &Path) -> Result<Self, BoxError> {
        let bytes = std::fs::read(path)?;
        let (n, elements) = match bytes.starts_with(b"\x93NUMPY") {
            true => numpy(&bytes)?,
            // A byte-order mark overrides the encoding.
            false => matrix_market(&encoding_rs::UTF_8.decode(&bytes).0)?,
        };
        let matrix = Self { n, elements: Some(elements) };
        for (i, j) in (0..n).flat_map(|j| (j..n).map(move |i| (i, j))) {
            let (below, above) = (matrix.get(i, j), matrix.get(j, i));
            if !(below.is_finite() && above.is_finite()) {
                return Err(
                    format!("row {}, column {} is not a finite number", i + 1, j + 1).into()
                );
            } else if (below - above).abs()
                > 1e-6 * matrix.get(i, i).abs().sqrt() * matrix.get(j, j).abs().sqrt()
            {
                return Err(format!(
                    "it is not symmetric: row {}, column {} is {below}, against {above}",
                    i + 1,
                    j + 1
                )
                .into());
            }
        }
        Ok(matrix)
    }
}

fn side(shape: &[u64]) -> Result<usize, BoxError> {
    match *shape {
        [rows, columns] if rows == columns && (1..=MOST_ROWS as u64).contains(&rows) => {
            Ok(rows as usize)
        }
        _ => {
            Err(format!("its shape is {shape:?}; it must be square, with 1 to {MOST_ROWS} rows")
                .into())
        }
    }
}

/// Either order gives the same elements, as the matrix is symmetric.
fn numpy(bytes: &[u8]) -> Result<(usize, Vec<f64>), BoxError> {
    let file = || npyz::NpyFile::new(bytes);
    let n = side(file()?.shape())?;
    if bytes.len() < 4 * n * n {
        return Err(format!("it is too short for {n} × {n} elements").into());
    }
    let elements = match (file()?.try_data::<f64>(), file()?.try_data::<f32>()) {
        (Ok(wide), _) => wide.collect::<Result<_, _>>()?,
        (_, Ok(narrow)) => narrow.map(|it| it.map(f64::from)).collect::<Result<_, _>>()?,
        _ => return Err("its elements must be float64 or float32".into()),
    };
    Ok((n, elements))
}

fn matrix_market(text: &str) -> Result<(usize, Vec<f64>), BoxError> {
    let header = text.lines().next().unwrap_or_default().to_lowercase();
    let (is_sparse, is_mirrored) = match Vec::from_iter(header.split_whitespace())[..] {
        [
            "%%matrixmarket",
            "matrix",
            form @ ("coordinate" | "array"),
            "real" | "double" | "integer",
            kind @ ("general" | "symmetric"),
        ] => (form == "coordinate", kind == "symmetric"),
        _ => {
            return Err(
                "it is neither .npy nor a real, general or symmetric Matrix Market matrix".into()
            );
        }
    };
    let mut lines = (1..)
        .zip(text.lines())
        .filter(|(_, line)| !matches!(line.trim_start().chars().next(), None | Some('%')));
    let mut numbers = |count: usize| -> Result<(usize, Vec<f64>), BoxError> {
        let (at, line) = lines.next().ok_or("it ends early")?;
        // Fortran writes a D for the exponent.
        let found = line
            .split_whitespace()
            .map(|word| word.replace(['d', 'D'], "e").parse().ok())
            .collect::<Option<Vec<_>>>();
        Ok((
            at,
            found
                .filter(|it| it.len() == count)
                .ok_or(format!("line {at} must have {count} numbers"))?,
        ))
    };
    let (_, sizes) = numbers(2 + usize::from(is_sparse))?;
    let n = side(&[sizes[0] as u64, sizes[1] as u64])?;
    let mut elements = bytemuck::try_zeroed_vec::<f64>(n * n)
        .map_err(|()| format!("there is no memory for {n} × {n} elements"))?;
    let mut add = |i: usize, j: usize, value| {
        elements[j * n + i] += value;
        elements[i * n + j] += if is_mirrored && i != j { value } else { 0.0 };
    };
    if is_sparse {
        for _ in 0..sizes[2] as u64 {
            let (at, entry) = numbers(3)?;
            let index = |it: f64| {
                (it.fract() == 0.0 && (1.0..=n as f64).contains(&it)).then(|| it as usize - 1)
            };
            let (i, j) = index(entry[0])
                .zip(index(entry[1]))
                .ok_or(format!("line {at} is outside the matrix"))?;
            add(i, j, entry[2]);
        }
    } else {
        for (i, j) in (0..n).flat_map(|j| (if is_mirrored { j } else { 0 }..n).map(move |i| (i, j)))
        {
            add(i, j, numbers(1)?.1[0]);
        }
    }
    lines.next().map_or(Ok((n, elements)), |(at, _)| {
        Err(format!("line {at} is past the last entry").into())
    })
}
