//! Many tasks, each running a small upload, a kernel and a download in a loop.

use std::sync::Arc;

use cudarc::driver::{CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg, result};
use futures::future::try_join_all;
use overlane::{Buffer, Frame, Graph, Grid, HostBuffer, PlanOptions, Program};
use serde_json::Value;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::pipeline::{FACTOR, churned};
use crate::rig::{Outcome, Rig, address, ensure, kernel};

const TASKS: u32 = 256;
const TURNS: u32 = 20;
const LEN: usize = 1024;

fn is_churned(output: &[u32], seed: u32) -> bool {
    output.iter().all(|&value| value == churned(seed, 1))
}

#[derive(Clone)]
pub struct Ours {
    program: Program,
    input: Buffer<u32>,
    output: Buffer<u32>,
}

impl Ours {
    pub async fn new(rig: &Rig) -> Outcome<(Self, Vec<Frame>)> {
        let mut graph = Graph::new();
        let (input, output) =
            (graph.input::<u32>("input", LEN), graph.output::<u32>("output", LEN));
        let args = (output.write(), input.read(), LEN, 1u32, FACTOR);
        // SAFETY: the kernel touches `LEN` elements of each.
        unsafe { graph.launch(&kernel("churn"), Grid::cover(LEN, 256), args) }?;
        let program =
            rig.gpu.load(graph.plan_with(PlanOptions::new().in_flight(TASKS as usize))?).await?;
        let frames = try_join_all((0..TASKS).map(|_| program.frame())).await?;
        Ok((Self { program, input, output }, frames))
    }

    /// Spawns a task for each frame, and gives the frames back.
    pub async fn round(&self, frames: Vec<Frame>) -> Outcome<Vec<Frame>> {
        let spawn = |(task, frame)| tokio::spawn(self.clone().turns(task, frame));
        all((0..).zip(frames).map(spawn)).await
    }

    async fn turns(self, task: u32, mut frame: Frame) -> Outcome<Frame> {
        for seed in task * TURNS..(task + 1) * TURNS {
            frame[self.input].fill(seed);
            frame = self.program.run(frame).await?;
            ensure(is_churned(&frame[self.output], seed), "ours")?;
        }
        Ok(frame)
    }
}

/// One task of the baseline, with a stream and pinned memory of its own.
struct Theirs {
    stream: Arc<CudaStream>,
    function: CudaFunction,
    device: CudaSlice<u32>,
    host: HostBuffer<u32>,
}

impl Theirs {
    fn turn(&mut self, seed: u32) -> Outcome {
        let (mut host, stream) = (self.host.as_mut_slice()?, &self.stream);
        let (input, output) = host.split_at_mut(LEN);
        input.fill(seed);
        let config = LaunchConfig {
            grid_dim: (LEN as u32 / 256, 1, 1),
            block_dim: (256, 1, 1),
            shared_mem_bytes: 0,
        };
        let device = address(&self.device);
        stream.context().bind_to_thread()?;
        // SAFETY: all three have `LEN` elements, and stay untouched until the stream has ended.
        unsafe {
            result::memcpy_htod_async(device, input, stream.cu_stream())?;
            stream
                .launch_builder(&self.function)
                .arg(&device)
                .arg(&device)
                .arg(&(LEN as u32))
                .arg(&1u32)
                .arg(&FACTOR)
                .launch(config)?;
            result::memcpy_dtoh_async(output, device, stream.cu_stream())?;
        }
        stream.synchronize()?;
        ensure(is_churned(output, seed), "the baseline's")
    }

    async fn turns(mut self, task: u32) -> Outcome<Self> {
        for seed in task * TURNS..(task + 1) * TURNS {
            self = spawn_blocking(move || self.turn(seed).map(|()| self)).await??;
        }
        Ok(self)
    }
}

async fn all<T>(tasks: impl Iterator<Item = JoinHandle<Outcome<T>>>) -> Outcome<Vec<T>> {
    try_join_all(tasks).await?.into_iter().collect()
}

pub async fn many(rig: Rig) -> Outcome<Value> {
    let ((ours, mut frames), mut theirs) = (Ours::new(&rig).await?, Vec::new());
    for _ in 0..TASKS {
        let (stream, host) =
            (rig.context.new_stream()?, rig.gpu.host_buffer("baseline", 2 * LEN).await?);
        theirs.push(Theirs {
            function: rig.function("churn")?,
            device: stream.alloc_zeros(LEN)?,
            stream,
            host,
        });
    }
    let samples = interleave!(11, 1, frames = ours.round(frames).await?, {
        theirs = all((0..).zip(theirs).map(|(task, it)| tokio::spawn(it.turns(task)))).await?;
    });
    let mut line = samples.report("cudarc with a stream each and spawn_blocking");
    line["turns"] = (TASKS * TURNS).into();
    Ok(line)
}
