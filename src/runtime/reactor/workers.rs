//! Threads for whatever may block. They start on demand and end when idle.

use std::collections::VecDeque;
use std::num::NonZero;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::threads::{self, Condvar, Mutex, MutexGuard};
use crate::base::error::contain;

/// Up to this many threads, a job that finds none idle gets a new one at once.
const EAGER_THREADS: usize = 64;
/// Past `EAGER_THREADS`, a thread is added when no job has started for this long, as the running
/// jobs may be waiting for queued ones. Past `MANY_THREADS` the delay is ten times as long.
const PATIENCE: Duration = Duration::from_millis(1);
const MANY_THREADS: usize = 512;
/// An idle worker ends after this long.
const LINGER: Duration = Duration::from_secs(2);

/// How many threads can run at once.
pub(crate) fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));
    *CORES
}

/// A thread pool for blocking jobs, like that behind tokio's `spawn_blocking`.
pub(crate) struct Workers(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    job_queued: Condvar,
    eager_threads: usize,
    /// Whether threads are added past `eager_threads` when the queue stands still.
    grows: bool,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    busy: usize,
    /// How many jobs have been taken from the queue.
    started: u64,
    /// Whether a standby thread is watching the queue, to become a worker if it stands still.
    has_standby: bool,
}

impl Workers {
    /// A pool with no limit, for jobs that may wait for each other. Every job starts in the end.
    pub fn growing() -> Self {
        Self::new(EAGER_THREADS, true)
    }

    /// A pool of at most `threads`, for jobs that wait for no other job.
    pub fn up_to(threads: usize) -> Self {
        Self::new(threads, false)
    }

    fn new(eager_threads: usize, grows: bool) -> Self {
        let (state, job_queued) = Default::default();
        Self(Arc::new(Shared { state, job_queued, eager_threads, grows }))
    }

    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        let mut state = self.0.state.lock();
        state.jobs.push_back(Box::new(job));
        self.0.job_queued.notify_one();
        if state.jobs.len() + state.busy <= state.threads {
            return;
        }
        if state.threads >= self.0.eager_threads {
            return self.0.add_standby(&mut state);
        }
        state.threads += 1;
        drop(state);
        let shared = self.0.clone();
        let serve = move || shared.serve(shared.state.lock(), LINGER);
        if let Err(error) = threads::spawn("overlane-worker", serve) {
            tracing::warn!(%error, "no worker thread could be started, so the caller does the work");
            self.0.serve(self.0.state.lock(), Duration::ZERO);
        }
    }
}

impl Shared {
    fn add_standby(self: &Arc<Self>, state: &mut State) {
        if self.grows && !state.has_standby {
            let shared = self.clone();
            let spawned = threads::spawn("overlane-worker", move || shared.stand_by());
            state.has_standby =
                spawned.inspect_err(|error| tracing::warn!(%error, "no more workers")).is_ok();
        }
    }

    /// The standby thread. It becomes a worker if the queue stands still, and ends if the queue
    /// empties.
    fn stand_by(self: &Arc<Self>) {
        let mut state = self.state.lock();
        while !state.jobs.is_empty() {
            let started = state.started;
            let patience = if state.threads < MANY_THREADS { PATIENCE } else { 10 * PATIENCE };
            MutexGuard::unlocked(&mut state, || std::thread::sleep(patience));
            if state.started == started && state.busy == state.threads {
                state.threads += 1;
                state.has_standby = false;
                self.add_standby(&mut state);
                return self.serve(state, LINGER);
            }
        }
        state.has_standby = false;
    }

    /// Runs jobs until none has come for `linger`. The caller has counted this thread in `threads`.
    fn serve(&self, mut state: MutexGuard<'_, State>, linger: Duration) {
        loop {
            if let Some(job) = state.jobs.pop_front() {
                state.busy += 1;
                state.started += 1;
                // Jobs report their own failures. Catching a panic, even from a drop, keeps the
                // counts right.
                MutexGuard::unlocked(&mut state, || {
                    _ = contain(|| {
                        job();
                        Ok(())
                    })
                });
                state.busy -= 1;
            } else if self.job_queued.wait_for(&mut state, linger).timed_out()
                && state.jobs.is_empty()
            {
                state.threads -= 1;
                return;
            }
        }
    }
}
