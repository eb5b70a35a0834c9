//! The back end for machines with no GPU. Lanes are threads, and kernels run as their twins.

mod heap;
mod item;
mod ranks;
mod threads;
mod variables;

use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crate::base::lock::Mutex;
use crossbeam_utils::sync::Unparker;
use heap::Heap;
pub(crate) use item::Item;
use item::{Flag, HostTimer};

use super::link::{ID_BYTES, Link, Membership};
use super::{
    Backend, Command, Event, Function, GraphExec, Node, Origin, PinnedCounter, StreamId, Timer,
};
use crate::base::bytes::Bytes;
use crate::base::device::{Device, DeviceInfo, Space};
use crate::base::error::{Error, Result};
use crate::graph::is_send;
use crate::kernel::{Kernel, Module, Value};

/// What carries out the streams: threads, or the simulator.
pub(crate) trait Engine: Send + Sync + 'static {
    fn stream(&self) -> StreamId;
    fn push(&self, stream: StreamId, item: Item) -> Result<()>;
    fn query(&self, stream: StreamId) -> Result<bool>;
    fn synchronize(&self, stream: StreamId) -> Result<()>;

    /// Called before every call that can fail on a GPU, so that the simulator can make it fail.
    fn call(&self, _name: &'static str) -> Result<()> {
        Ok(())
    }

    /// Whether code that names the memory of another device is refused.
    const IS_STRICT: bool = false;
    /// Whether it carries out one item at a time.
    const IS_SERIAL: bool = false;
    /// A byte to fill fresh memory with.
    fn junk(&self) -> Option<u8> {
        None
    }

    const CAN_RECORD: bool = false;

    fn recording(&self, _nodes: &[Node], _values: &[u64]) -> Option<Box<dyn GraphExec>> {
        None
    }
}

pub(crate) struct Cpu<E> {
    engine: E,
    info: DeviceInfo,
    heap: Heap,
    variables: variables::Variables,
    /// Each stream's counter. A queued signal holds a clone of the `Arc`, as it may outlive the back end.
    counters: Mutex<HashMap<usize, Arc<AtomicU64>>>,
    watcher: Mutex<Option<Unparker>>,
}

/// All memory and available memory, within the limits of any container.
pub(super) fn system_memory() -> (u64, u64) {
    // Miri may not read the system's files.
    if cfg!(miri) {
        return (u64::MAX, u64::MAX);
    }
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let total = if system.total_memory() == 0 { u64::MAX } else { system.total_memory() };
    let total = system.cgroup_limits().map_or(total, |limits| limits.total_memory.min(total));
    (total, system.available_memory().min(total))
}

pub(crate) fn open() -> Arc<dyn Backend> {
    Arc::new(Cpu::new(threads::Threads::default(), "CPU back end", system_memory().0))
}

impl<E: Engine> Cpu<E> {
    pub fn new(engine: E, name: &str, capacity: u64) -> Self {
        let info = DeviceInfo {
            id: Device::Cpu,
            name: name.to_owned(),
            total_memory: Bytes(capacity),
            processors: std::thread::available_parallelism().map_or(1, usize::from),
            compute_capability: None,
            shared_memory_per_block: None,
            card: None,
        };
        Self {
            engine,
            info,
            heap: Heap::new(capacity),
            variables: Default::default(),
            counters: Mutex::default(),
            watcher: Mutex::new(None),
        }
    }
}

impl<E: Engine> Backend for Cpu<E> {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_bytes(&self, _: Space) -> Result<Option<u64>> {
        Ok(Some(self.heap.capacity.saturating_sub(self.heap.used()).min(system_memory().1)))
    }

    fn allocate(&self, _: Space, bytes: u64) -> Result<Option<u64>> {
        self.engine.call("allocate")?;
        let address = self.heap.allocate(bytes);
        if let (Some(address), Some(junk)) = (address, self.engine.junk()) {
            let start = std::ptr::with_exposed_provenance_mut::<u8>(address as usize);
            // SAFETY: it has just been allocated with this size.
            unsafe { start.write_bytes(junk, bytes as usize) };
        }
        Ok(address)
    }

    unsafe fn free(&self, _: Space, address: u64) -> Result<()> {
        // SAFETY: the caller guarantees that nothing uses the allocation any more.
        unsafe { self.heap.free(address) };
        self.engine.call("free")
    }

    fn stream(&self) -> Result<(StreamId, PinnedCounter)> {
        self.engine.call("stream")?;
        let counter = Arc::<AtomicU64>::default();
        let (stream, shared) = (self.engine.stream(), PinnedCounter(NonNull::from(&*counter)));
        self.counters.lock().insert(stream.0, counter);
        Ok((stream, shared))
    }

