//! Takes the savings of memory that cost a plan no time.
//!
//! The fastest timetable has only the waits that its ops need. Its lanes may drift far apart, so few
//! buffers can share bytes. This pass finds a timetable that is as fast and has fewer bytes live at
//! any one *time*, packs the arena by those times, and adds the waits that make that safe. No op
//! comes to wait for a gate or a host task that it did not wait for before, and nothing is spilled.

mod waits;

use std::sync::Arc;
use std::time::Duration;

use super::draft::Draft;
use super::effort::Effort;
use super::live::Live;
use super::problem::Problem;
use super::reuse::with_reuse;
use super::segments::{Segments, count_earlier_cuts};
use super::serial::Orders;
use super::throttle::Throttle;
use super::timetable::Timetable;
use super::uses::Uses;
use super::{PlanOptions, lanes, pack};
use crate::graph::{GraphData, Stage};

/// How much longer than the fastest timetable one may be, to count as equally fast.
const MAX_SLOWDOWN: f64 = 1.01;
/// The search ends when it is within this part of the least capacity.
const PRECISION: u64 = 50;
/// The search list-schedules about this many ops in all, but makes at least `MIN_TRIES` timetables.
const MAX_OPS_TRIED: usize = 300_000;
const MIN_TRIES: usize = 10;
/// A wait for an op that is only just ending delays the op that waits.
const MIN_SLACK_US: f64 = 2.0;
/// The smallest buffers share no bytes, for as long as they add up to this part of the arena.
const PRIVATE_PART: u64 = 50;

/// Whether the pass could save enough to be tried.
pub(super) fn applies(uses: &Uses, options: &PlanOptions) -> bool {
    options.effort != Some(Duration::ZERO) && is_worth_saving(uses.sizes.iter().sum(), options)
}

fn is_worth_saving(bytes: u64, options: &PlanOptions) -> bool {
    bytes.saturating_mul(options.in_flight as u64) >= options.min_saving
}

/// A draft that is as fast as `fastest`, and smaller if possible. No arena is below `min_bytes`.
pub(super) fn shrink(
    fastest: Draft,
    problem: &Problem,
    uses: &Uses,
    min_bytes: u64,
    options: &PlanOptions,
    effort: &mut Effort,
) -> Draft {
    let graph = &fastest.graph.clone();
    let deadline_us = fastest.table.makespan_us() * MAX_SLOWDOWN;
    let saves = |less: u64, than: &Draft| {
        let saving = than.packing.total().saturating_sub(less);
        is_worth_saving(saving, options) && saving > than.packing.total() / PRECISION
    };
    let mut leaner = |problem: &Problem, start: Timetable, than: &Draft| {
        let (table, peak) = leanest(graph, problem, uses, start, deadline_us, options.lanes);
        let draft =
            saves(peak, than).then(|| with_room(graph, problem, uses, &table, peak, effort));
        draft.filter(|draft| saves(draft.packing.total(), than))
    };
    if !saves(min_bytes, &fastest) {
        return fastest;
    }
    let best = leaner(problem, fastest.table.clone(), &fastest).unwrap_or(fastest);

    // An op that leads to no host task is in a later segment than the ops that do, and keeps its
    // inputs live until then. It may cost no time to let the host task wait for it too.
    let segments = (problem.segments.count() > 1 && saves(min_bytes, &best))
        .then(|| Segments::merged(graph, &problem.topology).ok())
        .flatten();
    let Some(segments) = segments.filter(|it| it.count() < problem.segments.count()) else {
        return best;
    };
    let merged = Problem::of(
        problem.topology.clone(),
        segments,
        problem.pools.clone(),
        problem.costs.clone(),
    );
    let start = lanes::assign(&merged, options.lanes, &merged.levels);
    let draft =
        (start.makespan_us() <= deadline_us).then(|| leaner(&merged, start, &best)).flatten();
    let draft = draft.and_then(|draft| unmerged(draft, &merged, options));
    draft.filter(|draft| draft.table.makespan_us() <= deadline_us).unwrap_or(best)
}

/// Schedules a draft with [merged](Segments::merged) segments again, with ordinary ones. A host
/// task then waits only for its own inputs, and for the ops whose bytes those take.
fn unmerged(draft: Draft, merged: &Problem, options: &PlanOptions) -> Option<Draft> {
    let (graph, offsets) = (&draft.graph, draft.packing.offsets);
    let order = Vec::from_iter(draft.table.steps.iter().map(|step| step.op));
    let topology = with_reuse(graph, &order, &offsets).ok()?;
    if count_earlier_cuts(graph, &topology) != count_earlier_cuts(graph, &merged.topology) {
        return None;
    }
    let problem = Problem::new(graph, topology, &options.card).ok()?;
    let table = lanes::assign(&problem, options.lanes, &problem.levels);
    let packing = pack::from_offsets(graph, &table, &problem.segments, offsets);
    Some(Draft { table, packing, ..draft })
}

