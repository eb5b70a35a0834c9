//! Streams of runs: `map`'s frames, ordinary memory that moves in and comes back, and checkpoints' memory.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use overlane::petgraph::graph::NodeIndex;
use overlane::testing::Simulator;
use overlane::{
    Bindings, Buffer, Bytes, Error, ErrorKind, Executor, Graph, Length, Op, PlanOptions, RawBytes,
    Result, Space, ops,
};

use crate::harness::{Outcome, Suite, all_returned, load, load_plan, until};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        the_frames_of_map_show_zeros_and_no_earlier_item,
        ordinary_memory_goes_in_and_comes_back,
        memory_that_does_not_fit_is_refused_and_given_back,
        uploads_take_any_ordinary_memory,
        map_keeps_to_the_frames_that_a_pinned_budget_holds,
        a_refused_run_zeroes_nothing_beyond_its_buffers,
        checkpoints_reuse_the_memory_of_those_that_were_read,
        a_checkpoint_with_no_room_fails_alone,
    );
    tests!(suite.on_simulator: map_overlaps_large_items_unless_the_plan_says_otherwise);
}

/// `y` is twice `x`, and both follow the length.
fn doubler(bound: usize) -> Result<(Graph, Length, Buffer<u32>, Buffer<u32>)> {
    let mut graph = Graph::new();
    let len = graph.length("len", bound);
    let (x, y) = (graph.input::<u32>("x", len), graph.output::<u32>("y", len));
    graph.add(ops::add(x, x, y))?;
    Ok((graph, len, x, y))
}

async fn the_frames_of_map_show_zeros_and_no_earlier_item(gpu: Executor) -> Outcome {
    const BOUND: usize = 200_000;
    let (graph, len, x, y) = doubler(BOUND)?;
    let program = load(&gpu, &graph, 1).await?;
    // How many elements each item has, and how many of those it fills in.
    let items =
        [(BOUND, BOUND), (BOUND, BOUND), (BOUND, BOUND), (9, 4), (BOUND, 0), (0, 0), (70, 70)];
    let mut results = program.map(stream::iter(items), move |(count, filled), frame| {
        frame.set_len(len, filled)?;
        assert!(frame[x].iter().chain(&frame[y]).all(|&it| it == 0));
        frame[x].fill(21);
        frame.set_len(len, count).map(|()| filled)
    });
    while let Some((filled, mut frame)) = results.try_next().await? {
        frame.set_len(len, BOUND)?;
        for (buffer, value) in [(x, 21), (y, 42)] {
            let (head, rest) = frame[buffer].split_at(filled);
            assert!(head.iter().all(|&it| it == value) && rest.iter().all(|&it| it == 0));
        }
    }
    assert!(gpu.stats().allocations <= 4, "frames are reused");
    Ok(())
}

async fn ordinary_memory_goes_in_and_comes_back(gpu: Executor) -> Outcome {
    const BOUND: usize = 2_200_001;
    let (graph, len, x, y) = doubler(BOUND)?;
    let program = gpu.load(graph.plan()?).await?;
    let items = [BOUND, 5, 0, BOUND - 7, 300_000].map(|count| Vec::from_iter(0..count as u32));
    let mut results = program.map(stream::iter(items), move |item, frame| {
        frame.set_len(len, item.len())?;
        frame.write_to(y, vec![1; item.len() + 1])?;
        Ok::<_, Error>(frame.read_from(x, item)?)
    });
    let mut count = 0;
    while let Some(((), mut frame)) = results.try_next().await? {
        let (given, doubled): (Vec<u32>, Vec<u32>) = (frame.take(x)?, frame.take(y)?);
        assert!(given.iter().map(|it| 2 * it).chain([1]).eq(doubled));
        count += 1;
    }
    assert_eq!(count, 5);

    // Bytes at an odd address, as a file's can be, serve run after run.
    struct AfterHeader(Vec<u8>);
    impl std::ops::Deref for AfterHeader {
        type Target = [u8];
        fn deref(&self) -> &[u8] {
            &self.0[1..]
        }
    }
    let mut frame = program.frame().await?;
    frame.set_len(len, 2)?;
    frame.read_from(
        x,
        RawBytes(AfterHeader([&[9][..], bytemuck::cast_slice(&[3u32, 4])].concat())),
    )?;
    frame.write_to(y, RawBytes(vec![0u8; 8]))?;
    for _ in 0..3 {
        frame[x].fill(0);
        frame = program.run(frame).await?;
        assert_eq!(frame[y], [6, 8]);
    }
    assert_eq!(frame.take::<RawBytes<Vec<u8>>>(y)?.0, bytemuck::bytes_of(&[6u32, 8]));
    drop((frame, results, program));
    all_returned(&gpu).await;
    Ok(())
}

