//! An allocation from a pool, and the tokens that tell who still holds it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::budget::HeldBy;
use super::{Booking, Memory, RawAlloc, Request, index, padded};
use crate::base::device::Space;
use crate::graph::ALIGN;

/// Memory that goes back to its pool when it is dropped. It holds whatever was last written there.
pub(crate) struct PoolAlloc {
    memory: Arc<Memory>,
    pub space: Space,
    pub address: u64,
    pub bytes: u64,
    capacity: u64,
    pub liveness: Liveness,
    booking: Option<Booking>,
    /// Whether the wait queue lists it, as memory that may come back when work in flight ends.
    is_listed: AtomicBool,
}

/// A token held by everything through which a user can reach an allocation, and never by work in
/// flight. Once the last clone has gone, the allocation is sure to come back when that work ends.
#[derive(Clone, Default)]
pub(crate) struct UserRef(Arc<()>);

/// A token that lives from the back end's allocation until its free, however often the pool reuses
/// the memory. An address cannot tell that, as the next allocation may get the same one.
#[derive(Clone, Default)]
pub(crate) struct Liveness(Arc<()>);

impl Liveness {
    pub fn downgrade(&self) -> Weak<()> {
        Arc::downgrade(&self.0)
    }

    /// Call this before the free. It blocks while a recording that names the memory is being made.
    pub fn end(mut self) {
        while let Err(held) = Arc::try_unwrap(self.0) {
            self.0 = held;
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
    }
}

impl UserRef {
    pub fn clones(&self) -> usize {
        Arc::strong_count(&self.0)
    }
}

impl PoolAlloc {
    /// # Safety
    /// `raw` is an allocation of `memory`'s back end in the request's space, with at least the
    /// request's bytes, and nothing else uses it.
    pub(super) unsafe fn new(memory: &Arc<Memory>, request: &Request, raw: RawAlloc) -> Self {
        let RawAlloc { capacity, address, liveness } = raw;
        let (space, bytes, memory) = (request.space, request.bytes, memory.clone());
        let booking = (capacity > 0).then(|| memory.book(request.clone()));
        Self { memory, space, address, bytes, capacity, liveness, booking, is_listed: false.into() }
    }

    pub fn empty(memory: &Arc<Memory>, space: Space) -> Self {
        let memory = memory.clone();
        Self {
            memory,
            space,
            address: ALIGN,
            bytes: 0,
            capacity: 0,
            liveness: Liveness::default(),
            booking: None,
            is_listed: false.into(),
        }
    }

    /// The bytes of a pinned allocation. Dereference this only while the device is not using them.
    pub fn host_bytes(&self) -> *mut [u8] {
        let start = std::ptr::with_exposed_provenance_mut(self.address as usize);
        std::ptr::slice_from_raw_parts_mut(start, self.bytes as usize)
    }

    /// Tells the budget that, from now on, only clones of the result and work in flight hold this
    /// allocation.
    pub fn user_ref(&mut self) -> UserRef {
        let user_ref = UserRef::default();
        self.list(HeldBy::Users(Arc::downgrade(&user_ref.0)));
        user_ref
    }

    /// Tells the budget that, from now on, only work in flight holds this allocation.
    pub fn abandon(&mut self) {
        self.list(HeldBy::Work);
    }

    /// Tells the budget that all but `kept` bytes will come back when work in flight ends.
    pub fn abandon_beyond(&self, kept: u64) {
        self.list_bytes(self.capacity.saturating_sub(padded(kept)), HeldBy::Work);
    }

    pub(super) fn list(&mut self, held_by: HeldBy) {
        self.list_bytes(self.capacity, held_by);
    }

    fn list_bytes(&self, bytes: u64, held_by: HeldBy) {
        if self.capacity > 0 {
            self.is_listed.store(true, Relaxed);
            self.memory.state.lock().queue.list(self.address, self.space, bytes, held_by);
        }
    }

    /// Makes it spare memory. Its room under the budget goes to whoever waits, but for up to `kept.1`
    /// bytes, which go to the grant `kept.0`.
    pub(super) fn give_back(&mut self, kept: Option<(u64, u64)>) {
        // The booking goes first, so that the tracker never shows both this allocation and the next
        // user of its memory.
        let Some(booking) = self.booking.take() else { return };
        drop(booking);
        let mut state = self.memory.state.lock();
        if *self.is_listed.get_mut() {
            state.queue.unlist(self.address);
        }
        let pool = &mut state.pools[index(self.space)];
        pool.spare.insert((self.capacity, self.address), std::mem::take(&mut self.liveness));
        pool.taken -= self.capacity;
        pool.counts.live -= self.capacity;
        pool.counts.spare += self.capacity;
        kept.inspect(|&(grant, bytes)| state.top_up(grant, self.space, bytes.min(self.capacity)));
        self.memory.grant_waiters(state);
    }
}

impl Drop for PoolAlloc {
    fn drop(&mut self) {
        self.give_back(None);
    }
}
