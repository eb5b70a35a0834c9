//! Searches for a shorter schedule than the critical-path rule gives, by varying the urgencies.

use super::effort::Effort;
use super::problem::Problem;
use super::timetable::Timetable;
use super::{lanes, serial};

/// The effort of one pass of list scheduling.
const NANOSECONDS_PER_OP: usize = 330;
const NANOSECONDS_PER_EDGE: usize = 12;
/// Costs are estimates, so a relative gain below this is not worth the waits that it may add.
const MIN_GAIN: f64 = 0.001;
/// Concurrent kernels take longer than their costs say, which favours the critical-path rule. So a
/// different rule must gain at least this much to replace it.
const CLEAR_GAIN: f64 = 0.05;
/// The random search is skipped if the effort pays for fewer tries than this.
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
    let typical_cost = problem.mean_cost_us();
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

/// Schedules depth first, finishing one result before starting the next. In a pipeline, the
/// critical-path rule runs every chunk's first kernel before any chunk's last, which leaves the
/// download lane idle.
fn result_by_result(problem: &Problem, lanes: usize) -> Timetable {
    let topology = &problem.topology;
    let sinks = topology.order.iter().copied().filter(|&op| topology.after.of(op).is_empty());
    lanes::assign_in_order(problem, lanes, &serial::depth_first(topology, sinks, None))
}

/// The sum of squares of how late each op starts for a makespan of `bound`. Unlike the makespan,
/// this score improves whenever any late op moves earlier.
fn lateness(problem: &Problem, table: &Timetable, bound: f64) -> f64 {
    let ends = table.steps.iter().map(|step| step.time_us.start + problem.levels[step.op as usize]);
    ends.map(|end| (end - bound).max(0.0).powi(2)).sum()
}
