//! Tests of the test: faults that are put in on purpose must be found, and shrunk.

use overlane::testing::{Simulator, without_each_wait};
use overlane::{Device, Executor, Resident};

use super::build::build;
use super::case::{Action, Case, Code, Function, Nesting, Shape, Step, actions};
use super::failure::Failure;
use super::generate::generate;
use super::run::play;
use super::{DEFAULT_COUNT, campaign, group, shrink};
use crate::harness::Outcome;

/// Mistakes that a library could make, as edits to the graph that the model does not see.
const PLANTED_FAULTS: [fn(&mut Action, &Case); 3] = [
    // Operands in the wrong order.
    |action, _| {
        if let Action::Binary { function: Function::Sub, a, b, .. } = action {
            std::mem::swap(a, b);
        }
    },
    // A fill that takes a length's bound for its value.
    |action, case| {
        if let Action::Fill { to, .. } = action
            && let Shape::Follows { .. } = to.shape
            && case.buffers[to.buffer].shape != to.shape
        {
            to.shape = Shape::Line(to.shape.count(case.bounds));
        }
    },
    // A loop that takes one turn too many.
    |action, _| {
        if let Action::Nested { nesting: Nesting::Repeat { turns }, .. } = action {
            *turns += 1;
        }
    },
];

fn plant(fault: fn(&mut Action, &Case), steps: &mut [Step], case: &Case) {
    for step in steps {
        fault(&mut step.action, case);
        if let Action::Nested { body, .. } = &mut step.action {
            plant(fault, body, case);
        }
    }
}

pub fn planted_faults_are_found_and_shrunk() -> Outcome {
    let group = group(|| Executor::open(Device::Cpu))?;
    for (nth, fault) in PLANTED_FAULTS.into_iter().enumerate() {
        let planted = |case: &Case| {
            let mut planted = case.clone();
            plant(fault, &mut planted.steps, case);
            planted
        };
        let check = |case: &Case| campaign::check(&group, None, &planted(case), case).map(drop);
        let affected = (0..DEFAULT_COUNT).map(generate).filter(|case| planted(case) != *case);
        let failures = affected.take(10).filter_map(|case| Some((check(&case).err()?, case)));
        let failures = Vec::from_iter(failures);
        // Later steps may overwrite the wrong bytes, but most must show.
        assert!(failures.len() >= 6, "fault {nth} showed in {} of 10 cases", failures.len());

        let size = |case: &Case| actions(&case.steps).len();
        let (failure, case) = failures.into_iter().min_by_key(|(_, case)| size(case)).unwrap();
        let (small, failure) = shrink::shrink(case, failure, check);
        assert!(matches!(failure, Failure::Wrong(_)), "{failure}");
        assert!(size(&small) <= 4 && small.script.len() <= 2, "fault {nth}:\n{small}");
        assert!(check(&small).is_err() && campaign::check(&group, None, &small, &small).is_ok());
    }
    Ok(())
}

pub fn missing_waits_are_found() -> Outcome {
    let simulator = Simulator::new(0);
    let group = group(|| Ok(simulator.executor(1 << 30)))?;
    // The simulator does one op at a time, so a missing wait is no data race unless the host has a part.
    let involves_host = |action: &Action| match action {
        Action::Stir { code, .. } => matches!(code, Code::HostTask | Code::AsyncHostTask),
        _ => matches!(
            action,
            Action::Gate | Action::Checkpoint(_) | Action::Send(_) | Action::SetLength { .. }
        ),
    };
    let is_plain = |case: &Case| {
        case.options.resident == Resident::Never
            && case.options.devices == 1
            && !actions(&case.steps).into_iter().any(involves_host)
            // A list of pages that is read too early sends its kernel anywhere.
            && !actions(&case.steps).iter().any(|it| matches!(it, Action::Paged { .. }))
    };
    let mut tried = 0;
    let mut found = 0;
    for case in (0..).map(generate).filter(is_plain).take(20) {
        let (plan, handles) = build(&case)?;
        for mutant in without_each_wait(&plan).step_by(3).take(4) {
            let played = futures::executor::block_on(play(&group, &case, mutant, &handles));
            tried += 1;
            found += usize::from(matches!(played, Err(Failure::Wrong(_))));
        }
    }
    // A missing wait shows only if the two ops then swap, and if that changes what is kept.
    assert!(found * 4 > tried, "{found} of {tried} missing waits were found");
    Ok(())
}
