//! The host's side of one run: its data, its scalars and lengths, and its bindings.

mod attached;
mod zeros;

use std::fmt;
use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;

use petgraph::graph::NodeIndex;
use smallvec::SmallVec;

use attached::Attached;
pub(crate) use attached::SharedBytes;
pub(super) use zeros::FrameUses;
use zeros::Unzeroed;

use crate::base::device::Space;
use crate::base::element::{Element, Number};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::pending::Pending;
use crate::graph::{Buffer, Key, Length, ParameterInfo, Scalar, Slot, Storage, Variable};
use crate::plan::Planned;
use crate::profile::Profile;
use crate::program::bindings::Bound;
use crate::runtime::Runtime;
use crate::runtime::lasting::LastingBuffer;
use crate::runtime::measure::{self, Reading};
use crate::runtime::memory::{PoolAlloc, Request};

/// Zeroing more than this is left to a worker.
const MAX_BYTES_ZEROED_INLINE: u64 = 256 << 10;

/// The pinned host data of a run. It moves into [`Program::run`](crate::Program::run) and comes
/// back with the results, and can then be used again.
///
/// Index it with an input, an output or a host buffer of its graph to get a slice, as long as the
/// buffer's length says now. Indexing with any other handle panics; [`get`](Self::get) does not.
///
/// A new frame is all zeros. A failed run leaves zeros in the elements that it could have written, so
/// that an earlier run's results cannot pass for its own. Those that it reads first, and all others,
/// stay as they are.
pub struct Frame(pub(crate) Box<Inner>);

pub(crate) struct Inner {
    pub plan: Arc<Planned>,
    /// The program's devices. The frame's memory is from the first one's pool.
    pub devices: Arc<[Arc<Runtime>]>,
    pub block: PoolAlloc,
    /// The bits of each scalar and length.
    pub parameters: SmallVec<[u64; 4]>,
    /// By parameter: whether it has been set, or has a default.
    pub is_set: SmallVec<[bool; 8]>,
    pub bound: Vec<Bound>,
    attached: Vec<Attached>,
    /// Set if the block was not zeroed when the frame was made.
    unzeroed: Option<Unzeroed>,
    /// How many turns each of the plan's loops made in its last run. Empty if none started.
    pub turns: Vec<u64>,
    /// Set if its last run was profiled.
    pub reading: Option<Arc<Reading>>,
}

impl Frame {
    /// A frame that is zeroed now, or with `is_lazy` only as far as it comes to be used.
    pub(crate) fn acquire(
        devices: &Arc<[Arc<Runtime>]>,
        plan: &Arc<Planned>,
        owner: &Arc<str>,
        is_lazy: bool,
    ) -> Pending<Self> {
        if let Err(error) = devices[0].reactor.ensure_open() {
            return Pending::ready(Err(error));
        } else if let Some(frame) = Self::reuse(devices, plan, owner, is_lazy) {
            return Pending::ready(Ok(frame));
        }
        let (runtime, devices, plan) = (&devices[0], devices.clone(), plan.clone());
        let request = Request::untyped(owner, Space::Pinned, plan.schedule.frame_bytes);
        Pending::new(
            runtime.allocating(Ok(request), move |_, block| {
                Ok(Self::new(devices, plan, block?, is_lazy))
            }),
        )
    }

    /// As `acquire`, if that needs no other thread.
    pub(super) fn reuse(
        devices: &Arc<[Arc<Runtime>]>,
        plan: &Arc<Planned>,
        owner: &Arc<str>,
        is_lazy: bool,
    ) -> Option<Self> {
        let request = Request::untyped(owner, Space::Pinned, plan.schedule.frame_bytes);
        let is_quick = is_lazy || request.bytes <= MAX_BYTES_ZEROED_INLINE;
        let block = is_quick.then(|| devices[0].memory.reuse(&request))??;
        Some(Self::new(devices.clone(), plan.clone(), block, is_lazy))
    }

