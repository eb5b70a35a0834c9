//! A seeded device for tests. It stalls lanes, reorders whatever is not ordered, fills fresh
//! memory with junk, and fails on request.

mod recording;

use std::collections::VecDeque;
use std::sync::Arc;

use crate::base::lock::{Condvar, Mutex, MutexGuard, rank};

use super::cpu::{Cpu, Engine, Item};
use super::{Backend, Command, GraphExec, Node, StreamId};
use crate::base::error::{Error, ErrorKind, Result};

/// The controls of a simulated device.
#[derive(Clone)]
pub struct Simulator(Arc<Shared>);

struct Shared {
    state: Mutex<State, { rank::BACKEND }>,
    changed: Condvar,
}

struct State {
    random: fastrand::Rng,
    lanes: Vec<VecDeque<Item>>,
    /// The lane whose item is being carried out.
    busy: Option<usize>,
    has_thread: bool,
    is_paused: bool,
    fault: Option<Error>,
    calls: u64,
    failing_call: Option<u64>,
    /// How many of the next queries fail.
    failing_queries: u64,
}

impl Simulator {
    /// A device whose choices follow `seed`.
    pub fn new(seed: u64) -> Self {
        let state = State {
            random: fastrand::Rng::with_seed(seed),
            lanes: Vec::new(),
            busy: None,
            has_thread: false,
            is_paused: false,
            fault: None,
            calls: 0,
            failing_call: None,
            failing_queries: 0,
        };
        Self(Arc::new(Shared { state: Mutex::new(state), changed: Condvar::new() }))
    }

    pub(crate) fn backend(&self, capacity: u64) -> Arc<dyn Backend> {
        Arc::new(Cpu::new(self.clone(), "simulator", capacity))
    }

    /// Stops or resumes all lanes.
    pub fn pause(&self, is_paused: bool) {
        let mut state = self.settled();
        state.is_paused = is_paused;
        drop(self.kick(&mut state));
    }

    /// Faults as a trap does: nothing more runs, and every later call fails.
    pub fn trap(&self) {
        let mut state = self.settled();
        state.fault =
            Some(ErrorKind::DeviceFault { code: 719, message: "a simulated trap".into() }.into());
        self.0.changed.notify_all();
    }

    /// Makes one back-end call fail, after `calls` more have succeeded.
    pub fn fail_after(&self, calls: u64) {
        let mut state = self.0.state.lock();
        state.failing_call = Some(state.calls + calls);
    }

    /// Makes the next queries of streams fail, with no fault.
    pub fn fail_queries(&self, count: u64) {
        self.0.state.lock().failing_queries = count;
    }

    /// How many queries are still to fail.
    pub fn failing_queries(&self) -> u64 {
        self.0.state.lock().failing_queries
    }

    /// Whether the call that `fail_after` chose is still to come.
    pub fn will_fail(&self) -> bool {
        self.0.state.lock().failing_call.is_some()
    }

    fn settled(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.state.lock();
        self.0.changed.wait_while(&mut state, |state| state.busy.is_some());
        state
    }

    /// Starts the thread. That is left until a signal or a query, so that much work is queued to reorder.
    fn kick(&self, state: &mut State) -> Result<()> {
        if !state.has_thread && !state.is_paused {
            let this = self.clone();
            std::thread::Builder::new().spawn(move || this.serve()).map_err(Error::no_thread)?;
            state.has_thread = true;
        }
        Ok(())
    }

    fn serve(&self) {
        let mut state = self.0.state.lock();
        let mut favourite = 0;
        while !state.is_paused && state.fault.is_none() {
            let can_go =
                |lane: &usize| state.lanes[*lane].front().is_some_and(|item| !item.would_block());
            let open: Vec<_> = (0..state.lanes.len()).filter(can_go).collect();
            // One lane runs ahead for a while, and the others stall.
            if !open.contains(&favourite) || state.random.u8(..8) == 0 {
                let Some(lane) = state.random.choice(open) else { break };
                favourite = lane;
            }
            let item = state.lanes[favourite].pop_front();
            state.busy = Some(favourite);
            MutexGuard::unlocked(&mut state, || item.map(Item::perform));
            state.busy = None;
            self.0.changed.notify_all();
            MutexGuard::bump(&mut state);
        }
        state.has_thread = false;
    }
}

impl State {
    fn is_idle(&self, stream: StreamId) -> Result<bool> {
        let is_idle = self.lanes[stream.0].is_empty() && self.busy != Some(stream.0);
        self.fault.clone().map_or(Ok(is_idle), Err)
    }
}

impl Engine for Simulator {
    const IS_STRICT: bool = true;
    const IS_SERIAL: bool = true;
    const CAN_RECORD: bool = true;

    fn stream(&self) -> StreamId {
        let lanes = &mut self.0.state.lock().lanes;
        lanes.push(VecDeque::new());
        StreamId(lanes.len() - 1)
    }

    fn push(&self, stream: StreamId, item: Item) -> Result<()> {
        let mut state = self.0.state.lock();
        let is_signal = matches!(item, Item::Signal(..));
        state.lanes[stream.0].push_back(item);
        if is_signal { self.kick(&mut state) } else { Ok(()) }
    }

    fn query(&self, stream: StreamId) -> Result<bool> {
        let mut state = self.0.state.lock();
        self.kick(&mut state)?;
        if let Some(left) = state.failing_queries.checked_sub(1) {
            state.failing_queries = left;
            let message = "a simulated failure".into();
            return Err(ErrorKind::Driver { call: "query", code: 900, message }.into());
        }
        state.is_idle(stream)
    }

    fn synchronize(&self, stream: StreamId) -> Result<()> {
        let mut state = self.0.state.lock();
        while !state.is_idle(stream)? {
            self.kick(&mut state)?;
            self.0.changed.wait(&mut state);
        }
        Ok(())
    }

    fn call(&self, call: &'static str) -> Result<()> {
        let mut state = self.0.state.lock();
        let this_call = state.calls;
        state.calls += 1;
        if state.failing_call.take_if(|failing| *failing == this_call).is_some() {
            return Err(
                ErrorKind::Driver { call, code: 1, message: "a simulated failure".into() }.into()
            );
        }
        state.fault.clone().map_or(Ok(()), Err)
    }

    fn junk(&self) -> Option<u8> {
        Some(self.0.state.lock().random.u8(1..))
    }

    fn recording(&self, nodes: &[Node], values: &[u64]) -> Option<Box<dyn GraphExec>> {
        recording::assert_safe_shape(nodes);
        recording::assert_safe_early_reads(nodes);
        if nodes.iter().any(|node| matches!(node.command, Command::Loop(_))) {
            return None;
        }
        let random = self.0.state.lock().random.fork();
        Some(Box::new(recording::Shuffled::new(self.clone(), random, nodes, values)))
    }
}
