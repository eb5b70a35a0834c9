//! The places for runs in flight, handed out in the order in which runs were started.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::flight::Flight;
use super::replay::Replay;
use crate::driver::{Ready, Task};
use crate::memory::Block;

/// An arena, a spill area, and for each segment a recording that holds its addresses.
pub(super) struct Seat {
    pub replays: Vec<Mutex<Replay>>,
    pub arena: Block,
    pub spill: Block,
}

pub(super) struct Seats(Mutex<State>);

struct State {
    /// Each with the address of the frame that it last served.
    free: Vec<(Arc<Seat>, u64)>,
    waiting: VecDeque<(Arc<Flight>, Arc<Task>)>,
}

impl Seats {
    pub fn new(arenas: Vec<(Block, Block)>, segments: usize) -> Self {
        let seat = |(arena, spill)| {
            (
                Arc::new(Seat {
                    replays: (0..segments).map(|_| Mutex::default()).collect(),
                    arena,
                    spill,
                }),
                0,
            )
        };
        Self(Mutex::new(State {
            free: arenas.into_iter().map(seat).collect(),
            waiting: VecDeque::new(),
        }))
    }

    /// Seats the flight now, or holds its first task until a seat is free.
    pub fn request(&self, flight: &Arc<Flight>, first: &Arc<Task>) {
        let mut state = self.0.lock();
        // The seat that served this frame last needs no update. Failing that, one that is unused.
        let last_served = |frame| state.free.iter().rposition(|seat| seat.1 == frame);
        match last_served(flight.inputs.frame)
            .or_else(|| last_served(0))
            .or(state.free.len().checked_sub(1))
        {
            Some(at) => flight.seat(state.free.swap_remove(at).0),
            None => {
                first.hold();
                state.waiting.push_back((flight.clone(), first.clone()));
            }
        }
    }

    pub fn give_back(&self, seat: Arc<Seat>, frame: u64, ready: &mut Ready) {
        let mut state = self.0.lock();
        let Some((flight, first)) = state.waiting.pop_front() else {
            return state.free.push((seat, frame));
        };
        drop(state);
        flight.seat(seat);
        first.release(ready);
    }
}
