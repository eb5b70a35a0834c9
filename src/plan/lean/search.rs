//! Searches for a timetable with few bytes live at any one time.

use std::time::Duration;

use super::{MAX_SLOWDOWN, PRECISION};
use crate::graph::GraphData;
use crate::plan::effort::Effort;
use crate::plan::lanes;
use crate::plan::live::Live;
use crate::plan::problem::Problem;
use crate::plan::serial::Orders;
use crate::plan::throttle::Throttle;
use crate::plan::timetable::Timetable;
use crate::plan::uses::Uses;

/// The search list-schedules about this many ops in all, but may make `MIN_TRIES` timetables.
const MAX_OPS_TRIED: usize = 300_000;
const MIN_TRIES: usize = 10;

/// The timetable that is as fast as `best` with the fewest bytes live at once, and those bytes. For
/// each of a few orders of the ops, it looks for the least capacity that a [`Throttle`] may have.
pub(super) fn leanest(
    graph: &GraphData,
    problem: &Problem,
    uses: &Uses,
    mut best: Timetable,
    lanes: usize,
) -> (Timetable, u64) {
    let deadline_us = best.makespan_us() * MAX_SLOWDOWN;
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
