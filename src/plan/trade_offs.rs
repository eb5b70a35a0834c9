//! What smaller budgets would cost a plan. That takes a few more plans, so it is found on request.

use std::fmt;
use std::sync::{Arc, OnceLock};

use super::report::{BudgetReport, Unbounded};
use super::{PlanOptions, duration, plan};
use crate::base::bytes::Bytes;
use crate::graph::GraphData;

const MAX_BUDGETS: i32 = 4;

#[derive(Clone)]
pub(super) struct TradeOffs {
    /// As the user made it.
    graph: Arc<GraphData>,
    options: PlanOptions,
    unbounded: Unbounded,
    found: OnceLock<Vec<BudgetReport>>,
}

impl TradeOffs {
    pub fn new(graph: &Arc<GraphData>, options: &PlanOptions, unbounded: Unbounded) -> Self {
        Self { graph: graph.clone(), options: options.clone(), unbounded, found: OnceLock::new() }
    }

    pub fn ops(&self) -> usize {
        self.graph.dag.node_count()
    }

    /// Plans for budgets below `peak` and down to `min`, in equal ratios.
    pub fn get(&self, peak: Bytes, min: Bytes) -> &[BudgetReport] {
        self.found.get_or_init(|| {
            let ratio = (min.get() as f64 / peak.get() as f64).powf(1.0 / f64::from(MAX_BUDGETS));
            let budget = |step| round_up((min.get() as f64 / ratio.powi(step)) as u64);
            let mut budgets = Vec::from_iter((0..MAX_BUDGETS).map(budget));
            budgets.retain(|budget| (1..peak.get()).contains(budget));
            budgets.dedup();
            let mut all =
                Vec::from_iter(budgets.into_iter().filter_map(|it| self.cost_of(Bytes(it))));
            // A budget is of no interest if a smaller one costs no more.
            all.dedup_by(|it, smaller| it.delay >= smaller.delay && it.fetched >= smaller.fetched);
            all.reverse();
            all
        })
    }

    /// `None` if the options cannot keep the budget, as when they insist on resident kernels.
    fn cost_of(&self, budget: Bytes) -> Option<BudgetReport> {
        let options = PlanOptions { budget: Some(budget), ..self.options.clone() };
        let planned = plan(self.graph.clone(), options).ok()?;
        let delay = duration((planned.makespan_us - self.unbounded.makespan_us).max(0.0));
        planned.memory.budget.map(|report| BudgetReport { delay, ..report })
    }
}

/// Rounds up to three binary digits, so that the size is printed exactly and can be typed back.
fn round_up(bytes: u64) -> u64 {
    bytes.next_multiple_of(1 << bytes.max(4).ilog2().saturating_sub(2))
}

/// A cache says nothing about the report that holds it.
impl PartialEq for TradeOffs {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Debug for TradeOffs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
