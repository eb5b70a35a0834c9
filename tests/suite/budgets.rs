//! A plan's budget: it is kept, at the least cost, and changes no result.

use std::time::Duration;

use overlane::testing::{fetching_stale_bytes, without_each_wait};
use overlane::{Buffer, ErrorKind, Executor, Graph, Op, Plan, PlanOptions, RawCall, Result, ops};

use crate::harness::{Outcome, Suite, load_plan};
use crate::random::Case;
use crate::shapes;

const MIB: u64 = 1 << 20;
const LEN: usize = MIB as usize / 4;

pub fn register(suite: &mut Suite) {
    tests!(suite.plain:
        a_budget_below_one_op_is_refused_with_the_least_that_works,
        a_budget_that_is_not_reached_changes_nothing,
        reordering_comes_before_waits_and_spills,
        waits_come_before_spills_and_keep_what_overlap_fits,
        what_is_needed_last_is_evicted_and_only_what_changed_is_written_back,
        an_unchanged_input_is_fetched_from_its_frame,
        fetches_hide_behind_compute,
        a_stencil_out_of_core_is_taken_in_bands,
        a_few_small_reads_fetch_only_their_parts,
        the_checker_lets_a_buffer_be_spilled_before_it_is_written,
        the_report_names_what_is_live_at_the_peak_and_the_workspaces,
        the_checker_refuses_a_budgeted_plan_with_a_wait_missing_or_a_stale_fetch,
    );
    tests!(suite.everywhere:
        random_graphs_give_the_same_bytes_under_every_budget,
        a_stencil_in_bands_and_parts_gives_the_plain_result,
        a_checkpoint_yields_a_small_part_of_a_spilled_buffer,
        a_checkpoint_yields_a_buffer_that_was_spilled_and_is_not_held_by_a_later_gate,
    );
}

fn within(graph: &Graph, budget: u64) -> Result<Plan> {
    graph.plan_with(PlanOptions::new().budget(budget).check(true))
}

fn least(graph: &Graph, options: PlanOptions) -> u64 {
    match graph.plan_with(options.budget(0)).unwrap_err().kind() {
        ErrorKind::Budget { least, .. } => least.get(),
        other => panic!("the wrong kind: {other}"),
    }
}

fn moved(plan: &Plan) -> [u64; 2] {
    let budget = plan.memory().budget.as_ref().unwrap();
    [budget.spilled.get() / MIB, budget.fetched.get() / MIB]
}

/// Adds ops in a chain, so that their order is fixed.
fn in_turn(graph: &mut Graph, ops: impl IntoIterator<Item = Op>) -> Outcome {
    let nodes = ops.into_iter().map(|op| graph.add(op)).collect::<Result<Vec<_>>>()?;
    Ok(nodes.windows(2).try_for_each(|pair| graph.order(pair[0], pair[1]))?)
}

fn reading(buffer: Buffer<f32>, micros: u64) -> Op {
    // SAFETY: the call enqueues nothing.
    unsafe { Op::raw(RawCall::new(|_| ()), [buffer.read()]) }.cost(Duration::from_micros(micros))
}

fn a_budget_below_one_op_is_refused_with_the_least_that_works() -> Outcome {
    let mut graph = Graph::new();
    let [a, b] = ["a", "b"].map(|name| graph.input::<f32>(name, 1000));
    let sum = graph.output::<f32>("sum", 1000);
    graph.add(ops::add(a, b, sum).named("the add"))?;
    assert_error!(
        within(&graph, 12_287),
        ErrorKind::Budget { .. },
        "`the add`",
        "`a`",
        "`sum`",
        "12288 bytes"
    );
    assert_eq!(within(&graph, 12_288)?.memory().device.get(), 12_288);
    assert_eq!(least(&graph, PlanOptions::new().in_flight(3)), 3 * 12_288);
    assert_eq!(within(&Graph::new(), 0)?.memory().device.get(), 0);
    Ok(())
}

fn a_budget_that_is_not_reached_changes_nothing() -> Outcome {
    for graph in (0..10).map(|seed| Case::new(seed).graph) {
        let options = PlanOptions::new().effort(Duration::ZERO);
        let free = graph.plan_with(options.clone())?;
        let bound = graph.plan_with(options.budget(free.memory().device))?;
        assert_eq!(
            (free.lanes(), free.waits(), free.placements()),
            (bound.lanes(), bound.waits(), bound.placements())
        );
        assert!(bound.memory().to_string().contains("at no cost"));
    }
    Ok(())
}

