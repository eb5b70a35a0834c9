//! Device memory that outlives runs.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use super::arg::StreamAccess;
use crate::base::device::Space;
use crate::base::element::{Element, ElementType};
use crate::base::error::{Failed, Result};
use crate::base::host_data::HostData;
use crate::base::pending::Pending;
use crate::graph::{Extent, Window};
use crate::kernel::Mode;
use crate::runtime::Runtime;
use crate::runtime::enqueue::destination::Destination;
use crate::runtime::enqueue::poisoned::poisoned;
use crate::runtime::enqueue::transfer;
use crate::runtime::lasting::{BufferRange, Claim, HasRange, LastingBuffer, request};

/// Device memory for weights, state and results that stay on the device. Clones name the same
/// memory, which goes back to the pool once the last clone and the last work on it have gone.
///
/// Runs, copies and launches that conflict on some of its bytes happen in the order of their calls. If one
/// fails or is cancelled, the bytes that it had started to write are poisoned: work that needs them
/// fails, until they have been overwritten.
///
/// # Errors
/// Any call that starts work can fail with [`DeviceFault`](crate::ErrorKind::DeviceFault),
/// [`ShutDown`](crate::ErrorKind::ShutDown) or [`Forked`](crate::ErrorKind::Forked), and with
/// [`OutOfRange`](crate::ErrorKind::OutOfRange) if the buffer is a [`range`](Self::range) that
/// reaches past the end.
pub struct DeviceBuffer<T> {
    pub(crate) whole: BufferRange,
    window: Window,
    element: PhantomData<fn() -> T>,
}

impl<T: Element> DeviceBuffer<T> {
    pub(crate) fn new(whole: BufferRange) -> Self {
        let window = Window::whole(Extent::fixed(whole.rect.bytes / size_of::<T>() as u64));
        Self { whole, window, element: PhantomData }
    }

    pub(crate) fn zeros(runtime: &Arc<Runtime>, name: &str, len: usize) -> Pending<Self> {
        let name = name.into();
        let request = request::<T>(&name, Space::Device, len);
        let allocated = runtime.allocating(request, |runtime, alloc| {
            let buffer = Self::new(BufferRange::new(runtime, name, alloc?, None));
            let submission = transfer::zero(&buffer.whole)?;
            Ok((buffer, submission))
        });
        Pending::new(async {
            let (buffer, submission) = allocated.await?;
            submission.ended().await.map(|()| buffer)
        })
    }

    pub(crate) fn unwritten(runtime: &Arc<Runtime>, name: &str, len: usize) -> Pending<Self> {
        let name = name.into();
        let request = runtime.reactor.ensure_open().and(request::<T>(&name, Space::Device, len));
        let wrap = |runtime: &_, alloc| {
            Self::new(BufferRange::new(runtime, name, alloc, None).unwritten())
        };
        match request.as_ref().ok().and_then(|request| runtime.memory.reuse(request)) {
            Some(alloc) => Pending::ready(Ok(wrap(runtime, alloc))),
            None => Pending::new(
                runtime.allocating(request, |runtime, alloc| Ok(wrap(runtime, alloc?))),
            ),
        }
    }

    pub(crate) fn from_data<D: HostData<T>>(
        runtime: &Arc<Runtime>,
        name: &str,
        data: D,
    ) -> Pending<Self, Failed<D>> {
        let (name, len) = (name.into(), data.raw_bytes().len() / size_of::<T>().max(1));
        let request = request::<T>(&name, Space::Device, len);
        let started = runtime.allocating(request, |runtime, alloc| {
            Ok(match alloc.map(|alloc| Self::new(BufferRange::new(runtime, name, alloc, None))) {
                Ok(buffer) => Ok((buffer.upload_from(data), buffer)),
                Err(error) => Err(Failed::new(error, Some(data))),
            })
        });
        Pending::new(async {
            let (upload, buffer) = started.await.map_err(|error| Failed::new(error, None))??;
            upload.await.map(|_| buffer)
        })
    }

