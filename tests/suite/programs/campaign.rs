//! Runs a range of seeds from several threads on shared executors, and reports the first failure.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use overlane::{DeviceGroup, Plan};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::build::build;
use super::case::Case;
use super::coverage::Coverage;
use super::failure::{Checked, Failure};
use super::generate::generate;
use super::run::{Played, play};
use super::shrink::shrink;

/// Long enough for a case that waits behind many compilations on a busy machine.
const HANG: Duration = Duration::from_secs(90);

#[derive(Default)]
pub struct Totals {
    pub coverage: Coverage,
    pub runs: u64,
}

#[derive(Default)]
struct State {
    seeds_left: Range<u64>,
    /// The seeds being run, and since when.
    in_flight: BTreeMap<u64, Instant>,
    first_failure: Option<Finding>,
    totals: Totals,
}

struct Finding {
    seed: u64,
    failure: Failure,
    in_flight: Vec<u64>,
}

/// Runs the graph of `built` through the script of `modelled`, against the model of that. The two
/// are the same case unless a fault has been planted. With no `runtime`, no tokio is in sight, and
/// async host tasks go to the executor's threads.
pub fn check(
    group: &DeviceGroup,
    runtime: Option<&Handle>,
    built: &Case,
    modelled: &Case,
) -> Checked<(Plan, Played)> {
    let attempt = || {
        let (plan, handles) = build(built)?;
        let playing = play(group, modelled, plan.clone(), &handles);
        let played = match runtime {
            Some(runtime) => runtime.block_on(playing),
            None => futures::executor::block_on(playing),
        };
        Ok((plan, played?))
    };
    catch_unwind(AssertUnwindSafe(attempt)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied());
        Err(Failure::Panic(text.unwrap_or("no message").to_owned()))
    })
}

fn check_seed(
    group: &DeviceGroup,
    runtime: &Handle,
    seed: u64,
    case: &Case,
) -> Checked<(Plan, Played)> {
    check(group, seed.is_multiple_of(3).then_some(runtime), case, case)
}

/// `test` is the name to give in the command that repeats a failure.
pub fn run(
    test: &str,
    group: &DeviceGroup,
    runtime: &Handle,
    seeds: Range<u64>,
    threads: usize,
) -> Result<Totals, String> {
    let state = Arc::new(Mutex::new(State { seeds_left: seeds.clone(), ..State::default() }));
    // These are not scoped, so that a hang can be reported while they still hang.
    let workers = Vec::from_iter((0..threads).map(|_| {
        let (group, runtime, state) = (group.clone(), runtime.clone(), state.clone());
        std::thread::spawn(move || work(&group, &runtime, &state))
    }));
    let mut hung = None;
    while hung.is_none() && !workers.iter().all(|worker| worker.is_finished()) {
        std::thread::sleep(Duration::from_millis(20));
        hung = state.lock().in_flight.iter().find(|it| it.1.elapsed() > HANG).map(|it| *it.0);
    }
    let command = |seed, count| {
        format!(
            "OVERLANE_TEST_SEED={seed} OVERLANE_TEST_PROGRAMS={count} cargo test --test suite -- {test}"
        )
    };
    let report = |seed, problem: &dyn std::fmt::Display, in_flight: &[u64]| {
        format!(
            "seed {seed}: {problem}\nseeds in flight: {in_flight:?}\nalone: {}\nwith the others: {}",
            command(seed, 1),
            command(seeds.start, seeds.end - seeds.start),
        )
    };
    let State { in_flight, first_failure, totals, .. } = std::mem::take(&mut *state.lock());
    let Some(Finding { seed, failure, in_flight }) = first_failure else {
        if let Some(seed) = hung {
            let report = report(seed, &"it hung", &Vec::from_iter(in_flight.into_keys()));
            return Err(format!("{report}\n{}", generate(seed)));
        }
        let is_whole = workers.into_iter().all(|worker| worker.join().is_ok());
        return if is_whole { Ok(totals) } else { Err("the generator panicked".to_owned()) };
    };
    let report = report(seed, &failure, &in_flight);
    let case = generate(seed);
    // After a device fault every case fails, and any of those in flight may have caused it.
    if hung.is_some() || group.executors().iter().any(|gpu| gpu.check().is_err()) {
        return Err(format!("{report}\nThe device is unusable, so this is not shrunk:\n{case}"));
    }
    // In case shrinking hangs or crashes.
    eprintln!("{report}\nshrinking");
    let (small, failure) =
        shrink(case.clone(), failure, |case| check_seed(group, runtime, seed, case).map(drop));
    let heading = if small == case { "No smaller case failed" } else { "Shrunk" };
    Err(format!("{report}\n{heading}: {failure}\n{small}"))
}

fn work(group: &DeviceGroup, runtime: &Handle, state: &Mutex<State>) {
    loop {
        let Some(seed) = state.lock().seeds_left.next() else { return };
        let case = generate(seed);
        state.lock().in_flight.insert(seed, Instant::now());
        let checked = check_seed(group, runtime, seed, &case);
        let mut state = state.lock();
        match checked {
            Ok((plan, played)) => {
                state.totals.runs += played.runs;
                state.totals.coverage.add(&case, &plan);
                state.totals.coverage.count("cancelled runs", played.cancelled > 0);
            }
            Err(failure) => {
                let in_flight = state.in_flight.keys().copied().collect();
                state.first_failure.get_or_insert(Finding { seed, failure, in_flight });
                state.seeds_left = 0..0;
            }
        }
        state.in_flight.remove(&seed);
    }
}
