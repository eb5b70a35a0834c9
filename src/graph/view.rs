//! Handles to buffers and to parts of them.

use std::marker::PhantomData;
use std::ops::{Bound, Deref, RangeBounds};

use super::access::{Access, ViewError};
use super::handle::{Key, typed_handle};
use super::parameter::Extent;
use crate::base::byte_rect::ByteRect;
use crate::base::element::{Element, ElementType};
use crate::base::error::Result;
use crate::kernel::Mode;

/// A buffer of a graph. It is only a name: memory comes when a program is loaded.
pub struct Buffer<T> {
    pub(crate) view: View<T>,
    /// The host buffer that a frame holds for this handle, if any.
    pub(crate) in_frame: Option<Key>,
}

/// A place in a graph for a [`LastingBuffer`](crate::args::LastingBuffer), which outlives runs.
pub struct Slot<T> {
    pub(crate) view: View<T>,
}

/// A buffer, a range of one, or a 2-D region of one.
///
/// Taking a view never fails. A view that reaches outside its buffer is refused, with the numbers,
/// when an op that uses it is added.
pub struct View<T> {
    pub(crate) key: Key,
    pub(crate) window: Window,
    element: PhantomData<fn() -> T>,
}

typed_handle!(Buffer, view);
typed_handle!(Slot, view);
typed_handle!(View, window);

/// The geometry of a view, in elements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Window {
    start: u64,
    pub columns: Extent,
    rows: u64,
    pitch: u64,
    pub error: Option<ViewError>,
}

impl Window {
    pub fn whole(len: Extent) -> Self {
        Self { start: 0, columns: len, rows: 1, pitch: len.max, error: None }
    }

    pub fn len(&self) -> u64 {
        self.columns.max.saturating_mul(self.rows)
    }

    /// A window within this window, starting `start` elements in.
    fn part(self, start: u64, columns: Extent, rows: u64, pitch: u64) -> Self {
        let end = match rows.min(columns.max) {
            0 => start.min(self.len()),
            _ => {
                ((rows - 1).saturating_mul(pitch)).saturating_add(start).saturating_add(columns.max)
            }
        };
        if self.rows > 1 && self.pitch != self.columns.max {
            self.with_error(ViewError::SlicedRegion)
        } else if end > self.len() {
            self.with_error(ViewError::Outside { start, end, len: self.len() })
        } else {
            let start = self.start + start.min(end);
            Self { start, columns, rows, pitch, error: self.error }
        }
    }

    fn with_error(self, error: ViewError) -> Self {
        Self { error: self.error.or(Some(error)), ..self }
    }

    pub fn range(self, range: impl RangeBounds<usize>) -> Self {
        match bounds(range, self.len()) {
            Ok((start, len)) => self.part(start, Extent::fixed(len), 1, len),
            Err(error) => self.with_error(error),
        }
    }

    pub fn region(&self, element_size: u64) -> ByteRect {
        let bytes = |elements: u64| elements.saturating_mul(element_size);
        let (start, pitch) = (bytes(self.start), bytes(self.pitch));
        ByteRect { start, bytes: bytes(self.columns.max), rows: self.rows, pitch }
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

impl<T: Element> View<T> {
    pub(crate) fn new(key: Key, window: Window) -> Self {
        Self { key, window, element: PhantomData }
    }

    /// The number of elements, at the bound of any length that it follows.
    pub fn len(&self) -> usize {
        self.window.len() as usize
    }

    /// Whether the view has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A fixed range of elements.
    pub fn range(&self, range: impl RangeBounds<usize>) -> Self {
        Self::new(self.key, self.window.range(range))
    }

    /// The first `len` elements. With a [`Length`](crate::Length), each run decides how many.
    pub fn first(&self, len: impl Into<Extent>) -> Self {
        let len = len.into();
        Self::new(self.key, self.window.part(0, len, 1, len.max))
    }

    /// Some `rows` and `columns` of the view, taken as a matrix whose rows have `pitch` elements.
    /// A kernel gets the address of the region's first element.
    pub fn region(
        &self,
        pitch: usize,
        rows: impl RangeBounds<usize>,
        columns: impl RangeBounds<usize>,
    ) -> Self {
        let (whole, pitch) = (self.window, pitch as u64);
        let (row, rows) = match bounds(rows, whole.len().div_ceil(pitch.max(1))) {
            Ok(rows) => rows,
            Err(error) => return Self::new(self.key, whole.with_error(error)),
        };
        let window = match bounds(columns, pitch) {
            Ok((column, columns)) => {
                let start = row.saturating_mul(pitch).saturating_add(column);
                whole.part(start, Extent::fixed(columns), rows, pitch)
            }
            Err(error) => whole.with_error(error),
        };
        Self::new(self.key, window)
    }

    /// As an argument that the op only reads.
    pub fn read(&self) -> Access {
        self.access(Mode::Read)
    }

    /// As an argument that the op overwrites, every element of it, and does not read first.
    pub fn write(&self) -> Access {
        self.access(Mode::Write)
    }

    /// As an argument that the op reads and writes, or writes only in part.
    pub fn update(&self) -> Access {
        self.access(Mode::Update)
    }

    fn access(&self, mode: Mode) -> Access {
        let element = ElementType::of::<T>();
        Access {
            key: self.key,
            rect: self.window.region(element.size),
            follows: self.window.columns.times(element.size).follows,
            mode,
            element,
            error: self.window.error.map(Box::new),
        }
    }
}

macro_rules! is_a_view {
    ($($handle:ident),*) => {$(
        impl<T> Deref for $handle<T> {
            type Target = View<T>;

            fn deref(&self) -> &View<T> {
                &self.view
            }
        }

        impl<T> From<$handle<T>> for View<T> {
            fn from(handle: $handle<T>) -> Self {
                handle.view
            }
        }
    )*};
}

is_a_view!(Buffer, Slot);
