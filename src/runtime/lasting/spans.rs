//! Sets of bytes as sorted ranges, which are cheap to compare.

use std::ops::Range;

use smallvec::SmallVec;

/// Ranges in ascending order. None is empty, and no two touch.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Spans(SmallVec<[Range<u64>; 1]>);

impl FromIterator<Range<u64>> for Spans {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut all = SmallVec::<[_; 1]>::from_iter(ranges.into_iter().filter(|it| !it.is_empty()));
        all.sort_unstable_by_key(|range| range.start);
        all.dedup_by(|next, last| {
            let touches = next.start <= last.end;
            if touches {
                last.end = last.end.max(next.end);
            }
            touches
        });
        Self(all)
    }
}

impl From<Range<u64>> for Spans {
    fn from(range: Range<u64>) -> Self {
        Self::from_iter([range])
    }
}

impl Spans {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The ranges, each moved up by `shift`.
    pub fn shifted(&self, shift: u64) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(move |range| range.start + shift..range.end + shift)
    }

    /// The first range that ends after `at`.
    fn reaching(&self, at: u64) -> Option<&Range<u64>> {
        self.0.get(self.0.partition_point(|range| range.end <= at))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let (few, many) = if self.0.len() <= other.0.len() { (self, other) } else { (other, self) };
        few.0.iter().any(|range| many.reaching(range.start).is_some_and(|it| it.start < range.end))
    }

    pub fn contains(&self, range: &Range<u64>) -> bool {
        self.reaching(range.start).is_some_and(|it| it.start <= range.start && range.end <= it.end)
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|range| self.contains(range))
    }

    /// The same bytes in `max` ranges at most, with the narrowest gaps filled in.
    pub fn coarsened(mut self, max: usize) -> Self {
        if self.0.len() > max {
            let mut gaps = Vec::from_iter(self.0.windows(2).map(|it| it[1].start - it[0].end));
            let filled = *gaps.select_nth_unstable(self.0.len() - max - 1).1;
            self.0.dedup_by(|next, last| {
                let is_near = next.start - last.end <= filled;
                if is_near {
                    last.end = next.end;
                }
                is_near
            });
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn spans_agree_with_sets_of_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut draw = || {
            let count = random.usize(..5);
            let range = |_| {
                let start = random.u64(..30);
                start..start + random.u64(..8)
            };
            let ranges = Vec::from_iter((0..count).map(range));
            (Spans::from_iter(ranges.clone()), BTreeSet::from_iter(ranges.into_iter().flatten()))
        };
        for _ in 0..20_000 {
            let ((a, in_a), (b, in_b)) = (draw(), draw());
            assert!(a.shifted(0).flatten().eq(in_a.iter().copied()), "{a:?}");
            assert_eq!(a.overlaps(&b), !in_a.is_disjoint(&in_b), "{a:?} {b:?}");
            assert_eq!(a.covers(&b), in_b.is_subset(&in_a), "{a:?} {b:?}");
            let coarse = a.clone().coarsened(2);
            assert!(coarse.0.len() <= 2 && coarse.covers(&a), "{a:?} {coarse:?}");
        }
    }
}
