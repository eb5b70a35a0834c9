//! The work of a run's host tasks, and of the points between its segments.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{Abortable, Aborted, Either, select};
use tokio::runtime::Handle;
use tracing::Instrument;

use super::flight::Flight;

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::pending::{self, block_on};
use crate::graph::{AsyncCode, Body, Op, Operand};
use crate::kernel::Args;
use crate::runtime::driver::{Ending, Pace, Stalled, Start, Work};
use crate::runtime::measure::now_us;

/// A host task. It keeps the runtime in which its run was started.
pub(super) struct OnHost {
    pub flight: Arc<Flight>,
    pub segment: usize,
    pub tokio: Option<Handle>,
}

/// # Safety
/// The op's task has been started, and does not end before this future has.
async unsafe fn call_async(
    flight: &Flight,
    op: &Op,
    code: &AsyncCode,
    operands: &[Operand],
) -> Result<()> {
    let values = flight.resolver().values(op, operands);
    // SAFETY: the flight holds the frame, and the plan keeps conflicting ops away meanwhile.
    let args = unsafe { Args::new(&values) };
    let called = Abortable::new(async { code(args).await }, flight.abortable()?);
    let called = pin!(AssertUnwindSafe(called).catch_unwind());
    match select(called, pin!(flight.program.runtime.driver.fault())).await {
        Either::Left((Ok(Ok(result)), _)) => result.map_err(Error::from_user),
        // Only a run that has failed or been cancelled aborts it.
        Either::Left((Ok(Err(Aborted)), _)) => {
            flight.proceed().and(Err(ErrorKind::ShutDown.into()))
        }
        Either::Left((Err(panic), _)) => Err(Error::from_panic(&*panic)),
        Either::Right((fault, _)) => Err(fault),
    }
}

impl OnHost {
    /// The runtime that its future goes to.
    fn runtime(&self) -> Option<&Handle> {
        let is_async =
            matches!(self.flight.program.first_op(self.segment).body, Body::AsyncHost(..));
        self.tokio.as_ref().filter(|_| is_async)
    }
}

impl Work for OnHost {
    fn pace(&self) -> Pace {
        Pace::quick_if(self.runtime().is_some())
    }

    fn start(&mut self, start: &mut Start<'_>) -> Result<()> {
        self.flight.touch()?;
        let (flight, segment) = (self.flight.clone(), self.segment);
        let call = async move {
            let (op, since_us) = (flight.program.first_op(segment), now_us());
            flight.note_started(segment, 1);
            let called = match &op.body {
                // SAFETY: the flight holds the frame, and the plan keeps conflicting ops away meanwhile.
                Body::Host(code, operands) => unsafe {
                    code.call(&flight.resolver().values(op, operands))
                },
                // SAFETY: the task ends with this future, or with the `Deferred` that outlives it.
                Body::AsyncHost(code, operands) => unsafe {
                    call_async(&flight, op, &**code, operands).await
                },
                _ => Ok(()),
            };
            flight.on_host(segment, since_us);
            called.map_err(|error| error.in_op(&op.label))
        };
        let call = call.instrument(self.flight.span.clone());
        let Some(runtime) = self.runtime() else { return block_on(call) };
        let (deferred, op) =
            (start.defer(), self.flight.program.first_op(self.segment).label.clone());
        pending::spawn(runtime, call, move |result| {
            deferred.finish(result.map_err(|it| it.in_op(&op)))
        });
        Ok(())
    }

    fn finish(self: Box<Self>, mut ending: Ending<'_>) {
        self.flight.part_ended(&mut ending);
    }
}

/// A point in a run of several segments.
pub(super) struct Junction {
    pub flight: Arc<Flight>,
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
    /// A run with gates has got its seat.
    Seated,
    End,
}

impl Work for Junction {
    fn pace(&self) -> Pace {
        Pace::Quick
    }

    fn start(&mut self, start: &mut Start<'_>) -> Result<()> {
        match self.role {
            // All that it follows has finished, so the answer is never "later".
            Role::Start { .. } => _ = self.flight.may_start(start)?,
            Role::Gate { segment } => self.flight.on_host(segment, now_us()),
            Role::Seated | Role::End => {}
        }
        Ok(())
    }

    fn finish(self: Box<Self>, mut ending: Ending<'_>) {
        self.flight.part_ended(&mut ending);
        match self.role {
            Role::Start { has_work: true } | Role::Gate { .. } => {
                self.flight.ask_for_seat(ending.ready)
            }
            Role::End => self.flight.land(ending.ready),
            Role::Start { .. } | Role::Seated => {}
        }
    }

    fn stall(&self, stalled: &mut Stalled) {
        self.flight.stall(stalled);
    }
}
