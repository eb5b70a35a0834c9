//! Dense linear algebra: cuBLAS and cuSOLVER on a GPU, and twins on the CPU.
//!
//! The functions here neither fail nor panic: [`Graph::add`] refuses an op whose shapes do not
//! match, or whose result overlaps an operand. Any matrix may be row-major or column-major unless
//! an op says otherwise. For the other triangle, or to solve from the right, pass transposes.
//!
//! ```
//! use overlane::{Executor, Graph, ops::linalg::{self, Matrix}};
//!
//! let mut graph = Graph::new();
//! let (a, c) = (graph.input::<f32>("a", 6), graph.output::<f32>("c", 4));
//! let matrix = Matrix::row_major(a, 2, 3);
//! graph.add(linalg::gemm(1.0, matrix, matrix.t(), 0.0, Matrix::row_major(c, 2, 2)))?;
//!
//! let program = Executor::new()?.load(graph.plan()?).wait()?;
//! let mut frame = program.frame().wait()?;
//! frame[a].copy_from_slice(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
//! assert_eq!(program.run(frame).wait()?[c], [14.0, 32.0, 32.0, 77.0]);
//! # Ok::<(), overlane::Error>(())
//! ```

mod factor;
mod matrix;
mod on_cpu;
mod on_gpu;
mod pivots;
mod products;

pub use factor::Factor;
pub use matrix::Matrix;
use matrix::MatrixArg;
pub(super) use on_cpu::Strided;
pub use products::{gemm, gemm_bias, gemm_f32, gemm_tf32, gemv};

use super::float::is_zero_factor;
use super::library::{Call, address};
use super::template::Template;
use super::{Float, Real};
use crate::base::card::{MAX_BLAS_WORKSPACE, MIN_BLAS_WORKSPACE};
use crate::base::device::Library;
use crate::base::error::{Error, ErrorKind};
use crate::graph::{Buffer, Extent, Graph, Op};
use crate::kernel::Mode;
use crate::nvidia::ffi::{cublasHandle_t, cusolverDnHandle_t};

/// cuBLAS uses its workspace for partial sums of the result, from up to about this many parts of the
/// inner dimension.
const PARTIAL_SUMS: f64 = 32.0;

/// The most workspace that a call with a result of these sizes can use. A plan cuts it down to
/// [what its card needs](crate::devices::Card::blas_workspace).
fn blas_workspace<T>(result: &[Extent]) -> u64 {
    // With more, a tiled Cholesky in `f64` takes 6% longer on Hopper.
    if size_of::<T>() == 8 {
        return MIN_BLAS_WORKSPACE;
    }
    let bytes = (PARTIAL_SUMS * volume(result) * 4.0) as u64;
    bytes.clamp(MIN_BLAS_WORKSPACE, MAX_BLAS_WORKSPACE).next_power_of_two()
}

/// The part of a square matrix that [`trsm`] reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Triangle {
    /// The diagonal and what is below it.
    Lower,
    /// The diagonal and what is above it.
    Upper,
    /// What is below the diagonal, with ones assumed on the diagonal.
    UnitLower,
    /// What is above the diagonal, with ones assumed on the diagonal.
    UnitUpper,
}

impl Triangle {
    fn is_lower(self) -> bool {
        matches!(self, Self::Lower | Self::UnitLower)
    }

    fn is_unit(self) -> bool {
        matches!(self, Self::UnitLower | Self::UnitUpper)
    }
}

/// The row exchanges of [`getrf`]. No other op can write them, so they are always in range.
#[derive(Clone, Copy, Debug)]
pub struct Pivots(Buffer<i64>);

impl Pivots {
    /// For a matrix of `n` rows, in the graph's arena.
    pub fn new(graph: &mut Graph, n: usize) -> Self {
        Self(graph.buffer("pivots", n))
    }
}

fn volume(extents: &[Extent]) -> f64 {
    extents.iter().map(|it| it.max as f64).product()
}

fn matching<A: Float, B: Float>(call: &mut Call, holds: bool, first: Matrix<A>, second: Matrix<B>) {
    if !holds {
        let follow_lengths = first.varies() && second.varies();
        let [first, second] = [format!("{first:?}"), format!("{second:?}")];
        call.note(Err(Error::shape_mismatch(first, second, follow_lengths)));
    }
}

fn single<T: Float>(call: &mut Call, matrix: Matrix<T>, mode: Mode) -> MatrixArg {
    call.ensure(matrix.count() == Extent::fixed(1), || {
        [format!("{matrix:?}"), "one matrix".into()]
    });
    matrix.pass(call, mode)
}

fn square<T: Float>(call: &mut Call, matrix: Matrix<T>, mode: Mode) -> MatrixArg {
    call.ensure(matrix.rows() == matrix.columns(), || {
        [format!("{matrix:?}"), "a square one".into()]
    });
    single(call, matrix, mode)
}

