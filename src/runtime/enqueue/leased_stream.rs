//! A leased stream's line of submissions.

use std::collections::VecDeque;
use std::panic::Location;
use std::sync::Arc;

use crate::base::lock::{Mutex, rank};

use crate::base::error::{Error, FirstError};
use crate::runtime::reactor::{PooledStream, Submission};

/// A launch blocks when about a thousand commands are pending on its stream, and a submission can add
/// three. Later submissions wait on the host.
const MAX_ON_DEVICE: usize = 256;

pub(crate) struct LeasedStream {
    pub stream: Arc<PooledStream>,
    pub fifo: Mutex<Fifo, { rank::LEASE }>,
    pub taken_at: &'static Location<'static>,
}

/// Who learns how a job on a leased stream has ended.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reporting {
    /// Its own future.
    Awaited,
    /// Its own future, which gets data. That may not look like the result of work that has failed
    /// unseen, so such a failure fails this job too.
    AwaitedData,
    /// Only the stream's next `idle`.
    NextIdle,
}

/// The errors of a stream that `idle` has not reported yet.
#[derive(Default)]
pub(crate) struct Unreported {
    pub first: Option<Error>,
    /// The first of a job that has no future.
    unawaited: Option<Error>,
}

impl Unreported {
    /// Comes as each job ends.
    pub fn note(&mut self, reporting: Reporting, first_error: &FirstError) {
        if let (Reporting::AwaitedData, Some(unawaited)) = (reporting, &self.unawaited) {
            first_error.fail(unawaited.clone());
        }
        let Err(error) = first_error.result() else { return };
        if reporting == Reporting::NextIdle {
            self.unawaited.get_or_insert_with(|| error.clone());
        }
        self.first.get_or_insert(error);
    }
}

#[derive(Default)]
pub(crate) struct Fifo {
    recent: VecDeque<Arc<Submission>>,
    pub errors: Arc<Mutex<Unreported>>,
}

impl Fifo {
    /// Puts a submission that is still held at the end.
    pub fn push(&mut self, submission: &Arc<Submission>) {
        while self.recent.front().is_some_and(|oldest| oldest.is_finished()) {
            self.recent.pop_front();
        }
        if self.recent.len() == MAX_ON_DEVICE {
            self.recent.pop_front().inspect(|oldest| submission.follow_finish(oldest));
        }
        self.recent.back().inspect(|last| submission.follow(last));
        self.recent.push_back(submission.clone());
    }

    pub fn last(&self) -> Option<Arc<Submission>> {
        self.recent.back().cloned()
    }
}
