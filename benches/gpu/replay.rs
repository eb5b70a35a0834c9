//! Graphs of tiny kernels, run again and again.

use cudarc::driver::PushKernelArg;
use overlane::{Bindings, Graph, Grid};
use serde_json::Value;

use crate::rig::{ONE_THREAD, Outcome, Rig, ensure, kernel};

pub async fn chain(rig: Rig) -> Outcome<Value> {
    const KERNELS: u32 = 1000;
    const ROUNDS: u32 = 30;
    const BURST: u32 = 5;
    let (mut graph, increment) = (Graph::new(), kernel("increment"));
    let slot = graph.slot::<u32>("count", 1);
    for _ in 0..KERNELS {
        // SAFETY: the kernel touches one element.
        unsafe { graph.launch(&increment, Grid::new(1, 1), [slot.update()]) }?;
    }
    let count = rig.gpu.zeros("count", 1).await?;
    let program = rig.gpu.load_with(graph.plan()?, Bindings::new().bind(slot, &count)).await?;
    let mut frame = program.frame().await?;

    let (stream, function) = (rig.context.new_stream()?, rig.function("increment")?);
    let mut theirs = stream.alloc_zeros::<u32>(1)?;
    let samples = interleave!(ROUNDS, BURST, frame = program.run(frame).await?, {
        for _ in 0..KERNELS {
            // SAFETY: the kernel touches one element.
            unsafe { stream.launch_builder(&function).arg(&mut theirs).launch(ONE_THREAD) }?;
        }
        stream.synchronize()?;
    });
    let expected = [KERNELS * (ROUNDS + 1) * BURST];
    ensure(
        count.download().await? == expected && stream.clone_dtoh(&theirs)? == expected,
        "the count",
    )?;
    Ok(samples.report("cudarc launches on one stream, event tracking off"))
}
