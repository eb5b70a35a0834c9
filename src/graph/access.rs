//! The bytes of a buffer that an op reads or writes.

use std::sync::Arc;

use super::formula::{Formula, Variable};
use super::handle::Key;
use crate::base::byte_rect::ByteRect;
use crate::base::element::ElementType;
use crate::base::error::ErrorKind;
use crate::kernel::Mode;

/// A view together with what an op does to it, from [`View::read`](crate::View::read),
/// [`View::write`](crate::View::write) or [`View::update`](crate::View::update).
#[derive(Clone, Debug)]
pub struct Access {
    pub(crate) key: Key,
    /// Every byte that some run may use. Conflicts are judged on these.
    pub(crate) rect: ByteRect,
    /// Set unless every run uses all of `rect`.
    pub(crate) varying: Option<Arc<Varying>>,
    pub(crate) mode: Mode,
    pub(crate) element: &'static ElementType,
    /// Whether the view was cut as a matrix, which `rect` does not show if it has one row.
    pub(crate) is_region: bool,
    /// Set if the view is invalid. Reported when the op is added.
    pub(crate) error: Option<Box<ViewError>>,
}

/// The part of an access's rectangle that a run uses.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Varying {
    pub first_row: Formula,
    pub rows: Formula,
    /// Within each row.
    pub first_byte: Formula,
    pub bytes: Formula,
    /// From the start of the rectangle to the first byte.
    pub offset: Formula,
    /// The bytes of all rows.
    pub total: Formula,
}

impl Varying {
    /// Each pair is a start and a count.
    pub fn new(
        [first_row, rows]: [Formula; 2],
        [first_byte, bytes]: [Formula; 2],
        pitch: u64,
    ) -> Self {
        let (offset, total) = (first_row.times(pitch).add(&first_byte), rows.mul(&bytes));
        Self { first_row, rows, first_byte, bytes, offset, total }
    }

    /// One row, of `bytes` bytes from `first` on. `None` if both are fixed.
    pub fn line(first: Formula, bytes: Formula) -> Option<Arc<Self>> {
        (first.varies() || bytes.varies())
            .then(|| Arc::new(Self::new([0.into(), 1.into()], [first, bytes], 0)))
    }

    pub fn formulas(&self) -> [&Formula; 6] {
        [&self.first_row, &self.rows, &self.first_byte, &self.bytes, &self.offset, &self.total]
    }

    /// Where the rows end, and where the bytes of each row do.
    pub fn ends(&self) -> [Formula; 2] {
        [self.first_row.add(&self.rows), self.first_byte.add(&self.bytes)]
    }
}

impl Access {
    /// An access to the same bytes in every run.
    pub(crate) fn fixed(
        key: Key,
        rect: ByteRect,
        mode: Mode,
        element: &'static ElementType,
    ) -> Self {
        Self { key, rect, varying: None, mode, element, is_region: false, error: None }
    }

    /// The buffer's index in the graph's table.
    pub(crate) fn buffer(&self) -> usize {
        self.key.index()
    }

    /// True if every run uses all of `rect`.
    pub(crate) fn is_exact(&self) -> bool {
        self.varying.is_none()
    }

    /// True if its first byte differs from run to run.
    pub(crate) fn moves(&self) -> bool {
        self.varying.as_ref().is_some_and(|it| it.offset.varies())
    }

    fn part(&self, of_varying: impl Fn(&Varying) -> &Formula, fixed: u64) -> Formula {
        self.varying.as_ref().map_or(fixed.into(), |it| of_varying(it).clone())
    }

    /// From the start of `rect` to a run's first byte.
    pub(crate) fn offset(&self) -> Formula {
        self.part(|it| &it.offset, 0)
    }

    pub(crate) fn rows(&self) -> Formula {
        self.part(|it| &it.rows, self.rect.rows)
    }

    pub(crate) fn row_bytes(&self) -> Formula {
        self.part(|it| &it.bytes, self.rect.bytes)
    }

    /// The number of bytes, in all rows.
    pub(crate) fn bytes(&self) -> Formula {
        self.part(|it| &it.total, self.rect.bytes.saturating_mul(self.rect.rows))
    }

    /// The number of elements in each row.
    pub(crate) fn columns(&self) -> Formula {
        self.row_bytes().div_ceil(self.element.size.max(1))
    }

    /// The number of elements, in all rows.
    pub(crate) fn count(&self) -> Formula {
        self.bytes().div_ceil(self.element.size.max(1))
    }

    /// The largest shape that it has in any run, at the start of `rect`.
    pub(crate) fn largest(&self) -> ByteRect {
        let ByteRect { bytes, rows, .. } = self.rect;
        self.varying.as_ref().map_or(self.rect, |it| ByteRect {
            bytes: bytes.min(it.bytes.max()),
            rows: rows.min(it.rows.max()),
            ..self.rect
        })
    }

