//! Profiles of real runs.

use std::time::Duration;

use overlane::profile::{OpKind, RunMode};
use overlane::testing::Simulator;
use overlane::{
    ErrorKind, Executor, Graph, Grid, Op, PlanOptions, Profile, Program, Result, RunOptions, Space,
    View, ops,
};

use crate::harness::{Outcome, Suite, all_returned, load, load_plan};
use crate::kernels::slow_increment;
use crate::random::Case;

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        every_op_is_timed_after_what_it_waited_for_and_within_its_run,
        a_copy_shows_the_bytes_of_its_run_and_a_gate_its_opening,
        a_profiler_keeps_the_newest_runs_and_counts_the_rest,
        a_plan_learns_the_costs_that_were_measured,
        with_no_room_for_a_profile_the_run_goes_on_and_the_profile_fails,
    );
    tests!(suite.without_gpu: a_failed_run_shows_the_ops_that_ran);
    tests!(suite.on_simulator: a_failure_of_any_call_ends_a_profiled_run);
    tests!(suite.exclusively_on_cuda: spinning_kernels_are_timed_within_5_percent_or_3_us, copies_overlap_in_a_pipeline_and_not_on_one_lane);
}

pub fn slow(x: impl Into<View<u32>>, micros: u32) -> Op {
    // SAFETY: the kernel touches one element.
    unsafe { Op::launch(&slow_increment(), Grid::new(1, 1), (x.into().update(), micros)) }
}

pub async fn profiled(program: &Program) -> Result<Profile> {
    let run = program.run_with(program.frame().await?, RunOptions::new().profile(true));
    run.await?.profile().await
}

fn assert_in_order(profile: &Profile) {
    // The host's clock and the device's are matched within this.
    let slack = Duration::from_micros(3);
    for op in profile.ops() {
        for (other, _) in op.waited_for() {
            assert!(other.end() <= op.start() + slack, "{op:?} ran ahead of {other:?}");
        }
        let run = op.run();
        assert!(
            run.called() <= Some(op.start())
                && Some(op.end()) <= run.end_seen().map(|it| it + slack),
            "{op:?}"
        );
        assert!(run.end_seen() <= run.woke());
    }
}

async fn every_op_is_timed_after_what_it_waited_for_and_within_its_run(gpu: Executor) -> Outcome {
    for seed in 0..16 {
        let case = Case::new(seed);
        let program = load(&gpu, &case.graph, 1).await?;
        for turn in 0..4 {
            let ([inputs, expected], mut frame) = (case.sample(turn), program.frame().await?);
            case.inputs.iter().zip(&inputs).for_each(|(&it, data)| frame[it].copy_from_slice(data));
            let frame = program.run_with(frame, RunOptions::new().profile(turn != 2)).await?;
            assert!(
                Vec::from_iter(case.outputs.iter().map(|&it| &frame[it])) == expected,
                "{seed}"
            );
            if turn == 2 {
                assert_error!(
                    frame.profile().await,
                    ErrorKind::Invalid { .. },
                    "RunOptions::profile"
                );
                continue;
            }
            let profile = frame.profile().await?;
            assert_eq!(profile.ops().len(), case.graph.dag().node_count());
            assert_in_order(&profile);
            let mode = match turn {
                _ if !gpu.device().is_gpu() => RunMode::Cpu,
                0 => RunMode::Streams,
                _ => RunMode::Replay,
            };
            assert_eq!(Vec::from_iter(profile.runs().map(|run| run.mode())), [mode]);
            assert_eq!(Profile::from_json(&profile.to_json())?.verdict(), profile.verdict());
        }
    }
    all_returned(&gpu).await;
    Ok(())
}