async fn memory_that_does_not_fit_is_refused_and_given_back(gpu: Executor) -> Outcome {
    let (mut graph, len, x, y) = doubler(4)?;
    let (gate, temporary) = (graph.add(Op::gate())?, graph.buffer::<u32>("temporary", 1));
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    assert_eq!(frame.read_from(temporary, vec![7]).unwrap_err().into_inner(), Some(vec![7]));
    assert_error!(frame.take::<Vec<u32>>(x), ErrorKind::Invalid { .. }, "`x`");
    frame.read_from(x, vec![1, 2, 3])?;
    frame.write_to(y, vec![9, 9])?;
    assert_error!(frame.take::<Box<[u32]>>(x), ErrorKind::Invalid { .. }, "Vec<u32>", "Box<[u32]>");
    assert_error!(frame.write_to(x, vec![5; 3]), ErrorKind::Invalid { .. }, "`x`", "`read_from`");
    assert_error!(frame.read_from(y, vec![5; 3]), ErrorKind::Invalid { .. }, "`y`", "`write_to`");
    for (count, words) in [(4, "4 elements of `x`"), (3, "3 elements of `y`")] {
        frame.set_len(len, count)?;
        let failed = program.run(frame).await.unwrap_err();
        assert!(matches!(failed.error().kind(), ErrorKind::ShapeMismatch { .. }));
        assert!(failed.to_string().contains(words), "{failed}");
        frame = failed.into_inner().unwrap();
    }
    frame.write_to(y, vec![9; 3])?;
    let mut run = program.run(frame);
    drop(run.gate(gate)?);
    let mut frame = run.await.unwrap_err().into_inner().unwrap();
    assert_eq!([frame.take::<Vec<u32>>(x)?, frame.take(y)?], [[1, 2, 3], [9; 3]]);
    Ok(())
}

async fn uploads_take_any_ordinary_memory(gpu: Executor) -> Outcome {
    let shared: Arc<[u32]> = [1, 2, 3].into();
    let buffer = gpu.upload_from("shared", shared.clone()).await?;
    assert_eq!(buffer.range(..1).upload_from(&[7][..]).await?, [7]);
    let stream = gpu.stream()?;
    stream.upload_from(RawBytes(9u32.to_ne_bytes().to_vec()), &buffer.range(2..)).await?;
    assert_eq!((buffer.download().await?, Arc::strong_count(&shared)), (vec![7, 2, 9], 1));
    let failed = gpu.upload_from::<u32, _>("ragged", RawBytes(vec![0u8; 7])).await.unwrap_err();
    assert!(failed.to_string().contains("7 bytes, which are not whole"), "{failed}");
    assert_eq!(failed.into_inner().unwrap().0.len(), 7);
    Ok(())
}

const STATE: usize = 1 << 18;

/// A checkpoint, and the gate before it if there is one.
type Stop = (Option<NodeIndex>, NodeIndex);

/// A state of 1 MiB that goes up by 1 between checkpoints. It waits at a gate before every third.
fn simulation(steps: u32) -> Result<(Graph, Buffer<u32>, Vec<Stop>)> {
    let (mut graph, mut stops) = (Graph::new(), Vec::new());
    let state = graph.buffer::<u32>("state", STATE);
    graph.add(ops::fill(state, 0))?;
    for step in 0..steps {
        let gate = (step % 3 == 2).then(|| graph.add(Op::gate())).transpose()?;
        graph.add(ops::shift(state, 1))?;
        stops.push((gate, graph.add(Op::checkpoint([state.read()]))?));
    }
    Ok((graph, state, stops))
}

async fn checkpoints_reuse_the_memory_of_those_that_were_read(gpu: Executor) -> Outcome {
    let (graph, state, stops) = simulation(20)?;
    let program = load(&gpu, &graph, 1).await?;
    let memory = program.plan().memory();
    assert_eq!((memory.frame.get(), memory.checkpoint.get()), (0, 4 * STATE as u64));
    let (mut run, mut taken) = (program.run(program.frame().await?), Vec::new());
    for (gate, checkpoint) in stops {
        taken.push((gate.map(|it| run.gate(it)).transpose()?, run.checkpoint(checkpoint)));
    }
    let mut kept = None;
    for ((gate, snapshot), step) in taken.into_iter().zip(1..) {
        gate.into_iter().for_each(overlane::Gate::open);
        let snapshot = snapshot.await?;
        assert!(snapshot.as_slice(state)? == [step; STATE]);
        kept.get_or_insert(snapshot);
    }
    run.await?;
    assert!(gpu.tracker().total(Space::Pinned).peak_bytes.get() <= 4 << 20);
    assert_eq!(gpu.tracker().total(Space::Host).peak_bytes.get(), 0, "nothing was copied");
    drop(program);
    assert!(kept.take().unwrap().get(state)? == [1; STATE]);
    all_returned(&gpu).await;
    Ok(())
}

