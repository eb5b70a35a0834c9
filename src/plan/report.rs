//! The memory that a plan needs, and what its budget cost.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rangemap::RangeSet;

use super::bounds::Bounds;
use super::draft::Draft;
use super::trade_offs::TradeOffs;
use super::{PlanOptions, duration};
use crate::base::bytes::Bytes;
use crate::base::device::Space;
use crate::base::error::{Holder, Holders};
use crate::graph::{BufferInfo, GraphData, Stage, Storage};

/// A printed report has its trade-offs only up to this many ops, as they take time to find.
const MAX_OPS_WITH_TRADE_OFFS: usize = 10_000;

/// The memory that a [`Plan`](crate::Plan) needs, known before anything is allocated.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MemoryReport {
    /// The device memory of one run.
    pub arena: Bytes,
    /// No arena for these lanes and waits can be smaller than this.
    pub lower_bound: Bytes,
    /// No arena for any lanes and any order of the ops can be smaller than this, unless it spills.
    pub bound_for_any_lanes: Bytes,
    /// The smallest [budget](crate::PlanOptions::budget) that works: what the largest op needs, for
    /// all runs in flight.
    pub min_budget: Bytes,
    /// What the arena would take if no two buffers shared bytes.
    pub without_reuse: Bytes,
    /// The part of the arena that serves, at some time, as the workspace of a library call or a
    /// built-in op.
    pub workspace: Bytes,
    /// The part of the arena that holds the task lists of resident kernels.
    pub task_lists: Bytes,
    /// How many runs may be in flight, each with an arena.
    pub in_flight: usize,
    /// All the arenas: what the loaded plan needs on the device, and what a budget bounds. Programs
    /// that take turns share that memory.
    pub device: Bytes,
    /// The pinned host memory that loading the plan allocates for spilled buffers, and for the status
    /// of ops that can fail on the device.
    pub spill: Bytes,
    /// The pinned host memory of each frame.
    pub frame: Bytes,
    /// The pinned host memory of the largest checkpoint of 1 MiB or more. A run takes that for each such
    /// checkpoint, until its snapshot is dropped. Smaller ones are in the frame.
    pub checkpoint: Bytes,
    /// The lasting device buffers that the slots need. You allocate them, so `device` omits them.
    pub slots: Bytes,
    /// The name of the op at which the most bytes are live, if the arena holds anything.
    pub peak_op: Option<String>,
    /// The buffers that are live at that op, largest first.
    pub live_at_peak: Vec<Holder>,
    /// Each device's share of the figures above, which are those of all devices together.
    pub devices: Vec<DeviceMemory>,
    /// What the budget cost, if one was set.
    pub budget: Option<BudgetReport>,
    trade_offs: TradeOffs,
}

/// What a plan needs on one of its devices.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeviceMemory {
    /// The memory of one run.
    pub arena: Bytes,
    /// No arena for these lanes and waits can be smaller than this.
    pub lower_bound: Bytes,
    /// The arenas of all runs in flight: what loading allocates there, and what a budget bounds.
    pub peak: Bytes,
}

/// What keeping a [budget](crate::PlanOptions::budget) cost, for each run.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BudgetReport {
    /// The budget.
    pub limit: Bytes,
    /// What the fullest device would need without the budget.
    pub unbounded: Bytes,
    /// How much longer a run takes, by the ops' costs.
    pub delay: Duration,
    /// The bytes that are spilled to the host.
    pub spilled: Bytes,
    /// The bytes that are fetched back to the device.
    pub fetched: Bytes,
}

/// The figures of the best draft without a budget, against which a budget's cost is measured.
#[derive(Clone, Copy)]
pub(super) struct Unbounded {
    pub arena: u64,
    pub without_reuse: u64,
    pub makespan_us: f64,
    pub bounds: Bounds,
}

