//! The ops of cuBLAS and cuSOLVER and their twins, against plain loops in `f64`.

use overlane::half::{bf16, f16};
use overlane::ops::linalg::{self, Matrix, Pivots, Triangle};
use overlane::ops::{Float, Holds, Real};
use overlane::{Buffer, ErrorKind, Executor, Graph, Grid, Kernel, Op};

use crate::harness::{Outcome, Suite, load};
use crate::rig::{Rig, mismatch, number, report, run_all};

pub fn register(suite: &mut Suite) {
    tests!(suite.plain: shapes_are_checked_when_the_op_is_added, blocks_that_are_apart_do_not_order_each_other, the_workspace_goes_by_the_product_the_card_and_the_budget);
    tests!(suite.on_cuda: a_matrix_of_more_than_2_to_the_31_elements_is_factored);
    tests!(suite.everywhere:
        products_agree_in_every_type_layout_and_batch,
        a_product_can_have_a_bias_and_a_wider_result,
        triangular_ops_and_factorisations_agree,
        factors_of_zero_hide_nans_and_others_spread_them,
        ops_on_empty_matrices_harm_no_later_op,
        a_bad_pivot_fails_the_run_with_its_op_and_harms_no_later_run,
    );
}

type Dense = Vec<Vec<f64>>;

fn dense(rows: usize, columns: usize, mut element: impl FnMut(usize, usize) -> f64) -> Dense {
    (0..rows).map(|i| (0..columns).map(|j| element(i, j)).collect()).collect()
}

fn transposed(a: &Dense) -> Dense {
    dense(a[0].len(), a.len(), |i, j| a[j][i])
}

fn times(a: &Dense, b: &Dense) -> Dense {
    dense(a.len(), b[0].len(), |i, j| (0..b.len()).map(|k| a[i][k] * b[k][j]).sum())
}

/// Where the elements of a batch of matrices lie in their buffer, which has other numbers around them.
struct Laid<T> {
    matrix: Matrix<T>,
    buffer: Buffer<T>,
    contents: Vec<f64>,
    /// Of the batch, the rows and the columns.
    steps: [usize; 3],
}

const START: usize = 3;

impl Rig {
    fn lay<T: Float>(&mut self, batch: &[Dense], is_column_major: Option<bool>) -> Laid<T> {
        let (rows, columns) = (batch[0].len(), batch[0][0].len());
        let is_column_major = is_column_major.unwrap_or(self.random.bool());
        let [lines, line] = if is_column_major { [columns, rows] } else { [rows, columns] };
        let pitch = line * batch.len() + self.random.usize(..3);
        let stride = [line, lines * pitch, lines * pitch + 5][self.random.usize(..3)];
        let steps = if is_column_major { [stride, 1, pitch] } else { [stride, pitch, 1] };
        let mut contents = Vec::from_iter(
            (0..START + batch.len() * (lines * pitch + 5)).map(|_| number(&mut self.random)),
        );
        place(&mut contents, steps, batch);
        let buffer = self.give(&contents);
        let make = if is_column_major { Matrix::column_major } else { Matrix::row_major };
        Laid {
            matrix: make(buffer.range(START..), rows, columns)
                .pitch(pitch)
                .batch(batch.len(), stride),
            buffer,
            contents,
            steps,
        }
    }

    /// Nothing around the matrices may change.
    fn expect_in<T: Float>(&mut self, op: Op, laid: &mut Laid<T>, batch: &[Dense]) -> Outcome {
        place(&mut laid.contents, laid.steps, batch);
        self.expect(op, laid.buffer, laid.contents.clone())
    }

    fn matrix(&mut self, rows: usize, columns: usize) -> Dense {
        dense(rows, columns, |_, _| number(&mut self.random))
    }
}

fn place(contents: &mut [f64], steps: [usize; 3], batch: &[Dense]) {
    for (nth, matrix) in batch.iter().enumerate() {
        for (i, row) in matrix.iter().enumerate() {
            row.iter().enumerate().for_each(|(j, &it)| {
                contents[START + nth * steps[0] + i * steps[1] + j * steps[2]] = it
            });
        }
    }
}

type Gemm<T> = fn(f64, Matrix<T>, Matrix<T>, f64, Matrix<T>) -> Op;

