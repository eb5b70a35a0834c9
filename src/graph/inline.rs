//! Copies one graph's ops into another.

use std::collections::{HashMap, HashSet};
use std::fmt;

use petgraph::graph::NodeIndex;

use super::op_parameters::Renaming;
use super::{
    Access, Body, Channel, Fencing, Graph, GraphData, Key, Length, Op, ParameterInfo, Scalar,
    Storage, Topology, Variable, View, validate,
};
use crate::base::element::{Element, Number};
use crate::base::error::{Error, ErrorKind, Result};
use crate::kernel::Mode;

/// Replacements for a graph's inputs, outputs, host buffers, slots, channels, scalars and lengths when
/// it is [inlined](Graph::inline). In each pair, `theirs` belongs to the inlined graph and `ours`
/// replaces it.
#[derive(Clone, Default)]
#[must_use]
pub struct Links {
    views: Vec<(Access, Access)>,
    parameters: Vec<(Key, Key)>,
}

impl Links {
    /// No links.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts `ours`, a contiguous view with a fixed start in the same kind of memory, in the place of a whole buffer or
    /// slot with as many elements. An output loses its download, and an input its upload; an input
    /// that the graph changes is copied. A view that is written may overlap no other link.
    pub fn view<T: Element>(
        mut self,
        theirs: impl Into<View<T>>,
        ours: impl Into<View<T>>,
    ) -> Self {
        self.views.push((theirs.into().read(), ours.into().read()));
        self
    }

    /// Puts one scalar in the place of another. Its values must then be within both ranges.
    pub fn scalar<T: Number>(mut self, theirs: Scalar<T>, ours: Scalar<T>) -> Self {
        self.parameters.push((theirs.key, ours.key));
        self
    }

    /// Puts one length in the place of another with the same bound. A device length needs a link
    /// only if this graph is to follow it too.
    pub fn length(mut self, theirs: Length, ours: Length) -> Self {
        self.parameters.push((theirs.0.key, ours.0.key));
        self
    }

    /// Puts one channel in the place of another with the same capacity.
    pub fn channel<T: Element>(mut self, theirs: Channel<T>, ours: Channel<T>) -> Self {
        self.views.push((theirs.access(), ours.access()));
        self
    }
}

impl Graph {
    /// Adds a copy of each op of `other`, with its edges, and of each buffer that only it uses.
    /// Whatever a frame or a binding would give `other` must be linked. Its barriers and gates
    /// order only its own ops.
    ///
    /// Returns the new node of each op of `other`, by index, or `None` for an upload or a download
    /// that a link has removed.
    ///
    /// ```
    /// use overlane::{Graph, Links, ops};
    ///
    /// let mut square = Graph::new();
    /// let (from, to) = (square.input::<f32>("from", 64), square.output::<f32>("to", 64));
    /// square.add(ops::mul(from, from, to))?;
    ///
    /// let mut graph = Graph::new();
    /// let (x, y) = (graph.input::<f32>("x", 64), graph.output::<f32>("y", 64));
    /// let between = graph.buffer::<f32>("between", 64);
    /// graph.inline(&square, Links::new().view(from, x).view(to, between))?;
    /// graph.inline(&square, Links::new().view(from, between).view(to, y))?;
    /// # Ok::<(), overlane::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::Invalid`] if a link is missing or breaks the rules of [`Links::view`],
    /// [`ErrorKind::ShapeMismatch`] if linked sizes differ, and [`ErrorKind::Cycle`] if `other` has
    /// a cycle. Linked views are checked as in [`add`](Self::add). This graph stays as it was.
    pub fn inline(&mut self, other: &Self, links: Links) -> Result<Vec<Option<NodeIndex>>> {
        let (theirs, topology) = (&*other.data, Topology::new(other.dag())?);
        let mut map = Remap::new(self, other, links)?;
        let ops =
            topology.order.iter().map(|&op| map.op(theirs, op)).collect::<Result<Vec<_>>>()?;

        let mut setters = self.setters.clone();
        let known = self.data.buffers.parameters.len();
        self.edit().buffers.parameters.append(&mut map.added_lengths);
        let checked = ops.iter().flatten().try_for_each(|op| {
            setters.check(&self.data.buffers, op).map(|()| setters.record(0, op))
        });
        let buffers = &mut self.edit().buffers;
        checked.inspect_err(|_| buffers.parameters.truncate(known))?;
        buffers.list.append(&mut map.added);
        for (theirs, ours) in
            map.parameters.iter().map(|(key, ours)| (&theirs.buffers.parameters[key.index()], ours))
        {
            buffers.edit_parameter(ours.index()).narrow(theirs);
        }
        let mut nodes = vec![None; ops.len()];
        for (&index, op) in topology.order.iter().zip(ops) {
            let Some(op) = op else { continue };
            let node = self.insert_with(op, Fencing::Off);
            let inferred =
                HashSet::<_>::from_iter(self.dag().neighbors_directed(node, petgraph::Incoming));
            let before = topology.before.of(index).iter().filter_map(|&at| nodes[at as usize]);
            for earlier in before.filter(|earlier| !inferred.contains(earlier)) {
                self.edit().dag.add_edge(earlier, node, ());
            }
            nodes[index as usize] = Some(node);
        }
        Ok(nodes.into_iter().map(|node| Some(self.hand_out(node?))).collect())
    }
}

