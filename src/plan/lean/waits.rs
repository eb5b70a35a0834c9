//! Adds waits to a timetable, with each op staying on its lane.

use std::collections::VecDeque;

use rangemap::RangeMap;
use smallvec::SmallVec;

use crate::graph::GraphData;
use crate::plan::problem::Problem;
use crate::plan::timetable::Timetable;
use crate::plan::uses::Uses;
use crate::schedule::Step;

/// The timetable in which each step also follows all that end at least `slack_us` before it starts.
/// Packing by its clocks is packing by time.
pub(super) fn in_lockstep(table: &Timetable, problem: &Problem, slack_us: f64) -> Timetable {
    // For each lane, the last step that has ended in time, and those after it.
    let mut lanes = vec![VecDeque::<&Step>::new(); table.width];
    with_waits(table, problem, |step, also| {
        let has_ended = |other: &&Step| other.time_us.end + slack_us <= step.time_us.start;
        let segment = |step: &Step| problem.segments.of_op[step.op as usize];
        for lane in &mut lanes {
            while lane.front().is_some_and(|first| segment(first) != segment(step))
                || lane.get(1).is_some_and(has_ended)
            {
                lane.pop_front();
            }
            also.extend(lane.front().copied().filter(has_ended).map(|other| other.op));
        }
        lanes[step.lane as usize].push_back(step);
    })
}

/// The timetable in which each use of a buffer follows all uses of those that had its bytes before.
/// The offsets must be valid for the timetable [in lockstep](in_lockstep).
pub(super) fn for_reuse(
    table: &Timetable,
    problem: &Problem,
    graph: &GraphData,
    uses: &Uses,
    offsets: &[u64],
) -> Timetable {
    let mut owners = vec![RangeMap::<u64, usize>::new(); graph.devices()];
    // For each buffer: its last use on each lane, and the uses that must come before its own.
    let mut last_uses = vec![SmallVec::<[&Step; 2]>::new(); offsets.len()];
    let mut must_follow = vec![SmallVec::<[u32; 2]>::new(); offsets.len()];
    with_waits(table, problem, |step, also| {
        for buffer in uses.of(step.op).map(|used| used.0 as usize) {
            if last_uses[buffer].is_empty() {
                let owners = &mut owners[graph.buffers.list[buffer].device()];
                let place = offsets[buffer]..offsets[buffer] + uses.sizes[buffer];
                let earlier = owners.overlapping(&place).flat_map(|(_, &it)| &last_uses[it]);
                must_follow[buffer].extend(earlier.map(|it| it.op));
                owners.insert(place, buffer);
            }
            // The first use on a lane stands for the later ones.
            match last_uses[buffer].iter_mut().find(|last| last.lane == step.lane) {
                Some(last) => *last = step,
                None => {
                    also.extend_from_slice(&must_follow[buffer]);
                    last_uses[buffer].push(step);
                }
            }
        }
    })
}

/// Builds the timetable again, with each step as early as it may be. `more` is called for each step
/// in order, and lists earlier ops that it must follow. Those of other segments are left out.
fn with_waits<'a>(
    table: &'a Timetable,
    problem: &Problem,
    mut more: impl FnMut(&'a Step, &mut Vec<u32>),
) -> Timetable {
    let (mut new, mut before) = (Timetable::new(table.steps.len(), table.width), Vec::new());
    for segment in &table.segments {
        let segment_start = new.begin_segment(segment.after.clone());
        for step in &table.steps[segment.steps.clone()] {
            before.clear();
            before.extend_from_slice(problem.topology.before.of(step.op));
            more(step, &mut before);
            let (needs, lane) =
                (new.needs(problem.in_same_segment(step.op, &before)), step.lane as usize);
            let ends = needs.iter().map(|&need| new.steps[need as usize].time_us.end);
            let start = ends.fold(segment_start.max(new.free_at(lane)), f64::max);
            new.append(step.op, lane, &needs, start..start + problem.costs[step.op as usize]);
        }
    }
    new
}