fn products<T: Float>(gemm: Gemm<T>) -> Result<Rig, overlane::BoxError> {
    let mut rig = Rig::new(size_of::<T>() as u64);
    for nth in 0..24 {
        let ([m, n, k], count) =
            ([(); 3].map(|()| [1, 2, 7, 16, 33][rig.random.usize(..5)]), 1 + nth % 3);
        let mut batch =
            |count, rows, columns| Vec::from_iter((0..count).map(|_| rig.matrix(rows, columns)));
        let (a, b, c) = (
            batch(count, m, k),
            batch(if nth % 2 == 0 { count } else { 1 }, k, n),
            batch(count, m, n),
        );
        let beta = [0.0, -0.5][nth / 12];
        let expected = Vec::from_iter((0..count).map(|at| {
            let product = times(&a[at], &b[at % b.len()]);
            dense(m, n, |i, j| 1.5 * product[i][j] + beta * c[at][i][j])
        }));
        let [a, b, mut c] = [a, b, c].map(|it| rig.lay::<T>(&it, None));
        rig.expect_in(gemm(1.5, a.matrix, b.matrix, beta, c.matrix), &mut c, &expected)?;
    }
    for _ in 0..4 {
        let (a, x, y) = (rig.matrix(9, 5), rig.matrix(1, 5), rig.matrix(1, 9));
        let expected = Vec::from_iter(
            times(&a, &transposed(&x)).iter().zip(&y[0]).map(|(ax, y)| 2.0 * ax[0] + y),
        );
        let (a, x, y) = (rig.lay::<T>(&[a], None), rig.give::<T>(&x[0]), rig.give::<T>(&y[0]));
        rig.expect(linalg::gemv(2.0, a.matrix, x, 1.0, y), y, expected)?;
    }
    let c = rig.give::<T>(&[1.0; 4]);
    let (nothing, square) = (Matrix::row_major(c.range(..0), 2, 0), Matrix::row_major(c, 2, 2));
    rig.expect(gemm(1.0, nothing, nothing.t(), 3.0, square), c, vec![3.0; 4])?;
    Ok(rig)
}

fn biased<T: Float, C: Holds<T>>() -> Result<Rig, overlane::BoxError>
where
    f32: Holds<T>,
{
    let mut rig = Rig::new(3);
    for nth in 0..12 {
        let ([m, n, k], count) =
            ([(); 3].map(|()| [1, 7, 16, 33][rig.random.usize(..4)]), 1 + nth % 3);
        let mut batch =
            |rows, columns| Vec::from_iter((0..count).map(|_| rig.matrix(rows, columns)));
        let (a, b, old) = (batch(m, k), batch(k, n), batch(m, n));
        let bias = rig.matrix(1, n).remove(0);
        let plus = |term: &dyn Fn(usize, usize, usize) -> f64| {
            Vec::from_iter((0..count).map(|at| {
                let product = times(&a[at], &b[at]);
                dense(m, n, |i, j| 2.0 * product[i][j] + term(at, i, j))
            }))
        };
        let (with_bias, with_old) = (plus(&|_, _, j| bias[j]), plus(&|at, i, j| old[at][i][j]));
        let [a, b] = [&a, &b].map(|it| rig.lay::<T>(it, None).matrix);
        let (mut c, mut wide, bias) =
            (rig.lay::<C>(&old, None), rig.lay::<f32>(&old, None), rig.give::<C>(&bias));
        rig.expect_in(linalg::gemm_bias(2.0, a, b, bias, c.matrix), &mut c, &with_bias)?;
        rig.expect_in(linalg::gemm_f32(2.0, a, b, 1.0, wide.matrix), &mut wide, &with_old)?;
    }
    Ok(rig)
}

async fn a_product_can_have_a_bias_and_a_wider_result(gpu: Executor) -> Outcome {
    // All these sums are exact in `f32`, and not in half precision.
    let exact =
        [biased::<f32, f32>()?, biased::<f16, f32>()?, biased::<bf16, f32>()?].map(|it| (it, 0.0));
    run_all(
        &gpu,
        exact.into_iter().chain([(biased::<f16, f16>()?, 1e-3), (biased::<bf16, bf16>()?, 8e-3)]),
    )
    .await?;
    let mut graph = Graph::new();
    let [a, c] = ["a", "c"].map(|name| graph.slot::<f32>(name, 6));
    let (a, square) = (Matrix::row_major(a, 2, 3), Matrix::row_major(c.first(4), 2, 2));
    let refused = graph.add(linalg::gemm_bias(1.0, a, a.t(), c.range(5..), square));
    assert_error!(refused, ErrorKind::ShapeMismatch { .. }, "1 × 1", "2 × 2");
    Ok(())
}

