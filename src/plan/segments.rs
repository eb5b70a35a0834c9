//! Cuts a graph where the host takes part, so that no stream ever waits for the host.
//!
//! A cut is a host task, a gate, a checkpoint or a loop that sends. Ops share a segment when they have the
//! same cuts as ancestors and the same cuts as descendants. So no op is held by a gate that it does not
//! depend on, and no cut waits for an op that it does not depend on. Along any edge the first set
//! grows and the second shrinks, so segments form no cycle. Each [`Stage`] has its own segments,
//! which follow those of earlier stages.

use std::collections::{BTreeSet, HashMap};

use fixedbitset::FixedBitSet;

use crate::base::error::{ErrorKind, Result};
use crate::graph::{Body, GraphData, Lists, Stage, Topology};

const MAX_CUTS: u64 = 4096;
const MAX_SEGMENTS: u64 = 1 << 15;

/// The segments, numbered in topological order.
#[derive(Clone)]
pub(super) struct Segments {
    pub of_op: Vec<u32>,
    pub ops: Lists,
    /// For each segment, its direct predecessors, without those that others imply.
    pub after: Vec<Vec<u32>>,
    ancestors: Vec<FixedBitSet>,
}

impl Segments {
    pub fn new(graph: &GraphData, topology: &Topology) -> Result<Self> {
        Self::cut(graph, topology, true)
    }

    /// Fewer segments, in which ops need only have the same gates and host tasks as ancestors. They
    /// are no way to run a graph, but they show which ops may wait for each other: none would come
    /// to wait for the user.
    pub fn merged(graph: &GraphData, topology: &Topology) -> Result<Self> {
        Self::cut(graph, topology, false)
    }

    fn cut(graph: &GraphData, topology: &Topology, by_descendants: bool) -> Result<Self> {
        let cuts = number_cuts(graph, topology, by_descendants);
        ErrorKind::limit(
            "the number of host tasks, gates, checkpoints and loops that send",
            cuts.len() as u128,
            MAX_CUTS,
        )?;
        let ops = topology.order.len();
        let stage = |op: usize| graph.op(op as u32).stage;
        if cuts.is_empty() && (0..ops).all(|op| stage(op) == Stage::Main) {
            return Ok(Self::single(topology));
        }
        let earlier = reachable_cuts(&cuts, topology.order.iter().copied(), &topology.before, ops);
        let later =
            reachable_cuts(&cuts, topology.order.iter().rev().copied(), &topology.after, ops);
        let key = |op: usize| {
            // A cut is among its own descendants, which sets it apart from the ops after it.
            let is_told_apart = by_descendants || cuts.contains_key(&(op as u32));
            let (earlier, later) =
                (earlier[op], if is_told_apart { later[op] } else { CutSet::default() });
            (stage(op), earlier.len, std::cmp::Reverse(later.len), earlier.id, later.id)
        };
        let keys = Vec::from_iter((0..ops).map(key).fold(BTreeSet::new(), |mut keys, key| {
            keys.insert(key);
            keys
        }));
        ErrorKind::limit(
            "the number of segments between host tasks",
            keys.len() as u128,
            MAX_SEGMENTS,
        )?;
        let of_op =
            (0..ops).map(|op| keys.partition_point(|other| *other < key(op)) as u32).collect();
        Ok(Self::linked(of_op, &Vec::from_iter(keys.iter().map(|key| key.0)), topology))
    }

    /// All ops in one segment.
    pub fn single(topology: &Topology) -> Self {
        let ops = topology.order.len();
        Self::linked(vec![0; ops], &[Stage::Main][..ops.min(1)], topology)
    }

    /// The same segments and order between them, for a graph with different ops.
    pub fn regrouped(&self, of_op: Vec<u32>, topology: &Topology) -> Self {
        let ops =
            Lists::new(self.count(), topology.order.iter().map(|&op| (of_op[op as usize], op)));
        Self { of_op, ops, after: self.after.clone(), ancestors: self.ancestors.clone() }
    }

