//! The CPU's streams: a thread each, while it has work.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::base::lock::{Condvar, Mutex, MutexGuard};

use super::{Engine, Item};
use crate::backend::StreamId;
use crate::base::error::{Error, Result};

const LINGER: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Threads(Mutex<Vec<Arc<Lane>>>);

#[derive(Default)]
struct Lane {
    state: Mutex<State>,
    work_came: Condvar,
    work_ended: Condvar,
}

#[derive(Default)]
struct State {
    items: VecDeque<Item>,
    unfinished: usize,
    has_thread: bool,
}

impl Lane {
    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(item) = state.items.pop_front() {
                MutexGuard::unlocked(&mut state, || item.perform());
                state.unfinished -= 1;
                continue;
            }
            self.work_ended.notify_all();
            if self.work_came.wait_for(&mut state, LINGER).timed_out() && state.items.is_empty() {
                state.has_thread = false;
                return;
            }
        }
    }
}

impl Threads {
    fn lane(&self, stream: StreamId) -> Arc<Lane> {
        self.0.lock()[stream.0].clone()
    }
}

impl Engine for Threads {
    fn stream(&self) -> StreamId {
        let mut lanes = self.0.lock();
        lanes.push(Arc::default());
        StreamId(lanes.len() - 1)
    }

    fn push(&self, stream: StreamId, item: Item) -> Result<()> {
        let lane = self.lane(stream);
        let mut state = lane.state.lock();
        if !state.has_thread {
            let served = lane.clone();
            // Twins are written for a main thread's stack.
            let thread =
                std::thread::Builder::new().name("overlane-lane".into()).stack_size(8 << 20);
            thread.spawn(move || served.serve()).map_err(Error::no_thread)?;
            state.has_thread = true;
        }
        state.items.push_back(item);
        state.unfinished += 1;
        lane.work_came.notify_one();
        Ok(())
    }

    fn query(&self, stream: StreamId) -> Result<bool> {
        Ok(self.lane(stream).state.lock().unfinished == 0)
    }

    fn synchronize(&self, stream: StreamId) -> Result<()> {
        let lane = self.lane(stream);
        lane.work_ended.wait_while(&mut lane.state.lock(), |state| state.unfinished > 0);
        Ok(())
    }
}
