//! Ordinary memory that moves into a call and comes back.

use std::ops::{Deref, DerefMut};

use super::element::Element;

/// Owned memory that holds elements of `T`: a `Vec<T>`, a `Box<[T]>`, an `Arc<[T]>`, or anything else
/// that derefs to `[T]`. For bytes that are to be read as elements, see [`RawBytes`].
pub trait HostData<T>: Send + 'static {
    /// The elements' bytes.
    fn raw_bytes(&self) -> &[u8];
}

/// [`HostData`] that can be written to.
pub trait HostDataMut<T>: HostData<T> {
    /// The elements' bytes.
    fn raw_bytes_mut(&mut self) -> &mut [u8];
}

/// Bytes, such as a `Bytes` or a mapped file, that stand for elements of any type, in the machine's byte
/// order. They need no alignment.
#[derive(Clone, Debug)]
pub struct RawBytes<D>(pub D);

impl<T: Element, D: Deref<Target = [T]> + Send + 'static> HostData<T> for D {
    fn raw_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

impl<T: Element, D: DerefMut<Target = [T]> + Send + 'static> HostDataMut<T> for D {
    fn raw_bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(self)
    }
}

impl<T: Element, D: Deref<Target = [u8]> + Send + 'static> HostData<T> for RawBytes<D> {
    fn raw_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl<T: Element, D: DerefMut<Target = [u8]> + Send + 'static> HostDataMut<T> for RawBytes<D> {
    fn raw_bytes_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

/// Says how many elements of `size` bytes these bytes are, for an error.
pub(crate) fn describe(bytes: usize, size: usize) -> String {
    match bytes.checked_rem(size) {
        Some(0) => format!("{} elements", bytes / size),
        _ => format!("{bytes} bytes, which are not whole elements of {size}"),
    }
}
