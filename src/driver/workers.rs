//! Threads for whatever may block. They start on demand and end when idle.

use std::collections::VecDeque;
use std::num::NonZero;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::threads::{self, Condvar, Mutex, MutexGuard};
use crate::error::contain;

/// Host tasks may block for long, so a job gets a new thread rather than wait, up to this many.
const MOST_THREADS: usize = 512;
const LINGER: Duration = Duration::from_secs(2);

/// How many threads can run at once.
pub(crate) fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));
    *CORES
}

#[derive(Default)]
pub(crate) struct Workers(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    job_came: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    busy: usize,
}

impl Workers {
    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        let mut state = self.0.state.lock();
        state.jobs.push_back(Box::new(job));
        self.0.job_came.notify_one();
        if state.jobs.len() + state.busy <= state.threads || state.threads == MOST_THREADS {
            return;
        }
        state.threads += 1;
        drop(state);
        let shared = self.0.clone();
        if let Err(error) = threads::spawn("overlane-worker", move || shared.serve(LINGER)) {
            tracing::warn!(%error, "no worker thread could be started, so the caller does the work");
            self.0.serve(Duration::ZERO);
        }
    }
}

impl Shared {
    fn serve(&self, linger: Duration) {
        let mut state = self.state.lock();
        loop {
            if let Some(job) = state.jobs.pop_front() {
                state.busy += 1;
                // Jobs report their own failures. This keeps the counts right whatever they drop.
                MutexGuard::unlocked(&mut state, || {
                    _ = contain(|| {
                        job();
                        Ok(())
                    })
                });
                state.busy -= 1;
            } else if self.job_came.wait_for(&mut state, linger).timed_out()
                && state.jobs.is_empty()
            {
                state.threads -= 1;
                return;
            }
        }
    }
}
