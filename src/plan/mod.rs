//! Turns a graph into a schedule. A pure function: no device, thread or clock takes part.

pub(crate) mod cost;
mod lanes;
mod options;
mod pack;
mod problem;
mod report;
mod segments;
mod timetable;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use options::PlanOptions;
use petgraph::graph::NodeIndex;
use problem::Problem;
pub use report::MemoryReport;

use crate::bytes::Bytes;
use crate::error::{ErrorKind, Result};
use crate::graph::usage::{self, Usage};
use crate::graph::{BufferInfo, Graph, Home, MOST_BYTES, Shape, Stage, Topology};
use crate::schedule::Schedule;

/// Where and when each op of a graph runs, and which bytes each buffer has. Cheap to clone.
#[derive(Clone)]
pub struct Plan(pub(crate) Arc<Planned>);

#[derive(Clone)]
pub(crate) struct Planned {
    pub shape: Arc<Shape>,
    pub schedule: Schedule,
    pub usage: Vec<Usage>,
    pub options: PlanOptions,
    memory: MemoryReport,
    makespan_us: f64,
    critical_path_us: f64,
}

impl Graph {
    /// Plans the graph with the default options. It needs no device.
    pub fn plan(&self) -> Result<Plan> {
        self.plan_with(PlanOptions::new())
    }

    /// Plans the graph. The same graph and options always give the same plan.
    pub fn plan_with(&self, options: PlanOptions) -> Result<Plan> {
        let _span = tracing::info_span!("plan", graph = self.shape.name()).entered();
        let plan = Plan(Arc::new(plan(self.shape.clone(), options)?));
        if plan.0.options.check {
            plan.check()?;
        }
        Ok(plan)
    }
}

fn plan(shape: Arc<Shape>, options: PlanOptions) -> Result<Planned> {
    options.validate()?;
    let topology = Topology::new(&shape.dag)?;
    let usage = usage::analyse(&shape, &topology.order)?;
    let buffers = &shape.buffers.list;
    let all = buffers.iter().map(|info| u128::from(info.padded())).sum();
    ErrorKind::limit("the size of all buffers in bytes", all, MOST_BYTES << 5)?;

    let problem = Problem::new(&shape, topology)?;
    // One lane takes as long in any order, and the order of adding is the one its user sized.
    let urgency =
        if options.lanes == 1 { &vec![0.0; problem.costs.len()] } else { &problem.levels };
    let table = lanes::assign(&problem, options.lanes, urgency);
    let mut packing = pack::pack(&shape, &table, &problem.segments);

    let mut frame_bytes = 0;
    for (info, offset) in buffers.iter().zip(&mut packing.offsets) {
        if info.home == Home::Frame {
            *offset = frame_bytes;
            frame_bytes += info.padded();
        }
    }
    let memory = MemoryReport {
        arena: Bytes(packing.bytes),
        lower_bound: Bytes(packing.lower_bound),
        without_reuse: Bytes(packing.without_reuse),
        in_flight: options.in_flight,
        device: Bytes(packing.bytes * options.in_flight as u64),
        frame: Bytes(frame_bytes),
        slots: Bytes(
            buffers.iter().filter(|info| info.home == Home::Slot).map(BufferInfo::bytes).sum(),
        ),
    };
    let (makespan_us, critical_path_us) = (table.makespan_us(), problem.critical_path_us());
    let (steps, segments, lanes) = table.finish();
    let (offsets, arena_bytes) = (packing.offsets, packing.bytes);
    let schedule =
        Schedule { lanes, steps, segments, offsets, arena_bytes, frame_bytes, spill_bytes: 0 };
    Ok(Planned { shape, schedule, usage, options, memory, makespan_us, critical_path_us })
}

pub(crate) fn duration(us: f64) -> Duration {
    Duration::try_from_secs_f64(us / 1e6).unwrap_or(Duration::MAX)
}

impl Plan {
    /// The memory that it needs.
    pub fn memory(&self) -> &MemoryReport {
        &self.0.memory
    }

    /// How long a run takes by the ops' costs.
    pub fn makespan(&self) -> Duration {
        duration(self.0.makespan_us)
    }

    /// The heaviest path by the ops' costs. No number of lanes gives a shorter run.
    pub fn critical_path(&self) -> Duration {
        duration(self.0.critical_path_us)
    }

    /// The ops of each lane, in order. Host tasks and gates take no lane.
    pub fn lanes(&self) -> Vec<Vec<NodeIndex>> {
        let Planned { shape, schedule, .. } = &*self.0;
        let mut lanes = vec![Vec::new(); schedule.lanes];
        for step in schedule.steps.iter().filter(|step| {
            !shape.op(step.op).is_on_host() && shape.op(step.op).stage == Stage::Main
        }) {
            lanes[step.lane as usize].push(step.op.into());
        }
        lanes.retain(|lane| !lane.is_empty());
        lanes
    }

    /// The waits between lanes: the second op of each is held until the first has ended.
    pub fn waits(&self) -> Vec<(NodeIndex, NodeIndex)> {
        let steps = &self.0.schedule.steps;
        let waits = steps.iter().flat_map(|step| step.waits.iter().map(move |&wait| (wait, step)));
        waits.map(|(wait, step)| (steps[wait as usize].op.into(), step.op.into())).collect()
    }

    /// Proves, with code that the planner does not share, that no interleaving of the lanes breaks
    /// an edge or lets two ops race on a byte.
    pub fn check(&self) -> Result<()> {
        crate::check::check(&self.0.shape, &self.0.schedule)
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("graph", &self.0.shape.name())
            .field("lanes", &self.0.schedule.lanes)
            .field("memory", self.memory())
            .finish_non_exhaustive()
    }
}
