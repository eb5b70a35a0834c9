//! What random expressions leave out: functions, complex numbers, sums of floats, lengths and mistakes.

use overlane::expr::{self, Complex};
use overlane::half::f16;
use overlane::{ErrorKind, Executor, Expr, Graph, Number, Op, PlanOptions, Resident, View, ops};

use crate::harness::{Outcome, Suite, load, load_plan};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        functions_are_within_their_stated_error,
        complex_numbers_compute_as_num_complex_does,
        sums_of_floats_are_close_and_repeat_as_kernels_and_as_tasks,
        a_stencil_is_one_expression,
        a_stencil_follows_a_number_of_rows,
        results_see_the_views_as_they_were,
        expressions_follow_lengths_and_scalars,
        rows_and_columns_need_a_shape,
        a_selection_is_read_only_up_to_its_length,
    );
    tests!(suite.plain: mistakes_in_sizes_are_refused, a_huge_expression_is_refused_and_dropped);
}

/// Assigns each of the expressions that `make` makes of one input.
async fn compute<T: expr::Stored, U: expr::Stored>(
    gpu: &Executor,
    data: &[T],
    make: impl Fn(View<T>) -> Vec<Expr<U>>,
) -> Vec<Vec<U>> {
    let mut graph = Graph::new();
    let x = graph.input("x", data.len());
    let all =
        Vec::from_iter(make(*x).into_iter().map(|value| (graph.output("y", data.len()), value)));
    graph.assign_all(all.iter().map(|(y, value)| y.set(value))).unwrap();
    let program = load(gpu, &graph, 1).await.unwrap();
    let mut frame = program.frame().await.unwrap();
    frame[x].copy_from_slice(data);
    let frame = program.run(frame).await.unwrap();
    all.iter().map(|it| frame[it.0].to_vec()).collect()
}

async fn functions_are_within_their_stated_error(gpu: Executor) -> Outcome {
    macro_rules! check {
        ($type:ident: $($name:ident $(($other:literal))?)*) => {
            let mut random = fastrand::Rng::with_seed(1);
            let mut data = Vec::from_iter((0..2000).map(|_| ((random.f64() - 0.3) * 2f64.powi(random.i32(-20..8))) as $type));
            data.extend([0.0, 1.0, -1.0, 2.5, $type::INFINITY, $type::NAN]);
            let got = compute(&gpu, &data, |x| vec![$(x.$name($($other as $type)?)),*]).await;
            let rules: Vec<(&str, fn(f64) -> f64)> = vec![$((stringify!($name), |x| x.$name($($other)?))),*];
            for ((name, rule), got) in rules.into_iter().zip(got) {
                for (&x, got) in data.iter().zip(got) {
                    let exact = rule(x.into()) as $type;
                    let is_close = (got - exact).abs() <= 6.0 * (exact.abs().next_up() - exact.abs());
                    assert!(is_close || got == exact || (got.is_nan() && exact.is_nan()), "{name}({x}) = {got}, not {exact}");
                }
            }
        };
        ($($type:ident)*) => {$(
            check!($type: sqrt cbrt exp exp2 exp_m1 ln log2 log10 ln_1p sin cos tan asin acos atan sinh cosh tanh ceil
                powf(1.5) atan2(0.25) hypot(3.0));
        )*};
    }
    check!(f32 f64);
    let halves =
        compute(&gpu, &[0.5, 2.0].map(f16::from_f32), |x| vec![x.erf(), x.mul_add(x, x).ln()])
            .await;
    assert_eq!(
        halves,
        [[0.520_499_9, 0.995_322_3], [0.75f32.ln(), 6f32.ln()]].map(|it| it.map(f16::from_f32))
    );
    Ok(())
}

async fn complex_numbers_compute_as_num_complex_does(gpu: Executor) -> Outcome {
    let (mut random, k) = (fastrand::Rng::with_seed(2), Complex::new(0.3f32, -1.7));
    for len in [5, 9001] {
        let data = Vec::from_iter((0..len).map(|_| Complex::new(random.f32() - 0.5, random.f32())));
        let got = compute(&gpu, &data, |z| {
            vec![
                z * k - z.conj(),
                z / k,
                z * z.norm_sqr() + 2.0,
                z.re().gt(0.0).choose(-z, k),
                z.exp(),
            ]
        })
        .await;
        for (at, &z) in data.iter().enumerate() {
            let exact =
                [z * k - z.conj(), z / k, z * z.norm_sqr() + 2.0, if z.re > 0.0 { -z } else { k }];
            assert_eq!([0, 1, 2, 3].map(|nth| got[nth][at]), exact);
            assert!((got[4][at] - z.exp()).norm() < 1e-6);
        }
    }
    Ok(())
}

