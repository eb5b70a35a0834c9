//! Lasting buffers: memory that outlives runs, and the order in which work and the host access it.

mod claim;
mod history;
mod order;
mod poison;
mod spans;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use crate::base::lock::{Mutex, rank};
pub(crate) use claim::{Claim, Claims, Effect, Scope, SidesAfter};
pub(crate) use history::Caller;
use history::History;
pub(crate) use order::{Conflict, Follows, Part, Touch};
use poison::Poison;
pub(crate) use spans::Spans;

use crate::base::byte_rect::ByteRect;
use crate::base::device::Space;
use crate::base::element::{Element, ElementType};
use crate::base::error::{Error, ErrorKind, Result};
use crate::graph::checked_bytes;
use crate::kernel::Mode;
use crate::runtime::Runtime;
use crate::runtime::memory::{Liveness, PoolAlloc, Request, UserRef};
use crate::runtime::reactor::Submission;

/// What can be bound to a slot: a [`DeviceBuffer`](crate::DeviceBuffer), a
/// [`HostBuffer`](crate::HostBuffer), or the device side of a [`Tensor`](crate::Tensor). Sealed.
pub trait LastingBuffer<T>: HasRange<Element = T> {}

/// Seals [`LastingBuffer`], and gives the crate the bytes behind it.
pub trait HasRange {
    type Element;
    #[doc(hidden)]
    fn buffer_range(&self) -> Result<BufferRange>;
}

/// One of the two copies of a [`Tensor`](crate::Tensor)'s elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Side {
    /// In pinned host memory.
    Host,
    /// On the device.
    Device,
}

/// The side of a tensor that is newer once all work so far has ended, or `None` if they are equal.
/// It changes only under the runtime's order lock.
pub(crate) type Newer = Arc<Mutex<Option<Side>>>;

/// The memory of one lasting buffer, with the record of who uses it.
pub(crate) struct Lasting {
    pub runtime: Arc<Runtime>,
    pub name: Arc<str>,
    pub space: Space,
    pub address: u64,
    pub bytes: u64,
    history: Mutex<History, { rank::HISTORY }>,
    poison: Poison,
    /// Dropped before `owner`, which may wait for it to end.
    pub liveness: Liveness,
    /// Set if this is a side of a tensor.
    newer: Option<Newer>,
    /// Keeps the memory allocated: a `PoolAlloc`, or memory that a user handed over.
    #[cfg_attr(not(feature = "cudarc_0_19"), expect(dead_code, reason = "it is only kept alive"))]
    pub owner: Box<dyn Any + Send + Sync>,
}

/// Bytes of a lasting buffer that a user holds.
#[derive(Clone)]
pub struct BufferRange {
    pub(crate) memory: Arc<Lasting>,
    pub(crate) user_ref: UserRef,
    pub(crate) rect: ByteRect,
    /// Whether the range covers the buffer's whole length.
    pub(crate) is_whole: bool,
}

/// The host's borrow of a lasting buffer, shared or exclusive as with a `RefCell`. Work that
/// conflicts with it is refused until it is dropped.
pub(crate) struct HostBorrow {
    pub range: BufferRange,
    writes: bool,
}

/// The request for a lasting buffer of `len` elements.
pub(crate) fn request<T: Element>(name: &Arc<str>, space: Space, len: usize) -> Result<Request> {
    let bytes = checked_bytes(name, ElementType::of::<T>(), len as u64)?;
    Ok(Request { owner: name.clone(), space, bytes, items: len as u64 })
}

impl BufferRange {
    /// The whole of a new buffer.
    pub(crate) fn new(
        runtime: &Arc<Runtime>,
        name: Arc<str>,
        mut alloc: PoolAlloc,
        newer: Option<Newer>,
    ) -> Self {
        let (user_ref, PoolAlloc { space, address, bytes, .. }) = (alloc.user_ref(), &alloc);
        let (space, rect) = (*space, ByteRect::line(*address, *bytes));
        let liveness = alloc.liveness.clone();
        // SAFETY: `alloc` owns `rect`, in the `space` that is set below.
        let memory = unsafe { Lasting::new(runtime, name, rect, alloc) };
        let memory = Lasting { space, newer, liveness, ..memory };
        Self { user_ref, ..Self::whole(memory) }
    }

    pub(crate) fn whole(memory: impl Into<Arc<Lasting>>) -> Self {
        let memory = memory.into();
        let rect = ByteRect::line(memory.address, memory.bytes);
        Self { memory, user_ref: UserRef::default(), rect, is_whole: true }
    }

    /// The same bytes with a history of their own, for work that has claimed them and orders its
    /// own pieces among themselves.
    ///
    /// # Safety
    /// The alias is used only within the caller's turn on the original, and only as claimed there.
    pub(crate) unsafe fn alias(&self) -> Self {
        let Lasting { runtime, name, space, address, bytes, .. } = &*self.memory;
        let all = ByteRect::line(*address, *bytes);
        // SAFETY: the original buffer is the owner and keeps `all` allocated, in the `space` that
        // is set below. The caller's claim keeps its other users away.
        let memory = unsafe { Lasting::new(runtime, name.clone(), all, self.memory.clone()) };
        let memory = Lasting { space: *space, liveness: self.memory.liveness.clone(), ..memory };
        Self { memory: Arc::new(memory), user_ref: UserRef::default(), ..*self }
    }

