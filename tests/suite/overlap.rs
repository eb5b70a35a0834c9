//! Work that shares a lasting buffer waits only for the ops and the bytes that it conflicts with.
//!
//! No test here measures a time. Each holds some work up, and awaits what must not wait for that.
#![expect(clippy::single_range_in_vec_init, reason = "poison comes as lists of ranges")]

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use futures::future::try_join_all;
use overlane::args::ArgList;
use overlane::profile::{Bound, Cause};
use overlane::testing::Simulator;
use overlane::{
    Bindings, Device, DeviceBuffer, ErrorKind, Executor, Graph, Grid, Kernel, Op, Profile, Program,
    Result, Run, RunOptions, Slot, ops,
};
use tokio::sync::Semaphore;

use crate::harness::{Outcome, Suite, load, runtime, until};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        work_on_other_bytes_passes_a_run_that_is_held,
        a_view_that_moves_conflicts_only_where_it_is,
        runs_meet_only_at_the_op_that_uses_their_slot,
        work_that_has_used_what_a_run_wrote_fails_if_that_run_does,
        a_cancel_does_not_wait_for_earlier_work,
        thousands_of_queued_ranges_keep_their_order,
        the_profile_names_the_buffer_and_the_run,
    );
    tests!(suite.on_simulator:
        a_host_task_never_sees_what_came_from_a_failure,
        long_uploads_take_turns,
    );
    tests!(suite.plain:
        copies_go_on_beside_the_ops_of_other_runs,
        an_upload_that_waits_holds_up_no_other,
        segments_are_cut_only_where_that_is_free,
    );
}

/// Holds up host tasks, without the ordering of a gate.
#[derive(Clone)]
pub struct Turnstile {
    permits: Arc<Semaphore>,
    arrived: Arc<AtomicUsize>,
}

impl Turnstile {
    pub fn new() -> Self {
        Self { permits: Arc::new(Semaphore::new(0)), arrived: Arc::default() }
    }

    /// A host task that waits for a permit, and fails if the turnstile is broken instead.
    pub fn op(&self, args: impl ArgList) -> Op {
        let this = self.clone();
        Op::host_async(args, move |_| {
            let this = this.clone();
            Box::pin(async move {
                this.arrived.fetch_add(1, SeqCst);
                this.permits.acquire().await?.forget();
                Ok(())
            })
        })
    }

    pub async fn reached_by(&self, tasks: usize) {
        until(|| self.arrived.load(SeqCst) >= tasks).await;
    }

    pub fn admit(&self, tasks: usize) {
        self.permits.add_permits(tasks);
    }

    pub fn break_down(&self) {
        self.permits.close();
    }
}

async fn start(program: &Program, slot: Slot<u32>, buffer: &DeviceBuffer<u32>) -> Result<Run> {
    let mut frame = program.frame().await?;
    frame.bind(slot, buffer)?;
    Ok(program.run(frame))
}

/// A program that adds 1 to its slot, after `before` and ahead of `after`.
async fn adder(
    gpu: &Executor,
    len: usize,
    [before, after]: [Option<&Turnstile>; 2],
) -> Result<(Program, Slot<u32>)> {
    let mut graph = Graph::named("adder");
    let slot = graph.slot::<u32>("slot", len);
    let ops = [before.map(|it| it.op(())), Some(ops::shift(slot, 1)), after.map(|it| it.op(()))];
    let nodes = ops.into_iter().flatten().map(|op| graph.add(op)).collect::<Result<Vec<_>>>()?;
    nodes.windows(2).try_for_each(|pair| graph.order(pair[0], pair[1]))?;
    Ok((load(gpu, &graph, 4).await?, slot))
}

