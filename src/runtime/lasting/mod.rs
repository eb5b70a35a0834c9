//! Memory that outlives runs, and the order in which work and the host take their turns on it.

mod claim;
mod poison;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use crate::base::lock::{Mutex, rank};
pub(crate) use claim::{Claim, Claims, Scope, SidesAfter};
use poison::Poison;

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

/// The side of a tensor that is ahead of the other, once all work so far has ended. It changes
/// only under the runtime's order lock.
pub(crate) type Newer = Arc<Mutex<Option<Side>>>;

pub(crate) struct Lasting {
    pub runtime: Arc<Runtime>,
    pub name: Arc<str>,
    pub space: Space,
    pub address: u64,
    pub bytes: u64,
    history: Mutex<History, { rank::HISTORY }>,
    poison: Poison,
    liveness: Liveness,
    /// Set if this is a side of a tensor.
    newer: Option<Newer>,
    /// A block of the pool, or memory that a user handed over.
    #[cfg_attr(not(feature = "cudarc_0_19"), expect(dead_code, reason = "it is only kept alive"))]
    pub owner: Box<dyn Any + Send + Sync>,
}

#[derive(Default)]
struct History {
    writer: Option<Arc<Submission>>,
    /// Those since the writer.
    readers: Vec<Arc<Submission>>,
    borrows: usize,
    /// Then there is only the one loan.
    is_borrowed_mutably: bool,
}

/// Bytes of a lasting buffer that a user holds.
#[derive(Clone)]
pub struct BufferRange {
    pub(crate) memory: Arc<Lasting>,
    pub(crate) user_ref: UserRef,
    pub(crate) rect: ByteRect,
    /// Whether it is all that the buffer has in use.
    pub(crate) is_whole: bool,
}

/// The host's turn on a lasting buffer. Work that conflicts with it is refused meanwhile.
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

    pub(crate) fn whole(memory: Lasting) -> Self {
        let rect = ByteRect::line(memory.address, memory.bytes);
        Self { memory: Arc::new(memory), user_ref: UserRef::default(), rect, is_whole: true }
    }

    /// The same bytes with a history of their own, for work that holds a claim on them and orders
    /// its parts by itself.
    ///
    /// # Safety
    /// The alias is used only while the caller has its turn on the original, and as it has claimed.
    pub(crate) unsafe fn alias(&self) -> Self {
        let Lasting { runtime, name, space, address, bytes, .. } = &*self.memory;
        let all = ByteRect::line(*address, *bytes);
        // SAFETY: the original buffer is the owner and keeps `all` allocated, in the `space` that
        // is set below. The caller's claim keeps its other users away.
        let memory = unsafe { Lasting::new(runtime, name.clone(), all, self.memory.clone()) };
        let memory = Lasting { space: *space, liveness: self.memory.liveness.clone(), ..memory };
        Self { memory: Arc::new(memory), user_ref: UserRef::default(), ..*self }
    }

    /// Its poisoned elements, once all work on the buffer so far has ended.
    pub(crate) fn poisoned<T>(&self) -> Vec<Range<usize>> {
        let element = |address: u64| (address - self.rect.start) as usize / size_of::<T>();
        let runs = self.memory.poison.within(self.rect).into_iter();
        runs.map(|run| element(run.start)..element(run.end - 1) + 1).collect()
    }

    /// Gives the host its turn now, or says what is in the way.
    pub(crate) fn borrow_on_host(self, mode: Mode) -> Result<HostBorrow> {
        let claim = self.claim(mode);
        self.borrow_with_claim(&claim)
    }

    pub(crate) fn borrow_with_claim(self, claim: &Claim) -> Result<HostBorrow> {
        let (memory, writes) = (&*self.memory, claim.mode.writes());
        memory.runtime.reactor.process.ensure_current()?;
        let order = memory.runtime.order.lock();
        let mut history = memory.history.lock();
        memory.ensure_accessible(&history, claim)?;
        let readers = history.readers.iter().filter(|_| writes);
        if history.writer.iter().chain(readers).any(|submission| !submission.is_finished()) {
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

    /// The submissions that all work on it so far ends with.
    pub fn last_submissions(&self) -> Vec<Arc<Submission>> {
        let history = self.history.lock();
        history.writer.iter().chain(&history.readers).cloned().collect()
    }

    fn side(&self) -> Side {
        if self.space == Space::Device { Side::Device } else { Side::Host }
    }

    fn in_use(&self, by: &'static str) -> Error {
        ErrorKind::InUse { buffer: self.name.to_string(), by }.into()
    }

    pub fn ensure_current(&self) -> Result<()> {
        let newer = self.newer.as_ref().and_then(|newer| *newer.lock());
        let (side, remedy) = match newer.filter(|&newer| newer != self.side()) {
            None => return Ok(()),
            Some(Side::Host) => ("device", "upload"),
            Some(Side::Device) => ("host", "download"),
        };
        Err(ErrorKind::Stale { tensor: self.name.to_string(), side, remedy }.into())
    }

    fn ensure_accessible(&self, history: &History, claim: &Claim) -> Result<()> {
        if history.is_borrowed_mutably || (claim.mode.writes() && history.borrows > 0) {
            return Err(self.in_use("the host; drop its slice, or await the call that changes it"));
        }
        if claim.needs_current { self.ensure_current() } else { Ok(()) }
    }

    fn note_write(
        &self,
        history: &mut History,
        writer: Option<Arc<Submission>>,
        sides_after: SidesAfter,
    ) {
        (history.writer, history.readers) = (writer, Vec::new());
        match (&self.newer, sides_after) {
            (Some(newer), SidesAfter::WrittenIsNewer) => *newer.lock() = Some(self.side()),
            (Some(newer), SidesAfter::Equal) => *newer.lock() = None,
            _ => {}
        }
    }
}

impl HostBorrow {
    /// Notes that the host writes the buffer, which ends any poison and outdates any other side.
    pub fn note_write(&self) {
        let memory = &self.range.memory;
        let _order = memory.runtime.order.lock();
        memory.note_write(&mut memory.history.lock(), None, SidesAfter::WrittenIsNewer);
        memory.poison.cure(std::iter::once(0..u64::MAX));
    }

    /// Refuses memory that a user can reach other than through its owner and this loan.
    pub fn ensure_unshared(&self) -> Result<()> {
        match self.range.user_ref.clones() {
            ..=2 => Ok(()),
            _ => Err(self.range.memory.in_use("a program, a frame or a handle to it; drop that")),
        }
    }

    /// The elements of host memory, which may be written only if the loan was made for that.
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
