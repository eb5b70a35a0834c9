//! Grants requests for memory under the budgets: at once, after a wait in a queue, or not at all.
//!
//! A request joins the queue only if it will fit, with all requests before it, once the allocations
//! that are sure to come back have done so. Nothing that could hold it up overtakes it, so every
//! wait ends.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::base::lock::MutexGuard;

use super::{Memory, POOLED, Pool, PoolAlloc, Request, State, index, padded};
use crate::base::bytes::Bytes;
use crate::base::device::Space;
use crate::base::error::{Error, ErrorKind, Result};

/// A copy makes do with this much staging memory, if the budget has no more.
const MIN_STAGING: u64 = 4 << 10;
/// Memory that leaks after a fault never comes back, so a wait for staging checks for a fault this
/// often.
const FAULT_CHECK: Duration = Duration::from_millis(10);

/// All that one request takes from the pools.
#[derive(Clone)]
pub(crate) struct Need {
    owner: Arc<str>,
    /// By pool, in the order of `POOLED`.
    bytes: [u64; 2],
}

/// Room under the budgets. What has not been allocated from it goes back when it is dropped.
pub(crate) struct Grant {
    memory: Arc<Memory>,
    id: u64,
}

/// A request's place in the wait queue, which is given up when this is dropped.
pub(crate) struct QueuePlace {
    memory: Arc<Memory>,
    id: u64,
}

/// Receives a request's grant or refusal. It is called once, with no lock held, unless the place is
/// given up. It must not block.
type Answer = Box<dyn FnOnce(Result<Grant>) + Send>;

/// The requests that wait for room, and the records that tell whether room will come.
#[derive(Default)]
pub(super) struct WaitQueue {
    last_id: u64,
    /// By id, which is the order of arrival.
    waiting: BTreeMap<u64, Waiter>,
    /// What is left of each grant.
    granted: HashMap<u64, Need>,
    /// By address.
    listed: HashMap<u64, Listed>,
}

struct Waiter {
    need: Need,
    answer: Answer,
}

/// Who may hold a [`Listed`] allocation, apart from work in flight.
pub(super) enum HeldBy {
    /// Whoever has a clone of its `UserRef`.
    Users(Weak<()>),
    /// Nobody else.
    Work,
    /// Nobody else, and the work is a copy that has started and stages through it.
    Staging,
}

impl HeldBy {
    fn has_users(&self) -> bool {
        matches!(self, Self::Users(users) if users.strong_count() > 0)
    }
}

/// A live allocation that returns to the pool by itself once only work in flight holds it.
struct Listed {
    /// Tells it from a later allocation at the same address.
    id: u64,
    space: Space,
    capacity: u64,
    held_by: HeldBy,
}

impl Need {
    /// The need for `times` copies of each request. Errors name it by the first request's owner.
    pub fn of(requests: &[Request], times: usize) -> Self {
        let mut bytes = [0u64; 2];
        for request in requests {
            let all = padded(request.bytes).saturating_mul(times as u64);
            // Far above any device, and low enough for the pools' sums.
            bytes[index(request.space)] += all.min(1 << 52);
        }
        Self { owner: requests[0].owner.clone(), bytes }
    }

    pub fn and(mut self, space: Space, bytes: u64) -> Self {
        self.bytes[index(space)] += padded(bytes.min(1 << 52));
        self
    }
}

impl WaitQueue {
    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn list(&mut self, at: u64, space: Space, capacity: u64, held_by: HeldBy) {
        let id = self.next_id();
        self.listed.insert(at, Listed { id, space, capacity, held_by });
    }

    pub fn unlist(&mut self, address: u64) {
        self.listed.remove(&address);
    }
}

impl Pool {
    /// Whether `bytes` fit beside all that is taken or waited for, after `returning` have come back.
    pub(super) fn has_room(&self, bytes: u64, returning: u64) -> bool {
        let held = self.taken + self.queued - returning;
        bytes == 0 || self.budget.is_none_or(|budget| held + bytes <= budget)
    }
}

impl State {
    /// The index of the first pool with no room for `need`, after `returning` bytes have come back.
    fn shortage(&self, need: &Need, returning: [u64; 2]) -> Option<usize> {
        (0..2).find(|&at| !self.pools[at].has_room(need.bytes[at], returning[at]))
    }

    fn dequeue(&mut self, id: u64) -> Option<Waiter> {
        let waiter = self.queue.waiting.remove(&id)?;
        (0..2).for_each(|at| self.pools[at].queued -= waiter.need.bytes[at]);
        Some(waiter)
    }

