//! A leased stream's line of tasks.

use std::collections::VecDeque;
use std::panic::Location;
use std::sync::Arc;

use parking_lot::Mutex;

use super::route::Outcome;
use crate::base::error::{Error, Verdict};
use crate::runtime::driver::{Queue, Task};

/// A launch blocks when about a thousand commands are pending on its stream, and a task can add
/// three. Later tasks wait on the host.
const MOST_ON_DEVICE: usize = 256;

pub(crate) struct Lease {
    pub queue: Arc<Queue>,
    pub line: Mutex<Line>,
    pub taken_at: &'static Location<'static>,
}

/// The errors of a stream that `idle` has not reported yet.
#[derive(Default)]
pub(crate) struct Unreported {
    pub first: Option<Error>,
    /// The first of a job that has no future.
    unseen: Option<Error>,
}

impl Unreported {
    /// Comes as each job ends.
    pub fn note(&mut self, outcome: Outcome, verdict: &Verdict) {
        if let (Outcome::Data, Some(unseen)) = (outcome, &self.unseen) {
            verdict.fail(unseen.clone());
        }
        let Err(error) = verdict.result() else { return };
        if outcome == Outcome::Unseen {
            self.unseen.get_or_insert_with(|| error.clone());
        }
        self.first.get_or_insert(error);
    }
}

#[derive(Default)]
pub(crate) struct Line {
    recent: VecDeque<Arc<Task>>,
    pub errors: Arc<Mutex<Unreported>>,
}

impl Line {
    /// Puts a task that is still held at the end.
    pub fn join(&mut self, task: &Arc<Task>) {
        while self.recent.front().is_some_and(|oldest| oldest.is_finished()) {
            self.recent.pop_front();
        }
        if self.recent.len() == MOST_ON_DEVICE {
            self.recent.pop_front().inspect(|oldest| task.follow_finish(oldest));
        }
        self.recent.back().inspect(|last| task.follow(last));
        self.recent.push_back(task.clone());
    }

    pub fn last(&self) -> Option<Arc<Task>> {
        self.recent.back().cloned()
    }
}
