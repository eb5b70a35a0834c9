//! One rank's connection to the other ranks, as a back end provides it.

use std::time::Duration;

use super::StreamId;
use crate::base::byte_rect::ByteRect;
use crate::base::error::{Error, ErrorKind, FirstError, Result};
use crate::graph::Collective;

pub(crate) const ID_BYTES: usize = 128;

/// What a rank needs to join a communicator.
#[derive(Clone, Copy)]
pub(crate) struct Membership {
    pub id: [u8; ID_BYTES],
    pub rank: usize,
    pub world: usize,
    pub limit: Duration,
}

impl Membership {
    pub fn nobody_came(&self) -> Error {
        aborted(format!("not all of the {} ranks joined within {:?}", self.world, self.limit))
    }
}

pub(crate) fn aborted(reason: String) -> Error {
    ErrorKind::Aborted { reason }.into()
}

/// A collective with its addresses. Both sides are contiguous.
#[derive(Clone, Copy)]
pub(crate) struct Exchange {
    pub collective: Collective,
    pub from: ByteRect,
    pub to: ByteRect,
    pub element_bytes: u64,
}

pub(crate) trait Link: Send + Sync {
    /// A GPU enqueues the collective on the stream; the CPU carries it out on the calling thread. May block
    /// until the link is aborted.
    ///
    /// # Safety
    /// All ranks issue this collective next, and its memory stays the device's until completion is proven.
    unsafe fn issue(&self, stream: StreamId, exchange: &Exchange) -> Result<()>;
    /// Why it has been aborted, if it has.
    fn failure(&self) -> &FirstError;
    /// Asks whether the connection has broken.
    fn poll(&self) -> Result<()> {
        Ok(())
    }
    /// Fails every wait for another rank, now and later. The first cause is kept. It does not block.
    fn abort(&self, cause: Error);

    /// A run that ends early may have skipped a collective, and the ranks are then out of step.
    fn abort_after(&self, run: Result<()>) {
        if let Err(cause) = run {
            self.abort(aborted(format!("a run of it ended early: {cause}")));
        }
    }
}
