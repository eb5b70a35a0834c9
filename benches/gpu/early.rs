//! A decoder's step whose kernels load their weights before they wait, against the best ordinary kernels.

use std::time::Instant;

use cudarc::driver::{LaunchConfig, PushKernelArg};
use overlane::{Bindings, Graph, Grid, Module, View};
use serde_json::Value;

use crate::by_hand::{HandGraph, Launch};
use crate::nvrtc::compile;
use crate::rig::{Outcome, RawFunction, Rig, address, ensure, load, micros, quantile};

const SOURCE: &str = include_str!("early.cu");
/// The rows and columns of a layer of Qwen3-0.6B. The second stands in for attention.
const LAYER: [[usize; 2]; 5] =
    [[4096, 1024], [2048, 256], [1024, 2048], [6144, 1024], [1024, 3072]];
const LAYERS: usize = 28;
const HEAD: [usize; 2] = [151_936, 1024];

/// For each matrix of a layer and for the head: the rows of a warp, and the threads of a block.
type Tuning = [[usize; 2]; 6];

/// Each product's shape, and which entry of a tuning it has.
fn stages() -> impl Iterator<Item = (usize, [usize; 2])> {
    LAYER.into_iter().enumerate().cycle().take(5 * LAYERS).chain([(5, HEAD)])
}

/// The kernel's name without its first word, its blocks and its threads.
fn launch([rows, columns]: [usize; 2], [per_warp, threads]: [usize; 2]) -> (String, usize, usize) {
    (format!("{}_{per_warp}", columns / 256), rows / per_warp * 32 / threads, threads)
}

/// Tries every setting of one entry after another, and keeps the fastest.
async fn tune(time: impl AsyncFn(Tuning) -> Outcome<f64>) -> Outcome<Tuning> {
    let mut best = (f64::MAX, [[1, 128]; 6]);
    for entry in 0..6 {
        for setting in
            [1, 2, 4].into_iter().flat_map(|rows| [64, 128, 256].map(|threads| [rows, threads]))
        {
            let mut tuning = best.1;
            tuning[entry] = setting;
            let took = time(tuning).await?;
            best = if took < best.0 { (took, tuning) } else { best };
        }
    }
    Ok(best.1)
}

pub fn chain(rig: Rig) -> Outcome<Value> {
    tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(measure(rig)))
}

async fn measure(rig: Rig) -> Outcome<Value> {
    let (cubin, stream) = (compile(&rig.context, SOURCE)?, rig.context.new_stream()?);
    let count = stages().map(|(_, [rows, columns])| rows * columns).sum::<usize>();
    let first = Vec::from_iter((0..1024).map(|it| (it as f32).sin()));
    let seed = rig
        .context
        .load_module(cudarc::nvrtc::Ptx::from_binary(cubin.clone()))?
        .load_function("seed")?;
    let (mut weights, their_first) =
        (stream.alloc_zeros::<u16>(count)?, stream.clone_htod(&first)?);
    let config =
        LaunchConfig { grid_dim: (1024, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: it writes that many words.
    unsafe {
        stream.launch_builder(&seed).arg(&mut weights).arg(&(count as u64 / 2)).launch(config)
    }?;
    let between = [stream.alloc_zeros::<f32>(HEAD[0])?, stream.alloc_zeros::<f32>(HEAD[0])?];
    let our_weights = rig.gpu.upload("weights", stream.clone_dtoh(&weights)?).await?;
    let (our_first, logits) =
        (rig.gpu.upload("first", first).await?, rig.gpu.zeros::<f32>("logits", HEAD[0]).await?);

    let raw = load(&rig.context, &cubin)?;
    let by_hand = |tuning: Tuning| -> Outcome<HandGraph> {
        let (mut graph, mut matrix, mut x) =
            (HandGraph::new(&rig)?, address(&weights), address(&their_first));
        for (nth, (entry, shape)) in stages().enumerate() {
            let ((name, blocks, threads), y) =
                (launch(shape, tuning[entry]), address(&between[nth % 2]));
            let function = RawFunction::find(raw, &format!("plain_{name}"))?;
            let launch = Launch {
                function,
                blocks: blocks as u32,
                threads: threads as u32,
                shared_bytes: 0,
            };
            // SAFETY: the grid has a warp for each few rows.
            unsafe { graph.add_launch(launch, &[&y, &matrix, &x], nth.checked_sub(1).as_slice()) }?;
            (matrix, x) = (matrix + 2 * (shape[0] * shape[1]) as u64, y);
        }
        Ok(graph)
    };
    let module = Module::cubin(cubin);
    let ours = async |tuning: Tuning| -> Outcome<_> {
        let mut graph = Graph::new();
        let (all, start, end) = (
            graph.slot("weights", count),
            graph.slot("first", 1024),
            graph.slot("logits", HEAD[0]),
        );
        let (mut at, mut x): (_, View<f32>) = (0, *start);
        for (entry, shape @ [rows, columns]) in stages() {
            let (name, blocks, threads) = launch(shape, tuning[entry]);
            let y = if shape == HEAD { *end } else { *graph.buffer("activations", rows) };
            let args =
                (y.write(), all.at(at, rows * columns).read().early(), x.first(columns).read());
            // SAFETY: it waits before it touches `x` or `y`, and the grid has a warp for each few rows.
            unsafe {
                graph.launch(
                    &module.kernel(&format!("early_{name}")).waits_itself(),
                    Grid::new(blocks, threads),
                    args,
                )
            }?;
            (at, x) = (at + rows * columns, y);
        }
        let bindings =
            Bindings::new().bind(all, &our_weights).bind(start, &our_first).bind(end, &logits);
        let program = rig.gpu.load_with(graph.plan()?, bindings).await?;
        let (mut frame, before) = (program.frame().await?, rig.gpu.stats().replayed);
        for _ in 0..100 {
            frame = program.run(frame).await?;
            if rig.gpu.stats().replayed > before {
                break;
            }
        }
        Ok((program, frame))
    };
    let their_tuning = tune(async |tuning| {
        let (mut graph, mut times) = (by_hand(tuning)?, Vec::new());
        for start in std::iter::repeat_with(Instant::now).take(15) {
            times.push(graph.run().map(|()| micros(start))?);
        }
        Ok(quantile(&times, 0.5))
    })
    .await?;
    let our_tuning = tune(async |tuning| {
        let ((program, mut frame), mut times) = (ours(tuning).await?, Vec::new());
        for start in std::iter::repeat_with(Instant::now).take(15) {
            frame = program.run(frame).await?;
            times.push(micros(start));
        }
        Ok(quantile(&times, 0.5))
    })
    .await?;

    let ((program, mut frame), mut theirs) = (ours(our_tuning).await?, by_hand(their_tuning)?);
    let samples = interleave!(10, 20, frame = program.run(frame).await?, theirs.run()?);
    let result = logits.download().await?;
    ensure(
        result == stream.clone_dtoh(&between[0])? && result.iter().any(|it| it.abs() > 0.5),
        "the logits",
    )?;
    let mut line = samples.report("kernels for ordinary edges, tuned as ours are, in a CUDA Graph");
    line["tunings"] = format!("{our_tuning:?} against {their_tuning:?}").into();
    Ok(line)
}
