//! What the host may change from run to run: expressions of lengths, moving views, the lengths of
//! slots, turns and factors.

use overlane::ops::linalg::{self, Matrix};
use overlane::{
    Bindings, ErrorKind, Executor, Extent, Graph, GraphFile, Grid, Kernel, Links, Op, PlanOptions,
    ops,
};

use crate::harness::{Outcome, Suite, load};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        a_cache_takes_appends_until_a_run_would_leave_it,
        each_head_of_a_cache_gets_its_own_columns,
        a_slot_may_be_as_short_as_its_run_needs,
        products_follow_their_factors_and_their_place,
        a_loop_makes_as_many_turns_as_its_run_says,
        matrices_are_packed_in_views_that_follow_their_lines,
        a_kernel_with_no_blocks_leaves_the_old_bytes,
    );
    tests!(suite.plain:
        extents_and_views_that_cannot_work_are_refused,
        a_read_needs_writes_that_reach_as_far_in_every_run,
        an_op_may_read_up_to_where_it_writes,
        a_graph_that_varies_is_saved_at_its_largest,
    );
}

async fn a_cache_takes_appends_until_a_run_would_leave_it(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (seen, rows) = (graph.offset("seen", 9), graph.length("rows", 4));
    let (cache, total) = (graph.slot::<u32>("cache", 10 * 3), graph.output::<u32>("total", 1));
    let keys = graph.input::<u32>("keys", rows * 3);
    graph.add(Op::copy(keys, cache.at(seen * 3, rows * 3)).named("append"))?;
    graph.add(ops::sum(cache.first((seen + rows) * 3), total))?;
    let (program, buffer) = (load(&gpu, &graph, 1).await?, gpu.zeros::<u32>("cache", 30).await?);
    let (mut frame, mut expected) = (program.frame().await?, Vec::new());
    assert_eq!((frame.len(seen)?, frame.len(rows)?), (0, 4));
    frame.bind(cache, &buffer)?;
    for (count, key) in [4, 1, 0, 2, 1, 1].into_iter().zip(1..) {
        frame.set_len(seen, expected.len() / 3)?;
        frame.set_len(rows, count)?;
        frame[keys].fill(key);
        frame = program.run(frame).await?;
        expected.extend(vec![key; count * 3]);
        assert_eq!(frame[total], [expected.iter().sum::<u32>()]);
    }
    frame.set_len(seen, 9)?;
    frame.set_len(rows, 2)?;
    let words = "`seen` is 9 and `rows` is 2, which takes a view past the end of `cache`";
    assert_error!(program.run(frame).await, ErrorKind::Parameter { .. }, "op `append`", words);
    assert_eq!(buffer.download().await?, [expected, vec![0; 3]].concat());
    Ok(())
}

async fn each_head_of_a_cache_gets_its_own_columns(gpu: Executor) -> Outcome {
    // Large enough for the copy engines, and small enough for a kernel.
    for width in [2, 12_000] {
        let mut graph = Graph::new();
        let (place, heads) = (graph.offset("place", 4), graph.length("heads", 3));
        let (cache, keys) =
            (graph.slot::<u32>("cache", 3 * 5 * width), graph.host::<u32>("keys", heads * width));
        let row = cache.region(5 * width, .., ..).rows(0, heads).columns(place * width, width);
        graph.copy(keys, row)?;
        graph.add(ops::scale(row, 10))?;
        let (program, buffer) =
            (load(&gpu, &graph, 1).await?, gpu.zeros::<u32>("cache", 15 * width).await?);
        let (mut frame, mut expected) = (program.frame().await?, [0; 15]);
        frame.bind(cache, &buffer)?;
        for ((at, count), key) in
            [(0, 3), (4, 3), (1, 2), (2, 0), (3, 1), (1, 2)].into_iter().zip(1..)
        {
            frame.set_len(place, at)?;
            frame.set_len(heads, count)?;
            frame[keys].fill(key);
            frame = program.run(frame).await?;
            (0..count).for_each(|head| expected[5 * head + at] = 10 * key);
        }
        assert!(buffer.download().await? == expected.map(|it| vec![it; width]).concat());
    }
    Ok(())
}

