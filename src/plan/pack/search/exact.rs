//! Depth-first search with backjumping for a packing within a capacity. It needs the conflicts to
//! be an interval graph.

use std::ops::RangeInclusive;

use fastrand::Rng;

use super::sections::{Sections, Stretch};
use super::skyline::Skyline;
use super::valleys::{Chooser, Move};
use super::work::Work;
use super::{GRAIN, PackProblem};

/// In how many increments a run goes from its tightest capacity to its loosest.
const RELAXATIONS: u64 = 12;

pub(super) enum Outcome {
    Packed(Vec<u64>),
    /// Nothing fits in the tightest capacity.
    Impossible,
    Unknown,
}

/// A move on the path from the empty skyline.
struct PathEntry {
    /// The length of the skyline's undo trail before the move.
    mark: usize,
    /// The sections that the move changed.
    changed: Stretch,
    kind: Kind,
}

enum Kind {
    /// This item was placed by choice.
    Chosen(usize),
    /// The state of these sections left no other move.
    Forced(Stretch),
}

pub(super) struct Exact {
    skyline: Skyline,
    chooser: Chooser,
    path: Vec<PathEntry>,
}

impl Exact {
    pub fn new(problem: &PackProblem<'_>, sections: Sections) -> Self {
        let chooser = Chooser::new(problem, &sections);
        Self { skyline: Skyline::new(problem, sections), chooser, path: Vec::new() }
    }

    /// Restarts the search at the tightest of `capacities`, which must be at least the peak of live
    /// bytes.
    ///
    /// After `dead_ends` dead ends without getting deeper, the search keeps its placements and
    /// relaxes the capacity, up to the loosest. That packs the bottom tighter than a loose start
    /// would.
    pub fn run(
        &mut self,
        capacities: RangeInclusive<u64>,
        dead_ends: u64,
        rng: &mut Rng,
        work: &mut Work,
    ) -> Outcome {
        let (tightest, loosest) = capacities.into_inner();
        let relaxation = (loosest - tightest).div_ceil(RELAXATIONS).next_multiple_of(GRAIN);
        self.path.clear();
        self.skyline.undo(0, work);
        self.skyline.capacity = tightest;
        self.chooser.restart(&self.skyline, rng);
        work.spend(10 * self.skyline.sizes.len());
        let (mut deepest, mut stalled) = (0, 0);
        while !work.is_spent() {
            let mark = self.skyline.mark();
            let result = match self.chooser.next(&self.skyline, work) {
                Move::Done => return Outcome::Packed(self.skyline.offsets.clone()),
                Move::Stuck(valley) => Err(self.with_walls(valley)),
                Move::Place(item) => {
                    let changed = self.skyline.sections.lives[item];
                    self.path.push(PathEntry { mark, changed, kind: Kind::Chosen(item) });
                    self.skyline.place(item, work)
                }
                Move::Fill(valley, wall) => {
                    let kind = Kind::Forced(self.with_walls(valley));
                    self.path.push(PathEntry { mark, changed: valley, kind });
                    self.skyline.raise(valley, wall, work)
                }
            };
            let Err(blamed) = result else { continue };
            stalled = if self.skyline.placed > deepest { 0 } else { stalled + 1 };
            deepest = deepest.max(self.skyline.placed);
            self.chooser.note_dead_end(blamed);
            work.spend(30 + blamed.len());
            if !self.backjump(blamed, work) {
                return Outcome::Impossible;
            }
            if stalled >= dead_ends {
                if self.skyline.capacity == loosest {
                    break;
                }
                (self.skyline.capacity, stalled) =
                    (loosest.min(self.skyline.capacity + relaxation), 0);
            }
        }
        Outcome::Unknown
    }

    /// Undoes and bans the last choice that contributed to a dead end. False if no choice did.
    fn backjump(&mut self, mut blamed: Stretch, work: &mut Work) -> bool {
        while let Some(PathEntry { mark, changed, kind }) = self.path.pop() {
            self.chooser.note_undone(changed);
            match kind {
                _ if !changed.meets(blamed) => {}
                Kind::Forced(cause) => blamed = blamed.hull(cause),
                Kind::Chosen(item) => {
                    self.skyline.undo(mark, work);
                    self.skyline.ban(item, work);
                    self.path.push(PathEntry {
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
        let is_linked = |section| self.skyline.links.get(section).is_some_and(|&links| links > 0);
        Stretch {
            start: valley.start - usize::from(is_linked(valley.start)),
            end: valley.end + usize::from(is_linked(valley.end)),
        }
    }
}
