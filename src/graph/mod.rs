//! What to do, as data: a DAG of ops over buffers, with edges inferred from reads and writes.

mod access;
mod arg;
mod buffers;
mod channel;
mod collective;
mod composite;
mod declare;
mod extent;
mod footprint;
pub(crate) mod formula;
mod grid;
mod handle;
mod hazards;
mod import;
mod inline;
mod loop_accesses;
mod loops;
mod nodes;
mod op;
mod op_parameters;
mod pages;
mod parameter;
pub(crate) mod raw;
mod setters;
mod task;
mod topology;
pub(crate) mod usage;
mod validate;
mod view;
mod window;

use std::fmt;
use std::sync::Arc;

use foldhash::HashMap;
use petgraph::graph::{DiGraph, NodeIndex};
use smallvec::SmallVec;

pub use access::Access;
pub(crate) use access::Varying;
pub use arg::{Arg, ArgList};
pub(crate) use arg::{Given, Operand};
pub use buffers::Buffers;
pub(crate) use buffers::{BufferInfo, Role, Storage, checked_bytes};
pub use channel::Channel;
pub(crate) use channel::{CHANNEL_HEADER, is_send};
pub use collective::Reduction;
pub(crate) use collective::{Collective, Pattern, Reducer};
pub use composite::{Early, Struct, TensorMap};
pub use extent::Extent;
pub(crate) use footprint::{Footprint, host_value};
pub(crate) use formula::{Formula, Variable};
pub(crate) use grid::Geometry;
pub use grid::{Dims, Grid};
pub(crate) use handle::{ALIGN, Key, MAX_BYTES};
use hazards::{Hazards, Nodes};
pub use inline::Links;
pub use loops::Turns;
use nodes::BodyNodes;
pub use op::Op;
pub(crate) use op::{Anchor, AsyncCode, Body, Launch, Loop, Stage};
pub use pages::Pages;
pub(crate) use pages::{PageList, PageLists};
pub(crate) use parameter::ParameterInfo;
pub use parameter::{Length, Scalar};
pub(crate) use raw::{Failure, Flops, Launcher, RawCode};
pub use raw::{RawCall, RawLane};
use setters::Setters;
pub(crate) use task::MAX_TASK_ELEMENTS;
pub(crate) use topology::{Lists, Topology};
pub(crate) use validate::check_same_shape;
pub use view::{Buffer, Slot, View};
pub(crate) use window::{Window, bounds};

use crate::base::element::Element;
use crate::base::error::Result;
use crate::kernel::Kernel;

/// The petgraph type of a graph's ops and edges.
pub type Dag = DiGraph<Op, ()>;

/// The part of a graph that plans share with it. Every op in it has been validated.
#[derive(Clone, Default)]
pub(crate) struct GraphData {
    pub name: Option<Arc<str>>,
    pub buffers: Buffers,
    pub dag: Dag,
    /// The number of devices minus one. Above 0 once the planner has spread the graph.
    pub more_devices: usize,
}

impl GraphData {
    pub fn op(&self, op: u32) -> &Op {
        &self.dag.raw_nodes()[op as usize].weight
    }

    pub fn devices(&self) -> usize {
        1 + self.more_devices
    }

    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("graph")
    }

    /// Infers edges for the ops from index `first` on, as if all ops ran in `order`. Older ops
    /// already have their edges among themselves.
    pub fn order_added(&mut self, first: usize, order: &[u32]) {
        let (ops, mut edges) = (self.dag.node_count(), Vec::new());
        // For each join: its members, and those that are added ops or stand for some.
        let mut joins = Vec::<[Nodes; 2]>::new();
        Hazards::of(self, order, |node, before| {
            let is_added = |&it: &u32| match (it as usize).checked_sub(ops) {
                Some(join) => !joins[join][1].is_empty(),
                None => it as usize >= first,
            };
            let only_added = (node as usize) < first;
            let added = Nodes::from_iter(before.iter().copied().filter(is_added));
            if node as usize >= ops {
                return joins.push([before.into(), added]);
            }
            let mut stack = if only_added { added } else { before.into() };
            while let Some(earlier) = stack.pop() {
                match (earlier as usize).checked_sub(ops) {
                    Some(join) => stack.extend_from_slice(&joins[join][usize::from(only_added)]),
                    None => edges.push((earlier, node)),
                }
            }
        });
        self.dag.extend_with_edges(edges);
    }

    /// Adds an edge from each collective to the next in `order`. Costs do not affect that order, so
    /// ranks that build the same graph issue collectives in the same order. Returns true if any
    /// edge was added.
    pub fn chain_collectives(self: &mut Arc<Self>, order: &[u32]) -> bool {
        let all = Vec::from_iter(
            order.iter().copied().filter(|&op| matches!(self.op(op).body, Body::Collective(_))),
        );
        for pair in all.windows(2) {
            Arc::make_mut(self).dag.add_edge(pair[0].into(), pair[1].into(), ());
        }
        all.len() > 1
    }

    /// True if any op, also inside a loop, can report failure from the device.
    pub fn can_fail(&self) -> bool {
        self.dag.node_weights().any(|op| match &op.body {
            Body::Raw(code, _) => code.failure.is_some(),
            Body::SetLength(_) => true,
            Body::Loop(looped) => looped.body.can_fail(),
            _ => false,
        })
    }
}

