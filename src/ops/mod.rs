//! Built-in ops. They need no `unsafe`, and run on every back end.
//!
//! The functions here are short for [expressions](expr), and keep their rules. Their views are of device
//! buffers or slots. They may be ranges or 2-D regions, and may follow a [`Length`](crate::Length); all
//! views of one op must have equally many elements. An output may be the very same view as an input. No
//! function here fails or panics: [`Graph::add`](crate::Graph::add) refuses an op whose views break
//! those rules, or overlap in part.

pub mod collective;
pub mod expr;
#[cfg(feature = "fft")]
pub mod fft;
mod float;
mod library;
pub mod linalg;
pub mod nn;
mod template;

pub use expr::prefix_sum;
use expr::{Expr, Stored};
pub use float::{Float, Holds, Real};
use smallvec::smallvec;

use crate::base::element::{Number, Wide};
use crate::base::error::Name;
use crate::graph::{Body, Op, Scalar, View};

#[track_caller]
fn assign<T: Stored>(name: &'static str, out: impl Into<View<T>>, value: impl Into<Expr<T>>) -> Op {
    expr::assign_named(name, &[out.into().set(value.into())])
}

fn is_half<T: Number>() -> bool {
    size_of::<T>() == 2 && matches!(T::zeroed().widen(), Wide::Float(_))
}

/// A number for a built-in op: a constant, or a [`Scalar`] that each run sets.
#[derive(Clone, Copy, Debug)]
pub struct Amount<T>(Source<T>);

#[derive(Clone, Copy, Debug)]
enum Source<T> {
    Fixed(T),
    Scalar(Scalar<T>),
}

impl<T: Number> From<T> for Amount<T> {
    fn from(fixed: T) -> Self {
        Self(Source::Fixed(fixed))
    }
}

impl<T: Number> From<Scalar<T>> for Amount<T> {
    fn from(scalar: Scalar<T>) -> Self {
        Self(Source::Scalar(scalar))
    }
}

impl<T: Number> Amount<T> {
    fn expr(self) -> Expr<T> {
        match self.0 {
            Source::Fixed(fixed) => fixed.into(),
            Source::Scalar(scalar) => scalar.into(),
        }
    }
}

/// `out[i] = value`
#[track_caller]
pub fn fill<T: Number>(out: impl Into<View<T>>, value: impl Into<Amount<T>>) -> Op {
    let (out, value) = (out.into(), value.into());
    if let (Source::Fixed(fixed), true) = (value.0, out.write().is_contiguous()) {
        let bytes = bytemuck::bytes_of(&fixed);
        let pattern: [u8; 4] = std::array::from_fn(|at| bytes[at % bytes.len()]);
        if bytes.iter().zip(pattern.iter().cycle()).all(|(byte, repeated)| byte == repeated) {
            let body = Body::Fill(u32::from_ne_bytes(pattern));
            return Op::new(Name::Fixed("fill"), smallvec![out.write()], body);
        }
    }
    assign("fill", out, value.expr())
}

/// `to[i] = from[i] as To`, with the meaning of Rust's `as`: floats saturate, and NaN gives 0.
#[track_caller]
pub fn cast<From: Number, To: Number>(from: impl Into<View<From>>, to: impl Into<View<To>>) -> Op {
    assign("cast", to, from.into().cast::<To>())
}

macro_rules! binary {
    ($($(#[$doc:meta])* $name:ident |$a:ident, $b:ident| $value:expr;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name<T: Number>($a: impl Into<View<T>>, $b: impl Into<View<T>>, out: impl Into<View<T>>) -> Op {
            let ($a, $b) = ($a.into(), $b.into());
            assign(stringify!($name), out, $value)
        }
    )*};
}

binary! {
    /// `out[i] = a[i] + b[i]`
    add |a, b| a + b;
    /// `out[i] = a[i] - b[i]`
    sub |a, b| a - b;
    /// `out[i] = a[i] * b[i]`
    mul |a, b| a * b;
    /// `out[i] = a[i] / b[i]`
    div |a, b| a / b;
    /// The lesser of `a[i]` and `b[i]`, or NaN if either is.
    minimum |a, b| a.minimum(b);
    /// The greater of `a[i]` and `b[i]`, or NaN if either is.
    maximum |a, b| a.maximum(b);
    /// The sum of `x[i] * y[i]`, into the one element of `out`. Half-precision products are not rounded.
    dot |x, y| if is_half::<T>() { (x.cast::<f32>() * y.cast::<f32>()).sum_as::<T>() } else { (x * y).sum() };
}

/// `x[i] *= factor`
#[track_caller]
pub fn scale<T: Number>(x: impl Into<View<T>>, factor: impl Into<Amount<T>>) -> Op {
    let x = x.into();
    assign("scale", x, x * factor.into().expr())
}

/// `x[i] += amount`
#[track_caller]
pub fn shift<T: Number>(x: impl Into<View<T>>, amount: impl Into<Amount<T>>) -> Op {
    let x = x.into();
    assign("shift", x, x + amount.into().expr())
}

/// `y[i] += a * x[i]`. In `f32` and `f64` the product is rounded before it is added.
#[track_caller]
pub fn axpy<T: Number>(
    a: impl Into<Amount<T>>,
    x: impl Into<View<T>>,
    y: impl Into<View<T>>,
) -> Op {
    let (a, x, y) = (a.into().expr(), x.into(), y.into());
    assign("axpy", y, if is_half::<T>() { a.mul_add(x, y) } else { a * x + y })
}

/// The sum of `x`, into the one element of `out`.
#[track_caller]
pub fn sum<T: Number>(x: impl Into<View<T>>, out: impl Into<View<T>>) -> Op {
    assign("sum", out, x.into().sum())
}

/// The minimum of `x`, into the one element of `out`. It is NaN if any element is, and the type's
/// greatest value if `x` is empty.
#[track_caller]
pub fn min<T: Number>(x: impl Into<View<T>>, out: impl Into<View<T>>) -> Op {
    assign("min", out, x.into().min())
}

/// The maximum of `x`, into the one element of `out`. It is NaN if any element is, and the type's
/// least value if `x` is empty.
#[track_caller]
pub fn max<T: Number>(x: impl Into<View<T>>, out: impl Into<View<T>>) -> Op {
    assign("max", out, x.into().max())
}
