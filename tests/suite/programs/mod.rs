//! Random programs that draw on every feature at once, checked byte for byte against a serial model.
//!
//! A seed gives a `Case` (`generate`, `spans`, `script`). `build` makes a plan of it, `run` plays
//! its script beside the `model`, `campaign` does that for many seeds at once, and `shrink` cuts a
//! failure down.
//!
//! To add a kind of step, add a variant to `case::Action`. The compiler then asks for its operands,
//! its op in `build` and its meaning in `model`. Draw it in `generate`, and list it in `coverage`.
//! A new `calls::Call` is played in `run` and drawn in `script`.

mod build;
mod calls;
mod campaign;
mod case;
pub mod code;
mod coverage;
mod failure;
mod generate;
mod model;
mod planted;
mod print;
mod run;
mod script;
mod shrink;
mod spans;

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use overlane::testing::Simulator;
use overlane::{Device, DeviceGroup, Executor, Result};

use self::generate::generate;
use self::planted::{missing_waits_are_found, planted_faults_are_found_and_shrunk};
use crate::harness::{Outcome, Suite, rounds, runtime};

const NAME: &str = "programs::random_programs_match_the_model";
const DEFAULT_COUNT: u64 = 200;
const DEFAULT_COUNT_ON_CUDA: u64 = 1000;
/// With fewer cases than this, a fresh seed could miss a rare feature by chance.
const MIN_COUNT_FOR_ANY_SEED: u64 = 1000;
/// Generous even for a debug build on a busy machine. `campaign` notices a hang much sooner.
const TIME_PER_CASE: Duration = Duration::from_millis(200);

pub fn register(suite: &mut Suite) {
    let extra_time = TIME_PER_CASE * count(DEFAULT_COUNT_ON_CUDA) as u32;
    suite.with_extra_time(extra_time, |suite| {
        suite.plain(&format!("{NAME}::cpu"), || {
            match_the_model("cpu", || Executor::open(Device::Cpu))
        });
        suite.plain(&format!("{NAME}::sim"), || {
            let simulator = Simulator::new(*FIRST_SEED);
            match_the_model("sim", || Ok(simulator.executor(1 << 30)))
        });
        // A device fault would take every other test of the process with it.
        suite.alone_on_cuda(NAME, async |_| {
            let test = || match_the_model("cuda", || Executor::open(Device::Cuda(0)));
            tokio::task::spawn_blocking(test).await?
        });
    });
    tests!(suite.plain:
        planted_faults_are_found_and_shrunk,
        missing_waits_are_found,
        a_seed_always_gives_the_same_case,
    );
}

static FIRST_SEED: LazyLock<u64> =
    LazyLock::new(|| match std::env::var("OVERLANE_TEST_SEED").as_deref() {
        Ok("fresh") => fastrand::u64(..1 << 48),
        Ok(seed) => seed.parse().expect("OVERLANE_TEST_SEED must be a number or `fresh`"),
        Err(_) => 0,
    });

fn count(default: u64) -> u64 {
    match std::env::var("OVERLANE_TEST_PROGRAMS") {
        Ok(count) => count.parse().expect("OVERLANE_TEST_PROGRAMS must be a number"),
        Err(_) => rounds(default),
    }
}

/// As many executors as any case has devices. All cases share the first.
fn group(open: impl Fn() -> Result<Executor>) -> Result<DeviceGroup> {
    DeviceGroup::new([open()?, open()?, open()?])
}

fn match_the_model(back_end: &str, open: impl Fn() -> Result<Executor>) -> Outcome {
    let group = group(open)?;
    let gpu = &group.executors()[0];
    let count = count(if back_end == "cuda" { DEFAULT_COUNT_ON_CUDA } else { DEFAULT_COUNT });
    let seeds = *FIRST_SEED..*FIRST_SEED + count;
    let threads = std::thread::available_parallelism()?.get().clamp(3, 8);
    let runtime = runtime();
    let start = Instant::now();
    let test = format!("{NAME}::{back_end}");
    let totals = campaign::run(&test, &group, runtime.handle(), seeds, threads)?;
    let replayed = gpu.stats().replayed;
    println!(
        "figures: {count} programs from seed {} on {back_end}, {} runs, {replayed} replayed segments, \
         {} programs with regions, {} that spill, {:.1} s",
        *FIRST_SEED,
        totals.runs,
        totals.coverage.cases_with("regions"),
        totals.coverage.cases_with("spills"),
        start.elapsed().as_secs_f64(),
    );
    if count >= if *FIRST_SEED == 0 { DEFAULT_COUNT } else { MIN_COUNT_FOR_ANY_SEED } {
        let missing = totals.coverage.missing();
        assert!(missing.is_empty(), "no case had these: {missing:#?}");
        // The CPU back end makes no recordings.
        assert!(back_end == "cpu" || replayed > count, "only {replayed} segments were replayed");
    }
    Ok(())
}

fn a_seed_always_gives_the_same_case() -> Outcome {
    assert!((0..20).all(|seed| generate(seed) == generate(seed)));
    assert_ne!(generate(0), generate(1));
    Ok(())
}
