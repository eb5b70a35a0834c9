//! The spill pass's map of a fixed-size arena, and its policy for placement and eviction.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::gaps::Gaps;

/// How many candidates of each kind are compared: tight gaps, long-idle cells and eviction victims.
const PROBES: usize = 6;

/// A range of the arena, free or holding one buffer. Times are positions in the serial order.
#[derive(Clone, Copy)]
pub(super) struct Cell {
    pub size: u64,
    /// One past the last op that used these bytes. 0 if none has.
    pub idle_from: u32,
    /// True if that op is a download, or a spill must follow it before the bytes can be reused.
    pub needs_download: bool,
    /// `None` if the cell is free.
    pub owner: Option<Owner>,
}

#[derive(Clone, Copy)]
pub(super) struct Owner {
    pub buffer: u32,
    pub next_use: u32,
}

pub(super) struct Request {
    pub size: u64,
    pub now: u32,
    pub lookahead: u32,
    /// True if an upload fills the buffer. With idle bytes, that upload can overlap earlier ops.
    pub is_uploaded: bool,
    pub may_evict: bool,
}

/// The cost of a candidate place. Fields compare in order, so the worst comes first.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Penalty {
    /// The [`recency`] of the last use that a copy would have to wait for.
    stall: u32,
    /// The earliest next use of an evicted buffer. Later is better, and no eviction is best.
    needed_again: Option<Reverse<u32>>,
    evicted_bytes: u64,
    /// The [`recency`] of the last use that the op would have to wait for.
    recency: u32,
}

pub(super) struct ArenaMap {
    capacity: u64,
    /// By offset, covering the whole arena. Free neighbours are not merged, as each has its own
    /// last use.
    cells: BTreeMap<u64, Cell>,
    gaps: Gaps,
    /// `(time, offset)` indices: free cells by last use, and occupied cells by next use.
    free: BTreeSet<(u32, u64)>,
    occupied: BTreeSet<(u32, u64)>,
}

impl ArenaMap {
    pub fn new(capacity: u64) -> Self {
        let (cells, free, occupied) = Default::default();
        let mut arena_map = Self { capacity, cells, gaps: Gaps::new(capacity), free, occupied };
        arena_map
            .insert(0, Cell { size: capacity, idle_from: 0, needs_download: false, owner: None });
        arena_map
    }

    /// Chooses where to put a buffer. Never evicts a buffer that the current op uses.
    pub fn choose(&self, request: &Request) -> Option<Range<u64>> {
        let cell = |&(_, offset): &(u32, u64)| offset..offset + self.cells[&offset].size;
        let furthest = || self.occupied.iter().rev().take(if request.may_evict { 64 } else { 0 });
        let is_idle = |occupied: &&(u32, u64)| recency(&self.cells[&occupied.1], request) == 0;
        let victims = furthest().take(PROBES).chain(furthest().filter(is_idle).take(PROBES));
        let seeds = self.free.iter().take(PROBES).chain(victims).map(cell);
        let everywhere = self.cells.iter().map(|(&offset, cell)| offset..offset + cell.size);
        self.best_near(self.gaps.fitting(request.size).take(PROBES).chain(seeds), request)
            .or_else(|| self.best_near(everywhere.filter(|_| request.may_evict), request))
    }

    fn best_near(
        &self,
        seeds: impl Iterator<Item = Range<u64>>,
        request: &Request,
    ) -> Option<Range<u64>> {
        let size = request.size;
        let starts = seeds
            .flat_map(|seed| [seed.start.min(self.capacity - size), seed.end.saturating_sub(size)]);
        let weighed =
            starts.filter_map(|start| Some((self.penalty(start..start + size, request)?, start)));
        weighed.min().map(|(_, start)| start..start + size)
    }

    fn penalty(&self, place: Range<u64>, request: &Request) -> Option<Penalty> {
        let mut sum = Penalty::default();
        for (_, cell) in self.overlapping(place) {
            let recency = recency(&cell, request);
            sum.recency = sum.recency.max(recency);
            if request.is_uploaded || cell.needs_download {
                sum.stall = sum.stall.max(recency);
            }
            if let Some(Owner { next_use, .. }) = cell.owner {
                if !request.may_evict || next_use == request.now {
                    return None;
                }
                sum.needed_again = sum.needed_again.max(Some(Reverse(next_use)));
                sum.evicted_bytes += cell.size;
            }
        }
        Some(sum)
    }

    /// The cells that overlap `place`, last first.
    pub fn overlapping(&self, place: Range<u64>) -> impl Iterator<Item = (u64, Cell)> {
        let cells = self.cells.range(..place.end).rev().map(|(&offset, &cell)| (offset, cell));
        cells.take_while(move |(offset, cell)| offset + cell.size > place.start)
    }

    /// Gives free bytes to a buffer that is used now.
    pub fn take(&mut self, place: Range<u64>, buffer: u32, now: u32) {
        for (offset, cell) in self.overlapping(place.clone()).collect::<Vec<_>>() {
            self.remove(offset);
            self.insert(offset, Cell { size: place.start.saturating_sub(offset), ..cell });
            self.insert(
                place.end,
                Cell { size: (offset + cell.size).saturating_sub(place.end), ..cell },
            );
        }
        let (size, owner) = (place.end - place.start, Some(Owner { buffer, next_use: now }));
        self.insert(place.start, Cell { size, idle_from: now, needs_download: false, owner });
        self.gaps.take(place);
    }

    /// Changes the occupied cell at `offset`. Clearing its owner frees the cell.
    pub fn update(&mut self, offset: u64, change: impl FnOnce(&mut Cell)) {
        let Some(mut cell) = self.remove(offset) else { return };
        change(&mut cell);
        self.insert(offset, cell);
        if cell.owner.is_none() {
            self.gaps.give_back(offset..offset + cell.size);
        }
    }

    fn index(&mut self, cell: &Cell) -> (&mut BTreeSet<(u32, u64)>, u32) {
        match cell.owner {
            Some(Owner { next_use, .. }) => (&mut self.occupied, next_use),
            None => (&mut self.free, cell.idle_from),
        }
    }

    fn insert(&mut self, offset: u64, cell: Cell) {
        if cell.size > 0 {
            let (index, time) = self.index(&cell);
            index.insert((time, offset));
            self.cells.insert(offset, cell);
        }
    }

    fn remove(&mut self, offset: u64) -> Option<Cell> {
        let cell = self.cells.remove(&offset)?;
        let (index, time) = self.index(&cell);
        index.remove(&(time, offset));
        Some(cell)
    }
}

/// How recently the cell was used: `lookahead` if by the previous op, and 0 if before the lookahead
/// window.
fn recency(cell: &Cell, request: &Request) -> u32 {
    cell.idle_from.saturating_sub(request.now.saturating_sub(request.lookahead))
}
