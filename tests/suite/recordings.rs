//! When recordings are made, that no run waits for one, and what is said of runs that have none.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use overlane::profile::ReplayMiss;
use overlane::testing::recording_in_background;
use overlane::{
    Buffer, Device, Executor, Extent, Frame, Graph, Length, Op, PlanOptions, Profile, Program,
    RawCall, Result, RunOptions, ops,
};

use crate::harness::{Outcome, Suite, until};
use crate::programs::code::{Closure, closure};

pub fn register(suite: &mut Suite) {
    macro_rules! where_recorded {
        ($($test:ident),+) => {$(
            let name = concat!("recordings::", stringify!($test));
            suite.on_simulator(name, async |gpu, _| $test(gpu).await);
            suite.on_cuda(name, $test);
        )+};
    }
    where_recorded!(
        one_recording_serves_all_scalars_lengths_frames_and_buffers,
        a_length_in_steps_needs_few_recordings,
        shapes_that_seldom_come_back_stop_being_recorded,
        few_of_very_many_shapes_are_recorded,
        stats_and_profiles_say_why_a_run_was_on_streams
    );
    suite.alone_on(
        "recordings::no_run_waits_for_a_slow_capture",
        Device::AnyCuda,
        no_run_waits_for_a_slow_capture,
    );
}

async fn load(gpu: &Executor, graph: &Graph) -> Result<Program> {
    gpu.load(graph.plan_with(recording_in_background(PlanOptions::new().in_flight(1)))?).await
}

async fn run_and_settle(program: &Program, frame: Frame) -> Result<Frame> {
    let frame = program.run(frame).await?;
    program.recorded().await.map(|()| frame)
}

async fn one_recording_serves_all_scalars_lengths_frames_and_buffers(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (amount, start, n) =
        (graph.scalar::<u32>("amount", ..), graph.offset("start", 9), graph.length("n", 50_000));
    let (x, out) = (graph.slot::<u32>("x", 50_009), graph.output::<u32>("out", 1));
    graph.add(ops::fill(x.at(start, n), 2))?;
    graph.add(ops::shift(x.at(start, n), amount))?;
    graph.add(ops::sum(x.at(start, n), out))?;
    let program = load(&gpu, &graph).await?;
    let mut frames = Vec::new();
    for run in 0..20 {
        let (mut frame, len) = (program.frame().await?, [50_000, 0, 1, 777][run % 4]);
        frame.bind(x, &gpu.zeros("x", 50_009).await?)?;
        frame.set(amount, run as u32)?;
        frame.set_len(start, run % 10)?;
        frame.set_len(n, len)?;
        frames.push(run_and_settle(&program, frame).await?);
        assert_eq!(frames[run][out], [((2 + run) * len) as u32]);
    }
    let stats = gpu.stats();
    assert_eq!(
        Vec::from_iter(stats.why_on_streams.iter()),
        [(ReplayMiss::FirstRun, 1), (ReplayMiss::Recording, 1)]
    );
    assert_eq!((stats.on_streams, stats.replayed), (2, 18));
    Ok(())
}

/// Has `closures` captured calls, which each fill `shape` of a length.
fn filling(closures: usize, shape: fn(Length) -> Extent) -> Result<(Graph, Length, Buffer<u32>)> {
    let mut graph = Graph::new();
    let n = graph.length("n", 1000);
    let (x, total) = (graph.buffer::<u32>("x", 1000), graph.output::<u32>("total", 1));
    for _ in 0..closures {
        // SAFETY: the closure writes as many elements as it is told.
        graph.add(unsafe {
            Op::raw(
                closure(Closure::Fill, false).capturable(),
                (x.first(shape(n)).write(), shape(n), 1u32),
            )
        })?;
    }
    graph.add(ops::sum(x.first(n), total))?;
    Ok((graph, n, total))
}

async fn a_length_in_steps_needs_few_recordings(gpu: Executor) -> Outcome {
    let (graph, n, total) = filling(1, |n| n.in_steps(256))?;
    let program = load(&gpu, &graph).await?;
    let mut frame = program.frame().await?;
    for len in 1..=1000 {
        frame.set_len(n, len)?;
        frame = run_and_settle(&program, frame).await?;
        assert_eq!(frame[total], [len as u32]);
    }
    // Each of the four shapes is seen twice before it has a recording.
    assert_eq!((gpu.stats().on_streams, gpu.stats().replayed), (8, 992));
    Ok(())
}

async fn shapes_that_seldom_come_back_stop_being_recorded(gpu: Executor) -> Outcome {
    // So many commands that only 32 recordings are kept.
    let (graph, n, total) = filling(512, Extent::from)?;
    let program = load(&gpu, &graph).await?;
    let mut frame = program.frame().await?;
    for len in (1..=50).flat_map(|len| [len, len]) {
        frame.set_len(n, len)?;
        frame = run_and_settle(&program, frame).await?;
        assert_eq!(frame[total], [len as u32]);
    }
    let misses = gpu.stats().why_on_streams;
    assert_eq!(
        (misses.count(ReplayMiss::Recording), misses.count(ReplayMiss::TooManyShapes)),
        (32, 36)
    );
    frame.set_len(n, 5)?;
    assert_eq!((program.run(frame).await?[total][0], gpu.stats().replayed), (5, 1));
    Ok(())
}

