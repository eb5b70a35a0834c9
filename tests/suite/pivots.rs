//! Factorisations of matrices with NaNs and infinities, against LAPACK's unblocked algorithms.

use std::any::type_name;

use overlane::ops::linalg::{self, Matrix, Pivots};
use overlane::ops::{self, Real};
use overlane::{Device, ErrorKind, Executor, Frame, Graph, Program};

use crate::harness::{Outcome, Suite, load};
use crate::rig::{mismatch, report};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere: cholesky_fails_just_where_lapack_does, lu_fails_just_where_lapack_does);
    tests!(suite.on_cuda: a_large_cholesky_fails_where_a_small_one_does, a_large_lu_spreads_a_nan_as_the_cpu_does);
}

const NAN: f64 = f64::NAN;
const INFINITY: f64 = f64::INFINITY;

/// Elements to replace, by row and column.
type Spoils = Vec<(usize, usize, f64)>;

/// Row-major, symmetric and diagonally dominant before it is spoiled.
fn matrix(n: usize, is_diagonal: bool, spoils: &Spoils) -> Vec<f64> {
    let beside =
        |i: usize, j: usize| if is_diagonal { 0.0 } else { (1 + (i + j) % 3) as f64 / 8192.0 };
    let mut a = Vec::from_iter(
        (0..n * n).map(|at| if at / n == at % n { 4.0 } else { beside(at / n, at % n) }),
    );
    spoils.iter().for_each(|&(i, j, value)| a[i * n + j] = value);
    a
}

fn transposed(n: usize, a: &[f64]) -> Vec<f64> {
    (0..n * n).map(|at| a[at % n * n + at / n]).collect()
}

fn cases(n: usize) -> Vec<Spoils> {
    let (early, middle, last) = (n / 5, n / 2, n - 1);
    let places =
        [(0, 0), (middle, middle), (last, last), (middle, 0), (last, early), (early, middle)];
    let singles =
        places.into_iter().flat_map(|(i, j)| [NAN, INFINITY, -INFINITY].map(|it| vec![(i, j, it)]));
    let mut all = Vec::from_iter(singles.chain([
        vec![],
        vec![(early, early, NAN), (middle, middle, -1.0)],
        vec![(early, early, -1.0), (middle, middle, NAN)],
        vec![(last, 0, NAN), (middle, middle, -1.0)],
        vec![(early, early, INFINITY), (middle, early, INFINITY)],
        vec![(middle, middle, INFINITY), (middle, early, INFINITY)],
        vec![(early, early, INFINITY), (middle, middle, INFINITY), (last, last, -1.0)],
        vec![(0, 0, 0.0), (last, 0, NAN)],
        vec![(middle, 0, 9.0), (last, early, -9.0), (last, last, NAN)],
        vec![(early, early, 0.0), (last, last, NAN)],
    ]));
    all.dedup_by_key(|spoils| format!("{spoils:?}"));
    all
}

/// The matrix with its factor in the lower triangle, or the pivot that fails.
fn cholesky(n: usize, mut a: Vec<f64>) -> Result<Vec<f64>, usize> {
    for (i, j) in (0..n).flat_map(|i| (0..=i).map(move |j| (i, j))) {
        let rest = a[i * n + j] - (0..j).map(|k| a[i * n + k] * a[j * n + k]).sum::<f64>();
        if i == j && (rest <= 0.0 || rest.is_nan()) {
            return Err(i);
        }
        a[i * n + j] = if i == j { rest.sqrt() } else { rest / a[j * n + j] };
    }
    Ok(a)
}

