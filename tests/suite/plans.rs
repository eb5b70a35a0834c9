//! Planning, and the checker that proves it. No device takes part.

use std::time::Duration;

use overlane::testing::{with_one_offset, without_each_wait};
use overlane::{ErrorKind, Graph, Op, PlanOptions, Resident, ops};

use crate::harness::{Outcome, Suite};
use crate::random::Case;

pub fn register(suite: &mut Suite) {
    tests!(suite.plain:
        taking_out_any_one_wait_makes_the_checker_refuse,
        the_checker_refuses_buffers_that_share_bytes_while_both_live,
        the_same_graph_gives_the_same_plan,
        copies_get_lanes_of_their_own_from_three,
        downloads_overlap_compute_when_chunks_have_several_kernels,
        the_critical_path_goes_first,
        the_longest_costs_can_be_planned,
        a_chain_needs_two_buffers_however_long,
        graphs_with_too_many_conflicts_to_list_still_reuse_memory,
        options_out_of_range_are_refused,
    );
}

fn lanes(count: usize) -> PlanOptions {
    PlanOptions::new().lanes(count).check(true)
}

fn taking_out_any_one_wait_makes_the_checker_refuse() -> Outcome {
    let mut mutants = 0;
    for seed in 0..80 {
        let plan = Case::new(seed).graph.plan_with(lanes(2 + seed as usize % 7))?;
        for mutant in without_each_wait(&plan) {
            assert_error!(mutant.check(), ErrorKind::Unsound { .. });
            mutants += 1;
        }
    }
    assert!(mutants > 1000, "only {mutants} waits were tried");
    Ok(())
}

fn the_checker_refuses_buffers_that_share_bytes_while_both_live() -> Outcome {
    // Apart in the order of submission, but on lanes that nothing orders.
    let mut graph = Graph::new();
    for name in ["a", "b"] {
        let buffer = graph.buffer::<u8>(name, 256);
        graph.add(ops::fill(buffer, 1))?;
    }
    assert_error!(
        with_one_offset(&graph.plan_with(lanes(2))?).check(),
        ErrorKind::Unsound { .. },
        "reuses"
    );
    assert_eq!(graph.plan_with(lanes(2))?.memory().arena.get(), 512);
    assert_eq!(graph.plan_with(lanes(1))?.memory().arena.get(), 256);
    Ok(())
}

fn the_same_graph_gives_the_same_plan() -> Outcome {
    for seed in 0..20 {
        let [a, b] = [(); 2].map(|()| Case::new(seed).graph.plan().unwrap());
        assert_eq!((a.lanes(), a.waits(), a.memory()), (b.lanes(), b.waits(), b.memory()));
        assert!(
            a.memory().lower_bound <= a.memory().arena
                && a.memory().arena <= a.memory().without_reuse
        );
        assert!(a.lanes().len() <= 8 && a.critical_path() <= a.makespan());
    }
    Ok(())
}

fn copies_get_lanes_of_their_own_from_three() -> Outcome {
    let mut graph = Graph::new();
    for _ in 0..4 {
        let (x, y) = (graph.input::<f32>("x", 1 << 20), graph.output::<f32>("y", 1 << 20));
        graph.add(ops::add(x, x, y))?;
    }
    let plan = graph.plan_with(lanes(3))?;
    let names = plan
        .lanes()
        .into_iter()
        .map(|lane| lane.into_iter().map(|op| graph.dag()[op].name()).collect::<Vec<_>>());
    assert_eq!(names.collect::<Vec<_>>(), [["add"; 4], ["upload x"; 4], ["download y"; 4]]);
    let is_an_edge = |wait: &&(_, _)| graph.dag().contains_edge(wait.0, wait.1);
    assert_eq!(plan.waits().iter().filter(is_an_edge).count(), 8);
    assert!(plan.makespan() < graph.plan_with(lanes(1))?.makespan().mul_f64(0.7));
    Ok(())
}

