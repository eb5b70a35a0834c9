//! Cholesky factorisation as loops over tiles.

use std::ops::Range;

use overlane::ops::linalg::{self, Matrix, Triangle};
use overlane::{Graph, Result, View};

/// So many columns of tiles are made together. Under a budget, each finished tile that is fetched then
/// serves them all.
const PANEL: usize = 3;

/// The lower triangle of an `n` × `n` matrix, as column-major tiles that lie one after another.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub n: usize,
    pub size: usize,
}

impl Tiling {
    /// The tiles along a side.
    pub fn count(self) -> usize {
        self.n.div_ceil(self.size)
    }

    /// The rows of a row of tiles, or the columns of a column.
    pub fn span(self, tile: usize) -> Range<usize> {
        tile * self.size..self.n.min((tile + 1) * self.size)
    }

    /// Each tile's row and column, and its place among the elements.
    pub fn tiles(self) -> impl Iterator<Item = ([usize; 2], Range<usize>)> {
        let all = (0..self.count()).flat_map(|i| (0..=i).map(move |j| [i, j]));
        all.scan(0, move |end, [i, j]| {
            let start = std::mem::replace(end, *end + self.span(i).len() * self.span(j).len());
            Some(([i, j], start..*end))
        })
    }

    pub fn elements(self) -> usize {
        self.tiles().last().map_or(0, |(_, place)| place.end)
    }
}

/// Left-looking: a tile gets all its updates at once, so it is written to the host only once.
pub fn factor(
    graph: &mut Graph,
    count: usize,
    tile: impl Fn(usize, usize) -> Matrix<f64>,
) -> Result<()> {
    for first in (0..count).step_by(PANEL) {
        for i in first..count {
            let columns = first..(first + PANEL).min(i + 1);
            for k in 0..columns.end {
                if k == i {
                    graph.add(linalg::potrf(tile(i, i)).named(format!("potrf {i}")))?;
                } else if k >= first {
                    graph.add(
                        linalg::trsm(1.0, Triangle::Lower, tile(k, k), tile(i, k).t())
                            .named(format!("trsm {i},{k}")),
                    )?;
                }
                for j in columns.clone().filter(|&j| j > k) {
                    let update = match j == i {
                        true => linalg::syrk(-1.0, tile(i, k), 1.0, tile(i, i)),
                        false => linalg::gemm(-1.0, tile(i, k), tile(j, k).t(), 1.0, tile(i, j)),
                    };
                    graph.add(update.named(format!("update {i},{j} by {k}")))?;
                }
            }
        }
    }
    Ok(())
}

/// Factors tiles in host memory in place. Each has a buffer of its own, so that a budget can spill it.
pub fn factor_from_host(graph: &mut Graph, tiling: Tiling, host: View<f64>) -> Result<()> {
    let mut buffers = Vec::new();
    for ([i, j], place) in tiling.tiles() {
        let buffer = graph.buffer::<f64>(&format!("tile {i},{j}"), place.len());
        graph
            .add(overlane::Op::copy(host.range(place), buffer).named(format!("upload {i},{j}")))?;
        buffers.push(buffer);
    }
    factor(graph, tiling.count(), |i, j| {
        Matrix::column_major(
            buffers[i * (i + 1) / 2 + j],
            tiling.span(i).len(),
            tiling.span(j).len(),
        )
    })?;
    for (([i, j], place), buffer) in tiling.tiles().zip(buffers) {
        graph.add(
            overlane::Op::copy(buffer, host.range(place)).named(format!("download {i},{j}")),
        )?;
    }
    Ok(())
}
