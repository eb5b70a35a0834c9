//! The pinned words through which the host and the device speak during a run.

use std::sync::atomic::{AtomicU64, Ordering};

/// The low half of the first word, when a loop or a resident kernel has stopped on request.
/// `decide.ptx` and `resident.cu` write it.
pub(super) const STOPPED: u32 = u32::MAX;

/// The first failure that the device has met, the host's requests to stop, and each loop's turns.
#[derive(Clone, Copy)]
pub(super) struct Status {
    pub address: u64,
    loops: usize,
}

impl Status {
    /// # Safety
    /// There is pinned room for `2 + loops` aligned words at `address` whenever this is used.
    pub unsafe fn new(address: u64, loops: usize) -> Self {
        Self { address, loops }
    }

    pub fn turns_address(status: u64, loop_number: usize) -> u64 {
        status + 8 * (2 + loop_number as u64)
    }

    fn words(&self) -> &[AtomicU64] {
        let first = std::ptr::with_exposed_provenance(self.address as usize);
        // SAFETY: promised to `new`. The host uses them only as atomics.
        unsafe { std::slice::from_raw_parts(first, 2 + self.loops) }
    }

    /// The tag of a dispatch above its code, or 0.
    pub fn failure(&self) -> u64 {
        self.words()[0].load(Ordering::Acquire)
    }

    pub fn requests(&self) -> u64 {
        self.words()[1].load(Ordering::Acquire)
    }

    pub fn request(&self, bits: u64) {
        self.words()[1].fetch_or(bits, Ordering::Release);
    }

    pub fn turns(&self, loop_number: usize) -> u64 {
        self.words()[2 + loop_number].load(Ordering::Acquire)
    }

    /// For a loop that the host drives. `address` is from [`turns_address`](Self::turns_address).
    pub fn set_turns(&self, address: u64, turns: u64) {
        self.words()[(address - self.address) as usize / 8].store(turns, Ordering::Release);
    }

    pub fn clear(&self) {
        self.words().iter().for_each(|word| word.store(0, Ordering::Release));
    }
}
