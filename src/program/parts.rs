//! The work of a run's tasks: segments on the device, host tasks, and the points between them.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::FutureExt;
use tokio::runtime::Handle;
use tracing::{Instrument, Span};

use super::flight::Flight;
use super::replay::Replay;
use super::streams;
use crate::driver::{Ending, Stalled, Start, Work};
use crate::error::{Error, Result};
use crate::graph::{AsyncCode, Body, Op, Operand};
use crate::kernel::Args;
use crate::pending::block_on;

// What a caller may submit itself: about 100 µs of work.
const MOST_QUICK_COMMANDS: usize = 16;
const MOST_QUICK_UPDATES: usize = 64;
const MOST_QUICK_NODES: usize = 4096;

/// A segment that runs on the device.
pub(super) struct OnDevice {
    pub flight: Arc<Flight>,
    pub segment: usize,
    /// Whether it is the run's only task.
    pub is_whole_run: bool,
}

impl Work for OnDevice {
    fn is_quick(&self) -> bool {
        let part = &self.flight.program.parts[self.segment];
        let is_quick_on_streams = part.commands <= MOST_QUICK_COMMANDS && !part.has_raw_call;
        match &*self.flight.seated().replays[self.segment].lock() {
            Replay::NotRecorded if part.can_replay && part.has_run.load(Relaxed) => false,
            Replay::NotRecorded | Replay::Declined => is_quick_on_streams,
            Replay::Recorded(recorded) if recorded.is_current(&self.flight.inputs) => {
                part.commands <= MOST_QUICK_NODES
            }
            Replay::Recorded(_) => {
                part.commands <= MOST_QUICK_NODES && part.varying <= MOST_QUICK_UPDATES
            }
        }
    }

    fn start(&mut self, start: &mut Start<'_>) -> Result<()> {
        let (flight, program) = (&*self.flight, &*self.flight.program);
        flight.touch()?;
        let (part, resolver) = (&program.parts[self.segment], flight.resolver());
        let segment = &resolver.plan.schedule.segments[self.segment];
        start.expect(part.duration.get());

        let mut replay = flight.seated().replays[self.segment].lock();
        let has_run = part.has_run.swap(true, Relaxed);
        if matches!(*replay, Replay::NotRecorded) && part.can_replay && has_run && start.may_block()
        {
            *replay = Replay::record(start.backend(), resolver, segment)?;
        }
        if let Replay::Recorded(recorded) = &mut *replay {
            if recorded.update(resolver)? {
                let stream = start.main_stream(None)?;
                // SAFETY: rule 1: the flight holds the frame, the seat and the claims until it lands.
                let word = unsafe { recorded.recording.launch(stream, start.verdict()) }?;
                start.ends_with(word);
                program.runtime.replayed.fetch_add(1, Relaxed);
                return Ok(());
            }
            if !start.may_block() && (part.commands > MOST_QUICK_COMMANDS || part.has_raw_call) {
                start.retry_on_worker();
                return Ok(());
            }
        }
        program.runtime.on_streams.fetch_add(1, Relaxed);
        let main = start.main_stream(None)?;
        // SAFETY: as above.
        unsafe { streams::submit(start, main, resolver, segment, || flight.proceed()) }
    }

    fn finish(self: Box<Self>, mut ending: Ending<'_>) {
        if let Some(took) = ending.took.filter(|_| !ending.verdict.has_failed()) {
            self.flight.program.parts[self.segment].duration.learn(took);
        }
        self.flight.part_ended(&mut ending);
        if self.is_whole_run {
            self.flight.land(ending.ready);
        }
    }

    fn stall(&self, stalled: &mut Stalled) {
        self.flight.stall(stalled);
    }
}

/// A host task. It keeps the runtime and the span in which its run was started.
pub(super) struct OnHost {
    pub flight: Arc<Flight>,
    pub segment: usize,
    pub tokio: Option<Handle>,
    pub span: Span,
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
            let op = flight.program.first_op(segment);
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
            called.map_err(|error| error.in_op(&op.label))
        };
        let call = call.instrument(self.span.clone());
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
}

impl Work for Junction {
    fn is_quick(&self) -> bool {
        true
    }

    fn start(&mut self, _: &mut Start<'_>) -> Result<()> {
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
