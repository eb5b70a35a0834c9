//! Lists the nodes of a segment's CUDA Graph, in the shape of its lanes, with their updaters.
//!
//! Each node that varies is patched by one updater, which precedes it:
//!
//! | the device lengths that it follows, of those set in this segment | its updater |
//! |---|---|
//! | none | the first, which precedes all nodes |
//! | one | the op that sets that length |
//! | several | one that is added to its lane, and serves later nodes there too |
//!
//! Two shapes are avoided. With driver 580, every stream of a busy context has been seen to stop for
//! good, with no kernel running, while a graph of either was on the device:
//!
//! - loops side by side within a loop's body. They are put one after another;
//! - several roots in a graph that has an updater. It keeps its first updater as its only root.

use fixedbitset::FixedBitSet;
use foldhash::HashMap;
use smallvec::SmallVec;

use super::values::{Code, HostValues, Values};
use super::variation::{Handling, Traced};
use super::{EngineCopy, early};
use crate::backend::{Command, Node, Part, Patch, Update};
use crate::base::error::{Label, Name};
use crate::graph::{Body, Variable};
use crate::plan::limits::Limits;
use crate::program::dispatch::Dispatch;
use crate::program::inputs::Source;
use crate::program::probe::Probe;
use crate::program::resolve::{self, Resolver};
use crate::program::segment::LoadedSegment;

/// The first updater's node. It is taken out again if the recording needs no updater.
const FIRST: u32 = 0;

pub(super) struct Listed {
    pub nodes: Vec<Node>,
    pub values: HostValues,
    pub engine_copies: Vec<EngineCopy>,
}

struct Lister<'a> {
    nodes: Vec<Node>,
    values: Values<'a>,
    engine_copies: Vec<EngineCopy>,
    limits: &'a Limits,
    has_kernels: bool,
    /// The instructions of each updater, by its node.
    code: HashMap<u32, Code>,
    /// The node that sets each device length.
    setters: HashMap<Variable, u32>,
    /// The op of each node that may overlap another, in the plan of its own graph or body.
    ops: HashMap<usize, u32>,
}

/// The end of one lane of a graph or a body, where the next node goes.
#[derive(Clone, Default)]
struct Lane {
    parent: Option<u32>,
    /// The lane's last node, and any others that the next one waits for.
    after: SmallVec<[u32; 2]>,
    /// The updaters that have been added to it, by the setters that they follow.
    updaters: HashMap<Vec<u32>, u32>,
}

pub(super) fn list(
    resolver: Resolver<'_>,
    segment: &LoadedSegment,
    probe: Option<&Probe>,
    live: &FixedBitSet,
) -> Listed {
    let mut lister = Lister {
        nodes: Vec::with_capacity(segment.commands + 1),
        values: Values::new(resolver.inputs, live, resolver.status),
        engine_copies: Vec::new(),
        limits: &resolver.plan.limits,
        has_kernels: segment.has_kernels,
        code: HashMap::default(),
        setters: HashMap::default(),
        ops: HashMap::default(),
    };
    let label = Label { name: Name::Fixed("update"), location: None };
    lister.add_updater(&mut Lane::default(), &label);
    lister.add_all(resolver, &segment.dispatches, probe, None);
    lister.finish()
}