/// Both factors, or the first pivot that is 0. A NaN is the pivot only if it is on the diagonal.
fn lu(n: usize, mut a: Vec<f64>) -> Result<Vec<f64>, usize> {
    for k in 0..n {
        let pivot = (k..n)
            .fold(k, |best, i| if a[i * n + k].abs() > a[best * n + k].abs() { i } else { best });
        if a[pivot * n + k] == 0.0 {
            return Err(k);
        }
        (0..n).for_each(|j| a.swap(k * n + j, pivot * n + j));
        for i in k + 1..n {
            a[i * n + k] /= a[k * n + k];
            (k + 1..n).for_each(|j| a[i * n + j] -= a[i * n + k] * a[k * n + j]);
        }
    }
    Ok(a)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Method {
    RowMajorCholesky,
    ColumnMajorCholesky,
    Lu,
}

/// A row-major matrix with what LAPACK makes of it.
struct Case {
    name: String,
    given: Vec<f64>,
    expected: Result<Vec<f64>, usize>,
}

/// The frame, or the pivot that has failed.
async fn outcome(program: &Program, frame: Frame) -> overlane::Result<Result<Frame, usize>> {
    program.run(frame).await.map(Ok).map_err(overlane::Error::from).or_else(|error| {
        match *error.kind() {
            ErrorKind::NotPositiveDefinite { pivot, .. } | ErrorKind::Singular { pivot, .. } => {
                Ok(Err(pivot))
            }
            _ => Err(error),
        }
    })
}

async fn faults<T: Real>(
    gpu: &Executor,
    method: Method,
    n: usize,
    cases: &[Case],
) -> Result<Vec<String>, overlane::BoxError> {
    let mut graph = Graph::new();
    let (given, a, factors) = (
        graph.input::<f64>("given", n * n),
        graph.buffer::<T>("a", n * n),
        graph.output::<f64>("factors", n * n),
    );
    let (b, x) = (graph.buffer::<T>("b", n), graph.output::<f64>("x", n));
    graph.add(ops::cast(given, a))?;
    graph.copy(a.first(n), b)?;
    let (matrix, pivots) = (Matrix::column_major(a, n, n), Pivots::new(&mut graph, n));
    match method {
        Method::RowMajorCholesky => graph.add(linalg::potrf(matrix.t()))?,
        Method::ColumnMajorCholesky => graph.add(linalg::potrf(matrix))?,
        Method::Lu => {
            graph.add(linalg::getrf(matrix, pivots))?;
            graph.add(linalg::getrs(matrix, pivots, Matrix::column_major(b, n, 1)))?
        }
    };
    graph.add(ops::cast(a, factors))?;
    graph.add(ops::cast(b, x))?;
    let program = load(gpu, &graph, 1).await?;
    let laid =
        |a: &[f64]| if method == Method::RowMajorCholesky { a.to_vec() } else { transposed(n, a) };
    let mut faults = Vec::new();
    for case in cases {
        let mut frame = program.frame().await?;
        frame[given].copy_from_slice(&laid(&case.given));
        let got = outcome(&program, frame).await?;
        let fault = match (&got, &case.expected) {
            (Ok(got), Ok(expected)) => {
                let has_nan = |all: &[f64]| all.iter().any(|it| it.is_nan());
                let is_lost = method == Method::Lu && has_nan(expected) && !has_nan(&got[x]);
                mismatch(&laid(&got[factors]), expected, 1e-4)
                    .or(is_lost.then(|| "the solution has no NaN".into()))
            }
            (got, expected) => {
                let [got, expected] = [got.as_ref().err(), expected.as_ref().err()];
                (got != expected).then(|| format!("fails at {got:?}, not {expected:?}"))
            }
        };
        faults
            .extend(fault.map(|it| format!("{method:?} {} {}: {it}", type_name::<T>(), case.name)));
    }
    Ok(faults)
}

async fn check(
    gpu: &Executor,
    methods: &[Method],
    reference: fn(usize, Vec<f64>) -> Result<Vec<f64>, usize>,
) -> Outcome {
    // cuSOLVER has other kernels for larger matrices.
    let sizes: &[usize] = if gpu.device().is_gpu() { &[1, 2, 7, 33, 150] } else { &[1, 2, 7, 33] };
    let mut all = Vec::new();
    for &n in sizes {
        let case = |is_diagonal, spoils: &Spoils| {
            let given = matrix(n, is_diagonal, spoils);
            let name = format!("{n} {} {spoils:?}", if is_diagonal { "diagonal" } else { "dense" });
            Case { name, expected: reference(n, given.clone()), given }
        };
        let cases =
            Vec::from_iter(cases(n).iter().flat_map(|it| [case(false, it), case(true, it)]));
        for &method in methods {
            all.extend(faults::<f32>(gpu, method, n, &cases).await?);
            all.extend(faults::<f64>(gpu, method, n, &cases).await?);
        }
    }
    report(all)
}

async fn cholesky_fails_just_where_lapack_does(gpu: Executor) -> Outcome {
    check(&gpu, &[Method::RowMajorCholesky, Method::ColumnMajorCholesky], cholesky).await
}

async fn lu_fails_just_where_lapack_does(gpu: Executor) -> Outcome {
    check(&gpu, &[Method::Lu], lu).await
}

/// cuSOLVER works in blocks at these sizes, and the plain loops would take too long.
async fn a_large_cholesky_fails_where_a_small_one_does(gpu: Executor) -> Outcome {
    const SMALL: usize = 7;
    let mut faults = Vec::new();
    for (n, is_row_major) in [(520, true), (520, false), (2100, true), (2100, false)] {
        let mut graph = Graph::new();
        let (given, a) = (graph.input::<f32>("given", n * n), graph.buffer::<f32>("a", n * n));
        let max = graph.output::<f32>("max", 1);
        let factor =
            if is_row_major { Matrix::row_major(a, n, n) } else { Matrix::column_major(a, n, n) };
        graph.copy(given, a)?;
        graph.add(linalg::potrf(factor))?;
        graph.add(ops::max(a, max))?;
        let program = load(&gpu, &graph, 1).await?;
        let sound = Vec::from_iter(matrix(n, false, &Vec::new()).into_iter().map(|it| it as f32));
        let enlarged = |pivot| {
            [(0, 0), (SMALL / 5, n / 5), (SMALL / 2, n / 2), (SMALL - 1, n - 1)]
                .into_iter()
                .find(|it| it.0 == pivot)
                .unwrap()
                .1
        };
        for small in cases(SMALL) {
            let mut frame = program.frame().await?;
            frame[given].copy_from_slice(&sound);
            for &(i, j, value) in &small {
                let (i, j) = (enlarged(i), enlarged(j));
                frame[given][if is_row_major { i * n + j } else { j * n + i }] = value as f32;
            }
            let got = outcome(&program, frame).await?.map(|frame| frame[max][0].is_nan());
            let expected = cholesky(SMALL, matrix(SMALL, false, &small));
            let expected =
                expected.map(|factor| factor.iter().any(|it| it.is_nan())).map_err(enlarged);
            if got != expected {
                faults.push(format!("{n} {is_row_major} {small:?}: {got:?}, not {expected:?}"));
            }
        }
    }
    report(faults)
}

/// There are more columns than blocks, more rows than threads, and row exchanges throughout.
async fn a_large_lu_spreads_a_nan_as_the_cpu_does(gpu: Executor) -> Outcome {
    const N: usize = 1100;
    let mut graph = Graph::new();
    let (given, a) = (graph.input::<f64>("given", N * N), graph.output::<f64>("a", N * N));
    let pivots = Pivots::new(&mut graph, N - 1);
    graph.copy(given, a)?;
    graph.add(linalg::getrf(Matrix::column_major(a, N, N).block(1.., 1..), pivots))?;
    let mut random = fastrand::Rng::with_seed(1);
    let mut spoiled = Vec::from_iter((0..N * N).map(|_| random.f64() - 0.5));
    spoiled[(N - 20) * N + 700] = NAN;
    let mut factors = Vec::new();
    for executor in [gpu, Executor::open(Device::Cpu)?] {
        let program = load(&executor, &graph, 1).await?;
        let mut frame = program.frame().await?;
        frame[given].copy_from_slice(&spoiled);
        factors.push(program.run(frame).await?[a].to_vec());
    }
    report(mismatch(&factors[0], &factors[1], 1e-8))
}
