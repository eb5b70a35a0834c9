//! Reduces a packing's height (the arena's size) by search, within a counted amount of work.
//!
//! The problem is split into independent `components`. The highest one gets the next attempt of its
//! `descent`: an `exact` search from the bottom up, or a local `repair` of the best packing so far.

mod bound;
mod components;
mod descent;
mod exact;
mod repair;
mod sections;
mod skyline;
#[cfg(test)]
mod tests;
mod valleys;
mod work;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use fastrand::Rng;

use crate::graph::Lists;
use components::{Component, Subproblem};
use descent::Descent;
use sections::Sections;
use work::Work;

/// Every size and offset is a multiple of this.
const GRAIN: u64 = 256;
const BOUND_EFFORT: Duration = Duration::from_millis(5);

pub(super) struct PackProblem<'a> {
    /// Multiples of 256, none 0.
    pub sizes: &'a [u64],
    /// First and last step (inclusive) of each item in one valid interleaving. Items are sorted by
    /// first step. Items whose spans overlap always conflict; with several lanes, others may too.
    pub spans: &'a [(u32, u32)],
    /// The interference graph: for each item, the items that it may not share bytes with. It is
    /// symmetric, and its complement is a partial order. With one lane it is exactly the interval
    /// graph of `spans`.
    pub conflicts: &'a Lists,
}

impl PackProblem<'_> {
    fn height(&self, offsets: &[u64]) -> u64 {
        offsets.iter().zip(self.sizes).map(|(offset, size)| offset + size).max().unwrap_or(0)
    }

    fn degrees(&self, items: &[u32]) -> usize {
        items.iter().map(|&item| self.conflicts.of(item).len()).sum()
    }

    /// Whether only items whose spans overlap conflict.
    fn is_interval_graph(&self, sections: &Sections) -> bool {
        let degrees = (0..self.sizes.len() as u32).map(|item| self.conflicts.of(item).len());
        degrees.sum::<usize>() == 2 * sections.overlaps()
    }
}

/// A lower bound on the height: the heaviest clique of the interference graph or, if that takes too
/// long to find, the peak of live bytes.
pub(super) fn lower_bound(problem: &PackProblem<'_>) -> u64 {
    bound::lower_bound(problem, &Sections::new(problem), &mut Work::new(BOUND_EFFORT))
}

/// Improves `offsets`, a valid packing, and never makes it higher. Stops when the height is at most
/// `enough` or is proved optimal, or when `effort` is spent. Returns the unspent effort.
pub(super) fn improve(
    problem: &PackProblem<'_>,
    offsets: &mut [u64],
    enough: u64,
    effort: Duration,
) -> Duration {
    let work = &mut Work::new(effort);
    if problem.height(offsets) <= enough || !work.afford(10 * offsets.len()) {
        return work.time_left();
    }
    let components = work.share(2, |work| components::split(problem, offsets, work));
    let top = |item: &u32| offsets[*item as usize] + problem.sizes[*item as usize];
    let heights =
        components.iter().map(|component| component.items.iter().map(top).max().unwrap_or(0));
    let mut highest: BinaryHeap<(u64, usize)> = heights.zip(0..).collect();
    let mut descents = BTreeMap::new();
    let mut numbers = vec![None; offsets.len()];
    let mut rng = Rng::with_seed(0);
    // Only the highest component matters, and none need go below another's lower bound.
    let mut goal = enough / GRAIN * GRAIN;
    while let Some((_, index)) = highest.pop().filter(|top| top.0 > goal && !work.is_spent()) {
        let Component { items, base } = &components[index];
        let descent = match descents.entry(index) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                if !work.afford(1_000 + 60 * items.len() + 6 * problem.degrees(items)) {
                    break;
                }
                let component = Subproblem::new(problem, items, &mut numbers);
                let offsets = items.iter().map(|&item| offsets[item as usize] - base).collect();
                entry.insert(Descent::new(component, offsets, work))
            }
        };
        goal = goal.max(base + descent.lower_bound);
        if base + descent.height > goal {
            descent.attempt(goal - base, &mut rng, work);
        }
        highest.push((base + descent.height, index));
    }
    for (index, descent) in descents {
        let Component { items, base } = &components[index];
        for (&item, offset) in items.iter().zip(descent.offsets) {
            offsets[item as usize] = base + offset;
        }
    }
    work.time_left()
}
