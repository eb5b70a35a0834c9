//! Cuts time into sections, one for each maximal set of items that are live together.

use std::ops::Range;

use super::PackProblem;

/// The sections from `start` up to, but not including, `end`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Stretch {
    pub start: usize,
    pub end: usize,
}

impl Stretch {
    pub fn of(section: usize) -> Self {
        Self { start: section, end: section + 1 }
    }

    pub fn range(self) -> Range<usize> {
        self.start..self.end
    }

    pub fn len(self) -> usize {
        self.end - self.start
    }

    pub fn meets(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }

    pub fn hull(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }
}

pub(super) struct Sections {
    /// The sections in which each item is live.
    pub lives: Vec<Stretch>,
    /// The first item that starts in each section, and then the number of items.
    pub firsts: Vec<usize>,
    /// The bytes that are live in each section.
    pub loads: Vec<u64>,
}

impl Sections {
    pub fn new(problem: &PackProblem<'_>) -> Self {
        let PackProblem { sizes, spans, .. } = *problem;
        let mut by_last: Vec<usize> = (0..spans.len()).collect();
        by_last.sort_by_key(|&item| spans[item].1);
        let mut ending = by_last.into_iter().peekable();
        let mut lives = vec![Stretch::of(0); spans.len()];
        let (mut firsts, mut loads, mut load) = (Vec::new(), Vec::new(), 0);
        for (item, &(first, _)) in spans.iter().enumerate() {
            let mut is_new = item == 0;
            while let Some(ended) = ending.next_if(|&other| spans[other].1 < first) {
                (lives[ended].end, is_new) = (loads.len(), true);
                load -= sizes[ended];
            }
            if is_new {
                firsts.push(item);
                loads.push(0);
            }
            let section = loads.len() - 1;
            load += sizes[item];
            (lives[item].start, loads[section]) = (section, load);
        }
        ending.for_each(|item| lives[item].end = loads.len());
        firsts.push(spans.len());
        Self { lives, firsts, loads }
    }

    pub fn max_live(&self) -> u64 {
        self.loads.iter().copied().max().unwrap_or(0)
    }

    /// The number of pairs of items whose spans overlap.
    pub fn overlaps(&self) -> usize {
        self.lives.iter().enumerate().map(|(item, life)| self.firsts[life.end] - item - 1).sum()
    }
}
