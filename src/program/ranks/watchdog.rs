//! Aborts a communicator whose connection breaks, or whose work stands still for its time limit.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::base::lock::Mutex;

use super::Ranks;
use crate::backend::link::{Link, aborted};

const TICK: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Watch(Mutex<State>);

#[derive(Default)]
struct State {
    guards: usize,
    /// When work last ended, or began after a pause. `Some` while a worker thread is watching.
    since: Option<Instant>,
}

/// Held for as long as some work may wait for the other ranks.
pub(crate) struct WatchdogGuard(Arc<Watch>);

impl Ranks {
    /// Keeps the time limit running until the guard is dropped. Starts a worker if none is watching.
    pub fn watchdog(&self) -> WatchdogGuard {
        let mut state = self.watch.0.lock();
        state.guards += 1;
        let is_unwatched = state.guards == 1 && state.since.replace(Instant::now()).is_none();
        drop(state);
        if is_unwatched {
            let (watch, link, limit) =
                (self.watch.clone(), Arc::downgrade(&self.link), self.member.limit);
            self.runtime.reactor.workers.spawn(move || watch.run(&link, limit));
        }
        WatchdogGuard(self.watch.clone())
    }
}

impl Watch {
    /// The worker's loop. It ends when no guard is left.
    fn run(&self, link: &Weak<dyn Link>, limit: Duration) {
        loop {
            std::thread::sleep(TICK.min(limit));
            let mut state = self.0.lock();
            let (Some(link), Some(since), 1..) = (link.upgrade(), state.since, state.guards) else {
                state.since = None;
                return;
            };
            drop(state);
            if let Err(error) = link.poll() {
                link.abort(error);
            } else if since.elapsed() > limit {
                link.abort(aborted(format!(
                    "its work did not end within {limit:?}; another rank has died, or is far behind"
                )));
            }
        }
    }
}

impl Drop for WatchdogGuard {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.guards -= 1;
        state.since = Some(Instant::now());
    }
}
