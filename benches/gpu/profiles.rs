//! What a profile costs, and what a plan gains from one.

use std::time::Duration;

use overlane::{Graph, Grid, Op, PlanOptions, RunOptions, Slot};
use serde_json::Value;

use crate::rig::{Outcome, Rig, ensure, kernel};

/// An op that adds 1 to counter `at` after `micros`.
fn spin(slot: Slot<u32>, at: usize, micros: u32) -> Op {
    // SAFETY: the kernel touches one element.
    unsafe {
        Op::launch(&kernel("spin"), Grid::new(1, 1), (slot.range(at..=at).update(), 1000 * micros))
    }
}

pub async fn overhead(rig: Rig) -> Outcome<Value> {
    let mut graph = Graph::new();
    let slot = graph.slot::<u32>("counts", 4);
    for at in 0..80 {
        graph.add(spin(slot, at % 4, 100))?;
    }
    let (program, counts) = rig.load_on(&graph, slot, vec![0; 4]).await?;
    let (mut profiled, mut plain) = (program.frame().await?, program.frame().await?);
    let options = RunOptions::new().profile(true);
    let samples = interleave!(
        20,
        5,
        profiled = program.run_with(profiled, options.clone()).await?,
        plain = program.run(plain).await?
    );
    ensure(counts.download().await? == [20 * 21 * 5 * 2; 4], "the counts")?;
    let profile = profiled.profile().await?;
    let errors = profile.ops().map(|op| op.duration().abs_diff(Duration::from_micros(100)));
    let worst = errors.max().unwrap_or(Duration::MAX);
    ensure(profile.ops().len() == 80 && program.plan().lanes().len() == 4, "the profile")?;
    let mut line = samples.report("the same, not profiled");
    line["worst_error_us"] = (worst.as_nanos() as f64 / 1e3).into();
    Ok(line)
}

/// Sixteen ops with no estimates on four lanes. Every fourth is long, so those all share a lane.
pub async fn learn(rig: Rig) -> Outcome<Value> {
    let (mut graph, options) = (Graph::new(), PlanOptions::new().lanes(4));
    let slot = graph.slot::<u32>("counts", 16);
    for at in 0..16 {
        graph.add(spin(slot, at, if at % 4 == 0 { 400 } else { 20 }))?;
    }
    let counts = rig.gpu.zeros("counts", 16).await?;
    let load = |plan| rig.gpu.load_with(plan, overlane::Bindings::new().bind(slot, &counts));
    let guessed = load(graph.plan_with(options.clone())?).await?;
    let mut before =
        guessed.run_with(guessed.frame().await?, RunOptions::new().profile(true)).await?;

    graph.learn(&before.profile().await?)?;
    let learned = load(graph.plan_with(options)?).await?;
    let mut after = learned.frame().await?;
    let samples =
        interleave!(20, 5, after = learned.run(after).await?, before = guessed.run(before).await?);
    ensure(counts.download().await? == [1 + 21 * 5 * 2; 16], "the counts")?;
    Ok(samples.report("the same graph, planned with wrong costs"))
}