fn the_workspace_goes_by_the_product_the_card_and_the_budget() -> Outcome {
    let mebibytes = |side: usize, options: overlane::PlanOptions| -> overlane::Result<u64> {
        let mut graph = Graph::new();
        let [a, c] = ["a", "c"]
            .map(|name| Matrix::row_major(graph.slot::<f32>(name, side * side), side, side));
        graph.add(linalg::gemm(1.0, a, a, 0.0, c))?;
        graph.repeat("again", 2, |body| body.add(linalg::gemm(1.0, c, c, 0.0, a)).map(drop))?;
        Ok(graph.plan_with(options.check(true))?.memory().device.get() >> 20)
    };
    let (new, mut older) = (overlane::PlanOptions::new, overlane::devices::Card::default());
    older.blas_workspace = 4 << 20;
    assert_eq!([mebibytes(64, new())?, mebibytes(2048, new())?], [4, 32]);
    assert_eq!(
        [mebibytes(2048, new().card(older))?, mebibytes(2048, new().budget(5 << 20))?],
        [4, 4]
    );
    let mut graph = Graph::new();
    let [a, c] =
        ["a", "c"].map(|name| Matrix::row_major(graph.slot::<f64>(name, 1 << 22), 2048, 2048));
    graph.add(linalg::gemm(1.0, a, a, 0.0, c))?;
    assert_eq!(graph.plan()?.memory().device.get(), 4 << 20);
    Ok(())
}

async fn products_agree_in_every_type_layout_and_batch(gpu: Executor) -> Outcome {
    products::<f64>(linalg::gemm)?.run(&gpu, 1e-14).await?;
    products::<f32>(linalg::gemm)?.run(&gpu, 1e-6).await?;
    products::<f32>(linalg::gemm_tf32)?.run(&gpu, 1e-3).await?;
    products::<f16>(linalg::gemm)?.run(&gpu, 1e-3).await?;
    products::<bf16>(linalg::gemm)?.run(&gpu, 8e-3).await?;
    // TF32 would lose the last bit of each factor.
    let (mut rig, fine) = (Rig::new(0), 1.0 + 2f64.powi(-12));
    let [a, c] = [fine, 0.0].map(|it| rig.give::<f32>(&[it; 128 * 128]));
    let [matrix, product] = [a, c].map(|it| Matrix::row_major(it, 128, 128));
    rig.expect(
        linalg::gemm(1.0, matrix, matrix, 0.0, product),
        c,
        vec![128.0 * fine * fine; 128 * 128],
    )?;
    rig.run(&gpu, 1e-5).await
}

