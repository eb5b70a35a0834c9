//! Very many runs from many tasks, with drops, time-outs and cancels, and no memory lost.

use std::time::Duration;

use overlane::{
    Buffer, ErrorKind, Executor, Graph, Op, PlanOptions, Program, Resident, Space, ops,
};

use crate::harness::{Outcome, Suite, all_returned};

const TASKS: u64 = 256;

pub fn register(suite: &mut Suite) {
    tests!(suite.alone: every_result_is_right_and_memory_ends_where_it_began);
}

/// `y = 10 x + 3`, on several lanes.
#[derive(Clone)]
struct Job {
    program: Program,
    x: Buffer<u32>,
    y: Buffer<u32>,
}

impl Job {
    async fn load(
        gpu: &Executor,
        resident: Resident,
        has_host_task: bool,
    ) -> overlane::Result<Self> {
        let mut graph = Graph::new();
        let (x, y, spare) = (
            graph.input::<u32>("x", 256),
            graph.output::<u32>("y", 256),
            graph.buffer::<u32>("spare", 256),
        );
        let host = has_host_task.then(|| Op::host((), || ()));
        let work = [
            ops::add(x, x, y),
            ops::add(x, x, spare),
            ops::scale(spare, 4),
            ops::shift(y, 3),
            ops::add(y, spare, y),
        ];
        work.into_iter().chain(host).try_for_each(|op| graph.add(op).map(drop))?;
        let plan = graph.plan_with(PlanOptions::new().resident(resident).in_flight(8))?;
        Ok(Self { program: gpu.load(plan).await?, x, y })
    }

    /// Says whether it saw a result.
    async fn once(&self, random: &mut fastrand::Rng) -> overlane::Result<bool> {
        let (mut frame, value) = (self.program.frame().await?, random.u32(..1 << 20));
        frame[self.x].iter_mut().zip(value..).for_each(|(x, value)| *x = value);
        let run = self.program.run(frame);
        let result = match random.u8(..20) {
            0 => return Ok(false),
            1 | 2 => {
                match tokio::time::timeout(Duration::from_micros(random.u64(..3000)), run).await {
                    Ok(result) => result,
                    Err(_) => return Ok(false),
                }
            }
            3 => run.cancel().await,
            4 => {
                tokio::time::sleep(Duration::from_micros(random.u64(..3000))).await;
                run.cancel().await
            }
            _ => Ok(run.await?),
        };
        match result {
            Ok(frame) => assert!(frame[self.y].iter().zip(value..).all(|(y, x)| *y == 10 * x + 3)),
            Err(failed) => {
                assert!(matches!(failed.error().kind(), ErrorKind::Cancelled { .. }), "{failed}");
                assert_eq!(failed.into_inner().unwrap()[self.y], [0; 256]);
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Returns how many results were checked.
async fn soak(gpu: &Executor, runs: u64) -> Result<u64, overlane::BoxError> {
    let mut jobs = Vec::new();
    for (resident, has_host_task) in
        [(Resident::Never, false), (Resident::Always, false), (Resident::Never, true)]
    {
        jobs.push(Job::load(gpu, resident, has_host_task).await?);
    }
    let tasks = Vec::from_iter((0..TASKS).map(|task| {
        let (jobs, mut random) = (jobs.clone(), fastrand::Rng::with_seed(runs + task));
        tokio::spawn(async move {
            let mut checked = 0;
            for _ in 0..runs.div_ceil(TASKS) {
                checked += u64::from(jobs[random.usize(..3)].once(&mut random).await?);
            }
            Ok::<_, overlane::Error>(checked)
        })
    }));
    let checked =
        futures::future::try_join_all(tasks).await?.into_iter().sum::<overlane::Result<u64>>()?;
    drop(jobs);
    gpu.idle().await?;
    all_returned(gpu).await;
    gpu.trim().await?;
    // Threads that linger, and recordings that are released aside, hold some of the heap.
    tokio::time::sleep(Duration::from_millis(2500)).await;
    Ok(checked)
}

/// What the process has from its allocator, the driver's share included.
fn heap_bytes() -> usize {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        // SAFETY: it only reads the allocator's counts.
        let counts = unsafe { libc::mallinfo2() };
        counts.uordblks + counts.hblkhd
    }
    #[cfg(not(all(target_os = "linux", target_env = "gnu")))]
    0
}

async fn every_result_is_right_and_memory_ends_where_it_began(gpu: Executor) -> Outcome {
    let runs = if gpu.device().is_gpu() && std::env::var_os("OVERLANE_TEST_SHORT").is_none() {
        1_000_000
    } else {
        10_000
    };
    // The pools of streams and events fill first.
    soak(&gpu, runs / 5).await?;
    let (driver, mut checked, mut grown) = (gpu.footprint()?.driver, 0, [0; 2]);
    for grown in &mut grown {
        let heap = heap_bytes();
        checked += soak(&gpu, runs / 2).await?;
        *grown = heap_bytes() as i64 - heap as i64;
    }
    let stats = gpu.stats();
    println!(
        "figures: {checked} of {runs} results checked; the heap grew by {grown:?} bytes; the driver took {driver}, and takes {}",
        gpu.footprint()?.driver
    );
    assert!(checked > runs * 3 / 4);
    assert_eq!(
        [stats.device, stats.pinned, stats.spare, gpu.tracker().total(Space::Host).bytes]
            .map(|it| it.get()),
        [0; 4]
    );
    // A leak shows in both halves. A pool that grows for a new peak does so once.
    assert!(grown[0].min(grown[1]) < 1 << 19, "{grown:?}");
    Ok(())
}
