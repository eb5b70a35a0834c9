//! Tells when all submissions made before some moment have ended, without listing them.

use std::sync::Arc;

use futures::channel::oneshot;

use super::threads::Mutex;

#[derive(Default)]
pub(crate) struct Epochs(Mutex<Arc<Epoch>>);

/// Held by each of its submissions, and by the epoch before it. So it is dropped after all of those.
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
    /// A loop, as the chain can be long.
    fn drop(&mut self) {
        let mut link = self.0.get_mut().take();
        while let Some(Closed { sender, next }) = link {
            _ = sender.send(());
            link = Arc::into_inner(next).and_then(|mut next| next.0.get_mut().take());
        }
    }
}
