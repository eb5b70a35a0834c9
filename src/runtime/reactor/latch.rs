//! Keeps a submission from starting until the host allows it.

use std::sync::Arc;

use super::threads::Mutex;
use super::{Reactor, Ready, Submission, push_pruned};
use crate::base::error::Error;

/// A one-shot hold on a submission, which the host releases. Gates are built on it.
///
/// The latch is shut until it is opened or failed, and then it no longer has the submission.
pub(crate) struct Latch(Mutex<Option<Arc<Submission>>>);

impl Latch {
    /// Adds a hold to `submission`. Its reactor fails the latch at a fault or a shutdown, so that
    /// no latch stays shut for ever.
    pub fn new(submission: &Arc<Submission>) -> Arc<Self> {
        submission.hold();
        let latch = Arc::new(Self(Mutex::new(Some(submission.clone()))));
        latch.register_with(&submission.reactor);
        latch
    }

    /// Makes a fault or a shutdown of `reactor` fail this latch, even one that has happened
    /// already.
    pub fn register_with(self: &Arc<Self>, reactor: &Reactor) {
        push_pruned(&mut reactor.latches.lock(), Arc::downgrade(self), |latch| {
            latch.strong_count() > 0
        });
        if let Err(error) = reactor.ensure_open() {
            self.fail(|| error);
        }
    }

    /// The held submission, while the latch is shut.
    pub fn submission(&self) -> Option<Arc<Submission>> {
        self.0.lock().clone()
    }

    /// True if the latch is shut, and is the only thing that its submission still waits for.
    pub fn is_reached(&self) -> bool {
        self.submission().is_some_and(|submission| submission.has_one_hold())
    }

    pub fn open(&self) {
        self.release_after(|_| {});
    }

    /// Fails the submission and releases it, unless the latch is open already.
    pub fn fail(&self, error: impl FnOnce() -> Error) {
        self.release_after(|submission| submission.first_error.fail(error()));
    }

    /// Opens the latch from within another submission's `finish`. The submission goes into `ready`,
    /// as starting it at once could recurse.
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
