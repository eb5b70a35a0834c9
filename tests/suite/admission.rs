//! The executor's budgets: what is admitted, what waits its turn, and what is refused.

use std::time::Duration;

use futures::FutureExt;
use overlane::testing::Simulator;
use overlane::{
    Bindings, Bytes, Device, DeviceBuffer, Error, ErrorKind, Executor, Gate, Graph, Op, Pending,
    Plan, PlanOptions, Program, Run, Space, ops,
};

use crate::harness::{Outcome, Suite, all_returned, runtime};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        a_program_is_admitted_whole_or_refused_with_the_holders,
        frames_and_host_buffers_have_a_budget_of_their_own,
        a_budget_can_change_but_not_below_what_is_held,
        copies_make_do_with_the_pinned_memory_that_is_left,
        nothing_waits_for_memory_behind_a_shut_gate,
        many_tasks_under_a_tight_budget_all_end,
    );
    tests!(suite.on_simulator:
        a_load_waits_for_the_runs_of_a_dropped_program,
        a_frame_waits_for_a_dropped_run_but_not_for_a_held_one,
        waiters_go_in_order_and_a_dropped_one_gives_up_its_turn,
        a_gate_elsewhere_does_not_stop_a_wait,
        a_fault_ends_every_wait,
        a_shutdown_ends_every_wait,
    );
    tests!(suite.plain: spare_memory_never_takes_the_total_over_the_budget);
}

const KIB: usize = 1024;

fn budget(gpu: &Executor, space: Space, kib: usize) -> Pending<()> {
    gpu.set_budget(space, Bytes::new((kib * KIB) as u64))
}

/// Its arena and its frame each take `kib`.
fn plan(name: &str, kib: usize, in_flight: usize) -> overlane::Result<Plan> {
    let mut graph = Graph::named(name);
    let y = graph.output::<u8>("y", kib * KIB);
    graph.add(ops::fill(y, 1))?;
    graph.plan_with(PlanOptions::new().in_flight(in_flight))
}

fn at_once<T, E>(pending: Pending<T, E>) -> Result<T, E> {
    pending.now_or_never().expect("it should not wait")
}

async fn is_waiting<T>(pending: &mut Pending<T>) -> bool {
    tokio::time::timeout(Duration::from_millis(20), pending).await.is_err()
}

/// Pauses the device with buffers of these sizes that only copies in flight hold.
async fn leave_to_copies(gpu: &Executor, device: &Simulator, kibs: &[usize]) -> Outcome {
    let mut buffers = Vec::new();
    for kib in kibs {
        buffers.push(gpu.zeros::<u8>("leaving", kib * KIB).await?);
    }
    device.pause(true);
    let stream = gpu.stream()?;
    buffers.iter().try_for_each(|buffer| stream.copy(&buffer.range(..1), &buffer.range(1..2)))?;
    Ok(())
}

async fn a_program_is_admitted_whole_or_refused_with_the_holders(gpu: Executor) -> Outcome {
    budget(&gpu, Space::Device, 10).await?;
    let idle = gpu.load(plan("idle", 2, 2)?).await?;
    assert_error!(
        at_once(gpu.load(plan("large", 3, 3)?)),
        ErrorKind::OverBudget { space: Space::Device, .. },
        "budget of 10.00 KiB",
        "room for 9.00 KiB",
        "`arena of idle` (4.00 KiB)",
    );
    assert_eq!(gpu.tracker().total(Space::Device).peak_count, 2, "no arena of it was made");
    let _fits_exactly = gpu.load(plan("fitting", 3, 2)?).await?;
    let failed = at_once(gpu.upload("one more", vec![7u8])).unwrap_err();
    assert_eq!(failed.into_inner().unwrap(), [7]);

    let ended = idle.run(idle.frame().await?);
    gpu.idle().await?;
    assert_error!(at_once(gpu.zeros::<u8>("x", 1)), ErrorKind::OverBudget { .. });
    drop(idle);
    gpu.zeros::<u8>("in its place", 4 * KIB).await?;
    ended.await?;
    Ok(())
}

