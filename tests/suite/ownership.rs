//! Futures, programs and executors may be dropped at any time.

use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures::FutureExt;
use overlane::testing::Simulator;
use overlane::{DeviceBuffer, Error, ErrorKind, Executor, Frame, Pending, Program, Run, Stream};

use crate::harness::{Outcome, Suite, all_returned, load, runtime};
use crate::lasting::counter;
use crate::runs::doubler;

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        a_run_dropped_at_any_stage_goes_on_and_returns_its_memory,
        everything_may_be_dropped_with_runs_in_flight,
        holding_many_frames_stops_nothing,
        a_waker_may_drop_buffers_and_panic,
        shutdown_finishes_what_was_started_and_refuses_the_rest,
    );
    tests!(suite.on_simulator:
        a_dropped_run_keeps_its_memory_until_the_device_lets_go,
        cancel_gives_a_queued_frame_back_at_once_and_a_running_one_later,
        a_hundred_thousand_queued_runs_can_be_cancelled,
    );
}

/// Miri is thousands of times slower.
fn many(count: usize) -> usize {
    if cfg!(miri) { 12 } else { count }
}

const _: fn() = || {
    fn sends<T: Send + 'static>() {}
    fn shares<T: Send + Sync + Clone>() {}
    sends::<(Run, Pending<Frame>, Frame, Stream)>();
    shares::<(Error, Executor, Program, DeviceBuffer<f32>, &Stream)>();
};

async fn a_run_dropped_at_any_stage_goes_on_and_returns_its_memory(gpu: Executor) -> Outcome {
    let state = gpu.zeros::<u32>("state", 1).await?;
    let program = counter(&gpu, &state, 2000).await?;
    for stage in (0..5).cycle().take(25) {
        let mut run = program.run(program.frame().await?);
        match stage {
            0 => {}
            1 => drop((&mut run).now_or_never()),
            2 => drop(tokio::time::timeout(Duration::from_micros(500), run).await),
            3 => tokio::spawn(run).abort(),
            _ => gpu.idle().await?,
        }
    }
    assert_eq!(state.download().await?, [25]);
    drop((program, state));
    all_returned(&gpu).await;

    let state = gpu.zeros::<u32>("state", 1).await?;
    let program = counter(&gpu, &state, 2000).await?;
    for _ in 0..5 {
        std::mem::forget(program.run(program.frame().await?));
    }
    assert_eq!(state.download().await?, [5], "a forgotten run holds up no other");
    Ok(())
}

async fn everything_may_be_dropped_with_runs_in_flight(gpu: Executor) -> Outcome {
    let state = gpu.zeros::<u32>("state", 1).await?;
    let (program, doomed) = (counter(&gpu, &state, 5000).await?, runtime());
    for _ in 0..6 {
        doomed.spawn(program.run(program.frame().await?));
    }
    let (last, read) = (program.run(program.frame().await?), state.download());
    drop((program, state, gpu));
    doomed.shutdown_background();
    last.await?;
    assert_eq!(read.await?, [7]);
    Ok(())
}

async fn holding_many_frames_stops_nothing(gpu: Executor) -> Outcome {
    let (graph, x, y) = doubler(16)?;
    let (program, mut held) = (load(&gpu, &graph, 1).await?, Vec::new());
    for value in 0..many(200) as u32 {
        let mut frame = program.frame().await?;
        frame[x].fill(value);
        held.push(program.run(frame).await?);
    }
    assert!(held.iter().zip(0..).all(|(frame, value)| frame[y] == [2 * value; 16]));
    Ok(())
}

async fn a_waker_may_drop_buffers_and_panic(gpu: Executor) -> Outcome {
    struct Rude(Mutex<Option<DeviceBuffer<u32>>>);
    impl Wake for Rude {
        fn wake(self: Arc<Self>) {
            let buffer = self.0.lock().unwrap().take();
            if buffer.is_some() {
                std::panic::resume_unwind(Box::new("a rude waker"));
            }
        }
    }
    let state = gpu.zeros::<u32>("state", 1).await?;
    let program = counter(&gpu, &state, 50_000).await?;
    let rude = Arc::new(Rude(Mutex::new(Some(gpu.zeros("doomed", many(1 << 20)).await?))));
    drop(program.run(program.frame().await?));
    let mut read = state.download();
    assert!(read.poll_unpin(&mut Context::from_waker(&Waker::from(rude.clone()))).is_pending());
    program.run(program.frame().await?).await?;
    assert_eq!(read.await?, [1]);
    assert!(rude.0.lock().unwrap().is_none());
    Ok(())
}

async fn shutdown_finishes_what_was_started_and_refuses_the_rest(gpu: Executor) -> Outcome {
    let state = gpu.zeros::<u32>("state", 1).await?;
    let program = counter(&gpu, &state, 10_000).await?;
    drop(gpu.zeros::<u8>("spare", many(1 << 20)).await?);
    let (run, late) = (program.run(program.frame().await?), program.frame().await?);
    gpu.shutdown().await?;
    assert!(run.is_finished());
    assert_eq!(gpu.stats().spare.get(), 0);
    run.await?;
    assert_error!(program.run(late).await, ErrorKind::ShutDown);
    assert_error!(gpu.stream(), ErrorKind::ShutDown);
    assert_error!(state.download().await, ErrorKind::ShutDown);
    Ok(())
}

async fn a_dropped_run_keeps_its_memory_until_the_device_lets_go(
    gpu: Executor,
    device: Simulator,
) -> Outcome {
    let program = load(&gpu, &doubler(64)?.0, 1).await?;
    let planned = program.plan().memory().clone();
    device.pause(true);
    drop((program.run(program.frame().await?), program));
    tokio::time::sleep(Duration::from_millis(30)).await;
    assert_eq!((gpu.stats().device, gpu.stats().pinned), (planned.device, planned.frame));
    device.pause(false);
    all_returned(&gpu).await;
    Ok(())
}

async fn cancel_gives_a_queued_frame_back_at_once_and_a_running_one_later(
    gpu: Executor,
    device: Simulator,
) -> Outcome {
    let (graph, x, y) = doubler(64)?;
    let program = load(&gpu, &graph, 1).await?;
    let [mut first, mut second] = [program.frame().await?, program.frame().await?];
    (first[x][0], second[x][0]) = (1, 2);
    device.pause(true);
    let (mut running, queued) = (program.run(first).cancel(), program.run(second).cancel());
    assert_eq!(queued.await.unwrap_err().into_inner().unwrap()[x][0], 2);
    assert!(tokio::time::timeout(Duration::from_millis(20), &mut running).await.is_err());
    device.pause(false);
    assert_eq!(running.await?[y][0], 2, "there was nothing left to skip");
    Ok(())
}

async fn a_hundred_thousand_queued_runs_can_be_cancelled(
    gpu: Executor,
    device: Simulator,
) -> Outcome {
    let state = gpu.zeros::<u32>("state", 1).await?;
    let program = counter(&gpu, &state, 0).await?;
    device.pause(true);
    for _ in 0..many(100_000) {
        drop((program.run(program.frame().await?).cancel(), gpu.idle()));
    }
    device.pause(false);
    gpu.idle().await?;
    let increments = state.download().await?[0];
    assert!((1..=3).contains(&increments), "{increments} runs went ahead, with 3 arenas");
    Ok(())
}
