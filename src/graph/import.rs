//! Proves that a DAG built by hand orders every pair of ops that conflict.

use super::hazards::{Hazards, Nodes};
use super::setters::Setters;
use super::topology::Topology;
use super::{GraphData, validate};
use crate::base::error::{ErrorKind, Result};

/// An op or a join, with the inferred edges into it that no edge of the user's matches.
struct Unproven {
    /// `None` for a join.
    op: Option<u32>,
    /// Positions in the list of all these, which is in topological order.
    before: Nodes,
}

/// Validates every op and checks for races. Returns what ops that are added later need.
pub(super) fn import(data: &mut GraphData) -> Result<(Hazards, Setters)> {
    for op in data.dag.node_weights_mut() {
        validate::validate(&mut data.buffers, op)?;
    }
    let topology = Topology::new(&data.dag)?;
    let (ops, mut setters) = (topology.order.len(), Setters::default());
    for &op in &topology.order {
        setters.check(&data.buffers, data.op(op))?;
        setters.record(op, data.op(op));
    }
    let (mut nodes, mut positions) = (Vec::with_capacity(ops), vec![0; ops]);
    let mut has_edge_to = vec![u32::MAX; ops];
    let hazards = Hazards::of(data, &topology.order, |node, before| {
        let op = Some(node).filter(|&node| (node as usize) < ops);
        match op {
            Some(op) => topology.before.of(op).iter().for_each(|&it| has_edge_to[it as usize] = op),
            None => positions.push(0),
        }
        positions[node as usize] = nodes.len() as u32;
        let own_setters = op.into_iter().flat_map(|op| setters.before(data.op(op)));
        let before = before.iter().copied().chain(own_setters);
        let unproven = before.filter(|&it| has_edge_to.get(it as usize) != Some(&node));
        nodes.push(Unproven { op, before: unproven.map(|it| positions[it as usize]).collect() });
    });
    match first_unordered(&topology, &nodes, &positions) {
        Some(ops) => Err(race(data, ops).into()),
        None => Ok((hazards, setters)),
    }
}

/// Finds two ops that conflict, and that no path orders. Takes 64 earlier ops at a time, a bit for
/// each, and sweeps only the part of the order that their conflicts span.
fn first_unordered(topology: &Topology, nodes: &[Unproven], positions: &[u32]) -> Option<[u32; 2]> {
    // For each node, the position of the last op that is yet to be shown to follow it.
    let mut last = vec![0; nodes.len()];
    for (at, node) in nodes.iter().enumerate().rev() {
        let reach = if node.op.is_some() { at } else { last[at] };
        node.before.iter().for_each(|&it| last[it as usize] = last[it as usize].max(reach));
    }
    let sources =
        Vec::from_iter((0..nodes.len()).filter(|&at| nodes[at].op.is_some() && last[at] > 0));
    for batch in sources.chunks(64) {
        let (low, high) = (batch[0], batch.iter().map(|&at| last[at]).max()?);
        // The sources that each node stands for, and those from which the user's edges lead to it.
        let mut stands_for = vec![0u64; high - low + 1];
        batch.iter().enumerate().for_each(|(bit, at)| stands_for[at - low] = 1 << bit);
        let mut reached = stands_for.clone();
        let bits = |all: &[u64], at: u32| (at as usize).checked_sub(low).map_or(0, |at| all[at]);
        for (at, node) in nodes[low..=high].iter().enumerate() {
            let needed = node.before.iter().fold(0, |all, &it| all | bits(&stands_for, it));
            let Some(op) = node.op else {
                stands_for[at] = needed;
                continue;
            };
            for &earlier in topology.before.of(op) {
                reached[at] |= bits(&reached, positions[earlier as usize]);
            }
            let missing = needed & !reached[at];
            if missing != 0 {
                return Some([nodes[batch[missing.trailing_zeros() as usize]].op?, op]);
            }
        }
    }
    None
}

fn race(data: &GraphData, ops: [u32; 2]) -> ErrorKind {
    let [first, second] = ops.map(|op| data.op(op));
    let shared =
        first.accesses.iter().find(|a| second.accesses.iter().any(|b| a.conflicts_with(b)));
    let buffer = match (shared, first.lengths_set()) {
        (Some(access), _) => data.buffers.list[access.buffer()].name.to_string(),
        (None, [length, ..]) => data.buffers.parameters[length.key.index()].name.to_string(),
        (None, []) => unreachable!("an op follows only those that it conflicts with, and setters"),
    };
    ErrorKind::Race { first: first.name().to_owned(), second: second.name().to_owned(), buffer }
}
