//! Loops end after their present turn when they should, and say how many turns they made.

use std::time::{Duration, Instant};

use overlane::ops::linalg::{self, Matrix};
use overlane::petgraph::graph::NodeIndex;
use overlane::{
    Bindings, ErrorKind, Executor, Graph, Grid, Kernel, Links, Op, PlanOptions, Program, View, ops,
};

use crate::harness::{Outcome, Suite, load, load_plan};
use crate::measuring::slow;

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        cancel_ends_a_loop_after_a_whole_turn,
        a_failure_in_a_body_ends_its_loop_in_that_turn,
        a_failure_or_a_dropped_gate_elsewhere_ends_a_loop,
        dropping_a_run_ends_only_loops_that_nobody_can_see,
        loops_nest_up_to_the_limit,
    );
    tests!(suite.plain: a_node_of_a_body_names_no_op_outside_it);
    tests!(suite.exclusively_on_cuda:
        small_loops_of_many_programs_run_at_once,
        small_loops_run_beside_a_kernel_that_floods_pinned_memory,
    );
}

const A_WHILE: Duration = Duration::from_millis(50);

async fn in_both_modes(gpu: &Executor, graph: &Graph) -> overlane::Result<[Program; 2]> {
    let plan = |replay| graph.plan_with(PlanOptions::new().replay(replay).check(true));
    Ok([load_plan(gpu, plan(true)?).await?, load_plan(gpu, plan(false)?).await?])
}

/// A loop that never ends by itself, and adds 1 to `x` in each turn.
fn endless(graph: &mut Graph, x: View<u32>, has_flag: bool) -> overlane::Result<NodeIndex> {
    let flag = graph.buffer::<u32>("flag", 1);
    graph.add(ops::fill(flag, 1))?;
    match has_flag {
        true => graph.repeat_while("endless", flag, u64::MAX, |body| body.add(slow(x, 100))),
        false => graph.repeat("endless", u64::MAX, |body| body.add(slow(x, 100))),
    }
}

async fn cancel_ends_a_loop_after_a_whole_turn(gpu: Executor) -> Outcome {
    for (is_nested, has_flag) in [(false, false), (false, true), (true, true)] {
        let mut graph = Graph::new();
        let slot = graph.slot::<u32>("counts", 1);
        let node = match is_nested {
            true => graph.repeat("outer", u64::MAX, |body| endless(body, *slot, has_flag))?,
            false => endless(&mut graph, *slot, has_flag)?,
        };
        for program in in_both_modes(&gpu, &graph).await? {
            // The request does not outlast its run, so the second starts as the first did.
            for _ in 0..2 {
                let (counts, mut frame) =
                    (gpu.zeros::<u32>("counts", 1).await?, program.frame().await?);
                frame.bind(slot, &counts)?;
                let run = program.run(frame);
                tokio::time::sleep(A_WHILE).await;
                assert!(!run.is_finished());
                let failed = run.cancel().await.unwrap_err();
                assert!(matches!(failed.error().kind(), ErrorKind::Cancelled { .. }), "{failed}");
                let turns = failed.into_inner().unwrap().turns(node)?;
                let count = u64::from(counts.download_poisoned().await?[0]);
                assert!(if is_nested { turns <= 1 } else { turns == count }, "{turns}, {count}");
                assert!(count == 0 || !counts.poisoned().await?.is_empty());
            }
        }
    }
    Ok(())
}

async fn a_failure_in_a_body_ends_its_loop_in_that_turn(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (left, square) = (graph.input::<f32>("left", 1), graph.buffer::<f32>("square", 1));
    let node = graph.repeat("until it fails", u64::MAX, |body| {
        body.add(ops::shift(left, -1.0))?;
        body.copy(left, square)?;
        body.add(linalg::potrf(Matrix::column_major(square, 1, 1)))
    })?;
    for program in in_both_modes(&gpu, &graph).await? {
        for turns in [7, 1, 300] {
            let mut frame = program.frame().await?;
            frame[left][0] = turns as f32;
            let failed = program.run(frame).await.unwrap_err();
            assert!(
                matches!(failed.error().kind(), ErrorKind::NotPositiveDefinite { .. }),
                "{failed}"
            );
            let frame = failed.into_inner().unwrap();
            assert_eq!(frame.turns(node)?, turns);
            assert_error!(frame.turns(0.into()), ErrorKind::Invalid { .. }, "`upload left`");
        }
    }
    Ok(())
}

