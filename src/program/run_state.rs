//! What the tasks of one run share: its frame, its instance and its first error.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use crate::base::lock::{Mutex, rank};
use futures::future::{AbortHandle, AbortRegistration};
use smallvec::SmallVec;
use tracing::Span;

use super::instances::Instance;
use super::loaded::{Loaded, Owned};
use super::measured::Measured;
use super::options::RunOptions;
use super::resolve::{Inputs, Level, Resolver};
use super::status::Status;
use crate::backend::{ABANDONED, CANCELLED};
use crate::base::error::{Error, ErrorKind, FirstError, Result};
use crate::graph::Footprint;
use crate::nvidia::nvtx;
use crate::program::bindings::{self, Bound};
use crate::program::frame::Frame;
use crate::runtime::lasting::{Claim, Claims, Scope};
use crate::runtime::reactor::{Ending, Latch, Ready, Stalled, Start, Submission};

pub(super) struct RunState {
    pub program: Arc<Loaded>,
    pub inputs: Inputs,
    pub first_error: Arc<FirstError>,
    pub measured: Option<Arc<Measured>>,
    pub is_debugged: bool,
    /// Whether debug mode has filled the arena.
    pub has_poisoned: AtomicBool,
    pub span: Span,
    /// Set by `cancel`. With no communicator, it fails the run only if something is then skipped.
    cancelled: OnceLock<Error>,
    instance: OnceLock<Arc<Instance>>,
    /// For each segment, how many of its dispatches have been started. Empty if it has no slots.
    started: SmallVec<[AtomicUsize; 1]>,
    held: Mutex<Held, { rank::RUN }>,
}

struct Held {
    frame: Option<Frame>,
    /// One for each of `inputs.slots`, unless they were refused.
    claims: Option<Arc<Claims>>,
    /// By op.
    gates: Vec<(u32, Arc<Latch>)>,
    /// The task that waits for the instance, in a run with gates that has not asked for one yet.
    has_no_instance: Option<Arc<Submission>>,
    async_tasks: Vec<AbortHandle>,
    /// What has been asked of its loops and resident kernels.
    requests: u64,
    /// Whether any op has been started. Until then nothing but the run holds the frame.
    is_touched: bool,
    is_proven: bool,
    /// Once it has, the instance may be another run's.
    has_landed: bool,
    range: Option<nvtx::Range>,
}

/// Checks a frame against a program, and finds the run's inputs and its claims on lasting buffers.
pub(super) fn prepare(program: &Owned, frame: &Frame) -> Result<(Inputs, Vec<Claim>)> {
    let (plan, frame) = (&*program.plan.0, &*frame.0);
    program.devices.iter().try_for_each(|device| device.reactor.ensure_open())?;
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
        plan.graph.buffers.parameters[unset].check(None)?;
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
        inputs.slots.push((*slot, bound.part.rect.start));
        claims.push(bound.claim(&plan.usage));
        all.push(bound);
    }
    bindings::ensure_apart(plan, all).map(|()| (inputs, claims))
}

impl RunState {
    pub fn new(
        program: &Arc<Loaded>,
        mut frame: Frame,
        inputs: Inputs,
        options: &RunOptions,
    ) -> Arc<Self> {
        let (graph, captures) = (program.plan.0.graph.name(), program.runtime.captures.join());
        let is_measured = options.profile || options.progress || !captures.is_empty();
        let measured = is_measured.then(|| Measured::new(program, captures));
        frame.0.reading =
            measured.as_ref().filter(|_| options.profile).map(|it| it.reading.clone());
        let segments = if inputs.slots.is_empty() { 0 } else { program.parts.len() };
        Arc::new(Self {
            started: (0..segments).map(|_| AtomicUsize::new(0)).collect(),
            measured,
            is_debugged: options.debug || program.runtime.debugs_all,
            has_poisoned: AtomicBool::new(false),
            span: tracing::info_span!("run", graph),
            program: program.clone(),
            inputs,
            first_error: Arc::default(),
            cancelled: OnceLock::new(),
            instance: OnceLock::new(),
            held: Mutex::new(Held {
                frame: Some(frame),
                claims: None,
                gates: Vec::new(),
                has_no_instance: None,
                async_tasks: Vec::new(),
                requests: 0,
                is_touched: false,
                is_proven: true,
                has_landed: false,
                range: nvtx::Range::start("run", graph),
            }),
        })
    }

    pub fn hold_claims(&self, claims: Claims) {
        self.held.lock().claims = Some(Arc::new(claims));
    }

