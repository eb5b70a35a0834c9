//! The calls into cuBLAS and cuSOLVER, which know only column-major matrices. A row-major matrix is
//! passed as the transpose of a column-major matrix.
//!
//! No library is called for an empty result. cuSOLVER's `getrf` would launch no blocks and report
//! success, and a later call on that thread would fail with the error of that launch.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::Triangle;
use super::matrix::RawMatrix;
use super::pivots::{Workspace, around_cholesky, around_lu};
use crate::base::error::{ErrorKind, Result};
use crate::graph::RawLane;
use crate::nvidia::call::cu;
use crate::nvidia::ffi::{self, cublasHandle_t, cusolverDnHandle_t, device_pointer};
use crate::ops::float::{Factor, is_double, is_zero_factor};
use crate::ops::{Float, Real};

/// Asks for cuSOLVER's default algorithm.
const DEFAULT_PARAMS: ffi::cusolverDnParams_t = ffi::cusolverDnParams_t(null_mut());

/// What a product may round its operands to.
#[derive(Clone, Copy, Debug)]
pub(super) enum Precision {
    Full,
    Tf32,
}

/// Calls the first function for `f32` and the second for `f64`.
macro_rules! by_type {
    ($type:ty: $single:ident, $double:ident, $($argument:expr),* $(,)?) => {
        if is_double::<$type>() { ffi::$double($($argument),*) } else { ffi::$single($($argument),*) }
    };
}

fn operation(matrix: RawMatrix) -> ffi::cublasOperation_t {
    if matrix.is_column_major { ffi::CUBLAS_OP_N } else { ffi::CUBLAS_OP_T }
}

fn fill_mode(matrix: RawMatrix, is_lower: bool) -> ffi::cublasFillMode_t {
    if is_lower == matrix.is_column_major {
        ffi::CUBLAS_FILL_MODE_LOWER
    } else {
        ffi::CUBLAS_FILL_MODE_UPPER
    }
}

/// The factors and the inner dimension of a product. If `alpha` or the inner dimension is 0, both
/// are passed as 0, so that no cuBLAS kernel can multiply a NaN or an infinity by 0.
fn product_terms<T>([alpha, beta]: [f64; 2], inner: i32) -> ([Factor; 2], i32) {
    let (alpha, inner) =
        if inner == 0 || is_zero_factor::<T>(alpha) { (0.0, 0) } else { (alpha, inner) };
    ([alpha, beta].map(Factor::new::<T>), inner)
}

/// # Safety
/// Only the caller uses the handle, whose stream may read `a` and `b` and update `c`, whose shapes
/// match.
pub(super) unsafe fn gemm<T: Float, C: Float>(
    handle: cublasHandle_t,
    factors: [f64; 2],
    [a, b, c]: [RawMatrix; 3],
    precision: Precision,
) -> Result<()> {
    if c.is_empty() {
        return Ok(());
    }
    let [a, b, c] = if c.is_column_major { [a, b, c] } else { [b.t(), a.t(), c.t()] };
    let ([alpha, beta], inner) = product_terms::<T>(factors, a.columns);
    let compute = match precision {
        _ if is_double::<T>() => ffi::CUBLAS_COMPUTE_64F,
        Precision::Full => ffi::CUBLAS_COMPUTE_32F,
        Precision::Tf32 => ffi::CUBLAS_COMPUTE_32F_FAST_TF32,
    };
    // SAFETY: each matrix goes with its own type, pitch and stride, so cuBLAS stays within what the
    // caller lends. The factors have the compute type, and are read before the call returns.
    unsafe {
        match c.batch {
            1 => ffi::cublasGemmEx(
                handle,
                operation(a),
                operation(b),
                c.rows,
                c.columns,
                inner,
                alpha.as_ptr(),
                a.first(),
                T::CUDA,
                a.pitch,
                b.first(),
                T::CUDA,
                b.pitch,
                beta.as_ptr(),
                c.first(),
                C::CUDA,
                c.pitch,
                compute,
                ffi::CUBLAS_GEMM_DFALT,
            ),
            batch => ffi::cublasGemmStridedBatchedEx(
                handle,
                operation(a),
                operation(b),
                c.rows,
                c.columns,
                inner,
                alpha.as_ptr(),
                a.first(),
                T::CUDA,
                a.pitch,
                a.stride,
                b.first(),
                T::CUDA,
                b.pitch,
                b.stride,
                beta.as_ptr(),
                c.first(),
                C::CUDA,
                c.pitch,
                c.stride,
                batch,
                compute,
                ffi::CUBLAS_GEMM_DFALT,
            ),
        }
    }
}

