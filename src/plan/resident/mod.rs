//! Schedules regions of block tasks on the blocks of resident kernels.
//!
//! Each region is scheduled by itself, with a lane for each block. The graph is then scheduled with
//! one op for each region, and the two are spliced. The result is an ordinary timetable with more
//! lanes, so packing, the checker and profiles take it as it is.

mod find;
pub(crate) mod layout;

use super::cost;
use super::effort::Effort;
use super::problem::Problem;
use super::timetable::Timetable;
use super::{PlanOptions, Resident, lanes, shorten};
use crate::graph::{GraphData, Topology};
use crate::schedule::{ResidentSteps, Step};

/// What a resident kernel adds to a launch: the roll call of its blocks, and loading the first
/// tasks.
const START_US: f64 = 1.0;
/// For a task that is replayed as a kernel of its own. Measured on an H200.
const AS_A_KERNEL: Overhead = Overhead { gap_us: 0.65, wait_us: 1.0 };
/// For a task in a resident kernel. Measured on an H200.
const AS_A_TASK: Overhead = Overhead { gap_us: 0.25, wait_us: 0.5 };
/// A CUDA Graph starts no more than one kernel in this time.
const MIN_LAUNCH_INTERVAL_US: f64 = 0.18;
/// Clocks take four bytes for each op and lane, so very large graphs get fewer blocks.
const MAX_CLOCKS: usize = 1 << 25;

/// The time that a task takes beyond its work.
#[derive(Default)]
struct Overhead {
    /// Paid by every task.
    gap_us: f64,
    /// Added for a wait on another lane.
    wait_us: f64,
}

/// A timetable with regions, and the critical path by the costs that it was made with.
pub(super) struct Scheduled {
    pub table: Timetable,
    pub critical_path_us: f64,
}

/// Returns `None` if no resident kernel should be used.
pub(super) fn schedule(
    graph: &GraphData,
    problem: &Problem,
    options: &PlanOptions,
    effort: &mut Effort,
) -> Option<Scheduled> {
    let is_forced = match options.resident {
        Resident::Never => return None,
        Resident::Auto if options.lanes == 1 || options.devices > 1 => return None,
        mode => mode == Resident::Always,
    };
    let regions = find::regions(graph, problem, is_forced);
    if regions.is_empty() {
        return None;
    }
    let costs = |Overhead { gap_us, wait_us }: Overhead| {
        let mut costs = problem.costs.clone();
        for &op in regions.iter().flatten() {
            let joins = problem.topology.before.of(op).len() > 1;
            costs[op as usize] = cost::task_us(graph.op(op)) + gap_us + f64::from(joins) * wait_us;
        }
        costs
    };
    let (ops, task_costs) = (problem.costs.len(), costs(AS_A_TASK));
    let blocks = options.blocks.min((MAX_CLOCKS / ops).max(16));
    let inner = Vec::from_iter(regions.iter().map(|tasks| {
        let alone = region_problem(problem, tasks, &task_costs);
        let mut table = lanes::assign(&alone, blocks, &alone.levels);
        table.compact_lanes();
        RegionSchedule {
            tasks,
            blocks: table.width,
            makespan_us: table.makespan_us(),
            steps: table.steps,
        }
    }));
    let (outer_ops, around) = outer_problem(problem, &inner);
    let outer = shorten::shortest(&around, options.lanes, effort);

    if !is_forced {
        let plain = problem.with_costs(costs(AS_A_KERNEL));
        let tasks = regions.iter().map(Vec::len).sum::<usize>() as f64;
        let min_us =
            lanes::min_makespan_us(&plain, options.lanes).max(tasks * MIN_LAUNCH_INTERVAL_US);
        let plain_us = || lanes::assign(&plain, options.lanes, &plain.levels).makespan_us();
        if outer.makespan_us() >= min_us && outer.makespan_us() >= plain_us() {
            return None;
        }
    }
    let critical_path_us = problem.with_costs(costs(Overhead::default())).critical_path_us();
    Some(Scheduled { table: splice(problem, &outer, &outer_ops, &inner), critical_path_us })
}

/// A region's schedule on its blocks. Each step's `op` is an index into `tasks`.
struct RegionSchedule<'a> {
    tasks: &'a [u32],
    steps: Vec<Step>,
    blocks: usize,
    makespan_us: f64,
}

/// An op of the outer problem, in which each region is collapsed to one op.
#[derive(Clone, Copy)]
enum OuterOp {
    Op(u32),
    Region(usize),
}

