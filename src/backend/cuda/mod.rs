//! The CUDA back end. The driver is loaded at run time, so the crate builds without a toolkit.

pub(crate) mod build;
mod cache;
mod capture;
pub(crate) mod cleanup;
pub(crate) mod compilers;
mod context;
mod current;
pub(crate) mod discover;
mod features;
mod functions;
mod handles;
pub(crate) mod headers;
pub(crate) mod image;
mod includes;
mod modules;
mod names;
pub(crate) mod nccl;
mod nodes;
pub(crate) mod nvrtc;
pub(crate) mod outline;
pub(crate) mod packing;
mod params;
mod part;
mod pdl;
mod printing;
mod recording;
mod resident;
pub(crate) mod signature;
mod slab;
mod support;
mod temporaries;
mod timer;
mod tokens;
mod transforms;
mod updater;
mod upload;

use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Arc;

use crate::nvidia::call::{Handle, cu, cu_get};
use context::Context;
use cudarc::driver::sys;
use features::Features;
use functions::Loaded;
use modules::Modules;
use support::Support;

use super::link::{ID_BYTES, Link, Membership};
use super::stalls::SlowCall;
use super::{
    Backend, Command, Event, Function, GraphExec, Node, Origin, PinnedCounter, ResidentDevice,
    StreamId, Timer, Variable,
};
use crate::base::byte_rect::ByteRect;
use crate::base::device::{DeviceInfo, HandleState, Library, Space};
use crate::base::error::{Error, ErrorKind, Result, contain};
use crate::base::transform::Batch;
use crate::graph::{Geometry, Launcher, RawCode, RawLane};
use crate::kernel::{Kernel, Module, Tiling, Value};
use crate::nvidia::exit;

pub(crate) struct Cuda(Arc<Gpu>);

struct Gpu {
    context: Context,
    info: DeviceInfo,
    features: Features,
    modules: Modules,
    printing: printing::Printing,
    support: Support,
    /// The highest priority that the device has.
    top_priority: u8,
}

pub(crate) fn raw_stream(stream: StreamId) -> sys::CUstream {
    with_exposed_provenance_mut(stream.0)
}

#[derive(Clone, Copy)]
pub(crate) enum HandleChange {
    Create,
    Destroy,
    Borrow(usize),
}

impl Launcher for Gpu {
    unsafe fn launch(
        &self,
        stream: *mut std::ffi::c_void,
        kernel: &Kernel,
        geometry: Geometry,
        values: &[Value],
    ) -> Result<()> {
        let held = self.modules.prepared(kernel).unwrap_or_default();
        let function = Loaded::of(&held)?.raw.0;
        let config = params::launch(&geometry, stream.cast(), &mut []);
        let mut pointers = params::pointers(values);
        // SAFETY: the caller vouches for the stream and the values, which the driver copies.
        unsafe { cu!(cuLaunchKernelEx(&config, function, pointers.as_mut_ptr(), null_mut())) }
    }

    unsafe fn transform(
        &self,
        stream: *mut std::ffi::c_void,
        batch: &Arc<Batch>,
        count: u64,
        addresses: [u64; 3],
    ) -> Result<()> {
        // SAFETY: the caller vouches for the stream and the memory.
        unsafe { self.context.handles.plans.enqueue(stream.cast(), batch, count, addresses) }
    }
}

impl Gpu {
    /// # Safety
    /// The context is current, and the caller has the stream. The values fit the kernel, and their
    /// memory lasts until it has ended.
    unsafe fn launch_call(
        &self,
        call: &support::Call<'_>,
        stream: sys::CUstream,
        priority: u8,
        is_early: bool,
    ) -> Result<()> {
        let mut attributes = params::attributes(&call.geometry, priority.min(self.top_priority));
        let is_early = is_early && !call.geometry.is_cooperative;
        attributes.extend((is_early && pdl::is_supported(&self.info)).then(params::early));
        let config = params::launch(&call.geometry, stream, &mut attributes);
        let mut pointers = params::pointers(&call.values);
        // SAFETY: the caller vouches for the stream and the values, which the driver copies.
        unsafe { cu!(cuLaunchKernelEx(&config, call.function, pointers.as_mut_ptr(), null_mut())) }
    }

    /// Whether a copy engine takes a copy in one piece.
    fn can_copy(&self, from: &ByteRect, to: &ByteRect) -> bool {
        to.rows == 1 || from.pitch.max(to.pitch) <= self.features.max_pitch
    }

