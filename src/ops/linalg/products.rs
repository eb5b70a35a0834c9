//! Products of matrices.

use super::matrix::RawMatrix;
use super::on_gpu::{self, Precision};
use super::{Factor, Matrix, blas_workspace, matching, on_cpu, volume};
use crate::base::device::Library;
use crate::base::error::Result;
use crate::graph::{Extent, Op, RawLane, View};
use crate::kernel::{Mode, Value};
use crate::nvidia::ffi::cublasHandle_t;
use crate::ops::library::Call;
use crate::ops::template::{THREADS, Template};
use crate::ops::{Float, Holds};

const SPREAD_BIAS: Template = Template {
    name: "spread_bias",
    source: concat!(include_str!("../number.cu"), include_str!("bias.cu")),
};
/// Enough to fill a large chip.
const MAX_BLOCKS: usize = 4096;

/// # Safety
/// The lane's op writes `c`, and reads a column of `C` at `bias` that is as long as a row of `c`.
unsafe fn spread_bias<C: Float>(lane: &RawLane<'_>, bias: u64, c: RawMatrix) -> Result<()> {
    let [lines, line] = if c.is_column_major { [c.columns, c.rows] } else { [c.rows, c.columns] };
    let [lines, line, pitch, batch] = [lines, line, c.pitch, c.batch].map(|it| it as u64);
    let count = lines * line * batch;
    let values =
        [c.address, bias, count, lines, line, pitch, c.stride as u64, (!c.is_column_major).into()];
    let blocks = (count as usize).div_ceil(THREADS).clamp(1, MAX_BLOCKS);
    // SAFETY: the kernel takes these values, and keeps to the elements of `c` and of the bias.
    unsafe { SPREAD_BIAS.launch::<C>(lane, blocks, &values.map(Value::Count)) }
}

/// With a `bias`, each row of `c` is set to it first.
#[track_caller]
fn product<T: Float, C: Float>(
    name: &'static str,
    [alpha, beta]: [Factor; 2],
    [a, b]: [Matrix<T>; 2],
    c: Matrix<C>,
    bias: Option<Matrix<C>>,
    precision: Precision,
) -> Op {
    let mut call = Call::new(name, blas_workspace::<T>(&[c.count(), c.rows(), c.columns()]));
    let suits = |it: Matrix<T>| [c.count(), Extent::fixed(1)].contains(&it.count());
    matching(&mut call, a.columns() == b.rows(), a, b);
    matching(&mut call, a.rows() == c.rows() && suits(a), a, c);
    matching(&mut call, b.columns() == c.columns() && suits(b), b, c);
    let flops = 2.0 * volume(&[c.count(), c.rows(), c.columns(), a.columns()]);
    let written = if beta.is_zero || bias.is_some() { Mode::Write } else { Mode::Update };
    let all =
        [a.pass(&mut call, Mode::Read), b.pass(&mut call, Mode::Read), c.pass(&mut call, written)];
    let factors = [alpha, beta].map(|it| it.pass(&mut call));
    let bias = bias.map(|bias| {
        call.ensure(bias.rows() == c.columns(), || {
            [format!("the bias, {bias:?},"), format!("the columns of {c:?}")]
        });
        call.kernels.push(SPREAD_BIAS.instance::<C>());
        bias.pass(&mut call, Mode::Read)
    });
    // SAFETY: the shapes match, and the op's accesses cover the matrices and the bias.
    unsafe {
        call.op::<T>(
            Library::Blas,
            (all, bias, factors, precision),
            flops,
            move |handle, lane| {
                let all = all.map(|it| it.resolve(lane.values));
                if let Some(bias) = bias {
                    spread_bias::<C>(lane, bias.resolve(lane.values).address, all[2])?;
                }
                let factors = factors.map(|it| it.resolve(lane.values));
                on_gpu::gemm::<T, C>(cublasHandle_t(handle), factors, all, precision)
            },
            move |values| {
                on_cpu::batched_gemm::<T, C>(
                    factors.map(|it| it.resolve(values)),
                    all.map(|it| it.resolve(values)),
                    bias.map(|it| it.resolve(values)),
                );
                Ok(())
            },
        )
    }
}

/// `c = alpha a b + beta c`, summed in `f32` or `f64`. If `c` is a batch, `a` and `b` are each as
/// large a batch or a single matrix.
///
/// With an `alpha` of 0, the values in `a` and `b` do not matter, NaNs included. With a `beta` of
/// 0, `c` is not read.
///
/// Even so, an earlier op must have written `c` if its elements cannot be declared exactly: if it
/// has gaps and follows a length, or is a batch with gaps. The same holds if `beta` is a scalar.
#[track_caller]
pub fn gemm<T: Float>(
    alpha: impl Into<Factor>,
    a: Matrix<T>,
    b: Matrix<T>,
    beta: impl Into<Factor>,
    c: Matrix<T>,
) -> Op {
    product("gemm", [alpha.into(), beta.into()], [a, b], c, None, Precision::Full)
}

/// As [`gemm`], but the sums of `f16` or `bf16` products stay in `f32`.
#[track_caller]
pub fn gemm_f32<T: Float>(
    alpha: impl Into<Factor>,
    a: Matrix<T>,
    b: Matrix<T>,
    beta: impl Into<Factor>,
    c: Matrix<f32>,
) -> Op
where
    f32: Holds<T>,
{
    product("gemm", [alpha.into(), beta.into()], [a, b], c, None, Precision::Full)
}

/// `c = alpha a b`, plus `bias` in each row, which is a linear layer. `bias` is contiguous, with an
/// element for each column. The sum is rounded once. Otherwise it is as [`gemm`] or [`gemm_f32`].
#[track_caller]
pub fn gemm_bias<T: Float, C: Holds<T>>(
    alpha: impl Into<Factor>,
    a: Matrix<T>,
    b: Matrix<T>,
    bias: impl Into<View<C>>,
    c: Matrix<C>,
) -> Op {
    let bias = Some(Matrix::column(bias.into()));
    product("gemm", [alpha.into(), 1.0.into()], [a, b], c, bias, Precision::Full)
}

/// As [`gemm`], but a GPU may round `a` and `b` to TF32's 10 bits, to use its tensor cores.
#[track_caller]
pub fn gemm_tf32(
    alpha: impl Into<Factor>,
    a: Matrix<f32>,
    b: Matrix<f32>,
    beta: impl Into<Factor>,
    c: Matrix<f32>,
) -> Op {
    product("gemm", [alpha.into(), beta.into()], [a, b], c, None, Precision::Tf32)
}

/// `y = alpha a x + beta y`, for contiguous vectors. For strided vectors, give [`gemm`] single
/// columns.
#[track_caller]
pub fn gemv<T: Float>(
    alpha: impl Into<Factor>,
    a: Matrix<T>,
    x: impl Into<View<T>>,
    beta: impl Into<Factor>,
    y: impl Into<View<T>>,
) -> Op {
    product(
        "gemv",
        [alpha.into(), beta.into()],
        [a, Matrix::column(x.into())],
        Matrix::column(y.into()),
        None,
        Precision::Full,
    )
}
