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
    /// For agreeing, in pinned memory and on the device. A load needs no more than its plan says.
    scratch: [PoolAlloc; 2],
    /// What the next run or load follows.
    last: Mutex<Option<Arc<Submission>>, { rank::COLLECTIVES }>,
}

impl Ranks {
    /// Blocks.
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

    /// Orders some work after all so far. The caller holds the runtime's order lock, and `first`.
    pub fn enlist(
        &self,
        first: &Arc<Submission>,
        last: &Arc<Submission>,
    ) -> Option<Arc<Submission>> {
        self.last.lock().replace(last.clone()).inspect(|earlier| first.follow(earlier))
    }
}
