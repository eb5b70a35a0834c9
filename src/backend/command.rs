//! One piece of device work, with real addresses and this run's values.

use std::sync::Arc;

use super::link::{Exchange, Link};
use super::{Function, Timer, Update};
use crate::base::byte_rect::ByteRect;
use crate::graph::{Geometry, RawCode};
use crate::kernel::{Kernel, Packing, Values};

/// A copy of up to this size is quicker as a kernel than on a copy engine.
pub(crate) const MAX_BYTES_BY_KERNEL: u64 = 64 << 10;
/// The rows of `gather` in `support.ptx`.
pub(crate) const MAX_COPIES: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct SmallCopy {
    pub from: u64,
    pub to: u64,
    pub bytes: u64,
}

/// Bits of the pinned word in which the host asks a run to stop. This one says that the run has been
/// cancelled or has failed. `decide.ptx` and `resident.cu` have its value too.
pub(crate) const CANCELLED: u64 = 1;
/// The `Run` has been dropped.
pub(crate) const ABANDONED: u64 = 2;

/// What decides whether a loop makes another turn.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Turns {
    /// The address of its `u32` flag.
    pub flag: Option<u64>,
    /// The address of its [state](crate::graph::Loop::STATE_BYTES).
    pub state: u64,
    pub max: u64,
    /// The address of two pinned words: the run's first error, and the host's requests to stop.
    pub status: u64,
    /// Which of [`CANCELLED`] and [`ABANDONED`] stop this loop.
    pub stops_on: u64,
    /// Whether an op of its body can fail on the device.
    pub can_fail: bool,
    /// The address of the pinned `u64` that gets its number of turns. A nested loop has none.
    pub count: Option<u64>,
}

#[derive(Clone)]
pub(crate) enum Command {
    Nothing,
    /// Both sides have the same number and length of rows.
    Copy {
        from: ByteRect,
        to: ByteRect,
    },
    /// Copies that may happen at once, in any order.
    Copies(Box<[SmallCopy]>),
    /// Repeats the first `unit` bytes of `pattern` over contiguous bytes.
    Fill {
        to: ByteRect,
        pattern: u32,
        unit: u64,
    },
    Launch {
        kernel: Kernel,
        function: Function,
        geometry: Geometry,
        values: Values,
        packing: Option<Arc<Packing>>,
    },
    Raw {
        code: Arc<RawCode>,
        values: Values,
    },
    Collective(Arc<dyn Link>, Exchange),
    /// Writes the device's clock, in nanoseconds and never 0, to a pinned `u64`. With `hold`, a GPU
    /// first waits briefly for that `u64` to be set, so that the host can queue more behind it.
    Stamp {
        at: u64,
        hold: Option<u64>,
    },
    /// Publishes a library's `i32` status at `from` to the pinned `u64` at `to`, with `tag`, which names
    /// the op, in the high half. A status of 0 is not published, and the first failure wins.
    /// The CPU's twins return their errors instead.
    Report {
        from: u64,
        to: u64,
        tag: u32,
    },
    Time(Arc<dyn Timer>),
    /// Only in a recording, where later nodes name it as their parent.
    Loop(Turns),
    /// Only in a recording, where later nodes name it as their updater.
    Update(Update),
}

impl Command {
    pub fn copy(from: ByteRect, to: ByteRect) -> Self {
        Self::Copy { from: from.shaped_like(to), to: to.shaped_like(from) }
    }

    /// Whether this run's lengths make it a no-op.
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Nothing => true,
            Self::Copy { to, .. } | Self::Fill { to, .. } => to.is_empty(),
            Self::Launch { geometry, .. } => geometry.is_empty(),
            _ => false,
        }
    }
}
