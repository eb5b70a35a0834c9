//! The time from starting some work to knowing that it has ended.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaFunction, CudaSlice, CudaStream, PushKernelArg};
use overlane::{DeviceBuffer, Graph, Grid, Program};
use serde_json::Value;

use crate::rig::{ONE_THREAD, Outcome, Rig, ensure, kernel};

pub async fn empty(rig: Rig) -> Outcome<Value> {
    let mut graph = Graph::new();
    // SAFETY: the kernel touches nothing.
    unsafe { graph.launch(&kernel("empty"), Grid::new(1, 1), ()) }?;
    let program = rig.gpu.load(graph.plan()?).await?;
    let (mut frame, before) = (program.frame().await?, rig.gpu.stats());

    let (stream, function) = (rig.context.new_stream()?, rig.function("empty")?);
    let samples = interleave!(50, 200, frame = program.run(frame).await?, {
        // SAFETY: the kernel touches nothing.
        unsafe { stream.launch_builder(&function).launch(ONE_THREAD) }?;
        stream.synchronize()?;
    });
    let [before, after] = [before, rig.gpu.stats()].map(|it| it.replayed + it.on_streams);
    ensure(after - before == 51 * 200, "the number of launches")?;
    Ok(samples.report("cudarc launch, then blocking synchronize"))
}

/// The baseline's side of a kernel that spins.
pub struct Spinner {
    stream: Arc<CudaStream>,
    function: CudaFunction,
    count: CudaSlice<u32>,
    nanos: u32,
}

impl Spinner {
    pub fn run(&mut self) -> Outcome {
        let mut launch = self.stream.launch_builder(&self.function);
        // SAFETY: the kernel touches one element.
        unsafe { launch.arg(&mut self.count).arg(&self.nanos).launch(ONE_THREAD) }?;
        Ok(self.stream.synchronize()?)
    }

    pub fn count(&self) -> Outcome<u32> {
        Ok(self.stream.clone_dtoh(&self.count)?[0])
    }
}

/// A kernel that lasts `time` and counts its runs, for both sides. The planner is not told the time.
pub async fn spinning(rig: &Rig, time: Duration) -> Outcome<(Program, DeviceBuffer<u32>, Spinner)> {
    let (mut graph, nanos) = (Graph::new(), time.as_nanos() as u32);
    let slot = graph.slot::<u32>("count", 1);
    // SAFETY: the kernel touches one element.
    unsafe { graph.launch(&kernel("spin"), Grid::new(1, 1), (slot.update(), nanos)) }?;
    let (program, count) = rig.load_on(&graph, slot, vec![0]).await?;
    let (stream, function) = (rig.context.new_stream()?, rig.function("spin")?);
    Ok((program, count, Spinner { count: stream.alloc_zeros(1)?, stream, function, nanos }))
}

pub async fn short(rig: Rig) -> Outcome<Value> {
    let (program, count, mut theirs) = spinning(&rig, Duration::from_micros(200)).await?;
    let mut frame = program.frame().await?;
    let samples = interleave!(30, 50, frame = program.run(frame).await?, theirs.run()?);
    ensure(count.download().await? == [31 * 50] && theirs.count()? == 31 * 50, "the count")?;
    Ok(samples.report("cudarc launch, then blocking synchronize"))
}
