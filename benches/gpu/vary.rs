//! Runs that each have another scalar, grid, frame, buffer, shape or device length.

use cudarc::driver::{LaunchConfig, PushKernelArg, result};
use overlane::half::f16;
use overlane::ops::linalg::{self, Matrix};
use overlane::{
    Bindings, DeviceBuffer, Frame, Graph, Grid, Kernel, Length, PlanOptions, Program, Scalar, ops,
};
use serde_json::Value;

use crate::by_hand::{HandGraph, Launch};
use crate::nvrtc::compile;
use crate::rig::{Outcome, Rig, Samples, address, ensure, micros, quantile};

const SOURCE: &str = include_str!("vary.cu");
const KERNELS: usize = 112;
const BLOCKS: usize = 128;
const THREADS: usize = 256;
const ROUNDS: u32 = 30;
const BURST: u32 = 20;
const RUNS: u32 = (ROUNDS + 1) * BURST;

#[derive(Clone, Copy, PartialEq)]
pub enum Changes {
    Nothing,
    Scalar,
    ScalarAndGrid,
}

impl Changes {
    /// The scalar and the blocks of a run.
    fn of(self, run: u32) -> (u32, usize) {
        match self {
            Self::Nothing => (1, BLOCKS),
            Self::Scalar => (run, BLOCKS),
            Self::ScalarAndGrid => (run, BLOCKS - run as usize % 7),
        }
    }

    fn expected(self) -> Vec<u32> {
        let of_block = |block| {
            let runs = (0..RUNS).map(|run| self.of(run)).filter(|&(_, blocks)| block < blocks);
            runs.map(|(value, _)| value * KERNELS as u32).sum()
        };
        (0..BLOCKS).flat_map(|block| [of_block(block); THREADS]).collect()
    }
}

/// A chain of kernels that each add a value to the elements that their grid covers.
struct Chain {
    changes: Changes,
    program: Program,
    frame: Option<Frame>,
    state: DeviceBuffer<u32>,
    value: Scalar<u32>,
    blocks: Length,
    runs: u32,
}

impl Chain {
    async fn new(rig: &Rig, changes: Changes) -> Outcome<Self> {
        let (mut graph, add) = (Graph::new(), Kernel::cuda("add", SOURCE));
        let (value, blocks) = (graph.scalar("value", ..), graph.length("blocks", BLOCKS));
        let x = graph.slot("x", BLOCKS * THREADS);
        for _ in 0..KERNELS {
            let all = Grid::new(BLOCKS, THREADS);
            // SAFETY: each thread touches one element, and the view has as many.
            unsafe {
                match changes {
                    Changes::Nothing => graph.launch(&add, all, (1u32, x.update())),
                    Changes::Scalar => graph.launch(&add, all, (value, x.update())),
                    Changes::ScalarAndGrid => graph.launch(
                        &add,
                        Grid::new(blocks, THREADS),
                        (value, x.first(blocks * THREADS).update()),
                    ),
                }
            }?;
        }
        let (program, state) = rig.load_on(&graph, x, vec![0; BLOCKS * THREADS]).await?;
        Ok(Self {
            changes,
            frame: Some(program.frame().await?),
            program,
            state,
            value,
            blocks,
            runs: 0,
        })
    }

    async fn run(&mut self) -> Outcome {
        let (mut frame, (value, blocks)) =
            (self.frame.take().ok_or("no frame")?, self.changes.of(self.runs));
        frame.set(self.value, value)?;
        frame.set_len(self.blocks, blocks)?;
        (self.frame, self.runs) = (Some(self.program.run(frame).await?), self.runs + 1);
        Ok(())
    }

    async fn check(&self) -> Outcome {
        ensure(self.state.download().await? == self.changes.expected(), "ours")
    }
}

pub async fn against_host_updates(rig: Rig, changes: Changes) -> Outcome<Value> {
    let (mut ours, stream) = (Chain::new(&rig, changes).await?, rig.context.new_stream()?);
    let theirs = stream.alloc_zeros::<u32>(BLOCKS * THREADS)?;
    stream.synchronize()?;
    let wait = r#"#define WAIT asm volatile("griddepcontrol.wait;" ::: "memory")"#;
    let (function, x) = (rig.load_raw("add", format!("{wait}\n{SOURCE}"))?, address(&theirs));
    let launch = |blocks: usize| Launch {
        function,
        blocks: blocks as u32,
        threads: THREADS as u32,
        shared_bytes: 0,
    };
    let (mut by_hand, mut runs) = (HandGraph::new(&rig)?, 0);
    for _ in 0..KERNELS {
        // SAFETY: each thread touches one element of `theirs`, after the kernel's wait.
        unsafe { by_hand.add_overlapping(launch(BLOCKS), &[&0u32, &x]) }?;
    }
    let samples = interleave!(ROUNDS, BURST, ours.run().await?, {
        let (value, blocks) = changes.of(runs);
        // SAFETY: as above.
        unsafe { by_hand.update_all(launch(blocks), &[&value, &x]) }?;
        by_hand.run()?;
        runs += 1;
    });
    ours.check().await?;
    ensure(stream.clone_dtoh(&theirs)? == changes.expected(), "the baseline's")?;
    Ok(samples.report("a CUDA Graph built by hand with programmatic edges, updated from the host"))
}

