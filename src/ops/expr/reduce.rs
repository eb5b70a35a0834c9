//! Reductions of an expression: of all its elements, or of each row or each column.

use super::item::Type;
use super::node::{Axis, Fold, Kind, Node};
use super::{Expr, Stored};
use crate::base::element::Number;
use crate::graph::View;

/// An expression that is about to be reduced row by row, or column by column.
#[derive(Clone, Debug)]
#[must_use]
pub struct Lines<T>(Expr<T>, Axis);

impl<T> Lines<T> {
    fn fold<U>(&self, fold: Fold, of: Type, then: Type) -> Expr<U>
    where
        T: Stored,
    {
        self.0.each_part(|part| Node::new(of, Kind::Fold(fold, self.1), [part]).cast(then))
    }

    fn lines(&self) -> &Self {
        self
    }
}

macro_rules! axes {
    ($($handle:ident),*) => {$(
        impl<T: Stored> $handle<T> {
            /// For a reduction that gives one result for each row.
            pub fn per_row(&self) -> Lines<T> {
                Lines(self.into(), Axis::PerRow)
            }

            /// For a reduction that gives one result for each column.
            pub fn per_column(&self) -> Lines<T> {
                Lines(self.into(), Axis::PerColumn)
            }

            fn lines(&self) -> Lines<T> {
                Lines(self.into(), Axis::Whole)
            }
        }
    )*};
}

axes!(Expr, View);

macro_rules! reductions {
    ($($handle:ident),*) => {$(
        impl<T: Stored> $handle<T> {
            /// The sum. It is kept in 64 bits, and converted to `T` at the end.
            pub fn sum(&self) -> Expr<T> {
                self.lines().fold(Fold::Sum, T::part_type().wide(), T::part_type())
            }
        }

        impl<T: Number> $handle<T> {
            /// As [`sum`](Self::sum), with a result of another type, such as a wider one.
            pub fn sum_as<To: Number>(&self) -> Expr<To> {
                self.lines().fold(Fold::Sum, Type::of::<T>().wide(), Type::of::<To>())
            }

            /// The least element. It is NaN if any is, and the type's greatest value if there is none.
            pub fn min(&self) -> Expr<T> {
                self.lines().fold(Fold::Min, Type::of::<T>(), Type::of::<T>())
            }

            /// The greatest element. It is NaN if any is, and the type's least value if there is none.
            pub fn max(&self) -> Expr<T> {
                self.lines().fold(Fold::Max, Type::of::<T>(), Type::of::<T>())
            }

            /// The position of the first NaN, or else of the first least element. With no element it is
            /// `u32::MAX`.
            pub fn argmin(&self) -> Expr<u32> {
                self.lines().fold(Fold::ArgMin, Type::U32, Type::U32)
            }

            /// As [`argmin`](Self::argmin), for the greatest element.
            pub fn argmax(&self) -> Expr<u32> {
                self.lines().fold(Fold::ArgMax, Type::U32, Type::U32)
            }
        }
    )*};
}

reductions!(Expr, View, Lines);
