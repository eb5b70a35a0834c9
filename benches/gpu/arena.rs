//! What the waits that make the default arena small cost in time.

use std::time::Duration;

use overlane::{Graph, Plan, PlanOptions, Result, ops};
use serde_json::Value;

use crate::rig::{Outcome, Rig, ensure};

pub const BASELINE: &str = "the plan with no search, which adds no waits to save memory";

pub fn unsearched(graph: &Graph) -> Result<Plan> {
    graph.plan_with(PlanOptions::new().effort(Duration::ZERO))
}

/// A chain of layers with `len` elements each. A second op reads each, and has a small result.
pub async fn layers(rig: Rig, len: usize) -> Outcome<Value> {
    const LAYERS: usize = 200;
    const SIDE: usize = 8192;
    let mut graph = Graph::new();
    let (ones, sides) =
        (graph.buffer::<u32>("ones", len), graph.slot::<u32>("sides", LAYERS * SIDE));
    graph.add(ops::fill(ones, 1))?;
    let mut x = ones;
    for layer in 0..LAYERS {
        let y = graph.buffer::<u32>("activation", len);
        graph.add(ops::add(x, ones, y))?;
        graph.add(ops::add(
            y.first(SIDE),
            y.range(len - SIDE..),
            sides.range(layer * SIDE..).first(SIDE),
        ))?;
        x = y;
    }
    let load = async |plan: Plan| -> Outcome<_> {
        let results = rig.gpu.zeros::<u32>("sides", LAYERS * SIDE).await?;
        let program =
            rig.gpu.load_with(plan, overlane::Bindings::new().bind(sides, &results)).await?;
        Ok((program.frame().await?, program, results))
    };
    let (mut our_frame, ours, our_results) = load(graph.plan()?).await?;
    let (mut their_frame, theirs, their_results) = load(unsearched(&graph)?).await?;
    let samples = interleave!(
        10,
        3,
        our_frame = ours.run(our_frame).await?,
        their_frame = theirs.run(their_frame).await?
    );
    let expected = Vec::from_iter((0..LAYERS * SIDE).map(|at| 2 * (at / SIDE + 2) as u32));
    for results in [our_results, their_results] {
        ensure(results.download().await? == expected, "the side results")?;
    }
    let mut line = samples.report(BASELINE);
    line["arena_bytes"] = ours.plan().memory().arena.get().into();
    line["baseline_arena_bytes"] = theirs.plan().memory().arena.get().into();
    Ok(line)
}
