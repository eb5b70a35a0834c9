//! Turns expressions into an op: flattens them to a program, checks their views, and finds its kernels.

use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use indexmap::IndexSet;
use smallvec::SmallVec;

use super::item::Type;
use super::layout::{self, THREADS};
use super::node::{Fold, Indexing, Inner, Kind, MAX_STEPS, Node, Position};
use super::program::{Action, Pattern, Program, Step, Store, ViewKind};
use super::shape::Shape;
use super::{cpu, cuda};
use crate::base::error::{Error, ErrorKind, Name, Result};
use crate::base::lock::Mutex;
use crate::graph::{Access, Body, Extent, Formula, Grid, Launch, Op, Operand};
use crate::kernel::{HostCode, Kernel, Mode, Module, TaskCode};

/// Past this many programs the cache starts anew, so that kernels which nothing uses can be unloaded.
const MAX_CACHED: usize = 4096;

/// Which of a program's two scopes a step is in.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Level {
    Each = 0,
    After = 1,
}

#[derive(Default)]
pub(super) struct Builder {
    pub program: Program,
    accesses: SmallVec<[Access; 2]>,
    /// The access of each view.
    views: SmallVec<[usize; 4]>,
    numbers: SmallVec<[Operand; 4]>,
    /// By level. Equal steps are made once.
    steps: [IndexSet<Step, foldhash::fast::FixedState>; 2],
    /// The step of each node that has several owners.
    shared: HashMap<(*const Inner, Level), u16>,
}

fn limit_steps(count: usize) -> Result<()> {
    ErrorKind::limit("the number of operations in an expression", count as u128, MAX_STEPS as u64)
        .map(drop)
}

impl Builder {
    /// A view that is both read and written becomes one `update`.
    pub fn view(&mut self, access: &Access, of: Type, indexing: Indexing) -> u16 {
        let kind =
            ViewKind { of, parts: (access.element.size as usize / of.info().size) as u8, indexing };
        let is_same = |(&at, other): (&usize, &ViewKind)| {
            let known = &self.accesses[at];
            *other == kind
                && known.names_same_bytes(access)
                && access.error.is_none()
                && !(known.mode.writes() && access.mode.writes())
        };
        if let Some(view) = self.views.iter().zip(&self.program.views).position(is_same) {
            let known = &mut self.accesses[self.views[view]];
            known.mode = if known.mode == access.mode { known.mode } else { Mode::Update };
            return view as u16;
        }
        self.views.push(self.accesses.len());
        self.accesses.push(access.clone());
        self.program.views.push(kind);
        self.views.len() as u16 - 1
    }

    pub fn number(&mut self, of: Type, operand: Operand) -> u16 {
        self.numbers.push(operand);
        self.program.numbers.push(of);
        self.numbers.len() as u16 - 1
    }

    /// Adds a node and all that it takes. Nodes must outlive the builder's last call of this.
    pub fn step(&mut self, node: &Node, level: Level) -> Result<u16> {
        let (key, is_shared) = ((Arc::as_ptr(&node.0), level), Arc::strong_count(&node.0) > 1);
        if let Some(&step) = is_shared.then(|| self.shared.get(&key)).flatten() {
            return Ok(step);
        }
        let Inner { of, kind, inputs, .. } = &*node.0;
        let action = match (kind, level) {
            (Kind::TooDeep, _) => return limit_steps(MAX_STEPS + 1).map(|()| 0),
            (Kind::Number(operand), _) => Action::Number(self.number(*of, operand.clone())),
            (
                Kind::Load(_, Indexing::Row | Indexing::Column, _)
                | Kind::Position(Position::Row | Position::Column),
                Level::After,
            ) => {
                return Err(Error::invalid(
                    "the results of a reduction have no rows or columns; assign them first",
                ));
            }
            (&Kind::Load(ref access, indexing, part), _) => {
                let is_line = (indexing, level) == (Indexing::Element, Level::After);
                Action::Load {
                    view: self.view(access, *of, if is_line { Indexing::Line } else { indexing }),
                    part,
                }
            }
            (&Kind::Position(position), _) => Action::Position(position),
            (&Kind::Apply(operation), _) => {
                let mut steps = [0; 3];
                for (step, input) in steps.iter_mut().zip(inputs) {
                    *step = self.step(input, level)?;
                }
                Action::Apply(operation, steps, inputs.len() as u8)
            }
            (Kind::Fold(..), Level::Each) => {
                return Err(Error::invalid(
                    "a reduction is within another, or within a scan; assign it first",
                ));
            }
            (&Kind::Fold(fold, axis), Level::After) => {
                if matches!(self.program.pattern, Pattern::Reduce(other) if other != axis) {
                    return Err(Error::invalid(
                        "the reductions of one op must be along the same axis",
                    ));
                }
                let input = self.step(&inputs[0], Level::Each)?;
                self.program.pattern = Pattern::Reduce(axis);
                self.program.folds.push((fold, input));
                Action::Total(self.program.folds.len() as u16 - 1)
            }
        };
        let step = self.steps[level as usize].insert_full(Step { of: *of, action }).0 as u16;
        limit_steps(
            self.steps[0].len() + self.steps[1].len() + self.views.len().saturating_sub(MAX_STEPS),
        )?;
        self.shared.extend(is_shared.then_some((key, step)));
        Ok(step)
    }