/// Ops and the buffers that they use.
///
/// An op that is added follows every earlier op whose accesses conflict with its own, byte for
/// byte. So a run gives the results of doing the ops one at a time, in the order of adding.
///
/// An op that is refused leaves the graph as it was.
#[derive(Clone, Default)]
pub struct Graph {
    pub(crate) data: Arc<GraphData>,
    hazards: Hazards,
    /// The download of each output, by the index of its device side.
    downloads: HashMap<usize, NodeIndex>,
    /// The host side of each input and output, by the index of its device side.
    host_sides: HashMap<usize, usize>,
    /// The buffer tables of earlier loops' bodies, the outermost last. The next body brings one up
    /// to date, which is cheaper than a new copy of this graph's table.
    spare_tables: Vec<Buffers>,
    /// How many loops enclose this graph. 0 unless it is a loop's body.
    nesting: usize,
    body_nodes: BodyNodes,
    setters: Setters,
    /// The uploads and downloads that follow a device length which no op sets yet.
    awaiting_setter: HashMap<Variable, Vec<NodeIndex>>,
    /// The last barrier or gate, which every later op follows.
    last_fence: Option<NodeIndex>,
    /// Candidates for the next barrier to follow: at least all ops with no successor, bar
    /// downloads.
    frontier: Vec<NodeIndex>,
    has_successor: Vec<bool>,
}

