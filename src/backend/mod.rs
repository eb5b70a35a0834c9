//! The `Backend` trait, which is all that the layers above know of a device, and its three
//! implementations: CUDA, the CPU and the simulator.

mod command;
pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod link;
#[cfg(feature = "testing")]
pub(crate) mod sim;
pub(crate) mod stalls;
mod update;

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

pub(crate) use command::{
    ABANDONED, CANCELLED, Command, MAX_BYTES_BY_KERNEL, MAX_COPIES, SmallCopy, Turns,
};
use crossbeam_utils::sync::Unparker;
use link::{ID_BYTES, Link, Membership};
use smallvec::SmallVec;
pub(crate) use update::{Field, Instruction, Operation, Part, Patch, Update};

use crate::base::byte_rect::ByteRect;
use crate::base::device::{DeviceInfo, Space};
use crate::base::error::{FirstError, Label, Result};
use crate::graph::{Geometry, RawCode};
use crate::kernel::{Kernel, Module};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StreamId(pub usize);

/// A loaded kernel, like a `CUfunction`. Its module stays loaded while this is held. On the CPU it is empty.
#[derive(Clone, Default)]
pub(crate) struct Function(Option<Arc<dyn std::any::Any + Send + Sync>>);

impl Function {
    pub fn is_loaded(&self) -> bool {
        self.0.is_some()
    }
}

/// A variable of a module.
pub(crate) struct Variable {
    pub rect: ByteRect,
    /// Keeps the memory valid.
    pub module: Arc<()>,
}

/// A recorded event. Give it back to its pool with [`Backend::recycle`].
#[derive(Debug)]
pub(crate) struct Event(usize);

/// A `u64` in pinned memory that the device writes, so that the host sees completion with a plain load.
/// It lives as long as its back end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PinnedCounter(NonNull<AtomicU64>);

// SAFETY: it points at an atomic that its back end owns, and frees nothing itself.
unsafe impl Send for PinnedCounter {}
// SAFETY: every access through it is atomic.
unsafe impl Sync for PinnedCounter {}

impl PinnedCounter {
    pub fn get(self) -> u64 {
        // SAFETY: whoever holds a counter keeps its back end, and so the atomic, alive.
        unsafe { self.0.as_ref() }.load(Ordering::Acquire)
    }

    fn address(self) -> u64 {
        self.0.addr().get() as u64
    }

    fn set(self, value: u64) {
        // SAFETY: whoever holds a counter keeps its back end, and so the atomic, alive.
        unsafe { self.0.as_ref() }.store(value, Ordering::Release);
    }
}

/// The host's clock, in nanoseconds and never 0.
pub(crate) fn host_nanos() -> u64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed().as_nanos() as u64 + 1
}

/// An event with timing. Unlike a [`Command::Stamp`], which is a kernel, it needs no free multiprocessor.
pub(crate) trait Timer: Send + Sync {
    /// The back end's own handle, such as the `CUevent`.
    fn raw(&self) -> usize;
    /// Whether a stream has reached it, since it was last enqueued.
    fn is_reached(&self) -> bool;
    /// The time from `other` to this timer. Both belong to one back end, and have been reached.
    fn micros_since(&self, other: &dyn Timer) -> Result<f64>;
}

/// The op and the run that a command belongs to. A CPU twin that fails after it was enqueued reports there.
#[derive(Clone, Copy)]
pub(crate) struct Origin<'a> {
    pub first_error: &'a Arc<FirstError>,
    pub op: &'a Label,
    /// Of two kernels that wait for room on the device, the one with the higher number starts first.
    pub priority: u8,
    /// Whether to use a programmatic dependent launch. It is set only for a stamp and the kernel after one.
    pub is_early: bool,
}