/// Eight fills of 1 MiB, and after them all, a reader of 100 µs for each.
fn wide() -> Result<Graph> {
    let mut graph = Graph::new();
    let buffers = [(); 8].map(|()| graph.buffer::<f32>("wide", LEN));
    buffers
        .iter()
        .try_for_each(|&buffer| graph.add(ops::fill(buffer, 1.0).cost(Duration::ZERO)).map(drop))?;
    buffers.iter().try_for_each(|&buffer| graph.add(reading(buffer, 100)).map(drop))?;
    Ok(graph)
}

fn reordering_comes_before_waits_and_spills() -> Outcome {
    assert_eq!(wide()?.plan_with(PlanOptions::new().lanes(1))?.memory().arena.get(), MIB);
    let plan = wide()?.plan_with(PlanOptions::new().lanes(2).budget(2 * MIB).check(true))?;
    assert_eq!((plan.waits().len(), moved(&plan), plan.makespan().as_micros()), (0, [0, 0], 400));
    Ok(())
}

fn waits_come_before_spills_and_keep_what_overlap_fits() -> Outcome {
    for (buffers, micros) in [(8, 100), (4, 200), (3, 300), (2, 400), (1, 800)] {
        let plan = within(&wide()?, buffers * MIB)?;
        assert_eq!((plan.memory().device.get(), moved(&plan)), (buffers * MIB, [0, 0]));
        assert_eq!(plan.makespan().as_micros(), micros);
        assert_eq!(plan.memory().budget.as_ref().unwrap().delay.as_micros(), micros - 100);
    }
    Ok(())
}

fn what_is_needed_last_is_evicted_and_only_what_changed_is_written_back() -> Outcome {
    let mut graph = Graph::new();
    let [a, b, c] = ["a", "b", "c"].map(|name| graph.buffer::<f32>(name, LEN));
    let fills = [a, b, c].map(|buffer| ops::fill(buffer, 1.0));
    in_turn(
        &mut graph,
        fills.into_iter().chain([a, c, b, a, c, b].map(|buffer| reading(buffer, 1))),
    )?;
    let plan = graph.plan_with(PlanOptions::new().lanes(1).budget(2 * MIB).check(true))?;
    let copies: Vec<_> = plan.dag().node_weights().skip(9).map(|op| op.name()).collect();
    // `c` is needed after `a`, and by the time it is needed again `a` is dead.
    assert_eq!(copies, ["spill b #1", "spill c #2", "fetch b #3", "fetch c #4"]);
    assert_eq!((moved(&plan), plan.memory().spill.get()), ([2, 2], 2 * MIB));

    // Round and round: each is written back once, however often it is evicted.
    in_turn(&mut graph, [a, b, c].repeat(10).into_iter().map(|buffer| reading(buffer, 1)))?;
    graph.order(8.into(), 9.into())?;
    let plan = graph.plan_with(PlanOptions::new().lanes(1).budget(MIB).check(true))?;
    assert_eq!(moved(&plan), [3, 36]);
    Ok(())
}

/// Two passes over sixteen inputs of 1 MiB.
fn two_passes(micros: u64) -> std::result::Result<Graph, overlane::BoxError> {
    let mut graph = Graph::new();
    let inputs = [(); 16].map(|()| graph.input::<f32>("x", LEN));
    in_turn(&mut graph, inputs.repeat(2).into_iter().map(|input| reading(input, micros)))?;
    Ok(graph)
}

fn an_unchanged_input_is_fetched_from_its_frame() -> Outcome {
    let plan = two_passes(1)?.plan_with(PlanOptions::new().lanes(1).budget(4 * MIB).check(true))?;
    assert_eq!((moved(&plan), plan.memory().spill.get()), ([0, 12], 0));
    Ok(())
}

fn fetches_hide_behind_compute() -> Outcome {
    let plan = within(&two_passes(100)?, 4 * MIB)?;
    assert!(moved(&plan)[1] >= 12, "{}", plan.memory());
    assert_eq!(plan.memory().budget.as_ref().unwrap().delay.as_micros(), 0);
    Ok(())
}

