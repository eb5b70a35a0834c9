//! The process may end, or fork, with work in flight.

use std::process::Command;
use std::time::Duration;

use overlane::ops::linalg::{self, Matrix};
use overlane::{Device, Executor, Graph, Plan};

use crate::harness::{Outcome, Suite};

pub const EXIT_WHILE: &str = "OVERLANE_TEST_EXIT_WHILE";

pub fn register(suite: &mut Suite) {
    let name = "exits::returning_from_main_with_work_in_flight_ends_the_process_cleanly::cuda";
    suite.add(
        name,
        suite.has_gpu,
        returning_from_main_with_work_in_flight_ends_the_process_cleanly,
    );
    #[cfg(all(unix, not(miri)))]
    tests!(suite.alone: a_forked_child_gets_errors_and_its_parent_goes_on);
}

fn products(count: usize) -> overlane::Result<Plan> {
    let mut graph = Graph::new();
    let (a, c) = (graph.input::<f32>("a", 1024), graph.output::<f32>("c", 1024));
    let [a, c] = [a, c].map(|it| Matrix::row_major(it, 32, 32));
    (0..count).try_for_each(|_| graph.add(linalg::gemm(1.0, a, a, 0.0, c)).map(drop))?;
    graph.plan()
}

/// The whole of a child's `main`. `what` is the work to leave in flight, and for how long it has run.
pub fn leave_in_flight(what: &str) -> Outcome {
    let (kind, millis) = what.split_once(' ').ok_or("no time")?;
    let gpu = Executor::open(Device::AnyCuda)?;
    let start = |plan| -> overlane::Result<_> {
        let program = gpu.load(plan).wait()?;
        Ok(program.run(program.frame().wait()?))
    };
    match kind {
        "loading" => drop(gpu.load(products(1)?)),
        "compiling" => {
            let source = format!("__global__ void k(int* x) {{ *x = {}; }}", fastrand::u16(..));
            drop(gpu.prepare(&overlane::Kernel::cuda("k", source)));
        }
        "starting" => drop(start(products(1)?)?),
        _ => {
            start(products(1)?)?.wait()?;
            drop(start(products(5000)?)?);
        }
    }
    std::thread::sleep(Duration::from_millis(millis.parse()?));
    Ok(())
}

fn returning_from_main_with_work_in_flight_ends_the_process_cleanly() -> Outcome {
    for kind in ["loading", "compiling", "starting", "queued"] {
        let children = [0, 4, 15, 50].map(|millis| {
            let what = format!("{kind} {millis}");
            (Command::new(std::env::current_exe().unwrap()).env(EXIT_WHILE, &what).spawn(), what)
        });
        for (child, what) in children {
            let status = child?.wait()?;
            assert!(status.success(), "{what}: {status}");
        }
    }
    Ok(())
}

#[cfg(all(unix, not(miri)))]
async fn a_forked_child_gets_errors_and_its_parent_goes_on(gpu: Executor) -> Outcome {
    use overlane::{Error, ErrorKind};

    let state = gpu.zeros::<u32>("state", 1).await?;
    let (host, stream) = (gpu.host_buffer::<u32>("host", 1).await?, gpu.stream()?);
    let program = crate::lasting::counter(&gpu, &state, 300_000).await?;
    let (frame, run) = (program.frame().await?, program.run(program.frame().await?));
    let (download, idle) = (state.download(), gpu.idle());
    tokio::time::sleep(Duration::from_millis(100)).await;
    // SAFETY: the child only calls the crate, and leaves through `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: it only sets a timer.
        unsafe { libc::alarm(20) };
        let results = [
            run.wait().map(drop).map_err(Error::from),
            program.run(frame).wait().map(drop).map_err(Error::from),
            program.frame().wait().map(drop),
            download.wait().map(drop),
            idle.wait(),
            state.download().wait().map(drop),
            host.as_slice().map(drop),
            stream.wait(),
            gpu.trim().wait(),
            gpu.check(),
            gpu.shutdown().wait(),
        ];
        let is_forked = |it: &Result<(), Error>| {
            it.as_ref().is_err_and(|it| matches!(it.kind(), ErrorKind::Forked))
        };
        let wrong = results.iter().position(|result| !is_forked(result));
        // SAFETY: nothing runs after it.
        unsafe { libc::_exit(wrong.map_or(0, |at| at as i32 + 1)) };
    }
    let mut status = 0;
    // SAFETY: it writes one number.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!((status >> 8, status & 0x7f), (0, 0), "the call that went wrong, and the signal");
    assert_eq!(download.await?, [1]);
    Ok(run.await.map(drop)?)
}
