//! Puts single pieces of work on a leased stream, or on any stream of the pool.

use std::sync::Arc;

use crate::base::lock::Mutex;

use super::leased_stream::{LeasedStream, Reporting, Unreported};
use crate::backend::{Command, StreamId};
use crate::base::error::{Error, FirstError, Label, Name, Result};
use crate::graph::Footprint;
use crate::runtime::Runtime;
use crate::runtime::lasting::{Caller, Claim, Claims, Effect, Follows, Scope};
use crate::runtime::memory::make_room;
use crate::runtime::reactor::{Ending, GatedMemory, Pace, PooledStream, Start, Submission, Work};

/// Where a [`Job`] goes: to a leased stream, or with no `lease` to any stream of the pool.
#[derive(Clone, Copy)]
pub(crate) struct Destination<'a> {
    pub runtime: &'a Arc<Runtime>,
    pub(crate) lease: Option<&'a LeasedStream>,
}

/// Work on one stream, outside any graph.
pub(crate) trait Job: Send + 'static {
    fn pace(&self) -> Pace;
    fn enqueue(&mut self, start: &mut Start<'_>, stream: StreamId) -> Result<()>;

    /// What a profile calls it, if a run has had to wait for it.
    fn name(&self) -> Name {
        Name::Fixed("wait")
    }

    fn reporting(&self) -> Reporting {
        Reporting::Awaited
    }

    /// Called when the job and all its predecessors have ended.
    fn finish(&self) {}

    /// The error of other work, which the job fails with once that has ended.
    fn inherited(&self) -> Result<()> {
        Ok(())
    }
}

/// A job that stands for a run on its stream.
struct Join(Arc<FirstError>, Reporting);

impl Job for Join {
    fn pace(&self) -> Pace {
        Pace::Quick
    }

    fn enqueue(&mut self, start: &mut Start<'_>, _: StreamId) -> Result<()> {
        start.signal_lazily();
        Ok(())
    }

    fn reporting(&self) -> Reporting {
        self.1
    }

    fn inherited(&self) -> Result<()> {
        self.0.result()
    }
}

/// A job that only marks a point on its stream.
pub(crate) struct Mark;

impl Job for Mark {
    fn pace(&self) -> Pace {
        Pace::Quick
    }

    fn enqueue(&mut self, _: &mut Start<'_>, _: StreamId) -> Result<()> {
        Ok(())
    }
}

/// A job that enqueues one command.
struct CommandJob {
    command: Command,
    op: Label,
    /// False for a launch whose kernel was not loaded at the call. A worker loads and checks it.
    is_checked: bool,
    is_awaited: bool,
}

impl Job for CommandJob {
    fn pace(&self) -> Pace {
        Pace::quick_if(self.is_checked && !matches!(self.command, Command::Raw { .. }))
    }

    fn name(&self) -> Name {
        self.op.name.clone()
    }

    fn reporting(&self) -> Reporting {
        if self.is_awaited { Reporting::Awaited } else { Reporting::NextIdle }
    }

    fn enqueue(&mut self, start: &mut Start<'_>, stream: StreamId) -> Result<()> {
        if self.pace() == Pace::Slow {
            make_room(start.backend())?;
        }
        if let (Command::Launch { kernel, function, .. }, false) =
            (&mut self.command, self.is_checked)
        {
            let in_op = |error: Error| error.in_op(&self.op);
            *function = start.backend().prepare(kernel).map_err(in_op)?;
            start.backend().check(&self.command).map_err(in_op)?;
        }
        if !self.is_awaited {
            start.signal_lazily();
        }
        // SAFETY: the command was checked at the call or just above. It touches only the claims
        // that `Destination::command` was given, which the submission holds. The submission also
        // holds the command, which keeps its kernel loaded.
        unsafe { start.enqueue(stream, self.command.clone(), &self.op) }
    }
}

/// A [`Job`] with its claims, as the reactor's [`Work`].
struct JobWork<J> {
    job: J,
    claims: Arc<Claims>,
    has_started: bool,
    /// The leased stream, if the job is on one.
    stream: Option<Arc<PooledStream>>,
    /// That stream's errors.
    errors: Option<Arc<Mutex<Unreported>>>,
}

impl<J> JobWork<J> {
    fn footprints(&self, scope: Scope) -> Vec<Footprint> {
        let mut footprints = self.claims.footprints();
        if scope == Scope::Started && !self.has_started {
            footprints.fill_with(Footprint::default);
        }
        footprints
    }
}

