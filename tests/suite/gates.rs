//! A shut gate holds up work that does not follow it only for a while, and is then named.

use std::time::Duration;

use overlane::{ErrorKind, Executor, Graph, Links, Op, PlanOptions, ops};

use crate::harness::{Outcome, Suite, all_returned, load, load_plan};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        a_run_that_only_waits_at_its_gate_holds_no_arena,
        a_run_that_waits_for_the_arena_of_a_gated_one_names_the_gate,
        a_checkpoint_that_a_budget_has_put_behind_a_shut_gate_names_it,
    );
}

async fn a_run_that_only_waits_at_its_gate_holds_no_arena(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let gate = graph.add(Op::gate())?;
    let (x, y) = (graph.input::<u32>("x", 1), graph.output::<u32>("y", 1));
    graph.add(ops::add(x, x, y))?;
    let (program, mut runs) = (load(&gpu, &graph, 1).await?, Vec::new());
    for value in 0..5 {
        let mut frame = program.frame().await?;
        frame[x][0] = value;
        let mut run = program.run(frame);
        runs.push((run.gate(gate)?, run, value));
    }
    // The arena must stay for runs that have yet to ask for it.
    drop(program);
    for (gate, run, value) in runs.into_iter().rev() {
        gate.open();
        assert_eq!(run.await?[y], [2 * value]);
    }
    all_returned(&gpu).await;
    Ok(())
}

async fn a_run_that_waits_for_the_arena_of_a_gated_one_names_the_gate(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (x, y) = (graph.input::<u32>("x", 1), graph.output::<u32>("y", 1));
    let checkpoint = graph.add(Op::checkpoint([x.read()]))?;
    let gate = graph.add(Op::gate().named("approval"))?;
    graph.add(ops::add(x, x, y))?;
    let options = PlanOptions::new().stall_limit(Duration::from_millis(100));
    let program = load_plan(&gpu, graph.plan_with(options)?).await?;
    let mut frames = [program.frame().await?, program.frame().await?, program.frame().await?];
    frames.iter_mut().for_each(|frame| frame[x][0] = 4);
    let [mut holder, mut awaited, mut patient] = frames.map(|frame| program.run(frame));
    let shut = holder.gate(gate)?;
    awaited.gate(gate)?.open();
    patient.gate(gate)?.open();

    assert_error!(patient.checkpoint(checkpoint).await, ErrorKind::Gated { .. }, "`approval`");
    let failed = awaited.await.unwrap_err();
    assert!(
        failed.to_string().contains("`approval`") && failed.to_string().contains("`in_flight`")
    );
    assert_eq!(failed.into_inner().unwrap()[x], [4]);
    shut.open();
    assert_eq!((holder.await?[y][0], patient.await?[y][0]), (8, 8));
    Ok(())
}

async fn a_checkpoint_that_a_budget_has_put_behind_a_shut_gate_names_it(gpu: Executor) -> Outcome {
    let mut request = Graph::new();
    let gate = request.add(Op::gate())?;
    let (large, sum) = (request.buffer::<u32>("large", 10_000), request.buffer::<u32>("sum", 1));
    request.add(ops::fill(large, 1))?;
    request.add(ops::sum(large, sum))?;
    let checkpoint = request.add(Op::checkpoint([sum.read()]))?;
    let mut graph = Graph::new();
    let requests = [graph.inline(&request, Links::new())?, graph.inline(&request, Links::new())?];

    for (budget, order) in [(100_000u64, [1, 0]), (50_000, [0, 1]), (50_000, [1, 0])] {
        let program = load_plan(&gpu, graph.plan_with(PlanOptions::new().budget(budget))?).await?;
        let mut run = program.run(program.frame().await?);
        let stops = order.map(|nth: usize| {
            let [gate, checkpoint] =
                [gate, checkpoint].map(|op| requests[nth][op.index()].unwrap());
            (nth, run.gate(gate).unwrap(), run.checkpoint(checkpoint))
        });
        for (nth, gate, snapshot) in stops {
            gate.open();
            match (budget, order, nth) {
                (50_000, [1, 0], 1) => {
                    assert_error!(snapshot.await, ErrorKind::Gated { .. }, "budget")
                }
                _ => drop(snapshot.await?),
            }
        }
        run.await?;
    }
    Ok(())
}
