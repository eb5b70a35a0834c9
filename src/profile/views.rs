//! The runs, ops and gaps of a profile, as its users read them.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use petgraph::graph::NodeIndex;

use super::LastingWait;
use super::analysis::{Analysis, Bar, Idle};
use super::outline::{Cause, OpKind, OpOutline};
use super::text::gb_per_s;
use super::times::{RunMode, RunTimes};
use crate::base::bytes::Bytes;
use crate::plan::duration;

/// One run of a [`Profile`](crate::Profile). Times count from the profile's first moment.
#[derive(Clone, Copy)]
pub struct TimedRun<'a> {
    pub(super) analysis: &'a Analysis,
    pub(super) run: usize,
}

/// One op in one run. Times count from the profile's first moment.
#[derive(Clone, Copy)]
pub struct TimedOp<'a> {
    pub(super) analysis: &'a Analysis,
    pub(super) bar: u32,
}

/// A stretch in which a lane had no op, and another was still to come.
#[derive(Clone, Copy)]
pub struct Gap<'a> {
    pub(super) analysis: &'a Analysis,
    pub(super) idle: &'a Idle,
}

impl<'a> TimedRun<'a> {
    fn times(self) -> &'a RunTimes {
        &self.analysis.timeline.runs[self.run]
    }

    /// The run's index in [`Profile::runs`](crate::Profile::runs).
    pub fn index(self) -> usize {
        self.run
    }

    /// The name of its graph.
    pub fn graph(self) -> &'a str {
        &self.times().outline.graph
    }

    /// How the run was executed.
    pub fn mode(self) -> RunMode {
        self.times().mode
    }

    /// Why it ran on the streams of a GPU: a reason for each segment that was not replayed.
    pub fn why_on_streams(self) -> impl Iterator<Item = super::ReplayMiss> {
        self.times().misses.iter().map(|(_, miss)| miss.0)
    }

    /// Its ops by node index, without those that were skipped.
    pub fn ops(self) -> impl ExactSizeIterator<Item = TimedOp<'a>> {
        let Self { analysis, run } = self;
        analysis.timeline.ops_of[run].clone().map(move |bar| TimedOp { analysis, bar: bar as u32 })
    }

    /// When `run` was called. A predicted run has no host times.
    pub fn called(self) -> Option<Duration> {
        self.times().host.as_ref().map(|host| duration(host.called))
    }

    /// When the host was submitting the run: one span, unless host tasks, gates or checkpoints
    /// split the run into segments.
    pub fn submissions(self) -> impl Iterator<Item = Range<Duration>> {
        let spans = self.times().host.iter().flat_map(|host| host.submitted.iter().flatten());
        spans.map(|&(start, end)| duration(start)..duration(end))
    }

    /// When the host saw that the run had ended.
    pub fn end_seen(self) -> Option<Duration> {
        self.times().host.as_ref().map(|host| duration(host.seen))
    }

    /// When its future woke, if that was recorded.
    pub fn woke(self) -> Option<Duration> {
        self.times().host.as_ref()?.woke.map(duration)
    }
}