async fn a_failure_or_a_dropped_gate_elsewhere_ends_a_loop(gpu: Executor) -> Outcome {
    for has_gate in [false, true] {
        let mut graph = Graph::new();
        let x = graph.output::<u32>("x", 1);
        graph.add(ops::fill(x, 0))?;
        let looped = endless(&mut graph, *x, true)?;
        let fails_late = Op::host((), || {
            std::thread::sleep(A_WHILE);
            Err("it went wrong")
        });
        let node = graph.add(if has_gate { Op::gate() } else { fails_late })?;
        if has_gate {
            graph.order(looped, node)?;
        }
        for program in in_both_modes(&gpu, &graph).await? {
            let mut run = program.run(program.frame().await?);
            let gate = has_gate.then(|| run.gate(node)).transpose()?;
            tokio::time::sleep(A_WHILE).await;
            drop(gate);
            assert_error!(run.await, _, if has_gate { "dropped unopened" } else { "went wrong" });
        }
    }
    Ok(())
}

async fn dropping_a_run_ends_only_loops_that_nobody_can_see(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (x, slot) = (graph.output::<u32>("x", 1), graph.slot::<u32>("state", 1));
    let own = graph.buffer::<u32>("own", 1);
    graph.add(ops::fill(x, 0))?;
    graph.add(ops::fill(own, 0))?;
    endless(&mut graph, *x, true)?;
    graph.repeat("seen", 300, |body| body.add(slow(own, 100)))?;
    graph.add(ops::add(own, slot, slot))?;
    for replay in [true, false] {
        let state = gpu.zeros::<u32>("state", 1).await?;
        let plan = graph.plan_with(PlanOptions::new().replay(replay))?;
        let program = gpu.load_with(plan, Bindings::new().bind(slot, &state)).await?;
        // One is dropped on the device, and one while it is queued.
        let [first, second] =
            [program.frame().await?, program.frame().await?].map(|it| program.run(it));
        drop(second);
        assert!(tokio::time::timeout(A_WHILE, first).await.is_err());
        assert_eq!(state.download().await?, [600]);
    }

    let mut graph = Graph::new();
    let x = graph.buffer::<u32>("x", 1);
    graph.add(ops::fill(x, 0))?;
    graph.repeat("awaited", 300, |body| body.add(slow(x, 100)))?;
    let checkpoint = graph.add(Op::checkpoint([x.read()]))?;
    endless(&mut graph, *x, false)?;
    let program = load(&gpu, &graph, 1).await?;
    let snapshot = program.run(program.frame().await?).checkpoint(checkpoint);
    assert_eq!(snapshot.await?.get(x)?, [300]);
    Ok(gpu.shutdown().await?)
}

fn nest(graph: &mut Graph, x: View<u32>, levels: usize) -> overlane::Result<NodeIndex> {
    match levels {
        0 => graph.add(ops::shift(x, 1)),
        _ => graph.repeat("level", 1 + u64::from(levels == 1), |body| nest(body, x, levels - 1)),
    }
}

async fn loops_nest_up_to_the_limit(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let x = graph.output::<u32>("x", 1);
    graph.add(ops::fill(x, 0))?;
    assert_error!(nest(&mut graph, *x, 100_000), ErrorKind::Limit { most: 64, .. }, "nesting");
    nest(&mut graph, *x, 64)?;
    for program in in_both_modes(&gpu, &graph).await? {
        assert_eq!(program.run(program.frame().await?).await?[x], [2]);
    }
    let mut outer = Graph::new();
    let y = outer.output::<u32>("y", 1);
    let inlined = outer.repeat("one more", 1, |body| body.inline(&graph, Links::new().view(x, y)));
    assert_error!(inlined, ErrorKind::Limit { .. }, "`one more`");
    Ok(())
}