async fn frames_and_host_buffers_have_a_budget_of_their_own(gpu: Executor) -> Outcome {
    budget(&gpu, Space::Pinned, 5).await?;
    let (program, host) = (gpu.load(plan("p", 2, 8)?).await?, gpu.host_buffer("host", 4).await?);
    let mut frames = vec![program.frame().await?, program.frame().await?];
    assert_error!(
        at_once(program.frame()),
        ErrorKind::OverBudget { space: Space::Pinned, .. },
        "`frames of p` (4.00 KiB), `host` (4 B)"
    );
    host.set(&[1u8, 2]).await?;
    assert_error!(host.set(&[0; KIB]).await, ErrorKind::OverBudget { .. });
    assert_eq!(*host.as_slice()?, [1, 2]);
    frames.pop();
    program.run(program.frame().await?).await?;
    Ok(())
}

async fn a_budget_can_change_but_not_below_what_is_held(gpu: Executor) -> Outcome {
    let _held = gpu.zeros::<u8>("held", 4 * KIB).await?;
    drop(gpu.zeros::<u8>("spare", 64 * KIB).await?);
    assert_error!(budget(&gpu, Space::Device, 3).await, ErrorKind::OverBudget { .. }, "`held`");
    assert_error!(budget(&gpu, Space::Host, 3).await, ErrorKind::Invalid { .. });
    assert_eq!(gpu.budget(Space::Device), None);
    budget(&gpu, Space::Device, 4).await?;
    assert_eq!((gpu.budget(Space::Device), gpu.stats().spare.get()), (Some(Bytes::new(4096)), 0));
    assert_error!(gpu.zeros::<u8>("more", 1).await, ErrorKind::OverBudget { .. });
    gpu.set_budget(Space::Device, None).await?;
    gpu.zeros::<u8>("more", 1).await?;
    Ok(())
}

async fn copies_make_do_with_the_pinned_memory_that_is_left(gpu: Executor) -> Outcome {
    budget(&gpu, Space::Pinned, 24).await?;
    let data: Vec<u32> = (0..50_001).collect();
    let buffer = gpu.upload("large", data.clone()).await?;
    for download in [(); 8].map(|()| buffer.download()) {
        assert!(download.await? == data);
    }
    assert!(gpu.tracker().total(Space::Pinned).peak_bytes.get() <= 24 << 10);
    let _all = gpu.host_buffer::<u8>("all of it", 24 * KIB).await?;
    assert_error!(buffer.download().await, ErrorKind::OverBudget { .. }, "`all of it`");
    Ok(())
}

/// A run that fills `state` once its gate is opened. Its arena takes 1 KiB.
async fn gated(gpu: &Executor, state: &DeviceBuffer<u8>) -> overlane::Result<(Run, Gate, Program)> {
    let mut graph = Graph::named("gated");
    let (slot, x) = (graph.slot::<u8>("state", KIB), graph.buffer::<u8>("x", KIB));
    let gate = graph.add(Op::gate())?;
    graph.add(ops::fill(x, 1))?;
    graph.copy(x, slot)?;
    let plan = graph.plan_with(PlanOptions::new().in_flight(1))?;
    let program = gpu.load_with(plan, Bindings::new().bind(slot, state)).await?;
    let mut run = program.run(program.frame().await?);
    let gate = run.gate(gate)?;
    Ok((run, gate, program))
}

