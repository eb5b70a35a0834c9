//! Releases driver objects on a thread of its own, because that can wait for the whole device.

use std::sync::Once;
use std::time::Duration;

use crossbeam::channel::{Sender, unbounded};
use parking_lot::{Condvar, Mutex};

type Chore = Box<dyn FnOnce() + Send>;

const LINGER: Duration = Duration::from_secs(1);

static CHORES: Mutex<Option<Sender<Chore>>> = Mutex::new(None);
/// How many calls into the driver are under way on our own threads, and whether the process is ending.
static BUSY: Mutex<(usize, bool)> = Mutex::new((0, false));
static LESS_BUSY: Condvar = Condvar::new();

unsafe extern "C" {
    fn atexit(callback: extern "C" fn()) -> std::ffi::c_int;
}

/// The driver tears itself down at exit, and a call that races with that can crash.
extern "C" fn stop_at_exit() {
    let mut busy = BUSY.lock();
    if !busy.1 {
        LESS_BUSY.wait_while_for(&mut busy, |busy| busy.0 > 0, Duration::from_secs(5));
    }
    busy.1 = true;
}

/// Makes the end of the process wait for [`Busy`] threads, before it tears down any library that has
/// been loaded so far.
pub(super) fn guard_exit() {
    // SAFETY: the callback cannot unwind. Callbacks run in the reverse of their order.
    _ = unsafe { atexit(stop_at_exit) };
}

/// Holds up the end of the process, for five seconds at most.
pub(super) struct Busy(());

impl Busy {
    /// `None` if the process is ending already.
    pub fn new() -> Option<Self> {
        let mut busy = BUSY.lock();
        (!busy.1).then(|| {
            busy.0 += 1;
            Self(())
        })
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        BUSY.lock().0 -= 1;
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
                Ok(chore) => match Busy::new() {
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
