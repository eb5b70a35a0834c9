//! The submissions of a run that stay on the host: host tasks, and the junctions between segments.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{Abortable, Aborted, Either, select};
use tokio::runtime::Handle;
use tracing::Instrument;

use super::run_state::RunState;

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::pending::{self, block_on};
use crate::graph::{AsyncCode, Body, Op, Operand};
use crate::kernel::Args;
use crate::runtime::lasting::Effect;
use crate::runtime::measure::now_us;
use crate::runtime::reactor::{Ending, GatedMemory, Pace, Start, Work};

/// The work of a host task.
pub(super) struct OnHost {
    pub run_state: Arc<RunState>,
    pub segment: usize,
    /// The tokio runtime in which the run was started, if any.
    pub tokio: Option<Handle>,
}

/// Runs an async host task until it ends, is aborted, or the device faults.
///
/// # Safety
/// The op's submission has been started, and does not finish before this future has ended.
async unsafe fn call_async(
    run_state: &RunState,
    op: &Op,
    code: &AsyncCode,
    operands: &[Operand],
) -> Result<()> {
    let values = run_state.resolver().values(op, operands);
    // SAFETY: the run holds the frame, and the plan keeps conflicting ops away meanwhile.
    let args = unsafe { Args::new(&values) };
    let called = Abortable::new(async { code(args).await }, run_state.abortable()?);
    let called = pin!(AssertUnwindSafe(called).catch_unwind());
    match select(called, pin!(run_state.program.runtime.reactor.fault())).await {
        Either::Left((Ok(Ok(result)), _)) => result.map_err(Error::from_user),
        // Only a run that has failed or been cancelled aborts it.
        Either::Left((Ok(Err(Aborted)), _)) => {
            run_state.proceed().and(Err(ErrorKind::ShutDown.into()))
        }
        Either::Left((Err(panic), _)) => Err(Error::from_panic(&*panic)),
        Either::Right((fault, _)) => Err(fault),
    }
}

impl OnHost {
    /// The tokio runtime to spawn the task on. With none, it runs on a worker thread.
    fn runtime(&self) -> Option<&Handle> {
        let is_async =
            matches!(self.run_state.program.first_op(self.segment).body, Body::AsyncHost(..));
        self.tokio.as_ref().filter(|_| is_async)
    }
}

impl Work for OnHost {
    fn pace(&self) -> Pace {
        Pace::quick_if(self.runtime().is_some())
    }

    fn start(&mut self, start: &mut Start<'_>) -> Result<()> {
        if !self.run_state.may_show(start, self.segment)? {
            return Ok(());
        }
        self.run_state.mark_started(self.segment)?;
        let (run_state, segment) = (self.run_state.clone(), self.segment);
        let call = async move {
            let (op, since_us) = (run_state.program.first_op(segment), now_us());
            run_state.note_started(segment, 1);
            let called = match &op.body {
                // SAFETY: the run holds the frame, and the plan keeps conflicting ops away meanwhile.
                Body::Host(code, operands) => unsafe {
                    code.call(&run_state.resolver().values(op, operands))
                },
                // SAFETY: the submission ends with this future, or with the `Deferred` that
                // outlives it.
                Body::AsyncHost(code, operands) => unsafe {
                    call_async(&run_state, op, &**code, operands).await
                },
                _ => Ok(()),
            };
            run_state.on_host(segment, since_us);
            called.map_err(|error| error.in_op(&op.label))
        };
        let call = call.instrument(self.run_state.span.clone());
        let Some(runtime) = self.runtime() else { return block_on(call) };
        let (deferred, op) =
            (start.defer(), self.run_state.program.first_op(self.segment).label.clone());
        pending::spawn(runtime, call, move |result| {
            deferred.finish(result.map_err(|it| it.in_op(&op)))
        });
        Ok(())
    }

    fn finish(self: Box<Self>, mut ending: Ending<'_>) {
        self.run_state.submission_ended(Some(self.segment), &mut ending);
    }
}

/// A submission with no op to run, which marks a point in a run of several submissions.
pub(super) struct Junction {
    pub run_state: Arc<RunState>,
    pub role: Role,
}

#[derive(Clone, Copy)]
pub(super) enum Role {
    /// `has_work` says that some op follows no gate.
    Start {
        has_work: bool,
    },
    Gate {
        segment: usize,
    },
    /// A run with gates has got its instance.
    GotInstance,
    End,
}

impl Work for Junction {
    fn pace(&self) -> Pace {
        Pace::Quick
    }

    fn start(&mut self, start: &mut Start<'_>) -> Result<()> {
        match self.role {
            Role::Start { .. } => _ = self.run_state.may_start(start, Effect::Contained)?,
            Role::Gate { segment } => self.run_state.on_host(segment, now_us()),
            Role::GotInstance | Role::End => {}
        }
        Ok(())
    }

    fn finish(self: Box<Self>, mut ending: Ending<'_>) {
        self.run_state.submission_ended(None, &mut ending);
        match self.role {
            Role::Start { has_work: true } | Role::Gate { .. } => {
                self.run_state.request_instance(ending.ready)
            }
            Role::End => self.run_state.finish(ending.ready),
            Role::Start { .. } | Role::GotInstance => {}
        }
    }

    fn add_gated(&self, gated: &mut GatedMemory) {
        self.run_state.add_gated(gated);
    }
}
