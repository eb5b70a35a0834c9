//! Tells when all submissions made before some moment have ended, without listing them.

use std::sync::Arc;

use futures::channel::oneshot;

use super::threads::Mutex;

/// The epoch that new submissions join.
#[derive(Default)]
pub(crate) struct Epochs(Mutex<Arc<Epoch>>);

/// The submissions made between two calls of [`Epochs::end`]. Each of them holds the epoch, and so
/// does the previous epoch, so it is dropped once all of those have ended.
#[derive(Default)]
pub(super) struct Epoch(Mutex<Option<Closed>>);

/// Set when an epoch stops taking submissions.
struct Closed {
    /// Fires when the epoch is dropped.
    sender: oneshot::Sender<()>,
    next: Arc<Epoch>,
}

impl Epochs {
    pub(super) fn current(&self) -> Arc<Epoch> {
        self.0.lock().clone()
    }

    /// Resolves when every submission made so far has ended.
    pub fn end(&self) -> oneshot::Receiver<()> {
        let (next, (sender, receiver)) = (Arc::<Epoch>::default(), oneshot::channel());
        let ended = std::mem::replace(&mut *self.0.lock(), next.clone());
        *ended.0.lock() = Some(Closed { sender, next });
        receiver
    }
}

impl Drop for Epoch {
    /// Unlinks the chain in a loop, as a recursive drop could overflow the stack.
    fn drop(&mut self) {
        let mut link = self.0.get_mut().take();
        while let Some(Closed { sender, next }) = link {
            _ = sender.send(());
            link = Arc::into_inner(next).and_then(|mut next| next.0.get_mut().take());
        }
    }
}
