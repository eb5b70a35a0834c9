//! Tells when nothing uses a run's frame, so that a cancelled run can give it back before its own end.

use super::{Inner, RunState};
use crate::base::error::{Result, contain};
use crate::base::lock::MutexGuard;
use crate::program::frame::Frame;

/// How far a segment has got. Only an active one uses the frame.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Waiting,
    Active,
    Ended,
}

impl Inner {
    pub(super) fn has_started(&self) -> bool {
        self.phases.iter().any(|&phase| phase != Phase::Waiting)
    }

    pub(super) fn set_phase(&mut self, segment: usize, phase: Phase) {
        let was = std::mem::replace(&mut self.phases[segment], phase);
        self.active += usize::from(phase == Phase::Active);
        self.active -= usize::from(was == Phase::Active);
    }
}

impl RunState {
    /// Called before a segment is started. The run keeps its frame until that has ended.
    pub fn mark_started(&self, segment: usize) -> Result<()> {
        let mut inner = self.inner.lock();
        self.proceed()?;
        inner.set_phase(segment, Phase::Active);
        Ok(())
    }

    /// As [`mark_started`](Self::mark_started), to read what a segment has left in the frame. A cancel does
    /// not skip that.
    pub fn mark_reading(&self, segment: usize) -> Result<()> {
        let mut inner = self.inner.lock();
        self.first_error.result()?;
        inner.set_phase(segment, Phase::Active);
        Ok(())
    }

    /// Lends the frame to `work` without the run's lock, at a time when no segment can use it.
    pub fn with_frame(&self, work: impl FnOnce(&mut Frame) -> Result<()>) -> Result<()> {
        let mut inner = self.inner.lock();
        self.first_error.result()?;
        let Some(mut frame) = inner.frame.take() else { return Ok(()) };
        inner.active += 1;
        let result = MutexGuard::unlocked(&mut inner, || contain(|| work(&mut frame)));
        inner.active -= 1;
        let _bound = inner.is_abandoned.then(|| frame.abandon());
        inner.frame = Some(frame);
        self.return_early(inner);
        result
    }

    /// Sends the frame of a cancelled run, if it is asked for and nothing uses it.
    pub(super) fn return_early(&self, mut inner: MutexGuard<'_, Inner>) {
        let is_free = inner.active == 0;
        let Some(sender) = inner.early_return.take_if(|_| is_free) else { return };
        if inner.has_started() {
            self.report(&mut inner);
        }
        let is_proven = inner.is_proven;
        let frame = inner.frame.take_if(|_| is_proven);
        drop(inner);
        frame.into_iter().zip([sender]).for_each(|(frame, sender)| drop(sender.send(frame)));
    }

    /// Puts the turns of loops and the device's lengths into the frame.
    pub(super) fn report(&self, inner: &mut Inner) {
        if let (Some(frame), Some(status)) = (&mut inner.frame, self.status()) {
            frame.0.turns =
                (0..self.program.plan.0.loops.len()).map(|it| status.turns(it)).collect();
            for &length in &self.program.device_lengths {
                frame.0.parameters[length.key.index()] = status.length(length);
            }
        }
    }
}