    /// `parts` has a node for each part of the target's elements.
    pub fn store(
        &mut self,
        target: &Access,
        indexing: Indexing,
        parts: &[Node],
        level: Level,
    ) -> Result<Store> {
        let steps = parts.iter().map(|part| self.step(part, level)).collect::<Result<_>>()?;
        Ok(Store { view: self.view(target, parts[0].0.of, indexing), steps })
    }

    pub fn shape(&self) -> Result<Shape> {
        let indexings = self.program.views.iter().map(|view| view.indexing);
        let views = self.views.iter().map(|&at| &self.accesses[at]).zip(indexings);
        let axis = if let Pattern::Reduce(axis) = self.program.pattern { Some(axis) } else { None };
        let is_2d =
            |step: &Step| matches!(step.action, Action::Position(Position::Row | Position::Column));
        Shape::of(views, axis, self.steps[0].iter().any(is_2d))
    }

    /// The op, with the first mistake as its defect. `built` says how the calls before this went.
    #[track_caller]
    pub fn op(mut self, name: &'static str, built: Result<()>) -> Op {
        let (body, defect) = match built.and_then(|()| self.body()) {
            Ok(body) => (body, None),
            Err(error) => (Body::Barrier, Some(error)),
        };
        Op { defect, ..Op::new(Name::Fixed(name), self.accesses, body) }
    }

    fn body(&mut self) -> Result<Body> {
        let (shape, mut program) = (self.shape()?, std::mem::take(&mut self.program));
        if let Pattern::Reduce(axis) = program.pattern
            && program.folds.iter().any(|it| matches!(it.0, Fold::ArgMin | Fold::ArgMax))
        {
            let along = shape.max_count() / shape.lines(axis).max().max(1);
            ErrorKind::limit(
                "the number of elements to find a position among",
                along.into(),
                u32::MAX.into(),
            )?;
        }
        [program.each.steps, program.after.steps] =
            std::mem::take(&mut self.steps).map(Vec::from_iter);
        program.has_rows = shape.rows.is_some();
        let launches;
        (program.layout, launches) = layout::choose(&program, &shape);
        let is_split = program.layout.second_team.is_some();

        let mut operands = Vec::with_capacity(4 + 2 * self.views.len() + self.numbers.len());
        let parts = is_split.then(|| launches.parts.into());
        operands.extend(
            [shape.rows, Some(shape.columns.clone()), parts]
                .into_iter()
                .flatten()
                .map(Operand::Count),
        );
        for (&at, &kind) in self.views.iter().zip(&program.views) {
            let access = &self.accesses[at];
            let pitch = || match access.is_contiguous() {
                true => shape.columns.clone(),
                false => (access.rect.pitch / access.element.size).into(),
            };
            operands.push(Operand::Access(at));
            operands.extend(program.has_pitch(kind).then(|| Operand::Count(pitch())));
        }
        operands.extend(self.numbers.drain(..));
        operands.extend(is_split.then_some(Operand::Access(self.accesses.len())));

        let launch = |kernel, blocks: Formula, operands| {
            Launch::new(kernel, Grid::new(Extent::from(blocks), THREADS as usize), operands)
        };
        Ok(match kernels(program) {
            (only, None) => Body::Launch {
                launches: Box::new([launch(only, launches.blocks, operands)]),
                scratch: 0,
            },
            (first, Some(second)) => Body::Launch {
                launches: Box::new([
                    launch(first, launches.blocks, operands.clone()),
                    launch(second, launches.second_blocks.into(), operands),
                ]),
                scratch: launches.workspace,
            },
        })
    }
}

type Kernels = (Kernel, Option<Kernel>);

fn kernels(program: Program) -> Kernels {
    static CACHE: LazyLock<Mutex<HashMap<Arc<Program>, Kernels>>> = LazyLock::new(Mutex::default);
    if let Some(known) = CACHE.lock().get(&program) {
        return known.clone();
    }
    let (source, program) = (cuda::source(&program), Arc::new(program));
    let is_task = matches!(program.pattern, Pattern::Map | Pattern::Reduce(_));
    let task = (is_task && program.layout.second_team.is_none()).then(|| {
        Arc::new(TaskCode::built_in(cuda::FIRST, source.replace("__global__", "__device__")))
    });
    let (module, interpreted) = (Module::cuda(source), program.clone());
    let twin = HostCode::on_values(move |values| {
        // SAFETY: `body` has laid the values out for this program, and a twin is lent their memory.
        unsafe { cpu::run(&interpreted, values) };
        Ok(())
    });
    let first =
        task.into_iter().fold(module.kernel(cuda::FIRST).with_host_code(twin), Kernel::with_task);
    // The first twin does all the work.
    let second = program
        .layout
        .second_team
        .map(|_| module.kernel(cuda::SECOND).with_host_code(HostCode::on_values(|_| Ok(()))));
    let mut cache = CACHE.lock();
    if cache.len() >= MAX_CACHED {
        cache.clear();
    }
    cache.entry(program).or_insert((first.built_in(), second.map(Kernel::built_in))).clone()
}
