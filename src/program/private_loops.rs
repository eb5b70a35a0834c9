//! Finds the private loops: those whose results show only in their run's frame and checkpoints.
//!
//! Once the run has been dropped nobody can see the results, so such a loop may end early.

use crate::graph::{Body, GraphData, Op, Storage};
use crate::plan::Planned;

/// The ops of the private loops, sorted.
pub(super) fn private_loops(plan: &Planned) -> Vec<u32> {
    if plan.loops.is_empty() {
        return Vec::new();
    }
    let graph = &plan.graph;
    // By op: whether the op, or any that follows it, has an effect that outlives the run.
    let mut leads_outside = vec![false; graph.dag.node_count()];
    for step in plan.schedule.steps.iter().rev() {
        let mut later = graph.dag.neighbors(step.op.into());
        leads_outside[step.op as usize] = later.any(|next| leads_outside[next.index()])
            || writes_a_slot(graph, graph.op(step.op))
            || runs_outside_code(graph.op(step.op));
    }
    plan.loops.iter().copied().filter(|&op| !leads_outside[op as usize]).collect()
}

fn writes_a_slot(graph: &GraphData, op: &Op) -> bool {
    let mut written = op.accesses.iter().filter(|access| access.mode.writes());
    written.any(|it| {
        matches!(graph.buffers.list[it.buffer()].storage, Storage::Slot | Storage::HostSlot)
    })
}

/// Whether the op may have effects beyond its declared accesses.
fn runs_outside_code(op: &Op) -> bool {
    match &op.body {
        Body::Host(..) | Body::AsyncHost(..) | Body::Collective(_) => true,
        Body::Raw(code, _) => !code.is_library,
        Body::Loop(looped) => looped.body.dag.node_weights().any(runs_outside_code),
        _ => false,
    }
}
