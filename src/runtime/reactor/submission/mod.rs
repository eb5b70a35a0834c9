//! The reactor's unit of work. A submission waits for its predecessors, starts, is watched while
//! the device works, and finishes.

mod end;
mod gated;
mod ready;
mod start;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::{Duration, Instant};

pub(crate) use gated::GatedMemory;
pub(crate) use ready::Ready;
use smallvec::SmallVec;
use start::Retry;
pub(crate) use start::{Queue, Start};

use super::Reactor;
use super::epoch::Epoch;
use super::stream_pool::{Fence, PooledStream};
use super::threads::{self, AtomicBool, AtomicUsize, Mutex};
use super::timing::Timing;
use crate::backend::StreamId;
use crate::backend::stalls::QuickCalls;
use crate::base::error::{FirstError, Result, contain};
use crate::base::lock::rank;

/// Whether a work's `start` may block, which decides the thread that calls it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pace {
    /// `start` is long or may block, so a worker calls it.
    Slow,
    /// Any thread may call `start`, unless the driver may block its calls just then.
    Quick,
    /// The thread that releases the last hold calls `start`, even if that blocks, as the work
    /// borrows from that caller.
    #[cfg_attr(not(feature = "cudarc_0_19"), allow(dead_code, reason = "only interop borrows"))]
    Immediate,
}

impl Pace {
    pub fn quick_if(is_quick: bool) -> Self {
        if is_quick { Self::Quick } else { Self::Slow }
    }
}

/// What a submission does, and the owner of what the device touches for it.
pub(crate) trait Work: Send {
    fn pace(&self) -> Pace;

