//! The `alpha` or the `beta` of a product, which a run may set.

use crate::graph::{Arg, Scalar};
use crate::kernel::Value;
use crate::ops::library::Call;

/// A factor of a product: an `f64`, or a [`Scalar`] of `f32` or `f64` that each run sets.
///
/// cuBLAS takes its factors when it is called, so each value counts as a shape of its own in
/// [replay](crate::profile::ReplayMiss::NewShape). If a factor is new at every run, it is faster to
/// leave it at 1 and use [`scale`](crate::ops::scale) or [`axpy`](crate::ops::axpy).
#[derive(Clone, Debug)]
pub struct Factor {
    arg: Arg,
    /// Whether it is 0 in every run.
    pub(super) is_zero: bool,
}

impl From<f64> for Factor {
    fn from(fixed: f64) -> Self {
        Self { arg: fixed.into(), is_zero: fixed == 0.0 }
    }
}

impl From<Scalar<f32>> for Factor {
    fn from(scalar: Scalar<f32>) -> Self {
        Self { arg: scalar.into(), is_zero: false }
    }
}

impl From<Scalar<f64>> for Factor {
    fn from(scalar: Scalar<f64>) -> Self {
        Self { arg: scalar.into(), is_zero: false }
    }
}

/// A factor's position among a call's values.
#[derive(Clone, Copy, Debug)]
pub(super) struct FactorArg(usize);

impl Factor {
    pub(super) fn pass(self, call: &mut Call) -> FactorArg {
        FactorArg(call.number(self.arg))
    }
}

impl FactorArg {
    pub fn resolve(self, values: &[Value]) -> f64 {
        match &values[self.0] {
            Value::Bytes(bytes, _) if bytes.len() == 4 => {
                bytemuck::pod_read_unaligned::<f32>(bytes).into()
            }
            Value::Bytes(bytes, _) => bytemuck::pod_read_unaligned(bytes),
            _ => unreachable!("`Factor::pass` put a number there"),
        }
    }
}
