//! Releases driver objects on a thread of its own, because that can wait for the whole device.

use std::time::Duration;

use crate::base::lock::Mutex;
use crossbeam_channel::{Sender, bounded, unbounded};

use crate::backend::stalls::SlowCall;
use crate::nvidia::exit::ExitDelay;

type Job = Box<dyn FnOnce() + Send>;

const LINGER: Duration = Duration::from_secs(1);

static JOBS: Mutex<Option<Sender<Job>>> = Mutex::new(None);

/// Jobs run in order. Without a thread to run it, a job is leaked.
pub(crate) fn defer(job: impl FnOnce() + Send + 'static) {
    send(Box::new(|| {
        let _slow = SlowCall::begin();
        job();
    }));
}

/// Blocks until the jobs that have been deferred so far are done.
pub(super) fn flush() {
    let (sender, receiver) = bounded::<()>(0);
    if send(Box::new(|| drop(sender))) {
        _ = receiver.recv();
    }
}

/// Returns false if no thread could be started.
fn send(job: Job) -> bool {
    let mut jobs = JOBS.lock();
    if jobs.is_none() {
        let (sender, receiver) = unbounded::<Job>();
        let serve = move || loop {
            match receiver.recv_timeout(LINGER) {
                Ok(job) => match ExitDelay::new(ExitDelay::BRIEF) {
                    Some(_delay) => job(),
                    None => std::mem::forget(job),
                },
                Err(_) if JOBS.lock().take_if(|_| receiver.is_empty()).is_some() => return,
                Err(_) => {}
            }
        };
        let thread = std::thread::Builder::new().name("overlane-cleanup".into());
        *jobs = thread.spawn(serve).ok().map(|_| sender);
    }
    match &*jobs {
        Some(sender) => sender.send(job).map_err(std::mem::forget).is_ok(),
        None => {
            std::mem::forget(job);
            false
        }
    }
}
