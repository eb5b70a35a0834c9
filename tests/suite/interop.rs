//! Working beside cudarc.

use cudarc::driver::{CudaContext, CudaFunction, LaunchConfig, PushKernelArg, sys};
use overlane::interop::cudarc_0_19::{self as interop, CudaStreamExt};
use overlane::{Device, ErrorKind, Executor, Graph, Op, ops};

use crate::harness::{Outcome, Suite, load};
use crate::kernels;
use crate::lasting::counter;

pub fn register(suite: &mut Suite) {
    tests!(suite.on_cuda:
        a_cudarc_stream_can_be_awaited,
        cudarc_memory_is_used_in_place_and_given_back,
        idle_covers_work_on_the_raw_handle,
        work_with_temporaries_replays_in_the_arena,
        work_that_cannot_replay_says_why,
    );
}

const ONE_THREAD: LaunchConfig =
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };

fn slow_increment(
    context: &std::sync::Arc<CudaContext>,
) -> Result<CudaFunction, overlane::BoxError> {
    let (major, minor) = context.compute_capability()?;
    let (symbol, cubin) = overlane::testing::compile(
        &kernels::slow_increment().option(format!("-arch=sm_{major}{minor}")),
    )?;
    Ok(context.load_module(cudarc::nvrtc::Ptx::from_binary(cubin))?.load_function(&symbol)?)
}

async fn a_cudarc_stream_can_be_awaited(_: Executor) -> Outcome {
    let context = CudaContext::new(0)?;
    let kernel = slow_increment(&context)?;
    for stream in [context.new_stream()?, context.default_stream()] {
        let mut x = stream.alloc_zeros::<u32>(1)?;
        // SAFETY: the kernel touches one element.
        unsafe { stream.launch_builder(&kernel).arg(&mut x).arg(&50_000u32).launch(ONE_THREAD) }?;
        let after = stream.record_event(None)?;
        stream.idle().await?;
        assert!(after.is_complete());
    }
    Ok(())
}

async fn cudarc_memory_is_used_in_place_and_given_back(_: Executor) -> Outcome {
    let context = CudaContext::new(0)?;
    let (stream, kernel, gpu) =
        (context.new_stream()?, slow_increment(&context)?, interop::executor(&context)?);
    let refused = interop::adopt(&Executor::open(Device::Cpu)?, "x", stream.clone_htod(&[40u32])?)
        .unwrap_err();
    assert!(matches!(refused.error().kind(), ErrorKind::Foreign { .. }));
    let mut slice = refused.into_inner().unwrap();
    // SAFETY: the kernel touches one element.
    unsafe { stream.launch_builder(&kernel).arg(&mut slice).arg(&200_000u32).launch(ONE_THREAD) }?;

    let buffer = interop::adopt(&gpu, "x", slice)?;
    assert_eq!(buffer.download().await?, [41]);
    let program = counter(&gpu, &buffer, 1000).await?;
    program.run(program.frame().await?).await?;
    let buffer = interop::release(buffer).await.unwrap_err().into_inner().unwrap();
    drop((program.run(program.frame().await?), program));
    assert_eq!(stream.clone_dtoh(&interop::release(buffer).await?)?, [43]);
    assert!(context.is_event_tracking());
    Ok(())
}

async fn idle_covers_work_on_the_raw_handle(gpu: Executor) -> Outcome {
    let context = CudaContext::new(0)?;
    let (theirs, kernel, ours) = (context.new_stream()?, slow_increment(&context)?, gpu.stream()?);
    let mut x = theirs.alloc_zeros::<u32>(1)?;
    // SAFETY: the kernel touches one element, and the handle is used while `ours` lives.
    let after = unsafe {
        theirs.launch_builder(&kernel).arg(&mut x).arg(&300_000u32).launch(ONE_THREAD)?;
        let after = theirs.record_event(None)?;
        sys::cuStreamWaitEvent(ours.raw().unwrap().cast(), after.cu_event(), 0).result()?;
        after
    };
    ours.idle().await?;
    assert!(after.is_complete());
    Ok(())
}

fn untracked_context() -> Result<std::sync::Arc<CudaContext>, overlane::BoxError> {
    let context = CudaContext::new(0)?;
    // SAFETY: each test has one stream.
    unsafe { context.disable_event_tracking() };
    Ok(context)
}

