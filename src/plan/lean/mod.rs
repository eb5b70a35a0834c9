//! Takes the savings of memory that cost a plan no time.
//!
//! The fastest timetable has only the waits that its ops need. Its lanes may drift far apart, so few
//! buffers can share bytes. This pass finds a timetable that is as fast and has fewer bytes live at
//! any one *time*, packs the arena by those times, and adds the waits that make that safe. It keeps
//! the segments as they are, so no op comes to wait for a gate or a host task, and it never spills.

mod waits;

use std::sync::Arc;
use std::time::Duration;

use super::draft::Draft;
use super::effort::Effort;
use super::problem::Problem;
use super::serial::Orders;
use super::throttle::Throttle;
use super::timetable::Timetable;
use super::uses::Uses;
use super::{PlanOptions, lanes, pack};
use crate::graph::{GraphData, Stage};

/// How much longer than the fastest timetable one may be, to count as equally fast.
const MAX_SLOWDOWN: f64 = 1.01;
/// A saving below this, over all runs in flight, is not worth any waits.
const MIN_SAVING: u64 = 1 << 20;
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
    bytes.saturating_mul(options.in_flight as u64) >= MIN_SAVING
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
    let (graph, bytes) = (&fastest.graph, fastest.packing.total());
    let saves = |less: u64| {
        let saving = bytes.saturating_sub(less);
        is_worth_saving(saving, options) && saving > bytes / PRECISION
    };
    if !saves(min_bytes) {
        return fastest;
    }
    let (table, peak) = leanest(&fastest, problem, uses, min_bytes, options.lanes);
    if !saves(peak) {
        return fastest;
    }
    let draft = with_room(graph, problem, uses, &table, peak, effort);
    if saves(draft.packing.total()) { draft } else { fastest }
}

/// The equally fast timetable with the fewest bytes live at once, and those bytes. For each of a few
/// orders of the ops, it looks for the least capacity at which a [`Throttle`] costs no time.
fn leanest(
    fastest: &Draft,
    problem: &Problem,
    uses: &Uses,
    min_bytes: u64,
    lanes: usize,
) -> (Timetable, u64) {
    let deadline_us = fastest.table.makespan_us() * MAX_SLOWDOWN;
    let (mut best, mut peak) = (fastest.table.clone(), peak_in_time(&fastest.table, uses));
    let mut tries = (MAX_OPS_TRIED / problem.costs.len()).max(MIN_TRIES);
    let orders = Orders::new(&fastest.graph, &problem.topology, uses);
    let min_peak_order = orders.min_peak_order(min_bytes, &mut Effort(Duration::ZERO));
    // The orders of lowest peak come first, as a large graph has tries for only one or two.
    for mut order in orders.candidates(&fastest.table, &min_peak_order).into_iter().rev() {
        order.sort_by_key(|&op| problem.segments.of_op[op as usize]);
        let min_capacity = orders.peak(&order);
        for urgency in [&problem.levels, &lanes::urgency_of(&order)] {
            // The least capacity that works is from `low` to `peak`.
            let (mut low, mut has_gained) = (min_capacity, false);
            while low < peak - peak / PRECISION && tries > 0 {
                tries -= 1;
                // Most orders gain nothing, which one try shows.
                let capacity = match has_gained {
                    true => (low as f64 * peak as f64).sqrt() as u64,
                    false => peak - peak / PRECISION - 1,
                };
                let throttle = Throttle::new(uses, &order, capacity.max(low));
                let table = lanes::assign_throttled(problem, lanes, urgency, Some(throttle));
                let new_peak = peak_in_time(&table, uses);
                if table.makespan_us() <= deadline_us && new_peak < peak {
                    (best, peak, has_gained) = (table, new_peak, true);
                } else {
                    low = capacity.max(low) + 1;
                }
            }
        }
    }
    (best, peak)
}

/// The most bytes that are live at one time, with the segments taken one after another.
fn peak_in_time(table: &Timetable, uses: &Uses) -> u64 {
    // For each buffer, when it is first and last in use: a segment, a time and a step.
    let mut spans = vec![None; uses.sizes.len()];
    for (number, segment) in table.segments.iter().enumerate() {
        for at in segment.steps.clone() {
            let step = &table.steps[at];
            let [start, end] = [step.time_us.start, step.time_us.end]
                .map(|time| (number as u32, lanes::sortable(time), at as u32));
            for (buffer, _) in uses.of(step.op) {
                let span = spans[buffer as usize].get_or_insert([start, end]);
                span[1] = span[1].max(end);
            }
        }
    }
    let events = spans.iter().zip(&uses.sizes).filter_map(|(span, &size)| {
        span.map(|[start, end]| [(start, false, size), (end, true, size)])
    });
    let mut events = Vec::from_iter(events.flatten());
    events.sort_unstable();
    let (mut live, mut peak) = (0, 0);
    for (_, is_end, size) in events {
        live = if is_end { live - size } else { live + size };
        peak = live.max(peak);
    }
    peak
}

/// Packs a timetable by its times. Up to a quarter more than the least bytes goes to slack: time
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
    let max_bytes = peak + peak / 4;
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
