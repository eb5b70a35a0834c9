//! The future of one run, through which its gates, checkpoints and progress are reached.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use futures::channel::{mpsc, oneshot};
use futures::{FutureExt, Stream};
use petgraph::graph::NodeIndex;

use super::gates::{CheckpointGates, Gate, GateWatch};
use super::measured::Progress;
use super::receiver::{Reader, Receiver};
use super::run_state::RunState;
use super::snapshot::Snapshot;
use crate::base::element::Element;
use crate::base::error::{Error, ErrorKind, Failed, Result};
use crate::base::pending::{Pending, block_on};
use crate::graph::{Channel, Key};
use crate::program::frame::Frame;
use crate::runtime::marker::Marker;
use crate::runtime::reactor::{Latch, Submission};

/// One run in flight. It resolves to its frame, and gives the frame back on error too.
///
/// Polling does not drive the work. The run was started by the call that made it, and if this is
/// dropped, at any stage, the work goes on to its end. Only a loop whose results nobody can see
/// then ends early: one that leads to no lasting buffer, host task, closure or collective, nor to a
/// checkpoint that is awaited or a receiver that is held.
#[must_use = "the run goes on, but its results and its error are lost"]
pub struct Run {
    state: State,
    /// Gates and checkpoints that have not been taken, by op.
    stops: Vec<(u32, Stop)>,
    /// Of the channels whose receivers have not been taken.
    readers: Vec<(Key, Reader)>,
    /// The submission that follows all others of the run. `None` if the run was refused.
    last: Option<Arc<Submission>>,
    observer: Option<Arc<Observer>>,
    watch: GateWatch,
}

enum State {
    InFlight(Arc<RunState>),
    /// The frame is being cleared of results, to go back with the error.
    Failing(Error, Pending<Frame>),
    Done,
}

/// A gate or a checkpoint that the user can take from a run.
pub(super) enum Stop {
    Gate(Arc<Latch>),
    /// The checkpoint's segment, and the channel that its snapshot comes through.
    Checkpoint(usize, oneshot::Receiver<Result<Snapshot>>),
}

/// Shared by a `Run`, its awaited checkpoints and its receivers, if the plan has private loops. Once all of those
/// are dropped nobody can see the run's results, and the loops may end.
pub(super) struct Observer(Weak<RunState>);

impl Drop for Observer {
    fn drop(&mut self) {
        self.0.upgrade().inspect(|run_state| run_state.end_private_loops());
    }
}

impl Run {
    pub(super) fn new(
        run_state: Arc<RunState>,
        last: Arc<Submission>,
        stops: Vec<(u32, Stop)>,
    ) -> Self {
        let has_private_loops = !run_state.program.private_loops.is_empty();
        let observer = has_private_loops.then(|| Arc::new(Observer(Arc::downgrade(&run_state))));
        let watch = GateWatch::default();
        let readers = run_state.mailboxes.iter().map(|mailbox| Reader(mailbox.clone()));
        let readers = run_state.program.channels.iter().copied().zip(readers).collect();
        Self {
            state: State::InFlight(run_state),
            stops,
            readers,
            last: Some(last),
            observer,
            watch,
        }
    }

    pub(super) fn refused(error: Error, frame: Frame) -> Self {
        Self {
            state: State::Failing(error, frame.without_results()),
            stops: Vec::new(),
            readers: Vec::new(),
            last: None,
            observer: None,
            watch: GateWatch::default(),
        }
    }

    /// Takes the gate that is this op. Take every gate before awaiting or dropping the run: one
    /// that is left could never be opened, so it cancels the run.
    ///
    /// # Errors
    /// If `op` is not a gate of this run or has been taken, or the run is known to have failed.
    pub fn gate(&mut self, op: NodeIndex) -> Result<Gate> {
        match self.take(op, |stop| matches!(stop, Stop::Gate(_))) {
            Some(Stop::Gate(latch)) => Ok(Gate { latch, run_state: self.run_state() }),
            _ => Err(self.no_such_stop(op, "gate")),
        }
    }