    /// True if its bytes have no gaps in any run.
    pub(crate) fn is_contiguous(&self) -> bool {
        let largest = self.largest();
        let has_fixed_width = self.varying.as_ref().is_none_or(|it| !it.bytes.varies());
        largest.rows <= 1 || (has_fixed_width && largest.is_contiguous())
    }

    /// The bytes that it covers in a run with these lengths.
    pub(crate) fn rect_at(&self, value: &impl Fn(Variable) -> u64) -> ByteRect {
        self.varying.as_ref().map_or(self.rect, |it| ByteRect {
            start: self.rect.start + it.offset.at(value),
            bytes: it.bytes.at(value),
            rows: it.rows.at(value),
            pitch: self.rect.pitch,
        })
    }

    /// The offset of a run's first byte in the buffer, and an offset that none of its bytes reaches.
    /// That is the very end if it is contiguous.
    pub(crate) fn span(&self) -> [Formula; 2] {
        let start = self.offset().add(&self.rect.start.into());
        let end = match &self.varying {
            None => self.rect.end().into(),
            Some(it) if self.is_contiguous() => start.add(&it.total),
            Some(it) => start.add(&it.rows.times(self.rect.pitch)),
        };
        [start, end]
    }

    /// A need and a room, such that its bytes end by the offset `limit` in a run where the one fits the other.
    pub(crate) fn fitting(&self, limit: &Formula) -> [Formula; 2] {
        let [_, end] = self.span();
        match self.is_exact() || self.is_contiguous() {
            true => [end, limit.clone()],
            // That end is where one more row would start.
            false => [end.add(&self.row_bytes()), limit.add(&self.rect.pitch.into())],
        }
    }

    /// True only if, in every run, none of its bytes reaches the offset `limit`.
    pub(crate) fn surely_ends_by(&self, limit: &Formula) -> bool {
        let [need, room] = self.fitting(limit);
        need.is_at_most(&room)
    }

    pub(crate) fn follows_device(&self) -> bool {
        self.varying.iter().flat_map(|it| it.formulas()).any(Formula::follows_device)
    }

    /// True if the two may share a byte that one of them writes.
    pub(crate) fn conflicts_with(&self, other: &Self) -> bool {
        self.key == other.key
            && (self.mode.writes() || other.mode.writes())
            && self.rect.overlaps(other.rect)
    }

    /// True only if, in every run, one of the two ends before the other starts.
    pub(crate) fn surely_avoids(&self, other: &Self) -> bool {
        let ([start, end], [other_start, other_end]) = (self.span(), other.span());
        end.is_at_most(&other_start) || other_end.is_at_most(&start)
    }

    /// True only if, in every run, it has every byte of `other`, which is of the same buffer.
    pub(crate) fn surely_contains(&self, other: &Self) -> bool {
        let Some(ours) = &self.varying else { return self.rect.surely_contains(other.rect) };
        if self.is_contiguous() {
            let ([start, end], [other_start, _]) = (self.span(), other.span());
            return start.is_at_most(&other_start) && other.surely_ends_by(&end);
        }
        let Some(theirs) = &other.varying else { return false };
        (self.rect.start, self.rect.pitch) == (other.rect.start, other.rect.pitch)
            && ours.first_row.is_at_most(&theirs.first_row)
            && ours.first_byte.is_at_most(&theirs.first_byte)
            && theirs.ends().iter().zip(&ours.ends()).all(|(theirs, ours)| theirs.is_at_most(ours))
    }

    /// True if both cover the same bytes in every run, of one buffer or of its stand-ins.
    pub(crate) fn names_same_bytes(&self, other: &Self) -> bool {
        self.key.stands_for(other.key) && self.rect == other.rect && self.varying == other.varying
    }

    /// Puts another formula in the place of each length.
    pub(super) fn substitute(&mut self, new: &impl Fn(Variable) -> Formula) {
        if let Some(varying) = &mut self.varying {
            let [first_row, rows, first_byte, bytes, ..] =
                varying.formulas().map(|it| it.substitute(new));
            *varying =
                Arc::new(Varying::new([first_row, rows], [first_byte, bytes], self.rect.pitch));
        }
    }
}

/// Why a view is invalid.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ViewError {
    /// The range reaches outside what it was taken from.
    Outside {
        start: u64,
        end: u64,
        len: u64,
    },
    /// A range or a region was taken from a 2-D region.
    SlicedRegion,
    RegionOfMovingView,
}

impl ViewError {
    pub fn explain(self, buffer: &str) -> ErrorKind {
        let problem = match self {
            Self::Outside { start, end, len } => {
                return ErrorKind::OutOfRange { buffer: buffer.to_owned(), start, end, len };
            }
            Self::SlicedRegion => format!(
                "a 2-D region of `{buffer}` cannot be cut again, but by `rows` and `columns`; cut the buffer"
            ),
            Self::RegionOfMovingView => format!(
                "a view of `{buffer}` whose start varies has no regions; take the region first, and then its `rows` or `columns`"
            ),
        };
        ErrorKind::Invalid { problem }
    }
}
