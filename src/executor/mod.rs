//! The entry point: a device, with its pools and its reactor.

pub(crate) mod chunks;
pub(crate) mod communicator;
pub mod devices;
pub(crate) mod group;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::backend::cuda::{Cuda, discover};
use crate::backend::{Backend, cpu};
use crate::base::bytes::Bytes;
use crate::base::device::{Device, DeviceInfo, Space};
use crate::base::element::{Element, ElementType};
use crate::base::error::{Error, Failed, Result};
use crate::base::host_data::HostData;
use crate::base::pending::Pending;
use crate::base::tensor_shape::TensorShape;
use crate::buffer::device_buffer::DeviceBuffer;
use crate::buffer::host_buffer::HostBuffer;
use crate::buffer::tensor::Tensor;
use crate::job::{self, Job, Submitted};
use crate::kernel::{Kernel, Module};
use crate::plan::{Plan, PlanOptions};
use crate::profile::ReplayMisses;
use crate::program::Program;
use crate::program::bindings::Bindings;
use crate::runtime::Runtime;
use crate::runtime::measure::Profiler;
use crate::runtime::memory::{Tracker, make_room};
use crate::stream::Stream;

/// A device on which programs and streams run. Clones share it.
///
/// It may be dropped at any time. Work in flight goes on to its end, and the device's memory is
/// released after the last program, frame, buffer and stream has gone.
///
/// # Errors
/// Any call that reaches the device can fail with [`Driver`](crate::ErrorKind::Driver), with
/// [`DeviceFault`](crate::ErrorKind::DeviceFault) after a fault, and with
/// [`Forked`](crate::ErrorKind::Forked) in a forked child. After [`shutdown`](Self::shutdown), new
/// work fails with [`ShutDown`](crate::ErrorKind::ShutDown).
#[derive(Clone)]
pub struct Executor(pub(crate) Arc<Runtime>, Arc<job::Cache>);

/// Counts since an executor was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Segments of runs that were submitted op by op. A graph with no host task, gate or checkpoint
    /// is one segment.
    pub on_streams: u64,
    /// Why those were not replayed.
    pub why_on_streams: ReplayMisses,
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

/// Where a device's memory has gone since an executor was opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// Arenas and lasting buffers, as the tracker has them.
    pub tracked: Bytes,
    /// What the pool holds beyond that: spare allocations, and the padding of those in use.
    pub pooled: Bytes,
    /// The rest of the fall in a GPU's free memory: what its driver takes for modules, streams,
    /// handles, CUDA Graphs and whole pages. Whatever else has used the card meanwhile shows here too.
    pub driver: Bytes,
    /// What the driver reports as free.
    pub free: Bytes,
}

