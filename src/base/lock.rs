//! Locks with a rank, which debug builds check.
//!
//! A thread may wait for a lock only if its rank is above that of every lock which the thread holds.
//! So no two threads can wait for each other's locks. `try_lock` never waits, and is always allowed.

use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use parking_lot::WaitTimeoutResult;
use smallvec::SmallVec;

/// The lock order, from the first to be taken to the last.
pub(crate) mod rank {
    /// The reactor's list of submissions on the device. Ending those calls wakers and starts other work.
    pub const SWEEP: u8 = 1;
    /// An async host task, held while its future is polled.
    pub const HOST_TASK: u8 = 2;
    /// Held through a whole rehearsal.
    pub const REHEARSAL: u8 = 3;
    /// The vectors of `map_chunks`, held while it runs.
    pub const CHUNKS: u8 = 4;
    /// A segment's CUDA Graphs in one instance, held while the segment is submitted.
    pub const SEGMENT: u8 = 5;
    /// Lets one run in debug mode use the device at a time.
    pub const DEBUGGING: u8 = 6;
    /// The host's side of an upload or a download, held while it is staged.
    pub const TRANSFER: u8 = 7;
    /// The stream on which a closure is captured.
    pub const CAPTURE: u8 = 8;
    /// The offset between the host's clock and the device's, held while it is measured.
    pub const CLOCK: u8 = 9;
    /// The executors that watch cudarc's contexts, held while one is opened.
    #[cfg(feature = "cudarc_0_19")]
    pub const CONTEXTS: u8 = 10;
    /// A tensor's device side.
    pub const TENSOR: u8 = 11;
    /// The memory that a host buffer has at present.
    pub const HOST_BUFFER: u8 = 12;
    /// The shapes of jobs that an executor has seen.
    pub const JOBS: u8 = 13;
    /// Gives a call its place among the calls on an executor's lasting buffers.
    pub const ORDER: u8 = 14;
    /// The submissions that wait for a leased stream.
    pub const LEASE: u8 = 15;
    /// The last submission of a rank.
    pub const COLLECTIVES: u8 = 16;
    /// The work in flight on a lasting buffer.
    pub const HISTORY: u8 = 17;
    /// One submission's state. No thread holds two.
    pub const SUBMISSION: u8 = 18;
    /// A program's free instances, and the runs that wait for one.
    pub const INSTANCES: u8 = 19;
    /// Who uses an executor's shared arena, and who waits for it.
    pub const SHARED_ARENA: u8 = 20;
    /// What a run in flight owns.
    pub const RUN: u8 = 21;
    /// The segments of a measured run that are on the device.
    pub const MEASURED: u8 = 22;
    /// The times that a measured run has so far.
    pub const TIMES: u8 = 23;
    /// Held while spare memory goes back to the driver.
    pub const FREEING: u8 = 24;
    /// An executor's pools and budgets.
    pub const MEMORY: u8 = 25;
    /// A stream's last signal, or an event between lanes, held across a call into the back end.
    pub const STREAM: u8 = 26;
    /// The simulator's state, or a support kernel that is being loaded.
    pub const BACKEND: u8 = 27;
    /// Nothing is locked while such a lock is held. It is the default.
    pub const LEAF: u8 = u8::MAX;
}

#[derive(Default)]
pub(crate) struct Mutex<T, const RANK: u8 = { rank::LEAF }>(parking_lot::Mutex<T>);

pub(crate) struct MutexGuard<'a, T> {
    guard: parking_lot::MutexGuard<'a, T>,
    held: Held,
}

impl<T, const RANK: u8> Mutex<T, RANK> {
    pub const fn new(value: T) -> Self {
        Self(parking_lot::Mutex::new(value))
    }

    #[cfg_attr(debug_assertions, track_caller)]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        let held = Held::checked(RANK);
        MutexGuard { guard: self.0.lock(), held }
    }

    /// The one way to hold several locks of a rank: they are taken in the order of their addresses.
    #[cfg_attr(debug_assertions, track_caller)]
    pub fn lock_all<'a>(locks: impl Iterator<Item = &'a Self>) -> SmallVec<[MutexGuard<'a, T>; 1]> {
        let mut locks = SmallVec::<[_; 1]>::from_iter(locks);
        locks.sort_unstable_by_key(|&lock| std::ptr::from_ref(lock));
        let _checked = (!locks.is_empty()).then(|| Held::checked(RANK));
        locks
            .iter()
            .map(|lock| MutexGuard { guard: lock.0.lock(), held: Held::new(RANK) })
            .collect()
    }

    #[cfg_attr(debug_assertions, track_caller)]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        Some(MutexGuard { guard: self.0.try_lock()?, held: Held::new(RANK) })
    }

    #[cfg_attr(debug_assertions, track_caller)]
    pub fn try_lock_for(&self, limit: Duration) -> Option<MutexGuard<'_, T>> {
        let held = Held::checked(RANK);
        Some(MutexGuard { guard: self.0.try_lock_for(limit)?, held })
    }

    pub fn into_inner(self) -> T {
        self.0.into_inner()
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }
}

