//! Collectives between ranks.

use std::time::{Duration, Instant};

use overlane::half::f16;
use overlane::ops::collective::{
    Reduction, all_gather, all_reduce, broadcast, receive, reduce_scatter, send,
};
use overlane::profile::OpKind;
use overlane::{
    Bindings, Buffer, Bytes, Communicator, CommunicatorId, Device, ErrorKind, Executor, Graph, Op,
    PlanOptions, Program, RunOptions, Space, ops,
};

use crate::harness::{Outcome, Suite, is_child, rounds};
use crate::world::{Member, on_ranks};

macro_rules! on_ranks {
    ($suite:ident: $($test:ident),+ $(,)?) => { $(on_ranks($suite, concat!("ranks::", stringify!($test)), $test);)+ };
}

pub fn register(suite: &mut Suite) {
    on_ranks!(suite:
        every_collective_works_on_streams_and_in_replay,
        ranks_keep_one_order_whatever_their_costs,
        graphs_that_disagree_are_refused_on_every_rank,
        a_rank_that_exits_ends_the_runs_of_the_others,
        a_rank_that_stands_still_or_fails_ends_them_too,
        a_rank_that_never_comes_ends_the_joins,
        the_process_ends_cleanly_after_a_join_that_was_cut_short,
        a_cancel_or_a_refusal_on_one_rank_is_never_a_success_on_another,
        a_cancelled_run_reports_the_cancel_and_not_the_abort_that_follows,
    );
    tests!(suite.plain: collectives_have_a_lane_of_their_own, what_no_rank_could_do_is_refused_early);
}

async fn load(member: &Member, ranks: &Communicator, graph: &Graph) -> overlane::Result<Program> {
    member
        .gpu
        .load_with(
            graph.plan_with(PlanOptions::new().check(true).in_flight(2))?,
            Bindings::new().communicator(ranks),
        )
        .await
}

async fn every_collective_works_on_streams_and_in_replay(member: Member) -> Outcome {
    const LEN: usize = 70_001;
    let (Member { rank, world, .. }, mut graph) = (member.clone(), Graph::new());
    let (own, wide) = (graph.input::<u32>("own", LEN), graph.input::<u32>("wide", LEN * world));
    let [sum, product, most, least, part, copy, passed] =
        [(); 7].map(|()| graph.output::<u32>("result", LEN));
    let (all, half) = (graph.output::<u32>("all", LEN * world), graph.output::<f16>("half", 3));
    for (result, reduction) in [
        (sum, Reduction::Sum),
        (product, Reduction::Product),
        (most, Reduction::Max),
        (least, Reduction::Min),
    ] {
        graph.copy(own, result)?;
        graph.add(all_reduce(result, reduction))?;
    }
    graph.add(all_gather(own, all))?;
    graph.add(reduce_scatter(wide, part, Reduction::Sum))?;
    graph.copy(own, copy)?;
    graph.add(broadcast(copy, 1))?;
    let mut ring = [send(own, (rank + 1) % world), receive(passed, (rank + world - 1) % world)];
    ring.rotate_left(usize::from(rank == 0));
    ring.into_iter().try_for_each(|op| graph.add(op).map(drop))?;
    graph.add(ops::fill(half, f16::from_f32(1.5)))?;
    graph.add(all_reduce(half, Reduction::Sum))?;
    graph.add(all_reduce(own.first(0), Reduction::Sum))?;

    let ranks = member.join(rounds(60)).await?;
    let (program, mut runs) = (load(&member, &ranks, &graph).await?, Vec::new());
    let data = |run: usize, rank: usize, at: usize| {
        (at as u32 + 1).wrapping_mul(2_654_435_761u32.rotate_left((run + 7 * rank) as u32))
    };
    for run in 0..6 {
        let mut frame = program.frame().await?;
        [own, wide].into_iter().for_each(|it| {
            frame[it].iter_mut().enumerate().for_each(|(at, x)| *x = data(run, rank, at))
        });
        runs.push(program.run_with(frame, RunOptions::new().profile(run == 5)));
    }
    for (run, frame) in runs.into_iter().enumerate() {
        let frame = frame.await?;
        let over = |first: usize, fold: fn(u32, u32) -> u32| {
            Vec::from_iter(
                (first..first + LEN)
                    .filter_map(|at| (0..world).map(|it| data(run, it, at)).reduce(fold)),
            )
        };
        let of = |rank: usize| Vec::from_iter((0..LEN).map(|at| data(run, rank, at)));
        let expected = [
            (sum, over(0, u32::wrapping_add)),
            (product, over(0, u32::wrapping_mul)),
            (most, over(0, u32::max)),
            (least, over(0, u32::min)),
            (all, (0..world).flat_map(of).collect()),
            (part, over(rank * LEN, u32::wrapping_add)),
            (copy, of(1)),
            (passed, of((rank + world - 1) % world)),
        ];
        for (nth, (result, expected)) in expected.iter().enumerate() {
            assert!(frame[*result] == *expected, "run {run}, result {nth}");
        }
        assert_eq!(frame[half], [f16::from_f32(1.5 * world as f32); 3]);
        if run == 5 {
            assert_eq!(
                frame.profile().await?.ops().filter(|op| op.kind() == OpKind::Collective).count(),
                11
            );
        }
    }
    let stats = member.gpu.stats();
    assert!(
        !member.gpu.device().is_gpu() || (stats.on_streams, stats.replayed) == (1, 5),
        "{stats:?}"
    );
    Ok(())
}

