//! Releases driver objects on a thread of its own, because that can wait for the whole device.

use std::time::Duration;

use crate::base::lock::Mutex;
use crossbeam_channel::{Sender, bounded, unbounded};

use crate::backend::stalls::SlowCall;
use crate::nvidia::exit::ExitDelay;

type Chore = Box<dyn FnOnce() + Send>;

const LINGER: Duration = Duration::from_secs(1);

static CHORES: Mutex<Option<Sender<Chore>>> = Mutex::new(None);

/// Chores run in order. Without a thread to run it, a chore is leaked.
pub(crate) fn defer(chore: impl FnOnce() + Send + 'static) {
    send(Box::new(|| {
        let _slow = SlowCall::begin();
        chore();
    }));
}

/// Blocks until the chores that have been deferred so far are done.
pub(super) fn flush() {
    let (sender, receiver) = bounded::<()>(0);
    if send(Box::new(|| drop(sender))) {
        _ = receiver.recv();
    }
}

/// Returns false if no thread could be started.
fn send(chore: Chore) -> bool {
    let mut chores = CHORES.lock();
    if chores.is_none() {
        let (sender, receiver) = unbounded::<Chore>();
        let serve = move || loop {
            match receiver.recv_timeout(LINGER) {
                Ok(chore) => match ExitDelay::new(ExitDelay::BRIEF) {
                    Some(_delay) => chore(),
                    None => std::mem::forget(chore),
                },
                Err(_) if CHORES.lock().take_if(|_| receiver.is_empty()).is_some() => return,
                Err(_) => {}
            }
        };
        let thread = std::thread::Builder::new().name("overlane-cleanup".into());
        *chores = thread.spawn(serve).ok().map(|_| sender);
    }
    match &*chores {
        Some(sender) => sender.send(chore).map_err(std::mem::forget).is_ok(),
        None => {
            std::mem::forget(chore);
            false
        }
    }
}
