//! Makes the submissions of one run, and gives the run its place in the executor's order.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::channel::oneshot;
use smallvec::SmallVec;

use super::check::{Checked, check_frame};
use super::loaded::{LoadedProgram, ProgramOwner};
use super::measured::Awaited;
use super::on_device::OnDevice;
use super::on_host::{Junction, OnHost, Role};
use super::options::RunOptions;
use super::run::{Run, Stop};
use super::run_state::RunState;
use super::snapshot::TakeSnapshot;
use super::staging::Staging;
use crate::base::error::Name;
use crate::base::lock::Mutex;
use crate::graph::Body;
use crate::program::frame::Frame;
use crate::runtime::lasting::{Caller, Claims, Conflict, Follows, Part};
use crate::runtime::memory::Urgency;
use crate::runtime::reactor::{Latch, Ready, Submission, Work};

/// A run's submissions. The two ends are the same one if it has only one.
struct Submissions {
    /// Still held, so that nothing starts before the run has its place in the order.
    first: Arc<Submission>,
    last: Arc<Submission>,
    by_segment: SmallVec<[Arc<Submission>; 3]>,
    /// The run's gates and checkpoints, each with its op.
    stops: Vec<(u32, Stop)>,
}

pub(super) fn launch(program: &ProgramOwner, mut frame: Frame, options: RunOptions) -> Run {
    frame.0.reading = None;
    frame.0.turns.clear();
    program.device_lengths.iter().for_each(|length| frame.0.parameters[length.key.index()] = 0);
    let Checked { inputs, claims, pages } =
        match check_frame(program, &frame).and_then(|it| frame.check_attached().map(|()| it)) {
            Ok(prepared) => prepared,
            Err(error) => {
                program.ranks.iter().for_each(|ranks| ranks.link.abort_after(Err(error.clone())));
                return Run::refused(error, frame);
            }
        };
    let stages_in = frame.has_sources() || !frame.is_quick_to_define(&program.frame_uses);
    let stages_out = frame.has_targets();
    if !stages_in {
        frame.define_for_run(&program.frame_uses);
    }
    let run_state = RunState::new(program, frame, inputs, pages, &options);
    let submissions =
        if program.is_chain { chain(&run_state) } else { between_junctions(&run_state) };
    let Submissions { first, last, .. } = &submissions;
    if stages_in {
        let staging = submission(&run_state, false, Staging::In(run_state.clone()));
        first.follow_finish(&staging);
        staging.go();
    }
    options.after.and_then(|marker| marker.0).inspect(|earlier| first.follow(earlier));
    // The instance is requested under the same lock as the claims. Otherwise a later run could take
    // the instance and then wait for this run, which would deadlock.
    let needs_order = !claims.is_empty() || program.ranks.is_some() || run_state.loan.is_some();
    let devices = program.devices.iter().filter(|_| needs_order);
    let order = Mutex::lock_all(devices.map(|device| &device.order));
    match Claims::checked(claims) {
        Ok(_) if program.slots.is_empty() => {}
        Ok(claims) => enlist(&run_state, Arc::new(claims), &submissions),
        Err(refusal) => run_state.first_error.fail(refusal),
    }
    program.ranks.iter().for_each(|ranks| drop(ranks.enlist(first, last)));
    let loan = run_state.loan.as_ref().zip(program.own_arena.as_ref());
    let urgency = if program.is_sibling() { Urgency::Optional } else { Urgency::Needed };
    let tries_own_arena = loan.and_then(|(loan, own)| loan.ask([first, last], own, urgency));
    if !program.has_gates {
        program.instances.request(&run_state, tries_own_arena.as_ref().unwrap_or(first));
    }
    drop(order);
    if let Some(attempt) = tries_own_arena {
        // Of many programs that are queued one behind another, no more than two then hold an arena.
        // `map` has a bound of its own, and needs three to keep the link busy.
        if !program.is_sibling() && !program.siblings.are_wanted() {
            run_state.second_earlier_ends().iter().for_each(|it| attempt.follow_finish(it));
        }
        attempt.go();
    }
    // A stand-in keeps each other device from counting as idle before the run has ended.
    for device in &program.devices[1..] {
        let stand_in = Submission::new(&device.reactor, Arc::default(), false, ());
        stand_in.follow_finish(last);
        stand_in.go();
    }
    let staged_out = stages_out.then(|| {
        let staging = submission(&run_state, false, Staging::Out(run_state.clone()));
        staging.follow_finish(last);
        staging.go();
        staging
    });
    first.go();
    Run::new(run_state, staged_out.unwrap_or(submissions.last), submissions.stops)
}

