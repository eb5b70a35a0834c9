//! Holds ops back from list scheduling until their buffers fit in a number of bytes.
//!
//! Ops are admitted in one serial order, and a buffer counts from the admission of its first op to
//! the end of its last. If the order's own peak fits, the next op is always admitted in the end.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::uses::Uses;

/// Times are [sortable](super::lanes::sortable).
pub(super) struct Throttle<'a> {
    uses: &'a Uses,
    /// The ops that are yet to be admitted.
    order: &'a [u32],
    free_bytes: u64,
    buffers: Vec<BufferState>,
    /// The buffers whose ops are all scheduled: when the last one ends, and the size.
    releases: BinaryHeap<Reverse<(u64, u64)>>,
}

#[derive(Clone, Default)]
struct BufferState {
    is_counted: bool,
    unscheduled_uses: u32,
    last_end: u64,
}

impl<'a> Throttle<'a> {
    /// `order` must take the segments one after another, and its peak must be at most `capacity`.
    pub fn new(uses: &'a Uses, order: &'a [u32], capacity: u64) -> Self {
        let mut buffers = vec![BufferState::default(); uses.sizes.len()];
        let all = order.iter().flat_map(|&op| uses.of(op));
        all.for_each(|(buffer, _)| buffers[buffer as usize].unscheduled_uses += 1);
        Self { uses, order, free_bytes: capacity, buffers, releases: BinaryHeap::new() }
    }

    /// Admits the next op, if it is `wanted` and fits at time `now`.
    pub fn admit(&mut self, now: u64, wanted: impl Fn(u32) -> bool) -> Option<u32> {
        self.release_until(now);
        let (&op, rest) = self.order.split_first().filter(|(op, _)| wanted(**op))?;
        let buffers = self.uses.of(op).map(|used| used.0 as usize);
        let new = buffers.clone().filter(|&buffer| !self.buffers[buffer].is_counted);
        self.free_bytes = self.free_bytes.checked_sub(new.map(|it| self.uses.sizes[it]).sum())?;
        buffers.for_each(|buffer| self.buffers[buffer].is_counted = true);
        self.order = rest;
        Some(op)
    }

    /// Notes that `op` is scheduled to end at time `end`.
    pub fn scheduled(&mut self, op: u32, end: u64) {
        for buffer in self.uses.of(op).map(|used| used.0 as usize) {
            let state = &mut self.buffers[buffer];
            state.unscheduled_uses -= 1;
            state.last_end = state.last_end.max(end);
            if state.unscheduled_uses == 0 {
                self.releases.push(Reverse((state.last_end, self.uses.sizes[buffer])));
            }
        }
    }

    /// When bytes next become free. The list scheduler goes through all these times before it
    /// leaves a segment.
    pub fn next_release(&self) -> Option<u64> {
        self.releases.peek().map(|next| next.0.0)
    }

    fn release_until(&mut self, now: u64) {
        while let Some(&Reverse((_, size))) = self.releases.peek().filter(|next| next.0.0 <= now) {
            self.releases.pop();
            self.free_bytes += size;
        }
    }
}
