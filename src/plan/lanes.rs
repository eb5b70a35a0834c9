//! List scheduling: whenever a lane is free, it takes the most urgent op that is ready.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::problem::{LaneKind, POOLS, Problem};
use super::throttle::Throttle;
use super::timetable::{Needs, Timetable};

/// Maps a non-negative time to an integer that sorts the same way. Adding 0 normalises -0.
pub(super) fn sortable(time: f64) -> u64 {
    (time + 0.0).to_bits()
}

/// Divides each device's `lanes` among its pools. Collectives get a lane if there are at least two.
/// Copies in and out have engines of their own, so each gets a lane if at least three remain.
fn lanes_by_pool(problem: &Problem, lanes: usize) -> Vec<Range<usize>> {
    let devices = problem.pools.iter().max().map_or(1, |&last| last as usize / POOLS + 1);
    let mut counts = vec![[0; POOLS]; devices];
    problem
        .pools
        .iter()
        .for_each(|&pool| counts[pool as usize / POOLS][pool as usize % POOLS] += 1);
    let sizes = counts.into_iter().flat_map(|counts: [usize; POOLS]| {
        let is_used = |kind: LaneKind| counts[kind as usize] > 0;
        let collective = usize::from(lanes >= 2 && is_used(LaneKind::Collective));
        let [up, down] = [LaneKind::CopyIn, LaneKind::CopyOut]
            .map(|kind| usize::from(lanes - collective >= 3 && is_used(kind)));
        [(lanes - up - down - collective).min(counts.iter().sum()), up, down, collective]
    });
    sizes.scan(0, |end, size| Some(std::mem::replace(end, *end + size)..*end)).collect()
}

/// A pool without lanes falls back on its device's compute pool.
fn serving_pool(ranges: &[Range<usize>], pool: u16) -> usize {
    let pool = pool as usize;
    if ranges[pool].is_empty() { pool - pool % POOLS } else { pool }
}

/// A lower bound on the makespan: the critical path, or the load of the busiest pool.
pub(super) fn min_makespan_us(problem: &Problem, lanes: usize) -> f64 {
    let ranges = lanes_by_pool(problem, lanes);
    let mut work = vec![0.0; ranges.len()];
    for (&pool, cost) in problem.pools.iter().zip(&problem.costs) {
        work[serving_pool(&ranges, pool)] += cost;
    }
    let loads = work.iter().zip(&ranges).map(|(work, range)| work / range.len().max(1) as f64);
    let bound = loads.fold(problem.critical_path_us(), f64::max);
    let is_whole = |cost: &f64| (cost - cost.round()).abs() < 1e-6;
    if problem.costs.iter().all(is_whole) { (bound - 1e-6).ceil() } else { bound }
}

/// The urgencies by which ops that come earlier in `order` go first.
pub(super) fn urgency_of(order: &[u32]) -> Vec<f64> {
    let mut urgency = vec![0.0; order.len()];
    order.iter().rev().enumerate().for_each(|(later, &op)| urgency[op as usize] = later as f64);
    urgency
}

/// As [`assign`], with ops that come earlier in `order` as the more urgent.
pub(super) fn assign_in_order(problem: &Problem, lanes: usize, order: &[u32]) -> Timetable {
    assign(problem, lanes, &urgency_of(order))
}

/// Schedules the ops on at most `lanes` lanes of each device. A higher `urgency` goes first, and
/// ties go by the order in which the ops were added.
pub(super) fn assign(problem: &Problem, lanes: usize, urgency: &[f64]) -> Timetable {
    assign_throttled(problem, lanes, urgency, None)
}

/// As [`assign`], with each op also waiting to be admitted by any `throttle`.
pub(super) fn assign_throttled(
    problem: &Problem,
    lanes: usize,
    urgency: &[f64],
    throttle: Option<Throttle<'_>>,
) -> Timetable {
    let ranges = lanes_by_pool(problem, lanes);
    let mut scheduler = ListScheduler {
        problem,
        urgency,
        throttle,
        ranks: problem.topology.ranks(),
        table: Timetable::new(problem.costs.len(), ranges[ranges.len() - 1].end),
        ranges,
        unplaced_before: vec![0; problem.costs.len()],
        unplaced_after: vec![0; problem.costs.len()],
        ready_at: vec![0.0; problem.costs.len()],
        pending: BinaryHeap::new(),
    };
    for segment in 0..problem.segments.count() {
        scheduler.schedule_segment(segment as u32);
    }
    scheduler.table
}

/// The cost of putting an op on a lane. Fields compare in order, so the worst comes first.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
struct Penalty {
    /// The waits on other lanes that the op would need.
    waits: usize,
    /// A successor of the lane's last op could have used the lane without a wait.
    displaces_successor: bool,
    /// The op would queue behind an op that it does not depend on, which costs time if the
    /// estimates are wrong.
    adds_false_dependency: bool,
    /// The lane is empty so far in this segment.
    opens_lane: bool,
}

struct ListScheduler<'a> {
    problem: &'a Problem,
    urgency: &'a [f64],
    throttle: Option<Throttle<'a>>,
    ranks: Vec<u32>,
    /// The lanes of each pool.
    ranges: Vec<Range<usize>>,
    table: Timetable,
    /// For each op, how many predecessors and successors in its segment have no lane yet. An op
    /// that the throttle has not admitted counts one more predecessor.
    unplaced_before: Vec<u32>,
    unplaced_after: Vec<u32>,
    ready_at: Vec<f64>,
    /// Ops whose predecessors all have lanes, by the time at which the last of them ends.
    pending: BinaryHeap<Reverse<(u64, u32)>>,
}