impl Executor {
    /// Opens the device that `OVERLANE_DEVICE` names, or else [`Device::Auto`].
    /// [`device`](Self::device) says which it is.
    ///
    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid) if the variable names no device, and otherwise as for
    /// [`open`](Self::open).
    pub fn new() -> Result<Self> {
        let chosen = std::env::var_os("OVERLANE_DEVICE").filter(|name| !name.is_empty());
        let device = chosen.map_or(Ok(Device::Auto), |name| name.to_string_lossy().parse());
        Self::open(device.map_err(|error| Error::invalid(format!("OVERLANE_DEVICE: {error}")))?)
    }

    /// Opens this device, whatever the environment says. A GPU's first opening in a process blocks
    /// for some tenths of a second.
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if there is no such GPU, or its driver is
    /// missing or too old.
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
        Self(Runtime::new(backend), Arc::default())
    }

    /// The device and its properties.
    pub fn device(&self) -> &DeviceInfo {
        self.0.backend().info()
    }

    /// The default options, with this device's [`card`](PlanOptions::card) if it is a GPU.
    pub fn plan_options(&self) -> PlanOptions {
        PlanOptions::new().card(self.device().card.unwrap_or_default())
    }

    /// The device's free memory, as its driver reports it.
    ///
    /// # Errors
    /// If the driver cannot be asked, as after a device fault.
    pub fn free_memory(&self) -> Result<Bytes> {
        let free = self.0.reactor.stop_on_fault(self.0.backend().free_bytes(Space::Device))?;
        Ok(Bytes(free.unwrap_or(0)))
    }

    /// The tracker of its memory. It does not keep the executor alive.
    pub fn tracker(&self) -> Tracker {
        self.0.memory.tracker.clone()
    }

    /// Its device memory, with what the driver takes set apart. Ask while nothing is being
    /// allocated or freed.
    ///
    /// # Errors
    /// If the driver cannot be asked, as after a device fault.
    pub fn footprint(&self) -> Result<Footprint> {
        let (free, pool) = (self.free_memory()?, self.0.memory.counts(Space::Device));
        let (tracked, held) = (self.tracker().total(Space::Device).bytes, pool.live + pool.spare);
        let driver = self.0.free_at_start.map_or(0, |start| start.saturating_sub(free.0 + held));
        let pooled = Bytes(held.saturating_sub(tracked.0));
        Ok(Footprint { tracked, pooled, driver: Bytes(driver), free })
    }

    /// Its budget for a space, if it has one.
    pub fn budget(&self, space: Space) -> Option<Bytes> {
        self.0.memory.budget(space).map(Bytes)
    }

    /// Bounds all its device or pinned memory from now on, or with `None` lifts the bound. Resolves
    /// when spare memory above the budget has been freed.
    ///
    /// A program counts with what its planned peak adds to the arena that programs share, and a frame or
    /// a lasting buffer with its size. A request that does not fit waits its turn if work in flight is sure to make room for it, and
    /// otherwise fails at once with [`ErrorKind::OverBudget`](crate::ErrorKind::OverBudget).
    /// Dropping a request that waits gives up its turn.
    ///
    /// ```
    /// use overlane::{Bytes, Space};
    ///
    /// # let gpu = overlane::Executor::open(overlane::Device::Cpu)?;
    /// gpu.set_budget(Space::Device, Bytes::new(1 << 20)).wait()?;
    /// let weights = gpu.zeros::<u8>("weights", 1 << 20).wait()?;
    /// let refusal = gpu.zeros::<u8>("more", 1).wait().unwrap_err();
    /// assert!(refusal.to_string().contains("held by `weights` (1.00 MiB)"));
    /// # Ok::<(), overlane::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`OverBudget`](crate::ErrorKind::OverBudget) if more than `budget` is in use or waited for,
    /// and [`Invalid`](crate::ErrorKind::Invalid) for a space other than device or pinned memory.
    pub fn set_budget(&self, space: Space, budget: impl Into<Option<Bytes>>) -> Pending<()> {
        self.1.clear();
        match self.0.memory.set_budget(space, budget.into().map(Bytes::get)) {
            Ok(()) => Pending::new(self.0.blocking(move |runtime| runtime.memory.fit_spare(space))),
            Err(error) => Pending::ready(Err(error)),
        }
    }

    /// Compiles a plan's kernels, checks their arguments and allocates its arenas. Nothing runs.
    /// The CPU back end looks only at twins.
    ///
    /// # Errors
    /// [`Compile`](crate::ErrorKind::Compile) or [`Arguments`](crate::ErrorKind::Arguments) for a
    /// kernel that does not compile or fit its arguments,
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if a library or a twin is missing, and
    /// [`OverBudget`](crate::ErrorKind::OverBudget) or
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the arenas do not fit.
    pub fn load(&self, plan: Plan) -> Pending<Program> {
        self.load_with(plan, Bindings::new())
    }

    /// As [`load`](Self::load), with lasting buffers bound to slots for every run.
    ///
    /// # Errors
    /// As for `load`. Also [`Binding`](crate::ErrorKind::Binding) if a buffer does not suit its
    /// slot, and [`Foreign`](crate::ErrorKind::Foreign) if either belongs elsewhere.
    pub fn load_with(&self, plan: Plan, bindings: Bindings) -> Pending<Program> {
        Program::load(vec![self.0.clone()], plan, bindings)
    }

    /// Runs a graph or a [`Job`] once. It takes its place on lasting buffers now, and nothing has to be
    /// awaited first. A job of a shape that has been seen reuses that plan and its recording.
    ///
    /// Awaiting it gives the errors of planning, loading and running.
    pub fn submit(&self, job: impl Into<Job>) -> Submitted {
        job::submit(&self.0, &self.1, job.into(), None)
    }

    /// Compiles and loads a kernel now, which spares its first use the wait. It stays loaded for as
    /// long as `kernel` or a clone of it lives. Headers on disk are read anew.
    ///
    /// # Errors
    /// [`Compile`](crate::ErrorKind::Compile) if the kernel does not compile or load, and
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if NVRTC or, on the CPU, its twin is missing.
    pub fn prepare(&self, kernel: &Kernel) -> Pending<()> {
        let kernel = kernel.clone();
        Pending::new(self.0.blocking(move |runtime| {
            runtime.reactor.ensure_open()?;
            make_room(runtime.backend())?;
            runtime.backend().prepare(&kernel).map(drop)
        }))
    }

    /// A module's `__device__` or `__constant__` variable of `len` elements, as a lasting buffer. To
    /// order a kernel that uses it, bind it to a slot and give the launch an
    /// [`unpassed`](crate::Access::unpassed) access.
    ///
    /// It keeps its value while the module, a kernel of it, a program with such a kernel or this
    /// buffer lives. The CPU back end never reads the code, so there it starts as zeros.
    ///
    /// # Errors
    /// [`Compile`](crate::ErrorKind::Compile) if the module does not compile or load,
    /// [`Invalid`](crate::ErrorKind::Invalid) if it has no such variable, and
    /// [`ShapeMismatch`](crate::ErrorKind::ShapeMismatch) if that has another size.
    pub fn variable<T: Element>(
        &self,
        module: &Module,
        name: &str,
        len: usize,
    ) -> Pending<DeviceBuffer<T>> {
        let (module, name) = (module.clone(), name.to_owned());
        Pending::new(self.0.blocking(move |runtime| {
            runtime
                .variable(&module, &name, ElementType::of::<T>(), len as u64)
                .map(DeviceBuffer::new)
        }))
    }

    /// A lasting buffer of `len` elements, all zero.
    ///
    /// # Errors
    /// [`OverBudget`](crate::ErrorKind::OverBudget) or
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if there is no room,
    /// [`Limit`](crate::ErrorKind::Limit) if the size is above what a buffer can have, and
    /// [`Invalid`](crate::ErrorKind::Invalid) if `T` is zero-sized or too strictly aligned.
    pub fn zeros<T: Element>(&self, name: &str, len: usize) -> Pending<DeviceBuffer<T>> {
        DeviceBuffer::zeros(&self.0, name, len)
    }

    /// A lasting buffer for results, which takes no time to zero. Work that reads an element before it has
    /// been written fails with [`NoValues`](crate::ErrorKind::NoValues).
    ///
    /// # Errors
    /// As for [`zeros`](Self::zeros).
    pub fn unwritten<T: Element>(&self, name: &str, len: usize) -> Pending<DeviceBuffer<T>> {
        DeviceBuffer::unwritten(&self.0, name, len)
    }

    /// A lasting buffer that holds `data`.
    ///
    /// # Errors
    /// As for [`zeros`](Self::zeros). `data` comes back with the error.
    pub fn upload<T: Element>(
        &self,
        name: &str,
        data: Vec<T>,
    ) -> Pending<DeviceBuffer<T>, Failed<Vec<T>>> {
        self.upload_from(name, data)
    }

    /// As [`upload`](Self::upload), from any [ordinary memory](HostData), such as a mapped file.
    ///
    /// # Errors
    /// As for `upload`.
    pub fn upload_from<T: Element, D: HostData<T>>(
        &self,
        name: &str,
        data: D,
    ) -> Pending<DeviceBuffer<T>, Failed<D>> {
        DeviceBuffer::from_data(&self.0, name, data)
    }

    /// A lasting buffer of `len` elements in pinned host memory, all zero.
    ///
    /// # Errors
    /// As for [`zeros`](Self::zeros).
    pub fn host_buffer<T: Element>(&self, name: &str, len: usize) -> Pending<HostBuffer<T>> {
        HostBuffer::zeros(&self.0, name, len, None)
    }

    /// A tensor of zeros, with no device side yet.
    ///
    /// # Errors
    /// As for [`zeros`](Self::zeros).
    pub fn tensor<T: Element>(&self, name: &str, shape: TensorShape) -> Pending<Tensor<T>> {
        Tensor::zeros(&self.0, name, shape)
    }

    /// Leases a stream of the pool, to use without a graph. Up to 1,024 can be held at once, and
    /// runs never wait for them.
    ///
    /// # Errors
    /// [`LeasesHeld`](crate::ErrorKind::LeasesHeld) if 1,024 are held already.
    #[track_caller]
    pub fn stream(&self) -> Result<Stream> {
        Stream::lease(&self.0, &self.1)
    }

    /// Starts to time every run. The newest runs are kept, up to `max_ops` ops between them, at about
    /// 24 bytes an op, and the profile says how many were dropped. The last is always kept.
    pub fn profiler(&self, max_ops: usize) -> Profiler {
        Profiler::start(&self.0, max_ops)
    }

    /// Resolves when every run, copy and launch that was started before this call has ended. It
    /// fails only if the device has.
    pub fn idle(&self) -> Pending<()> {
        let (ended, reactor) = (self.0.reactor.idle(), self.0.reactor.clone());
        Pending::new(async move {
            ended.await?;
            reactor.check()
        })
    }

    /// Reports a device fault, without waiting for anything.
    ///
    /// # Errors
    /// The error that has stopped the executor, usually a [`DeviceFault`](crate::ErrorKind::DeviceFault).
    pub fn check(&self) -> Result<()> {
        self.0.reactor.check()
    }

    /// Frees the memory that the pools keep for reuse, and unloads kernels that have been dropped. The
    /// driver makes this wait for all running kernels, and holds up launches meanwhile.
    pub fn trim(&self) -> Pending<()> {
        self.1.clear();
        Pending::new(self.0.blocking(|runtime| runtime.memory.trim()))
    }

    /// Refuses new work, on every clone, and cancels runs at shut gates. Resolves when the rest has
    /// ended and the pools are empty.
    pub fn shutdown(&self) -> Pending<()> {
        self.0.reactor.close();
        self.0.refuse_waiters_if_stopped();
        let (idle, jobs) = (self.idle(), self.1.clone());
        Pending::new(self.0.blocking(move |runtime| {
            let ended = idle.wait();
            jobs.clear();
            ended.and_then(|()| runtime.memory.trim())
        }))
    }

    /// What it has done and what it holds.
    pub fn stats(&self) -> Stats {
        let [device, pinned] =
            [Space::Device, Space::Pinned].map(|space| self.0.memory.counts(space));
        let misses = self.0.on_streams.each_ref().map(|count| count.load(Relaxed));
        Stats {
            on_streams: misses.iter().sum(),
            why_on_streams: ReplayMisses(misses),
            replayed: self.0.replayed.load(Relaxed),
            allocations: device.allocations + pinned.allocations,
            device: self.0.memory.tracker.total(Space::Device).bytes,
            pinned: self.0.memory.tracker.total(Space::Pinned).bytes,
            spare: Bytes(device.spare + pinned.spare),
        }
    }
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executor({})", self.device())
    }
}
