//! Graphs that are built and run once.

use std::time::Instant;

use cudarc::driver::{LaunchConfig, PushKernelArg};
use overlane::{Grid, Job};
use serde_json::Value;

use crate::rig::{ONE_THREAD, Outcome, Rig, address, ensure, kernel, micros, quantile};

pub async fn wide(rig: Rig) -> Outcome<Value> {
    const WIDTH: usize = 8;
    const STEPS: usize = 1250;
    const ROUNDS: u32 = 20;
    let ours = rig.gpu.zeros::<u32>("counts", WIDTH).await?;
    let streams = (0..WIDTH).map(|_| rig.context.new_stream()).collect::<Result<Vec<_>, _>>()?;
    let (function, theirs) = (rig.function("increment")?, streams[0].alloc_zeros::<u32>(WIDTH)?);
    streams[0].synchronize()?;
    let (counts, mut building, mut preparing) = (address(&theirs), Vec::new(), Vec::new());

    let samples = interleave!(
        ROUNDS,
        1,
        {
            let start = Instant::now();
            let (mut job, increment) = (Job::new(), kernel("increment"));
            let slot = job.share(&ours);
            for at in (0..WIDTH).cycle().take(WIDTH * STEPS) {
                // SAFETY: the kernel touches one element.
                unsafe { job.launch(&increment, Grid::new(1, 1), [slot.range(at..=at).update()]) }?;
            }
            building.push(micros(start));
            let submitted = rig.gpu.submit(job);
            preparing.push(micros(start));
            submitted.await?;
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
    line["build_us"] = quantile(&building, 0.5).into();
    line["build_plan_load_us"] = quantile(&preparing, 0.5).into();
    Ok(line)
}

/// Each job uploads 4 KiB, adds to it in a chain of `kernels`, and downloads it. Unless `returns`, the
/// amount is new each time, and so is the job's shape.
pub async fn job(rig: Rig, kernels: u32, returns: bool) -> Outcome<Value> {
    const LEN: usize = 1024;
    let (stream, function, add) = (rig.context.new_stream()?, rig.function("add")?, kernel("add"));
    let config = LaunchConfig { grid_dim: (4, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
    let mut turn = 0;
    let mut next = || {
        turn += 1;
        let amount = if returns { 3 } else { turn };
        (vec![turn; LEN], amount, turn + kernels * amount)
    };
    let replayed = rig.gpu.stats().replayed;
    let samples = interleave!(
        20,
        if kernels > 100 { 5 } else { 100 },
        {
            let ((data, amount, expected), mut job) = (next(), Job::new());
            let (x, out) = (job.upload("x", data), job.host::<u32>("out", LEN));
            for _ in 0..kernels {
                // SAFETY: the kernel has a thread for each element.
                unsafe { job.launch(&add, Grid::new(4, 256), (x.update(), amount)) }?;
            }
            job.copy(x, out)?;
            ensure(rig.gpu.submit(job).await?[out][LEN - 1] == expected, "our sum")?;
        },
        {
            let (data, amount, expected) = next();
            let mut x = stream.clone_htod(&data)?;
            for _ in 0..kernels {
                // SAFETY: the kernel has a thread for each element.
                unsafe {
                    stream.launch_builder(&function).arg(&mut x).arg(&amount).launch(config)
                }?;
            }
            let out = stream.clone_dtoh(&x)?;
            stream.synchronize()?;
            ensure(out[LEN - 1] == expected, "their sum")?;
        }
    );
    ensure((rig.gpu.stats().replayed > replayed) == returns, "the use of the cache")?;
    Ok(samples.report("cudarc on one stream"))
}
