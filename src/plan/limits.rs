//! The conditions on a run's lengths that keep each view within its buffer, and each write done.
//!
//! Most views fit whatever the lengths are. One that follows several lengths may not, and nor may a
//! view of a slot whose own length varies. The host checks a limit before the run, with the device's
//! lengths at 0. The op that sets a device length checks it again, with the lengths that are set
//! later still at 0. No view shrinks when a length rises, so 0 is always a safe value.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::base::error::{Error, ErrorKind, Label, Name, Result};
use crate::graph::{Access, Body, Formula, GraphData, Op, Storage, Topology, Variable};

/// `need` may not exceed `room`.
#[derive(Clone)]
pub(crate) struct Limit {
    pub need: Formula,
    pub room: Formula,
    /// The first view that has this limit, for the error.
    buffer: Name,
    op: Label,
    /// If so, `room` is 0 for a grid of no blocks, and `need` is 1 if the kernel has bytes to write.
    is_of_grid: bool,
}

#[derive(Clone, Default)]
pub(crate) struct Limits {
    before_the_run: Vec<Limit>,
    by_length: HashMap<Variable, Vec<Limit>>,
}

/// Where a buffer of a graph or a body lies in a slot whose length varies.
#[derive(Clone)]
struct InSlot {
    start: u64,
    slot_bytes: Formula,
}

#[derive(Default)]
struct Gatherer {
    limits: Vec<Limit>,
    known: HashSet<[Formula; 2]>,
    /// Each device length's place in the order in which they are set.
    ranks: HashMap<Variable, usize>,
}

impl Gatherer {
    fn graph(&mut self, graph: &GraphData, order: &[u32], slots: &[Option<InSlot>]) -> Result<()> {
        for op in order.iter().map(|&op| graph.op(op)) {
            if let Body::Loop(looped) = &op.body {
                let inner = Vec::from_iter(looped.anchors.iter().map(|anchor| {
                    let access = &op.accesses[anchor.access];
                    let outer = slots[access.buffer()].clone()?;
                    Some(InSlot { start: outer.start + access.rect.start - anchor.offset, ..outer })
                }));
                self.graph(&looped.body, &Topology::new(&looped.body.dag)?.order, &inner)?;
                continue;
            }
            if let Body::SetLength(length) = op.body {
                self.ranks.insert(length, self.ranks.len());
            }
            for access in &op.accesses {
                self.access(graph, op, access, slots[access.buffer()].as_ref());
            }
        }
        Ok(())
    }

    fn access(&mut self, graph: &GraphData, op: &Op, access: &Access, slot: Option<&InSlot>) {
        let mut require = |need: Formula, room: Formula, is_of_grid| {
            if !need.is_at_most(&room) && self.known.insert([need.clone(), room.clone()]) {
                let buffer = graph.buffers.list[access.buffer()].name.clone();
                self.limits.push(Limit { need, room, buffer, op: op.label.clone(), is_of_grid });
            }
        };
        for blocks in op.blocks_needed_by(access) {
            require(access.bytes().minimum(&1.into()), blocks.minimum(&1.into()), true);
        }
        let mut require = |need, room| require(need, room, false);
        if let Some(varying) = &access.varying {
            let [rows, bytes] = varying.ends();
            require(rows, access.rect.rows.into());
            require(bytes, access.rect.bytes.into());
        }
        if let Some(InSlot { start, slot_bytes }) = slot.filter(|_| !access.rect.is_empty()) {
            let [need, room] = access.fitting(slot_bytes);
            require(need.add(&(*start).into()), room);
        }
    }
}

