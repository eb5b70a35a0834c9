//! Turns ops into commands, with the addresses and values of one run.
//!
//! Every number that can differ between runs is found from its [`Source`]. A recording asks for
//! those sources along with the command, so that it can patch the same numbers on the device.

use std::sync::Arc;

use super::dispatch::Dispatch;
use super::functions::Functions;
use super::inputs::{Inputs, Source};
use super::resident::{LoadedRegion, Region, RegionArgs};
use super::status::Status;
use crate::backend::link::{Exchange, Link};
use crate::backend::{ABANDONED, CANCELLED, Command, Field, Part, SmallCopy, Turns};
use crate::base::byte_rect::ByteRect;
use crate::graph::{Access, Anchor, Body, Formula, Launch, Loop, Op, Operand, Storage, Variable};
use crate::kernel::{Value, Values};
use crate::plan::Planned;
use crate::plan::layout::Input;

/// Holds all that is needed to turn a dispatch into commands for one run.
#[derive(Clone, Copy)]
pub(super) struct Resolver<'a> {
    pub plan: &'a Planned,
    pub inputs: &'a Inputs,
    /// The address of each device's arena.
    pub arenas: &'a [u64],
    /// The address of the spill area.
    pub spill: u64,
    /// The address of the segment's own memory, if it is a checkpoint that has any.
    pub snapshot: u64,
    /// The instance's status words, if it has any.
    pub status: Option<Status>,
    /// Whether device lengths are read from the status words. If not, they are taken from `inputs`.
    pub reads_device: bool,
    /// Where block tasks write their timestamps, if the run is measured.
    pub stamps: Option<u64>,
    pub link: Option<&'a Arc<dyn Link>>,
    pub functions: &'a Functions,
    /// Empty until the instance can run resident kernels.
    pub regions: &'a [LoadedRegion],
    pub level: Level<'a>,
}

/// Whether a resolver is of a whole plan or of a loop's body.
#[derive(Clone, Copy)]
pub(super) enum Level<'a> {
    /// A whole plan, with the slots that it uses by buffer index, and its private loops by op. Both
    /// are sorted. Those loops stop when the run is dropped.
    Top { slots: &'a [usize], private_loops: &'a [u32] },
    /// A loop's body, which has the device and the requests to stop of the outermost loop.
    Body { device: usize, stops_on: u64, slots: &'a [Place] },
}

/// An address: one of a run's words, if any, plus a constant.
#[derive(Clone, Copy)]
pub(super) struct Place {
    word: Option<usize>,
    offset: u64,
}

/// Where the buffers of a loop's body are.
pub(super) struct BodyPlaces {
    arena: u64,
    slots: Vec<Place>,
}

/// Is told of each number in a command that has a varying source.
pub(super) type Note<'a> = &'a mut dyn FnMut(Field, &Source);

impl Place {
    fn plus(self, offset: u64) -> Self {
        Self { offset: self.offset + offset, ..self }
    }

    fn moved_by(self, offset: &Formula) -> Source {
        Source { word: self.word, formula: offset.add(&self.offset.into()) }
    }
}

/// How many commands an op has. It is the same in every run, and at least one.
pub(super) fn command_count(op: &Op) -> usize {
    match &op.body {
        Body::Raw(code, _) if code.failure.is_some() => 2,
        Body::Checkpoint => op.accesses.len() / 2,
        _ => op.launches().len(),
    }
    .max(1)
}

/// The source and the target of the op's command number `index`, if that is a copy.
pub(super) fn copy_ends(op: &Op, index: usize) -> Option<[&Access; 2]> {
    match (&op.body, &op.accesses[..]) {
        (Body::Copy, [from, to]) => Some([from, to]),
        (Body::Checkpoint, views @ [_, ..]) => {
            Some([&views[index], &views[views.len() / 2 + index]])
        }
        _ => None,
    }
}

impl<'a> Resolver<'a> {
    /// A resolver with no arenas, slots, spill area or status, for checks at load.
    pub fn without_instance(
        plan: &'a Planned,
        inputs: &'a Inputs,
        functions: &'a Functions,
    ) -> Self {
        Self {
            plan,
            inputs,
            arenas: &[],
            spill: 0,
            snapshot: 0,
            status: None,
            reads_device: false,
            stamps: None,
            link: None,
            functions,
            regions: &[],
            level: Level::Top { slots: &[], private_loops: &[] },
        }
    }

