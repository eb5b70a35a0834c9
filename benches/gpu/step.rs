//! A stand-in for a decoder's step: 112 dependent matrix-vector products on 224 MiB of weights.

use std::process::Command;

use cudarc::driver::{LaunchConfig, PushKernelArg, sys};
use futures::StreamExt;
use overlane::{Bindings, DeviceBuffer, Graph, Grid, Kernel, Program, Slot, View};
use serde_json::Value;

use crate::nvrtc::compile;
use crate::rig::{Outcome, Rig, address, ensure, quantile};

const SOURCE: &str = include_str!("step.cu");
const STAGES: usize = 112;
const SIDE: usize = 1024;
const THREADS: usize = 256;
const BLOCKS: usize = SIDE * 32 / THREADS;
/// The argument that makes this program time `replay/cubin` once.
pub const ONE_PROCESS: &str = "--cubin-in-this-process";

/// Every stage has the same weights, in memory of its own.
fn weights() -> Vec<u16> {
    let mut random = fastrand::Rng::with_seed(1);
    Vec::from_iter((0..SIDE * SIDE).map(|_| random.u16(..))).repeat(STAGES)
}

fn first_state() -> Vec<u32> {
    (1..=SIDE as u32).collect()
}

/// One step, on the host.
fn step_of(weights: &[u16], state: Vec<u32>) -> Vec<u32> {
    weights.chunks(SIDE * SIDE).fold(state, |x, matrix| {
        let dot = |row: &[u16]| {
            row.iter().zip(&x).fold(0u32, |sum, (&w, x)| sum.wrapping_add(x.wrapping_mul(w.into())))
        };
        matrix.chunks(SIDE).map(dot).map(|sum| sum ^ sum >> 15).collect()
    })
}

struct Model {
    weights: Slot<u16>,
    state: Slot<u32>,
}

impl Model {
    fn new(graph: &mut Graph) -> Self {
        Self {
            weights: graph.slot("weights", STAGES * SIDE * SIDE),
            state: graph.slot("state", SIDE),
        }
    }

    /// Adds a step, which takes the state to the next.
    fn step(&self, graph: &mut Graph, stage: &Kernel) -> overlane::Result<()> {
        let mut x: View<u32> = *self.state;
        for nth in 0..STAGES {
            let y =
                if nth + 1 == STAGES { *self.state } else { *graph.buffer("activations", SIDE) };
            let matrix = self.weights.at(nth * SIDE * SIDE, SIDE * SIDE);
            // SAFETY: the grid has a warp for each row.
            unsafe {
                graph.launch(
                    stage,
                    Grid::new(BLOCKS, THREADS),
                    [y.write(), matrix.read(), x.read()],
                )
            }?;
            x = y;
        }
        Ok(())
    }

    async fn load(
        &self,
        rig: &Rig,
        graph: &Graph,
        weights: &DeviceBuffer<u16>,
    ) -> Outcome<(Program, DeviceBuffer<u32>)> {
        let state = rig.gpu.upload("state", first_state()).await?;
        let bindings = Bindings::new().bind(self.weights, weights).bind(self.state, &state);
        Ok((rig.gpu.load_with(graph.plan()?, bindings).await?, state))
    }
}

