//! The places for runs in flight, handed out in the order in which runs were started.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Mutex, MutexGuard};

use super::flight::Flight;
use super::probe::Probe;
use super::replays::Replays;
use crate::driver::{Ready, Stalled, Task};
use crate::graph::ALIGN;
use crate::memory::Block;

/// The arenas, a spill area, and for each segment what holds their addresses.
pub(super) struct Seat {
    pub number: u32,
    pub segments: Vec<Mutex<Seated>>,
    /// By device.
    pub arenas: Vec<u64>,
    pub spill: u64,
    /// The address of the word through which the device reports a failed op, if an op can. The
    /// host sets the next word to stop resident kernels.
    pub status: Option<u64>,
}

#[derive(Default)]
pub(super) struct Seated {
    /// For plain runs, and for measured ones.
    pub replays: [Replays; 2],
    pub probe: Option<Arc<Probe>>,
}

pub(super) struct Seats(Mutex<State>);

struct State {
    /// Each with the address of the frame that it last served.
    free: Vec<(Arc<Seat>, u64)>,
    waiting: VecDeque<(Arc<Flight>, Arc<Task>)>,
    /// The memory of all seats. It is not left to their last `Arc`, as a `Run` that has ended holds one.
    blocks: Vec<Vec<Block>>,
    /// Set once no more runs can come.
    is_closed: bool,
}

impl Seat {
    fn word(&self, nth: u64) -> Option<&AtomicU64> {
        // SAFETY: it is in the spill area, which a seat has until its last run has landed.
        self.status.map(|at| unsafe {
            AtomicU64::from_ptr(std::ptr::with_exposed_provenance_mut((at + 8 * nth) as usize))
        })
    }

    /// What the device has reported in this run.
    pub fn status(&self) -> u64 {
        self.word(0).map_or(0, |word| word.load(Ordering::Acquire))
    }

    pub fn ask_to_stop(&self) {
        self.word(1).inspect(|word| word.store(1, Ordering::Release));
    }

    fn clear_status(&self) {
        (0..2).filter_map(|nth| self.word(nth)).for_each(|word| word.store(0, Ordering::Release));
    }
}

impl Seats {
    /// Each seat has its arenas, and then its spill area.
    pub fn new(blocks: Vec<Vec<Block>>, segments: usize, has_status: bool) -> Self {
        let seat = |(number, blocks): (u32, &Vec<Block>)| {
            let (arenas, spill) = (&blocks[..blocks.len() - 1], &blocks[blocks.len() - 1]);
            (
                Arc::new(Seat {
                    number,
                    segments: (0..segments).map(|_| Mutex::default()).collect(),
                    arenas: arenas.iter().map(|arena| arena.address).collect(),
                    spill: spill.address,
                    status: has_status.then(|| spill.address + spill.bytes - ALIGN),
                }),
                0,
            )
        };
        let free = Vec::from_iter((0..).zip(&blocks).map(seat));
        free.iter().for_each(|(seat, _)| seat.clear_status());
        Self(Mutex::new(State { free, waiting: VecDeque::new(), blocks, is_closed: false }))
    }

    /// Seats the flight now, or holds its first task until a seat is free.
    pub fn request(&self, flight: &Arc<Flight>, first: &Arc<Task>) {
        let mut state = self.0.lock();
        // The seat that served this frame last needs no update. Failing that, one that is unused.
        let last_served = |frame| state.free.iter().rposition(|seat| seat.1 == frame);
        let best = last_served(flight.inputs.frame)
            .or_else(|| last_served(0))
            .or(state.free.len().checked_sub(1));
        // NCCL wants all ranks to record and to replay alike, so theirs go round in turn.
        match best.map(|best| if flight.program.ranks.is_some() { 0 } else { best }) {
            Some(at) => flight.seat(state.free.remove(at).0),
            None => {
                first.hold();
                state.waiting.push_back((flight.clone(), first.clone()));
            }
        }
    }

    pub fn give_back(&self, seat: Arc<Seat>, frame: u64, ready: &mut Ready) {
        seat.clear_status();
        let mut state = self.0.lock();
        let Some((flight, first)) = state.waiting.pop_front() else {
            state.free.push((seat, frame));
            return release_if_done(state);
        };
        drop(state);
        flight.seat(seat);
        first.release(ready);
    }

    /// No more runs can come, so the memory goes back after the last.
    pub fn close(&self) {
        let mut state = self.0.lock();
        state.is_closed = true;
        state.blocks.iter_mut().flatten().for_each(Block::abandon);
        release_if_done(state);
    }

    /// Rule 1, for a run whose end is not proven.
    pub fn leak(&self) {
        std::mem::forget(std::mem::take(&mut self.0.lock().blocks));
    }

    /// A run is stalled, and any that waits for a seat may need the one that it has or gets.
    pub fn stall(&self, stalled: &mut Stalled) {
        if stalled.is_new(self) {
            let state = self.0.lock();
            let blocks = state.blocks.iter().flatten();
            stalled.memory.extend(blocks.map(|block| block.address));
            stalled.tasks.extend(state.waiting.iter().map(|(_, first)| first.clone()));
        }
    }
}

fn release_if_done(mut state: MutexGuard<'_, State>) {
    if state.is_closed && state.free.len() == state.blocks.len() {
        let (blocks, seats) = (std::mem::take(&mut state.blocks), state.free.clone());
        drop(state);
        seats.iter().flat_map(|seat| &seat.0.segments).for_each(|it| it.lock().probe = None);
        drop(blocks);
    }
}