impl ListScheduler<'_> {
    fn schedule_segment(&mut self, segment: u32) {
        let Problem { topology, segments, pools, .. } = self.problem;
        let mut now = self.table.begin_segment(segments.after[segment as usize].clone());
        for &op in segments.ops.of(segment) {
            self.unplaced_before[op as usize] =
                self.problem.in_same_segment(op, topology.before.of(op)).count() as u32
                    + u32::from(self.throttle.is_some());
            self.unplaced_after[op as usize] =
                self.problem.in_same_segment(op, topology.after.of(op)).count() as u32;
            if self.unplaced_before[op as usize] == 0 {
                self.pending.push(Reverse((sortable(now), op)));
            }
        }
        let mut ready = vec![BinaryHeap::<(u64, Reverse<u32>)>::new(); self.ranges.len()];
        loop {
            let is_ours = |op: u32| segments.of_op[op as usize] == segment;
            while let Some(op) =
                self.throttle.as_mut().and_then(|it| it.admit(sortable(now), is_ours))
            {
                self.unblock(op, now);
            }
            while let Some(&Reverse((_, op))) =
                self.pending.peek().filter(|next| next.0.0 <= sortable(now))
            {
                self.pending.pop();
                ready[serving_pool(&self.ranges, pools[op as usize])]
                    .push((sortable(self.urgency[op as usize]), Reverse(self.ranks[op as usize])));
            }
            let free_at = |pool: usize| {
                (sortable(self.table.first_free(self.ranges[pool].clone(), now)), pool)
            };
            let soonest =
                (0..ready.len()).filter(|&pool| !ready[pool].is_empty()).map(free_at).min();
            match soonest.filter(|&(time, _)| time <= sortable(now)) {
                Some((_, pool)) => {
                    let Some((_, Reverse(rank))) = ready[pool].pop() else { continue };
                    self.place(topology.order[rank as usize], pool, now);
                }
                None => {
                    let release = self.throttle.as_ref().and_then(Throttle::next_release);
                    let times = soonest.map(|next| next.0).into_iter().chain(release);
                    let Some(next) = times.chain(self.pending.peek().map(|next| next.0.0)).min()
                    else {
                        break;
                    };
                    now = f64::from_bits(next);
                }
            }
        }
    }

    fn place(&mut self, op: u32, pool: usize, now: f64) {
        let Problem { topology, costs, .. } = self.problem;
        let needs = self.table.needs(self.problem.in_same_segment(op, topology.before.of(op)));
        for earlier in self.problem.in_same_segment(op, topology.before.of(op)) {
            self.unplaced_after[earlier as usize] -= 1;
        }
        // Only a lane with a step since the first need can spare the op a wait. If none does, the
        // search can stop at the first lane that has no other penalty.
        let recent = self.best_lane(pool, now, &needs, needs.iter().min().copied(), 0);
        let best = recent.filter(|(penalty, _)| penalty.waits < needs.len() || needs.is_empty());
        let best = best.or_else(|| self.best_lane(pool, now, &needs, None, needs.len()));
        let (_, lane) = best.expect("a lane is free");
        let end = now + costs[op as usize];
        self.table.append(op, lane, &needs, now..end);
        self.throttle.iter_mut().for_each(|throttle| throttle.scheduled(op, sortable(end)));
        for next in self.problem.in_same_segment(op, topology.after.of(op)) {
            self.unblock(next, end);
        }
    }

    /// Notes that one thing that `op` waits for is over at `time`.
    fn unblock(&mut self, op: u32, time: f64) {
        let at = op as usize;
        self.ready_at[at] = self.ready_at[at].max(time);
        self.unplaced_before[at] -= 1;
        if self.unplaced_before[at] == 0 {
            self.pending.push(Reverse((sortable(self.ready_at[at]), op)));
        }
    }

    /// The free lane with the least penalty, among those whose last step is `since` or later. None
    /// of them needs fewer than `min_waits`.
    fn best_lane(
        &self,
        pool: usize,
        now: f64,
        needs: &Needs,
        since: Option<u32>,
        min_waits: usize,
    ) -> Option<(Penalty, usize)> {
        let mut best = None;
        for lane in self.table.free_after(self.ranges[pool].clone(), now, since) {
            let penalty = self.penalty(lane, needs);
            if best.is_none_or(|(min, _)| penalty < min) {
                best = Some((penalty, lane));
            }
            if penalty == (Penalty { waits: min_waits, ..Penalty::default() }) {
                break;
            }
        }
        best
    }

    fn penalty(&self, lane: usize, needs: &Needs) -> Penalty {
        let waits = self.table.unmet(lane, needs).count();
        let Some(last) = self.table.last_on(lane) else {
            return Penalty { waits, opens_lane: true, ..Penalty::default() };
        };
        let last_op = self.table.steps[last as usize].op;
        Penalty {
            waits,
            displaces_successor: self.unplaced_after[last_op as usize] > 0,
            adds_false_dependency: !needs.iter().any(|&need| self.table.has_seen(need, last)),
            opens_lane: false,
        }
    }
}