impl Unbounded {
    pub fn of(draft: &Draft, bounds: Bounds) -> Self {
        Self {
            bounds,
            arena: draft.bytes(),
            without_reuse: draft.packing.arenas.iter().map(|it| it.without_reuse).sum(),
            makespan_us: draft.table.makespan_us(),
        }
    }
}

pub(super) fn largest_first(
    graph: &GraphData,
    buffers: impl Iterator<Item = usize>,
) -> Vec<Holder> {
    let infos = buffers.map(|buffer| &graph.buffers.list[buffer]);
    let holder =
        |info: &BufferInfo| Holder { name: info.name.to_string(), bytes: Bytes(info.padded()) };
    let mut holders: Vec<_> = infos.map(holder).collect();
    holders.sort_by_key(|holder| std::cmp::Reverse(holder.bytes));
    holders
}

impl BudgetReport {
    /// `None` if the options have no budget.
    pub(super) fn new(draft: &Draft, options: &PlanOptions, no_budget: Unbounded) -> Option<Self> {
        let (limit, graph) = (options.budget?, &draft.graph);
        let first_copy = graph.dag.node_count() - draft.spills.copies;
        let moved = |from: Space| {
            let copies =
                graph.dag.node_weights().skip(first_copy).filter(|op| op.stage == Stage::Main);
            let is_out = |storage: Storage| (storage == Storage::Arena) == (from == Space::Device);
            let sources = copies.map(|op| &op.accesses[0]);
            let sources =
                sources.filter(|source| is_out(graph.buffers.list[source.buffer()].storage));
            Bytes(sources.fold(0, |sum: u64, source| sum.saturating_add(source.largest().total())))
        };
        Some(Self {
            limit,
            unbounded: Bytes(no_budget.arena.saturating_mul(options.in_flight as u64)),
            delay: duration((draft.table.makespan_us() - no_budget.makespan_us).max(0.0)),
            spilled: moved(Space::Device),
            fetched: moved(Space::Pinned),
        })
    }

    fn cost(&self) -> String {
        let Self { delay, spilled, fetched, .. } = self;
        format!("each run takes {delay:.1?} longer, spills {spilled} and fetches {fetched}")
    }
}

impl MemoryReport {
    /// `spill_bytes` is the size of one run's spill area.
    pub(super) fn new(
        original: &Arc<GraphData>,
        draft: &Draft,
        options: &PlanOptions,
        frame_bytes: u64,
        spill_bytes: u64,
        no_budget: Unbounded,
    ) -> Self {
        let Draft { graph, packing, .. } = draft;
        let in_all = |bytes: u64| Bytes(bytes.saturating_mul(options.in_flight as u64));
        let placed = || graph.buffers.list.iter().zip(&packing.offsets);
        let workspaces =
            placed().filter(|(info, _)| info.is_workspace() && info.storage == Storage::Arena);
        let place = |(info, &at): (&BufferInfo, &u64)| {
            (info.device(), at)..(info.device(), at + info.padded())
        };
        let workspaces: RangeSet<_> = workspaces.map(place).collect();
        let devices = Vec::from_iter(packing.arenas.iter().map(|it| {
            let bytes = it.bytes + draft.list_bytes;
            DeviceMemory {
                arena: Bytes(bytes),
                lower_bound: Bytes(it.lower_bound),
                peak: in_all(bytes),
            }
        }));
        let arena = devices.iter().map(|it| it.arena.0).sum();
        let fullest =
            packing.arenas.iter().rev().max_by_key(|it| it.bytes).unwrap_or(&packing.arenas[0]);
        let slots = graph.buffers.list.iter().filter(|info| info.storage == Storage::Slot);

        Self {
            arena: Bytes(arena),
            task_lists: Bytes(draft.list_bytes),
            lower_bound: Bytes(devices.iter().map(|it| it.lower_bound.0).sum()),
            without_reuse: Bytes(no_budget.without_reuse + draft.list_bytes),
            workspace: Bytes(workspaces.iter().map(|range| range.end.1 - range.start.1).sum()),
            in_flight: options.in_flight,
            device: in_all(arena),
            spill: in_all(spill_bytes),
            frame: Bytes(frame_bytes),
            checkpoint: Bytes(0),
            slots: Bytes(slots.map(BufferInfo::bytes).sum()),
            peak_op: fullest.peak_op.map(|op| graph.op(op).name().to_owned()),
            live_at_peak: largest_first(graph, fullest.live_at_peak.iter().copied()),
            devices,
            bound_for_any_lanes: Bytes(no_budget.bounds.for_any_lanes),
            min_budget: in_all(no_budget.bounds.largest_op),
            budget: BudgetReport::new(draft, options, no_budget),
            trade_offs: TradeOffs::new(original, options, no_budget),
        }
    }

