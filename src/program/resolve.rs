//! Turns ops into commands, with the addresses and values of one run.

use std::sync::Arc;

use smallvec::SmallVec;

use super::dispatch::{Dispatch, suits_kernel};
use super::functions::Functions;
use super::resident::{LoadedRegion, RegionArgs};
use super::status::Status;
use crate::backend::link::{Exchange, Link};
use crate::backend::{ABANDONED, CANCELLED, Command, SmallCopy, Turns};
use crate::base::byte_rect::ByteRect;
use crate::graph::{Access, Anchor, Body, Loop, Op, Operand, Storage, body_parameters};
use crate::kernel::{Value, Values};
use crate::plan::Planned;
use crate::plan::layout::Input;

/// What can differ between two runs of one instance.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Inputs {
    /// The frame's address.
    pub frame: u64,
    /// For a loop's body, the address of its arena.
    pub body_arena: u64,
    /// The bits of each scalar and length.
    pub parameters: SmallVec<[u64; 4]>,
    /// The slots in use, sorted by buffer index.
    pub slots: SmallVec<[SlotAddress; 2]>,
}

/// Where the memory that is bound to a slot starts.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct SlotAddress {
    /// The slot's index among the graph's buffers.
    pub buffer: usize,
    pub address: u64,
}

/// Holds all that is needed to turn a dispatch into commands for one run.
#[derive(Clone, Copy)]
pub(super) struct Resolver<'a> {
    pub plan: &'a Planned,
    pub inputs: &'a Inputs,
    /// The address of each device's arena.
    pub arenas: &'a [u64],
    /// The address of the spill area.
    pub spill: u64,
    /// The address of the instance's status words, or 0 if there are none.
    pub status: u64,
    /// Where block tasks write their timestamps, if the run is measured.
    pub stamps: Option<u64>,
    pub link: Option<&'a Arc<dyn Link>>,
    pub functions: &'a Functions,
    pub level: Level<'a>,
}

/// Whether a resolver is of a whole plan or of a loop's body.
#[derive(Clone, Copy)]
pub(super) enum Level<'a> {
    /// A whole plan. Its private loops, sorted by op, stop when the run is dropped.
    Top { private_loops: &'a [u32] },
    /// A loop's body, which has the device and the requests to stop of the outermost loop.
    Body { device: usize, stops_on: u64 },
}