fn the_report_names_what_is_live_at_the_peak_and_the_workspaces() -> Outcome {
    let mut graph = Graph::named("report");
    let (small, large) = (graph.input::<u8>("small", 100), graph.buffer::<u8>("large", 4096));
    let call = RawCall::new(|_| ()).workspace(1000);
    // SAFETY: the call enqueues nothing.
    let op = unsafe { Op::raw(call, (small.read(), large.write())) };
    graph.add(op.named("library call"))?;
    let after = graph.output::<u8>("after", 1024);
    graph.copy(large.first(1024), after)?;
    let memory = graph.plan()?.memory().clone();
    let live: Vec<_> =
        memory.live_at_peak.iter().map(|live| (&live.name[..], live.bytes.get())).collect();
    assert_eq!(live, [("large", 4096), ("workspace", 1024), ("small", 256)]);
    assert_eq!(memory.peak_op.as_deref(), Some("library call"));
    let figures =
        [memory.arena, memory.lower_bound, memory.saved(), memory.workspace, memory.frame];
    assert_eq!(figures.map(|bytes| bytes.get()), [5376, 5376, 1024, 1024, 1280]);
    Ok(())
}

fn the_checker_refuses_a_budgeted_plan_with_a_wait_missing_or_a_stale_fetch() -> Outcome {
    let mut counts = [0; 2];
    for graph in (0..24).map(|seed| Case::new(seed).graph) {
        let plan = within(&graph, least(&graph, PlanOptions::new()) * 5 / 4)?;
        for mutant in without_each_wait(&plan) {
            assert_error!(mutant.check(), ErrorKind::Unsound { .. });
            counts[0] += 1;
        }
        for mutant in fetching_stale_bytes(&plan) {
            assert_error!(mutant.check(), ErrorKind::Unsound { .. });
            counts[1] += 1;
        }
    }
    assert!(counts[0] > 500 && counts[1] > 20, "too few mutants: {counts:?}");
    Ok(())
}

async fn random_graphs_give_the_same_bytes_under_every_budget(gpu: Executor) -> Outcome {
    let mut spilling = 0;
    for seed in 0..24 {
        let (case, options) =
            (Case::new(seed), PlanOptions::new().lanes([8, 3, 1, 2][seed as usize / 2 % 4]));
        let options = options.in_flight(1 + seed as usize % 3 / 2).check(true);
        let (least, most) = (
            least(&case.graph, options.clone()),
            case.graph.plan_with(options.clone())?.memory().device.get(),
        );
        for budget in [least, least + (most - least) / 3, least + (most - least) * 3 / 4] {
            let plan = case.graph.plan_with(options.clone().budget(budget))?;
            assert!(plan.memory().device.get() <= budget, "seed {seed}: {}", plan.memory());
            spilling += usize::from(plan.memory().spill.get() > 0);
            let program = load_plan(&gpu, plan).await?;
            for turn in 0..3 {
                let ([inputs, expected], mut frame) = (case.sample(turn), program.frame().await?);
                case.inputs
                    .iter()
                    .zip(&inputs)
                    .for_each(|(&input, data)| frame[input].copy_from_slice(data));
                let frame = program.run(frame).await?;
                let outputs: Vec<_> = case.outputs.iter().map(|&output| &frame[output]).collect();
                assert!(outputs == expected, "seed {seed}, budget {budget}, turn {turn}");
            }
        }
    }
    assert!(spilling >= 24, "only {spilling} plans spilled");
    Ok(())
}

async fn a_checkpoint_yields_a_buffer_that_was_spilled_and_is_not_held_by_a_later_gate(
    gpu: Executor,
) -> Outcome {
    let mut graph = Graph::new();
    let len = graph.length("len", 64);
    let (a, b) = (graph.buffer::<u32>("a", len), graph.output::<u32>("b", 64));
    in_turn(&mut graph, [ops::fill(a, 7), ops::fill(b, 1)])?;
    let (checkpoint, gate) = (graph.add(Op::checkpoint([a.read()]))?, graph.add(Op::gate())?);
    graph.add(ops::shift(b, 2))?;
    let plan = within(&graph, 256)?;
    assert!(plan.memory().spill.get() > 0);
    let program = load_plan(&gpu, plan).await?;
    let mut frame = program.frame().await?;
    frame.set_len(len, 3)?;
    let mut run = program.run(frame);
    let gate = run.gate(gate)?;
    assert_eq!(run.checkpoint(checkpoint).await?.get(a)?, [7; 3]);
    gate.open();
    assert_eq!(run.await?[b], [3; 64]);
    Ok(())
}

