//! A free list: the free ranges of an area, coalesced and indexed by size.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Default)]
pub(super) struct Gaps {
    /// Ends by start.
    ends: BTreeMap<u64, u64>,
    /// Sizes and starts.
    by_size: BTreeSet<(u64, u64)>,
}

impl Gaps {
    pub fn new(size: u64) -> Self {
        let mut gaps = Self::default();
        gaps.insert(0..size);
        gaps
    }

    /// The gaps that hold `size`, tightest first.
    pub fn fitting(&self, size: u64) -> impl Iterator<Item = Range<u64>> {
        self.by_size.range((size, 0)..).map(|&(size, start)| start..start + size)
    }

    /// Allocates `bytes`, which must lie within one gap.
    pub fn take(&mut self, bytes: Range<u64>) {
        if let Some((&start, &end)) = self.ends.range(..=bytes.start).next_back() {
            self.remove(start..end);
            self.insert(start..bytes.start);
            self.insert(bytes.end..end);
        }
    }

    pub fn give_back(&mut self, mut bytes: Range<u64>) {
        if let Some((&start, &end)) = self.ends.range(..bytes.start).next_back()
            && end == bytes.start
        {
            self.remove(start..end);
            bytes.start = start;
        }
        if let Some(&end) = self.ends.get(&bytes.end) {
            self.remove(bytes.end..end);
            bytes.end = end;
        }
        self.insert(bytes);
    }

    fn insert(&mut self, gap: Range<u64>) {
        if !gap.is_empty() {
            self.ends.insert(gap.start, gap.end);
            self.by_size.insert((gap.end - gap.start, gap.start));
        }
    }

    fn remove(&mut self, gap: Range<u64>) {
        self.ends.remove(&gap.start);
        self.by_size.remove(&(gap.end - gap.start, gap.start));
    }
}