    /// What sharing bytes saves in each arena, together with any spilling.
    pub fn saved(&self) -> Bytes {
        Bytes(self.without_reuse.0.saturating_sub(self.arena.0))
    }

    /// What up to four smaller budgets would cost, from the largest down to about
    /// [`min_budget`](Self::min_budget). Delays count from the plan with no budget.
    ///
    /// The first call plans the graph for each, and so does printing the report of a graph with up
    /// to 10,000 ops.
    pub fn trade_offs(&self) -> &[BudgetReport] {
        let peak = self.devices.iter().map(|device| device.peak).max().unwrap_or_default();
        self.trade_offs.get(peak, self.min_budget)
    }
}

impl fmt::Display for MemoryReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { arena, lower_bound, without_reuse, in_flight, device, frame, spill, .. } = self;
        match &self.devices[..] {
            [_] => writeln!(f, "planned peak  {device} on the device ({in_flight} in flight)")?,
            all => {
                writeln!(
                    f,
                    "planned peak  {device} on {} devices ({in_flight} in flight)",
                    all.len()
                )?;
                all.iter()
                    .enumerate()
                    .try_for_each(|(number, it)| writeln!(f, "  device {number:<4} {}", it.peak))?;
            }
        }
        let any = self.bound_for_any_lanes;
        writeln!(
            f,
            "  each run    {arena} (lower bound {lower_bound} for these lanes, {any} for any)"
        )?;
        writeln!(f, "  reuse       saves {} of {without_reuse}", self.saved())?;
        if let Some(op) = &self.peak_op {
            writeln!(
                f,
                "  at the peak op `{}`: {}",
                op.escape_debug(),
                Holders(&self.live_at_peak)
            )?;
        }
        writeln!(f, "  workspaces  {} of the arena", self.workspace)?;
        if self.task_lists.get() > 0 {
            writeln!(f, "  task lists  {} of the arena", self.task_lists)?;
        }
        write!(f, "  pinned      {frame} for each frame, {spill} for spilling")?;
        if self.checkpoint.0 > 0 {
            write!(f, ", up to {} for each checkpoint", self.checkpoint)?;
        }
        if self.slots.get() > 0 {
            write!(f, "\n  slots       {} in lasting buffers", self.slots)?;
        }
        match &self.budget {
            Some(BudgetReport { limit, unbounded, .. }) if unbounded <= limit => {
                write!(f, "\n  budget      {limit}, kept at no cost")?;
            }
            Some(it @ BudgetReport { limit, unbounded, .. }) => {
                write!(f, "\n  budget      {limit}, down from {unbounded}: {}", it.cost())?;
            }
            None => {}
        }
        if self.trade_offs.ops() > MAX_OPS_WITH_TRADE_OFFS {
            return write!(f, "\n  less memory a budget can go down to {}", self.min_budget);
        }
        self.trade_offs().iter().enumerate().try_for_each(|(at, it)| {
            let title = if at == 0 { "less memory" } else { "" };
            write!(f, "\n  {title:11} in a budget of {}, {}", it.limit, it.cost())
        })
    }
}
