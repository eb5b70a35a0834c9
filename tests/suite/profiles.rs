//! Profiles without a device: the predicted one here; the analysis and the forms in the parts.

mod answers;
mod exports;
mod files;
mod peak;
mod samples;
mod sketch;

use std::time::Duration;

use overlane::profile::{Bound, Cause, OpKind, RunMode};
use overlane::{Graph, Op, PlanOptions, Profile, ops};

use crate::harness::{Outcome, Suite};
use crate::random::Case;

pub fn register(suite: &mut Suite) {
    tests!(suite.plain:
        a_predicted_profile_agrees_with_its_plan,
        a_pipeline_hides_its_copies_and_one_lane_hides_none,
        ops_keep_their_kind_bytes_and_source_line,
        waits_that_a_budget_adds_are_arena_reuse,
        a_long_chain_needs_no_deep_stack_and_prints_a_short_table,
    );
    answers::register(suite);
    exports::register(suite);
    files::register(suite);
    peak::register(suite);
}

fn us(us: u64) -> Duration {
    Duration::from_micros(us)
}

fn is_near(a: Duration, b: Duration) -> bool {
    a.abs_diff(b) < Duration::from_nanos(10)
}

fn a_predicted_profile_agrees_with_its_plan() -> Outcome {
    for seed in 0..60 {
        let graph = Case::new(seed).graph;
        let plan = graph.plan_with(PlanOptions::new().lanes(1 + seed as usize % 8))?;
        let (profile, lanes) = (plan.profile(), plan.lanes());
        assert_eq!((profile.wall(), profile.device()), (plan.makespan(), None));
        assert_eq!(profile.ops().len(), graph.dag().node_count());
        assert!(profile.peak_memory() <= plan.memory().arena);
        for op in profile.ops() {
            assert_eq!(op.name(), graph.dag()[op.node()].name());
            assert_eq!(op.lane(), lanes.iter().position(|lane| lane.contains(&op.node())));
            assert!(op.waited_for().all(|(other, _)| other.end() <= op.start()), "{seed}: {op:?}");
            assert!(op.waited_for().all(|(_, cause)| cause != Cause::ArenaReuse));
            for before in graph.dag().neighbors_directed(op.node(), overlane::petgraph::Incoming) {
                let mut waits = op.waited_for().map(|(other, cause)| (other.node(), cause));
                assert!(waits.any(|wait| wait == (before, Cause::Dependency)));
            }
        }
        // Nothing but ops takes time in a prediction.
        let on_path: Duration = profile.critical_path().map(|op| op.duration()).sum();
        assert!(on_path.abs_diff(plan.makespan()) < us(1), "{seed}: {profile}");
        assert!(is_near(profile.critical_parts().map(|part| part.1).sum(), plan.makespan()));
    }
    Ok(())
}

fn a_pipeline_hides_its_copies_and_one_lane_hides_none() -> Outcome {
    let [one, three] = [1, 3].map(|lanes| samples::pipeline(lanes).unwrap());
    assert_eq!(one.hidden_share(), Some(0.0));
    assert_eq!(one.gaps().len(), 0);
    assert!(one.verdict().contains("a busy lane held ops that were ready"), "{one}");
    // All but the first upload and the last download.
    assert!((three.hidden_share().unwrap() - 7.0 / 8.0).abs() < 1e-9, "{three}");
    assert_eq!(three.bound(), Some(Bound::Ops(OpKind::Compute)));
    assert_eq!(three.runs().map(|run| run.mode()).collect::<Vec<_>>(), [RunMode::Predicted]);
    Ok(())
}

fn ops_keep_their_kind_bytes_and_source_line() -> Outcome {
    let mut graph = Graph::new();
    let (host, x, y) =
        (graph.host::<u32>("host", 100), graph.buffer("x", 100), graph.buffer("y", 100));
    let line = line!() + 1;
    graph.copy(host, x)?;
    graph.copy(x.range(..50), y.range(..50))?;
    graph.add(ops::add(x, x, y))?;
    graph.copy(y, host)?;
    graph.add(Op::host([host.read()], |_: &[u32]| {}))?;
    graph.add(Op::gate())?;
    let profile = graph.plan()?.profile();
    let seen =
        profile.ops().map(|op| (op.kind(), op.bytes().map(|b| b.get()), op.lane().is_some()));
    assert_eq!(
        seen.collect::<Vec<_>>(),
        [
            (OpKind::Upload, Some(400), true),
            (OpKind::DeviceCopy, Some(200), true),
            (OpKind::Compute, None, true),
            (OpKind::Download, Some(400), true),
            (OpKind::HostTask, None, false),
            (OpKind::Sync, None, false),
        ]
    );
    assert_eq!(profile.ops().next().unwrap().source(), Some(&*format!("{}:{line}", file!())));
    Ok(())
}

fn waits_that_a_budget_adds_are_arena_reuse() -> Outcome {
    let graph = samples::chunks()?;
    let reuses = |profile: &Profile| {
        profile.ops().flat_map(|op| op.waited_for()).filter(|w| w.1 == Cause::ArenaReuse).count()
    };
    assert_eq!(reuses(&graph.plan_with(PlanOptions::new().effort(us(0)))?.profile()), 0);
    assert!(graph.plan()?.profile().gaps().all(|gap| gap.cause() != Cause::ArenaReuse));
    // Room for the input and the output of one chunk.
    let tight = graph.plan_with(PlanOptions::new().budget(2 * samples::CHUNK_BYTES))?.profile();
    assert!(reuses(&tight) >= 7, "{tight}");
    assert!(tight.gaps().any(|gap| gap.cause() == Cause::ArenaReuse), "{tight}");
    assert!(tight.verdict().contains("arena reuse"), "{tight}");
    Ok(())
}

fn a_long_chain_needs_no_deep_stack_and_prints_a_short_table() -> Outcome {
    let mut graph = Graph::new();
    for _ in 0..100_000 {
        graph.add(Op::barrier().cost(us(1)))?;
    }
    let profile = graph.plan_with(PlanOptions::new().check(false))?.profile();
    assert_eq!(profile.critical_path().len(), 100_000);
    assert!(profile.to_string().lines().count() <= 40);
    assert!(profile.to_svg().len() < 20_000);
    Ok(())
}