    /// The name that errors and the tracker know it by.
    pub fn name(&self) -> &str {
        &self.whole.memory.name
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.window.len() as usize
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A range of the same memory. Work on it waits only for other work on the same bytes. A range
    /// that reaches past the end is refused where it is used.
    pub fn range(&self, range: impl RangeBounds<usize>) -> Self {
        Self { window: self.window.range(range), ..self.clone() }
    }

    /// Overwrites the buffer with `data`, which has as many elements, and gives `data` back.
    ///
    /// # Errors
    /// [`ShapeMismatch`](crate::ErrorKind::ShapeMismatch) if the lengths differ,
    /// [`OverBudget`](crate::ErrorKind::OverBudget) or
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if there is no pinned memory to stage
    /// through, and [`Stale`](crate::ErrorKind::Stale) for a part of a tensor's stale side. `data`
    /// comes back with the error.
    pub fn upload(&self, data: Vec<T>) -> Pending<Vec<T>, Failed<Vec<T>>> {
        self.upload_from(data)
    }

    /// As [`upload`](Self::upload), from any [ordinary memory](HostData), such as a mapped file.
    ///
    /// # Errors
    /// As for `upload`.
    pub fn upload_from<D: HostData<T>>(&self, data: D) -> Pending<D, Failed<D>> {
        transfer::upload(
            Destination::pool(&self.whole.memory.runtime),
            data,
            self.claim(Mode::Write),
        )
    }

    /// Its contents after all work on it that was started before this call.
    ///
    /// # Errors
    /// [`Poisoned`](crate::ErrorKind::Poisoned) if any element is poisoned,
    /// [`Stale`](crate::ErrorKind::Stale) for a tensor's stale side, and
    /// [`OverBudget`](crate::ErrorKind::OverBudget) or
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if there is no host memory for the copy.
    pub fn download(&self) -> Pending<Vec<T>> {
        transfer::download(Destination::pool(&self.whole.memory.runtime), self.claim(Mode::Read))
    }

    /// The ranges of its elements that are poisoned, after all work that was started before this call.
    ///
    /// # Errors
    /// [`Stale`](crate::ErrorKind::Stale) for a tensor's stale side.
    pub fn poisoned(&self) -> Pending<Vec<Range<usize>>> {
        poisoned::<T>(self.buffer_range())
    }

    /// As [`download`](Self::download), but poisoned elements come as they are, and stay poisoned.
    ///
    /// # Errors
    /// As for `download`, except for poison.
    pub fn download_poisoned(&self) -> Pending<Vec<T>> {
        let claimed = self.claim(Mode::Read).map(Claim::tolerating_poison);
        transfer::download(Destination::pool(&self.whole.memory.runtime), claimed)
    }

    /// As an argument that a launch on a stream only reads.
    pub fn read(&self) -> StreamAccess {
        self.access(Mode::Read)
    }

    /// As an argument that a launch on a stream overwrites, all of it, and does not read first.
    pub fn write(&self) -> StreamAccess {
        self.access(Mode::Write)
    }

    /// As an argument that a launch on a stream reads and writes, or writes only in part.
    pub fn update(&self) -> StreamAccess {
        self.access(Mode::Update)
    }

    fn access(&self, mode: Mode) -> StreamAccess {
        StreamAccess { claimed: self.claim(mode), mode, element: ElementType::of::<T>() }
    }

    /// A claim on the bytes of this range. Fails if the range reaches past the end.
    pub(crate) fn claim(&self, mode: Mode) -> Result<Claim> {
        self.buffer_range().map(|range| range.claim(mode))
    }
}

impl<T: Element> LastingBuffer<T> for DeviceBuffer<T> {}

impl<T: Element> HasRange for DeviceBuffer<T> {
    type Element = T;

    fn buffer_range(&self) -> Result<BufferRange> {
        if let Some(error) = self.window.error {
            return Err(error.explain(self.name()).into());
        }
        let mut rect = self.window.rect(size_of::<T>() as u64);
        rect.start += self.whole.rect.start;
        Ok(BufferRange {
            rect,
            is_whole: rect.bytes == self.whole.rect.bytes,
            ..self.whole.clone()
        })
    }
}

impl<T> Clone for DeviceBuffer<T> {
    fn clone(&self) -> Self {
        Self { whole: self.whole.clone(), window: self.window, element: PhantomData }
    }
}

impl<T> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBuffer")
            .field("name", &self.whole.memory.name)
            .field("len", &self.window.len())
            .finish()
    }
}
