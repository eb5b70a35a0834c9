//! Runs give the right bytes: on streams and replayed, alone and at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::{StreamExt, stream};
use overlane::{Buffer, Error, ErrorKind, Executor, Graph, Grid, Plain, PlanOptions, Program, ops};

use crate::harness::{Outcome, Suite, all_returned, load, load_plan, within_plan};
use crate::kernels::{self, Affine};
use crate::random::Case;

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        random_graphs_give_the_bytes_of_a_serial_run,
        scalars_and_lengths_vary_without_a_new_plan,
        copies_of_every_size_and_alignment_arrive,
        a_frame_that_does_not_suit_the_run_comes_back,
        tasks_that_share_a_program_each_get_their_own_results,
        a_steady_run_allocates_nothing,
        a_frame_never_shows_the_results_of_another_run,
        a_stream_of_inputs_maps_in_order_with_back_pressure,
        empty_graphs_buffers_and_copies_work,
        plain_structs_pass_by_value_and_fill_buffers,
    );
}

/// `y = x + x`
pub fn doubler(len: usize) -> overlane::Result<(Graph, Buffer<u32>, Buffer<u32>)> {
    let mut graph = Graph::named("doubler");
    let (x, y) = (graph.input("x", len), graph.output("y", len));
    graph.add(ops::add(x, x, y))?;
    Ok((graph, x, y))
}

/// Runs a case twice over with three frames at once, and compares every output.
pub async fn check_case(gpu: &Executor, case: &Case, options: PlanOptions) -> Outcome {
    let program = load_plan(gpu, case.graph.plan_with(options.check(true))?).await?;
    within_plan(gpu, &program, 3, compare_runs(&program, case)).await
}

async fn compare_runs(program: &Program, case: &Case) -> Outcome {
    for round in 0..2 {
        let mut runs = Vec::new();
        for [inputs, expected] in (0..3).map(|index| case.sample(round * 3 + index)) {
            let mut frame = program.frame().await?;
            case.inputs
                .iter()
                .zip(inputs)
                .for_each(|(&input, data)| frame[input].copy_from_slice(&data));
            runs.push((program.run(frame), expected));
        }
        for (run, expected) in runs {
            let frame = run.await?;
            if !case
                .outputs
                .iter()
                .zip(expected)
                .all(|(&output, expected)| frame[output] == expected)
            {
                return Err(format!("wrong bytes in round {round} of {program:?}").into());
            }
        }
    }
    Ok(())
}

async fn random_graphs_give_the_bytes_of_a_serial_run(gpu: Executor) -> Outcome {
    for seed in 0..120 {
        let options =
            PlanOptions::new().lanes(1 + seed as usize % 9).in_flight(1 + seed as usize / 2 % 3);
        check_case(&gpu, &Case::new(seed), options)
            .await
            .map_err(|error| format!("seed {seed}: {error}"))?;
    }
    all_returned(&gpu).await;
    Ok(())
}

async fn scalars_and_lengths_vary_without_a_new_plan(gpu: Executor) -> Outcome {
    // Replay copies the small one with a kernel, and the large one with a copy engine.
    for most in [300, 100_000] {
        let mut graph = Graph::new();
        let (n, k) = (graph.length("n", most), graph.scalar::<u32>("k", 1..=9));
        let (x, y, total) =
            (graph.input::<u32>("x", n * 2), graph.output("y", n * 2), graph.output("total", 1));
        graph.add(ops::fill(y, 5))?;
        graph.add(ops::axpy(k, x, y))?;
        graph.add(ops::sum(y, total))?;
        let program = load(&gpu, &graph, 1).await?;
        let mut frame = program.frame().await?;
        for (len, factor) in [(most, 1), (0, 2), (7, 3), (most, 9), (0, 1), (1, 4)] {
            frame.set_len(n, len)?;
            frame.set(k, factor)?;
            frame[x].fill(10);
            frame = program.run(frame).await?;
            assert_eq!(frame[y], vec![10 * factor + 5; 2 * len]);
            assert_eq!(frame[total], [(10 * factor + 5) * 2 * len as u32]);
        }
        assert_error!(frame.set(k, 10), ErrorKind::Parameter { .. }, "`k`", "10", "1..=9");
        assert_error!(frame.set_len(n, most + 1), ErrorKind::Parameter { .. });
    }
    // Only the first run is on streams.
    assert_eq!(gpu.stats().replayed, if gpu.device().name == "CPU back end" { 0 } else { 9 });
    Ok(())
}

