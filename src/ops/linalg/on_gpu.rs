//! The calls into cuBLAS and cuSOLVER, which know only column-major matrices. A row-major one is the
//! transpose of such a one.
//!
//! Each is `unsafe`: the handle is that library's, the shapes match, and the memory is the caller's.
//!
//! No library is called for an empty result. cuSOLVER's `getrf` would launch no blocks and report
//! success, and a later call on that thread would fail with the error of that launch.

use std::ffi::c_void;

use super::Triangle;
use super::matrix::Placed;
use super::pivots::{Room, around_cholesky, around_lu};
use crate::backend::cuda::vendor::{synchronize, vendor};
use crate::device::Library::{Blas, Solver};
use crate::error::{ErrorKind, Result};
use crate::graph::RawLane;
use crate::ops::float::{factor, is_double, is_zero_factor};
use crate::ops::{Float, Real};

type Handle = *mut c_void;

const DEFAULT_PARAMS: *mut c_void = std::ptr::null_mut();
const DEFAULT_ALGORITHM: i32 = -1;

fn named<T>(single: &'static str, double: &'static str) -> &'static str {
    if is_double::<T>() { double } else { single }
}

/// `CUBLAS_OP_N` or `CUBLAS_OP_T`.
fn operation(matrix: Placed) -> i32 {
    (!matrix.is_column_major).into()
}

/// `CUBLAS_FILL_MODE_LOWER` or `CUBLAS_FILL_MODE_UPPER`.
fn fill_mode(matrix: Placed, is_lower: bool) -> i32 {
    (is_lower != matrix.is_column_major).into()
}

/// The factors and the inner dimension of a product. One that is empty or has an `alpha` of 0 is
/// passed as both, so that no kernel of cuBLAS can multiply a NaN or an infinity by 0.
fn product_terms<T>([alpha, beta]: [f64; 2], inner: i32) -> ([u64; 2], i32) {
    let (alpha, inner) =
        if inner == 0 || is_zero_factor::<T>(alpha) { (0.0, 0) } else { (alpha, inner) };
    ([alpha, beta].map(factor::<T>), inner)
}

pub(super) unsafe fn gemm<T: Float>(
    handle: Handle,
    factors: [f64; 2],
    [a, b, c]: [Placed; 3],
    is_tf32: bool,
) -> Result<()> {
    if c.is_empty() {
        return Ok(());
    }
    let [a, b, c] = if c.is_column_major { [a, b, c] } else { [b.t(), a.t(), c.t()] };
    let (([alpha, beta], inner), kind) = (product_terms::<T>(factors, a.columns), T::CUDA);
    let compute: i32 = if is_double::<T>() {
        70
    } else if is_tf32 {
        77
    } else {
        68
    };
    // SAFETY: see the module.
    unsafe {
        match c.batch {
            1 => vendor!(
                Blas,
                "cublasGemmEx",
                handle,
                operation(a),
                operation(b),
                c.rows,
                c.columns,
                inner,
                &raw const alpha,
                a.address,
                kind,
                a.pitch,
                b.address,
                kind,
                b.pitch,
                &raw const beta,
                c.address,
                kind,
                c.pitch,
                compute,
                DEFAULT_ALGORITHM
            ),
            batch => vendor!(
                Blas,
                "cublasGemmStridedBatchedEx",
                handle,
                operation(a),
                operation(b),
                c.rows,
                c.columns,
                inner,
                &raw const alpha,
                a.address,
                kind,
                a.pitch,
                a.stride,
                b.address,
                kind,
                b.pitch,
                b.stride,
                &raw const beta,
                c.address,
                kind,
                c.pitch,
                c.stride,
                batch,
                compute,
                DEFAULT_ALGORITHM
            ),
        }
    }
}

pub(super) unsafe fn syrk<T>(handle: Handle, factors: [f64; 2], [a, c]: [Placed; 2]) -> Result<()> {
    if c.is_empty() {
        return Ok(());
    }
    let ([alpha, beta], inner) = product_terms::<T>(factors, a.columns);
    // SAFETY: see the module.
    unsafe {
        vendor!(
            Blas,
            named::<T>("cublasSsyrk_v2", "cublasDsyrk_v2"),
            handle,
            fill_mode(c, true),
            operation(a),
            a.rows,
            inner,
            &raw const alpha,
            a.address,
            a.pitch,
            &raw const beta,
            c.address,
            c.pitch
        )
    }
}

