//! A graph that is built, planned, loaded and run once.

use std::time::Instant;

use cudarc::driver::PushKernelArg;
use overlane::Bindings;
use serde_json::Value;

use crate::replay::chains;
use crate::rig::{ONE_THREAD, Outcome, Rig, address, ensure, micros, quantile};

pub async fn wide(rig: Rig) -> Outcome<Value> {
    const WIDTH: usize = 8;
    const STEPS: usize = 1250;
    const ROUNDS: u32 = 20;
    let ours = rig.gpu.zeros::<u32>("counts", WIDTH).await?;
    let streams = (0..WIDTH).map(|_| rig.context.new_stream()).collect::<Result<Vec<_>, _>>()?;
    let (function, theirs) = (rig.function("increment")?, streams[0].alloc_zeros::<u32>(WIDTH)?);
    streams[0].synchronize()?;
    let (counts, mut preparing) = (address(&theirs), Vec::new());

    let samples = interleave!(
        ROUNDS,
        1,
        {
            let start = Instant::now();
            let (graph, slot) = chains(WIDTH, STEPS)?;
            let program =
                rig.gpu.load_with(graph.plan()?, Bindings::new().bind(slot, &ours)).await?;
            preparing.push(micros(start));
            program.run(program.frame().await?).await?;
        },
        {
            for (at, stream) in (0..).zip(&streams).cycle().take(WIDTH * STEPS) {
                // SAFETY: the kernel touches this stream's own counter.
                unsafe {
                    stream.launch_builder(&function).arg(&(counts + 4 * at)).launch(ONE_THREAD)
                }?;
            }
            streams.iter().try_for_each(|stream| stream.synchronize())?;
        }
    );
    let expected = [STEPS as u32 * (ROUNDS + 1); WIDTH];
    ensure(
        ours.download().await? == expected && streams[0].clone_dtoh(&theirs)? == expected,
        "the counts",
    )?;
    let mut line = samples.report("one thread launching with cudarc, a stream for each chain");
    line["build_plan_load_us"] = quantile(&preparing, 0.5).into();
    Ok(line)
}
