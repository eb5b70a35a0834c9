//! Pools of device and pinned memory, with their budgets and their tracker.
//!
//! Freeing waits for the whole device and stalls every other thread's launches meanwhile. So an
//! allocation that is dropped goes back to its pool as spare memory, and is freed only by a call
//! that may block.

mod budget;
mod ledger;
mod pool_alloc;
mod pressure;
mod tracker;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::base::lock::{Condvar, Mutex, rank};
use budget::WaitQueue;
pub(crate) use budget::{Grant, Need};
pub use ledger::{Account, Allocation, Tally};
pub(crate) use pool_alloc::{Liveness, PoolAlloc, UserRef};
pub(crate) use pressure::{Urgency, has_room, make_room};
pub use tracker::Tracker;
pub(crate) use tracker::{Booking, Request};

use crate::backend::Backend;
use crate::base::bytes::Bytes;
use crate::base::device::Space;
use crate::base::error::{Error, Holder, Result};
use crate::graph::ALIGN;

/// A pool may keep this much spare, or as much as it has ever had in use, before it is emptied.
const SPARE_ALLOWANCE: u64 = 1 << 30;
/// The spaces that have a pool, in the order of `State::pools`.
const POOLED: [Space; 2] = [Space::Device, Space::Pinned];

/// One executor's pools.
pub(crate) struct Memory {
    backend: Arc<dyn Backend>,
    pub tracker: Tracker,
    state: Mutex<State, { rank::MEMORY }>,
    /// Held while spare memory is freed, so that whoever needs its room can wait for that.
    freeing: Mutex<(), { rank::FREEING }>,
    room_freed: Condvar,
}

#[derive(Default)]
struct State {
    pools: [Pool; 2],
    queue: WaitQueue,
}

#[derive(Default)]
struct Pool {
    /// By capacity and address.
    spare: BTreeMap<(u64, u64), Liveness>,
    counts: PoolCounts,
    budget: Option<u64>,
    /// The capacity of live allocations, and what has been granted but not yet allocated.
    taken: u64,
    /// The bytes that queued requests need.
    queued: u64,
}

/// An allocation as the back end made it, before it is handed out as a [`PoolAlloc`].
struct RawAlloc {
    capacity: u64,
    address: u64,
    liveness: Liveness,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct PoolCounts {
    /// The capacity of live allocations.
    pub live: u64,
    peak: u64,
    /// The capacity of spare allocations, until they have been freed.
    pub spare: u64,
    /// Calls to the back end's allocator.
    pub allocations: u64,
}

/// The position of a space's pool in `POOLED`.
fn index(space: Space) -> usize {
    usize::from(space != Space::Device)
}

fn padded(bytes: u64) -> u64 {
    bytes.next_multiple_of(ALIGN)
}

impl Pool {
    /// The smallest spare allocation of at least `min` bytes. It may be an eighth larger, but not
    /// under a budget, which counts the size that was asked for.
    fn take_spare(&mut self, min: u64) -> Option<RawAlloc> {
        let max = if self.budget.is_some() { min } else { min + min / 8 };
        let (&(capacity, address), _) = self.spare.range((min, 0)..=(max, u64::MAX)).next()?;
        let liveness = self.spare.remove(&(capacity, address))?;
        self.counts.spare -= capacity;
        Some(RawAlloc { capacity, address, liveness })
    }

    fn count_live(&mut self, capacity: u64) {
        self.taken += capacity;
        self.counts.live += capacity;
        self.counts.peak = self.counts.peak.max(self.counts.live);
    }

    fn has_too_much_spare(&self) -> bool {
        let PoolCounts { spare, peak, .. } = self.counts;
        spare > peak.max(SPARE_ALLOWANCE)
            || self.budget.is_some_and(|budget| self.taken + spare > budget)
    }
}

impl Memory {
    pub fn new(backend: Arc<dyn Backend>) -> Arc<Self> {
        let memory = Arc::new(Self {
            backend,
            tracker: Tracker::real(),
            state: Mutex::default(),
            freeing: Mutex::default(),
            room_freed: Condvar::new(),
        });
        pressure::register(&memory);
        memory
    }

    pub fn counts(&self, space: Space) -> PoolCounts {
        self.state.lock().pools[index(space)].counts
    }

