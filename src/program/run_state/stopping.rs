//! Cancels a run, and stops what could go on for long in it.

use futures::channel::oneshot;
use futures::future::{AbortHandle, AbortRegistration};

use super::{Inner, Phase, RunState};
use crate::backend::{ABANDONED, CANCELLED};
use crate::base::error::{Error, Result};
use crate::program::frame::Frame;

impl RunState {
    /// Registers an async host task, so that its future is dropped if the run fails or is cancelled.
    pub fn abortable(&self) -> Result<AbortRegistration> {
        let (handle, registration) = AbortHandle::new_pair();
        let mut inner = self.inner.lock();
        self.proceed()?;
        inner.async_tasks.push(handle);
        Ok(registration)
    }

    /// Passes `bits` to the device now, or when the run gets its instance.
    fn request_stop(&self, inner: &mut Inner, bits: u64) {
        inner.requests |= bits;
        if !inner.has_finished {
            self.status().inspect(|status| status.request(bits));
        }
    }

    /// Stops what could go on for long in a run that has failed or been cancelled: loops, resident
    /// kernels and async host tasks.
    pub fn interrupt(&self) {
        let mut inner = self.inner.lock();
        self.request_stop(&mut inner, CANCELLED);
        let async_tasks = std::mem::take(&mut inner.async_tasks);
        drop(inner);
        async_tasks.iter().for_each(AbortHandle::abort);
    }

    /// Lets the private loops end early, as nobody can see the run's frame or checkpoints any more.
    pub fn end_private_loops(&self) {
        self.request_stop(&mut self.inner.lock(), ABANDONED);
    }

    /// Cancels the run. If it has not started, or could otherwise end only after earlier work, this
    /// returns its error and a channel through which the frame comes back sooner.
    pub fn cancel(&self, error: Error) -> Option<(Error, oneshot::Receiver<Frame>)> {
        let error = self.cancelled.get_or_init(|| error);
        let mut inner = self.inner.lock();
        let (gates, mut early) = (std::mem::take(&mut inner.gates), None);
        let is_behind = || inner.claims.as_ref().is_some_and(|it| !it.earlier_ends().is_empty());
        if inner.phases.contains(&Phase::Waiting) && (!inner.has_started() || is_behind()) {
            self.first_error.fail(error.clone());
            let (sender, receiver) = oneshot::channel();
            early = self.first_error.result().err().map(|error| (error, receiver));
            inner.early_return = Some(sender);
            self.program.ranks.iter().filter(|_| inner.has_started()).for_each(|ranks| {
                ranks.link.abort_after(Err(error.clone()));
            });
        } else if !inner.has_finished {
            if let Some(ranks) = &self.program.ranks {
                // Set first, or the run would report the abort as the cause.
                self.first_error.fail(error.clone());
                ranks.link.abort_after(Err(error.clone()));
            }
            // Without resident kernels each block task is a command, and only a failure skips it.
            let has_regions = !self.program.plan.0.schedule.regions.is_empty();
            if has_regions && !self.program.regions.is_loaded() {
                self.first_error.fail(error.clone());
            }
        }
        self.return_early(inner);
        gates.iter().for_each(|gate| gate.latch.fail(|| error.clone()));
        self.interrupt();
        early
    }
}
