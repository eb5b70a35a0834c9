//! Holds a submission until the host lets it go.

use std::sync::Arc;

use super::threads::Mutex;
use super::{Reactor, Ready, Submission, push_pruned};
use crate::base::error::Error;

pub(crate) struct Latch(Mutex<Option<Arc<Submission>>>);

impl Latch {
    /// The driver knows every latch, so that a fault or a shutdown leaves none shut.
    pub fn new(submission: &Arc<Submission>) -> Arc<Self> {
        submission.hold();
        let latch = Arc::new(Self(Mutex::new(Some(submission.clone()))));
        latch.register_with(&submission.reactor);
        latch
    }

    /// Lets a driver's fault or shutdown break it.
    pub fn register_with(self: &Arc<Self>, reactor: &Reactor) {
        push_pruned(&mut reactor.latches.lock(), Arc::downgrade(self), |latch| {
            latch.strong_count() > 0
        });
        if let Err(error) = reactor.ensure_open() {
            self.fail(|| error);
        }
    }

    /// Its submission, while it is shut.
    pub fn submission(&self) -> Option<Arc<Submission>> {
        self.0.lock().clone()
    }

    /// Whether it is shut, and all that its submission still waits for.
    pub fn is_reached(&self) -> bool {
        self.submission().is_some_and(|submission| submission.has_one_hold())
    }

    pub fn open(&self) {
        self.release_after(|_| {});
    }

    /// Fails the submission and lets it go, unless it has been let go already.
    pub fn fail(&self, error: impl FnOnce() -> Error) {
        self.release_after(|submission| submission.first_error.fail(error()));
    }

    /// Lets the submission go from within another's ending, where starting it at once could recurse.
    pub fn open_into(&self, ready: &mut Ready) {
        let submission = self.0.lock().take();
        submission.inspect(|submission| submission.release(ready));
    }

    fn release_after(&self, prepare: impl FnOnce(&Submission)) {
        let submission = self.0.lock().take();
        if let Some(submission) = submission {
            prepare(&submission);
            submission.go();
        }
    }
}
