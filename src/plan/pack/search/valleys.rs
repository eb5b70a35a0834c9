//! Finds the next move on a skyline. A valley is a level stretch of floor that no unplaced item
//! joins to a lower one: only items that lie wholly within it can rest on it.

use fastrand::Rng;

use super::sections::{Sections, Stretch};
use super::skyline::{NEVER, Skyline};
use super::work::Work;
use super::{GRAIN, PackProblem};

/// The valleys compared for one move. The limit keeps a move's cost constant on long problems.
const MAX_VALLEYS: usize = 32;

pub(super) enum Move {
    /// Put the item on the floor; failing that, ban it there.
    Place(usize),
    /// Nothing can rest on this valley: fill it up to the lower of its walls.
    Fill(Stretch, u64),
    /// This valley can be neither covered nor filled.
    Stuck(Stretch),
    Done,
}

/// What one valley offers as the next move.
enum Survey {
    /// The valley leaves no choice.
    Forced(Move),
    /// Placing this item beats the best move so far.
    Better {
        cost: f32,
        item: usize,
    },
    NoBetter,
}

/// Whether candidates can cover a valley's floor on each side of a border between sections.
#[derive(Clone, Copy, Default)]
struct Coverable {
    before: bool,
    after: bool,
}

/// The heuristic for which section to cover next. All but `Lowest` favour sections that were in
/// recent dead ends.
#[derive(Clone, Copy)]
enum Focus {
    /// The lowest floor.
    Lowest,
    /// The fewest ways to cover the section.
    FewestWays,
    /// Dead ends alone.
    MostFailed,
    /// The least slack.
    Tightest,
}

/// Each restart draws one entry, so repeats act as weights.
const FOCUSES: [Focus; 6] = {
    use Focus::*;
    [Lowest, FewestWays, FewestWays, FewestWays, MostFailed, Tightest]
};

pub(super) struct Chooser {
    /// How often each section was in a dead end. The counts decay at each restart.
    failures: Vec<f32>,
    /// Of the items that can cover a section, the one with the most merit is tried first.
    merits: Vec<f32>,
    /// For each item, the steps in its span.
    durations: Vec<f32>,
    focus: Focus,
    /// The factor on merit for each wall that an item touches or comes level with.
    fit_bonus: f32,
    /// All sections before this one are packed.
    open: usize,
    candidates: Vec<usize>,
    /// For each border between the sections of the current valley.
    covered: Vec<Coverable>,
    ways: Vec<i32>,
}

impl Chooser {
    pub fn new(problem: &PackProblem<'_>, sections: &Sections) -> Self {
        let sections = sections.loads.len();
        Self {
            durations: problem
                .spans
                .iter()
                .map(|&(first, last)| (last - first) as f32 + 1.0)
                .collect(),
            failures: vec![1.0; sections],
            merits: Vec::new(),
            focus: Focus::Lowest,
            fit_bonus: 1.0,
            open: 0,
            candidates: Vec::new(),
            covered: vec![Coverable::default(); sections + 1],
            ways: vec![0; sections + 1],
        }
    }

    /// Draws new heuristics at random. None suits all problems, and a bad one can take arbitrarily
    /// long.
    pub fn restart(&mut self, skyline: &Skyline, rng: &mut Rng) {
        self.focus = FOCUSES[rng.usize(..FOCUSES.len())];
        self.fit_bonus = [1.0, 1.5, 4.0, 4.0, 16.0][rng.usize(..5)];
        let (order, noise) = (rng.usize(..6), [0.02, 0.1, 0.1, 0.5][rng.usize(..4)]);
        self.merits.clear();
        for (item, life) in skyline.sections.lives.iter().enumerate() {
            let (size, length) = (skyline.sizes[item] as f32, life.len() as f32);
            let merit = match order {
                0 => length,
                1 => self.durations[item],
                2 => length * size,
                _ => length * length * size.sqrt(),
            };
            self.merits.push(merit * (1.0 + noise * rng.f32() * rng.f32()));
        }
        self.failures.iter_mut().for_each(|failures| *failures = 1.0 + (*failures - 1.0) * 0.75);
        self.open = 0;
    }

    pub fn note_dead_end(&mut self, stretch: Stretch) {
        let share = 1.0 / stretch.len() as f32;
        self.failures[stretch.range()].iter_mut().for_each(|failures| *failures += share);
    }

    pub fn note_undone(&mut self, stretch: Stretch) {
        self.open = self.open.min(stretch.start);
    }

    pub fn next(&mut self, skyline: &Skyline, work: &mut Work) -> Move {
        let count = skyline.floors.len();
        let packed = skyline.left[self.open..].iter().take_while(|&&left| left == 0).count();
        self.open += packed;
        work.spend(20 + packed);
        let mut best = (f32::INFINITY, Move::Done);
        let (mut end, mut valleys) = (self.open, 0);
        while end < count && valleys < MAX_VALLEYS {
            let (start, floor) = (end, skyline.floors[end]);
            end += 1;
            while end < count && skyline.floors[end] == floor && skyline.links[end] > 0 {
                end += 1;
            }
            work.spend(5 + end - start);
            if skyline.left[start] == 0 {
                continue;
            }
            let before = if skyline.links[start] > 0 { skyline.floors[start - 1] } else { NEVER };
            let after =
                if end < count && skyline.links[end] > 0 { skyline.floors[end] } else { NEVER };
            if before > floor && after > floor {
                valleys += 1;
                match self.survey(skyline, Stretch { start, end }, [before, after], best.0, work) {
                    Survey::Forced(forced) => return forced,
                    Survey::Better { cost, item } => best = (cost, Move::Place(item)),
                    Survey::NoBetter => {}
                }
            }
        }
        best.1
    }