async fn work_on_other_bytes_passes_a_run_that_is_held(gpu: Executor) -> Outcome {
    let (pool, turnstile) = (gpu.zeros::<u32>("pool", 12).await?, Turnstile::new());
    let (slow, slow_slot) = adder(&gpu, 4, [Some(&turnstile), None]).await?;
    let (quick, slot) = adder(&gpu, 4, [None, None]).await?;
    let held = start(&slow, slow_slot, &pool.range(..4)).await?;
    for _ in 0..3 {
        start(&quick, slot, &pool.range(4..8)).await?.await?;
    }
    let stream = gpu.stream()?;
    stream.copy(&pool.range(4..6), &pool.range(8..10))?;
    stream.idle().await?;
    pool.range(10..).upload(vec![9, 9]).await?;
    assert_eq!(pool.range(4..).download().await?, [3, 3, 3, 3, 3, 3, 9, 9]);

    let (across, first) =
        (start(&quick, slot, &pool.range(3..7)).await?, pool.range(..1).download());
    assert_eq!(pool.range(7..8).download().await?, [3]);
    assert!(!across.is_finished());
    turnstile.admit(1);
    assert_eq!(first.await?, [1]);
    assert_eq!(pool.range(..8).download().await?, [1, 1, 1, 2, 4, 4, 4, 3]);
    held.await?;
    Ok(())
}

async fn a_view_that_moves_conflicts_only_where_it_is(gpu: Executor) -> Outcome {
    let (mut graph, cache) = (Graph::new(), gpu.zeros::<u32>("cache", 8).await?);
    let (slot, row) = (graph.slot::<u32>("cache", 8), graph.offset("row", 3));
    let gate = graph.add(Op::gate())?;
    graph.add(ops::shift(slot.at(row * 2, 2), 1))?;
    let program = gpu.load_with(graph.plan()?, Bindings::new().bind(slot, &cache)).await?;
    let mut runs = Vec::new();
    for at in [1, 2, 1] {
        let mut frame = program.frame().await?;
        frame.set_len(row, at)?;
        let mut run = program.run(frame);
        runs.push((run.gate(gate)?, run));
    }
    for nth in [1, 0, 0] {
        let (gate, run) = runs.remove(nth);
        gate.open();
        run.await?;
        assert_eq!(cache.range(..2).download().await?, [0, 0]);
    }
    assert_eq!(cache.download().await?, [0, 0, 2, 2, 1, 1, 0, 0]);
    Ok(())
}

async fn runs_meet_only_at_the_op_that_uses_their_slot(gpu: Executor) -> Outcome {
    let (total, [head, tail]) =
        (gpu.zeros::<u32>("total", 1).await?, [(); 2].map(|()| Turnstile::new()));
    let (program, slot) = adder(&gpu, 1, [Some(&head), Some(&tail)]).await?;
    let mut runs = Vec::new();
    for _ in 0..4 {
        runs.push(start(&program, slot, &total).await?);
    }
    head.reached_by(4).await;
    head.admit(4);
    tail.reached_by(4).await;
    tail.admit(4);
    assert_eq!(total.download().await?, [4]);
    assert!(runs.iter().all(Run::is_finished), "a download ends after the runs that it follows");
    Ok(())
}

async fn work_that_has_used_what_a_run_wrote_fails_if_that_run_does(gpu: Executor) -> Outcome {
    let (state, copy) = (gpu.zeros::<u32>("state", 2).await?, gpu.zeros::<u32>("copy", 1).await?);
    let [doomed, sound] = [(); 2].map(|()| Turnstile::new());
    let (first, first_slot) = adder(&gpu, 1, [None, Some(&doomed)]).await?;
    let (second, slot) = adder(&gpu, 2, [None, Some(&sound)]).await?;
    let failing = start(&first, first_slot, &state.range(..1)).await?;
    let (dependent, stream) = (start(&second, slot, &state).await?, gpu.stream()?);
    stream.copy(&state.range(1..), &copy)?;
    let (download, cure) = (state.range(..1).download(), state.range(..1).upload(vec![7]));
    sound.reached_by(1).await;
    sound.admit(1);
    doomed.break_down();
    assert_error!(failing.await, ErrorKind::Task { .. });
    assert_error!(dependent.await, ErrorKind::Poisoned { .. }, "`state`");
    assert_error!(stream.idle().await, ErrorKind::Poisoned { .. });
    assert_error!(download.await, ErrorKind::Poisoned { .. });
    cure.await?;
    assert_eq!([state.poisoned().await?, copy.poisoned().await?], [[1..2], [0..1]]);
    assert_eq!(state.range(..1).download().await?, [7]);
    Ok(())
}

