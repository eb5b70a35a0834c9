//! Profiles every run of an executor, in bounded memory.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::base::lock::Mutex;

use super::Reading;
use crate::base::pending::Pending;
use crate::profile::Profile;
use crate::runtime::Runtime;

/// The least that a run counts against a profiler's limit, as a number of ops.
const RUN_WEIGHT: usize = 8;

/// Times every run that an executor starts, from [`Executor::profiler`](crate::Executor::profiler)
/// until it is finished or dropped. Work on a leased stream is not a run.
#[must_use = "dropping it ends the capture"]
pub struct Profiler {
    runtime: Arc<Runtime>,
    capture: Arc<Capture>,
}

/// The runs that one [`Profiler`] has collected. It has nothing to do with CUDA's stream capture.
pub(crate) struct Capture(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    /// The oldest first, each with its weight.
    readings: VecDeque<(Arc<Reading>, usize)>,
    weight: usize,
    max_weight: usize,
    started: u64,
}

/// The captures of an executor's live profilers.
#[derive(Default)]
pub(crate) struct Captures {
    /// Saves each run the lock while there is no profiler.
    has_any: AtomicBool,
    all: Mutex<Vec<Arc<Capture>>>,
}

impl Captures {
    /// Counts a run that starts now in every capture, and returns those captures.
    pub fn join(&self) -> Vec<Arc<Capture>> {
        let all = if self.has_any.load(Acquire) { self.all.lock().clone() } else { Vec::new() };
        all.iter().for_each(|capture| capture.0.lock().started += 1);
        all
    }

    fn edit(&self, change: impl FnOnce(&mut Vec<Arc<Capture>>)) {
        let mut all = self.all.lock();
        change(&mut all);
        self.has_any.store(!all.is_empty(), Release);
    }
}

impl Capture {
    /// Keeps a run that has ended, and drops the oldest runs if there is no room.
    pub fn keep(&self, reading: &Arc<Reading>) {
        if reading.first_error.has_failed() {
            return;
        }
        let weight = reading.times().ops.len().max(RUN_WEIGHT);
        let (mut dropped, mut kept) = (Vec::new(), self.0.lock());
        kept.readings.push_back((reading.clone(), weight));
        kept.weight += weight;
        while kept.weight > kept.max_weight
            && kept.readings.len() > 1
            && let Some((oldest, weight)) = kept.readings.pop_front()
        {
            kept.weight -= weight;
            dropped.push(oldest);
        }
    }
}

impl Profiler {
    pub(crate) fn start(runtime: &Arc<Runtime>, max_weight: usize) -> Self {
        let capture = Arc::new(Capture(Mutex::new(Kept { max_weight, ..Kept::default() })));
        runtime.captures.edit(|all| all.push(capture.clone()));
        Self { runtime: runtime.clone(), capture }
    }

    /// Ends the capture. Runs that have not ended, or could not be measured, count as
    /// [dropped](Profile::dropped_runs).
    pub fn finish(self) -> Pending<Profile> {
        let Kept { readings, started, .. } = std::mem::take(&mut *self.capture.0.lock());
        let dropped = started.saturating_sub(readings.len() as u64);
        super::profile(&self.runtime, readings.into_iter().map(|kept| kept.0).collect(), dropped)
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        self.runtime.captures.edit(|all| all.retain(|other| !Arc::ptr_eq(other, &self.capture)));
    }
}

impl fmt::Debug for Profiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profiler").finish_non_exhaustive()
    }
}