impl Lister<'_> {
    fn add(&mut self, lane: &mut Lane, command: Command, op: &Label, priority: u8) -> u32 {
        let index = self.nodes.len() as u32;
        self.nodes.push(Node {
            command,
            op: op.clone(),
            after: std::mem::replace(&mut lane.after, SmallVec::from_slice(&[index])),
            parent: lane.parent,
            priority,
            always_launches: false,
            may_overlap: false,
            starts_late: false,
            pieces: None,
            updater: None,
            patches: Vec::new(),
        });
        index
    }

    fn add_updater(&mut self, lane: &mut Lane, op: &Label) -> u32 {
        let node = self.add(lane, Command::Update(Update::default()), op, 0);
        self.code.insert(node, Code::default());
        node
    }

    /// Each node follows the previous one on its lane, and the dispatches that it waits for.
    fn add_all(
        &mut self,
        resolver: Resolver<'_>,
        dispatches: &[Dispatch],
        probe: Option<&Probe>,
        parent: Option<u32>,
    ) {
        let mut lanes = vec![Lane { parent, ..Lane::default() }; resolver.plan.schedule.lanes];
        let (mut last_nodes, mut last_loop) = (Vec::<u32>::with_capacity(dispatches.len()), None);
        for (at, dispatch) in dispatches.iter().enumerate() {
            let (op, lane) = (resolver.op(dispatch), &mut lanes[dispatch.lane as usize]);
            lane.after.insert_many(0, dispatch.waits.iter().map(|&wait| last_nodes[wait as usize]));
            let is_inner_loop = parent.is_some() && matches!(op.body, Body::Loop(_));
            lane.after.extend(last_loop.filter(|it| is_inner_loop && !lane.after.contains(it)));
            probe.inspect(|probe| _ = self.add(lane, probe.start(at, false), &op.label, u8::MAX));
            for index in 0..resolve::command_count(op) {
                match op.body {
                    Body::SetLength(length) => self.add_setter(resolver, lane, dispatch, length),
                    _ => self.add_command(resolver, lane, dispatch, index),
                }
            }
            probe.inspect(|probe| _ = self.add(lane, probe.end(at), &op.label, u8::MAX));
            last_nodes.push(lane.after[0]);
            last_loop = is_inner_loop.then_some(lane.after[0]).or(last_loop);
        }
    }

    fn add_setter(
        &mut self,
        resolver: Resolver<'_>,
        lane: &mut Lane,
        dispatch: &Dispatch,
        length: Variable,
    ) {
        let op = resolver.op(dispatch);
        let (node, address) =
            (self.add_updater(lane, &op.label), resolver.address(&op.accesses[0]));
        let code = self.code.entry(node).or_default();
        self.values.set_length(code, length, &address, self.limits.of(length), dispatch.tag());
        self.setters.insert(length, node);
    }

    fn add_command(
        &mut self,
        resolver: Resolver<'_>,
        lane: &mut Lane,
        dispatch: &Dispatch,
        index: usize,
    ) {
        let (op, mut traced) =
            (resolver.op(dispatch), Traced::new(resolver, dispatch, index, self.has_kernels));
        let Handling::Kernel { pieces } = traced.handling_now() else {
            if let (Handling::Engine, Command::Copy { from, to }) =
                (traced.handling_now(), &traced.command)
                && !(to.is_empty() || traced.sources.is_empty())
            {
                let numbers = [from.start, to.start, to.bytes];
                let fields = [(0, Part::Start), (1, Part::Start), (1, Part::Bytes)];
                let sources = std::array::from_fn(|at| {
                    traced.source(fields[at].0, fields[at].1, numbers[at])
                });
                self.engine_copies.push(EngineCopy {
                    node: self.nodes.len(),
                    op: op.label.clone(),
                    sources,
                    numbers,
                });
            }
            self.add(lane, traced.command, &op.label, dispatch.priority);
            return;
        };
        let is_grid = |part| matches!(part, Part::Blocks(_));
        let grid = || traced.sources.iter().filter(|it| is_grid(it.0.part)).map(|it| &it.1);
        let has_live_grid = grid().fold(false, |any, source| self.values.follows(source) | any);
        let can_be_empty = has_live_grid && grid().any(|source| source.formula.min() == 0);
        traced.sources.retain(|it| {
            if is_grid(it.0.part) { has_live_grid } else { self.values.follows(&it.1) }
        });
        if traced.command.is_empty() && pieces.is_none() && !has_live_grid {
            self.add(lane, Command::Nothing, &op.label, 0);
            return;
        }
        let updater = (!traced.sources.is_empty()).then(|| self.updater(lane, &traced, &op.label));
        let patches = Vec::from_iter(traced.sources.iter().map(|(field, source)| {
            // Nodes whose numbers differ only by a constant share a value.
            let (plus, formula) = match is_grid(field.part) {
                true => (0, source.formula.clone()),
                false => (source.formula.constant(), source.formula.without_constant()),
            };
            let code = self.code.entry(updater.unwrap_or(FIRST)).or_default();
            Patch {
                field: *field,
                value: self.values.of(code, &Source { formula, ..*source }),
                plus,
            }
        }));
        let index = self.add(lane, traced.command, &op.label, dispatch.priority);
        let node = &mut self.nodes[index as usize];
        // A resident or cooperative kernel takes no programmatic edges: its blocks would hold the chip
        // while they wait.
        node.may_overlap = dispatch.region.is_none()
            && matches!(node.command, Command::Launch { geometry, .. } if !geometry.is_cooperative);
        node.always_launches = node.may_overlap && !can_be_empty;
        (node.pieces, node.updater, node.patches) = (pieces, updater, patches);
        if node.may_overlap {
            self.ops.insert(index as usize, dispatch.ops[0]);
            let op_of = |node| resolver.plan.graph.op(self.ops[&node]);
            self.nodes[index as usize].starts_late =
                early::must_start_late(resolver.plan, &self.nodes, op_of);
        } else if let Command::Loop(_) = node.command {
            let places = resolver.body_places(dispatch);
            self.add_all(resolver.body(dispatch, &places), &dispatch.body, None, Some(index));
        }
    }

    /// The updater for a node that is about to be added to a lane.
    fn updater(&mut self, lane: &mut Lane, traced: &Traced, op: &Label) -> u32 {
        let lengths = traced.sources.iter().flat_map(|it| it.1.formula.lengths());
        let mut setters =
            Vec::from_iter(lengths.filter_map(|length| self.setters.get(&length).copied()));
        setters.sort_unstable();
        setters.dedup();
        match (&setters[..], lane.updaters.get(&setters)) {
            ([], _) => FIRST,
            (&[updater], _) => updater,
            (_, Some(&updater)) => updater,
            _ => {
                let updater = self.add_updater(lane, op);
                lane.updaters.insert(setters, updater);
                updater
            }
        }
    }

    fn finish(mut self) -> Listed {
        let needs_first = self.values.needs_first()
            || !self.code[&FIRST].instructions.is_empty()
            || self.code.len() > 1;
        // Nothing may hold an updater up that would not hold up the nodes behind it.
        let priority = self.nodes.iter().map(|node| node.priority).max().unwrap_or(0);
        for (index, Code { mut instructions, .. }) in self.code {
            let is_first = index == FIRST;
            if is_first {
                instructions.splice(..0, std::mem::take(&mut self.values.first.instructions));
            }
            let node = &mut self.nodes[index as usize];
            (node.command, node.priority) =
                (Command::Update(Update { is_first, instructions }), priority);
        }
        if needs_first {
            let roots =
                self.nodes[1..].iter_mut().filter(|it| it.parent.is_none() && it.after.is_empty());
            roots.for_each(|root| root.after.push(FIRST));
        } else {
            self.nodes.remove(0);
            for node in &mut self.nodes {
                node.after
                    .iter_mut()
                    .chain(&mut node.parent)
                    .chain(&mut node.updater)
                    .for_each(|it| *it -= 1);
            }
            self.engine_copies.iter_mut().for_each(|copy| copy.node -= 1);
        }
        Listed {
            nodes: self.nodes,
            values: self.values.finish(),
            engine_copies: self.engine_copies,
        }
    }
}