pub(super) unsafe fn trsm<T: Real>(
    handle: Handle,
    alpha: f64,
    triangle: Triangle,
    [a, b]: [Placed; 2],
) -> Result<()> {
    if b.is_empty() {
        return Ok(());
    }
    if is_zero_factor::<T>(alpha) {
        // Some of cuBLAS's solvers would still divide by the diagonal. An empty product clears `b`.
        // SAFETY: the caller lends `b` for writing, and with factors of 0 nothing is read.
        return unsafe { gemm::<T>(handle, [0.0; 2], [a, b, b], false) };
    }
    let (is_from_right, alpha) = (!b.is_column_major, factor::<T>(alpha));
    let [a, b] = if is_from_right { [a.t(), b.t()] } else { [a, b] };
    let fill = fill_mode(a, triangle.is_lower() != is_from_right);
    // SAFETY: see the module.
    unsafe {
        vendor!(
            Blas,
            named::<T>("cublasStrsm_v2", "cublasDtrsm_v2"),
            handle,
            i32::from(is_from_right),
            fill,
            operation(a),
            i32::from(triangle.is_unit()),
            b.rows,
            b.columns,
            &raw const alpha,
            a.address,
            a.pitch,
            b.address,
            b.pitch
        )
    }
}

/// Runs a call of cuSOLVER that wants workspaces of these sizes. It is given the host's.
///
/// cuSOLVER may use that until its work has ended, so the stream is waited for if it wants any.
/// The wait fails under stream capture, which keeps such a call out of recordings.
fn with_workspaces(
    lane: &RawLane<'_>,
    room: Room,
    [device_bytes, host_bytes]: [usize; 2],
    call: impl FnOnce(*mut c_void) -> Result<()>,
) -> Result<()> {
    ErrorKind::limit(
        "the workspace that cuSOLVER wants, in bytes,",
        device_bytes as u128,
        room.bytes,
    )?;
    if host_bytes == 0 {
        return call(std::ptr::null_mut());
    }
    let mut host = vec![0u128; host_bytes.div_ceil(size_of::<u128>())];
    let called = call(host.as_mut_ptr().cast());
    called.and(synchronize(lane).inspect_err(|_| std::mem::forget(host)))
}

pub(super) unsafe fn potrf<T: Real>(handle: Handle, a: Placed, lane: &RawLane<'_>) -> Result<()> {
    let (fill, n, pitch, kind) =
        (fill_mode(a, true), i64::from(a.rows), i64::from(a.pitch), T::CUDA);
    let (mut device, mut host) = (0usize, 0usize);
    // SAFETY: see the module.
    unsafe {
        around_cholesky::<T>(lane, a, |room| {
            vendor!(
                Solver,
                "cusolverDnXpotrf_bufferSize",
                handle,
                DEFAULT_PARAMS,
                fill,
                n,
                kind,
                a.address,
                pitch,
                kind,
                &raw mut device,
                &raw mut host
            )?;
            with_workspaces(lane, room, [device, host], |on_host| {
                vendor!(
                    Solver,
                    "cusolverDnXpotrf",
                    handle,
                    DEFAULT_PARAMS,
                    fill,
                    n,
                    kind,
                    a.address,
                    pitch,
                    kind,
                    room.start,
                    device,
                    on_host,
                    host,
                    room.status
                )
            })
        })
    }
}

pub(super) unsafe fn getrf<T: Real>(
    handle: Handle,
    a: Placed,
    pivots: u64,
    lane: &RawLane<'_>,
) -> Result<()> {
    let (n, pitch, kind) = (i64::from(a.rows), i64::from(a.pitch), T::CUDA);
    let (mut device, mut host) = (0usize, 0usize);
    // SAFETY: see the module.
    unsafe {
        around_lu::<T>(lane, a, pivots, |room| {
            vendor!(
                Solver,
                "cusolverDnXgetrf_bufferSize",
                handle,
                DEFAULT_PARAMS,
                n,
                n,
                kind,
                a.address,
                pitch,
                kind,
                &raw mut device,
                &raw mut host
            )?;
            with_workspaces(lane, room, [device, host], |on_host| {
                vendor!(
                    Solver,
                    "cusolverDnXgetrf",
                    handle,
                    DEFAULT_PARAMS,
                    n,
                    n,
                    kind,
                    a.address,
                    pitch,
                    pivots,
                    kind,
                    room.start,
                    device,
                    on_host,
                    host,
                    room.status
                )
            })
        })
    }
}

pub(super) unsafe fn getrs<T: Float>(
    handle: Handle,
    [lu, b]: [Placed; 2],
    pivots: u64,
    lane: &RawLane<'_>,
) -> Result<()> {
    if b.is_empty() {
        return Ok(());
    }
    let (info, kind) = (Room::of(lane).status, T::CUDA);
    let [n, columns, lu_pitch, b_pitch] = [lu.rows, b.columns, lu.pitch, b.pitch].map(i64::from);
    // SAFETY: see the module.
    unsafe {
        vendor!(
            Solver,
            "cusolverDnXgetrs",
            handle,
            DEFAULT_PARAMS,
            operation(lu),
            n,
            columns,
            kind,
            lu.address,
            lu_pitch,
            pivots,
            kind,
            b.address,
            b_pitch,
            info
        )
    }
}