    /// Poisons a new buffer, so that nothing reads what its memory held before.
    pub(crate) fn unwritten(self) -> Self {
        let cause = ErrorKind::NoValues { buffer: String::new(), bytes: 0..0 };
        self.memory.poison.add(self.rect.runs(), &cause.into());
        self
    }

    /// The range's poisoned elements. Exact once all work on the buffer so far has ended.
    pub(crate) fn poisoned<T>(&self) -> Vec<Range<usize>> {
        let element = |address: u64| (address - self.rect.start) as usize / size_of::<T>();
        let runs = self.memory.poison.within(self.rect).into_iter();
        runs.map(|run| element(run.start)..element(run.end - 1) + 1).collect()
    }

    /// Borrows the bytes for the host without waiting. Fails if they are in use, stale or poisoned.
    pub(crate) fn borrow_on_host(self, mode: Mode) -> Result<HostBorrow> {
        let claim = self.claim(mode);
        self.borrow_with_claim(&claim)
    }

    /// As [`borrow_on_host`](Self::borrow_on_host), with a claim on this range that the caller has
    /// made.
    pub(crate) fn borrow_with_claim(self, claim: &Claim) -> Result<HostBorrow> {
        let (memory, writes) = (&*self.memory, claim.mode.writes());
        memory.runtime.reactor.process.ensure_current()?;
        let order = memory.runtime.order.lock();
        let mut history = memory.history.lock();
        memory.ensure_accessible(&history, claim)?;
        if history.users(writes).next().is_some() {
            return Err(memory.in_use("work in flight; await that, or the buffer's `idle`"));
        }
        claim.ensure_unpoisoned(&claim.footprint())?;
        history.borrows += 1;
        history.is_borrowed_mutably = writes;
        drop((history, order));
        Ok(HostBorrow { range: self, writes })
    }
}

impl Lasting {
    /// Device memory that lives as long as `owner`.
    ///
    /// # Safety
    /// `rect` is contiguous memory that `runtime`'s device can read and write for as long as `owner`
    /// lives. Nothing uses it in conflict with work on the result.
    pub unsafe fn new(
        runtime: &Arc<Runtime>,
        name: Arc<str>,
        rect: ByteRect,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self {
            runtime: runtime.clone(),
            name,
            space: Space::Device,
            address: rect.start,
            bytes: rect.bytes,
            history: Mutex::default(),
            poison: Poison::default(),
            liveness: Liveness::default(),
            newer: None,
            owner: Box::new(owner),
        }
    }

    /// All work on the buffer so far ends with these.
    pub fn last_submissions(&self) -> Vec<Arc<Submission>> {
        self.history.lock().users(true).map(|user| user.end.clone()).collect()
    }

    fn side(&self) -> Side {
        if self.space == Space::Device { Side::Device } else { Side::Host }
    }

    fn in_use(&self, by: &'static str) -> Error {
        ErrorKind::InUse { buffer: self.name.to_string(), by }.into()
    }

    /// Fails if this is the stale side of a tensor.
    pub fn ensure_current(&self) -> Result<()> {
        let newer = self.newer.as_ref().and_then(|newer| *newer.lock());
        let (side, remedy) = match newer.filter(|&newer| newer != self.side()) {
            None => return Ok(()),
            Some(Side::Host) => ("device", "upload"),
            Some(Side::Device) => ("host", "download"),
        };
        Err(ErrorKind::Stale { tensor: self.name.to_string(), side, remedy }.into())
    }

    /// Fails if `claim` conflicts with a host borrow, or needs the contents of a stale side.
    fn ensure_accessible(&self, history: &History, claim: &Claim) -> Result<()> {
        if history.is_borrowed_mutably || (claim.mode.writes() && history.borrows > 0) {
            return Err(self.in_use("the host; drop its slice, or await the call that changes it"));
        }
        if claim.needs_current { self.ensure_current() } else { Ok(()) }
    }

    /// Records which side of a tensor a write leaves the newer. The caller holds the order lock.
    fn note_write(&self, sides_after: SidesAfter) {
        match (&self.newer, sides_after) {
            (Some(newer), SidesAfter::WrittenIsNewer) => *newer.lock() = Some(self.side()),
            (Some(newer), SidesAfter::Equal) => *newer.lock() = None,
            _ => {}
        }
    }
}

impl HostBorrow {
    /// Records that the host writes the buffer. That clears all poison, and makes a tensor's other
    /// side stale.
    pub fn note_write(&self) {
        let memory = &self.range.memory;
        let _order = memory.runtime.order.lock();
        memory.note_write(SidesAfter::WrittenIsNewer);
        memory.poison.cure(std::iter::once(0..u64::MAX));
    }

    /// Fails if a user can reach the memory other than through its owner and this borrow.
    pub fn ensure_unshared(&self) -> Result<()> {
        match self.range.user_ref.clones() {
            // The owner's reference and this borrow's.
            ..=2 => Ok(()),
            _ => Err(self.range.memory.in_use("a program, a frame or a handle to it; drop that")),
        }
    }

    /// A pointer to the elements, if the memory is the host's. Write to it only if the borrow is
    /// mutable.
    pub fn elements<T>(&self) -> *mut [T] {
        let ByteRect { start, bytes, .. } = self.range.rect;
        let start = std::ptr::with_exposed_provenance_mut(start as usize);
        std::ptr::slice_from_raw_parts_mut(start, bytes as usize / size_of::<T>())
    }
}

impl Drop for HostBorrow {
    fn drop(&mut self) {
        let mut history = self.range.memory.history.lock();
        history.borrows -= 1;
        history.is_borrowed_mutably &= !self.writes;
    }
}
