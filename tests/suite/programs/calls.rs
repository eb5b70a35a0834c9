//! The script of a case as plain data: lasting buffers, and what the host does with them and the
//! program.

use std::ops::Range;

use super::case::{LENGTHS, SCALARS};

/// A lasting buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Store {
    pub len: usize,
    /// `None` for a `HostBuffer`.
    pub device: Option<usize>,
}

/// A range of a store. That of a `HostBuffer` starts at 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Part {
    pub store: usize,
    pub start: usize,
    pub len: usize,
}

/// One thing that the host does. Every subsequence of a script is a valid script.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Run(RunCall),
    /// Awaits and checks everything that has been started.
    Settle,
    Bind {
        slot: usize,
        to: Part,
    },
    /// Replaces a store with a newly allocated one.
    Reallocate {
        store: usize,
        seed: u64,
    },
    Upload {
        to: Part,
        seed: u64,
    },
    Download(Part),
    Copy {
        from: Part,
        to: Part,
    },
    /// Launches the `stir` kernel on a leased stream.
    Launch {
        from: Part,
        to: Part,
        salt: u32,
    },
    /// Submits a job that multiplies `to` by `factor` and flips the bits of `from` in it.
    Submit {
        from: Part,
        to: Part,
        factor: u32,
        is_on_stream: bool,
    },
    /// Drops all frames and frees the pools, so that old addresses come back as new memory.
    Trim,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RunCall {
    pub values: Values,
    pub takes_new_frame: bool,
    /// The seed of new contents for the frame.
    pub refill: Option<u64>,
    /// Whether a new frame is zeroed only as far as it is used, as those of `map` are.
    pub is_lazy: bool,
    /// Whether new contents come from ordinary memory, and outputs go to that too.
    pub stages: bool,
    pub mode: Mode,
    /// Whether its gates stay shut until the script next has to wait.
    pub holds_gates: bool,
    pub end: End,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Values {
    pub scalars: [u32; SCALARS],
    pub lengths: [usize; LENGTHS],
}

pub const MAX_PAGES: usize = 4;

impl Values {
    /// The run's pages of a slot with `len` elements. They can be empty, and can overlap.
    pub fn pages(&self, len: usize) -> Vec<Range<usize>> {
        let mut random = fastrand::Rng::with_seed(self.scalars[1].into());
        let count = random.usize(..=MAX_PAGES);
        let page = |_| {
            let start = random.usize(..=len);
            start..len.min(start + random.usize(..=(len / 4).min(64)))
        };
        (0..count).map(page).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Plain,
    Profile,
    Progress,
    Debug,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Await,
    /// Stays in flight until the next `Settle`.
    AwaitLater,
    Drop,
    Cancel {
        after_micros: u64,
    },
}

impl Part {
    pub fn range(self) -> Range<usize> {
        self.start..self.start + self.len
    }
}