/// A node of a recording: a command, and the indices of the earlier nodes that it depends on.
#[derive(Clone)]
pub(crate) struct Node {
    pub command: Command,
    pub op: Label,
    pub after: SmallVec<[u32; 2]>,
    /// The index of the loop whose body holds it. It depends only on nodes of that body.
    pub parent: Option<u32>,
    pub priority: u8,
    /// True for a launch that has blocks in every run.
    pub always_launches: bool,
    /// Whether a launch may start early, and let the next one do so.
    pub may_overlap: bool,
    /// Whether it must not start early all the same.
    pub starts_late: bool,
    /// Set if a kernel is to do this copy or fill: the most pieces of 16 bytes that it has in any run.
    pub pieces: Option<u64>,
    /// The earlier node that applies its patches. Only a kernel or a loop can have any.
    pub updater: Option<u32>,
    pub patches: Vec<Patch>,
}

impl Node {
    /// The node beside which this one may start, if its kernel waits.
    pub fn overlapped(nodes: &[Self], at: usize) -> Option<usize> {
        let [only] = nodes[at].after[..] else { return None };
        (nodes[at].may_overlap && !nodes[at].starts_late && nodes[only as usize].may_overlap)
            .then_some(only as usize)
    }
}

/// A device. A call blocks only if its comment says so. Whatever a back end hands out stays valid until
/// the back end is dropped; that drop frees what is left, and never blocks.
pub(crate) trait Backend: Send + Sync {
    fn info(&self) -> &DeviceInfo;

    fn free_bytes(&self, space: Space) -> Result<Option<u64>>;

    /// An address aligned to 256, or `None` if there is no room. May block.
    fn allocate(&self, space: Space, bytes: u64) -> Result<Option<u64>>;

    /// May block until the whole device is idle.
    ///
    /// # Safety
    /// Nothing uses the allocation any more.
    unsafe fn free(&self, space: Space, address: u64) -> Result<()>;

    /// A new stream, and the counter that [`signal`](Self::signal) writes for it, which starts at 0.
    fn stream(&self) -> Result<(StreamId, PinnedCounter)>;

    /// The kernel, if it is loaded and that is known without reading a file.
    fn prepared(&self, kernel: &Kernel) -> Option<Function>;

    /// Compiles and loads a kernel, unless it is loaded and its headers have not changed. May block.
    fn prepare(&self, kernel: &Kernel) -> Result<Function>;

    /// As [`prepare`](Self::prepare), for one or more kernels of equal modules.
    fn prepare_together(&self, kernels: &[&Kernel]) -> Result<Vec<Function>> {
        kernels.iter().map(|kernel| self.prepare(kernel)).collect()
    }

    /// Loads a module, and finds a variable in it. A device that compiles nothing keeps `bytes` bytes
    /// in its place, which start as zeros. May block.
    fn variable(&self, module: &Module, name: &str, bytes: u64) -> Result<Variable>;

    /// Unloads the kernels that nobody holds. May block until the whole device is idle.
    fn unload_unused(&self) -> Result<()> {
        Ok(())
    }

    /// Whether memory that `other` frees in this space becomes available to this back end.
    fn shares_memory(&self, other: &dyn Backend, _: Space) -> bool {
        std::ptr::addr_eq(self, other)
    }

    /// Loads the libraries and the kernels that a raw call uses. May block.
    fn prepare_call(&self, _: &RawCode) -> Result<()> {
        Ok(())
    }

    /// Refuses a command that this device cannot run. Its kernel has been prepared.
    fn check(&self, command: &Command) -> Result<()>;

