//! Complex expressions, as pairs of real ones. The formulas are those of num-complex.

use super::node::{Node, Operation};
use super::{Complex, Expr, Stored};
use crate::graph::{Buffer, Scalar, Slot, View};
use crate::ops::Real;

impl<T> Expr<T> {
    pub(super) fn imaginary_or_zero(&self) -> Node {
        self.imaginary.clone().unwrap_or_else(|| Node::zero(self.real.0.of))
    }
}

/// An operand that is known to be real takes no part in the other's imaginary sums.
pub(super) fn binary<T>(operation: Operation, a: &Expr<T>, b: &Expr<T>) -> Expr<T> {
    use Operation::{Add, Div, Mul, Neg, Sub};
    let of = |operation, a: &Node, b: &Node| Node::apply(operation, [a, b]);
    let (real, imaginary) = match (operation, &a.imaginary, &b.imaginary) {
        (Mul, Some(a_im), Some(b_im)) => (
            of(Sub, &of(Mul, &a.real, &b.real), &of(Mul, a_im, b_im)),
            Some(of(Add, &of(Mul, &a.real, b_im), &of(Mul, a_im, &b.real))),
        ),
        (Div, _, Some(b_im)) => {
            let norm_sqr = of(Add, &of(Mul, &b.real, &b.real), &of(Mul, b_im, b_im));
            let conjugate = Expr { imaginary: Some(Node::apply(Neg, [b_im])), ..b.clone() };
            return binary(Div, &binary(Mul, a, &conjugate), &Expr::new(norm_sqr));
        }
        (_, a_im, b_im) => {
            let imaginary = match (operation, a_im, b_im) {
                (_, Some(a_im), Some(b_im)) => Some(of(operation, a_im, b_im)),
                (Mul | Div, Some(a_im), None) => Some(of(operation, a_im, &b.real)),
                (Mul, None, Some(b_im)) => Some(of(Mul, &a.real, b_im)),
                (Sub, None, Some(b_im)) => Some(Node::apply(Neg, [b_im])),
                _ => a_im.clone().or(b_im.clone()),
            };
            (of(operation, &a.real, &b.real), imaginary)
        }
    };
    Expr { imaginary, ..Expr::new(real) }
}

/// What can be assigned to a view of `T`, or stand right of an operator on `T`: all that converts into an
/// `Expr<T>`, and for a complex `T` its real counterparts too.
pub trait Fits<T> {
    #[doc(hidden)]
    fn fit(self) -> Expr<T>;
}

impl<T, Exact: Into<Expr<T>>> Fits<T> for Exact {
    fn fit(self) -> Expr<T> {
        self.into()
    }
}

macro_rules! reals {
    ($($type:ty),*) => {$(
        reals!(@each $type: $type, Expr<$type>, &Expr<$type>, View<$type>, Buffer<$type>, Slot<$type>, Scalar<$type>);
    )*};
    (@each $type:ty: $($real:ty),*) => {$(
        impl Fits<Complex<$type>> for $real {
            fn fit(self) -> Expr<Complex<$type>> {
                Expr::new(Expr::<$type>::from(self).real)
            }
        }
    )*};
}

reals!(f32, f64);

impl<T: Real> Expr<Complex<T>> {
    /// `re + i im`
    pub fn complex(re: impl Into<Expr<T>>, im: impl Into<Expr<T>>) -> Self {
        Self { imaginary: Some(im.into().real), ..Self::new(re.into().real) }
    }

    /// The point of the unit circle at this angle, in radians.
    pub fn cis(angle: impl Into<Expr<T>>) -> Self {
        let angle = angle.into();
        Self::complex(angle.cos(), angle.sin())
    }
}

macro_rules! methods {
    ($($handle:ident),*) => {$(
        impl<T: Real> $handle<Complex<T>>
        where
            Complex<T>: Stored,
        {
            /// The real part.
            pub fn re(&self) -> Expr<T> {
                Expr::new(Expr::<Complex<T>>::from(self).real)
            }

            /// The imaginary part.
            pub fn im(&self) -> Expr<T> {
                Expr::new(Expr::<Complex<T>>::from(self).imaginary_or_zero())
            }

            /// The complex conjugate.
            pub fn conj(&self) -> Expr<Complex<T>> {
                Expr::complex(self.re(), -self.im())
            }

            /// The square of the magnitude.
            pub fn norm_sqr(&self) -> Expr<T> {
                let (re, im) = (self.re(), self.im());
                &re * &re + &im * &im
            }

            /// The magnitude.
            pub fn norm(&self) -> Expr<T> {
                self.re().hypot(self.im())
            }

            /// The angle, from −π to π.
            pub fn arg(&self) -> Expr<T> {
                self.im().atan2(self.re())
            }

            /// `e` to this power.
            pub fn exp(&self) -> Expr<Complex<T>> {
                binary(Operation::Mul, &Expr::cis(self.im()), &Expr::new(self.re().exp().real))
            }
        }
    )*};
}

methods!(Expr, View);
