//! Pitched 2-D ranges of bytes, and tests for overlap and containment.

use std::ops::Range;

/// `rows` runs of `bytes` bytes each, `pitch` apart. `start` is an offset in a buffer while a graph
/// is planned, and an address once it runs. Rows never overlap: `pitch >= bytes` if `rows > 1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ByteRect {
    pub(crate) start: u64,
    pub(crate) bytes: u64,
    pub(crate) rows: u64,
    pub(crate) pitch: u64,
}

impl ByteRect {
    /// One contiguous row.
    pub(crate) fn line(start: u64, bytes: u64) -> Self {
        Self { start, bytes, rows: 1, pitch: bytes }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.bytes == 0 || self.rows == 0
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        self.rows <= 1 || self.pitch == self.bytes || self.bytes == 0
    }

    /// The number of bytes in all rows, without the gaps.
    pub(crate) fn total(&self) -> u64 {
        self.bytes * self.rows
    }

    /// One past the last byte.
    pub(crate) fn end(&self) -> u64 {
        match self.is_empty() {
            true => self.start,
            false => self.start + (self.rows - 1) * self.pitch + self.bytes,
        }
    }

    /// The same bytes, in one row if they are contiguous.
    pub(crate) fn flat(self) -> Self {
        if self.is_contiguous() { Self::line(self.start, self.total()) } else { self }
    }

    /// The same bytes, split into rows as long as `other`'s if `self` is contiguous and `other` is
    /// not. A 2-D copy needs equal rows on both sides.
    pub(crate) fn shaped_like(self, other: Self) -> Self {
        match self.is_contiguous() && !other.is_contiguous() {
            true => Self { start: self.start, pitch: other.bytes, ..other },
            false => self.flat(),
        }
    }

    /// The contiguous runs of bytes, none of them empty.
    pub(crate) fn runs(self) -> impl Iterator<Item = Range<u64>> {
        let Self { start, bytes, rows, pitch } = self.flat();
        let rows = if self.is_empty() { 0 } else { rows };
        (0..rows).map(move |row| start + row * pitch..start + row * pitch + bytes)
    }

    /// The same bytes as ranges of rows and of columns, in a grid whose rows are `width` bytes long
    /// and start at 0. That takes three such pairs at most, unless the pitch differs from `width`.
    pub(crate) fn on_grid(self, width: u64) -> impl Iterator<Item = (Range<u64>, Range<u64>)> {
        let fits = !self.is_contiguous() && self.pitch == width;
        let (runs, height) = if fits { (1, self.rows) } else { (usize::MAX, 1) };
        self.runs().take(runs).flat_map(move |Range { start, end }| {
            let (first, last) = (start / width, (end - 1) / width);
            let (left, right) = (start % width, (end - 1) % width + 1);
            let parts = [
                (first..first + height, left..if first == last { right } else { width }),
                (first + 1..last, 0..width),
                (last..last + height, 0..if first == last { 0 } else { right }),
            ];
            parts.into_iter().filter(|(rows, columns)| !rows.is_empty() && !columns.is_empty())
        })
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        if self.is_empty() || other.is_empty() {
            return false;
        }
        let (a, b) = (self.flat(), other.flat());
        if a.end() <= b.start || b.end() <= a.start {
            return false;
        }
        if a.pitch == b.pitch {
            // The pattern repeats, so the first row of the later rectangle decides.
            let (early, late) = if a.start <= b.start { (a, b) } else { (b, a) };
            return early.touches(late.start..late.start + late.bytes);
        }
        let (few, many) = if a.rows <= b.rows { (a, b) } else { (b, a) };
        few.runs().any(|run| many.touches(run))
    }

    fn touches(&self, run: Range<u64>) -> bool {
        let first_row_ending_after = match run.start.checked_sub(self.start + self.bytes) {
            Some(past) => past / self.pitch + 1,
            None => 0,
        };
        first_row_ending_after < self.rows
            && self.start + first_row_ending_after * self.pitch < run.end
    }

    /// True only if every byte of `other` is in `self`. May give a false negative if the pitches
    /// differ.
    pub(crate) fn surely_contains(self, other: Self) -> bool {
        let (outer, inner) = (self.flat(), other.flat());
        if inner.start < outer.start || inner.end() > outer.end() {
            return false;
        }
        outer.rows == 1
            || ((inner.rows == 1 || inner.pitch == outer.pitch)
                && (inner.start - outer.start) % outer.pitch + inner.bytes <= outer.bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn overlap_and_containment_agree_with_sets_of_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut draw = || {
            let (start, bytes, rows) = (random.u64(0..24), random.u64(0..6), random.u64(0..5));
            let rect = ByteRect { start, bytes, rows, pitch: bytes + random.u64(0..4) };
            (rect, rect.runs().flatten().collect::<BTreeSet<_>>())
        };
        for _ in 0..30_000 {
            let ((a, in_a), (b, in_b)) = (draw(), draw());
            assert_eq!(a.overlaps(b), !in_a.is_disjoint(&in_b), "{a:?} {b:?}");
            assert!(!a.surely_contains(b) || in_b.is_subset(&in_a), "{a:?} {b:?}");
            let width = b.pitch + 1;
            let cells = a.on_grid(width).flat_map(|(rows, columns)| {
                rows.flat_map(move |row| columns.clone().map(move |column| row * width + column))
            });
            let mut cells = Vec::from_iter(cells);
            cells.sort_unstable();
            assert!(cells.iter().eq(&in_a), "{a:?} in rows of {width}");
        }
    }
}
