//! Leased streams, with no graph.

use std::time::{Duration, Instant};

use overlane::testing::Simulator;
use overlane::{DeviceBuffer, ErrorKind, Executor, Graph, Grid, Kernel, Op, Stream};

use crate::harness::{Outcome, Suite, all_returned, load};
use crate::kernels;
use crate::lasting::counter;

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        work_on_a_stream_happens_in_order,
        streams_and_runs_wait_for_each_other,
        an_error_that_shows_late_is_reported_once_and_by_downloads,
        a_stream_is_idle_once_its_work_has_been_awaited,
        holding_every_lease_names_the_holders_and_stops_no_run,
        timers_fire_while_a_hundred_thousand_launches_queue,
    );
    tests!(suite.on_simulator: idle_means_all_that_was_enqueued_before_the_call);
}

pub fn increment(stream: &Stream, x: &DeviceBuffer<u32>, micros: u32) -> overlane::Result<()> {
    static KERNEL: std::sync::LazyLock<Kernel> = std::sync::LazyLock::new(kernels::slow_increment);
    // SAFETY: the kernel touches one element.
    unsafe { stream.launch(&KERNEL, Grid::new(1, 1), (x.update(), micros)) }
}

async fn work_on_a_stream_happens_in_order(gpu: Executor) -> Outcome {
    let (stream, x, y) =
        (gpu.stream()?, gpu.zeros::<u32>("x", 2).await?, gpu.zeros::<u32>("y", 2).await?);
    assert_eq!(stream.device(), gpu.device());
    drop(stream.upload(vec![10, 20], &x));
    increment(&stream, &x.range(1..), 1000)?;
    stream.copy(&x, &y)?;
    increment(&stream, &y, 0)?;
    assert_eq!(stream.download(&y).await?, [11, 21]);
    assert_error!(stream.copy(&x, &y.range(1..)), ErrorKind::ShapeMismatch { .. });
    assert_error!(stream.copy(&x, &x), ErrorKind::SelfOverlap { .. });
    assert_error!(increment(&stream, &x.range(2..3), 0), ErrorKind::OutOfRange { .. });

    increment(&stream, &x, 1000)?;
    let stream = tokio::task::spawn_blocking(move || stream.wait().map(|()| stream)).await??;
    increment(&stream, &x, 1000)?;
    while !stream.is_idle()? {
        tokio::task::yield_now().await;
    }
    increment(&stream, &x, 1000)?;
    drop(stream);
    assert_eq!(x.download().await?, [13, 21]);
    drop((x, y));
    all_returned(&gpu).await;
    Ok(())
}

async fn streams_and_runs_wait_for_each_other(gpu: Executor) -> Outcome {
    let (x, y) = (gpu.zeros::<u32>("x", 1).await?, gpu.zeros::<u32>("y", 1).await?);
    let (slow, quick) = (counter(&gpu, &x, 40_000).await?, counter(&gpu, &y, 0).await?);
    let (first, second) = (gpu.stream()?, gpu.stream()?);
    // They share no buffer, so only the markers order them.
    let slow_run = slow.run(slow.frame().await?);
    first.wait_for(&slow_run)?;
    second.wait_for(&first)?;
    quick.run_after(quick.frame().await?, &second).await?;
    assert!(slow_run.is_finished());
    Ok(())
}

async fn an_error_that_shows_late_is_reported_once_and_by_downloads(gpu: Executor) -> Outcome {
    let (stream, x) = (gpu.stream()?, gpu.zeros::<u32>("x", 1).await?);
    let broken = Kernel::cuda("broken", "not C++").twin(|_: &mut [u32]| Err("not Rust either"));
    // SAFETY: it never runs on a device.
    unsafe { stream.launch(&broken, Grid::new(1, 1), [x.update()]) }?;
    drop(stream.idle());
    let other = gpu.zeros::<u32>("other", 1).await?;
    assert_error!(stream.download(&other).await, _, "`broken`");
    assert_error!(
        stream.idle().await,
        ErrorKind::Compile { .. } | ErrorKind::Task { .. },
        "`broken`"
    );
    stream.idle().await?;
    // A twin has started when it fails. A kernel that does not compile has not.
    assert_eq!(x.poisoned().await?.is_empty(), gpu.device().is_gpu());
    assert_eq!(stream.download(&other).await?, [0]);
    Ok(())
}

