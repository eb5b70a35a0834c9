//! Pinned host memory that outlives runs.

mod size;
mod slice;

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use crate::base::lock::{Mutex, rank};
pub use slice::{HostSlice, HostSliceMut};

use crate::base::byte_rect::ByteRect;
use crate::base::device::Space;
use crate::base::element::{Element, Number};
use crate::base::error::{ErrorKind, Result};
use crate::base::pending::Pending;
use crate::kernel::Mode;
use crate::runtime::Runtime;
use crate::runtime::enqueue::destination::Destination;
use crate::runtime::enqueue::poisoned::poisoned;
use crate::runtime::enqueue::transfer;
use crate::runtime::lasting::{BufferRange, HasRange, LastingBuffer, Newer, SidesAfter, request};

/// Pinned host memory that can grow, and that the device copies to and from directly. Clones name
/// the same buffer, whose memory goes back to the pool once the last clone and the last work on it
/// have gone.
///
/// Copies and runs that conflict on it happen in the order of their calls, and poison it as they
/// do a [`DeviceBuffer`](crate::DeviceBuffer). The host never races with them: whichever of a slice
/// and conflicting work comes second is refused with [`ErrorKind::InUse`].
///
/// ```
/// # let gpu = overlane::Executor::open(overlane::Device::Cpu)?;
/// let host = gpu.host_buffer::<f32>("samples", 0).wait()?;
/// host.set(&[1.0, 2.0, 3.0]).wait()?;
/// let device = gpu.zeros::<f32>("on device", 3).wait()?;
/// host.copy_to(&device).wait()?;
/// host.as_mut_slice()?.fill(0.0);
/// host.copy_first_from(&device, 2).wait()?;
/// assert_eq!(*host.as_slice()?, [1.0, 2.0, 0.0]);
/// # Ok::<(), overlane::Error>(())
/// ```
///
/// # Errors
/// Any call that starts work can fail with [`DeviceFault`](crate::ErrorKind::DeviceFault),
/// [`ShutDown`](crate::ErrorKind::ShutDown) or [`Forked`](crate::ErrorKind::Forked).
#[derive(Clone)]
pub struct HostBuffer<T> {
    name: Arc<str>,
    /// The range is the buffer's length, and the memory behind it is the capacity.
    range: Arc<Mutex<BufferRange, { rank::HOST_BUFFER }>>,
    element: PhantomData<fn() -> T>,
}

impl<T: Element> HostBuffer<T> {
    pub(crate) fn zeros(
        runtime: &Arc<Runtime>,
        name: &str,
        len: usize,
        newer: Option<Newer>,
    ) -> Pending<Self> {
        let name = Arc::from(name);
        Pending::new(runtime.allocating(
            request::<T>(&name, Space::Pinned, len),
            |runtime, alloc| {
                let alloc = alloc?;
                // SAFETY: the allocation is pinned and has just come from the pool, so nothing else
                // uses it.
                unsafe { &mut *alloc.host_bytes() }.fill(0);
                let range =
                    Arc::new(Mutex::new(BufferRange::new(runtime, name.clone(), alloc, newer)));
                Ok(Self { name, range, element: PhantomData })
            },
        ))
    }

    pub(crate) fn whole(&self) -> BufferRange {
        self.range.lock().clone()
    }

    /// The name that errors and the tracker know it by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.range.lock().rect.bytes as usize / size_of::<T>()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many elements it can hold without new memory.
    pub fn capacity(&self) -> usize {
        self.range.lock().memory.bytes as usize / size_of::<T>()
    }

    /// Borrows the elements, to read.
    ///
    /// # Errors
    /// [`InUse`](crate::ErrorKind::InUse) while work in flight or a mutable slice writes them, and
    /// [`Poisoned`](crate::ErrorKind::Poisoned) if any is poisoned.
    pub fn as_slice(&self) -> Result<HostSlice<T>> {
        let borrow = self.whole().borrow_on_host(Mode::Read)?;
        // SAFETY: a host buffer's memory is pinned, and holds `T`s.
        Ok(unsafe { HostSlice::new(borrow) })
    }

    /// The ranges of its elements that are poisoned, after all work that was started before this call.
    ///
    /// # Errors
    /// [`InUse`](crate::ErrorKind::InUse) while a mutable slice exists.
    pub fn poisoned(&self) -> Pending<Vec<Range<usize>>> {
        poisoned::<T>(self.buffer_range())
    }

    /// As [`as_slice`](Self::as_slice), but poisoned elements come as they are, and stay poisoned.
    ///
    /// # Errors
    /// [`InUse`](crate::ErrorKind::InUse) while work in flight or a mutable slice writes them.
    pub fn as_poisoned_slice(&self) -> Result<HostSlice<T>> {
        let range = self.whole();
        let claim = range.claim(Mode::Read).tolerating_poison();
        let borrow = range.borrow_with_claim(&claim)?;
        // SAFETY: a host buffer's memory is pinned, and any bytes are valid `T`s, poisoned or not.
        Ok(unsafe { HostSlice::new(borrow) })
    }

    /// Borrows the elements, to write to.
    ///
    /// # Errors
    /// [`InUse`](crate::ErrorKind::InUse) while work in flight or another slice uses them, and
    /// [`Poisoned`](crate::ErrorKind::Poisoned) if any is poisoned.
    pub fn as_mut_slice(&self) -> Result<HostSliceMut<T>> {
        let borrow = self.whole().borrow_on_host(Mode::Update)?;
        // SAFETY: `Update` writes, and a host buffer's memory is pinned and holds `T`s.
        Ok(unsafe { HostSliceMut::new(borrow) })
    }