    /// # Safety
    /// The context is current, and the memory lasts until the stream has copied it.
    unsafe fn copy(&self, stream: sys::CUstream, from: &ByteRect, to: &ByteRect) -> Result<()> {
        // SAFETY: the caller vouches for both rectangles, and each row is within them.
        unsafe {
            if to.rows > 1 && self.can_copy(from, to) {
                return cu!(cuMemcpy3DAsync_v2(&params::copy(from, to), stream));
            }
            (0..to.rows).try_for_each(|row| {
                let [source, target] = [from, to].map(|side| side.start + row * side.pitch);
                cu!(cuMemcpyAsync(target, source, to.bytes as usize, stream))
            })
        }
    }

    /// Sends a stream's launches to the device, if the driver may be holding them back. Nothing else
    /// would, as completion is awaited by watching memory.
    fn flush(&self, stream: sys::CUstream) -> Result<()> {
        if self.features.batches_launches { self.context.query(stream).map(drop) } else { Ok(()) }
    }

    /// Returns the closure's [deliveries](RawLane::deliveries). The caller has the stream to itself, and
    /// the context is current.
    fn call_raw(
        &self,
        stream: sys::CUstream,
        code: &RawCode,
        values: &[Value],
    ) -> Result<Vec<[u64; 2]>> {
        // A library loads its kernels as it first needs them.
        let _slow = SlowCall::begin();
        let (values, workspace) = code.split(values);
        let workspace = workspace.filter(|_| code.temporaries.is_none());
        let handles = &|library| self.context.handles.get(stream, library, workspace);
        let deliveries = Default::default();
        let lane = RawLane {
            stream: stream.cast(),
            values,
            workspace,
            handles,
            launcher: self,
            deliveries,
        };
        contain(|| (code.enqueue)(&lane)).map(|()| lane.deliveries.into_inner())
    }
}

impl Cuda {
    pub fn open(index: usize) -> Result<Arc<dyn Backend>> {
        Self::on(Context::primary(index)?, index)
    }

    /// Runs on a context that stays alive as long as `lender` does.
    #[cfg(feature = "cudarc_0_19")]
    pub fn borrow(
        raw: sys::CUcontext,
        index: usize,
        lender: impl Send + 'static,
    ) -> Result<Arc<dyn Backend>> {
        Self::on(Context::lent(raw, discover::device(index)?, Box::new(lender)), index)
    }

    #[cfg(feature = "cudarc_0_19")]
    pub fn context(&self) -> sys::CUcontext {
        self.0.context.raw.0
    }

    pub fn handle_state(&self, stream: StreamId, library: Library) -> HandleState {
        self.0.context.handles.state(raw_stream(stream), library)
    }

    /// The caller has the stream to itself. Blocks.
    pub fn change_handle(
        &self,
        stream: StreamId,
        library: Library,
        change: HandleChange,
    ) -> Result<()> {
        let (context, _current) = (&self.0.context, self.0.context.enter()?);
        let _slow = SlowCall::begin();
        let borrowed = match change {
            HandleChange::Create => {
                return context.handles.get(raw_stream(stream), library, None).map(drop);
            }
            HandleChange::Destroy => None,
            HandleChange::Borrow(raw) => {
                library.load().map(|()| Some(with_exposed_provenance_mut(raw)))?
            }
        };
        self.synchronize(stream)?;
        // SAFETY: the context is current, the caller has the stream, and its work has just ended.
        unsafe { context.handles.replace(raw_stream(stream), library, borrowed) }
    }

    fn on(context: Context, index: usize) -> Result<Arc<dyn Backend>> {
        let _current = context.enter()?;
        let _slow = SlowCall::begin();
        let info = discover::describe(index)?;
        let features = Features::of(context.device, &info)?;
        let (support, mut greatest) = (Support::load(&context, &info)?, 0);
        // SAFETY: a context is current.
        unsafe { cu!(cuCtxGetStreamPriorityRange(&mut 0, &mut greatest)) }?;

        // Pinning blocks, so the first page of counters is allocated now and not in the first run.
        let counter = context.counter()?;
        context.owned.lock().spare_counters.push(counter);
        Ok(Arc::new(Self(Arc::new(Gpu {
            context,
            info,
            features,
            modules: Modules::default(),
            printing: Default::default(),
            support,
            top_priority: greatest.unsigned_abs() as u8,
        }))))
    }
}

