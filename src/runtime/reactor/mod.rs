//! Submits work, watches for its completion, wakes futures and retires what has ended.
//!
//! Everything that runs is a [`Submission`]: a segment of a run, a host task, an op on a leased
//! stream. The ownership rules, which comments cite by number:
//!
//! 1. What the device may touch belongs to a submission until its completion is proven. If it
//!    cannot be proven, that memory leaks.
//! 2. A submission takes its place in the order when it is made. Futures only receive its result.
//! 3. A submission whose `FirstError` is set is skipped, and still ends after its predecessors.
//! 4. A fault ends every submission, present and later, with that error.
//! 5. A caller or the watcher starts only submissions that cannot block, and only a few. Workers
//!    do the rest.
//! 6. A submission waits only for submissions made before it, and for gates.

mod epoch;
mod latch;
mod stream_pool;
mod submission;
mod timing;
mod watch;
mod workers;

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use epoch::Epochs;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::Shared;
pub(crate) use latch::Latch;
pub(crate) use stream_pool::PooledStream;
use stream_pool::StreamPool;
pub(crate) use submission::{Ending, GatedMemory, Pace, Queue, Ready, Start, Submission, Work};
pub(crate) use timing::Estimate;
use watch::Watch;
pub(crate) use workers::{Workers, cores};

use super::threads::{self, AtomicBool, Mutex};
use crate::backend::Backend;
use crate::backend::stalls::QuickCalls;
use crate::base::error::{Error, ErrorKind, FirstError, Result};
use crate::base::fork::Process;

/// For how long every query of a stream may fail, with no fault, before the context counts as lost.
const QUERY_PATIENCE: Duration = Duration::from_secs(10);
/// An allocation waits only for the driver, which serves one at a time.
const ALLOCATOR_THREADS: usize = 8;

/// One executor's scheduler. As in tokio, the reactor is what turns completions into wake-ups.
pub(crate) struct Reactor {
    pub backend: Arc<dyn Backend>,
    /// For jobs that may block, even on each other.
    pub workers: Workers,
    /// For jobs that wait for no other job.
    pub allocators: Workers,
    pub process: Process,
    epochs: Epochs,
    stream_pool: Arc<StreamPool>,
    watch: Watch,
    /// The error that stopped the reactor. Nothing runs once it is set.
    fault: FirstError,
    /// Dropped at a fault, which resolves `faulted`.
    fault_sender: Mutex<Option<oneshot::Sender<()>>>,
    faulted: Shared<oneshot::Receiver<()>>,
    /// Set by a shutdown.
    is_closed: AtomicBool,
    /// Whether a submission has used another device. That device goes on after a fault of this one,
    /// so a fault no longer proves that memory is unused.
    has_peers: AtomicBool,
    /// The latches to fail at a fault or a shutdown.
    latches: Mutex<Vec<Weak<Latch>>>,
}

impl Reactor {
    pub fn new(backend: Arc<dyn Backend>) -> Arc<Self> {
        let watch = Watch::new();
        backend.wake_on_signal(watch.unparker());
        let (fault_sender, faulted) = oneshot::channel();
        Arc::new(Self {
            stream_pool: StreamPool::new(backend.clone()),
            backend,
            workers: Workers::growing(),
            allocators: Workers::up_to(ALLOCATOR_THREADS),
            process: Process::current(),
            fault_sender: Mutex::new(Some(fault_sender)),
            faulted: faulted.shared(),
            epochs: Epochs::default(),
            watch,
            fault: FirstError::default(),
            is_closed: AtomicBool::new(false),
            has_peers: AtomicBool::new(false),
            latches: Mutex::default(),
        })
    }

    /// Fails after a fault, and in a forked child.
    fn ensure_healthy(&self) -> Result<()> {
        self.process.ensure_current()?;
        self.fault.result()
    }

