//! Makes the tasks of one run, and gives the run its place in the order.

use std::sync::Arc;

use futures::channel::oneshot;

use super::loaded::{Loaded, Owned};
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

pub(super) fn launch(program: &Owned, mut frame: Frame, options: RunOptions) -> Run {
    frame.0.reading = None;
    frame.0.turns.clear();
    let (inputs, claims) = match run_state::prepare(program, &frame) {
        Ok(prepared) => prepared,
        Err(error) => {
            program.ranks.iter().for_each(|ranks| ranks.link.abort_after(Err(error.clone())));
            return Run::refused(error, frame);
        }
    };
    let run_state = RunState::new(program, frame, inputs, &options);
    let is_one_task =
        program.parts.len() == 1 && !program.first_op(0).is_on_host() && !is_checkpoint(program, 0);
    let (first, last, stops) = if is_one_task {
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
        (only.clone(), only, Vec::new())
    } else {
        segments(&run_state)
    };
    options.after.and_then(|marker| marker.0).inspect(|earlier| first.follow(earlier));
    // The instance is asked for under the same lock, or a later run could hold it and wait for this one.
    let needs_order = !claims.is_empty() || program.ranks.is_some();
    let devices = program.devices.iter().filter(|_| needs_order);
    let order = Mutex::lock_all(devices.map(|device| &device.order));
    match Claims::checked(claims) {
        Ok(_) if run_state.inputs.slots.is_empty() => {}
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
    // The other devices are not idle before it has ended.
    for device in &program.devices[1..] {
        let stand_in = Submission::new(&device.reactor, Arc::default(), false, ());
        stand_in.follow_finish(&last);
        stand_in.go();
    }
    first.go();
    Run::new(run_state, last, stops)
}

fn is_checkpoint(program: &Loaded, segment: usize) -> bool {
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
fn segments(run_state: &Arc<RunState>) -> (Arc<Submission>, Arc<Submission>, Vec<(u32, Stop)>) {
    let (program, tokio) = (&run_state.program, tokio::runtime::Handle::try_current().ok());
    let junction =
        |role| submission(run_state, false, Junction { run_state: run_state.clone(), role });
    let segments = &program.plan.0.schedule.segments;
    let is_gate = |segment| matches!(program.first_op(segment).body, Body::Gate);
    let has_work = (0..segments.len()).any(|at| segments[at].after.is_empty() && !is_gate(at));
    let (first, last) = (junction(Role::Start { has_work }), junction(Role::End));
    last.follow(&first);
    // A run that only waits at its gates keeps no other from the instance.
    let held = program.has_gates.then(|| junction(Role::HeldInstance));
    if let Some(held) = &held {
        last.follow(held);
        run_state.instance_later(held.clone());
    }
    let (mut tasks, mut stops, mut none_ready) =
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
        held.iter().filter(|_| !is_gate(segment)).for_each(|held| this.follow_finish(held));
        planned.after.iter().for_each(|&earlier| this.follow(&tasks[earlier as usize]));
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
        tasks.push(this);
    }
    last.release(&mut none_ready);
    (first, last, stops)
}
