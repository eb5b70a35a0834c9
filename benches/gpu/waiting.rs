//! The time from starting some work to knowing that it has ended.

use overlane::{Graph, Grid};
use serde_json::Value;

use crate::rig::{ONE_THREAD, Outcome, Rig, ensure, kernel};

pub async fn empty(rig: Rig) -> Outcome<Value> {
    let mut graph = Graph::new();
    // SAFETY: the kernel touches nothing.
    unsafe { graph.launch(&kernel("empty"), Grid::new(1, 1), ()) }?;
    let program = rig.gpu.load(graph.plan()?).await?;
    let (mut frame, before) = (program.frame().await?, rig.gpu.stats().replayed);

    let (stream, function) = (rig.context.new_stream()?, rig.function("empty")?);
    let samples = interleave!(50, 200, frame = program.run(frame).await?, {
        // SAFETY: the kernel touches nothing.
        unsafe { stream.launch_builder(&function).launch(ONE_THREAD) }?;
        stream.synchronize()?;
    });
    ensure(rig.gpu.stats().replayed - before == 51 * 200 - 1, "the number of launches")?;
    Ok(samples.report("cudarc launch, then blocking synchronize"))
}