    fn prepared(&self, _: &Kernel) -> Option<Function> {
        Some(Function::default())
    }

    fn prepare(&self, kernel: &Kernel) -> Result<Function> {
        self.engine.call("prepare")?;
        item::twin(kernel.host_code(), Some(kernel)).map(|_| Function::default())
    }

    fn variable(&self, module: &Module, name: &str, bytes: u64) -> Result<super::Variable> {
        self.variables.get(&self.heap, module, name, bytes)
    }

    fn check(&self, command: &Command) -> Result<()> {
        match command {
            Command::Raw { code, .. } => item::twin(code.twin.as_ref(), None).map(drop),
            _ => Ok(()),
        }
    }

    unsafe fn enqueue(&self, stream: StreamId, command: Command, origin: Origin<'_>) -> Result<()> {
        self.engine.call("enqueue")?;
        if command.is_empty() {
            return Ok(());
        }
        // A send's first value is its channel, in pinned memory, which every device reaches.
        let pinned =
            usize::from(matches!(&command, Command::Launch { kernel, .. } if is_send(kernel)));
        if let Command::Launch { values, .. } | Command::Raw { values, .. } = &command
            && E::IS_STRICT
            && values[pinned..]
                .iter()
                .any(|it| matches!(it, Value::Memory(rect, ..) if !self.heap.holds(*rect)))
        {
            return Err(Error::invalid("it names memory that is not its device's"));
        }
        self.engine.push(stream, Item::Run(command, origin.op.clone(), origin.first_error.clone()))
    }

    fn record(&self, stream: StreamId) -> Result<Event> {
        self.engine.call("record")?;
        let flag = Arc::<Flag>::default();
        self.engine.push(stream, Item::Set(flag.clone()))?;
        Ok(Event(Arc::into_raw(flag).expose_provenance()))
    }

    fn wait(&self, stream: StreamId, event: &Event) -> Result<()> {
        self.engine.call("wait")?;
        let flag = std::ptr::with_exposed_provenance::<Flag>(event.0);
        // SAFETY: the event owns one count of this `Arc`, from `record`.
        let flag = unsafe {
            Arc::increment_strong_count(flag);
            Arc::from_raw(flag)
        };
        self.engine.push(stream, Item::Wait(flag))
    }

    fn recycle(&self, event: Event) {
        // SAFETY: the event owns one count of this `Arc`, from `record`, and is consumed here.
        drop(unsafe { Arc::from_raw(std::ptr::with_exposed_provenance::<Flag>(event.0)) });
    }

    fn signal(&self, stream: StreamId, _: PinnedCounter, value: u64) -> Result<()> {
        self.engine.call("signal")?;
        let counter = self.counters.lock()[&stream.0].clone();
        let watcher = self.watcher.lock().clone();
        self.engine.push(stream, Item::Signal(counter, value, watcher))
    }

    fn query(&self, stream: StreamId) -> Result<bool> {
        self.engine.query(stream)
    }

    fn synchronize(&self, stream: StreamId) -> Result<()> {
        self.engine.synchronize(stream)
    }

    unsafe fn read_flag(&self, stream: StreamId, address: u64) -> Result<u32> {
        self.engine.call("read_flag")?;
        self.engine.synchronize(stream)?;
        // SAFETY: the caller owns the aligned `u32`, and the stream that wrote it is idle.
        Ok(unsafe { std::ptr::with_exposed_provenance::<u32>(address as usize).read() })
    }

    fn timer(&self) -> Result<Arc<dyn Timer>> {
        self.engine.call("timer")?;
        Ok(Arc::<HostTimer>::default())
    }

    fn runs_twins_at_once(&self) -> bool {
        !E::IS_SERIAL
    }

    fn can_record(&self) -> bool {
        E::CAN_RECORD
    }

    fn recording(&self, nodes: &[Node], values: &[u64]) -> Result<Option<Box<dyn GraphExec>>> {
        self.engine.call("recording")?;
        Ok(self.engine.recording(nodes, values))
    }

    fn new_id(&self) -> Result<[u8; ID_BYTES]> {
        Ok(ranks::new_id())
    }

    fn join_ranks(&self, member: Membership) -> Result<Arc<dyn Link>> {
        self.engine.call("join_ranks")?;
        ranks::join(member)
    }

    fn wake_on_signal(&self, watcher: Unparker) {
        *self.watcher.lock() = Some(watcher);
    }

    fn as_any(&self) -> &dyn std::any::Any {
        self
    }
}
