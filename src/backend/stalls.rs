//! Keeps threads that must not block out of NVIDIA's driver while another call may hold its lock.
//!
//! Freeing memory, loading a module and a library's first call wait for every running kernel, and
//! pinning takes its time. Every launch in the process blocks meanwhile. So each such call announces
//! itself, and callers then leave their launches to a worker.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// Quick calls take about 100 µs, unless their thread is descheduled or other code stalls them.
const QUICK_LIMIT: Duration = Duration::from_millis(20);

static SLOW_CALLS: AtomicUsize = AtomicUsize::new(0);
static QUICK_THREADS: AtomicUsize = AtomicUsize::new(0);

thread_local!(static IS_QUICK: Cell<bool> = const { Cell::new(false) });

/// Held during a call that may hold the driver's lock for long.
pub(crate) struct SlowCall(());

impl SlowCall {
    /// Waits for the quick calls under way.
    pub fn begin() -> Self {
        SLOW_CALLS.fetch_add(1, SeqCst);
        let start = Instant::now();
        while !IS_QUICK.get() && QUICK_THREADS.load(SeqCst) > 0 && start.elapsed() < QUICK_LIMIT {
            std::thread::yield_now();
        }
        Self(())
    }
}

impl Drop for SlowCall {
    fn drop(&mut self) {
        SLOW_CALLS.fetch_sub(1, SeqCst);
    }
}

/// While a thread holds this, no [`SlowCall`] begins.
pub(crate) struct QuickCalls {
    is_counted: bool,
    not_send: PhantomData<*const ()>,
}

impl QuickCalls {
    /// `None` if a call into the driver may block now. A device that is no GPU has no such lock.
    pub fn begin(is_gpu: bool) -> Option<Self> {
        let calls = Self { is_counted: is_gpu && !IS_QUICK.replace(true), not_send: PhantomData };
        if calls.is_counted {
            QUICK_THREADS.fetch_add(1, SeqCst);
        }
        (!calls.is_counted || SLOW_CALLS.load(SeqCst) == 0).then_some(calls)
    }
}

impl Drop for QuickCalls {
    fn drop(&mut self) {
        if self.is_counted {
            IS_QUICK.set(false);
            QUICK_THREADS.fetch_sub(1, SeqCst);
        }
    }
}