fn downloads_overlap_compute_when_chunks_have_several_kernels() -> Outcome {
    const CHUNKS: usize = 24;
    let (us, stages) = (Duration::from_micros, 3);
    for (compute_lanes, is_by_stage) in [(1, false), (1, true), (2, false), (6, true)] {
        let mut graph = Graph::new();
        let chunks = Vec::from_iter(
            (0..CHUNKS)
                .map(|_| (graph.input::<f32>("x", 1 << 20), graph.output::<f32>("y", 1 << 20))),
        );
        let mut work = Vec::from_iter((0..CHUNKS * stages).map(|at| (at / stages, at % stages)));
        if is_by_stage {
            work.sort_by_key(|&(_, stage)| stage);
        }
        for (chunk, stage) in work {
            let (x, y) = chunks[chunk];
            graph.add(match stage + 1 < stages {
                true => ops::scale(x, 2.0).cost(us(150 * compute_lanes)),
                false => ops::add(x, x, y).cost(us(10 * compute_lanes)),
            })?;
        }
        // A copy takes less than 100 µs, so only those of the first and the last round can show.
        let plan = graph.plan_with(lanes(2 + compute_lanes as usize))?;
        let bound = us(310 * CHUNKS as u64 + 2 * 100 * compute_lanes);
        assert!(plan.makespan() < bound, "{:?} on {compute_lanes} lanes", plan.makespan());
    }
    Ok(())
}

fn the_critical_path_goes_first() -> Outcome {
    let (mut dag, us) = (overlane::Dag::new(), Duration::from_micros);
    let nodes = [10, 10, 10, 10, 30].map(|cost| dag.add_node(Op::barrier().cost(us(cost))));
    dag.add_edge(nodes[3], nodes[4], ());
    let plan = Graph::from_dag(overlane::Buffers::new(), dag)?.plan_with(lanes(2))?;
    assert_eq!((plan.makespan(), plan.critical_path(), plan.waits()), (us(40), us(40), vec![]));
    Ok(())
}

fn the_longest_costs_can_be_planned() -> Outcome {
    let mut graph = Graph::new();
    let (x, y) = (graph.slot::<f32>("x", 1 << 20), graph.output::<f32>("y", 8));
    for _ in 0..2 {
        graph.add(ops::scale(x, 2.0).cost(Duration::MAX))?;
        graph.copy(x.first(8), y)?;
        (0..4).try_for_each(|_| graph.add(ops::add(y, y, x.first(8))).map(drop))?;
    }
    for options in [lanes(1), lanes(8), lanes(8).devices(2), lanes(8).resident(Resident::Always)] {
        assert_eq!(graph.plan_with(options)?.makespan(), Duration::MAX);
    }
    Ok(())
}

fn chains(count: usize, length: usize) -> overlane::Result<Graph> {
    let mut graph = Graph::new();
    for _ in 0..count {
        let mut last = graph.buffer::<u8>("link", 1024);
        graph.add(ops::fill(last, 1))?;
        for _ in 0..length {
            let next = graph.buffer("link", 1024);
            graph.copy(std::mem::replace(&mut last, next), next)?;
        }
    }
    Ok(graph)
}

fn a_chain_needs_two_buffers_however_long() -> Outcome {
    let memory = chains(1, 500)?.plan_with(lanes(8).in_flight(3))?.memory().clone();
    assert_eq!(
        [memory.arena, memory.device, memory.without_reuse].map(|bytes| bytes.get()),
        [2048, 6144, 501 * 1024]
    );
    Ok(())
}

fn graphs_with_too_many_conflicts_to_list_still_reuse_memory() -> Outcome {
    let plan = chains(8, 1500)?.plan_with(lanes(8))?;
    assert_eq!((plan.memory().arena.get(), plan.waits().len()), (8 * 2048, 0));
    Ok(())
}

fn options_out_of_range_are_refused() -> Outcome {
    for options in [lanes(0), lanes(65), lanes(1).in_flight(0), lanes(1).in_flight(usize::MAX)] {
        assert_error!(Graph::new().plan_with(options), ErrorKind::Invalid { .. });
    }
    Ok(())
}
