//! Cards, drivers and libraries of several ages side by side, as stand-ins.

use std::path::Path;

use overlane::testing::compile_for;
use overlane::{Kernel, devices};

use crate::harness::{Outcome, Suite, fake_library, is_child, rerun};

const TEST: &str = "installations::each_machine_gets_the_libraries_that_suit_it";

pub fn register(suite: &mut Suite) {
    suite.add(TEST, suite.can_fake_libraries, each_machine_gets_the_libraries_that_suit_it);
    let name = "installations::a_card_that_lacks_features_gives_the_same_results::cuda";
    suite.add(
        name,
        suite.can_fake_libraries && suite.has_gpu,
        a_card_that_lacks_features_gives_the_same_results,
    );
}

/// A file's name, its version, and the first and last architecture that it knows.
type Fake = (&'static str, u32, u32, u32);

const NVRTC_12_6: Fake = ("libnvrtc.so.12", 126, 50, 90);
const NVRTC_12_8: Fake = ("libnvrtc.so.12", 128, 50, 120);
const NVRTC_13_0: Fake = ("libnvrtc.so.13", 130, 75, 121);
const NCCL_2_21: Fake = ("libnccl.so.2", 221, 0, 0);
const NCCL_2_28: Fake = ("libnccl.so.2", 228, 0, 0);
const CUBLAS_13: Fake = ("libcublas.so.13", 0, 0, 0);

fn install(folder: &Path, (name, version, first, last): Fake) -> Outcome {
    std::fs::create_dir_all(folder)?;
    let macros = format!("#define VERSION {version}\n#define FIRST {first}\n#define LAST {last}\n");
    fake_library(folder, name, &(macros + include_str!("../support/fake_nvidia.c")))
}

/// What a kernel compiles to, and then a line for each library.
fn report(card: u32) -> String {
    let code = match compile_for(&Kernel::cuda("k", ""), (card / 10, card % 10)) {
        Ok((_, code)) => String::from_utf8_lossy(&code).replace('\0', "."),
        Err(error) => error.to_string(),
    };
    let lines = devices::libraries().into_iter().map(|it| match (it.path, it.problem) {
        (Some(path), _) => format!("\n{} is {}", it.name, path.display()),
        (_, problem) => {
            format!("\n{} lacks: {}; {}.", it.name, problem.unwrap_or_default(), it.remedy)
        }
    });
    code + &String::from_iter(lines)
}

fn each_machine_gets_the_libraries_that_suit_it() -> Outcome {
    if is_child() {
        let report = report(std::env::var("CARD")?.parse()?);
        for words in std::env::var("EXPECTED_WORDS")?.lines() {
            assert!(report.contains(words), "{words:?} is not in {report}");
        }
        return Ok(());
    }
    let machines: [(u32, u32, &[Fake], &[&str]); 9] = [
        (130, 90, &[NVRTC_12_8, NVRTC_13_0], &["130 -arch=sm_90a.", "pip install nvidia-cublas."]),
        (130, 70, &[NVRTC_13_0, NVRTC_12_8], &["128 -arch=sm_70.", "/1/libnvrtc.so.12"]),
        (128, 120, &[NVRTC_12_6, NVRTC_12_8], &["128 -arch=sm_120a."]),
        (128, 120, &[NVRTC_12_6], &["126 -arch=compute_90."]),
        (130, 140, &[NVRTC_12_6, NVRTC_13_0], &["130 -arch=compute_121."]),
        (
            130,
            70,
            &[NVRTC_13_0, CUBLAS_13],
            &[
                "NVRTC lacks: NVRTC 13.0 does not compile for compute capability 7.0; pip install nvidia-cuda-nvrtc-cu12",
                "is for CUDA 13, which this driver or card cannot run; pip install nvidia-cublas-cu12.",
            ],
        ),
        (
            128,
            90,
            &[NVRTC_13_0],
            &[
                "too new for the driver",
                "nvidia-cuda-nvrtc-cu12",
                "nvidia-cudnn-cu12",
                "nvidia-nvtx-cu12",
            ],
        ),
        (
            130,
            90,
            &[NCCL_2_21, NCCL_2_28],
            &["/1/libnccl.so.2", "NVRTC lacks: ; pip install nvidia-cuda-nvrtc ("],
        ),
        (130, 90, &[NCCL_2_21], &["is older than 2.28; pip install --upgrade nvidia-nccl-cu13."]),
    ];
    for (driver, card, libraries, words) in machines {
        let root = tempfile::tempdir()?;
        install(root.path(), ("libcuda.so", driver, card, card))?;
        let folders =
            Vec::from_iter((0..libraries.len()).map(|nth| root.path().join(nth.to_string())));
        folders.iter().zip(libraries).try_for_each(|(folder, &fake)| install(folder, fake))?;
        let folders = std::env::join_paths(folders)?;
        rerun(TEST, |child| {
            child
                .env("LD_LIBRARY_PATH", root.path())
                .env("OVERLANE_LIBRARY_PATH", &folders)
                .env("OVERLANE_CACHE_DIR", "")
                .env("CARD", card.to_string())
                .env("EXPECTED_WORDS", words.join("\n"))
        });
    }
    Ok(())
}

fn a_card_that_lacks_features_gives_the_same_results() -> Outcome {
    let (folder, maps) = (tempfile::tempdir()?, std::fs::read_to_string("/proc/self/maps")?);
    let real = maps
        .split_whitespace()
        .find(|it| it.contains("/libcuda.so"))
        .ok_or("no driver is loaded")?;
    std::fs::write(folder.path().join("it.c"), include_str!("../support/lesser_driver.c"))?;
    let mut cc = std::process::Command::new("cc");
    cc.args(["-shared", "-fPIC", "-o", "libcuda.so", "it.c", "-Wl,--no-as-needed", real, "-ldl"]);
    assert!(cc.current_dir(&folder).status()?.success());
    let others = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let paths = std::env::join_paths(
        [folder.path().into()].into_iter().chain(std::env::split_paths(&others)),
    )?;
    let output = rerun("programs::random_programs_match_the_model::cuda", |child| {
        child
            .env("LD_LIBRARY_PATH", paths)
            .env("OVERLANE_TEST_PROGRAMS", "500")
            .env("OVERLANE_TEST_SEED", "1");
        child.env("LD_DEBUG", "files").env("LD_DEBUG_OUTPUT", folder.path().join("log"))
    });
    let logs = folder
        .path()
        .read_dir()?
        .flatten()
        .filter(|it| it.file_name().to_string_lossy().starts_with("log"));
    let log = String::from_iter(logs.filter_map(|it| std::fs::read_to_string(it.path()).ok()));
    assert!(
        log.contains(&format!("{}/libcuda.so", folder.path().display())),
        "the stand-in was not used: {output}"
    );
    Ok(())
}
