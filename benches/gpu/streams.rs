//! Streams of runs: with state that they share, with short items, and from ordinary memory.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::{LaunchConfig, PushKernelArg};
use futures::{TryStreamExt, stream};
use overlane::{
    Bindings, DeviceBuffer, Error, Frame, Graph, Grid, Op, PlanOptions, Priority, Program, View,
    ops,
};
use serde_json::Value;

use crate::pipeline::{FACTOR, churned};
use crate::rig::{Outcome, Rig, Samples, address, ensure, kernel, micros};

/// The elements of a block of 32 MiB.
const BLOCK: usize = 8 << 20;
const ROUNDS: u32 = 5;

fn churn(to: View<u32>, from: View<u32>, rounds: u32) -> Op {
    let args = (to.write(), from.read(), BLOCK, rounds, FACTOR);
    // SAFETY: the kernel touches `BLOCK` elements of each view.
    unsafe { Op::launch(&kernel("churn"), Grid::cover(BLOCK, 256), args) }
}

/// Makes `runs` runs, with every frame in flight.
async fn keep_busy(program: &Program, frames: Vec<Frame>, runs: usize) -> Outcome<Vec<Frame>> {
    let mut queue = VecDeque::from_iter(frames.into_iter().map(|frame| program.run(frame)));
    for _ in queue.len()..runs {
        let frame = queue.pop_front().ok_or("no frames")?.await?;
        queue.push_back(program.run(frame));
    }
    Ok(futures::future::try_join_all(queue).await?)
}

pub async fn accumulate(rig: Rig) -> Outcome<Value> {
    const BLOCKS: usize = 48;
    const CHURNS: u32 = 60;
    let mut graph = Graph::new();
    let (mut x, total) = (graph.input::<u32>("block", BLOCK), graph.slot::<u32>("total", BLOCK));
    let block = x;
    for _ in 0..3 {
        let y = graph.buffer::<u32>("churned", BLOCK);
        graph.add(churn(*y, *x, CHURNS))?;
        x = y;
    }
    graph.add(ops::add(x, total, total))?;
    let program = rig.gpu.load(graph.plan_with(PlanOptions::new().in_flight(3))?).await?;
    let (shared, mut own) = (rig.gpu.zeros::<u32>("shared", BLOCK).await?, Vec::new());
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for nth in 0..3 {
        own.push(rig.gpu.zeros::<u32>("own", BLOCK).await?);
        for (frames, buffer) in [(&mut ours, &shared), (&mut theirs, &own[nth])] {
            let mut frame = program.frame().await?;
            frame[block].fill(nth as u32);
            frame.bind(total, buffer)?;
            frames.push(frame);
        }
    }
    let samples = interleave!(
        ROUNDS,
        1,
        ours = keep_busy(&program, ours, BLOCKS).await?,
        theirs = keep_busy(&program, theirs, BLOCKS).await?
    );
    let each = [0, 1, 2]
        .map(|nth| churned(nth, 3 * CHURNS).wrapping_mul((ROUNDS + 1) * BLOCKS as u32 / 3));
    let all = each.into_iter().fold(0, u32::wrapping_add);
    for (buffer, expected) in own.iter().zip(each).chain([(&shared, all)]) {
        ensure(buffer.download().await?.iter().all(|&it| it == expected), "a total")?;
    }
    Ok(samples.report("the same with an accumulator for each frame"))
}

pub async fn snapshot(rig: Rig) -> Outcome<Value> {
    const SIDE: usize = 8192;
    const STEPS: u32 = 24;
    const RUNS: usize = 12;
    let start = Vec::from_iter(0..(SIDE * SIDE) as u32);
    let load = async |has_output: bool| -> Outcome<_> {
        let mut graph = Graph::new();
        let (grid, other) =
            (graph.slot::<u32>("grid", SIDE * SIDE), graph.buffer("other", SIDE * SIDE));
        for [to, from] in
            [[*other, *grid], [*grid, *other]].into_iter().cycle().take(STEPS as usize)
        {
            let blocks = Grid::new((SIDE / 256, SIDE), 256);
            // SAFETY: there is a thread for each element, and `SIDE` is a power of two.
            unsafe { graph.launch(&kernel("relax"), blocks, (to.write(), from.read(), SIDE)) }?;
        }
        let output = has_output.then(|| graph.output::<u32>("snapshot", SIDE * SIDE));
        output.map(|output| graph.copy(grid, output)).transpose()?;
        let (plan, state) = (
            graph.plan_with(PlanOptions::new().in_flight(3))?,
            rig.gpu.upload("grid", start.clone()).await?,
        );
        let program = rig.gpu.load_with(plan, Bindings::new().bind(grid, &state)).await?;
        let frames = vec![program.frame().await?, program.frame().await?, program.frame().await?];
        Ok((program, frames, state, output))
    };
    let (with, mut ours, our_grid, output) = load(true).await?;
    let (without, mut theirs, their_grid, _) = load(false).await?;
    let samples = interleave!(
        ROUNDS,
        1,
        ours = keep_busy(&with, ours, RUNS).await?,
        theirs = keep_busy(&without, theirs, RUNS).await?
    );
    // Each step makes the sum five times as large.
    let (grid, sum) =
        (our_grid.download().await?, |all: &[u32]| all.iter().copied().fold(0, u32::wrapping_add));
    let expected = sum(&start).wrapping_mul(5u32.wrapping_pow(STEPS * RUNS as u32 * (ROUNDS + 1)));
    ensure(sum(&grid) == expected && grid == their_grid.download().await?, "the grid")?;
    ensure(output.is_some_and(|output| ours[2][output] == grid), "the last snapshot")?;
    Ok(samples.report("the same with no output"))
}

