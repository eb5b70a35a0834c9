//! Lengths that the device sets: the op that sets one, and the rule that its users follow that op.

use foldhash::HashMap;
use petgraph::graph::NodeIndex;
use smallvec::smallvec;

use super::{Body, Buffers, Graph, Length, Op, Variable, View};
use crate::base::error::{Error, ErrorKind, Name, Result};

impl Op {
    /// Sets a [device length](Graph::device_length) to the one element of `value`. Later ops follow
    /// it with no trip to the host, once their segment is replayed.
    ///
    /// A value past the length's bound, or one that takes a view outside its buffer, fails the run
    /// with [`ErrorKind::Parameter`]. Ops that are already on the device then see a length of 0.
    #[track_caller]
    pub fn set_len(length: Length, value: impl Into<View<u32>>) -> Self {
        let read = value.into().read();
        let defect = (read.count() != 1.into()).then(|| {
            let first = format!("a value of {} elements", read.count().max());
            ErrorKind::ShapeMismatch { first, second: "exactly 1".into() }.into()
        });
        Self {
            defect,
            ..Self::new(Name::Fixed("set length"), smallvec![read], Body::SetLength(length.0))
        }
    }

    /// The device lengths that it sets, also within a loop's body.
    pub(crate) fn lengths_set(&self) -> &[Variable] {
        match &self.body {
            Body::SetLength(length) => std::slice::from_ref(length),
            Body::Loop(looped) => &looped.lengths_set,
            _ => &[],
        }
    }
}

impl Graph {
    /// Adds an [`Op::set_len`].
    ///
    /// ```
    /// use overlane::{Graph, ops};
    ///
    /// let mut graph = Graph::new();
    /// let (flags, count) = (graph.input::<u32>("flags", 4), graph.buffer::<u32>("count", 1));
    /// let found = graph.device_length("found", 4);
    /// let sevens = graph.output::<u8>("sevens", found);
    /// graph.add(ops::sum(flags, count))?;
    /// graph.set_len(found, count)?;
    /// graph.add(ops::fill(sevens, 7))?;
    ///
    /// let program = overlane::Executor::new()?.load(graph.plan()?).wait()?;
    /// let mut frame = program.frame().wait()?;
    /// frame[flags].copy_from_slice(&[1, 0, 0, 1]);
    /// let frame = program.run(frame).wait()?;
    /// assert_eq!((frame.len(found)?, &frame[sevens]), (2, &[7, 7][..]));
    /// # Ok::<(), overlane::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`add`](Self::add). [`ErrorKind::Invalid`] if the host sets this length, or another op
    /// does.
    #[track_caller]
    pub fn set_len(&mut self, length: Length, value: impl Into<View<u32>>) -> Result<NodeIndex> {
        let name = self.data.buffers.parameter(length.0.key).map(|it| format!("set {}", it.name));
        self.add(Op::set_len(length, value).named(name?))
    }

    /// Refuses a graph with an upload or a download whose length no op sets.
    pub(crate) fn ensure_lengths_are_set(&self) -> Result<()> {
        let first = self.awaiting_setter.values().flatten().min();
        first.map_or(Ok(()), |&copy| self.setters.check(&self.data.buffers, &self.dag()[copy]))
    }
}

#[derive(Clone, Copy)]
enum Setter {
    Op(u32),
    /// An op of a graph around this body.
    Outside,
    /// An op in the body of a finished loop.
    InLoop,
}

/// What sets each device length that has been set so far.
#[derive(Clone, Default)]
pub(super) struct Setters(HashMap<Variable, Setter>);

impl Setters {
    /// The same, as a loop's body sees them.
    pub fn for_body(&self) -> Self {
        let seen = |setter: Setter| match setter {
            Setter::Op(_) => Setter::Outside,
            other => other,
        };
        Self(self.0.iter().map(|(&length, &setter)| (length, seen(setter))).collect())
    }

    /// Refuses an op that follows a device length with no value, or sets one that it may not.
    pub fn check(&self, buffers: &Buffers, op: &Op) -> Result<()> {
        let refuse = |length: Variable, problem: &str| {
            let name = &buffers.parameter(length.key)?.name;
            Err(Error::invalid(format!("`{name}` {problem}")))
        };
        let follows = |length: Variable| match self.0.get(&length) {
            None => refuse(length, "has no value yet; add its `set_len` first"),
            Some(Setter::InLoop) => {
                refuse(length, "is set in a loop or a branch, and only that body can follow it")
            }
            Some(_) => Ok(()),
        };
        let sets = |&length: &Variable| {
            if !length.is_on_device {
                refuse(length, "is set by the host; declare it with `device_length`")
            } else if self.0.contains_key(&length) {
                refuse(length, "has been set already; declare another length")
            } else {
                buffers.parameter(length.key).map(drop)
            }
        };
        let checked = op.device_lengths().try_for_each(follows);
        checked.and(op.lengths_set().iter().try_for_each(sets)).map_err(|it| it.in_op(&op.label))
    }

    /// The op of this graph that sets a length.
    pub fn of(&self, length: Variable) -> Option<u32> {
        let Some(&Setter::Op(op)) = self.0.get(&length) else { return None };
        Some(op)
    }

    /// The ops of this graph that set the lengths which `op` follows.
    pub fn before(&self, op: &Op) -> impl Iterator<Item = u32> {
        let lengths = (!self.0.is_empty()).then(|| op.device_lengths());
        lengths.into_iter().flatten().filter_map(|length| self.of(length))
    }

    pub fn record(&mut self, node: u32, op: &Op) {
        let setter = if let Body::Loop(_) = op.body { Setter::InLoop } else { Setter::Op(node) };
        self.0.extend(op.lengths_set().iter().map(|&length| (length, setter)));
    }
}
