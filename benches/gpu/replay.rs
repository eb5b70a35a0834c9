//! Graphs of tiny kernels, run again and again.

use cudarc::driver::PushKernelArg;
use overlane::{Graph, Grid, Slot};
use serde_json::Value;

use crate::by_hand::HandGraph;
use crate::rig::{ONE_THREAD, Outcome, Rig, address, ensure, kernel};

const KERNELS: usize = 1000;
const ROUNDS: u32 = 30;
const BURST: u32 = 5;
pub const RUNS: u32 = (ROUNDS + 1) * BURST;
const OWN_EDGES: &str = "a CUDA Graph with the DAG's own edges";

/// `width` counters, each incremented by a chain of `steps` kernels.
pub fn chains(width: usize, steps: usize) -> Outcome<(Graph, Slot<u32>)> {
    let (mut graph, increment) = (Graph::new(), kernel("increment"));
    let slot = graph.slot("counts", width);
    for at in (0..width).cycle().take(width * steps) {
        // SAFETY: the kernel touches one element.
        unsafe { graph.launch(&increment, Grid::new(1, 1), [slot.range(at..=at).update()]) }?;
    }
    Ok((graph, slot))
}

/// Times a graph on one slot against one built by hand on the address that `build` is given. Both
/// start from `initial`, and must hold `expected` after all their runs.
pub async fn against_hand_graph(
    rig: &Rig,
    (graph, slot): (Graph, Slot<u32>),
    [initial, expected]: [Vec<u32>; 2],
    baseline: &str,
    build: impl FnOnce(&mut HandGraph, u64) -> Outcome,
) -> Outcome<Value> {
    let stream = rig.context.new_stream()?;
    let theirs = stream.clone_htod(&initial)?;
    stream.synchronize()?;
    let (program, ours) = rig.load_on(&graph, slot, initial).await?;
    let (mut frame, mut by_hand) = (program.frame().await?, HandGraph::new(rig)?);
    build(&mut by_hand, address(&theirs))?;

    let samples = interleave!(ROUNDS, BURST, frame = program.run(frame).await?, by_hand.run()?);
    ensure(ours.download().await? == expected, "ours")?;
    ensure(stream.clone_dtoh(&theirs)? == expected, "the baseline's")?;
    Ok(samples.report(baseline))
}

async fn chains_against_hand_graph(rig: Rig, width: usize, baseline: &str) -> Outcome<Value> {
    let steps = KERNELS / width;
    let values = [0, steps as u32 * RUNS].map(|count| vec![count; width]);
    against_hand_graph(&rig, chains(width, steps)?, values, baseline, |graph, counts| {
        (0..KERNELS).try_for_each(|at| {
            let (count, before) = (counts + (at % width * 4) as u64, at.checked_sub(width));
            // SAFETY: the kernel touches one of the `width` counters.
            unsafe { graph.add("increment", &[count], before.as_slice()) }
        })
    })
    .await
}

pub async fn chain(rig: Rig) -> Outcome<Value> {
    let (graph, slot) = chains(1, KERNELS)?;
    let (program, count) = rig.load_on(&graph, slot, vec![0]).await?;
    let mut frame = program.frame().await?;

    let (stream, function) = (rig.context.new_stream()?, rig.function("increment")?);
    let mut theirs = stream.alloc_zeros::<u32>(1)?;
    let samples = interleave!(ROUNDS, BURST, frame = program.run(frame).await?, {
        for _ in 0..KERNELS {
            // SAFETY: the kernel touches one element.
            unsafe { stream.launch_builder(&function).arg(&mut theirs).launch(ONE_THREAD) }?;
        }
        stream.synchronize()?;
    });
    let expected = [KERNELS as u32 * RUNS];
    ensure(
        count.download().await? == expected && stream.clone_dtoh(&theirs)? == expected,
        "the count",
    )?;
    Ok(samples.report("cudarc launches on one stream, event tracking off"))
}

pub async fn chain_graph(rig: Rig) -> Outcome<Value> {
    chains_against_hand_graph(rig, 1, "a CUDA Graph built by hand, blocking wait").await
}

pub async fn independent(rig: Rig) -> Outcome<Value> {
    chains_against_hand_graph(rig, KERNELS, OWN_EDGES).await
}

/// A given row, and rows that are each made from three cells of the one before.
pub async fn stencil(rig: Rig) -> Outcome<Value> {
    const WIDTH: usize = 32;
    const CELLS: usize = WIDTH * 33;
    let above = |cell: usize| {
        let (row, column) = (cell / WIDTH - 1, cell % WIDTH);
        [column.saturating_sub(1), column, (column + 1).min(WIDTH - 1)].map(|it| row * WIDTH + it)
    };
    let initial = Vec::from_iter((0..WIDTH as u32).chain([0; CELLS - WIDTH]));
    let (mut expected, mut graph, stencil) = (initial.clone(), Graph::new(), kernel("stencil"));
    let slot = graph.slot::<u32>("cells", CELLS);
    for cell in WIDTH..CELLS {
        let [left, middle, right] = above(cell).map(|at| u64::from(expected[at]));
        expected[cell] = (left + 3 * middle + 5 * right + 1) as u32;
        let [left, middle, right] = above(cell).map(|at| slot.range(at..=at).read());
        let args = [slot.range(cell..=cell).write(), left, middle, right];
        // SAFETY: the kernel touches one element of each argument.
        unsafe { graph.launch(&stencil, Grid::new(1, 1), args) }?;
    }
    against_hand_graph(&rig, (graph, slot), [initial, expected], OWN_EDGES, |graph, cells| {
        (WIDTH..CELLS).try_for_each(|cell| {
            let [left, middle, right] = above(cell);
            let mut after =
                Vec::from_iter(above(cell).iter().filter_map(|at| at.checked_sub(WIDTH)));
            after.dedup();
            let args = [cell, left, middle, right].map(|at| cells + at as u64 * 4);
            // SAFETY: all four are among the cells.
            unsafe { graph.add("stencil", &args, &after) }
        })
    })
    .await
}
