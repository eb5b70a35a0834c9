//! 1 GiB up, about 20 ms of compute, and 1 GiB down.

use std::time::{Duration, Instant};

use cudarc::driver::{CudaFunction, CudaSlice, LaunchConfig, PushKernelArg, result};
use overlane::{Buffer, Chunk, Graph, Grid, Op};
use serde_json::Value;

use crate::arena;
use crate::rig::{Outcome, Rig, address, ensure, kernel, micros};

const LEN: usize = 1 << 28;
const CHUNKS: usize = 128;
pub const FACTOR: u32 = 2_654_435_761;
const COMPUTE_US: f64 = 20_000.0;
/// No chunk's length is a multiple of it, so that a chunk in the wrong place shows.
const PERIOD: u32 = 10_007;
const WHOLE: LaunchConfig = LaunchConfig {
    grid_dim: (LEN as u32 / 256, 1, 1),
    block_dim: (256, 1, 1),
    shared_mem_bytes: 0,
};

pub fn churned(value: u32, rounds: u32) -> u32 {
    (0..rounds).fold(value, |value, _| (value ^ value >> 15).wrapping_mul(FACTOR).wrapping_add(1))
}

fn inputs() -> impl Iterator<Item = u32> {
    (0..PERIOD).cycle().take(LEN)
}

fn is_churned(output: &[u32], rounds: u32) -> bool {
    let expected = Vec::from_iter((0..PERIOD).map(|value| churned(value, rounds)));
    output.len() == LEN && output.chunks(expected.len()).all(|part| part == &expected[..part.len()])
}

/// Churns all `LEN` elements in place, with one launch.
fn churn_all(function: &CudaFunction, memory: &CudaSlice<u32>, rounds: u32) -> Outcome {
    let (data, len) = (address(memory), memory.len() as u32);
    let mut launch = memory.stream().launch_builder(function);
    // SAFETY: the kernel touches `len` elements.
    unsafe { launch.arg(&data).arg(&data).arg(&len).arg(&rounds).arg(&FACTOR).launch(WHOLE) }?;
    Ok(())
}

/// The rounds that make one launch over all the data last about 20 ms on this card, and how long it lasts.
fn calibrate(rig: &Rig) -> Outcome<(u32, f64)> {
    let (stream, function) = (rig.context.new_stream()?, rig.function("churn")?);
    let memory = stream.alloc_zeros::<u32>(LEN)?;
    let time = |rounds: u32| -> Outcome<f64> {
        stream.synchronize()?;
        let start = Instant::now();
        churn_all(&function, &memory, rounds)?;
        stream.synchronize()?;
        Ok(micros(start))
    };
    let rounds = (0..3).try_fold(500, |rounds, _| {
        time(rounds).map(|us| (f64::from(rounds) * COMPUTE_US / us) as u32)
    })?;
    Ok((rounds, time(rounds)?))
}

/// The pipeline from one pinned buffer to another, and those two.
fn pinned_graph(rounds: u32, compute_us: f64) -> Outcome<(Graph, [Buffer<u32>; 2])> {
    let (mut graph, churn, step) = (Graph::new(), kernel("churn"), LEN / CHUNKS);
    let (input, output) = (graph.host::<u32>("input", LEN), graph.host::<u32>("output", LEN));
    for start in (0..LEN).step_by(step) {
        let [chunk, result] = ["chunk", "result"].map(|name| graph.buffer::<u32>(name, step));
        graph.copy(input.range(start..start + step), chunk)?;
        // SAFETY: the kernel touches `step` elements.
        let op = unsafe {
            Op::launch(
                &churn,
                Grid::cover(step, 256),
                (result.write(), chunk.read(), step, rounds, FACTOR),
            )
        };
        graph.add(op.cost(Duration::from_secs_f64(compute_us / 1e6 / CHUNKS as f64)))?;
        graph.copy(result, output.range(start..start + step))?;
    }
    Ok((graph, [input, output]))
}

