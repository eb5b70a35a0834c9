//! The planner's search budget. Work is charged at fixed rates and never timed, so plans repeat.

use std::time::Duration;

const DEFAULT_PER_OP: Duration = Duration::from_micros(25);
const MAX_BY_DEFAULT: Duration = Duration::from_millis(30);

#[derive(Clone, Copy)]
pub(super) struct Effort(pub Duration);

impl Effort {
    pub fn new(asked: Option<Duration>, ops: usize) -> Self {
        Self(asked.unwrap_or((DEFAULT_PER_OP * ops as u32).min(MAX_BY_DEFAULT)))
    }

    /// Deducts the cost of some work. Returns false, and deducts nothing, if too little is left.
    pub fn spend(&mut self, nanoseconds: usize) -> bool {
        let left = self.0.checked_sub(Duration::from_nanos(nanoseconds as u64));
        left.inspect(|&left| self.0 = left).is_some()
    }

    /// Runs `work` with `1 / parts` of the effort, and takes back whatever it does not spend.
    pub fn share<T>(&mut self, parts: u32, work: impl FnOnce(&mut Self) -> T) -> T {
        let mut part = Self(self.0 / parts);
        self.0 -= part.0;
        let result = work(&mut part);
        self.0 += part.0;
        result
    }
}
