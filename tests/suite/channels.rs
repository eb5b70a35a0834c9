//! Loops that send values to the host while they go on.

use std::time::Duration;

use futures::StreamExt;
use overlane::petgraph::graph::NodeIndex;
use overlane::{
    Channel, ErrorKind, Executor, Graph, Length, PlanOptions, Result, RunOptions, Slot, ops,
};

use crate::harness::{Outcome, Suite, load, until};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        every_value_comes_in_order_whatever_the_capacity,
        a_loop_pauses_for_its_receiver_and_goes_on_without_one,
        a_paused_loop_can_be_cancelled_dropped_and_shut_down,
        a_run_behind_a_paused_one_names_the_channel,
        the_turn_that_fails_sends_nothing_more,
        a_receiver_that_is_left_holds_up_no_other,
    );
    tests!(suite.plain: a_turn_may_not_send_more_than_the_channel_holds);
}

struct Counter {
    graph: Graph,
    turns: Length,
    numbers: Channel<u64>,
    node: NodeIndex,
}

/// Sends 0 before its loop, and then the number of each turn. With `state` it counts in a slot.
fn counter(
    capacity: usize,
    max_turns: usize,
    state: Option<&mut Option<Slot<u64>>>,
) -> Result<Counter> {
    let mut graph = Graph::new();
    let (turns, numbers) = (graph.length("turns", max_turns), graph.channel("numbers", capacity));
    let count = match state {
        Some(state) => **state.insert(graph.slot("count", 1)),
        None => *graph.buffer::<u64>("count", 1),
    };
    graph.add(ops::fill(count, 0))?;
    graph.send(count, numbers)?;
    let node = graph.repeat("count", turns, |body| {
        body.add(ops::shift(count, 1))?;
        body.send(count, numbers)
    })?;
    Ok(Counter { graph, turns, numbers, node })
}

async fn every_value_comes_in_order_whatever_the_capacity(gpu: Executor) -> Outcome {
    for capacity in [1, 7, 1000] {
        let Counter { graph, turns, numbers, node } = counter(capacity, 300, None)?;
        let program = load(&gpu, &graph, 1).await?;
        let mut frame = program.frame().await?;
        for count in [300, 0, 7, 15] {
            frame.set_len(turns, count)?;
            let mut run =
                program.run_with(frame, RunOptions::new().profile(count == 7).debug(count == 15));
            let found: Vec<u64> = run.receiver(numbers)?.collect().await;
            assert_error!(run.receiver(numbers), ErrorKind::Invalid { .. }, "has been taken");
            frame = run.await?;
            assert_eq!(
                (found, frame.turns(node)?),
                (Vec::from_iter(0..=count as u64), count as u64)
            );
            if count == 7 {
                let profile = frame.profile().await?;
                assert_eq!(profile.ops().find(|op| op.node() == node).unwrap().turns(), Some(7));
            }
        }
    }
    let misses = gpu.stats().why_on_streams;
    assert!(!gpu.device().is_gpu() || misses.count(overlane::profile::ReplayMiss::Declined) == 0);
    Ok(())
}

async fn a_loop_pauses_for_its_receiver_and_goes_on_without_one(gpu: Executor) -> Outcome {
    let mut slot = None;
    let Counter { graph, numbers, node, .. } = counter(8, 200, Some(&mut slot))?;
    let (program, count) = (load(&gpu, &graph, 1).await?, gpu.zeros::<u64>("count", 1).await?);
    let mut frame = program.frame().await?;
    frame.bind(slot.unwrap(), &count)?;

    let mut run = program.run(frame);
    let mut receiver = run.receiver(numbers)?;
    assert_eq!(receiver.by_ref().take(20).count().await, 20);
    tokio::time::sleep(Duration::from_millis(100)).await;
    let mut frame = run.cancel().await.unwrap_err().into_inner().unwrap();
    let (made, rest) = (frame.turns(node)?, receiver.collect::<Vec<_>>().await);
    assert!(made <= 20 + 2 * 8, "{made} turns");
    assert_eq!(rest, Vec::from_iter(20..=made));

    for takes_it in [true, false] {
        let mut run = program.run(frame);
        drop(takes_it.then(|| run.receiver(numbers)).transpose()?);
        frame = run.await?;
        assert_eq!((frame.turns(node)?, count.download().await?), (200, vec![200]));
    }
    Ok(())
}

