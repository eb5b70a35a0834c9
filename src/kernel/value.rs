//! An argument as device code or host code receives it.

use std::fmt;

use smallvec::SmallVec;

use crate::base::byte_rect::ByteRect;
use crate::base::element::{Element, ElementType};

/// Passes a plain struct by value, to a kernel or to host code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Plain<T>(pub T);

/// What an op does with the bytes of an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Read,
    Write,
    Update,
}

impl Mode {
    pub(crate) fn reads(self) -> bool {
        self != Self::Write
    }

    pub(crate) fn writes(self) -> bool {
        self != Self::Read
    }
}

pub(crate) type ValueBytes = SmallVec<[u8; 16]>;
pub(crate) type Values = SmallVec<[Value; 4]>;

#[derive(Clone, PartialEq)]
pub enum Value {
    Memory(ByteRect, Mode, &'static ElementType),
    Bytes(ValueBytes, &'static ElementType),
    /// A `usize` or a length, which fits any integer parameter that can hold it.
    Count(u64),
}

impl Value {
    pub(crate) fn of<T: Element>(value: T) -> Self {
        Self::Bytes(bytemuck::bytes_of(&value).into(), ElementType::of::<T>())
    }

    /// A scalar's value, from the `u64` in which a frame stores it.
    pub(crate) fn from_bits(bits: u64, element: &'static ElementType) -> Self {
        Self::Bytes(bits.to_ne_bytes()[..element.size as usize].into(), element)
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Memory(rect, mode, element) => {
                let access = if mode.writes() { "writable" } else { "read-only" };
                let shape = if rect.is_contiguous() { "view" } else { "2-D region" };
                write!(f, "a {access} {shape} of {element:?}")
            }
            Self::Bytes(_, element) => write!(f, "a value of type {element:?}"),
            Self::Count(count) => write!(f, "a count of up to {count}"),
        }
    }
}
