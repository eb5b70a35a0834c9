//! Searches for a topological order with a low peak of live bytes, when ops run one at a time.

use fastrand::Rng;

use super::effort::Effort;
use super::timetable::Timetable;
use super::uses::Uses;
use crate::graph::{Body, GraphData, Lists, Stage, Topology};

/// The effort of building and evaluating one order.
const NANOSECONDS_PER_OP: usize = 150;
const NANOSECONDS_PER_EDGE: usize = 25;
/// The random search stops after this many tries in a row without a gain.
const PATIENCE: usize = 300;

/// The weights of the fastest order, in blends of it with the order of lowest peak.
const BLENDS: [f64; 6] = [1.0, 0.6, 0.3, 0.1, 0.03, 0.0];

pub(super) struct Orders<'a> {
    topology: &'a Topology,
    uses: &'a Uses,
    /// The ops that use each buffer.
    users: Lists,
    /// Each op's stage, and the rank of the last gate that it depends on. Neither decreases along
    /// an edge.
    tiers: Vec<(Stage, u32)>,
}

impl<'a> Orders<'a> {
    pub fn new(graph: &GraphData, topology: &'a Topology, uses: &'a Uses) -> Self {
        let mut tiers = vec![(Stage::Main, 0); topology.order.len()];
        for (rank, &op) in (1..).zip(&topology.order) {
            let gates = topology.before.of(op).iter().map(|&earlier| tiers[earlier as usize].1);
            let own = if matches!(graph.op(op).body, Body::Gate) { rank } else { 0 };
            tiers[op as usize] = (graph.op(op).stage, gates.fold(own, u32::max));
        }
        let users = uses.positions(&Vec::from_iter(0..tiers.len() as u32));
        Self { topology, uses, users, tiers }
    }

    /// Sorts `order` by stage, and moves the ops that do not depend on a gate ahead of that gate. A
    /// wait added along such an order never puts an op behind a later gate than it already depends
    /// on.
    pub fn tiered(&self, mut order: Vec<u32>) -> Vec<u32> {
        order.sort_by_key(|&op| self.tiers[op as usize]);
        order
    }

    /// The most bytes that are live at once.
    pub fn peak(&self, order: &[u32]) -> u64 {
        let mut liveness = Liveness::new(self);
        order.iter().for_each(|&op| liveness.run(op));
        liveness.peak
    }

    /// The order in which the ops were added, with each op that has no predecessor delayed until it
    /// is needed.
    pub fn as_added(&self) -> Vec<u32> {
        let Topology { before, after, order } = self.topology;
        let is_due = |op: &u32| !before.of(*op).is_empty() || after.of(*op).is_empty();
        self.tiered(depth_first(self.topology, order.iter().copied().filter(is_due), None))
    }

    /// The order with the lowest peak that the effort finds. It stops at a peak of `enough`.
    pub fn min_peak_order(&self, enough: u64, effort: &mut Effort) -> Vec<u32> {
        let Topology { after, order, .. } = self.topology;
        let enough = order.iter().map(|&op| self.uses.need(op)).fold(enough, u64::max);
        let try_ns = order.len() * NANOSECONDS_PER_OP + after.total() * NANOSECONDS_PER_EDGE;
        let mut sinks: Vec<_> =
            order.iter().copied().filter(|&op| after.of(op).is_empty()).collect();
        let mut best = self.tiered(order.clone());
        let (mut peak, mut random, mut stale) = (self.peak(&best), Rng::with_seed(1), 0);
        for attempt in 0.. {
            let guide = match attempt {
                _ if peak <= enough => break,
                0 => self.as_added(),
                1 => depth_first(self.topology, sinks.iter().copied(), None),
                _ if stale >= PATIENCE || !effort.spend(try_ns) => break,
                _ if attempt % 2 == 0 => self.shifted(&best, &mut random),
                _ => {
                    random.shuffle(&mut sinks);
                    depth_first(self.topology, sinks.iter().copied(), Some(&mut random))
                }
            };
            let order = self.tiered(self.releasing_early(&guide));
            let new_peak = self.peak(&order);
            stale += 1;
            if new_peak < peak {
                (best, peak, stale) = (order, new_peak, 0);
            }
        }
        best
    }

    /// Orders in which to allocate memory, from that of the `fastest` timetable to that of the
    /// lowest peak.
    pub fn candidates(&self, fastest: &Timetable, min_peak_order: &[u32]) -> Vec<Vec<u32>> {
        let fastest = Vec::from_iter(fastest.steps.iter().map(|step| step.op));
        let mut all =
            Vec::from(BLENDS.map(|weight| self.tiered(blend(&fastest, min_peak_order, weight))));
        all.extend([self.as_added(), self.tiered(self.topology.order.clone())]);
        distinct(all)
    }

    /// Moves one random op earlier, together with its ancestors.
    fn shifted(&self, order: &[u32], random: &mut Rng) -> Vec<u32> {
        let from = random.usize(..order.len());
        let (head, tail) = order.split_at(random.usize(..=from));
        depth_first(self.topology, head.iter().chain([&order[from]]).chain(tail).copied(), None)
    }