/// The scheduling problem of one region's tasks.
fn region_problem(problem: &Problem, tasks: &[u32], costs: &[f64]) -> Problem {
    let positions = foldhash::HashMap::from_iter(tasks.iter().copied().zip(0..));
    let edges = (0..).zip(tasks).flat_map(|(to, &task)| {
        let before = problem.topology.before.of(task).iter();
        before.filter_map(|earlier| positions.get(earlier)).map(move |&from| (from, to))
    });
    let topology = Topology::from_edges(tasks.len(), Vec::from_iter(edges).into_iter());
    Problem::plain(topology, tasks.iter().map(|&task| costs[task as usize]).collect())
}

/// The problem in which each region is one op.
fn outer_problem(problem: &Problem, regions: &[RegionSchedule<'_>]) -> (Vec<OuterOp>, Problem) {
    let mut region_of = vec![None; problem.costs.len()];
    for (number, region) in regions.iter().enumerate() {
        region.tasks.iter().for_each(|&task| region_of[task as usize] = Some(number));
    }
    let (mut outer_ops, mut node_of) = (Vec::new(), vec![0; region_of.len()]);
    for &op in &problem.topology.order {
        match region_of[op as usize].map(|number| (number, regions[number].tasks[0])) {
            Some((_, first)) if first != op => node_of[op as usize] = node_of[first as usize],
            found => {
                node_of[op as usize] = outer_ops.len() as u32;
                outer_ops
                    .push(found.map_or(OuterOp::Op(op), |(number, _)| OuterOp::Region(number)));
            }
        }
    }
    let first_op = |outer_op: &OuterOp| match *outer_op {
        OuterOp::Op(op) => op as usize,
        OuterOp::Region(number) => regions[number].tasks[0] as usize,
    };
    let segment_of =
        Vec::from_iter(outer_ops.iter().map(|it| problem.segments.of_op[first_op(it)]));
    let mut edges = Vec::new();
    for (op, &to) in (0..).zip(&node_of) {
        let before =
            problem.topology.before.of(op).iter().map(|&earlier| node_of[earlier as usize]);
        edges.extend(before.filter(|&from| from != to).map(|from| (from, to)));
    }
    edges.sort_unstable();
    edges.dedup();

    // Regions share the same block lanes, so the regions of a segment run one after another.
    let mut last_in = vec![None; problem.segments.count()];
    for node in Topology::from_edges(outer_ops.len(), edges.iter().copied()).order {
        if let OuterOp::Region(_) = outer_ops[node as usize] {
            let last = last_in[segment_of[node as usize] as usize].replace(node);
            edges.extend(last.map(|last| (last, node)));
        }
    }
    let topology = Topology::from_edges(outer_ops.len(), edges.into_iter());
    let (pools, costs) = (outer_ops.iter())
        .map(|outer_op| match *outer_op {
            OuterOp::Op(op) => (problem.pools[op as usize], problem.costs[op as usize]),
            OuterOp::Region(number) => (0, START_US + regions[number].makespan_us),
        })
        .unzip();
    let segments = problem.segments.regrouped(segment_of, &topology);
    (outer_ops, Problem::of(topology, segments, pools, costs))
}

/// Expands each region of `outer` into its tasks. Each op gets only the waits that its own edges
/// need. Launching a region as one kernel orders more than that, never less.
fn splice(
    problem: &Problem,
    outer: &Timetable,
    outer_ops: &[OuterOp],
    regions: &[RegionSchedule<'_>],
) -> Timetable {
    let blocks = regions.iter().map(|region| region.blocks).max().unwrap_or(0);
    let mut table = Timetable::new(problem.costs.len(), outer.width + blocks);
    table.streams = outer.width;
    for segment in &outer.segments {
        table.begin_segment(segment.after.clone());
        for step in &outer.steps[segment.steps.clone()] {
            let mut append = |op: u32, lane: usize, time_us| {
                let needs =
                    table.needs(problem.in_same_segment(op, problem.topology.before.of(op)));
                table.append(op, lane, &needs, time_us);
            };
            match outer_ops[step.op as usize] {
                OuterOp::Op(op) => append(op, step.lane as usize, step.time_us.clone()),
                OuterOp::Region(number) => {
                    let (RegionSchedule { tasks, steps, .. }, start) =
                        (&regions[number], step.time_us.start + START_US);
                    for task in steps {
                        let time_us = start + task.time_us.start..start + task.time_us.end;
                        append(tasks[task.op as usize], outer.width + task.lane as usize, time_us);
                    }
                    let end = table.steps.len();
                    table
                        .regions
                        .push(ResidentSteps { steps: end - steps.len()..end, stream: step.lane });
                }
            }
        }
    }
    table
}
