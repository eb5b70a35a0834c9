//! Loops and branches: a nested graph that is one op of the graph around it.

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use petgraph::graph::NodeIndex;
use smallvec::SmallVec;

use super::buffers::Role;
use super::loop_accesses::merge_accesses;
use super::op::{Anchor, Flag};
use super::{
    Access, Body, BufferInfo, Extent, Formula, Graph, GraphData, Length, Loop, Op, Storage,
    Topology, View, channel, usage,
};
use crate::base::byte_rect::ByteRect;
use crate::base::device::Space;
use crate::base::error::{Error, ErrorKind, Label, Name, Result};
use crate::kernel::Mode;

/// Planning and recording recurse into bodies.
const MAX_NESTING: u64 = 64;

fn ensure_nesting(depth: usize) -> Result<()> {
    ErrorKind::limit("the nesting of loops and branches", depth as u128, MAX_NESTING).map(drop)
}

/// How many turns a loop makes, or may make: a `u64`, a [`Length`] or an [`Extent`].
#[derive(Clone, Copy, Debug)]
pub struct Turns(Extent);

impl From<u64> for Turns {
    fn from(turns: u64) -> Self {
        Self(Extent::fixed(turns))
    }
}

impl From<Length> for Turns {
    fn from(turns: Length) -> Self {
        Self(turns.into())
    }
}

impl From<Extent> for Turns {
    fn from(turns: Extent) -> Self {
        Self(turns)
    }
}