/// Each solve is given the product of its matrix with a known solution.
fn triangular<T: Real>() -> Result<Rig, overlane::BoxError> {
    let mut rig = Rig::new(size_of::<T>() as u64);
    for (nth, n) in [1, 2, 9, 21, 37, 70].repeat(2).into_iter().enumerate() {
        let (full, x) = (rig.matrix(n, n), rig.matrix(n, 1 + nth % 4));
        let full =
            dense(n, n, |i, j| if i == j { 2.0 + full[i][j] / 2.0 } else { full[i][j] / 8.0 });
        let part = |keeps: fn(usize, usize) -> bool, is_unit| {
            dense(n, n, |i, j| {
                if i == j && is_unit { 1.0 } else { full[i][j] * f64::from(u8::from(keeps(i, j))) }
            })
        };
        let (lower, upper): (fn(_, _) -> _, fn(_, _) -> _) = (|i, j| i >= j, |i, j| i <= j);
        let (a, solution) =
            (rig.lay::<T>(std::slice::from_ref(&full), None), std::slice::from_ref(&x));
        let triangles = [
            (Triangle::Lower, lower, false),
            (Triangle::Upper, upper, false),
            (Triangle::UnitLower, lower, true),
            (Triangle::UnitUpper, upper, true),
        ];
        for (triangle, keeps, is_unit) in triangles {
            let mut b = rig.lay::<T>(&[times(&part(keeps, is_unit), &x)], None);
            rig.expect_in(
                linalg::trsm(2.0, triangle, a.matrix, b.matrix),
                &mut b,
                &[dense(n, x[0].len(), |i, j| 2.0 * x[i][j])],
            )?;
        }

        let (square, l) = (times(&x, &transposed(&x)), part(lower, false));
        let (tall, mut c) =
            (rig.lay::<T>(solution, None), rig.lay::<T>(std::slice::from_ref(&full), None));
        let updated =
            dense(n, n, |i, j| if i >= j { 0.5 * full[i][j] - square[i][j] } else { full[i][j] });
        rig.expect_in(linalg::syrk(-1.0, tall.matrix, 0.5, c.matrix), &mut c, &[updated])?;

        let symmetric = times(&l, &transposed(&l));
        let with_junk_above =
            |it: &Dense| [dense(n, n, |i, j| if i >= j { it[i][j] } else { -7.0 })];
        let (mut a, mut b) = (
            rig.lay::<T>(&with_junk_above(&symmetric), None),
            rig.lay::<T>(&[times(&symmetric, &x)], None),
        );
        rig.expect_in(linalg::potrf(a.matrix), &mut a, &with_junk_above(&l))?;
        rig.expect_in(linalg::potrs(a.matrix, b.matrix), &mut b, solution)?;

        let mut shuffled = full.clone();
        rig.random.shuffle(&mut shuffled);
        let (lu, pivots) = (
            rig.lay::<T>(std::slice::from_ref(&shuffled), Some(true)).matrix,
            Pivots::new(&mut rig.graph, n),
        );
        rig.graph.add(linalg::getrf(lu, pivots))?;
        for (lu, a) in [(lu, shuffled.clone()), (lu.t(), transposed(&shuffled))] {
            let mut b = rig.lay::<T>(&[times(&a, &x)], Some(true));
            rig.expect_in(linalg::getrs(lu, pivots, b.matrix), &mut b, solution)?;
        }
    }
    Ok(rig)
}

async fn triangular_ops_and_factorisations_agree(gpu: Executor) -> Outcome {
    triangular::<f64>()?.run(&gpu, 1e-13).await?;
    triangular::<f32>()?.run(&gpu, 1e-5).await
}

const NAN: f64 = f64::NAN;
const INFINITY: f64 = f64::INFINITY;

impl Rig {
    /// A matrix with a NaN and both infinities, where it has room.
    fn spoiled(&mut self, rows: usize, columns: usize) -> Dense {
        let mut matrix = self.matrix(rows, columns);
        for special in [INFINITY, -INFINITY, NAN] {
            matrix[self.random.usize(..rows)][self.random.usize(..columns)] = special;
        }
        matrix
    }
}

/// `factor * value` as BLAS has it, where 0 times anything is 0.
fn scaled(factor: f64, value: f64) -> f64 {
    if factor == 0.0 { 0.0 } else { factor * value }
}

const FACTORS: [[f64; 2]; 5] = [[0.0, 0.0], [0.0, 1.0], [0.0, 2.0], [1.0, 0.0], [-1.0, 1.0]];

fn spoiled_products<T: Float>() -> Result<Rig, overlane::BoxError> {
    let mut rig = Rig::new(0);
    for [alpha, beta] in FACTORS {
        for [m, n, k, count] in [[1, 1, 1, 1], [9, 1, 5, 1], [7, 5, 3, 2], [40, 48, 32, 1]] {
            let [a, b, c] =
                [(m, k), (k, n), (m, n)].map(|(rows, columns)| rig.spoiled(rows, columns));
            let product = times(&a, &b);
            let expected = dense(m, n, |i, j| scaled(alpha, product[i][j]) + scaled(beta, c[i][j]));
            let [a, b, mut c] = [a, b, c].map(|it| rig.lay::<T>(&vec![it; count], None));
            let op = linalg::gemm(alpha, a.matrix, b.matrix, beta, c.matrix);
            rig.expect_in(
                op.named(format!("gemm {alpha} {beta} {m}")),
                &mut c,
                &vec![expected; count],
            )?;
        }
    }
    for (alpha, beta) in [(1.0, 0.0), (NAN, 0.0), (INFINITY, 2.0)] {
        let c = rig.give::<T>(&[NAN, 1.0, INFINITY, 2.0]);
        let empty = Matrix::row_major(c.range(..0), 2, 0);
        let op = linalg::gemm(alpha, empty, empty.t(), beta, Matrix::row_major(c, 2, 2));
        rig.expect(op, c, [NAN, 1.0, INFINITY, 2.0].map(|it| scaled(beta, it)).into())?;
    }
    Ok(rig)
}