    pub fn add_gate(&self, op: u32, gate: Arc<Latch>) {
        self.held.lock().gates.push((op, gate));
    }

    /// By op. A run that has failed has none.
    pub fn gates(&self) -> Vec<(u32, Arc<Latch>)> {
        self.held.lock().gates.clone()
    }

    /// Leaves asking for an instance to [`request_instance`](Self::ask_for_seat), which releases `task`.
    pub fn instance_later(&self, submission: Arc<Submission>) {
        self.program.instances.expect();
        self.held.lock().has_no_instance = Some(submission);
    }

    pub fn request_instance(self: &Arc<Self>, ready: &mut Ready) {
        let has_no_instance = self.held.lock().has_no_instance.take();
        if let Some(submission) = has_no_instance {
            self.program.instances.arrive(self, &submission);
            submission.release(ready);
        }
    }

    pub fn instance(&self, instance: Arc<Instance>) {
        let status = self.instance.get_or_init(|| instance).status;
        status.inspect(|status| status.request(self.held.lock().requests));
    }

    pub fn has_instance(&self) -> bool {
        self.instance.get().is_some()
    }

    /// That of its instance. It may be used until the run has landed.
    pub fn status(&self) -> Option<Status> {
        self.instance.get()?.status
    }

    /// What a library call, a loop or a resident kernel has reported from the device.
    pub fn device_failure(&self) -> Result<()> {
        self.program.failure(self.status().map_or(0, |status| status.failure()))
    }

    pub fn held(&self) -> &Instance {
        self.instance.get().expect("a run's first task is held until it has a seat")
    }

