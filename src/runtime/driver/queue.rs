//! The pool of streams, and the tickets by which a stream shows how far it has got.

use std::sync::Arc;

use super::threads::Mutex;
use crate::backend::{Backend, StreamId, Word};
use crate::base::error::Result;

/// It grows on demand, so no task ever waits for a stream.
pub(super) struct Queues {
    backend: Arc<dyn Backend>,
    spare: Mutex<Vec<(StreamId, Word, u64)>>,
}

/// A stream that has one user. It goes back to the pool when the last task on it has ended.
pub(crate) struct Queue {
    pub id: StreamId,
    word: Word,
    /// The value of the last signal that was enqueued.
    signalled: Mutex<u64>,
    pool: Arc<Queues>,
}

/// Work has ended once `word` has reached `value`.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    pub word: Word,
    pub value: u64,
}

impl Ticket {
    pub fn is_reached(&self) -> bool {
        self.word.get() >= self.value
    }
}

impl Queues {
    pub fn new(backend: Arc<dyn Backend>) -> Arc<Self> {
        Arc::new(Self { backend, spare: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>) -> Result<Arc<Queue>> {
        let spare = self.spare.lock().pop();
        let (id, word, signalled) = match spare {
            Some(spare) => spare,
            None => self.backend.stream().map(|(id, word)| (id, word, 0))?,
        };
        Ok(Arc::new(Queue { id, word, signalled: Mutex::new(signalled), pool: self.clone() }))
    }
}

impl Queue {
    pub fn backend(&self) -> &dyn Backend {
        &*self.pool.backend
    }

    /// The next signal, which covers all that is enqueued now. One signal can serve many tickets.
    pub(super) fn ticket(&self) -> Ticket {
        Ticket { word: self.word, value: *self.signalled.lock() + 1 }
    }

    /// Enqueues the ticket's signal, unless that has been done.
    pub(super) fn flush(&self, ticket: Ticket) -> Result<()> {
        let mut signalled = self.signalled.lock();
        if *signalled < ticket.value {
            self.pool.backend.signal(self.id, self.word, ticket.value)?;
            *signalled = ticket.value;
        }
        Ok(())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.pool.spare.lock().push((self.id, self.word, *self.signalled.get_mut()));
    }
}
