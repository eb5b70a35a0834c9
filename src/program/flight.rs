//! What the tasks of one run share: its frame, its seat and its verdict.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tracing::Span;

use super::loaded::{Loaded, Owned};
use super::measured::Measured;
use super::options::RunOptions;
use super::resolve::{Inputs, Resolver};
use super::seats::Seat;
use crate::backend::cuda::nvtx;
use crate::bindings::{self, Bound};
use crate::driver::{Ending, Latch, Ready, Stalled};
use crate::error::{Error, ErrorKind, Result, Verdict};
use crate::frame::Frame;
use crate::lasting::Claim;

pub(super) struct Flight {
    pub program: Arc<Loaded>,
    pub inputs: Inputs,
    pub verdict: Arc<Verdict>,
    pub measured: Option<Arc<Measured>>,
    pub is_debugged: bool,
    /// Whether debug mode has filled the arena.
    pub has_poisoned: AtomicBool,
    pub span: Span,
    /// Set by `cancel`. With no communicator, it fails the run only if something is then skipped.
    cancelled: OnceLock<Error>,
    seat: OnceLock<Arc<Seat>>,
    held: Mutex<Held>,
}

struct Held {
    frame: Option<Frame>,
    claims: Vec<Claim>,
    gates: Vec<Arc<Latch>>,
    /// Whether any op has been started. Until then nothing but the run holds the frame.
    is_touched: bool,
    is_proven: bool,
    /// Once it has, the seat may be another run's.
    has_landed: bool,
    range: Option<nvtx::Range>,
}

/// Checks a frame against a program, and finds the run's inputs and its claims on lasting buffers.
pub(super) fn prepare(program: &Owned, frame: &Frame) -> Result<(Inputs, Vec<Claim>)> {
    let (plan, frame) = (&*program.plan.0, &*frame.0);
    program.devices.iter().try_for_each(|device| device.driver.admit())?;
    program
        .devices
        .iter()
        .zip(&*frame.devices)
        .try_for_each(|(ours, its)| ours.ensure_owns(its, "frame"))?;
    program.ranks.iter().try_for_each(|ranks| ranks.link.failure().result())?;
    if !Arc::ptr_eq(&frame.plan, &program.plan.0) {
        return Err(ErrorKind::Foreign { what: "frame", owner: "plan" }.into());
    }
    if let Some(&unset) = program.parameters.iter().find(|&&index| !frame.is_set[index]) {
        plan.shape.buffers.parameters[unset].check(None)?;
    }
    let mut inputs = Inputs {
        frame: frame.block.address,
        parameters: frame.parameters.clone(),
        ..Inputs::default()
    };
    let (mut all, mut claims) = (Vec::<&Bound>::new(), Vec::new());
    for (slot, at_load) in &program.slots {
        let bound =
            frame.bound.iter().find(|bound| bound.slot.index() == *slot).or(at_load.as_ref());
        let unbound = || {
            bindings::misbound(plan, *slot, "is not bound; bind it at load or on the frame".into())
        };
        let bound = bound.ok_or_else(unbound)?;
        inputs.slots.push((*slot, bound.part.region.start));
        claims.push(bound.claim(plan));
        all.push(bound);
    }
    bindings::ensure_apart(plan, all).map(|()| (inputs, claims))
}

impl Flight {
    pub fn new(
        program: &Arc<Loaded>,
        mut frame: Frame,
        inputs: Inputs,
        claims: Vec<Claim>,
        options: &RunOptions,
    ) -> Arc<Self> {
        let (graph, captures) = (program.plan.0.shape.name(), program.runtime.captures.join());
        let is_measured = options.profile || options.progress || !captures.is_empty();
        let measured = is_measured.then(|| Measured::new(program, captures));
        frame.0.reading =
            measured.as_ref().filter(|_| options.profile).map(|it| it.reading.clone());
        Arc::new(Self {
            measured,
            is_debugged: options.debug || program.runtime.debugs_all,
            has_poisoned: AtomicBool::new(false),
            span: tracing::info_span!("run", graph),
            program: program.clone(),
            inputs,
            verdict: Arc::default(),
            cancelled: OnceLock::new(),
            seat: OnceLock::new(),
            held: Mutex::new(Held {
                frame: Some(frame),
                claims,
                gates: Vec::new(),
                is_touched: false,
                is_proven: true,
                has_landed: false,
                range: nvtx::Range::start("run", graph),
            }),
        })
    }