fn a_node_of_a_body_names_no_op_outside_it() -> Outcome {
    let (mut graph, mut inner) = (Graph::new(), Graph::new());
    inner.add(Op::barrier())?;
    let outer = [graph.add(Op::gate())?, graph.add(Op::checkpoint([]))?];
    let mut nodes = Vec::new();
    for _ in 0..2 {
        graph.repeat("loop", 1, |body| {
            let own = [
                body.add(Op::barrier())?,
                body.repeat("nested", 1, |_| Ok(()))?,
                body.inline(&inner, Links::new())?[0].unwrap(),
            ];
            body.order(own[0], own[1])?;
            body.order(own[1], own[2])?;
            for &foreign in outer.iter().chain(&nodes) {
                assert_error!(body.order(foreign, own[2]), ErrorKind::Foreign { .. });
            }
            nodes.extend(own);
            Ok(())
        })?;
    }
    let program = Executor::open(overlane::Device::Cpu)?.load(graph.plan()?).wait()?;
    let (mut run, frame) = (program.run(program.frame().wait()?), program.frame().wait()?);
    for node in nodes {
        assert_error!(graph.order(node, outer[1]), ErrorKind::Foreign { .. }, "body");
        assert_error!(run.gate(node), ErrorKind::Foreign { .. });
        assert_error!(run.checkpoint(node).wait(), ErrorKind::Foreign { .. });
        assert_error!(frame.turns(node), ErrorKind::Foreign { .. });
    }
    Ok(())
}

/// For each number of kernels, a program with a loop whose body has that many, which each add 1.
async fn counting_loops(
    gpu: &Executor,
    turns: u32,
    kernels: impl Iterator<Item = u32>,
) -> overlane::Result<Vec<impl Fn() -> overlane::Result<()> + Send + 'static>> {
    let mut runners = Vec::new();
    for kernels in kernels {
        let mut graph = Graph::new();
        let x = graph.output::<u32>("x", 64);
        graph.add(ops::fill(x, 0))?;
        let node = graph.repeat("loop", u64::from(turns), |body| {
            (0..kernels).try_for_each(|_| body.add(ops::shift(x, 1)).map(drop))
        })?;
        let program = load(gpu, &graph, 1).await?;
        runners.push(move || {
            let (mut frame, start) = (program.frame().wait()?, Instant::now());
            while start.elapsed() < Duration::from_secs(5) {
                frame = program.run(frame).wait()?;
                assert_eq!((frame[x][63], frame.turns(node)?), (turns * kernels, turns.into()));
            }
            Ok(())
        });
    }
    Ok(runners)
}

async fn small_loops_of_many_programs_run_at_once(gpu: Executor) -> Outcome {
    let runners = counting_loops(&gpu, 3, (0..4).cycle().take(12)).await?;
    let tasks = runners.into_iter().map(tokio::task::spawn_blocking);
    futures::future::try_join_all(tasks).await?.into_iter().try_for_each(|result| Ok(result?))
}

/// Such a kernel makes the end of every other kernel slow, which is when short turns fault most.
async fn small_loops_run_beside_a_kernel_that_floods_pinned_memory(gpu: Executor) -> Outcome {
    const ITEMS: usize = 1 << 20;
    let source = "__global__ void flood(uint4* to, int n) {
        for (int i = blockIdx.x * 256 + threadIdx.x; i < n; i += gridDim.x * 256) to[i] = {7, 7, 7, 7};
        __threadfence_system();
    }";
    let (flood, stream) = (Kernel::cuda("flood", source), gpu.stream()?);
    gpu.prepare(&flood).await?;
    let pinned = gpu.host_buffer::<u32>("flooded", 4 * ITEMS).await?;
    // SAFETY: the buffer keeps its size, and is read only after the last launch has ended.
    let address = unsafe { pinned.raw() }.addr() as u64;

    let runners = counting_loops(&gpu, 200, 0..7).await?;
    let tasks = Vec::from_iter(runners.into_iter().map(tokio::task::spawn_blocking));
    while !tasks.iter().all(|task| task.is_finished()) {
        // SAFETY: it writes the pinned buffer, which nothing else uses until the stream is idle.
        unsafe { stream.launch(&flood, Grid::new(16, 256), (address, ITEMS as i32)) }?;
        stream.idle().await?;
    }
    assert_eq!(pinned.as_slice()?.last(), Some(&7));
    futures::future::try_join_all(tasks).await?.into_iter().try_for_each(|result| Ok(result?))
}