async fn work_with_temporaries_replays_in_the_arena(_: Executor) -> Outcome {
    let context = untracked_context()?;
    let (gpu, kernel) = (interop::executor(&context)?, slow_increment(&context)?);
    // A view at an odd offset gets a copy, and the others the temporary itself.
    for (stream, offset, turns) in [
        (context.new_stream()?, 0, 1),
        (context.per_thread_stream(), 1, 1),
        (context.new_stream()?, 0, 3),
    ] {
        let (own, kernel) = (stream.clone(), kernel.clone());
        let call = interop::call(&stream, 1 << 16, move |views| -> Outcome {
            let mut last = own.clone_dtod(&*views.slice::<u32>(0)?)?;
            for _ in 0..views.value::<u32>(2)? {
                let _unused = own.alloc_zeros::<u8>(3000)?;
                last = own.clone_dtod(&last)?;
                // SAFETY: the kernel touches one element.
                unsafe {
                    own.launch_builder(&kernel).arg(&mut last).arg(&5u32).launch(ONE_THREAD)
                }?;
            }
            // SAFETY: the view has no other use, and each kernel gets the start of a temporary.
            Ok(unsafe { views.deliver(1, &last) }?)
        })?;
        let mut graph = Graph::new();
        let (x, y) = (graph.input::<u32>("x", 500), graph.output::<u32>("y", 500));
        let between = graph.buffer::<u32>("between", 500 + offset).range(offset..);
        // SAFETY: the closure reads `x` and writes `between`.
        let op = unsafe { Op::raw(call, (x.read(), between.write(), 20u32)) };
        let add = |graph: &mut Graph| {
            graph.add(op).and_then(|_| graph.add(ops::add(between, between, x))).map(drop)
        };
        if turns == 1 { add(&mut graph) } else { graph.repeat("again", turns, add).map(drop) }?;
        graph.copy(x, y)?;
        let (program, before) = (load(&gpu, &graph, 2).await?, gpu.stats().replayed);
        assert!(program.plan().memory().device.get() > 2 << 16);
        for round in 0..4 {
            let mut frames = [program.frame().await?, program.frame().await?];
            frames.iter_mut().for_each(|frame| frame[x].fill(round));
            let mut expected = vec![round << turns; 500];
            expected[0] = (0..turns).fold(round, |value, _| 2 * (value + 20));
            for frame in futures::future::try_join_all(frames.map(|it| program.run(it))).await? {
                assert_eq!(frame[y], expected);
            }
        }
        assert!(gpu.stats().replayed >= before + 6, "{:?}", gpu.stats());
    }
    Ok(())
}

async fn work_that_cannot_replay_says_why(_: Executor) -> Outcome {
    let tracked = CudaContext::new(0)?.new_stream()?;
    assert_error!(
        interop::call(&tracked, 0, |_| ()),
        ErrorKind::Invalid { .. },
        "disable_event_tracking"
    );
    let context = untracked_context()?;
    assert_error!(
        interop::call(&context.default_stream(), 0, |_| ()),
        ErrorKind::Invalid { .. },
        "default stream"
    );
    let gpu = interop::executor(&context)?;
    for (nth, words) in ["take 8.00 KiB (8192 bytes)", "ordinary host memory", "keeps memory"]
        .into_iter()
        .enumerate()
    {
        let stream = context.new_stream()?;
        let call = interop::call(&stream.clone(), 4096, move |_| -> Outcome {
            match nth {
                0 => drop(stream.alloc_zeros::<u8>(8192)?),
                1 => drop(stream.clone_htod(&[1u8; 8])?),
                _ => _ = stream.alloc_zeros::<u8>(8)?.leak(),
            }
            Ok(())
        })?;
        let mut graph = Graph::new();
        // SAFETY: the closure touches no view.
        graph.add(unsafe { Op::raw(call, ()) }.named("theirs"))?;
        let program = load(&gpu, &graph, 1).await?;
        program.run(program.frame().await?).await?;
        assert_error!(
            program.run(program.frame().await?).await,
            ErrorKind::Invalid { .. },
            "op `theirs`",
            words
        );
    }
    Ok(())
}