/// The timetable that ends by the deadline with the fewest bytes live at once, and those bytes. For
/// each of a few orders of the ops, it looks for the least capacity that a [`Throttle`] may have.
fn leanest(
    graph: &GraphData,
    problem: &Problem,
    uses: &Uses,
    mut best: Timetable,
    deadline_us: f64,
    lanes: usize,
) -> (Timetable, u64) {
    let mut peak = Live::new(&best, uses).peak_bytes;
    let mut tries = (MAX_OPS_TRIED / problem.costs.len()).max(MIN_TRIES);
    let orders = Orders::new(graph, &problem.topology, uses);
    let min_peak_order = orders.min_peak_order(0, &mut Effort(Duration::ZERO));
    // The second round starts from the order that the first has found. In each, the orders of lowest
    // peak come first, as a large graph has tries for only one or two.
    for _ in 0..2 {
        let peak_before = peak;
        for mut order in orders.candidates(&best, &min_peak_order).into_iter().rev() {
            order.sort_by_key(|&op| problem.segments.of_op[op as usize]);
            let min_capacity = orders.peak(&order);
            for urgency in [&problem.levels, &lanes::urgency_of(&order)] {
                // The least capacity that works is from `low` to `peak`.
                let (mut low, mut has_gained) = (min_capacity, false);
                while low < peak - peak / PRECISION && tries > 0 {
                    tries -= 1;
                    // Most orders gain nothing, which one try shows.
                    let capacity = match has_gained {
                        true => ((low as f64 * peak as f64).sqrt() as u64).clamp(low, peak - 1),
                        false => peak - peak / PRECISION - 1,
                    };
                    let throttle = Throttle::new(uses, &order, capacity);
                    let table = lanes::assign_throttled(problem, lanes, urgency, Some(throttle));
                    if table.makespan_us() <= deadline_us {
                        peak = Live::new(&table, uses).peak_bytes.min(capacity);
                        (best, has_gained) = (table, true);
                    } else {
                        low = capacity + 1;
                    }
                }
            }
        }
        if peak == peak_before || tries == 0 {
            break;
        }
    }
    (best, peak)
}

/// Packs a timetable by its times. Up to a fifth more than the least bytes goes to slack: time
/// between one buffer's last use and the next one's first, so that a wait costs nothing even if an
/// op takes longer than its cost. Costs that are only estimated get more slack.
fn with_room(
    graph: &Arc<GraphData>,
    problem: &Problem,
    uses: &Uses,
    table: &Timetable,
    peak: u64,
    effort: &mut Effort,
) -> Draft {
    let pack = |slack_us: f64, effort: &mut Effort| {
        let in_step = waits::in_lockstep(table, problem, slack_us);
        pack::pack(graph, &in_step, &problem.segments, None, effort)
    };
    let is_guess =
        graph.dag.node_weights().map(|op| op.cost_us.is_none() && op.stage == Stage::Main);
    let guesses =
        Vec::from_iter(problem.costs.iter().zip(is_guess).filter(|it| it.1).map(|it| *it.0));
    let typical_us = guesses.iter().sum::<f64>() / guesses.len().max(1) as f64;
    let slacks = [typical_us * 2.0, typical_us / 2.0].into_iter().filter(|&us| us > MIN_SLACK_US);
    let max_bytes = peak + peak / 5;
    let mut roomy = slacks.chain([MIN_SLACK_US]).map(|us| pack(us, &mut Effort(Duration::ZERO)));
    let mut packing =
        roomy.find(|packing| packing.total() <= max_bytes).unwrap_or_else(|| pack(0.0, effort));

    // A wait between two branches is a poor price for a few bytes.
    let mut spare = (peak / PRIVATE_PART).min(max_bytes.saturating_sub(packing.total()));
    let is_small = |&buffer: &usize| (1..=spare).contains(&uses.sizes[buffer]);
    let mut small = Vec::from_iter((0..uses.sizes.len()).filter(is_small));
    small.sort_by_key(|&buffer| uses.sizes[buffer]);
    for buffer in small {
        let Some(left) = spare.checked_sub(uses.sizes[buffer]) else { break };
        let top = &mut packing.arenas[graph.buffers.list[buffer].device()].bytes;
        (packing.offsets[buffer], spare) = (*top, left);
        *top += uses.sizes[buffer];
    }
    let table = waits::for_reuse(table, problem, graph, uses, &packing.offsets);
    let packing = pack::from_offsets(graph, &table, &problem.segments, packing.offsets);
    Draft { graph: graph.clone(), spills: Default::default(), table, packing, list_bytes: 0 }
}