    fn new(
        devices: Arc<[Arc<Runtime>]>,
        plan: Arc<Planned>,
        block: PoolAlloc,
        is_lazy: bool,
    ) -> Self {
        if !is_lazy {
            // SAFETY: the allocation has just come from the pool, so nothing else refers to it.
            unsafe { block.host_bytes().cast::<u8>().write_bytes(0, block.bytes as usize) };
        }
        let defaults = || plan.graph.buffers.parameters.iter().map(|parameter| parameter.default);
        let parameters = defaults().map(Option::unwrap_or_default).collect();
        let is_set = defaults().map(|default| default.is_some()).collect();
        Self(Box::new(Inner {
            plan,
            devices,
            block,
            parameters,
            is_set,
            bound: Vec::new(),
            attached: Vec::new(),
            unzeroed: is_lazy.then(Unzeroed::default),
            turns: Vec::new(),
            reading: None,
        }))
    }

    /// The host side of an input, an output or a host buffer.
    ///
    /// # Errors
    /// If the buffer is of another graph or has no host side, or this is a forked child process.
    pub fn get<T: Element>(&self, buffer: Buffer<T>) -> Result<&[T]> {
        self.bytes_of(buffer.host_side()).map(bytemuck::cast_slice)
    }

    pub(crate) fn bytes_of(&self, buffer: Key) -> Result<&[u8]> {
        let bytes = self.visible_bytes(buffer)?;
        self.define(buffer.index(), bytes);
        // SAFETY: a run owns its frame while the device may use it, so a frame that can be borrowed is not
        // in use. These bytes have values, so no later `define` writes them.
        Ok(unsafe { &*self.pointer(buffer.index(), 0..bytes) })
    }

    /// As [`get`](Self::get), to write to.
    ///
    /// # Errors
    /// As for [`get`](Self::get).
    pub fn get_mut<T: Element>(&mut self, buffer: Buffer<T>) -> Result<&mut [T]> {
        let buffer = buffer.host_side();
        let bytes = self.bytes_of(buffer)?.len() as u64;
        // SAFETY: no run has the frame, and `&mut self` excludes every other borrow of its bytes.
        Ok(bytemuck::cast_slice_mut(unsafe { &mut *self.pointer(buffer.index(), 0..bytes) }))
    }

    /// Sets a scalar for this frame's runs.
    ///
    /// # Errors
    /// If the value is outside the scalar's range, or the scalar is of another graph.
    pub fn set<T: Number>(&mut self, scalar: Scalar<T>, value: T) -> Result<()> {
        self.set_bits(scalar.key, ParameterInfo::bits(value))
    }

    /// Sets a length for this frame's runs and slices. A run gives a device length its own value.
    ///
    /// # Errors
    /// If the value is above the length's bound, or the length is of another graph.
    pub fn set_len(&mut self, length: Length, value: usize) -> Result<()> {
        self.set_bits(length.0.key, value as u64)
    }

    /// A length's value: the one that was set, or for a device length the one that the last run gave
    /// it. If that was in a loop, it is that of the last turn.
    ///
    /// # Errors
    /// If the length is of another graph.
    pub fn len(&self, length: Length) -> Result<usize> {
        self.0.plan.graph.buffers.parameter(length.0.key)?;
        Ok(self.length(length.0) as usize)
    }

    fn length(&self, length: Variable) -> u64 {
        self.0.parameters[length.key.index()]
    }

    /// Binds a lasting buffer to a slot for this frame's runs, in place of any bound at load.
    ///
    /// # Errors
    /// If the slot is of another graph, or the buffer does not have the slot's executor, kind of
    /// memory and length.
    pub fn bind<T: Element>(
        &mut self,
        slot: Slot<T>,
        buffer: &impl LastingBuffer<T>,
    ) -> Result<()> {
        let bound = Bound::new(slot, buffer)?.checked(&self.0.plan, &self.0.devices)?;
        self.0.bound.retain(|old| old.slot != bound.slot);
        self.0.bound.push(bound);
        Ok(())
    }

