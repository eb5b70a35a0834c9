//! The pool of streams, and the fences by which a stream shows how far it has got.

use std::sync::Arc;

use super::threads::Mutex;
use crate::backend::{Backend, PinnedCounter, StreamId};
use crate::base::error::Result;
use crate::base::lock::rank;

/// The streams that nobody uses. The pool grows on demand, so no submission waits for a stream.
pub(super) struct StreamPool {
    backend: Arc<dyn Backend>,
    spare: Mutex<Vec<SpareStream>>,
}

/// What the pool keeps of a [`PooledStream`] between users.
struct SpareStream {
    id: StreamId,
    counter: PinnedCounter,
    signalled: u64,
}

/// A stream taken from the pool for one user. It goes back when its last submission has ended.
pub(crate) struct PooledStream {
    pub id: StreamId,
    /// The stream writes a signal's value here when it reaches that signal.
    counter: PinnedCounter,
    /// The value of the last signal that was enqueued.
    signalled: Mutex<u64, { rank::STREAM }>,
    pool: Arc<StreamPool>,
}

/// Work has ended once `counter` has reached `value`.
#[derive(Clone, Copy)]
pub(super) struct Fence {
    pub counter: PinnedCounter,
    pub value: u64,
}

impl Fence {
    pub fn is_reached(&self) -> bool {
        self.counter.get() >= self.value
    }
}

impl StreamPool {
    pub fn new(backend: Arc<dyn Backend>) -> Arc<Self> {
        Arc::new(Self { backend, spare: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>) -> Result<Arc<PooledStream>> {
        let spare = self.spare.lock().pop();
        let SpareStream { id, counter, signalled } = match spare {
            Some(spare) => spare,
            None => self.backend.stream().map(|(id, counter)| SpareStream {
                id,
                counter,
                signalled: 0,
            })?,
        };
        Ok(Arc::new(PooledStream {
            id,
            counter,
            signalled: Mutex::new(signalled),
            pool: self.clone(),
        }))
    }
}

impl PooledStream {
    pub fn backend(&self) -> &dyn Backend {
        &*self.pool.backend
    }

    /// A fence for all that is enqueued now. It waits for the stream's next signal, which `flush`
    /// enqueues, so one signal can serve many fences.
    pub(super) fn fence(&self) -> Fence {
        Fence { counter: self.counter, value: *self.signalled.lock() + 1 }
    }

    /// Enqueues the fence's signal, unless that has been done.
    pub(super) fn flush(&self, fence: Fence) -> Result<()> {
        let mut signalled = self.signalled.lock();
        if *signalled < fence.value {
            self.pool.backend.signal(self.id, self.counter, fence.value)?;
            *signalled = fence.value;
        }
        Ok(())
    }
}

impl Drop for PooledStream {
    fn drop(&mut self) {
        let signalled = *self.signalled.get_mut();
        self.pool.spare.lock().push(SpareStream { id: self.id, counter: self.counter, signalled });
    }
}
