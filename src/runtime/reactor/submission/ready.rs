//! Submissions that wait for nothing more, and the choice of the thread that starts each.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Submission;

/// How many submissions a caller starts before it hands the rest to a worker.
const MAX_INLINE_STARTS: usize = 4;

/// Submissions with no holds left. Starting one can release more, which join this list, so that a
/// long chain needs no deep stack.
#[derive(Default)]
pub(crate) struct Ready(SmallVec<[Arc<Submission>; 2]>);

impl Ready {
    pub(super) fn push(&mut self, submission: Arc<Submission>) {
        self.0.push(submission);
    }

    /// For a user's thread: starts a few submissions that cannot block, and hands the rest to
    /// workers (rule 5).
    pub fn drive_briefly(self) {
        self.drive_up_to(MAX_INLINE_STARTS);
    }

    /// Starts up to `max` submissions that cannot block, and hands the rest to workers.
    pub fn drive_up_to(self, max: usize) {
        self.drive(Some(max));
    }

    /// Starts all submissions. Only a worker may call this, as it can block.
    pub(super) fn drive_on_worker(self) {
        self.drive(None);
    }

    /// `allowance` is how many this thread may start. `None` means a worker, which may also block,
    /// but only on the last in the list, so that it delays no other.
    fn drive(mut self, mut allowance: Option<usize>) {
        while let Some(submission) = self.0.pop() {
            if allowance == Some(0) {
                self.push(submission);
                return self.hand_to_worker();
            }
            let may_block = allowance.is_none() && self.0.is_empty();
            let quick = if may_block { None } else { submission.quick_start() };
            if may_block || quick.is_some() {
                allowance = allowance.map(|left| left - 1);
                submission.start(&mut self, may_block);
            } else {
                Self::start_on_worker(submission);
            }
        }
    }

    pub(super) fn start_on_worker(submission: Arc<Submission>) {
        Self(smallvec::smallvec![submission]).hand_to_worker();
    }

    fn hand_to_worker(self) {
        let reactor = self.0[0].reactor.clone();
        reactor.workers.spawn(move || self.drive_on_worker());
    }
}
