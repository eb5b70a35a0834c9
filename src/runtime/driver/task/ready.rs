//! Tasks that wait for nothing more, and the choice of the thread that starts each.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Task;

/// How many tasks a caller starts before it hands the rest to a worker.
const BRIEFLY: usize = 4;

/// A list rather than direct calls, so that a long line of tasks needs no deep stack.
#[derive(Default)]
pub(crate) struct Ready(SmallVec<[Arc<Task>; 2]>);

impl Ready {
    pub(super) fn push(&mut self, task: Arc<Task>) {
        self.0.push(task);
    }

    /// Rule 5.
    pub fn drive_briefly(self) {
        self.drive(Some(BRIEFLY));
    }

    /// With no `allowance` this is a worker, which may block when nothing else waits for it.
    pub(crate) fn drive(mut self, mut allowance: Option<usize>) {
        while let Some(task) = self.0.pop() {
            if allowance == Some(0) {
                self.push(task);
                return self.hand_over();
            }
            let may_block = allowance.is_none() && self.0.is_empty();
            let quick = if may_block { None } else { task.quick_start() };
            if may_block || quick.is_some() {
                allowance = allowance.map(|left| left - 1);
                task.start(&mut self, may_block);
            } else {
                Self::start_on_worker(task);
            }
        }
    }

    pub(super) fn start_on_worker(task: Arc<Task>) {
        Self(smallvec::smallvec![task]).hand_over();
    }

    fn hand_over(self) {
        let driver = self.0[0].driver.clone();
        driver.workers.spawn(move || self.drive(None));
    }
}
