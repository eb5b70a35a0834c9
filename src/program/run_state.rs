//! What the submissions of one run share: its frame, its instance and its first error.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use crate::base::lock::{Mutex, MutexGuard, rank};
use futures::channel::oneshot;
use futures::future::{AbortHandle, AbortRegistration};
use smallvec::SmallVec;
use tracing::Span;

use super::gate_latch::{Blocker, GateLatch};
use super::inputs::Inputs;
use super::instances::{Instance, InstanceUser};
use super::loaded::LoadedProgram;
use super::measured::Measured;
use super::options::RunOptions;
use super::pages::RunPages;
use super::receiver::Mailbox;
use super::resolve::Resolver;
use super::status::Status;
use crate::backend::{ABANDONED, CANCELLED};
use crate::base::error::{Error, FirstError, Result};
use crate::graph::{Footprint, Key};
use crate::nvidia::nvtx;
use crate::program::frame::Frame;
use crate::runtime::lasting::{Claims, Effect, Scope};
use crate::runtime::reactor::{Ending, GatedMemory, Latch, Ready, Start, Submission};

pub(super) struct RunState {
    pub program: Arc<LoadedProgram>,
    pub inputs: Inputs,
    pub pages: RunPages,
    pub first_error: Arc<FirstError>,
    pub measured: Option<Arc<Measured>>,
    pub is_debugged: bool,
    /// Whether debug mode has filled the arena.
    pub has_poisoned: AtomicBool,
    pub span: Span,
    /// For each of the program's channels.
    pub mailboxes: Vec<Arc<Mailbox>>,
    /// Set by `cancel`. Without a communicator, it fails the run only if some op is then skipped.
    cancelled: OnceLock<Error>,
    instance: OnceLock<Arc<Instance>>,
    /// For each segment, how many dispatches have been started. Empty if the run uses no slots.
    started: SmallVec<[AtomicUsize; 1]>,
    inner: Mutex<Inner, { rank::RUN }>,
}

/// The part of a run's state that is under its lock.
struct Inner {
    frame: Option<Frame>,
    /// A claim for each of the program's slots, unless the claims were refused.
    claims: Option<Arc<Claims>>,
    /// Emptied when the run fails or is cancelled.
    gates: Vec<GateLatch>,
    /// The submission that waits for the instance, in a run with gates that has not asked for one yet.
    waits_for_instance: Option<Arc<Submission>>,
    async_tasks: Vec<AbortHandle>,
    /// The requests to stop that have been made of loops and resident kernels, as bits.
    requests: u64,
    /// By segment.
    phases: SmallVec<[Phase; 8]>,
    /// How many segments are [`Phase::Active`].
    active: usize,
    /// Takes the frame of a cancelled run as soon as no segment is active.
    early_return: Option<oneshot::Sender<Frame>>,
    /// False if the device may still use the run's memory, which must then leak.
    is_proven: bool,
    /// Once the run has finished, its instance may belong to another run.
    has_finished: bool,
    range: Option<nvtx::Range>,
}

/// How far a segment has got. Only an active one uses the frame.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Waiting,
    Active,
    Ended,
}

impl Inner {
    fn has_started(&self) -> bool {
        self.phases.iter().any(|&phase| phase != Phase::Waiting)
    }

    fn set_phase(&mut self, segment: usize, phase: Phase) {
        let was = std::mem::replace(&mut self.phases[segment], phase);
        self.active += usize::from(phase == Phase::Active);
        self.active -= usize::from(was == Phase::Active);
    }
}

impl RunState {
    pub fn new(
        program: &Arc<LoadedProgram>,
        mut frame: Frame,
        inputs: Inputs,
        pages: RunPages,
        options: &RunOptions,
    ) -> Arc<Self> {
        let (name, captures) = (program.plan.0.graph.name(), program.runtime.captures.join());
        let is_measured = options.profile || options.progress || !captures.is_empty();
        let measured = is_measured.then(|| Measured::new(program, captures));
        frame.0.reading =
            measured.as_ref().filter(|_| options.profile).map(|it| it.reading.clone());
        let segments = if program.slots.is_empty() { 0 } else { program.segments.len() };
        Arc::new(Self {
            started: (0..segments).map(|_| AtomicUsize::new(0)).collect(),
            measured,
            is_debugged: options.debug || program.runtime.debugs_all,
            has_poisoned: AtomicBool::new(false),
            span: tracing::info_span!("run", graph = name),
            mailboxes: program.channels.iter().map(|_| Arc::default()).collect(),
            program: program.clone(),
            inputs,
            pages,
            first_error: Arc::default(),
            cancelled: OnceLock::new(),
            instance: OnceLock::new(),
            inner: Mutex::new(Inner {
                frame: Some(frame),
                claims: None,
                gates: Vec::new(),
                waits_for_instance: None,
                async_tasks: Vec::new(),
                requests: 0,
                phases: smallvec::smallvec![Phase::Waiting; program.segments.len()],
                active: 0,
                early_return: None,
                is_proven: true,
                has_finished: false,
                range: nvtx::Range::start("run", name),
            }),
        })
    }

