//! Traps, failed calls and memory that runs out.

use std::time::{Duration, Instant};

use overlane::testing::Simulator;
use overlane::{
    Bindings, Communicator, CommunicatorId, Device, DeviceGroup, ErrorKind, Executor, Graph, Grid,
    Op, PlanOptions, Resident, RunOptions, Space, ops,
};

use crate::harness::{Outcome, Suite, all_returned, load, runtime};
use crate::kernels;
use crate::lasting::counter;
use crate::random::Case;
use crate::runs::{check_case, doubler};
use crate::streams::increment;

pub fn register(suite: &mut Suite) {
    tests!(suite.on_simulator: a_simulated_trap_fails_every_waiter);
    tests!(suite.alone_on_cuda: a_real_trap_fails_every_waiter);
    tests!(suite.everywhere: running_out_of_memory_names_the_owners_and_harms_nothing);
    tests!(suite.plain: a_failure_of_any_one_call_gives_an_error_and_loses_no_memory, every_call_of_every_feature_fails_in_turn);
}

/// Starts 1,000 waiters of all kinds behind `culprit`, lets `trap` fault the device, and checks that
/// they all fail promptly, as does all that comes later.
async fn every_waiter_fails(
    gpu: &Executor,
    culprit: &Graph,
    hold: impl Fn(),
    trap: impl AsyncFn(),
) -> Outcome {
    let state = gpu.zeros::<u32>("state", 1).await?;
    let (culprit, program, stream) =
        (load(gpu, culprit, 1).await?, counter(gpu, &state, 0).await?, gpu.stream()?);
    let mut gated = Graph::new();
    let gate = gated.add(Op::gate())?;
    let gated = load(gpu, &gated, 1).await?;
    let (spare, mut at_gate) = (program.frame().await?, gated.run(gated.frame().await?));
    let _shut = at_gate.gate(gate)?;

    hold();
    let first = culprit.run(culprit.frame().await?);
    stream.wait_for(&first)?;
    let mut waiters = Vec::new();
    for _ in 0..500 {
        let (run, idle) = (program.run_after(program.frame().await?, &first), stream.idle());
        waiters.push(tokio::spawn(async { run.await.map(drop).map_err(overlane::Error::from) }));
        waiters.push(tokio::spawn(idle));
    }
    trap().await;
    let known = Instant::now();
    for waiter in waiters {
        assert_error!(waiter.await?, ErrorKind::DeviceFault { .. });
    }
    assert!(
        known.elapsed() < Duration::from_millis(if cfg!(debug_assertions) { 1000 } else { 100 }),
        "{:?}",
        known.elapsed()
    );
    assert!(
        first.await.unwrap_err().into_inner().is_some(),
        "the device has stopped, so the frame comes back"
    );
    assert_error!(at_gate.await, ErrorKind::DeviceFault { .. });
    assert_error!(program.run(spare).await, ErrorKind::DeviceFault { .. });
    assert_error!(increment(&stream, &state, 0), ErrorKind::DeviceFault { .. });
    assert_error!(stream.is_idle(), ErrorKind::DeviceFault { .. });
    assert_error!(gpu.zeros::<u8>("later", 1).await, ErrorKind::DeviceFault { .. });
    assert_error!(gpu.idle().await, ErrorKind::DeviceFault { .. });
    assert_error!(gpu.check(), ErrorKind::DeviceFault { .. });
    Ok(())
}

async fn a_simulated_trap_fails_every_waiter(gpu: Executor, device: Simulator) -> Outcome {
    every_waiter_fails(&gpu, &doubler(4)?.0, || device.pause(true), async || device.trap()).await?;
    all_returned(&gpu).await;
    Ok(())
}