    fn linked(of_op: Vec<u32>, stages: &[Stage], topology: &Topology) -> Self {
        let count = stages.len();
        let ops = Lists::new(count, topology.order.iter().map(|&op| (of_op[op as usize], op)));
        let (mut after, mut ancestors) = (Vec::new(), Vec::<FixedBitSet>::new());
        for segment in 0..count as u32 {
            let edges = ops.of(segment).iter().flat_map(|&op| topology.before.of(op));
            let mut direct: Vec<u32> =
                edges.map(|&op| of_op[op as usize]).filter(|&other| other != segment).collect();
            direct.extend(
                0..stages.partition_point(|&stage| stage < stages[segment as usize]) as u32,
            );
            direct.sort_unstable_by(|a, b| b.cmp(a));
            let mut known = FixedBitSet::with_capacity(segment as usize);
            direct.retain(|&other| {
                let is_new = !known.put(other as usize);
                if is_new {
                    known.union_with(&ancestors[other as usize]);
                }
                is_new
            });
            after.push(direct);
            ancestors.push(known);
        }
        Self { of_op, ops, after, ancestors }
    }

    pub fn count(&self) -> usize {
        self.after.len()
    }

    /// For each segment, whether it precedes all later ones.
    pub fn bottlenecks(&self) -> Vec<bool> {
        let mut before_all_later = FixedBitSet::with_capacity(self.count());
        before_all_later.insert_range(..);
        let mut found = vec![false; self.count()];
        for segment in (0..self.count()).rev() {
            found[segment] = before_all_later.contains(segment);
            before_all_later.intersect_with(&self.ancestors[segment]);
        }
        found
    }

    pub fn precedes(&self, first: u32, second: u32) -> bool {
        self.ancestors[second as usize].contains(first as usize)
    }
}

fn number_cuts(
    graph: &GraphData,
    topology: &Topology,
    with_checkpoints: bool,
) -> HashMap<u32, usize> {
    let is_cut = |&op: &u32| {
        graph.op(op).is_on_host()
            || graph.op(op).is_sending_loop()
            || (with_checkpoints && matches!(graph.op(op).body, Body::Checkpoint))
    };
    topology.order.iter().copied().filter(is_cut).zip(0..).collect()
}

/// For each op, how many gates and host tasks are it or precede it.
pub(super) fn count_earlier_cuts(graph: &GraphData, topology: &Topology) -> Vec<usize> {
    let (cuts, order) = (number_cuts(graph, topology, false), topology.order.iter().copied());
    let sets = reachable_cuts(&cuts, order, &topology.before, topology.order.len());
    sets.into_iter().map(|set| set.len).collect()
}

/// An interned set of cuts. The default is the empty set.
#[derive(Clone, Copy, Default, PartialEq)]
struct CutSet {
    id: usize,
    len: usize,
}

/// For each op, the cuts that are reachable along `edges`, including the op if it is a cut.
fn reachable_cuts(
    cuts: &HashMap<u32, usize>,
    order: impl Iterator<Item = u32>,
    edges: &Lists,
    ops: usize,
) -> Vec<CutSet> {
    let mut sets = vec![FixedBitSet::with_capacity(cuts.len())];
    let mut numbers = HashMap::from([(sets[0].clone(), 0)]);
    let mut found = vec![CutSet::default(); ops];
    for op in order {
        let mut near = edges.of(op).iter().map(|&other| found[other as usize]);
        let first = near.next().unwrap_or_default();
        if !cuts.contains_key(&op) && near.clone().all(|other| other == first) {
            found[op as usize] = first;
            continue;
        }
        let mut set = sets[first.id].clone();
        near.for_each(|other| set.union_with(&sets[other.id]));
        set.extend(cuts.get(&op).copied());
        let len = set.count_ones(..);
        let id = *numbers.entry(set).or_insert_with_key(|set| {
            sets.push(set.clone());
            sets.len() - 1
        });
        found[op as usize] = CutSet { id, len };
    }
    found
}
