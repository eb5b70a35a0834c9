//! Lasting buffers bound to a graph's slots.

use std::fmt;
use std::sync::Arc;

use crate::base::device::Space;
use crate::base::element::Element;
use crate::base::error::{Error, ErrorKind, Result};
use crate::graph::usage::Usage;
use crate::graph::{Graph, Key, Slot, host_value};
use crate::kernel::Mode;
use crate::plan::Planned;
use crate::program::ranks::Ranks;
use crate::runtime::Runtime;
use crate::runtime::lasting::{BufferRange, Claim, LastingBuffer};

/// Lasting buffers for [`Executor::load_with`](crate::Executor::load_with). The program keeps them
/// alive. [`Frame::bind`](crate::Frame::bind) overrides one for a frame.
#[derive(Clone, Default)]
#[must_use]
pub struct Bindings {
    slots: Vec<Result<Bound>>,
    pub(crate) ranks: Option<Arc<Ranks>>,
}

/// A slot, and the range of a lasting buffer that is bound to it.
#[derive(Clone)]
pub(crate) struct Bound {
    pub slot: Key,
    pub range: BufferRange,
}

impl Bindings {
    /// No bindings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Binds `buffer` to the slot, in place of any earlier binding. Loading fails unless the buffer
    /// has the slot's length and kind of memory, and belongs to the slot's executor.
    pub fn bind<T: Element>(mut self, slot: Slot<T>, buffer: &impl LastingBuffer<T>) -> Self {
        self.slots.push(Bound::new(slot, buffer));
        self
    }

    pub(crate) fn of(slots: impl Iterator<Item = Bound>) -> Self {
        Self { slots: slots.map(Ok).collect(), ranks: None }
    }

    pub(crate) fn checked(self, plan: &Planned, devices: &[Arc<Runtime>]) -> Result<Vec<Bound>> {
        self.slots.into_iter().map(|bound| bound?.checked(plan, devices)).collect()
    }
}

pub(crate) fn misbound(plan: &Planned, slot: usize, problem: String) -> Error {
    ErrorKind::Binding { slot: plan.graph.buffers.list[slot].name.to_string(), problem }.into()
}

impl Bound {
    /// A new slot that is just like a buffer, and its binding to that.
    pub fn declare<T: Element>(graph: &mut Graph, range: BufferRange) -> (Slot<T>, Self) {
        let (name, len) = (&range.memory.name, range.rect.bytes as usize / size_of::<T>());
        let slot = match range.memory.space {
            Space::Device => graph.slot(name, len),
            _ => graph.host_slot(name, len),
        };
        (slot, Self { slot: slot.key, range })
    }

    pub fn new<T: Element>(slot: Slot<T>, buffer: &impl LastingBuffer<T>) -> Result<Self> {
        Ok(Self { slot: slot.key, range: buffer.buffer_range()? })
    }

    pub fn checked(self, plan: &Planned, devices: &[Arc<Runtime>]) -> Result<Self> {
        let (info, BufferRange { memory, rect, .. }) =
            (plan.graph.buffers.buffer(self.slot)?, &self.range);
        devices[info.device()].ensure_owns(&memory.runtime, "buffer")?;
        let (name, len) = (&memory.name, rect.bytes / info.element.size);
        let problem = if memory.space != info.space() {
            format!("takes {} memory, but `{name}` is {} memory", info.space(), memory.space)
        } else if !(info.len.min()..=info.len.max()).contains(&len) {
            format!("has {} elements, but `{name}` has {len}", info.len.describe())
        } else {
            return Ok(self);
        };
        Err(misbound(plan, self.slot.index(), problem))
    }

    /// Refuses a buffer that is shorter than its slot is in a run with these parameters.
    pub fn ensure_long_enough(&self, plan: &Planned, parameters: &[u64]) -> Result<()> {
        let info = &plan.graph.buffers.list[self.slot.index()];
        let (needed, bytes) = (info.len.at(&host_value(parameters)), self.range.rect.bytes);
        if needed * info.element.size <= bytes {
            return Ok(());
        }
        let (name, len) = (&self.range.memory.name, bytes / info.element.size);
        let problem = format!(
            "has {needed} elements in this run, but `{name}` has {len}; set its length on the frame"
        );
        Err(misbound(plan, self.slot.index(), problem))
    }

    /// A run's claim on the bound buffer. `usage` says what the graph does to each of its buffers.
    pub fn claim(&self, usage: &[Usage]) -> Claim {
        self.range.claim(match usage[self.slot.index()] {
            Usage { written: false, .. } => Mode::Read,
            Usage { covered: true, reads_old: false, .. } => Mode::Write,
            _ => Mode::Update,
        })
    }
}

/// The plan assumes that slots are separate memory, so a slot that is written must overlap no other.
pub(crate) fn ensure_apart(plan: &Planned, mut bound: Vec<&Bound>) -> Result<()> {
    bound.sort_unstable_by_key(|bound| bound.range.rect.start);
    let is_written = |bound: &Bound| plan.usage[bound.slot.index()].written;
    for (at, first) in bound.iter().enumerate() {
        let mut near = bound[at + 1..]
            .iter()
            .take_while(|next| next.range.rect.start < first.range.rect.end());
        if let Some(second) =
            near.find(|next| !next.range.rect.is_empty() && (is_written(first) || is_written(next)))
        {
            let other = &*plan.graph.buffers.list[second.slot.index()].name;
            let problem = format!(
                "and slot `{other}` are bound to overlapping ranges of `{}`, and one of them is written",
                first.range.memory.name
            );
            return Err(misbound(plan, first.slot.index(), problem));
        }
    }
    Ok(())
}

impl fmt::Debug for Bindings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.slots.iter().flatten().map(|bound| &bound.range.memory.name))
            .finish()
    }
}