/// Maps the inlined graph's buffers and parameters to those of the receiving graph.
struct Remap {
    /// For each buffer index of the inlined graph: the receiving buffer, and the byte offset in it.
    places: HashMap<usize, (Key, u64)>,
    parameters: HashMap<Key, Key>,
    /// The same, for the lengths among the parameters.
    lengths: HashMap<Variable, Variable>,
    /// In the place of device lengths that have no link.
    added_lengths: Vec<ParameterInfo>,
    /// The host sides of linked inputs and outputs.
    dropped: HashSet<usize>,
    added: Vec<super::BufferInfo>,
    first_added: usize,
}

impl Remap {
    fn new(graph: &Graph, other: &Graph, links: Links) -> Result<Self> {
        let (ours, theirs) = (&graph.data.buffers, &other.data.buffers);
        let mut map = Self {
            places: HashMap::new(),
            parameters: HashMap::from_iter(links.parameters),
            lengths: HashMap::new(),
            added_lengths: Vec::new(),
            dropped: HashSet::new(),
            added: Vec::new(),
            first_added: ours.list.len(),
        };
        for (&from, &to) in &map.parameters {
            let (from, to) = (theirs.parameter(from)?.length, ours.parameter(to)?.length);
            let Some((from, to)) = from.zip(to) else { continue };
            if from.max != to.max {
                let [first, second] = [from, to].map(|it| format!("a length of up to {}", it.max));
                return Err(ErrorKind::ShapeMismatch { first, second }.into());
            }
            map.lengths.insert(from, to);
        }
        for &from in other.dag().node_weights().flat_map(Op::lengths_set) {
            map.lengths.entry(from).or_insert_with(|| {
                let to = Variable {
                    key: Key::new(ours.parameters.len() + map.added_lengths.len()),
                    ..from
                };
                let name = &theirs.parameters[from.key.index()].name;
                map.added_lengths.push(ParameterInfo::of_length(to, name, 0));
                to
            });
        }
        let uploads = HashSet::<_>::from_iter(other.host_sides.values());
        let is_upload =
            |op: &&Op| matches!(op.body, Body::Copy) && uploads.contains(&op.accesses[0].buffer());
        let accesses =
            other.dag().node_weights().filter(|op| !is_upload(op)).flat_map(|op| &op.accesses);
        let written =
            HashSet::<_>::from_iter(accesses.filter(|it| it.mode.writes()).map(Access::buffer));
        let mut linked = Vec::new();
        for (from, to) in &links.views {
            other.ensure_not_loop_local(std::slice::from_ref(from))?;
            validate::check_access(theirs, from, None)?;
            let info = theirs.buffer(from.key)?;
            validate::check_access(ours, to, Some(info.space()))?;
            graph.ensure_not_loop_local(std::slice::from_ref(to))?;
            if from.rect.total() != info.bytes() || !to.is_contiguous() || to.moves() {
                let name = &*info.name;
                return Err(Error::invalid(format!(
                    "link all of `{name}`, to a view that is contiguous and has a fixed start"
                )));
            }
            if to.rect.total() != info.bytes() {
                let [first, second] = [from, to].map(|it| format!("{} elements", it.count().max()));
                return Err(ErrorKind::ShapeMismatch { first, second }.into());
            }
            let (buffer, place) = (from.buffer(), (to.key, to.rect.start));
            let (host_side, is_written) =
                (other.host_sides.get(&buffer), written.contains(&buffer));
            // A graph may overwrite its own input, so such an input's upload becomes a device copy.
            let copied = host_side.filter(|_| is_written && !other.downloads.contains_key(&buffer));
            map.places.insert(copied.copied().unwrap_or(buffer), place);
            map.dropped.extend(host_side.filter(|_| copied.is_none()));
            let mode = if is_written && copied.is_none() { Mode::Write } else { Mode::Read };
            linked.push(Access { mode, ..to.clone() });
        }
        if let Some(at) = validate::self_overlap(&linked) {
            let name = &*theirs.list[links.views[at].0.buffer()].name;
            return Err(Error::invalid(format!(
                "the link of `{name}` overlaps another, and one of them is written"
            )));
        }
        Ok(map)
    }