pub async fn against_fixed(rig: Rig) -> Outcome<Value> {
    let mut varying = Chain::new(&rig, Changes::ScalarAndGrid).await?;
    let mut fixed = Chain::new(&rig, Changes::Nothing).await?;
    let samples = interleave!(ROUNDS, BURST, varying.run().await?, fixed.run().await?);
    varying.check().await?;
    fixed.check().await?;
    Ok(samples.report("our own run of the chain with a constant and a fixed grid"))
}

/// Each run has the next of three frames, each with another buffer in the slot that all kernels use.
pub async fn bind(rig: Rig) -> Outcome<Value> {
    const WEIGHTS: usize = 300;
    let (mut graph, add_three) = (Graph::new(), Kernel::cuda("add_three", SOURCE));
    let (x, first) = (graph.slot::<u32>("x", BLOCKS * THREADS), graph.output::<u32>("first", 1));
    let (weights, mut bindings) =
        (Vec::from_iter((0..WEIGHTS).map(|_| graph.slot::<u32>("weight", 1))), Bindings::new());
    for (&slot, value) in weights.iter().zip(0..) {
        bindings = bindings.bind(slot, &rig.gpu.upload("weight", vec![value]).await?);
    }
    for kernel in 0..KERNELS {
        let [a, b, c] = [0, 1, 2].map(|nth| weights[(3 * kernel + nth) % WEIGHTS].read());
        // SAFETY: each thread touches one element of `x`, and the one of each weight.
        unsafe { graph.launch(&add_three, Grid::new(BLOCKS, THREADS), [x.update(), a, b, c]) }?;
    }
    graph.copy(x.first(1), first)?;
    let each_run: u32 = (0..3 * KERNELS as u32).map(|nth| nth % WEIGHTS as u32).sum();
    let side = async |frames: usize| -> Outcome<_> {
        let (program, mut all) =
            (rig.gpu.load_with(graph.plan()?, bindings.clone()).await?, Vec::new());
        for _ in 0..frames {
            let mut frame = program.frame().await?;
            frame.bind(x, &rig.gpu.zeros("x", BLOCKS * THREADS).await?)?;
            all.push(frame);
        }
        Ok((program, all))
    };
    let ((changing, mut frames), (fixed, mut frame)) = (side(3).await?, side(1).await?);
    let next = async |program: &Program, frames: &mut Vec<Frame>| -> Outcome {
        let frame = program.run(frames.remove(0)).await?;
        frames.push(frame);
        Ok(())
    };
    let samples = interleave!(
        ROUNDS,
        BURST,
        next(&changing, &mut frames).await?,
        next(&fixed, &mut frame).await?
    );
    for frames in [frames, frame] {
        ensure(
            frames.iter().map(|frame| frame[first][0]).sum::<u32>() == RUNS * each_run,
            "the sums",
        )?;
    }
    Ok(samples.report("our own run with the same frame and buffer"))
}

/// A chain of products whose rows are drawn anew for each run. Every run counts, from the first.
pub async fn gemm(rig: Rig, max_rows: usize) -> Outcome<Value> {
    const PRODUCTS: usize = 48;
    const SIDE: usize = 256;
    let mut graph = Graph::new();
    let (rows, weights) =
        (graph.length("rows", max_rows), graph.slot::<f16>("weights", SIDE * SIDE));
    let (mut x, total) = (graph.buffer::<f16>("x", rows * SIDE), graph.output::<f32>("total", 1));
    graph.add(ops::fill(x, f16::ONE))?;
    for _ in 0..PRODUCTS {
        let y = graph.buffer("y", rows * SIDE);
        let [from, to] = [x, y].map(|it| Matrix::row_major(it, rows, SIDE));
        graph.add(linalg::gemm(1.0, from, Matrix::row_major(weights, SIDE, SIDE), 0.0, to))?;
        x = y;
    }
    let wide = graph.buffer::<f32>("wide", rows * SIDE);
    graph.add(ops::cast(x, wide))?;
    graph.add(ops::sum(wide, total))?;
    let means =
        rig.gpu.upload("weights", vec![f16::from_f32(1.0 / SIDE as f32); SIDE * SIDE]).await?;
    let (mut times, before) = ([Vec::new(), Vec::new()], rig.gpu.stats().replayed);
    let mut programs = Vec::new();
    for options in [PlanOptions::new(), PlanOptions::new().replay(false)] {
        programs.push(
            rig.gpu
                .load_with(graph.plan_with(options)?, Bindings::new().bind(weights, &means))
                .await?,
        );
    }
    // cuBLAS loads its kernels as shapes first need them, which neither side should pay for.
    let mut frame = programs[1].frame().await?;
    for count in 1..=max_rows.min(512) {
        frame.set_len(rows, count * max_rows.div_ceil(512))?;
        frame = programs[1].run(frame).await?;
    }
    for round in 0..30 {
        // The side that goes first may be the first to ask cuBLAS about a shape.
        for side in [round as usize % 2, 1 - round as usize % 2] {
            let (program, times) = (&programs[side], &mut times[side]);
            let (mut frame, mut random) = (program.frame().await?, fastrand::Rng::with_seed(round));
            for _ in 0..100 {
                let (count, start) = (random.usize(1..=max_rows), std::time::Instant::now());
                frame.set_len(rows, count)?;
                frame = program.run(frame).await?;
                times.push(micros(start));
                ensure(frame[total] == [(count * SIDE) as f32], "the sum")?;
            }
            // Or a recording would slow the other side.
            program.recorded().await?;
        }
    }
    let mean = |times: &[f64]| quantile(&[times.iter().sum::<f64>() / times.len() as f64], 0.5);
    let [ours, baseline] = times;
    let (means, firsts) =
        ([mean(&ours), mean(&baseline)], [mean(&ours[..500]), mean(&baseline[..500])]);
    let mut line = Samples { ours, baseline }.report("`replay(false)`");
    (line["means_us"], line["means_of_first_500_us"]) =
        (means.as_slice().into(), firsts.as_slice().into());
    line["replayed_of_3000"] = (rig.gpu.stats().replayed - before).into();
    Ok(line)
}

