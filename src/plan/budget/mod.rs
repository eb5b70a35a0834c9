//! Fits a plan into a memory budget: by reordering, then by adding waits, then by spilling.
//!
//! The last two pick a serial order of the ops, and offsets that are valid for that order. Edges
//! are then added to make each reuse of bytes safe, and list scheduling runs again. So ops that
//! share no bytes still overlap, and a fetch starts as soon as its place is free, which makes it a
//! prefetch. Several orders and settings are tried, and the shortest makespan wins.

mod arena_map;
mod bands;
mod gaps;
mod spill;
mod traffic;

use std::sync::Arc;

use bands::Bands;
use spill::{Placed, Rules};

use super::draft::Draft;
use super::effort::Effort;
use super::problem::Problem;
use super::reuse::with_reuse;
use super::segments::Segments;
use super::serial::Orders;
use super::timetable::Timetable;
use super::uses::Uses;
use super::{PlanOptions, lanes, pack, report};
use crate::base::bytes::Bytes;
use crate::base::error::{Error, ErrorKind, Result};
use crate::graph::{ALIGN, GraphData};
use crate::schedule::Spills;

/// The values of [`Rules::lookahead`] to try when spilling.
const LOOKAHEADS: [u32; 6] = [0, 8, 2, 32, 4, 1];
/// The band that moves least may leave no room to fetch ahead, so the next best is tried too.
const BANDS_TRIED: usize = 2;
/// Even with no effort left, more drafts are tried until this many ops have been scheduled in all.
const MIN_OPS_TRIED: usize = 100_000;
const NANOSECONDS_PER_OP: usize = 4000;

struct Search<'a> {
    graph: &'a Arc<GraphData>,
    problem: &'a Problem,
    options: &'a PlanOptions,
    /// The most bytes for one arena.
    capacity: u64,
    effort: Effort,
    ops_tried: usize,
    best: Option<Draft>,
}

/// The most bytes for one arena.
pub(super) fn capacity(budget: Bytes, options: &PlanOptions) -> u64 {
    budget.get() / options.in_flight as u64 / ALIGN * ALIGN
}

/// Finds the shortest draft within `budget`. `fastest` is the draft without a budget.
pub(super) fn fit(
    budget: Bytes,
    fastest: Draft,
    problem: &Problem,
    options: &PlanOptions,
    effort: Effort,
) -> Result<Draft> {
    let capacity = capacity(budget, options);
    if fastest.packing.bytes() <= capacity {
        return Ok(fastest);
    }
    let graph = &fastest.graph;
    let each = Vec::from_iter((0..graph.devices()).map(|device| Uses::new(graph, device)));
    let fullest = each
        .iter()
        .rev()
        .max_by_key(|uses| (0..problem.costs.len() as u32).map(|op| uses.need(op)).max());
    // Orders are chosen for the device whose ops need most.
    let uses = fullest.unwrap_or(&each[0]);
    ensure_possible(graph, uses, budget, options.in_flight)?;
    let mut search = Search { graph, problem, options, capacity, effort, ops_tried: 0, best: None };

    let orders = Orders::new(graph, &problem.topology, uses);
    let min_peak_order =
        search.effort.share(4, |effort| orders.min_peak_order(capacity - capacity / 8, effort));
    let mut fitting = orders.candidates(&fastest.table, &min_peak_order);
    let others =
        Vec::from_iter(each.iter().map(|uses| Orders::new(graph, &problem.topology, uses)));
    fitting.retain(|order| others.iter().all(|orders| orders.peak(order) <= capacity));
    if !fitting.is_empty() {
        search.reorder(&min_peak_order);
        search.add_waits(&fitting)?;
    }
    if search.best.is_none() {
        let mut plain = vec![orders.as_added(), min_peak_order];
        plain.dedup();
        search.spill(uses, &orders, plain)?;
    }
    Ok(search.best.expect("spilling fits any budget that each op fits"))
}

/// Refuses a budget below what the largest op needs at once, which no spilling can meet.
fn ensure_possible(graph: &GraphData, uses: &Uses, budget: Bytes, in_flight: usize) -> Result<()> {
    let Some(op) = (0..graph.dag.node_count() as u32).rev().max_by_key(|&op| uses.need(op)) else {
        return Ok(());
    };
    let min = Bytes(uses.need(op).saturating_mul(in_flight as u64));
    if min <= budget {
        return Ok(());
    }
    let buffers = report::largest_first(graph, uses.of(op).map(|used| used.0 as usize));
    let refusal = ErrorKind::Budget { budget, least: min, in_flight, buffers };
    Err(Error::from(refusal).in_op(&graph.op(op).label))
}

