//! The exact search's state: a partial packing that is built from the bottom up, with an undo
//! trail.
//!
//! Each section has a floor, and all unplaced items go above it. A dead end is reported as `Err`
//! with the stretch of sections whose state alone causes it.

use super::PackProblem;
use super::sections::{Sections, Stretch};
use super::work::Work;
use crate::graph::Lists;

/// An offset above all others: in `lows` for a placed item, in `bans` for an item without a ban,
/// and as the height of a missing wall.
pub(super) const NEVER: u64 = u64::MAX;

enum Undo {
    Floor(Stretch, u64),
    Low(u32, u64),
    Ban(u32, u64),
    Place(u32),
}

pub(super) struct Skyline {
    pub sizes: Vec<u64>,
    pub sections: Sections,
    pub capacity: u64,
    pub floors: Vec<u64>,
    /// For each section, the bytes that are not placed yet.
    pub left: Vec<u64>,
    /// For each section, how many unplaced items are also live in the previous section.
    pub links: Vec<u32>,
    /// For each item, the lowest offset that it can take: the highest floor under it.
    pub lows: Vec<u64>,
    /// For each item, an offset at which it is known to lead to no packing.
    pub bans: Vec<u64>,
    pub offsets: Vec<u64>,
    pub placed: usize,
    /// For each section, the items that are live in it.
    members: Lists,
    /// For each section, the last item that [`check`](Self::check) found low enough. It is tried
    /// first next time.
    supports: Vec<u32>,
    trail: Vec<Undo>,
}

impl Skyline {
    pub fn new(problem: &PackProblem<'_>, sections: Sections) -> Self {
        let (items, count) = (problem.sizes.len(), sections.loads.len());
        let pairs = (0..).zip(&sections.lives);
        let pairs = pairs.flat_map(|(item, life)| life.range().map(move |at| (at as u32, item)));
        let members = Lists::new(count, pairs);
        let starting = |at: usize| sections.firsts[at + 1] - sections.firsts[at];
        Self {
            sizes: problem.sizes.to_vec(),
            capacity: 0,
            floors: vec![0; count],
            left: sections.loads.clone(),
            links: (0..count)
                .map(|at| (members.of(at as u32).len() - starting(at)) as u32)
                .collect(),
            lows: vec![0; items],
            bans: vec![NEVER; items],
            offsets: vec![0; items],
            supports: sections.firsts[..count].iter().map(|&item| item as u32).collect(),
            placed: 0,
            trail: Vec::new(),
            members,
            sections,
        }
    }

    pub fn mark(&self) -> usize {
        self.trail.len()
    }

    pub fn undo(&mut self, mark: usize, work: &mut Work) {
        work.spend(3 * (self.trail.len() - mark));
        for undo in self.trail.drain(mark..).rev() {
            match undo {
                Undo::Floor(stretch, floor) => self.floors[stretch.range()].fill(floor),
                Undo::Low(item, low) => self.lows[item as usize] = low,
                Undo::Ban(item, ban) => self.bans[item as usize] = ban,
                Undo::Place(item) => {
                    let (life, size) =
                        (self.sections.lives[item as usize], self.sizes[item as usize]);
                    self.left[life.range()].iter_mut().for_each(|left| *left += size);
                    self.links[life.start + 1..life.end].iter_mut().for_each(|links| *links += 1);
                    self.placed -= 1;
                    work.spend(life.len());
                }
            }
        }
    }

    /// The bytes of a section that may still go to waste.
    pub fn slack(&self, section: usize) -> u64 {
        self.capacity - self.floors[section] - self.left[section]
    }

