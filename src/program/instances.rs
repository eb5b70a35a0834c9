//! A program's instances, each with the memory for one run in flight, and the queue of runs that
//! wait for one. Runs are served in the order in which they ask.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};

use super::gate_latch::Blocker;
use super::probe::Probe;
use super::replay::GraphCache;
use super::status::Status;
use crate::base::error::Result;
use crate::base::lock::{Mutex, MutexGuard, rank};
use crate::plan::Planned;
use crate::runtime::memory::PoolAlloc;
use crate::runtime::reactor::{GatedMemory, Ready, Submission};
use crate::runtime::shared_arena::{Loan, Share};

/// What one run in flight uses: arenas, a spill area, and the CUDA Graphs built on their addresses.
pub(super) struct Instance {
    pub number: u32,
    pub segments: Vec<Mutex<SegmentCache, { rank::SEGMENT }>>,
    /// The address of each device's arena.
    pub arenas: Vec<u64>,
    /// The address of the spill area.
    pub spill: u64,
    /// Set if the plan has a loop, a resident region, or an op that can fail on the device.
    pub status: Option<Status>,
    /// What came of putting the task lists of resident regions at the end of the first arena.
    pub lists: OnceLock<Result<()>>,
    /// These die when an arena or the spill area is freed.
    pub liveness: Vec<Weak<()>>,
}

/// What an instance keeps for one segment from run to run.
#[derive(Default)]
pub(super) struct SegmentCache {
    plain_graphs: GraphCache,
    /// These have the probe's marks as extra nodes.
    measured_graphs: GraphCache,
    /// Made for the first measured run.
    pub probe: Option<Arc<Probe>>,
}

impl SegmentCache {
    pub fn graphs(&mut self, is_measured: bool) -> &mut GraphCache {
        if is_measured { &mut self.measured_graphs } else { &mut self.plain_graphs }
    }
}

/// The allocations that an [`Instance`] points into.
pub(super) struct InstanceMemory {
    /// By device.
    pub arenas: Vec<PoolAlloc>,
    pub spill: PoolAlloc,
}

/// A run, as the pool sees it.
pub(super) trait InstanceUser: Send + Sync + 'static {
    /// The address of the run's frame.
    fn frame_address(&self) -> u64;

    /// Hands the run its instance. Called at most once, under the pool's lock.
    fn set_instance(&self, instance: Arc<Instance>);

    /// A shut gate that the run has reached, or a receiver that is behind. The run keeps its instance
    /// meanwhile.
    fn blocker(&self) -> Option<Blocker>;
}

/// How a pool chooses among its free instances.
#[derive(Clone, Copy)]
pub(super) enum Reuse {
    /// The instance that served the same frame last, as its CUDA Graphs need no update. Failing that,
    /// an unused one.
    SameFrame,
    /// Each in turn, as NCCL needs all ranks to record and to replay alike.
    RoundRobin,
}

pub(super) struct InstancePool {
    state: Mutex<State, { rank::INSTANCES }>,
    reuse: Reuse,
    /// Whether [`State::holders`] is kept up to date.
    waits_for_user: bool,
}

struct State {
    free: Vec<FreeInstance>,
    waiting: VecDeque<Waiter>,
    /// By instance, the last run that got it.
    holders: Vec<Option<Weak<dyn InstanceUser>>>,
    /// How many runs have been started and have yet to ask for an instance.
    expected: usize,
    /// By instance. An `Instance` does not own its memory, as a finished `Run` still points to it.
    memory: Vec<InstanceMemory>,
    /// Set if the arenas are in the executor's shared block. Those in `memory` are then empty.
    share: Option<Share>,
    /// Set once no more runs can be started.
    is_closed: bool,
}

#[derive(Clone)]
struct FreeInstance {
    instance: Arc<Instance>,
    /// The address of the frame that it last served.
    last_frame: Option<u64>,
}

struct Waiter {
    run: Arc<dyn InstanceUser>,
    /// Held back until the run has an instance.
    submission: Arc<Submission>,
}

impl Instance {
    fn new(number: u32, InstanceMemory { arenas, spill }: &InstanceMemory, plan: &Planned) -> Self {
        let status_address = spill.address + spill.bytes - plan.status_bytes;
        // SAFETY: the plan has left this room at the end of the spill area. A run uses its instance's
        // status only until it has finished, and the pool keeps the area until all runs have.
        let status = || unsafe { Status::new(status_address, plan) };
        Self {
            number,
            segments: plan.schedule.segments.iter().map(|_| Mutex::default()).collect(),
            arenas: arenas.iter().map(|arena| arena.address).collect(),
            spill: spill.address,
            lists: OnceLock::new(),
            liveness: arenas.iter().chain([spill]).map(|it| it.liveness.downgrade()).collect(),
            status: (plan.status_bytes > 0).then(status).inspect(Status::clear),
        }
    }
}