    fn place(&mut self, data: &GraphData, buffer: usize, is_hidden: bool) -> Result<(Key, u64)> {
        if let Some(&place) = self.places.get(&buffer) {
            return Ok(place);
        }
        let info = &data.buffers.list[buffer];
        if info.storage != Storage::Arena && !is_hidden {
            return Err(unlinked(&info.name));
        }
        let key = Key::new(self.first_added + self.added.len());
        self.added.push(super::BufferInfo { key, len: info.len.max().into(), ..info.clone() });
        self.places.insert(buffer, (key, 0));
        Ok((key, 0))
    }

    fn op(&mut self, data: &GraphData, index: u32) -> Result<Option<Op>> {
        let mut op = data.op(index).clone();
        if matches!(op.body, Body::Copy)
            && op.accesses.iter().any(|it| self.dropped.contains(&it.buffer()))
        {
            return Ok(None);
        }
        let label = op.label.clone();
        let blame = |error: Error| error.in_op(&label);
        let scalars = op.scalars().filter(|key| !self.parameters.contains_key(key));
        let lengths = op.lengths().into_iter().filter(|length| !self.lengths.contains_key(length));
        if let Some(key) = scalars.chain(lengths.map(|length| length.key)).next() {
            return Err(blame(unlinked(&data.buffers.parameters[key.index()].name)));
        }
        op.rename(&Renaming {
            scalar: &|key| self.parameters[&key],
            length: &|it| self.lengths[&it],
        });
        let is_checkpoint = matches!(op.body, Body::Checkpoint);
        for access in &mut op.accesses {
            let is_hidden = is_checkpoint && access.mode.writes();
            let (key, offset) = self.place(data, access.buffer(), is_hidden).map_err(blame)?;
            (access.key, access.rect.start) = (key, access.rect.start + offset);
        }
        Ok(Some(op))
    }
}

fn unlinked(name: &str) -> Error {
    Error::invalid(format!("`{name}` of the inlined graph has no link; add one to the `Links`"))
}

impl fmt::Debug for Links {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Links").finish_non_exhaustive()
    }
}
