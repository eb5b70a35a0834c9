//! One block of device memory that holds the arenas of all programs which take turns.
//!
//! 1. The block is large enough for every [`Share`], so a loaded program can always run.
//! 2. It serves one program at a time, in the order of the calls. A run therefore waits for it only
//!    behind earlier runs.
//! 3. A run that would have to wait takes an arena from the pool instead, if there is room (`loan.rs`).
//! 4. The block is replaced to fit the largest share (`resize.rs`). No run gets it meanwhile.

mod loan;
mod resize;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

pub(crate) use loan::Loan;
pub(crate) use resize::Share;

use super::Runtime;
use super::memory::{PoolAlloc, Request};
use super::reactor::{GatedMemory, Ready, Submission};
use crate::base::lock::{Condvar, Mutex, MutexGuard, rank};

#[derive(Default)]
pub(crate) struct SharedArena {
    state: Mutex<State, { rank::SHARED_ARENA }>,
    /// Notified when a resize ends, and during one when the block's runs do.
    changed: Condvar,
}

/// A share's size, and a number that no other has. Of equal shares, the oldest sorts last.
type ShareId = (u64, std::cmp::Reverse<u64>);

#[derive(Default)]
struct State {
    block: Option<Block>,
    shares: BTreeMap<ShareId, Entry>,
    next_number: u64,
    is_resizing: bool,
    /// The runs that have the block, which are all of one program.
    users: VecDeque<User>,
    /// The last submissions of the program before, if the block was passed on while that still used it.
    behind: Vec<Arc<Submission>>,
    /// In the order of their calls.
    waiting: VecDeque<Waiter>,
}

struct Block {
    /// Each run that has the block holds a clone.
    alloc: Arc<PoolAlloc>,
    /// The share that it was allocated for, whose name it has in the tracker.
    owner: ShareId,
}

struct Entry {
    request: Request,
    /// Set when its program has been dropped. Runs may still be in flight.
    is_closed: bool,
}

/// A run, with the submission after which it no longer needs an arena.
#[derive(Clone)]
struct User {
    loan: Arc<Loan>,
    last: Arc<Submission>,
}

struct Waiter {
    user: User,
    /// Held back until the run has an arena.
    first: Arc<Submission>,
    /// Set if it asked while the block was oversized. The budget counts on the excess coming back, so
    /// this run, which may be behind a gate, must not keep the block from shrinking.
    awaits_shrink: bool,
}

impl SharedArena {
    /// The bytes that programs which have not been dropped need. A load asks the budget only for more.
    pub fn reserved(&self) -> u64 {
        self.state.lock().reserved()
    }

    /// A stalled run has the block or waits for it. So the block may stay as it is, and the others that
    /// wait may be stalled too.
    fn add_gated(&self, gated: &mut GatedMemory) {
        if gated.is_new(self) {
            let state = self.state.lock();
            gated.memory.extend(state.block.as_ref().map(|block| block.alloc.address));
            gated.submissions.extend(state.waiting.iter().map(|it| it.first.clone()));
        }
    }
}

impl State {
    fn reserved(&self) -> u64 {
        let open = self.shares.iter().rev().find(|(_, entry)| !entry.is_closed);
        open.filter(|_| self.block.is_some() || self.is_resizing)
            .map_or(0, |((bytes, _), _)| *bytes)
    }

    /// Whether only programs that have been dropped need all of the block.
    fn is_oversized(&self) -> bool {
        self.block.as_ref().is_some_and(|block| block.alloc.bytes > self.reserved())
    }

    fn stop_awaiting_shrink(&mut self) {
        self.waiting.iter_mut().for_each(|waiter| waiter.awaits_shrink = false);
    }

    /// The block, if runs may be given it.
    fn usable_block(&self) -> Option<&Arc<PoolAlloc>> {
        let largest = self.shares.last_key_value().map_or(0, |((bytes, _), _)| *bytes);
        let fits = |it: &&Block| it.alloc.bytes == largest && self.shares.contains_key(&it.owner);
        self.block.as_ref().filter(fits).filter(|_| !self.is_resizing).map(|block| &block.alloc)
    }

    /// Gives the block to a run, if it is free or the run's program has it. `behind` is then cleared, or
    /// is what the run must follow.
    fn lend(&mut self, user: &User) -> bool {
        let is_its_turn = self.holder().is_none_or(|holder| holder == user.loan.share);
        let Some(block) = self.usable_block().filter(|_| is_its_turn) else { return false };
        user.loan.fill(block.clone(), true);
        if self.users.is_empty() {
            self.behind.clear();
        }
        self.users.push_back(user.clone());
        true
    }

    fn holder(&self) -> Option<ShareId> {
        self.users.front().map(|user| user.loan.share)
    }
}

/// Does what has become possible: resizes the block, or serves the runs that wait for it.
fn advance(runtime: &Arc<Runtime>, mut state: MutexGuard<'_, State>, ready: &mut Ready) {
    if state.usable_block().is_none() {
        runtime.shared_arena.changed.notify_all();
        return resize::start_if_due(runtime, state, ready);
    }
    let mut served = Vec::new();
    while let Some(waiter) = state.waiting.pop_front() {
        if waiter.awaits_shrink || !state.lend(&waiter.user) {
            state.waiting.push_front(waiter);
            break;
        }
        served.push((waiter.first, state.behind.clone()));
    }
    drop(state);
    for (first, behind) in served {
        behind.iter().for_each(|earlier| first.follow(earlier));
        first.release(ready);
    }
}
