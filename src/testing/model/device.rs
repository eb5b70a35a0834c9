//! A device whose every command ends at a moment that the model checker chooses.

use std::collections::VecDeque;
use std::sync::Arc;

use shuttle::rand::{Rng, thread_rng};

use super::threads::Mutex;
use crate::backend::StreamId;
use crate::backend::cpu::{Engine, Item};
use crate::base::error::{ErrorKind, Result};

#[derive(Clone, Default)]
pub(super) struct Device(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    streams: Vec<VecDeque<Item>>,
    has_faulted: bool,
}

impl Device {
    pub fn trap(&self) {
        self.0.lock().has_faulted = true;
    }

    /// Performs the next item of a random stream. A stream waits only for earlier work, so some
    /// stream can always go on.
    fn step(&self) {
        let state = &mut *self.0.lock();
        let open = state
            .streams
            .iter_mut()
            .filter(|it| it.front().is_some_and(|item| !item.would_block()));
        let chosen =
            open.max_by_key(|_| thread_rng().gen_range(0..1000)).filter(|_| !state.has_faulted);
        chosen.and_then(VecDeque::pop_front).into_iter().for_each(Item::perform);
    }
}

impl Engine for Device {
    fn stream(&self) -> StreamId {
        let streams = &mut self.0.lock().streams;
        streams.push(VecDeque::new());
        StreamId(streams.len() - 1)
    }

    fn push(&self, stream: StreamId, item: Item) -> Result<()> {
        self.0.lock().streams[stream.0].push_back(item);
        let this = self.clone();
        shuttle::thread::spawn(move || this.step());
        Ok(())
    }

    fn query(&self, stream: StreamId) -> Result<bool> {
        self.call("query").map(|()| self.0.lock().streams[stream.0].is_empty())
    }

    fn synchronize(&self, stream: StreamId) -> Result<()> {
        while !self.query(stream)? {
            shuttle::thread::yield_now();
        }
        Ok(())
    }

    fn call(&self, _: &'static str) -> Result<()> {
        match self.0.lock().has_faulted {
            true => Err(ErrorKind::DeviceFault { code: 719, message: "a trap".into() }.into()),
            false => Ok(()),
        }
    }
}
