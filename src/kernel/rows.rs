//! 2-D regions as host code sees them: row by row, never the bytes between rows.

use std::marker::PhantomData;
use std::ptr::NonNull;

use crate::base::byte_rect::ByteRect;

/// A 2-D region that host code may read.
#[derive(Debug)]
pub struct Rows<'a, T>(pub(super) ByteRect, pub(super) PhantomData<&'a [T]>);

/// A 2-D region that host code may write.
#[derive(Debug)]
pub struct RowsMut<'a, T>(pub(super) ByteRect, pub(super) PhantomData<&'a mut [T]>);

/// One row of a region whose start is an address.
pub(super) fn row<T>(rect: ByteRect, row: u64) -> *mut [T] {
    if rect.is_empty() {
        return std::ptr::slice_from_raw_parts_mut(NonNull::dangling().as_ptr(), 0);
    }
    let address = (rect.start + row * rect.pitch) as usize;
    let first = std::ptr::with_exposed_provenance_mut(address);
    std::ptr::slice_from_raw_parts_mut(first, rect.bytes as usize / size_of::<T>())
}

impl<'a, T> Rows<'a, T> {
    /// The rows, first to last.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &'a [T]> + use<'a, T> {
        let rect = self.0;
        // SAFETY: `Param::take` made `self` from a region that nothing writes during `'a`.
        (0..rect.rows as usize).map(move |index| unsafe { &*row(rect, index as u64) })
    }
}

impl<T> RowsMut<'_, T> {
    /// The rows, first to last.
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = &mut [T]> {
        let rect = self.0;
        // SAFETY: `Param::take` made `self` the region's only user, and rows do not overlap.
        (0..rect.rows as usize).map(move |index| unsafe { &mut *row(rect, index as u64) })
    }
}
