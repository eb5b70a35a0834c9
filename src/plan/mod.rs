//! Turns a graph into a schedule. A pure function: no device, thread or clock takes part.

mod bodies;
mod bounds;
mod budget;
pub(crate) mod cost;
mod dot;
mod draft;
mod effort;
mod lanes;
mod lean;
pub(crate) mod limits;
mod live;
pub(crate) mod options;
mod pack;
mod problem;
mod report;
mod resident;
mod reuse;
mod segments;
mod serial;
mod shorten;
mod slot_cuts;
mod snapshots;
mod spread;
mod throttle;
mod timetable;
mod trade_offs;
mod uses;
mod workspaces;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bounds::Bounds;
use draft::Draft;
use effort::Effort;
use limits::Limits;
pub use options::{PlanOptions, Priority, Resident};
use petgraph::graph::NodeIndex;
use problem::Problem;
use report::Unbounded;
pub use report::{BudgetReport, DeviceMemory, MemoryReport};
pub(crate) use resident::layout;
pub(crate) use snapshots::snapshot_bytes;
use uses::Uses;

use crate::base::bytes::Bytes;
use crate::base::error::{Error, ErrorKind, Result};
use crate::graph::usage::{self, Usage};
use crate::graph::{ALIGN, Body, Dag, Graph, GraphData, MAX_BYTES, Stage, Storage, Topology};
use crate::schedule::{Schedule, Step};

/// Where and when each op of a graph runs, and which bytes each buffer has. Cheap to clone.
#[derive(Clone)]
pub struct Plan(pub(crate) Arc<Planned>);

/// The contents of a [`Plan`], or the plan of a loop's body.
#[derive(Clone)]
pub(crate) struct Planned {
    pub graph: Arc<GraphData>,
    pub schedule: Schedule,
    pub usage: Vec<Usage>,
    pub options: PlanOptions,
    /// The plan of the body of each loop, by op.
    pub bodies: BTreeMap<u32, Box<Planned>>,
    /// The ops that are loops, in order.
    pub loops: Vec<u32>,
    /// The size of the status words at the end of the spill area, or 0 if none are needed. The host
    /// and the device share one `u64` for a failed op, one for a request to stop, one for each loop's
    /// turns, and one for each parameter up to the last length that the device sets.
    pub status_bytes: u64,
    /// Empty for a loop's body: those of the outermost graph include its own.
    pub limits: Limits,
    memory: MemoryReport,
    makespan_us: f64,
    critical_path_us: f64,
}

/// Where a buffer lies in the arena.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// The buffer's name.
    pub buffer: String,
    /// The device that holds the arena.
    pub device: usize,
    /// A multiple of 256.
    pub offset: Bytes,
    /// The buffer's size.
    pub bytes: Bytes,
}

impl Graph {
    /// Plans the graph with the default options. Planning needs no device.
    ///
    /// # Errors
    ///
    /// As for [`plan_with`](Self::plan_with).
    pub fn plan(&self) -> Result<Plan> {
        self.plan_with(PlanOptions::new())
    }

    /// Plans the graph. The same graph and options always give the same plan.
    ///
    /// # Errors
    ///
    /// - [`ErrorKind::Invalid`] if an option is out of range, or the graph's placements or the
    ///   budget do not suit the options, or an input or an output has a device length that no op
    ///   outside a loop sets.
    /// - [`ErrorKind::Cycle`] if the edges form a cycle.
    /// - [`ErrorKind::Unwritten`] if an op reads bytes that no earlier op wrote.
    /// - [`ErrorKind::Budget`] if one op alone needs more than the budget.
    /// - [`ErrorKind::Limit`] if the graph has too many bytes, host tasks, gates or checkpoints.
    /// - [`ErrorKind::Unsound`] if [`PlanOptions::check`] is on and [`Plan::check`] fails.
    pub fn plan_with(&self, options: PlanOptions) -> Result<Plan> {
        let _span = tracing::info_span!("plan", graph = self.data.name()).entered();
        let buffers = &self.data.buffers;
        buffers.list.iter().try_for_each(|info| buffers.check_declaration(info))?;
        self.ensure_lengths_are_set()?;
        let mut graph = self.data.clone();
        if graph.dag.node_weights().any(|op| op.may_skip_writes) {
            usage::keep_skipped_writes(&mut graph, &Topology::new(&self.data.dag)?.order);
        }
        let mut planned = plan(graph, options)?;
        planned.makespan_us = slot_cuts::cut(&mut planned).unwrap_or(planned.makespan_us);
        let plan = Plan(Arc::new(planned));
        if plan.0.options.check {
            plan.check()?;
        }
        Ok(plan)
    }
}