/// A loop or a branch is one op, which follows whatever its body's ops conflict with. On a GPU it
/// runs with no help from the host.
///
/// `body` adds ops to a nested graph that shares this graph's buffers, scalars and lengths. A
/// buffer declared there lasts for one turn, and cannot be used outside. Node indices from the
/// nested graph are valid only for its own [`order`](Self::order). On any error this graph stays as
/// it was.
impl Graph {
    /// Runs a body `turns` times. If that can be 0, what the body writes must have been written before.
    ///
    /// ```
    /// use overlane::{Graph, ops};
    ///
    /// let mut graph = Graph::new();
    /// let x = graph.output::<u32>("x", 1);
    /// graph.add(ops::fill(x, 1))?;
    /// graph.repeat("doubling", 10, |body| body.add(ops::scale(x, 2)))?;
    /// # let program = overlane::Executor::new()?.load(graph.plan()?).wait()?;
    /// # assert_eq!(program.run(program.frame().wait()?).wait()?[x], [1024]);
    /// # Ok::<(), overlane::Error>(())
    /// ```
    ///
    /// # Errors
    /// Any error that `body` returns. [`ErrorKind::Invalid`] if the body has a host task, a gate, a
    /// checkpoint, a collective or a new input or output. [`ErrorKind::Unwritten`] if it reads a
    /// buffer of its own before writing it, [`ErrorKind::Cycle`] if it has a cycle, and
    /// [`ErrorKind::Limit`] past 64 levels of nesting.
    #[track_caller]
    pub fn repeat<T>(
        &mut self,
        name: &str,
        turns: impl Into<Turns>,
        body: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<NodeIndex> {
        self.add_loop(name, None, turns.into().0.formula(), body)
    }

    /// Runs a body for as long as `flag`, one element on the device, is not 0, and `max_turns`
    /// times at most. The flag is read before each turn. Reaching the limit is no error.
    ///
    /// There may be no turn at all, so what the body writes must have been written before.
    ///
    /// # Errors
    /// As for [`repeat`](Self::repeat). Also [`ErrorKind::ShapeMismatch`] unless `flag` is one
    /// element, and [`ErrorKind::WrongSpace`] unless it is on the device.
    #[track_caller]
    pub fn repeat_while<T>(
        &mut self,
        name: &str,
        flag: impl Into<View<u32>>,
        max_turns: impl Into<Turns>,
        body: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<NodeIndex> {
        self.add_loop(name, Some(flag.into()), max_turns.into().0.formula(), body)
    }

    /// Runs a body once if `flag` is not 0: [`repeat_while`](Self::repeat_while) with one turn.
    ///
    /// # Errors
    /// As for [`repeat_while`](Self::repeat_while).
    #[track_caller]
    pub fn when<T>(
        &mut self,
        name: &str,
        flag: impl Into<View<u32>>,
        body: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<NodeIndex> {
        self.add_loop(name, Some(flag.into()), 1.into(), body)
    }

    #[track_caller]
    fn add_loop<T>(
        &mut self,
        name: &str,
        flag: Option<View<u32>>,
        turns: Formula,
        build: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<NodeIndex> {
        let label = Label::here(Name::Shared(name.into()));
        ensure_nesting(self.nesting + 1).map_err(|error| error.in_op(&label))?;
        let flag =
            flag.map(|flag| self.flag(flag)).transpose().map_err(|error| error.in_op(&label))?;
        let mut spare_tables = std::mem::take(&mut self.spare_tables);
        let spare = spare_tables.pop().filter(|spare| spare.is_start_of(&self.data.buffers));
        let mut buffers = spare.unwrap_or_default();
        buffers.catch_up(&self.data.buffers);
        let data = GraphData { name: Some(name.into()), buffers, ..GraphData::default() };
        let mut inner = Self {
            data: Arc::new(data),
            spare_tables,
            nesting: self.nesting + 1,
            setters: self.setters.for_body(),
            ..Self::default()
        };
        build(&mut inner)?;
        if !inner.host_sides.is_empty() {
            return Err(Error::invalid("declare inputs and outputs outside a loop or a branch")
                .in_op(&label));
        }
        let (GraphData { buffers, dag, .. }, outer) =
            (Arc::unwrap_or_clone(inner.data), &self.data.buffers);
        let own = outer.list.len()..buffers.list.len();
        if !outer.is_start_of(&buffers) {
            return Err(
                Error::from(ErrorKind::Foreign { what: "body", owner: "graph" }).in_op(&label)
            );
        }
        let body = GraphData { name: Some(name.into()), buffers, dag, more_devices: 0 };
        let mut op = loop_op(&body, own.start, flag, turns).map_err(|error| error.in_op(&label))?;
        op.label = label;
        let mut buffers = body.buffers;
        self.setters.check(&buffers, &op)?;
        super::validate::validate(&mut buffers, &mut op)?;
        for at in own {
            if (buffers.list[at].storage, buffers.list[at].role) == (Storage::Arena, Role::Data) {
                buffers.edit_buffer(at).role = Role::LoopLocal;
            }
        }
        self.edit().buffers.catch_up(&buffers);
        self.spare_tables = inner.spare_tables;
        self.spare_tables.push(buffers);
        let position = self.insert(op);
        Ok(self.hand_out(position))
    }

    fn flag(&self, flag: View<u32>) -> Result<Access> {
        let (read, buffers) = (flag.read(), &self.data.buffers);
        self.ensure_not_loop_local(std::slice::from_ref(&read))?;
        super::validate::check_access(buffers, &read, Some(Space::Device))?;
        if read.moves() {
            return Err(Error::invalid("a flag cannot move; copy it to a buffer of its own"));
        } else if read.count() != 1.into() {
            let first = format!("a flag of {} elements", flag.len());
            return Err(ErrorKind::ShapeMismatch { first, second: "exactly 1".into() }.into());
        }
        Ok(read)
    }

    pub(super) fn ensure_not_loop_local(&self, accesses: &[Access]) -> Result<()> {
        let mut infos = accesses.iter().filter_map(|it| self.data.buffers.buffer(it.key).ok());
        infos.find(|info| info.role == Role::LoopLocal).map_or(Ok(()), |info| {
            let name = &*info.name;
            Err(Error::invalid(format!(
                "`{name}` was declared in a loop or a branch; declare it outside"
            )))
        })
    }
}

/// Wraps a body in one op. Buffers from index `first_own` on were declared inside the body.
fn loop_op(body: &GraphData, first_own: usize, flag: Option<Access>, turns: Formula) -> Result<Op> {
    if let Some(op) = body
        .dag
        .node_weights()
        .find(|op| op.is_on_host() || matches!(op.body, Body::Checkpoint | Body::Collective(_)))
    {
        let problem = "a loop or a branch stays on the device, so it cannot hold a host task, a gate, a checkpoint or a collective";
        return Err(Error::invalid(problem).in_op(&op.label));
    }
    // An inlined graph brings its loops with it.
    let inner_depths = body.dag.node_weights().map(|op| match &op.body {
        Body::Loop(inner) => inner.depth,
        _ => 0,
    });
    let depth = 1 + inner_depths.max().unwrap_or(0);
    ensure_nesting(depth)?;
    let (order, mut by_buffer) = (Topology::new(&body.dag)?.order, IndexMap::<_, Vec<_>>::new());
    for access in flag.iter().chain(order.iter().flat_map(|&op| &body.op(op).accesses)) {
        by_buffer.entry(access.buffer()).or_default().push(access);
    }
    let ops = || body.dag.node_weights();
    let scalars = Vec::from_iter(IndexSet::<_>::from_iter(ops().flat_map(Op::scalars)));
    let lengths_set = Vec::from_iter(ops().flat_map(Op::lengths_set).copied());
    let mut lengths = IndexSet::<_>::from_iter(ops().flat_map(Op::lengths));
    lengths_set.iter().for_each(|length| _ = lengths.swap_remove(length));
    let slots = as_slots(body, &by_buffer);
    let usage = usage::analyse(&slots, &order)?;

    let (mut accesses, mut anchors, mut locals) = (SmallVec::new(), Vec::new(), Vec::new());
    for ((&buffer, uses), usage) in by_buffer.iter().zip(usage) {
        let (info, at) = (&body.buffers.list[buffer], accesses.len());
        if buffer < first_own || info.storage != Storage::Arena {
            accesses.extend(merge_accesses(uses, flag.is_none() && turns.min() > 0, &lengths_set));
        } else if usage.reads_old {
            let read = uses.iter().find(|access| access.mode.reads()).unwrap_or(&uses[0]);
            return Err(ErrorKind::Unwritten {
                buffer: info.name.to_string(),
                offset: read.rect.start,
            }
            .into());
        } else {
            locals.push(anchors.len());
            let rect = ByteRect::line(0, info.bytes());
            accesses.push(Access { rect, varying: None, mode: Mode::Write, ..uses[0].clone() });
        }
        let offset = accesses.get(at).map_or(0, |access: &Access| access.rect.start);
        anchors.push(Anchor { access: at, offset });
    }
    // The flag's buffer went into `by_buffer` first.
    let flag = flag.as_ref().map(|flag| Flag { slot: 0, offset: flag.rect.start });
    let looped = Loop {
        body: Arc::new(slots),
        anchors,
        locals,
        flag,
        turns,
        scalars,
        lengths: lengths.into_iter().collect(),
        lengths_set,
        traffic: channel::traffic(body, &accesses)?,
        depth,
    };
    Ok(Op::new(Name::Fixed("loop"), accesses, Body::Loop(Arc::new(looped))))
}

/// A copy of the body whose table has only the buffers that it uses, each as a slot. The planner can
/// then plan the body as a graph of its own.
fn as_slots(body: &GraphData, buffers: &IndexMap<usize, Vec<&Access>>) -> GraphData {
    let mut slots =
        GraphData { name: body.name.clone(), dag: body.dag.clone(), ..GraphData::default() };
    for (at, info) in buffers.keys().map(|&buffer| &body.buffers.list[buffer]).enumerate() {
        let storage = if info.space() == Space::Device { Storage::Slot } else { Storage::HostSlot };
        let (key, len) = (info.key.moved_to(at), info.len.max().into());
        slots.buffers.list.push(BufferInfo { key, storage, len, device: None, ..info.clone() });
    }
    for op in slots.dag.node_weights_mut() {
        for access in &mut op.accesses {
            access.key = access.key.moved_to(buffers.get_index_of(&access.buffer()).unwrap_or(0));
        }
    }
    slots
}
