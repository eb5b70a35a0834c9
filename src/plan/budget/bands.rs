//! Orders that take a deep graph a few levels at a time, so that each fetch serves several ops.
//!
//! Level by level, a stencil that does not fit moves its whole grid at every step. Depth first, it
//! keeps a few tiles of every step live, which does not fit either. In a band of some levels, taken
//! depth first, a slanted front sweeps the grid once for the whole band.

use crate::graph::{GraphData, Topology};
use crate::plan::cost::{self, Class};
use crate::plan::serial::depth_first;

pub(super) struct Bands<'a> {
    topology: &'a Topology,
    /// For each op, the most compute ops on a path to it, not counting that path's first.
    levels: Vec<u32>,
}

impl<'a> Bands<'a> {
    pub fn new(graph: &GraphData, topology: &'a Topology) -> Self {
        let mut levels = vec![0; topology.order.len()];
        for &op in &topology.order {
            let step = u32::from(cost::class(graph, graph.op(op)) == Class::Compute);
            let earlier = topology.before.of(op).iter().map(|&it| levels[it as usize] + step);
            levels[op as usize] = earlier.max().unwrap_or(0);
        }
        Self { topology, levels }
    }

    /// The order with bands of `height` levels.
    pub fn order(&self, height: u32) -> Vec<u32> {
        let Topology { before, after, order } = self.topology;
        let band = |op: u32| self.levels[op as usize].saturating_sub(1) / height;
        // An op with no predecessor waits until it is needed.
        let ends_its_band = |&op: &u32| match after.of(op) {
            [] => true,
            later => !before.of(op).is_empty() && later.iter().all(|&it| band(it) > band(op)),
        };
        let mut last_ops = Vec::from_iter(order.iter().copied().filter(ends_its_band));
        last_ops.sort_by_key(|&op| band(op));
        depth_first(self.topology, last_ops.into_iter(), None)
    }

    /// The heights that have the least `traffic`, best first. Heights are doubled until that has
    /// failed to help twice, and then two are tried beside the best.
    pub fn best_heights(&self, mut traffic: impl FnMut(Vec<u32>) -> u64) -> Vec<(u64, u32)> {
        let depth = self.levels.iter().copied().max().unwrap_or(0);
        let mut tried = Vec::<(u64, u32)>::new();
        for height in (1..31).map(|power| 1 << power).take_while(|&height| height < depth) {
            if tried.iter().min().is_some_and(|best| height > best.1 * 4) {
                break;
            }
            tried.push((traffic(self.order(height)), height));
        }
        if let Some(&(_, best)) = tried.iter().min() {
            let beside = [best * 3 / 4, best * 3 / 2].into_iter().filter(|&height| height > 1);
            tried.extend(beside.map(|height| (traffic(self.order(height)), height)));
        }
        tried.sort_unstable();
        tried
    }
}
