//! The packer's search budget, counted in steps so that a plan never depends on a clock.

use std::time::Duration;

/// A step is about one pass of a simple inner loop.
const STEPS_PER_MICROSECOND: u128 = 400;

pub(super) struct Work {
    left: u64,
}

impl Work {
    pub fn new(effort: Duration) -> Self {
        Self { left: (effort.as_micros() * STEPS_PER_MICROSECOND).try_into().unwrap_or(u64::MAX) }
    }

    pub fn left(&self) -> u64 {
        self.left
    }

    pub fn time_left(&self) -> Duration {
        Duration::from_micros(self.left / STEPS_PER_MICROSECOND as u64)
    }

    pub fn is_spent(&self) -> bool {
        self.left == 0
    }

    pub fn spend(&mut self, steps: usize) {
        self.left = self.left.saturating_sub(steps as u64);
    }

    /// Pays ahead for a job that cannot stop halfway. False if the job must not start.
    pub fn afford(&mut self, steps: usize) -> bool {
        self.spend(steps);
        !self.is_spent()
    }

    /// Runs a job with at most `1 / divisor` of the remaining steps.
    pub fn share<T>(&mut self, divisor: u64, job: impl FnOnce(&mut Self) -> T) -> T {
        let kept = self.left - self.left / divisor;
        self.left -= kept;
        let result = job(self);
        self.left += kept;
        result
    }
}