fn the_checker_lets_a_buffer_be_spilled_before_it_is_written() -> Outcome {
    let mut graph = Graph::new();
    let [a, b] = ["a", "b"].map(|name| graph.buffer::<f32>(name, LEN));
    let empty = ops::fill(a.range(0..0), 1.0);
    in_turn(&mut graph, [empty, ops::fill(b, 1.0), ops::fill(a.range(1..), 1.0), reading(b, 1)])?;
    assert_eq!(moved(&within(&graph, MIB)?), [2, 2]);
    Ok(())
}

fn a_stencil_out_of_core_is_taken_in_bands() -> Outcome {
    // Step by step, this moves 60 GiB each way, and in bands of four steps 12.
    let plan = within(&shapes::stencil(32_768, 64, 16)?, 1 << 30)?;
    assert!(moved(&plan).iter().all(|&mib| mib <= 12 << 10), "{:?} MiB", moved(&plan));
    Ok(())
}

fn a_few_small_reads_fetch_only_their_parts() -> Outcome {
    let fetched = |reads: usize| -> std::result::Result<u64, overlane::BoxError> {
        let mut graph = Graph::new();
        let [a, b] = ["a", "b"].map(|name| graph.buffer::<f32>(name, LEN));
        let row = |at: usize| shapes::touching([a.range(1024 * at..).first(1024).read()]);
        in_turn(
            &mut graph,
            [ops::fill(a, 1.0), ops::fill(b, 1.0)].into_iter().chain((0..reads).map(row)),
        )?;
        Ok(within(&graph, MIB)?.memory().budget.as_ref().ok_or("no report")?.fetched.get())
    };
    assert_eq!([fetched(1)?, fetched(3)?], [4096, 3 * 4096]);
    assert_eq!(fetched(200)?, 6 * 4096 + MIB, "many parts cost more than the whole");
    Ok(())
}

async fn a_stencil_in_bands_and_parts_gives_the_plain_result(gpu: Executor) -> Outcome {
    // A row is no multiple of 256 bytes, so parts start before the rows that they are for.
    let (row, len, strips, steps) = (100, 5000, 24, 8);
    let mut graph = Graph::new();
    let inputs = Vec::from_iter((0..strips).map(|_| graph.input::<u32>("first", len)));
    let mut old = inputs.clone();
    for step in 1..=steps {
        let declare = if step == steps { Graph::output::<u32> } else { Graph::buffer::<u32> };
        let new = Vec::from_iter((0..strips).map(|_| declare(&mut graph, "strip", len)));
        for at in 0..strips {
            let (above, own, to) = (old[(at + strips - 1) % strips], old[at], new[at]);
            graph.add(ops::add(above.range(len - row..), own.first(row), to.first(row)))?;
            graph.add(ops::add(own.first(len - row), own.range(row..), to.range(row..)))?;
        }
        old = new;
    }
    let plan = graph.plan_with(PlanOptions::new().budget(10 * 4 * len as u64).check(true))?;
    assert!(plan.dag().node_weights().any(|op| op.name().starts_with("fetch part of")));
    let first = Vec::from_iter((0..(strips * len) as u32).map(|at| at % 1009 * (at % 997)));
    let step = |grid: Vec<u32>, _| {
        Vec::from_iter(
            (0..grid.len()).map(|at| grid[at] + grid[(at + grid.len() - row) % grid.len()]),
        )
    };
    let expected = (0..steps).fold(first.clone(), step);
    let program = load_plan(&gpu, plan).await?;
    for _ in 0..3 {
        let mut frame = program.frame().await?;
        inputs
            .iter()
            .zip(first.chunks(len))
            .for_each(|(&it, data)| frame[it].copy_from_slice(data));
        let frame = program.run_with(frame, overlane::RunOptions::new().profile(true)).await?;
        assert!(old.iter().flat_map(|&strip| &frame[strip]).eq(&expected));
        assert_eq!(graph.learn(&frame.profile().await?)?, graph.dag().node_count());
    }
    Ok(())
}

async fn a_checkpoint_yields_a_small_part_of_a_spilled_buffer(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let [a, b] = ["a", "b"].map(|name| graph.buffer::<u32>(name, LEN));
    let part = a.range(1000..1004);
    in_turn(&mut graph, [ops::fill(a, 7), ops::fill(part, 8), ops::fill(b, 1)])?;
    let checkpoint = graph.add(Op::checkpoint([part.read()]))?;
    let program = load_plan(&gpu, within(&graph, MIB)?).await?;
    let mut run = program.run(program.frame().await?);
    assert_eq!(run.checkpoint(checkpoint).await?.get(part)?, [8; 4]);
    run.await?;
    Ok(())
}