    /// Blocks only when about a thousand commands are pending on the stream.
    ///
    /// # Safety
    /// The command passed `check`, and its memory stays the device's until completion is proven.
    unsafe fn enqueue(&self, stream: StreamId, command: Command, origin: Origin<'_>) -> Result<()>;

    fn record(&self, stream: StreamId) -> Result<Event>;

    fn wait(&self, stream: StreamId, event: &Event) -> Result<()>;

    /// Takes an event back for reuse. Waits that were already enqueued on it are unaffected.
    fn recycle(&self, event: Event);

    /// Enqueues a write of `value` to the stream's counter. After a device fault it is never written.
    fn signal(&self, stream: StreamId, counter: PinnedCounter, value: u64) -> Result<()>;

    /// Whether a kernel that prints has been loaded.
    fn may_print(&self) -> bool {
        false
    }

    /// Writes what finished kernels have printed to the standard output.
    fn show_printed(&self) -> Result<()> {
        Ok(())
    }

    /// Whether all that is enqueued has ended. Reports a fault.
    fn query(&self, stream: StreamId) -> Result<bool>;

    /// Blocks until all that is enqueued has ended.
    fn synchronize(&self, stream: StreamId) -> Result<()>;

    /// Blocks until all that is enqueued has ended, and reads device memory.
    ///
    /// # Safety
    /// The caller owns the aligned `u32` at `address`.
    unsafe fn read_flag(&self, stream: StreamId, address: u64) -> Result<u32>;

    fn timer(&self) -> Result<Arc<dyn Timer>>;

    /// Whether a twin can hold slices of device memory while other work goes on.
    fn runs_twins_at_once(&self) -> bool {
        false
    }

    /// False if it declines every recording.
    fn can_record(&self) -> bool {
        true
    }

    /// Records commands for replay, or returns `None` if they must run on streams. `values` are
    /// what its updaters start with. May block.
    fn recording(&self, nodes: &[Node], values: &[u64]) -> Result<Option<Box<dyn GraphExec>>>;

    /// A back end that signals from the host can wake the watcher, which otherwise polls.
    fn wake_on_signal(&self, _watcher: Unparker) {}

    /// Enables peer access to another device of the same back end, and says whether it is available.
    fn enable_peer_access(&self, _other: &dyn Backend) -> Result<bool> {
        Ok(true)
    }
    /// An id for ranks to join by. May block.
    fn new_id(&self) -> Result<[u8; ID_BYTES]>;
    /// Blocks until all ranks have joined, or the time limit has passed.
    fn join_ranks(&self, member: Membership) -> Result<Arc<dyn Link>>;
    /// `None` if the device has no resident kernels, and so runs each block task as a command of its own.
    fn resident(&self) -> Option<&dyn ResidentDevice> {
        None
    }
    /// For interop and library handles, which need the concrete back end.
    fn as_any(&self) -> &dyn std::any::Any;
}

impl dyn Backend + '_ {
    /// Makes `stream` wait for all that is enqueued on a stream of this device or of another of its kind.
    pub fn join(&self, stream: StreamId, (theirs, other): (&dyn Backend, StreamId)) -> Result<()> {
        let event = theirs.record(other)?;
        let waited = self.wait(stream, &event);
        theirs.recycle(event);
        waited
    }
}

/// What a device needs to run resident kernels. Both calls block.
pub(crate) trait ResidentDevice {
    /// Prepares a kernel, and says how many blocks of this shape an idle chip holds at once: 1 or more.
    fn max_blocks(&self, kernel: &Kernel, geometry: &Geometry) -> Result<(Function, usize)>;
    /// # Safety
    /// The caller has the stream, and owns the device memory at `address`.
    unsafe fn write(&self, stream: StreamId, address: u64, bytes: &[u8]) -> Result<()>;
}

/// A recording: an instantiated CUDA Graph, or the simulator's stand-in. It is launched again only
/// after its last launch has ended.
pub(crate) trait GraphExec: Send {
    /// Changes a copy of one row that is not empty, and that no kernel does. Returns false, and
    /// changes nothing, if it cannot.
    fn update_copy(&mut self, node: usize, from: ByteRect, to: ByteRect) -> Result<bool>;

    /// Gives its first updater `values`, and launches it. The first launch may block.
    ///
    /// If its last kernel signals the end, returns the counter that the kernel sets to 1.
    ///
    /// # Safety
    /// As for [`Backend::enqueue`], for every node.
    unsafe fn launch(
        &mut self,
        stream: StreamId,
        values: &[u64],
        first_error: &Arc<FirstError>,
    ) -> Result<Option<PinnedCounter>>;
}