    /// Fails if new work must be refused: after a shutdown or a fault, and in a forked child.
    pub fn ensure_open(&self) -> Result<()> {
        self.ensure_healthy()?;
        if self.is_closed.load(Ordering::SeqCst) { Err(ErrorKind::ShutDown.into()) } else { Ok(()) }
    }

    pub fn take_stream(&self) -> Result<Arc<PooledStream>> {
        self.stop_on_fault(self.stream_pool.take())
    }

    /// A guard under which calls to the back end return quickly, or `None` if one may block now.
    pub fn quick_calls(&self) -> Option<QuickCalls> {
        QuickCalls::begin(self.backend.info().is_gpu())
    }

    /// Shows what kernels have printed: now, unless that would block. Only a fault can prevent it, and
    /// the watcher reports those.
    fn show_printed(&self) {
        match self.quick_calls() {
            Some(_quick) => _ = self.backend.show_printed(),
            None => {
                let backend = self.backend.clone();
                self.workers.spawn(move || _ = backend.show_printed());
            }
        }
    }

    /// Asks the device whether it has faulted, unless that would block.
    pub fn check(&self) -> Result<()> {
        self.ensure_healthy()?;
        let Some(_quick) = self.quick_calls() else { return Ok(()) };
        self.stop_on_fault(self.backend.query(self.take_stream()?.id)).map(drop)
    }

    /// Resolves when every submission made so far has ended.
    pub fn idle(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.process.awaits(self.epochs.end().map(drop))
    }

    /// Resolves when the device faults.
    pub async fn fault(&self) -> Error {
        _ = self.faulted.clone().await;
        self.fault.result().expect_err("the sender is dropped only after the fault is set")
    }

    /// Judges the result of a call on a stream, and returns true if the call should be repeated.
    ///
    /// A device fault stops the reactor at once. Other errors stop it after `QUERY_PATIENCE`,
    /// counted from `failing_since`, which the caller keeps between calls.
    fn must_retry(&self, result: Result<()>, failing_since: &mut Option<Instant>) -> bool {
        let Err(error) = result else {
            *failing_since = None;
            return false;
        };
        let now = threads::now();
        if error.is_device_fault() || now - *failing_since.get_or_insert(now) > QUERY_PATIENCE {
            self.stop(error);
            return false;
        }
        tracing::debug!(%error, "a stream could not be queried");
        true
    }

    /// Repeats a call on a stream until it succeeds or the reactor has stopped. Blocks.
    fn retry_until_stopped(&self, call: impl Fn() -> Result<()>) {
        let mut failing_since = None;
        while self.must_retry(call(), &mut failing_since) {
            std::thread::sleep(timing::TICK);
        }
    }

    /// Passes `result` through, and stops the reactor if it is a device fault.
    pub fn stop_on_fault<T>(&self, result: Result<T>) -> Result<T> {
        if let Some(fault) = result.as_ref().err().filter(|error| error.is_device_fault()) {
            self.stop(fault.clone());
        }
        result
    }

    /// Ends every submission with `error` (rule 4). Those on the device end at the watcher's next
    /// sweep, and their successors follow.
    fn stop(&self, error: Error) {
        self.fault.fail(error.clone());
        let sender = self.fault_sender.lock().take();
        drop(sender);
        self.fail_latches(&error);
        self.watch.unparker().unpark();
    }

    /// Refuses new work, and cancels runs that are held at a gate.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        self.fail_latches(&ErrorKind::ShutDown.into());
    }

    fn fail_latches(&self, error: &Error) {
        let latches = std::mem::take(&mut *self.latches.lock());
        latches.iter().filter_map(Weak::upgrade).for_each(|latch| latch.fail(|| error.clone()));
    }
}

/// Pushes `item`. A full list first drops its dead entries, so that its size stays in proportion to
/// the live ones.
pub(crate) fn push_pruned<T>(list: &mut Vec<T>, item: T, is_live: impl FnMut(&T) -> bool) {
    if list.len() == list.capacity() {
        list.retain(is_live);
        list.reserve(list.len());
    }
    list.push(item);
}
