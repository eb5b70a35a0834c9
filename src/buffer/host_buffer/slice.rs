//! The host's access to the elements of a host buffer or a tensor.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use crate::base::element::Element;
use crate::runtime::lasting::HostBorrow;

/// Elements on the host, to read. Work that would write them is refused until this is dropped.
pub struct HostSlice<T>(HostBorrow, PhantomData<T>);

/// Elements on the host, to write. All other use of them is refused until this is dropped.
pub struct HostSliceMut<T>(HostSlice<T>);

impl<T: Element> HostSlice<T> {
    /// # Safety
    /// `borrow` is of pinned memory with elements of type `T`.
    pub(super) unsafe fn new(borrow: HostBorrow) -> Self {
        Self(borrow, PhantomData)
    }
}

impl<T: Element> HostSliceMut<T> {
    /// # Safety
    /// `borrow` was made in a mode that writes, and is of pinned memory with elements of type `T`.
    pub(super) unsafe fn new(borrow: HostBorrow) -> Self {
        borrow.note_write();
        Self(HostSlice(borrow, PhantomData))
    }
}

impl<T: Element> Deref for HostSlice<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `new` was promised pinned `T`s, which the borrow keeps allocated. The borrow
        // began after the last writer had ended, and new writers are refused while it lives.
        unsafe { &*self.0.elements() }
    }
}

impl<T: Element> Deref for HostSliceMut<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T: Element> DerefMut for HostSliceMut<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: `new` was promised a mutable borrow of pinned `T`s. It began after all work on
        // them had ended, and every other use is refused while it lives.
        unsafe { &mut *self.0.0.elements() }
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for HostSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for HostSliceMut<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
