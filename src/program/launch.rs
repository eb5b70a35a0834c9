//! Makes the tasks of one run, and gives the run its place in the order.

use std::sync::Arc;

use futures::channel::oneshot;
use smallvec::SmallVec;

use super::flight::{self, Flight};
use super::loaded::{Loaded, Owned};
use super::on_device::OnDevice;
use super::on_host::{Junction, OnHost, Role};
use super::options::RunOptions;
use super::run::{Run, Stop};
use super::snapshot::TakeSnapshot;
use crate::graph::Body;
use crate::program::frame::Frame;
use crate::runtime::driver::{Latch, Ready, Task, Work};
use crate::runtime::lasting::Claims;

pub(super) fn launch(program: &Owned, mut frame: Frame, options: RunOptions) -> Run {
    frame.0.reading = None;
    frame.0.turns.clear();
    let (inputs, claims) = match flight::prepare(program, &frame) {
        Ok(prepared) => prepared,
        Err(error) => {
            program.ranks.iter().for_each(|ranks| ranks.link.abort_after(Err(error.clone())));
            return Run::refused(error, frame);
        }
    };
    let flight = Flight::new(program, frame, inputs, &options);
    let is_one_task =
        program.parts.len() == 1 && !program.first_op(0).is_on_host() && !is_checkpoint(program, 0);
    let (first, last, stops) = if is_one_task {
        let only = task(
            &flight,
            true,
            OnDevice { flight: flight.clone(), segment: 0, is_whole_run: true, vigil: None },
        );
        (only.clone(), only, Vec::new())
    } else {
        segments(&flight)
    };
    options.after.and_then(|marker| marker.0).inspect(|earlier| first.follow(earlier));
    // The seat is asked for under the same lock, or a later run could hold it and wait for this one.
    let mut devices = SmallVec::<[_; 1]>::from_iter(
        program.devices.iter().filter(|_| !claims.is_empty() || program.ranks.is_some()),
    );
    // Groups may share executors in any order.
    devices.sort_unstable_by_key(|device| Arc::as_ptr(device));
    let order = SmallVec::<[_; 1]>::from_iter(devices.iter().map(|device| device.order.lock()));
    match Claims::admit(claims) {
        Ok(_) if flight.inputs.slots.is_empty() => {}
        Ok(claims) => {
            claims.enlist(&first, &last);
            flight.hold_claims(claims);
        }
        Err(refusal) => flight.verdict.fail(refusal),
    }
    program.ranks.iter().for_each(|ranks| drop(ranks.enlist(&first, &last)));
    if !program.has_gates {
        program.seats.request(&flight, &first);
    }
    drop(order);
    // The other devices are not idle before it has ended.
    for device in &program.devices[1..] {
        let stand_in = Task::new(&device.driver, Arc::default(), false, ());
        stand_in.follow_finish(&last);
        stand_in.go();
    }
    first.go();
    Run::new(flight, last, stops)
}

fn is_checkpoint(program: &Loaded, segment: usize) -> bool {
    matches!(program.first_op(segment).body, Body::Checkpoint)
}

fn task(flight: &Flight, is_on_device: bool, work: impl Work + 'static) -> Arc<Task> {
    Task::new(&flight.program.runtime.driver, flight.verdict.clone(), is_on_device, work)
}

/// A task for each segment, between a first task that is still held and a last one.
fn segments(flight: &Arc<Flight>) -> (Arc<Task>, Arc<Task>, Vec<(u32, Stop)>) {
    let (program, tokio) = (&flight.program, tokio::runtime::Handle::try_current().ok());
    let junction = |role| task(flight, false, Junction { flight: flight.clone(), role });
    let segments = &program.plan.0.schedule.segments;
    let is_gate = |segment| matches!(program.first_op(segment).body, Body::Gate);
    let has_work = (0..segments.len()).any(|at| segments[at].after.is_empty() && !is_gate(at));
    let (first, last) = (junction(Role::Start { has_work }), junction(Role::End));
    last.follow(&first);
    // A run that only waits at its gates keeps no other from the seat.
    let seated = program.has_gates.then(|| junction(Role::Seated));
    if let Some(seated) = &seated {
        last.follow(seated);
        flight.seat_later(seated.clone());
    }
    let (mut tasks, mut stops, mut none_ready) =
        (Vec::<Arc<Task>>::new(), Vec::new(), Ready::default());
    for (segment, planned) in segments.iter().enumerate() {
        let op = program.steps(segment)[0].op;
        let this = match program.first_op(segment).body {
            Body::Gate => junction(Role::Gate { segment }),
            Body::Host(..) | Body::AsyncHost(..) => task(
                flight,
                false,
                OnHost { flight: flight.clone(), segment, tokio: tokio.clone() },
            ),
            _ => task(
                flight,
                true,
                OnDevice { flight: flight.clone(), segment, is_whole_run: false, vigil: None },
            ),
        };
        if planned.after.is_empty() {
            this.follow_finish(&first);
        }
        seated.iter().filter(|_| !is_gate(segment)).for_each(|seated| this.follow_finish(seated));
        planned.after.iter().for_each(|&earlier| this.follow(&tasks[earlier as usize]));
        last.follow(&this);
        if is_gate(segment) {
            let latch = Latch::new(&this);
            program.devices[1..].iter().for_each(|device| latch.yield_to(&device.driver));
            flight.add_gate(op, latch.clone());
            stops.push((op, Stop::Gate(latch)));
        } else if is_checkpoint(program, segment) {
            let (sender, receiver) = oneshot::channel();
            let taker = task(
                flight,
                false,
                TakeSnapshot { flight: flight.clone(), segment, sender: Some(sender) },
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