fn spoiled_triangles<T: Real>() -> Result<Rig, overlane::BoxError> {
    let mut rig = Rig::new(0);
    for (n, is_column_major) in
        [1, 6, 70].into_iter().flat_map(|n| [(n, Some(true)), (n, Some(false))])
    {
        for [alpha, beta] in FACTORS {
            let (a, c) = (rig.spoiled(n, 4), rig.spoiled(n, n));
            let product = times(&a, &transposed(&a));
            let expected = dense(n, n, |i, j| {
                if i < j { c[i][j] } else { scaled(alpha, product[i][j]) + scaled(beta, c[i][j]) }
            });
            let (a, mut c) = (rig.lay::<T>(&[a], None), rig.lay::<T>(&[c], is_column_major));
            let op = linalg::syrk(alpha, a.matrix, beta, c.matrix);
            rig.expect_in(op.named(format!("syrk {alpha} {beta} {n}")), &mut c, &[expected])?;
        }
        for (alpha, triangle, spoil) in [
            (0.0, Triangle::Lower, NAN),
            (1.0, Triangle::Lower, 2.0),
            (1.0, Triangle::Lower, 0.0),
            (1.0, Triangle::Lower, INFINITY),
            (1.0, Triangle::Lower, NAN),
            (1.0, Triangle::UnitLower, NAN),
        ] {
            let mut a = dense(n, n, |i, j| {
                if i < j {
                    NAN
                } else if i == j {
                    2.0
                } else {
                    1.0 / 64.0
                }
            });
            a[n / 2][n / 2] = spoil;
            let b = rig.spoiled(n, 5);
            let mut x = dense(n, 5, |_, _| 0.0);
            for (i, j) in (0..n).flat_map(|i| (0..5).map(move |j| (i, j))) {
                let rest = b[i][j] - (0..i).map(|k| a[i][k] * x[k][j]).sum::<f64>();
                x[i][j] =
                    scaled(alpha, if triangle == Triangle::Lower { rest / a[i][i] } else { rest });
            }
            let (a, mut b) = (rig.lay::<T>(&[a], None), rig.lay::<T>(&[b], is_column_major));
            let op = linalg::trsm(alpha, triangle, a.matrix, b.matrix);
            rig.expect_in(
                op.named(format!("trsm {alpha} {triangle:?} {spoil} {n}")),
                &mut b,
                &[x],
            )?;
        }
    }
    Ok(rig)
}

async fn factors_of_zero_hide_nans_and_others_spread_them(gpu: Executor) -> Outcome {
    let rigs = [
        (spoiled_products::<f64>()?, 1e-14),
        (spoiled_products::<f32>()?, 1e-6),
        (spoiled_products::<f16>()?, 1e-3),
        (spoiled_products::<bf16>()?, 8e-3),
        (spoiled_triangles::<f64>()?, 1e-13),
        (spoiled_triangles::<f32>()?, 1e-5),
    ];
    run_all(&gpu, rigs).await
}

async fn ops_on_empty_matrices_harm_no_later_op(gpu: Executor) -> Outcome {
    let mut rig = Rig::new(0);
    let (none, unit) = (rig.graph.buffer::<f32>("none", 0), rig.give::<f32>(&[1.0]));
    let [a, wide, tall] =
        [(0, 0), (0, 3), (1, 0)].map(|(rows, columns)| Matrix::column_major(none, rows, columns));
    let one = Matrix::column_major(unit, 1, 1);
    let [no_pivots, pivot] = [0, 1].map(|len| Pivots::new(&mut rig.graph, len));
    let mut last = rig.graph.add(linalg::getrf(one, pivot))?;
    for empty in [
        linalg::gemm(1.0, a, a, 0.0, a),
        linalg::gemm(1.0, tall, tall.t(), 1.0, one),
        linalg::syrk(1.0, wide, 1.0, a),
        linalg::syrk(1.0, tall, 1.0, one),
        linalg::trsm(1.0, Triangle::Lower, one, tall),
        linalg::potrf(a),
        linalg::potrs(a, wide),
        linalg::getrf(a, no_pivots),
        linalg::getrs(a, no_pivots, wide),
        linalg::getrs(one, pivot, tall),
    ] {
        let [x, y] = [(); 2].map(|()| rig.give::<f32>(&[4.0]));
        let [square, b] = [x, y].map(|it| Matrix::row_major(it, 1, 1));
        for op in [empty, linalg::potrf(square), linalg::potrs(square, b)] {
            let next = rig.graph.add(op)?;
            rig.graph.order(std::mem::replace(&mut last, next), next)?;
        }
        rig.expect(Op::barrier(), y, vec![1.0])?;
    }
    rig.run(&gpu, 0.0).await
}