async fn a_paused_loop_can_be_cancelled_dropped_and_shut_down(gpu: Executor) -> Outcome {
    let Counter { graph, numbers, .. } = counter(4, 1 << 40, None)?;
    let program = load(&gpu, &graph, 1).await?;
    let start = async || -> Result<_> {
        let mut run = program.run(program.frame().await?);
        let mut receiver = run.receiver(numbers)?;
        assert_eq!(receiver.by_ref().take(3).collect::<Vec<_>>().await, [0, 1, 2]);
        Ok((run, receiver))
    };
    // The receiver alone keeps the loop going.
    let (run, receiver) = start().await?;
    drop(run);
    assert_eq!(receiver.skip(100).next().await, Some(103));
    gpu.idle().await?;

    let (run, _receiver) = start().await?;
    assert_error!(run.cancel().await, ErrorKind::Cancelled { .. });

    let (run, receiver) = start().await?;
    gpu.shutdown().await?;
    until(|| run.is_finished()).await;
    assert_error!(run.await, ErrorKind::ShutDown);
    assert!(receiver.count().await <= 8);
    Ok(())
}

async fn a_run_behind_a_paused_one_names_the_channel(gpu: Executor) -> Outcome {
    let Counter { graph, numbers, .. } = counter(2, 50, None)?;
    let options = PlanOptions::new().in_flight(1).stall_limit(Duration::from_millis(100));
    let program = gpu.load(graph.plan_with(options)?).await?;
    let mut first = program.run(program.frame().await?);
    let receiver = first.receiver(numbers)?;
    assert_error!(
        program.run(program.frame().await?).await,
        ErrorKind::Unreceived { .. },
        "`numbers`"
    );
    assert_eq!(receiver.count().await, 51);
    Ok(first.await.map(drop)?)
}

async fn the_turn_that_fails_sends_nothing_more(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (place, values) = (graph.device_length("place", 4), graph.channel::<u32>("values", 64));
    let (next, x) = (graph.buffer::<u32>("next", 1), graph.input::<u32>("x", 5));
    graph.add(ops::fill(next, 0))?;
    graph.repeat("walk", 9, |body| {
        body.set_len(place, next)?;
        body.when("nonzero", next, |body| body.send(x.at(place, 1), values))?;
        body.add(ops::shift(next, 1))
    })?;
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    frame[x].copy_from_slice(&[10, 11, 12, 13, 14]);
    let mut run = program.run(frame);
    assert_eq!(run.receiver(values)?.collect::<Vec<_>>().await, [11, 12, 13, 14]);
    assert_error!(run.await, ErrorKind::Parameter { .. }, "`place` is 5");
    Ok(())
}

fn a_turn_may_not_send_more_than_the_channel_holds() -> Outcome {
    let mut graph = Graph::new();
    let (x, values) = (graph.slot::<u32>("x", 8), graph.channel::<u32>("values", 6));
    assert_error!(
        graph.send(x, values),
        ErrorKind::Invalid { .. },
        "8 values through `values`, which holds 6"
    );
    assert_error!(graph.send(x.region(4, .., ..2), values), ErrorKind::Invalid { .. }, "gaps");
    assert_error!(
        graph.send(x.first(1), Graph::new().channel("other", 6)),
        ErrorKind::Foreign { .. }
    );
    let mut nested = |turns: u64| {
        graph.repeat("outer", 99, |body| {
            body.repeat("inner", turns, |body| body.send(x.first(2), values))
        })
    };
    nested(3)?;
    assert_error!(nested(4), ErrorKind::Invalid { .. }, "op `outer`", "raise its capacity");
    Ok(())
}

async fn a_receiver_that_is_left_holds_up_no_other(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (x, taken, left) =
        (graph.buffer::<u32>("x", 1), graph.channel("taken", 4), graph.channel("left", 4));
    graph.add(ops::fill(x, 7))?;
    graph.repeat("both", 100, |body| body.send(x, taken).and_then(|_| body.send(x, left)))?;
    let program = load(&gpu, &graph, 1).await?;
    let mut run = program.run(program.frame().await?);
    assert_eq!(run.receiver(taken)?.collect::<Vec<_>>().await, [7; 100]);
    assert_error!(run.receiver(left), ErrorKind::Invalid { .. }, "have been dropped");
    // One that is taken before any is polled loses nothing, however late that is.
    let mut run = program.run(run.await?);
    let first = run.receiver(taken)?;
    tokio::time::sleep(Duration::from_millis(30)).await;
    assert_eq!(first.zip(run.receiver(left)?).count().await, 100);
    Ok(run.await.map(drop)?)
}
