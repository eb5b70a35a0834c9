//! All that the driver takes from the system: locks, atomics, threads and the time. `model` puts a
//! model checker in its place.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Instant;

pub(crate) use crate::base::lock::{Condvar, Mutex, MutexGuard};
use crossbeam_utils::sync::Parker;

pub(crate) fn now() -> Instant {
    Instant::now()
}

/// Users' code runs on these threads, and is written for a main thread's stack.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.into()).stack_size(8 << 20).spawn(work).map(drop)
}

pub(crate) fn park_until(parker: &Parker, deadline: Instant) {
    parker.park_deadline(deadline);
}
