//! Builds a segment's CUDA Graph in the shape of its lanes, and updates its nodes between runs.

use std::ops::Range;
use std::sync::Weak;

use smallvec::SmallVec;

use super::dispatch::Dispatch;
use super::probe::Probe;
use super::resolve::{self, Inputs, Resolver};
use crate::backend::{Backend, Command, GraphExec, Node};
use crate::base::error::Result;

/// A recording of one segment, with what is needed to update it for another run.
pub(super) struct SegmentGraph {
    pub exec: Box<dyn GraphExec>,
    varying: Vec<Varying>,
    /// What the nodes were last made from.
    inputs: Inputs,
    /// The liveness of the frame and the lasting buffers that the nodes
    /// [bind](GraphExec::binds_allocations).
    bound: Vec<Weak<()>>,
}

/// Gives the address ranges of a run's frame and lasting buffers, each with a `Weak` that dies when
/// the memory is freed.
pub(super) type Allocations<'a> = &'a dyn Fn() -> Vec<(Range<u64>, Weak<()>)>;

/// A node that depends on a run's inputs, and the command that it holds now.
struct Varying {
    node: usize,
    dispatch: usize,
    /// Which of the dispatch's commands the node is.
    index: usize,
    command: Command,
    /// If the node is a loop, the varying nodes of its body.
    inner: Vec<Varying>,
}

impl SegmentGraph {
    /// Builds and instantiates the CUDA Graph. `None` if the back end declines. Blocks.
    pub fn new(
        backend: &dyn Backend,
        resolver: Resolver<'_>,
        dispatches: &[Dispatch],
        probe: Option<&Probe>,
        allocations: Allocations<'_>,
    ) -> Result<Option<Self>> {
        let mut nodes = Vec::with_capacity(dispatches.len());
        let varying = add_nodes(&mut nodes, resolver, dispatches, probe, None);
        let inputs = resolver.inputs.clone();
        let Some(exec) = backend.recording(&nodes)? else { return Ok(None) };
        let mut segment_graph = Self { exec, varying, inputs, bound: Vec::new() };
        segment_graph.note_bound(allocations);
        Ok(Some(segment_graph))
    }

    /// Finds the allocations that the nodes bind now.
    fn note_bound(&mut self, allocations: Allocations<'_>) {
        let (mut addresses, mut pending) = (Vec::new(), vec![&self.varying]);
        while let Some(nodes) = pending.pop() {
            let binding = nodes.iter().filter(|it| self.exec.binds_allocations(it.node));
            addresses.extend(binding.flat_map(|it| it.command.addresses()));
            pending.extend(nodes.iter().map(|it| &it.inner).filter(|inner| !inner.is_empty()));
        }
        self.bound.clear();
        if !addresses.is_empty() {
            addresses.sort_unstable();
            let is_named = |all: &Range<u64>| {
                let first = addresses.partition_point(|&address| address < all.start);
                addresses.get(first).is_some_and(|address| all.contains(address))
            };
            self.bound
                .extend(allocations().into_iter().filter(|it| is_named(&it.0)).map(|it| it.1));
        }
    }

    /// Whether memory that a node binds has been freed. The recording can then be neither launched
    /// nor updated.
    pub fn is_stale(&self) -> bool {
        self.bound.iter().any(|allocation| allocation.strong_count() == 0)
    }

    /// Whether the nodes already hold these inputs.
    pub fn is_current(&self, inputs: &Inputs) -> bool {
        self.inputs == *inputs
    }

    /// Gives the nodes this run's values. Returns false if a node cannot take them, and the
    /// recording must then be dropped.
    pub fn update(
        &mut self,
        resolver: Resolver<'_>,
        dispatches: &[Dispatch],
        allocations: Allocations<'_>,
    ) -> Result<bool> {
        if !self.is_current(resolver.inputs) {
            if !update(&mut *self.exec, &mut self.varying, resolver, dispatches)? {
                return Ok(false);
            }
            self.inputs = resolver.inputs.clone();
            self.note_bound(allocations);
        }
        Ok(true)
    }
}

/// Appends the nodes of `dispatches`, and returns those that vary. Each node follows the previous
/// one on its lane, and the dispatches that it waits for.
fn add_nodes(
    nodes: &mut Vec<Node>,
    resolver: Resolver<'_>,
    dispatches: &[Dispatch],
    probe: Option<&Probe>,
    parent: Option<u32>,
) -> Vec<Varying> {
    let (mut last_on_lane, mut last_nodes) =
        (vec![None; resolver.plan.schedule.lanes], Vec::<u32>::new());
    let mut varying = Vec::new();
    for (at, dispatch) in dispatches.iter().enumerate() {
        let (op, last) = (resolver.op(dispatch), &mut last_on_lane[dispatch.lane as usize]);
        let mut after =
            SmallVec::from_iter(dispatch.waits.iter().map(|&wait| last_nodes[wait as usize]));
        // A resident kernel takes no programmatic edges: its blocks would hold the chip while they wait.
        let is_fixed = dispatch.region.is_none()
            && op.launches().iter().flat_map(|it| it.grid.items).all(|it| it.follows.is_none());
        let mut add = |nodes: &mut Vec<Node>, command: Command, priority| {
            after.extend(last.replace(nodes.len() as u32));
            let (is_never_empty, after) =
                (is_fixed && !command.is_empty(), std::mem::take(&mut after));
            nodes.push(Node {
                command,
                op: op.label.clone(),
                after,
                parent,
                priority,
                is_never_empty,
            });
        };
        probe.inspect(|probe| add(nodes, probe.start(at, false), u8::MAX));
        for index in 0..resolve::command_count(op) {
            let (command, node, mut inner) =
                (resolver.command(dispatch, index), nodes.len(), Vec::new());
            add(nodes, command.clone(), dispatch.priority);
            if let Command::Loop(_) = command {
                let inputs = resolver.body_inputs(dispatch);
                inner = add_nodes(
                    nodes,
                    resolver.body(dispatch, &inputs),
                    &dispatch.body,
                    None,
                    Some(node as u32),
                );
            }
            if resolve::varies(resolver.plan, dispatch) {
                varying.push(Varying { node, dispatch: at, index, command, inner });
            }
        }
        probe.inspect(|probe| add(nodes, probe.end(at), u8::MAX));
        last_nodes.extend(*last);
    }
    varying
}

fn update(
    exec: &mut dyn GraphExec,
    varying: &mut [Varying],
    resolver: Resolver<'_>,
    dispatches: &[Dispatch],
) -> Result<bool> {
    for node in varying {
        let dispatch = &dispatches[node.dispatch];
        let command = resolver.command(dispatch, node.index);
        if command.has_changed_from(&node.command) {
            let updated = exec.update(node.node, &command);
            if !updated.map_err(|error| error.in_op(&resolver.op(dispatch).label))? {
                return Ok(false);
            }
            node.command = command;
        }
        if !node.inner.is_empty() {
            let inputs = resolver.body_inputs(dispatch);
            if !update(exec, &mut node.inner, resolver.body(dispatch, &inputs), &dispatch.body)? {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
