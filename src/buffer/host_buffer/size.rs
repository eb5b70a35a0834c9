//! The calls that change a host buffer's length or capacity.

use std::sync::Arc;

use super::{HostBuffer, HostSliceMut};
use crate::base::byte_rect::ByteRect;
use crate::base::device::Space;
use crate::base::element::Element;
use crate::base::error::Result;
use crate::base::pending::Pending;
use crate::kernel::Mode;
use crate::runtime::lasting::{BufferRange, HostBorrow, request};
use crate::runtime::memory::PoolAlloc;

/// The length and the capacity cannot change while work in flight, a slice, or a program or a frame
/// that it is bound to holds the buffer. A call that fails leaves it as it was.
///
/// Growing past the capacity moves the elements to new memory of just the size asked. Until that
/// call has resolved, the buffer is in use.
impl<T: Element> HostBuffer<T> {
    /// Makes the capacity at least `capacity`.
    ///
    /// # Errors
    /// [`InUse`](crate::ErrorKind::InUse) while anything else holds the buffer,
    /// [`Poisoned`](crate::ErrorKind::Poisoned) if an element is poisoned, and
    /// [`OverBudget`](crate::ErrorKind::OverBudget) or
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if there is no room to grow.
    pub fn reserve(&self, capacity: usize) -> Pending<()> {
        if capacity <= self.capacity() {
            return Pending::ready(Ok(()));
        }
        self.with_borrow(Mode::Update, |borrow| {
            let len = borrow.elements::<T>().len();
            self.grow(borrow, capacity, len, copy_old)
        })
    }

    /// Changes the length. New elements are zero.
    ///
    /// # Errors
    /// As for [`reserve`](Self::reserve).
    pub fn resize(&self, len: usize) -> Pending<()> {
        self.with_borrow(Mode::Update, |borrow| {
            let old = borrow.elements::<T>().len();
            if len > self.capacity() {
                return self.grow(borrow, len, len, copy_old);
            }
            // SAFETY: `Update` writes, and `len` was just compared with the capacity.
            let mut elements = unsafe { self.set_len(borrow, len) }?;
            elements[old.min(len)..].fill(T::zeroed());
            Ok(Pending::ready(Ok(())))
        })
    }

    /// Makes the buffer a copy of `data`, which is read before this returns. That clears any poison.
    ///
    /// # Errors
    /// As for [`reserve`](Self::reserve), except for poison.
    pub fn set(&self, data: &[T]) -> Pending<()> {
        self.with_borrow(Mode::Write, |borrow| {
            if data.len() <= self.capacity() {
                // SAFETY: `Write` writes, and the length was just compared with the capacity.
                unsafe { self.set_len(borrow, data.len()) }?.copy_from_slice(data);
                return Ok(Pending::ready(Ok(())));
            }
            let mut copy = borrow.range.memory.runtime.host_vec(&self.name, data.len())?;
            copy.elements.copy_from_slice(data);
            self.grow(borrow, data.len(), data.len(), move |_, new| copy.copy_to(new))
        })
    }

    /// Gives its memory back to the pool now. It is then empty, and can grow again.
    ///
    /// # Errors
    /// [`InUse`](crate::ErrorKind::InUse) while anything else holds the buffer.
    pub fn free(&self) -> Result<()> {
        let borrow = self.whole().borrow_on_host(Mode::Write)?;
        let runtime = &borrow.range.memory.runtime;
        let nothing = PoolAlloc::empty(&runtime.memory, Space::Pinned);
        self.replace(&borrow, BufferRange::new(runtime, self.name.clone(), nothing, None))
    }

    fn with_borrow(
        &self,
        mode: Mode,
        call: impl FnOnce(HostBorrow) -> Result<Pending<()>>,
    ) -> Pending<()> {
        self.whole()
            .borrow_on_host(mode)
            .and_then(call)
            .unwrap_or_else(|error| Pending::ready(Err(error)))
    }

    /// Swaps in new memory. The check is under the lock, so that nobody can take the old memory
    /// between the check and the swap.
    fn replace(&self, borrow: &HostBorrow, new: BufferRange) -> Result<()> {
        let mut range = self.range.lock();
        borrow.ensure_unshared()?;
        *range = new;
        Ok(())
    }

    /// # Safety
    /// `borrow` is of this buffer, in a mode that writes, and `len` is within the capacity.
    unsafe fn set_len(&self, mut borrow: HostBorrow, len: usize) -> Result<HostSliceMut<T>> {
        let rect = ByteRect::line(borrow.range.rect.start, (len * size_of::<T>()) as u64);
        if rect != borrow.range.rect {
            let mut range = self.range.lock();
            borrow.ensure_unshared()?;
            (range.rect, borrow.range.rect) = (rect, rect);
        }
        // SAFETY: the caller promises a writing borrow of this buffer, whose memory is pinned and
        // holds `T`s, and a `len` that keeps `rect` within it.
        Ok(unsafe { HostSliceMut::new(borrow) })
    }

    /// Moves to a new allocation. `fill` gets the old elements, and the `len` new ones, which are
    /// zero.
    fn grow(
        &self,
        borrow: HostBorrow,
        capacity: usize,
        len: usize,
        fill: impl FnOnce(&[T], &mut [T]) + Send + 'static,
    ) -> Result<Pending<()>> {
        borrow.ensure_unshared()?;
        let (this, runtime) = (self.clone(), Arc::clone(&borrow.range.memory.runtime));
        let request = request::<T>(&self.name, Space::Pinned, capacity);
        Ok(Pending::new(runtime.allocating(request, move |runtime, alloc| {
            let alloc = alloc?;
            // SAFETY: both are pinned. The new allocation has just come from the pool, so nothing
            // else uses it, and `borrow` keeps all work and other slices off the old one.
            let (old, new) = unsafe { (&*borrow.elements(), &mut *alloc.host_bytes()) };
            new.fill(0);
            fill(old, &mut bytemuck::cast_slice_mut(new)[..len]);
            let mut range = BufferRange::new(runtime, this.name.clone(), alloc, None);
            range.rect = ByteRect::line(range.rect.start, (len * size_of::<T>()) as u64);
            this.replace(&borrow, range)
        })))
    }
}

fn copy_old<T: Element>(old: &[T], new: &mut [T]) {
    new[..old.len()].copy_from_slice(old);
}