async fn a_slot_may_be_as_short_as_its_run_needs(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let n = graph.length("n", 1000);
    let (x, third) = (graph.slot::<u32>("x", n), graph.output::<u32>("third", 1));
    graph.repeat("twice", 2, |body| body.add(ops::shift(x, 1)))?;
    graph.when("never", x.first(1), |body| body.add(ops::shift(x.range(2..3), 0)))?;
    graph.copy(x.range(1..2), third)?;
    let (program, all) = (load(&gpu, &graph, 1).await?, gpu.zeros::<u32>("all", 1001).await?);
    let mut frame = program.frame().await?;
    for len in [1000, 3, 17, 500] {
        frame.bind(x, &all.range(..len))?;
        frame.set_len(n, len)?;
        frame = program.run(frame).await?;
    }
    let expected =
        (0..1001).map(|at| 2 * [1000, 3, 17, 500].iter().filter(|&&len| at < len).count() as u32);
    assert_eq!((all.download().await?, frame[third][0]), (expected.collect(), 8));

    assert_error!(frame.bind(x, &all), ErrorKind::Binding { .. }, "up to 1000", "1001");
    frame.set_len(n, 501)?;
    let failed = program.run(frame).await.unwrap_err();
    assert!(
        failed.to_string().contains("has 501 elements in this run, but `all` has 500"),
        "{failed}"
    );
    let mut frame = failed.into_inner().unwrap();
    frame.bind(x, &all.range(..2))?;
    frame.set_len(n, 2)?;
    assert_error!(
        program.run(frame).await,
        ErrorKind::Parameter { .. },
        "`n` is 2",
        "past the end of `x`"
    );

    graph.add(ops::shift(x, 1).on(1))?;
    assert_error!(
        graph.plan_with(PlanOptions::new().devices(2)),
        ErrorKind::Invalid { .. },
        "`x` varies"
    );
    Ok(())
}

async fn products_follow_their_factors_and_their_place(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (alpha, beta) = (graph.scalar::<f32>("alpha", ..), graph.scalar::<f64>("beta", ..));
    let (place, rows) = (graph.offset("place", 3), graph.length("rows", 2));
    let (a, b, c) =
        (graph.input::<f32>("a", rows * 2), graph.input::<f32>("b", 4), graph.slot::<f32>("c", 8));
    let [a_matrix, c_matrix] =
        [*a, c.at(place * 2, rows * 2)].map(|it| Matrix::row_major(it, rows, 2));
    graph.add(linalg::gemm(alpha, a_matrix, Matrix::row_major(b, 2, 2), beta, c_matrix))?;
    let mut expected = vec![1.0; 8];
    let buffer = gpu.upload("c", expected.clone()).await?;
    let program = gpu.load_with(graph.plan()?, Bindings::new().bind(c, &buffer)).await?;
    let mut frame = program.frame().await?;
    frame[a].copy_from_slice(&[1.0, 2.0, 3.0, 4.0]);
    frame[b].copy_from_slice(&[1.0, 0.0, 1.0, 1.0]);
    let runs = [(2.0, 1.0, 0, 2), (0.0, 0.5, 1, 2), (-1.0, 0.0, 3, 1), (3.0, 1.0, 0, 2)];
    for (factor, kept, at, count) in runs.repeat(3) {
        frame.set(alpha, factor)?;
        frame.set(beta, kept)?;
        frame.set_len(place, at)?;
        frame.set_len(rows, count)?;
        frame = program.run(frame).await?;
        for (old, product) in expected[2 * at..][..2 * count].iter_mut().zip([3.0, 2.0, 7.0, 4.0]) {
            *old = factor * product + kept as f32 * *old;
        }
        assert_eq!(buffer.download().await?, expected);
    }
    frame.set_len(place, 3)?;
    assert_error!(program.run(frame).await, ErrorKind::Parameter { .. }, "op `gemm`", "`c`");
    Ok(())
}

async fn a_loop_makes_as_many_turns_as_its_run_says(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (turns, step, x) =
        (graph.length("turns", 50), graph.scalar::<u32>("step", ..), graph.output::<u32>("x", 1));
    graph.add(ops::fill(x, 0))?;
    let outer = graph.repeat("outer", turns * 2, |body| {
        body.repeat("inner", turns, |body| body.add(ops::shift(x, step)))
    })?;
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    for (count, amount) in [(3, 1), (0, 5), (7, 2), (1, 9)] {
        frame.set_len(turns, count as usize)?;
        frame.set(step, amount)?;
        frame = program.run(frame).await?;
        assert_eq!(
            (frame[x][0], frame.turns(outer)?),
            (2 * count * count * amount, 2 * u64::from(count))
        );
    }
    assert!(!gpu.device().is_gpu() || gpu.stats().on_streams == 0);
    Ok(())
}

