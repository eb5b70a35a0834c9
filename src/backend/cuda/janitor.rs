//! Releases driver objects on a thread of its own, because that can wait for the whole device.

use std::sync::Once;
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, unbounded};
use parking_lot::{Condvar, Mutex};

type Chore = Box<dyn FnOnce() + Send>;

const LINGER: Duration = Duration::from_secs(1);

static CHORES: Mutex<Option<Sender<Chore>>> = Mutex::new(None);
static CALLS: Mutex<Calls> = Mutex::new(Calls { limits: Vec::new(), is_ending: false });
static LESS_BUSY: Condvar = Condvar::new();

/// The calls into the driver that are under way on our own threads.
struct Calls {
    /// For each, how long it may hold up the end of the process.
    limits: Vec<Duration>,
    is_ending: bool,
}

unsafe extern "C" {
    fn atexit(callback: extern "C" fn()) -> std::ffi::c_int;
}

/// The driver tears itself down at exit, and a call that races with that can crash.
extern "C" fn stop_at_exit() {
    let (mut calls, start) = (CALLS.lock(), Instant::now());
    while let Some(&limit) = calls.limits.iter().max().filter(|_| !calls.is_ending) {
        if LESS_BUSY.wait_until(&mut calls, start + limit).timed_out() {
            break;
        }
    }
    calls.is_ending = true;
}

/// Makes the end of the process wait for [`Busy`] threads, before it tears down any library that has
/// been loaded so far.
pub(super) fn guard_exit() {
    // SAFETY: the callback cannot unwind. Callbacks run in the reverse of their order.
    _ = unsafe { atexit(stop_at_exit) };
}

/// Holds up the end of the process, for a limited time.
pub(super) struct Busy(Duration);

impl Busy {
    /// Enough for a call that ends at all: one may wait for work that never will.
    pub const BRIEFLY: Duration = Duration::from_secs(5);

    /// `None` if the process is ending already.
    pub fn new(limit: Duration) -> Option<Self> {
        let mut calls = CALLS.lock();
        (!calls.is_ending).then(|| {
            calls.limits.push(limit);
            Self(limit)
        })
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let limits = &mut CALLS.lock().limits;
        if let Some(at) = limits.iter().position(|&limit| limit == self.0) {
            limits.swap_remove(at);
        }
        LESS_BUSY.notify_all();
    }
}

/// Chores run in order. Without a thread to run it, a chore is leaked.
pub(crate) fn defer(chore: impl FnOnce() + Send + 'static) {
    static REGISTER: Once = Once::new();
    REGISTER.call_once(guard_exit);
    let mut chores = CHORES.lock();
    if chores.is_none() {
        let (sender, receiver) = unbounded::<Chore>();
        let serve = move || loop {
            match receiver.recv_timeout(LINGER) {
                Ok(chore) => match Busy::new(Busy::BRIEFLY) {
                    Some(_busy) => chore(),
                    None => std::mem::forget(chore),
                },
                Err(_) if CHORES.lock().take_if(|_| receiver.is_empty()).is_some() => return,
                Err(_) => {}
            }
        };
        let thread = std::thread::Builder::new().name("overlane-janitor".into());
        *chores = thread.spawn(serve).ok().map(|_| sender);
    }
    match &*chores {
        Some(sender) => std::mem::forget(sender.send(Box::new(chore))),
        None => std::mem::forget(chore),
    }
}
