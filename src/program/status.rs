//! The words of pinned memory through which the host and the device signal each other during a run.

use std::sync::atomic::{AtomicU64, Ordering};

/// The code that `decide.ptx` and `resident.cu` write when they stop on request.
const STOPPED: u32 = u32::MAX;

// The indices of the words.
const FAILURE: usize = 0;
const REQUESTS: usize = 1;
const FIRST_LOOP: usize = 2;

/// Why the device gave up on a run.
#[derive(Clone, Copy)]
pub(super) enum DeviceFailure {
    /// A loop or a resident kernel obeyed a request to stop.
    Stopped,
    /// The dispatch with this tag failed. The code is a solver's `info`, or the number of a stalled
    /// block task. Both count from 1.
    Dispatch { tag: u32, code: u32 },
}

/// An instance's status words: the first failure on the device, the host's requests to stop, and the
/// count of each loop's turns.
#[derive(Clone, Copy)]
pub(super) struct Status {
    pub address: u64,
    loops: usize,
}

impl Status {
    /// # Safety
    /// Whenever the result is used, `address` points to `2 + loops` aligned words of pinned memory.
    pub unsafe fn new(address: u64, loops: usize) -> Self {
        Self { address, loops }
    }

    /// Where a loop counts its turns, given the address of the status words.
    pub fn turns_address(status: u64, loop_number: usize) -> u64 {
        status + 8 * (FIRST_LOOP + loop_number) as u64
    }

    fn words(&self) -> &[AtomicU64] {
        let first = std::ptr::with_exposed_provenance(self.address as usize);
        // SAFETY: the caller of `new` promised this many live, aligned words, and the host accesses
        // them only as atomics.
        unsafe { std::slice::from_raw_parts(first, FIRST_LOOP + self.loops) }
    }

    pub fn failure(&self) -> Option<DeviceFailure> {
        let word = self.words()[FAILURE].load(Ordering::Acquire);
        match ((word >> 32) as u32, word as u32) {
            (0, 0) => None,
            (_, STOPPED) => Some(DeviceFailure::Stopped),
            (tag, code) => Some(DeviceFailure::Dispatch { tag, code }),
        }
    }

    /// The requests to stop so far: `CANCELLED` and `ABANDONED`, as bits.
    pub fn requests(&self) -> u64 {
        self.words()[REQUESTS].load(Ordering::Acquire)
    }

    pub fn request(&self, bits: u64) {
        self.words()[REQUESTS].fetch_or(bits, Ordering::Release);
    }

    pub fn turns(&self, loop_number: usize) -> u64 {
        self.words()[FIRST_LOOP + loop_number].load(Ordering::Acquire)
    }

    /// For a loop that the host drives. `address` is from [`turns_address`](Self::turns_address).
    pub fn set_turns(&self, address: u64, turns: u64) {
        self.words()[(address - self.address) as usize / 8].store(turns, Ordering::Release);
    }

    pub fn clear(&self) {
        self.words().iter().for_each(|word| word.store(0, Ordering::Release));
    }
}
