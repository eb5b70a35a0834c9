//! Shaped elements with a host side and a device side, of which the newer is known.

use std::fmt::{self, Write};
use std::sync::{Arc, OnceLock};

use crate::base::lock::{Mutex, rank};

use crate::base::device::Space;
use crate::base::element::Element;
use crate::base::error::{ErrorKind, Result};
use crate::base::pending::{Pending, block_on};
use crate::base::tensor_shape::TensorShape;
use crate::buffer::device_buffer::DeviceBuffer;
use crate::buffer::host_buffer::{HostBuffer, HostSlice, HostSliceMut};
use crate::kernel::Mode;
use crate::ops::Float;
use crate::ops::nn::TensorDescriptor;
use crate::runtime::Runtime;
use crate::runtime::enqueue::destination::Destination;
use crate::runtime::enqueue::transfer;
use crate::runtime::lasting::{
    BufferRange, HasRange, LastingBuffer, Newer, Side, SidesAfter, request,
};

const MAX_PRINTED: usize = 4096;

/// Elements with a shape, in pinned host memory and, once that is asked for, on the device too.
/// Clones name the same tensor.
///
/// A write to one side makes the other stale, whether the host, a copy, a launch or a run does it.
/// Whatever needs the contents of a stale side is refused with [`ErrorKind::Stale`]; nothing is
/// copied unasked. Otherwise the host side behaves as a [`HostBuffer`], and the device side as a
/// [`DeviceBuffer`].
///
/// ```
/// use overlane::{Bindings, Graph, TensorShape, ops};
///
/// # let gpu = overlane::Executor::open(overlane::Device::Cpu)?;
/// let tensor = gpu.tensor::<f32>("x", TensorShape::batch(2, 2)).wait()?;
/// tensor.set(&[1.0, 2.0, 3.0, 4.0])?;
/// tensor.upload().wait()?;
///
/// let mut graph = Graph::new();
/// let x = graph.slot::<f32>("x", 4);
/// graph.add(ops::scale(x, 2.0))?;
/// let program = gpu.load_with(graph.plan()?, Bindings::new().bind(x, &tensor)).wait()?;
/// program.run(program.frame().wait()?).wait()?;
///
/// assert!(tensor.as_slice().is_err(), "the device side is newer");
/// tensor.download().wait()?;
/// assert_eq!(*tensor.as_slice()?, [2.0, 4.0, 6.0, 8.0]);
/// # Ok::<(), overlane::Error>(())
/// ```
///
/// # Errors
/// Any call that starts work can fail with [`DeviceFault`](crate::ErrorKind::DeviceFault),
/// [`ShutDown`](crate::ErrorKind::ShutDown) or [`Forked`](crate::ErrorKind::Forked).
#[derive(Clone)]
pub struct Tensor<T>(Arc<Shared<T>>);

struct Shared<T> {
    runtime: Arc<Runtime>,
    shape: TensorShape,
    host: HostBuffer<T>,
    /// While this is `None`, the host side is the newer.
    device: Mutex<Option<BufferRange>, { rank::TENSOR }>,
    newer: Newer,
    gradient: OnceLock<Tensor<T>>,
}

impl<T: Element> Tensor<T> {
    pub(crate) fn zeros(runtime: &Arc<Runtime>, name: &str, shape: TensorShape) -> Pending<Self> {
        let (runtime, newer) = (runtime.clone(), Arc::new(Mutex::new(Some(Side::Host))));
        let host = HostBuffer::zeros(&runtime, name, shape.len(), Some(newer.clone()));
        Pending::new(async move {
            let (host, device, gradient) = (host.await?, Mutex::new(None), OnceLock::new());
            Ok(Self(Arc::new(Shared { runtime, shape, host, device, newer, gradient })))
        })
    }

    /// The name that errors and the tracker know it by.
    pub fn name(&self) -> &str {
        self.0.host.name()
    }

    /// Its dimensions and layout.
    pub fn shape(&self) -> TensorShape {
        self.0.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.shape.len()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.0.shape.is_empty()
    }

    /// Its gradient plane, if it has one: a tensor of the same shape, with two sides of its own.
    pub fn gradient(&self) -> Option<&Self> {
        self.0.gradient.get()
    }

    /// Gives it a gradient plane of zeros, unless it has one, and resolves to that plane.
    ///
    /// # Errors
    /// [`OverBudget`](crate::ErrorKind::OverBudget) or
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if there is no pinned memory for the plane.
    pub fn add_gradient(&self) -> Pending<Self> {
        if let Some(gradient) = self.gradient() {
            return Pending::ready(Ok(gradient.clone()));
        }
        let (this, name) = (self.clone(), format!("gradient of {}", self.name()));
        let zeros = Self::zeros(&self.0.runtime, &name, self.shape());
        Pending::new(async move {
            let zeros = zeros.await?;
            Ok(this.0.gradient.get_or_init(|| zeros).clone())
        })
    }