async fn nothing_waits_for_memory_behind_a_shut_gate(gpu: Executor) -> Outcome {
    let state = gpu.zeros::<u8>("state", KIB).await?;
    let (run, gate, program) = gated(&gpu, &state).await?;

    // Behind it on a buffer, through a marker, and through a marker of another executor.
    let copied = gpu.zeros::<u8>("copied", KIB).await?;
    gpu.stream()?.copy(&state, &copied)?;
    let elsewhere = Executor::open(Device::Cpu)?;
    let (foreign, foreign_gate, _) = gated(&elsewhere, &elsewhere.zeros("x", KIB).await?).await?;
    let last = gpu.zeros::<u8>("last", KIB).await?;
    for earlier in [&run, &foreign] {
        let follower = gpu.load(plan("follower", 1, 1)?).await?;
        drop(follower.run_after(follower.frame().await?, earlier));
        // This one waits only for the arena that the one before it has.
        let (stream, queued) = (gpu.stream()?, follower.run(follower.frame().await?));
        stream.wait_for(&queued)?;
        stream.copy(&last.range(..1), &last.range(1..2))?;
    }
    drop((run, program, state, copied, last));

    budget(&gpu, Space::Device, 6).await?;
    assert_error!(at_once(gpu.zeros::<u8>("x", 1)), ErrorKind::OverBudget { .. }, "`copied`");
    budget(&gpu, Space::Pinned, 4).await?;
    assert_error!(at_once(gpu.host_buffer::<u8>("x", 1)), ErrorKind::OverBudget { .. });
    gate.open();
    foreign_gate.open();
    gpu.zeros::<u8>("all of it", 6 * KIB).await?;
    Ok(())
}

