//! Packs an arena by a timetable's times, and adds the waits that make that safe.
//!
//! *Slack* is time between one buffer's last use and the first use of the next in its place. With
//! slack, a wait costs nothing even if an op takes longer than its cost.

use std::sync::Arc;
use std::time::Duration;

use super::waits;
use crate::graph::{GraphData, Stage};
use crate::plan::draft::Draft;
use crate::plan::effort::Effort;
use crate::plan::pack::{self, Packing};
use crate::plan::problem::Problem;
use crate::plan::timetable::Timetable;
use crate::plan::uses::Uses;

/// A wait for an op that is only just ending delays the op that waits.
const MIN_SLACK_US: f64 = 2.0;
/// That delay is about 0.2 µs on an H200, which is over 1% of an op shorter than this.
const SHORT_OP_US: f64 = 20.0;
/// The smallest buffers share no bytes, for as long as they add up to this part of the arena.
const PRIVATE_PART: u64 = 50;

pub(super) struct ByTime<'a> {
    pub graph: &'a Arc<GraphData>,
    pub problem: &'a Problem,
    pub uses: &'a Uses,
    pub table: Timetable,
    /// The most bytes that are live at one time.
    pub peak: u64,
}

impl ByTime<'_> {
    /// The draft with the most slack that fits in a fifth more than the peak. Only costs that are
    /// estimates call for more than the least. Short ops get the least even if it does not fit.
    pub fn with_room(&self, effort: &mut Effort) -> Draft {
        let ops = self.graph.dag.node_weights().zip(&self.problem.costs);
        let guesses = ops.filter(|(op, _)| op.cost_us.is_none() && op.stage == Stage::Main);
        let (sum, count) = guesses.fold((0.0, 0), |(sum, count), (_, us)| (sum + us, count + 1));
        let typical_us = sum / f64::from(count.max(1));
        let slacks =
            [typical_us * 2.0, typical_us / 2.0].into_iter().filter(|&us| us > MIN_SLACK_US);
        let max_bytes = self.peak + self.peak / 5;
        let mut roomy =
            slacks.chain([MIN_SLACK_US]).map(|us| self.pack(us, &mut Effort(Duration::ZERO)));
        let packing = roomy.find(|packing| packing.total() <= max_bytes);
        let least_us = if self.problem.mean_cost_us() < SHORT_OP_US { MIN_SLACK_US } else { 0.0 };
        let packing = packing.unwrap_or_else(|| self.pack(least_us, effort));
        self.finish(max_bytes.saturating_sub(packing.total()), packing)
    }

    pub fn with_slack(&self, slack_us: f64) -> Draft {
        self.finish(u64::MAX, self.pack(slack_us, &mut Effort(Duration::ZERO)))
    }

    fn pack(&self, slack_us: f64, effort: &mut Effort) -> Packing {
        let table = waits::in_lockstep(&self.table, self.problem, slack_us);
        pack::pack(self.graph, &table, &self.problem.segments, None, effort)
    }

    /// Adds the waits. First, up to `spare` bytes give the smallest buffers places of their own, as
    /// a wait between two branches is a poor price for a few bytes.
    fn finish(&self, spare: u64, mut packing: Packing) -> Draft {
        let Self { graph, problem, uses, .. } = *self;
        let mut spare = spare.min(self.peak / PRIVATE_PART);
        let is_small = |&buffer: &usize| (1..=spare).contains(&uses.sizes[buffer]);
        let mut small = Vec::from_iter((0..uses.sizes.len()).filter(is_small));
        small.sort_by_key(|&buffer| uses.sizes[buffer]);
        for buffer in small {
            let Some(left) = spare.checked_sub(uses.sizes[buffer]) else { break };
            let top = &mut packing.arenas[graph.buffers.list[buffer].device()].bytes;
            (packing.offsets[buffer], spare) = (*top, left);
            *top += uses.sizes[buffer];
        }
        let table = waits::for_reuse(&self.table, problem, graph, uses, &packing.offsets);
        Draft::at_offsets(graph, problem, table, packing.offsets)
    }
}
