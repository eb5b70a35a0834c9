//! How a recording changes its own nodes on the device.
//!
//! A recording has an array of values. The host gives those that it knows at each launch. An
//! *updater* is a node that computes more of them, and then patches values into later nodes.

use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Command;
use crate::base::byte_rect::ByteRect;
use crate::kernel::Value;

/// A number in a command that can differ between runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Field {
    /// Which argument of a launch. The source of a copy is 0 and its target 1, and merged copies
    /// count on from there.
    pub argument: usize,
    pub part: Part,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    /// These four are of a rectangle. A copy's target gives the bytes and rows of both sides.
    Start,
    Bytes,
    Rows,
    Pitch,
    /// Up to 8 bytes of a number or a struct, from this offset on.
    Number(usize),
    /// The grid of a launch, along this axis. A node has all three axes patched, or none.
    Blocks(usize),
    /// These two are of a loop.
    Flag,
    MaxTurns,
}

/// Sets a field to one of the recording's values, plus a constant.
#[derive(Clone, Copy)]
pub(crate) struct Patch {
    pub field: Field,
    pub value: u32,
    pub plus: u64,
}

/// What an instruction makes of the values `a` and `b`. `update.ptx` has the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operation {
    Add = 0,
    Mul = 1,
    DivCeil = 2,
    Min = 3,
    /// 1 if `a` is greater, and otherwise 0.
    Exceeds = 4,
    /// The `u32` at the address `a`.
    Load = 5,
    /// Writes `b` to the pinned word at `a`.
    Store = 6,
    /// The same, unless `b` is 0 or that word is not.
    Report = 7,
}

/// Sets the value `to`. All three are indices into the recording's values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Instruction {
    pub operation: Operation,
    pub to: u32,
    pub a: u32,
    pub b: u32,
}

/// The work of an updater, besides its patches.
#[derive(Clone, Default)]
pub(crate) struct Update {
    /// Whether it first takes the values that the host has given. It then precedes all other nodes.
    pub is_first: bool,
    pub instructions: Vec<Instruction>,
}

#[cfg_attr(not(feature = "testing"), expect(dead_code, reason = "only the simulator does this"))]
impl Instruction {
    /// Carries it out on the host, as `update.ptx` does on a GPU.
    ///
    /// # Safety
    /// Any address that it names is of aligned host memory that it may use.
    pub unsafe fn execute(self, values: &mut [u64]) {
        let (a, b) = (values[self.a as usize], values[self.b as usize]);
        // SAFETY: the caller vouches for the address, and status words are only used as atomics.
        let word = || unsafe { AtomicU64::from_ptr(with_exposed_provenance_mut(a as usize)) };
        values[self.to as usize] = match self.operation {
            Operation::Add => a.wrapping_add(b),
            Operation::Mul => a.wrapping_mul(b),
            Operation::DivCeil => a.div_ceil(b),
            Operation::Min => a.min(b),
            Operation::Exceeds => (a > b).into(),
            // SAFETY: the caller vouches for the address.
            Operation::Load => unsafe { *with_exposed_provenance_mut::<u32>(a as usize) }.into(),
            Operation::Store => word().swap(b, Ordering::AcqRel),
            Operation::Report => {
                _ = word().compare_exchange(0, b, Ordering::AcqRel, Ordering::Acquire);
                b
            }
        };
    }
}

#[cfg_attr(not(feature = "testing"), expect(dead_code, reason = "only the simulator does this"))]
impl Command {
    /// Applies a patch on the host, as an updater does to a node on a GPU.
    pub fn set(&mut self, Field { argument, part }: Field, number: u64) {
        let set_rect = |rect: &mut ByteRect| match part {
            Part::Start => rect.start = number,
            Part::Bytes => rect.bytes = number,
            Part::Rows => rect.rows = number,
            _ => rect.pitch = number,
        };
        match (self, part) {
            (Self::Launch { geometry, .. }, Part::Blocks(axis)) => {
                geometry.blocks[axis] = number as u32
            }
            (Self::Launch { values, .. }, _) => match (&mut values[argument], part) {
                (Value::Memory(rect, ..), _) => set_rect(rect),
                (Value::Bytes(bytes, _), Part::Number(offset)) => {
                    bytes[offset..]
                        .iter_mut()
                        .zip(number.to_ne_bytes())
                        .for_each(|(to, byte)| *to = byte);
                }
                (value, _) => *value = Value::Count(number),
            },
            (Self::Copy { from, to }, Part::Bytes | Part::Rows) => {
                [from, to].into_iter().for_each(set_rect)
            }
            (Self::Copy { from, to }, _) => set_rect(if argument == 0 { from } else { to }),
            (Self::Fill { to, .. }, _) => set_rect(to),
            (Self::Copies(copies), Part::Start) if argument % 2 == 0 => {
                copies[argument / 2].from = number
            }
            (Self::Copies(copies), Part::Start) => copies[argument / 2].to = number,
            (Self::Copies(copies), _) => copies[argument / 2].bytes = number,
            _ => unreachable!("the simulator records no loops, and no other command has patches"),
        }
    }
}
