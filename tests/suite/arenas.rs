//! The default arena, what the report says of smaller ones, and the card that costs come from.

use std::time::Duration;

use overlane::devices::Card;
use overlane::testing::{saving_any_bytes, without_each_wait};
use overlane::{Bytes, ErrorKind, Executor, Graph, GraphFile, Op, Plan, PlanOptions, Result, ops};

use crate::harness::{Outcome, Suite, load_plan};
use crate::random::Case;
use crate::shapes::{self, touching};

const MIB: u64 = 1 << 20;

pub fn register(suite: &mut Suite) {
    tests!(suite.plain:
        side_readers_do_not_keep_a_chain_alive,
        short_ops_never_wait_for_one_that_is_only_just_ending,
        a_pipeline_takes_two_buffers_for_each_direction,
        no_budget_gives_an_equally_fast_plan_that_is_much_smaller,
        the_waits_that_save_memory_are_all_needed_and_cost_no_time,
        a_checkpoint_or_a_host_task_after_each_chunk_keeps_no_chunk_alive,
        the_bound_for_any_lanes_counts_what_must_be_live,
        each_trade_off_is_what_that_budget_gives,
        costs_follow_the_card,
    );
    tests!(suite.everywhere:
        saving_memory_puts_no_op_behind_a_gate,
        an_executor_describes_its_card,
        the_temporaries_of_a_body_share_bytes,
    );
}

fn checked() -> PlanOptions {
    PlanOptions::new().check(true)
}

/// The fastest plan, with no waits for the sake of memory.
fn unsearched(graph: &Graph) -> Result<Plan> {
    graph.plan_with(checked().effort(Duration::ZERO))
}

fn pipeline(options: PlanOptions) -> Result<Plan> {
    GraphFile::parse(include_bytes!("../../examples/pipeline.json"))?.plan(options)
}

fn side_readers_do_not_keep_a_chain_alive() -> Outcome {
    for side_cost in [Some(Duration::from_micros(5)), None] {
        let graph = shapes::layers(1000, side_cost)?;
        let plan = graph.plan_with(checked())?;
        assert_eq!(plan.memory().arena.get() / MIB, 128);
        assert_eq!(plan.memory().bound_for_any_lanes.get(), 128 * MIB);
        assert_eq!(plan.makespan(), unsearched(&graph)?.makespan());
    }
    Ok(())
}

fn short_ops_never_wait_for_one_that_is_only_just_ending() -> Outcome {
    // Each layer and its side reader take the same 5 µs, so two buffers would leave no slack.
    let mut graph = Graph::new();
    let mut x = graph.buffer::<u8>("x", 1 << 20);
    graph.add(touching([x.write()]))?;
    for _ in 0..50 {
        let y = graph.buffer::<u8>("y", 1 << 20);
        graph.add(touching([x.read(), y.write()]))?;
        graph.add(touching([x.read()]))?;
        x = y;
    }
    assert_eq!(graph.plan_with(checked())?.memory().arena.get(), 3 * MIB);
    Ok(())
}

fn a_pipeline_takes_two_buffers_for_each_direction() -> Outcome {
    let plan = pipeline(checked())?;
    assert_eq!((plan.memory().arena.get(), plan.makespan().as_micros()), (64 * MIB, 3480));
    assert_eq!(plan.memory().live_at_peak.len(), 4);
    Ok(())
}

fn a_checkpoint_or_a_host_task_after_each_chunk_keeps_no_chunk_alive() -> Outcome {
    for has_checkpoints in [true, false] {
        let mut graph = Graph::new();
        for _ in 0..64 {
            let (x, y) = (graph.input::<f32>("x", 1 << 20), graph.buffer::<f32>("y", 1 << 20));
            graph.add(ops::add(x, x, y))?;
            if has_checkpoints {
                graph.add(Op::checkpoint([y.read()]))?;
            } else {
                let result = graph.host::<f32>("result", 1 << 20);
                graph.copy(y, result)?;
                graph.add(Op::host([result.read()], |_: &[f32]| ()))?;
            }
        }
        let arena = graph.plan_with(checked())?.memory().arena;
        assert!(arena.get() <= 16 * 4 * MIB, "{arena} for 128 buffers of 4 MiB");
    }
    Ok(())
}

/// Each op makes a buffer of 1 MiB or more from two recent ones.
fn tangle(seed: u64) -> Result<Graph> {
    let (mut graph, mut random) = (Graph::new(), fastrand::Rng::with_seed(seed));
    let (window, sizes) = ([2, 4, 16][random.usize(..3)], [1, 3, 6][random.usize(..3)]);
    let mut buffers = vec![graph.input::<f32>("x", 1 << 18)];
    for _ in 0..random.usize(20..70) {
        let recent = &buffers[buffers.len().saturating_sub(window)..];
        let [a, b] = [(); 2].map(|()| recent[random.usize(..recent.len())]);
        let out = graph.buffer::<f32>("y", (1 << 18) << random.u8(..sizes));
        let (op, cost) = (touching([a.read(), b.read(), out.write()]), random.u64(50..2000));
        graph.add(if seed.is_multiple_of(2) {
            op.cost(Duration::from_micros(cost))
        } else {
            op
        })?;
        buffers.push(out);
    }
    Ok(graph)
}

