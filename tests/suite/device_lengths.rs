//! Lengths and offsets that an op sets on the device.

use overlane::ops::linalg::{self, Matrix};
use overlane::profile::ReplayMiss;
use overlane::{
    Bindings, Buffers, Dag, ErrorKind, Executor, Graph, Links, Op, PlanOptions, Resident, ops,
};

use crate::harness::{Outcome, Suite, load};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        an_output_comes_down_only_as_far_as_the_device_says,
        a_value_past_its_bound_fails_the_run_and_touches_nothing,
        an_offset_and_a_length_must_fit_together,
        a_body_takes_a_new_offset_at_each_turn,
        a_library_call_gets_its_length_through_the_host,
        an_inlined_graph_brings_its_own_lengths,
    );
    tests!(suite.plain:
        a_length_is_set_once_and_before_its_uses,
        a_dag_needs_a_path_from_the_setter,
    );
}

async fn an_output_comes_down_only_as_far_as_the_device_says(gpu: Executor) -> Outcome {
    for (max, resident) in
        [(40, Resident::Never), (40, Resident::Always), (300_001, Resident::Never)]
    {
        let mut graph = Graph::new();
        let (count, n) = (graph.input::<u32>("count", 1), graph.device_length("n", max));
        let (out, ones) = (graph.output::<u8>("out", n), graph.buffer::<u8>("ones", n));
        graph.set_len(n, count)?;
        graph.add(ops::fill(ones, 1))?;
        graph.add(ops::add(ones, ones, out))?;
        let program =
            gpu.load(graph.plan_with(PlanOptions::new().resident(resident).check(true))?).await?;
        let (mut frame, before) = (program.frame().await?, gpu.stats().replayed);
        for len in [3, max, 0, 17, max - 1, 1] {
            frame.set_len(n, max)?;
            frame[out].fill(9);
            frame[count][0] = len as u32;
            frame = program.run(frame).await?;
            assert!(frame.len(n)? == len && frame[out] == vec![2; len]);
            frame.set_len(n, max)?;
            assert!(frame[out][len..].iter().all(|&byte| byte == 9));
        }
        assert!(gpu.device().name == "CPU back end" || gpu.stats().replayed - before == 5);
    }
    Ok(())
}

async fn a_value_past_its_bound_fails_the_run_and_touches_nothing(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (count, n, x) =
        (graph.input::<u32>("count", 1), graph.device_length("n", 8), graph.slot::<u32>("x", 8));
    graph.set_len(n, count)?;
    graph.add(ops::shift(x.first(n), 1))?;
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    for value in [9, 8, 9, 1 << 20, 2, u32::MAX] {
        let all = gpu.zeros::<u32>("all", 64).await?;
        frame.bind(x, &all.range(..8))?;
        frame[count][0] = value;
        frame = match program.run(frame).await {
            Ok(frame) => frame,
            Err(failed) => {
                assert!(matches!(failed.error().kind(), ErrorKind::Parameter { .. }), "{failed}");
                assert!(
                    failed.to_string().contains(&format!("`n` is {value}, outside 0..=8")),
                    "{failed}"
                );
                assert!(failed.to_string().contains("op `set n`"), "{failed}");
                failed.into_inner().unwrap()
            }
        };
        let len = if value <= 8 { value as usize } else { 0 };
        assert_eq!(frame.len(n)?, len);
        assert_eq!(
            all.download_poisoned().await?,
            Vec::from_iter((0..64).map(|at| u32::from(at < len)))
        );
    }
    Ok(())
}

async fn an_offset_and_a_length_must_fit_together(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (given, skip) = (graph.input::<u32>("given", 2), graph.offset("skip", 3));
    let (start, len) = (graph.device_length("start", 10), graph.device_length("len", 10));
    let (x, out) = (graph.input::<u32>("x", 10), graph.output::<u32>("out", len));
    graph.set_len(start, given.range(..1))?;
    graph.set_len(len, given.range(1..))?;
    graph.copy(x.at(start + skip, len), out)?;
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    for (skipped, first, count) in
        [(0, 0, 10), (1, 2, 3), (0, 8, 3), (3, 7, 0), (3, 8, 0), (2, 4, 4), (3, 4, 4)]
    {
        frame[x].copy_from_slice(&Vec::from_iter(0..10));
        frame[given].copy_from_slice(&[first, count]);
        frame.set_len(skip, skipped as usize)?;
        let (result, end) = (program.run(frame).await, skipped + first + count);
        assert_eq!(result.is_ok(), end <= 10, "{skipped} + {first} + {count}");
        frame = result.unwrap_or_else(|failed| {
            assert!(failed.to_string().contains("past the end of `x`"), "{failed}");
            failed.into_inner().unwrap()
        });
        assert!(end > 10 || frame[out] == Vec::from_iter(skipped + first..end));
    }
    Ok(())
}

async fn a_body_takes_a_new_offset_at_each_turn(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (turns, place) = (graph.length("turns", 20), graph.device_length("place", 9));
    let (next, squares) = (graph.buffer::<u32>("next", 1), graph.output::<u32>("squares", 10));
    graph.add(ops::fill(next, 0))?;
    graph.add(ops::fill(squares, 0))?;
    let node = graph.repeat("squares", turns, |body| {
        body.set_len(place, next)?;
        body.add(ops::mul(next, next, squares.at(place, 1)))?;
        body.add(ops::shift(next, 1))
    })?;
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    for count in [10, 4, 7] {
        frame.set_len(turns, count)?;
        frame = program.run(frame).await?;
        assert_eq!(
            frame[squares],
            Vec::from_iter((0..10).map(|at| if at < count { (at * at) as u32 } else { 0 }))
        );
        assert_eq!(frame.len(place)?, count - 1);
    }
    frame.set_len(turns, 20)?;
    let failed = program.run(frame).await.unwrap_err();
    assert!(failed.to_string().contains("`place` is 10"), "{failed}");
    assert_eq!(failed.into_inner().unwrap().turns(node)?, 11);
    assert!(!gpu.device().is_gpu() || gpu.stats().on_streams == 0);
    Ok(())
}

