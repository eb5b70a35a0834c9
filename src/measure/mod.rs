//! Times taken on a device, and how they become a [`Profile`].

mod clock;
mod profiler;
mod stopwatch;

use std::collections::HashMap;
use std::sync::Arc;

pub(crate) use clock::{Cells, Clock, now_us};
use parking_lot::{Mutex, MutexGuard};
pub use profiler::Profiler;
pub(crate) use profiler::{Capture, Captures};
pub use stopwatch::{Laps, Stopwatch};

use crate::pending::Pending;
use crate::plan::Plan;
use crate::profile::{HostTimes, Outline, Profile, RunMode, RunTimes};
use crate::runtime::Runtime;

/// The times of one run, while they come in. Those of the device are still on its own clock's rate.
pub(crate) struct Reading(Mutex<RunTimes<Plan>>);

impl Reading {
    /// For a run that is called now.
    pub fn new(runtime: &Runtime, plan: &Plan) -> Arc<Self> {
        let (called, is_gpu) = (now_us(), runtime.backend().info().is_gpu());
        let submitted = vec![None; plan.0.schedule.segments.len()];
        Arc::new(Self(Mutex::new(RunTimes {
            outline: plan.clone(),
            mode: if is_gpu { RunMode::Streams } else { RunMode::Cpu },
            arena: 0,
            ops: Vec::new(),
            bytes: Vec::new(),
            turns: Vec::new(),
            host: Some(HostTimes { called, submitted, seen: called, woke: None }),
        })))
    }

    /// The list of ops is made here, so that the call to `run` stays short.
    pub fn times(&self) -> MutexGuard<'_, RunTimes<Plan>> {
        let mut times = self.0.lock();
        let ops = times.outline.dag().node_count();
        times.ops.resize(ops, None);
        times
    }

    pub fn woke(&self) {
        self.times().host.get_or_insert_default().woke = Some(now_us());
    }
}

pub(crate) fn profile(
    runtime: &Arc<Runtime>,
    readings: Vec<Arc<Reading>>,
    dropped: u64,
) -> Pending<Profile> {
    Pending::new(runtime.blocking(move |runtime| {
        let (on_host_clock, mut outlines) = (Clock::correction(runtime), HashMap::new());
        let runs = readings.iter().map(|reading| {
            let mut times = reading.times().clone();
            let plan = times.outline.clone();
            for (op, span) in plan.dag().node_weights().zip(&mut times.ops) {
                if let Some((start, end)) = span.as_mut().filter(|_| !op.is_on_host()) {
                    (*start, *end) = (on_host_clock(*start), on_host_clock(*end));
                }
            }
            let outline = outlines
                .entry(Arc::as_ptr(&plan.0))
                .or_insert_with(|| Arc::new(Outline::new(&plan.0)));
            times.with_outline(outline.clone())
        });
        Ok(Profile::new(&runtime.backend().info().name, runs.collect(), dropped))
    }))
}