fn no_budget_gives_an_equally_fast_plan_that_is_much_smaller() -> Outcome {
    for seed in 0..16 {
        let graph = tangle(seed)?;
        let (plan, fastest) = (graph.plan_with(checked())?, unsearched(&graph)?.makespan());
        assert!(plan.makespan() <= fastest.mul_f64(1.01), "seed {seed}");
        let budget = plan.memory().arena.get() * 4 / 5 - 1;
        if let Ok(smaller) = graph.plan_with(checked().budget(budget)) {
            let spills = smaller.memory().budget.as_ref().is_some_and(|it| it.fetched.get() > 0);
            assert!(spills || smaller.makespan() > plan.makespan(), "seed {seed}");
            assert!(spills || smaller.memory().arena >= plan.memory().bound_for_any_lanes);
        }
    }
    Ok(())
}

fn the_waits_that_save_memory_are_all_needed_and_cost_no_time() -> Outcome {
    let mut smaller = 0;
    for seed in 0..30 {
        let graph = Case::new(seed).graph;
        let (plain, lean) =
            (graph.plan_with(checked())?, graph.plan_with(saving_any_bytes(checked()))?);
        // The plan of a graph file has host tasks on lanes, so all its ops share one set of those.
        let shared = GraphFile::parse(graph.to_json()?.as_bytes())?.plan(checked())?.makespan();
        assert!(lean.makespan() <= plain.makespan().max(shared).mul_f64(1.0101), "seed {seed}");
        assert!(lean.memory().bound_for_any_lanes <= lean.memory().arena, "seed {seed}");
        smaller += usize::from(lean.memory().arena < plain.memory().arena);
        let refused = without_each_wait(&lean).filter(|mutant| mutant.check().is_err()).count();
        assert_eq!(refused, without_each_wait(&lean).count(), "seed {seed}");
    }
    assert!(smaller >= 10, "only {smaller} plans got smaller");
    Ok(())
}

fn the_bound_for_any_lanes_counts_what_must_be_live() -> Outcome {
    // `skip` passes over a chain, and `aside` could be made and used at any time.
    let mut graph = Graph::new();
    let [skip, a, b, aside] = [4, 1, 2, 5].map(|mib| graph.buffer::<u8>("buffer", mib << 20));
    let chain = [
        touching([skip.write()]),
        touching([skip.read(), a.write()]),
        touching([a.read(), b.write()]),
        touching([b.read(), skip.read()]),
    ];
    chain.into_iter().try_for_each(|op| graph.add(op).map(drop))?;
    graph.add(touching([aside.write()]))?;
    for lanes in [1, 8] {
        let plan = graph.plan_with(checked().lanes(lanes).in_flight(2))?;
        assert_eq!(plan.memory().bound_for_any_lanes.get(), 7 * MIB);
        assert_eq!(plan.memory().min_budget.get(), 2 * 6 * MIB);
    }
    Ok(())
}

fn each_trade_off_is_what_that_budget_gives() -> Outcome {
    let plan = pipeline(checked())?;
    let all = plan.memory().trade_offs();
    let rows = Vec::from_iter(all.iter().map(|it| (it.limit.get() / MIB, it.delay.as_micros())));
    assert_eq!(rows, [(48, 990), (32, 2310)]);
    assert!(
        plan.memory()
            .to_string()
            .contains("in a budget of 48.00 MiB, each run takes 990.0µs longer")
    );

    let graph = shapes::stencil(4096, 16, 6)?;
    for promised in graph.plan_with(checked().devices(2))?.memory().trade_offs() {
        let plan = graph.plan_with(checked().devices(2).budget(promised.limit))?;
        assert_eq!(plan.memory().budget.as_ref().map(|it| it.fetched), Some(promised.fetched));
    }
    let plan = graph.plan()?;
    assert!(plan.memory().trade_offs().last().is_some_and(|it| it.spilled.get() > 0));
    for promised in plan.memory().trade_offs() {
        let typed: Bytes = promised.limit.to_string().parse()?;
        assert_eq!(
            graph.plan_with(checked().budget(typed))?.memory().budget.as_ref(),
            Some(promised)
        );
    }
    assert_eq!(Graph::new().plan()?.memory().trade_offs(), []);
    Ok(())
}