/// # Safety
/// Only the caller uses the handle, whose stream may read `a` and update `c`, which is square and
/// has as many rows.
pub(super) unsafe fn syrk<T: Real>(
    handle: cublasHandle_t,
    factors: [f64; 2],
    [a, c]: [RawMatrix; 2],
) -> Result<()> {
    if c.is_empty() {
        return Ok(());
    }
    let ([alpha, beta], inner) = product_terms::<T>(factors, a.columns);
    // SAFETY: the function and the factors are those for `T`, and the caller lends both matrices.
    unsafe {
        by_type!(T: cublasSsyrk_v2, cublasDsyrk_v2,
            handle, fill_mode(c, true), operation(a), a.rows, inner,
            alpha.as_ptr().cast(), a.first(), a.pitch, beta.as_ptr().cast(), c.first(), c.pitch,
        )
    }
}

/// # Safety
/// Only the caller uses the handle, whose stream may read `a`, which is square, and update `b`,
/// which has as many rows.
pub(super) unsafe fn trsm<T: Real>(
    handle: cublasHandle_t,
    alpha: f64,
    triangle: Triangle,
    [a, b]: [RawMatrix; 2],
) -> Result<()> {
    if b.is_empty() {
        return Ok(());
    }
    if is_zero_factor::<T>(alpha) {
        // Some of cuBLAS's solvers would still divide by the diagonal. An empty product clears `b`.
        // SAFETY: the caller lends `b` for writing, and with factors of 0 nothing is read.
        return unsafe { gemm::<T, T>(handle, [0.0; 2], [a, b, b], Precision::Full) };
    }
    let (side, fill, a, b) = if b.is_column_major {
        (ffi::CUBLAS_SIDE_LEFT, fill_mode(a, triangle.is_lower()), a, b)
    } else {
        (ffi::CUBLAS_SIDE_RIGHT, fill_mode(a.t(), !triangle.is_lower()), a.t(), b.t())
    };
    let diagonal =
        if triangle.is_unit() { ffi::CUBLAS_DIAG_UNIT } else { ffi::CUBLAS_DIAG_NON_UNIT };
    let alpha = Factor::new::<T>(alpha);
    // SAFETY: the function and the factor are those for `T`, and the caller lends both matrices.
    unsafe {
        by_type!(T: cublasStrsm_v2, cublasDtrsm_v2,
            handle, side, fill, operation(a), diagonal, b.rows, b.columns,
            alpha.as_ptr().cast(), a.first(), a.pitch, b.first(), b.pitch,
        )
    }
}

/// The bytes of workspace that a call of cuSOLVER wants.
#[derive(Clone, Copy, Default)]
struct WorkspaceSizes {
    device: usize,
    host: usize,
}

/// Checks that the device workspace is large enough, and runs `call` with a host workspace.
///
/// cuSOLVER may use the host workspace until its work has ended, so if it wants any, this
/// synchronises the stream. That fails under stream capture, which keeps such a call out of CUDA
/// Graphs.
fn with_workspaces(
    lane: &RawLane<'_>,
    workspace: Workspace,
    wanted: WorkspaceSizes,
    call: impl FnOnce(*mut c_void) -> Result<()>,
) -> Result<()> {
    let what = "the workspace that cuSOLVER wants, in bytes,";
    ErrorKind::limit(what, wanted.device as u128, workspace.bytes)?;
    if wanted.host == 0 {
        return call(null_mut());
    }
    let mut host = vec![0u128; wanted.host.div_ceil(size_of::<u128>())];
    let called = call(host.as_mut_ptr().cast());
    called.and(synchronize(lane).inspect_err(|_| std::mem::forget(host)))
}