    /// Takes `bytes` out of a grant, as they have become an allocation.
    pub(super) fn spend(&mut self, grant: u64, space: Space, bytes: u64) {
        if let Some(left) = self.queue.granted.get_mut(&grant) {
            left.bytes[index(space)] -= bytes;
            self.pools[index(space)].taken -= bytes;
        }
    }

    /// The reverse of [`spend`](Self::spend).
    pub(super) fn top_up(&mut self, grant: u64, space: Space, bytes: u64) {
        if let Some(left) = self.queue.granted.get_mut(&grant) {
            left.bytes[index(space)] += bytes;
            self.pools[index(space)].taken += bytes;
        }
    }
}

impl Memory {
    pub fn budget(&self, space: Space) -> Option<u64> {
        POOLED.contains(&space).then(|| self.state.lock().pools[index(space)].budget)?
    }

    /// Refuses a budget below what is held or waited for. Spare memory is left to `fit_spare`.
    pub fn set_budget(self: &Arc<Self>, space: Space, budget: Option<u64>) -> Result<()> {
        if !POOLED.contains(&space) {
            return Err(Error::invalid("only device and pinned memory can have a budget"));
        }
        let mut state = self.state.lock();
        let pool = &mut state.pools[index(space)];
        let held = pool.taken + pool.queued;
        if let Some(budget) = budget.filter(|&budget| budget < held) {
            return Err(self.refusal(state, space, held, budget));
        }
        pool.budget = budget;
        self.grant_waiters(state);
        Ok(())
    }

    /// Frees a pool's spare memory if that takes the pool over its budget. May block.
    pub fn fit_spare(&self, space: Space) -> Result<()> {
        let has_too_much = self.state.lock().pools[index(space)].has_too_much_spare();
        if has_too_much { self.trim_space(space) } else { Ok(()) }
    }

    /// Calls `answer` now, or queues the request and returns its place. `stalled` gives the
    /// addresses of the allocations that cannot come back before some gate is opened.
    pub fn request(
        self: &Arc<Self>,
        need: Need,
        gated: impl FnOnce() -> HashSet<u64>,
        answer: Answer,
    ) -> Option<QueuePlace> {
        let (mut state, mut returning) = (self.state.lock(), [0; 2]);
        if state.shortage(&need, returning).is_some() {
            // No new work can take an allocation that no user holds. So those are found before the
            // walk: if the walk does not find one stalled, it never will be.
            let unreferenced =
                state.queue.listed.values().filter(|alloc| !alloc.held_by.has_users());
            let unreferenced: HashSet<_> = unreferenced.map(|alloc| alloc.id).collect();
            if !unreferenced.is_empty() {
                let gated = MutexGuard::unlocked(&mut state, gated);
                for (address, alloc) in &state.queue.listed {
                    if unreferenced.contains(&alloc.id) && !gated.contains(address) {
                        returning[index(alloc.space)] += alloc.capacity;
                    }
                }
            }
        }
        let id = state.queue.next_id();
        if let Some(at) = state.shortage(&need, returning) {
            let budget = state.pools[at].budget.unwrap_or(0);
            answer(Err(self.refusal(state, POOLED[at], need.bytes[at], budget)));
            None
        } else if state.shortage(&need, [0; 2]).is_some() {
            (0..2).for_each(|at| state.pools[at].queued += need.bytes[at]);
            state.queue.waiting.insert(id, Waiter { need, answer });
            Some(QueuePlace { memory: self.clone(), id })
        } else {
            let grant = self.grant(&mut state, id, need);
            drop(state);
            answer(Ok(grant));
            None
        }
    }

    /// Pinned memory for a copy that has started: `max` bytes, which is a power of two, or a
    /// smaller power of two if the budget is tight.
    ///
    /// The queue may be waiting for runs that follow this copy. So the copy overtakes the queue,
    /// which it delays only until it ends. It blocks only for other copies' staging memory, and
    /// gives up if `check_device` fails.
    pub fn staging(
        self: &Arc<Self>,
        max: u64,
        check_device: impl Fn() -> Result<()>,
    ) -> Result<PoolAlloc> {
        let (owner, min) = ("staging".into(), padded(max.min(MIN_STAGING)));
        let mut state = self.state.lock();
        let room = loop {
            let pool = &state.pools[index(Space::Pinned)];
            let budget = pool.budget.unwrap_or(u64::MAX);
            let room = budget.saturating_sub(pool.taken);
            if room >= min {
                break room;
            }
            let is_coming = state.queue.granted.values().any(|need| need.owner == owner);
            if !is_coming
                && !state
                    .queue
                    .listed
                    .values()
                    .any(|alloc| matches!(alloc.held_by, HeldBy::Staging))
            {
                return Err(self.refusal(state, Space::Pinned, min, budget));
            }
            check_device()?;
            self.room_freed.wait_for(&mut state, FAULT_CHECK);
        };
        let request = [Request::untyped(&owner, Space::Pinned, max.min(1 << room.ilog2()))];
        let id = state.queue.next_id();
        let grant = self.grant(&mut state, id, Need::of(&request, 1));
        drop(state);
        let mut alloc = grant.allocate(&request[0])?;
        alloc.list(HeldBy::Staging);
        Ok(alloc)
    }