fn plan(original: Arc<GraphData>, options: PlanOptions) -> Result<Planned> {
    let mut graph = original.clone();
    options.validate()?;
    spread::check(&graph, options.devices)?;
    workspaces::fit(&mut graph, &options);
    let (mut topology, own_ops) = (Topology::new(&graph.dag)?, graph.dag.node_count());
    let mut usage = usage::analyse(&graph, &topology.order)?;
    let limits = Limits::new(&graph, &topology.order)?;
    let bodies = bodies::plan_all(&mut graph, &options)?;
    if graph.chain_collectives(&topology.order) | limits::order_setters(&mut graph, &topology.order)
    {
        topology = Topology::new(&graph.dag)?;
    }
    if options.devices > 1 {
        graph = Arc::new(spread::spread(&graph, &topology, &options)?);
        topology = Topology::new(&graph.dag)?;
        usage.resize(graph.buffers.list.len(), Usage { used: true, ..Usage::default() });
    }
    let transfers = graph.dag.node_count() - own_ops;
    let all = graph.buffers.list.iter().map(|info| u128::from(info.padded())).sum();
    ErrorKind::limit("the size of all buffers in bytes", all, MAX_BYTES << 5)?;

    let problem = Problem::new(&graph, topology, &options.card)?;
    let Chosen { mut draft, unbounded, critical_path_us } = choose(&graph, &problem, &options)?;
    drop(problem);
    let checkpoint = Bytes(snapshots::move_out(&mut draft, options.min_saving));
    let (mut frame_bytes, mut spill_bytes) = (0, 0);
    for (info, offset) in draft.graph.buffers.list.iter().zip(&mut draft.packing.offsets) {
        if info.storage == Storage::Frame {
            *offset = frame_bytes;
            frame_bytes += info.padded();
        } else if info.storage == Storage::Spill {
            spill_bytes = (*offset + info.padded()).max(spill_bytes);
        }
    }
    let is_loop = |&op: &u32| matches!(draft.graph.op(op).body, Body::Loop(..));
    let loops = Vec::from_iter((0..draft.graph.dag.node_count() as u32).filter(is_loop));
    let has_status = graph.can_fail() || !draft.table.regions.is_empty() || !loops.is_empty();
    let status_words = 2 + loops.len() + graph.buffers.device_cells();
    let status_bytes =
        if has_status { (8 * status_words as u64).next_multiple_of(ALIGN) } else { 0 };
    spill_bytes += status_bytes;
    let mut memory =
        MemoryReport::new(&original, &draft, &options, frame_bytes, spill_bytes, unbounded);
    memory.checkpoint = checkpoint;
    let Draft { graph, spills, mut table, packing, list_bytes } = draft;
    usage.resize(graph.buffers.list.len(), Usage::default());
    let makespan_us = table.makespan_us();
    table.compact_lanes();
    let schedule = Schedule {
        lanes: table.width,
        streams: table.streams,
        regions: table.regions,
        steps: table.steps,
        segments: table.segments,
        offsets: packing.offsets,
        arenas: packing.arenas.iter().map(|it| it.bytes).collect(),
        transfers,
        list_bytes,
        frame_bytes,
        spill_bytes,
        spills,
    };
    Ok(Planned {
        graph,
        schedule,
        usage,
        options,
        bodies,
        loops,
        status_bytes,
        limits,
        memory,
        makespan_us,
        critical_path_us,
    })
}

struct Chosen {
    draft: Draft,
    unbounded: Unbounded,
    critical_path_us: f64,
}

/// Finds the best draft that the options allow, with resident kernels if they pay off and fit.
fn choose(graph: &Arc<GraphData>, problem: &Problem, options: &PlanOptions) -> Result<Chosen> {
    let full_effort = Effort::new(options.effort, problem.costs.len());
    let (mut effort, uses) = (full_effort, Uses::on_all_devices(graph));
    let bounds = Bounds::new(graph, problem, &uses);
    let capacity = options.budget.map_or(u64::MAX, |budget| budget::capacity(budget, options));
    if let Some(scheduled) =
        effort.share(2, |effort| resident::schedule(graph, problem, options, effort))
    {
        let draft = Draft::packed(graph, problem, scheduled.table, None, &mut effort);
        if draft.bytes() <= capacity {
            let unbounded = Unbounded::of(&draft, bounds);
            return Ok(Chosen { draft, unbounded, critical_path_us: scheduled.critical_path_us });
        }
        if options.resident == Resident::Always {
            let min = Bytes(draft.bytes().saturating_mul(options.in_flight as u64));
            return Err(Error::invalid(format!(
                "resident kernels need a budget of {} bytes ({min}) here; raise it, lower `blocks`, or use `Resident::Auto`",
                min.get()
            )));
        }
    }
    let mut draft =
        Draft::unbounded(graph, problem, &uses, bounds.for_any_lanes, options, &mut effort);
    let unbounded = Unbounded::of(&draft, bounds);
    if let Some(budget) = options.budget {
        // With effort of its own, a budget that the draft already keeps changes nothing.
        draft = budget::fit(budget, draft, problem, options, Effort(full_effort.0 / 2))?;
    }
    Ok(Chosen { draft, unbounded, critical_path_us: problem.critical_path_us() })
}

