//! Collects the times of one run that is profiled, or whose progress is followed.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use crate::base::lock::{Condvar, Mutex, MutexGuard, rank};
use futures::channel::mpsc;

use super::loaded::LoadedProgram;
use super::probe::Probe;
use super::resolve::Resolver;
use super::status::Status;
use crate::graph::Body;
use crate::profile::{LastingWait, ReplayMiss, RunMode};
use crate::runtime::lasting::Caller;
use crate::runtime::measure::{Capture, Reading, now_us};
use crate::runtime::reactor::Submission;

const PROGRESS_EVERY: Duration = Duration::from_millis(25);

/// How far a run has got, from [`Run::progress`](crate::Run::progress).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The ops that have ended. A loop is one op.
    pub done: usize,
    /// The ops of the plan.
    pub total: usize,
}

pub(super) struct Measured {
    pub reading: Arc<Reading>,
    captures: Vec<Arc<Capture>>,
    state: Mutex<State, { rank::MEASURED }>,
    finished: Condvar,
}

#[derive(Default)]
struct State {
    /// How many ops the segments that have ended had.
    done: usize,
    running: Vec<Running>,
    awaited: Vec<Awaited>,
    has_finished: bool,
}

/// Earlier work on a lasting buffer, which the run has to wait for.
pub(super) struct Awaited {
    /// The segment that waits, or `None` if the whole run does.
    pub segment: Option<usize>,
    pub buffer: Arc<str>,
    pub submission: Arc<Submission>,
    pub caller: Caller,
}

impl Awaited {
    fn as_wait_of(&self, segment: usize) -> LastingWait {
        let ago = self.submission.ended_at().map(|at| at.elapsed()).unwrap_or_default();
        let (Caller::Run { graph: name, .. } | Caller::Job(name)) = &self.caller;
        let reading = if let Caller::Run { reading, .. } = self.caller { reading } else { None };
        LastingWait {
            segment: segment as u32,
            buffer: self.buffer.clone(),
            work: (&**name).into(),
            is_run: matches!(self.caller, Caller::Run { .. }),
            run: reading,
            until: now_us() - ago.as_secs_f64() * 1e6,
        }
    }
}

/// A segment that is on the device.
struct Running {
    segment: usize,
    probe: Arc<Probe>,
    /// `None` if it is replayed.
    miss: Option<ReplayMiss>,
}

impl Measured {
    pub fn new(program: &LoadedProgram, captures: Vec<Arc<Capture>>) -> Arc<Self> {
        let reading = Reading::new(&program.devices, &program.plan);
        Arc::new(Self { reading, captures, state: Mutex::default(), finished: Condvar::new() })
    }

    /// Leaves the time since `since_us`, which went into making a probe, out of the run's profile.
    /// Nothing else of the run may have started.
    pub fn discount(&self, since_us: f64) {
        self.reading.times().host.get_or_insert_default().called += now_us() - since_us;
    }

    pub fn waits_for(&self, awaited: impl Iterator<Item = Awaited>) {
        self.state.lock().awaited.extend(awaited);
    }

    /// For each segment that waited, the work that ended last. All of it has ended.
    fn lasting_waits(&self, program: &LoadedProgram) -> Vec<LastingWait> {
        let mut awaited = std::mem::take(&mut self.state.lock().awaited);
        awaited.sort_by_cached_key(|it| (it.segment, Reverse(it.submission.ended_at())));
        awaited.dedup_by_key(|it| it.segment);
        let segments = program.plan.0.schedule.segments.iter().enumerate();
        let firsts = Vec::from_iter(segments.filter(|it| it.1.after.is_empty()).map(|it| it.0));
        let waits = awaited.iter().flat_map(|it| {
            let held = if it.segment.is_some() { it.segment.as_slice() } else { &firsts };
            held.iter().map(|&segment| it.as_wait_of(segment))
        });
        waits.collect()
    }

    /// A segment is about to be submitted.
    pub fn begin(&self, segment: usize, probe: &Arc<Probe>, miss: Option<ReplayMiss>) {
        probe.reset();
        self.state.lock().running.push(Running { segment, probe: probe.clone(), miss });
    }