    pub fn add_gate(&self, gate: Arc<Latch>) {
        self.held.lock().gates.push(gate);
    }

    pub fn seat(&self, seat: Arc<Seat>) {
        self.seat.get_or_init(|| seat);
    }

    pub fn seated(&self) -> &Seat {
        self.seat.get().expect("a run's first task is held until it has a seat")
    }

    pub fn resolver(&self) -> Resolver<'_> {
        Resolver {
            plan: &self.program.plan.0,
            inputs: &self.inputs,
            arenas: &self.seated().arenas,
            link: self.program.ranks.as_ref().map(|ranks| &ranks.link),
            spill: self.seated().spill,
            status: self.seated().status.unwrap_or(0),
            stamps: None,
        }
    }

    /// Notes the end of a host task or a gate.
    pub fn on_host(&self, segment: usize, since_us: f64) {
        self.measured.iter().for_each(|it| it.on_host(self.program.steps(segment)[0].op, since_us));
    }

    /// Whether more of the run may be submitted.
    pub fn proceed(&self) -> Result<()> {
        self.verdict.result()?;
        self.cancelled.get().cloned().map_or(Ok(()), Err)
    }

    /// Comes before an op is started. After it the frame stays here until the run has ended.
    pub fn touch(&self) -> Result<()> {
        let mut held = self.held.lock();
        self.proceed()?;
        held.is_touched = true;
        Ok(())
    }

    /// Returns the error and the frame at once if no op has been started.
    pub fn cancel(&self, reason: &'static str) -> Option<(Error, Frame)> {
        let error = self.cancelled.get_or_init(|| ErrorKind::Cancelled { reason }.into());
        let mut held = self.held.lock();
        let (gates, mut early) = (std::mem::take(&mut held.gates), None);
        if !held.is_touched && !self.program.parts.is_empty() {
            self.verdict.fail(error.clone());
            early = self.verdict.result().err().zip(held.frame.take());
        } else if !held.has_landed {
            if let Some(ranks) = &self.program.ranks {
                // Before the abort, which the run would otherwise take for the cause.
                self.verdict.fail(error.clone());
                ranks.link.abort_after(Err(error.clone()));
            }
            self.seat.get().inspect(|seat| seat.ask_to_stop());
            // With no resident kernel, tasks are commands that a failed verdict skips.
            let has_regions = !self.program.plan.0.schedule.regions.is_empty();
            if has_regions && self.program.runtime.backend().cooperative().is_none() {
                self.verdict.fail(error.clone());
            }
        }
        drop(held);
        gates.iter().for_each(|gate| gate.fail(|| error.clone()));
        early
    }

    /// Notes the end of one of the run's tasks. A failed run does not wait for its gates.
    pub fn part_ended(&self, ending: &mut Ending<'_>) {
        if ending.verdict.has_failed() || !ending.is_proven {
            let mut held = self.held.lock();
            held.is_proven &= ending.is_proven || !held.is_touched;
            let gates = std::mem::take(&mut held.gates);
            drop(held);
            gates.iter().for_each(|gate| gate.open_into(ending.ready));
        }
    }

    /// Ends the run, after all its tasks.
    pub fn land(&self, ready: &mut Ready) {
        self.program.ranks.iter().for_each(|ranks| ranks.link.abort_after(self.verdict.result()));
        self.measured.iter().for_each(|measured| measured.land());
        let mut held = self.held.lock();
        (held.range, held.has_landed) = (None, true);
        let claims = std::mem::take(&mut held.claims);
        if !held.is_proven {
            // Rule 1. The driver has stopped, so the runs that get the seat next do not use it.
            std::mem::forget((held.frame.take(), claims.clone(), self.seat.get().cloned()));
            self.program.seats.leak();
        }
        drop(held);
        self.seat
            .get()
            .inspect(|&seat| self.program.seats.give_back(seat.clone(), self.inputs.frame, ready));
    }

    /// Nobody will take the frame.
    pub fn abandon(&self) {
        let bound = self.held.lock().frame.as_mut().map(Frame::abandon);
        drop(bound);
    }

    pub fn stall(&self, stalled: &mut Stalled) {
        if stalled.is_new(&*self.verdict) {
            stalled.memory.insert(self.inputs.frame);
            stalled.memory.extend(self.held.lock().claims.iter().map(|claim| claim.memory.address));
            self.program.seats.stall(stalled);
        }
    }

    /// The frame of a run that has ended.
    pub fn take_frame(&self) -> Option<Frame> {
        self.held.lock().frame.take()
    }
}
