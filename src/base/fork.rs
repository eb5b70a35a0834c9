//! Tells a forked child from its parent. The child has none of the parent's threads, and CUDA does
//! not work in it, so whatever would wait for them fails instead.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::error::{ErrorKind, Result};

/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Identifies the process that created an object, by its number of forks.
#[derive(Clone, Copy)]
pub(crate) struct Process(u32);

impl Process {
    pub fn current() -> Self {
        count_forks();
        Self(FORKS.load(Relaxed))
    }

    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }

    pub fn ensure_current(self) -> Result<()> {
        if self.is_current() { Ok(()) } else { Err(ErrorKind::Forked.into()) }
    }

    /// Awaits a future that only this process's threads can complete. Fails in a forked child.
    pub async fn awaits<T>(self, future: impl Future<Output = T>) -> Result<T> {
        let mut future = pin!(future);
        poll_fn(|context| {
            self.ensure_current()?;
            future.as_mut().poll(context).map(Ok)
        })
        .await
    }
}

#[cfg(all(unix, not(miri)))]
fn count_forks() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
    }
    static REGISTER: std::sync::Once = std::sync::Once::new();
    // SAFETY: the handler only adds to an atomic, which is allowed between `fork` and `exec`.
    REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

#[cfg(not(all(unix, not(miri))))]
fn count_forks() {}
