//! The stopwatch, a run's progress, and debug mode.

use std::time::Duration;

use futures::StreamExt;
use overlane::{Device, ErrorKind, Executor, Graph, Grid, Kernel, Op, RunOptions, Stopwatch, ops};

use crate::harness::{Outcome, Suite, load};
use crate::kernels;
use crate::measuring::slow;
use crate::random::Case;
use crate::streams::increment;

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        a_stopwatch_adds_up_laps_and_refuses_misuse,
        progress_rises_to_the_total_and_ends_with_the_run,
        debug_mode_changes_no_result,
        debug_mode_shows_what_an_op_left_unwritten,
    );
    tests!(suite.alone_on_cuda: debug_mode_names_the_op_that_faults);
}

async fn a_stopwatch_adds_up_laps_and_refuses_misuse(gpu: Executor) -> Outcome {
    let (x, stream, mut watch) = (gpu.zeros::<u32>("x", 1).await?, gpu.stream()?, Stopwatch::new());
    assert_error!(watch.stop(&stream), ErrorKind::Invalid { .. }, "not running");
    let start = std::time::Instant::now();
    for _ in 0..3 {
        watch.start(&stream)?;
        increment(&stream, &x, 5000)?;
        watch.stop(&stream)?;
        increment(&stream, &x, 20_000)?;
    }
    let (laps, again) = futures::try_join!(watch.laps(), watch.laps())?;
    stream.idle().await?;
    assert_eq!((laps, laps.count), (again, 3));
    assert!(laps.mean() >= Some(Duration::from_millis(5)), "{laps:?}");
    assert!(laps.elapsed + Duration::from_millis(60) <= start.elapsed(), "{laps:?}");
    assert_eq!(laps.rate(10.0), Some(30.0 / laps.elapsed.as_secs_f64()));

    watch.start(&stream)?;
    assert_error!(watch.start(&stream), ErrorKind::Invalid { .. }, "is running");
    assert_error!(watch.stop(&Executor::open(Device::Cpu)?.stream()?), ErrorKind::Foreign { .. });
    assert_eq!(watch.laps().await?, laps);
    watch.reset();
    let none = watch.laps().await?;
    assert_eq!((none.count, none.mean(), none.rate(1.0)), (0, None, None));
    Ok(())
}

async fn progress_rises_to_the_total_and_ends_with_the_run(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (x, y) = (graph.input::<u32>("x", 1 << 16), graph.output::<u32>("y", 1 << 16));
    (0..5).try_for_each(|_| graph.add(slow(x.first(1), 60_000)).map(drop))?;
    let gate = graph.add(Op::gate())?;
    graph.copy(x, y)?;
    let program = load(&gpu, &graph, 1).await?;
    for _ in 0..2 {
        let mut run = program.run_with(program.frame().await?, RunOptions::new().progress(true));
        let (mut progress, mut seen) = (run.progress()?, Vec::new());
        while seen.last() != Some(&6) {
            seen.push(progress.next().await.unwrap().done);
        }
        // It ends by itself, with the run not awaited.
        run.gate(gate)?.open();
        let last = progress.collect::<Vec<_>>().await.pop().unwrap();
        assert_eq!((last.done, last.total, run.await?[y][0]), (9, 9, 5));
        assert!(seen.len() > 2 && seen.is_sorted_by(|a, b| a < b), "{seen:?}");
    }
    let plain = program.run(program.frame().await?);
    assert_error!(plain.progress(), ErrorKind::Invalid { .. }, "RunOptions::progress");
    Ok(())
}

async fn debug_mode_changes_no_result(gpu: Executor) -> Outcome {
    for case in (0..10).map(Case::new) {
        let program = load(&gpu, &case.graph, 1).await?;
        for turn in 0..4 {
            let ([inputs, expected], mut frame) = (case.sample(turn), program.frame().await?);
            case.inputs.iter().zip(&inputs).for_each(|(&it, data)| frame[it].copy_from_slice(data));
            let frame = program.run_with(frame, RunOptions::new().debug(turn % 2 == 0)).await?;
            assert!(Vec::from_iter(case.outputs.iter().map(|&it| &frame[it])) == expected);
        }
    }
    Ok(())
}

async fn debug_mode_shows_what_an_op_left_unwritten(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let out = graph.output::<f32>("out", 2);
    graph.add(ops::fill(out, 5.0))?;
    let lazy = Kernel::cuda("lazy", "__global__ void lazy(float* x) { *x = 1; }")
        .twin(|x: &mut [f32]| x[0] = 1.0);
    // SAFETY: it writes less than it declares.
    unsafe { graph.launch(&lazy, Grid::new(1, 1), [out.write()]) }?;
    let program = load(&gpu, &graph, 1).await?;
    let frame = program.run_with(program.frame().await?, RunOptions::new().debug(true)).await?;
    assert!(frame[out][0] == 1.0 && frame[out][1].is_nan(), "{:?}", &frame[out]);
    Ok(())
}

async fn debug_mode_names_the_op_that_faults(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let x = graph.output::<u32>("x", 1);
    graph.add(ops::fill(x, 0))?;
    graph.add(slow(x, 1000))?;
    let (kernel, line) = (kernels::named("trap_after"), line!() + 2);
    // SAFETY: it touches nothing.
    let trap = unsafe { Op::launch(&kernel, Grid::new(1, 1), [10u32]) };
    graph.repeat("loop", 2, |body| body.add(trap.named("culprit")))?;
    let program = load(&gpu, &graph, 1).await?;
    let failed =
        program.run_with(program.frame().await?, RunOptions::new().debug(true)).await.unwrap_err();
    let error = failed.error();
    assert!(matches!(error.kind(), ErrorKind::DeviceFault { .. }), "{error}");
    assert_eq!((error.op(), error.location().map(|it| it.line())), (Some("culprit"), Some(line)));
    Ok(())
}
