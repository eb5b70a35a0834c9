//! Lowers the packing of one component, in short attempts that alternate between the exact search
//! and local repair.

use fastrand::Rng;

use super::components::Subproblem;
use super::exact::{Exact, Outcome};
use super::repair::repair;
use super::sections::Sections;
use super::work::Work;
use super::{GRAIN, bound};

/// About the steps that the exact search takes to place an item.
const STEPS_PER_ITEM: u64 = 2_000;
/// Components of about this size suit both searches equally. Smaller ones favour the exact search.
const BREAK_EVEN_ITEMS: u64 = 4_000;

/// The shortest attempt gives up after this many dead ends (exact search) or moves (repair) without
/// progress.
const DEAD_ENDS: u64 = 20;
const MOVES: u64 = 500;

pub(super) struct Descent {
    pub offsets: Vec<u64>,
    pub height: u64,
    /// No packing is lower than this.
    pub lower_bound: u64,
    component: Subproblem,
    /// `None` if the conflicts are not an interval graph, or too little work is left to finish a
    /// search.
    exact: Option<Exact>,
    searches: Tally,
    repairs: Tally,
}

#[derive(Default)]
struct Tally {
    attempts: u64,
    steps: u64,
}

impl Descent {
    pub fn new(component: Subproblem, offsets: Vec<u64>, work: &mut Work) -> Self {
        let problem = component.problem();
        let sections = Sections::new(&problem);
        let lower_bound = work.share(4, |work| bound::lower_bound(&problem, &sections, work));
        let height = problem.height(&offsets);
        let can_finish = STEPS_PER_ITEM * offsets.len() as u64 <= work.left();
        let exact = (can_finish && problem.is_interval_graph(&sections))
            .then(|| Exact::new(&problem, sections));
        Self {
            offsets,
            height,
            lower_bound,
            component,
            exact,
            searches: Tally::default(),
            repairs: Tally::default(),
        }
    }

    /// Tries once to get closer to `goal`, where `lower_bound <= goal < height`.
    pub fn attempt(&mut self, goal: u64, rng: &mut Rng, work: &mut Work) {
        let (problem, before) = (self.component.problem(), work.left());
        let gap = (self.height - goal) / GRAIN;
        let lower = self.height - (gap >> rng.u32(1..6)).max(1) * GRAIN;
        let items = self.offsets.len() as u64;
        let is_repair_due =
            self.repairs.steps / items <= self.searches.steps / (items / 2 + BREAK_EVEN_ITEMS);
        let tally = match self.exact.as_mut().filter(|_| !is_repair_due) {
            Some(exact) => {
                let patience = luby(self.searches.attempts / 4 + 1);
                // A tight capacity prunes so much more that it is often the easier one to meet.
                let (capacities, dead_ends) = match self.searches.attempts % 4 {
                    0 | 2 => (goal..=goal, 2 * DEAD_ENDS),
                    1 => (goal..=lower, DEAD_ENDS),
                    _ => (rng.u64(goal / GRAIN..=lower / GRAIN) * GRAIN..=lower, DEAD_ENDS),
                };
                // A long run that is cut short gives nothing, so it must leave work for repairs.
                let shares = if items > BREAK_EVEN_ITEMS { 2 } else { 1 };
                let dead_ends = dead_ends * patience;
                match work.share(shares, |work| exact.run(capacities.clone(), dead_ends, rng, work))
                {
                    Outcome::Packed(offsets) => self.offsets = offsets,
                    Outcome::Impossible => self.lower_bound = capacities.start() + GRAIN,
                    Outcome::Unknown => {}
                }
                &mut self.searches
            }
            None => {
                let capacity = if self.repairs.attempts.is_multiple_of(4) { goal } else { lower };
                let moves = MOVES * luby(self.repairs.attempts / 4 + 1);
                repair(&problem, &mut self.offsets, capacity, moves, rng, work);
                &mut self.repairs
            }
        };
        self.height = problem.height(&self.offsets);
        work.spend(100 + self.offsets.len());
        tally.attempts += 1;
        tally.steps += before - work.left();
    }
}

/// Luby's restart sequence 1, 1, 2, 1, 1, 2, 4, ..., from index 1. It spends equal time on each
/// length of run.
fn luby(mut index: u64) -> u64 {
    while !(index + 1).is_power_of_two() {
        index -= (1 << index.ilog2()) - 1;
    }
    index.div_ceil(2)
}
