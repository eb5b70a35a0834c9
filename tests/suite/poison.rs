//! What failed work leaves behind: poison on just the bytes that it had started to write, and a frame
//! with no results but with all of the user's own data.
#![expect(clippy::single_range_in_vec_init, reason = "poison comes as lists of ranges")]

use overlane::testing::Simulator;
use overlane::{
    Bindings, ErrorKind, Executor, Graph, Grid, Kernel, Op, Program, Side, Slot, TensorShape, ops,
};

use crate::harness::{Outcome, Suite, load};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        a_run_that_never_started_harms_nothing,
        only_bytes_that_started_ops_write_are_poisoned_and_each_is_cured_by_itself,
        work_waits_for_a_cure_that_is_ahead_of_it,
        a_host_buffer_is_poisoned_until_it_is_set,
        a_stale_side_that_was_to_be_replaced_does_not_pass_for_current,
        a_failed_run_zeroes_its_results_and_keeps_the_rest_of_its_frame,
        chunks_take_one_turn_on_what_they_share_at_the_call,
    );
    tests!(suite.on_simulator: work_that_was_submitted_behind_a_failure_fails_too);
}

fn fail() -> Op {
    Op::host((), || Err("it went wrong"))
}

/// Runs it with one slot bound, and expects the failure of [`fail`].
async fn spoil(
    program: &Program,
    slot: Slot<u32>,
    buffer: &impl overlane::args::LastingBuffer<u32>,
) -> Outcome {
    let mut frame = program.frame().await?;
    frame.bind(slot, buffer)?;
    assert_error!(program.run(frame).await, ErrorKind::Task { .. });
    Ok(())
}

async fn a_run_that_never_started_harms_nothing(gpu: Executor) -> Outcome {
    let (mut graph, cache) = (Graph::new(), gpu.upload("cache", vec![7u32; 12]).await?);
    let (row, gate) = (graph.slot::<u32>("row", 4), graph.add(Op::gate())?);
    graph.add(ops::shift(row, 1))?;
    let (program, mut runs) = (load(&gpu, &graph, 1).await?, Vec::new());
    for user in 0..3 {
        let mut frame = program.frame().await?;
        frame.bind(row, &cache.range(4 * user..4 * user + 4))?;
        let mut run = program.run(frame);
        runs.push((run.gate(gate)?, run));
    }
    let (_shut, cancelled) = runs.remove(1);
    assert_error!(cancelled.cancel().await, ErrorKind::Cancelled { .. });
    for (gate, run) in runs {
        gate.open();
        run.await?;
    }
    assert_eq!(cache.download().await?, [[8; 4], [7; 4], [8; 4]].concat());
    Ok(())
}

async fn only_bytes_that_started_ops_write_are_poisoned_and_each_is_cured_by_itself(
    gpu: Executor,
) -> Outcome {
    let (mut graph, state) = (Graph::new(), gpu.upload("state", vec![7u32; 30]).await?);
    let (slot, len) = (graph.slot::<u32>("part", 20), graph.length("len", 6));
    graph.add(ops::shift(slot.first(len), 1))?;
    graph.repeat("loop", 1, |body| body.add(ops::fill(slot.range(8..).region(4, ..2, ..2), 8)))?;
    graph.add(Op::barrier())?;
    graph.add(fail())?;
    graph.add(Op::barrier())?;
    graph.add(ops::fill(slot, 0))?;
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    frame.bind(slot, &state.range(10..))?;
    frame.set_len(len, 3)?;
    assert_error!(program.run(frame).await, ErrorKind::Task { .. });

    assert_eq!(state.poisoned().await?, [10..13, 18..20, 22..24]);
    assert_eq!(state.range(11..19).poisoned().await?, [0..2, 7..8]);
    assert_eq!(state.range(13..18).download().await?, [7; 5]);
    let error = state.download().await.unwrap_err();
    assert!(
        std::error::Error::source(&error).is_some_and(|it| it.to_string().contains("went wrong"))
    );
    assert_error!(Err::<(), _>(error), ErrorKind::Poisoned { .. }, "`state`", "40..52");
    assert_eq!(state.range(9..14).download_poisoned().await?, [7, 8, 8, 8, 7]);

    // A run needs only what it reads, with its own lengths.
    let mut graph = Graph::new();
    let (all, len) = (graph.slot::<u32>("all", 30), graph.length("len", 30));
    graph.add(ops::shift(all.first(len), 1))?;
    graph.add(ops::fill(all.range(18..19), 1))?;
    graph.add(ops::shift(all.range(18..19), 1))?;
    let program = gpu.load_with(graph.plan()?, Bindings::new().bind(all, &state)).await?;
    for (items, is_spared) in [(11, false), (10, true)] {
        let mut frame = program.frame().await?;
        frame.set_len(len, items)?;
        assert_eq!(program.run(frame).await.is_ok(), is_spared);
    }
    assert_eq!(state.poisoned().await?, [10..13, 19..20, 22..24]);
    state.range(11..12).upload(vec![1]).await?;
    assert_eq!(state.poisoned().await?, [10..11, 12..13, 19..20, 22..24]);
    let stream = gpu.stream()?;
    stream.copy(&state.range(10..11), &state.range(..1))?;
    assert_error!(stream.idle().await, ErrorKind::Poisoned { .. });
    assert_eq!(state.range(..10).download().await?, [8; 10], "skipped work writes nothing");
    Ok(())
}

