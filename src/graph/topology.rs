//! A DAG's edges as flat lists, and an order of its ops. Nothing here recurses.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Dag;
use crate::base::error::{Error, ErrorKind, Result};

/// Adjacency lists in compressed sparse row form.
#[derive(Clone, Debug, Default)]
pub(crate) struct Lists {
    starts: Vec<u32>,
    items: Vec<u32>,
}

impl Lists {
    /// Groups `(list, item)` pairs, and keeps their order within each list.
    pub fn new(lists: usize, pairs: impl Iterator<Item = (u32, u32)> + Clone) -> Self {
        let mut starts = vec![0; lists + 2];
        pairs.clone().for_each(|(list, _)| starts[list as usize + 2] += 1);
        (2..lists + 2).for_each(|list| starts[list] += starts[list - 1]);
        let mut items = vec![0; starts[lists + 1] as usize];
        for (list, item) in pairs {
            let next = &mut starts[list as usize + 1];
            items[*next as usize] = item;
            *next += 1;
        }
        starts.pop();
        Self { starts, items }
    }

    /// The number of items in all lists.
    pub fn total(&self) -> usize {
        self.items.len()
    }

    pub fn of(&self, list: u32) -> &[u32] {
        &self.items[self.starts[list as usize] as usize..self.starts[list as usize + 1] as usize]
    }
}

/// Each op's predecessors and successors, and a topological order.
#[derive(Clone)]
pub(crate) struct Topology {
    pub before: Lists,
    pub after: Lists,
    /// Every op after its predecessors, and otherwise in the order of adding.
    pub order: Vec<u32>,
}

impl Topology {
    pub fn new(dag: &Dag) -> Result<Self> {
        let ends = |edge: &petgraph::graph::Edge<()>| {
            (edge.source().index() as u32, edge.target().index() as u32)
        };
        let topology = Self::from_edges(dag.node_count(), dag.raw_edges().iter().map(ends));
        match topology.order.len() == dag.node_count() {
            true => Ok(topology),
            false => Err(topology.cycle(dag)),
        }
    }

    /// Ops on or behind a cycle are missing from the order.
    pub fn from_edges(ops: usize, edges: impl Iterator<Item = (u32, u32)> + Clone) -> Self {
        let before = Lists::new(ops, edges.clone().map(|(from, to)| (to, from)));
        let after = Lists::new(ops, edges);
        let mut missing: Vec<_> = (0..ops as u32).map(|op| before.of(op).len() as u32).collect();
        let (mut order, mut ready) = (Vec::with_capacity(ops), BinaryHeap::new());
        for cursor in 0..ops as u32 {
            ready.extend((missing[cursor as usize] == 0).then_some(Reverse(cursor)));
            while let Some(Reverse(op)) = ready.pop() {
                order.push(op);
                for &next in after.of(op) {
                    missing[next as usize] -= 1;
                    ready.extend(
                        (missing[next as usize] == 0 && next <= cursor).then_some(Reverse(next)),
                    );
                }
            }
        }
        Self { before, after, order }
    }

    /// Each op's position in the order.
    pub fn ranks(&self) -> Vec<u32> {
        let mut ranks = vec![0; self.order.len()];
        (0..).zip(&self.order).for_each(|(rank, &op)| ranks[op as usize] = rank);
        ranks
    }

    /// The error for a cycle, found by following predecessors among the unordered ops until an op
    /// repeats.
    fn cycle(&self, dag: &Dag) -> Error {
        let mut stuck = vec![true; dag.node_count()];
        self.order.iter().for_each(|&op| stuck[op as usize] = false);
        let (mut path, mut seen_at) = (Vec::new(), vec![None; stuck.len()]);
        let mut next = stuck.iter().position(|&stuck| stuck);
        while let Some(op) = next.filter(|&op| seen_at[op].is_none()) {
            seen_at[op] = Some(path.len());
            path.push(op);
            next = self.before.of(op as u32).iter().map(|&op| op as usize).find(|&op| stuck[op]);
        }
        let cycle = &path[next.and_then(|op| seen_at[op]).unwrap_or(0)..];
        let name = |&op: &usize| dag.raw_nodes()[op].weight.name().to_owned();
        ErrorKind::Cycle { ops: cycle.iter().rev().take(8).map(name).collect(), len: cycle.len() }
            .into()
    }
}