pub async fn pinned(rig: Rig) -> Outcome<Value> {
    let (rounds, compute_us) = calibrate(&rig)?;
    let (graph, [input, output]) = pinned_graph(rounds, compute_us)?;
    let program = rig.gpu.load(graph.plan()?).await?;
    let mut frame = program.frame().await?;
    frame[input].iter_mut().zip(inputs()).for_each(|(slot, value)| *slot = value);

    // The baseline copies from and to the same frame, as pinned pages differ in speed.
    let (up, down) = (rig.context.new_stream()?, rig.context.new_stream()?);
    let (target, source) = (up.alloc_zeros::<u32>(LEN)?, down.alloc_zeros::<u32>(LEN)?);
    let (target, source) = (address(&target), address(&source));
    let samples = interleave!(15, 2, frame = program.run(frame).await?, {
        // SAFETY: both sides have `LEN` elements, and stay untouched until the streams have ended.
        unsafe {
            result::memcpy_htod_async(target, &frame[input], up.cu_stream())?;
            result::memcpy_dtoh_async(&mut frame[output], source, down.cu_stream())?;
        }
        up.synchronize()?;
        down.synchronize()?;
    });
    let frame = program.run(frame).await?;
    ensure(is_churned(&frame[output], rounds), "the output")?;
    let mut line = samples.report("the two bare copies at once, no compute");
    line["compute_us"] = compute_us.round().into();
    Ok(line)
}

/// The pinned pipeline in its default arena, and in one with room for every chunk. Each has a frame
/// of its own.
pub async fn in_small_arena(rig: Rig) -> Outcome<Value> {
    let (rounds, compute_us) = calibrate(&rig)?;
    let (graph, [input, output]) = pinned_graph(rounds, compute_us)?;
    let load = async |plan| -> Outcome<_> {
        let program = rig.gpu.load(plan).await?;
        let mut frame = program.frame().await?;
        frame[input].iter_mut().zip(inputs()).for_each(|(slot, value)| *slot = value);
        Ok((program, frame))
    };
    let (ours, mut our_frame) = load(graph.plan()?).await?;
    let (theirs, mut their_frame) = load(arena::unsearched(&graph)?).await?;
    let samples = interleave!(
        10,
        2,
        our_frame = ours.run(our_frame).await?,
        their_frame = theirs.run(their_frame).await?
    );
    ensure(
        [our_frame, their_frame].iter().all(|it| is_churned(&it[output], rounds)),
        "the output",
    )?;
    let mut line = samples.report(arena::BASELINE);
    line["arena_bytes"] = ours.plan().memory().arena.get().into();
    line["baseline_arena_bytes"] = theirs.plan().memory().arena.get().into();
    Ok(line)
}

/// Both sides write to a `Vec` that they have used before, so neither pays for fresh pages.
pub async fn pageable(rig: Rig) -> Outcome<Value> {
    let ((rounds, compute_us), churn) = (calibrate(&rig)?, kernel("churn"));
    let (mut input, mut ours, mut theirs) = (Vec::from_iter(inputs()), vec![0; LEN], vec![0; LEN]);
    let build = |chunk: &mut Chunk<u32, u32>| {
        let args = (chunk.output.write(), chunk.input.read(), chunk.items, rounds, FACTOR);
        // SAFETY: the kernel touches as many elements of each as the chunk has.
        unsafe { chunk.graph.launch(&churn, Grid::cover(chunk.items, 256), args) }
    };
    let (stream, function) = (rig.context.new_stream()?, rig.function("churn")?);
    let mut memory = stream.alloc_zeros::<u32>(LEN)?;
    let samples =
        interleave!(5, 1, (input, ours) = rig.gpu.map_chunks(input, ours, LEN, build).await?, {
            stream.memcpy_htod(&input, &mut memory)?;
            churn_all(&function, &memory, rounds)?;
            stream.memcpy_dtoh(&memory, &mut theirs)?;
            stream.synchronize()?;
        });
    ensure(is_churned(&ours, rounds) && is_churned(&theirs, rounds), "the output")?;
    let mut line = samples.report("cudarc copy, kernel, copy");
    line["compute_us"] = compute_us.round().into();
    Ok(line)
}

/// 1 GiB from a `Vec` to a lasting buffer.
pub async fn upload(rig: Rig) -> Outcome<Value> {
    let (mut data, ours) = (Vec::from_iter(inputs()), rig.gpu.zeros::<u32>("ours", LEN).await?);
    let stream = rig.context.new_stream()?;
    let mut theirs = stream.alloc_zeros::<u32>(LEN)?;
    let samples = interleave!(5, 1, data = ours.upload(data).await?, {
        stream.memcpy_htod(&data, &mut theirs)?;
        stream.synchronize()?;
    });
    ensure(ours.download().await? == data && stream.clone_dtoh(&theirs)? == data, "the data")?;
    Ok(samples.report("cudarc copy"))
}