async fn many_tasks_under_a_tight_budget_all_end(gpu: Executor) -> Outcome {
    budget(&gpu, Space::Device, 16).await?;
    budget(&gpu, Space::Pinned, 16).await?;
    let task = async |gpu: Executor, seed| {
        let (mut random, mut admitted) = (fastrand::Rng::with_seed(seed), 0);
        for _ in 0..100 {
            let plan = plan("task", random.usize(1..=4), random.usize(1..=2))?;
            let started = async {
                let program = gpu.load(plan).await?;
                Ok::<_, Error>(program.run(program.frame().await?))
            };
            match started.await {
                Ok(run) if random.bool() => drop(run.await?),
                Ok(_dropped) => admitted += 1,
                Err(error) if matches!(error.kind(), ErrorKind::OverBudget { .. }) => {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(admitted)
    };
    let tasks = (0..4).map(|seed| tokio::spawn(task(gpu.clone(), seed)));
    let admitted = futures::future::try_join_all(tasks).await?.into_iter();
    assert!(admitted.sum::<Result<u32, _>>()? > 0);
    all_returned(&gpu).await;
    for space in [Space::Device, Space::Pinned] {
        assert!(gpu.tracker().total(space).peak_bytes.get() <= 16 << 10, "{}", gpu.tracker());
    }
    gpu.load(plan("all of it", 16, 1)?).await?.frame().await?;
    Ok(())
}

async fn a_load_waits_for_the_runs_of_a_dropped_program(gpu: Executor, sim: Simulator) -> Outcome {
    budget(&gpu, Space::Device, 8).await?;
    let mut graph = Graph::named("old");
    let (slot, y) = (graph.slot::<u8>("weights", 4 * KIB), graph.output::<u8>("y", 4 * KIB));
    graph.copy(slot, y)?;
    let bindings = Bindings::new().bind(slot, &gpu.upload("weights", vec![3; 4 * KIB]).await?);
    let old = gpu.load_with(graph.plan_with(PlanOptions::new().in_flight(1))?, bindings).await?;
    sim.pause(true);
    let runs = [old.run(old.frame().await?), old.run(old.frame().await?)];
    assert_error!(at_once(gpu.load(plan("new", 8, 1)?)), ErrorKind::OverBudget { .. }, "of old");
    drop(old);
    let mut new = gpu.load(plan("new", 8, 1)?);
    assert!(is_waiting(&mut new).await);
    sim.pause(false);
    // The runs are neither awaited nor dropped until then.
    new.await?;
    for run in runs {
        assert_eq!(run.await?[y], [3; 4 * KIB]);
    }
    assert_eq!(gpu.tracker().total(Space::Device).peak_bytes.get(), 8 << 10);
    Ok(())
}

async fn a_frame_waits_for_a_dropped_run_but_not_for_a_held_one(
    gpu: Executor,
    device: Simulator,
) -> Outcome {
    budget(&gpu, Space::Pinned, 4).await?;
    let program = gpu.load(plan("p", 4, 1)?).await?;
    device.pause(true);
    let run = program.run(program.frame().await?);
    assert_error!(at_once(program.frame()), ErrorKind::OverBudget { .. }, "`frames of p`");
    drop(run);
    let mut frame = program.frame();
    assert!(is_waiting(&mut frame).await);
    assert_error!(at_once(program.frame()), ErrorKind::OverBudget { .. });
    device.pause(false);
    program.run(frame.await?).await?;
    Ok(())
}

async fn waiters_go_in_order_and_a_dropped_one_gives_up_its_turn(
    gpu: Executor,
    device: Simulator,
) -> Outcome {
    budget(&gpu, Space::Device, 10).await?;
    leave_to_copies(&gpu, &device, &[8]).await?;
    let mut large = gpu.load(plan("large", 6, 1)?);
    let mut small = gpu.load(plan("small", 2, 1)?);
    assert!(is_waiting(&mut large).await);
    assert!(is_waiting(&mut small).await, "it would fit, but it is not its turn");
    assert_error!(
        at_once(gpu.zeros::<u8>("one too many", 3 * KIB)),
        ErrorKind::OverBudget { .. },
        "`arena of large` (6.00 KiB)"
    );
    drop(large);
    let _small = small.await?;

    let mut raised = gpu.load(plan("raised", 1, 1)?);
    assert!(is_waiting(&mut raised).await);
    budget(&gpu, Space::Device, 11).await?;
    let (_raised, last) = (raised.await?, gpu.zeros::<u8>("last", 8 * KIB));
    device.pause(false);
    last.await?;
    Ok(())
}

async fn a_gate_elsewhere_does_not_stop_a_wait(gpu: Executor, device: Simulator) -> Outcome {
    budget(&gpu, Space::Device, 6).await?;
    let _shut = gated(&gpu, &gpu.zeros("state", KIB).await?).await?;
    leave_to_copies(&gpu, &device, &[2, 2]).await?;
    let mut waiter = gpu.zeros::<u8>("waiter", 4 * KIB);
    assert!(is_waiting(&mut waiter).await);
    device.pause(false);
    waiter.await?;
    Ok(())
}

/// The errors of 4,000 waiters, after `end`.
async fn ended_by(gpu: &Executor, device: &Simulator, end: impl Fn()) -> Vec<Error> {
    budget(gpu, Space::Device, 1000).await.unwrap();
    leave_to_copies(gpu, device, &[1000]).await.unwrap();
    let waiters: Vec<_> = (0..4000).map(|_| gpu.upload("waiter", vec![5u8])).collect();
    end();
    let mut errors = Vec::new();
    for waiter in waiters {
        let failed = waiter.await.unwrap_err();
        errors.push(failed.error().clone());
        assert_eq!(failed.into_inner().unwrap(), [5]);
    }
    errors
}

async fn a_fault_ends_every_wait(gpu: Executor, device: Simulator) -> Outcome {
    let errors = ended_by(&gpu, &device, || device.trap()).await;
    assert!(errors.iter().all(|error| matches!(error.kind(), ErrorKind::DeviceFault { .. })));
    Ok(())
}

async fn a_shutdown_ends_every_wait(gpu: Executor, device: Simulator) -> Outcome {
    let errors = ended_by(&gpu, &device, || drop(gpu.shutdown())).await;
    assert!(errors.iter().all(|error| matches!(error.kind(), ErrorKind::ShutDown)));
    device.pause(false);
    all_returned(&gpu).await;
    Ok(())
}

fn spare_memory_never_takes_the_total_over_the_budget() -> Outcome {
    let (gpu, mut random) = (Simulator::new(1).executor(1 << 20), fastrand::Rng::with_seed(1));
    runtime().block_on(async {
        budget(&gpu, Space::Device, 64).await?;
        let mut held = std::collections::VecDeque::new();
        for _ in 0..300 {
            held.truncate(3);
            held.push_front(gpu.zeros::<u8>("buffer", random.usize(1..=16 * KIB)).await?);
            assert!((1 << 20) - gpu.free_memory()?.get() <= 64 << 10, "{:?}", gpu.footprint());
        }
        Ok(())
    })
}
