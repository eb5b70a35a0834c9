//! Buffers that outlive runs: binding and order.

use overlane::{
    Bindings, Device, DeviceBuffer, ErrorKind, Executor, Graph, Grid, PlanOptions, Program, ops,
};

use crate::harness::{Outcome, Suite, all_returned, load};
use crate::kernels;

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        n_increments_give_exactly_n,
        replay_keeps_weights_whose_handle_was_dropped,
        programs_chain_in_the_order_of_their_calls,
        wrong_bindings_are_refused,
        large_vecs_and_ranges_go_up_and_come_back,
    );
}

/// A program that adds 1 to `state`, taking `micros` over it.
pub async fn counter(
    gpu: &Executor,
    state: &DeviceBuffer<u32>,
    micros: u32,
) -> overlane::Result<Program> {
    let mut graph = Graph::named("counter");
    let slot = graph.slot::<u32>("state", 1);
    // SAFETY: the kernel touches one element.
    unsafe { graph.launch(&kernels::slow_increment(), Grid::new(1, 1), (slot.update(), micros)) }?;
    gpu.load_with(
        graph.plan_with(PlanOptions::new().in_flight(3))?,
        Bindings::new().bind(slot, state),
    )
    .await
}

async fn n_increments_give_exactly_n(gpu: Executor) -> Outcome {
    let state = gpu.zeros::<u32>("state", 1).await?;
    let program = counter(&gpu, &state, 0).await?;
    assert_eq!(state.download().await?, [0], "loading runs nothing");
    let mut reads = Vec::new();
    for _ in 0..300 {
        drop(program.run(program.frame().await?));
        reads.push(state.download());
    }
    for (read, expected) in reads.into_iter().zip(1..) {
        assert_eq!(read.await?, [expected]);
    }
    Ok(())
}

async fn replay_keeps_weights_whose_handle_was_dropped(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (slot, y) = (graph.slot::<u32>("weights", 64), graph.output::<u32>("y", 64));
    graph.add(ops::add(slot, slot, y))?;
    let bindings = Bindings::new().bind(slot, &gpu.upload("weights", vec![21; 64]).await?);
    let program = gpu.load_with(graph.plan()?, bindings).await?;
    for _ in 0..4 {
        let _would_take_its_place = gpu.zeros::<u32>("other", 64).await?;
        assert_eq!(program.run(program.frame().await?).await?[y], [42; 64]);
    }
    drop(program);
    all_returned(&gpu).await;
    Ok(())
}

async fn programs_chain_in_the_order_of_their_calls(gpu: Executor) -> Outcome {
    let states = [gpu.zeros::<u32>("even", 1).await?, gpu.zeros::<u32>("odd", 1).await?];
    let counters = [counter(&gpu, &states[0], 300).await?, counter(&gpu, &states[1], 300).await?];
    let mut graph = Graph::new();
    let (slot, y) = (graph.slot::<u32>("state", 1), graph.output::<u32>("y", 1));
    graph.add(ops::scale(slot, 2))?;
    graph.copy(slot, y)?;
    let (doubler, mut runs) = (load(&gpu, &graph, 2).await?, Vec::new());
    for turn in 0..12 {
        drop(counters[turn % 2].run(counters[turn % 2].frame().await?));
        let mut frame = doubler.frame().await?;
        frame.bind(slot, &states[turn % 2])?;
        runs.push((doubler.run(frame), (4 << (turn / 2)) - 2));
    }
    for (run, expected) in runs.into_iter().rev() {
        assert_eq!(run.await?[y], [expected]);
    }
    Ok(())
}

async fn wrong_bindings_are_refused(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (from, to) = (graph.slot::<u32>("from", 2), graph.slot::<u32>("to", 2));
    graph.copy(from, to)?;
    let (program, buffer) =
        (load(&gpu, &graph, 1).await?, gpu.upload("four", vec![1, 2, 3, 4]).await?);
    assert_error!(
        program.run(program.frame().await?).await,
        ErrorKind::Binding { .. },
        "`from`",
        "not bound"
    );
    assert_error!(
        gpu.load_with(graph.plan()?, Bindings::new().bind(to, &buffer)).await,
        ErrorKind::Binding { .. },
        "has 2",
        "has 4"
    );

    let mut frame = program.frame().await?;
    assert_error!(frame.bind(from, &buffer.range(3..5)), ErrorKind::OutOfRange { .. });
    assert_error!(frame.bind(Graph::new().slot("alien", 4), &buffer), ErrorKind::Foreign { .. });
    assert_error!(
        frame.bind(from, &Executor::open(Device::Cpu)?.zeros("elsewhere", 2).await?),
        ErrorKind::Foreign { .. }
    );
    frame.bind(from, &buffer.range(..2))?;
    frame.bind(to, &buffer.range(1..3))?;
    let failed = program.run(frame).await.unwrap_err();
    assert!(failed.to_string().contains("overlapping ranges of `four`"), "{failed}");
    let mut frame = failed.into_inner().unwrap();
    frame.bind(to, &buffer.range(2..))?;
    program.run(frame).await?;
    assert_eq!(buffer.download().await?, [1, 2, 1, 2]);
    Ok(())
}

async fn large_vecs_and_ranges_go_up_and_come_back(gpu: Executor) -> Outcome {
    let data: Vec<u32> = (0..3_500_001).collect();
    let buffer = gpu.upload("large", data.clone()).await?;
    assert!(buffer.download().await? == data);
    assert_eq!(buffer.range(5..7).upload(vec![0, 0]).await?, [0, 0]);
    assert_eq!(buffer.range(4..8).download().await?, [4, 0, 0, 7]);
    let failed = buffer.upload(vec![1, 2, 3]).await.unwrap_err();
    assert!(matches!(failed.error().kind(), ErrorKind::ShapeMismatch { .. }));
    assert_eq!(failed.into_inner().unwrap(), [1, 2, 3]);
    Ok(())
}
