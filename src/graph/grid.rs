//! The shape of a kernel launch.

use super::extent::Extent;
use super::formula::Formula;
use super::parameter::Length;
use crate::base::error::{Error, ErrorKind, Result};

/// One to three sizes: a `usize`, a [`Length`], an [`Extent`], or a tuple of them.
#[derive(Clone, Copy, Debug)]
pub struct Dims([Extent; 3]);

macro_rules! one_dimension {
    ($($type:ty),*) => {$(
        impl From<$type> for Dims {
            fn from(x: $type) -> Self {
                (x, 1, 1).into()
            }
        }
    )*};
}

one_dimension!(usize, Length, Extent);

impl<X: Into<Extent>, Y: Into<Extent>> From<(X, Y)> for Dims {
    fn from((x, y): (X, Y)) -> Self {
        (x, y, 1).into()
    }
}

impl<X: Into<Extent>, Y: Into<Extent>, Z: Into<Extent>> From<(X, Y, Z)> for Dims {
    fn from((x, y, z): (X, Y, Z)) -> Self {
        Self([x.into(), y.into(), z.into()])
    }
}

/// The blocks and threads of a launch. A grid of no blocks launches nothing.
///
/// ```
/// use overlane::Grid;
/// let one_thread_a_pixel = Grid::cover((1920, 1080), (32, 8));
/// let clustered = Grid::new(128, 256).cluster(2).shared_memory(100 << 10);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// Items to cover along each axis, `per_block` of them by each block.
    items: [Extent; 3],
    per_block: [u32; 3],
    threads: [u32; 3],
    cluster: [u32; 3],
    shared_bytes: u32,
    is_cooperative: bool,
    /// True if a block or cluster size was given as a `Length`, which `check` refuses.
    misplaced_length: bool,
}

/// A launch configuration, with the lengths of one run filled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    pub cluster: [u32; 3],
    pub shared_bytes: u32,
    pub is_cooperative: bool,
}

impl Geometry {
    /// With no clusters and no dynamic shared memory.
    pub fn plain(blocks: [u32; 3], threads: u32) -> Self {
        let threads = [threads, 1, 1];
        Self { blocks, threads, cluster: [1; 3], shared_bytes: 0, is_cooperative: false }
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.contains(&0)
    }
}

fn saturate(count: u64) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

impl Grid {
    /// `blocks` blocks of `threads` threads each.
    pub fn new(blocks: impl Into<Dims>, threads: impl Into<Dims>) -> Self {
        let mut grid = Self {
            items: blocks.into().0,
            per_block: [1; 3],
            threads: [1; 3],
            cluster: [1; 3],
            shared_bytes: 0,
            is_cooperative: false,
            misplaced_length: false,
        };
        grid.threads = grid.fixed(threads.into());
        grid
    }

    /// Enough blocks of `threads` threads to give each of `items` a thread.
    pub fn cover(items: impl Into<Dims>, threads: impl Into<Dims>) -> Self {
        let grid = Self::new(items, threads);
        Self { per_block: grid.threads, ..grid }
    }

    /// Gives each block dynamic shared memory, up to the device's limit and past 48 KiB.
    pub fn shared_memory(self, bytes: usize) -> Self {
        Self { shared_bytes: saturate(bytes as u64), ..self }
    }

    /// Groups blocks into clusters of this size (compute capability 9.0 on): up to 8, or 16 on
    /// cards that allow it. A fixed number of blocks must be a multiple of it; a number that follows a
    /// length is rounded up.
    pub fn cluster(mut self, blocks: impl Into<Dims>) -> Self {
        self.cluster = self.fixed(blocks.into());
        self
    }

    /// Makes the launch cooperative: all blocks run at once, so the kernel can synchronise its grid.
    /// Loading refuses more blocks than the card holds.
    pub fn cooperative(self) -> Self {
        Self { is_cooperative: true, ..self }
    }

    fn fixed(&mut self, dims: Dims) -> [u32; 3] {
        self.misplaced_length |= dims.0.iter().any(|size| size.varies());
        dims.0.map(|size| saturate(size.max))
    }

    pub(crate) fn varies(&self) -> bool {
        self.items.iter().any(|items| items.varies())
    }

    /// The number of blocks along each axis.
    pub(crate) fn blocks(&self) -> [Formula; 3] {
        [0, 1, 2].map(|axis| {
            let (items, cluster) = (self.items[axis].formula(), self.cluster[axis].max(1).into());
            // Division is slow, and most axes need none.
            let blocks = match self.per_block[axis] {
                0 | 1 => items,
                per_block => items.div_ceil(per_block.into()),
            };
            if blocks.varies() { blocks.div_ceil(cluster).times(cluster) } else { blocks }
        })
    }

    /// Refuses what no CUDA device can launch, so that the CPU back end refuses it too.
    pub(crate) fn check(&self) -> Result<()> {
        if self.misplaced_length {
            return Err(Error::invalid("threads and clusters cannot follow a length; blocks can"));
        }
        if self.threads.contains(&0) || self.cluster.contains(&0) {
            return Err(Error::invalid(
                "a block needs a thread, and a cluster a block, on each axis",
            ));
        }
        let product = |sizes: [u32; 3]| sizes.into_iter().map(u128::from).product();
        ErrorKind::limit("the number of threads in a block", product(self.threads), 1024)?;
        ErrorKind::limit("the number of threads along z", self.threads[2].into(), 64)?;
        ErrorKind::limit("the number of blocks in a cluster", product(self.cluster), 16)?;
        let limits = [("x", i32::MAX as u64), ("y", 65_535), ("z", 65_535)];
        for (((name, max), blocks), cluster) in
            limits.into_iter().zip(self.blocks()).zip(self.cluster)
        {
            let blocks = blocks.max();
            ErrorKind::limit(
                format_args!("the number of blocks along {name}"),
                blocks.into(),
                max,
            )?;
            if cluster > 1 && !blocks.is_multiple_of(cluster.into()) {
                let problem =
                    format!("{blocks} blocks along {name} do not make clusters of {cluster}");
                return Err(Error::invalid(problem));
            }
        }
        Ok(())
    }

    /// The geometry with every length at its bound.
    pub(crate) fn geometry(&self) -> Geometry {
        let blocks = self.blocks().map(|blocks| saturate(blocks.max()));
        let Self { threads, cluster, shared_bytes, is_cooperative, .. } = *self;
        Geometry { blocks, threads, cluster, shared_bytes, is_cooperative }
    }
}
