//! The words of pinned memory through which the host and the device signal each other during a run.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::graph::Variable;
use crate::plan::Planned;

/// The code that `decide.ptx` and `resident.cu` write when they stop on request.
pub(super) const STOPPED: u32 = u32::MAX;

// The indices of the words.
const FAILURE: usize = 0;
const REQUESTS: usize = 1;
const FIRST_LOOP: usize = 2;

/// Why the device gave up on a run: the dispatch with this tag failed, or something obeyed a request
/// to stop.
#[derive(Clone, Copy)]
pub(super) struct DeviceFailure {
    pub tag: u32,
    /// A solver's `info` or the number of a stalled block task, both from 1, a length that was
    /// refused, or `STOPPED`.
    pub code: u32,
}

/// An instance's status words: the first failure on the device, the host's requests to stop, the count
/// of each loop's turns, and the value of each device length by its index among the parameters.
#[derive(Clone, Copy)]
pub(super) struct Status {
    pub address: u64,
    first_length: usize,
    len: usize,
}

impl Status {
    /// # Safety
    /// Whenever the result is used, `address` points to the plan's status bytes of pinned memory.
    pub unsafe fn new(address: u64, plan: &Planned) -> Self {
        let first_length = FIRST_LOOP + plan.loops.len();
        Self { address, first_length, len: first_length + plan.graph.buffers.device_cells() }
    }

    /// Where a loop counts its turns.
    pub fn turns_address(&self, loop_number: usize) -> u64 {
        self.address + 8 * (FIRST_LOOP + loop_number) as u64
    }

    pub fn length_address(&self, length: Variable) -> u64 {
        self.address + 8 * (self.first_length + length.key.index()) as u64
    }

    pub fn length(&self, length: Variable) -> u64 {
        self.words()[self.first_length + length.key.index()].load(Ordering::Acquire)
    }

    /// For a length that the host has read.
    pub fn set_length(&self, length: Variable, value: u64) {
        self.words()[self.first_length + length.key.index()].store(value, Ordering::Release);
    }

    fn words(&self) -> &[AtomicU64] {
        let first = std::ptr::with_exposed_provenance(self.address as usize);
        // SAFETY: the caller of `new` promised this many live, aligned words, and the host accesses
        // them only as atomics.
        unsafe { std::slice::from_raw_parts(first, self.len) }
    }

    pub fn failure(&self) -> Option<DeviceFailure> {
        let word = self.words()[FAILURE].load(Ordering::Acquire);
        (word != 0).then_some(DeviceFailure { tag: (word >> 32) as u32, code: word as u32 })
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