async fn a_real_trap_fails_every_waiter(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    // SAFETY: the kernel touches no memory.
    unsafe { graph.launch(&kernels::named("trap_after"), Grid::new(1, 1), [300_000u32]) }?;
    // Another executor on the same context tells when the driver knows, and does not tell the first.
    let witness = Executor::open(Device::AnyCuda)?;
    let until_known = async || {
        while witness.check().is_ok() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    every_waiter_fails(&gpu, &graph, || {}, until_known).await
}

async fn running_out_of_memory_names_the_owners_and_harms_nothing(gpu: Executor) -> Outcome {
    const TOO_MUCH: usize = 1 << 44;
    let held = gpu.upload("the big one", vec![7u8; 1 << 20]).await?;
    assert_error!(
        gpu.zeros::<u8>("more", TOO_MUCH).await,
        ErrorKind::OutOfMemory { space: Space::Device, free: Some(_), .. },
        "16.00 TiB",
        "`the big one` (1.00 MiB)",
    );
    assert_error!(gpu.zeros::<u64>("overflow", usize::MAX).await, ErrorKind::Limit { .. });

    let mut graph = Graph::new();
    graph.host::<u8>("host", TOO_MUCH);
    assert_error!(
        load(&gpu, &graph, 1).await?.frame().await,
        ErrorKind::OutOfMemory { space: Space::Pinned, .. }
    );
    let x = graph.buffer::<u8>("x", TOO_MUCH);
    graph.add(ops::fill(x, 0))?;
    assert_error!(load(&gpu, &graph, 1).await, ErrorKind::OutOfMemory { space: Space::Device, .. });
    assert_eq!(held.range(..2).download().await?, [7, 7]);
    Ok(())
}

fn a_failure_of_any_one_call_gives_an_error_and_loses_no_memory() -> Outcome {
    let runtime = runtime();
    for case in [Case::new(4), Case::new(15)] {
        for call in (0..).map(|step: u64| step + step * step / 40) {
            let device = Simulator::new(call);
            let gpu = device.executor(1 << 30);
            device.fail_after(call);
            let result = runtime.block_on(check_case(&gpu, &case, PlanOptions::new().in_flight(2)));
            // The error has a frame in it.
            let result = result.map_err(|error| error.to_string());
            runtime.block_on(all_returned(&gpu));
            if device.will_fail() {
                assert!(call > 50);
                result?;
                break;
            }
            let error = result.expect_err("a call failed");
            assert!(error.contains("a simulated failure"), "call {call}: {error}");
            runtime.block_on(check_case(&gpu, &case, PlanOptions::new()))?;
        }
    }
    Ok(())
}

/// Lasting buffers, a stream, a loop, a host task, a region, a collective, a profile, a second device,
/// replays with new inputs, and freeing.
async fn a_little_of_everything(group: &DeviceGroup) -> overlane::Result<()> {
    let gpu = &group.executors()[0];
    let ranks =
        Communicator::join(gpu, &CommunicatorId::new(gpu)?, 0, 1, Duration::from_secs(60)).await?;
    let (state, stream) = (gpu.upload("state", vec![1u32]).await?, gpu.stream()?);
    increment(&stream, &state, 0)?;
    stream.idle().await?;

    let mut graph = Graph::new();
    let (x, slot, host) =
        (graph.input::<u32>("x", 1), graph.slot::<u32>("state", 1), graph.host::<u32>("host", 1));
    graph.add(ops::add(x, slot, slot))?;
    graph.add(ops::collective::all_reduce(slot, ops::collective::Reduction::Sum))?;
    graph.copy(slot, host)?;
    graph.add(Op::host([host.update()], |host: &mut [u32]| host[0] += 1))?;
    graph.copy(host, slot)?;
    graph.repeat_while("loop", slot, 2, |body| body.add(ops::shift(slot, 1)))?;
    let mut spread = graph.clone();
    spread.add(ops::scale(slot, 1).on(1))?;
    let plans = [
        graph.plan_with(PlanOptions::new().resident(Resident::Always))?,
        spread.plan_with(group.plan_options().peer_to_peer(false))?,
    ];
    for plan in plans {
        let program =
            group.load_with(plan, Bindings::new().bind(slot, &state).communicator(&ranks)).await?;
        for profile in [false, false, true] {
            let mut frame = program.frame().await?;
            frame[x][0] = 7;
            let frame = program.run_with(frame, RunOptions::new().profile(profile)).await?;
            if profile {
                frame.profile().await?;
            }
        }
    }
    assert_eq!(state.download().await?, [62]);
    gpu.trim().await
}

fn every_call_of_every_feature_fails_in_turn() -> Outcome {
    let (runtime, mut errors) = (runtime(), 0);
    for call in 0.. {
        let device = Simulator::new(call);
        let group = DeviceGroup::new([(); 2].map(|()| device.executor(1 << 30)))?;
        device.fail_after(call);
        let result = runtime.block_on(a_little_of_everything(&group));
        group.executors().iter().for_each(|gpu| runtime.block_on(all_returned(gpu)));
        if device.will_fail() {
            // A signal that the watcher could not enqueue is tried again, and is no error.
            assert!(call > 150 && errors + 10 > call, "{errors} errors of {call}");
            return Ok(result?);
        }
        if let Err(error) = result {
            assert!(error.to_string().contains("a simulated failure"), "call {call}: {error}");
            errors += 1;
        }
        runtime.block_on(a_little_of_everything(&group))?;
    }
    Ok(())
}
