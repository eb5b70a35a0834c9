//! Rust's operators on expressions, and on all that turns into one.

use std::ops;

use half::{bf16, f16};

use super::complex;
use super::node::{Node, Operation};
use super::{Bits, Expr, Fits, Integer, Item, Stored};
use crate::base::element::Number;
use crate::graph::{Buffer, Scalar, Slot, View};

impl<T: Item> Expr<T> {
    pub(super) fn binary(&self, operation: Operation, other: impl Into<Self>) -> Self {
        match (T::PARTS, other.into()) {
            (1, other) => Self::new(Node::apply(operation, [&self.real, &other.real])),
            (_, other) => complex::binary(operation, self, &other),
        }
    }

    /// Applies it to each part.
    pub(super) fn unary(&self, operation: Operation) -> Self {
        self.each_part(|part| Node::apply(operation, [part]))
    }

    pub(super) fn each_part<U>(&self, apply: impl Fn(&Node) -> Node) -> Expr<U> {
        Expr { imaginary: self.imaginary.as_ref().map(&apply), ..Expr::new(apply(&self.real)) }
    }
}

macro_rules! binary {
    ($($operator:ident $method:ident $operation:ident for $bound:ident;)*) => {$(
        binary!(@each $operator $method $operation $bound: Expr<T>, &Expr<T>, View<T>, Buffer<T>, Slot<T>, Scalar<T>);
    )*};
    (@each $operator:ident $method:ident $operation:ident $bound:ident: $($left:ty),*) => {$(
        impl<T: $bound, Right: Fits<T>> ops::$operator<Right> for $left
        where
            Self: Into<Expr<T>>,
        {
            type Output = Expr<T>;

            fn $method(self, right: Right) -> Expr<T> {
                Into::<Expr<T>>::into(self).binary(Operation::$operation, right.fit())
            }
        }
    )*};
}

binary! {
    Add add Add for Stored;
    Sub sub Sub for Stored;
    Mul mul Mul for Stored;
    Div div Div for Stored;
    Rem rem Rem for Number;
    BitAnd bitand And for Bits;
    BitOr bitor Or for Bits;
    BitXor bitxor Xor for Bits;
    Shl shl Shl for Integer;
    Shr shr Shr for Integer;
}

macro_rules! unary {
    ($operator:ident $method:ident $bound:ident: $($operand:ty),*) => {$(
        impl<T: $bound> ops::$operator for $operand
        where
            Self: Into<Expr<T>>,
        {
            type Output = Expr<T>;

            fn $method(self) -> Expr<T> {
                Into::<Expr<T>>::into(self).unary(Operation::$operator)
            }
        }
    )*};
}

unary!(Neg neg Stored: Expr<T>, &Expr<T>, View<T>, Buffer<T>, Slot<T>, Scalar<T>);
unary!(Not not Bits: Expr<T>, &Expr<T>, View<T>, Buffer<T>, Slot<T>, Scalar<T>);

/// Arithmetic with a number on the left.
macro_rules! on_the_left {
    ($($type:ty),*) => {$(
        on_the_left!(@rights $type: Expr<$type>, &Expr<$type>, View<$type>, Buffer<$type>, Slot<$type>);
    )*};
    (@rights $type:ty: $($right:ty),*) => {$(
        on_the_left!(@operators $type, $right: Add add, Sub sub, Mul mul, Div div);
    )*};
    (@operators $type:ty, $right:ty: $($operator:ident $method:ident),*) => {$(
        #[doc(hidden)]
        impl ops::$operator<$right> for $type {
            type Output = Expr<$type>;

            #[inline]
            fn $method(self, right: $right) -> Expr<$type> {
                Expr::from(self).binary(Operation::$operator, right)
            }
        }
    )*};
}

on_the_left!(u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64);
