//! The pool of streams, and the fences by which a stream shows how far it has got.

use std::sync::Arc;

use super::threads::Mutex;
use crate::backend::{Backend, PinnedCounter, StreamId};
use crate::base::error::Result;
use crate::base::lock::rank;

/// It grows on demand, so no submission ever waits for a stream.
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

/// A stream that has one user. It goes back to the pool when the last submission on it has ended.
pub(crate) struct PooledStream {
    pub id: StreamId,
    counter: PinnedCounter,
    /// The value of the last signal that was enqueued.
    signalled: Mutex<u64, { rank::STREAM }>,
    pool: Arc<StreamPool>,
}

/// Work has ended once `word` has reached `value`.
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

    /// The next signal, which covers all that is enqueued now. One signal can serve many fences.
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
