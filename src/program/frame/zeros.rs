//! Keeps old bytes out of sight in a frame: those of the pool, and the results of an earlier run.
//!
//! A frame of `Program::map` is not zeroed when it is made, so that an item costs by its size and not by
//! its bound. Each of its buffers has a first part that holds values, and that part grows, with zeros,
//! just before anything could read more.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::{Frame, MAX_BYTES_ZEROED_INLINE};
use crate::base::lock::Mutex;
use crate::base::pending::Pending;
use crate::graph::{Body, Storage};
use crate::kernel::Mode;
use crate::plan::Planned;
use crate::runtime::Runtime;

/// Searching more ops than this for the bytes to zero is left to a worker.
const MAX_OPS_SEARCHED_INLINE: usize = 1000;

/// By buffer index, how many of its bytes have values. A buffer with no entry has none.
#[derive(Default)]
pub(super) struct Unzeroed(Mutex<BTreeMap<usize, u64>>);

/// What a run needs of one buffer of its frame, from least to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    /// A copy overwrites it as far as its length says.
    Nothing,
    /// Values as far as its length says.
    Visible,
    /// Values up to its bound.
    All,
}

/// The buffers of a frame that a plan's ops use.
pub(in crate::program) struct FrameUses(Vec<(usize, Need)>);

impl FrameUses {
    pub fn new(Planned { graph, .. }: &Planned) -> Self {
        let mut needs = BTreeMap::new();
        for op in graph.dag.node_weights() {
            for access in &op.accesses {
                let info = &graph.buffers.list[access.buffer()];
                if info.storage != Storage::Frame {
                    continue;
                }
                let is_whole = access.is_contiguous()
                    && access.span() == [0.into(), info.len.times(info.element.size)];
                let need = match (&op.body, access.mode) {
                    (Body::Copy | Body::Checkpoint, Mode::Write) if is_whole => Need::Nothing,
                    _ if is_whole && !info.len.follows_device() => Need::Visible,
                    _ => Need::All,
                };
                let most = needs.entry(access.buffer()).or_insert(need);
                *most = need.max(*most);
            }
        }
        Self(needs.into_iter().collect())
    }
}

impl Frame {
    /// # Safety
    /// Nothing else uses or borrows these bytes.
    unsafe fn zero(&self, buffer: usize, bytes: Range<u64>) {
        let bytes = self.pointer(buffer, bytes);
        // SAFETY: they are within the frame's block, and the caller has them to itself.
        unsafe { bytes.cast::<u8>().write_bytes(0, bytes.len()) };
    }

    /// Gives values to the first `bytes` bytes of a buffer, where they have none yet.
    pub(super) fn define(&self, buffer: usize, bytes: u64) {
        let Some(Unzeroed(defined)) = &self.0.unzeroed else { return };
        let mut defined = defined.lock();
        let defined = defined.entry(buffer).or_default();
        if *defined < bytes {
            // SAFETY: no slice reaches past the defined bytes, and a run has no `&Frame` to give.
            unsafe { self.zero(buffer, *defined..bytes) };
            *defined = bytes;
        }
    }

    /// Notes that the first `bytes` bytes of a buffer have been overwritten.
    pub(super) fn note_defined(&mut self, buffer: usize, bytes: u64) {
        if let Some(Unzeroed(defined)) = &mut self.0.unzeroed {
            let defined = defined.get_mut().entry(buffer).or_default();
            *defined = bytes.max(*defined);
        }
    }

    /// The bytes of a buffer that a run with the frame's lengths overwrites, or else may read.
    fn used_bytes(&self, buffer: usize, need: Need) -> u64 {
        match need {
            Need::All => self.0.plan.graph.buffers.list[buffer].bytes(),
            Need::Nothing | Need::Visible => self.current_bytes(buffer),
        }
    }