    /// Allocates for work that has started, or fails. It never queues, as the queue may be waiting
    /// for that very work.
    pub fn at_once(self: &Arc<Self>, request: Request) -> Result<PoolAlloc> {
        let grant = self.empty_grant(&request);
        grant.cover(request.space, request.bytes)?;
        grant.allocate(&request)
    }

    /// A grant of no bytes, in the name of the request's owner.
    pub fn empty_grant(self: &Arc<Self>, request: &Request) -> Grant {
        let mut state = self.state.lock();
        let id = state.queue.next_id();
        self.grant(&mut state, id, Need::of(std::slice::from_ref(request), 0))
    }

    /// Fails every queued request with `error`.
    pub fn refuse_waiters(&self, error: &Error) {
        let mut state = self.state.lock();
        let waiting = std::mem::take(&mut state.queue.waiting);
        state.pools.iter_mut().for_each(|pool| pool.queued = 0);
        drop(state);
        waiting.into_values().for_each(|Waiter { answer, .. }| answer(Err(error.clone())));
    }

    fn grant(self: &Arc<Self>, state: &mut State, id: u64, need: Need) -> Grant {
        (0..2).for_each(|at| state.pools[at].taken += need.bytes[at]);
        state.queue.granted.insert(id, need);
        Grant { memory: self.clone(), id }
    }

    /// Grants the requests at the head of the queue that fit now, and unlocks.
    pub(super) fn grant_waiters(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        let mut granted = Vec::new();
        while let Some((&id, Waiter { need, .. })) = state.queue.waiting.first_key_value()
            && state.shortage(need, state.pools.each_ref().map(|pool| pool.queued)).is_none()
            && let Some(Waiter { need, answer }) = state.dequeue(id)
        {
            granted.push((answer, self.grant(&mut state, id, need)));
        }
        drop(state);
        self.room_freed.notify_all();
        granted.into_iter().for_each(|(answer, grant)| answer(Ok(grant)));
    }

    fn refusal(
        &self,
        state: MutexGuard<'_, State>,
        space: Space,
        asked: u64,
        budget: u64,
    ) -> Error {
        let waiting = state.queue.waiting.values().map(|waiter| &waiter.need);
        let promised = state.queue.granted.values().chain(waiting);
        let promised =
            promised.map(|need| (need.owner.clone(), need.bytes[index(space)])).collect();
        drop(state);
        let holders = self.holders(space, promised);
        ErrorKind::OverBudget { space, asked: Bytes(asked), budget: Bytes(budget), holders }.into()
    }
}

impl Grant {
    /// Raises what is left of it to `bytes`, or fails. It never queues.
    pub fn cover(&self, space: Space, bytes: u64) -> Result<()> {
        let mut state = self.memory.state.lock();
        let left = state.queue.granted.get(&self.id).map_or(0, |need| need.bytes[index(space)]);
        let (more, pool) = (padded(bytes).saturating_sub(left), &state.pools[index(space)]);
        if let Some(budget) = pool.budget.filter(|_| !pool.has_room(more, 0)) {
            return Err(self.memory.refusal(state, space, bytes, budget));
        }
        state.top_up(self.id, space, more);
        Ok(())
    }

    /// Gives an allocation back to its pool, and keeps up to `bytes` of its room under the budget.
    pub fn absorb(&self, mut alloc: PoolAlloc, bytes: u64) {
        alloc.give_back(Some((self.id, padded(bytes))));
    }

    /// Allocates one of the requests that this was granted for. May block.
    pub fn allocate(&self, request: &Request) -> Result<PoolAlloc> {
        self.memory.allocate(self.id, request)
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        let mut state = self.memory.state.lock();
        if let Some(left) = state.queue.granted.remove(&self.id) {
            (0..2).for_each(|at| state.pools[at].taken -= left.bytes[at]);
        }
        self.memory.grant_waiters(state);
    }
}

impl Drop for QueuePlace {
    fn drop(&mut self) {
        let mut state = self.memory.state.lock();
        // The waiter's closure may own allocations, so it is dropped after the lock.
        let _waiter = state.dequeue(self.id);
        self.memory.grant_waiters(state);
    }
}
