//! Detects a submission's end, from its future or from the watcher, and releases its successors.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::super::threads::{self, MutexGuard};
use super::{Ending, FutureState, Ready, State, Submission, Watched};

use super::super::stream_pool::PooledStream;
use super::super::timing::{MIN_SLEEP, TICK, Timing};
use crate::base::error::{Result, contain};

/// What the watcher needs to know of a submission that has not ended.
pub(crate) struct Progress {
    pub next_check: Instant,
    /// The streams to query for a fault: the main one, and the rest if they may be on other
    /// devices.
    pub streams: SmallVec<[Arc<PooledStream>; 1]>,
}

fn wake(wakers: impl IntoIterator<Item = Waker>) {
    for waker in wakers {
        _ = contain(|| {
            waker.wake();
            Ok(())
        });
    }
}

impl Submission {
    /// Ends a submission that has nothing on the device, once its predecessors have ended.
    pub(super) fn end_without_fence(self: &Arc<Self>, ready: &mut Ready) {
        let timing = Timing { submitted: threads::now(), expected: Duration::ZERO };
        let mut state = self.state.lock();
        state.watched =
            Some(Watched { streams: SmallVec::new(), fence: None, is_flushed: true, timing });
        if let Some(state) = self.try_end(state, ready) {
            drop(state);
            self.reactor.watch.add(self);
            self.reactor.sweep_by(Some(timing.submitted), timing.submitted);
        }
    }

