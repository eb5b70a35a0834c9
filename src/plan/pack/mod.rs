//! Gives each arena buffer an offset. Two buffers share bytes only if every use of one ends
//! before any use of the other starts, however the lanes interleave. Packing adds no waits.

mod greedy;
mod lifetimes;
mod online;

use greedy::Fit;
use lifetimes::Lifetimes;

use super::segments::Segments;
use super::timetable::Timetable;
use crate::graph::Shape;

/// Comparisons spent on listing conflicts, before one pass takes over.
const MOST_TESTS: usize = 2_000_000;

pub(super) struct Packing {
    /// For each buffer of the graph; 0 for those outside the arena.
    pub offsets: Vec<u64>,
    pub bytes: u64,
    pub lower_bound: u64,
    pub without_reuse: u64,
}

pub(super) fn pack(shape: &Shape, table: &Timetable, segments: &Segments) -> Packing {
    let lifetimes = Lifetimes::new(shape, table, segments);
    let items = &lifetimes.items;
    let sizes: Vec<u64> = items.iter().map(|item| item.size).collect();
    let height =
        |offsets: &[u64]| offsets.iter().zip(&sizes).map(|(at, size)| at + size).max().unwrap_or(0);
    let lower_bound = lifetimes.peak().0;

    let mut best = online::pack(&lifetimes);
    if let Some(conflicts) =
        (height(&best) > lower_bound).then(|| lifetimes.conflicts(MOST_TESTS)).flatten()
    {
        for fit in [Fit::Lowest, Fit::Tightest] {
            let offsets = greedy::pack(&sizes, &conflicts, fit, |item| items[item as usize].buffer);
            best = std::cmp::min_by_key(best, offsets, |offsets| height(offsets));
        }
    }
    let mut offsets = vec![0; shape.buffers.list.len()];
    items.iter().zip(&best).for_each(|(item, &offset)| offsets[item.buffer] = offset);
    Packing { offsets, bytes: height(&best), lower_bound, without_reuse: sizes.iter().sum() }
}