/// Whether a barrier, a gate or a checkpoint also orders the ops that it does not conflict with.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fencing {
    On,
    /// For inlined ops, which bring their own graph's edges.
    Off,
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty graph with a name, which appears in reports and in errors about memory.
    pub fn named(name: &str) -> Self {
        let data = GraphData { name: Some(name.into()), ..GraphData::default() };
        Self { data: Arc::new(data), ..Self::default() }
    }

    /// Takes a DAG that you built. Its edges stay as they are and its node indices stay valid.
    ///
    /// ```
    /// use overlane::{Buffers, Dag, Graph, Op, ops};
    ///
    /// let mut buffers = Buffers::new();
    /// let (host, x) = (buffers.host::<f32>("host", 64), buffers.device::<f32>("x", 64));
    /// let mut dag = Dag::new();
    /// let up = dag.add_node(Op::copy(host, x));
    /// let double = dag.add_node(ops::scale(x, 2.0));
    /// let down = dag.add_node(Op::copy(x, host));
    /// dag.extend_with_edges([(up, double), (double, down)]);
    /// let graph = Graph::from_dag(buffers, dag)?;
    /// # Ok::<(), overlane::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::Cycle`] if the DAG has a cycle, [`ErrorKind::Race`] if two ops conflict and no
    /// path orders them, and the error of any op that [`add`](Self::add) would refuse.
    ///
    /// [`ErrorKind::Cycle`]: crate::ErrorKind::Cycle
    /// [`ErrorKind::Race`]: crate::ErrorKind::Race
    pub fn from_dag(buffers: Buffers, dag: Dag) -> Result<Self> {
        let mut data = GraphData { buffers, dag, ..GraphData::default() };
        let (hazards, setters) = import::import(&mut data)?;
        Ok(Self {
            hazards,
            setters,
            frontier: data.dag.externals(petgraph::Outgoing).collect(),
            has_successor: vec![false; data.dag.node_count()],
            data: Arc::new(data),
            ..Self::default()
        })
    }

    /// The ops and edges, for petgraph's algorithms.
    ///
    /// Two ops that conflict are always linked by a path, but not always by an edge. Where many ops
    /// each follow many others, the DAG also has barriers named `join` between them.
    pub fn dag(&self) -> &Dag {
        &self.data.dag
    }

    /// Adds an op after those that it conflicts with.
    ///
    /// Three kinds of op get extra edges. A barrier or a checkpoint follows every earlier op, and
    /// every later op follows a barrier or a gate.
    ///
    /// # Errors
    /// The error names the op, and has one of these [kinds](crate::ErrorKind):
    /// - `Foreign` for a handle of another graph;
    /// - `OutOfRange`, `WrongSpace`, `ShapeMismatch` or `SelfOverlap` for unsuitable views;
    /// - `Arguments` for arguments that do not fit a twin or a host task;
    /// - `Limit` or `Invalid` for a size, a grid or a request that is not supported.
    pub fn add(&mut self, mut op: Op) -> Result<NodeIndex> {
        self.ensure_not_loop_local(&op.accesses).map_err(|error| error.in_op(&op.label))?;
        self.setters.check(&self.data.buffers, &op)?;
        validate::validate(&mut self.edit().buffers, &mut op)?;
        let position = self.insert(op);
        Ok(self.hand_out(position))
    }

    /// Adds an [`Op::copy`].
    ///
    /// # Errors
    /// As for [`add`](Self::add).
    #[track_caller]
    pub fn copy<T: Element>(
        &mut self,
        from: impl Into<View<T>>,
        to: impl Into<View<T>>,
    ) -> Result<NodeIndex> {
        self.add(Op::copy(from, to))
    }

    /// Adds an [`Op::launch`].
    ///
    /// # Safety
    /// As for [`Op::launch`].
    ///
    /// # Errors
    /// As for [`add`](Self::add).
    #[track_caller]
    pub unsafe fn launch(
        &mut self,
        kernel: &Kernel,
        grid: Grid,
        args: impl ArgList,
    ) -> Result<NodeIndex> {
        // SAFETY: the caller promises that the kernel touches only its views, as they are declared.
        self.add(unsafe { Op::launch(kernel, grid, args) })
    }

    /// Makes `second` wait for `first`, whatever they access. A cycle is reported by planning.
    ///
    /// # Errors
    /// [`ErrorKind::Foreign`](crate::ErrorKind::Foreign) if either node is not an op of this graph.
    pub fn order(&mut self, first: NodeIndex, second: NodeIndex) -> Result<()> {
        let (first, second) = (self.position(first)?, self.position(second)?);
        self.edit().dag.add_edge(first, second, ());
        Ok(())
    }

    pub(crate) fn edit(&mut self) -> &mut GraphData {
        Arc::make_mut(&mut self.data)
    }

    /// Adds a node with no edges.
    fn push(&mut self, op: Op) -> NodeIndex {
        self.has_successor.push(false);
        self.edit().dag.add_node(op)
    }

    fn insert(&mut self, op: Op) -> NodeIndex {
        self.insert_with(op, Fencing::On)
    }

    /// Adds a validated op, with the edges that its accesses imply.
    fn insert_with(&mut self, op: Op, fencing: Fencing) -> NodeIndex {
        let fences = fencing == Fencing::On;
        let mut hazards = std::mem::take(&mut self.hazards);
        let mut before =
            hazards.conflicts(&op, |members| self.link(Op::join(), members).index() as u32);
        hazards.record(self.dag().node_count() as u32, &op, &before);
        self.hazards = hazards;
        for setter in self.setters.before(&op) {
            before.extend((!before.contains(&setter)).then_some(setter));
        }
        self.setters.record(self.dag().node_count() as u32, &op);
        if fences && matches!(op.body, Body::Barrier | Body::Checkpoint) {
            let open = self.frontier.drain(..).filter(|op| !self.has_successor[op.index()]);
            before.extend(open.map(|op| op.index() as u32));
            before.sort_unstable();
            before.dedup();
        }
        let is_fence = fences && matches!(op.body, Body::Barrier | Body::Gate);
        let written = op.accesses.iter().filter(|access| access.mode.writes());
        let mut copies: SmallVec<[NodeIndex; 2]> =
            written.filter_map(|access| self.downloads.get(&access.buffer()).copied()).collect();
        if let Body::SetLength(length) = &op.body {
            copies.extend(self.awaiting_setter.remove(length).into_iter().flatten());
        }
        let node = self.link(op, &before);
        copies.into_iter().for_each(|copy| _ = self.edit().dag.add_edge(node, copy, ()));
        if is_fence {
            self.last_fence = Some(node);
        }
        node
    }

    /// Adds a node that follows `before` and the last fence.
    fn link(&mut self, op: Op, before: &[u32]) -> NodeIndex {
        let node = self.push(op);
        self.frontier.push(node);
        let before = before.iter().map(|&earlier| NodeIndex::from(earlier));
        let fence = self.last_fence.filter(|&fence| before.clone().all(|earlier| earlier < fence));
        let dag = &mut Arc::make_mut(&mut self.data).dag;
        for earlier in before.chain(fence) {
            self.has_successor[earlier.index()] = true;
            dag.add_edge(earlier, node, ());
        }
        node
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph")
            .field("name", &self.data.name())
            .field("ops", &self.dag().node_count())
            .field("buffers", &self.data.buffers.list.len())
            .finish()
    }
}
