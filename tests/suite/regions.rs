//! How the planner finds regions of block tasks, and lays them on blocks.

use std::time::Duration;

use overlane::petgraph::graph::NodeIndex;
use overlane::testing::{with_one_offset, without_each_wait};
use overlane::{BlockTask, Bytes, ErrorKind, Graph, Grid, Op, PlanOptions, Resident, View, ops};

use crate::harness::{Outcome, Suite};
use crate::kernels;
use crate::layers::Layers;

pub fn register(suite: &mut Suite) {
    tests!(suite.plain:
        wide_graphs_are_resident_unless_an_option_says_no,
        small_graphs_large_ops_and_loop_bodies_stay_kernels,
        a_long_op_runs_beside_a_region,
        a_path_through_another_op_parts_two_regions,
        only_tasks_that_fit_one_kernel_share_a_region,
        a_region_is_cut_where_a_launch_is_full,
        a_region_reuses_the_arena_and_needs_every_wait,
        a_budget_counts_the_lists,
        senseless_options_and_blocks_are_refused,
    );
}

pub fn always() -> PlanOptions {
    PlanOptions::new().resident(Resident::Always).check(true)
}

fn increment(graph: &mut Graph, task: &BlockTask, x: View<u32>) -> overlane::Result<NodeIndex> {
    // SAFETY: it touches one element.
    unsafe { graph.task(task, (x.update(), 0u32)) }
}

/// `steps` increments of each of `width` counters.
fn counters(graph: &mut Graph, width: usize, steps: usize) -> overlane::Result<View<u32>> {
    let (all, task) = (graph.slot::<u32>("counters", width), kernels::slow_task());
    for at in (0..width).cycle().take(width * steps) {
        increment(graph, &task, all.range(at..=at))?;
    }
    Ok(*all)
}

fn sizes(graph: &Graph, options: PlanOptions) -> overlane::Result<Vec<usize>> {
    Ok(graph.plan_with(options.check(true))?.regions().iter().map(Vec::len).collect())
}

fn wide_graphs_are_resident_unless_an_option_says_no() -> Outcome {
    let mut graph = Graph::new();
    counters(&mut graph, 100, 10)?;
    let plan = graph.plan()?;
    assert_eq!((plan.regions().len(), plan.lanes().len(), plan.waits().len()), (1, 100, 0));
    assert!(plan.critical_path() <= plan.makespan());
    assert_eq!(graph.plan_with(PlanOptions::new().blocks(30))?.lanes().len(), 30);
    assert_eq!(sizes(&graph, PlanOptions::new().resident(Resident::Never))?, [0; 0]);
    assert_eq!(sizes(&graph, PlanOptions::new().lanes(1))?, [0; 0]);
    assert_eq!(sizes(&graph, always().lanes(1))?, [1000]);
    Ok(())
}

fn small_graphs_large_ops_and_loop_bodies_stay_kernels() -> Outcome {
    let mut few = Graph::new();
    counters(&mut few, 1, 3)?;
    assert_eq!((sizes(&few, PlanOptions::new())?, sizes(&few, always())?), (vec![], vec![3]));

    let scaled = |len| {
        let mut graph = Graph::new();
        let x = graph.slot::<f32>("x", len);
        graph.add(ops::scale(x, 2.0))?;
        graph.repeat("loop", 3, |body| body.add(ops::scale(x, 2.0)))?;
        sizes(&graph, always())
    };
    assert_eq!((scaled(4096)?, scaled(4097)?), (vec![1], vec![]));
    Ok(())
}

fn a_long_op_runs_beside_a_region() -> Outcome {
    let mut graph = Graph::new();
    let (large, sum) = (graph.input::<u32>("large", 1 << 24), graph.output::<u32>("sum", 1));
    let wide = counters(&mut graph, 64, 500)?;
    // These would join the region, were it not for the wait.
    graph.add(ops::dot(large.first(64), wide, sum))?;
    let profile = graph.plan_with(always())?.profile();
    let upload = profile.ops().find(|op| op.name() == "upload large").unwrap();
    let tasks = || profile.ops().filter(|op| op.name() == "slow_increment");
    assert!(tasks().all(|task| task.block().is_some() && task.end() < upload.end()));
    assert_eq!((tasks().count(), upload.start(), upload.block()), (32_000, Duration::ZERO, None));
    Ok(())
}