fn costs_follow_the_card() -> Outcome {
    fn product<T: ops::Float>(card: Card) -> Result<Duration> {
        let mut graph = Graph::new();
        let [a, b, c] = ["a", "b", "c"].map(|name| {
            ops::linalg::Matrix::row_major(graph.slot::<T>(name, 1 << 26), 1 << 13, 1 << 13)
        });
        graph.add(ops::linalg::gemm(1.0, a, b, 0.0, c))?;
        Ok(graph.plan_with(checked().card(card))?.makespan())
    }
    let mut slow = Card::default();
    (slow.f64_flops, slow.link_bandwidth) = (slow.f64_flops / 50, slow.link_bandwidth / 4);
    let millis = |time: Result<Duration>| time.map(|it| it.as_millis());
    assert_eq!(
        [millis(product::<f64>(Card::default()))?, millis(product::<f64>(slow))?],
        [21, 1099]
    );
    assert_eq!(product::<f32>(slow)?, product::<f32>(Card::default())?);

    let mut graph = Graph::new();
    graph.input::<u8>("x", 45_000_000);
    let upload = |card| graph.plan_with(checked().card(card));
    assert_eq!(
        [upload(Card::default())?, upload(slow)?].map(|it| it.makespan().as_millis()),
        [1, 4]
    );
    slow.memory_bandwidth = 0;
    assert_error!(upload(slow), ErrorKind::Invalid { .. }, "`card`", "`memory_bandwidth`");
    Ok(())
}

async fn saving_memory_puts_no_op_behind_a_gate(gpu: Executor) -> Outcome {
    const LEN: usize = 1 << 18;
    // Two chains with side readers, each behind a gate of its own. The second gate opens first.
    let mut graph = Graph::new();
    let (mut gates, mut results) = (Vec::new(), Vec::new());
    let mut part = Graph::new();
    let (total, mut x) = (part.output::<u32>("total", 1), part.buffer::<u32>("x", LEN));
    let gate = part.add(Op::gate())?;
    part.add(ops::fill(x, 1))?;
    for _ in 0..8 {
        let (y, side) = (part.buffer::<u32>("y", LEN), part.buffer::<u32>("side", 1));
        part.add(ops::add(x, x, y).cost(Duration::from_micros(100)))?;
        part.add(ops::fill(side, 0))?;
        part.add(ops::axpy(1, x.first(1), side))?;
        x = y;
    }
    part.add(ops::sum(x, total))?;
    for _ in 0..2 {
        let sum = graph.buffer::<u32>("sum", 1);
        let nodes = graph.inline(&part, overlane::Links::new().view(total, sum))?;
        let mut tell = Graph::new();
        let told = tell.slot::<u32>("told", 1);
        let checkpoint = tell.add(Op::checkpoint([told.read()]))?;
        let more = graph.inline(&tell, overlane::Links::new().view(told, sum))?;
        gates.extend(nodes[gate.index()]);
        results.extend(more[checkpoint.index()].map(|node| (node, sum)));
    }
    let plan = graph.plan_with(checked())?;
    assert!(plan.memory().arena.get() < 7 * MIB, "{}", plan.memory());
    let program = load_plan(&gpu, plan).await?;
    let mut run = program.run(program.frame().await?);
    for (gate, (checkpoint, sum)) in gates.into_iter().zip(results).rev() {
        run.gate(gate)?.open();
        assert_eq!(run.checkpoint(checkpoint).await?.get::<u32>(sum)?[..], [(LEN as u32) << 8]);
    }
    run.await?;
    Ok(())
}

async fn an_executor_describes_its_card(gpu: Executor) -> Outcome {
    assert_eq!(gpu.device().card.is_some(), gpu.device().is_gpu());
    let card = gpu.device().card.unwrap_or_default();
    assert!((20e9..1e13).contains(&(card.memory_bandwidth as f64)), "{card:?}");
    assert!(card.f64_flops <= card.f32_flops && card.f32_flops / 2 < card.half_flops, "{card:?}");
    let graph = shapes::layers(4, None)?;
    let on_this_card = graph.plan_with(checked().card(card))?;
    assert_eq!(graph.plan_with(gpu.plan_options())?.makespan(), on_this_card.makespan());
    Ok(())
}

async fn the_temporaries_of_a_body_share_bytes(gpu: Executor) -> Outcome {
    const LEN: usize = 1 << 18;
    // Adds 16 to `x`, by way of a buffer for each addition.
    fn step(graph: &mut Graph, x: overlane::Buffer<u32>) -> Result<()> {
        let mut last = x;
        for _ in 0..16 {
            let next = graph.buffer::<u32>("temporary", LEN);
            graph.copy(last, next)?;
            graph.add(ops::shift(next, 1))?;
            last = next;
        }
        graph.copy(last, x).map(drop)
    }
    let mut graph = Graph::new();
    let x = graph.output::<u32>("x", LEN);
    graph.add(ops::fill(x, 0))?;
    graph.repeat("outer", 3, |body| {
        step(body, x)?;
        body.repeat("inner", 2, |body| step(body, x))
    })?;
    let plan = graph.plan_with(checked())?;
    assert_eq!(plan.memory().arena.get() / MIB, 3, "`x` and two temporaries");
    let program = load_plan(&gpu, plan).await?;
    for _ in 0..3 {
        let options = overlane::RunOptions::new().profile(true);
        let frame = program.run_with(program.frame().await?, options).await?;
        assert!(frame[x].iter().all(|&sum| sum == 3 * 3 * 16));
        graph.learn(&frame.profile().await?)?;
    }
    Ok(())
}