async fn a_checkpoint_with_no_room_fails_alone(gpu: Executor) -> Outcome {
    let (graph, state, stops) = simulation(2)?;
    let program = load(&gpu, &graph, 1).await?;
    gpu.set_budget(Space::Pinned, Bytes::new(3 << 19)).await?;
    let mut run = program.run(program.frame().await?);
    let [first, second] = [0, 1].map(|at| run.checkpoint(stops[at].1));
    run.await?;
    assert_error!(second.await, ErrorKind::OverBudget { .. }, "checkpoints of graph");
    assert!(first.await?.as_slice(state)? == [1; STATE]);
    Ok(())
}

async fn map_overlaps_large_items_unless_the_plan_says_otherwise(
    gpu: Executor,
    sim: Simulator,
) -> Outcome {
    const LEN: usize = 1 << 18;
    let (graph, _, x, y) = doubler(LEN)?;
    let (mut with_state, state) = (graph.clone(), gpu.zeros::<u32>("state", 1).await?);
    let slot = with_state.slot::<u32>("state", 1);
    with_state.assign(slot, slot + x.sum())?;
    let before_loading = gpu.stats().device;
    for (graph, options, bindings, expected) in [
        (&graph, PlanOptions::new().in_flight(1), Bindings::new(), 1),
        (&graph, PlanOptions::new(), Bindings::new(), 3),
        (&with_state, PlanOptions::new(), Bindings::new().bind(slot, &state), 3),
    ] {
        let program = gpu.load_with(graph.plan_with(options)?, bindings).await?;
        let submitted = || gpu.stats().on_streams + gpu.stats().replayed;
        let map = |items: u32| {
            program.map(stream::iter(0..items), move |item, frame| {
                frame[x][LEN - 1] = item;
                Ok::<_, Error>(item)
            })
        };
        // The first items go on while the others' arenas are made ready.
        let mut most = 0;
        for _ in 0..if expected == 1 { 1 } else { 100 } {
            let before = submitted();
            sim.pause(true);
            let checked = tokio::spawn(map(6).for_each(move |result| async move {
                let (item, frame) = result.unwrap();
                assert_eq!(frame[y][LEN - 1], 2 * item);
            }));
            until(|| submitted() > before).await;
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            most = submitted() - before;
            sim.pause(false);
            checked.await?;
            if most >= expected {
                break;
            }
        }
        let arena = gpu.stats().device.get() - before_loading.get();
        assert_eq!((most, arena), (expected, program.plan().memory().device.get()));
    }
    drop(state);
    all_returned(&gpu).await;
    Ok(())
}

async fn map_keeps_to_the_frames_that_a_pinned_budget_holds(gpu: Executor) -> Outcome {
    for (len, options, frames) in [
        (1 << 18, PlanOptions::new(), 2),
        (1 << 18, PlanOptions::new(), 1),
        (1 << 18, PlanOptions::new().in_flight(1), 2),
        (1 << 18, PlanOptions::new().in_flight(1), 1),
        (1024, PlanOptions::new().in_flight(1), 1),
        (1024, PlanOptions::new().in_flight(3), 2),
    ] {
        let (graph, _, x, y) = doubler(len)?;
        let program = load_plan(&gpu, graph.plan_with(options.check(true))?).await?;
        let budget = Bytes::new(frames * program.plan().memory().frame.get());
        gpu.set_budget(Space::Pinned, budget).await?;
        let results = || {
            program.map(stream::iter(0..8), move |item, frame| {
                frame[x].fill(item);
                Ok::<_, Error>(item)
            })
        };
        let doubled =
            results().map_ok(|(item, frame)| (item, frame[y][0])).try_collect::<Vec<_>>().await?;
        assert_eq!(doubled, Vec::from_iter((0..8).map(|item| (item, 2 * item))));
        // Frames that the caller keeps make no room, so the other items fail and do not hang.
        let mut kept = results().collect::<Vec<_>>().await;
        assert_eq!(kept.iter().filter(|it| it.is_ok()).count() as u64, frames);
        assert_error!(kept.remove(7), ErrorKind::OverBudget { .. });
    }
    Ok(())
}

async fn a_refused_run_zeroes_nothing_beyond_its_buffers(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (start, len) = (graph.offset("start", 64), graph.length("len", 64));
    let [first, next, last] = ["first", "next", "last"].map(|name| graph.host::<u32>(name, 64));
    let x = graph.input::<u32>("x", 64);
    for target in [first, last] {
        graph.copy(x.first(len), target.at(start, len))?;
    }
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    [next, x].into_iter().for_each(|buffer| frame[buffer].fill(7));
    frame.set_len(start, 60)?;
    let frame = program.run(frame).await.unwrap_err().into_inner().unwrap();
    assert_eq!([&frame[next], &frame[x]], [[7; 64]; 2]);
    Ok(())
}