    /// Called by `start` and by the `Deferred`. The later of the two ends the submission.
    pub(crate) fn end_deferred(self: &Arc<Self>, ready: &mut Ready) {
        if self.holds.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.end_without_fence(ready);
        }
    }

    /// Ends a submission that failed after it took streams. No signal will come, so a worker
    /// synchronizes them.
    pub(super) fn end_after_synchronize(
        self: &Arc<Self>,
        streams: SmallVec<[Arc<PooledStream>; 1]>,
    ) {
        let submission = self.clone();
        self.reactor.workers.spawn(move || {
            let wait =
                || streams.iter().try_for_each(|stream| stream.backend().synchronize(stream.id));
            submission.reactor.retry_until_stopped(wait);
            drop(streams);
            let mut ready = Ready::default();
            submission.end_without_fence(&mut ready);
            ready.drive_on_worker();
        });
    }

    /// Finishes the submission and returns `None` if it and its predecessors have completed.
    /// Otherwise it returns the guard.
    fn try_end<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        ready: &mut Ready,
    ) -> Option<MutexGuard<'a, State>> {
        let Some(watched) = &state.watched else { return Some(state) };
        let is_reached = watched.fence.is_none_or(|fence| fence.is_reached());
        if !(is_reached || self.reactor.fault.has_failed())
            || !state.after.iter().chain(&state.ends_after).all(|it| it.is_finished())
        {
            return Some(state);
        }
        let now = threads::now();
        let took = watched.fence.map(|_| now - watched.timing.submitted);
        let fault = self.reactor.fault.result();
        // A device that has faulted touches no more memory, but its peers may. If the reactor
        // stopped for any other reason, the work may still be running.
        let is_proven = (is_reached && took.is_some())
            || fault.as_ref().err().is_none_or(|error| {
                error.is_device_fault() && !self.reactor.has_peers.load(Ordering::SeqCst)
            });
        if !is_reached {
            self.first_error.note(fault);
        }
        let (work, spent) =
            (state.work.take(), (state.watched.take(), std::mem::take(&mut state.after)));
        drop(state);
        drop(spent);
        if took.is_some() && self.reactor.backend.may_print() {
            self.reactor.show_printed();
        }
        _ = contain(|| {
            work.into_iter().for_each(|work| {
                work.finish(Ending { is_proven, took, first_error: &self.first_error, ready })
            });
            Ok(())
        });

        let mut state = self.state.lock();
        self.is_finished.store(true, Ordering::Release);
        let State { on_submit, on_finish, ends_before, wakers, epoch, .. } =
            std::mem::replace(&mut *state, State { ended_at: Some(now), ..State::default() });
        drop(state);
        ends_before.iter().for_each(|later| later.reactor.sweep_by(Some(now), now));
        on_submit.iter().chain(&on_finish).for_each(|submission| submission.release(ready));
        drop(epoch);
        wake(wakers);
        None
    }

    /// The watcher's check of one submission, which returns `None` if that has ended. Otherwise it
    /// wakes a parked future if the end is near, and enqueues a lazy signal.
    pub(crate) fn check_progress(&self, now: Instant, ready: &mut Ready) -> Option<Progress> {
        if self.is_finished() {
            return None;
        }
        let mut state = self.try_end(self.state.lock(), ready)?;
        let future = state.future;
        let watched = state.watched.as_mut()?;
        let max_streams =
            if self.reactor.has_peers.load(Ordering::SeqCst) { usize::MAX } else { 1 };
        let (timing, streams) = (
            watched.timing,
            SmallVec::<[_; 1]>::from_iter(watched.streams.iter().take(max_streams).cloned()),
        );
        let unflushed = watched.fence.filter(|_| !std::mem::replace(&mut watched.is_flushed, true));
        let must_wake = future == FutureState::Parked && timing.is_near(now);
        let wakers = if must_wake { state.wakers.clone() } else { SmallVec::new() };
        if must_wake {
            state.future = FutureState::Spinning;
        }
        let next_check = match state.future {
            FutureState::Spinning => timing.next_check(now).max(now + TICK),
            _ => timing.next_check(now),
        };
        drop(state);
        wake(wakers);
        if let (Some(fence), Some(stream)) = (unflushed, streams.first()) {
            match self.reactor.quick_calls() {
                // A signal that cannot be enqueued is tried again at the next check.
                Some(_quick) if self.reactor.stop_on_fault(stream.flush(fence)).is_err() => {
                    self.state.lock().watched.iter_mut().for_each(|it| it.is_flushed = false);
                }
                Some(_) => {}
                None => {
                    let (reactor, stream) = (self.reactor.clone(), stream.clone());
                    self.reactor
                        .workers
                        .spawn(move || reactor.retry_until_stopped(|| stream.flush(fence)));
                }
            }
        }
        Some(Progress { next_check, streams })
    }

    /// Whether the submission has ended. It never waits, but finishes a submission that has
    /// completed.
    pub fn has_ended(&self) -> bool {
        if !self.reactor.process.is_current() {
            return true;
        }
        let mut ready = Ready::default();
        if let Some(state) =
            (!self.is_finished()).then(|| self.try_end(self.state.lock(), &mut ready)).flatten()
        {
            let is_reached = state
                .watched
                .as_ref()
                .and_then(|watched| watched.fence)
                .is_some_and(|fence| fence.is_reached());
            drop(state);
            if is_reached {
                // Only its predecessors are in the way, and they have completed on the device too.
                self.reactor.watch.try_sweep(&mut ready);
            }
        }
        ready.drive_briefly();
        self.is_finished()
    }

    /// As [`has_ended`](Self::has_ended), for a caller that will poll again: a lazy signal is
    /// enqueued now, rather than left to the watcher.
    pub fn flush_and_check(&self) -> bool {
        let mut ready = Ready::default();
        let progress = self.check_progress(threads::now(), &mut ready);
        drop(progress);
        ready.drive_briefly();
        self.has_ended()
    }

    pub fn poll(&self, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.reactor.process.ensure_current()?;
        // If this poll ends the submission, it need not wake this very future.
        self.state.lock().wakers.retain(|waker| !waker.will_wake(context.waker()));
        if self.has_ended() {
            return Poll::Ready(self.first_error.result());
        }
        let (now, mut state) = (threads::now(), self.state.lock());
        if self.is_finished() {
            return Poll::Ready(self.first_error.result());
        }
        // A submission has one future, so an older waker is stale.
        let stale = std::mem::replace(&mut state.wakers, [context.waker().clone()].into());
        let timing = state.watched.as_ref().map(|watched| watched.timing);
        let is_near = timing.is_some_and(|timing| timing.is_near(now));
        state.future = if is_near { FutureState::Spinning } else { FutureState::Parked };
        drop(state);
        drop(stale);
        if is_near {
            // On tokio this lets timers, I/O and other tasks run first. Elsewhere it wakes at once.
            _ = pin!(tokio::task::yield_now()).poll(context);
        } else {
            self.reactor.sweep_by(
                Some(timing.map_or(now + MIN_SLEEP, |timing| timing.next_check(now))),
                now,
            );
        }
        Poll::Pending
    }

    /// The submission's one future. For another, use [`successor`](Self::successor).
    pub fn ended(self: Arc<Self>) -> impl Future<Output = Result<()>> + Send {
        std::future::poll_fn(move |context| self.poll(context))
    }
}