/// Whether the dispatch's commands depend on [`Inputs`].
pub(super) fn varies(plan: &Planned, dispatch: &Dispatch) -> bool {
    let is_outside = |access: &Access| {
        !matches!(plan.graph.buffers.list[access.buffer()].storage, Storage::Arena | Storage::Spill)
    };
    let mut ops = dispatch.ops.iter().map(|&op| plan.graph.op(op));
    ops.any(|op| {
        op.accesses.iter().any(is_outside)
            || (!plan.graph.buffers.parameters.is_empty() && op.parameters().next().is_some())
    })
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

impl<'a> Resolver<'a> {
    /// A resolver with no arenas, spill area or status: for checks at load, and as the start of one
    /// for a loop's body.
    pub fn without_instance(
        plan: &'a Planned,
        inputs: &'a Inputs,
        functions: &'a Functions,
    ) -> Self {
        let level = Level::Top { private_loops: &[] };
        Self {
            plan,
            inputs,
            arenas: &[],
            spill: 0,
            status: 0,
            stamps: None,
            link: None,
            functions,
            level,
        }
    }

    pub fn device(&self, op: &Op) -> usize {
        match self.level {
            Level::Top { .. } => op.device(),
            Level::Body { device, .. } => device,
        }
    }

    /// The requests to stop that a loop obeys.
    fn stops_on(&self, dispatch: &Dispatch) -> u64 {
        match self.level {
            Level::Top { private_loops }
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

    /// The inputs of a loop's body: the addresses of its slots, and its parameters.
    pub fn body_inputs(&self, dispatch: &Dispatch) -> Inputs {
        let op = self.op(dispatch);
        let Body::Loop(looped, operands) = &op.body else { return Inputs::default() };
        let slots = looped.anchors.iter().map(|&anchor| self.anchored(op, anchor)).enumerate();
        Inputs {
            frame: 0,
            body_arena: op.accesses.last().map_or(0, |state| self.rect(state).start)
                + Loop::ARENA_OFFSET,
            parameters: body_parameters(operands, &self.inputs.parameters).collect(),
            slots: slots.map(|(buffer, address)| SlotAddress { buffer, address }).collect(),
        }
    }

    fn anchored(&self, op: &Op, Anchor { access, offset }: Anchor) -> u64 {
        self.rect(&op.accesses[access]).start - offset
    }

    /// The resolver for a loop's body.
    ///
    /// # Panics
    /// If the dispatch is not a loop.
    pub fn body<'b>(&self, dispatch: &Dispatch, inputs: &'b Inputs) -> Resolver<'b>
    where
        'a: 'b,
    {
        Resolver {
            arenas: std::slice::from_ref(&inputs.body_arena),
            status: self.status,
            level: Level::Body {
                device: self.device(self.op(dispatch)),
                stops_on: self.stops_on(dispatch),
            },
            ..Resolver::without_instance(
                &self.plan.bodies[&dispatch.ops[0]],
                inputs,
                self.functions,
            )
        }
    }

    /// The address of the arena, frame, spill area or lasting buffer that a buffer is in.
    pub fn base(&self, buffer: usize) -> u64 {
        let slots = &self.inputs.slots;
        let info = &self.plan.graph.buffers.list[buffer];
        match info.storage {
            Storage::Arena => self.arenas.get(info.device()).copied().unwrap_or(0),
            Storage::Spill => self.spill,
            Storage::Frame => self.inputs.frame,
            Storage::Slot | Storage::HostSlot => slots
                .binary_search_by_key(&buffer, |slot| slot.buffer)
                .map_or(0, |at| slots[at].address),
        }
    }

    /// The bytes that an access names in this run.
    pub fn rect(&self, access: &Access) -> ByteRect {
        let buffer = access.buffer();
        let start = self.base(buffer) + self.plan.schedule.offsets[buffer] + access.rect.start;
        ByteRect { start, ..access.region_at(&self.inputs.parameters) }
    }

    pub fn values(&self, op: &Op, operands: &[Operand]) -> Values {
        let parameters = &self.inputs.parameters;
        let value = |operand: &Operand| match operand {
            Operand::Access(index) => {
                let access = &op.accesses[*index];
                Value::Memory(self.rect(access), access.mode, access.element)
            }
            Operand::Value(value) => value.clone(),
            Operand::Scalar(key) => Value::from_bits(
                parameters[key.index()],
                self.plan.graph.buffers.parameters[key.index()].element,
            ),
            Operand::Count(count) => Value::Count(count.at(parameters)),
        };
        operands.iter().map(value).collect()
    }

    fn resident_launch(&self, region: &LoadedRegion, tag: u32) -> Command {
        let args = RegionArgs {
            arena: self.arenas[0],
            status: self.status,
            tag,
            stamps: self.stamps,
            stall_limit: self.plan.options.stall_limit,
        };
        region.command(args, |input| match input {
            Input::Arena => self.arenas[0],
            Input::Slot(buffer) => self.base(buffer),
            Input::Scalar(key) => self.inputs.parameters[key.index()],
            Input::Count(count) => count.at(&self.inputs.parameters),
        })
    }

    /// The dispatch's command number `index`, of [`command_count`]. They run in order.
    pub fn command(&self, dispatch: &Dispatch, index: usize) -> Command {
        if let Some(region) = &dispatch.region {
            return self.resident_launch(region, dispatch.tag());
        }
        if dispatch.ops.len() > 1 {
            let copy = |&op: &u32| {
                let [from, to] = [0, 1].map(|end| self.rect(&self.plan.graph.op(op).accesses[end]));
                SmallCopy { from: from.start, to: to.start, bytes: to.total() }
            };
            return Command::Copies(dispatch.ops.iter().map(copy).collect());
        }
        let op = self.op(dispatch);
        let copy = |from: &Access, to: &Access| match to.extent().max {
            0 => Command::Nothing,
            _ => Command::copy(
                self.rect(from),
                self.rect(to),
                suits_kernel(self.plan, op, [from, to]),
            ),
        };
        match (&op.body, &op.accesses[..]) {
            (Body::Copy, [from, to]) => copy(from, to),
            (Body::Checkpoint, views @ [_, ..]) => {
                copy(&views[index], &views[views.len() / 2 + index])
            }
            (&Body::Fill(pattern), [to]) if !to.rect.is_empty() => {
                Command::Fill { to: self.rect(to).flat(), pattern, unit: to.element.size.min(4) }
            }
            (Body::Launch { launches, .. }, _) => {
                let launch = &launches[index];
                let geometry = launch.grid.geometry(|items| items.at(&self.inputs.parameters));
                Command::Launch {
                    kernel: launch.kernel.clone(),
                    function: self.functions.get(self.device(op), &launch.kernel),
                    geometry,
                    values: self.values(op, &launch.operands),
                }
            }
            (Body::Raw(..), [.., workspace]) if index == 1 => Command::Report {
                from: self.rect(workspace).start,
                to: self.status,
                tag: dispatch.tag(),
            },
            (Body::Raw(code, operands), _) => {
                let mut values = self.values(op, operands);
                if code.workspace > 0 {
                    values.extend(self.values(op, &[Operand::Access(op.accesses.len() - 1)]));
                }
                Command::Raw { code: code.clone(), values }
            }
            (&Body::Collective(collective), all @ [first, ..]) if !first.rect.is_empty() => {
                let [from, to] =
                    [first, &all[all.len() - 1]].map(|access| self.rect(access).flat());
                let exchange = Exchange { collective, from, to, element_bytes: first.element.size };
                self.link
                    .map_or(Command::Nothing, |link| Command::Collective(link.clone(), exchange))
            }
            (Body::Loop(looped, _), [.., state]) => Command::Loop(Turns {
                flag: looped
                    .flag
                    .map(|flag| self.anchored(op, looped.anchors[flag.slot]) + flag.offset),
                state: self.rect(state).start,
                max: looped.max_turns,
                status: self.status,
                stops_on: self.stops_on(dispatch),
                can_fail: dispatch.can_fail,
                count: (self.plan.loop_number(dispatch.ops[0]))
                    .filter(|_| matches!(self.level, Level::Top { .. }))
                    .map(|number| Status::turns_address(self.status, number)),
            }),
            _ => Command::Nothing,
        }
    }
}
