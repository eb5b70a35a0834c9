//! The geometry of a view, in elements, and the rules for cutting one.

use std::ops::{Bound, RangeBounds};

use super::access::{Varying, ViewError};
use super::extent::Extent;
use super::formula::Formula;
use crate::base::byte_rect::ByteRect;

/// A fixed rectangle of a buffer, and the rows and columns of it that a run uses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Window {
    start: u64,
    pitch: u64,
    rows: Axis,
    columns: Axis,
    pub is_region: bool,
    pub error: Option<ViewError>,
}

/// `count` rows or columns from `first` on, of the `span` that the rectangle has.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Axis {
    first: Extent,
    count: Extent,
    span: u64,
}

impl Axis {
    fn whole(count: Extent) -> Self {
        Self { first: Extent::fixed(0), count, span: count.max }
    }

    fn fixed(count: u64) -> Self {
        Self::whole(Extent::fixed(count))
    }

    fn varies(self) -> bool {
        self.first.varies() || self.count.varies()
    }

    fn len(self) -> u64 {
        self.count.max.min(self.span)
    }

    /// A part of the axis, and how far its rectangle starts into this one's.
    fn cut(self, first: Extent, count: Extent) -> Result<(u64, Self), ViewError> {
        let first = first.formula();
        let end = first.add(&count.formula());
        // Several lengths need not fit at their bounds all at once: each run is checked. That check
        // is against the rectangle, so it cannot keep a part within a view that moves.
        let is_checked_in_runs = !self.first.varies() && end.lengths().len() > 1;
        let extreme = if is_checked_in_runs { Formula::min } else { Formula::max };
        if extreme(&end) > self.len() {
            let (start, end) = (extreme(&first), extreme(&end));
            return Err(ViewError::Outside { start, end, len: self.len() });
        }
        let (skipped, moved) = (first.constant(), self.first.formula());
        let span = moved.add(&end).max().min(self.span) - skipped;
        Ok((skipped, Self { first: moved.add(&first.without_constant()).into(), count, span }))
    }
}

impl Window {
    pub fn whole(len: Extent) -> Self {
        Self::line(0, Axis::whole(len), None)
    }

    fn line(start: u64, columns: Axis, error: Option<ViewError>) -> Self {
        Self { start, pitch: columns.span, rows: Axis::fixed(1), columns, is_region: false, error }
    }

    pub fn len(&self) -> u64 {
        self.columns.len().saturating_mul(self.rows.len())
    }

    fn with_error(self, error: ViewError) -> Self {
        Self { error: self.error.or(Some(error)), ..self }
    }

    /// All its elements as one row, unless they have gaps in some run.
    fn as_one_row(&self) -> Result<Axis, ViewError> {
        if self.rows == Axis::fixed(1) {
            return Ok(self.columns);
        }
        let is_dense = self.rows.span <= 1 || self.pitch == self.columns.span;
        if !is_dense || self.columns.varies() {
            return Err(ViewError::SlicedRegion);
        }
        let Axis { first, count, span } = self.rows;
        let width = self.columns.span;
        let [first, count] = [first, count].map(|rows| rows * width as usize);
        Ok(Axis { first, count, span: span.saturating_mul(width) })
    }

    pub fn at(self, start: Extent, len: Extent) -> Self {
        match self.as_one_row().and_then(|all| all.cut(start, len)) {
            Ok((skipped, part)) => Self::line(self.start + skipped, part, self.error),
            Err(error) => self.with_error(error),
        }
    }

    pub fn range(self, range: impl RangeBounds<usize>) -> Self {
        match bounds(range, self.len()) {
            Ok((start, len)) => self.at(Extent::fixed(start), Extent::fixed(len)),
            Err(error) => self.with_error(error),
        }
    }

    pub fn region(
        self,
        pitch: u64,
        rows: impl RangeBounds<usize>,
        columns: impl RangeBounds<usize>,
    ) -> Self {
        let len = self.len();
        let cut = || {
            let (row, rows) = bounds(rows, len.div_ceil(pitch.max(1)))?;
            let (column, columns) = bounds(columns, pitch)?;
            if self.as_one_row()?.first.varies() {
                return Err(ViewError::RegionOfMovingView);
            }
            let start = row.saturating_mul(pitch).saturating_add(column);
            let end = match rows.min(columns) {
                0 => start.min(len),
                _ => (rows - 1).saturating_mul(pitch).saturating_add(start).saturating_add(columns),
            };
            if end > len {
                return Err(ViewError::Outside { start, end, len });
            }
            let (rows, columns) = (Axis::fixed(rows), Axis::fixed(columns));
            Ok(Self {
                start: self.start + start.min(end),
                pitch,
                rows,
                columns,
                is_region: true,
                ..self
            })
        };
        cut().unwrap_or_else(|error| self.with_error(error))
    }

    pub fn rows(self, first: Extent, count: Extent) -> Self {
        match self.rows.cut(first, count) {
            // No rows may start past the last one's end, which can be the buffer's.
            Ok((_, rows)) if rows.span == 0 => Self { rows, ..self },
            Ok((skipped, rows)) => Self { start: self.start + skipped * self.pitch, rows, ..self },
            Err(error) => self.with_error(error),
        }
    }

    pub fn columns(self, first: Extent, count: Extent) -> Self {
        match self.columns.cut(first, count) {
            Ok((skipped, columns)) => Self { start: self.start + skipped, columns, ..self },
            Err(error) => self.with_error(error),
        }
    }

    /// The bytes of the rectangle.
    pub fn rect(&self, element_size: u64) -> ByteRect {
        let bytes = |elements: u64| elements.saturating_mul(element_size);
        let (start, pitch) = (bytes(self.start), bytes(self.pitch));
        ByteRect { start, bytes: bytes(self.columns.span), rows: self.rows.span, pitch }
    }

    /// `None` if every run uses the whole rectangle.
    pub fn varying(&self, element_size: u64) -> Option<Varying> {
        let Self { rows, columns, .. } = self;
        (rows.varies() || columns.varies()).then(|| {
            let bytes = [columns.first, columns.count].map(|it| it.formula().times(element_size));
            let pitch = self.pitch.saturating_mul(element_size);
            Varying::new([rows.first, rows.count].map(Extent::formula), bytes, pitch)
        })
    }
}

/// The start and the length of `range` within `0..len`.
pub(crate) fn bounds(range: impl RangeBounds<usize>, len: u64) -> Result<(u64, u64), ViewError> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start as u64,
        Bound::Excluded(&start) => (start as u64).saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => (end as u64).saturating_add(1),
        Bound::Excluded(&end) => end as u64,
        Bound::Unbounded => len,
    };
    match start <= end && end <= len {
        true => Ok((start, end - start)),
        false => Err(ViewError::Outside { start, end, len }),
    }
}
