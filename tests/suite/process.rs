//! What depends on the whole process: the libraries that it finds, and the CPU time that it uses.

use std::time::Duration;

use overlane::{Device, ErrorKind, Executor, Kernel};

use crate::harness::{Outcome, Suite, fake_library, is_child, rerun};
use crate::lasting::counter;

pub fn register(suite: &mut Suite) {
    tests!(suite.plain: a_missing_nvrtc_says_how_to_get_it, the_environment_chooses_the_device);
    suite.add(
        FAKE_DRIVER_TEST,
        suite.can_fake_libraries,
        a_driver_that_cannot_be_used_is_never_a_panic,
    );
    tests!(suite.alone: waiting_and_idling_use_next_to_no_cpu);
}

const FAKE_DRIVER_TEST: &str = "process::a_driver_that_cannot_be_used_is_never_a_panic";

fn a_missing_nvrtc_says_how_to_get_it() -> Outcome {
    if is_child() {
        assert_error!(
            overlane::testing::compile(&Kernel::cuda("k", "")),
            ErrorKind::Unavailable { .. },
            "NVRTC",
            "pip install"
        );
    } else {
        let empty = tempfile::tempdir()?;
        rerun("process::a_missing_nvrtc_says_how_to_get_it", |child| {
            child.env("OVERLANE_LIBRARY_PATH", empty.path())
        });
    }
    Ok(())
}

fn the_environment_chooses_the_device() -> Outcome {
    if !is_child() {
        for value in ["cpu", " CPU ", "cuda:999", "gpu", "cuda:-1"] {
            rerun("process::the_environment_chooses_the_device", |child| {
                child.env("OVERLANE_DEVICE", value)
            });
        }
        return Ok(());
    }
    match std::env::var("OVERLANE_DEVICE")?.as_str() {
        "cpu" | " CPU " => assert_eq!(Executor::new()?.device().id, Device::Cpu),
        "cuda:999" => assert_error!(Executor::new(), ErrorKind::Unavailable { .. }),
        value => {
            assert_error!(Executor::new(), ErrorKind::Invalid { .. }, "OVERLANE_DEVICE", value)
        }
    }
    Ok(())
}

fn a_driver_that_cannot_be_used_is_never_a_panic() -> Outcome {
    if is_child() {
        let words = std::env::var("EXPECTED_WORDS")?;
        assert_error!(
            Executor::open(Device::AnyCuda),
            ErrorKind::Unavailable { .. },
            &words,
            "nvidia.com"
        );
        let shows_a_gpu = std::path::Path::new("/dev/nvidia0").exists();
        if words == "no CUDA device" || (words == "stub" && !shows_a_gpu) {
            assert_eq!(
                (Executor::open(Device::Auto)?.device().id, overlane::devices::count()?),
                (Device::Cpu, 0)
            );
        } else {
            assert_error!(Executor::open(Device::Auto), ErrorKind::Unavailable { .. }, &words);
        }
        return Ok(());
    }
    for (status, version, words) in [
        (34, 13_000, "stub"),
        (100, 13_000, "no CUDA device"),
        (0, 11_040, "11.4"),
        (803, 13_000, "code 803"),
    ] {
        let folder = tempfile::tempdir()?;
        let source = format!(
            "int cuInit(int f) {{ return {status}; }} int cuDriverGetVersion(int* v) {{ *v = {version}; return 0; }}"
        );
        fake_library(folder.path(), "libcuda.so", &source)?;
        rerun(FAKE_DRIVER_TEST, |child| {
            child.env("LD_LIBRARY_PATH", folder.path()).env("EXPECTED_WORDS", words)
        });
    }
    Ok(())
}

fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes one `timespec`.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

async fn waiting_and_idling_use_next_to_no_cpu(gpu: Executor) -> Outcome {
    let state = gpu.zeros::<u32>("state", 1).await?;
    let program = counter(&gpu, &state, 2_000_000).await?;
    let (frame, before) = (program.frame().await?, cpu_time());
    program.run(frame).await?;
    let waited = cpu_time();
    tokio::time::sleep(Duration::from_secs(1)).await;
    let (waiting, idling) = (waited - before, cpu_time() - waited);
    assert!(
        waiting < Duration::from_millis(200) && idling < Duration::from_millis(30),
        "{waiting:?} waiting, {idling:?} idle"
    );
    Ok(())
}
