//! The work of a run's host tasks, and of the points between its segments.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use tokio::runtime::Handle;
use tracing::Instrument;

use super::flight::Flight;

use crate::driver::{Ending, Stalled, Start, Work};
use crate::error::{Error, Result};
use crate::graph::{AsyncCode, Body, Op, Operand};
use crate::kernel::Args;
use crate::measure::now_us;
use crate::pending::block_on;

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
    let called = AssertUnwindSafe(async { code(args).await }).catch_unwind().await;
    called.map_err(|panic| Error::from_panic(&*panic))?.map_err(Error::from_user)
}

impl Work for OnHost {
    fn is_quick(&self) -> bool {
        self.tokio.is_some()
            && matches!(self.flight.program.first_op(self.segment).body, Body::AsyncHost(..))
    }

    fn start(&mut self, start: &mut Start<'_>) -> Result<()> {
        self.flight.touch()?;
        let (flight, segment) = (self.flight.clone(), self.segment);
        let call = async move {
            let (op, since_us) = (flight.program.first_op(segment), now_us());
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
        match self.tokio.as_ref().filter(|_| self.is_quick()) {
            Some(tokio) => {
                let deferred = start.defer();
                tokio.spawn(deferred.finish_with(call));
                Ok(())
            }
            None => block_on(call),
        }
    }

    fn finish(self: Box<Self>, mut ending: Ending<'_>) {
        self.flight.part_ended(&mut ending);
    }
}

/// The start or the end of a run of several segments, or a gate.
pub(super) struct Junction {
    pub flight: Arc<Flight>,
    pub is_end: bool,
    /// Its segment, if it is a gate.
    pub gate: Option<usize>,
}

impl Work for Junction {
    fn is_quick(&self) -> bool {
        true
    }

    fn start(&mut self, _: &mut Start<'_>) -> Result<()> {
        self.gate.inspect(|&segment| self.flight.on_host(segment, now_us()));
        Ok(())
    }

    fn finish(self: Box<Self>, mut ending: Ending<'_>) {
        self.flight.part_ended(&mut ending);
        if self.is_end {
            self.flight.land(ending.ready);
        }
    }

    fn stall(&self, stalled: &mut Stalled) {
        self.flight.stall(stalled);
    }
}