async fn a_copy_shows_the_bytes_of_its_run_and_a_gate_its_opening(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let len = graph.length("len", 1 << 20);
    let (x, y) = (graph.input::<u8>("x", len), graph.output::<u8>("y", len));
    let gate = graph.add(Op::gate())?;
    graph.add(ops::add(x, x, y))?;
    let program = load(&gpu, &graph, 1).await?;
    for bytes in [1000, 1 << 20, 0] {
        let mut frame = program.frame().await?;
        frame.set_len(len, bytes)?;
        let mut run = program.run_with(frame, RunOptions::new().profile(true));
        tokio::time::sleep(Duration::from_millis(20)).await;
        run.gate(gate)?.open();
        let profile = run.await?.profile().await?;
        assert_eq!(
            Vec::from_iter(profile.ops().filter_map(|op| op.bytes()).map(|it| it.get())),
            [bytes as u64; 2]
        );
        assert!(
            profile.ops().any(|op| op.node() == gate && op.start() >= Duration::from_millis(20))
        );
        assert_in_order(&profile);
    }
    Ok(())
}

async fn a_profiler_keeps_the_newest_runs_and_counts_the_rest(gpu: Executor) -> Outcome {
    let mut programs = Vec::new();
    for name in ["old", "new"] {
        let mut graph = Graph::named(name);
        let x = graph.output::<u32>("x", 1);
        graph.add(ops::fill(x, 0))?;
        (0..8).try_for_each(|_| graph.add(ops::shift(x, 1)).map(drop))?;
        programs.push(load(&gpu, &graph, 2).await?);
    }
    let (small, large) = (gpu.profiler(35), gpu.profiler(1000));
    for program in &programs {
        let mut runs = Vec::new();
        for _ in 0..5 {
            runs.push(program.run(program.frame().await?));
        }
        futures::future::try_join_all(runs).await?;
    }
    let (small, large) = (small.finish().await?, large.finish().await?);
    assert_eq!(
        (Vec::from_iter(small.runs().map(|run| run.graph())), small.dropped_runs()),
        (vec!["new"; 3], 7)
    );
    assert_eq!((large.ops().len(), large.dropped_runs()), (100, 0));
    assert_in_order(&large);
    assert_eq!(gpu.profiler(1000).finish().await?.runs().len(), 0);
    Ok(())
}

async fn a_plan_learns_the_costs_that_were_measured(gpu: Executor) -> Outcome {
    let (mut graph, options) = (Graph::new(), PlanOptions::new().lanes(2));
    let counts = graph.buffer::<u32>("counts", 4);
    graph.add(ops::fill(counts, 0))?;
    let mut nodes = Vec::new();
    for (at, micros) in [100_000, 1, 100_000, 1].into_iter().enumerate() {
        nodes.push(graph.add(slow(counts.range(at..=at), micros))?);
    }
    let share_a_lane = |graph: &Graph| -> Result<bool> {
        let lanes = graph.plan_with(options.clone())?.lanes();
        Ok(lanes.iter().any(|lane| lane.contains(&nodes[0]) && lane.contains(&nodes[2])))
    };
    assert!(share_a_lane(&graph)?);
    let profile = profiled(&load_plan(&gpu, graph.plan_with(options.clone())?).await?).await?;
    assert_error!(
        graph.learn(&graph.plan()?.profile()),
        ErrorKind::Invalid { .. },
        "no measured run"
    );
    assert_error!(Graph::named("other").learn(&profile), ErrorKind::Invalid { .. }, "`other`");
    let mut shorter = Graph::new();
    let only = shorter.buffer::<u32>("counts", 4);
    shorter.add(ops::fill(only, 0))?;
    assert_error!(shorter.learn(&profile), ErrorKind::Invalid { .. });
    assert_eq!(graph.learn(&Profile::from_json(&profile.to_json())?)?, 5);
    assert!(!share_a_lane(&graph)? && graph.plan()?.makespan() >= Duration::from_millis(99));
    Ok(())
}

async fn with_no_room_for_a_profile_the_run_goes_on_and_the_profile_fails(
    gpu: Executor,
) -> Outcome {
    let mut graph = Graph::new();
    let x = graph.output::<u32>("x", 1);
    graph.add(ops::fill(x, 7))?;
    let program = load(&gpu, &graph, 1).await?;
    gpu.set_budget(Space::Pinned, program.plan().memory().frame).await?;
    let profiler = gpu.profiler(100);
    let frame = program.run_with(program.frame().await?, RunOptions::new().profile(true)).await?;
    assert_eq!((frame[x][0], profiler.finish().await?.dropped_runs()), (7, 1));
    assert_error!(frame.profile().await, ErrorKind::OverBudget { .. });
    Ok(())
}