impl Limits {
    /// Those of a whole graph, with the bodies of its loops. `order` is topological.
    pub fn new(graph: &GraphData, order: &[u32]) -> Result<Self> {
        let (mut gatherer, mut limits) = (Gatherer::default(), Self::default());
        if graph.buffers.parameters.is_empty() {
            return Ok(limits);
        }
        let slots = Vec::from_iter(graph.buffers.list.iter().map(|info| {
            let varies =
                matches!(info.storage, Storage::Slot | Storage::HostSlot) && info.len.varies();
            varies.then(|| InSlot { start: 0, slot_bytes: info.len.times(info.element.size) })
        }));
        gatherer.graph(graph, order, &slots)?;
        for mut limit in gatherer.limits {
            let mut lengths = limit.need.lengths();
            lengths.retain(|length| length.is_on_device);
            lengths.sort_by_key(|length| gatherer.ranks.get(length));
            for last in lengths.into_iter().rev() {
                limits.by_length.entry(last).or_default().push(limit.clone());
                limit.need =
                    limit.need.substitute(&|it| if it == last { 0.into() } else { it.into() });
            }
            if !limit.need.is_at_most(&limit.room) {
                limits.before_the_run.push(limit);
            }
        }
        Ok(limits)
    }

    /// Those that the op which sets a device length checks, beside the length's bound.
    pub fn of(&self, length: Variable) -> &[Limit] {
        self.by_length.get(&length).map_or(&[], Vec::as_slice)
    }

    /// Checks the lengths that the host has set.
    pub fn check_run(&self, graph: &GraphData, value: &impl Fn(Variable) -> u64) -> Result<()> {
        self.before_the_run.iter().try_for_each(|limit| limit.check(graph, value))
    }

    /// Checks the value that the device has for a length. `others` gives those set before it.
    pub fn check_length(
        &self,
        graph: &GraphData,
        (length, value): (Variable, u64),
        others: &impl Fn(Variable) -> u64,
    ) -> Result<()> {
        graph.buffers.parameters[length.key.index()].check(Some(value))?;
        let all = |it| if it == length { value } else { others(it) };
        self.of(length).iter().try_for_each(|limit| limit.check(graph, &all))
    }
}

impl Limit {
    fn check(&self, graph: &GraphData, value: &impl Fn(Variable) -> u64) -> Result<()> {
        if self.need.at(value) <= self.room.at(value) {
            return Ok(());
        }
        let name = |length: &Variable| &graph.buffers.parameters[length.key.index()].name;
        let lengths = self.need.add(&self.room).lengths();
        let others = lengths[1..].iter().map(|it| format!(" and `{}` is {}", name(it), value(*it)));
        let (first, others, buffer) = (value(lengths[0]), String::from_iter(others), &*self.buffer);
        let problem = match self.is_of_grid {
            true => format!(
                "is {first}{others}, so the kernel has no blocks and cannot write `{buffer}`; give it a block in every run, or fill `{buffer}` first and pass it with `update`"
            ),
            false => format!(
                "is {first}{others}, which takes a view past the end of `{buffer}`, or of the part that it was cut from"
            ),
        };
        let name = name(&lengths[0]).to_string();
        Err(Error::from(ErrorKind::Parameter { name, problem }).in_op(&self.op))
    }
}

/// Orders the ops that set device lengths which one op follows together, as the later one may have to
/// check a limit on both. Returns true if any edge was added.
pub(super) fn order_setters(graph: &mut Arc<GraphData>, order: &[u32]) -> bool {
    let setter = |(place, &op): (usize, &u32)| match graph.op(op).body {
        Body::SetLength(length) => Some((length, place)),
        _ => None,
    };
    let places = HashMap::from_iter(order.iter().enumerate().filter_map(setter));
    let mut edges = BTreeSet::new();
    for op in graph.dag.node_weights().take_while(|_| places.len() > 1) {
        let mut own = Vec::from_iter(op.device_lengths().filter_map(|it| places.get(&it).copied()));
        own.sort_unstable();
        edges.extend(own.windows(2).map(|pair| (order[pair[0]], order[pair[1]])));
    }
    for &(first, second) in &edges {
        Arc::make_mut(graph).dag.add_edge(first.into(), second.into(), ());
    }
    !edges.is_empty()
}