async fn a_stream_is_idle_once_its_work_has_been_awaited(gpu: Executor) -> Outcome {
    let (x, y) = (gpu.zeros::<u32>("x", 4).await?, gpu.zeros::<u32>("y", 4).await?);
    for is_exposed in [false, true] {
        let stream = gpu.stream()?;
        if is_exposed {
            // SAFETY: the handle is not used.
            _ = unsafe { stream.raw() };
        }
        for _ in 0..300 {
            stream.copy(&x, &y)?;
            stream.idle().await?;
            assert!(stream.is_idle()?);
            stream.download(&y).await?;
            assert!(stream.is_idle()?);
            stream.copy(&x, &y)?;
            while !stream.is_idle()? {
                std::thread::yield_now();
            }
            assert!(stream.is_idle()?);
        }
    }
    Ok(())
}

async fn holding_every_lease_names_the_holders_and_stops_no_run(gpu: Executor) -> Outcome {
    let mut leases: Vec<_> = std::iter::from_fn(|| gpu.stream().ok()).collect();
    assert_error!(gpu.stream(), ErrorKind::LeasesHeld { most: 1024, .. }, "streams.rs", "(1024)");
    let x = gpu.zeros::<u32>("x", 1).await?;
    let program = counter(&gpu, &x, 0).await?;
    program.run(program.frame().await?).await?;
    leases.pop();
    assert_eq!(gpu.stream()?.download(&x).await?, [1]);
    Ok(())
}

async fn timers_fire_while_a_hundred_thousand_launches_queue(gpu: Executor) -> Outcome {
    let (stream, x) = (gpu.stream()?, gpu.zeros::<u32>("x", 1).await?);
    let mut graph = Graph::new();
    let gate = graph.add(Op::gate())?;
    let program = load(&gpu, &graph, 1).await?;
    let mut run = program.run(program.frame().await?);
    let shut = run.gate(gate)?;
    let work = async move {
        // The first kernel keeps the stream busy, so a call that could block would do so.
        increment(&stream, &x, 300_000)?;
        for index in 1..100_000 {
            increment(&stream, &x, 0)?;
            if index == 50_000 {
                stream.wait_for(&run)?;
            }
        }
        // Half of them can start only after a timer on this thread has fired.
        let (start, mut idle) = (Instant::now(), stream.idle());
        tokio::select! {
            _ = &mut idle => panic!("the gate is shut"),
            () = tokio::time::sleep(Duration::from_millis(5)) => shut.open(),
        }
        let mut ticks = 0;
        while tokio::time::timeout(Duration::from_millis(1), &mut idle).await.is_err() {
            ticks += 1;
        }
        assert!(ticks >= 10, "{ticks} ticks in {:?}", start.elapsed());
        x.download().await
    };
    let single = move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
    };
    assert_eq!(tokio::task::spawn_blocking(single).await??, [100_000]);
    Ok(())
}

async fn idle_means_all_that_was_enqueued_before_the_call(
    gpu: Executor,
    device: Simulator,
) -> Outcome {
    let (stream, x) = (gpu.stream()?, gpu.zeros::<u32>("x", 1).await?);
    let mut graph = Graph::new();
    let gate = graph.add(Op::gate())?;
    let program = load(&gpu, &graph, 1).await?;
    device.pause(true);
    increment(&stream, &x, 0)?;
    let (mut idle, all_idle) = (stream.idle(), gpu.idle());
    let mut run = program.run(program.frame().await?);
    let _shut = run.gate(gate)?;
    stream.wait_for(&run)?;
    assert!(
        !stream.is_idle()?
            && tokio::time::timeout(Duration::from_millis(20), &mut idle).await.is_err()
    );
    device.pause(false);
    idle.await?;
    all_idle.await?;
    assert!(!stream.is_idle()?);
    Ok(())
}
