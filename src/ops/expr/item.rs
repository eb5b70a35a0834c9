//! The types that expressions have: as traits for the compiler, and as data for the kernel and the twin.

use half::{bf16, f16};
use num_complex::Complex;

use super::node::Node;
use crate::base::element::{Element, Number, Wide};
use crate::ops::Real;

/// What an [`Expr`](super::Expr) can be of: a [`Number`], a [`Complex`] of `f32` or `f64`, or `bool`. Sealed.
pub trait Item: sealed::Item {}

/// An [`Item`] that a buffer can hold, and that has arithmetic: all but `bool`. Sealed.
pub trait Stored: Item + Element {}

/// `u8` to `u64`, and `i8` to `i64`. Sealed.
pub trait Integer: Number + Bits {}

/// What has `&`, `|`, `^` and `!`: the integers and `bool`. Sealed.
pub trait Bits: Item {}

mod sealed {
    use super::{Node, Type};

    pub trait Item: Copy + 'static {
        /// 2 for a complex number.
        const PARTS: usize;
        fn part_type() -> Type;
        /// The real and the imaginary part of a constant.
        fn nodes(self) -> (Node, Option<Node>);
    }
}

impl<T: sealed::Item> Item for T {}
impl<T: Number> Stored for T {}
impl<T: Real> Stored for Complex<T> where Self: Element {}
impl Bits for bool {}

impl<T: Number> sealed::Item for T {
    const PARTS: usize = 1;

    fn part_type() -> Type {
        Type::of::<T>()
    }

    fn nodes(self) -> (Node, Option<Node>) {
        (Node::constant(self), None)
    }
}

impl<T: Real> sealed::Item for Complex<T> {
    const PARTS: usize = 2;

    fn part_type() -> Type {
        Type::of::<T>()
    }

    fn nodes(self) -> (Node, Option<Node>) {
        (Node::constant(self.re), Some(Node::constant(self.im)))
    }
}

impl sealed::Item for bool {
    const PARTS: usize = 1;

    fn part_type() -> Type {
        Type::BOOL
    }

    fn nodes(self) -> (Node, Option<Node>) {
        (Node::constant(u8::from(self)).cast(Type::BOOL), None)
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Integer for $type {}
        impl Bits for $type {}
    )*};
}

integers!(u8, u16, u32, u64, i8, i16, i32, i64);

/// A number type or `bool`, as an index into a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type(u8);

/// How the CPU holds, rounds and stores the values of a type.
pub(super) struct Info {
    /// As in `number.cu`.
    pub name: &'static str,
    pub size: usize,
    pub zero: Wide,
    pub range: fn() -> [Wide; 2],
    /// Converts each value to the type, as `as` does.
    pub convert: fn(&mut [Wide]),
    /// Fills a slice from elements that lie a number of bytes apart.
    pub load: unsafe fn(*const u8, usize, &mut [Wide]),
    pub store: unsafe fn(*mut u8, usize, &[Wide]),
}

impl Info {
    const fn of<T: Number>(zero: Wide) -> Self {
        Self {
            name: T::DEVICE_NAME,
            size: size_of::<T>(),
            zero,
            range: || [T::LOWEST.widen(), T::HIGHEST.widen()],
            convert: |values| values.iter_mut().for_each(|it| *it = T::narrow(*it).widen()),
            load: |first, step, values| {
                for (at, value) in values.iter_mut().enumerate() {
                    // SAFETY: the caller lends an element there for each value.
                    *value = unsafe { first.add(at * step).cast::<T>().read_unaligned() }.widen();
                }
            },
            store: |first, step, values| {
                for (at, &value) in values.iter().enumerate() {
                    // SAFETY: the caller lends an element there for each value.
                    unsafe { first.add(at * step).cast::<T>().write(T::narrow(value)) };
                }
            },
        }
    }
}

const UNSIGNED: Wide = Wide::Unsigned(0);
const SIGNED: Wide = Wide::Signed(0);
const FLOAT: Wide = Wide::Float(0.0);

static TYPES: [Info; 13] = [
    Info {
        name: "bool",
        convert: |values| values.iter_mut().for_each(lowest_bit),
        ..Info::of::<u8>(UNSIGNED)
    },
    Info::of::<f32>(FLOAT),
    Info::of::<f64>(FLOAT),
    Info::of::<u32>(UNSIGNED),
    Info::of::<u64>(UNSIGNED),
    Info::of::<i64>(SIGNED),
    Info::of::<i32>(SIGNED),
    Info::of::<f16>(FLOAT),
    Info::of::<bf16>(FLOAT),
    Info::of::<u8>(UNSIGNED),
    Info::of::<i8>(SIGNED),
    Info::of::<u16>(UNSIGNED),
    Info::of::<i16>(SIGNED),
];

fn lowest_bit(value: &mut Wide) {
    if let Wide::Unsigned(bits) = value {
        *bits &= 1;
    }
}

impl Type {
    pub(super) const BOOL: Self = Self(0);
    pub(super) const F32: Self = Self(1);
    pub(super) const U32: Self = Self(3);
    pub(super) const U64: Self = Self(4);

    pub(super) fn of<T: Number>() -> Self {
        Self(TYPES.iter().position(|it| it.name == T::DEVICE_NAME).expect("every number is listed")
            as u8)
    }

    pub(super) fn info(self) -> &'static Info {
        &TYPES[self.0 as usize]
    }

    pub(super) fn is_float(self) -> bool {
        matches!(self.info().zero, Wide::Float(_))
    }

    /// What its sums are kept in.
    pub(super) fn wide(self) -> Self {
        match self.info().zero {
            Wide::Float(_) => Self::of::<f64>(),
            Wide::Signed(_) => Self::of::<i64>(),
            Wide::Unsigned(_) => Self::U64,
        }
    }

    /// What it is computed in: `f32` for a half-precision type, and otherwise itself.
    pub(super) fn working(self) -> Self {
        if self.is_float() && self.info().size == 2 { Self::F32 } else { self }
    }
}