    /// Puts an item on the floor, which must be level under it.
    pub fn place(&mut self, item: usize, work: &mut Work) -> Result<(), Stretch> {
        let (life, size, low) = (self.sections.lives[item], self.sizes[item], self.lows[item]);
        // Items with the same live range can swap places, so an item that is banned under this one
        // is also banned on top of it.
        for other in self.starting_with(item, work) {
            if self.sections.lives[other] == life && self.bans[other] == low {
                self.set_ban(other, low + size);
            }
        }
        self.trail.extend([Undo::Place(item as u32), Undo::Low(item as u32, low)]);
        (self.offsets[item], self.lows[item]) = (low, NEVER);
        self.left[life.range()].iter_mut().for_each(|left| *left -= size);
        self.links[life.start + 1..life.end].iter_mut().for_each(|links| *links -= 1);
        self.placed += 1;
        self.raise(life, low + size, work)
    }

    /// Bans the floor as the offset of an item, and of any item with the same size and live range.
    pub fn ban(&mut self, item: usize, work: &mut Work) {
        let kind = |this: &Self, item: usize| (this.sections.lives[item], this.sizes[item]);
        for other in self.starting_with(item, work) {
            if kind(self, other) == kind(self, item) {
                self.set_ban(other, self.lows[item]);
            }
        }
    }

    /// Raises a level stretch of floor.
    pub fn raise(&mut self, stretch: Stretch, floor: u64, work: &mut Work) -> Result<(), Stretch> {
        self.trail.push(Undo::Floor(stretch, self.floors[stretch.start]));
        self.floors[stretch.range()].fill(floor);
        let firsts = &self.sections.firsts;
        let early = self.members.of(stretch.start as u32);
        let late = firsts[stretch.start + 1] as u32..firsts[stretch.end] as u32;
        work.spend(20 + 3 * (early.len() + late.len()));
        let mut moved = stretch;
        early.iter().copied().chain(late).for_each(|item| {
            let low = &mut self.lows[item as usize];
            if *low < floor {
                self.trail.push(Undo::Low(item, std::mem::replace(low, floor)));
                moved = moved.hull(self.sections.lives[item as usize]);
            }
        });
        work.spend(2 * moved.len());
        moved.range().try_for_each(|section| self.check(section, work))
    }

    /// A section's unplaced bytes must fit above the lowest offset that any of its items can take.
    fn check(&mut self, section: usize, work: &mut Work) -> Result<(), Stretch> {
        let highest = self.capacity - self.left[section];
        let is_low = |item: u32| self.lows[item as usize] <= highest;
        if is_low(self.supports[section]) || self.left[section] == 0 {
            return Ok(());
        }
        let members = self.members.of(section as u32);
        work.spend(10 + members.len());
        match members.iter().find(|&&item| is_low(item)) {
            Some(&item) => self.supports[section] = item,
            None => return Err(self.blame(section, highest, work)),
        }
        Ok(())
    }

    /// Explains a dead end: a stretch that has a floor above `highest` under each unplaced item of
    /// `section`.
    fn blame(&self, section: usize, highest: u64, work: &mut Work) -> Stretch {
        let is_high = |at: &usize| self.floors[*at] > highest;
        let mut blamed = Stretch::of(section);
        let members = self.members.of(section as u32).iter().map(|&item| item as usize);
        for item in members.filter(|&item| self.lows[item] != NEVER) {
            let life = self.sections.lives[item];
            let before = (life.start..=section).rev().find(is_high);
            let walls = before.into_iter().chain((section..life.end).find(is_high));
            let widened = walls.map(|wall| blamed.hull(Stretch::of(wall)));
            blamed = widened.min_by_key(|stretch| stretch.len()).unwrap_or(blamed);
            work.spend(10 + life.len() / 2);
        }
        blamed
    }

    /// The items that start in the same section as `item`.
    fn starting_with(&self, item: usize, work: &mut Work) -> std::ops::Range<usize> {
        let start = self.sections.lives[item].start;
        let starting_with = self.sections.firsts[start]..self.sections.firsts[start + 1];
        work.spend(2 * starting_with.len());
        starting_with
    }

    fn set_ban(&mut self, item: usize, ban: u64) {
        self.trail.push(Undo::Ban(item as u32, std::mem::replace(&mut self.bans[item], ban)));
    }
}
