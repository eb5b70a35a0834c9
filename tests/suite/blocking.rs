//! Host tasks and blocking waits cannot starve each other, and threads do not grow with the callers.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use overlane::testing::Simulator;
use overlane::{Buffer, Device, ErrorKind, Executor, Graph, Op, Program};

use crate::harness::{Outcome, Suite, load, until};
use crate::runs::doubler;

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        an_async_host_task_is_dropped_when_its_run_is_cancelled_or_fails,
        the_error_of_a_host_task_is_the_source_of_the_runs,
    );
    tests!(suite.on_simulator: a_fault_drops_an_async_host_task, a_query_that_fails_stops_nothing);
    tests!(suite.plain:
        hundreds_of_host_tasks_may_wait_for_each_other_and_for_other_work,
        a_wait_on_a_thread_of_the_runtime_keeps_async_host_tasks_going,
        a_host_task_that_needs_a_blocked_runtime_fails_and_says_why,
    );
    #[cfg(target_os = "linux")]
    tests!(suite.alone: a_thousand_requests_for_memory_take_a_few_threads);
}

/// A task that never ends, and a count that is 3 while its future exists.
fn never_ending() -> (Op, Arc<()>) {
    let count = Arc::new(());
    let own = count.clone();
    let op = Op::host_async((), move |_| {
        let held = own.clone();
        Box::pin(async move {
            let _held = held;
            std::future::pending().await
        })
    });
    (op, count)
}

async fn an_async_host_task_is_dropped_when_its_run_is_cancelled_or_fails(
    gpu: Executor,
) -> Outcome {
    let ((op, count), mut graph) = (never_ending(), Graph::new());
    let must_fail = Arc::new(AtomicBool::new(false));
    let (seen, asked) = (Arc::downgrade(&count), must_fail.clone());
    graph.add(op)?;
    graph.add(Op::host((), move || {
        while asked.load(SeqCst) && seen.strong_count() < 3 {
            std::thread::yield_now();
        }
        if asked.load(SeqCst) { Err("it went wrong") } else { Ok(()) }
    }))?;
    let program = load(&gpu, &graph, 1).await?;
    for is_on_tokio in [true, false] {
        let (frame, program) = (program.frame().await?, program.clone());
        let start = move || program.run(frame);
        let run = if is_on_tokio { start() } else { std::thread::spawn(start).join().unwrap() };
        until(|| Arc::strong_count(&count) == 3).await;
        assert_error!(run.cancel().await, ErrorKind::Cancelled { .. });
        assert_eq!(Arc::strong_count(&count), 2);
    }
    must_fail.store(true, SeqCst);
    assert_error!(program.run(program.frame().await?).await, ErrorKind::Task { .. });
    Ok(gpu.shutdown().await?)
}

async fn a_fault_drops_an_async_host_task(gpu: Executor, sim: Simulator) -> Outcome {
    let ((op, count), mut graph) = (never_ending(), Graph::new());
    graph.add(op)?;
    let program = load(&gpu, &graph, 1).await?;
    let run = program.run(program.frame().await?);
    until(|| Arc::strong_count(&count) == 3).await;
    sim.trap();
    assert!(gpu.check().is_err());
    assert_error!(run.await, ErrorKind::DeviceFault { .. });
    Ok(())
}

async fn a_query_that_fails_stops_nothing(gpu: Executor, sim: Simulator) -> Outcome {
    let (graph, x, y) = doubler(1)?;
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    frame[x][0] = 3;
    sim.pause(true);
    sim.fail_queries(3);
    let run = program.run(frame);
    until(|| sim.failing_queries() == 0).await;
    sim.pause(false);
    assert_eq!(run.await?[y], [6]);
    Ok(gpu.check()?)
}

async fn the_error_of_a_host_task_is_the_source_of_the_runs(gpu: Executor) -> Outcome {
    use std::error::Error as _;
    use std::io;
    let mut graph = Graph::new();
    graph.add(Op::host((), || Err(io::Error::from(io::ErrorKind::TimedOut))))?;
    let program = load(&gpu, &graph, 1).await?;
    let failed = program.run(program.frame().await?).await.unwrap_err();
    for source in [failed.source(), failed.error().source()] {
        let source = source.and_then(|it| it.downcast_ref::<io::Error>());
        assert_eq!(source.map(io::Error::kind), Some(io::ErrorKind::TimedOut));
    }
    Ok(())
}

fn hundreds_of_host_tasks_may_wait_for_each_other_and_for_other_work() -> Outcome {
    const TASKS: usize = 560;
    let (gpu, mut graph) = (Executor::open(Device::Cpu)?, Graph::new());
    let (all, barrier) = (graph.host::<u32>("all", TASKS), Arc::new(Barrier::new(TASKS)));
    for at in 0..TASKS {
        let (gpu, barrier) = (gpu.clone(), barrier.clone());
        graph.add(Op::host([all.range(at..=at).write()], move |own: &mut [u32]| {
            barrier.wait();
            own[0] = gpu.upload("own", vec![7]).wait()?.download().wait()?[0];
            overlane::Result::<()>::Ok(())
        }))?;
    }
    let program = gpu.load(graph.plan()?).wait()?;
    assert_eq!(program.run(program.frame().wait()?).wait()?[all], [7; TASKS]);
    Ok(())
}

/// A program whose async host task yields and sleeps, if it is to, and then writes 7.
fn yielding(sleeps: bool) -> overlane::Result<(Program, Buffer<u8>)> {
    let mut graph = Graph::new();
    let data = graph.host::<u8>("data", 1);
    let task = Op::host_async([data.write()], move |args| {
        Box::pin(async move {
            tokio::task::yield_now().await;
            if sleeps {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            args.unpack::<(&mut [u8],)>()?.0[0] = 7;
            Ok(())
        })
    });
    graph.add(task.named("sleeper"))?;
    Ok((Executor::open(Device::Cpu)?.load(graph.plan()?).wait()?, data))
}

fn a_wait_on_a_thread_of_the_runtime_keeps_async_host_tasks_going() -> Outcome {
    use tokio::runtime::Builder;
    let (program, data) = yielding(false)?;
    for runtime in [
        Builder::new_current_thread().build()?,
        Builder::new_multi_thread().worker_threads(1).build()?,
    ] {
        let program = program.clone();
        let wait = move || program.run(program.frame().wait().unwrap()).wait().unwrap()[data][0];
        assert_eq!(runtime.block_on(async { wait() }), 7);
        assert_eq!(runtime.block_on(runtime.spawn(async move { wait() }))?, 7);
    }
    Ok(())
}

fn a_host_task_that_needs_a_blocked_runtime_fails_and_says_why() -> Outcome {
    let (program, data) = yielding(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let run = program.run(program.frame().await?);
        assert_error!(run.wait(), ErrorKind::RuntimeBlocked { .. }, "`sleeper`", ".await");
        let run = program.run(program.frame().await?);
        assert_eq!(tokio::task::spawn_blocking(|| run.wait()).await??[data], [7]);
        Ok(())
    })
}

#[cfg(target_os = "linux")]
async fn a_thousand_requests_for_memory_take_a_few_threads(gpu: Executor) -> Outcome {
    let program = load(&gpu, &doubler(1 << 15)?.0, 1).await?;
    let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
    let before = threads();
    let frames = futures::future::try_join_all((0..1000).map(|_| program.frame())).await?;
    assert!(frames.len() == 1000 && threads() <= before + 10, "{before}, then {}", threads());
    Ok(())
}
