//! Local search for a packing within a capacity, for any conflicts and any number of items.
//!
//! An item above the capacity moves to where it evicts the least weight, and the evicted items do
//! the same. An item gains weight each time that it finds no gap, so items that are hard to place
//! end up staying put.

use std::collections::{BinaryHeap, VecDeque};

use fastrand::Rng;

use super::work::Work;
use super::{GRAIN, PackProblem};

/// The offset of an item that is waiting for a new place.
const EVICTED: u64 = u64::MAX;

/// Moves the items that reach above `capacity` below it, highest first. Gives up at the first item
/// that needs more than `moves` moves. `offsets` stays valid and gets no higher.
pub(super) fn repair(
    problem: &PackProblem<'_>,
    offsets: &mut [u64],
    capacity: u64,
    moves: u64,
    rng: &mut Rng,
    work: &mut Work,
) {
    let top = |offsets: &[u64], item: usize| offsets[item] + problem.sizes[item];
    let items = (0..offsets.len()).map(|item| (top(offsets, item), item));
    let mut above: BinaryHeap<_> = items.filter(|&(top, _)| top > capacity).collect();
    work.spend(100 + 2 * offsets.len() + 10 * above.len());
    let weights = vec![1; offsets.len()];
    let (unplaced, undo_log, edges) = Default::default();
    let mut repair = Repair { problem, offsets, capacity, weights, unplaced, undo_log, edges };
    while let Some((_, item)) = above.pop() {
        if top(repair.offsets, item) > capacity && !repair.bring_down(item, moves, rng, work) {
            return;
        }
    }
}

struct Repair<'a> {
    problem: &'a PackProblem<'a>,
    offsets: &'a mut [u64],
    capacity: u64,
    weights: Vec<i64>,
    unplaced: VecDeque<usize>,
    /// Each eviction since all items last had a place, with the item's old offset.
    undo_log: Vec<(usize, u64)>,
    /// The weight that an item evicts is a step function of its offset: these are the steps.
    edges: Vec<(u64, i64)>,
}

impl Repair<'_> {
    /// False, with every item back where it was, if the evictions do not die out.
    fn bring_down(&mut self, item: usize, moves: u64, rng: &mut Rng, work: &mut Work) -> bool {
        self.undo_log.clear();
        self.evict(item);
        for _ in 0..moves {
            let Some(item) = self.unplaced.pop_front() else { return true };
            if work.is_spent() {
                break;
            }
            self.settle(item, rng, work);
        }
        self.undo_log.iter().rev().for_each(|&(item, offset)| self.offsets[item] = offset);
        false
    }

    fn evict(&mut self, item: usize) {
        self.undo_log.push((item, std::mem::replace(&mut self.offsets[item], EVICTED)));
        self.unplaced.push_back(item);
    }

    fn settle(&mut self, item: usize, rng: &mut Rng, work: &mut Work) {
        let PackProblem { sizes, conflicts, .. } = *self.problem;
        let others = conflicts.of(item as u32).iter().map(|&other| other as usize);
        let size = sizes[item];
        let end = self.capacity - size + GRAIN;
        self.edges.clear();
        self.edges.extend([(0, 0), (end, 0)]);
        for other in others.clone().filter(|&other| self.offsets[other] != EVICTED) {
            let (at, weight) = (self.offsets[other], self.weights[other]);
            let (from, to) = ((at + GRAIN).saturating_sub(size), at + sizes[other]);
            self.edges.extend([(from.min(end), weight), (to.min(end), -weight)]);
        }
        self.edges.sort_unstable_by_key(|edge| edge.0);
        work.spend(
            60 + 4 * others.len() + 2 * self.edges.len() * self.edges.len().ilog2() as usize,
        );
        let (evicted, offset) = lightest(&self.edges, rng);
        for other in others {
            let at = self.offsets[other];
            if at < offset + size && offset < at + sizes[other] {
                self.evict(other);
            }
        }
        self.offsets[item] = offset;
        // The increase is random, so that no cycle of evictions repeats for ever.
        self.weights[item] += i64::from(evicted > 0) * rng.i64(1..=2);
    }
}

/// The minimum of a step function, and a random end of the narrowest range with that value.
fn lightest(edges: &[(u64, i64)], rng: &mut Rng) -> (i64, u64) {
    let (mut weight, mut best) = (0, (i64::MAX, 0, 0));
    for pair in edges.windows(2) {
        let [(from, change), (to, _)] = [pair[0], pair[1]];
        weight += change;
        if from < to {
            best = best.min((weight, to - from, from));
        }
    }
    let (weight, width, from) = best;
    (weight, if rng.bool() { from } else { from + width - GRAIN })
}