    /// How many bytes of the frame a run with its lengths uses.
    pub(in crate::program) fn bytes_used(&self, uses: &FrameUses) -> u64 {
        uses.0.iter().map(|&(buffer, need)| self.used_bytes(buffer, need)).sum()
    }

    /// Each buffer with the bytes of it that must have values before a run.
    fn needs<'a>(&'a self, uses: &'a FrameUses) -> impl Iterator<Item = (usize, u64)> {
        let uses = uses.0.iter().take_while(|_| self.0.unzeroed.is_some());
        let read = uses.filter(|(_, need)| *need > Need::Nothing);
        read.map(|&(buffer, need)| (buffer, self.used_bytes(buffer, need)))
    }

    /// Whether [`define_for_run`](Self::define_for_run) has so little to do that any thread may call it.
    pub(in crate::program) fn is_quick_to_define(&self, uses: &FrameUses) -> bool {
        let Some(Unzeroed(defined)) = &self.0.unzeroed else { return true };
        let defined = defined.lock();
        let missing =
            |(buffer, bytes): (_, u64)| bytes.saturating_sub(*defined.get(&buffer).unwrap_or(&0));
        self.needs(uses).map(missing).sum::<u64>() <= MAX_BYTES_ZEROED_INLINE
    }

    pub(in crate::program) fn define_for_run(&self, uses: &FrameUses) {
        self.needs(uses).for_each(|(buffer, bytes)| self.define(buffer, bytes));
    }

    /// Notes what a run has overwritten. It has succeeded, and the frame has its device lengths.
    pub(in crate::program) fn note_results(&mut self, uses: &FrameUses) {
        if self.0.unzeroed.is_some() {
            for &(buffer, need) in uses.0.iter().filter(|(_, need)| *need == Need::Nothing) {
                self.note_defined(buffer, self.used_bytes(buffer, need));
            }
        }
    }

    /// Zeroes the bytes that a run could have written, except those that it reads first.
    pub(crate) fn without_results(self) -> Pending<Self> {
        let runtime = self.0.devices[0].clone();
        if !runtime.reactor.process.is_current() {
            return Pending::ready(Ok(self));
        }
        let is_small = self.0.block.bytes <= MAX_BYTES_ZEROED_INLINE
            && self.0.plan.schedule.steps.len() <= MAX_OPS_SEARCHED_INLINE;
        let zero = move |_: &Arc<Runtime>| {
            for (buffer, bytes) in self.results() {
                // SAFETY: this closure owns the frame.
                unsafe { self.zero(buffer, bytes) };
            }
            Ok(self)
        };
        if is_small {
            return Pending::ready(zero(&runtime));
        }
        Pending::new(runtime.spawn(&runtime.reactor.allocators, zero))
    }

    /// The bytes of each buffer that a run may write without having read them.
    fn results(&self) -> Vec<(usize, Range<u64>)> {
        let Planned { graph, schedule, .. } = &*self.0.plan;
        let ops = schedule.steps.iter().map(|step| step.op);
        let is_here = |buffer: usize| graph.buffers.list[buffer].storage == Storage::Frame;
        let mut results = Vec::new();
        for (buffer, mut footprint) in graph.footprints(ops, &self.0.parameters, &is_here) {
            let info = &graph.buffers.list[buffer];
            // Raising the length of a result would show an earlier run's elements.
            let visible = self.current_bytes(buffer);
            let is_all_written = footprint.writes.gaps(&(0..visible)).next().is_none();
            let is_result =
                self.0.plan.usage[buffer].written && !self.0.plan.usage[buffer].reads_old;
            if is_result && is_all_written && visible < info.bytes() {
                footprint.writes.insert(visible..info.bytes());
            }
            let unread = footprint.writes.iter().flat_map(|run| footprint.needs.gaps(run));
            // The views of a run that was refused may reach past their buffers.
            let within = unread.map(|run| run.start..run.end.min(info.bytes()));
            results.extend(within.filter(|run| !run.is_empty()).map(|run| (buffer, run)));
        }
        results
    }
}