async fn ranks_keep_one_order_whatever_their_costs(member: Member) -> Outcome {
    let (mut graph, mut random) = (Graph::new(), fastrand::Rng::with_seed(member.rank as u64));
    let results = Vec::from_iter((0..12).map(|_| graph.output::<u32>("x", 8)));
    for (value, &x) in (0..).zip(&results) {
        let mut cost = || Duration::from_micros(random.u64(..1000));
        graph.add(ops::fill(x, value).cost(cost()))?;
        graph.add(all_reduce(x, Reduction::Sum).cost(cost()))?;
        graph.add(ops::shift(x, 1).cost(cost()))?;
    }
    let ranks = member.join(rounds(60)).await?;
    let options = PlanOptions::new().lanes(1 + 3 * member.rank).replay(member.rank > 0);
    let other =
        member.gpu.load_with(graph.plan_with(options)?, Bindings::new().communicator(&ranks));
    let programs = [load(&member, &ranks, &graph).await?, other.await?];
    let mut runs = Vec::new();
    for program in programs.iter().cycle().take(6) {
        runs.push(program.run(program.frame().await?));
    }
    for run in runs {
        let frame = run.await?;
        assert!(
            (0..).zip(&results).all(|(value, &x)| frame[x] == [value * member.world as u32 + 1; 8])
        );
    }
    Ok(())
}

/// A graph that ends with some ops on eight ones.
fn ones(ops: impl FnOnce(Buffer<u32>) -> Vec<Op>) -> overlane::Result<(Graph, Buffer<u32>)> {
    let mut graph = Graph::new();
    let x = graph.output::<u32>("x", 8);
    [ops::fill(x, 1)].into_iter().chain(ops(x)).try_for_each(|op| graph.add(op).map(drop))?;
    Ok((graph, x))
}

fn summing() -> overlane::Result<(Graph, Buffer<u32>)> {
    ones(|x| vec![all_reduce(x, Reduction::Sum)])
}

async fn graphs_that_disagree_are_refused_on_every_rank(member: Member) -> Outcome {
    let (ranks, Member { rank, world, .. }) = (member.join(rounds(60)).await?, member.clone());
    type Odd = fn(Buffer<u32>) -> Vec<Op>;
    let odd: [(Odd, &str); 5] = [
        (|x| vec![all_reduce(x.first(7), Reduction::Sum)], "of 7 u32"),
        (|x| vec![all_reduce(x, Reduction::Max).named("mine")], "`mine`, an all-reduce (Max)"),
        (|_| vec![], "rank 1 has no more"),
        (|x| vec![all_reduce(x, Reduction::Sum), broadcast(x, 0)], "a broadcast from rank 0"),
        (|x| vec![send(x, 0), all_reduce(x, Reduction::Sum)], "a send to rank 0"),
    ];
    for (ops, words) in odd {
        let (graph, _) = if rank == 1 { ones(ops)? } else { summing()? };
        assert_error!(load(&member, &ranks, &graph).await, ErrorKind::Disagreement { .. }, words);
    }
    let (ring, _) =
        ones(|x| vec![send(x, (rank + 1) % world), receive(x, (rank + world - 1) % world)])?;
    assert_error!(
        load(&member, &ranks, &ring).await,
        ErrorKind::Disagreement { .. },
        "a send to rank 1"
    );

    // What is wrong on one rank alone is an error there, and the others hear of it.
    let (graph, _) = ones(|x| vec![broadcast(x, if rank == 1 { 9 } else { 0 })])?;
    let refused = load(&member, &ranks, &graph).await;
    assert_error!(refused, ErrorKind::Invalid { .. } | ErrorKind::Disagreement { .. }, "no rank 9");
    let (graph, _) = ones(|x| vec![all_gather(x.first(1), x.range(1..))])?;
    assert_error!(
        load(&member, &ranks, &graph).await,
        ErrorKind::ShapeMismatch { .. },
        "7 elements"
    );

    // So does a budget that has no room, and one that just has is enough.
    let ((graph, x), held) = (summing()?, member.gpu.stats().device.get());
    member
        .gpu
        .set_budget(Space::Device, Bytes::new(held + if rank == 1 { 256 } else { 512 }))
        .await?;
    let refused = load(&member, &ranks, &graph).await;
    assert_error!(
        refused,
        ErrorKind::OverBudget { .. } | ErrorKind::Disagreement { .. },
        "no room"
    );
    member.gpu.set_budget(Space::Device, Bytes::new(held + 512)).await?;
    let program = load(&member, &ranks, &graph).await?;
    assert_eq!(program.run(program.frame().await?).await?[x], [world as u32; 8]);
    Ok(())
}

