//! Puts single pieces of work on a leased stream, or on any stream of the pool.

use std::sync::Arc;

use super::lease::{Lease, Unreported};
use crate::backend::{Command, StreamId};
use crate::driver::{Ending, Queue, Stalled, Start, Task, Work};
use crate::error::{Label, Result};
use crate::lasting::{Claim, Lasting, enlist};
use crate::runtime::Runtime;

#[derive(Clone, Copy)]
pub(crate) struct Route<'a> {
    pub runtime: &'a Arc<Runtime>,
    pub(super) lease: Option<&'a Lease>,
}

/// Work on one stream.
pub(crate) trait Job: Send + 'static {
    fn is_quick(&self) -> bool;
    fn enqueue(&mut self, start: &mut Start<'_>, stream: StreamId) -> Result<()>;
}

/// A job that only marks a point on its stream.
pub(crate) struct Mark;

impl Job for Mark {
    fn is_quick(&self) -> bool {
        true
    }

    fn enqueue(&mut self, _: &mut Start<'_>, _: StreamId) -> Result<()> {
        Ok(())
    }
}

struct Single {
    command: Command,
    op: Label,
    is_checked: bool,
    is_awaited: bool,
}

impl Job for Single {
    fn is_quick(&self) -> bool {
        self.is_checked && !matches!(self.command, Command::Raw { .. })
    }

    fn enqueue(&mut self, start: &mut Start<'_>, stream: StreamId) -> Result<()> {
        if let (Command::Launch { kernel, .. }, false) = (&self.command, self.is_checked) {
            let checked =
                start.backend().prepare(kernel).and_then(|()| start.backend().check(&self.command));
            checked.map_err(|error| error.in_op(&self.op))?;
        }
        if !self.is_awaited {
            start.signal_lazily();
        }
        // SAFETY: it has been checked, and the claims that `Route::command` was given are held.
        unsafe {
            start.enqueue(stream, std::mem::replace(&mut self.command, Command::Nothing), &self.op)
        }
    }
}

struct Routed<J> {
    job: J,
    /// Kept alive until the task ends.
    memory: Vec<Arc<Lasting>>,
    queue: Option<Arc<Queue>>,
    errors: Option<Arc<Unreported>>,
}

impl<J: Job> Work for Routed<J> {
    fn is_quick(&self) -> bool {
        self.job.is_quick()
    }

    fn start(&mut self, start: &mut Start<'_>) -> Result<()> {
        let stream = start.main_stream(self.queue.as_ref())?;
        self.job.enqueue(start, stream)
    }

    fn finish(self: Box<Self>, ending: Ending<'_>) {
        if let (Some(errors), Err(error)) = (&self.errors, ending.verdict.result()) {
            errors.lock().get_or_insert(error);
        }
        if !ending.is_proven {
            std::mem::forget(self);
        }
    }

    fn stall(&self, stalled: &mut Stalled) {
        stalled.memory.extend(self.memory.iter().map(|memory| memory.address));
    }
}

impl<'a> Route<'a> {
    pub fn pool(runtime: &'a Arc<Runtime>) -> Self {
        Self { runtime, lease: None }
    }

    /// Starts a job behind the lease's earlier ones and all that its claims conflict with.
    pub fn submit(self, job: impl Job, claims: Vec<Claim>) -> Result<Arc<Task>> {
        self.runtime.driver.admit()?;
        claims
            .iter()
            .try_for_each(|claim| self.runtime.ensure_owns(&claim.memory.runtime, "buffer"))?;
        Ok(self.start(job, claims, None))
    }

    /// A mark is no new work, so it is taken after a shutdown too.
    pub fn mark<'t>(self, after: impl IntoIterator<Item = &'t Arc<Task>>) -> Arc<Task> {
        self.start(Mark, Vec::new(), after)
    }

    fn start<'t>(
        self,
        job: impl Job,
        claims: Vec<Claim>,
        after: impl IntoIterator<Item = &'t Arc<Task>>,
    ) -> Arc<Task> {
        let order = (!claims.is_empty()).then(|| self.runtime.order.lock());
        let mut line = self.lease.map(|lease| lease.line.lock());
        let (queue, errors) = (
            self.lease.map(|lease| lease.queue.clone()),
            line.as_ref().map(|line| line.errors.clone()),
        );
        let memory = claims.iter().map(|claim| claim.memory.clone()).collect();
        let task = Task::new(
            &self.runtime.driver,
            Arc::default(),
            true,
            Routed { job, memory, queue, errors },
        );
        enlist(&claims, &task, &task);
        line.iter_mut().for_each(|line| line.join(&task));
        after.into_iter().for_each(|earlier| task.follow(earlier));
        drop((line, order));
        task.go();
        task
    }

    /// A launch whose kernel is not loaded yet is checked later, on a worker.
    ///
    /// # Safety
    /// The command touches only memory that `claims` name, as they say.
    pub unsafe fn command(
        self,
        command: Command,
        claims: Vec<Claim>,
        op: Label,
    ) -> Result<Arc<Task>> {
        let backend = self.runtime.backend();
        let is_checked =
            !matches!(&command, Command::Launch { kernel, .. } if !backend.is_prepared(kernel));
        if is_checked {
            backend.check(&command).map_err(|error| error.in_op(&op))?;
        }
        self.submit(Single { command, op, is_checked, is_awaited: self.lease.is_none() }, claims)
    }
}