    pub fn hold_claims(&self, claims: Arc<Claims>) {
        self.inner.lock().claims = Some(claims);
    }

    pub fn add_gate(&self, op: u32, latch: Arc<Latch>) {
        self.inner.lock().gates.push(GateLatch { op, latch });
    }

    /// The run's gates, open or shut. A run that has failed has none.
    pub fn gates(&self) -> Vec<GateLatch> {
        self.inner.lock().gates.clone()
    }

    /// For a run with gates: holds `submission` back until
    /// [`request_instance`](Self::request_instance) has been called, and the run has an instance.
    pub fn defer_instance(&self, submission: Arc<Submission>) {
        self.program.instances.expect_run();
        self.inner.lock().waits_for_instance = Some(submission);
    }

    /// Asks for the instance that was deferred. Only the first call does anything.
    pub fn request_instance(self: &Arc<Self>, ready: &mut Ready) {
        let waits_for_instance = self.inner.lock().waits_for_instance.take();
        if let Some(submission) = waits_for_instance {
            // A run that has failed needs no instance.
            if !self.first_error.has_failed() {
                self.program.instances.request(self, &submission);
            }
            self.program.instances.stop_expecting_run();
            submission.release(ready);
        }
    }

    pub fn has_instance(&self) -> bool {
        self.instance.get().is_some()
    }

    /// The instance's status words. They may be used only until the run has finished.
    pub fn status(&self) -> Option<Status> {
        self.instance.get()?.status
    }

    /// What a library call, a loop or a resident kernel has reported from the device.
    pub fn device_failure(&self) -> Result<()> {
        let failure = self.status().and_then(|status| status.failure());
        failure.map_or(Ok(()), |failure| {
            self.program.explain(failure, &|it| self.resolver().length(it))
        })
    }

    /// # Panics
    /// If the run has no instance yet.
    pub fn instance(&self) -> &Arc<Instance> {
        self.instance.get().expect("a run's ops are held back until it has an instance")
    }

