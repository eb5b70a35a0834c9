//! The built-in ops, against Rust's own arithmetic.

use overlane::half::{bf16, f16};
use overlane::{Executor, Graph, Number, Op, View, ops};

use crate::harness::{Outcome, Suite, load};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        integer_arithmetic_wraps_and_never_traps,
        float_arithmetic_rounds_as_rust_does,
        casts_mean_what_as_means,
        reductions_of_any_length_accumulate_widely,
        a_nan_anywhere_makes_every_reduction_nan,
        casts_to_halves_round_once,
        axpy_of_halves_rounds_once,
        regions_and_outputs_in_place_work,
    );
}

/// Runs the op that `make` makes of two inputs and an output, on streams and replayed.
async fn apply<T: Number, U: Number>(
    gpu: &Executor,
    [a, b]: [&[T]; 2],
    len: usize,
    make: impl FnOnce(View<T>, View<T>, View<U>) -> Vec<Op>,
) -> Vec<U> {
    let mut graph = Graph::new();
    let (x, y, out) =
        (graph.input("a", a.len()), graph.input("b", b.len()), graph.output("out", len));
    make(*x, *y, *out).into_iter().for_each(|op| _ = graph.add(op).unwrap());
    let program = load(gpu, &graph, 1).await.unwrap();
    let mut frame = program.frame().await.unwrap();
    frame[x].copy_from_slice(a);
    frame[y].copy_from_slice(b);
    let frame = program.run(frame).await.unwrap();
    let first = frame[out].to_vec();
    assert_same(&program.run(frame).await.unwrap()[out], &first);
    first
}

/// Any NaN equals any other.
#[track_caller]
fn assert_same<T: Number>(got: &[T], expected: &[T]) {
    assert_eq!(format!("{got:?}"), format!("{expected:?}"), "{}", std::any::type_name::<T>());
}

/// Every element-wise op on every pair of `values`. `rules` are add, sub, mul, div, min and max.
async fn arithmetic<T: Number>(
    gpu: &Executor,
    values: &[T],
    rules: [fn(T, T) -> T; 6],
    axpy: fn(T, T, T) -> T,
) {
    let (a, b): (Vec<T>, Vec<T>) =
        values.iter().flat_map(|&a| values.iter().map(move |&b| (a, b))).unzip();
    let (n, k, [add, _, mul, ..]) = (a.len(), values[0], rules);
    let got = apply(gpu, [&a, &b], 10 * n, |a, b, out: View<T>| {
        let part = |index: usize| out.range(index * n..(index + 1) * n);
        let binary = [ops::add, ops::sub, ops::mul, ops::div, ops::minimum, ops::maximum];
        let mut all: Vec<_> =
            binary.iter().enumerate().map(|(index, op)| op(a, b, part(index))).collect();
        all.extend((6..9).map(|index| Op::copy(b, part(index))));
        all.extend([
            ops::scale(part(6), k),
            ops::shift(part(7), k),
            ops::axpy(k, a, part(8)),
            ops::fill(part(9), k),
        ]);
        all
    });
    let pairs = || a.iter().copied().zip(b.iter().copied());
    let mut expected: Vec<T> =
        rules.iter().flat_map(|rule| pairs().map(|(a, b)| rule(a, b))).collect();
    expected.extend(b.iter().map(|&b| mul(b, k)).chain(b.iter().map(|&b| add(b, k))));
    expected.extend(pairs().map(|(a, b)| axpy(k, a, b)).chain(vec![k; n]));
    assert_same(&got.await, &expected);
}

async fn integer_arithmetic_wraps_and_never_traps(gpu: Executor) -> Outcome {
    macro_rules! check {
        ($($type:ident)*) => {$(
            let divide = |a: $type, b| if b == 0 { 0 } else { a.wrapping_div(b) };
            let rules = [$type::wrapping_add, $type::wrapping_sub, $type::wrapping_mul, divide, $type::min, $type::max];
            arithmetic(&gpu, &[77, 0, 1, !0, $type::MIN, $type::MAX, 13], rules, |a, x, y| a.wrapping_mul(x).wrapping_add(y)).await;
        )*};
    }
    check!(u8 u16 u32 u64 i8 i16 i32 i64);
    Ok(())
}