async fn a_failed_run_shows_the_ops_that_ran(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let x = graph.output::<u32>("x", 1);
    graph.add(ops::fill(x, 7).named("first"))?;
    graph.add(Op::barrier().named("second"))?;
    graph.add(Op::host((), || Err::<(), _>("no")).named("third"))?;
    graph.add(Op::barrier())?;
    graph.add(ops::shift(x, 1))?;
    let program = load(&gpu, &graph, 1).await?;
    let failed = program.run_with(program.frame().await?, RunOptions::new().profile(true)).await;
    let profile = failed.unwrap_err().into_inner().unwrap().profile().await?;
    assert_eq!(Vec::from_iter(profile.ops().map(|op| op.name())), ["first", "second", "third"]);
    Ok(())
}

async fn a_failure_of_any_call_ends_a_profiled_run(gpu: Executor, simulator: Simulator) -> Outcome {
    let case = Case::new(2);
    for calls in (0..).step_by(7) {
        let program = load(&gpu, &case.graph, 1).await?;
        simulator.fail_after(calls);
        let result = profiled(&program).await;
        if simulator.will_fail() {
            assert!(calls > 50 && result.is_ok());
            break;
        }
        assert_error!(result, ErrorKind::Driver { .. });
    }
    all_returned(&gpu).await;
    Ok(())
}

async fn spinning_kernels_are_timed_within_5_percent_or_3_us(gpu: Executor) -> Outcome {
    const MICROS: [u32; 4] = [10, 50, 100, 1000];
    let mut graph = Graph::new();
    let counts = graph.buffer::<u32>("counts", 4);
    graph.add(ops::fill(counts, 0))?;
    for (at, micros) in MICROS.into_iter().enumerate().cycle().take(4 * 9) {
        graph.add(slow(counts.range(at..=at), micros).named(micros.to_string()))?;
    }
    let program = load(&gpu, &graph, 1).await?;
    for mode in [RunMode::Streams, RunMode::Replay] {
        let profile = profiled(&program).await?;
        assert!(profile.runs().all(|run| run.mode() == mode));
        assert_in_order(&profile);
        for micros in MICROS {
            let ops = profile.ops().filter(|op| op.name() == micros.to_string());
            let mut errors =
                Vec::from_iter(ops.map(|op| op.duration().as_secs_f64() * 1e6 - f64::from(micros)));
            errors.sort_by(|a, b| a.abs().total_cmp(&b.abs()));
            println!("{mode}, {micros} µs: errors {errors:.1?}");
            // The median, as other processes may share the card.
            assert!(
                errors[4].abs() <= (f64::from(micros) * 0.05).max(3.0),
                "{mode}, {micros} µs: {errors:?}"
            );
        }
    }
    Ok(())
}

async fn copies_overlap_in_a_pipeline_and_not_on_one_lane(gpu: Executor) -> Outcome {
    let mut graph = Graph::named("pipeline");
    for _ in 0..12 {
        let (x, y) = (graph.input::<u32>("x", 2 << 20), graph.output::<u32>("y", 2 << 20));
        graph.add(slow(x.first(1), 400).cost(Duration::from_micros(400)))?;
        graph.add(ops::add(x, x, y))?;
    }
    for lanes in [3, 1] {
        let program = load_plan(&gpu, graph.plan_with(PlanOptions::new().lanes(lanes))?).await?;
        for _ in 0..2 {
            let profile = profiled(&program).await?;
            assert_in_order(&profile);
            let hidden = profile.hidden_share().unwrap();
            println!("{lanes} lanes: {hidden:.3} hidden");
            assert!(if lanes == 1 { hidden < 0.01 } else { hidden > 0.5 }, "{profile}");
            let mut uploads = profile.ops().filter(|op| op.kind() == OpKind::Upload);
            assert!(uploads.all(|op| (1.0..500.0).contains(&op.gb_per_s().unwrap())), "{profile}");
        }
    }
    Ok(())
}