    pub fn resolver(&self) -> Resolver<'_> {
        self.program.resolver(self.instance(), &self.inputs)
    }

    /// # Panics
    /// If the buffer is not a channel's.
    pub fn mailbox(&self, channel: Key) -> &Mailbox {
        let at = self.program.channels.iter().position(|&it| it == channel);
        &self.mailboxes[at.expect("only channels are sent to")]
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

    /// Called before a segment is started. The run keeps its frame until that has ended.
    pub fn mark_started(&self, segment: usize) -> Result<()> {
        let mut inner = self.inner.lock();
        self.proceed()?;
        inner.set_phase(segment, Phase::Active);
        Ok(())
    }

    /// As [`mark_started`](Self::mark_started), to read what a segment has left in the frame. A cancel does
    /// not skip that.
    pub fn mark_reading(&self, segment: usize) -> Result<()> {
        let mut inner = self.inner.lock();
        self.first_error.result()?;
        inner.set_phase(segment, Phase::Active);
        Ok(())
    }

    /// Notes that a segment's first `dispatches` dispatches may have written to lasting buffers.
    pub fn note_started(&self, segment: usize, dispatches: usize) {
        self.started.get(segment).inspect(|started| _ = started.fetch_max(dispatches, Relaxed));
    }

    /// For each slot, the bytes that the ops in `scope` read and write.
    fn footprints(&self, scope: Scope) -> Vec<Footprint> {
        let (plan, parameters, slots) =
            (&self.program.plan.0, self.inputs.parameters(), &self.program.slots);
        let is_slot = |buffer| slots.binary_search(&buffer).is_ok();
        let segments = self.program.segments.iter().zip(&self.started);
        let dispatches = segments.flat_map(|(segment, started)| match scope {
            Scope::All => &segment.dispatches[..],
            Scope::Started => &segment.dispatches[..started.load(Relaxed)],
        });
        let ops = dispatches.flat_map(|dispatch| dispatch.ops.iter().copied());
        let mut by_buffer = match self.pages.is_empty() {
            true => plan.graph.footprints(ops, parameters, &is_slot),
            false => plan.graph.paged_footprints(ops, parameters, &is_slot, |it| self.pages.of(it)),
        };
        slots.iter().map(|slot| by_buffer.remove(slot).unwrap_or_default()).collect()
    }

    /// As [`Claims::may_start`], for the run's first submission and for each segment that uses a slot.
    pub fn may_start(&self, start: &mut Start<'_>, effect: Effect) -> Result<bool> {
        let Some(claims) = self.inner.lock().claims.clone() else { return Ok(true) };
        claims.may_start(start, effect, |scope| self.footprints(scope))
    }

    /// As [`may_start`](Self::may_start), for a segment whose data the user's code gets.
    pub fn may_show(&self, start: &mut Start<'_>, segment: usize) -> Result<bool> {
        match self.program.segments[segment].follows_slot {
            true => self.may_start(start, Effect::Seen),
            false => Ok(true),
        }
    }

    /// For each of these words, which are addresses, a `Weak` that dies when that memory is freed.
    pub fn liveness(&self, words: impl Iterator<Item = usize>) -> Vec<Weak<()>> {
        let inner = self.inner.lock();
        let of_word = |word: usize| match word.checked_sub(self.inputs.slot_index(0)) {
            Some(slot) => inner.claims.as_ref().map(|claims| claims.liveness(slot)),
            None => inner.frame.as_ref().map(|frame| frame.0.block.liveness.downgrade()),
        };
        words.map(|word| of_word(word).unwrap_or_default()).collect()
    }

    /// Registers an async host task, so that its future is dropped if the run fails or is cancelled.
    pub fn abortable(&self) -> Result<AbortRegistration> {
        let (handle, registration) = AbortHandle::new_pair();
        let mut inner = self.inner.lock();
        self.proceed()?;
        inner.async_tasks.push(handle);
        Ok(registration)
    }

    /// Passes `bits` to the device now, or when the run gets its instance.
    fn request_stop(&self, inner: &mut Inner, bits: u64) {
        inner.requests |= bits;
        if !inner.has_finished {
            self.status().inspect(|status| status.request(bits));
        }
    }

    /// Stops what could go on for long in a run that has failed or been cancelled: loops, resident
    /// kernels and async host tasks.
    pub fn interrupt(&self) {
        let mut inner = self.inner.lock();
        self.request_stop(&mut inner, CANCELLED);
        let async_tasks = std::mem::take(&mut inner.async_tasks);
        drop(inner);
        async_tasks.iter().for_each(AbortHandle::abort);
    }

    /// Lets the private loops end early, as nobody can see the run's frame or checkpoints any more.
    pub fn end_private_loops(&self) {
        self.request_stop(&mut self.inner.lock(), ABANDONED);
    }

    /// Cancels the run. If it has not started, or could otherwise end only after earlier work, this
    /// returns its error and a channel through which the frame comes back sooner.
    pub fn cancel(&self, error: Error) -> Option<(Error, oneshot::Receiver<Frame>)> {
        let error = self.cancelled.get_or_init(|| error);
        let mut inner = self.inner.lock();
        let (gates, mut early) = (std::mem::take(&mut inner.gates), None);
        let is_behind = || inner.claims.as_ref().is_some_and(|it| !it.earlier_ends().is_empty());
        if inner.phases.contains(&Phase::Waiting) && (!inner.has_started() || is_behind()) {
            self.first_error.fail(error.clone());
            let (sender, receiver) = oneshot::channel();
            early = self.first_error.result().err().map(|error| (error, receiver));
            inner.early_return = Some(sender);
            self.program.ranks.iter().filter(|_| inner.has_started()).for_each(|ranks| {
                ranks.link.abort_after(Err(error.clone()));
            });
        } else if !inner.has_finished {
            if let Some(ranks) = &self.program.ranks {
                // Set first, or the run would report the abort as the cause.
                self.first_error.fail(error.clone());
                ranks.link.abort_after(Err(error.clone()));
            }
            // Without resident kernels each block task is a command, and only a failure skips it.
            let has_regions = !self.program.plan.0.schedule.regions.is_empty();
            if has_regions && self.program.runtime.backend().resident().is_none() {
                self.first_error.fail(error.clone());
            }
        }
        self.return_early(inner);
        gates.iter().for_each(|gate| gate.latch.fail(|| error.clone()));
        self.interrupt();
        early
    }

    /// Sends the frame of a cancelled run, if it is asked for and nothing uses it.
    fn return_early(&self, mut inner: MutexGuard<'_, Inner>) {
        let is_free = inner.active == 0;
        let Some(sender) = inner.early_return.take_if(|_| is_free) else { return };
        if inner.has_started() {
            self.report(&mut inner);
        }
        let is_proven = inner.is_proven;
        let frame = inner.frame.take_if(|_| is_proven);
        drop(inner);
        frame.into_iter().zip([sender]).for_each(|(frame, sender)| drop(sender.send(frame)));
    }

    /// Puts the turns of loops and the device's lengths into the frame.
    fn report(&self, inner: &mut Inner) {
        if let (Some(frame), Some(status)) = (&mut inner.frame, self.status()) {
            frame.0.turns =
                (0..self.program.plan.0.loops.len()).map(|it| status.turns(it)).collect();
            for &length in &self.program.device_lengths {
                frame.0.parameters[length.key.index()] = status.length(length);
            }
        }
    }

    /// Notes the end of one of the run's submissions. After a failure it opens all gates and
    /// interrupts the run, so that the run can finish.
    pub fn submission_ended(&self, segment: Option<usize>, ending: &mut Ending<'_>) {
        let mut inner = self.inner.lock();
        if let Some(segment) = segment.filter(|&it| inner.phases[it] == Phase::Active) {
            inner.set_phase(segment, Phase::Ended);
        }
        if ending.first_error.has_failed() || !ending.is_proven {
            inner.is_proven &= ending.is_proven || !inner.has_started();
            let gates = std::mem::take(&mut inner.gates);
            self.return_early(inner);
            gates.iter().for_each(|gate| gate.latch.open_into(ending.ready));
            self.interrupt();
        }
    }

    /// Settles the claims and gives the instance back. Called once, after all the run's submissions.
    pub fn finish(&self, ready: &mut Ready) {
        let claims = self.inner.lock().claims.take();
        claims.iter().for_each(|it| it.settle(&self.first_error, |scope| self.footprints(scope)));
        self.program
            .ranks
            .iter()
            .for_each(|ranks| ranks.link.abort_after(self.first_error.result()));
        self.measured.iter().for_each(|measured| measured.finish(&self.program));
        let mut inner = self.inner.lock();
        (inner.range, inner.has_finished) = (None, true);
        self.report(&mut inner);
        if inner.is_proven {
            drop(inner);
        } else {
            // The device may still use all of this, so it leaks. The reactor has stopped, so the runs
            // that get the instance next do not use it.
            let (frame, instance) = (inner.frame.take(), self.instance.get().cloned());
            std::mem::forget((frame, claims.clone(), instance, self.program.clone()));
            drop(inner);
            self.program.instances.leak();
        }
        self.instance.get().inspect(|&instance| {
            self.program.instances.give_back(instance.clone(), self.inputs.frame(), ready)
        });
        self.mailboxes.iter().for_each(|mailbox| mailbox.end());
    }

    /// The `Run` has been dropped, so nobody will take the frame.
    pub fn abandon(&self) {
        let bound = self.inner.lock().frame.as_mut().map(Frame::abandon);
        drop(bound);
    }

    /// Adds what this run keeps from others while it is stalled.
    pub fn add_gated(&self, gated: &mut GatedMemory) {
        if gated.is_new(&*self.first_error) {
            gated.memory.insert(self.inputs.frame());
            gated.memory.extend(self.inner.lock().claims.iter().flat_map(|it| it.addresses()));
            self.program.instances.add_gated(gated);
        }
    }

    /// The frame of a run that has finished. `None` if it has leaked or been taken.
    pub fn take_frame(&self) -> Option<Frame> {
        self.inner.lock().frame.take()
    }
}

impl InstanceUser for RunState {
    fn frame_address(&self) -> u64 {
        self.inputs.frame()
    }

    fn set_instance(&self, instance: Arc<Instance>) {
        let status = self.instance.get_or_init(|| instance).status;
        // Passes on the requests to stop that were made while the run had no instance.
        status.inspect(|status| status.request(self.inner.lock().requests));
    }

    fn blocker(&self) -> Option<Blocker> {
        let gate = self.gates().into_iter().find(|gate| gate.latch.is_reached());
        let mut channels = self.program.channels.iter().zip(&self.mailboxes);
        gate.as_ref().map(GateLatch::blocker).or_else(|| {
            channels.find_map(|(channel, mailbox)| {
                let (channel, taken) = (channel.index(), mailbox.backlog()?);
                Some(Blocker::Receiver { channel, mailbox: Arc::as_ptr(mailbox).addr(), taken })
            })
        })
    }
}