/// # Safety
/// The handle is the lane's, and the op may update `a`, which is square.
pub(super) unsafe fn potrf<T: Real>(
    handle: cusolverDnHandle_t,
    a: RawMatrix,
    lane: &RawLane<'_>,
) -> Result<()> {
    let (fill, n, pitch) = (fill_mode(a, true), a.rows.into(), a.pitch.into());
    let factor = |workspace: Workspace| {
        let mut wanted = WorkspaceSizes::default();
        // SAFETY: the handle is live, and the query writes only the two fields of `wanted`.
        unsafe {
            ffi::cusolverDnXpotrf_bufferSize(
                handle,
                DEFAULT_PARAMS,
                fill,
                n,
                T::CUDA,
                a.first(),
                pitch,
                T::CUDA,
                &raw mut wanted.device,
                &raw mut wanted.host,
            )
        }?;
        // SAFETY: the caller lends `a`, the status is the op's, and both workspaces are as large as
        // cuSOLVER has asked.
        with_workspaces(lane, workspace, wanted, |host| unsafe {
            ffi::cusolverDnXpotrf(
                handle,
                DEFAULT_PARAMS,
                fill,
                n,
                T::CUDA,
                a.first(),
                pitch,
                T::CUDA,
                device_pointer(workspace.start),
                wanted.device,
                host,
                wanted.host,
                device_pointer(workspace.status),
            )
        })
    };
    // SAFETY: the caller lends `a`, which is square.
    unsafe { around_cholesky::<T>(lane, a, factor) }
}

/// # Safety
/// The handle is the lane's, and the op may update `a`, which is square and column-major, and write
/// an `i64` for each of its rows at `pivots`.
pub(super) unsafe fn getrf<T: Real>(
    handle: cusolverDnHandle_t,
    a: RawMatrix,
    pivots: u64,
    lane: &RawLane<'_>,
) -> Result<()> {
    let (n, pitch) = (a.rows.into(), a.pitch.into());
    let factor = |workspace: Workspace| {
        let mut wanted = WorkspaceSizes::default();
        // SAFETY: the handle is live, and the query writes only the two fields of `wanted`.
        unsafe {
            ffi::cusolverDnXgetrf_bufferSize(
                handle,
                DEFAULT_PARAMS,
                n,
                n,
                T::CUDA,
                a.first(),
                pitch,
                T::CUDA,
                &raw mut wanted.device,
                &raw mut wanted.host,
            )
        }?;
        // SAFETY: the caller lends `a` and the pivots, the status is the op's, and both workspaces
        // are as large as cuSOLVER has asked.
        with_workspaces(lane, workspace, wanted, |host| unsafe {
            ffi::cusolverDnXgetrf(
                handle,
                DEFAULT_PARAMS,
                n,
                n,
                T::CUDA,
                a.first(),
                pitch,
                device_pointer(pivots),
                T::CUDA,
                device_pointer(workspace.start),
                wanted.device,
                host,
                wanted.host,
                device_pointer(workspace.status),
            )
        })
    };
    // SAFETY: the caller lends `a`, which is square and column-major, and the pivots.
    unsafe { around_lu::<T>(lane, a, pivots, factor) }
}

/// # Safety
/// The handle is the lane's, and the op may read `lu` and the pivots that [`getrf`] wrote for as
/// many rows, and update `b`, which is column-major and has as many too.
pub(super) unsafe fn getrs<T: Real>(
    handle: cusolverDnHandle_t,
    [lu, b]: [RawMatrix; 2],
    pivots: u64,
    lane: &RawLane<'_>,
) -> Result<()> {
    if b.is_empty() {
        return Ok(());
    }
    // SAFETY: the caller lends both matrices and the pivots, which name rows of `b`. The status is
    // the op's.
    unsafe {
        ffi::cusolverDnXgetrs(
            handle,
            DEFAULT_PARAMS,
            operation(lu),
            lu.rows.into(),
            b.columns.into(),
            T::CUDA,
            lu.first(),
            lu.pitch.into(),
            device_pointer(pivots),
            T::CUDA,
            b.first(),
            b.pitch.into(),
            device_pointer(Workspace::of(lane).status),
        )
    }
}

/// Blocks until the work on the lane's stream has ended.
fn synchronize(lane: &RawLane<'_>) -> Result<()> {
    // SAFETY: a lane's stream is valid, and its context current, for as long as it is lent.
    unsafe { cu!(cuStreamSynchronize(lane.stream().cast())) }
}
