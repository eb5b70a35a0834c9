//! Handles to buffers and to parts of them.

use std::marker::PhantomData;
use std::ops::{Deref, RangeBounds};
use std::sync::Arc;

use super::access::Access;
use super::extent::Extent;
use super::handle::{Key, typed_handle};
use super::window::Window;
use crate::base::element::{Element, ElementType};
use crate::kernel::Mode;

/// A buffer of a graph. It is only a name: memory comes when a program is loaded.
pub struct Buffer<T> {
    pub(crate) view: View<T>,
    /// The host buffer that a frame holds for this handle, if any.
    pub(crate) in_frame: Option<Key>,
}

impl<T> Buffer<T> {
    /// The buffer that a frame would hold: the hidden one of an input or an output, or else this one.
    pub(crate) fn host_side(self) -> Key {
        self.in_frame.unwrap_or(self.view.key)
    }
}

/// A place in a graph for a [`LastingBuffer`](crate::args::LastingBuffer), which outlives runs.
pub struct Slot<T> {
    pub(crate) view: View<T>,
}

/// A buffer, a range of one, or a 2-D region of one.
///
/// Taking a view never fails. A view that reaches outside its buffer is refused, with the numbers,
/// when an op that uses it is added. If its place or its size follows one length, it must fit at that
/// length's bound. If it follows several, it must fit in each run, or that run is refused.
///
/// Ops are ordered by all the elements that a view can have in any run.
pub struct View<T> {
    pub(crate) key: Key,
    pub(crate) window: Window,
    element: PhantomData<fn() -> T>,
}

typed_handle!(Buffer, view);
typed_handle!(Slot, view);
typed_handle!(View, window);

impl<T: Element> View<T> {
    pub(crate) fn new(key: Key, window: Window) -> Self {
        Self { key, window, element: PhantomData }
    }

    /// The number of elements, at the bound of any length that it follows.
    pub fn len(&self) -> usize {
        self.window.len() as usize
    }

    /// The number of elements, as it follows lengths.
    pub fn extent(&self) -> Extent {
        self.read().count().into()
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
        self.at(0, len)
    }

    /// `len` elements from `start` on. A part of a view that varies is cut from that view at its largest.
    ///
    /// Both may follow lengths, as for an append to a cache:
    ///
    /// ```
    /// # let mut graph = overlane::Graph::new();
    /// let (seen, rows) = (graph.offset("seen", 4095), graph.length("rows", 64));
    /// let keys = graph.input::<f32>("keys", rows * 128);
    /// let cache = graph.slot::<f32>("cache", 4096 * 128);
    /// graph.copy(keys, cache.at(seen * 128, rows * 128))?;
    /// # Ok::<(), overlane::Error>(())
    /// ```
    pub fn at(&self, start: impl Into<Extent>, len: impl Into<Extent>) -> Self {
        Self::new(self.key, self.window.at(start.into(), len.into()))
    }

    /// Some `rows` and `columns` of the view, taken as a matrix whose rows have `pitch` elements.
    /// A kernel gets the address of the region's first element.
    pub fn region(
        &self,
        pitch: usize,
        rows: impl RangeBounds<usize>,
        columns: impl RangeBounds<usize>,
    ) -> Self {
        Self::new(self.key, self.window.region(pitch as u64, rows, columns))
    }

    /// `count` rows of a [`region`](Self::region), from row `first` on. Both may follow lengths.
    pub fn rows(&self, first: impl Into<Extent>, count: impl Into<Extent>) -> Self {
        Self::new(self.key, self.window.rows(first.into(), count.into()))
    }

    /// `count` columns of a [`region`](Self::region), from column `first` on. Both may follow lengths.
    pub fn columns(&self, first: impl Into<Extent>, count: impl Into<Extent>) -> Self {
        Self::new(self.key, self.window.columns(first.into(), count.into()))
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
            rect: self.window.rect(element.size),
            varying: self.window.varying(element.size).map(Arc::new),
            mode,
            element,
            is_region: self.window.is_region,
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