async fn copies_of_every_size_and_alignment_arrive(gpu: Executor) -> Outcome {
    let (mut graph, mut ranges) = (Graph::new(), Vec::new());
    let (from, to) = (graph.host::<u8>("from", 1 << 20), graph.host::<u8>("to", 1 << 20));
    for len in [1, 3, 4, 12, 16, 17, 4096, 4099, 65_536, 65_537] {
        for skew in [0, 1, 4] {
            let start = ranges
                .last()
                .map_or(0, |last: &std::ops::Range<usize>| (last.end + 1).next_multiple_of(16))
                + skew;
            let device = graph.buffer::<u8>("device", len);
            graph.copy(from.range(start..start + len), device)?;
            graph.add(ops::shift(device, 1))?;
            graph.copy(device, to.range(start..start + len))?;
            ranges.push(start..start + len);
        }
    }
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    for round in 0..3 {
        fastrand::Rng::with_seed(round).fill(&mut frame[from]);
        let mut expected = vec![0; 1 << 20];
        ranges
            .iter()
            .cloned()
            .flatten()
            .for_each(|at| expected[at] = frame[from][at].wrapping_add(1));
        frame = program.run(frame).await?;
        assert!(frame[to] == expected, "round {round}");
    }
    Ok(())
}

async fn a_frame_that_does_not_suit_the_run_comes_back(gpu: Executor) -> Outcome {
    let (mut graph, x, y) = doubler(4)?;
    let other = load(&gpu, &graph, 1).await?;
    let (k, temporary) = (graph.scalar("k", ..), graph.buffer::<u32>("temporary", 1));
    graph.add(ops::scale(y, k))?;
    let program = load(&gpu, &graph, 1).await?;
    assert_error!(program.run(other.frame().await?).await, ErrorKind::Foreign { .. });

    let mut frame = program.frame().await?;
    assert_error!(frame.get(temporary), ErrorKind::WrongSpace { .. });
    assert_error!(frame.get(doubler(4)?.1), ErrorKind::Foreign { .. });
    frame[x].fill(3);
    let failed = program.run(frame).await.unwrap_err();
    assert!(matches!(failed.error().kind(), ErrorKind::Parameter { .. }));
    let mut frame = failed.into_inner().unwrap();
    frame.set(k, 5)?;
    assert_eq!(program.run(frame).await?[y], [30; 4]);
    Ok(())
}

async fn tasks_that_share_a_program_each_get_their_own_results(gpu: Executor) -> Outcome {
    let (graph, x, y) = doubler(1000)?;
    let programs = [load(&gpu, &graph, 1).await?, load(&gpu, &graph, 4).await?];
    let task = |id: u32| {
        let program = programs[id as usize % 2].clone();
        tokio::spawn(async move {
            let mut frame = program.frame().await?;
            for turn in 0..40 {
                frame[x].fill(id * 100 + turn);
                frame = program.run(frame).await?;
                assert_eq!(frame[y], [2 * (id * 100 + turn); 1000]);
            }
            Ok::<_, Error>(())
        })
    };
    for task in (0..24).map(task).collect::<Vec<_>>() {
        task.await??;
    }
    Ok(())
}

async fn a_steady_run_allocates_nothing(gpu: Executor) -> Outcome {
    let (graph, ..) = doubler(100_000)?;
    let program = load(&gpu, &graph, 2).await?;
    assert_eq!(gpu.stats().device, program.plan().memory().device);
    program.run(program.frame().await?).await?;
    let allocations = gpu.stats().allocations;
    for _ in 0..50 {
        program.run(program.frame().await?).await?;
    }
    assert_eq!(gpu.stats().allocations, allocations);
    assert_eq!(gpu.stats().on_streams + gpu.stats().replayed, 51);
    Ok(())
}

