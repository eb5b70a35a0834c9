//! Lower bounds on memory that hold for every schedule of a graph.

use super::problem::Problem;
use super::uses::Uses;
use crate::graph::{GraphData, Stage};

#[derive(Clone, Copy)]
pub(super) struct Bounds {
    /// No plan that does not spill has fewer bytes in its arenas together.
    pub for_any_lanes: u64,
    /// The most bytes that one op needs on one device.
    pub largest_op: u64,
}

impl Bounds {
    /// `uses` covers all devices.
    pub fn new(graph: &GraphData, problem: &Problem, uses: &Uses) -> Self {
        let max_need = |uses: &Uses| (0..problem.costs.len() as u32).map(|op| uses.need(op)).max();
        let largest_op = match graph.devices() {
            1 => max_need(uses),
            devices => (0..devices).filter_map(|it| max_need(&Uses::new(graph, it))).max(),
        };
        let largest_op = largest_op.unwrap_or(0);
        let on_path = if largest_op > 0 { on_critical_path(graph, problem, uses) } else { 0 };
        Self { for_any_lanes: largest_op.max(on_path), largest_op }
    }
}

/// The most bytes that must be live during an op of the critical path.
///
/// A buffer is live during an op if one use of it is that op or precedes it, and one is that op or
/// follows it. One sweep in each direction finds those buffers for all ops of the critical path.
fn on_critical_path(graph: &GraphData, problem: &Problem, uses: &Uses) -> u64 {
    let (topology, ops) = (&problem.topology, problem.costs.len());
    let stage = |op: u32| graph.op(op).stage;
    let most_urgent = |ops: &[u32]| {
        let main = ops.iter().rev().copied().filter(|&op| stage(op) == Stage::Main);
        main.max_by(|&a, &b| problem.levels[a as usize].total_cmp(&problem.levels[b as usize]))
    };
    let path = std::iter::successors(most_urgent(&topology.order), |&op| {
        most_urgent(topology.after.of(op))
    });
    let path = Vec::from_iter(path);
    // For each op: the first position on the path that is it or follows it, and one past the last
    // that is it or precedes it.
    let (mut firsts, mut ends) = (vec![path.len(); ops], vec![0; ops]);
    for (at, &op) in path.iter().enumerate() {
        (firsts[op as usize], ends[op as usize]) = (at, at + 1);
    }
    for &op in topology.order.iter().rev() {
        let own = if stage(op) == Stage::Before { 0 } else { firsts[op as usize] };
        firsts[op as usize] =
            topology.after.of(op).iter().fold(own, |min, &it| min.min(firsts[it as usize]));
    }
    let mut spans = vec![(path.len(), 0); uses.sizes.len()];
    for &op in &topology.order {
        let own = if stage(op) == Stage::After { path.len() } else { ends[op as usize] };
        ends[op as usize] =
            topology.before.of(op).iter().fold(own, |max, &it| max.max(ends[it as usize]));
        for (buffer, _) in uses.of(op) {
            let (first, end) = &mut spans[buffer as usize];
            (*first, *end) = (firsts[op as usize].min(*first), ends[op as usize].max(*end));
        }
    }
    let mut change = vec![0i128; path.len() + 1];
    for (&(first, end), &size) in spans.iter().zip(&uses.sizes).filter(|(span, _)| span.0 < span.1)
    {
        change[first] += i128::from(size);
        change[end] -= i128::from(size);
    }
    let live = change.iter().scan(0, |live, change| {
        *live += change;
        Some(*live as u64)
    });
    live.max().unwrap_or(0)
}