/// `c = alpha a aᵀ + beta c`, in the lower triangle of `c`. The rest of `c` stays as it is.
#[track_caller]
pub fn syrk<T: Real>(alpha: f64, a: Matrix<T>, beta: f64, c: Matrix<T>) -> Op {
    let mut call = Call::new("syrk", blas_workspace::<T>(&[c.rows(), c.columns()]));
    matching(&mut call, a.rows() == c.rows(), a, c);
    let flops = volume(&[a.rows(), a.rows(), a.columns()]);
    let both = [single(&mut call, a, Mode::Read), square(&mut call, c, Mode::Update)];
    // SAFETY: the shapes match, and the op's accesses cover both matrices.
    unsafe {
        call.op::<T>(
            Library::Blas,
            (alpha, beta, both),
            flops,
            move |handle, lane| {
                on_gpu::syrk::<T>(
                    cublasHandle_t(handle),
                    [alpha, beta],
                    both.map(|it| it.resolve(lane.values)),
                )
            },
            move |values| {
                let [a, c] = both.map(|it| Strided::<T>::of(it.resolve(values)));
                on_cpu::syrk([alpha, beta], a, c);
                Ok(())
            },
        )
    }
}

/// Solves `a x = alpha b` for a triangle of `a`, and leaves `x` in `b`. A zero on the diagonal
/// gives infinities or NaNs, and no error.
#[track_caller]
pub fn trsm<T: Real>(alpha: f64, triangle: Triangle, a: Matrix<T>, b: Matrix<T>) -> Op {
    let mut call = Call::new("trsm", blas_workspace::<T>(&[b.rows(), b.columns()]));
    matching(&mut call, a.rows() == b.rows(), a, b);
    let flops = 2.0 * volume(&[a.rows(), a.rows(), b.columns()]);
    let both = [square(&mut call, a, Mode::Read), single(&mut call, b, Mode::Update)];
    // SAFETY: the shapes match, and the op's accesses cover both matrices.
    unsafe {
        call.op::<T>(
            Library::Blas,
            (alpha, triangle, both),
            flops,
            move |handle, lane| {
                on_gpu::trsm::<T>(
                    cublasHandle_t(handle),
                    alpha,
                    triangle,
                    both.map(|it| it.resolve(lane.values)),
                )
            },
            move |values| {
                let [a, b] = both.map(|it| Strided::<T>::of(it.resolve(values)));
                b.scale(alpha);
                if !is_zero_factor::<T>(alpha) {
                    on_cpu::trsm(triangle, a, b);
                }
                Ok(())
            },
        )
    }
}

/// A workspace size for cuSOLVER: `elements`, plus 1 MiB for the status and for small matrices. A
/// plan is made without a device, so cuSOLVER cannot be asked; each call checks that this is
/// enough.
fn solver_workspace<T>(elements: f64) -> u64 {
    (elements * size_of::<T>() as f64).min(1e15) as u64 + (1 << 20)
}

/// Overwrites the lower triangle of a symmetric matrix with its Cholesky factor. The rest is
/// neither used nor changed. The run fails with [`ErrorKind::NotPositiveDefinite`] at the first
/// pivot that is 0, negative or NaN.
#[track_caller]
pub fn potrf<T: Real>(a: Matrix<T>) -> Op {
    let n = a.rows().max as f64;
    let mut call = Call::new(
        "potrf",
        solver_workspace::<T>(n * if a.is_column_major() { n.min(256.0) } else { n }),
    );
    call.failure = Some(|pivot| ErrorKind::NotPositiveDefinite { pivot });
    call.kernels.extend(pivots::CHOLESKY.map(Template::instance::<T>));
    let a = square(&mut call, a, Mode::Update);
    // SAFETY: the op's accesses cover the matrix.
    unsafe {
        // The n³/3 operations count ten times, as `potrf` runs at a tenth of the speed of `gemm`.
        call.op::<T>(
            Library::Solver,
            a,
            10.0 * n.powi(3) / 3.0,
            move |handle, lane| {
                on_gpu::potrf::<T>(cusolverDnHandle_t(handle), a.resolve(lane.values), lane)
            },
            move |values| on_cpu::potrf(Strided::<T>::of(a.resolve(values)), 0),
        )
    }
}

