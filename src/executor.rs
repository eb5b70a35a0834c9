//! The entry point: a device, with its pools and its driver.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::backend::cuda::{Cuda, discover};
use crate::backend::{Backend, cpu};
use crate::bytes::Bytes;
use crate::device::{Device, DeviceInfo, Space};
use crate::device_buffer::DeviceBuffer;
use crate::element::Element;
use crate::error::{Error, Failed, Result};
use crate::kernel::Kernel;
use crate::pending::Pending;
use crate::plan::Plan;
use crate::program::{Bindings, Program};
use crate::runtime::Runtime;
use crate::stream::Stream;

/// A device on which programs and streams run. Clones share it.
///
/// It may be dropped at any time. Work in flight goes on to its end, and the device's memory is
/// released after the last program, frame, buffer and stream has gone.
#[derive(Clone)]
pub struct Executor(pub(crate) Arc<Runtime>);

/// Counts since an executor was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Segments of runs that were submitted op by op. A graph with no host task, gate or checkpoint
    /// is one segment.
    pub on_streams: u64,
    /// Segments of runs that were replayed as a CUDA Graph.
    pub replayed: u64,
    /// Device and pinned allocations that the pools could not serve.
    pub allocations: u64,
    /// Device memory in use now.
    pub device: Bytes,
    /// Pinned memory in use now.
    pub pinned: Bytes,
    /// Memory that the pools keep for reuse, until [`Executor::trim`].
    pub spare: Bytes,
}

impl Executor {
    /// Opens the device that `OVERLANE_DEVICE` names, or else [`Device::Auto`].
    /// [`device`](Self::device) says which it is.
    pub fn new() -> Result<Self> {
        let chosen = std::env::var_os("OVERLANE_DEVICE").filter(|name| !name.is_empty());
        let device = chosen.map_or(Ok(Device::Auto), |name| name.to_string_lossy().parse());
        Self::open(device.map_err(|error| Error::invalid(format!("OVERLANE_DEVICE: {error}")))?)
    }

    /// Opens this device, whatever the environment says. A GPU's first opening in a process blocks
    /// for some tenths of a second.
    pub fn open(device: Device) -> Result<Self> {
        let backend = match device {
            Device::Cpu => cpu::open(),
            Device::Auto if discover::count()? == 0 => cpu::open(),
            Device::Auto | Device::AnyCuda => Cuda::open(discover::roomiest()?)?,
            Device::Cuda(index) => Cuda::open(index)?,
        };
        tracing::info!(device = %backend.info(), "opened");
        Ok(Self::on(backend))
    }

    pub(crate) fn on(backend: Arc<dyn Backend>) -> Self {
        Self(Runtime::new(backend))
    }

    /// The device and its properties.
    pub fn device(&self) -> &DeviceInfo {
        self.0.backend().info()
    }

    /// The device's free memory, as its driver reports it.
    pub fn free_memory(&self) -> Result<Bytes> {
        let free = self.0.driver.noting(self.0.backend().free_bytes(Space::Device))?;
        Ok(Bytes(free.unwrap_or(0)))
    }

    /// Compiles a plan's kernels, checks their arguments and allocates its arenas. Nothing runs.
    pub fn load(&self, plan: Plan) -> Pending<Program> {
        self.load_with(plan, Bindings::new())
    }

    /// As [`load`](Self::load), with lasting buffers bound to slots for every run.
    pub fn load_with(&self, plan: Plan, bindings: Bindings) -> Pending<Program> {
        let span = tracing::info_span!("load", graph = plan.0.shape.name());
        Pending::new(
            span.in_scope(|| self.0.blocking(|runtime| Program::load(runtime, plan, bindings))),
        )
    }

    /// Compiles and loads a kernel now, which spares its first use the wait.
    pub fn prepare(&self, kernel: &Kernel) -> Pending<()> {
        let kernel = kernel.clone();
        Pending::new(self.0.blocking(move |runtime| {
            runtime.driver.admit().and_then(|()| runtime.backend().prepare(&kernel))
        }))
    }

    /// A lasting buffer of `len` elements, all zero.
    pub fn zeros<T: Element>(&self, name: &str, len: usize) -> Pending<DeviceBuffer<T>> {
        DeviceBuffer::zeros(&self.0, name, len)
    }

    /// A lasting buffer that holds `data`.
    pub fn upload<T: Element>(
        &self,
        name: &str,
        data: Vec<T>,
    ) -> Pending<DeviceBuffer<T>, Failed<Vec<T>>> {
        DeviceBuffer::from_vec(&self.0, name, data)
    }

    /// Leases a stream of the pool, to use without a graph. Up to 1,024 can be held at once, and
    /// runs never wait for them.
    #[track_caller]
    pub fn stream(&self) -> Result<Stream> {
        Stream::lease(&self.0)
    }

    /// Resolves when every run, copy and launch that was started before this call has ended. It
    /// fails only if the device has.
    pub fn idle(&self) -> Pending<()> {
        let (ended, driver) = (self.0.driver.epochs.end(), self.0.driver.clone());
        Pending::new(async move {
            _ = ended.await;
            driver.check()
        })
    }

    /// Reports a device fault, without waiting for anything.
    pub fn check(&self) -> Result<()> {
        self.0.driver.check()
    }

    /// Frees the memory that the pools keep for reuse. The driver makes this wait for all running
    /// kernels, and holds up launches meanwhile.
    pub fn trim(&self) -> Pending<()> {
        Pending::new(self.0.blocking(|runtime| runtime.memory.trim()))
    }

    /// Refuses new work, on every clone, and cancels runs at shut gates. Resolves when the rest has
    /// ended and the pools are empty.
    pub fn shutdown(&self) -> Pending<()> {
        self.0.driver.close();
        let idle = self.idle();
        Pending::new(self.0.blocking(|runtime| idle.wait().and_then(|()| runtime.memory.trim())))
    }

    /// What it has done and what it holds.
    pub fn stats(&self) -> Stats {
        let [device, pinned] =
            [Space::Device, Space::Pinned].map(|space| self.0.memory.counts(space));
        Stats {
            on_streams: self.0.on_streams.load(Relaxed),
            replayed: self.0.replayed.load(Relaxed),
            allocations: device.allocations + pinned.allocations,
            device: Bytes(device.live),
            pinned: Bytes(pinned.live),
            spare: Bytes(device.spare + pinned.spare),
        }
    }
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executor({})", self.device())
    }
}