    /// Replaces all elements, stale or poisoned as they may be. `data` has as many.
    pub(super) fn overwrite(&self, data: &[T]) -> Result<()> {
        let borrow = self.whole().borrow_on_host(Mode::Write)?;
        // SAFETY: `Write` writes, and a host buffer's memory is pinned and holds `T`s.
        unsafe { HostSliceMut::new(borrow) }.copy_from_slice(data);
        Ok(())
    }

    /// The address of its first element.
    ///
    /// # Safety
    /// The pointer must not be used after the buffer has grown or been freed, nor in conflict with
    /// a slice or with work in flight.
    pub unsafe fn raw(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.range.lock().rect.start as usize)
    }

    /// Resolves when all work on it that was started before this call has ended. It fails only if
    /// the device has.
    pub fn idle(&self) -> Pending<()> {
        let memory = self.whole().memory;
        Pending::new(Destination::pool(&memory.runtime).mark(&memory.last_submissions()).ended())
    }

    /// Overwrites `to`, which is on the device and has as many elements.
    ///
    /// # Errors
    /// [`ShapeMismatch`](crate::ErrorKind::ShapeMismatch) if the lengths differ,
    /// [`WrongSpace`](crate::ErrorKind::WrongSpace) or
    /// [`NotOnDevice`](crate::ErrorKind::NotOnDevice) if the other buffer is not on the device, and
    /// [`Foreign`](crate::ErrorKind::Foreign) if it is another executor's.
    /// [`InUse`](crate::ErrorKind::InUse) if a slice conflicts with the copy, and
    /// [`Poisoned`](crate::ErrorKind::Poisoned) or [`Stale`](crate::ErrorKind::Stale) if the source
    /// is.
    pub fn copy_to(&self, to: &impl LastingBuffer<T>) -> Pending<()> {
        self.copy(to, Mode::Write, None)
    }

    /// Overwrites this buffer with `from`, which is on the device and has as many elements.
    ///
    /// # Errors
    /// As for [`copy_to`](Self::copy_to).
    pub fn copy_from(&self, from: &impl LastingBuffer<T>) -> Pending<()> {
        self.copy(from, Mode::Read, None)
    }

    /// As [`copy_to`](Self::copy_to), for the first `len` elements of both.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::ErrorKind::OutOfRange) if either has fewer than `len` elements, and
    /// otherwise as for `copy_to`.
    pub fn copy_first_to(&self, to: &impl LastingBuffer<T>, len: usize) -> Pending<()> {
        self.copy(to, Mode::Write, Some(len))
    }

    /// As [`copy_from`](Self::copy_from), for the first `len` elements of both.
    ///
    /// # Errors
    /// As for [`copy_first_to`](Self::copy_first_to).
    pub fn copy_first_from(&self, from: &impl LastingBuffer<T>, len: usize) -> Pending<()> {
        self.copy(from, Mode::Read, Some(len))
    }

    /// `mode` is what the copy does to `device`.
    fn copy(
        &self,
        device: &dyn HasRange<Element = T>,
        mode: Mode,
        len: Option<usize>,
    ) -> Pending<()> {
        let submission = device.buffer_range().and_then(|device| {
            if device.memory.space != Space::Device {
                let buffer = device.memory.name.to_string();
                return Err(ErrorKind::WrongSpace { buffer, needed: Space::Device }.into());
            }
            let (host, device) = (first::<T>(self.whole(), len)?, first::<T>(device, len)?);
            let (from, to) = if mode.writes() { (host, device) } else { (device, host) };
            transfer::direct::<T>(&from, &to, SidesAfter::WrittenIsNewer)
        });
        Pending::new(async { submission?.ended().await })
    }
}

impl<T: Number> HostBuffer<T> {
    /// Its elements, each converted as by `as`.
    ///
    /// # Errors
    /// As for [`as_slice`](Self::as_slice).
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        self.converted()
    }

    /// Its elements, each converted as by `as`.
    ///
    /// # Errors
    /// As for [`as_slice`](Self::as_slice).
    pub fn to_f64(&self) -> Result<Vec<f64>> {
        self.converted()
    }

    fn converted<U: Number>(&self) -> Result<Vec<U>> {
        Ok(self.as_slice()?.iter().map(|element| U::narrow(element.widen())).collect())
    }
}

/// The first `len` elements, or all.
fn first<T>(range: BufferRange, len: Option<usize>) -> Result<BufferRange> {
    let all = range.rect.bytes / size_of::<T>() as u64;
    let end = len.map_or(all, |len| len as u64);
    if end > all {
        let buffer = range.memory.name.to_string();
        return Err(ErrorKind::OutOfRange { buffer, start: 0, end, len: all }.into());
    }
    let rect = ByteRect::line(range.rect.start, end * size_of::<T>() as u64);
    Ok(BufferRange { rect, is_whole: range.is_whole && end == all, ..range })
}

impl<T: Element> LastingBuffer<T> for HostBuffer<T> {}

impl<T: Element> HasRange for HostBuffer<T> {
    type Element = T;

    fn buffer_range(&self) -> Result<BufferRange> {
        Ok(self.whole())
    }
}

impl<T: Element> fmt::Debug for HostBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostBuffer")
            .field("name", &self.name)
            .field("len", &self.len())
            .field("capacity", &self.capacity())
            .finish()
    }
}
