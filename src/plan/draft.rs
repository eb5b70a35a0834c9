//! A candidate plan (a timetable and its packing), and the search for the best one without a
//! budget.

use std::sync::Arc;

use super::effort::Effort;
use super::pack::{self, Packing};
use super::problem::Problem;
use super::resident::layout::Layout;
use super::serial::Orders;
use super::timetable::Timetable;
use super::uses::Uses;
use super::{PlanOptions, lanes, lean, shorten};
use crate::graph::GraphData;
use crate::schedule::Spills;

pub(super) struct Draft {
    /// The graph, or if buffers are spilled, the graph with their copies.
    pub graph: Arc<GraphData>,
    pub spills: Spills,
    pub table: Timetable,
    pub packing: Packing,
    /// The size of the resident kernels' task lists, which follow the packed buffers.
    pub list_bytes: u64,
}

impl Draft {
    /// Packs the arena for a finished timetable. The search stops once it reaches `target` bytes.
    pub fn packed(
        graph: &Arc<GraphData>,
        problem: &Problem,
        table: Timetable,
        target: Option<u64>,
        effort: &mut Effort,
    ) -> Self {
        let packing = pack::pack(graph, &table, &problem.segments, target, effort);
        let lists = table.regions.iter().map(|it| Layout::new(graph, &table.steps, it).bytes);
        Self {
            graph: graph.clone(),
            spills: Spills::default(),
            list_bytes: lists.sum(),
            table,
            packing,
        }
    }

    /// A draft with no regions and nothing spilled, for offsets that were chosen elsewhere.
    pub fn at_offsets(
        graph: &Arc<GraphData>,
        problem: &Problem,
        table: Timetable,
        offsets: Vec<u64>,
    ) -> Self {
        let packing = pack::from_offsets(graph, &table, &problem.segments, offsets);
        Self { graph: graph.clone(), spills: Spills::default(), table, packing, list_bytes: 0 }
    }

    pub fn bytes(&self) -> u64 {
        self.packing.bytes() + self.list_bytes
    }

    /// The best draft without a budget: minimises the makespan first, and then the arena. `uses`
    /// covers all devices, and no arena is below `min_bytes`.
    pub fn unbounded(
        graph: &Arc<GraphData>,
        problem: &Problem,
        uses: &Uses,
        min_bytes: u64,
        options: &PlanOptions,
        effort: &mut Effort,
    ) -> Self {
        if options.lanes > 1 || graph.devices() > 1 {
            let parts = if min_bytes > 0 { 2 } else { 1 };
            let table =
                effort.share(parts, |effort| shorten::shortest(problem, options.lanes, effort));
            if !lean::applies(uses, options) {
                return Self::packed(graph, problem, table, None, effort);
            }
            let fastest = effort.share(2, |it| Self::packed(graph, problem, table, None, it));
            return lean::shrink(fastest, problem, uses, min_bytes, options, effort);
        }
        // On one lane every order has the same makespan, so choose the order by memory.
        let orders = Orders::new(graph, &problem.topology, uses);
        let min_peak_order = effort.share(8, |effort| orders.min_peak_order(0, effort));
        let draft = |order: &[u32], effort: &mut Effort| {
            Self::packed(graph, problem, lanes::assign_in_order(problem, 1, order), None, effort)
        };
        let as_added = orders.tiered(problem.topology.order.clone());
        if min_peak_order == as_added {
            return draft(&min_peak_order, effort);
        }
        let best = effort.share(2, |effort| draft(&min_peak_order, effort));
        if best.packing.bytes() <= orders.peak(&as_added) {
            return best;
        }
        std::cmp::min_by_key(best, draft(&as_added, effort), |draft| draft.packing.bytes())
    }
}