impl<J: Job> Work for JobWork<J> {
    fn pace(&self) -> Pace {
        self.job.pace()
    }

    fn start(&mut self, start: &mut Start<'_>) -> Result<()> {
        if !self.claims.may_start(start, Effect::Contained, |scope| self.footprints(scope))? {
            return Ok(());
        }
        let stream = start.main_stream(self.stream.as_ref())?;
        let enqueued = self.job.enqueue(start, stream);
        self.has_started = start.has_enqueued();
        enqueued
    }

    fn finish(self: Box<Self>, ending: Ending<'_>) {
        self.claims.settle(ending.first_error, |scope| self.footprints(scope));
        self.job.finish();
        ending.first_error.note(self.job.inherited());
        if let Some(errors) = &self.errors {
            errors.lock().note(self.job.reporting(), ending.first_error);
        }
        if !ending.is_proven {
            std::mem::forget(self);
        }
    }

    fn add_gated(&self, gated: &mut GatedMemory) {
        gated.memory.extend(self.claims.addresses());
    }
}

impl<'a> Destination<'a> {
    pub fn pool(runtime: &'a Arc<Runtime>) -> Self {
        Self { runtime, lease: None }
    }

    /// Submits a job after the leased stream's earlier jobs, and after all work that conflicts with
    /// its claims.
    pub fn submit(self, job: impl Job, claims: Vec<Claim>) -> Result<Arc<Submission>> {
        self.runtime.reactor.ensure_open()?;
        claims
            .iter()
            .try_for_each(|claim| self.runtime.ensure_owns(&claim.memory.runtime, "buffer"))?;
        Ok(self.start(job, claims, None))
    }

    /// Submits a [`Mark`] that also follows `after`. It adds no work, so a shutdown does not refuse
    /// it.
    pub fn mark<'t>(self, after: impl IntoIterator<Item = &'t Arc<Submission>>) -> Arc<Submission> {
        self.start(Mark, Vec::new(), after)
    }

    /// Makes later jobs follow `end`, and reports its error as one of the stream's.
    pub fn join(self, end: &Arc<Submission>, reporting: Reporting) {
        self.start(Join(end.first_error.clone(), reporting), Vec::new(), [end]);
    }

    fn start<'t>(
        self,
        job: impl Job,
        claims: Vec<Claim>,
        after: impl IntoIterator<Item = &'t Arc<Submission>>,
    ) -> Arc<Submission> {
        // In a forked child, any earlier submission may be locked by a thread that no longer
        // exists.
        if !self.runtime.reactor.process.is_current() {
            return Submission::empty(&self.runtime.reactor, Arc::default());
        }
        let order = (!claims.is_empty()).then(|| self.runtime.order.lock());
        let mut fifo = self.lease.map(|lease| lease.fifo.lock());
        let (stream, errors) = (
            self.lease.map(|lease| lease.stream.clone()),
            fifo.as_ref().map(|fifo| fifo.errors.clone()),
        );
        let first_error = Arc::<FirstError>::default();
        let claims = Arc::new(Claims::checked(claims).unwrap_or_else(|refusal| {
            first_error.fail(refusal);
            Claims::default()
        }));
        let caller = Caller::Job(job.name());
        let work = JobWork { job, claims: claims.clone(), has_started: false, stream, errors };
        let submission = Submission::new(&self.runtime.reactor, first_error, true, work);
        claims.enlist_whole([&submission; 2], Follows::ItsParts, &caller);
        drop(claims);
        fifo.iter_mut().for_each(|fifo| fifo.push(&submission));
        after.into_iter().for_each(|earlier| submission.follow(earlier));
        drop((fifo, order));
        submission.go();
        submission
    }

    /// Checks and submits one command. A launch whose kernel is not loaded yet is checked later, on
    /// a worker.
    ///
    /// # Safety
    /// The command touches only memory that `claims` name, and only in their modes.
    pub unsafe fn command(
        self,
        mut command: Command,
        claims: Vec<Claim>,
        op: Label,
    ) -> Result<Arc<Submission>> {
        let backend = self.runtime.backend();
        let is_checked = match &mut command {
            Command::Launch { kernel, function, .. } => {
                backend.prepared(kernel).map(|loaded| *function = loaded).is_some()
            }
            _ => true,
        };
        if is_checked {
            backend.check(&command).map_err(|error| error.in_op(&op))?;
        }
        self.submit(
            CommandJob { command, op, is_checked, is_awaited: self.lease.is_none() },
            claims,
        )
    }
}