async fn a_host_task_never_sees_what_came_from_a_failure(gpu: Executor, sim: Simulator) -> Outcome {
    let (state, copy) = (gpu.zeros::<u32>("state", 1).await?, gpu.zeros::<u32>("copy", 1).await?);
    // The failing run cannot end, and so leave its poison, before the one at the turnstile has.
    let (other, turnstile) = (gpu.zeros::<u32>("other", 1).await?, Turnstile::new());
    let (slow, slow_slot) = adder(&gpu, 1, [None, Some(&turnstile)]).await?;
    let mut graph = Graph::new();
    let (slot, shared) = (graph.slot::<u32>("state", 1), graph.slot::<u32>("other", 1));
    let kernel = Kernel::cuda("k", "").twin(|_: &mut [u32], _: &[u32]| Err("it went wrong"));
    // SAFETY: the twin touches nothing.
    unsafe { graph.launch(&kernel, Grid::new(1, 1), (slot.update(), shared.read())) }?;
    let bindings = Bindings::new().bind(slot, &state).bind(shared, &other);
    let failing = gpu.load_with(graph.plan()?, bindings).await?;
    let (mut graph, calls) = (Graph::new(), Arc::<AtomicUsize>::default());
    let (slot, host, counter) =
        (graph.slot::<u32>("copy", 1), graph.host("host", 1), calls.clone());
    graph.copy(slot, host)?;
    graph.add(Op::host([host.read()], move |_: &[u32]| _ = counter.fetch_add(1, SeqCst)))?;
    let reader = load(&gpu, &graph, 1).await?;

    let held = start(&slow, slow_slot, &other).await?;
    turnstile.reached_by(1).await;
    sim.pause(true);
    let (failed, stream) = (failing.run(failing.frame().await?), gpu.stream()?);
    stream.copy(&state, &copy)?;
    let read = start(&reader, slot, &copy).await?;
    sim.pause(false);
    tokio::time::sleep(Duration::from_millis(50)).await;
    turnstile.admit(1);
    held.await?;
    assert_error!(failed.await, ErrorKind::Task { .. });
    assert_error!(read.await, ErrorKind::Poisoned { .. }, "`copy`");
    assert_eq!(calls.load(SeqCst), 0);
    Ok(())
}

async fn a_cancel_does_not_wait_for_earlier_work(gpu: Executor) -> Outcome {
    let (state, [stuck, head]) =
        (gpu.zeros::<u32>("state", 1).await?, [(); 2].map(|()| Turnstile::new()));
    let (first, first_slot) = adder(&gpu, 1, [Some(&stuck), None]).await?;
    let (second, slot) = adder(&gpu, 1, [Some(&head), None]).await?;
    let held = start(&first, first_slot, &state).await?;
    let (waiting, running) =
        (start(&second, slot, &state).await?, start(&second, slot, &state).await?);
    head.reached_by(2).await;
    head.admit(1);
    for run in [waiting, running] {
        let failed = run.cancel().await.unwrap_err();
        assert!(matches!(failed.error().kind(), ErrorKind::Cancelled { .. }), "{failed}");
        assert!(failed.into_inner().is_some());
    }
    stuck.admit(1);
    held.await?;
    assert_eq!(state.download().await?, [1]);
    Ok(())
}

async fn thousands_of_queued_ranges_keep_their_order(gpu: Executor) -> Outcome {
    const LEN: usize = 1500;
    let (buffer, turnstile) = (gpu.upload("rows", vec![0u32; LEN]).await?, Turnstile::new());
    let (program, slot) = adder(&gpu, 1, [Some(&turnstile), None]).await?;
    let (held, stream) = (start(&program, slot, &buffer.range(..1)).await?, gpu.stream()?);
    for at in 1..LEN {
        stream.copy(&buffer.range(at - 1..at), &buffer.range(at..at + 1))?;
    }
    let reads = [3, LEN - 1].map(|at| buffer.range(at..at + 1).download());
    let overwrite = buffer.range(2..4).upload(vec![5, 5]);
    turnstile.admit(1);
    for read in reads {
        assert_eq!(read.await?, [1]);
    }
    overwrite.await?;
    assert_eq!(buffer.download().await?, [&[1, 1, 5, 5][..], &[1; LEN - 4]].concat());
    held.await?;
    Ok(())
}

