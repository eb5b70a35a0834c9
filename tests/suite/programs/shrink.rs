//! Makes a failing case smaller, one edit at a time, for as long as it still fails.

use std::time::{Duration, Instant};

use overlane::{Priority, Resident};

use super::calls::{Call, End, Mode, RunCall};
use super::case::{Action, Case, Kind, Options, Step};
use super::failure::{Checked, Failure};

/// A race shows only now and then, so a candidate has to pass this often to be given up.
const TRIES: usize = 4;
const TIME_LIMIT: Duration = Duration::from_secs(40);

/// The smallest case that was seen to fail as `case` did, with its failure.
pub fn shrink(
    mut case: Case,
    mut failure: Failure,
    check: impl Fn(&Case) -> Checked,
) -> (Case, Failure) {
    let deadline = Instant::now() + TIME_LIMIT;
    let mut candidates = simpler(&case);
    // The search goes round the list, and ends after a whole turn with no success.
    let mut at = 0;
    let mut misses = 0;
    while misses < candidates.len() && Instant::now() < deadline {
        at %= candidates.len();
        match (0..TRIES).find_map(|_| check(&candidates[at]).err()) {
            Some(found) if found.is_like(&failure) => {
                case = candidates.swap_remove(at);
                failure = found;
                candidates = simpler(&case);
                misses = 0;
            }
            _ => {
                at += 1;
                misses += 1;
            }
        }
    }
    (case, failure)
}

const PLAINER_OPTIONS: [fn(&mut Options); 13] = [
    |options| options.devices = 1,
    |options| options.budget_slack = None,
    |options| options.resident = Resident::Never,
    |options| options.replay = false,
    |options| options.records_in_background = false,
    |options| options.lanes = 1,
    |options| options.in_flight = 1,
    |options| options.searches = false,
    |options| options.priority = Priority::Normal,
    |options| options.binds_at_load = false,
    |options| options.always_cuts = false,
    |options| options.has_variables = false,
    |options| options.programs = 1,
];

const PLAINER_RUNS: [fn(&mut RunCall); 6] = [
    |run| run.end = End::Await,
    |run| run.mode = Mode::Plain,
    |run| run.takes_new_frame = false,
    |run| run.holds_gates = false,
    |run| run.is_lazy = false,
    |run| run.stages = false,
];

/// Every case that is one edit simpler, those that gain the most first.
fn simpler(case: &Case) -> Vec<Case> {
    let mut all = Vec::new();
    let mut add = |edit: &dyn Fn(&mut Case)| {
        let mut edited = case.clone();
        edit(&mut edited);
        if edited != *case {
            all.push(edited);
        }
    };
    for at in (0..case.script.len()).rev() {
        add(&|case| _ = case.script.remove(at));
    }
    for plainer in PLAINER_OPTIONS {
        add(&|case| plainer(&mut case.options));
    }
    for steps in simpler_steps(&case.steps) {
        add(&|case| case.steps.clone_from(&steps));
    }
    // An input needs no step to write it first, so that step can then go too.
    for at in (0..case.buffers.len()).filter(|&at| case.buffers[at].kind == Kind::Arena) {
        add(&|case| case.buffers[at].kind = Kind::Input);
    }
    for at in 0..case.script.len() {
        for plainer in PLAINER_RUNS {
            add(&|case| {
                if let Call::Run(run) = &mut case.script[at] {
                    plainer(run);
                }
            });
        }
    }
    all
}

/// The last steps go first, as nothing reads what they write.
fn simpler_steps(steps: &[Step]) -> Vec<Vec<Step>> {
    let replace = |at: usize, new: &[Step]| [&steps[..at], new, &steps[at + 1..]].concat();
    let mut all = Vec::from_iter((0..steps.len()).rev().map(|at| replace(at, &[])));
    for (at, step) in steps.iter().enumerate() {
        let bare = |action| Step { action, device: None, cost_micros: None };
        all.push(replace(at, &[bare(step.action.clone())]));
        if let Action::Nested { nesting, ref body } = step.action {
            all.push(replace(at, body));
            let nested = |body| replace(at, &[bare(Action::Nested { nesting, body })]);
            all.extend(simpler_steps(body).into_iter().map(nested));
        }
    }
    all
}
