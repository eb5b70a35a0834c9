//! Depth-first search for a packing within a capacity, when conflicts are overlaps of spans.

use std::ops::RangeInclusive;

use fastrand::Rng;

use super::sections::{Sections, Stretch};
use super::skyline::Skyline;
use super::valleys::{Chooser, Move};
use super::work::Work;
use super::{GRAIN, Instance};

/// The steps from the tightest capacity of a run to the loosest.
const EASINGS: u64 = 12;

pub(super) enum Outcome {
    Packed(Vec<u64>),
    /// Nothing fits in the tightest capacity.
    Impossible,
    Unknown,
}

/// A move on the path from the empty skyline.
struct Step {
    mark: usize,
    /// The sections that it changed.
    changed: Stretch,
    kind: Kind,
}

enum Kind {
    Chosen(usize),
    /// It follows from the state of these sections.
    Forced(Stretch),
}

pub(super) struct Exact {
    sky: Skyline,
    chooser: Chooser,
    path: Vec<Step>,
}

impl Exact {
    pub fn new(instance: &Instance<'_>, sections: Sections) -> Self {
        let chooser = Chooser::new(instance, &sections);
        Self { sky: Skyline::new(instance, sections), chooser, path: Vec::new() }
    }

    /// Searches afresh, at the first of `capacities`, which must be at least the max live.
    ///
    /// After so many `dead_ends` that got it no deeper, it goes on from where it is with a larger
    /// capacity, until there is none. That packs the bottom tighter than a loose start would.
    pub fn run(
        &mut self,
        capacities: RangeInclusive<u64>,
        dead_ends: u64,
        rng: &mut Rng,
        work: &mut Work,
    ) -> Outcome {
        let (tightest, loosest) = capacities.into_inner();
        let easing = (loosest - tightest).div_ceil(EASINGS).next_multiple_of(GRAIN);
        self.path.clear();
        self.sky.undo(0, work);
        self.sky.capacity = tightest;
        self.chooser.restart(&self.sky, rng);
        work.spend(10 * self.sky.sizes.len());
        let (mut deepest, mut stalled) = (0, 0);
        while !work.is_spent() {
            let mark = self.sky.mark();
            let result = match self.chooser.next(&self.sky, work) {
                Move::Done => return Outcome::Packed(self.sky.offsets.clone()),
                Move::Stuck(valley) => Err(self.with_walls(valley)),
                Move::Place(item) => {
                    let changed = self.sky.sections.lives[item];
                    self.path.push(Step { mark, changed, kind: Kind::Chosen(item) });
                    self.sky.place(item, work)
                }
                Move::Fill(valley, wall) => {
                    let kind = Kind::Forced(self.with_walls(valley));
                    self.path.push(Step { mark, changed: valley, kind });
                    self.sky.raise(valley, wall, work)
                }
            };
            let Err(blamed) = result else { continue };
            stalled = if self.sky.placed > deepest { 0 } else { stalled + 1 };
            deepest = deepest.max(self.sky.placed);
            self.chooser.note_dead_end(blamed);
            work.spend(30 + blamed.len());
            if !self.jump_back(blamed, work) {
                return Outcome::Impossible;
            }
            if stalled >= dead_ends {
                if self.sky.capacity == loosest {
                    break;
                }
                (self.sky.capacity, stalled) = (loosest.min(self.sky.capacity + easing), 0);
            }
        }
        Outcome::Unknown
    }

    /// Reverses the last choice that had a part in a dead end. False if none had.
    fn jump_back(&mut self, mut blamed: Stretch, work: &mut Work) -> bool {
        while let Some(Step { mark, changed, kind }) = self.path.pop() {
            self.chooser.note_undone(changed);
            match kind {
                _ if !changed.meets(blamed) => {}
                Kind::Forced(cause) => blamed = blamed.hull(cause),
                Kind::Chosen(item) => {
                    self.sky.undo(mark, work);
                    self.sky.ban(item, work);
                    self.path.push(Step {
                        mark,
                        changed,
                        kind: Kind::Forced(blamed.hull(changed)),
                    });
                    return true;
                }
            }
        }
        false
    }

    fn with_walls(&self, valley: Stretch) -> Stretch {
        let is_linked = |section| self.sky.links.get(section).is_some_and(|&links| links > 0);
        Stretch {
            start: valley.start - usize::from(is_linked(valley.start)),
            end: valley.end + usize::from(is_linked(valley.end)),
        }
    }
}
