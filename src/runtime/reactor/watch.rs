//! The watcher: one thread that polls for completions and faults. It ends when nothing is in
//! flight.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crossbeam_queue::SegQueue;
use crossbeam_utils::sync::{Parker, Unparker};
use smallvec::SmallVec;

use super::threads::{self, AtomicBool, AtomicU64, Mutex};
use super::timing::{MAX_SLEEP, TICK};
use super::{PooledStream, Reactor, Ready, Submission};
use crate::base::error::Error;
use crate::base::lock::rank;

/// A faulted device writes no more counters, so the watcher also queries a stream this often.
const FAULT_CHECK: Duration = Duration::from_millis(10);
/// The watcher goes on this long after the last submission, so that a busy caller need not wake it.
const LINGER: Duration = Duration::from_millis(30);
const STARTS_PER_SWEEP: usize = 64;
/// The alarm while there is no watcher thread: later than any request.
const NO_ALARM: u64 = u64::MAX;

/// The submissions that have started and not ended. A sweep checks each of them once.
pub(super) struct Watch {
    /// Added since the last sweep. Lock-free, so that submitting never waits for a sweep.
    incoming: SegQueue<Arc<Submission>>,
    /// In the order of submission.
    submissions: Mutex<Vec<Arc<Submission>>, { rank::SWEEP }>,
    /// `Some` while there is no watcher thread. A new thread takes it, and puts it back as it ends.
    parker: Mutex<Option<Parker>>,
    unparker: Unparker,
    origin: Instant,
    /// The thread sweeps again by this time, in nanoseconds from `origin`.
    alarm: AtomicU64,
    /// Whether a worker is querying the device for a fault.
    is_querying: AtomicBool,
}

impl Watch {
    pub fn new() -> Self {
        let parker = Parker::new();
        Self {
            incoming: SegQueue::new(),
            submissions: Mutex::default(),
            unparker: parker.unparker().clone(),
            parker: Mutex::new(Some(parker)),
            origin: threads::now(),
            alarm: AtomicU64::new(NO_ALARM),
            is_querying: AtomicBool::new(false),
        }
    }

    pub fn unparker(&self) -> Unparker {
        self.unparker.clone()
    }

    /// The caller then calls `Reactor::sweep_by`.
    pub fn add(&self, submission: &Arc<Submission>) {
        self.incoming.push(submission.clone());
    }

    fn nanos(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.origin).as_nanos() as u64
    }

    /// Sweeps on the caller's thread, unless a sweep is under way. This lets a future end the
    /// predecessors of its own submission.
    pub fn try_sweep(&self, ready: &mut Ready) {
        if let Some(mut submissions) = self.submissions.try_lock() {
            self.sweep(&mut submissions, ready);
        }
    }

    /// Ends the submissions that have completed. Returns when to sweep next, and the streams to
    /// query for a fault: those of the oldest submission that has any.
    fn sweep(
        &self,
        submissions: &mut Vec<Arc<Submission>>,
        ready: &mut Ready,
    ) -> (Option<Instant>, SmallVec<[Arc<PooledStream>; 1]>) {
        submissions.extend((0..self.incoming.len()).map_while(|_| self.incoming.pop()));
        let (now, mut next, mut streams) = (threads::now(), None::<Instant>, SmallVec::new());
        submissions.retain(|submission| {
            let Some(progress) = submission.check_progress(now, ready) else { return false };
            next = Some(next.map_or(progress.next_check, |next| next.min(progress.next_check)));
            if streams.is_empty() {
                streams = progress.streams;
            }
            true
        });
        (next, streams)
    }
}

impl Reactor {
    /// Makes the watcher sweep by `time`, or with `None` within `MAX_SLEEP`. Starts its thread if
    /// there is none.
    pub(super) fn sweep_by(self: &Arc<Self>, time: Option<Instant>, now: Instant) {
        let watch = &self.watch;
        let wanted = watch.nanos(time.unwrap_or(now + MAX_SLEEP));
        if watch.alarm.load(SeqCst) <= wanted || watch.alarm.fetch_min(wanted, SeqCst) <= wanted {
            return;
        }
        let Some(parker) = watch.parker.lock().take() else { return watch.unparker.unpark() };
        let reactor = self.clone();
        if let Err(error) = threads::spawn("overlane-watcher", move || reactor.run_watcher(parker))
        {
            self.stop(Error::no_thread(error));
            let mut ready = Ready::default();
            watch.try_sweep(&mut ready);
            ready.drive_briefly();
        }
    }

    /// Queries `streams` for a fault. If the driver may block now, a worker does it, one at a time.
    fn query_for_fault(
        self: &Arc<Self>,
        streams: SmallVec<[Arc<PooledStream>; 1]>,
        failing_since: &mut Option<Instant>,
    ) {
        let query = move || streams.iter().try_for_each(|it| it.backend().query(it.id).map(drop));
        if let Some(_quick) = self.quick_calls() {
            self.must_retry(query(), failing_since);
        } else if !self.watch.is_querying.swap(true, SeqCst) {
            let reactor = self.clone();
            self.workers.spawn(move || {
                _ = reactor.stop_on_fault(query());
                reactor.watch.is_querying.store(false, SeqCst);
            });
        }
    }

    fn run_watcher(self: Arc<Self>, parker: Parker) {
        let watch = &self.watch;
        let (mut last_busy, mut last_check) = (threads::now(), threads::now());
        let mut failing_since = None;
        loop {
            // A `sweep_by` during the sweep lowers the alarm again, and is not lost.
            watch.alarm.store(watch.nanos(threads::now() + MAX_SLEEP), SeqCst);
            let (had_incoming, mut ready) = (!watch.incoming.is_empty(), Ready::default());
            let (next, streams) = watch.sweep(&mut watch.submissions.lock(), &mut ready);
            ready.drive_up_to(STARTS_PER_SWEEP);
            let now = threads::now();
            if had_incoming || next.is_some() {
                last_busy = now;
            }
            if !streams.is_empty() && now - last_check >= FAULT_CHECK && !self.fault.has_failed() {
                last_check = now;
                self.query_for_fault(streams, &mut failing_since);
            } else {
                drop(streams);
            }
            if now - last_busy > LINGER {
                let mut idle_parker = watch.parker.lock();
                watch.alarm.store(NO_ALARM, SeqCst);
                if watch.incoming.is_empty()
                    && watch
                        .submissions
                        .try_lock()
                        .is_some_and(|submissions| submissions.is_empty())
                {
                    *idle_parker = Some(parker);
                    return;
                }
                continue;
            }
            let next = watch.nanos(next.unwrap_or(now + TICK));
            let alarm = watch.alarm.fetch_min(next, SeqCst).min(next);
            threads::park_until(&parker, watch.origin + Duration::from_nanos(alarm));
        }
    }
}
