//! Where the host takes part in a run: tasks, gates and checkpoints.

use std::time::Duration;

use overlane::{ErrorKind, Executor, Graph, Grid, Kernel, Op, ops};

use crate::harness::{Outcome, Suite, all_returned, load, runtime};
use crate::runs::doubler;

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        async_host_tasks_run_with_and_without_tokio,
        a_host_task_that_fails_or_panics_fails_only_its_run,
        a_gate_holds_only_its_successors_and_a_checkpoint_shows_the_middle,
        a_gate_that_can_never_open_cancels_its_run,
        a_failed_run_does_not_wait_for_its_gate,
        a_host_task_may_free_buffers_and_wait_for_other_work,
        dropping_the_runtime_under_an_async_host_task_fails_the_run,
    );
    tests!(suite.without_gpu: a_twin_that_panics_fails_only_its_run, a_kernel_with_no_twin_is_refused_at_load);
}

async fn async_host_tasks_run_with_and_without_tokio(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (host, y) = (graph.host::<u32>("host", 4), graph.output::<u32>("y", 4));
    graph.add(Op::host_async((host.write(), 7u32), |args| {
        Box::pin(async move {
            let (host, value): (&mut [u32], u32) = args.unpack()?;
            let on_tokio = tokio::runtime::Handle::try_current().is_ok();
            if on_tokio {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            host.fill(value + u32::from(on_tokio));
            Ok(())
        })
    }))?;
    graph.copy(host, y)?;
    let program = load(&gpu, &graph, 1).await?;
    let frame = program.run(program.frame().await?).await?;
    assert_eq!(frame[y], [8; 4]);
    let frame = std::thread::spawn(move || futures::executor::block_on(program.run(frame)))
        .join()
        .unwrap()?;
    assert_eq!(frame[y], [7; 4]);
    Ok(())
}

fn misbehave(how: u32) -> Result<(), String> {
    match how {
        1 => Err("it went wrong".into()),
        2 => std::panic::resume_unwind(Box::new("it went very wrong")),
        _ => Ok(()),
    }
}

/// Runs with each way to misbehave at once, and a last run that behaves.
async fn only_its_run_fails(gpu: &Executor, make: impl Fn(overlane::Scalar<u32>) -> Op) -> Outcome {
    let (mut graph, x, y) = doubler(4)?;
    let how = graph.scalar("how", ..);
    graph.add(make(how).named("culprit"))?;
    let (program, mut runs) = (load(gpu, &graph, 2).await?, Vec::new());
    for value in [1, 2, 0] {
        let mut frame = program.frame().await?;
        frame.set(how, value)?;
        frame[x].fill(3);
        runs.push(program.run(frame));
    }
    assert_error!(runs.remove(0).await, ErrorKind::Task { .. }, "`culprit`", "it went wrong");
    assert_error!(runs.remove(0).await, ErrorKind::Panicked { .. }, "`culprit`", "very wrong");
    assert_eq!(runs.remove(0).await?[y], [6; 4]);
    Ok(())
}

async fn a_host_task_that_fails_or_panics_fails_only_its_run(gpu: Executor) -> Outcome {
    only_its_run_fails(&gpu, |how| Op::host([how], misbehave)).await?;
    only_its_run_fails(&gpu, |how| {
        Op::host_async([how], |args| Box::pin(async { Ok(misbehave(args.unpack::<(u32,)>()?.0)?) }))
    })
    .await
}

async fn a_twin_that_panics_fails_only_its_run(gpu: Executor) -> Outcome {
    // SAFETY: the kernel has no code, and touches nothing.
    only_its_run_fails(&gpu, |how| unsafe {
        Op::launch(&Kernel::cuda("k", "").twin(misbehave), Grid::new(1, 1), [how])
    })
    .await
}

async fn a_kernel_with_no_twin_is_refused_at_load(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    // SAFETY: nothing runs.
    unsafe { graph.launch(&Kernel::cuda("lonely", ""), Grid::new(1, 1), ()) }?;
    assert_error!(load(&gpu, &graph, 1).await, ErrorKind::Unavailable { .. }, "`lonely`", "twin");
    Ok(())
}

async fn a_gate_holds_only_its_successors_and_a_checkpoint_shows_the_middle(
    gpu: Executor,
) -> Outcome {
    let (mut graph, x, y) = doubler(4)?;
    let tile = y.region(2, .., 1..);
    let early = graph.add(Op::checkpoint([y.read(), tile.read()]))?;
    let gate = graph.add(Op::gate())?;
    graph.add(ops::shift(y, 1))?;
    let late = graph.add(Op::checkpoint([]))?;
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    for _ in 0..3 {
        frame[x].copy_from_slice(&[1, 2, 3, 4]);
        let mut run = program.run(frame);
        let (shut, mut late) = (run.gate(gate)?, run.checkpoint(late));
        assert_error!(run.gate(gate), ErrorKind::Invalid { .. });
        assert_error!(run.gate(early), ErrorKind::Invalid { .. });
        let snapshot = run.checkpoint(early).await?;
        assert_eq!((snapshot.get(y)?, snapshot.get(tile)?), (vec![2, 4, 6, 8], vec![4, 8]));
        assert_error!(snapshot.get(x), ErrorKind::Invalid { .. });
        assert!(
            tokio::time::timeout(Duration::from_millis(20), &mut late).await.is_err()
                && !run.is_finished()
        );
        shut.open();
        late.await?;
        frame = run.await?;
        assert_eq!(frame[y], [3, 5, 7, 9]);
    }
    Ok(())
}

async fn a_gate_that_can_never_open_cancels_its_run(gpu: Executor) -> Outcome {
    let (mut graph, _, y) = doubler(4)?;
    let gate = graph.add(Op::gate())?;
    graph.add(ops::shift(y, 1))?;
    let checkpoint = graph.add(Op::checkpoint([]))?;
    let program = load(&gpu, &graph, 1).await?;
    drop(program.run(program.frame().await?));
    assert_error!(
        program.run(program.frame().await?).await,
        ErrorKind::Cancelled { .. },
        "Run::gate"
    );

    let mut run = program.run(program.frame().await?);
    drop(run.gate(gate)?);
    assert_error!(run.checkpoint(checkpoint).await, ErrorKind::Cancelled { .. });
    assert_error!(run.await, ErrorKind::Cancelled { .. }, "dropped unopened");

    let mut run = program.run(program.frame().await?);
    let _shut = run.gate(gate)?;
    gpu.shutdown().await?;
    assert_error!(run.await, ErrorKind::ShutDown);
    drop(program);
    all_returned(&gpu).await;
    Ok(())
}

async fn a_failed_run_does_not_wait_for_its_gate(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    graph.add(Op::host([1u32], misbehave))?;
    let gate = graph.add(Op::gate())?;
    let program = load(&gpu, &graph, 1).await?;
    let mut run = program.run(program.frame().await?);
    let _shut = run.gate(gate)?;
    assert_error!(run.await, ErrorKind::Task { .. });
    Ok(())
}

async fn a_host_task_may_free_buffers_and_wait_for_other_work(gpu: Executor) -> Outcome {
    let (mut graph, inner) = (Graph::new(), gpu.clone());
    let host = graph.host::<u32>("host", 2);
    graph.add(Op::host([host.write()], move |host: &mut [u32]| {
        host.copy_from_slice(&inner.upload("brief", vec![5, 6]).wait()?.download().wait()?);
        inner.trim().wait()
    }))?;
    let program = load(&gpu, &graph, 1).await?;
    assert_eq!(program.run(program.frame().await?).await?[host], [5, 6]);
    Ok(())
}

async fn dropping_the_runtime_under_an_async_host_task_fails_the_run(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    graph.add(Op::host_async((), |_| Box::pin(std::future::pending())))?;
    let program = load(&gpu, &graph, 1).await?;
    let (frame, doomed) = (program.frame().await?, runtime());
    let run = {
        let _within = doomed.enter();
        program.run(frame)
    };
    doomed.shutdown_background();
    assert_error!(run.await, ErrorKind::Cancelled { .. }, "runtime");
    Ok(())
}