fn extents_and_views_that_cannot_work_are_refused() -> Outcome {
    let mut graph = Graph::new();
    let (a, b, huge) = (graph.offset("a", 8), graph.length("b", 4), graph.length("huge", 1 << 40));
    let (x, gone) = (graph.slot::<u32>("x", 10), Graph::new().length("gone", 2) + a);
    let mut fill = |view| graph.add(ops::fill(view, 0u32));
    assert_error!(fill(x.at(a, 3)), ErrorKind::OutOfRange { start: 8, end: 11, len: 10, .. });
    assert_error!(fill(x.at(a + 11, b)), ErrorKind::OutOfRange { .. });
    assert_error!(fill(x.at(a, 2).at(b, 1)), ErrorKind::OutOfRange { len: 2, .. });
    assert_error!(
        fill(x.at(b, 6).region(3, .., ..2)),
        ErrorKind::Invalid { .. },
        "take the region first"
    );
    assert_error!(
        fill(x.region(5, .., ..).columns(b, 1).first(1)),
        ErrorKind::Invalid { .. },
        "2-D region"
    );
    assert_error!(fill(x.first(b.div_ceil(0))), ErrorKind::Invalid { .. }, "divided by 0");
    assert_error!(fill(x.first((huge * huge).min(10))), ErrorKind::Invalid { .. }, "overflow");
    assert_error!(fill(x.first(gone)), ErrorKind::Foreign { .. });
    let deep = (0..10_000).fold(Extent::from(b), |extent, _| (extent * 3 + 1).div_ceil(4));
    assert_error!(fill(x.first(deep.min(4))), ErrorKind::Invalid { .. }, "256 factors");
    assert_error!(graph.copy(x.first(b), x.at(5, a.min(4))), ErrorKind::ShapeMismatch { .. });
    assert_error!(
        graph.when("moving", x.at(a, 1), |_| Ok(())),
        ErrorKind::Invalid { .. },
        "cannot move"
    );

    let mut other = Graph::new();
    let theirs = other.slot::<u32>("theirs", 2);
    assert_error!(
        graph.inline(&other, Links::new().view(theirs, x.at(a, 2))),
        ErrorKind::Invalid { .. },
        "fixed start"
    );
    assert_eq!(graph.dag().node_count(), 0);
    Ok(())
}

fn a_read_needs_writes_that_reach_as_far_in_every_run() -> Outcome {
    let plans = |views: &dyn Fn(Extent, Extent) -> Vec<(Extent, Extent)>| {
        let mut graph = Graph::new();
        let (a, b) = (graph.length("a", 10), graph.length("b", 7));
        let (x, total) = (graph.buffer::<u32>("x", 20), graph.output::<u32>("total", 1));
        let mut views = Vec::from_iter(
            views(a.into(), b.into()).into_iter().map(|(start, len)| x.at(start, len)),
        );
        let read = views.pop().unwrap();
        views.into_iter().for_each(|view| _ = graph.add(ops::fill(view, 1)).unwrap());
        graph.add(ops::sum(read, total)).unwrap();
        graph
            .plan()
            .inspect_err(|error| assert!(matches!(error.kind(), ErrorKind::Unwritten { .. })))
            .is_ok()
    };
    let [zero, two] = [0, 2].map(Extent::from);
    assert!(plans(&|a, b| vec![(zero, a), (a, b), (zero, b + a)]));
    assert!(plans(&|a, _| vec![(zero, two), (two, a), (zero, a + 2)]));
    assert!(plans(&|a, _| vec![(zero, a.in_steps(4)), (zero, a)]));
    assert!(plans(&|a, b| vec![(a, b + 2), (a + 1, b)]));
    assert!(!plans(&|a, _| vec![(zero, a), (zero, a.in_steps(4))]));
    assert!(!plans(&|a, b| vec![(zero, a), (a + 1, b), (zero, a + b)]));
    assert!(!plans(&|a, b| vec![(a, two), (b, two)]));
    Ok(())
}

fn an_op_may_read_up_to_where_it_writes() -> Outcome {
    let mut graph = Graph::new();
    let (seen, x) = (graph.offset("seen", 9), graph.slot::<u32>("x", 11));
    graph.add(ops::sum(x.first(seen), x.at(seen, 1)))?;
    assert_error!(
        graph.add(ops::sum(x.first(seen + 1), x.at(seen, 1))),
        ErrorKind::SelfOverlap { .. }
    );
    Ok(())
}

