//! The bytes of a buffer that an op reads or writes.

use super::handle::Key;
use super::parameter::Extent;
use crate::base::byte_rect::ByteRect;
use crate::base::element::ElementType;
use crate::base::error::ErrorKind;
use crate::kernel::Mode;

/// A view together with what an op does to it, from [`View::read`](crate::View::read),
/// [`View::write`](crate::View::write) or [`View::update`](crate::View::update).
#[derive(Clone, Debug)]
pub struct Access {
    pub(crate) key: Key,
    /// The bytes at the bound of any length. Conflicts are judged on these.
    pub(crate) rect: ByteRect,
    /// Set if the size varies between runs: the `Length` that it follows, and the bytes for each
    /// unit of that length. Such an access has one row.
    pub(crate) follows: Option<(Key, u64)>,
    pub(crate) mode: Mode,
    pub(crate) element: &'static ElementType,
    /// Set if the view is invalid. Reported when the op is added.
    pub(crate) error: Option<Box<ViewError>>,
}

impl Access {
    /// The buffer's index in the graph's table.
    pub(crate) fn buffer(&self) -> usize {
        self.key.index()
    }

    /// The number of bytes, in all rows.
    pub(crate) fn extent(&self) -> Extent {
        let max = self.rect.bytes.saturating_mul(self.rect.rows);
        Extent { max, follows: self.follows }
    }

    /// Converts a number of bytes to a number of this access's elements.
    pub(crate) fn elements(&self, bytes: Extent) -> Extent {
        let size = self.element.size.max(1);
        let follows = bytes.follows.map(|(key, factor)| (key, factor / size));
        Extent { max: bytes.max / size, follows }
    }

    /// True if the two share a byte that one of them writes.
    pub(crate) fn conflicts_with(&self, other: &Self) -> bool {
        self.key == other.key
            && (self.mode.writes() || other.mode.writes())
            && self.rect.overlaps(other.rect)
    }

    /// True if both cover the same bytes in every run, of one buffer or of its stand-ins.
    pub(crate) fn names_same_bytes(&self, other: &Self) -> bool {
        self.key.stands_for(other.key) && (self.rect, self.follows) == (other.rect, other.follows)
    }
}

/// Why a view is invalid.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ViewError {
    /// The range reaches outside what it was taken from.
    Outside { start: u64, end: u64, len: u64 },
    /// A range or a region was taken from a 2-D region.
    SlicedRegion,
}

impl ViewError {
    pub fn explain(self, buffer: &str) -> ErrorKind {
        match self {
            Self::Outside { start, end, len } => {
                ErrorKind::OutOfRange { buffer: buffer.to_owned(), start, end, len }
            }
            Self::SlicedRegion => ErrorKind::Invalid {
                problem: format!("a 2-D region of `{buffer}` cannot be cut again; cut the buffer"),
            },
        }
    }
}
