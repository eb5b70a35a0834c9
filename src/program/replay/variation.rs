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
    /// A contiguous copy whose size the host sets: a kernel in the runs where it is small, and on an
    /// engine in the others. Each kind of run has its own recording.
    BySize,
    /// A captured call, a collective, a large 2-D copy or a memset. Nothing can change it, so each
    /// set of its numbers needs a recording of its own.
    Frozen,
}

/// One command, with the sources of its numbers that can vary.
pub(super) struct Traced {
    pub command: Command,
    pub sources: SmallVec<[(Field, Source); 2]>,
    /// Those of a kernel that no updater can change: of its tensor maps, and of a cooperative grid.
    frozen: Vec<Source>,
    handling: Handling,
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
            (&resolver.plan.graph, resolver.op(dispatch), SmallVec::<[_; 2]>::new());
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
                // A recorded copy node gets a copy engine, which has two thirds of the memory's speed.
                let is_aligned = all(&|end| {
                    end.rect.start % 16 == 0 && (end.rect.rows <= 1 || end.rect.pitch % 16 == 0)
                });
                let is_faster = stays_on_device && is_aligned && !is_small;
                let suits = is_small || (stays_on_device && !all(&Access::is_exact));
                let needs = ends.into_iter().any(Access::follows_device);
                if all(&|end| is_near(resolver.plan, op, end))
                    && (needs || is_faster || (has_kernels && suits))
                {
                    Handling::Kernel { pieces: ends.map(pieces).into_iter().max() }
                } else if all(&Access::is_contiguous) {
                    let may_be_small = ends[1].bytes().min() <= MAX_BYTES_BY_KERNEL;
                    let may_be_kernel = has_kernels && all(&|end| is_near(resolver.plan, op, end));
                    if may_be_kernel && may_be_small { Handling::BySize } else { Handling::Engine }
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
        let mut frozen = Vec::new();
        if let Command::Launch { geometry, packing, .. } = &command {
            sources.retain(|(field, source)| {
                let is_frozen = match field.part {
                    Part::Blocks(_) => geometry.is_cooperative,
                    _ => packing.as_ref().is_some_and(|it| it.is_tensor_map(field.argument)),
                };
                frozen.extend(is_frozen.then(|| source.clone()));
                !is_frozen
            });
        }
        Self { command, sources, frozen, handling }
    }

    /// Its handling in a recording for the run that it was traced for.
    pub fn handling_now(&self) -> Handling {
        match (self.handling, &self.command) {
            (Handling::BySize, Command::Copy { to, .. }) if to.bytes <= MAX_BYTES_BY_KERNEL => {
                Handling::Kernel { pieces: Some(MAX_BYTES_BY_KERNEL / 16) }
            }
            (Handling::BySize, _) => Handling::Engine,
            (handling, _) => handling,
        }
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
    /// The numbers that a recording cannot follow. For an engine copy, that is whether it is empty,
    /// or small enough for a kernel.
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
            let is_patched = op.launches().first().is_some_and(|it| !it.has_frozen_numbers());
            for index in (0..resolve::command_count(op)).filter(|_| !is_patched) {
                let Traced { sources, frozen, handling, .. } =
                    Traced::new(resolver, dispatch, index, has_kernels);
                self.frozen.extend(frozen);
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
                        (Handling::BySize, Part::Bytes) => {
                            let one_if_small =
                                source.formula.add(&1.into()).div_ceil(MAX_BYTES_BY_KERNEL + 1);
                            self.frozen.insert(one_if_small.minimum(&2.into()).into())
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