fn a_graph_that_varies_is_saved_at_its_largest() -> Outcome {
    let mut graph = Graph::new();
    let (seen, rows, kept) =
        (graph.offset("seen", 9), graph.length("rows", 4), graph.device_length("kept", 10));
    let (cache, keys) = (graph.slot::<u32>("cache", 10), graph.input::<u32>("keys", rows));
    let (out, tokens) = (graph.output::<u32>("out", kept), graph.channel::<u32>("tokens", 4));
    graph.copy(keys, cache.at(seen, rows))?;
    graph.set_len(kept, cache.at(seen, 1))?;
    graph.copy(cache.first(kept), out)?;
    graph.send(keys, tokens)?;
    let (joined, short) = (graph.output("joined", seen + rows), graph.output("short", seen + rows));
    graph.copy(cache.first(seen), joined.first(seen))?;
    graph.copy(keys, joined.at(seen, rows))?;
    graph.copy(cache.first(seen + rows), short)?;
    let text = graph.to_json()?;
    assert!(text.contains(r#"{"name": "joined", "bytes": 52}"#), "{text}");
    GraphFile::parse(text.as_bytes())?.plan(PlanOptions::new())?;
    Ok(())
}

/// Attention's two products, for two heads: `scores = q kᵀ`, and `y = scores v`.
async fn matrices_are_packed_in_views_that_follow_their_lines(gpu: Executor) -> Outcome {
    const HEADS: usize = 2;
    const DIM: usize = 3;
    let mut graph = Graph::new();
    let (m, n) = (graph.length("m", 4), graph.length("n", 5));
    let (q, k) = (graph.input::<f32>("q", HEADS * m * DIM), graph.input("k", HEADS * n * DIM));
    let (scores, y) = (graph.output("scores", HEADS * m * n), graph.output("y", HEADS * m * DIM));
    let heads = |view, rows: Extent, columns: Extent| {
        Matrix::row_major(view, rows, columns).batch(HEADS, rows * columns)
    };
    let (keys, weights) = (heads(k, n.into(), DIM.into()), heads(scores, m.into(), n.into()));
    graph.add(linalg::gemm(1.0, heads(q, m.into(), DIM.into()), keys.t(), 0.0, weights))?;
    graph.add(linalg::gemm(1.0, weights, keys, 0.0, heads(y, m.into(), DIM.into())))?;
    let gaps = Matrix::row_major(scores, m, n).batch(HEADS, m * 5);
    assert_error!(
        graph.add(linalg::gemm(1.0, gaps, keys, 0.0, heads(y, m.into(), DIM.into()))),
        ErrorKind::Invalid { .. },
        "can leave gaps"
    );
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    for (queries, seen) in [(2, 3), (4, 5), (2, 3), (1, 0), (0, 2), (2, 3), (3, 1)] {
        frame.set_len(m, queries)?;
        frame.set_len(n, seen)?;
        frame[q].iter_mut().zip(1u8..).for_each(|(x, value)| *x = value.into());
        frame[k].iter_mut().zip(0u8..).for_each(|(x, value)| *x = (value % 7).into());
        frame = program.run(frame).await?;
        let (mut all_scores, mut all_y) = (Vec::new(), Vec::new());
        for (row, query) in frame[q].chunks(DIM).enumerate() {
            let keys = frame[k].chunks(DIM).skip(row / queries * seen).take(seen);
            let score = |key: &[f32]| query.iter().zip(key).map(|(q, k)| q * k).sum::<f32>();
            all_scores.extend(keys.clone().map(score));
            all_y.extend((0..DIM).map(|at| keys.clone().map(|it| score(it) * it[at]).sum::<f32>()));
        }
        assert_eq!(
            (&frame[scores], &frame[y]),
            (&all_scores[..], &all_y[..]),
            "{queries} × {seen}"
        );
    }
    Ok(())
}

async fn a_kernel_with_no_blocks_leaves_the_old_bytes(gpu: Executor) -> Outcome {
    let source = "__global__ void count(unsigned n, unsigned* to) { *to = n; }";
    let kernel = Kernel::cuda("count", source).twin(|n: usize, to: &mut [u32]| to[0] = n as u32);
    let build = |fills: bool, more: usize| -> overlane::Result<_> {
        let mut graph = Graph::new();
        let (n, count) = (graph.length("n", 8), graph.output::<u32>("count", 1));
        fills.then(|| graph.add(ops::fill(count, 0))).transpose()?;
        // SAFETY: the kernel writes one element.
        unsafe { graph.launch(&kernel, Grid::cover(n + more, 32), (n, count.write())) }?;
        Ok((graph, n, count))
    };
    let (graph, n, count) = build(false, 0)?;
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.run(program.frame().await?).await?;
    assert_eq!(frame[count], [8]);
    frame.set_len(n, 0)?;
    assert_error!(program.run(frame).await, ErrorKind::Parameter { .. }, "no blocks", "`count`");
    for (graph, n, count) in [build(true, 0)?, build(false, 1)?] {
        let program = load(&gpu, &graph, 1).await?;
        let mut frame = program.frame().await?;
        for len in [5, 0, 3, 0] {
            frame.set_len(n, len)?;
            frame = program.run(frame).await?;
            assert_eq!(frame[count], [len as u32]);
        }
    }
    Ok(())
}