async fn a_library_call_gets_its_length_through_the_host(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (count, rows) = (graph.input::<u32>("count", 1), graph.device_length("rows", 3));
    let (a, c) = (graph.slot::<f32>("a", 3), graph.output::<f32>("c", rows));
    graph.set_len(rows, count)?;
    let [a_matrix, c_matrix] = [*a, *c].map(|it| Matrix::row_major(it, rows, 1));
    graph.add(linalg::gemm(1.0, a_matrix, Matrix::row_major(a, 1, 1), 0.0, c_matrix))?;
    let bindings = Bindings::new().bind(a, &gpu.upload("a", vec![2.0, 3.0, 4.0]).await?);
    let program = gpu.load_with(graph.plan()?, bindings).await?;
    for len in [3, 1, 2] {
        let mut frame = program.frame().await?;
        frame[count][0] = len as u32;
        assert_eq!(program.run(frame).await?[c], [4.0, 6.0, 8.0][..len]);
    }
    assert_eq!(gpu.stats().why_on_streams.count(ReplayMiss::DeviceLength), 3);
    Ok(())
}

async fn an_inlined_graph_brings_its_own_lengths(gpu: Executor) -> Outcome {
    let mut ones = Graph::new();
    let (count, n, marks) =
        (ones.input::<u32>("count", 1), ones.device_length("n", 4), ones.slot::<u32>("marks", 4));
    ones.set_len(n, count)?;
    ones.add(ops::fill(marks.first(n), 1))?;

    let mut graph = Graph::new();
    let (counts, out) = (graph.input::<u32>("counts", 2), graph.output::<u32>("out", 8));
    graph.add(ops::fill(out, 0))?;
    for at in 0..2 {
        graph.inline(
            &ones,
            Links::new().view(count, counts.at(at, 1)).view(marks, out.at(4 * at, 4)),
        )?;
    }
    let program = load(&gpu, &graph, 1).await?;
    for (given, expected) in
        [([1, 3], [1, 0, 0, 0, 1, 1, 1, 0]), ([4, 0], [1, 1, 1, 1, 0, 0, 0, 0])]
    {
        let mut frame = program.frame().await?;
        frame[counts].copy_from_slice(&given);
        assert_eq!(program.run(frame).await?[out], expected);
    }
    Ok(())
}

fn a_length_is_set_once_and_before_its_uses() -> Outcome {
    let mut graph = Graph::new();
    let (by_host, x) = (graph.length("by host", 4), graph.slot::<u32>("x", 4));
    let [n, inner] = ["n", "inner"].map(|name| graph.device_length(name, 4));
    assert_error!(
        graph.add(ops::shift(x.first(n), 1)),
        ErrorKind::Invalid { .. },
        "`n` has no value yet"
    );
    assert_error!(graph.set_len(by_host, x.first(1)), ErrorKind::Invalid { .. }, "`device_length`");
    assert_error!(graph.set_len(n, x), ErrorKind::ShapeMismatch { .. }, "exactly 1");
    graph.set_len(n, x.first(1))?;
    assert_error!(graph.set_len(n, x.first(1)), ErrorKind::Invalid { .. }, "set already");
    assert_error!(
        graph.repeat("again", 2, |body| body.set_len(n, x.first(1))),
        ErrorKind::Invalid { .. },
        "set already"
    );
    let own_turns = graph.repeat("own turns", inner, |body| body.set_len(inner, x.first(1)));
    assert_error!(own_turns, ErrorKind::Invalid { .. }, "`inner` has no value yet");
    graph.repeat("sets", n, |body| body.set_len(inner, x.first(1)))?;
    assert_error!(
        graph.add(ops::shift(x.first(inner), 1)),
        ErrorKind::Invalid { .. },
        "only that body"
    );
    graph.plan()?;

    let mut with_output = graph.clone();
    with_output.output::<u32>("out", inner);
    assert_error!(with_output.plan(), ErrorKind::Invalid { .. }, "download out", "only that body");
    graph.slot::<u32>("short", n);
    assert_error!(graph.plan(), ErrorKind::Invalid { .. }, "slot `short`");
    Ok(())
}

fn a_dag_needs_a_path_from_the_setter() -> Outcome {
    let mut buffers = Buffers::new();
    let (count, x, n) = (
        buffers.slot::<u32>("count", 1),
        buffers.slot::<u32>("x", 4),
        buffers.device_length("n", 4),
    );
    let mut dag = Dag::new();
    let (set, shift) =
        (dag.add_node(Op::set_len(n, count)), dag.add_node(ops::shift(x.first(n), 1)));
    assert_error!(Graph::from_dag(buffers.clone(), dag.clone()), ErrorKind::Race { .. }, "`n`");
    dag.add_edge(set, shift, ());
    Graph::from_dag(buffers, dag)?.plan_with(PlanOptions::new().check(true))?;
    Ok(())
}
