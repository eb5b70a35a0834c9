//! How each command of a segment can follow a run's inputs once it is a node of a CUDA Graph.

use std::collections::BTreeSet;

use indexmap::IndexSet;
use smallvec::SmallVec;

use super::Key;
use crate::backend::{Command, Field, MAX_BYTES_BY_KERNEL, Part};
use crate::base::device::Space;
use crate::graph::{Access, Body};
use crate::program::dispatch::{Dispatch, is_near};
use crate::program::inputs::{Inputs, Source};
use crate::program::resolve::{self, Resolver};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Handling {
    /// A kernel, which the device patches. For a copy or a fill, this has the most pieces of 16 bytes
    /// in any run.
    Kernel { pieces: Option<u64> },
    /// A contiguous copy on a copy engine, which the host changes. It cannot be switched off.
    Engine,
    /// A captured call, a collective, a large 2-D copy or a memset. Nothing can change it, so each
    /// set of its numbers needs a recording of its own.
    Frozen,
}

/// One command, with the sources of its numbers that can vary.
pub(super) struct Traced {
    pub command: Command,
    pub sources: SmallVec<[(Field, Source); 2]>,
    pub handling: Handling,
}

fn pieces(access: &Access) -> u64 {
    let largest = if access.is_contiguous() { access.largest().flat() } else { access.largest() };
    largest.rows * largest.bytes.div_ceil(16)
}

impl Traced {
    /// `has_kernels` says that the recording has some anyway, and so gains from having nothing else.
    pub fn new(
        resolver: Resolver<'_>,
        dispatch: &Dispatch,
        index: usize,
        has_kernels: bool,
    ) -> Self {
        let (graph, op, mut sources) =
            (&resolver.plan.graph, resolver.op(dispatch), SmallVec::new());
        let note = &mut |field, source: &Source| sources.push((field, source.clone()));
        let command = resolver.noted_command(note, dispatch, index);
        let handling = match (&command, resolve::copy_ends(op, index)) {
            (Command::Copies(_), _) => {
                let each = dispatch.ops.iter().map(|&op| pieces(&graph.op(op).accesses[1]));
                Handling::Kernel { pieces: each.max() }
            }
            (Command::Copy { .. }, Some(ends)) => {
                let all = |holds: &dyn Fn(&Access) -> bool| ends.into_iter().all(holds);
                let is_small = all(&|end| end.largest().total() <= MAX_BYTES_BY_KERNEL);
                let stays_on_device =
                    all(&|end| graph.buffers.list[end.buffer()].space() == Space::Device);
                let suits = is_small || (stays_on_device && !all(&Access::is_exact));
                let needs = ends.into_iter().any(Access::follows_device);
                if all(&|end| is_near(resolver.plan, op, end)) && (needs || (has_kernels && suits))
                {
                    Handling::Kernel { pieces: ends.map(pieces).into_iter().max() }
                } else if all(&Access::is_contiguous) {
                    Handling::Engine
                } else {
                    Handling::Frozen
                }
            }
            (Command::Fill { .. }, _) if !sources.is_empty() => {
                Handling::Kernel { pieces: Some(pieces(&op.accesses[0])) }
            }
            (Command::Fill { .. } | Command::Raw { .. } | Command::Collective(..), _) => {
                Handling::Frozen
            }
            _ => Handling::Kernel { pieces: None },
        };
        Self { command, sources, handling }
    }

    /// The source of a field, which is `fixed` if it does not vary.
    pub fn source(&self, argument: usize, part: Part, fixed: u64) -> Source {
        let found = self.sources.iter().find(|it| it.0 == Field { argument, part });
        found.map_or(fixed.into(), |it| it.1.clone())
    }
}

/// What tells a segment's recordings apart, and what they depend on besides.
#[derive(Default)]
pub(in crate::program) struct Variation {
    /// The numbers that a recording cannot follow. For an engine copy, that is whether it is empty.
    frozen: IndexSet<Source>,
    /// The words whose memory is named by nodes that are not kernels. The driver ties such a node to
    /// the allocation.
    pub(super) bound_words: BTreeSet<usize>,
}

impl Variation {
    pub fn new(resolver: Resolver<'_>, dispatches: &[Dispatch], has_kernels: bool) -> Self {
        let mut variation = Self::default();
        variation.add(resolver, dispatches, has_kernels);
        variation
    }

    fn add(&mut self, resolver: Resolver<'_>, dispatches: &[Dispatch], has_kernels: bool) {
        for dispatch in dispatches.iter().filter(|it| it.region.is_none()) {
            let op = resolver.op(dispatch);
            if let Body::Loop(_) = op.body {
                let places = resolver.body_places(dispatch);
                self.add(resolver.body(dispatch, &places), &dispatch.body, has_kernels);
            }
            for index in (0..resolve::command_count(op)).filter(|_| op.launches().is_empty()) {
                let Traced { sources, handling, .. } =
                    Traced::new(resolver, dispatch, index, has_kernels);
                for (Field { part, .. }, source) in sources {
                    if part == Part::Start && !matches!(handling, Handling::Kernel { .. }) {
                        self.bound_words.extend(source.word);
                    }
                    match (handling, part) {
                        (Handling::Frozen, Part::Start) => self.frozen.insert(Source {
                            formula: source.formula.without_constant(),
                            ..source
                        }),
                        (Handling::Frozen, _) => self.frozen.insert(source),
                        (Handling::Engine, Part::Bytes) => {
                            self.frozen.insert(source.formula.minimum(&1.into()).into())
                        }
                        _ => false,
                    };
                }
            }
        }
    }

    /// `lent` is the address of the run's arena, if its instance has none. Recordings bake that in.
    pub fn key(&self, inputs: &Inputs, lent: Option<&u64>) -> Key {
        self.frozen.iter().map(|source| source.at(inputs)).chain(lent.copied()).collect()
    }
}