async fn sums_of_floats_are_close_and_repeat_as_kernels_and_as_tasks(gpu: Executor) -> Outcome {
    async fn check<T: Number + Into<f64>>(
        gpu: &Executor,
        [rows, columns]: [usize; 2],
        from: fn(f32) -> T,
    ) -> Outcome {
        let mut random = fastrand::Rng::with_seed(3);
        let data = Vec::from_iter(
            (0..rows * columns).map(|_| from((random.f32() - 0.4) * 2f32.powi(random.i32(-9..9)))),
        );
        let mut graph = Graph::new();
        let x = graph.input::<T>("x", data.len());
        let sums = [1, rows, columns].map(|len| graph.output::<f64>("sums", len));
        let running = graph.output::<f32>("running", data.len());
        for (to, value) in
            sums.into_iter().zip([x.sum_as(), x.per_row().sum_as(), x.per_column().sum_as()])
        {
            graph.assign(to, value)?;
        }
        graph.add(ops::prefix_sum(x.cast::<f32>(), running))?;
        let mut exact = [1, rows, columns, data.len()].map(|len| vec![[0.0, 0.0]; len]);
        for (at, &value) in data.iter().enumerate() {
            for (lines, line) in exact.iter_mut().zip([0, at / columns, at % columns]) {
                lines[line] = [lines[line][0] + value.into(), lines[line][1] + value.into().abs()];
            }
            exact[3][at] = exact[0][0];
        }
        let mut all = Vec::new();
        for resident in [Resident::Never, Resident::Always] {
            let program =
                load_plan(gpu, graph.plan_with(PlanOptions::new().resident(resident))?).await?;
            for _ in 0..2 {
                let mut frame = program.frame().await?;
                frame[x].copy_from_slice(&data);
                let frame = program.run(frame).await?;
                let running = frame[running].iter().map(|&it| f64::from(it));
                all.push(Vec::from_iter(
                    sums.iter().flat_map(|&it| frame[it].to_vec()).chain(running),
                ));
            }
        }
        assert!(all.iter().all(|it| *it == all[0]), "{rows} by {columns}");
        for (got, [sum, magnitude]) in all[0].iter().zip(exact.concat()) {
            assert!((got - sum).abs() <= magnitude / 2f64.powi(19), "{got} for {sum}");
        }
        Ok(())
    }
    check(&gpu, [40, 70], f32::from).await?;
    check(&gpu, [300, 1001], f32::from).await?;
    check(&gpu, [3, 90_000], f16::from_f32).await
}

async fn a_stencil_is_one_expression(gpu: Executor) -> Outcome {
    const SIDE: usize = 101;
    let mut graph = Graph::new();
    let (grid, next) =
        (graph.input::<i32>("grid", SIDE * SIDE), graph.output::<i32>("next", (SIDE - 2).pow(2)));
    let at = |row, column| grid.region(SIDE, row..row + SIDE - 2, column..column + SIDE - 2);
    let laplacian = at(0, 1) + at(2, 1) + at(1, 0) + at(1, 2) - 4 * at(1, 1);
    assert_error!(graph.assign(at(1, 1), &laplacian), ErrorKind::SelfOverlap { .. });
    graph.assign(next, laplacian)?;
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    (0..).zip(&mut frame[grid]).for_each(|(at, it)| *it = (at / 101i32).pow(2) + (at % 101).pow(3));
    let expected = Vec::from_iter((0..99 * 99).map(|at| 2 + 6 * (at % 99 + 1)));
    assert_eq!(program.run(frame).await?[next], expected);
    Ok(())
}

