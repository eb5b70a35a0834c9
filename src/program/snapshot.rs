//! What a checkpoint yields, and the work that hands it over.
//!
//! A large checkpoint is downloaded into pinned memory of its own, which its snapshot then owns. A small
//! one is downloaded into the frame, where it can replay, and is copied out of that.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use futures::channel::oneshot;

use super::run_state::RunState;
use crate::base::device::Space;
use crate::base::element::Element;
use crate::base::error::{Error, Result};
use crate::base::fork::Process;
use crate::graph::{ALIGN, Access, View};
use crate::runtime::memory::{Booking, PoolAlloc, Request};
use crate::runtime::reactor::{Ending, Pace, Start, Work};

/// The views that a checkpoint names, as they were at that point of a run. Clones share the memory, and a
/// later checkpoint can use it again once all have been dropped.
#[derive(Clone)]
pub struct Snapshot(Arc<Inner>);

struct Inner {
    /// Each view, with its place in `memory`.
    views: Vec<(Access, Range<usize>)>,
    memory: Memory,
}

enum Memory {
    Copied { bytes: Vec<u8>, _booking: Option<Booking> },
    Pinned(PoolAlloc, Process),
}

impl Snapshot {
    /// The elements of one of the checkpoint's views, without a copy. A 2-D region comes row after row.
    ///
    /// # Errors
    /// If the checkpoint does not name this view, or this is a forked child process.
    pub fn as_slice<T: Element>(&self, view: impl Into<View<T>>) -> Result<&[T]> {
        let wanted = view.into().read();
        let is_wanted =
            |access: &Access| access.names_same_bytes(&wanted) && wanted.error.is_none();
        let found = self.0.views.iter().find(|(access, _)| is_wanted(access));
        let (_, place) =
            found.ok_or_else(|| Error::invalid("the checkpoint does not name this view"))?;
        Ok(bytemuck::cast_slice(match &self.0.memory {
            Memory::Copied { bytes, .. } => &bytes[place.clone()],
            Memory::Pinned(alloc, process) => {
                process.ensure_current()?;
                let start = alloc.host_bytes().cast::<u8>().wrapping_add(place.start);
                // SAFETY: the checkpoint's download has written these bytes of the allocation, and nothing
                // writes to it any more.
                unsafe { std::slice::from_raw_parts(start, place.len()) }
            }
        }))
    }

    /// As [`as_slice`](Self::as_slice), copied into a `Vec`.
    ///
    /// # Errors
    /// As for [`as_slice`](Self::as_slice).
    pub fn get<T: Element>(&self, view: impl Into<View<T>>) -> Result<Vec<T>> {
        self.as_slice(view).map(<[T]>::to_vec)
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot").field("views", &self.0.views.len()).finish_non_exhaustive()
    }
}

fn owner(run_state: &RunState) -> Arc<str> {
    format!("checkpoints of {}", run_state.program.plan.0.graph.name()).into()
}

/// Takes the memory for a segment that is a large checkpoint. If this returns false, the segment must not
/// be submitted: it is started again on a worker, or its reader gets the error while the run goes on.
pub(super) fn has_memory(run_state: &RunState, segment: usize, start: &mut Start<'_>) -> bool {
    let Some(bytes) = run_state.program.segments[segment].snapshot_bytes else { return true };
    if run_state.snapshot_address(segment).is_some() {
        return true;
    }
    let runtime = &run_state.program.runtime;
    let request = Request::untyped(&owner(run_state), Space::Pinned, bytes);
    let memory = match runtime.memory.reuse(&request) {
        Some(spare) => Ok(spare),
        None if start.may_block() => runtime.reactor.stop_on_fault(runtime.memory.at_once(request)),
        None => {
            start.retry_on_worker();
            return false;
        }
    };
    let has_memory = memory.is_ok();
    run_state.keep_snapshot(segment, memory);
    has_memory
}

/// Follows a checkpoint's downloads, and sends their bytes to whoever awaits the checkpoint.
pub(super) struct TakeSnapshot {
    pub run_state: Arc<RunState>,
    pub segment: usize,
    pub sender: Option<oneshot::Sender<Result<Snapshot>>>,
}

impl TakeSnapshot {
    /// Each view, with the hidden buffer that it has been downloaded to.
    fn views(&self) -> impl Iterator<Item = (&Access, &Access)> {
        let accesses = &self.run_state.program.first_op(self.segment).accesses;
        accesses.iter().zip(&accesses[accesses.len() / 2..])
    }

    fn lend(&self, alloc: PoolAlloc) -> Snapshot {
        let views = self.views().map(|(view, copy)| {
            // With no address for the memory, this is an offset in it.
            let rect = self.run_state.resolver().rect(copy);
            (view.clone(), rect.start as usize..rect.end() as usize)
        });
        let memory = Memory::Pinned(alloc, self.run_state.program.runtime.reactor.process);
        Snapshot(Arc::new(Inner { views: views.collect(), memory }))
    }

    fn copy_out(&self) -> Snapshot {
        let (resolver, align) = (self.run_state.resolver(), ALIGN as usize);
        let total: u64 = self.views().map(|(_, copy)| resolver.rect(copy).bytes).sum();
        let request = Request::untyped(&owner(&self.run_state), Space::Host, total);
        let booking = (total > 0).then(|| self.run_state.program.runtime.memory.book(request));
        // Each view starts where any type of element may.
        let mut bytes = vec![0; total as usize + self.views().count() * align];
        let mut next = 0;
        let views = self.views().map(|(view, copy)| {
            let rect = resolver.rect(copy);
            let start = std::ptr::with_exposed_provenance::<u8>(rect.start as usize);
            // SAFETY: the checkpoint's downloads have ended, no other op names this hidden buffer,
            // and the run holds the frame.
            let from = unsafe { std::slice::from_raw_parts(start, rect.bytes as usize) };
            next += bytes[next..].as_ptr().align_offset(align);
            let place = next..next + from.len();
            bytes[place.clone()].copy_from_slice(from);
            next = place.end;
            (view.clone(), place)
        });
        let views = views.collect();
        Snapshot(Arc::new(Inner { views, memory: Memory::Copied { bytes, _booking: booking } }))
    }
}

impl Work for TakeSnapshot {
    fn pace(&self) -> Pace {
        let is_lent = self.run_state.program.segments[self.segment].snapshot_bytes.is_some();
        Pace::quick_if(is_lent || self.sender.as_ref().is_none_or(oneshot::Sender::is_canceled))
    }

    fn start(&mut self, start: &mut Start<'_>) -> Result<()> {
        if !self.run_state.may_show(start, self.segment)? {
            return Ok(());
        }
        self.run_state.mark_reading(self.segment)?;
        let memory = self.run_state.take_snapshot(self.segment);
        if let Some(sender) = self.sender.take_if(|sender| !sender.is_canceled()) {
            _ = sender.send(memory.map_or_else(|| Ok(self.copy_out()), |it| Ok(self.lend(it?))));
        }
        Ok(())
    }

    fn finish(self: Box<Self>, mut ending: Ending<'_>) {
        if let (Some(sender), Err(error)) = (self.sender, ending.first_error.result()) {
            _ = sender.send(Err(error));
        }
        self.run_state.submission_ended(Some(self.segment), &mut ending);
    }
}
