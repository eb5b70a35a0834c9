//! Plans the bodies of loops, each as a graph of its own.
//!
//! The buffers that are declared in a body live for less than a turn, so they can share bytes as any
//! graph's do. The body gets an arena for them, which lies in its loop's workspace, after the loop's
//! state. In the graph around the loop they shrink to nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use petgraph::graph::NodeIndex;

use super::{PlanOptions, Planned, Resident, plan, workspaces};
use crate::base::byte_rect::ByteRect;
use crate::base::card::Card;
use crate::base::error::Result;
use crate::graph::{Body, GraphData, Loop, Storage};

/// Returns the plans by op, and resizes the buffers of `graph` to suit them.
pub(super) fn plan_all(
    graph: &mut Arc<GraphData>,
    options: &PlanOptions,
) -> Result<BTreeMap<u32, Box<Planned>>> {
    let (budget, resident) = (None, Resident::Never);
    // A plan's effort is for its own ops, but no search means none in its bodies either.
    let effort = options.effort.filter(|effort| effort.is_zero());
    let card = Card { blas_workspace: workspaces::limit(options), ..options.card };
    let options = PlanOptions { card, budget, effort, resident, devices: 1, ..options.clone() };
    let mut bodies = BTreeMap::new();
    for op in 0..graph.dag.node_count() as u32 {
        let Body::Loop(looped) = &graph.op(op).body else { continue };
        let (looped, mut body) = (looped.clone(), looped.body.clone());
        // One buffer has none to share with, but a workspace may yet shrink.
        let has_call = || body.dag.node_weights().any(|op| matches!(op.body, Body::Raw(..)));
        let locals = if looped.locals.len() > 1 || has_call() { &looped.locals[..] } else { &[] };
        for &slot in locals {
            Arc::make_mut(&mut body).buffers.list[slot].storage = Storage::Arena;
        }
        // Only the outermost loop pauses for its channels, so one within it does not cut the body.
        for inner in
            looped.body.dag.node_indices().filter(|&it| looped.body.dag[it].is_sending_loop())
        {
            if let Body::Loop(inner) = &mut Arc::make_mut(&mut body).dag[inner].body {
                Arc::make_mut(inner).traffic.clear();
            }
        }
        let planned = plan(body, options.clone())?;
        if !locals.is_empty() {
            let graph = Arc::make_mut(graph);
            locals.iter().for_each(|&slot| resize(graph, op, looped.anchors[slot].access, 0));
            let workspace = graph.op(op).accesses.len() - 1;
            resize(graph, op, workspace, Loop::ARENA_OFFSET + planned.schedule.arenas[0]);
        }
        bodies.insert(op, Box::new(planned));
    }
    Ok(bodies)
}

/// Sets the size of a buffer that only this access uses.
pub(super) fn resize(graph: &mut GraphData, op: u32, access: usize, bytes: u64) {
    let access = &mut graph.dag[NodeIndex::from(op)].accesses[access];
    access.rect = ByteRect::line(0, bytes);
    let info = &mut graph.buffers.list[access.buffer()];
    info.len = (bytes / info.element.size).into();
}