/// Joins, and runs a program until it is replayed.
async fn warm(
    member: &Member,
    seconds: u64,
    graph: &Graph,
) -> overlane::Result<(Communicator, Program)> {
    let ranks = member.join(seconds).await?;
    let program = load(member, &ranks, graph).await?;
    for _ in 0..2 {
        program.run(program.frame().await?).await?;
    }
    Ok((ranks, program))
}

/// Runs in flight and later ones fail, and the device goes on working.
async fn assert_aborted(member: &Member, ranks: &Communicator, program: &Program) -> Outcome {
    let runs = [
        program.run(program.frame().await?),
        program.run(program.frame().await?),
        program.run(program.frame().await?),
    ];
    for run in runs {
        let failed = run.await.unwrap_err();
        assert!(matches!(failed.error().kind(), ErrorKind::Aborted { .. }), "{failed}");
        assert!(failed.into_inner().is_some());
    }
    assert_error!(ranks.check(), ErrorKind::Aborted { .. });
    assert_error!(program.run(program.frame().await?).await, ErrorKind::Aborted { .. });
    assert_error!(load(member, ranks, &summing()?.0).await, ErrorKind::Aborted { .. });
    let (graph, x) = ones(|_| vec![])?;
    let alone = member.gpu.load(graph.plan()?).await?;
    assert_eq!(alone.run(alone.frame().await?).await?[x], [1; 8]);
    Ok(())
}

/// NCCL takes seconds to start on a card that others share.
fn limit(member: &Member) -> u64 {
    if member.gpu.device().is_gpu() { rounds(20) } else { 1 }
}

async fn a_rank_that_exits_ends_the_runs_of_the_others(member: Member) -> Outcome {
    let (ranks, program) = warm(&member, limit(&member), &summing()?.0).await?;
    tokio::time::sleep(Duration::from_millis(200)).await;
    match member.rank {
        1 if is_child() => {
            println!("1 passed, and dies");
            // SAFETY: it ends the process.
            unsafe { libc::_exit(0) }
        }
        1 => Ok(()),
        _ => assert_aborted(&member, &ranks, &program).await,
    }
}

async fn a_rank_that_stands_still_or_fails_ends_them_too(member: Member) -> Outcome {
    let seconds = limit(&member);
    let (ranks, program) = warm(&member, seconds, &summing()?.0).await?;
    let (mut gated, start) = (summing()?.0, Instant::now());
    if member.rank != 1 {
        assert_aborted(&member, &ranks, &program).await?;
        assert!(start.elapsed() > Duration::from_secs(seconds) / 2);
        return Ok(());
    }
    tokio::time::sleep(Duration::from_secs(seconds + 2)).await;
    ranks.check()?;

    // Alone with itself, it has a run that is cancelled ahead of a collective.
    let alone = Member { id: CommunicatorId::new(&member.gpu)?, rank: 0, world: 1, ..member };
    let (ranks, x) = (alone.join(rounds(60)).await?, gated.output::<u32>("later", 1));
    for op in [Op::gate(), ops::fill(x, 1), all_reduce(x, Reduction::Sum)] {
        gated.add(op)?;
    }
    let program = load(&alone, &ranks, &gated).await?;
    assert_error!(program.run(program.frame().await?).await, ErrorKind::Cancelled { .. });
    alone.gpu.idle().await?;
    assert_error!(ranks.check(), ErrorKind::Aborted { .. }, "ended early");
    Ok(())
}

async fn a_cancel_or_a_refusal_on_one_rank_is_never_a_success_on_another(
    member: Member,
) -> Outcome {
    let (ranks, program) = warm(&member, limit(&member), &summing()?.0).await?;
    tokio::time::sleep(Duration::from_millis(200)).await;
    if member.rank == 1 {
        let other = member.gpu.load(Graph::new().plan()?).await?;
        assert_error!(program.run(other.frame().await?).await, ErrorKind::Foreign { .. });
        return assert_aborted(&member, &ranks, &program).await;
    }
    let run = program.run(program.frame().await?);
    tokio::time::sleep(Duration::from_millis(300)).await;
    let (start, ended) = (Instant::now(), run.cancel().await);
    assert_error!(ended, ErrorKind::Aborted { .. } | ErrorKind::Cancelled { .. });
    assert!(start.elapsed() < Duration::from_secs(10));
    Ok(())
}

