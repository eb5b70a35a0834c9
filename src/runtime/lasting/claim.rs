//! What a piece of work does to lasting buffers: its place in their order, and the poison that it
//! meets, cures or leaves.

use std::ops::Range;
use std::sync::{Arc, Weak};

use rangemap::RangeSet;

use super::{BufferRange, Lasting};
use crate::base::byte_rect::ByteRect;
use crate::base::error::{FirstError, Result};
use crate::graph::Footprint;
use crate::kernel::Mode;
use crate::runtime::memory::UserRef;
use crate::runtime::reactor::{Start, Submission, push_pruned};

/// What some work does to one lasting buffer. Holding it keeps the memory alive.
#[derive(Clone)]
pub(crate) struct Claim {
    pub memory: Arc<Lasting>,
    /// Contiguous addresses.
    rect: ByteRect,
    pub(super) mode: Mode,
    /// It reads what was there, or leaves some of that in place. So a tensor's side may not be stale.
    pub(super) needs_current: bool,
    sides_after: SidesAfter,
    /// It reads poisoned bytes as they are.
    tolerates_poison: bool,
    /// It overwrites a stale side, which counts as current from the call on.
    replaces_stale: bool,
    /// Set on a claim that a user can hold. Work in flight keeps only the memory.
    user_ref: Option<UserRef>,
}

/// What a write does to the two sides of a tensor.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SidesAfter {
    /// The written one is then the newer.
    WrittenIsNewer,
    /// They are then equal.
    Equal,
    /// The newer stays the newer.
    Unchanged,
}

/// Which ops of some work a list of footprints is of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    All,
    Started,
}

/// The claims of work that has taken its place. A footprint goes with each, in offsets from its start.
#[derive(Default)]
pub(crate) struct Claims(Vec<Claim>);

impl BufferRange {
    pub(crate) fn claim(&self, mode: Mode) -> Claim {
        Claim {
            memory: self.memory.clone(),
            rect: self.rect,
            mode,
            needs_current: mode.reads() || !self.is_whole,
            sides_after: SidesAfter::WrittenIsNewer,
            tolerates_poison: false,
            replaces_stale: false,
            user_ref: Some(self.user_ref.clone()),
        }
    }
}

impl Claim {
    pub fn with_sides_after(self, sides_after: SidesAfter) -> Self {
        Self { sides_after, ..self }
    }

    pub fn rect(&self) -> ByteRect {
        self.rect
    }

    pub fn tolerating_poison(self) -> Self {
        Self { tolerates_poison: true, ..self }
    }

    /// That of work which uses all of its bytes alike.
    pub fn footprint(&self) -> Footprint {
        Footprint::of(ByteRect::line(0, self.rect.bytes), self.mode)
    }

    fn addresses(&self, offsets: &RangeSet<u64>) -> impl Iterator<Item = Range<u64>> {
        offsets.iter().map(|run| self.rect.start + run.start..self.rect.start + run.end)
    }

    fn overlaps_poison(&self) -> bool {
        self.memory.poison.first_within(self.rect.start..self.rect.end()).is_some()
    }

    pub(super) fn ensure_unpoisoned(&self, footprint: &Footprint) -> Result<()> {
        let Lasting { name, address, poison, .. } = &*self.memory;
        let mut needed = self.addresses(&footprint.needs).filter(|_| !self.tolerates_poison);
        needed.find_map(|run| poison.first_within(run)).map_or(Ok(()), |(run, cause)| {
            Err(cause.poisoning(name, run.start - address..run.end - address))
        })
    }
}

impl Claims {
    /// Refuses work that meets a loan or a stale side. Such work takes no turn, and poisons nothing.
    /// The caller holds the runtime's order lock until it has called [`enlist`](Self::enlist).
    pub fn checked(mut claims: Vec<Claim>) -> Result<Self> {
        for claim in &mut claims {
            claim.memory.ensure_accessible(&claim.memory.history.lock(), claim)?;
            claim.replaces_stale = claim.sides_after != SidesAfter::Unchanged
                && claim.memory.ensure_current().is_err();
            claim.user_ref = None;
        }
        Ok(Self(claims))
    }

    /// Rule 2: puts work that begins with `first`, which is still held, and ends with `last` behind
    /// all that conflicts with it.
    pub fn enlist(&self, first: &Arc<Submission>, last: &Arc<Submission>) {
        for Claim { memory, mode, .. } in &self.0 {
            let history = memory.history.lock();
            let readers = history.readers.iter().filter(|_| mode.writes());
            history.writer.iter().chain(readers).for_each(|earlier| first.follow(earlier));
        }
        // Only now, as two claims may name one buffer and the work must not follow itself.
        for Claim { memory, mode, sides_after, .. } in &self.0 {
            let mut history = memory.history.lock();
            if mode.writes() {
                memory.note_write(&mut history, Some(last.clone()), *sides_after);
            } else {
                push_pruned(&mut history.readers, last.clone(), |reader| !reader.is_finished());
            }
        }
    }

    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        self.0.iter().map(|claim| claim.memory.address)
    }

    /// The addresses of each allocation, and a sign of whether it is still there.
    pub fn allocations(&self) -> impl Iterator<Item = (Range<u64>, Weak<()>)> {
        self.0.iter().map(|Claim { memory, .. }| {
            (memory.address..memory.address + memory.bytes, memory.liveness.downgrade())
        })
    }

    /// Those of work which uses all the bytes of each claim alike.
    pub fn footprints(&self) -> Vec<Footprint> {
        self.0.iter().map(Claim::footprint).collect()
    }

    fn overlap_poison(&self) -> bool {
        self.0.iter().any(Claim::overlaps_poison)
    }

    fn ensure_unpoisoned(&self, footprints: &[Footprint]) -> Result<()> {
        self.0.iter().zip(footprints).try_for_each(|(claim, it)| claim.ensure_unpoisoned(it))
    }

    /// Comes first when the work starts, and refuses it if it needs poisoned bytes. Returns false if
    /// it is to be started again later, as work before it may yet cure them.
    pub fn may_start(
        &self,
        start: &mut Start<'_>,
        footprints: impl FnOnce(Scope) -> Vec<Footprint>,
    ) -> Result<bool> {
        if !self.overlap_poison() {
            return Ok(true);
        }
        // Asked first, or a cure could come between the check and this answer.
        let is_final = !start.follows_unfinished();
        match self.ensure_unpoisoned(&footprints(Scope::All)) {
            Err(_) if !is_final => {
                start.retry_after_predecessors();
                Ok(false)
            }
            checked => checked.map(|()| true),
        }
    }

    /// Comes when the work has ended. It may have been on the device already when work before it
    /// failed, so it can still fail here.
    pub fn settle(&self, first_error: &FirstError, footprints: impl Fn(Scope) -> Vec<Footprint>) {
        if !first_error.has_failed() && self.overlap_poison() {
            let all = footprints(Scope::All);
            first_error.note(self.ensure_unpoisoned(&all));
            for (claim, footprint) in self.0.iter().zip(&all).filter(|_| !first_error.has_failed())
            {
                claim.memory.poison.cure(claim.addresses(&footprint.overwrites));
            }
        }
        let Err(cause) = first_error.result() else { return };
        if self.0.iter().any(|claim| claim.mode.writes()) {
            for (claim, started) in self.0.iter().zip(footprints(Scope::Started)) {
                let written = if claim.replaces_stale { claim.footprint() } else { started };
                claim.memory.poison.add(claim.addresses(&written.writes), &cause);
            }
        }
    }
}
