//! What the submissions of one run share: its frame, its instance and its first error.

mod frame_use;
mod lasting;
mod stopping;

use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use crate::base::lock::{Mutex, rank};
use futures::channel::oneshot;
use futures::future::AbortHandle;
use smallvec::SmallVec;
use tracing::Span;

use frame_use::Phase;

use super::arenas;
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
use crate::base::error::{Error, FirstError, Result};
use crate::graph::Key;
use crate::nvidia::nvtx;
use crate::program::frame::Frame;
use crate::runtime::lasting::Claims;
use crate::runtime::memory::PoolAlloc;
use crate::runtime::reactor::{Ending, GatedMemory, Latch, Ready, Submission};
use crate::runtime::shared_arena::Loan;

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
    /// Set if the instance has no arena of its own.
    pub loan: Option<Arc<Loan>>,
    lent_arena: OnceLock<u64>,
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
    /// How many segments are [`Phase::Active`], or 1 while the frame is lent for staging.
    active: usize,
    /// Takes the frame of a cancelled run as soon as no segment is active.
    early_return: Option<oneshot::Sender<Frame>>,
    /// By segment, the memory of checkpoints that are on their way.
    snapshots: Vec<(usize, Result<PoolAlloc>)>,
    /// Whether the `Run` has been dropped.
    is_abandoned: bool,
    /// False if the device may still use the run's memory, which must then leak.
    is_proven: bool,
    /// Once the run has finished, its instance may belong to another run.
    has_finished: bool,
    range: Option<nvtx::Range>,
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
            loan: program.own_arena.as_ref().and_then(|_| program.instances.loan()),
            lent_arena: OnceLock::new(),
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
                snapshots: Vec::new(),
                is_abandoned: false,
                is_proven: true,
                has_finished: false,
                range: nvtx::Range::start("run", name),
            }),
        })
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

    /// The address of the run's arena, if that is not its instance's own.
    pub fn lent_arena(&self) -> Option<&u64> {
        let offset = || u64::from(self.instance().number) * arenas::stride(&self.program.plan.0);
        self.loan.as_ref().map(|loan| self.lent_arena.get_or_init(|| loan.address(offset())))
    }

    pub fn resolver(&self) -> Resolver<'_> {
        self.program.resolver(self.instance(), self.lent_arena(), &self.inputs)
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

    /// Keeps what came of allocating for a checkpoint that has memory of its own.
    pub fn keep_snapshot(&self, segment: usize, memory: Result<PoolAlloc>) {
        self.inner.lock().snapshots.push((segment, memory));
    }

    /// The address of that memory, if there is any yet.
    pub fn snapshot_address(&self, segment: usize) -> Option<u64> {
        let inner = self.inner.lock();
        Some(inner.snapshots.iter().find(|it| it.0 == segment)?.1.as_ref().ok()?.address)
    }

    /// Takes that memory. The checkpoint's downloads have ended.
    pub fn take_snapshot(&self, segment: usize) -> Option<Result<PoolAlloc>> {
        let mut inner = self.inner.lock();
        let at = inner.snapshots.iter().position(|it| it.0 == segment)?;
        Some(inner.snapshots.swap_remove(at).1)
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
        if let Some(frame) = inner.frame.as_mut().filter(|_| !self.first_error.has_failed()) {
            frame.note_results(&self.program.frame_uses);
        }
        let (is_proven, snapshots) = (inner.is_proven, std::mem::take(&mut inner.snapshots));
        if is_proven {
            drop((inner, snapshots));
        } else {
            // The device may still use all of this, so it leaks. The reactor has stopped, so the runs
            // that get the instance next do not use it.
            let (frame, instance) = (inner.frame.take(), self.instance.get().cloned());
            std::mem::forget((frame, snapshots, claims.clone(), instance, self.program.clone()));
            drop(inner);
            self.program.instances.leak();
        }
        self.loan.iter().for_each(|loan| loan.give_back(is_proven, ready));
        self.instance.get().inspect(|&instance| {
            self.program.instances.give_back(instance.clone(), self.inputs.frame(), ready)
        });
        self.mailboxes.iter().for_each(|mailbox| mailbox.end());
    }

    /// The `Run` has been dropped, so nobody will take the frame.
    pub fn abandon(&self) {
        let mut inner = self.inner.lock();
        inner.is_abandoned = true;
        let _bound = inner.frame.as_mut().map(Frame::abandon);
        drop(inner);
    }

    /// Adds what this run keeps from others while it is stalled.
    pub fn add_gated(&self, gated: &mut GatedMemory) {
        if gated.is_new(&*self.first_error) {
            gated.memory.insert(self.inputs.frame());
            gated.memory.extend(self.inner.lock().claims.iter().flat_map(|it| it.addresses()));
            self.program.instances.add_gated(gated);
            self.loan.iter().for_each(|loan| loan.add_gated(gated));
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