impl Planned {
    /// An op's position among the loops.
    pub fn loop_number(&self, op: u32) -> Option<usize> {
        self.loops.binary_search(&op).ok()
    }

    fn check(&self) -> Result<()> {
        crate::schedule::check::check(&self.graph, &self.schedule)?;
        self.bodies.values().try_for_each(|body| body.check())
    }
}

/// Converts microseconds. A value that no `Duration` can hold becomes `Duration::MAX`.
pub(crate) fn duration(us: f64) -> Duration {
    Duration::try_from_secs_f64(us / 1e6).unwrap_or(Duration::MAX)
}

impl Plan {
    /// The memory that the plan needs.
    pub fn memory(&self) -> &MemoryReport {
        &self.0.memory
    }

    /// How long a run takes, as predicted from the ops' costs.
    pub fn makespan(&self) -> Duration {
        duration(self.0.makespan_us)
    }

    /// The heaviest path by the ops' costs. No number of lanes gives a shorter run.
    pub fn critical_path(&self) -> Duration {
        duration(self.0.critical_path_us)
    }

    /// The graph's ops under their own indices, and after them any copies that the planner added.
    pub fn dag(&self) -> &Dag {
        &self.0.graph.dag
    }

    /// Every arena buffer in the order of declaration, followed by the extra placements of buffers
    /// that are spilled or on several devices. A buffer that no op uses takes no room, and has
    /// offset 0.
    pub fn placements(&self) -> Vec<Placement> {
        let buffers = self.0.graph.buffers.list.iter().zip(&self.0.schedule.offsets);
        (buffers.filter(|(info, _)| info.storage == Storage::Arena))
            .map(|(info, &offset)| Placement {
                buffer: info.name.to_string(),
                device: info.device(),
                offset: Bytes(offset),
                bytes: Bytes(info.bytes()),
            })
            .collect()
    }

    /// The ops of each lane, in order: first the streams, and then any blocks of resident kernels.
    /// Host tasks and gates take no lane.
    pub fn lanes(&self) -> Vec<Vec<NodeIndex>> {
        let Planned { graph, schedule, .. } = &*self.0;
        let mut lanes = vec![Vec::new(); schedule.lanes];
        for step in schedule.steps.iter().filter(|step| {
            !graph.op(step.op).is_on_host() && graph.op(step.op).stage == Stage::Main
        }) {
            lanes[step.lane as usize].push(step.op.into());
        }
        lanes.retain(|lane| !lane.is_empty());
        lanes
    }

    /// The ops of each region that runs as one resident kernel. [`lanes`](Self::lanes) has their blocks.
    pub fn regions(&self) -> Vec<Vec<NodeIndex>> {
        let Schedule { regions, steps, .. } = &self.0.schedule;
        let ops = |steps: &[Step]| steps.iter().map(|step| step.op.into()).collect();
        regions.iter().map(|region| ops(&steps[region.steps.clone()])).collect()
    }

    /// The waits between lanes, as pairs: the second op does not start until the first has ended.
    pub fn waits(&self) -> Vec<(NodeIndex, NodeIndex)> {
        let steps = &self.0.schedule.steps;
        let waits = steps.iter().flat_map(|step| step.waits.iter().map(move |&wait| (wait, step)));
        waits.map(|(wait, step)| (steps[wait as usize].op.into(), step.op.into())).collect()
    }

    /// Proves, with code that the planner does not share, that no interleaving of the lanes breaks
    /// an edge or lets two ops race on a byte.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsound`] if the proof fails, which is a bug in Overlane.
    pub fn check(&self) -> Result<()> {
        self.0.check()
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("graph", &self.0.graph.name())
            .field("lanes", &self.0.schedule.lanes)
            .field("memory", self.memory())
            .finish_non_exhaustive()
    }
}
