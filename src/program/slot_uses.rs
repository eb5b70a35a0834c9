//! The bytes of its slots that a segment reads and writes, which decide what it waits for.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::pages::RunPages;
use crate::base::byte_rect::ByteRect;
use crate::graph::{Access, PageLists, host_value};
use crate::plan::Planned;
use crate::runtime::lasting::{Spans, Touch};
use crate::schedule::Segment;

// These bound the work of each call. Past them, a segment counts as using more bytes than it does.
const MAX_FIXED_RANGES: usize = 64;
const MAX_VARYING_VIEWS: usize = 16;

/// All but the bytes that follow a run's lengths and pages are found at load.
#[derive(Default)]
pub(super) struct SlotUses {
    fixed: Arc<[Touch]>,
    varying: Vec<Varying>,
}

/// The reads, or the writes, of one slot that differ from run to run.
struct Varying {
    claim: usize,
    writes: bool,
    views: Vec<Access>,
    lists: PageLists,
}

#[derive(Default)]
struct Found {
    fixed: Vec<Range<u64>>,
    views: Vec<Access>,
    lists: PageLists,
}

/// A 2-D view counts with the gaps between its rows.
fn hull(rect: ByteRect) -> Range<u64> {
    rect.start..rect.end()
}

impl Found {
    fn add(&mut self, access: &Access, lists: PageLists) {
        if !lists.is_empty() {
            self.lists.retain(|list| !lists.contains(list));
            self.lists.extend(lists);
            return;
        }
        if self.views.iter().any(|view| view.names_same_bytes(access)) {
            return;
        }
        if access.is_exact() || access.follows_device() || self.views.len() == MAX_VARYING_VIEWS {
            self.fixed.push(hull(access.rect));
        } else {
            self.views.push(access.clone());
        }
    }
}

impl SlotUses {
    /// `slots` has the buffer index of each claim of a run. Without `keeps_to_pages`, an op that is given
    /// pages counts as using all that it declares.
    pub fn new(plan: &Planned, segment: &Segment, slots: &[usize], keeps_to_pages: bool) -> Self {
        let mut found = BTreeMap::<_, Found>::new();
        for step in &plan.schedule.steps[segment.steps.clone()] {
            let op = plan.graph.op(step.op);
            for access in &op.accesses {
                let Ok(claim) = slots.binary_search(&access.buffer()) else { continue };
                let lists = keeps_to_pages.then(|| plan.graph.buffers.page_lists(op, access.key));
                let found = found.entry((claim, access.mode.writes())).or_default();
                found.add(access, lists.unwrap_or_default());
            }
        }
        let (mut all_fixed, mut varying) = (Vec::<Touch>::new(), Vec::new());
        // A slot's writes come before its reads, which they often make needless.
        for ((claim, writes), Found { mut fixed, mut views, lists }) in found.into_iter().rev() {
            let written = all_fixed.last().filter(|touch| touch.claim == claim);
            let is_written = |range: &_| written.is_some_and(|touch| touch.offsets.contains(range));
            fixed.retain(|range| !is_written(range));
            let offsets = Spans::from_iter(fixed).coarsened(MAX_FIXED_RANGES);
            views.retain(|it| !is_written(&hull(it.rect)) && !offsets.contains(&hull(it.rect)));
            if !views.is_empty() || !lists.is_empty() {
                varying.push(Varying { claim, writes, views, lists });
            }
            if !offsets.is_empty() {
                all_fixed.push(Touch { claim, offsets, writes });
            }
        }
        Self { fixed: all_fixed.into(), varying }
    }

    pub fn is_empty(&self) -> bool {
        self.fixed.is_empty() && self.varying.is_empty()
    }

    /// The touches of one run, in up to two lists.
    pub fn in_run(
        &self,
        parameters: &[u64],
        pages: &RunPages,
    ) -> impl Iterator<Item = Arc<[Touch]>> + use<> {
        let touch = |&Varying { claim, writes, ref views, ref lists }| {
            let views = views.iter().map(|view| hull(view.rect_at(&host_value(parameters))));
            let pages = lists.iter().flat_map(|&list| pages.of(list));
            Touch { claim, offsets: views.chain(pages).collect(), writes }
        };
        let varying = (!self.varying.is_empty()).then(|| self.varying.iter().map(touch).collect());
        (!self.fixed.is_empty()).then(|| self.fixed.clone()).into_iter().chain(varying)
    }
}