async fn a_bad_pivot_fails_the_run_with_its_op_and_harms_no_later_run(gpu: Executor) -> Outcome {
    const N: usize = 600;
    for (name, words) in [
        ("factor", "not positive definite, at pivot 417"),
        ("looped", "definite, at pivot 417"),
        ("lu", "singular, at pivot 417"),
    ] {
        let mut graph = Graph::new();
        let [good, bad] = ["good", "bad"].map(|name| graph.input::<f64>(name, N * N));
        let (matrix, pivots) = (Matrix::column_major(bad, N, N), Pivots::new(&mut graph, N));
        graph.add(linalg::potrf(Matrix::row_major(good, N, N)))?;
        match name {
            "factor" => graph.add(linalg::potrf(matrix).named(name)),
            "looped" => graph.repeat("loop", 2, |body| body.add(linalg::potrf(matrix).named(name))),
            _ => graph.add(linalg::getrf(matrix, pivots).named(name)),
        }?;
        let program = load(&gpu, &graph, 1).await?;
        for pivot in [0.0, 1.0, 0.0, 1.0] {
            let mut frame = program.frame().await?;
            [good, bad]
                .into_iter()
                .for_each(|it| frame[it].iter_mut().step_by(N + 1).for_each(|it| *it = 1.0));
            frame[bad][417 * (N + 1)] = pivot;
            match program.run(frame).await {
                result if pivot == 0.0 => assert_error!(
                    result,
                    ErrorKind::NotPositiveDefinite { .. } | ErrorKind::Singular { .. },
                    name,
                    words
                ),
                result => drop(result?),
            }
        }
    }
    Ok(())
}

/// It takes 18 GB of device memory.
async fn a_matrix_of_more_than_2_to_the_31_elements_is_factored(gpu: Executor) -> Outcome {
    const N: usize = 46_400;
    // Symmetric, with one element in each row that outweighs the rest.
    let source = "__global__ void dominant(float* a, size_t n, int is_mirrored) {
        size_t i = blockIdx.x * blockDim.x + threadIdx.x, j = blockIdx.y;
        if (i < n) a[j * n + i] = i == (is_mirrored ? n - 1 - j : j) ? 2 : (i + j) % 7 / (8.0f * n);
    }";
    let kernel = Kernel::cuda("dominant", source);
    let mut faults = Vec::new();
    for name in ["column-major", "row-major", "lu"] {
        let mut graph = Graph::new();
        let (a, x) = (graph.buffer::<f32>("a", N * N), graph.output::<f32>("x", N));
        let args = (a.write(), N, i32::from(name == "lu"));
        // SAFETY: it writes N × N elements.
        graph.add(unsafe { Op::launch(&kernel, Grid::cover((N, N), (256, 1)), args) })?;
        graph.copy(a.range(N * (N - 1)..), x)?;
        let (matrix, b) = (Matrix::column_major(a, N, N), Matrix::column_major(x, N, 1));
        if name == "lu" {
            let pivots = Pivots::new(&mut graph, N);
            graph.add(linalg::getrf(matrix, pivots))?;
            graph.add(linalg::getrs(matrix, pivots, b))?;
        } else {
            let matrix = if name == "row-major" { matrix.t() } else { matrix };
            graph.add(linalg::potrf(matrix))?;
            graph.add(linalg::potrs(matrix, b))?;
        }
        let program = load(&gpu, &graph, 1).await?;
        let last_unit = Vec::from_iter((0..N).map(|row| f64::from(row == N - 1)));
        let fault = match program.run(program.frame().await?).await {
            Ok(frame) => {
                mismatch(&Vec::from_iter(frame[x].iter().map(|&it| it.into())), &last_unit, 1e-4)
            }
            Err(error) => Some(error.to_string()),
        };
        faults.extend(fault.map(|fault| format!("{name}: {fault}")));
    }
    report(faults)
}