async fn the_profile_names_the_buffer_and_the_run(gpu: Executor) -> Outcome {
    let (state, turnstile) = (gpu.zeros::<u32>("kv <cache>", 1).await?, Turnstile::new());
    let (slow, slow_slot) = adder(&gpu, 1, [Some(&turnstile), None]).await?;
    let mut graph = Graph::named("decode");
    let slot = graph.slot::<u32>("kv", 1);
    graph.add(ops::shift(slot, 1))?;
    let quick = gpu.load_with(graph.plan()?, Bindings::new().bind(slot, &state)).await?;
    let profiled = RunOptions::new().profile(true);
    let frame = quick.run_with(quick.frame().await?, profiled.clone()).await?;

    let profiler = gpu.profiler(100);
    let held = start(&slow, slow_slot, &state).await?;
    let run = quick.run_with(frame, profiled);
    tokio::time::sleep(Duration::from_millis(500)).await;
    turnstile.admit(1);
    held.await?;
    let (alone, both) = (run.await?.profile().await?, profiler.finish().await?);
    assert_eq!(alone.bound(), Some(Bound::LastingBuffer), "{alone}");
    for (profile, run, words) in [(alone, None, "an earlier run"), (both, Some("adder"), "run 0")] {
        let phrase = format!("`kv <cache>`, in use by {words} of `adder`");
        let profile = Profile::from_json(&profile.to_json())?;
        let gap = profile.gaps().find(|gap| gap.before().run().graph() == "decode").unwrap();
        assert_eq!(gap.cause(), Cause::LastingBuffer, "{profile}");
        let wait = gap.buffer_wait().unwrap();
        assert_eq!((wait.buffer(), wait.run().map(|it| it.graph())), ("kv <cache>", run));
        assert_eq!(wait.to_string(), phrase);
        assert!(profile.to_string().matches(&phrase).count() == 2, "{profile}");
        assert!(profile.to_html().contains(&phrase.replace('<', "\\u003c")));
    }
    Ok(())
}

/// Three runs can only end if the first op of the third, the second op of the second and the last op of
/// the first are all under way at once.
fn copies_go_on_beside_the_ops_of_other_runs() -> Outcome {
    let (gpu, mut graph) = (Executor::open(Device::Cpu)?, Graph::new());
    let (x, y) = (graph.input::<u32>("x", 1), graph.output::<u32>("y", 1));
    let (total, nth) = (graph.slot::<u32>("total", 1), graph.scalar::<u32>("nth", ..));
    let ([before, after], meeting) =
        ([(); 2].map(|()| graph.buffer("b", 1)), Arc::new(Barrier::new(3)));
    for (from, to, meets) in [(*x, *before, 2), (*total, *after, 1), (*after, *y, 0)] {
        if meets == 1 {
            graph.add(ops::add(before, total, total))?;
        }
        let meeting = meeting.clone();
        let kernel = Kernel::cuda("k", "").twin(move |to: &mut [u32], from: &[u32], nth: u32| {
            (nth == meets).then(|| meeting.wait());
            to[0] = from[0];
        });
        // SAFETY: the twin touches one element of each view.
        let op = unsafe { Op::launch(&kernel, Grid::new(1, 1), (to.write(), from.read(), nth)) };
        graph.add(op.cost(Duration::from_millis(1)))?;
    }
    runtime().block_on(async {
        let (program, state) = (load(&gpu, &graph, 3).await?, gpu.zeros("total", 1).await?);
        let mut runs = Vec::new();
        for at in 0..3 {
            let mut frame = program.frame().await?;
            frame[x][0] = 10 + at;
            frame.set(nth, at)?;
            frame.bind(total, &state)?;
            runs.push(program.run(frame));
        }
        for (run, expected) in runs.into_iter().zip([10, 21, 33]) {
            assert_eq!(run.await?[y], [expected]);
        }
        Ok(())
    })
}

/// Its first segment is an upload of 8 MiB, and its second adds one element of that to the slot.
async fn uploader(gpu: &Executor, in_flight: usize) -> Result<(Program, Slot<u32>)> {
    let mut graph = Graph::new();
    let (x, total) = (graph.input::<u32>("x", 2 << 20), graph.slot::<u32>("total", 1));
    graph.assign(total, total + x.range(..1) + 1)?;
    Ok((load(gpu, &graph, in_flight).await?, total))
}

