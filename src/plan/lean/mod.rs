//! Takes the savings of memory that cost a plan no time.
//!
//! The fastest timetable has only the waits that its ops need. Its lanes may drift far apart, so few
//! buffers can share bytes. This pass finds a timetable that is as fast and has fewer bytes live at
//! any one *time* (`search`), packs the arena by those times, and adds the waits that make that safe
//! (`by_time`). No op comes to wait for a gate or a host task that it did not wait for before, and
//! nothing is spilled.

mod by_time;
mod search;
mod waits;

use std::time::Duration;

use by_time::ByTime;

use super::draft::Draft;
use super::effort::Effort;
use super::problem::Problem;
use super::reuse::with_reuse;
use super::segments::{Segments, count_earlier_cuts};
use super::uses::Uses;
use super::{PlanOptions, lanes, shorten};

/// How much longer than the fastest timetable one may be, to count as equally fast.
const MAX_SLOWDOWN: f64 = 1.01;
/// A saving of less than this part of the arena is not pursued.
const PRECISION: u64 = 50;
/// Further slack to try across segments, in mean costs of an op.
const SLACKS_ACROSS_SEGMENTS: [f64; 4] = [1.0, 2.0, 4.0, 8.0];

/// Whether the pass could save enough to be tried.
pub(super) fn applies(uses: &Uses, options: &PlanOptions) -> bool {
    options.effort != Some(Duration::ZERO) && is_worth_saving(uses.sizes.iter().sum(), options)
}

fn is_worth_saving(bytes: u64, options: &PlanOptions) -> bool {
    bytes.saturating_mul(options.in_flight as u64) >= options.min_saving
}

/// Whether arenas of `bytes` would be clearly smaller than the draft's.
fn saves(bytes: u64, draft: &Draft, options: &PlanOptions) -> bool {
    let saving = draft.packing.total().saturating_sub(bytes);
    is_worth_saving(saving, options) && saving > draft.packing.total() / PRECISION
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
    if !saves(min_bytes, &fastest, options) {
        return fastest;
    }
    let (graph, fastest_us) = (&fastest.graph.clone(), fastest.table.makespan_us());
    let (table, peak) = search::leanest(graph, problem, uses, fastest.table.clone(), options.lanes);
    let by_time = ByTime { graph, problem, uses, table, peak };
    let draft = saves(peak, &fastest, options).then(|| by_time.with_room(effort));
    let best = draft.filter(|it| saves(it.packing.total(), &fastest, options)).unwrap_or(fastest);
    if problem.segments.count() == 1 || !saves(min_bytes, &best, options) {
        return best;
    }
    across_segments(&best, fastest_us, problem, uses, options, effort).unwrap_or(best)
}

/// Segments that lead to different host tasks or checkpoints share no bytes so far, but their ops
/// may well wait for each other. This packs with [merged](Segments::merged) segments, and schedules
/// again with ordinary ones. A host task or a checkpoint then waits only for its own inputs, and for
/// the ops whose bytes those take.
fn across_segments(
    best: &Draft,
    fastest_us: f64,
    problem: &Problem,
    uses: &Uses,
    options: &PlanOptions,
    effort: &mut Effort,
) -> Option<Draft> {
    let (graph, ops) = (&best.graph, problem.costs.len());
    let segments = Segments::merged(graph, &problem.topology).ok()?;
    if segments.count() == problem.segments.count() {
        return None;
    }
    let shortest =
        |problem: &Problem| shorten::shortest(problem, options.lanes, &mut Effort::new(None, ops));
    let merged = &problem.with_segments(segments);
    let (table, peak) = search::leanest(graph, merged, uses, shortest(merged), options.lanes);
    if !saves(peak, best, options) {
        return None;
    }
    // A timetable gives each segment lanes of its own, so many segments side by side seem faster
    // than the device is. With one set of lanes for all, they do not.
    let on_shared_lanes = |problem: &Problem| {
        shortest(&problem.with_segments(Segments::single(&problem.topology))).makespan_us()
    };
    let deadline_us = on_shared_lanes(problem).max(fastest_us) * MAX_SLOWDOWN;
    let earlier_cuts = count_earlier_cuts(graph, &problem.topology);
    let unmerged = |Draft { table, packing, .. }: Draft| {
        let order = Vec::from_iter(table.steps.iter().map(|step| step.op));
        let topology = with_reuse(graph, &order, &packing.offsets).ok()?;
        if count_earlier_cuts(graph, &topology) != earlier_cuts {
            return None;
        }
        let problem = Problem::new(graph, topology, &options.card).ok()?;
        let table = lanes::assign(&problem, options.lanes, &problem.levels);
        let is_as_fast = table.makespan_us().max(on_shared_lanes(&problem)) <= deadline_us;
        is_as_fast.then(|| Draft::at_offsets(graph, &problem, table, packing.offsets))
    };
    // A segment waits for all of another, so it may take more slack to keep the overlap.
    let by_time = ByTime { graph, problem: merged, uses, table, peak };
    let mean_us = problem.mean_cost_us();
    let roomier =
        SLACKS_ACROSS_SEGMENTS.into_iter().map(|costs| by_time.with_slack(costs * mean_us));
    let drafts = std::iter::once(by_time.with_room(effort)).chain(roomier);
    drafts.take_while(|draft| saves(draft.packing.total(), best, options)).find_map(unmerged)
}
