//! Makes the submissions of one run, and gives the run its place in the executor's order.

use std::sync::Arc;

use futures::channel::oneshot;

use super::loaded::{LoadedProgram, ProgramOwner};
use super::on_device::OnDevice;
use super::on_host::{Junction, OnHost, Role};
use super::options::RunOptions;
use super::run::{Run, Stop};
use super::run_state::{self, RunState};
use super::snapshot::TakeSnapshot;
use crate::base::lock::Mutex;
use crate::graph::Body;
use crate::program::frame::Frame;
use crate::runtime::lasting::Claims;
use crate::runtime::reactor::{Latch, Ready, Submission, Work};

/// The two ends of a run's submissions. They are the same one if the run has only one.
struct Submissions {
    /// Still held, so that nothing starts before the run has its place in the order.
    first: Arc<Submission>,
    last: Arc<Submission>,
    /// The run's gates and checkpoints, each with its op.
    stops: Vec<(u32, Stop)>,
}

pub(super) fn launch(program: &ProgramOwner, mut frame: Frame, options: RunOptions) -> Run {
    frame.0.reading = None;
    frame.0.turns.clear();
    program.device_lengths.iter().for_each(|length| frame.0.parameters[length.key.index()] = 0);
    let (inputs, claims) = match run_state::check_frame(program, &frame) {
        Ok(prepared) => prepared,
        Err(error) => {
            program.ranks.iter().for_each(|ranks| ranks.link.abort_after(Err(error.clone())));
            return Run::refused(error, frame);
        }
    };
    let run_state = RunState::new(program, frame, inputs, &options);
    let is_one_submission = program.segments.len() == 1
        && !program.first_op(0).is_on_host()
        && !is_checkpoint(program, 0);
    let Submissions { first, last, stops } = if is_one_submission {
        let only = submission(
            &run_state,
            true,
            OnDevice {
                run_state: run_state.clone(),
                segment: 0,
                is_whole_run: true,
                watchdog: None,
            },
        );
        Submissions { first: only.clone(), last: only, stops: Vec::new() }
    } else {
        submission_per_segment(&run_state)
    };
    options.after.and_then(|marker| marker.0).inspect(|earlier| first.follow(earlier));
    // The instance is requested under the same lock as the claims. Otherwise a later run could take
    // the instance and then wait for this run, which would deadlock.
    let needs_order = !claims.is_empty() || program.ranks.is_some();
    let devices = program.devices.iter().filter(|_| needs_order);
    let order = Mutex::lock_all(devices.map(|device| &device.order));
    match Claims::checked(claims) {
        Ok(_) if program.slots.is_empty() => {}
        Ok(claims) => {
            claims.enlist(&first, &last);
            run_state.hold_claims(claims);
        }
        Err(refusal) => run_state.first_error.fail(refusal),
    }
    program.ranks.iter().for_each(|ranks| drop(ranks.enlist(&first, &last)));
    if !program.has_gates {
        program.instances.request(&run_state, &first);
    }
    drop(order);
    // A stand-in keeps each other device from counting as idle before the run has ended.
    for device in &program.devices[1..] {
        let stand_in = Submission::new(&device.reactor, Arc::default(), false, ());
        stand_in.follow_finish(&last);
        stand_in.go();
    }
    first.go();
    Run::new(run_state, last, stops)
}

fn is_checkpoint(program: &LoadedProgram, segment: usize) -> bool {
    matches!(program.first_op(segment).body, Body::Checkpoint)
}

fn submission(
    run_state: &RunState,
    is_on_device: bool,
    work: impl Work + 'static,
) -> Arc<Submission> {
    Submission::new(
        &run_state.program.runtime.reactor,
        run_state.first_error.clone(),
        is_on_device,
        work,
    )
}

/// A submission for each segment, between a first submission that is still held and a last one.
fn submission_per_segment(run_state: &Arc<RunState>) -> Submissions {
    let (program, tokio) = (&run_state.program, tokio::runtime::Handle::try_current().ok());
    let junction =
        |role| submission(run_state, false, Junction { run_state: run_state.clone(), role });
    let segments = &program.plan.0.schedule.segments;
    let is_gate = |segment| matches!(program.first_op(segment).body, Body::Gate);
    let has_work = (0..segments.len()).any(|at| segments[at].after.is_empty() && !is_gate(at));
    let (first, last) = (junction(Role::Start { has_work }), junction(Role::End));
    last.follow(&first);
    // A run with gates takes its instance late, so that waiting at a gate keeps no other run from it.
    let got_instance = program.has_gates.then(|| junction(Role::GotInstance));
    if let Some(got_instance) = &got_instance {
        last.follow(got_instance);
        run_state.defer_instance(got_instance.clone());
    }
    let (mut submissions, mut stops, mut none_ready) =
        (Vec::<Arc<Submission>>::new(), Vec::new(), Ready::default());
    for (segment, planned) in segments.iter().enumerate() {
        let op = program.steps(segment)[0].op;
        let this = match program.first_op(segment).body {
            Body::Gate => junction(Role::Gate { segment }),
            Body::Host(..) | Body::AsyncHost(..) => submission(
                run_state,
                false,
                OnHost { run_state: run_state.clone(), segment, tokio: tokio.clone() },
            ),
            _ => submission(
                run_state,
                true,
                OnDevice {
                    run_state: run_state.clone(),
                    segment,
                    is_whole_run: false,
                    watchdog: None,
                },
            ),
        };
        if planned.after.is_empty() {
            this.follow_finish(&first);
        }
        got_instance
            .iter()
            .filter(|_| !is_gate(segment))
            .for_each(|got_instance| this.follow_finish(got_instance));
        planned.after.iter().for_each(|&earlier| this.follow(&submissions[earlier as usize]));
        last.follow(&this);
        if is_gate(segment) {
            let latch = Latch::new(&this);
            program.devices[1..].iter().for_each(|device| latch.register_with(&device.reactor));
            run_state.add_gate(op, latch.clone());
            stops.push((op, Stop::Gate(latch)));
        } else if is_checkpoint(program, segment) {
            let (sender, receiver) = oneshot::channel();
            let taker = submission(
                run_state,
                false,
                TakeSnapshot { run_state: run_state.clone(), segment, sender: Some(sender) },
            );
            taker.follow(&this);
            last.follow(&taker);
            taker.release(&mut none_ready);
            stops.push((op, Stop::Checkpoint(segment, receiver)));
        }
        this.release(&mut none_ready);
        submissions.push(this);
    }
    last.release(&mut none_ready);
    Submissions { first, last, stops }
}