async fn float_arithmetic_rounds_as_rust_does(gpu: Executor) -> Outcome {
    let values = [0.1, 0.0, -3.3, 1e-7, 60_000.0, 1e-40, f32::INFINITY, f32::NAN];
    macro_rules! check {
        ($($type:ident $from:expr, $axpy:expr;)*) => {$(
            let rules = [|a, b| a + b, |a, b| a - b, |a, b| a * b, |a, b| a / b,
                |a, b: $type| if b.is_nan() || b < a { b } else { a }, |a, b: $type| if b.is_nan() || b > a { b } else { a }];
            arithmetic::<$type>(&gpu, &values.map($from), rules, $axpy).await;
        )*};
    }
    check! {
        f16 f16::from_f32, |a, x, y| f16::from_f32(a.to_f32() * x.to_f32() + y.to_f32());
        bf16 bf16::from_f32, |a, x, y| bf16::from_f32(a.to_f32() * x.to_f32() + y.to_f32());
        f32 f32::from, |a, x, y| a * x + y;
        f64 f64::from, |a, x, y| a * x + y;
    }
    Ok(())
}

async fn cast<T: Number, U: Number>(gpu: &Executor, values: &[T], rule: fn(T) -> U) {
    let got = apply(gpu, [values, &[]], values.len(), |a, _, out| vec![ops::cast(a, out)]).await;
    assert_same(&got, &values.iter().copied().map(rule).collect::<Vec<_>>());
}

async fn casts_mean_what_as_means(gpu: Executor) -> Outcome {
    let floats = [
        0.0,
        -0.9,
        1.003_906_3,
        254.7,
        300.0,
        -200.0,
        3e9,
        -3e9,
        1e19,
        2e19,
        -1e30,
        f32::INFINITY,
        f32::NAN,
    ];
    let integers = [0, -1, 255, 256, -129, 16_777_217, i64::MAX, i64::MIN];
    macro_rules! check {
        ($values:expr => $($to:ty)*) => {$(cast(&gpu, &$values, |x| x as $to).await;)*};
    }
    check!(floats => u8 i8 u32 i32 u64 i64 f64);
    check!(floats.map(f64::from) => u16 i16 f32);
    check!(integers => u8 i16 u64 f32 f64);
    check!(integers.map(|x| x as u64) => i8 f32);
    check!(integers.map(|x| x as i8) => u32);
    cast(&gpu, &floats, f16::from_f32).await;
    cast(&gpu, &floats, bf16::from_f32).await;
    cast(&gpu, &integers, |x| f16::from_f32(x as f32)).await;
    cast(&gpu, &floats.map(f16::from_f32), |x| x.to_f32() as i8).await;
    cast(&gpu, &floats.map(bf16::from_f32), |x| f16::from_f32(x.to_f32())).await;
    Ok(())
}

/// The sum, the least, the greatest, and the dot product with itself.
async fn reduce<T: Number>(gpu: &Executor, values: &[T]) -> Vec<T> {
    apply(gpu, [values, values], 4, |a, b, out: View<T>| {
        let one = |index| out.range(index..=index);
        vec![ops::sum(a, one(0)), ops::min(a, one(1)), ops::max(a, one(2)), ops::dot(a, b, one(3))]
    })
    .await
}

async fn reductions_of_any_length_accumulate_widely(gpu: Executor) -> Outcome {
    for len in [1, 33, 4096, 4097, 300_001] {
        let values: Vec<i32> =
            (0..len).map(|i: i32| i.wrapping_mul(1_000_003) % 199 - 90).collect();
        let sum = |term: fn(i64) -> i64| values.iter().map(|&x| term(x.into())).sum::<i64>();
        let expected = [
            sum(|x| x),
            (*values.iter().min().unwrap()).into(),
            (*values.iter().max().unwrap()).into(),
            sum(|x| x * x),
        ];
        assert_same(&reduce(&gpu, &values).await, &expected.map(|x| x as i32));
        assert_same(
            &reduce(&gpu, &values.iter().map(|&x| x as f32).collect::<Vec<_>>()).await,
            &expected.map(|x| x as f32),
        );
    }
    assert_same(&reduce::<f32>(&gpu, &[]).await, &[0.0, f32::INFINITY, f32::NEG_INFINITY, 0.0]);
    // Summed in half precision, this would stop at 2,048.
    assert_same(
        &reduce(&gpu, &[f16::ONE; 5000]).await,
        &[5000.0, 1.0, 1.0, 5000.0].map(f16::from_f32),
    );
    assert_same(&reduce(&gpu, &[200u8, 100]).await, &[44, 100, 200, 80]);
    Ok(())
}