    /// Resolves when the run has passed the checkpoint that is this op.
    ///
    /// # Errors
    /// If `op` is not a checkpoint of this run or has been taken, or the run fails before it. With
    /// [`ErrorKind::Gated`] if a gate that it does not follow keeps it waiting for too long.
    pub fn checkpoint(&mut self, op: NodeIndex) -> Pending<Snapshot> {
        let Some(Stop::Checkpoint(segment, mut receiver)) =
            self.take(op, |stop| matches!(stop, Stop::Checkpoint(..)))
        else {
            return Pending::ready(Err(self.no_such_stop(op, "checkpoint")));
        };
        let (run_state, observer) = (self.run_state(), self.observer.clone());
        let gates = run_state.upgrade().map(|it| CheckpointGates::of(&it.program, segment));
        let gates = gates.unwrap_or_default();
        let [mut for_instance, mut for_budget] = <[GateWatch; 2]>::default();
        Pending::new(poll_fn(move |context| {
            let _observer = &observer;
            if let Poll::Ready(sent) = receiver.poll_unpin(context) {
                return Poll::Ready(sent.unwrap_or_else(|_| Err(ErrorKind::ShutDown.into())));
            }
            let Some(run_state) = run_state.upgrade() else { return Poll::Pending };
            run_state.program.runtime.reactor.process.ensure_current()?;
            match for_instance.poll_instance(&run_state, context) {
                Poll::Ready(error) => Poll::Ready(Err(error)),
                Poll::Pending => for_budget.poll_budget(&run_state, &gates, context).map(Err),
            }
        }))
    }

    /// Takes the stream of the values that the run sends through `channel`. Take it before awaiting the
    /// run or polling another receiver: the values of a channel whose receiver is left are then dropped.
    ///
    /// A loop pauses while its receiver is behind. So poll the receiver to its end, or drop it, before
    /// awaiting the run, or do both at once.
    ///
    /// # Errors
    /// If the channel is of another graph or its receiver has been taken, or the run was refused or has
    /// been polled.
    pub fn receiver<T: Element>(&mut self, channel: Channel<T>) -> Result<Receiver<T>> {
        if let Some(at) = self.readers.iter().position(|it| it.0 == channel.key) {
            let (reader, observer) = (self.readers.swap_remove(at).1, self.observer.clone());
            if !reader.0.take_receiver() {
                return Err(Error::invalid(
                    "the channel's values have been dropped, as they held up another receiver; take all receivers before polling one",
                ));
            }
            return Ok(Receiver { reader, _observer: observer, element: PhantomData });
        }
        match &self.state {
            State::Failing(error, _) => return Err(error.clone()),
            State::InFlight(run_state) => {
                _ = run_state.program.plan.0.graph.buffers.buffer(channel.key)?
            }
            State::Done => {}
        }
        Err(Error::invalid("the channel's receiver has been taken, or the run has been awaited"))
    }

    /// Yields how many ops have ended, some 40 times a second if that has changed, and ends with the
    /// run. The run must have been started with [`RunOptions::progress`](crate::RunOptions::progress).
    ///
    /// # Errors
    /// If the run was started without that option, is known to have failed, or has been awaited.
    pub fn progress(&self) -> Result<impl Stream<Item = Progress> + Send + Unpin + use<>> {
        let (program, measured) = match &self.state {
            State::InFlight(run_state) => (run_state.program.clone(), run_state.measured.clone()),
            State::Failing(error, _) => return Err(error.clone()),
            State::Done => return Err(Error::invalid("the run has been awaited")),
        };
        let measured = measured.ok_or_else(|| {
            Error::invalid("start the run with `RunOptions::progress` to follow it")
        })?;
        program.runtime.reactor.process.ensure_current()?;
        let ((sender, receiver), reactor) = (mpsc::unbounded(), program.runtime.reactor.clone());
        reactor.workers.spawn(move || measured.report(&program, &sender));
        Ok(receiver)
    }

    /// Skips all that has not been submitted, and resolves when the device has let go of the rest.
    /// A run that had nothing left to skip ends as it would have.
    ///
    /// A loop stops after its present turn, and the future of an async host task is dropped.
    /// A resident kernel stops between tasks, unless a kernel, a closure or a library call that
    /// has been submitted needs its results.
    pub fn cancel(mut self) -> Self {
        if !self.is_finished() {
            self.cancel_for("`cancel` was called");
        }
        self
    }

