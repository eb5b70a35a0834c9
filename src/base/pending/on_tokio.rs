//! Runs async host tasks on tokio, and keeps them going while `wait` blocks that runtime's threads.
//!
//! A blocked thread polls the host tasks itself. That is not enough for a future that needs the
//! runtime's timers, I/O or other tasks, so such a future fails after a timeout instead of hanging.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use crate::base::lock::{Mutex, rank};
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::runtime::{Handle, Id};

use crate::base::error::{ErrorKind, Result};

/// For how long every thread of a runtime may be blocked before its host tasks fail.
const BLOCKED_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a blocked thread polls the runtime's host tasks.
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How often a blocked thread checks for new host tasks while there are none.
const IDLE_INTERVAL: Duration = Duration::from_millis(10);

/// The host tasks that have not ended, by address.
static HOST_TASKS: Mutex<BTreeMap<usize, Arc<HostTask>>> = Mutex::new(BTreeMap::new());
/// For each blocked thread, its runtime and the time at which it blocked.
static BLOCKED: Mutex<Vec<(Id, Instant)>> = Mutex::new(Vec::new());

struct HostTask {
    runtime: Id,
    spawned: Instant,
    state: Mutex<State, { rank::HOST_TASK }>,
}

struct State {
    /// The future must be dropped first, as it may use memory that `Finish` releases.
    work: Option<(BoxFuture<'static, Result<()>>, Finish)>,
    /// The waker of the tokio task that drives this host task.
    waker: Waker,
}

type Finish = Box<dyn FnOnce(Result<()>) + Send>;

impl State {
    fn poll(&mut self) {
        let context = &mut Context::from_waker(&self.waker);
        if let Some(Poll::Ready(result)) = self.work.as_mut().map(|it| it.0.poll_unpin(context)) {
            self.end(result);
        }
    }

    fn end(&mut self, result: Result<()>) {
        if let Some((future, finish)) = self.work.take() {
            drop(future);
            finish(result);
        }
    }
}

/// Owned by the tokio task, so that dropping the runtime drops the work.
struct DropGuard(Arc<HostTask>);

impl Drop for DropGuard {
    fn drop(&mut self) {
        HOST_TASKS.lock().remove(&Arc::as_ptr(&self.0).addr());
        let work = self.0.state.lock().work.take();
        drop(work);
    }
}

/// Spawns a host task. `finish` gets the future's result, or is dropped uncalled if the runtime
/// shuts down first.
pub(crate) fn spawn(
    runtime: &Handle,
    future: impl Future<Output = Result<()>> + Send + 'static,
    finish: impl FnOnce(Result<()>) + Send + 'static,
) {
    let state =
        State { work: Some((future.boxed(), Box::new(finish))), waker: Waker::noop().clone() };
    let task = Arc::new(HostTask {
        runtime: runtime.id(),
        spawned: Instant::now(),
        state: Mutex::new(state),
    });
    HOST_TASKS.lock().insert(Arc::as_ptr(&task).addr(), task.clone());
    let guard = DropGuard(task);
    runtime.spawn(poll_fn(move |context| {
        let mut state = guard.0.state.lock();
        state.waker.clone_from(context.waker());
        state.poll();
        if state.work.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }));
}

/// A thread that should be running a tokio runtime's tasks, and is in `wait` instead.
pub(super) struct BlockedThread {
    runtime: Handle,
    since: Instant,
}

impl BlockedThread {
    /// Registers the current thread as blocked. `None` if the thread does not run tokio tasks, as
    /// with a `spawn_blocking` thread.
    pub fn of_runtime() -> Option<Self> {
        let runtime = Handle::try_current().ok().filter(|_| runs_tokio_tasks())?;
        let since = Instant::now();
        BLOCKED.lock().push((runtime.id(), since));
        Some(Self { runtime, since })
    }

    /// When the last of the runtime's workers blocked, or `None` if any is still free.
    fn all_blocked_since(&self) -> Option<Instant> {
        let blocked = BLOCKED.lock();
        let ours = blocked.iter().filter(|it| it.0 == self.runtime.id()).map(|it| it.1);
        ours.clone().max().filter(|_| ours.count() >= self.runtime.metrics().num_workers())
    }

    /// Polls each host task of the runtime once. Returns how long to sleep before the next call.
    pub fn poll_host_tasks(&self) -> Duration {
        let is_ours = |task: &&Arc<HostTask>| task.runtime == self.runtime.id();
        let tasks = Vec::from_iter(HOST_TASKS.lock().values().filter(is_ours).cloned());
        let blocked_since = self.all_blocked_since();
        for task in &tasks {
            // A locked task is already being polled, perhaps by this very thread.
            let Some(mut state) = task.state.try_lock() else { continue };
            // The blocked tokio task never yields, so its cooperative budget is never refilled.
            tokio::task::unconstrained(async { state.poll() }).now_or_never();
            if blocked_since
                .is_some_and(|since| since.max(task.spawned).elapsed() > BLOCKED_TIMEOUT)
            {
                state.end(Err(ErrorKind::RuntimeBlocked { waited: BLOCKED_TIMEOUT }.into()));
            }
            if state.work.is_none() {
                state.waker.wake_by_ref();
            }
        }
        if tasks.is_empty() { IDLE_INTERVAL } else { POLL_INTERVAL }
    }
}

impl Drop for BlockedThread {
    fn drop(&mut self) {
        let mut blocked = BLOCKED.lock();
        if let Some(at) = blocked.iter().position(|it| *it == (self.runtime.id(), self.since)) {
            blocked.swap_remove(at);
        }
    }
}

/// True if tokio's scheduler is running a task on this thread. There `yield_now` defers its wake-up
/// to the scheduler; anywhere else it wakes at once.
fn runs_tokio_tasks() -> bool {
    struct Woken(AtomicBool);

    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let woken = Arc::new(Woken(AtomicBool::new(false)));
    let waker = Waker::from(woken.clone());
    _ = pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(&waker));
    !woken.0.load(Ordering::Relaxed)
}
