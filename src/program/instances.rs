//! The places for runs in flight, handed out in the order in which runs were started.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use crate::base::lock::{Mutex, MutexGuard, rank};

use super::graph_cache::GraphCache;
use super::probe::Probe;
use super::run_state::RunState;
use super::status::Status;
use crate::plan::Planned;
use crate::runtime::memory::PoolAlloc;
use crate::runtime::reactor::{Ready, Stalled, Submission};

/// The arenas, a spill area, and for each segment what holds their addresses.
pub(super) struct Instance {
    pub number: u32,
    pub segments: Vec<Mutex<HeldInstance, { rank::SEGMENT }>>,
    /// By device.
    pub arenas: Vec<u64>,
    pub spill: u64,
    /// Set if the plan has an op that can fail on the device, a loop or a region.
    pub status: Option<Status>,
}

#[derive(Default)]
pub(super) struct HeldInstance {
    /// For plain runs, and for measured ones.
    pub graph_cache: [GraphCache; 2],
    pub probe: Option<Arc<Probe>>,
}

pub(super) struct InstancePool(Mutex<State, { rank::INSTANCES }>);

struct State {
    /// Each with the address of the frame that it last served.
    free: Vec<(Arc<Instance>, u64)>,
    waiting: VecDeque<(Arc<RunState>, Arc<Submission>)>,
    /// By instance, the last run with gates that got it.
    holders: Vec<Weak<RunState>>,
    /// How many runs have been started and have yet to ask for an instance.
    to_come: usize,
    /// The memory of all instances. It is not left to their last `Arc`, as a `Run` that has ended holds one.
    blocks: Vec<Vec<PoolAlloc>>,
    /// Set once no more runs can come.
    is_closed: bool,
}

impl InstancePool {
    /// Each instance has its arenas, and then its spill area.
    pub fn new(blocks: Vec<Vec<PoolAlloc>>, plan: &Planned) -> Self {
        let instance = |(number, blocks): (u32, &Vec<PoolAlloc>)| {
            let (arenas, spill) = (&blocks[..blocks.len() - 1], &blocks[blocks.len() - 1]);
            let status_address = spill.address + spill.bytes - plan.status_bytes;
            // SAFETY: the plan has left this room at the end of the spill area. A run uses its instance's
            // status only until it has landed, and the area is kept until all have.
            let status = || unsafe { Status::new(status_address, plan.loops.len()) };
            let instance = Instance {
                number,
                segments: plan.schedule.segments.iter().map(|_| Mutex::default()).collect(),
                arenas: arenas.iter().map(|arena| arena.address).collect(),
                spill: spill.address,
                status: (plan.status_bytes > 0).then(status).inspect(Status::clear),
            };
            (Arc::new(instance), 0)
        };
        let free = Vec::from_iter((0..).zip(&blocks).map(instance));
        let holders = vec![Weak::new(); free.len()];
        Self(Mutex::new(State {
            free,
            waiting: VecDeque::new(),
            holders,
            to_come: 0,
            blocks,
            is_closed: false,
        }))
    }

    /// Notes a run that will call [`arrive`](Self::arrive) later.
    pub fn expect(&self) {
        self.0.lock().to_come += 1;
    }

    /// As [`request`](Self::request), for a run that was expected. One that has failed needs no instance.
    pub fn arrive(&self, run_state: &Arc<RunState>, first: &Arc<Submission>) {
        if !run_state.first_error.has_failed() {
            self.request(run_state, first);
        }
        let mut state = self.0.lock();
        state.to_come -= 1;
        release_if_done(state);
    }

    /// The runs that have the instances, if this one is waiting for one.
    pub fn ahead_of(&self, run_state: &Arc<RunState>) -> Option<Vec<Arc<RunState>>> {
        let state = self.0.lock();
        let is_waiting = state.waiting.iter().any(|(other, _)| Arc::ptr_eq(other, run_state));
        let holders = is_waiting.then(|| state.holders.clone());
        drop(state);
        holders?.iter().map(Weak::upgrade).collect()
    }

    /// Seats the flight now, or holds its first task until an instance is free.
    pub fn request(&self, run_state: &Arc<RunState>, first: &Arc<Submission>) {
        let mut state = self.0.lock();
        // The instance that served this frame last needs no update. Failing that, one that is unused.
        let last_served = |frame| state.free.iter().rposition(|instance| instance.1 == frame);
        let best = last_served(run_state.inputs.frame)
            .or_else(|| last_served(0))
            .or(state.free.len().checked_sub(1));
        // NCCL wants all ranks to record and to replay alike, so theirs go round in turn.
        match best.map(|best| if run_state.program.ranks.is_some() { 0 } else { best }) {
            Some(at) => {
                let instance = state.free.remove(at).0;
                state.assign(instance, run_state);
            }
            None => {
                first.hold();
                state.waiting.push_back((run_state.clone(), first.clone()));
            }
        }
    }

    pub fn give_back(&self, instance: Arc<Instance>, frame: u64, ready: &mut Ready) {
        instance.status.inspect(Status::clear);
        let mut state = self.0.lock();
        let Some((run_state, first)) = state.waiting.pop_front() else {
            state.free.push((instance, frame));
            return release_if_done(state);
        };
        state.assign(instance, &run_state);
        drop(state);
        first.release(ready);
    }

    /// No more runs can come, so the memory goes back after the last.
    pub fn close(&self) {
        let mut state = self.0.lock();
        state.is_closed = true;
        state.blocks.iter_mut().flatten().for_each(PoolAlloc::abandon);
        release_if_done(state);
    }

    /// Rule 1, for a run whose end is not proven.
    pub fn leak(&self) {
        std::mem::forget(std::mem::take(&mut self.0.lock().blocks));
    }

    /// A run is stalled, and any that waits for an instance may need the one that it has or gets.
    pub fn stall(&self, stalled: &mut Stalled) {
        if stalled.is_new(self) {
            let state = self.0.lock();
            let blocks = state.blocks.iter().flatten();
            stalled.memory.extend(blocks.map(|block| block.address));
            stalled.submissions.extend(state.waiting.iter().map(|(_, first)| first.clone()));
        }
    }
}

impl State {
    fn assign(&mut self, instance: Arc<Instance>, run_state: &Arc<RunState>) {
        if run_state.program.has_gates {
            self.holders[instance.number as usize] = Arc::downgrade(run_state);
        }
        run_state.instance(instance);
    }
}

fn release_if_done(mut state: MutexGuard<'_, State>) {
    if state.is_closed && state.to_come == 0 && state.free.len() == state.blocks.len() {
        let (blocks, instances) = (std::mem::take(&mut state.blocks), state.free.clone());
        drop(state);
        instances
            .iter()
            .flat_map(|instance| &instance.0.segments)
            .for_each(|it| it.lock().probe = None);
        drop(blocks);
    }
}
