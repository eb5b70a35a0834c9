//! Declared accesses to lasting buffers, and how they meet, clear and leave poison.

use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use rangemap::RangeSet;

use super::order::Place;
use super::{BufferRange, Lasting};
use crate::base::byte_rect::ByteRect;
use crate::base::error::{FirstError, Result};
use crate::graph::Footprint;
use crate::kernel::Mode;
use crate::runtime::memory::UserRef;
use crate::runtime::reactor::Start;

/// One declared access to a lasting buffer: which bytes, and whether they are read or written.
///
/// Holding a claim keeps the memory alive.
#[derive(Clone)]
pub(crate) struct Claim {
    pub memory: Arc<Lasting>,
    /// Contiguous addresses.
    rect: ByteRect,
    pub(super) mode: Mode,
    /// The work reads the old contents, or leaves some in place, so a stale tensor side is refused.
    pub(super) needs_current: bool,
    pub(super) sides_after: SidesAfter,
    /// The work reads poisoned bytes as they are.
    tolerates_poison: bool,
    /// The work overwrites a stale tensor side, which counts as current from the call on.
    replaces_stale: bool,
    /// `Some` while a user can hold the claim. Work in flight keeps only the memory.
    user_ref: Option<UserRef>,
}

/// Which side of a tensor, host or device, is the newer after a write.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SidesAfter {
    /// The other side becomes stale.
    WrittenIsNewer,
    /// Neither is stale, as the write copies one side to the other.
    Equal,
    /// The same side as before is the newer.
    Unchanged,
}

/// Which ops a list of footprints covers: all of the work's, or only those that have started.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    All,
    Started,
}

/// All the claims of one piece of work, once they have been checked.
///
/// Methods that take footprints want one for each claim, in offsets from that claim's start.
#[derive(Default)]
pub(crate) struct Claims {
    pub(super) list: Vec<Claim>,
    /// Set by [`enlist`](Self::enlist).
    pub(super) place: OnceLock<Place>,
}

/// What a submission does with the bytes that it gets from earlier work.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Effect {
    /// It writes only memory that a failure of its own work would poison or zero.
    Contained,
    /// It shows them to the user's code, which cannot be undone.
    Seen,
}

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

    /// The footprint of work that uses every claimed byte in the claim's mode.
    pub fn footprint(&self) -> Footprint {
        Footprint::of(ByteRect::line(0, self.rect.bytes), self.mode)
    }

    fn addresses(&self, offsets: &RangeSet<u64>) -> impl Iterator<Item = Range<u64>> {
        offsets.iter().map(|run| self.rect.start + run.start..self.rect.start + run.end)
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
    /// Refuses claims that conflict with a host borrow, or need a stale tensor side. Refused work
    /// takes no place in the order, and poisons nothing.
    ///
    /// The caller holds the runtime's order lock until it has called [`enlist`](Self::enlist).
    pub fn checked(mut claims: Vec<Claim>) -> Result<Self> {
        for claim in &mut claims {
            claim.memory.ensure_accessible(&claim.memory.history.lock(), claim)?;
            claim.replaces_stale = claim.sides_after != SidesAfter::Unchanged
                && claim.memory.ensure_current().is_err();
            claim.user_ref = None;
        }
        Ok(Self { list: claims, place: OnceLock::new() })
    }

    pub fn buffer_name(&self, claim: usize) -> Arc<str> {
        self.list[claim].memory.name.clone()
    }

    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        self.list.iter().map(|claim| claim.memory.address)
    }

    /// A `Weak` that dies when the memory of the claim with this index is freed.
    pub fn liveness(&self, claim: usize) -> Weak<()> {
        self.list[claim].memory.liveness.downgrade()
    }

    /// [`Claim::footprint`] for each claim.
    pub fn footprints(&self) -> Vec<Footprint> {
        self.list.iter().map(Claim::footprint).collect()
    }

    fn ensure_unpoisoned(&self, footprints: &[Footprint]) -> Result<()> {
        self.list.iter().zip(footprints).try_for_each(|(claim, it)| claim.ensure_unpoisoned(it))
    }

    /// Call this first in `Work::start`. It fails if the work needs poisoned bytes.
    ///
    /// It returns false if earlier work in flight may yet poison those bytes after a failure, or cure
    /// them. `start` must then return, and is called again when that work has ended.
    pub fn may_start(
        &self,
        start: &mut Start<'_>,
        effect: Effect,
        footprints: impl FnOnce(Scope) -> Vec<Footprint>,
    ) -> Result<bool> {
        let is_in_doubt = match effect {
            Effect::Contained => self.follows_failure(),
            Effect::Seen => self.may_inherit_failure(),
        };
        if !is_in_doubt && !self.overlap_poison() {
            return Ok(true);
        }
        // Read before the poison, or earlier work could clear it and end in between.
        let earlier = self.earlier_ends();
        let checked = self.ensure_unpoisoned(&footprints(Scope::All));
        if earlier.is_empty() || (checked.is_ok() && !is_in_doubt) {
            return checked.map(|()| true);
        }
        start.retry_after(earlier);
        Ok(false)
    }

    /// Call this in `Work::finish`. Success clears the poison on overwritten bytes, and failure
    /// poisons the bytes that may have been written.
    ///
    /// The work may have been on the device already when earlier work failed, so it can still fail
    /// here.
    pub fn settle(&self, first_error: &FirstError, footprints: impl Fn(Scope) -> Vec<Footprint>) {
        if !first_error.has_failed() && self.overlap_poison() {
            let all = footprints(Scope::All);
            first_error.note(self.ensure_unpoisoned(&all));
            for (claim, footprint) in
                self.list.iter().zip(&all).filter(|_| !first_error.has_failed())
            {
                claim.memory.poison.cure(claim.addresses(&footprint.overwrites));
            }
        }
        let Err(cause) = first_error.result() else { return };
        if self.list.iter().any(|claim| claim.mode.writes()) {
            for (claim, started) in self.list.iter().zip(footprints(Scope::Started)) {
                let written = if claim.replaces_stale { claim.footprint() } else { started };
                claim.memory.poison.add(claim.addresses(&written.writes), &cause);
            }
        }
    }
}
