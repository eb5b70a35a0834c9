//! Searches for a shorter schedule than the critical-path rule gives, by varying the urgencies.

use super::effort::Effort;

use super::problem::Problem;
use super::timetable::Timetable;
use super::{lanes, serial};

/// The effort of one pass of list scheduling.
const NANOSECONDS_PER_OP: usize = 330;
const NANOSECONDS_PER_EDGE: usize = 12;
/// Costs are estimates, so a gain below this share is not worth the waits that it may add.
const MIN_GAIN: f64 = 0.001;
/// Kernels that share the chip take longer than their costs say, and then the critical-path rule does
/// better than they predict. So only a clear gain is worth leaving it altogether.
const CLEAR_GAIN: f64 = 0.05;
/// With effort for fewer tries than this, none is made.
const MIN_TRIES: usize = 8;
/// How many tries without progress, for each op, before the search starts afresh.
const PATIENCE: usize = 25;

pub(super) fn shortest(problem: &Problem, lanes: usize, effort: &mut Effort) -> Timetable {
    let mut best = lanes::assign(problem, lanes, &problem.levels);
    let (ops, bound) = (problem.costs.len(), lanes::min_makespan_us(problem, lanes));
    let try_ns = ops * NANOSECONDS_PER_OP + problem.topology.after.total() * NANOSECONDS_PER_EDGE;
    let is_short = |table: &Timetable| table.makespan_us() <= bound * (1.0 + MIN_GAIN);
    if is_short(&best) {
        return best;
    }
    let mut score = lateness(problem, &best, bound);
    if problem.pools.iter().any(|&pool| pool != 0) && effort.spend(try_ns) {
        keep_shorter(&mut best, result_by_result(problem, lanes), CLEAR_GAIN);
    }
    if !effort.clone().spend(try_ns * MIN_TRIES) {
        return best;
    }
    let typical_cost = problem.costs.iter().sum::<f64>() / ops.max(1) as f64;
    let mut random = fastrand::Rng::with_seed(ops as u64);
    let (mut urgency, mut stale) = (problem.levels.clone(), 0);
    while !is_short(&best) && effort.spend(try_ns) {
        let mut varied = urgency.clone();
        let changes =
            if stale == ops * PATIENCE { 3 * ops } else { random.usize(1..=3 + ops / 50) };
        let reach = typical_cost * [0.5, 1.0, 2.0, 4.0][random.usize(..4)];
        for _ in 0..changes {
            let op = random.usize(..ops);
            varied[op] = problem.levels[op] + reach * random.f64() * 2.0 - reach;
            // Urgencies are never negative.
            varied[op] = varied[op].max(0.0);
        }
        let table = lanes::assign(problem, lanes, &varied);
        let new_score = lateness(problem, &table, bound);
        let is_restart = stale == ops * PATIENCE;
        stale = if new_score < score || is_restart { 0 } else { stale + 1 };
        if new_score <= score || is_restart {
            (urgency, score) = (varied, new_score);
        }
        keep_shorter(&mut best, table, MIN_GAIN);
    }
    best
}

fn keep_shorter(best: &mut Timetable, other: Timetable, gain: f64) {
    if other.makespan_us() < best.makespan_us() * (1.0 - gain) {
        *best = other;
    }
}

/// Finishes one result before it starts the next. The critical-path rule runs the first kernel of
/// every chunk of a pipeline before the last of any, and the downloads stand idle meanwhile.
fn result_by_result(problem: &Problem, lanes: usize) -> Timetable {
    let topology = &problem.topology;
    let sinks = topology.order.iter().copied().filter(|&op| topology.after.of(op).is_empty());
    lanes::assign_in_order(problem, lanes, &serial::depth_first(topology, sinks, None))
}

/// How far the ops start after the last moment that would meet `bound`. Unlike the makespan, it
/// falls with every op that a change brings forward.
fn lateness(problem: &Problem, table: &Timetable, bound: f64) -> f64 {
    let ends = table.steps.iter().map(|step| step.time_us.start + problem.levels[step.op as usize]);
    ends.map(|end| (end - bound).max(0.0).powi(2)).sum()
}