impl<'a> TimedOp<'a> {
    fn times(self) -> &'a Bar {
        self.analysis.timeline.bar(self.bar)
    }

    fn outline(self) -> &'a OpOutline {
        self.analysis.timeline.op(self.times())
    }

    /// Its name in the graph.
    pub fn name(self) -> &'a str {
        &self.outline().name
    }

    /// Its node in the graph. Copies that the planner added come after the graph's own nodes.
    pub fn node(self) -> NodeIndex {
        self.times().index.into()
    }

    /// The `file:line` that created the op.
    pub fn source(self) -> Option<&'a str> {
        self.outline().source.as_deref()
    }

    /// What it does.
    pub fn kind(self) -> OpKind {
        self.outline().kind
    }

    /// The index of its lane in [`Plan::lanes`](crate::Plan::lanes). Host tasks and gates have
    /// none.
    pub fn lane(self) -> Option<usize> {
        self.outline().lane.map(|lane| lane as usize)
    }

    /// Which of its plan's devices it ran on.
    pub fn device(self) -> usize {
        self.outline().device as usize
    }

    /// The block that it was planned on, if it is a task of a resident kernel.
    pub fn block(self) -> Option<usize> {
        self.outline().block.map(|block| block as usize)
    }

    /// The run that it is part of.
    pub fn run(self) -> TimedRun<'a> {
        TimedRun { analysis: self.analysis, run: self.times().run as usize }
    }

    /// When it started.
    pub fn start(self) -> Duration {
        duration(self.times().start)
    }

    /// When it ended.
    pub fn end(self) -> Duration {
        duration(self.times().end)
    }

    /// How long it took.
    pub fn duration(self) -> Duration {
        duration(self.times().length())
    }

    /// The bytes that it moved in this run, if it is a copy.
    pub fn bytes(self) -> Option<Bytes> {
        self.kind().is_copy().then_some(Bytes(self.times().bytes))
    }

    /// Its rate in 10⁹ bytes a second, if it is a copy that took any time.
    pub fn gb_per_s(self) -> Option<f64> {
        gb_per_s(self.bytes()?.get() as f64, self.times().length())
    }

    /// How many turns it made, if it is a loop or a branch that was measured.
    pub fn turns(self) -> Option<u64> {
        self.times().turns
    }

    /// The ops that had to end before it could start, each with the reason.
    pub fn waited_for(self) -> impl ExactSizeIterator<Item = (TimedOp<'a>, Cause)> {
        let waits = self.analysis.holds.of(self.bar).waits.iter();
        waits.map(move |&(bar, cause)| (Self { bar, ..self }, cause))
    }
}

impl<'a> Gap<'a> {
    /// When the lane fell idle.
    pub fn start(self) -> Duration {
        duration(self.idle.start)
    }

    /// How long it stood idle.
    pub fn duration(self) -> Duration {
        duration(self.before().times().start - self.idle.start)
    }

    /// The op whose start ends the gap. It tells the lane and the run.
    pub fn before(self) -> TimedOp<'a> {
        TimedOp { analysis: self.analysis, bar: self.idle.before }
    }

    /// The cause that accounts for the largest part of the gap.
    pub fn cause(self) -> Cause {
        self.idle.cause
    }

    /// What the lane waited for, if the cause is [`Cause::LastingBuffer`].
    pub fn buffer_wait(self) -> Option<BufferWait<'a>> {
        let Analysis { timeline, holds, .. } = self.analysis;
        Some(BufferWait {
            analysis: self.analysis,
            wait: holds.lasting_wait(timeline, self.idle.waiter?)?,
        })
    }
}

/// A wait for earlier work on a lasting buffer. It prints as a phrase that names both.
#[derive(Clone, Copy)]
pub struct BufferWait<'a> {
    analysis: &'a Analysis,
    wait: &'a LastingWait,
}

impl<'a> BufferWait<'a> {
    /// The name that the lasting buffer was made with.
    pub fn buffer(self) -> &'a str {
        &self.wait.buffer
    }

    /// The name of the earlier run's graph, or else of the copy or the kernel on a stream.
    pub fn work(self) -> &'a str {
        &self.wait.work
    }

    /// The earlier run, if it is in the profile.
    pub fn run(self) -> Option<TimedRun<'a>> {
        Some(TimedRun { analysis: self.analysis, run: self.wait.run? as _ })
    }
}

impl fmt::Display for BufferWait<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.wait.fmt(f)
    }
}

impl fmt::Debug for BufferWait<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Debug for TimedRun<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "run {} of {:?} ({})", self.run, self.graph(), self.mode())
    }
}

impl fmt::Debug for TimedOp<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} at {:?}..{:?}", self.name(), self.start(), self.end())
    }
}

impl fmt::Debug for Gap<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} idle for {} before {:?}", self.duration(), self.cause(), self.before())
    }
}
