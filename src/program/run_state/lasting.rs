//! A run's claims on lasting buffers: which bytes it needs and has written, and whether it may go on.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::RunState;
use crate::base::error::Result;
use crate::graph::Footprint;
use crate::runtime::lasting::{Claims, Effect, Scope};
use crate::runtime::reactor::{Start, Submission};

impl RunState {
    pub fn hold_claims(&self, claims: Arc<Claims>) {
        self.inner.lock().claims = Some(claims);
    }

    /// As [`Claims::second_earlier_ends`].
    pub fn second_earlier_ends(&self) -> Vec<Arc<Submission>> {
        let claims = self.inner.lock().claims.clone();
        claims.map(|claims| claims.second_earlier_ends()).unwrap_or_default()
    }

    /// Notes that a segment's first `dispatches` dispatches may have written to lasting buffers.
    pub fn note_started(&self, segment: usize, dispatches: usize) {
        self.started.get(segment).inspect(|started| _ = started.fetch_max(dispatches, Relaxed));
    }

    /// For each slot, the bytes that the ops in `scope` read and write.
    pub(super) fn footprints(&self, scope: Scope) -> Vec<Footprint> {
        let (plan, parameters, slots) =
            (&self.program.plan.0, self.inputs.parameters(), &self.program.slots);
        let is_slot = |buffer| slots.binary_search(&buffer).is_ok();
        let segments = self.program.segments.iter().zip(&self.started);
        let dispatches = segments.flat_map(|(segment, started)| match scope {
            Scope::All => &segment.dispatches[..],
            Scope::Started => &segment.dispatches[..started.load(Relaxed)],
        });
        let ops = dispatches.flat_map(|dispatch| dispatch.ops.iter().copied());
        let mut by_buffer = match self.pages.is_empty() {
            true => plan.graph.footprints(ops, parameters, &is_slot),
            false => plan.graph.paged_footprints(ops, parameters, &is_slot, |it| self.pages.of(it)),
        };
        slots.iter().map(|slot| by_buffer.remove(slot).unwrap_or_default()).collect()
    }

    /// As [`Claims::may_start`], for the run's first submission and for each segment that uses a slot.
    pub fn may_start(&self, start: &mut Start<'_>, effect: Effect) -> Result<bool> {
        let Some(claims) = self.inner.lock().claims.clone() else { return Ok(true) };
        claims.may_start(start, effect, |scope| self.footprints(scope))
    }

    /// As [`may_start`](Self::may_start), for a segment whose data the user's code gets.
    pub fn may_show(&self, start: &mut Start<'_>, segment: usize) -> Result<bool> {
        match self.program.segments[segment].follows_slot {
            true => self.may_start(start, Effect::Seen),
            false => Ok(true),
        }
    }
}
