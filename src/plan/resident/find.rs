//! Finds the regions: sets of block tasks that can be collapsed to one op without creating a cycle.
//!
//! Tasks of one family share a region when they agree in four numbers, each monotonic along every
//! edge, so that no path leaves a region and comes back:
//!
//! - the segment;
//! - the phase, which rises wherever a path passes between kinds of op;
//! - the release time, roughly: when their inputs from other ops can be ready;
//! - the tail, roughly: the longest path through the other ops that need their results.
//!
//! The last two let a long copy or library call overlap a region.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use indexmap::{IndexMap, IndexSet};

use super::layout::{self, MAX_INPUTS, MAX_TASKS};
use crate::graph::GraphData;
use crate::kernel::Family;
use crate::plan::problem::Problem;

/// Fewer kernels than this save too little to be worth compiling a resident one.
const MIN_KERNELS: usize = 8;
/// Times below this count as equal, and above it those within a factor of two.
const BUCKET_US: f64 = 50.0;
/// A task's header has 16 bits for its function, and every function adds compile time.
const MAX_FUNCTIONS: usize = 256;

/// An op's family among those of the graph, if it is a task.
type Kind = Option<u32>;

/// A built-in op joins the family of a task before it, or else the most common one.
fn kinds(graph: &GraphData, problem: &Problem) -> Vec<Kind> {
    let (mut families, mut known) = (IndexSet::<_>::from([Family::default()]), HashMap::default());
    let (mut kinds, mut is_free) =
        (vec![None; problem.costs.len()], vec![false; problem.costs.len()]);
    let mut counts = HashMap::<u32, usize>::default();
    for op in 0..kinds.len() {
        let Some(task) = graph.task(op as u32) else { continue };
        let own = *known.entry(Arc::as_ptr(task.code)).or_insert_with(|| {
            task.code.family().map(|family| families.insert_full(family).0 as u32)
        });
        own.inspect(|&family| *counts.entry(family).or_default() += 1);
        (kinds[op], is_free[op]) = (own, own.is_none());
    }
    let is_open = |family: &u32| families[*family as usize].options.is_empty();
    let most_common = (0..families.len() as u32).filter(is_open).max_by_key(|it| counts.get(it));
    for &op in problem.topology.order.iter().filter(|&&op| is_free[op as usize]) {
        let before = problem.topology.before.of(op).iter().filter_map(|&it| kinds[it as usize]);
        kinds[op as usize] = before.filter(is_open).max().or(most_common);
    }
    kinds
}

fn time_bucket(us: f64) -> u32 {
    ((us / BUCKET_US + 1.0) as u64).ilog2()
}

/// Each region's tasks, in the graph's order.
pub(super) fn regions(graph: &GraphData, problem: &Problem, is_forced: bool) -> Vec<Vec<u32>> {
    let min_kernels = if is_forced { 1 } else { MIN_KERNELS };
    let is_kernel = |op: &&u32| !graph.op(**op).launches().is_empty();
    let Problem { topology, segments, costs, levels, .. } = problem;
    let kernels = topology.order.iter().filter(is_kernel);
    if kernels.filter(|&&op| graph.task(op).is_some()).nth(min_kernels - 1).is_none() {
        return Vec::new();
    }
    let kinds = kinds(graph, problem);
    let (mut phases, mut ends) = (vec![0u32; kinds.len()], vec![0.0f64; kinds.len()]);
    let (mut releases, mut tails) = (ends.clone(), ends.clone());
    for op in topology.order.iter().map(|&op| op as usize) {
        for earlier in topology.before.of(op as u32).iter().map(|&earlier| earlier as usize) {
            let is_alike = kinds[earlier] == kinds[op];
            phases[op] = phases[op].max(phases[earlier] + u32::from(!is_alike));
            releases[op] =
                releases[op].max(if is_alike { releases[earlier] } else { ends[earlier] });
            ends[op] = ends[op].max(ends[earlier]);
        }
        ends[op] += costs[op];
    }
    for op in topology.order.iter().rev().map(|&op| op as usize) {
        for later in topology.after.of(op as u32).iter().map(|&later| later as usize) {
            tails[op] =
                tails[op].max(if kinds[later] == kinds[op] { tails[later] } else { levels[later] });
        }
    }
    let mut groups = IndexMap::<_, Vec<u32>, foldhash::fast::FixedState>::default();
    for op in topology.order.iter().map(|&op| op as usize).filter(|&op| kinds[op].is_some()) {
        let key = (
            segments.of_op[op],
            phases[op],
            time_bucket(releases[op]),
            time_bucket(tails[op]),
            kinds[op],
        );
        groups.entry(key).or_default().push(op as u32);
    }
    let regions = groups.values().flat_map(|tasks| split_to_fit(graph, tasks));
    regions.filter(|tasks| tasks.iter().filter(is_kernel).count() >= min_kernels).collect()
}

/// Splits `tasks` wherever one launch would exceed a limit. They are in topological order, so the
/// split creates no cycle.
fn split_to_fit(graph: &GraphData, tasks: &[u32]) -> Vec<Vec<u32>> {
    let (mut inputs, mut functions) = (HashSet::default(), HashSet::default());
    // Hashing a source is slow, and most tasks share theirs.
    let mut seen = HashSet::default();
    let mut parts = vec![Vec::new()];
    for (&op, task) in tasks.iter().filter_map(|op| Some((op, graph.task(*op)?))) {
        if inputs.len() + task.operands.len() >= MAX_INPUTS
            || functions.len() == MAX_FUNCTIONS
            || parts[parts.len() - 1].len() == MAX_TASKS
        {
            inputs.clear();
            functions.clear();
            seen.clear();
            parts.push(Vec::new());
        }
        // A task with more arguments than a launch has inputs stays an ordinary kernel.
        if task.operands.len() < MAX_INPUTS {
            inputs.extend(
                task.operands.iter().filter_map(|it| layout::input(graph, graph.op(op), it)),
            );
            if seen.insert(Arc::as_ptr(task.code)) {
                functions.insert((&task.code.name, &task.code.unit));
            }
            parts.last_mut().into_iter().for_each(|part| part.push(op));
        }
    }
    parts
}
