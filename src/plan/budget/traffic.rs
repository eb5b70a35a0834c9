//! A quick estimate of what an order of the ops would spill and fetch.

use std::collections::BTreeSet;

use crate::graph::GraphData;
use crate::plan::uses::{Effect, Uses};

/// A read of less than this part of a buffer is taken to be fetched alone, at no cost.
const SMALL_PART: u64 = 8;

/// The bytes that would leave the arena and come back if it never fragmented, and the buffer that is
/// needed last were always the one evicted.
pub(super) fn moved_bytes(graph: &GraphData, uses: &Uses, order: &[u32], capacity: u64) -> u64 {
    let positions = uses.positions(order);
    // The buffers in the arena, by their next use.
    let (mut present, mut uses_past) = (BTreeSet::new(), vec![0; uses.sizes.len()]);
    let (mut bytes, mut moved, mut in_use) = (0, 0u64, Vec::new());
    for (at, &op) in (0..).zip(order) {
        for (buffer, effect) in uses.of(op) {
            let (size, is_new) = (uses.sizes[buffer as usize], uses_past[buffer as usize] == 0);
            uses_past[buffer as usize] += 1;
            if !present.remove(&(at, buffer)) {
                let accesses =
                    graph.op(op).accesses.iter().filter(|it| it.buffer() == buffer as usize);
                let read: u64 = accesses.map(|it| it.rect.end() - it.rect.start).sum();
                if effect == Effect::Reads && read < size / SMALL_PART {
                    continue;
                }
                bytes += size;
                moved = moved.saturating_add(if is_new { 0 } else { size });
            }
            in_use.push(buffer);
        }
        while let Some((_, victim)) = (bytes > capacity).then(|| present.pop_last()).flatten() {
            bytes -= uses.sizes[victim as usize];
            moved = moved.saturating_add(uses.sizes[victim as usize]);
        }
        for buffer in in_use.drain(..) {
            match positions.of(buffer).get(uses_past[buffer as usize]) {
                Some(&next) => _ = present.insert((next, buffer)),
                None => bytes -= uses.sizes[buffer as usize],
            }
        }
    }
    moved
}
