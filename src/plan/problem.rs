//! A graph reduced to what list scheduling needs.

use super::cost::{self, Class};
use super::segments::Segments;
use crate::base::card::Card;
use crate::base::error::Result;
use crate::graph::{GraphData, Op, Topology};

/// What a lane is reserved for. The lanes of one kind on one device form a pool.
#[derive(Clone, Copy)]
pub(super) enum LaneKind {
    Compute,
    CopyIn,
    CopyOut,
    Collective,
}

/// The pools of each device: one for each [`LaneKind`].
pub(super) const POOLS: usize = 4;

pub(super) struct Problem {
    pub topology: Topology,
    pub segments: Segments,
    /// For each op, its pool: its device times [`POOLS`], plus its [`LaneKind`].
    pub pools: Vec<u16>,
    /// For each op, in microseconds.
    pub costs: Vec<f64>,
    /// Each op's bottom level: the heaviest path from the op to the end, including its own cost.
    pub levels: Vec<f64>,
}

impl Problem {
    pub fn new(graph: &GraphData, topology: Topology, card: &Card) -> Result<Self> {
        let describe = |op: &Op| {
            let class = cost::class(graph, op);
            let kind = match class {
                Class::Compute => LaneKind::Compute,
                Class::Upload | Class::Peer => LaneKind::CopyIn,
                Class::Download => LaneKind::CopyOut,
                Class::Collective => LaneKind::Collective,
            };
            ((op.device() * POOLS + kind as usize) as u16, cost::cost_us(op, class, card))
        };
        let (pools, costs) = graph.dag.node_weights().map(describe).unzip();
        let segments = Segments::new(graph, &topology)?;
        Ok(Self::of(topology, segments, pools, costs))
    }

    pub fn of(topology: Topology, segments: Segments, pools: Vec<u16>, costs: Vec<f64>) -> Self {
        let mut levels = vec![0.0; costs.len()];
        for &op in topology.order.iter().rev() {
            let rest = topology.after.of(op).iter().map(|&next| levels[next as usize]);
            levels[op as usize] = costs[op as usize] + rest.fold(0.0, f64::max);
        }
        Self { topology, segments, pools, costs, levels }
    }

    /// A problem with only compute ops, all in one segment.
    pub fn plain(topology: Topology, costs: Vec<f64>) -> Self {
        let segments = Segments::single(&topology);
        Self::of(topology, segments, vec![0; costs.len()], costs)
    }

    pub fn with_costs(&self, costs: Vec<f64>) -> Self {
        Self::of(self.topology.clone(), self.segments.clone(), self.pools.clone(), costs)
    }

    pub fn with_segments(&self, segments: Segments) -> Self {
        Self::of(self.topology.clone(), segments, self.pools.clone(), self.costs.clone())
    }

    /// Those of `others` that are in the segment of `op`.
    pub fn in_same_segment<'a>(
        &'a self,
        op: u32,
        others: &'a [u32],
    ) -> impl Iterator<Item = u32> + use<'a> {
        let of_op = &self.segments.of_op;
        others.iter().copied().filter(move |&other| of_op[other as usize] == of_op[op as usize])
    }

    pub fn mean_cost_us(&self) -> f64 {
        self.costs.iter().sum::<f64>() / self.costs.len().max(1) as f64
    }

    pub fn critical_path_us(&self) -> f64 {
        self.levels.iter().copied().fold(0.0, f64::max)
    }
}
