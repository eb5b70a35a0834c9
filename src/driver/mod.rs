//! Submits work, watches for its completion, wakes futures and retires what has ended.
//!
//! Everything that runs is a [`Task`]: a segment of a run, a host task, an op on a leased stream.
//! The ownership rules, which `unsafe` blocks cite by number:
//!
//! 1. What the device may touch belongs to a task until its completion is proven. If it cannot be
//!    proven, that memory leaks.
//! 2. A task takes its place in the order when it is made. Futures only receive.
//! 3. A task whose verdict has failed is skipped, and still ends after those before it.
//! 4. A fault ends every task, present and later, with that error.
//! 5. A caller or the watcher starts only tasks that cannot block, and only a few. Workers do the rest.
//! 6. A task waits only for tasks made before it, and for gates.

mod epoch;
mod latch;
mod queue;
mod start;
mod task;
mod timing;
mod watch;
mod workers;

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use epoch::Epochs;
pub(crate) use latch::Latch;
pub(crate) use queue::Queue;
use queue::Queues;
pub(crate) use start::Start;
pub(crate) use task::{Ending, Ready, Stalled, Task, Work};
pub(crate) use timing::Estimate;
use watch::Watch;
use workers::Workers;
pub(crate) use workers::cores;

use super::threads::{self, AtomicBool, Mutex};
use crate::backend::Backend;
use crate::error::{Error, ErrorKind, Result, Verdict};

pub(crate) struct Driver {
    pub backend: Arc<dyn Backend>,
    pub workers: Workers,
    pub epochs: Epochs,
    queues: Arc<Queues>,
    watch: Watch,
    /// Set once nothing more can run.
    fault: Verdict,
    is_closed: AtomicBool,
    /// Whether its tasks have used other devices, which go on when one of them faults.
    has_peers: AtomicBool,
    latches: Mutex<Vec<Weak<Latch>>>,
}

impl Driver {
    pub fn new(backend: Arc<dyn Backend>) -> Arc<Self> {
        let watch = Watch::new();
        backend.wake_on_signal(watch.unparker());
        Arc::new(Self {
            queues: Queues::new(backend.clone()),
            backend,
            workers: Workers::default(),
            epochs: Epochs::default(),
            watch,
            fault: Verdict::default(),
            is_closed: AtomicBool::new(false),
            has_peers: AtomicBool::new(false),
            latches: Mutex::default(),
        })
    }

    /// Whether new work may come.
    pub fn admit(&self) -> Result<()> {
        self.fault.result()?;
        if self.is_closed.load(Ordering::SeqCst) { Err(ErrorKind::ShutDown.into()) } else { Ok(()) }
    }

    pub fn queue(&self) -> Result<Arc<Queue>> {
        self.noting(self.queues.take())
    }

    /// Asks the device whether it has faulted, without waiting.
    pub fn check(&self) -> Result<()> {
        self.fault.result()?;
        self.noting(self.backend.query(self.queue()?.id)).map(drop)
    }

    /// Stops the driver if a call has met a device fault.
    pub fn noting<T>(&self, result: Result<T>) -> Result<T> {
        if let Some(fault) = result.as_ref().err().filter(|error| error.is_device_fault()) {
            self.stop(fault.clone());
        }
        result
    }

    /// Rule 4. Tasks on the device end at the watcher's next sweep, and the rest follow them.
    fn stop(&self, error: Error) {
        self.fault.fail(error.clone());
        self.break_latches(&error);
        self.watch.unparker().unpark();
    }

    /// Refuses new work, and cancels runs that are held at a gate.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        self.break_latches(&ErrorKind::ShutDown.into());
    }

    fn break_latches(&self, error: &Error) {
        let latches = std::mem::take(&mut *self.latches.lock());
        latches.iter().filter_map(Weak::upgrade).for_each(|latch| latch.fail(|| error.clone()));
    }
}

/// Removes dead entries whenever a list is full, so that it stays in proportion to its live ones.
pub(crate) fn push_pruned<T>(list: &mut Vec<T>, item: T, is_live: impl FnMut(&T) -> bool) {
    if list.len() == list.capacity() {
        list.retain(is_live);
        list.reserve(list.len());
    }
    list.push(item);
}