pub async fn short(rig: Rig) -> Outcome<Value> {
    const ITEMS: u32 = 2000;
    const LEN: usize = 1024;
    let load = async |bound| -> Outcome<_> {
        let mut graph = Graph::new();
        let len = graph.length("len", bound);
        let (x, y) = (graph.input::<u32>("x", len), graph.output::<u32>("y", len));
        graph.add(ops::add(x, x, y))?;
        Ok((rig.gpu.load(graph.plan()?).await?, len, x, y))
    };
    let map = async |side| -> Outcome {
        let &(ref program, len, x, y): &(Program, _, _, _) = side;
        let mut results = program.map(stream::iter(0..ITEMS), move |item, frame| {
            frame.set_len(len, LEN)?;
            frame.get_mut(x)?.fill(item);
            Ok::<_, Error>(item)
        });
        while let Some((item, frame)) = results.try_next().await? {
            ensure(frame.get::<u32>(y)? == [2 * item; LEN], "an item")?;
        }
        Ok(())
    };
    let (roomy, tight) = (load(BLOCK).await?, load(LEN).await?);
    let samples = interleave!(ROUNDS, 1, map(&roomy).await?, map(&tight).await?);
    Ok(samples.report("the same under a bound of 4 KiB"))
}

pub async fn pageable(rig: Rig) -> Outcome<Value> {
    const ITEMS: usize = 32;
    const CHURNS: u32 = 8;
    let items = Vec::from_iter((0..ITEMS as u32).map(|nth| Arc::<[u32]>::from(vec![nth; BLOCK])));
    let mut graph = Graph::new();
    let (x, last) = (graph.input::<u32>("x", BLOCK), graph.output::<u32>("last", 1));
    let y = graph.buffer::<u32>("y", BLOCK);
    graph.add(churn(*y, *x, CHURNS))?;
    graph.copy(y.range(BLOCK - 1..), last)?;
    let program = rig.gpu.load(graph.plan()?).await?;

    let (stream, function) = (rig.context.new_stream()?, rig.function("churn")?);
    let (mut input, output) =
        (stream.alloc_zeros::<u32>(BLOCK)?, stream.alloc_zeros::<u32>(BLOCK)?);
    let (from, to, len) = (address(&input), address(&output), BLOCK as u32);
    let config =
        LaunchConfig { grid_dim: (len / 256, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
    let expected = Vec::from_iter((0..ITEMS as u32).map(|nth| churned(nth, CHURNS)));
    let samples = interleave!(
        ROUNDS,
        1,
        {
            let fill = move |item, frame: &mut Frame| Ok::<_, Error>(frame.read_from(x, item)?);
            let results = program.map(stream::iter(items.clone()), fill);
            let lasts: Vec<u32> =
                results.map_ok(move |((), frame)| frame[last][0]).try_collect().await?;
            ensure(lasts == expected, "our results")?
        },
        for (item, &expected) in items.iter().zip(&expected) {
            stream.memcpy_htod(&item[..], &mut input)?;
            let mut launch = stream.launch_builder(&function);
            // SAFETY: the kernel touches `len` elements of each buffer.
            unsafe {
                launch.arg(&to).arg(&from).arg(&len).arg(&CHURNS).arg(&FACTOR).launch(config)
            }?;
            ensure(stream.clone_dtoh(&output.slice(BLOCK - 1..))? == [expected], "their results")?;
        }
    );
    Ok(samples.report("cudarc: a copy, and then the kernel"))
}

/// A program of `kernels` kernels on one row, each of which lasts 0.1 ms.
async fn spinner(
    rig: &Rig,
    row: &DeviceBuffer<u32>,
    kernels: usize,
    priority: Priority,
) -> Outcome<Program> {
    let mut graph = Graph::new();
    let slot = graph.slot::<u32>("row", 1);
    for _ in 0..kernels {
        // SAFETY: the kernel touches one element.
        unsafe { graph.launch(&kernel("spin"), Grid::new(1, 1), (slot.update(), 100_000u32)) }?;
    }
    let plan = graph.plan_with(PlanOptions::new().priority(priority))?;
    Ok(rig.gpu.load_with(plan, Bindings::new().bind(slot, row)).await?)
}

/// The time of a short step that is called just after long work.
pub async fn beside(rig: Rig) -> Outcome<Value> {
    const TURNS: u32 = 30;
    let (cache, apart) =
        (rig.gpu.zeros::<u32>("cache", 2).await?, rig.gpu.zeros::<u32>("apart", 1).await?);
    let long = spinner(&rig, &cache.range(..1), 140, Priority::Normal).await?;
    let ours = spinner(&rig, &cache.range(1..), 4, Priority::High).await?;
    let theirs = spinner(&rig, &apart, 4, Priority::High).await?;
    let mut samples = Samples::default();
    for turn in 0..TURNS {
        for (step, times) in [(&ours, &mut samples.ours), (&theirs, &mut samples.baseline)] {
            let (frame, ahead) = (step.frame().await?, long.run(long.frame().await?));
            let start = Instant::now();
            step.run(frame).await?;
            times.extend((turn >= 5).then(|| micros(start)));
            ahead.await?;
        }
    }
    let counts = [cache.download().await?, apart.download().await?].concat();
    ensure(counts == [280 * TURNS, 4 * TURNS, 4 * TURNS], "the counts")?;
    Ok(samples.report("the same on separate buffers"))
}