    /// Enqueues or does the work. Not called if the submission has failed by then.
    fn start(&mut self, start: &mut Start<'_>) -> Result<()>;

    /// Called once, after the predecessors have finished. It must not block.
    fn finish(self: Box<Self>, ending: Ending<'_>);

    /// Called if a shut gate holds this work up. Adds the memory that the work holds to
    /// [`GatedMemory`], and the submissions that wait for that memory.
    fn add_gated(&self, _: &mut GatedMemory) {}
}

impl Work for () {
    fn pace(&self) -> Pace {
        Pace::Quick
    }

    fn start(&mut self, _: &mut Start<'_>) -> Result<()> {
        Ok(())
    }

    fn finish(self: Box<Self>, _: Ending<'_>) {}
}

/// What [`Work::finish`] is told.
pub(crate) struct Ending<'a> {
    /// False if the device may still touch the work's memory, which must then leak.
    pub is_proven: bool,
    /// From submission until the end was seen, if it went to the device.
    pub took: Option<Duration>,
    pub first_error: &'a FirstError,
    /// Takes the submissions that `finish` releases.
    pub ready: &'a mut Ready,
}

/// A piece of [`Work`] with its place in the order. Its predecessors are the submissions that it
/// follows.
pub(crate) struct Submission {
    pub reactor: Arc<Reactor>,
    pub first_error: Arc<FirstError>,
    /// True if it starts as soon as its predecessors are submitted, and waits for them on the
    /// device. Otherwise it starts when they have finished.
    is_on_device: bool,
    /// How many things keep it from starting. Its maker has one hold, until `go`.
    holds: AtomicUsize,
    is_finished: AtomicBool,
    state: Mutex<State, { rank::SUBMISSION }>,
}

#[derive(Default)]
struct State {
    work: Option<Box<dyn Work>>,
    epoch: Option<Arc<Epoch>>,
    /// The predecessors that it waits for on the device. They may be unfinished when it starts.
    after: SmallVec<[Arc<Submission>; 1]>,
    /// The predecessors that only its end waits for.
    ends_after: Vec<Arc<Submission>>,
    /// Set from the end of its start until its end is seen.
    watched: Option<Watched>,
    /// Successors to release once this one is on the device, or has ended.
    on_submit: SmallVec<[Arc<Submission>; 1]>,
    /// Successors to release once this one has ended.
    on_finish: SmallVec<[Arc<Submission>; 1]>,
    /// Successors that have this one in `ends_after`.
    ends_before: Vec<Arc<Submission>>,
    wakers: SmallVec<[Waker; 1]>,
    future: FutureState,
    /// When its end was seen.
    ended_at: Option<Instant>,
}

/// A submission that has started, as the watcher sees it.
struct Watched {
    streams: SmallVec<[Arc<PooledStream>; 1]>,
    /// `None` if it has nothing on the device.
    fence: Option<Fence>,
    /// Whether the fence's signal has been enqueued.
    is_flushed: bool,
    timing: Timing,
}

/// What the submission's future last did.
#[derive(Clone, Copy, Default, PartialEq)]
enum FutureState {
    /// It has not been polled.
    #[default]
    Absent,
    /// It polls the fence and yields, as the end is near.
    Spinning,
    /// It waits to be woken.
    Parked,
}

impl Submission {
    /// The submission is held until `go` is called.
    pub fn new(
        reactor: &Arc<Reactor>,
        first_error: Arc<FirstError>,
        is_on_device: bool,
        work: impl Work + 'static,
    ) -> Arc<Self> {
        let state = State {
            work: Some(Box::new(work)),
            epoch: Some(reactor.epochs.current()),
            ..State::default()
        };
        Arc::new(Self {
            reactor: reactor.clone(),
            first_error,
            is_on_device,
            holds: AtomicUsize::new(1),
            is_finished: AtomicBool::new(false),
            state: Mutex::new(state),
        })
    }

    /// A held submission with no work, which only marks a point in the order.
    pub fn empty(reactor: &Arc<Reactor>, first_error: Arc<FirstError>) -> Arc<Self> {
        Self::new(reactor, first_error, false, ())
    }

    /// Orders this submission, which is still held, after `earlier`. The wait is on the device if
    /// possible, and otherwise on the host.
    pub fn follow(self: &Arc<Self>, earlier: &Arc<Submission>) {
        if !self.is_on_device || !Arc::ptr_eq(&self.reactor, &earlier.reactor) {
            return self.follow_finish(earlier);
        }
        let mut state = earlier.state.lock();
        if earlier.is_finished() {
            return;
        }
        if state.watched.as_ref().is_none_or(|watched| watched.fence.is_none()) {
            self.hold();
            state.on_submit.push(self.clone());
        }
        drop(state);
        self.state.lock().after.push(earlier.clone());
    }

    /// Starts this submission, which is still held, only after `earlier` has finished.
    pub fn follow_finish(self: &Arc<Self>, earlier: &Arc<Submission>) {
        let mut state = earlier.state.lock();
        if !earlier.is_finished() {
            self.hold();
            state.on_finish.push(self.clone());
        }
    }

    /// Keeps this submission, which is still held, from finishing before `earlier`. On the device it
    /// may start sooner.
    pub fn end_after(self: &Arc<Self>, earlier: &Arc<Submission>) {
        if !self.is_on_device {
            return self.follow_finish(earlier);
        }
        let mut state = earlier.state.lock();
        if !earlier.is_finished() {
            state.ends_before.push(self.clone());
            drop(state);
            self.state.lock().ends_after.push(earlier.clone());
        }
    }

    /// An empty submission that ends after this one with the same result, to give a second future.
    pub fn successor(self: &Arc<Self>) -> Arc<Self> {
        let next = Self::empty(&self.reactor, self.first_error.clone());
        next.follow_finish(self);
        next.go();
        next
    }

    /// Keeps the submission from starting until a matching `release` or `go`.
    pub fn hold(&self) {
        self.holds.fetch_add(1, Ordering::AcqRel);
    }

    pub(super) fn has_one_hold(&self) -> bool {
        self.holds.load(Ordering::Acquire) == 1
    }

    /// Releases one hold, and puts the submission into `ready` if that was the last.
    pub fn release(self: &Arc<Self>, ready: &mut Ready) {
        if self.holds.fetch_sub(1, Ordering::AcqRel) == 1 {
            ready.push(self.clone());
        }
    }

    /// Releases one hold, and starts the submission if that was the last.
    pub fn go(self: &Arc<Self>) {
        let mut ready = Ready::default();
        self.release(&mut ready);
        ready.drive_briefly();
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished.load(Ordering::Acquire)
    }

    /// The submissions that it waits for on the device.
    pub fn predecessors(&self) -> SmallVec<[Arc<Submission>; 1]> {
        self.state.lock().after.clone()
    }

    /// When its end was seen, if it has finished.
    pub fn ended_at(&self) -> Option<Instant> {
        self.state.lock().ended_at
    }

    /// Calls `Work::pace` outside the submission's lock, as that takes locks of lower rank.
    fn pace(&self) -> Pace {
        let Some(work) = self.state.lock().work.take() else { return Pace::Quick };
        let pace = work.pace();
        self.state.lock().work = Some(work);
        pace
    }

    /// `Some` if a thread that must not block may start the submission now. Hold the guard
    /// meanwhile.
    fn quick_start(&self) -> Option<QuickCalls> {
        let (pace, may_call_device) = match self.first_error.has_failed() {
            true => (Pace::Quick, false),
            false => (self.pace(), self.is_on_device),
        };
        match pace {
            Pace::Slow => None,
            Pace::Quick if may_call_device => self.reactor.quick_calls(),
            Pace::Quick | Pace::Immediate => QuickCalls::begin(false),
        }
    }

    /// Makes `stream` wait for the predecessors that are still on the device, on other streams.
    /// Returns whether there were any.
    pub(super) fn wait_for_predecessors(&self, stream: StreamId) -> Result<bool> {
        let (after, mut has_waited) = (self.state.lock().after.clone(), false);
        for earlier in after {
            has_waited |= self.wait_for(stream, &earlier)?;
        }
        Ok(has_waited)
    }

    /// Makes `stream` wait for `earlier`, if that is on the device and on another stream. Returns whether it is.
    fn wait_for(&self, stream: StreamId, earlier: &Submission) -> Result<bool> {
        let state = earlier.state.lock();
        let pooled = state.watched.as_ref().and_then(|watched| watched.streams.first());
        let Some(pooled) = pooled.filter(|pooled| pooled.id != stream) else { return Ok(false) };
        self.reactor.backend.join(stream, (pooled.backend(), pooled.id))?;
        Ok(true)
    }

    fn start(self: &Arc<Self>, ready: &mut Ready, may_block: bool) {
        let mut state = self.state.lock();
        let Some(mut work) = state.work.take() else { return };
        self.first_error.note(self.reactor.ensure_healthy());
        drop(state);

        let mut start = Start::new(self, may_block);
        let started = match self.first_error.has_failed() {
            true => Ok(None),
            false => contain(|| work.start(&mut start)).and_then(|()| start.fence()),
        };
        let Start { streams, expected, is_lazy, is_deferred, retry, .. } = start;
        let mut state = self.state.lock();
        state.work = Some(work);
        let timing = Timing { submitted: threads::now(), expected };
        match started {
            Ok(Some(fence)) => {
                state.watched =
                    Some(Watched { streams, fence: Some(fence), is_flushed: !is_lazy, timing });
                let is_awaited = state.future == FutureState::Parked
                    || !(state.on_finish.is_empty() && state.ends_before.is_empty());
                // Watched before its successors are, so that one sweep can end them all in turn.
                self.reactor.watch.add(self);
                let next = std::mem::take(&mut state.on_submit);
                drop(state);
                self.reactor.sweep_by(is_awaited.then_some(timing.submitted), timing.submitted);
                next.iter().for_each(|submission| submission.release(ready));
            }
            unsubmitted => {
                drop(state);
                self.first_error.note(self.reactor.stop_on_fault(unsubmitted).map(drop));
                if let Some(Retry::OnWorker) = retry {
                    Ready::start_on_worker(self.clone());
                } else if let Some(Retry::After(all)) = retry {
                    self.hold();
                    all.iter().for_each(|earlier| self.follow_finish(earlier));
                    self.release(ready);
                } else if is_deferred {
                    self.end_deferred(ready);
                } else if streams.is_empty() {
                    self.end_without_fence(ready);
                } else {
                    self.end_after_synchronize(streams);
                }
            }
        }
    }
}