    /// The side that is newer once all work so far has ended, or `None` if they are equal.
    pub fn newer(&self) -> Option<Side> {
        *self.0.newer.lock()
    }

    /// Declares a side the newer: after writing it through [`raw`](Self::raw), or to discard what
    /// the other holds.
    ///
    /// # Errors
    /// [`NotOnDevice`](crate::ErrorKind::NotOnDevice) if that side has not been allocated.
    pub fn mark_newer(&self, side: Side) -> Result<()> {
        let _exists = self.side(side)?;
        let _order = self.0.runtime.order.lock();
        *self.0.newer.lock() = Some(side);
        Ok(())
    }

    /// The elements of the host side, in the order of its layout.
    ///
    /// # Errors
    /// [`Stale`](crate::ErrorKind::Stale) if the device side is newer, and otherwise as for
    /// [`HostBuffer::as_slice`].
    pub fn as_slice(&self) -> Result<HostSlice<T>> {
        self.0.host.as_slice()
    }

    /// The elements of the host side, to write to. That side becomes the newer.
    ///
    /// # Errors
    /// [`Stale`](crate::ErrorKind::Stale) if the device side is newer, and otherwise as for
    /// [`HostBuffer::as_mut_slice`].
    pub fn as_mut_slice(&self) -> Result<HostSliceMut<T>> {
        self.0.host.as_mut_slice()
    }

    /// Overwrites the host side with `data`, even if that side is stale or poisoned.
    ///
    /// # Errors
    /// [`ShapeMismatch`](crate::ErrorKind::ShapeMismatch) if the lengths differ, and
    /// [`InUse`](crate::ErrorKind::InUse) while work in flight or a slice uses the host side.
    pub fn set(&self, data: &[T]) -> Result<()> {
        transfer::ensure_same_len(data.len(), self.len())?;
        self.0.host.overwrite(data)
    }

    /// Whether the device side has been allocated.
    pub fn is_on_device(&self) -> bool {
        self.0.device.lock().is_some()
    }

    /// Allocates the device side, unless it exists. It starts out as zeros, and stale.
    ///
    /// # Errors
    /// [`OverBudget`](crate::ErrorKind::OverBudget) or
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the device has no room.
    pub fn allocate(&self) -> Pending<()> {
        if self.is_on_device() {
            return Pending::ready(Ok(()));
        }
        Pending::new(self.allocate_then(|_| Ok(())))
    }

    /// Copies the host side to the device side, which it allocates if need be. Such a first upload
    /// must have resolved before the device side is used.
    ///
    /// # Errors
    /// [`Stale`](crate::ErrorKind::Stale) if the device side is newer,
    /// [`Poisoned`](crate::ErrorKind::Poisoned) if the host side is, and
    /// [`InUse`](crate::ErrorKind::InUse) while a mutable slice exists. A first upload also fails
    /// as [`allocate`](Self::allocate) does, and with `InUse` while work in flight writes the host
    /// side.
    pub fn upload(&self) -> Pending<()> {
        if let Ok(device) = self.buffer_range() {
            return copy_side::<T>(Ok((self.0.host.whole(), device)));
        }
        // The borrow keeps the elements unchanged until the copy has its place in the order.
        let started = self.0.host.whole().borrow_on_host(Mode::Read).map(|borrow| {
            self.allocate_then(move |device| {
                transfer::direct::<T>(&borrow.range, device, SidesAfter::Equal)
            })
        });
        Pending::new(async { started?.await?.ended().await })
    }

    /// Copies the device side to the host side, after all work that was started before this call.
    ///
    /// # Errors
    /// [`NotOnDevice`](crate::ErrorKind::NotOnDevice) if there is no device side,
    /// [`Stale`](crate::ErrorKind::Stale) or [`Poisoned`](crate::ErrorKind::Poisoned) if that side
    /// is, and [`InUse`](crate::ErrorKind::InUse) while a slice exists.
    pub fn download(&self) -> Pending<()> {
        copy_side::<T>(self.buffer_range().map(|device| (device, self.0.host.whole())))
    }

    /// Gives the device side back to the pool, if it exists.
    ///
    /// # Errors
    /// [`Stale`](crate::ErrorKind::Stale) while the device side is the newer.
    /// [`InUse`](crate::ErrorKind::InUse) while work in flight, a program, a frame or a
    /// [`device`](Self::device) handle holds it.
    pub fn free_device(&self) -> Result<()> {
        let mut device = self.0.device.lock();
        let Some(range) = device.clone() else { return Ok(()) };
        let borrow = range.borrow_on_host(Mode::Write)?;
        borrow.ensure_unshared()?;
        self.0.host.whole().memory.ensure_current()?;
        self.mark_newer(Side::Host)?;
        *device = None;
        // `borrow` is now the memory's last holder, and is dropped after the lock.
        drop(device);
        Ok(())
    }

