//! Pools of device and pinned memory.
//!
//! Freeing waits for the whole device and stalls every other thread's launches meanwhile. So a
//! block that is dropped goes back to its pool, and is freed only by a call that may block.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::backend::Backend;
use crate::bytes::Bytes;
use crate::device::Space;
use crate::error::{Error, Holder, Result};
use crate::graph::ALIGN;

/// A pool may keep this much spare, or as much as it has ever had in use, before it is emptied.
const SPARE_ALLOWANCE: u64 = 1 << 30;

pub(crate) struct Memory {
    backend: Arc<dyn Backend>,
    pools: [Mutex<Pool>; 2],
}

#[derive(Default)]
struct Pool {
    /// Capacity and address.
    spare: BTreeSet<(u64, u64)>,
    /// Owner and size, by address.
    live: HashMap<u64, (Arc<str>, u64)>,
    counts: PoolCounts,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct PoolCounts {
    pub live: u64,
    pub peak: u64,
    pub spare: u64,
    /// Calls to the back end's allocator.
    pub allocations: u64,
}

/// Memory that goes back to its pool when it is dropped. It holds whatever was last written there.
pub(crate) struct Block {
    memory: Arc<Memory>,
    space: Space,
    pub address: u64,
    pub bytes: u64,
    capacity: u64,
}

impl Memory {
    pub fn new(backend: Arc<dyn Backend>) -> Arc<Self> {
        Arc::new(Self { backend, pools: Default::default() })
    }

    fn pool(&self, space: Space) -> &Mutex<Pool> {
        &self.pools[usize::from(space != Space::Device)]
    }

    pub fn counts(&self, space: Space) -> PoolCounts {
        self.pool(space).lock().counts
    }

    /// A block from the pool, without blocking. It wastes an eighth at most.
    pub fn reuse(self: &Arc<Self>, space: Space, bytes: u64, owner: &Arc<str>) -> Option<Block> {
        if bytes == 0 {
            return Some(Block { memory: self.clone(), space, address: ALIGN, bytes, capacity: 0 });
        }
        let mut pool = self.pool(space).lock();
        let least = bytes.next_multiple_of(ALIGN);
        let (capacity, address) =
            *pool.spare.range((least, 0)..=(least + least / 8, u64::MAX)).next()?;
        pool.spare.remove(&(capacity, address));
        pool.counts.spare -= capacity;
        Some(self.lend(
            &mut pool,
            Block { memory: self.clone(), space, address, bytes, capacity },
            owner,
        ))
    }

    /// May block.
    pub fn allocate(self: &Arc<Self>, space: Space, bytes: u64, owner: &Arc<str>) -> Result<Block> {
        if let Some(block) = self.reuse(space, bytes, owner) {
            return Ok(block);
        }
        let (counts, capacity) = (self.counts(space), bytes.next_multiple_of(ALIGN));
        if counts.spare > counts.peak.max(SPARE_ALLOWANCE) {
            self.trim()?;
        }
        let mut address = self.backend.allocate(space, capacity)?;
        if address.is_none() {
            self.trim()?;
            address = self.backend.allocate(space, capacity)?;
        }
        let Some(address) = address else {
            return Err(Error::out_of_memory(
                space,
                bytes,
                self.backend.free_bytes(space)?,
                self.holders(space),
            ));
        };
        let mut pool = self.pool(space).lock();
        pool.counts.allocations += 1;
        Ok(self.lend(
            &mut pool,
            Block { memory: self.clone(), space, address, bytes, capacity },
            owner,
        ))
    }

    fn lend(&self, pool: &mut Pool, block: Block, owner: &Arc<str>) -> Block {
        pool.live.insert(block.address, (owner.clone(), block.bytes));
        pool.counts.live += block.bytes;
        pool.counts.peak = pool.counts.peak.max(pool.counts.live);
        block
    }

    /// Frees every spare block. Blocks until the device is idle.
    pub fn trim(&self) -> Result<()> {
        let mut result = Ok(());
        for space in [Space::Device, Space::Pinned] {
            let mut pool = self.pool(space).lock();
            let spare = std::mem::take(&mut pool.spare);
            pool.counts.spare = 0;
            drop(pool);
            for (_, address) in spare {
                // SAFETY: rule 1: a block is dropped only after the device has let go of it.
                result = result.and(unsafe { self.backend.free(space, address) });
            }
        }
        result
    }

    /// The largest owners.
    fn holders(&self, space: Space) -> Vec<Holder> {
        let mut by_owner = HashMap::<String, u64>::new();
        for (owner, bytes) in self.pool(space).lock().live.values() {
            *by_owner.entry(owner.to_string()).or_default() += bytes;
        }
        let mut holders: Vec<_> = by_owner
            .into_iter()
            .map(|(name, bytes)| Holder { name, bytes: Bytes(bytes) })
            .collect();
        holders.sort_by(|a, b| (b.bytes, &a.name).cmp(&(a.bytes, &b.name)));
        holders.truncate(5);
        holders
    }
}

impl Block {
    /// The bytes of a pinned block. The caller sees to it that the device is not using them.
    pub fn host_bytes(&self) -> *mut [u8] {
        let start = std::ptr::with_exposed_provenance_mut(self.address as usize);
        std::ptr::slice_from_raw_parts_mut(start, self.bytes as usize)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.capacity > 0 {
            let mut pool = self.memory.pool(self.space).lock();
            pool.live.remove(&self.address);
            pool.spare.insert((self.capacity, self.address));
            pool.counts.live -= self.bytes;
            pool.counts.spare += self.capacity;
        }
    }
}
