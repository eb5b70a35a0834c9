//! Traps, failed calls and memory that runs out.

use std::time::{Duration, Instant};

use overlane::testing::Simulator;
use overlane::{Device, ErrorKind, Executor, Graph, Grid, Op, PlanOptions, Space, ops};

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
    tests!(suite.plain: a_failure_of_any_one_call_gives_an_error_and_loses_no_memory);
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