    pub fn device(&self, op: &Op) -> usize {
        match self.level {
            Level::Top { .. } => op.device(),
            Level::Body { device, .. } => device,
        }
    }

    /// The requests to stop that a loop obeys.
    pub fn stops_on(&self, dispatch: &Dispatch) -> u64 {
        match self.level {
            Level::Top { private_loops, .. }
                if private_loops.binary_search(&dispatch.ops[0]).is_ok() =>
            {
                CANCELLED | ABANDONED
            }
            Level::Top { .. } => CANCELLED,
            Level::Body { stops_on, .. } => stops_on,
        }
    }

    /// The dispatch's op, or the first of its copies.
    pub fn op(&self, dispatch: &Dispatch) -> &'a Op {
        self.plan.graph.op(dispatch.ops[0])
    }

    /// # Panics
    /// If the dispatch is not a loop.
    pub fn body_places(&self, dispatch: &Dispatch) -> BodyPlaces {
        let op = self.op(dispatch);
        let (Body::Loop(looped), [.., state]) = (&op.body, &op.accesses[..]) else {
            unreachable!("only a loop has a body")
        };
        BodyPlaces {
            arena: self.place(state).offset + Loop::ARENA_OFFSET,
            slots: looped.anchors.iter().map(|&anchor| self.anchored(op, anchor)).collect(),
        }
    }

    fn anchored(&self, op: &Op, Anchor { access, offset }: Anchor) -> Place {
        let place = self.place(&op.accesses[access]);
        Place { offset: place.offset - offset, ..place }
    }

    /// The resolver for a loop's body.
    pub fn body<'b>(&self, dispatch: &Dispatch, places: &'b BodyPlaces) -> Resolver<'b>
    where
        'a: 'b,
    {
        let (device, stops_on) = (self.device(self.op(dispatch)), self.stops_on(dispatch));
        Resolver {
            plan: &self.plan.bodies[&dispatch.ops[0]],
            arenas: std::slice::from_ref(&places.arena),
            stamps: None,
            level: Level::Body { device, stops_on, slots: &places.slots },
            ..*self
        }
    }

    /// The start of the arena, frame, spill area or lasting buffer that a buffer is in.
    fn base(&self, buffer: usize) -> Place {
        let info = &self.plan.graph.buffers.list[buffer];
        let (word, offset) = match (info.storage, self.level) {
            (Storage::Arena, _) => (None, self.arenas.get(info.device()).copied().unwrap_or(0)),
            (Storage::Spill, _) => (None, self.spill),
            (Storage::Snapshot, _) => (None, self.snapshot),
            (Storage::Frame, _) => (Some(self.inputs.frame_index()), 0),
            (_, Level::Top { slots, .. }) => {
                (slots.binary_search(&buffer).ok().map(|nth| self.inputs.slot_index(nth)), 0)
            }
            (_, Level::Body { slots, .. }) => return slots[buffer],
        };
        Place { word, offset }
    }

    /// Where an access's rectangle starts.
    fn place(&self, access: &Access) -> Place {
        let buffer = access.buffer();
        self.base(buffer).plus(self.plan.schedule.offsets[buffer] + access.rect.start)
    }

    /// The address of an access's first byte.
    pub fn address(&self, access: &Access) -> Source {
        self.place(access).moved_by(&access.offset())
    }

    /// This run's value of a length. A device length must have been set.
    pub fn length(&self, length: Variable) -> u64 {
        match self.status.filter(|_| length.is_on_device && self.reads_device) {
            Some(status) => status.length(length),
            None => self.inputs.words[length.key.index()],
        }
    }

    fn number(
        &self,
        note: Note<'_>,
        argument: usize,
        part: Part,
        source: impl Into<Source>,
    ) -> u64 {
        let source = source.into();
        if source.varies() {
            note(Field { argument, part }, &source);
        }
        source.with_lengths(self.inputs, &|length| self.length(length))
    }

    /// The bytes that an access names in this run.
    pub fn rect(&self, access: &Access) -> ByteRect {
        self.noted_rect(&mut |_, _| {}, 0, access)
    }

    fn noted_rect(&self, note: Note<'_>, argument: usize, access: &Access) -> ByteRect {
        let start = self.number(note, argument, Part::Start, self.address(access));
        if access.is_exact() {
            return ByteRect { start, ..access.rect };
        }
        let bytes = self.number(note, argument, Part::Bytes, access.row_bytes());
        let rows = self.number(note, argument, Part::Rows, access.rows());
        ByteRect { start, bytes, rows, pitch: access.rect.pitch }
    }

    /// A contiguous access as one row.
    fn line(&self, note: Note<'_>, argument: usize, access: &Access) -> ByteRect {
        let start = self.number(note, argument, Part::Start, self.address(access));
        ByteRect::line(start, self.number(note, argument, Part::Bytes, access.bytes()))
    }

    pub fn values(&self, op: &Op, operands: &[Operand]) -> Values {
        self.noted_values(&mut |_, _| {}, op, operands)
    }

    fn noted_values(&self, note: Note<'_>, op: &Op, operands: &[Operand]) -> Values {
        let value = |(argument, operand): (usize, &Operand)| match operand {
            Operand::Access(index) => {
                let access = &op.accesses[*index];
                Value::Memory(self.noted_rect(note, argument, access), access.mode, access.element)
            }
            Operand::Value(value) => value.clone(),
            Operand::Scalar(key, element) => {
                let source = Source { word: Some(key.index()), ..Source::default() };
                Value::from_bits(self.number(note, argument, Part::Number(0), source), element)
            }
            Operand::Count(count) => {
                Value::Count(self.number(note, argument, Part::Number(0), count.clone()))
            }
        };
        operands.iter().enumerate().map(value).collect()
    }

    /// Both sides get the rows of the one that has gaps, if either has.
    fn copy(&self, note: Note<'_>, ends: [&Access; 2]) -> Command {
        let pitched = ends.into_iter().find(|end| !end.is_contiguous());
        let (rows, bytes) =
            pitched.map_or((1.into(), ends[1].bytes()), |it| (it.rows(), it.row_bytes()));
        let [from, to] = [0, 1].map(|side| {
            let (start, end) =
                (self.number(note, side, Part::Start, self.address(ends[side])), ends[side]);
            let pitch = match pitched {
                None => 0,
                Some(_) if end.is_contiguous() => {
                    self.number(note, side, Part::Pitch, bytes.clone())
                }
                Some(_) => end.rect.pitch,
            };
            (start, pitch)
        });
        let (rows, bytes) =
            (self.number(note, 1, Part::Rows, rows), self.number(note, 1, Part::Bytes, bytes));
        let [from, to] = [from, to].map(|(start, pitch)| ByteRect { start, bytes, rows, pitch });
        Command::Copy { from, to }
    }

    fn merged_copies(&self, note: Note<'_>, ops: &[u32]) -> Command {
        let copy = |(nth, &op): (usize, &u32)| {
            let ends = &self.plan.graph.op(op).accesses;
            let from = self.number(note, 2 * nth, Part::Start, self.address(&ends[0]));
            let to = self.line(note, 2 * nth + 1, &ends[1]);
            SmallCopy { from, to: to.start, bytes: to.bytes }
        };
        Command::Copies(ops.iter().enumerate().map(copy).collect())
    }

    fn launch(&self, note: Note<'_>, op: &Op, launch: &Launch) -> Command {
        let mut geometry = launch.geometry;
        for (axis, blocks) in launch.blocks.iter().flat_map(|blocks| blocks.iter().enumerate()) {
            note(Field { argument: 0, part: Part::Blocks(axis) }, &blocks.clone().into());
            geometry.blocks[axis] = blocks.at(&|length| self.length(length)) as u32;
        }
        Command::Launch {
            kernel: launch.kernel.clone(),
            function: self.functions.get(self.device(op), &launch.kernel),
            geometry,
            values: self.noted_values(note, op, &launch.operands),
            packing: launch.packing.clone(),
        }
    }

    fn resident_launch(&self, note: Note<'_>, region: Region, tag: u32) -> Command {
        let arena = Place { word: None, offset: self.arenas[0] };
        let args = RegionArgs {
            arena: arena.offset,
            status: self.status_address(),
            tag,
            stamps: self.stamps.map(|stamps| stamps + 16 * region.first_task as u64),
            stall_limit: self.plan.options.stall_limit,
        };
        self.regions[region.number].command(args, |input, offset| {
            let source = match input {
                Input::Address(slot, moved) => {
                    slot.map_or(arena, |slot| self.base(slot)).moved_by(moved)
                }
                Input::Scalar(key) => Source { word: Some(key.index()), ..Source::default() },
                Input::Count(count) => count.clone().into(),
            };
            self.number(note, 0, Part::Number(offset), source)
        })
    }

    fn turns(&self, note: Note<'_>, dispatch: &Dispatch, looped: &Loop, state: &Access) -> Turns {
        let (op, is_top) = (self.op(dispatch), matches!(self.level, Level::Top { .. }));
        let flag = looped.flag.map(|flag| {
            let place = self.anchored(op, looped.anchors[flag.slot]).plus(flag.offset);
            self.number(note, 0, Part::Flag, place.moved_by(&0.into()))
        });
        let max = match op.is_sending_loop() {
            true => Source { word: Some(self.inputs.batch_index()), ..Source::default() },
            false => looped.turns.clone().into(),
        };
        let number = self.plan.loop_number(dispatch.ops[0]).filter(|_| is_top);
        Turns {
            flag,
            state: self.place(state).offset,
            max: self.number(note, 0, Part::MaxTurns, max),
            status: self.status_address(),
            stops_on: self.stops_on(dispatch),
            can_fail: dispatch.can_fail,
            count: self.status.zip(number).map(|(status, number)| status.turns_address(number)),
        }
    }

    pub fn status_address(&self) -> u64 {
        self.status.map_or(0, |status| status.address)
    }

    /// The dispatch's command number `index`, of [`command_count`]. They run in order. An op that
    /// sets a length has none.
    pub fn command(&self, dispatch: &Dispatch, index: usize) -> Command {
        self.noted_command(&mut |_, _| {}, dispatch, index)
    }

    pub fn noted_command(&self, note: Note<'_>, dispatch: &Dispatch, index: usize) -> Command {
        if let Some(region) = dispatch.region {
            return self.resident_launch(note, region, dispatch.tag());
        } else if dispatch.ops.len() > 1 {
            return self.merged_copies(note, &dispatch.ops);
        }
        let op = self.op(dispatch);
        if let Some(ends) = copy_ends(op, index).filter(|[_, to]| !to.rect.is_empty()) {
            return self.copy(note, ends);
        }
        match (&op.body, &op.accesses[..]) {
            (&Body::Fill(pattern), [to]) if !to.rect.is_empty() => {
                Command::Fill { to: self.line(note, 0, to), pattern, unit: to.element.size.min(4) }
            }
            (Body::Launch { launches, .. }, _) => self.launch(note, op, &launches[index]),
            (Body::Raw(..), [.., workspace]) if index == 1 => Command::Report {
                from: self.place(workspace).offset,
                to: self.status_address(),
                tag: dispatch.tag(),
            },
            (Body::Raw(code, operands), _) => {
                let mut values = self.noted_values(note, op, operands);
                if code.workspace > 0 {
                    values.extend(self.values(op, &[Operand::Access(op.accesses.len() - 1)]));
                }
                Command::Raw { code: code.clone(), values }
            }
            (&Body::Collective(collective), all @ [first, ..]) if !first.rect.is_empty() => {
                let (from, to) =
                    (self.line(note, 0, first), self.line(note, 1, &all[all.len() - 1]));
                let exchange = Exchange { collective, from, to, element_bytes: first.element.size };
                self.link
                    .map_or(Command::Nothing, |link| Command::Collective(link.clone(), exchange))
            }
            (Body::Loop(looped), [.., state]) => {
                Command::Loop(self.turns(note, dispatch, looped, state))
            }
            _ => Command::Nothing,
        }
    }
}