fn a_path_through_another_op_parts_two_regions() -> Outcome {
    let (mut graph, task) = (Graph::new(), kernels::slow_task());
    let x = graph.slot::<u32>("x", 1);
    for between in [true, false, true, false] {
        increment(&mut graph, &task, *x)?;
        if between {
            // SAFETY: it touches one element.
            unsafe {
                graph.launch(&kernels::slow_increment(), Grid::new(1, 1), (x.update(), 0u32))
            }?;
        }
    }
    graph.add(Op::barrier())?;
    let last = increment(&mut graph, &task, *x)?;
    let gate = graph.add(Op::gate())?;
    graph.order(last, gate)?;
    increment(&mut graph, &task, *x)?;
    assert_eq!(sizes(&graph, always())?, [1, 2, 3, 1]);
    Ok(())
}

fn only_tasks_that_fit_one_kernel_share_a_region() -> Outcome {
    let task = kernels::slow_task;
    let other = |source: &'static str| BlockTask::cuda("other", source);
    for (second, expected) in [
        (other("__device__ void other(unsigned*, unsigned) {}"), &[3][..]),
        (task().option("-DSOMETHING=1").shared_memory(64), &[3]),
        (task().threads(64), &[1, 2]),
        (other("#include <cuda_fp16.h>"), &[1, 2]),
        (task().option("--use_fast_math"), &[1, 1, 1]),
    ] {
        let mut graph = Graph::new();
        let x = *graph.slot::<u32>("x", 1);
        increment(&mut graph, &task(), x)?;
        increment(&mut graph, &second, x)?;
        graph.add(ops::shift(x, 1))?;
        assert_eq!(sizes(&graph, always())?, expected);
    }
    Ok(())
}

fn a_region_is_cut_where_a_launch_is_full() -> Outcome {
    let mut graph = Graph::new();
    (0..3000).try_for_each(|_| counters(&mut graph, 1, 1).map(drop))?;
    assert_eq!(sizes(&graph, always())?, [2046, 954]);
    Ok(())
}

fn a_region_reuses_the_arena_and_needs_every_wait() -> Outcome {
    let mut reusing = 0;
    for seed in 0..20 {
        let plan = Layers::new(seed, 12).graph.plan_with(always())?;
        assert_eq!(plan.regions().len(), 1, "seed {seed}");
        reusing += usize::from(plan.memory().saved().get() > 0);
        assert!(without_each_wait(&plan).all(|mutant| mutant.check().is_err()), "seed {seed}");
        assert_error!(with_one_offset(&plan).check(), ErrorKind::Unsound { .. });
    }
    assert!(reusing >= 15, "{reusing}");
    Ok(())
}

fn a_budget_counts_the_lists() -> Outcome {
    let mut graph = Graph::new();
    counters(&mut graph, 100, 10)?;
    let memory = graph.plan_with(PlanOptions::new().in_flight(2))?.memory().clone();
    assert!(memory.task_lists.get() > 1000 * 24);
    assert_eq!((memory.arena, memory.device.get()), (memory.task_lists, 2 * memory.arena.get()));
    let less = Bytes::new(memory.arena.get() - 1);
    assert_eq!(sizes(&graph, PlanOptions::new().budget(memory.arena))?, [1000]);
    assert_eq!(sizes(&graph, PlanOptions::new().budget(less))?, [0; 0]);
    assert_error!(
        sizes(&graph, always().budget(less)),
        ErrorKind::Invalid { .. },
        &memory.arena.get().to_string()
    );
    Ok(())
}

fn senseless_options_and_blocks_are_refused() -> Outcome {
    let mut graph = Graph::new();
    let x = *graph.slot::<u32>("x", 1);
    for threads in [0, 1, 48, 2048, usize::MAX] {
        let refused = increment(&mut graph, &kernels::slow_task().threads(threads), x);
        assert_error!(refused, ErrorKind::Invalid { .. }, "slow_increment", "multiple of 32");
    }
    assert_error!(graph.plan_with(always().blocks(0)), ErrorKind::Invalid { .. }, "`blocks`");
    assert_error!(
        graph.plan_with(always().stall_limit(Duration::MAX)),
        ErrorKind::Invalid { .. },
        "`stall_limit`"
    );
    Ok(())
}
