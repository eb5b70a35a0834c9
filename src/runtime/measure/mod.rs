//! Times taken on a device, and how they become a [`Profile`].

mod clock;
mod profiler;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use crate::base::lock::{Mutex, MutexGuard, rank};
pub(crate) use clock::{Cells, Clock, now_us};
pub use profiler::Profiler;
pub(crate) use profiler::{Capture, Captures};

use crate::base::error::FirstError;
use crate::base::pending::Pending;
use crate::plan::Plan;
use crate::profile::{HostTimes, Outline, Profile, RunMode, RunTimes};
use crate::runtime::Runtime;

/// The times of one run, as they come in. Device times are not yet corrected for clock drift.
pub(crate) struct Reading {
    /// No other reading has it. The run's `lasting_waits` name other runs by theirs.
    pub number: u64,
    times: Mutex<RunTimes<Plan>, { rank::TIMES }>,
    /// Weak to avoid a cycle: a runtime holds its captures, and those hold readings.
    devices: Vec<Weak<Runtime>>,
    /// Fails if a part of the run could not be measured. The run itself goes on.
    pub first_error: FirstError,
    /// For each segment, the last moment that the device timed, and when the host saw it end.
    pub ends: Mutex<Vec<(f64, f64)>>,
}

impl Reading {
    /// For a run that is called now.
    pub fn new(devices: &[Arc<Runtime>], plan: &Plan) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (called, is_gpu) = (now_us(), devices[0].backend().info().is_gpu());
        let submitted = vec![None; plan.0.schedule.segments.len()];
        let times = Mutex::new(RunTimes {
            outline: plan.clone(),
            mode: if is_gpu { RunMode::Streams } else { RunMode::Cpu },
            arena: 0,
            ops: Vec::new(),
            bytes: Vec::new(),
            turns: Vec::new(),
            misses: Vec::new(),
            lasting_waits: Vec::new(),
            host: Some(HostTimes { called, submitted, seen: called, woke: None }),
        });
        Arc::new(Self {
            number: NEXT.fetch_add(1, Ordering::Relaxed),
            times,
            devices: devices.iter().map(Arc::downgrade).collect(),
            first_error: FirstError::default(),
            ends: Mutex::default(),
        })
    }

    /// Locks the times. The list of ops is sized here and not in `new`, to keep the call to `run`
    /// short.
    pub fn times(&self) -> MutexGuard<'_, RunTimes<Plan>> {
        let mut times = self.times.lock();
        let ops = times.outline.dag().node_count();
        times.ops.resize(ops, None);
        times
    }

    /// Records that the run's future has been woken.
    pub fn woke(&self) {
        self.times().host.get_or_insert_default().woke = Some(now_us());
    }
}

/// Builds a profile on a worker, with all times on the host's clock. `dropped` counts the runs that
/// are left out.
pub(crate) fn profile(
    runtime: &Arc<Runtime>,
    readings: Vec<Arc<Reading>>,
    dropped: u64,
) -> Pending<Profile> {
    Pending::new(runtime.blocking(move |runtime| {
        readings.iter().try_for_each(|reading| reading.first_error.result())?;
        let (on_host_clock, mut outlines) = (Clock::correction(runtime), HashMap::new());
        // Measuring the clock on a busy device shifts its times later. No segment can end after the
        // host saw it end, so the largest such excess is subtracted.
        let ends = readings.iter().flat_map(|reading| reading.ends.lock().clone());
        let late = ends.map(|(last, seen)| on_host_clock(last) - seen).fold(0.0, f64::max);
        let mut others = HashMap::new();
        let positions = HashMap::<_, _>::from_iter(readings.iter().map(|it| it.number).zip(0..));
        let runs = readings.iter().map(|reading| {
            let mut run = reading.times().clone();
            for wait in &mut run.lasting_waits {
                wait.run = wait.run.and_then(|number| positions.get(&number).copied());
            }
            visit_device_times(&mut run, |device, at| match &reading.devices[device] {
                _ if device == 0 => *at = on_host_clock(*at) - late,
                other => {
                    let correction = others
                        .entry(other.as_ptr())
                        .or_insert_with(|| other.upgrade().map(|it| Clock::correction(&it)));
                    correction.iter().for_each(|correction| *at = correction(*at));
                }
            });
            let plan = &run.outline.0;
            let outline = outlines
                .entry(Arc::as_ptr(plan))
                .or_insert_with(|| Arc::new(Outline::new(plan)))
                .clone();
            run.with_outline(outline)
        });
        Ok(Profile::new(&runtime.backend().info().name, runs.collect(), dropped))
    }))
}

/// Visits each moment that a device has timed, with that device.
fn visit_device_times(run: &mut RunTimes<Plan>, mut visit: impl FnMut(usize, &mut f64)) {
    for (op, span) in
        run.outline.dag().node_weights().zip(&mut run.ops).filter(|(op, _)| !op.is_on_host())
    {
        span.iter_mut().flat_map(|(start, end)| [start, end]).for_each(|at| visit(op.device(), at));
    }
}
