//! Cuts the workspaces of cuBLAS calls down to what the card and the budget call for.

use std::sync::Arc;

use super::PlanOptions;
use super::bodies::resize;
use crate::base::card::MIN_BLAS_WORKSPACE;
use crate::base::device::Library;
use crate::graph::{ALIGN, Body, GraphData};

/// Several calls run at once, and together they should take little of a budget.
const BUDGET_SHARE: u64 = 64;

pub(super) fn limit(options: &PlanOptions) -> u64 {
    let share = options.budget.map_or(u64::MAX, |budget| budget.get() / BUDGET_SHARE);
    options.card.blas_workspace.min(share).max(MIN_BLAS_WORKSPACE) / ALIGN * ALIGN
}

pub(super) fn fit(graph: &mut Arc<GraphData>, options: &PlanOptions) {
    let limit = limit(options);
    for index in 0..graph.dag.node_count() as u32 {
        let op = graph.op(index);
        if let Body::Raw(code, _) = &op.body
            && code.is_library
            && code.libraries().eq([Library::Blas])
            && code.workspace > limit
        {
            let workspace = op.accesses.len() - 1;
            resize(Arc::make_mut(graph), index, workspace, limit);
        }
    }
}
