//! Keeps our threads out of NVIDIA's code while the process ends.
//!
//! The driver and the libraries tear themselves down in exit handlers, and a call that races with
//! those can crash. So the exit first waits for the calls under way, and lets no new one begin.
//!
//! Exit handlers run newest first, and a library may add one during any call, so an `atexit` of ours
//! cannot be sure to come first. glibc runs the exiting thread's thread-local destructors ahead of
//! them all, so the main thread has one. `atexit` serves other systems, and exits on other threads.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use crate::base::lock::{Condvar, Mutex};

use crate::base::error::{ErrorKind, Result};
use crate::base::fork::Process;

/// How long the exit waits for a call that may itself wait for a kernel that never ends.
const CALL_LIMIT: Duration = Duration::from_secs(10);
/// How long it waits for a compiler or the dynamic loader, which always end.
const LOAD_LIMIT: Duration = Duration::from_secs(120);

/// The process that first called NVIDIA's code.
static OWNER: OnceLock<Process> = OnceLock::new();
static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// How many threads are in a [`Call`] of each kind.
static CALLS: AtomicUsize = AtomicUsize::new(0);
static LOADS: AtomicUsize = AtomicUsize::new(0);
/// The time limit of each [`ExitDelay`].
static DELAYS: Mutex<Vec<Duration>> = Mutex::new(Vec::new());
static DELAY_ENDED: Condvar = Condvar::new();

thread_local! {
    /// The counter that this thread has added to.
    static COUNTED_IN: Cell<Option<&'static AtomicUsize>> = const { Cell::new(None) };
}

/// Held by a thread while it runs NVIDIA's code. Only the outermost on a thread counts.
pub(crate) struct Call {
    is_outermost: bool,
    not_send: PhantomData<*const ()>,
}

impl Call {
    /// For calls into the driver or a library.
    pub fn begin() -> Result<Self> {
        Self::counted_in(&CALLS)
    }

    /// For compiling, and for opening a library.
    pub fn begin_load() -> Result<Self> {
        Self::counted_in(&LOADS)
    }

    fn counted_in(counter: &'static AtomicUsize) -> Result<Self> {
        let call = Self { is_outermost: COUNTED_IN.get().is_none(), not_send: PhantomData };
        if call.is_outermost {
            COUNTED_IN.set(Some(counter));
            counter.fetch_add(1, SeqCst);
            OWNER.get_or_init(Process::current);
            if IS_EXITING.load(SeqCst) {
                drop(call);
                // The process is usually gone before this ends, so nobody sees an error that only
                // the exit has caused. An exit handler that waits for this thread still gets on.
                std::thread::sleep(CALL_LIMIT);
                return Err(ErrorKind::Cancelled { reason: "the process is ending" }.into());
            }
        }
        Ok(call)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if self.is_outermost {
            COUNTED_IN.take().inspect(|counter| _ = counter.fetch_sub(1, SeqCst));
        }
    }
}

/// Holds up the exit for clean-up that should still be done, and that may go on making [`Call`]s.
pub(crate) struct ExitDelay(Duration);

impl ExitDelay {
    pub const BRIEF: Duration = Duration::from_secs(5);

    /// `None` if it is too late.
    pub fn new(limit: Duration) -> Option<Self> {
        let mut delays = DELAYS.lock();
        (!IS_EXITING.load(SeqCst)).then(|| {
            delays.push(limit);
            Self(limit)
        })
    }
}

impl Drop for ExitDelay {
    fn drop(&mut self) {
        let mut delays = DELAYS.lock();
        if let Some(at) = delays.iter().position(|&limit| limit == self.0) {
            delays.swap_remove(at);
        }
        DELAY_ENDED.notify_all();
    }
}

extern "C" fn before_exit() {
    // In a forked child, the counts are of threads that do not exist.
    if !OWNER.get().is_some_and(|owner| owner.is_current()) || IS_EXITING.load(SeqCst) {
        return;
    }
    // This thread does not wait for itself, and its later calls go through.
    static EXITING_THREAD: AtomicUsize = AtomicUsize::new(1);
    COUNTED_IN.replace(Some(&EXITING_THREAD)).inspect(|own| _ = own.fetch_sub(1, SeqCst));

    let start = Instant::now();
    let mut delays = DELAYS.lock();
    while let Some(&limit) = delays.iter().max() {
        if DELAY_ENDED.wait_until(&mut delays, start + limit).timed_out() {
            break;
        }
    }
    IS_EXITING.store(true, SeqCst);
    drop(delays);

    let start = Instant::now();
    for (counter, limit) in [(&CALLS, CALL_LIMIT), (&LOADS, LOAD_LIMIT)] {
        while counter.load(SeqCst) > 0 && start.elapsed() < limit {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

/// Puts our exit handler ahead of those that have been registered so far.
pub(crate) fn register_handler() {
    // SAFETY: the handler takes no arguments and cannot unwind.
    _ = unsafe { libc::atexit(before_exit) };
}

#[cfg(all(target_os = "linux", target_env = "gnu", not(miri)))]
mod main_thread {
    struct BeforeExit;

    impl Drop for BeforeExit {
        fn drop(&mut self) {
            super::before_exit();
        }
    }

    thread_local!(static BEFORE_EXIT: BeforeExit = const { BeforeExit });

    extern "C" fn register() {
        // Another thread gets here if it loads us as a shared library, and its end is no exit.
        // SAFETY: neither call has arguments or can fail.
        if unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) } {
            BEFORE_EXIT.with(|_| {});
        }
    }

    /// The loader calls this at start-up, as the main thread may never call the crate itself.
    #[used]
    #[unsafe(link_section = ".init_array")]
    static REGISTER: extern "C" fn() = register;
}