pub async fn cubin_in_this_process(rig: Rig) -> Outcome<Value> {
    let (cubin, host_weights, mut graph) =
        (compile(&rig.context, SOURCE)?, weights(), Graph::new());
    let model = Model::new(&mut graph);
    model.step(&mut graph, &Kernel::cubin("stage", cubin.clone()))?;
    let (program, ours) =
        model.load(&rig, &graph, &rig.gpu.upload("weights", host_weights.clone()).await?).await?;
    let mut frame = program.run(program.frame().await?).await?;
    ensure(ours.download().await? == step_of(&host_weights, first_state()), "the first step")?;

    let stage =
        rig.context.load_module(cudarc::nvrtc::Ptx::from_binary(cubin))?.load_function("stage")?;
    let stream = rig.context.new_stream()?;
    let (weights, state) = (stream.clone_htod(&host_weights)?, stream.clone_htod(&first_state())?);
    let between = [stream.alloc_zeros::<u32>(SIDE)?, stream.alloc_zeros::<u32>(SIDE)?];
    let config = LaunchConfig {
        grid_dim: (BLOCKS as u32, 1, 1),
        block_dim: (THREADS as u32, 1, 1),
        shared_mem_bytes: 0,
    };
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    let vector =
        |nth: usize| address(if nth.is_multiple_of(STAGES) { &state } else { &between[nth % 2] });
    for nth in 0..STAGES {
        let (x, y, matrix) =
            (vector(nth), vector(nth + 1), address(&weights) + (nth * SIDE * SIDE * 2) as u64);
        // SAFETY: the grid has a warp for each row.
        unsafe { stream.launch_builder(&stage).arg(&y).arg(&matrix).arg(&x).launch(config) }?;
    }
    let mut captured = crate::by_hand::HandGraph::end_capture(&rig, stream.clone())?;
    captured.run()?;
    let samples = interleave!(20, 20, frame = program.run(frame).await?, captured.run()?);
    ensure(ours.download().await? == stream.clone_dtoh(&state)?, "the last step")?;
    Ok(samples.report("the same cubin in a captured CUDA Graph, blocking wait"))
}

/// Where memory lies differs from process to process, so this takes the median of five.
pub async fn cubin() -> Outcome<Value> {
    let mut lines = Vec::<Value>::new();
    for _ in 0..5 {
        let output = Command::new(std::env::current_exe()?).arg(ONE_PROCESS).output()?;
        ensure(output.status.success(), &String::from_utf8_lossy(&output.stderr))?;
        lines.push(serde_json::from_slice(&output.stdout)?);
    }
    let all = |key: &str| Vec::from_iter(lines.iter().filter_map(|line| line[key].as_f64()));
    let mut line = lines[0].clone();
    for key in ["ours_us", "baseline_us", "ours_p99_us", "baseline_p99_us"] {
        line[key] = quantile(&all(key), 0.5).into();
    }
    let mut speed_ups = all("speed_up");
    speed_ups.sort_by(f64::total_cmp);
    line["speed_up"] = speed_ups[speed_ups.len() / 2].into();
    (line["each_ours_us"], line["each_baseline_us"]) =
        (all("ours_us").into(), all("baseline_us").into());
    Ok(line)
}

/// Both sides make the same tokens, and hand each to the caller as it comes.
pub async fn in_a_loop(rig: Rig) -> Outcome<Value> {
    const TURNS: usize = 200;
    let (stage, weights) =
        (Kernel::cuda("stage", SOURCE), rig.gpu.upload("weights", weights()).await?);
    let mut graph = Graph::new();
    let (model, tokens) = (Model::new(&mut graph), graph.channel::<u32>("tokens", 64));
    graph.repeat("decode", TURNS as u64, |body| {
        model.step(body, &stage)?;
        body.send(model.state.first(1), tokens)
    })?;
    let (looped, _) = model.load(&rig, &graph, &weights).await?;

    let mut graph = Graph::new();
    let (model, token) = (Model::new(&mut graph), graph.output::<u32>("token", 1));
    model.step(&mut graph, &stage)?;
    graph.copy(model.state.first(1), token)?;
    let (stepped, _) = model.load(&rig, &graph, &weights).await?;

    let (mut frame, mut step_frame) = (looped.frame().await?, stepped.frame().await?);
    let (mut received, mut read) = (Vec::new(), Vec::new());
    let mut samples = interleave!(
        8,
        1,
        {
            let mut run = looped.run(frame);
            let mut receiver = run.receiver(tokens)?;
            while let Some(token) = receiver.next().await {
                received.push(token);
            }
            frame = run.await?;
        },
        for _ in 0..TURNS {
            step_frame = stepped.run(step_frame).await?;
            read.push(step_frame[token][0]);
        }
    );
    ensure(received.len() == 9 * TURNS && received == read, "the tokens")?;
    samples.ours.iter_mut().chain(&mut samples.baseline).for_each(|time| *time /= TURNS as f64);
    Ok(samples.report("our own run of each step, awaited"))
}
