//! A dense square matrix, as a file gives it.

use std::ops::{Index, IndexMut};

/// A dense matrix of this many rows takes 128 GiB.
pub const MOST_ROWS: usize = 1 << 17;

/// Indexed by row and column.
pub struct Square {
    pub n: usize,
    /// Column after column.
    elements: Vec<f64>,
}

impl Square {
    /// Zeroed pages take memory only once they are written, so a false shape costs nothing.
    pub fn zeros(shape: &[u64]) -> Result<Self, String> {
        let n = match *shape {
            [rows, columns] if rows == columns && (1..=MOST_ROWS as u64).contains(&rows) => {
                rows as usize
            }
            _ => {
                return Err(format!(
                    "its shape is {shape:?}; it must be square, with 1 to {MOST_ROWS} rows"
                ));
            }
        };
        let elements = bytemuck::try_zeroed_vec(n * n)
            .map_err(|()| format!("there is no memory for {n} × {n} elements"))?;
        Ok(Self { n, elements })
    }
}

impl Index<(usize, usize)> for Square {
    type Output = f64;

    fn index(&self, (i, j): (usize, usize)) -> &f64 {
        &self.elements[j * self.n + i]
    }
}

impl IndexMut<(usize, usize)> for Square {
    fn index_mut(&mut self, (i, j): (usize, usize)) -> &mut f64 {
        &mut self.elements[j * self.n + i]
    }
}