impl Backend for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    fn free_bytes(&self, space: Space) -> Result<Option<u64>> {
        let _current = self.0.context.enter()?;
        match space {
            // SAFETY: a context is current.
            Space::Device => Ok(Some(unsafe { cu_get!(cuMemGetInfo_v2(&mut 0)) }? as u64)),
            Space::Pinned | Space::Host => Ok(Some(super::cpu::system_memory().1)),
        }
    }

    fn allocate(&self, space: Space, bytes: u64) -> Result<Option<u64>> {
        // Asked to pin more than there is, the system ends the process instead of refusing.
        if space == Space::Pinned && bytes > 64 << 20 && bytes > super::cpu::system_memory().1 {
            return Ok(None);
        }
        self.0.context.allocate(space, bytes)
    }

    unsafe fn free(&self, space: Space, address: u64) -> Result<()> {
        // SAFETY: the caller guarantees that nothing uses the allocation any more.
        unsafe { self.0.context.free(space, address) }
    }

    fn stream(&self) -> Result<(StreamId, PinnedCounter)> {
        let _current = self.0.context.enter()?;
        let stream = self.0.context.new_stream()?;
        Ok((StreamId(stream.expose_provenance()), self.0.context.counter()?))
    }

    fn prepared(&self, kernel: &Kernel) -> Option<Function> {
        self.0.modules.prepared(kernel)
    }

    fn prepare(&self, kernel: &Kernel) -> Result<Function> {
        Ok(self.prepare_together(&[kernel])?.remove(0))
    }

    fn prepare_together(&self, kernels: &[&Kernel]) -> Result<Vec<Function>> {
        self.0.modules.prepare(&self.0, kernels)
    }

    fn variable(&self, module: &Module, name: &str, _: u64) -> Result<Variable> {
        self.0.modules.variable(&self.0, module, name)
    }

    fn unload_unused(&self) -> Result<()> {
        // The recordings of dropped programs hold their kernels until they have been destroyed.
        cleanup::flush();
        if !self.0.context.handles.plans.is_empty() {
            let _current = self.0.context.enter()?;
            self.0.context.handles.plans.destroy_unused(0)?;
        }
        self.0.modules.unload(&self.0, 0)
    }

    fn shares_memory(&self, other: &dyn Backend, space: Space) -> bool {
        other.info().is_gpu() && (space != Space::Device || other.info().id == self.0.info.id)
    }

    fn prepare_call(&self, code: &RawCode) -> Result<()> {
        for library in code.libraries() {
            let (_call, _slow) = (exit::Call::begin_load()?, SlowCall::begin());
            library.load()?;
        }
        if let Some(batch) = &code.transforms {
            let _current = self.0.context.enter()?;
            self.0.context.handles.plans.prepare(batch)?;
        }
        code.kernels.iter().try_for_each(|kernel| self.prepare(kernel).map(drop))
    }

    fn check(&self, command: &Command) -> Result<()> {
        let Command::Launch { function, geometry, values, packing, .. } = command else {
            return Ok(());
        };
        let no_map = |_: &_, _, _: &_| match self.0.info.compute_capability >= Some((9, 0)) {
            true => Ok([0; Tiling::BYTES]),
            false => {
                let what = format!("{} has no tensor maps", self.0.info.name);
                Err(ErrorKind::Unavailable { what, remedy: "they need compute capability 9.0" }
                    .into())
            }
        };
        let values = packing::pack(packing.as_deref(), values, no_map)?;
        Loaded::of(function)?.check(&self.0, geometry, &values)
    }

    unsafe fn enqueue(&self, stream: StreamId, command: Command, origin: Origin<'_>) -> Result<()> {
        if command.is_empty() {
            return Ok(());
        }
        let (_current, stream) = (self.0.context.enter()?, raw_stream(stream));
        if let Some(call) = self.0.call(&command, None)? {
            // SAFETY: `check` has matched the values to the kernel's parameters, and the caller keeps
            // their memory until completion.
            unsafe { self.0.launch_call(&call, stream, origin.priority, origin.is_early) }?;
            // The host may watch for a stamp as it does for a signal.
            return if let Command::Stamp { .. } = command { self.0.flush(stream) } else { Ok(()) };
        }
        // SAFETY: the context is current, and the caller keeps the command's memory until completion.
        unsafe {
            match &command {
                Command::Copy { from, to } => self.0.copy(stream, from, to),
                &Command::Fill { to, pattern, unit } => match (unit, (to.bytes / unit) as usize) {
                    (1, count) => cu!(cuMemsetD8Async(to.start, pattern as u8, count, stream)),
                    (2, count) => cu!(cuMemsetD16Async(to.start, pattern as u16, count, stream)),
                    (_, count) => cu!(cuMemsetD32Async(to.start, pattern, count, stream)),
                },
                Command::Time(timer) => cu!(cuEventRecord(timer::event(&**timer), stream)),
                Command::Raw { code, values } => {
                    let _turn =
                        code.temporaries.as_ref().map(temporaries::take_turn).transpose()?;
                    self.0.call_raw(stream, code, values).map(drop)
                }
                Command::Collective(link, exchange) => {
                    link.issue(StreamId(stream.expose_provenance()), exchange)
                }
                _ => Err(Error::invalid("a stream cannot take this command")),
            }
        }
    }

    fn record(&self, stream: StreamId) -> Result<Event> {
        let _current = self.0.context.enter()?;
        let spare = self.0.context.owned.lock().spare_events.pop();
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: a context is current.
        let raw =
            spare.map_or_else(|| unsafe { cu_get!(cuEventCreate(flags)) }, |event| Ok(event.0))?;
        let event = Event(raw.expose_provenance());
        // SAFETY: both handles are valid.
        match unsafe { cu!(cuEventRecord(raw, raw_stream(stream))) } {
            Ok(()) => Ok(event),
            Err(error) => {
                self.recycle(event);
                Err(error)
            }
        }
    }

    fn wait(&self, stream: StreamId, event: &Event) -> Result<()> {
        let _current = self.0.context.enter()?;
        // SAFETY: both handles are valid.
        unsafe {
            cu!(cuStreamWaitEvent(raw_stream(stream), with_exposed_provenance_mut(event.0), 0))
        }
    }

    fn recycle(&self, event: Event) {
        self.0.context.owned.lock().spare_events.push(Handle(with_exposed_provenance_mut(event.0)));
    }

    fn signal(&self, stream: StreamId, counter: PinnedCounter, value: u64) -> Result<()> {
        let _current = self.0.context.enter()?;
        let stream = raw_stream(stream);
        // SAFETY: the counter is pinned, and lives as long as the context.
        unsafe {
            match self.0.features.has_64_bit_writes {
                true => cu!(cuStreamWriteValue64_v2(stream, counter.address(), value, 0)),
                false => self.0.launch_call(&self.0.finish(counter, value), stream, u8::MAX, false),
            }
        }?;
        self.0.flush(stream)
    }

    fn may_print(&self) -> bool {
        self.0.printing.is_possible()
    }

    fn show_printed(&self) -> Result<()> {
        self.0.printing.flush(&self.0.context)
    }

    fn query(&self, stream: StreamId) -> Result<bool> {
        self.0.context.query(raw_stream(stream))
    }

    fn synchronize(&self, stream: StreamId) -> Result<()> {
        self.0.context.synchronize(raw_stream(stream))
    }

    unsafe fn read_flag(&self, stream: StreamId, address: u64) -> Result<u32> {
        let (_current, counter) = (self.0.context.enter()?, self.0.context.counter()?);
        // SAFETY: the caller owns the four bytes, and the counter is ours until the copy has ended.
        unsafe { cu!(cuMemcpyAsync(counter.address(), address, 4, raw_stream(stream))) }?;
        self.synchronize(stream)?;
        let flag = counter.get() as u32;
        self.0.context.owned.lock().spare_counters.push(counter);
        Ok(flag)
    }

    fn timer(&self) -> Result<Arc<dyn Timer>> {
        Ok(Arc::new(timer::TimingEvent::new(&self.0)?))
    }

    fn recording(&self, nodes: &[Node], values: &[u64]) -> Result<Option<Box<dyn GraphExec>>> {
        let _slow = SlowCall::begin();
        Ok(recording::CudaGraph::new(&self.0, nodes, values)?.map(|graph| Box::new(graph) as _))
    }

    fn enable_peer_access(&self, other: &dyn Backend) -> Result<bool> {
        other
            .as_any()
            .downcast_ref::<Self>()
            .map_or(Ok(false), |other| self.0.context.enable_peer_access(&other.0.context))
    }

    fn new_id(&self) -> Result<[u8; ID_BYTES]> {
        let _current = self.0.context.enter()?;
        nccl::new_id()
    }

    fn join_ranks(&self, member: Membership) -> Result<Arc<dyn Link>> {
        let _slow = SlowCall::begin();
        nccl::join(&self.0, member)
    }

    fn resident(&self) -> Option<&dyn ResidentDevice> {
        self.0.features.has_resident_kernels.then_some(self)
    }

    fn as_any(&self) -> &dyn std::any::Any {
        self
    }
}