    /// Finds the move that a valley forces, or else its best item if that costs less than
    /// `best_cost`.
    fn survey(
        &mut self,
        skyline: &Skyline,
        valley: Stretch,
        walls: [u64; 2],
        best_cost: f32,
        work: &mut Work,
    ) -> Survey {
        let (lives, floor) = (&skyline.sections.lives, skyline.floors[valley.start]);
        let wall = walls[0].min(walls[1]);
        let items = skyline.sections.firsts[valley.start]..skyline.sections.firsts[valley.end];
        work.spend(30 + 2 * items.len());
        self.candidates.clear();
        // A bare section wastes at least the height of whatever holds up the item above it.
        let (mut waste, mut smallest_banned) = (wall - floor, NEVER);
        for item in items.filter(|&item| skyline.lows[item] == floor) {
            if skyline.bans[item] == floor {
                smallest_banned = smallest_banned.min(skyline.sizes[item]);
            } else {
                waste = waste.min(skyline.sizes[item]);
                self.candidates.push(item);
            }
        }
        if self.candidates.is_empty() {
            // A banned item that fits under the fill could drop into it, which the ban rules out.
            return Survey::Forced(if smallest_banned <= waste {
                Move::Stuck(valley)
            } else {
                Move::Fill(valley, wall)
            });
        }
        work.spend(10 * (valley.len() + self.candidates.len()));
        let may_be_bare = |section: usize| skyline.slack(section) >= waste;
        if !self.keep_viable(lives, valley, may_be_bare) {
            return Survey::Forced(Move::Stuck(valley));
        }

        self.ways[valley.start..=valley.end].fill(0);
        for &item in &self.candidates {
            self.ways[lives[item].start] += 1;
            self.ways[lives[item].end] -= 1;
        }
        let (mut covering, mut best) = (0, (best_cost, None));
        for section in valley.range() {
            covering += self.ways[section];
            let bare = self.covered[section].before
                && self.covered[section + 1].after
                && may_be_bare(section);
            let ways = (covering + 2 * i32::from(bare)) as f32;
            let cost = match self.focus {
                _ if covering == 0 => continue,
                _ if ways == 1.0 => -1.0,
                Focus::Lowest => floor as f32,
                Focus::FewestWays => ways / self.failures[section],
                Focus::MostFailed => 1.0 / self.failures[section],
                Focus::Tightest => {
                    (skyline.slack(section) as f32 + GRAIN as f32 * ways) / self.failures[section]
                }
            };
            if cost < best.0 {
                best = (cost, Some(section));
            }
        }
        let (cost, Some(section)) = best else { return Survey::NoBetter };
        let focus = match self.focus {
            Focus::Lowest if cost >= 0.0 => valley,
            _ => Stretch::of(section),
        };
        let merit = |item: usize| {
            let (life, top) = (lives[item], floor + skyline.sizes[item]);
            let (first, last) = (life.start == valley.start, life.end == valley.end);
            let fits = [first, last, first && top == walls[0], last && top == walls[1]];
            fits.iter()
                .filter(|&&fits| fits)
                .fold(self.merits[item], |merit, _| merit * self.fit_bonus)
        };
        let choices = self.candidates.iter().filter(|&&item| lives[item].meets(focus));
        let choice = choices.map(|&item| (merit(item), item)).max_by(|a, b| a.0.total_cmp(&b.0));
        choice.map_or(Survey::NoBetter, |(_, item)| Survey::Better { cost, item })
    }

    /// Keeps the candidates that belong to some side-by-side row of candidates which covers every
    /// section that may not stay bare. False if there is no such row.
    fn keep_viable(
        &mut self,
        lives: &[Stretch],
        valley: Stretch,
        may_be_bare: impl Fn(usize) -> bool,
    ) -> bool {
        let covered = &mut self.covered;
        covered[valley.start..=valley.end].fill(Coverable::default());
        (covered[valley.start].before, covered[valley.end].after) = (true, true);
        let mut rest = self.candidates.iter().map(|&item| lives[item]).peekable();
        for section in valley.range() {
            let reached = covered[section].before;
            covered[section + 1].before |= reached && may_be_bare(section);
            while let Some(life) = rest.next_if(|life| life.start == section) {
                covered[life.end].before |= reached;
            }
        }
        let mut rest = self.candidates.iter().rev().map(|&item| lives[item]).peekable();
        for section in valley.range().rev() {
            covered[section].after = covered[section + 1].after && may_be_bare(section);
            while let Some(life) = rest.next_if(|life| life.start == section) {
                covered[section].after |= covered[life.end].after;
            }
        }
        self.candidates
            .retain(|&item| covered[lives[item].start].before && covered[lives[item].end].after);
        covered[valley.end].before
    }
}