/// A program that writes its slot of two elements, and then fails.
async fn spoiler(gpu: &Executor) -> overlane::Result<(Program, Slot<u32>)> {
    let mut graph = Graph::new();
    let slot = graph.slot::<u32>("slot", 2);
    graph.add(ops::fill(slot, 9))?;
    graph.add(Op::barrier())?;
    graph.add(fail())?;
    Ok((load(gpu, &graph, 1).await?, slot))
}

async fn work_waits_for_a_cure_that_is_ahead_of_it(gpu: Executor) -> Outcome {
    let ((program, slot), stream) = (spoiler(&gpu).await?, gpu.stream()?);
    let [state, good, out] = [(); 3].map(|()| gpu.upload("buffer", vec![5u32; 2]));
    let [state, good, out] = [state.await?, good.await?, out.await?];
    for _ in 0..50 {
        spoil(&program, slot, &state).await?;
        stream.copy(&good.range(..1), &state.range(..1))?;
        stream.copy(&state.range(..1), &out.range(..1))?;
        let uncured = state.range(1..).download();
        stream.idle().await?;
        assert_error!(uncured.await, ErrorKind::Poisoned { .. });
        assert_eq!(out.download().await?, [5, 5]);
    }
    Ok(())
}

async fn work_that_was_submitted_behind_a_failure_fails_too(
    gpu: Executor,
    sim: Simulator,
) -> Outcome {
    let (state, out) = (gpu.zeros::<u32>("state", 2).await?, gpu.zeros::<u32>("out", 2).await?);
    let [first, second, third] = [gpu.stream()?, gpu.stream()?, gpu.stream()?];
    let kernel = Kernel::cuda("k", "").twin(|_: &mut [u32]| Err("it went wrong"));
    sim.pause(true);
    // SAFETY: the twin touches nothing.
    unsafe { first.launch(&kernel, Grid::new(1, 1), [state.range(..1).update()]) }?;
    second.copy(&state.range(..1), &out.range(..1))?;
    third.copy(&state.range(1..), &out.range(1..))?;
    sim.pause(false);
    assert_error!(second.idle().await, ErrorKind::Poisoned { .. }, "went wrong");
    third.idle().await?;
    assert_eq!([state.poisoned().await?, out.poisoned().await?], [[0..1], [0..1]]);
    Ok(())
}

async fn a_host_buffer_is_poisoned_until_it_is_set(gpu: Executor) -> Outcome {
    let (mut graph, host) = (Graph::new(), gpu.host_buffer::<u32>("host", 3).await?);
    let slot = graph.host_slot::<u32>("data", 3);
    graph.add(Op::host([slot.range(1..).write()], |data: &mut [u32]| {
        data[0] = 2;
        Err("it went wrong")
    }))?;
    spoil(&load(&gpu, &graph, 1).await?, slot, &host).await?;
    assert_eq!(host.poisoned().await?, [1..3]);
    assert_error!(host.as_slice(), ErrorKind::Poisoned { .. }, "`host`", "went wrong");
    assert_error!(host.resize(4).await, ErrorKind::Poisoned { .. });
    assert_eq!(*host.as_poisoned_slice()?, [0, 2, 0]);
    let device = gpu.zeros("device", 3).await?;
    host.copy_first_to(&device, 1).await?;
    assert_error!(host.copy_to(&device).await, ErrorKind::Poisoned { .. });
    host.set(&[3]).await?;
    host.resize(3).await?;
    assert_eq!(*host.as_slice()?, [3, 0, 0]);
    Ok(())
}