    /// The host began to submit a segment at `since_us`, and has just finished.
    pub fn submitted(&self, segment: usize, since_us: f64, arena: u32) {
        let mut times = self.reading.times();
        times.arena = arena;
        times.host.get_or_insert_default().submitted[segment] = Some((since_us, now_us()));
    }

    /// A host task or a gate has ended.
    pub fn on_host(&self, op: u32, since_us: f64) {
        self.reading.times().ops[op as usize] = Some((since_us, now_us()));
        self.state.lock().done += 1;
    }

    /// Reads the probe of a segment that has ended, before the next run of the instance resets it.
    pub fn read<'a>(
        &self,
        program: &LoadedProgram,
        segment: usize,
        instance: impl FnOnce() -> (Resolver<'a>, Option<Status>),
    ) {
        let mut state = self.state.lock();
        let Some(at) = state.running.iter().position(|it| it.segment == segment) else { return };
        let (Running { probe, miss, .. }, (resolver, status)) =
            (state.running.swap_remove(at), instance());
        let mut times = self.reading.times();
        let (seen, mut last) = (now_us(), None::<f64>);
        let is_replayed = miss.is_none();
        if program.runtime.backend().can_record() {
            times.misses.extend(miss.map(|miss| (segment as u32, miss.into())));
        }
        if is_replayed && times.mode == RunMode::Streams {
            times.mode = RunMode::Replay;
        }
        let dispatches = &program.segments[segment].dispatches;
        for (dispatch, whole) in dispatches.iter().zip(probe.spans(dispatches, is_replayed)) {
            let count = dispatch.ops.len() as f64;
            // Merged copies share their time evenly.
            let share = |nth: f64| {
                whole.map(|(start, end)| {
                    (
                        start + (end - start) * nth / count,
                        start + (end - start) * (nth + 1.0) / count,
                    )
                })
            };
            for (nth, &index) in dispatch.ops.iter().enumerate() {
                let span = if dispatch.region.is_some() {
                    probe.task_span(dispatch, nth)
                } else {
                    share(nth as f64)
                };
                let Some((_, end)) = span else { continue };
                state.done += 1;
                if dispatch.device == 0 {
                    last = Some(last.map_or(end, |last| last.max(end)));
                }
                times.ops[index as usize] = span;
                let op = resolver.plan.graph.op(index);
                let written = op.accesses.iter().filter(|access| access.mode.writes());
                match op.body {
                    Body::Loop(..) => {
                        let turns = status.zip(resolver.plan.loop_number(index));
                        times.turns.extend(turns.map(|(status, it)| (index, status.turns(it))));
                    }
                    Body::Copy | Body::Fill(_) | Body::Checkpoint if !op.lengths().is_empty() => {
                        times
                            .bytes
                            .push((index, written.map(|it| resolver.rect(it).total()).sum()));
                    }
                    _ => {}
                }
            }
        }
        self.reading.ends.lock().extend(last.map(|last| (last, seen)));
    }

    pub fn finish(&self, program: &LoadedProgram) {
        let lasting_waits = self.lasting_waits(program);
        self.reading.times().lasting_waits = lasting_waits;
        self.reading.times().host.get_or_insert_default().seen = now_us();
        self.captures.iter().for_each(|capture| capture.keep(&self.reading));
        self.state.lock().has_finished = true;
        self.finished.notify_all();
    }

    /// Sends each change in progress, until the run has finished or the receiver is dropped. Blocks.
    pub fn report(&self, program: &LoadedProgram, sender: &mpsc::UnboundedSender<Progress>) {
        let (total, mut last) = (program.plan.dag().node_count(), None);
        let mut state = self.state.lock();
        while !sender.is_closed() {
            let running = state.running.iter().flat_map(|Running { segment, probe, .. }| {
                let dispatches = program.segments[*segment].dispatches.iter().enumerate();
                dispatches.map(|(at, dispatch)| probe.ended(at, dispatch))
            });
            let (done, has_finished) = (state.done + running.sum::<usize>(), state.has_finished);
            if last < Some(done) {
                last = Some(done);
                MutexGuard::unlocked(&mut state, || {
                    _ = sender.unbounded_send(Progress { done, total })
                });
            }
            if has_finished {
                break;
            }
            self.finished.wait_while_for(&mut state, |state| !state.has_finished, PROGRESS_EVERY);
        }
    }
}