    pub fn resolver(&self) -> Resolver<'_> {
        Resolver {
            plan: &self.program.plan.0,
            inputs: &self.inputs,
            arenas: &self.held().arenas,
            link: self.program.ranks.as_ref().map(|ranks| &ranks.link),
            spill: self.held().spill,
            status: self.status().map_or(0, |status| status.address),
            stamps: None,
            functions: &self.program.functions,
            level: Level::Top { private_loops: &self.program.private_loops },
        }
    }

    /// Notes the end of a host task or a gate.
    pub fn on_host(&self, segment: usize, since_us: f64) {
        self.measured.iter().for_each(|it| it.on_host(self.program.steps(segment)[0].op, since_us));
    }

    /// Whether more of the run may be submitted.
    pub fn proceed(&self) -> Result<()> {
        self.first_error.result()?;
        self.cancelled.get().cloned().map_or(Ok(()), Err)
    }

    /// Comes before an op is started. After it the frame stays here until the run has ended.
    pub fn mark_started(&self) -> Result<()> {
        let mut held = self.held.lock();
        self.proceed()?;
        held.is_touched = true;
        Ok(())
    }

    /// Notes that a segment's first `dispatches` may write.
    pub fn note_started(&self, segment: usize, dispatches: usize) {
        self.started.get(segment).inspect(|started| _ = started.fetch_max(dispatches, Relaxed));
    }

    /// For each slot.
    fn footprints(&self, scope: Scope) -> Vec<Footprint> {
        let (plan, Inputs { parameters, slots, .. }) = (&self.program.plan.0, &self.inputs);
        let is_slot = |buffer| slots.binary_search_by_key(&buffer, |slot| slot.0).is_ok();
        let parts = self.program.parts.iter().zip(&self.started);
        let dispatches = parts.flat_map(|(part, started)| match scope {
            Scope::All => &part.dispatches[..],
            Scope::Started => &part.dispatches[..started.load(Relaxed)],
        });
        let ops = dispatches.flat_map(|dispatch| dispatch.ops.iter().copied());
        let mut all = plan.graph.footprints(ops, parameters, &is_slot);
        slots.iter().map(|slot| all.remove(&slot.0).unwrap_or_default()).collect()
    }

    /// As [`Claims::may_start`], for the run's first task.
    pub fn may_start(&self, start: &mut Start<'_>) -> Result<bool> {
        let claims = self.held.lock().claims.clone();
        claims.map_or(Ok(true), |claims| claims.may_start(start, |scope| self.footprints(scope)))
    }

    /// The addresses of its frame and of its lasting buffers, with a sign of whether each is still there.
    pub fn allocations(&self) -> Vec<(Range<u64>, Weak<()>)> {
        let held = self.held.lock();
        let frame = held.frame.iter().map(|frame| &frame.0.block);
        let frame = frame.map(|it| (it.address..it.address + it.bytes, it.liveness.downgrade()));
        frame.chain(held.claims.iter().flat_map(|claims| claims.allocations())).collect()
    }

    /// For an async host task, whose future is dropped if the run fails or is cancelled.
    pub fn abortable(&self) -> Result<AbortRegistration> {
        let (handle, registration) = AbortHandle::new_pair();
        let mut held = self.held.lock();
        self.proceed()?;
        held.async_tasks.push(handle);
        Ok(registration)
    }

    fn request(&self, held: &mut Held, bits: u64) {
        held.requests |= bits;
        if !held.has_landed {
            self.status().inspect(|status| status.request(bits));
        }
    }

    /// Stops what could go on for long in a run that has failed or been cancelled: loops, resident
    /// kernels and async host tasks.
    pub fn interrupt(&self) {
        let mut held = self.held.lock();
        self.request(&mut held, CANCELLED);
        let async_tasks = std::mem::take(&mut held.async_tasks);
        drop(held);
        async_tasks.iter().for_each(AbortHandle::abort);
    }

    /// Nobody can see its frame or its checkpoints any more.
    pub fn end_private_loops(&self) {
        self.request(&mut self.held.lock(), ABANDONED);
    }

    /// Returns the error and the frame at once if no op has been started.
    pub fn cancel(&self, error: Error) -> Option<(Error, Frame)> {
        let error = self.cancelled.get_or_init(|| error);
        let mut held = self.held.lock();
        let (gates, mut early) = (std::mem::take(&mut held.gates), None);
        if !held.is_touched && !self.program.parts.is_empty() {
            self.first_error.fail(error.clone());
            early = self.first_error.result().err().zip(held.frame.take());
        } else if !held.has_landed {
            if let Some(ranks) = &self.program.ranks {
                // Before the abort, which the run would otherwise take for the cause.
                self.first_error.fail(error.clone());
                ranks.link.abort_after(Err(error.clone()));
            }
            // With no resident kernel, tasks are commands that a failed first error skips.
            let has_regions = !self.program.plan.0.schedule.regions.is_empty();
            if has_regions && self.program.runtime.backend().cooperative().is_none() {
                self.first_error.fail(error.clone());
            }
        }
        drop(held);
        gates.iter().for_each(|(_, gate)| gate.fail(|| error.clone()));
        self.interrupt();
        early
    }

    /// Notes the end of one of the run's tasks. A failed run does not wait for its gates.
    pub fn part_ended(&self, ending: &mut Ending<'_>) {
        if ending.first_error.has_failed() || !ending.is_proven {
            let mut held = self.held.lock();
            held.is_proven &= ending.is_proven || !held.is_touched;
            let gates = std::mem::take(&mut held.gates);
            drop(held);
            gates.iter().for_each(|(_, gate)| gate.open_into(ending.ready));
            self.interrupt();
        }
    }

    /// Ends the run, after all its tasks.
    pub fn finish(&self, ready: &mut Ready) {
        let claims = self.held.lock().claims.take();
        claims.iter().for_each(|it| it.settle(&self.first_error, |scope| self.footprints(scope)));
        self.program
            .ranks
            .iter()
            .for_each(|ranks| ranks.link.abort_after(self.first_error.result()));
        self.measured.iter().for_each(|measured| measured.finish());
        let mut held = self.held.lock();
        (held.range, held.has_landed) = (None, true);
        if let (Some(frame), Some(status)) = (&mut held.frame, self.status()) {
            frame.0.turns.extend((0..self.program.plan.0.loops.len()).map(|it| status.turns(it)));
        }
        if !held.is_proven {
            // Rule 1. The driver has stopped, so the runs that get the instance next do not use it.
            let program = self.program.clone();
            std::mem::forget((
                held.frame.take(),
                claims.clone(),
                self.instance.get().cloned(),
                program,
            ));
            drop(held);
            self.program.instances.leak();
        } else {
            drop(held);
        }
        self.instance.get().inspect(|&instance| {
            self.program.instances.give_back(instance.clone(), self.inputs.frame, ready)
        });
    }

    /// Nobody will take the frame.
    pub fn abandon(&self) {
        let bound = self.held.lock().frame.as_mut().map(Frame::abandon);
        drop(bound);
    }

    pub fn stall(&self, stalled: &mut Stalled) {
        if stalled.is_new(&*self.first_error) {
            stalled.memory.insert(self.inputs.frame);
            stalled.memory.extend(self.held.lock().claims.iter().flat_map(|it| it.addresses()));
            self.program.instances.stall(stalled);
        }
    }

    /// The frame of a run that has ended.
    pub fn take_frame(&self) -> Option<Frame> {
        self.held.lock().frame.take()
    }
}
