//! `base::threads` on shuttle, which chooses at every step which thread goes on.
//!
//! Time is a counter, and a timed wait may end at any moment.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use crossbeam_utils::sync::Parker;
use shuttle::rand::{Rng, thread_rng};
pub(crate) use shuttle::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

std::thread_local! {
    // All of a model's threads run on one real one.
    static NOW: Cell<Instant> = Cell::new(Instant::now());
}

pub(crate) fn now() -> Instant {
    NOW.replace(NOW.get() + Duration::from_micros(40))
}

pub(crate) fn spawn(_: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    shuttle::thread::spawn(work);
    Ok(())
}

pub(crate) fn park_until(_: &Parker, deadline: Instant) {
    shuttle::thread::yield_now();
    // Sometimes the thread oversleeps so far that the watcher ends, which is the hand-off to test.
    NOW.set(NOW.get().max(deadline) + Duration::from_millis(thread_rng().gen_range(0..2) * 40));
}

#[derive(Default)]
pub(crate) struct Mutex<T, const RANK: u8 = 0>(shuttle::sync::Mutex<T>);

pub(crate) struct MutexGuard<'a, T>(
    &'a shuttle::sync::Mutex<T>,
    Option<shuttle::sync::MutexGuard<'a, T>>,
);

impl<T, const RANK: u8> Mutex<T, RANK> {
    pub fn new(value: T) -> Self {
        Self(shuttle::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard(&self.0, Some(self.0.lock().unwrap()))
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        Some(MutexGuard(&self.0, Some(self.0.try_lock().ok()?)))
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap()
    }
}

impl<T> MutexGuard<'_, T> {
    pub fn unlocked(guard: &mut Self, work: impl FnOnce()) {
        guard.1 = None;
        work();
        guard.1 = Some(guard.0.lock().unwrap());
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.1.as_ref().unwrap()
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.1.as_mut().unwrap()
    }
}

#[derive(Default)]
pub(crate) struct Condvar;

pub(crate) struct Waited(bool);

impl Condvar {
    pub fn notify_one(&self) {}

    pub fn wait_for<T>(&self, guard: &mut MutexGuard<'_, T>, _: Duration) -> Waited {
        MutexGuard::unlocked(guard, shuttle::thread::yield_now);
        Waited(thread_rng().gen_bool(0.5))
    }
}

impl Waited {
    pub fn timed_out(&self) -> bool {
        self.0
    }
}