/// Orders each segment after the earlier work on the bytes of lasting buffers that it uses.
///
/// A run that can wait for the user is ordered whole. It may take its instance late, so it must not
/// start while earlier work could still need that. And later work that had got past it could not end.
fn enlist(run_state: &RunState, claims: Arc<Claims>, submissions: &Submissions) {
    let (program, Submissions { first, last, by_segment, .. }) = (&run_state.program, submissions);
    let is_whole = program.waits_for_user();
    let (mut parts, mut segments) = (SmallVec::<[_; 2]>::new(), SmallVec::<[_; 2]>::new());
    for (segment, (loaded, own)) in program.segments.iter().zip(by_segment).enumerate() {
        let (first, last) = if is_whole { (first, last) } else { (own, own) };
        for touches in loaded.slot_uses.in_run(run_state.inputs.parameters(), &run_state.pages) {
            parts.push(Part { first, last, touches });
            segments.push((!is_whole).then_some(segment));
        }
    }
    let follows = if is_whole { Follows::AllOfIt } else { Follows::ItsParts };
    let graph = program.plan.0.graph.name.clone().map_or(Name::Fixed("graph"), Name::Shared);
    let reading = run_state.measured.as_ref().map(|measured| measured.reading.number);
    let conflicts = claims.enlist(&parts, last, follows, &Caller::Run { graph, reading });
    if let Some(measured) = &run_state.measured {
        measured.waits_for(conflicts.into_iter().map(|Conflict { part, claim, user }| Awaited {
            segment: segments[part],
            buffer: claims.buffer_name(claim),
            submission: user.awaited(follows).clone(),
            caller: user.caller.clone(),
        }));
    }
    run_state.hold_claims(claims);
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

fn on_device(run_state: &Arc<RunState>, segment: usize) -> Arc<Submission> {
    submission(run_state, true, OnDevice { run_state: run_state.clone(), segment, watchdog: None })
}

/// A submission for each segment of a chain, and no more, so that the host has no part in the run.
fn chain(run_state: &Arc<RunState>) -> Submissions {
    let segments = 0..run_state.program.segments.len();
    let by_segment =
        SmallVec::<[_; 3]>::from_iter(segments.map(|segment| on_device(run_state, segment)));
    for pair in by_segment.windows(2) {
        pair[1].follow(&pair[0]);
        pair[1].release(&mut Ready::default());
    }
    let (first, last) = (by_segment[0].clone(), by_segment[by_segment.len() - 1].clone());
    Submissions { first, last, by_segment, stops: Vec::new() }
}

/// A submission for each segment, between a first and a last one on the host.
fn between_junctions(run_state: &Arc<RunState>) -> Submissions {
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
        (SmallVec::<[Arc<Submission>; 3]>::new(), Vec::new(), Ready::default());
    let mut takers = BTreeMap::new();
    for (segment, planned) in segments.iter().enumerate() {
        let op = program.steps(segment)[0].op;
        let this = match program.first_op(segment).body {
            Body::Gate => junction(Role::Gate { segment }),
            Body::Host(..) | Body::AsyncHost(..) => submission(
                run_state,
                false,
                OnHost { run_state: run_state.clone(), segment, tokio: tokio.clone() },
            ),
            _ => on_device(run_state, segment),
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
            // Two checkpoints on their way keep the device busy. More would only take more memory.
            let previous = |segment: usize| program.segments[segment].last_snapshot;
            if program.segments[segment].snapshot_bytes.is_some() {
                previous(segment).and_then(previous).inspect(|it| this.follow_finish(&takers[it]));
                takers.insert(segment, taker.clone());
            }
            last.follow(&taker);
            taker.release(&mut none_ready);
            stops.push((op, Stop::Checkpoint(segment, receiver)));
        }
        this.release(&mut none_ready);
        submissions.push(this);
    }
    last.release(&mut none_ready);
    Submissions { first, last, by_segment: submissions, stops }
}