fn shapes_are_checked_when_the_op_is_added() -> Outcome {
    let mut graph = Graph::new();
    let ([x, y, z], pivots) =
        (["x", "y", "z"].map(|name| graph.input::<f32>(name, 24)), Pivots::new(&mut graph, 3));
    let (a, b, c) =
        (Matrix::row_major(x, 3, 4), Matrix::row_major(y, 4, 3), Matrix::row_major(z, 3, 3));
    let (host, len) = (graph.host::<f32>("host", 12), graph.length("len", 3));
    let mut gemm = |a, b, c| graph.add(linalg::gemm(1.0, a, b, 0.0, c));
    assert_error!(
        gemm(a, a, c),
        ErrorKind::ShapeMismatch { .. },
        "`gemm`",
        "linalg.rs",
        "3 × 4 against a matrix of 3 × 4"
    );
    assert_error!(gemm(a.batch(2, 12), b, c), ErrorKind::ShapeMismatch { .. }, "2 matrices");
    assert_error!(
        gemm(Matrix::row_major(x, len, 4), b, c),
        ErrorKind::ShapeMismatch { .. },
        "up to 3"
    );
    assert_error!(gemm(a.pitch(3), b, c), ErrorKind::Invalid { .. }, "pitch");
    assert_error!(gemm(a.pitch(11), b, c), ErrorKind::Invalid { .. }, "past the 24 elements");
    assert_error!(gemm(a, b, c.batch(2, usize::MAX)), ErrorKind::Invalid { .. }, "past");
    assert_error!(gemm(a, b, c.batch(2, 4)), ErrorKind::Invalid { .. }, "overlap");
    assert_error!(gemm(a.block(..4, ..), b, c), ErrorKind::Invalid { .. }, "outside");
    assert_error!(gemm(Matrix::row_major(x.range(..30), 3, 4), b, c), ErrorKind::OutOfRange { .. });
    assert_error!(gemm(Matrix::row_major(host, 3, 4), b, c), ErrorKind::WrongSpace { .. });
    assert_error!(
        gemm(a.block(1.., ..).pitch(5), b, c.block(1.., ..)),
        ErrorKind::Invalid { .. },
        "after a block"
    );
    assert_error!(
        gemm(Matrix::row_major(x, len, 8).block(.., ..4), b, c),
        ErrorKind::ShapeMismatch { .. },
        "up to 3"
    );
    assert_error!(gemm(c, c, c), ErrorKind::SelfOverlap { .. });
    assert_error!(graph.add(linalg::potrf(a)), ErrorKind::ShapeMismatch { .. }, "square");
    assert_error!(
        graph.add(linalg::potrf(Matrix::row_major(x, usize::MAX, usize::MAX))),
        ErrorKind::Invalid { .. }
    );
    assert_error!(graph.add(linalg::getrf(c, pivots)), ErrorKind::Invalid { .. }, "column-major");
    assert_error!(
        graph.add(linalg::getrf(c.t().block(..2, ..2), pivots)),
        ErrorKind::ShapeMismatch { .. },
        "3 pivots"
    );
    let mut other = Graph::new();
    let huge =
        Matrix::row_major(other.buffer::<f64>("huge", usize::MAX), (1 << 31) - 1, (1 << 31) - 1);
    assert_error!(other.add(linalg::potrf(huge)), ErrorKind::Limit { .. });
    graph.add(linalg::getrs(c.t(), pivots, b.t()))?;
    assert_error!(graph.plan(), ErrorKind::Unwritten { .. }, "`pivots`");
    Ok(())
}

fn blocks_that_are_apart_do_not_order_each_other() -> Outcome {
    let mut graph = Graph::new();
    let whole = Matrix::column_major(graph.slot::<f64>("a", 64), 8, 8);
    let first = graph.add(linalg::potrf(whole.block(..4, ..4)))?;
    let second = graph.add(linalg::potrf(whole.block(4.., ..4)))?;
    let third = graph.add(linalg::trsm(
        1.0,
        Triangle::Lower,
        whole.t().block(..4, 4..),
        whole.block(4.., 4..),
    ))?;
    assert_eq!(
        [(first, second), (first, third), (second, third)]
            .map(|(a, b)| graph.dag().contains_edge(a, b)),
        [false, false, true]
    );
    assert!(graph.plan()?.memory().workspace.get() >= 4 << 20);
    Ok(())
}