async fn a_cancelled_run_reports_the_cancel_and_not_the_abort_that_follows(
    member: Member,
) -> Outcome {
    let (ranks, program) = warm(&member, rounds(60), &summing()?.0).await?;
    tokio::time::sleep(Duration::from_millis(200)).await;
    if member.rank > 0 {
        tokio::time::sleep(Duration::from_secs(limit(&member)) / 2).await;
        return Ok(());
    }
    let run = program.run(program.frame().await?);
    tokio::time::sleep(Duration::from_millis(50)).await;
    assert_error!(run.cancel().await, ErrorKind::Cancelled { .. });
    assert_error!(ranks.check(), ErrorKind::Aborted { .. }, "ended early");
    Ok(())
}

async fn a_rank_that_never_comes_ends_the_joins(member: Member) -> Outcome {
    if member.rank != 1 {
        assert_error!(member.join(2).await, ErrorKind::Aborted { .. }, "joined within 2s");
    }
    Ok(())
}

/// NCCL is still starting when the limit passes. Ranks on the CPU may well meet within it.
async fn the_process_ends_cleanly_after_a_join_that_was_cut_short(member: Member) -> Outcome {
    let Member { gpu, id, rank, world } = member;
    match Communicator::join(&gpu, &id, rank, world, Duration::from_millis(20)).await {
        Ok(_) => assert!(!gpu.device().is_gpu()),
        late => assert_error!(late, ErrorKind::Aborted { .. }),
    }
    Ok(())
}

fn collectives_have_a_lane_of_their_own() -> Outcome {
    let mut graph = Graph::new();
    let (x, work) = (graph.slot::<f32>("x", 4), Duration::from_micros(100));
    let state = graph.slot::<f32>("state", 1 << 20);
    for at in 0..4 {
        graph.add(ops::sum(state, x.range(at..=at)).cost(work))?;
        graph.add(all_reduce(x.range(at..=at), Reduction::Sum).cost(work))?;
    }
    let plan = graph.plan_with(PlanOptions::new().lanes(2))?;
    assert_eq!(plan.lanes()[1], [1, 3, 5, 7].map(Into::into));
    assert!(plan.makespan() < 5 * work + work / 100);
    Ok(())
}

fn what_no_rank_could_do_is_refused_early() -> Outcome {
    let mut graph = Graph::new();
    let (x, short, len) =
        (graph.slot::<u32>("x", 64), graph.slot::<i16>("short", 1), graph.length("len", 8));
    let host = graph.host::<u32>("host", 1);
    assert_error!(graph.add(all_reduce(short, Reduction::Sum)), ErrorKind::Invalid { .. }, "i16");
    assert_error!(graph.add(send(x.first(len), 1)), ErrorKind::Invalid { .. }, "fixed length");
    assert_error!(
        graph.add(send(x.region(8, .., ..2), 1)),
        ErrorKind::Invalid { .. },
        "contiguous"
    );
    assert_error!(graph.add(send(host, 1)), ErrorKind::WrongSpace { .. });
    assert_error!(
        graph.repeat("loop", 2, |body| body.add(broadcast(x, 0))),
        ErrorKind::Invalid { .. },
        "collective"
    );

    let ([cpu, other], second) =
        ([(); 2].map(|()| Executor::open(Device::Cpu).unwrap()), Duration::from_secs(1));
    let (plan, id) = (summing()?.0.plan()?, CommunicatorId::new(&cpu)?);
    assert_error!(
        cpu.load(plan.clone()).wait(),
        ErrorKind::Invalid { .. },
        "op `all-reduce`",
        "Bindings::communicator"
    );
    assert_error!(CommunicatorId::from_bytes(&[0; 5]), ErrorKind::Invalid { .. }, "128");
    assert_error!(
        Communicator::join(&cpu, &id, 2, 2, second).wait(),
        ErrorKind::Invalid { .. },
        "no rank 2"
    );
    assert_error!(
        Communicator::join(&cpu, &id, 0, 1, Duration::ZERO).wait(),
        ErrorKind::Invalid { .. },
        "time_limit"
    );
    assert_error!(
        Communicator::join(&cpu, &CommunicatorId::from_bytes(&[9; 128])?, 0, 2, second).wait(),
        ErrorKind::Invalid { .. },
        "one process"
    );
    let ranks = Communicator::join(&cpu, &id, 0, 1, second).wait()?;
    assert_error!(
        Communicator::join(&cpu, &id, 0, 1, second).wait(),
        ErrorKind::Invalid { .. },
        "cannot join"
    );
    assert_error!(
        other.load_with(plan, Bindings::new().communicator(&ranks)).wait(),
        ErrorKind::Foreign { .. }
    );
    Ok(())
}
