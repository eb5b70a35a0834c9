//! Which bytes of a buffer some ops need, write and overwrite, with the lengths of one run.

use std::ops::Range;

use foldhash::HashMap;
use rangemap::RangeSet;

use super::op::{Anchor, Flag};
use super::{Access, Body, GraphData, Loop, Op, PageList, Topology, Variable};
use crate::base::byte_rect::ByteRect;
use crate::kernel::Mode;

/// Sets of offsets in one buffer.
#[derive(Clone, Default)]
pub(crate) struct Footprint {
    /// Bytes that are read before they are overwritten, so their old contents matter.
    pub needs: RangeSet<u64>,
    /// Bytes that may be written.
    pub writes: RangeSet<u64>,
    /// Bytes that are sure to be written.
    pub overwrites: RangeSet<u64>,
}

/// Footprints by buffer index. An unused buffer has no entry.
pub(crate) type Footprints = HashMap<usize, Footprint>;

impl Footprint {
    pub fn of(rect: ByteRect, mode: Mode) -> Self {
        let mut footprint = Self::default();
        footprint.add(rect, mode);
        footprint
    }

    fn add(&mut self, rect: ByteRect, mode: Mode) {
        for run in rect.runs() {
            if mode.reads() {
                self.needs.extend(self.overwrites.gaps(&run));
            }
            if mode.writes() {
                self.writes.insert(run.clone());
            }
            if mode == Mode::Write {
                self.overwrites.insert(run);
            }
        }
    }

    fn add_access(&mut self, access: &Access, parameters: &[u64]) {
        match access.mode {
            mode if !access.follows_device() => {
                self.add(access.rect_at(&host_value(parameters)), mode);
            }
            Mode::Write => self.writes.extend(access.rect.runs()),
            mode => self.add(access.rect, mode),
        }
    }

    /// Appends what a loop's body does to its slot, which starts `shift` bytes into this buffer.
    fn add_body(&mut self, body: &Self, shift: u64, has_a_turn: bool) {
        let shifted = |run: &Range<u64>| run.start + shift..run.end + shift;
        for run in body.needs.iter().map(shifted) {
            self.needs.extend(self.overwrites.gaps(&run));
        }
        self.writes.extend(body.writes.iter().map(shifted));
        if has_a_turn {
            self.overwrites.extend(body.overwrites.iter().map(shifted));
        }
    }
}

impl GraphData {
    /// The footprints of `ops` on the `wanted` buffers. `ops` must be in topological order.
    ///
    /// An access that follows a device length may touch any of its bytes, and is sure of none.
    pub fn footprints(
        &self,
        ops: impl Iterator<Item = u32>,
        parameters: &[u64],
        wanted: &dyn Fn(usize) -> bool,
    ) -> Footprints {
        let mut all = Footprints::default();
        ops.for_each(|op| add_op(&mut all, self.op(op), parameters, wanted));
        all
    }

    /// As [`footprints`](Self::footprints), but an op that keeps to lists of pages touches only the
    /// bytes that `pages` gives for them.
    pub fn paged_footprints<I: Iterator<Item = Range<u64>>>(
        &self,
        ops: impl Iterator<Item = u32>,
        parameters: &[u64],
        wanted: &dyn Fn(usize) -> bool,
        pages: impl Fn(PageList) -> I,
    ) -> Footprints {
        let mut all = Footprints::default();
        for op in ops.map(|op| self.op(op)) {
            let mut paged = Vec::new();
            for access in op.accesses.iter().filter(|access| wanted(access.buffer())) {
                let mode = if access.mode.writes() { Mode::Update } else { Mode::Read };
                for list in self.buffers.page_lists(op, access.key) {
                    let footprint = all.entry(access.buffer()).or_default();
                    pages(list).for_each(|it| {
                        footprint.add(ByteRect::line(it.start, it.end - it.start), mode)
                    });
                    paged.push(access.buffer());
                }
            }
            add_op(&mut all, op, parameters, &|buffer| wanted(buffer) && !paged.contains(&buffer));
        }
        all
    }
}

fn add_op(all: &mut Footprints, op: &Op, parameters: &[u64], wanted: &dyn Fn(usize) -> bool) {
    let accesses = op.accesses.iter().filter(|access| wanted(access.buffer()));
    match &op.body {
        Body::Loop(_) if accesses.clone().next().is_none() => {}
        Body::Loop(looped) => add_loop(all, op, looped, parameters, wanted),
        _ => accesses.for_each(|it| all.entry(it.buffer()).or_default().add_access(it, parameters)),
    }
}

/// The value of each length that the host sets, and 0 for the others.
pub(crate) fn host_value(parameters: &[u64]) -> impl Fn(Variable) -> u64 {
    |length| if length.is_on_device { 0 } else { parameters[length.key.index()] }
}

/// Adds a loop's footprints from the ops of its body. The loop op's accesses are too coarse: they
/// count a write that may not happen as a read too.
fn add_loop(
    all: &mut Footprints,
    op: &Op,
    looped: &Loop,
    parameters: &[u64],
    wanted: &dyn Fn(usize) -> bool,
) {
    // The buffer that a slot of the body stands for, and where the slot starts in it.
    let outer = |slot: usize| {
        let Anchor { access, offset } = looped.anchors[slot];
        let access = &op.accesses[access];
        (access.buffer(), access.rect.start - offset)
    };
    if let Some(Flag { slot, offset }) = looped.flag.filter(|flag| wanted(outer(flag.slot).0)) {
        let (buffer, shift) = outer(slot);
        all.entry(buffer).or_default().add(ByteRect::line(shift + offset, 4), Mode::Read);
    }
    let min_turns = looped.turns.at(&host_value(parameters));
    if min_turns == 0 && !looped.turns.follows_device() {
        return;
    }
    let order = Topology::new(&looped.body.dag).expect("a body with a cycle is refused").order;
    let inner =
        looped.body.footprints(order.into_iter(), parameters, &|slot| wanted(outer(slot).0));
    for (slot, footprint) in inner {
        let (buffer, shift) = outer(slot);
        all.entry(buffer).or_default().add_body(
            &footprint,
            shift,
            looped.flag.is_none() && min_turns > 0,
        );
    }
}
