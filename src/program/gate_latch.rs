//! One gate of one run, as the library holds it.

use std::sync::Arc;

use crate::runtime::reactor::Latch;

/// A gate's op, and the latch that holds back the submissions which follow it.
#[derive(Clone)]
pub(super) struct GateLatch {
    pub op: u32,
    pub latch: Arc<Latch>,
}
