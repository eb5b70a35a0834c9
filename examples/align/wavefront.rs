//! The Smith-Waterman score as a graph of tiles, and by the plain recurrence.

use std::time::Duration;

use overlane::{BlockTask, Buffer, Graph, Plain, Result, ops};

pub const SOURCE: &str = include_str!("tile.cu");

/// What each column of an alignment adds to its score. `different` and `gap` are below 0.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Scoring {
    pub same: i32,
    pub different: i32,
    pub gap: i32,
}

/// The size of a tile. Its width is a multiple of 32.
#[derive(Clone, Copy, Debug)]
pub struct Tile {
    pub height: usize,
    pub width: usize,
}

impl Tile {
    /// The quickest on an H200.
    pub const BEST: Self = Self { height: 112, width: 128 };

    pub fn shared_bytes(self) -> usize {
        8 * (self.height + 64)
    }

    /// The entries that each row of tiles hands from one tile to the next.
    pub fn side_len(self) -> usize {
        self.height + 2
    }
}

pub struct Wavefront {
    pub graph: Graph,
    pub down: Buffer<u8>,
    pub across: Buffer<u8>,
    pub score: Buffer<i32>,
}

impl Wavefront {
    /// Plain loops over the tiles. Each follows the one above it and the one to its left, as it
    /// updates what they updated.
    pub fn new([rows, columns]: [usize; 2], scoring: Scoring, tile: Tile) -> Result<Self> {
        let task = BlockTask::cuda(&format!("tile<{}>", tile.width / 32), SOURCE)
            .threads(32)
            .shared_memory(tile.shared_bytes())
            .twin(tile_on_the_cpu);
        let cost = Duration::from_nanos(((tile.height + 31) * (8 + tile.width / 8)) as u64);

        let mut graph = Graph::named("align");
        let (down, across) =
            (graph.input::<u8>("down", rows), graph.input::<u8>("across", columns));
        let top = graph.buffer::<i32>("top", columns);
        let sides =
            graph.buffer::<i32>("sides", rows.div_ceil(tile.height).max(1) * tile.side_len());
        graph.add(ops::fill(top, 0))?;
        graph.add(ops::fill(sides, 0))?;
        for (i, row) in (0..rows).step_by(tile.height).enumerate() {
            let down = down.range(row..rows.min(row + tile.height));
            let side = sides.range(i * tile.side_len()..).first(down.len() + 2);
            for column in (0..columns).step_by(tile.width) {
                let span = column..columns.min(column + tile.width);
                let (across, top) = (across.range(span.clone()), top.range(span));
                let args = (
                    down.read(),
                    down.len(),
                    across.read(),
                    across.len(),
                    top.update(),
                    side.update(),
                    Plain(scoring),
                );
                // SAFETY: the task touches `height` letters, `width` letters and scores, and
                // `height + 2` entries of the side.
                graph.add(unsafe { overlane::Op::task(&task, args) }.cost(cost))?;
            }
        }
        let score = graph.output::<i32>("score", 1);
        graph.add(ops::max(sides.region(tile.side_len(), .., ..1), score))?;
        Ok(Self { graph, down, across, score })
    }
}

fn tile_on_the_cpu(
    down: &[u8],
    _: usize,
    across: &[u8],
    _: usize,
    top: &mut [i32],
    side: &mut [i32],
    Plain(scoring): Plain<Scoring>,
) {
    let [best, corner, lefts @ ..] = side else { return };
    let mut diagonal = std::mem::replace(corner, top[top.len() - 1]);
    for (&letter, edge) in down.iter().zip(lefts) {
        let (mut before, mut left) = (std::mem::replace(&mut diagonal, *edge), *edge);
        for (&other, above) in across.iter().zip(&mut *top) {
            let paired = before + if letter == other { scoring.same } else { scoring.different };
            left = (left.max(*above) + scoring.gap).max(paired).max(0);
            before = std::mem::replace(above, left);
            *best = left.max(*best);
        }
        *edge = left;
    }
}

/// The recurrence as textbooks have it, row by row, with no tiles.
pub fn plain_score(down: &[u8], across: &[u8], scoring: Scoring) -> i32 {
    let (mut last, mut row, mut best) = (vec![0; across.len() + 1], vec![0; across.len() + 1], 0);
    for a in down {
        for (j, b) in across.iter().enumerate() {
            let paired = last[j] + if a == b { scoring.same } else { scoring.different };
            row[j + 1] = paired.max(last[j + 1] + scoring.gap).max(0).max(row[j] + scoring.gap);
            best = best.max(row[j + 1]);
        }
        std::mem::swap(&mut last, &mut row);
    }
    best
}

/// Random DNA, and a copy with about one letter in ten changed, dropped or added.
pub fn made_pair(len: usize, seed: u64) -> [Vec<u8>; 2] {
    let mut random = fastrand::Rng::with_seed(seed);
    let first = Vec::from_iter((0..len).map(|_| b"ACGT"[random.usize(..4)]));
    let mut second = Vec::new();
    for &letter in &first {
        let other = b"ACGT"[random.usize(..4)];
        match random.u8(..30) {
            0 => second.push(other),
            1 => {}
            2 => second.extend([letter, other]),
            _ => second.push(letter),
        }
    }
    second.resize(len, b'A');
    [first, second]
}
