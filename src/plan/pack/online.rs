//! Packs in one pass, like an allocator, for graphs whose conflicts are too many to list.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::lifetimes::Lifetimes;

/// How many free ranges are tried on each lane, and joined on each side.
const PROBES: usize = 6;

/// Sorts by size, and then by age. Only an item that follows the range's last owner may take it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct FreeRange {
    size: u64,
    /// The owner's last step, which rules out most ranges without a look at the owner.
    last_step: u32,
    offset: u64,
    owner: u32,
}

struct Heap<'a> {
    lifetimes: &'a Lifetimes<'a>,
    /// Size and last owner, by offset.
    free: BTreeMap<u64, (u64, u32)>,
    /// The same ranges, by the lane of the owner's last use.
    by_lane: Vec<BTreeSet<FreeRange>>,
    top: u64,
}

pub(super) fn pack(lifetimes: &Lifetimes<'_>) -> Vec<u64> {
    let items = &lifetimes.items;
    let by_lane = vec![BTreeSet::new(); lifetimes.table.width];
    let mut heap = Heap { lifetimes, free: BTreeMap::new(), by_lane, top: 0 };
    let mut by_end: Vec<u32> = (0..items.len() as u32).collect();
    by_end.sort_by_cached_key(|&item| items[item as usize].last_step);
    let mut ending = by_end.into_iter().peekable();
    let mut offsets = Vec::with_capacity(items.len());
    for (index, item) in (0..).zip(items) {
        while let Some(old) = ending.next_if(|&old| items[old as usize].last_step < item.first_step)
        {
            heap.release(offsets[old as usize], items[old as usize].size, old);
        }
        let offset = heap.find(index);
        heap.take(offset, offset + item.size);
        offsets.push(offset);
    }
    offsets
}

impl Heap<'_> {
    fn lane(&self, step: u32) -> usize {
        self.lifetimes.table.steps[step as usize].lane as usize
    }

    fn list_of(&mut self, owner: u32) -> &mut BTreeSet<FreeRange> {
        &mut self.by_lane[self.lifetimes.items[owner as usize].last_lane as usize]
    }

    fn release(&mut self, offset: u64, size: u64, owner: u32) {
        self.free.insert(offset, (size, owner));
        let last_step = self.lifetimes.items[owner as usize].last_step;
        self.list_of(owner).insert(FreeRange { size, offset, owner, last_step });
    }

    fn take(&mut self, start: u64, end: u64) {
        while let Some((&offset, &(size, owner))) = self.free.range(start..end).next() {
            self.free.remove(&offset);
            let last_step = self.lifetimes.items[owner as usize].last_step;
            self.list_of(owner).remove(&FreeRange { size, offset, owner, last_step });
            if offset + size > end {
                self.release(end, offset + size - end, owner);
            }
        }
        self.top = self.top.max(end);
    }

    fn find(&self, item: u32) -> u64 {
        let wanted = &self.lifetimes.items[item as usize];
        let (size, own) = (wanted.size, self.lane(wanted.first_step));
        let (segment_start, clock) = self.lifetimes.steps_before(wanted);
        // Each lane's list, and the step below which its owners may have ended.
        let lanes = || {
            let lanes = (own..self.by_lane.len()).chain(0..own);
            let all = lanes.map(|lane| (&self.by_lane[lane], clock[lane].max(segment_start)));
            all.filter(|(list, ended)| *ended > 0 && !list.is_empty())
        };
        let smallest_fit = FreeRange { size, offset: 0, owner: 0, last_step: 0 };
        let usable = |range: &&FreeRange| self.lifetimes.precedes(range.owner, item);
        let mut large = lanes().flat_map(|(list, ended)| {
            list.range(smallest_fit..).take(PROBES).filter(move |range| range.last_step < ended)
        });
        let small = lanes().flat_map(|(list, ended)| {
            let ranges = list.range(..smallest_fit).rev().take(PROBES);
            ranges.filter(move |range| range.last_step < ended)
        });
        let joined =
            small.filter(usable).take(2 * PROBES).map(|range| self.run_around(range.offset, item));
        (large.find(usable).map(|range| range.offset))
            .or_else(|| {
                joined.filter(|run| run.end - run.start >= size).map(|run| run.start).next()
            })
            .unwrap_or_else(|| self.run_around(self.top, item).start)
    }

    /// The contiguous run of free ranges around `offset` that `item` may take.
    fn run_around(&self, offset: u64, item: u32) -> Range<u64> {
        let (mut start, mut end) = (offset, offset);
        for (&at, &(size, owner)) in self.free.range(..offset).rev().take(PROBES) {
            if at + size != start || !self.lifetimes.precedes(owner, item) {
                break;
            }
            start = at;
        }
        for (&at, &(size, owner)) in self.free.range(offset..).take(PROBES) {
            if at != end || !self.lifetimes.precedes(owner, item) {
                break;
            }
            end = at + size;
        }
        start..end
    }
}
