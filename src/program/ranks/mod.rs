//! What a communicator's programs share: its link, the order of its work, and its time limit.

pub(crate) mod agreement;
mod watchdog;

use std::sync::Arc;

use crate::base::lock::{Mutex, rank};
use watchdog::Watch;
pub(crate) use watchdog::WatchdogGuard;

use crate::backend::link::{Link, Membership};
use crate::base::device::Space;
use crate::base::error::Result;
use crate::runtime::Runtime;
use crate::runtime::memory::{PoolAlloc, Request};
use crate::runtime::reactor::Submission;

pub(crate) struct Ranks {
    pub runtime: Arc<Runtime>,
    pub link: Arc<dyn Link>,
    pub member: Membership,
    watch: Arc<Watch>,
    /// Pinned and device memory for the agreement at load. It is allocated here, so that a load
    /// needs no more memory than its plan says.
    scratch: [PoolAlloc; 2],
    /// The submission that the next run or load follows.
    last: Mutex<Option<Arc<Submission>>, { rank::COLLECTIVES }>,
}

impl Ranks {
    /// Connects to the other ranks. Blocks.
    pub fn join(runtime: &Arc<Runtime>, member: Membership) -> Result<Arc<Self>> {
        let bytes = (agreement::PIECE_BYTES * (member.world + 1)) as u64;
        let block =
            |space| runtime.memory.at_once(Request::untyped(&"communicator".into(), space, bytes));
        let scratch = [block(Space::Pinned)?, block(Space::Device)?];
        let link = runtime.backend().join_ranks(member)?;
        Ok(Arc::new(Self {
            runtime: runtime.clone(),
            link,
            member,
            scratch,
            watch: Arc::default(),
            last: Mutex::default(),
        }))
    }

    /// Orders the submissions from `first` to `last` after all the communicator's work so far, and
    /// returns the one that they follow. The caller holds the runtime's order lock, and still holds
    /// `first` back.
    pub fn enlist(
        &self,
        first: &Arc<Submission>,
        last: &Arc<Submission>,
    ) -> Option<Arc<Submission>> {
        self.last.lock().replace(last.clone()).inspect(|earlier| first.follow(earlier))
    }
}
