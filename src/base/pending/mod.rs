//! The future that most calls return, and blocking on any future.

mod on_tokio;

use std::fmt;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use crossbeam_utils::sync::{Parker, Unparker};
use futures::FutureExt;
use futures::future::BoxFuture;
use on_tokio::BlockedThread;
pub(crate) use on_tokio::spawn;

use crate::base::error::Error;

/// The result of work that has already been started. Await it on any executor, or [`wait`] for it.
/// Dropping it is always safe, and does not stop the work.
///
/// [`wait`]: Pending::wait
#[must_use = "the work goes on, but its result and its error are lost"]
pub struct Pending<T, E = Error>(Option<BoxFuture<'static, Result<T, E>>>);

impl<T, E> Pending<T, E> {
    pub(crate) fn new(future: impl Future<Output = Result<T, E>> + Send + 'static) -> Self {
        Self(Some(future.boxed()))
    }

    /// Blocks the thread until the work has ended. For code that is not async.
    ///
    /// # Errors
    /// The work's error, exactly as `.await` would return it.
    pub fn wait(self) -> Result<T, E> {
        block_on(self)
    }
}

impl<T: Send + 'static, E: Send + 'static> Pending<T, E> {
    pub(crate) fn ready(result: Result<T, E>) -> Self {
        Self::new(std::future::ready(result))
    }
}

impl<T, E> Future for Pending<T, E> {
    type Output = Result<T, E>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let polled = self.0.as_mut().map_or(Poll::Pending, |future| future.poll_unpin(context));
        if polled.is_ready() {
            self.0 = None;
        }
        polled
    }
}

impl<T, E> fmt::Debug for Pending<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

struct Unpark(Unparker);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Blocks the thread on a future. Unlike `futures::executor::block_on`, calls may nest, as they do
/// when a host task waits for other work.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    let (mut future, parker) = (pin!(future), Parker::new());
    let waker = Waker::from(Arc::new(Unpark(parker.unparker().clone())));
    let mut blocked = None;
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => match blocked.get_or_insert_with(BlockedThread::of_runtime) {
                Some(thread) => parker.park_timeout(thread.poll_host_tasks()),
                None => parker.park(),
            },
        }
    }
}