async fn a_frame_never_shows_the_results_of_another_run(gpu: Executor) -> Outcome {
    for len in [8, 200_000] {
        let (mut graph, x, y) = doubler(len)?;
        let gate = graph.add(overlane::Op::gate())?;
        graph.add(ops::shift(y, 1))?;
        let program = load(&gpu, &graph, 1).await?;
        let mut frame = program.frame().await?;
        assert!(frame[x].iter().chain(&frame[y]).all(|&value| value == 0));
        frame[x].fill(4);
        let mut run = program.run(frame);
        run.gate(gate)?.open();
        let frame = run.await?;
        assert_eq!(frame[y][len - 1], 9);

        let mut frame = program.run(frame).cancel().await.unwrap_err().into_inner().unwrap();
        assert!(
            frame[x].iter().all(|&value| value == 4) && frame[y].iter().all(|&value| value == 0)
        );
        frame[y].fill(1);
        drop(frame);
        let frame = program.frame().await?;
        assert!(frame[x].iter().chain(&frame[y]).all(|&value| value == 0));
    }
    Ok(())
}

async fn a_stream_of_inputs_maps_in_order_with_back_pressure(gpu: Executor) -> Outcome {
    let (graph, x, y) = doubler(64)?;
    let (program, taken) = (load(&gpu, &graph, 3).await?, Arc::new(AtomicUsize::new(0)));
    let counter = taken.clone();
    let inputs = stream::iter(0..100).inspect(move |_| _ = counter.fetch_add(1, Ordering::SeqCst));
    let mut results = program.map(inputs, move |input, frame| -> Result<u32, overlane::BoxError> {
        frame[x].fill(input);
        if input == 13 { Err("unlucky".into()) } else { Ok(input) }
    });
    let consumer = tokio::spawn(async move {
        for expected in 0..100 {
            match results.next().await.unwrap() {
                Ok((tag, frame)) => assert_eq!((tag, frame[y][63]), (expected, 2 * expected)),
                Err(error) => assert_eq!((expected, error.to_string()), (13, "unlucky".into())),
            }
            assert!(taken.load(Ordering::SeqCst) <= expected as usize + 4);
        }
        assert!(results.next().await.is_none());
    });
    Ok(consumer.await?)
}

async fn empty_graphs_buffers_and_copies_work(gpu: Executor) -> Outcome {
    let (mut graph, _, y) = doubler(0)?;
    let (host, total) = (graph.host::<u32>("host", 4), graph.output::<u32>("total", 1));
    graph.add(ops::sum(y, total))?;
    graph.add(ops::fill(y, 1))?;
    graph.copy(host.range(4..), y)?;
    graph.copy(host.region(2, 1..1, ..1), total.range(..0))?;
    for graph in [Graph::new(), graph] {
        let program = load(&gpu, &graph, 1).await?;
        for _ in 0..3 {
            let frame = program.run(program.frame().await?).await?;
            assert!(graph.dag().node_count() == 0 || (frame[y].is_empty() && frame[total] == [0]));
        }
    }
    assert_eq!(gpu.zeros::<f64>("empty", 0).await?.download().await?, [0.0; 0]);
    Ok(())
}

async fn plain_structs_pass_by_value_and_fill_buffers(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (x, y) = (graph.input::<f32>("x", 3), graph.output::<f32>("y", 3));
    let (given, back) = (graph.input::<Affine>("given", 2), graph.output::<Affine>("back", 2));
    // SAFETY: the kernel touches `n` elements.
    unsafe {
        graph.launch(
            &kernels::affine(),
            Grid::cover(3, 32),
            (x.update(), Plain(Affine { scale: 0.5, shift: -1 }), 3usize),
        )
    }?;
    graph.copy(x, y)?;
    graph.copy(given, back)?;
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    frame[x].copy_from_slice(&[2.0, 4.0, 8.0]);
    frame[given][1].shift = 7;
    let frame = program.run(frame).await?;
    assert_eq!((&frame[y], frame[back][1].shift), (&[0.0, 1.0, 3.0][..], 7));
    Ok(())
}