async fn long_uploads_take_turns(gpu: Executor, sim: Simulator) -> Outcome {
    let ((program, total), mut frames) = (uploader(&gpu, 8).await?, Vec::new());
    for _ in 0..8 {
        let mut frame = program.frame().await?;
        frame.bind(total, &gpu.zeros("total", 1).await?)?;
        frames.push(frame);
    }
    // The first two rounds make each instance's probes and recordings.
    for round in 0..4 {
        let (profiler, is_warm) = (gpu.profiler(100), round > 1);
        sim.pause(is_warm);
        let mut runs = Vec::new();
        for frame in frames {
            let submitted = || gpu.stats().replayed + gpu.stats().on_streams;
            let before = submitted();
            runs.push(program.run(frame));
            until(|| submitted() == before + 2).await;
        }
        sim.pause(false);
        frames = try_join_all(runs).await.map_err(overlane::Error::from)?;
        let profile = profiler.finish().await?;
        let uploads = profile.runs().flat_map(|run| run.ops().find(|op| op.name() == "upload x"));
        let times = Vec::from_iter(uploads.flat_map(|op| [op.start(), op.end()]));
        assert!(times.len() == 16 && times.is_sorted(), "{times:?}");
    }
    Ok(())
}

fn an_upload_that_waits_holds_up_no_other() -> Outcome {
    let (gpu, mut graph, meeting) =
        (Executor::open(Device::Cpu)?, Graph::new(), Arc::new(Barrier::new(2)));
    let (x, inside) = (graph.output::<u32>("x", 1), meeting.clone());
    let kernel =
        Kernel::cuda("k", "").twin(move |_: &mut [u32]| _ = [inside.wait(), inside.wait()]);
    // SAFETY: the twin touches nothing.
    unsafe { graph.launch(&kernel, Grid::new(1, 1), [x.write()]) }?;
    runtime().block_on(async {
        let (slow, (program, total)) = (load(&gpu, &graph, 1).await?, uploader(&gpu, 2).await?);
        let (mut first, mut second) = (program.frame().await?, program.frame().await?);
        let totals = [gpu.zeros("first", 1).await?, gpu.zeros("second", 1).await?];
        first.bind(total, &totals[0])?;
        second.bind(total, &totals[1])?;
        let held = slow.run(slow.frame().await?);
        meeting.wait();
        let behind = program.run_after(first, &held);
        until(|| gpu.stats().on_streams == 3).await;
        program.run(second).await?;
        assert_eq!(totals[1].download().await?, [1]);
        meeting.wait();
        behind.await?;
        assert_eq!(totals[0].download().await?, [1]);
        Ok(())
    })
}

fn segments_are_cut_only_where_that_is_free() -> Outcome {
    // The segments of `chunks` inputs that are added to a slot, which is then downloaded.
    let segments = |chunks: usize, len: usize, is_written: bool| -> Result<usize> {
        let mut graph = Graph::new();
        let (slot, y) = (graph.slot::<f32>("slot", len), graph.output::<f32>("y", len));
        for _ in 0..chunks {
            let x = graph.input::<f32>("x", len);
            graph.add(ops::add(x, slot, if is_written { *slot } else { *y }))?;
        }
        if is_written {
            graph.copy(slot, y)?;
        }
        let plan = graph.plan()?;
        plan.check()?;
        assert!(plan.makespan() <= plan.critical_path() * chunks as u32 + Duration::from_micros(9));
        let profile: serde_json::Value = serde_json::from_str(&plan.profile().to_json()).unwrap();
        Ok(profile["programs"][0]["segments"].as_array().unwrap().len())
    };
    assert_eq!(segments(1, 8 << 20, true)?, 3);
    assert_eq!(segments(1, 1 << 10, true)?, 1, "small copies are not worth a launch");
    assert_eq!(segments(1, 8 << 20, false)?, 1, "readers do not conflict");
    assert_eq!(segments(64, 8 << 20, true)?, 1, "the copies overlap within the run");
    Ok(())
}
