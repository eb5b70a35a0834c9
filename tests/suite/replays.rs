//! A recording stays right when a length is 0, and when the memory that it names is freed.

use overlane::{Bindings, Executor, Graph, Op, PlanOptions, Resident, ops};

use crate::harness::{Outcome, Suite};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        an_op_with_nothing_to_do_keeps_its_neighbours_in_order,
        a_recording_is_not_used_with_memory_that_was_freed_and_came_back,
    );
}

/// Every sequence of four ops with one that is empty, on both sides of the size up to which a
/// recording copies with a kernel.
async fn an_op_with_nothing_to_do_keeps_its_neighbours_in_order(gpu: Executor) -> Outcome {
    const KINDS: usize = 8;
    const IS_EMPTY_FROM: usize = 4;
    // Off the GPU a sample does, as it is the driver that is on trial.
    let step = if gpu.device().is_gpu() { 1 } else { 97 };
    for items in [4096, 32_768] {
        let (xs, ys) = (gpu.zeros::<u32>("x", items).await?, gpu.zeros::<u32>("y", items).await?);
        let (mut x_is, mut y_is) = (0u32, 0u32);
        for number in (0..KINDS.pow(4)).step_by(step) {
            let kinds = [0, 1, 2, 3].map(|at| number / KINDS.pow(at) % KINDS);
            if kinds.iter().filter(|&&kind| kind >= IS_EMPTY_FROM).count() != 1 {
                continue;
            }
            let mut graph = Graph::new();
            let (x, y) = (graph.slot::<u32>("x", items), graph.slot::<u32>("y", items));
            let len = graph.length("len", items);
            for kind in kinds {
                graph.add(match kind {
                    0 => ops::shift(x, 1),
                    1 => ops::add(x, y, x),
                    2 => Op::copy(x, y),
                    3 => ops::fill(y, 3),
                    4 => ops::shift(x.first(len), 1),
                    5 => Op::copy(x.first(len), y.first(len)),
                    6 => ops::fill(x.first(len), 0),
                    _ => Op::barrier(),
                })?;
            }
            let plan = graph.plan_with(PlanOptions::new().resident(Resident::Never))?;
            let program = gpu.load_with(plan, Bindings::new().bind(x, &xs).bind(y, &ys)).await?;
            let mut frame = program.frame().await?;
            for is_empty in [true, true, true, false, false, true, true] {
                frame.set_len(len, if is_empty { 0 } else { items })?;
                frame = program.run(frame).await?;
                for kind in kinds.into_iter().filter(|&kind| !is_empty || kind < IS_EMPTY_FROM) {
                    match kind {
                        0 | 4 => x_is = x_is.wrapping_add(1),
                        1 => x_is = x_is.wrapping_add(y_is),
                        2 | 5 => y_is = x_is,
                        3 => y_is = 3,
                        6 => x_is = 0,
                        _ => {}
                    }
                }
                // A later fill could hide a wrong order.
                assert!(xs.download().await? == vec![x_is; items], "{kinds:?} on {items}");
            }
            assert!(ys.download().await? == vec![y_is; items], "{kinds:?} on {items}");
        }
    }
    Ok(())
}

async fn a_recording_is_not_used_with_memory_that_was_freed_and_came_back(
    gpu: Executor,
) -> Outcome {
    const ITEMS: usize = 1 << 16;
    let mut graph = Graph::new();
    let (slot, host) = (graph.slot::<u32>("slot", ITEMS), graph.host::<u32>("host", ITEMS));
    graph.add(ops::fill(slot.range(..8), 7))?;
    graph.copy(host.range(8..), slot.range(8..))?;
    graph.copy(slot.region(8, ..4, ..2), host.range(..8))?;
    let plan = graph
        .plan_with(overlane::testing::recording_in_background(PlanOptions::new().in_flight(1)))?;
    let program = gpu.load(plan).await?;
    let (mut buffer, mut frame) = (gpu.zeros("buffer", ITEMS).await?, program.frame().await?);
    for round in 0..8 {
        frame[host].fill(round);
        frame.bind(slot, &buffer)?;
        let on_streams = gpu.stats().on_streams;
        for _ in 0..4 {
            frame = program.run(frame).await?;
            assert_eq!(frame[host][..4], [7, 7, round, round]);
            program.recorded().await?;
        }
        assert_eq!(buffer.range(ITEMS - 1..).download().await?, [round]);
        let is_recorded = gpu.device().name != "CPU back end";
        assert!(!is_recorded || (1..4).contains(&(gpu.stats().on_streams - on_streams)));
        if round % 2 == 0 {
            drop(frame);
            gpu.trim().await?;
            frame = program.frame().await?;
        } else {
            frame.bind(slot, &gpu.zeros("stand-in", ITEMS).await?)?;
            drop(buffer);
            gpu.trim().await?;
            buffer = gpu.zeros("buffer", ITEMS).await?;
        }
    }
    Ok(())
}