async fn a_stale_side_that_was_to_be_replaced_does_not_pass_for_current(gpu: Executor) -> Outcome {
    let tensor = gpu.tensor::<u32>("t", TensorShape::batch(1, 2)).await?;
    tensor.set(&[1, 2])?;
    tensor.allocate().await?;
    let mut graph = Graph::new();
    let (slot, gate) = (graph.slot::<u32>("x", 2), graph.add(Op::gate())?);
    graph.add(ops::fill(slot, 3))?;
    let program = gpu.load_with(graph.plan()?, Bindings::new().bind(slot, &tensor)).await?;
    drop(program.run(program.frame().await?).gate(gate)?);
    assert_error!(tensor.device()?.download().await, ErrorKind::Poisoned { .. }, "cancelled");
    tensor.mark_newer(Side::Host)?;
    tensor.upload().await?;
    assert_eq!(tensor.device()?.download().await?, [1, 2]);

    let (program, slot) = spoiler(&gpu).await?;
    spoil(&program, slot, &tensor).await?;
    assert_error!(tensor.download().await, ErrorKind::Poisoned { .. }, "`t`");
    assert_error!(tensor.as_slice(), ErrorKind::Poisoned { .. });
    tensor.set(&[5, 6])?;
    tensor.upload().await?;
    assert_eq!(tensor.device()?.download().await?, [5, 6]);
    Ok(())
}

async fn a_failed_run_zeroes_its_results_and_keeps_the_rest_of_its_frame(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (len, is_bad) = (graph.length("len", 3), graph.scalar::<u32>("is bad", ..));
    let (host, out) = (graph.host::<u32>("host", 8), graph.output::<u32>("out", len));
    let one = graph.buffer::<u32>("one", 1);
    graph.add(Op::host([is_bad], |is_bad: u32| if is_bad > 0 { Err("bad") } else { Ok(()) }))?;
    graph.add(Op::barrier())?;
    graph.add(ops::fill(out, 4))?;
    graph.copy(host.range(..1), one)?;
    graph.copy(one, host.range(1..2))?;
    graph.when("branch", one, |body| body.copy(one, host.range(3..4)))?;
    graph.add(Op::host([host.range(4..5).update()], |both: &mut [u32]| both[0] += 1))?;
    graph.repeat("never", 0, |body| body.copy(one, host.range(5..6)))?;
    graph.add(Op::host([host.range(6..).write()], |rest: &mut [u32]| rest.fill(1)))?;
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    frame[host].copy_from_slice(&[5, 9, 9, 9, 9, 9, 9, 9]);
    frame.set(is_bad, 0)?;
    let mut frame = program.run(frame).await?;
    assert_eq!((&frame[host], &frame[out]), (&[5, 5, 9, 5, 10, 9, 1, 1][..], &[4; 3][..]));
    frame.set(is_bad, 1)?;
    frame.set_len(len, 1)?;
    let mut frame = program.run(frame).await.unwrap_err().into_inner().unwrap();
    frame.set_len(len, 3)?;
    assert_eq!((&frame[host], &frame[out]), (&[5, 0, 9, 0, 10, 9, 0, 0][..], &[0; 3][..]));
    Ok(())
}

async fn chunks_take_one_turn_on_what_they_share_at_the_call(gpu: Executor) -> Outcome {
    const ITEMS: usize = 1 << 18;
    let (factor, total) =
        (gpu.zeros::<u32>("factor", 1).await?, gpu.zeros::<u32>("total", 1).await?);
    let map = |is_bad: bool| {
        gpu.map_chunks(vec![1u32; ITEMS], vec![0u32; ITEMS], ITEMS, |chunk| {
            let (factor, total) = (chunk.share(&factor)?, chunk.share(&total)?);
            let part = chunk.graph.buffer::<u32>("part", 1);
            chunk.graph.copy(chunk.input, chunk.output)?;
            chunk.graph.add(ops::sum(chunk.input, part))?;
            chunk.graph.add(ops::mul(part, factor, part))?;
            chunk.graph.add(ops::add(part, total, total))?;
            chunk.graph.add(if is_bad { fail() } else { Op::barrier() })
        })
    };
    // Nothing is awaited until all of it has been called.
    drop(factor.upload(vec![2]));
    let first = map(false);
    drop(factor.upload(vec![3]));
    let (between, second) = (total.download(), map(false));
    drop(factor.upload(vec![4]));
    assert_eq!(total.download().await?, [5 * ITEMS as u32]);
    assert_eq!(between.await?, [2 * ITEMS as u32]);
    assert!(first.await?.1 == second.await?.0);

    assert_error!(map(true).await, _, "went wrong");
    assert_eq!((total.poisoned().await?, factor.poisoned().await?), (vec![0..1], vec![]));
    let failed = map(false).await.unwrap_err();
    assert!(matches!(failed.error().kind(), ErrorKind::Poisoned { .. }), "{failed}");
    assert_eq!(failed.into_inner().unwrap().0.len(), ITEMS);
    Ok(())
}