/// A kernel counts, and ten more work on that many elements.
pub async fn device_length(rig: Rig) -> Outcome<Value> {
    const N: usize = 4096;
    let cut = |run: u32| run * 37 % N as u32 + 1;
    let mut graph = Graph::new();
    let (keys, x, count) =
        (graph.slot::<u32>("keys", N), graph.slot::<u32>("x", N), graph.buffer::<u32>("count", 1));
    let (below, n) = (graph.scalar::<u32>("below", ..), graph.device_length("n", N));
    let [count_below, bump] = ["count_below", "bump"].map(|name| Kernel::cuda(name, SOURCE));
    // SAFETY: the kernels touch as many elements as they are told.
    unsafe {
        graph.launch(&count_below, Grid::new(1, 1024), (count.write(), keys.read(), N, below))?;
        graph.set_len(n, count)?;
        (0..10).try_for_each(|_| {
            graph.launch(&bump, Grid::cover(n, THREADS), (x.first(n).update(), n)).map(drop)
        })?;
    }
    let all_keys = Vec::from_iter(0..N as u32);
    let (our_keys, ours) =
        (rig.gpu.upload("keys", all_keys.clone()).await?, rig.gpu.zeros::<u32>("x", N).await?);
    let program = rig
        .gpu
        .load_with(graph.plan()?, Bindings::new().bind(keys, &our_keys).bind(x, &ours))
        .await?;
    let mut frame = program.frame().await?;

    let module =
        rig.context.load_module(cudarc::nvrtc::Ptx::from_binary(compile(&rig.context, SOURCE)?))?;
    let [count_below, bump] = [module.load_function("count_below")?, module.load_function("bump")?];
    let stream = rig.context.new_stream()?;
    let (their_keys, theirs, count) = (
        stream.clone_htod(&all_keys)?,
        stream.alloc_zeros::<u32>(N)?,
        stream.alloc_zeros::<u32>(1)?,
    );
    let pinned = rig.gpu.host_buffer::<u32>("count", 1).await?;
    let config = |blocks, threads| LaunchConfig {
        grid_dim: (blocks, 1, 1),
        block_dim: (threads, 1, 1),
        shared_mem_bytes: 0,
    };
    let by_hand = |run: u32| -> Outcome {
        let (mut found, all, cut) = (pinned.as_mut_slice()?, N as u32, cut(run));
        // SAFETY: the kernels touch as many elements as they are told, and the host waits before it reads.
        unsafe {
            stream
                .launch_builder(&count_below)
                .arg(&count)
                .arg(&their_keys)
                .arg(&all)
                .arg(&cut)
                .launch(config(1, 1024))?;
            result::memcpy_dtoh_async(&mut found[..], address(&count), stream.cu_stream())?;
            stream.synchronize()?;
            for _ in 0..10 {
                let grid = config(found[0].div_ceil(THREADS as u32), THREADS as u32);
                stream.launch_builder(&bump).arg(&theirs).arg(&found[0]).launch(grid)?;
            }
        }
        Ok(stream.synchronize()?)
    };
    let mut runs = [0..RUNS, 0..RUNS];
    let samples = interleave!(
        ROUNDS,
        BURST,
        {
            frame.set(below, cut(runs[0].next().ok_or("too many runs")?))?;
            frame = program.run(frame).await?;
        },
        by_hand(runs[1].next().ok_or("too many runs")?)?
    );
    let expected = Vec::from_iter(
        all_keys.iter().map(|&at| 10 * (0..RUNS).filter(|&run| at < cut(run)).count() as u32),
    );
    ensure(ours.download().await? == expected && frame.len(n)? == cut(RUNS - 1) as usize, "ours")?;
    ensure(stream.clone_dtoh(&theirs)? == expected, "the baseline's")?;
    Ok(samples.report("cudarc on one stream, with the host reading the count from pinned memory"))
}