async fn a_stencil_follows_a_number_of_rows(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let rows = graph.length("rows", 8);
    let (x, y) = (graph.input::<i32>("x", rows * 4), graph.output::<i32>("y", rows * 3));
    let from = |column| x.region(4, .., column..column + 3).rows(0, rows);
    graph.assign(y, from(1) * 2 - from(0))?;
    let program = load(&gpu, &graph, 1).await?;
    for count in [8, 0, 1, 5] {
        let mut frame = program.frame().await?;
        frame.set_len(rows, count)?;
        frame[x].iter_mut().zip(0..).for_each(|(x, at)| *x = at);
        let expected =
            Vec::from_iter((0..4 * count as i32).filter(|at| at % 4 < 3).map(|at| at + 2));
        assert_eq!(program.run(frame).await?[y], expected);
    }
    // The last column of the last row has no value.
    let short = graph.buffer::<i32>("short", 33);
    graph.assign(short.first(rows * 4), 1)?;
    graph.assign(y, short.range(1..).region(4, .., 1..4).rows(0, rows))?;
    assert_error!(graph.plan(), ErrorKind::Unwritten { .. }, "short");
    Ok(())
}

async fn results_see_the_views_as_they_were(gpu: Executor) -> Outcome {
    for len in [10, 100_000] {
        let (a, b) =
            (gpu.upload("a", vec![1u32; len]).await?, gpu.upload("b", vec![2u32; len]).await?);
        let mut job = overlane::Job::new();
        let (x, y, total) = (job.share(&a), job.share(&b), job.output::<u32>("total", 1));
        job.assign_all([x.set(y), y.set(x + y), total.set((x * y).sum())])?;
        job.add(ops::prefix_sum(x, x))?;
        assert_eq!(gpu.submit(job).await?[total], [2 * len as u32]);
        assert_eq!(a.download().await?, Vec::from_iter((1..=len as u32).map(|it| 2 * it)));
        assert_eq!(b.download().await?, vec![3; len]);
    }
    Ok(())
}

async fn expressions_follow_lengths_and_scalars(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (rows, limit) = (graph.length("rows", 3000), graph.scalar::<i32>("limit", ..));
    let (x, sums) = (graph.input::<i32>("x", rows * 40), graph.output::<i32>("sums", rows));
    let (least, mean) = (graph.output::<u32>("least", 40), graph.output::<f64>("mean", 1));
    graph.assign(sums, x.per_row().sum())?;
    graph.assign(least, x.per_column().argmin())?;
    let kept = graph.select(x, x.gt(limit))?;
    let doubled = graph.output::<i32>("doubled", kept.extent());
    graph.assign(doubled, kept * 2)?;
    graph
        .assign(mean, kept.sum_as::<f64>() / Expr::from(kept.extent()).maximum(1).cast::<f64>())?;
    let (program, mut random) = (load(&gpu, &graph, 1).await?, fastrand::Rng::with_seed(4));
    let mut frame = program.frame().await?;
    for (count, above) in [(3000, 0), (1, -50), (0, 0), (1234, 48), (2999, 50), (700, -9)] {
        let data = Vec::from_iter((0..count * 40).map(|_| random.i32(-49..50)));
        frame.set_len(rows, count)?;
        frame.set(limit, above)?;
        frame[x].copy_from_slice(&data);
        frame = program.run(frame).await?;
        assert_eq!(frame[sums], Vec::from_iter(data.chunks(40).map(|row| row.iter().sum::<i32>())));
        let first_least = |column| {
            (0..count).min_by_key(|row| data[row * 40 + column]).map_or(u32::MAX, |it| it as u32)
        };
        assert_eq!(frame[least], Vec::from_iter((0..40).map(first_least)));
        let expected = Vec::from_iter(data.iter().filter(|&&it| it > above).map(|it| 2 * it));
        assert_eq!(frame[doubled], expected);
        assert_eq!(
            frame[mean],
            [f64::from(expected.iter().sum::<i32>() / 2) / expected.len().max(1) as f64]
        );
    }
    Ok(())
}

async fn rows_and_columns_need_a_shape(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let [square, line] = ["square", "line"].map(|name| graph.output::<u64>(name, 4));
    let place = expr::row() * 10 + expr::column();
    assert_error!(graph.assign(square, &place), ErrorKind::Invalid { .. }, "`region`");
    assert_error!(graph.select(square, expr::column().gt(0)), ErrorKind::Invalid { .. });
    graph.assign(square.region(2, .., ..), &place)?;
    graph.assign(line.region(4, .., ..), &place)?;
    let program = load(&gpu, &graph, 1).await?;
    let frame = program.run(program.frame().await?).await?;
    assert_eq!([&frame[square], &frame[line]], [[0, 1, 10, 11], [0, 1, 2, 3]]);
    Ok(())
}

