//! Releases driver objects on a thread of its own, because that can wait for the whole device.

use std::sync::Once;
use std::time::Duration;

use crossbeam::channel::{Sender, unbounded};
use parking_lot::Mutex;

type Chore = Box<dyn FnOnce() + Send>;

const LINGER: Duration = Duration::from_secs(1);

static CHORES: Mutex<Option<Sender<Chore>>> = Mutex::new(None);
/// Held during each chore. True once the process is ending.
static IS_EXITING: Mutex<bool> = Mutex::new(false);

unsafe extern "C" {
    fn atexit(callback: extern "C" fn()) -> std::ffi::c_int;
}

/// The driver tears itself down at exit, and a call that races with that can crash.
extern "C" fn stop_at_exit() {
    if let Some(mut is_exiting) = IS_EXITING.try_lock_for(Duration::from_secs(5)) {
        *is_exiting = true;
    }
}

/// Chores run in order. Without a thread to run it, a chore is leaked.
pub(crate) fn defer(chore: impl FnOnce() + Send + 'static) {
    static REGISTER: Once = Once::new();
    // SAFETY: the callback cannot unwind. It comes after the driver's own, so it runs before them.
    REGISTER.call_once(|| _ = unsafe { atexit(stop_at_exit) });

    let mut chores = CHORES.lock();
    if chores.is_none() {
        let (sender, receiver) = unbounded::<Chore>();
        let serve = move || loop {
            match receiver.recv_timeout(LINGER) {
                Ok(chore) => match IS_EXITING.lock() {
                    is_exiting if *is_exiting => std::mem::forget(chore),
                    _held => chore(),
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
