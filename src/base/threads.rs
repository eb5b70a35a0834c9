//! The reactor's locks, atomics, threads and clock. `testing/model` swaps in a model checker's
//! versions.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Instant;

pub(crate) use crate::base::lock::{Condvar, Mutex, MutexGuard};
use crossbeam_utils::sync::Parker;

pub(crate) fn now() -> Instant {
    Instant::now()
}

/// Spawns a detached thread with an 8 MiB stack, as users' code runs on it and expects a main
/// thread's stack.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.into()).stack_size(8 << 20).spawn(work).map(drop)
}

pub(crate) fn park_until(parker: &Parker, deadline: Instant) {
    parker.park_deadline(deadline);
}
