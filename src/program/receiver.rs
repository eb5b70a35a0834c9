//! The host's end of a channel: the queue of one run's values, and the stream that yields them.

use std::collections::VecDeque;
use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::Stream;
use futures::task::AtomicWaker;

use super::run::Observer;
use crate::base::element::Element;
use crate::base::lock::{Condvar, Mutex};

/// What a run has sent through one channel, and its receiver has yet to take.
#[derive(Default)]
pub(super) struct Mailbox {
    state: Mutex<State>,
    has_room: Condvar,
    receiver: AtomicWaker,
}

#[derive(Default)]
struct State {
    bytes: VecDeque<u8>,
    /// How many values the receiver has taken.
    taken: u64,
    /// A sender waits until there are no more bytes than this.
    awaited_len: Option<usize>,
    has_ended: bool,
    /// Set once nobody can take values, which are then dropped.
    is_closed: bool,
    has_receiver: bool,
    /// Whether the receiver's last poll found nothing.
    is_awaited: bool,
}

impl State {
    fn close(&mut self) {
        (self.is_closed, self.bytes) = (true, VecDeque::new());
    }
}

impl Mailbox {
    pub fn put(&self, bytes: &[u8]) {
        let mut state = self.state.lock();
        if !state.is_closed {
            state.bytes.extend(bytes);
        }
        drop(state);
        self.receiver.wake();
    }

    /// Blocks until it holds at most `len` bytes, or `patience` has passed. Returns true in the first case.
    pub fn wait_for_room(&self, len: usize, patience: Duration) -> bool {
        let mut state = self.state.lock();
        state.awaited_len = Some(len);
        self.has_room.wait_while_for(&mut state, |state| state.bytes.len() > len, patience);
        let has_room = state.bytes.len() <= len;
        state.awaited_len.take_if(|_| has_room);
        has_room
    }

    /// If a sender is waiting for room, how many values have been taken so far.
    pub fn backlog(&self) -> Option<u64> {
        let state = self.state.lock();
        state.awaited_len.map(|_| state.taken)
    }

    /// Whether its receiver is waiting for a value.
    pub fn is_starved(&self) -> bool {
        let state = self.state.lock();
        state.is_awaited && state.bytes.is_empty() && !state.is_closed
    }

    /// Drops its values from now on, unless its receiver has been taken.
    pub fn close_if_left(&self) {
        let mut state = self.state.lock();
        if !state.has_receiver {
            state.close();
        }
    }

    /// Notes that its receiver is being taken. Returns false if that is too late.
    pub fn take_receiver(&self) -> bool {
        let mut state = self.state.lock();
        state.has_receiver = !state.is_closed;
        state.has_receiver
    }

    /// The run will send no more.
    pub fn end(&self) {
        self.state.lock().has_ended = true;
        self.receiver.wake();
    }
}

/// The right to take a mailbox's values. Dropping it closes the mailbox.
pub(super) struct Reader(pub Arc<Mailbox>);

impl Drop for Reader {
    fn drop(&mut self) {
        self.0.state.lock().close();
        self.0.has_room.notify_all();
    }
}

/// The values that one run sends through a [channel](crate::Graph::channel), in order, from
/// [`Run::receiver`](crate::Run::receiver).
///
/// The stream ends with the run, also if that fails, so await the run to learn how it went. A loop
/// pauses while this is too far behind. If this is dropped, the loop goes on and its values are lost.
#[must_use = "the values are lost if it is dropped"]
pub struct Receiver<T> {
    pub(super) reader: Reader,
    pub(super) _observer: Option<Arc<Observer>>,
    pub(super) element: PhantomData<fn() -> T>,
}

impl<T: Element> Stream for Receiver<T> {
    type Item = T;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<T>> {
        let mailbox = &self.reader.0;
        mailbox.receiver.register(context.waker());
        let mut state = mailbox.state.lock();
        state.is_awaited = state.bytes.is_empty();
        if state.is_awaited {
            return if state.has_ended { Poll::Ready(None) } else { Poll::Pending };
        }
        let mut value = T::zeroed();
        let bytes = state.bytes.drain(..size_of::<T>());
        bytemuck::bytes_of_mut(&mut value).iter_mut().zip(bytes).for_each(|(to, byte)| *to = byte);
        state.taken += 1;
        if state.awaited_len.is_some_and(|len| state.bytes.len() <= len) {
            mailbox.has_room.notify_all();
        }
        Poll::Ready(Some(value))
    }
}

impl<T> fmt::Debug for Receiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").finish_non_exhaustive()
    }
}