impl<T> MutexGuard<'_, T> {
    /// Unlocks, calls `work`, and locks again.
    pub fn unlocked<U>(this: &mut Self, work: impl FnOnce() -> U) -> U {
        this.held.suspended(|| parking_lot::MutexGuard::unlocked(&mut this.guard, work))
    }

    /// Lets a thread that waits for the lock have it first.
    #[cfg(feature = "testing")]
    pub fn bump(this: &mut Self) {
        parking_lot::MutexGuard::bump(&mut this.guard);
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

/// parking_lot's, for these guards.
#[derive(Default)]
pub(crate) struct Condvar(parking_lot::Condvar);

impl Condvar {
    pub const fn new() -> Self {
        Self(parking_lot::Condvar::new())
    }

    pub fn notify_one(&self) -> bool {
        self.0.notify_one()
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }

    pub fn wait<T>(&self, held: &mut MutexGuard<'_, T>) {
        self.0.wait(&mut held.guard);
    }

    pub fn wait_for<T>(&self, held: &mut MutexGuard<'_, T>, limit: Duration) -> WaitTimeoutResult {
        self.0.wait_for(&mut held.guard, limit)
    }

    pub fn wait_until<T>(&self, held: &mut MutexGuard<'_, T>, end: Instant) -> WaitTimeoutResult {
        self.0.wait_until(&mut held.guard, end)
    }

    pub fn wait_while<T>(&self, held: &mut MutexGuard<'_, T>, goes_on: impl FnMut(&mut T) -> bool) {
        self.0.wait_while(&mut held.guard, goes_on);
    }

    pub fn wait_while_for<T>(
        &self,
        held: &mut MutexGuard<'_, T>,
        goes_on: impl FnMut(&mut T) -> bool,
        limit: Duration,
    ) -> WaitTimeoutResult {
        self.0.wait_while_for(&mut held.guard, goes_on, limit)
    }
}

use order::Held;

#[cfg(not(debug_assertions))]
mod order {
    pub struct Held;

    impl Held {
        pub fn new(_: u8) -> Self {
            Self
        }

        pub fn checked(_: u8) -> Self {
            Self
        }

        pub fn suspended<U>(&self, work: impl FnOnce() -> U) -> U {
            work()
        }
    }
}

#[cfg(debug_assertions)]
mod order {
    use std::cell::RefCell;
    use std::panic::Location;

    type Entry = (u8, &'static Location<'static>);

    thread_local! {
        /// The ranks of the locks that this thread holds, and where it took them. The list is gone
        /// while the thread ends, and nothing is checked then.
        static HELD: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
    }

    /// Keeps a lock on its thread's list.
    pub struct Held(Entry);

    impl Held {
        #[track_caller]
        pub fn new(rank: u8) -> Self {
            let this = Self((rank, Location::caller()));
            this.list();
            this
        }

        #[track_caller]
        pub fn checked(rank: u8) -> Self {
            let conflict =
                HELD.try_with(|held| held.borrow().iter().copied().find(|it| it.0 >= rank));
            if let Ok(Some((other, there))) = conflict {
                let here = Location::caller();
                let problem =
                    format!("lock order: rank {rank} at {here}, under rank {other} from {there}");
                // A panic would become the error of one run, which a test may expect.
                if cfg!(feature = "testing") {
                    eprintln!("{problem}");
                    std::process::abort();
                }
                tracing::error!("{problem}");
            }
            Self::new(rank)
        }

        pub fn suspended<U>(&self, work: impl FnOnce() -> U) -> U {
            self.unlist();
            let result = work();
            self.list();
            result
        }

        fn list(&self) {
            _ = HELD.try_with(|held| held.borrow_mut().push(self.0));
        }

        fn unlist(&self) {
            _ = HELD.try_with(|held| {
                let mut held = held.borrow_mut();
                held.iter().rposition(|it| *it == self.0).map(|at| held.remove(at))
            });
        }
    }

    impl Drop for Held {
        fn drop(&mut self) {
            self.unlist();
        }
    }
}