async fn a_selection_is_read_only_up_to_its_length(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (x, two) = (graph.input::<i32>("x", 4), graph.slot::<i32>("two", 2));
    let found = graph.select(x, x.gt(0))?;
    assert_error!(graph.copy(found.first(2), two), ErrorKind::Invalid { .. }, "past the end");
    assert_error!(graph.assign(x, found.range(..) + 1), ErrorKind::Invalid { .. }, "past the end");
    let few = found.extent().min(2);
    let first = graph.output::<i32>("first", few);
    graph.copy(found.first(few), first)?;
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    for (data, expected) in [([1, 0, 3, 4], &[1, 3][..]), ([0, 0, 7, 0], &[7]), ([0; 4], &[])] {
        frame[x].copy_from_slice(&data);
        frame = program.run(frame).await?;
        assert_eq!(&frame[first], expected);
    }
    Ok(())
}

fn mistakes_in_sizes_are_refused() -> Outcome {
    let mut graph = Graph::new();
    let len = graph.length("len", 12);
    let [x, y, five, three, one] = [12, 12, 5, 3, 1].map(|len| graph.slot::<f32>("x", len));
    let (host, foreign, before) = (
        graph.host::<f32>("host", 12),
        Graph::new().slot::<f32>("x", 12),
        graph.dag().node_count(),
    );
    let mut add = |op| graph.add(op);
    for op in [
        Op::assign(y, x + five),
        Op::assign(y, x.first(len)),
        Op::assign(y, x * five.each_row()),
        Op::assign(y, x * three.each_row() * three.each_column()),
        Op::assign(y, x * three.single()),
        Op::assign(three, x.sum()),
        Op::assign(five, x.per_row().max()),
        Op::assign(five, x.region(4, .., ..).per_column().max()),
        ops::prefix_sum(x, five),
    ] {
        assert_error!(add(op), ErrorKind::ShapeMismatch { .. });
    }
    assert_error!(add(Op::assign(y, x * one)), _, "`single`", "12 of `x`", "1 of `x`");
    assert_error!(add(Op::assign(three, x.sum())), _, "`per_row`");
    assert_error!(add(Op::assign(three, x.first(len).per_column().sum())), _, "a multiple");
    assert_error!(add(Op::assign(y, x.range(1..13))), ErrorKind::OutOfRange { .. });
    assert_error!(add(Op::assign(y.range(1..13), 1.0)), ErrorKind::OutOfRange { .. });
    assert_error!(add(Op::assign(y, foreign)), ErrorKind::Foreign { .. });
    assert_error!(add(Op::assign(y, host)), ErrorKind::WrongSpace { .. });
    assert_error!(add(Op::assign(x.range(1..), x.range(..11))), ErrorKind::SelfOverlap { .. });
    assert_error!(add(Op::assign(x, x * x.range(..1).single())), ErrorKind::SelfOverlap { .. });
    assert_error!(add(Op::assign_all([y.set(x), y.set(1.0)])), ErrorKind::SelfOverlap { .. });
    assert_error!(add(Op::assign(y, x - x.sum())), ErrorKind::ShapeMismatch { .. }, "`single`");
    assert_error!(add(Op::assign_all([])), ErrorKind::Invalid { .. });
    assert_error!(
        add(Op::assign(one, (x - x.sum()).max())),
        ErrorKind::Invalid { .. },
        "assign it first"
    );
    assert_error!(
        add(Op::assign_all([one.set(x.sum()), three.set(x.per_row().sum())])),
        ErrorKind::Invalid { .. },
        "same axis"
    );
    assert_error!(graph.select(x, five.gt(0.0)), ErrorKind::ShapeMismatch { .. });
    assert_eq!(graph.dag().node_count(), before);
    Ok(())
}

fn a_huge_expression_is_refused_and_dropped() -> Outcome {
    let mut graph = Graph::new();
    let x = graph.slot::<u32>("x", 4);
    let deep = (0..1_000_000).fold(Expr::from(x), |value, _| value + 1);
    assert_error!(graph.assign(x, deep), ErrorKind::Limit { .. }, "1000");
    // As a tree, this would have 2^200 nodes.
    graph.assign(x, (0..200).fold(Expr::from(x), |value, _| &value * &value))?;
    Ok(())
}