    /// Follows `guide`, but runs a ready op early if that raises neither the live bytes nor the
    /// peak.
    fn releasing_early(&self, guide: &[u32]) -> Vec<u32> {
        let Topology { before, after, .. } = self.topology;
        let mut missing: Vec<_> = (0..guide.len() as u32).map(|op| before.of(op).len()).collect();
        let (mut liveness, mut is_done) = (Liveness::new(self), vec![false; guide.len()]);
        let (mut order, mut candidates) = (Vec::with_capacity(guide.len()), Vec::new());
        for &due in guide {
            candidates.push(due);
            while let Some(op) = candidates.pop() {
                let is_ready = !is_done[op as usize] && missing[op as usize] == 0;
                if !is_ready || (op != due && !liveness.is_harmless(op)) {
                    continue;
                }
                is_done[op as usize] = true;
                order.push(op);
                liveness.run(op);
                after.of(op).iter().for_each(|&next| missing[next as usize] -= 1);
                candidates.extend(after.of(op).iter().rev());
                let ending =
                    self.uses.of(op).filter(|used| liveness.uses_left[used.0 as usize] == 1);
                candidates.extend(ending.flat_map(|used| self.users.of(used.0)));
            }
        }
        order
    }
}

/// A depth-first post-order: each op of `wanted` comes right after its ancestors that have not been
/// listed yet.
pub(super) fn depth_first(
    topology: &Topology,
    wanted: impl Iterator<Item = u32>,
    mut random: Option<&mut Rng>,
) -> Vec<u32> {
    let (mut order, mut stack) = (Vec::with_capacity(topology.order.len()), Vec::new());
    let mut is_seen = vec![false; topology.order.len()];
    for root in wanted {
        stack.push((root, false));
        while let Some((op, is_ready)) = stack.pop() {
            if is_ready {
                order.push(op);
            } else if !std::mem::replace(&mut is_seen[op as usize], true) {
                stack.push((op, true));
                let (first, before) = (stack.len(), &topology.before);
                stack.extend(before.of(op).iter().rev().map(|&earlier| (earlier, false)));
                match &mut random {
                    Some(random) => random.shuffle(&mut stack[first..]),
                    // Visit ops without predecessors last, to keep their results' live ranges
                    // short.
                    None => stack[first..].sort_by_key(|next| !before.of(next.0).is_empty()),
                }
            }
        }
    }
    order
}

/// Interpolates between two topological orders. Each op follows its predecessors in both, and so
/// also in the blend.
fn blend(first: &[u32], second: &[u32], weight: f64) -> Vec<u32> {
    let mut keys = vec![0.0; first.len()];
    for (order, weight) in [(first, weight), (second, 1.0 - weight)] {
        order.iter().enumerate().for_each(|(at, &op)| keys[op as usize] += weight * at as f64);
    }
    let mut order = second.to_vec();
    order.sort_by(|&a, &b| keys[a as usize].total_cmp(&keys[b as usize]));
    order
}

fn distinct(orders: Vec<Vec<u32>>) -> Vec<Vec<u32>> {
    let mut kept = Vec::new();
    for order in orders {
        if !kept.contains(&order) {
            kept.push(order);
        }
    }
    kept
}

/// Tracks the live bytes as ops run one at a time.
struct Liveness<'a> {
    orders: &'a Orders<'a>,
    /// The uses of each buffer that are still to come.
    uses_left: Vec<u32>,
    live: u64,
    peak: u64,
}

impl<'a> Liveness<'a> {
    fn new(orders: &'a Orders<'a>) -> Self {
        let buffers = 0..orders.uses.sizes.len() as u32;
        let uses_left = buffers.map(|buffer| orders.users.of(buffer).len() as u32).collect();
        Self { orders, uses_left, live: 0, peak: 0 }
    }

    /// The bytes that become live when the op starts, and the bytes that are freed when it ends.
    fn change(&self, op: u32) -> (u64, u64) {
        self.orders.uses.of(op).fold((0, 0), |(taken, freed), (buffer, _)| {
            let (size, uses_left) =
                (self.orders.uses.sizes[buffer as usize], self.uses_left[buffer as usize]);
            let is_first = uses_left as usize == self.orders.users.of(buffer).len();
            (taken + size * u64::from(is_first), freed + size * u64::from(uses_left == 1))
        })
    }

    fn is_harmless(&self, op: u32) -> bool {
        let (taken, freed) = self.change(op);
        taken <= freed && self.live + taken <= self.peak
    }

    fn run(&mut self, op: u32) {
        let (taken, freed) = self.change(op);
        self.peak = self.peak.max(self.live + taken);
        self.live = self.live + taken - freed;
        self.orders.uses.of(op).for_each(|(buffer, _)| self.uses_left[buffer as usize] -= 1);
    }
}