async fn few_of_very_many_shapes_are_recorded(gpu: Executor) -> Outcome {
    let (graph, n, total) = filling(100, Extent::from)?;
    let program = load(&gpu, &graph).await?;
    let mut frame = program.frame().await?;
    let recorded = || gpu.stats().why_on_streams.count(ReplayMiss::Recording);
    for (times, lens, expected) in [(2, 1..=40, 32), (3, 41..=44, 36)] {
        for len in lens.flat_map(|len| vec![len; times]) {
            frame.set_len(n, len)?;
            frame = run_and_settle(&program, frame).await?;
            assert_eq!(frame[total], [len as u32]);
        }
        assert_eq!(recorded(), expected);
    }
    Ok(())
}

async fn stats_and_profiles_say_why_a_run_was_on_streams(gpu: Executor) -> Outcome {
    let (mut graph, n, _) = filling(1, Extent::from)?;
    let reasons = async |program: &Program, len: usize, options: RunOptions| -> Result<_> {
        let mut frame = program.frame().await?;
        frame.set_len(n, len)?;
        let profile = program.run_with(frame, options.profile(true)).await?.profile().await?;
        program.recorded().await?;
        let profile = Profile::from_json(&profile.to_json())?;
        let reasons = Vec::from_iter(profile.runs().flat_map(|run| run.why_on_streams()));
        assert!(
            reasons
                .iter()
                .all(|reason| profile.to_string().contains(&format!("not replayed: {reason}")))
        );
        Ok(reasons)
    };
    let (program, plain) = (load(&gpu, &graph).await?, RunOptions::new);
    assert_eq!(reasons(&program, 5, plain()).await?, [ReplayMiss::FirstRun]);
    assert_eq!(reasons(&program, 5, plain()).await?, [ReplayMiss::Recording]);
    assert_eq!(reasons(&program, 5, plain()).await?, []);
    assert_eq!(reasons(&program, 6, plain()).await?, [ReplayMiss::NewShape]);
    assert_eq!(reasons(&program, 5, plain().debug(true)).await?, [ReplayMiss::Debug]);
    let program = gpu.load(graph.plan_with(PlanOptions::new().replay(false))?).await?;
    assert_eq!(reasons(&program, 5, plain()).await?, [ReplayMiss::Disabled]);
    let y = graph.buffer::<u32>("y", 1);
    // SAFETY: the closure writes one element.
    graph.add(unsafe { Op::raw(closure(Closure::Fill, false), (y.write(), 1usize, 1u32)) })?;
    assert_eq!(reasons(&load(&gpu, &graph).await?, 5, plain()).await?, [ReplayMiss::NotCapturable]);
    assert!(
        gpu.stats().why_on_streams.iter().all(|(_, count)| count == 1)
            && gpu.stats().on_streams == 6
    );
    Ok(())
}

async fn no_run_waits_for_a_slow_capture(gpu: Executor) -> Outcome {
    let [is_capturing, may_end] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
    let (announces, waits) = (is_capturing.clone(), may_end.clone());
    let call = RawCall::new(move |lane| -> Outcome {
        let mut status = cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is valid, and the call writes one value.
        unsafe { cudarc::driver::sys::cuStreamIsCapturing(lane.stream().cast(), &mut status) }
            .result()?;
        while status as u32 != 0 && !waits.load(Ordering::SeqCst) {
            announces.store(true, Ordering::SeqCst);
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    });
    let mut graph = Graph::new();
    // Large enough for a copy node, which is tied to its frame's memory.
    let x = graph.output::<u32>("x", 1 << 16);
    graph.add(ops::fill(x, 3))?;
    // SAFETY: the closure enqueues nothing.
    graph.add(unsafe { Op::raw(call.capturable(), [x.update()]) })?;
    let program = load(&gpu, &graph).await?;
    let mut frame = program.frame().await?;
    for run in 0..10 {
        frame = program.run(frame).await?;
        until(|| run == 0 || is_capturing.load(Ordering::SeqCst)).await;
    }
    assert_eq!((frame[x][0], gpu.stats().why_on_streams.count(ReplayMiss::Recording)), (3, 9));

    // The frame's memory is freed only once the recording has been made, which is then of no use.
    drop(frame);
    let trimmed = gpu.trim();
    tokio::time::sleep(Duration::from_millis(50)).await;
    may_end.store(true, Ordering::SeqCst);
    trimmed.await?;
    program.recorded().await?;
    let mut frame = program.frame().await?;
    for _ in 0..3 {
        frame[x].fill(0);
        frame = run_and_settle(&program, frame).await?;
        assert_eq!(frame[x][0], 3);
    }
    assert_eq!(gpu.stats().replayed, 2);
    Ok(())
}