    /// How many turns a loop or a branch made in its last run, also if that failed or was cancelled.
    ///
    /// # Errors
    /// If `op` is not a loop or a branch of its graph. One within a body does not count.
    pub fn turns(&self, op: NodeIndex) -> Result<u64> {
        self.0.plan.graph.ensure_has(op)?;
        let number = self.0.plan.loop_number(op.index() as u32).ok_or_else(|| {
            let name = self.0.plan.graph.dag[op].name();
            Error::invalid(format!("op `{name}` is not a loop or a branch"))
        })?;
        Ok(self.0.turns.get(number).copied().unwrap_or(0))
    }

    /// The timeline of its last run, which was started with
    /// [`RunOptions::profile`](crate::RunOptions::profile). Of a failed run, it has the ops that ran.
    ///
    /// # Errors
    /// If the last run was not profiled, or its times could not be taken.
    pub fn profile(&self) -> Pending<Profile> {
        match self.0.reading.clone() {
            Some(reading) => measure::profile(&self.0.devices[0], vec![reading], 0),
            None => Pending::ready(Err(Error::invalid(
                "the frame's last run was not started with `RunOptions::profile`",
            ))),
        }
    }

    /// Marks the frame as left to a dropped run. Returns the bindings, which the run's claims make
    /// needless.
    pub(crate) fn abandon(&mut self) -> Vec<Bound> {
        self.0.block.abandon();
        std::mem::take(&mut self.0.bound)
    }

    /// Drops the buffers and the ordinary memory that the frame has been given.
    pub(crate) fn let_go(&mut self) {
        self.0.bound.clear();
        self.0.attached.clear();
    }

    pub(crate) fn set_bits(&mut self, key: Key, bits: u64) -> Result<()> {
        self.0.plan.graph.buffers.parameter(key)?.check(Some(bits))?;
        (self.0.parameters[key.index()], self.0.is_set[key.index()]) = (bits, true);
        Ok(())
    }

    /// The size of a buffer's slice.
    fn visible_bytes(&self, buffer: Key) -> Result<u64> {
        // A forked child does not have pinned memory.
        self.0.devices[0].reactor.process.ensure_current()?;
        let info = self.0.plan.graph.buffers.buffer(buffer)?;
        if info.storage != Storage::Frame {
            return Err(ErrorKind::WrongSpace {
                buffer: info.name.to_string(),
                needed: Space::Pinned,
            }
            .into());
        }
        Ok(self.current_bytes(buffer.index()))
    }

    /// The size of a buffer with the frame's lengths.
    fn current_bytes(&self, buffer: usize) -> u64 {
        let info = &self.0.plan.graph.buffers.list[buffer];
        info.len.at(&|it| self.length(it)) * info.element.size
    }

    /// Some bytes of a buffer that is in the frame.
    fn pointer(&self, buffer: usize, bytes: Range<u64>) -> *mut [u8] {
        let offset = self.0.plan.schedule.offsets[buffer];
        assert!(bytes.start <= bytes.end && offset + bytes.end <= self.0.block.bytes);
        let start =
            self.0.block.host_bytes().cast::<u8>().wrapping_add((offset + bytes.start) as usize);
        std::ptr::slice_from_raw_parts_mut(start, (bytes.end - bytes.start) as usize)
    }
}

impl<T: Element> Index<Buffer<T>> for Frame {
    type Output = [T];

    #[track_caller]
    fn index(&self, buffer: Buffer<T>) -> &[T] {
        self.get(buffer).expect("the buffer is not in this frame")
    }
}

impl<T: Element> IndexMut<Buffer<T>> for Frame {
    #[track_caller]
    fn index_mut(&mut self, buffer: Buffer<T>) -> &mut [T] {
        self.get_mut(buffer).expect("the buffer is not in this frame")
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frame")
            .field("graph", &self.0.plan.graph.name())
            .field("bytes", &self.0.block.bytes)
            .finish()
    }
}