impl Search<'_> {
    fn may_try(&mut self) -> bool {
        let ops = self.problem.costs.len();
        self.ops_tried += ops;
        self.best.is_none()
            || self.ops_tried <= MIN_OPS_TRIED
            || self.effort.spend(ops * NANOSECONDS_PER_OP)
    }

    /// Keeps `draft` if it fits and is shorter. On a tie the earlier draft stays, as later ones add
    /// more waits or spills.
    fn offer(&mut self, draft: Draft) {
        let is_shorter =
            |best: &Draft| draft.table.makespan_us() < best.table.makespan_us() * 0.999;
        if draft.packing.bytes() <= self.capacity && self.best.as_ref().is_none_or(is_shorter) {
            self.best = Some(draft);
        }
    }

    fn reorder(&mut self, order: &[u32]) {
        let table = lanes::assign_in_order(self.problem, self.options.lanes, order);
        let (graph, problem, capacity) = (self.graph, self.problem, self.capacity);
        let draft = self
            .effort
            .share(4, |effort| Draft::packed(graph, problem, table, Some(capacity), effort));
        self.offer(draft);
    }

    fn add_waits(&mut self, orders: &[Vec<u32>]) -> Result<()> {
        for (index, order) in orders.iter().enumerate() {
            for lookahead in [u32::MAX, 8] {
                self.place(order, Rules { capacity: self.capacity, lookahead, may_spill: false })?;
            }
            if self.may_try() {
                self.pack_tightly(order, (orders.len() - index) as u32)?;
            }
        }
        Ok(())
    }

    fn pack_tightly(&mut self, order: &[u32], orders_left: u32) -> Result<()> {
        let (table, segments) =
            (Timetable::serial(order), Segments::single(&self.problem.topology));
        let (graph, capacity) = (self.graph, self.capacity);
        let packing = self.effort.share(orders_left, |effort| {
            pack::pack(graph, &table, &segments, Some(capacity), effort)
        });
        if packing.bytes() > capacity {
            return Ok(());
        }
        let (graph, order, spills) = (graph.clone(), order.to_vec(), Spills::default());
        self.schedule(Placed { graph, spills, order, offsets: packing.offsets })
    }

    /// Tries the `plain` orders, and before them any orders in bands that move clearly fewer bytes.
    fn spill(&mut self, uses: &Uses, orders: &Orders<'_>, plain: Vec<Vec<u32>>) -> Result<()> {
        let traffic = |order: &[u32]| traffic::moved_bytes(self.graph, uses, order, self.capacity);
        let bands = Bands::new(self.graph, &self.problem.topology);
        let mut heights = bands.best_heights(|order| traffic(&orders.tiered(order)));
        if !heights.is_empty() {
            let to_beat = plain.iter().map(|order| traffic(order)).min().unwrap_or(u64::MAX);
            heights.retain(|&(bytes, _)| bytes < to_beat - to_beat / 10);
        }
        let banded =
            heights.iter().take(BANDS_TRIED).map(|&(_, height)| orders.tiered(bands.order(height)));
        let orders = Vec::from_iter(banded.chain(plain));
        for lookahead in LOOKAHEADS {
            for order in &orders {
                self.place(order, Rules { capacity: self.capacity, lookahead, may_spill: true })?;
            }
        }
        Ok(())
    }

    fn place(&mut self, order: &[u32], rules: Rules) -> Result<()> {
        let placed = self.may_try().then(|| spill::place(self.graph, order, rules));
        placed.flatten().map_or(Ok(()), |placed| self.schedule(placed))
    }

    fn schedule(&mut self, Placed { graph, spills, order, offsets }: Placed) -> Result<()> {
        let problem =
            Problem::new(&graph, with_reuse(&graph, &order, &offsets)?, &self.options.card)?;
        let table = lanes::assign(&problem, self.options.lanes, &problem.levels);
        self.offer(Draft { spills, ..Draft::at_offsets(&graph, &problem, table, offsets) });
        Ok(())
    }
}
