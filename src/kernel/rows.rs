//! 2-D regions as host code sees them: row by row, never the bytes between rows.

use std::marker::PhantomData;
use std::ptr::NonNull;

use crate::base::byte_rect::ByteRect;

/// A 2-D region that host code may read.
#[derive(Debug)]
pub struct Rows<'a, T>(ByteRect, PhantomData<&'a [T]>);

/// A 2-D region that host code may write.
#[derive(Debug)]
pub struct RowsMut<'a, T>(ByteRect, PhantomData<&'a mut [T]>);

/// A pointer to one row of `rect`, whose `start` is a host address.
pub(super) fn row<T>(rect: ByteRect, row: u64) -> *mut [T] {
    if rect.is_empty() {
        return std::ptr::slice_from_raw_parts_mut(NonNull::dangling().as_ptr(), 0);
    }
    let address = (rect.start + row * rect.pitch) as usize;
    let first = std::ptr::with_exposed_provenance_mut(address);
    std::ptr::slice_from_raw_parts_mut(first, rect.bytes as usize / size_of::<T>())
}

impl<'a, T> Rows<'a, T> {
    /// # Safety
    /// `rect` is host memory that holds aligned `T`s, and nothing writes it during `'a`.
    pub(super) unsafe fn new(rect: ByteRect) -> Self {
        Self(rect, PhantomData)
    }

    /// The rows, first to last.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &'a [T]> + use<'a, T> {
        let rect = self.0;
        // SAFETY: the row is in `rect`, which by the contract of `new` nothing writes during `'a`.
        (0..rect.rows as usize).map(move |index| unsafe { &*row(rect, index as u64) })
    }
}

impl<T> RowsMut<'_, T> {
    /// # Safety
    /// `rect` is host memory that holds aligned `T`s, and nothing else uses it during the result's
    /// lifetime.
    pub(super) unsafe fn new(rect: ByteRect) -> Self {
        Self(rect, PhantomData)
    }

    /// The rows, first to last.
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = &mut [T]> {
        let rect = self.0;
        // SAFETY: by the contract of `new` only `self` uses `rect`, and rows do not overlap.
        (0..rect.rows as usize).map(move |index| unsafe { &mut *row(rect, index as u64) })
    }
}