    /// Tracks memory for as long as the booking lives.
    pub fn book(&self, request: Request) -> Booking {
        self.tracker.enter(self.backend.info().id, request)
    }

    /// Reuses a spare allocation without blocking, if one fits and that delays no queued request.
    pub fn reuse(self: &Arc<Self>, request: &Request) -> Option<PoolAlloc> {
        if request.bytes == 0 {
            return Some(PoolAlloc::empty(self, request.space));
        }
        let mut state = self.state.lock();
        let (pool, min) = (&mut state.pools[index(request.space)], padded(request.bytes));
        let raw = pool.has_room(min, 0).then(|| pool.take_spare(min))??;
        pool.count_live(raw.capacity);
        drop(state);
        // SAFETY: `raw` has just left this space's spare list, and is at least `min` bytes long.
        Some(unsafe { PoolAlloc::new(self, request, raw) })
    }

    /// Turns a part of a grant into an allocation. May block.
    fn allocate(self: &Arc<Self>, grant: u64, request: &Request) -> Result<PoolAlloc> {
        let (space, min) = (request.space, padded(request.bytes));
        if min == 0 {
            return Ok(PoolAlloc::empty(self, space));
        }
        let mut state = self.state.lock();
        let pool = &mut state.pools[index(space)];
        let raw = match pool.take_spare(min) {
            Some(spare) => spare,
            None => {
                let must_trim = pool.has_too_much_spare();
                drop(state);
                let address = self.allocate_fresh(request, must_trim)?;
                state = self.state.lock();
                state.pools[index(space)].counts.allocations += 1;
                RawAlloc { capacity: min, address, liveness: Liveness::default() }
            }
        };
        state.spend(grant, space, min);
        state.pools[index(space)].count_live(raw.capacity);
        drop(state);
        // SAFETY: `raw` is fresh or has just left this space's spare list, and has `min` bytes or more.
        Ok(unsafe { PoolAlloc::new(self, request, raw) })
    }

    fn allocate_fresh(&self, &Request { space, bytes, .. }: &Request, trim: bool) -> Result<u64> {
        if trim {
            self.trim_space(space)?;
        }
        if let Some(address) = self.backend.allocate(space, padded(bytes))? {
            return Ok(address);
        }
        self.trim()?;
        pressure::reclaim(&*self.backend, space, bytes)?;
        if let Some(address) = self.backend.allocate(space, padded(bytes))? {
            return Ok(address);
        }
        let free = self.backend.free_bytes(space)?;
        Err(Error::out_of_memory(space, bytes, free, self.holders(space, Vec::new())))
    }

    /// Frees all spare memory, and unloads the kernels that nothing uses. Blocks until the device
    /// is idle.
    pub fn trim(&self) -> Result<()> {
        let [device, pinned] = POOLED.map(|space| self.trim_space(space));
        device.and(pinned).and(self.backend.unload_unused())
    }

    pub fn trim_space(&self, space: Space) -> Result<()> {
        let (_freeing, mut result) = (self.freeing.lock(), Ok(()));
        let spare = std::mem::take(&mut self.state.lock().pools[index(space)].spare);
        for ((capacity, address), liveness) in spare {
            liveness.end();
            // SAFETY: the back end allocated `address` in `space`, and it has just left the spare
            // list. It got there when its `PoolAlloc` was dropped, which work does only after the
            // device has finished with it.
            result = result.and(unsafe { self.backend.free(space, address) });
            self.state.lock().pools[index(space)].counts.spare -= capacity;
        }
        result
    }

    /// The largest owners, among the tracker's and those that have been `promised` memory.
    pub fn holders(&self, space: Space, promised: Vec<(Arc<str>, u64)>) -> Vec<Holder> {
        let live = self.tracker.accounts().into_iter().filter(|account| account.space == space);
        let mut by_owner = BTreeMap::<Arc<str>, u64>::new();
        for (owner, bytes) in live.map(|it| (it.owner, it.tally.bytes.0)).chain(promised) {
            *by_owner.entry(owner).or_default() += bytes;
        }
        let mut holders: Vec<_> = by_owner
            .into_iter()
            .filter(|&(_, bytes)| bytes > 0)
            .map(|(name, bytes)| Holder { name: name.to_string(), bytes: Bytes(bytes) })
            .collect();
        holders.sort_by_key(|holder| std::cmp::Reverse(holder.bytes));
        holders.truncate(5);
        holders
    }
}
