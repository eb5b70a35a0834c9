//! The functions of real expressions. A view has each of them too.

use super::item::Type;
use super::node::{Kind, Node, Operation};
use super::{Expr, Item};
use crate::base::element::Number;
use crate::graph::View;
use crate::ops::Float;

fn compare<T: Number>(
    operation: Operation,
    a: impl Into<Expr<T>>,
    b: impl Into<Expr<T>>,
) -> Expr<bool> {
    Expr::new(Node::new(Type::BOOL, Kind::Apply(operation), [&a.into().real, &b.into().real]))
}

macro_rules! functions {
    (unary $($(#[$doc:meta])* $method:ident $name:literal)*) => {$(
        $(#[$doc])*
        pub fn $method(&self) -> Expr<T> {
            Expr::<T>::from(self).unary(Operation::Function($name))
        }
    )*};
    (binary $($(#[$doc:meta])* $method:ident $operation:expr;)*) => {$(
        $(#[$doc])*
        pub fn $method(&self, other: impl Into<Expr<T>>) -> Expr<T> {
            Expr::<T>::from(self).binary($operation, other)
        }
    )*};
}

macro_rules! methods {
    ($($handle:ident),*) => {$(
        impl<T: Number> $handle<T> {
            /// Converts as Rust's `as` does: integers wrap, floats saturate, and NaN gives 0.
            pub fn cast<To: Number>(&self) -> Expr<To> {
                Expr::new(Expr::<T>::from(self).real.cast(Type::of::<To>()))
            }

            /// The magnitude. That of the least signed integer is itself.
            pub fn abs(&self) -> Expr<T> {
                Expr::<T>::from(self).unary(Operation::Abs)
            }

            functions! { binary
                /// The lesser of the two, or NaN if either is.
                minimum Operation::Minimum;
                /// The greater of the two, or NaN if either is.
                maximum Operation::Maximum;
            }

            /// The nearest value from `low` to `high`. NaN stays NaN.
            pub fn clamp(&self, low: impl Into<Expr<T>>, high: impl Into<Expr<T>>) -> Expr<T> {
                self.maximum(low).minimum(high)
            }

            /// `self * factor + term`, rounded once. The operators never fuse.
            pub fn mul_add(&self, factor: impl Into<Expr<T>>, term: impl Into<Expr<T>>) -> Expr<T> {
                let inputs = [&Expr::<T>::from(self).real, &factor.into().real, &term.into().real];
                Expr::new(Node::apply(Operation::MulAdd, inputs))
            }

            /// `self < other`
            pub fn lt(&self, other: impl Into<Expr<T>>) -> Expr<bool> {
                compare(Operation::Less, self, other)
            }

            /// `self <= other`
            pub fn le(&self, other: impl Into<Expr<T>>) -> Expr<bool> {
                compare(Operation::LessOrEqual, self, other)
            }

            /// `self > other`
            pub fn gt(&self, other: impl Into<Expr<T>>) -> Expr<bool> {
                compare(Operation::Less, other, self)
            }

            /// `self >= other`
            pub fn ge(&self, other: impl Into<Expr<T>>) -> Expr<bool> {
                compare(Operation::LessOrEqual, other, self)
            }

            /// `self == other`
            pub fn eq(&self, other: impl Into<Expr<T>>) -> Expr<bool> {
                compare(Operation::Equal, self, other)
            }

            /// `self != other`
            pub fn ne(&self, other: impl Into<Expr<T>>) -> Expr<bool> {
                !self.eq(other)
            }
        }

        impl<T: Float> $handle<T> {
            /// Whether it is NaN.
            pub fn is_nan(&self) -> Expr<bool> {
                self.ne(self)
            }

            functions! { unary
                /// The square root.
                sqrt "sqrt"
                /// The cube root.
                cbrt "cbrt"
                /// `e` to this power.
                exp "exp"
                /// 2 to this power.
                exp2 "exp2"
                /// `exp() - 1`, precise near 0.
                exp_m1 "expm1"
                /// The natural logarithm.
                ln "log"
                /// The logarithm to base 2.
                log2 "log2"
                /// The logarithm to base 10.
                log10 "log10"
                /// `(1 + self).ln()`, precise near 0.
                ln_1p "log1p"
                /// The sine, of radians.
                sin "sin"
                /// The cosine.
                cos "cos"
                /// The tangent.
                tan "tan"
                /// The inverse sine.
                asin "asin"
                /// The inverse cosine.
                acos "acos"
                /// The inverse tangent.
                atan "atan"
                /// The hyperbolic sine.
                sinh "sinh"
                /// The hyperbolic cosine.
                cosh "cosh"
                /// The hyperbolic tangent.
                tanh "tanh"
                /// The error function.
                erf "erf"
                /// Rounded down to an integer.
                floor "floor"
                /// Rounded up to an integer.
                ceil "ceil"
                /// Rounded to the nearest integer, and from a tie away from 0.
                round "round"
            }

            functions! { binary
                /// This to the power of `other`.
                powf Operation::Function("pow");
                /// The angle of the point with this y, and `other` for its x.
                atan2 Operation::Function("atan2");
                /// The length of the vector of both.
                hypot Operation::Function("hypot");
            }
        }
    )*};
}

methods!(Expr, View);

impl Expr<bool> {
    /// `if_true` where this holds, and `if_false` elsewhere.
    pub fn choose<T: Item>(
        &self,
        if_true: impl Into<Expr<T>>,
        if_false: impl Into<Expr<T>>,
    ) -> Expr<T> {
        let (a, b) = (if_true.into(), if_false.into());
        let choose = |a: &Node, b: &Node| Node::apply(Operation::Choose, [&self.real, a, b]);
        let imaginary =
            (T::PARTS == 2).then(|| choose(&a.imaginary_or_zero(), &b.imaginary_or_zero()));
        Expr { imaginary, ..Expr::new(choose(&a.real, &b.real)) }
    }

    /// 1 where this holds, and 0 elsewhere. Its sum is a count.
    pub fn cast<To: Number>(&self) -> Expr<To> {
        Expr::new(self.real.cast(Type::of::<To>()))
    }
}
