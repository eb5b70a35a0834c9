//! A card that is shared: with other executors, with long kernels, and with the user's own CUDA calls.

use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, sys};
use overlane::ops::linalg::{self, Matrix};
use overlane::testing::Simulator;
use overlane::{Device, Executor, Graph, Grid, Kernel, Program, Run};

use crate::harness::{Outcome, Suite, all_returned, load, load_plan, runtime};
use crate::kernels;
use crate::layers::Layers;
use crate::regions::always;
use crate::runs::doubler;

pub fn register(suite: &mut Suite) {
    tests!(suite.plain: spare_memory_goes_to_another_executor_that_needs_it);
    tests!(suite.alone_on_cuda: a_capture_of_the_users_and_our_work_both_go_on);
    tests!(suite.exclusively_on_cuda:
        spare_memory_starves_neither_an_executor_nor_a_library,
        starting_a_run_does_not_block_while_the_driver_is_locked,
        a_region_runs_on_what_a_long_kernel_leaves_of_the_chip,
    );
}

fn spare_memory_goes_to_another_executor_that_needs_it() -> Outcome {
    let [first, second] = Simulator::new(1).rivals(1 << 20);
    runtime().block_on(async {
        drop(first.zeros::<u8>("cache", 1 << 20).await?);
        all_returned(&first).await;
        assert!(second.zeros::<u8>("hopeless", 2 << 20).await.is_err());
        assert_eq!(first.stats().spare.get(), 1 << 20);
        second.zeros::<u8>("needed", 1000).await?;
        assert_eq!(first.stats().spare.get(), 0);
        Ok(())
    })
}

async fn spare_memory_starves_neither_an_executor_nor_a_library(gpu: Executor) -> Outcome {
    let (hoarder, mut graph) = (Executor::open(Device::AnyCuda)?, Graph::new());
    let (a, c) = (graph.input::<f32>("a", 64), graph.output::<f32>("c", 64));
    let [left, result] = [a, c].map(|it| Matrix::row_major(it, 8, 8));
    graph.add(linalg::gemm(1.0, left, left, 0.0, result))?;
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    frame[a].fill(1.0);
    let hoard = async || {
        let mut held = Vec::new();
        for bytes in [16 << 30, 1 << 30, 32 << 20, 2 << 20] {
            while let Ok(buffer) = hoarder.zeros::<u8>("hoard", bytes).await {
                held.push(buffer);
            }
        }
        drop(held);
        all_returned(&hoarder).await;
    };
    hoard().await;
    assert_eq!(program.run(frame).await?[c], [8.0; 64]);
    hoard().await;
    Ok(gpu.zeros::<u8>("needed", 1 << 30).await.map(drop)?)
}

/// A program whose one kernel lasts that long, on this grid.
async fn long_kernel(gpu: &Executor, grid: Grid, micros: u32) -> overlane::Result<Program> {
    let mut graph = Graph::new();
    let x = graph.input::<u32>("x", 1);
    // SAFETY: the kernel touches one element.
    unsafe { graph.launch(&kernels::slow_increment(), grid, (x.update(), micros)) }?;
    load(gpu, &graph, 1).await
}

async fn started(program: &Program) -> overlane::Result<Run> {
    let run = program.run(program.frame().await?);
    tokio::time::sleep(Duration::from_millis(20)).await;
    Ok(run)
}

async fn a_capture_of_the_users_and_our_work_both_go_on(gpu: Executor) -> Outcome {
    let (long, stream) = (long_kernel(&gpu, Grid::new(1, 1), 100_000).await?, gpu.stream()?);
    let (own, run) = (CudaContext::new(0)?.new_stream()?, started(&long).await?);
    let global = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    own.begin_capture(global)?;
    // Queries and allocations, on this thread and on ours, and a load and a replay.
    assert!(stream.is_idle()?);
    gpu.check()?;
    let (graph, x, y) = doubler(100_000)?;
    let program = gpu.load(graph.plan()?).wait()?;
    let mut frame = program.frame().wait()?;
    frame[x].fill(2);
    let frame = (0..3).try_fold(frame, |frame, _| program.run(frame).wait())?;
    assert_eq!(frame[y][99_999], 4);
    assert_eq!(gpu.upload("data", vec![3u32]).wait()?.download().wait()?, [3]);
    run.wait()?;
    gpu.trim().wait()?;
    let mut captured = std::ptr::null_mut();
    // SAFETY: this thread has begun the capture.
    unsafe { sys::cuStreamEndCapture(own.cu_stream(), &mut captured) }.result()?;
    Ok(gpu.idle().await?)
}

async fn starting_a_run_does_not_block_while_the_driver_is_locked(gpu: Executor) -> Outcome {
    const LONG: Duration = Duration::from_millis(400);
    let long = long_kernel(&gpu, Grid::new(1, 1), LONG.as_micros() as u32).await?;
    let (tiny, stream) = (load(&gpu, &doubler(1)?.0, 1).await?, gpu.stream()?);
    let (x, y) = (gpu.zeros::<u32>("x", 1).await?, gpu.zeros::<u32>("y", 1).await?);
    let mut frame = tiny.frame().await?;
    for what in ["nothing", "a load", "a trim", "an executor's end", "pinning"] {
        let other = Executor::open(Device::AnyCuda)?;
        drop((
            other.zeros::<u8>("spare", 1 << 20).await?,
            gpu.zeros::<u8>("spare", 1 << 20).await?,
        ));
        let running = started(&long).await?;
        match what {
            "a load" => drop(gpu.prepare(&Kernel::cuda("k", "__global__ void k() {}"))),
            "a trim" => drop(gpu.trim()),
            "an executor's end" => drop(other),
            "pinning" => drop(gpu.host_buffer::<u8>("large", 512 << 20)),
            _ => {}
        }
        while !running.is_finished() {
            let start = Instant::now();
            let run = tiny.run(frame);
            stream.copy(&x, &y)?;
            _ = (stream.is_idle()?, gpu.check()?);
            assert!(start.elapsed() < LONG / 4, "{what}: {:?}", start.elapsed());
            frame = run.await?;
        }
    }
    Ok(())
}

async fn a_region_runs_on_what_a_long_kernel_leaves_of_the_chip(gpu: Executor) -> Outcome {
    let all_shared = gpu.device().shared_memory_per_block.unwrap().get() as usize;
    let mut cases = Vec::new();
    for seed in 0..20 {
        let case = Layers::new(seed, 400);
        let program = load_plan(&gpu, case.graph.plan_with(always())?).await?;
        cases.push((program.frame().await?, program, case));
    }
    for free in [1, 7] {
        let grid = Grid::new(gpu.device().processors - free, 32).shared_memory(all_shared);
        let long = long_kernel(&gpu, grid, 1_500_000).await?;
        // Each program runs with blocks missing, then with all, and so on.
        for is_crowded in [false, false, true, false] {
            let running = if is_crowded { Some(started(&long).await?) } else { None };
            for (mut frame, program, case) in std::mem::take(&mut cases) {
                for is_real in [false, true, true] {
                    frame[case.input].copy_from_slice(&case.given);
                    frame[case.input].iter_mut().filter(|_| !is_real).for_each(|it| *it ^= 1);
                    frame = program.run(frame).await?;
                    assert!(!is_real || frame[case.output] == case.expected);
                }
                cases.push((frame, program, case));
            }
            if let Some(running) = running {
                assert!(!running.is_finished(), "the regions have waited for the long kernel");
                running.await?;
            }
        }
    }
    Ok(())
}
