//! Holds a task until the host lets it go.

use std::sync::Arc;

use super::threads::Mutex;
use super::{Driver, Ready, Task, push_pruned};
use crate::base::error::Error;

pub(crate) struct Latch(Mutex<Option<Arc<Task>>>);

impl Latch {
    /// The driver knows every latch, so that a fault or a shutdown leaves none shut.
    pub fn new(task: &Arc<Task>) -> Arc<Self> {
        task.hold();
        let latch = Arc::new(Self(Mutex::new(Some(task.clone()))));
        latch.yield_to(&task.driver);
        latch
    }

    /// Lets a driver's fault or shutdown break it.
    pub fn yield_to(self: &Arc<Self>, driver: &Driver) {
        push_pruned(&mut driver.latches.lock(), Arc::downgrade(self), |latch| {
            latch.strong_count() > 0
        });
        if let Err(error) = driver.admit() {
            self.fail(|| error);
        }
    }

    /// Its task, while it is shut.
    pub fn task(&self) -> Option<Arc<Task>> {
        self.0.lock().clone()
    }

    /// Whether it is shut, and all that its task still waits for.
    pub fn is_reached(&self) -> bool {
        self.task().is_some_and(|task| task.has_one_hold())
    }

    pub fn open(&self) {
        self.let_go(|_| {});
    }

    /// Fails the task and lets it go, unless it has been let go already.
    pub fn fail(&self, error: impl FnOnce() -> Error) {
        self.let_go(|task| task.verdict.fail(error()));
    }

    /// Lets the task go from within another's ending, where starting it at once could recurse.
    pub fn open_into(&self, ready: &mut Ready) {
        let task = self.0.lock().take();
        task.inspect(|task| task.release(ready));
    }

    fn let_go(&self, first: impl FnOnce(&Task)) {
        let task = self.0.lock().take();
        if let Some(task) = task {
            first(&task);
            task.go();
        }
    }
}