    /// Whether the run has ended, found out without waiting.
    pub fn is_finished(&self) -> bool {
        !matches!(self.state, State::InFlight(_))
            || self.last.as_ref().is_none_or(|last| last.has_ended())
    }

    /// Blocks the thread until the run has ended. For code that is not async.
    ///
    /// # Errors
    /// The run's first error, with the frame if that could be recovered.
    pub fn wait(self) -> Result<Frame, Failed<Frame>> {
        block_on(self)
    }

    /// Why a run that has just been called for was refused.
    pub(crate) fn refusal(&self) -> Option<Error> {
        if let State::Failing(error, _) = &self.state { Some(error.clone()) } else { None }
    }

    fn run_state(&self) -> Weak<RunState> {
        match &self.state {
            State::InFlight(run_state) => Arc::downgrade(run_state),
            _ => Weak::new(),
        }
    }

    fn take(&mut self, op: NodeIndex, is_kind: fn(&Stop) -> bool) -> Option<Stop> {
        let at =
            self.stops.iter().position(|stop| stop.0 as usize == op.index() && is_kind(&stop.1))?;
        Some(self.stops.swap_remove(at).1)
    }

    fn no_such_stop(&self, op: NodeIndex, kind: &str) -> Error {
        let run_state = self.run_state().upgrade();
        if let Some(Err(foreign)) = run_state.map(|it| it.program.plan.0.graph.ensure_has(op)) {
            return foreign;
        }
        match &self.state {
            State::Failing(error, _) => error.clone(),
            _ => Error::invalid(format!(
                "op {} is not a {kind} of this run, or has been taken",
                op.index()
            )),
        }
    }

    fn cancel_for(&mut self, reason: &'static str) {
        self.fail(ErrorKind::Cancelled { reason }.into());
    }

    fn fail(&mut self, error: Error) {
        let State::InFlight(run_state) = &self.state else { return };
        if let Some((error, frame)) = run_state.cancel(error) {
            let frame =
                async { frame.await.map_err(|_| ErrorKind::ShutDown)?.without_results().await };
            self.state = State::Failing(error, Pending::new(frame));
        }
    }

    fn has_untaken_gate(&self) -> bool {
        self.stops.iter().any(|stop| matches!(stop.1, Stop::Gate(_)))
    }
}

impl Future for Run {
    type Output = Result<Frame, Failed<Frame>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.readers.clear();
        if self.has_untaken_gate() {
            self.cancel_for("the run was awaited before its gates were taken with `Run::gate`");
        }
        if let Self { state: State::InFlight(run_state), watch, .. } = &mut *self
            && let Poll::Ready(error) = watch.poll_instance(run_state, context)
        {
            self.fail(error);
        }
        if let (State::InFlight(run_state), Some(last)) = (&self.state, &self.last) {
            let result = ready!(run_state.span.in_scope(|| last.poll(context)));
            run_state.measured.iter().for_each(|measured| measured.reading.woke());
            let frame = run_state.take_frame();
            self.state = State::Done;
            match (result, frame) {
                (Ok(()), Some(frame)) => return Poll::Ready(Ok(frame)),
                (Err(error), Some(frame)) => {
                    self.state = State::Failing(error, frame.without_results())
                }
                (result, None) => {
                    let error = result.err().unwrap_or_else(|| ErrorKind::ShutDown.into());
                    return Poll::Ready(Err(Failed::new(error, None)));
                }
            }
        }
        let State::Failing(error, frame) = &mut self.state else { return Poll::Pending };
        let frame = ready!(frame.poll_unpin(context)).ok();
        let failed = Failed::new(error.clone(), frame);
        self.state = State::Done;
        Poll::Ready(Err(failed))
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let State::InFlight(run_state) = &self.state else { return };
        if self.has_untaken_gate() {
            run_state.cancel(
                ErrorKind::Cancelled { reason: "the run was dropped with a gate shut" }.into(),
            );
        }
        run_state.abandon();
    }
}

impl From<&Run> for Marker {
    fn from(run: &Run) -> Self {
        Self(run.last.clone())
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").finish_non_exhaustive()
    }
}
