//! Where the matrix comes from: a Matrix Market file, a `.npy` file, or a formula.

use std::io::BufRead;
use std::path::Path;

use overlane::BoxError;

use crate::square::Square;
use crate::{input, market, npy};

/// A symmetric matrix.
pub struct Symmetric {
    pub n: usize,
    /// A made matrix has none.
    elements: Option<Square>,
}

impl Symmetric {
    /// Its diagonal outweighs the rest, so it is positive definite.
    pub fn made(n: usize) -> Self {
        Self { n, elements: None }
    }

    pub fn get(&self, i: usize, j: usize) -> f64 {
        match &self.elements {
            Some(elements) => elements[(i, j)],
            None if i == j => self.n as f64,
            None => ((i + 1) * (j + 1) % 1021) as f64 / 1021.0 - 0.5,
        }
    }

    pub fn read(path: &Path) -> Result<Self, BoxError> {
        let mut bytes = input::open(path)?;
        let is_npy = bytes.fill_buf().map_err(input::damaged)?.starts_with(&[npy::FIRST_BYTE]);
        let matrix = if is_npy { npy::read(bytes)? } else { market::read(bytes)? };
        check(&matrix)?;
        Ok(Self { n: matrix.n, elements: Some(matrix) })
    }
}

/// The triangles may differ by as much as rounding to `f32` makes them.
fn check(matrix: &Square) -> Result<(), String> {
    let place =
        |i: usize, j: usize| format!("row {}, column {} is {:?}", i + 1, j + 1, matrix[(i, j)]);
    let scales = Vec::from_iter((0..matrix.n).map(|i| matrix[(i, i)].abs().sqrt()));
    for (i, j) in (0..matrix.n).flat_map(|j| (j..matrix.n).map(move |i| (i, j))) {
        if let Some((i, j)) = [(i, j), (j, i)].into_iter().find(|&at| !matrix[at].is_finite()) {
            return Err(format!("{}, which is not a finite number", place(i, j)));
        }
        if (matrix[(i, j)] - matrix[(j, i)]).abs() > 1e-6 * scales[i] * scales[j] {
            return Err(format!("it is not symmetric: {}, but {}", place(i, j), place(j, i)));
        }
    }
    Ok(())
}
