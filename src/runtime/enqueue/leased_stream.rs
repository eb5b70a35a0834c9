//! The state of a leased stream: its submissions in order, and its unreported errors.

use std::collections::VecDeque;
use std::panic::Location;
use std::sync::Arc;

use crate::base::lock::{Mutex, rank};

use crate::base::error::{Error, FirstError};
use crate::runtime::reactor::{PooledStream, Submission};

/// A launch blocks when about a thousand commands are pending on its stream, and a submission can add
/// three. Later submissions wait on the host.
const MAX_ON_DEVICE: usize = 256;

/// A stream of the pool that a user holds through a [`Stream`](crate::Stream).
pub(crate) struct LeasedStream {
    pub stream: Arc<PooledStream>,
    pub fifo: Mutex<Fifo, { rank::LEASE }>,
    pub taken_at: &'static Location<'static>,
}

/// Where the result of a job on a leased stream is reported.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reporting {
    /// To the job's future.
    Awaited,
    /// To the job's future, which also gets data. That data must not pass for the result of earlier
    /// work that failed unnoticed, so such a failure fails this job too.
    AwaitedData,
    /// Only to the stream's next `idle`, as the job has no future.
    NextIdle,
}

/// The errors of a stream that `idle` has not reported yet.
#[derive(Default)]
pub(crate) struct Unreported {
    pub first: Option<Error>,
    /// The first error among the jobs that have no future.
    unawaited: Option<Error>,
}

impl Unreported {
    /// Records the result of a job that has ended. It may also fail the job: see `AwaitedData`.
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

/// Keeps a leased stream's submissions in the order of their calls.
#[derive(Default)]
pub(crate) struct Fifo {
    /// The newest submissions, at most `MAX_ON_DEVICE`.
    recent: VecDeque<Arc<Submission>>,
    pub errors: Arc<Mutex<Unreported>>,
}

impl Fifo {
    /// Orders `submission`, which is still held, after all earlier ones.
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
