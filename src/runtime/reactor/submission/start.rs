//! What a submission's work is given when it starts: streams, and ways to say how it ends.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use smallvec::SmallVec;

use super::super::Reactor;
use super::super::stream_pool::{Fence, PooledStream};
use super::super::threads::Mutex;
use super::{Ready, Submission};
use crate::backend::{Backend, Command, Origin, PinnedCounter, StreamId};
use crate::base::error::{ErrorKind, FirstError, Label, Result};

/// The context of one call to [`Work::start`](super::Work::start).
pub(crate) struct Start<'a> {
    pub(super) submission: &'a Arc<Submission>,
    /// The first is the main one, whose end is the submission's end.
    pub(super) streams: SmallVec<[Arc<PooledStream>; 1]>,
    /// A counter that the work sets to 1 itself, in place of the stream's signal.
    pub(super) counter: Option<PinnedCounter>,
    pub(super) expected: Duration,
    pub(super) is_lazy: bool,
    pub(super) is_deferred: bool,
    pub(super) retry: Option<Retry>,
    may_block: bool,
    follows_others: bool,
    has_enqueued: AtomicBool,
}

/// Submissions that would only slow each other down on the device, and so go one after another.
#[derive(Default)]
pub(crate) struct Queue(Mutex<Weak<Submission>>);

/// When `start` is called again.
pub(super) enum Retry {
    OnWorker,
    After(Vec<Arc<Submission>>),
}

/// Ends a submission whose work goes on after `start` has returned, such as an async host task.
/// Dropping it without `finish` fails the submission.
pub(crate) struct Deferred {
    submission: Arc<Submission>,
    result: Result<()>,
}

impl<'a> Start<'a> {
    pub(super) fn new(submission: &'a Arc<Submission>, may_block: bool) -> Self {
        Self {
            submission,
            streams: SmallVec::new(),
            counter: None,
            expected: Duration::ZERO,
            is_lazy: false,
            is_deferred: false,
            retry: None,
            may_block,
            follows_others: false,
            has_enqueued: AtomicBool::new(false),
        }
    }

    pub fn reactor(&self) -> &'a Reactor {
        &self.submission.reactor
    }

    pub fn backend(&self) -> &'a dyn Backend {
        &*self.submission.reactor.backend
    }

    pub fn first_error(&self) -> &'a Arc<FirstError> {
        &self.submission.first_error
    }

    /// Sets the main stream, to `own` or else to one from the pool, and makes it wait for the
    /// predecessors.
    pub fn main_stream(&mut self, own: Option<&Arc<PooledStream>>) -> Result<StreamId> {
        let pooled = own.cloned().map_or_else(|| self.submission.reactor.take_stream(), Ok)?;
        let stream = pooled.id;
        self.streams.insert(0, pooled);
        self.follows_others = self.submission.wait_for_predecessors(stream)?;
        Ok(stream)
    }

    /// Whether the main stream has been made to wait for other submissions.
    pub fn follows_others(&self) -> bool {
        self.follows_others
    }

    /// Makes the main stream wait for the last submission in `queue`. That is only for speed. Work that
    /// follows others stays out, so the queue never passes a wait on.
    pub fn take_turn(&mut self, queue: &Queue) -> Result<()> {
        if self.follows_others {
            return Ok(());
        }
        let last = std::mem::replace(&mut *queue.0.lock(), Arc::downgrade(self.submission));
        if let Some(last) = last.upgrade() {
            self.follows_others = self.submission.wait_for(self.streams[0].id, &last)?;
        }
        Ok(())
    }

    /// Whether `start` may block, which it may only on a worker.
    pub fn may_block(&self) -> bool {
        self.may_block
    }

    /// Has `start` called again on a worker. For work that turns out to be slow, and has taken no
    /// stream yet.
    pub fn retry_on_worker(&mut self) {
        self.retry = Some(Retry::OnWorker);
    }

    /// As [`retry_on_worker`](Self::retry_on_worker), once these earlier submissions have finished.
    pub fn retry_after(&mut self, earlier: Vec<Arc<Submission>>) {
        self.retry = Some(Retry::After(earlier));
    }

    /// Takes another stream, of this device or another. The work must fork it from the main stream
    /// and join it back.
    pub fn side_stream(&mut self, device: &Reactor) -> Result<StreamId> {
        if !std::ptr::eq(device, &*self.submission.reactor) {
            self.submission.reactor.has_peers.store(true, Ordering::SeqCst);
        }
        let pooled = device.take_stream()?;
        let stream = pooled.id;
        self.streams.push(pooled);
        Ok(stream)
    }

    /// Gives the side streams back to their pools. All work on them has ended.
    pub fn release_side_streams(&mut self) {
        self.streams.truncate(1);
    }

    /// # Safety
    /// The command passed the back end's check, and the work owns its memory until it finishes.
    pub unsafe fn enqueue(&self, stream: StreamId, command: Command, op: &Label) -> Result<()> {
        self.has_enqueued.store(true, Ordering::Relaxed);
        // SAFETY: the caller promises that the command has been checked and that the work owns its
        // memory. The submission keeps the work until the device has finished (rule 1).
        let enqueued = unsafe {
            self.backend().enqueue(
                stream,
                command,
                Origin { first_error: self.first_error(), op, priority: 0, is_early: false },
            )
        };
        enqueued.map_err(|error| error.in_op(op))
    }

    /// Whether [`enqueue`](Self::enqueue) has been called, so that the device may have written.
    pub fn has_enqueued(&self) -> bool {
        self.has_enqueued.load(Ordering::Relaxed)
    }

    /// The work signals its own end by setting `counter` to 1.
    pub fn ends_with(&mut self, counter: Option<PinnedCounter>) {
        self.counter = counter;
    }

    /// Predicts the time on the device, which decides when the end is polled for.
    pub fn expect(&mut self, duration: Duration) {
        self.expected = duration;
    }

    /// Leaves the completion signal to the watcher or to a later submission on the stream. For work
    /// that nobody awaits.
    pub fn signal_lazily(&mut self) {
        self.is_lazy = true;
    }

    /// Keeps the submission from ending until the result is finished or dropped.
    pub fn defer(&mut self) -> Deferred {
        self.is_deferred = true;
        // One hold for each call of `end_deferred`.
        self.submission.hold();
        self.submission.hold();
        let reason = "the async runtime dropped its host task";
        Deferred {
            submission: self.submission.clone(),
            result: Err(ErrorKind::Cancelled { reason }.into()),
        }
    }

    /// The fence that marks the work's end, or `None` if the work took no stream.
    pub(super) fn fence(&self) -> Result<Option<Fence>> {
        let Some(pooled) = self.streams.first() else { return Ok(None) };
        if let Some(counter) = self.counter {
            return Ok(Some(Fence { counter, value: 1 }));
        }
        let fence = pooled.fence();
        if !self.is_lazy {
            pooled.flush(fence)?;
        }
        Ok(Some(fence))
    }
}

impl Deferred {
    /// Ends the submission with `result`. The work must no longer use anything that the submission
    /// owns.
    pub fn finish(mut self, result: Result<()>) {
        self.result = result;
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        self.submission.first_error.note(self.result.clone());
        let mut ready = Ready::default();
        self.submission.end_deferred(&mut ready);
        ready.drive_briefly();
    }
}