impl InstancePool {
    pub fn new(
        memory: Vec<InstanceMemory>,
        share: Option<Share>,
        plan: &Planned,
        reuse: Reuse,
        waits_for_user: bool,
    ) -> Self {
        let free = Vec::from_iter((0..).zip(&memory).map(|(number, memory)| FreeInstance {
            instance: Arc::new(Instance::new(number, memory, plan)),
            last_frame: None,
        }));
        let state = State {
            holders: vec![None; free.len()],
            free,
            waiting: VecDeque::new(),
            expected: 0,
            memory,
            share,
            is_closed: false,
        };
        Self { state: Mutex::new(state), reuse, waits_for_user }
    }

    /// Those that no run has.
    pub fn idle(&self) -> Vec<Arc<Instance>> {
        self.state.lock().free.iter().map(|it| it.instance.clone()).collect()
    }

    /// For a run that is about to be called, if its arena is to come from the shared block.
    pub fn loan(&self) -> Option<Arc<Loan>> {
        self.state.lock().share.as_ref().map(Share::loan)
    }

    /// Keeps the memory for a run that may call [`request`](Self::request) later, or for a recorder.
    pub fn expect_run(&self) {
        self.state.lock().expected += 1;
    }

    /// Undoes [`expect_run`](Self::expect_run): the run has asked for an instance, or never will.
    pub fn stop_expecting_run(&self) {
        let mut state = self.state.lock();
        state.expected -= 1;
        release_if_done(state);
    }

    /// The runs that hold the instances, if `run` is waiting for one. Only for a program with gates or channels.
    pub fn ahead_of(&self, run: &impl InstanceUser) -> Option<Vec<Arc<dyn InstanceUser>>> {
        let state = self.state.lock();
        let is_waiting =
            state.waiting.iter().any(|it| std::ptr::addr_eq(Arc::as_ptr(&it.run), run));
        let holders = is_waiting.then(|| state.holders.clone());
        drop(state);
        holders?.iter().map(|holder| holder.as_ref()?.upgrade()).collect()
    }

    /// Gives the run an instance now, or holds `submission` back until one is free.
    pub fn request(&self, run: &Arc<impl InstanceUser>, submission: &Arc<Submission>) {
        let mut state = self.state.lock();
        let Some(at) = state.choose(self.reuse, run.frame_address()) else {
            submission.hold();
            state.waiting.push_back(Waiter { run: run.clone(), submission: submission.clone() });
            return;
        };
        let instance = state.free.remove(at).instance;
        if self.waits_for_user {
            let holder = Arc::downgrade(run);
            state.holders[instance.number as usize] = Some(holder);
        }
        run.set_instance(instance);
    }

    /// Passes a finished run's instance to the run that has waited longest, or else marks it free.
    pub fn give_back(&self, instance: Arc<Instance>, frame: u64, ready: &mut Ready) {
        instance.status.inspect(Status::clear);
        let mut state = self.state.lock();
        let Some(Waiter { run, submission }) = state.waiting.pop_front() else {
            state.free.push(FreeInstance { instance, last_frame: Some(frame) });
            return release_if_done(state);
        };
        if self.waits_for_user {
            state.holders[instance.number as usize] = Some(Arc::downgrade(&run));
        }
        run.set_instance(instance);
        drop(state);
        submission.release(ready);
    }

    /// No more runs can be started, so the memory goes back to its pools after the last.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        state.share.iter().for_each(Share::close);
        for InstanceMemory { arenas, spill } in &mut state.memory {
            arenas.iter_mut().chain([spill]).for_each(PoolAlloc::abandon);
        }
        release_if_done(state);
    }

    /// Leaks all memory, as the device may still use it: a run's completion could not be proven.
    pub fn leak(&self) {
        std::mem::forget(std::mem::take(&mut self.state.lock().memory));
    }

    /// A run is stalled. So are the instances' memory and the runs that wait here, since any of them
    /// may need the stalled run's instance.
    pub fn add_gated(&self, gated: &mut GatedMemory) {
        if gated.is_new(self) {
            let state = self.state.lock();
            let all = state.memory.iter().flat_map(|it| it.arenas.iter().chain([&it.spill]));
            gated.memory.extend(all.map(|allocation| allocation.address));
            gated.submissions.extend(state.waiting.iter().map(|it| it.submission.clone()));
        }
    }
}

impl State {
    /// An index into `free`.
    fn choose(&self, reuse: Reuse, frame: u64) -> Option<usize> {
        let newest = self.free.len().checked_sub(1)?;
        let last_served = |frame| self.free.iter().rposition(|it| it.last_frame == frame);
        Some(match reuse {
            Reuse::SameFrame => {
                last_served(Some(frame)).or_else(|| last_served(None)).unwrap_or(newest)
            }
            Reuse::RoundRobin => 0,
        })
    }
}

/// Drops the probes and the memory once the pool is closed and no run can use an instance again.
fn release_if_done(mut state: MutexGuard<'_, State>) {
    if state.is_closed && state.expected == 0 && state.free.len() == state.memory.len() {
        let (memory, free) = (std::mem::take(&mut state.memory), state.free.clone());
        let share = state.share.take();
        drop(state);
        for segment in free.iter().flat_map(|it| &it.instance.segments) {
            segment.lock().probe = None;
        }
        drop((memory, share));
    }
}