async fn a_nan_anywhere_makes_every_reduction_nan(gpu: Executor) -> Outcome {
    for (len, at) in [(1, 0), (3, 0), (3, 2), (300, 131), (9000, 0), (9000, 4500), (9000, 8999)] {
        let mut values = vec![1.0; len];
        values[at] = f32::NAN;
        assert_same(&reduce(&gpu, &values).await, &[f32::NAN; 4]);
        let halves = Vec::from_iter(values.into_iter().map(f16::from_f32));
        assert_same(&reduce(&gpu, &halves).await, &[f16::NAN; 4]);
    }
    Ok(())
}

/// Casts the numbers just below, at and just above the tie between neighbours among `finite`, which
/// are all such values of `T` from 0 up.
async fn cast_ties<T: Number + Into<f64> + std::ops::Neg<Output = T>>(
    gpu: &Executor,
    finite: Vec<T>,
) {
    async fn check<F: Number, T: Number>(gpu: &Executor, cases: Vec<(F, T)>) {
        let from = Vec::from_iter(cases.iter().map(|case| case.0));
        let got: Vec<T> =
            apply(gpu, [&from, &[]], from.len(), |a, _, out| vec![ops::cast(a, out)]).await;
        let wrong = cases.iter().zip(&got).find(|(case, got)| case.1 != **got);
        assert!(wrong.is_none(), "{wrong:?}");
    }
    let (mut floats, mut unsigned, mut signed) = (Vec::new(), Vec::new(), Vec::new());
    for (nth, pair) in finite.windows(2).enumerate().step_by(7) {
        let tie = (pair[0].into() + pair[1].into()) / 2.0;
        let rounded = [pair[0], pair[nth % 2], pair[1]];
        let around = [tie.next_down(), tie, tie.next_up()].into_iter().zip(rounded);
        floats.extend(around.flat_map(|(from, to)| [(from, to), (-from, -to)]));
        if (4096.0..u64::MAX as f64).contains(&tie) {
            unsigned.extend((tie as u64 - 1..).zip(rounded));
        }
        if (4096.0..i64::MAX as f64).contains(&tie) {
            signed.extend((tie as i64 - 1..).zip(rounded).map(|(from, to)| (-from, -to)));
        }
    }
    check(gpu, floats).await;
    check(gpu, unsigned).await;
    check(gpu, signed).await;
}

async fn casts_to_halves_round_once(gpu: Executor) -> Outcome {
    cast_ties(&gpu, (0..=f16::MAX.to_bits()).map(f16::from_bits).collect()).await;
    cast_ties(&gpu, (0..=bf16::MAX.to_bits()).map(bf16::from_bits).collect()).await;
    let ends = [65_520f64.next_down(), 65_520.0, -1e300, -1e-300, f64::NAN];
    let got = apply(&gpu, [&ends, &[]], 5, |a, _, out| vec![ops::cast(a, out)]).await;
    assert_same(&got, &[f16::MAX, f16::INFINITY, f16::NEG_INFINITY, f16::NEG_ZERO, f16::NAN]);
    Ok(())
}

async fn axpy_of_halves_rounds_once(gpu: Executor) -> Outcome {
    /// `3 odd` is a tie in `T`, which `tiny` breaks. `1.5 huge` overflows.
    async fn check<T: Number>(gpu: &Executor, from: fn(f32) -> T, [odd, tiny, huge]: [f32; 3]) {
        let x = [odd, odd, huge / 2.0, 1.0].map(from);
        let y = [tiny, -tiny, -huge, -3.0].map(from);
        let axpy = |x, y, out| vec![Op::copy(y, out), ops::axpy(from(3.0), x, out)];
        let expected = [3.0 * odd + 1.0, 3.0 * odd - 1.0, huge / 2.0, 0.0];
        assert_same(&apply(gpu, [&x, &y], 4, axpy).await, &expected.map(from));
    }
    check(&gpu, f16::from_f32, [1001.0, 2f32.powi(-24), 60_000.0]).await;
    check(&gpu, bf16::from_f32, [101.0, 2f32.powi(-120), 1.5 * 2f32.powi(127)]).await;
    Ok(())
}

async fn regions_and_outputs_in_place_work(gpu: Executor) -> Outcome {
    let matrix: Vec<i32> = (0..12).collect();
    let got = apply(&gpu, [&matrix, &[100, 200, 300, 400]], 13, |a, b, out: View<i32>| {
        let tile = a.region(4, 1..3, 1..3);
        let (corner, total) = (a.region(4, ..2, 3..), out.range(12..));
        vec![
            ops::add(tile, b, tile),
            ops::mul(corner, corner, corner),
            Op::copy(a, out.range(..12)),
            ops::sum(tile, total),
        ]
    });
    assert_eq!(got.await, [0, 1, 2, 9, 4, 105, 206, 49, 8, 309, 410, 11, 1030]);
    Ok(())
}
