//! Built-in ops. They need no `unsafe`, and run on every back end.
//!
//! Their views are of device buffers or slots. They may be ranges or 2-D regions, and may follow a
//! [`Length`](crate::Length); all views of one op must have equally many elements. An output may
//! be the very same view as an input. The functions here neither fail nor panic:
//! [`Graph::add`](crate::Graph::add) refuses an op whose views break those rules, or overlap in
//! part.
//!
//! Integers wrap, and an integer divided by 0 gives 0. A half-precision result is rounded once, to
//! nearest even. Reductions accumulate in 64 bits, in a fixed order, and round to their type at the
//! end. All results are the same on the CPU and the GPU, bit for bit, NaN payloads aside.

mod build;
pub mod collective;
mod float;
mod library;
pub mod linalg;
pub mod nn;
mod template;
mod twins;

use build::{KernelName, element_wise, reduction};
pub use float::{Float, Holds, Real};
use smallvec::smallvec;
use twins::{Add, Div, Fold, Function, Max, Min, Mul, Sub};

use crate::base::element::Number;
use crate::base::error::Name;
use crate::graph::{Arg, Body, Op, Scalar, View};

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
    fn arg(self) -> Arg {
        match self.0 {
            Source::Fixed(fixed) => fixed.into(),
            Source::Scalar(scalar) => scalar.into(),
        }
    }
}

/// `out[i] = value`
#[track_caller]
pub fn fill<T: Number>(out: impl Into<View<T>>, value: impl Into<Amount<T>>) -> Op {
    let (out, value) = (out.into().write(), value.into());
    if let (Source::Fixed(fixed), true) = (value.0, out.is_contiguous()) {
        let bytes = bytemuck::bytes_of(&fixed);
        let pattern: [u8; 4] = std::array::from_fn(|at| bytes[at % bytes.len()]);
        if bytes.iter().zip(pattern.iter().cycle()).all(|(byte, repeated)| byte == repeated) {
            return Op::new(
                Name::Fixed("fill"),
                smallvec![out],
                Body::Fill(u32::from_ne_bytes(pattern)),
            );
        }
    }
    element_wise(
        "fill",
        (KernelName::new("fill", &[T::DEVICE_NAME]), twins::fill::<T>),
        &[out],
        Some(value.arg()),
    )
}

/// `to[i] = from[i] as To`, with the meaning of Rust's `as`: floats saturate, and NaN gives 0.
#[track_caller]
pub fn cast<From: Number, To: Number>(from: impl Into<View<From>>, to: impl Into<View<To>>) -> Op {
    let kernel_name = KernelName::new("cast", &[From::DEVICE_NAME, To::DEVICE_NAME]);
    element_wise(
        "cast",
        (kernel_name, twins::cast::<From, To>),
        &[to.into().write(), from.into().read()],
        None,
    )
}

macro_rules! binary {
    ($($(#[$doc:meta])* $name:ident $function:ident)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name<T: Number>(a: impl Into<View<T>>, b: impl Into<View<T>>, out: impl Into<View<T>>) -> Op {
            let kernel_name = KernelName::new("binary", &[T::DEVICE_NAME, $function::NAME]);
            let views = [out.into().write(), a.into().read(), b.into().read()];
            element_wise(stringify!($name), (kernel_name, twins::binary::<T, $function>), &views, None)
        }
    )*};
}

binary! {
    /// `out[i] = a[i] + b[i]`
    add Add
    /// `out[i] = a[i] - b[i]`
    sub Sub
    /// `out[i] = a[i] * b[i]`
    mul Mul
    /// `out[i] = a[i] / b[i]`
    div Div
    /// The lesser of `a[i]` and `b[i]`, or NaN if either is.
    minimum Min
    /// The greater of `a[i]` and `b[i]`, or NaN if either is.
    maximum Max
}

/// `x[i] *= factor`
#[track_caller]
pub fn scale<T: Number>(x: impl Into<View<T>>, factor: impl Into<Amount<T>>) -> Op {
    in_place::<T, Mul>("scale", x.into(), factor.into())
}

/// `x[i] += amount`
#[track_caller]
pub fn shift<T: Number>(x: impl Into<View<T>>, amount: impl Into<Amount<T>>) -> Op {
    in_place::<T, Add>("shift", x.into(), amount.into())
}

#[track_caller]
fn in_place<T: Number, F: Function>(name: &'static str, x: View<T>, k: Amount<T>) -> Op {
    let kernel_name = KernelName::new("with_scalar", &[T::DEVICE_NAME, F::NAME]);
    element_wise(
        name,
        (kernel_name, twins::with_scalar::<T, F>),
        &[x.write(), x.read()],
        Some(k.arg()),
    )
}

/// `y[i] += a * x[i]`. In `f32` and `f64` the product is rounded before it is added.
#[track_caller]
pub fn axpy<T: Number>(
    a: impl Into<Amount<T>>,
    x: impl Into<View<T>>,
    y: impl Into<View<T>>,
) -> Op {
    let (kernel_name, y) = (KernelName::new("axpy", &[T::DEVICE_NAME]), y.into());
    element_wise(
        "axpy",
        (kernel_name, twins::axpy::<T>),
        &[y.write(), x.into().read(), y.read()],
        Some(a.into().arg()),
    )
}

/// The sum of `x`, into the one element of `out`.
#[track_caller]
pub fn sum<T: Number>(x: impl Into<View<T>>, out: impl Into<View<T>>) -> Op {
    fold::<T, Add>("sum", x.into(), out.into())
}

/// The minimum of `x`, into the one element of `out`. It is NaN if any element is, and the type's
/// greatest value if `x` is empty.
#[track_caller]
pub fn min<T: Number>(x: impl Into<View<T>>, out: impl Into<View<T>>) -> Op {
    fold::<T, Min>("min", x.into(), out.into())
}

/// The maximum of `x`, into the one element of `out`. It is NaN if any element is, and the type's
/// least value if `x` is empty.
#[track_caller]
pub fn max<T: Number>(x: impl Into<View<T>>, out: impl Into<View<T>>) -> Op {
    fold::<T, Max>("max", x.into(), out.into())
}

#[track_caller]
fn fold<T: Number, F: Fold>(name: &'static str, x: View<T>, out: View<T>) -> Op {
    let kernel_name = KernelName::new("reduce", &[T::DEVICE_NAME, F::NAME]);
    reduction::<T, F>(name, (kernel_name, twins::reduce::<T, F>), &[x.read()], out)
}

/// The sum of `x[i] * y[i]`, into the one element of `out`.
#[track_caller]
pub fn dot<T: Number>(x: impl Into<View<T>>, y: impl Into<View<T>>, out: impl Into<View<T>>) -> Op {
    let kernel_name = KernelName::new("dot", &[T::DEVICE_NAME]);
    reduction::<T, Add>(
        "dot",
        (kernel_name, twins::dot::<T>),
        &[x.into().read(), y.into().read()],
        out.into(),
    )
}
