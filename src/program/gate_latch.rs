//! One gate of one run, as the library holds it.

use std::sync::Arc;

use crate::runtime::reactor::Latch;

/// A gate's op, and the latch that holds back the submissions which follow it.
#[derive(Clone)]
pub(super) struct GateLatch {
    pub op: u32,
    pub latch: Arc<Latch>,
}

impl GateLatch {
    pub fn blocker(&self) -> Blocker {
        Blocker::Gate { op: self.op, latch: Arc::as_ptr(&self.latch).addr() }
    }
}

/// Something that only the user can free a run from. Two are equal if nothing has moved in between.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Blocker {
    /// `latch` is an address.
    Gate { op: u32, latch: usize },
    /// The receiver of the channel with this buffer index is behind. `mailbox` is an address.
    Receiver { channel: usize, mailbox: usize, taken: u64 },
}