/// Solves `a x = b`, given the factor that [`potrf`] left in `l`, and leaves `x` in `b`.
#[track_caller]
pub fn potrs<T: Real>(l: Matrix<T>, b: Matrix<T>) -> Op {
    // Two `trsm` calls, which take either layout.
    let mut call = Call::new("potrs", MIN_BLAS_WORKSPACE);
    matching(&mut call, l.rows() == b.rows(), l, b);
    let flops = 4.0 * volume(&[l.rows(), l.rows(), b.columns()]);
    let both = [square(&mut call, l, Mode::Read), single(&mut call, b, Mode::Update)];
    // SAFETY: the shapes match, and the op's accesses cover both matrices.
    unsafe {
        call.op::<T>(
            Library::Blas,
            both,
            flops,
            move |handle, lane| {
                let [l, b] = both.map(|it| it.resolve(lane.values));
                on_gpu::trsm::<T>(cublasHandle_t(handle), 1.0, Triangle::Lower, [l, b])?;
                on_gpu::trsm::<T>(cublasHandle_t(handle), 1.0, Triangle::Upper, [l.t(), b])
            },
            move |values| {
                let [l, b] = both.map(|it| Strided::<T>::of(it.resolve(values)));
                on_cpu::trsm(Triangle::Lower, l, b);
                on_cpu::trsm(Triangle::Upper, l.t(), b);
                Ok(())
            },
        )
    }
}

fn with_pivots<T: Real>(call: &mut Call, a: Matrix<T>, pivots: Pivots, written: Matrix<T>) {
    // All captures use one cuSOLVER handle. If LU kept data in it, two replays at once would race.
    call.is_capturable = false;
    call.ensure(a.rows() == pivots.0.len().into(), || {
        [format!("{a:?}"), format!("{} pivots", pivots.0.len())]
    });
    if !written.is_column_major() {
        call.note(Err(Error::invalid(format!("{written:?} must be column-major here"))));
    }
}

/// Overwrites a square, column-major matrix with its LU factors, with partial pivoting. For a
/// row-major one, factor `a.t()`. The run fails with [`ErrorKind::Singular`] at the first pivot
/// that is exactly 0. A NaN is no error, and spreads through the factors.
#[track_caller]
pub fn getrf<T: Real>(a: Matrix<T>, pivots: Pivots) -> Op {
    let n = a.rows().max as f64;
    let mut call = Call::new("getrf", solver_workspace::<T>(n * (n + 256.0)));
    call.failure = Some(|pivot| ErrorKind::Singular { pivot });
    call.kernels.extend(pivots::LU.map(Template::instance::<T>));
    with_pivots(&mut call, a, pivots, a);
    let (a, pivots) = (square(&mut call, a, Mode::Update), call.access(pivots.0.write()));
    // SAFETY: the op's accesses cover the matrix, and a pivot for each row.
    unsafe {
        call.op::<T>(
            Library::Solver,
            (a, pivots),
            20.0 * n.powi(3) / 3.0,
            move |handle, lane| {
                on_gpu::getrf::<T>(
                    cusolverDnHandle_t(handle),
                    a.resolve(lane.values),
                    address(lane.values, pivots),
                    lane,
                )
            },
            move |values| {
                let a = Strided::<T>::of(a.resolve(values));
                on_cpu::getrf(
                    a,
                    std::slice::from_raw_parts_mut(
                        on_cpu::pointer(address(values, pivots)),
                        a.rows,
                    ),
                    0..a.rows,
                )
            },
        )
    }
}

/// Solves `a x = b`, given what [`getrf`] left in `lu`, and leaves `x` in `b`, which is
/// column-major. With `lu.t()` it solves the transposed system.
#[track_caller]
pub fn getrs<T: Real>(lu: Matrix<T>, pivots: Pivots, b: Matrix<T>) -> Op {
    let mut call = Call::new("getrs", solver_workspace::<T>(0.0));
    with_pivots(&mut call, lu, pivots, b);
    matching(&mut call, lu.rows() == b.rows(), lu, b);
    let flops = 4.0 * volume(&[lu.rows(), lu.rows(), b.columns()]);
    let both = [square(&mut call, lu, Mode::Read), single(&mut call, b, Mode::Update)];
    let pivots = call.access(pivots.0.read());
    // SAFETY: the shapes match, the op's accesses cover both matrices, and `getrf` wrote the
    // pivots.
    unsafe {
        call.op::<T>(
            Library::Solver,
            (both, pivots),
            flops,
            move |handle, lane| {
                on_gpu::getrs::<T>(
                    cusolverDnHandle_t(handle),
                    both.map(|it| it.resolve(lane.values)),
                    address(lane.values, pivots),
                    lane,
                )
            },
            move |values| {
                let [lu, b] = both.map(|it| it.resolve(values));
                let pivots = std::slice::from_raw_parts(
                    on_cpu::pointer(address(values, pivots)),
                    lu.rows as usize,
                );
                on_cpu::getrs(Strided::<T>::of(lu), !lu.is_column_major, pivots, Strided::of(b));
                Ok(())
            },
        )
    }
}