    /// The device side, for launches on a stream and for ranges. What is written through it makes
    /// the host side stale.
    ///
    /// # Errors
    /// [`NotOnDevice`](crate::ErrorKind::NotOnDevice) if the device side has not been allocated.
    pub fn device(&self) -> Result<DeviceBuffer<T>> {
        self.buffer_range().map(DeviceBuffer::new)
    }

    /// The address of one side.
    ///
    /// # Errors
    /// [`NotOnDevice`](crate::ErrorKind::NotOnDevice) if that side has not been allocated, and
    /// [`Stale`](crate::ErrorKind::Stale) if the other is newer.
    ///
    /// # Safety
    /// The pointer must not be used after that side has been freed, nor in conflict with a slice or
    /// with work in flight. Follow a write with [`mark_newer`](Self::mark_newer).
    pub unsafe fn raw(&self, side: Side) -> Result<*mut T> {
        let range = self.side(side)?;
        range.memory.ensure_current()?;
        Ok(std::ptr::with_exposed_provenance_mut(range.rect.start as usize))
    }

    /// Resolves when all work on either side that was started before this call has ended. It fails
    /// only if the device has.
    pub fn idle(&self) -> Pending<()> {
        let sides = [Some(self.0.host.whole()), self.0.device.lock().clone()];
        let submissions: Vec<_> =
            sides.iter().flatten().flat_map(|it| it.memory.last_submissions()).collect();
        Pending::new(Destination::pool(&self.0.runtime).mark(&submissions).ended())
    }

    /// The device side as text, a line for each row of the fastest axis, up to 4,096 elements. The
    /// host side stays as it is.
    ///
    /// # Errors
    /// [`NotOnDevice`](crate::ErrorKind::NotOnDevice) if there is no device side, and otherwise as
    /// for [`DeviceBuffer::download`].
    pub fn format_device(&self) -> Pending<String>
    where
        T: fmt::Debug,
    {
        let (shape, shown) = (self.shape(), self.len().min(MAX_PRINTED));
        let download = self.device().map(|device| device.range(..shown).download());
        let mut text = format!("`{}` on the device, {shape}", self.name());
        Pending::new(async move {
            let columns = shape.in_memory().pop().unwrap_or(1).max(1);
            download?.await?.chunks(columns).for_each(|row| _ = write!(text, "\n{row:?}"));
            if shown < shape.len() {
                _ = write!(text, "\nand {} more", shape.len() - shown);
            }
            Ok(text)
        })
    }

    fn side(&self, side: Side) -> Result<BufferRange> {
        match side {
            Side::Host => Ok(self.0.host.whole()),
            Side::Device => self.buffer_range(),
        }
    }

    /// Allocates and zeroes the device side, then calls `then` with it on a worker.
    fn allocate_then<R: Send + 'static, F: FnOnce(&BufferRange) -> Result<R> + Send + 'static>(
        &self,
        then: F,
    ) -> impl Future<Output = Result<R>> + use<T, R, F> {
        let (this, name) = (self.clone(), Arc::from(self.name()));
        let request = request::<T>(&name, Space::Device, self.len());
        self.0.runtime.allocating(request, move |runtime, alloc| {
            let new = alloc
                .map(|alloc| BufferRange::new(runtime, name, alloc, Some(this.0.newer.clone())));
            // The memory is published only once it is zeroed. The wait is short, as the stream has
            // no other work.
            let new =
                new.and_then(|range| block_on(transfer::zero(&range)?.ended()).map(|()| range));
            // Another call may have allocated the side meanwhile, and then that one is kept.
            let mut device = this.0.device.lock();
            let range = device.clone().map_or_else(|| new.clone(), Ok)?;
            *device = Some(range.clone());
            drop(device);
            then(&range)
        })
    }
}

/// Copies the first side over the second, which leaves them equal.
fn copy_side<T>(sides: Result<(BufferRange, BufferRange)>) -> Pending<()> {
    let submission =
        sides.and_then(|(from, to)| transfer::direct::<T>(&from, &to, SidesAfter::Equal));
    Pending::new(async { submission?.ended().await })
}

impl<T: Element> LastingBuffer<T> for Tensor<T> {}

impl<T: Element> HasRange for Tensor<T> {
    type Element = T;

    fn buffer_range(&self) -> Result<BufferRange> {
        let absent = || ErrorKind::NotOnDevice { tensor: self.name().to_owned() }.into();
        self.0.device.lock().clone().ok_or_else(absent)
    }
}

impl<T: Element> fmt::Debug for Tensor<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tensor")
            .field("name", &self.name())
            .field("shape", &self.shape())
            .field("is_on_device", &self.is_on_device())
            .field("newer", &self.newer())
            .finish()
    }
}

impl<T: Float> Tensor<T> {
    /// The tensor's shape and element type as a cuDNN descriptor. The first call blocks while cuDNN
    /// loads.
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if cuDNN is missing. It also fails for a
    /// shape that cuDNN cannot describe.
    pub fn descriptor(&self) -> Result<TensorDescriptor> {
        TensorDescriptor::new::<T>(self.shape())
    }
}
