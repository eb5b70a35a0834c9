//! The timestamps of one run, in microseconds on a clock that all runs of a profile share.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::json_names::{RunModeName, SavedMiss};
use super::outline::Outline;
use super::text::name;
use crate::plan::Planned;

/// A start and an end.
pub(crate) type Span = (f64, f64);

/// The largest magnitude of a timestamp, which keeps sums of times finite.
pub(super) const MAX_US: f64 = 1e100;

/// How a run's times came about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RunMode {
    /// Nothing ran: the times follow from the ops' costs.
    Predicted,
    /// Each op was submitted to a stream.
    Streams,
    /// The run was replayed as a CUDA Graph.
    Replay,
    /// The run was on the CPU back end.
    Cpu,
}

/// The times of one run. `O` is its outline: an `Arc` in memory, and an index in a file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunTimes<O = Arc<Outline>> {
    #[serde(rename = "program")]
    pub outline: O,
    #[serde(with = "RunModeName")]
    pub mode: RunMode,
    /// Which of the program's arenas the run used.
    pub arena: u32,
    /// By op index. A skipped op has none.
    pub ops: Vec<Option<Span>>,
    /// The op index and the bytes really moved, for copies that follow a length.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bytes: Vec<(u32, u64)>,
    /// The op index and the turns of each loop.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub turns: Vec<(u32, u64)>,
    /// The index of each segment that ran on the streams of a GPU, and why.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub misses: Vec<(u32, SavedMiss)>,
    /// One at most for each segment.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lasting_waits: Vec<LastingWait>,
    /// A predicted run has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<HostTimes>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct HostTimes {
    /// The call to `run`.
    pub called: f64,
    /// When each segment was being submitted. `None` if it never was.
    pub submitted: Vec<Option<Span>>,
    /// When the reactor saw that the run had ended.
    pub seen: f64,
    /// When the future woke.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub woke: Option<f64>,
}

/// The last earlier work on a lasting buffer that a segment had to wait for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LastingWait {
    pub segment: u32,
    pub buffer: Arc<str>,
    /// The name of its graph if it is a run, and otherwise of the copy or the kernel.
    pub work: Arc<str>,
    pub is_run: bool,
    /// Its index, if it is a run of the same profile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<u64>,
    /// When the host saw the conflicting part of it end.
    pub until: f64,
}

impl fmt::Display for LastingWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (buffer, work) = (name(&self.buffer), name(&self.work));
        match self.run {
            Some(run) => write!(f, "`{buffer}`, in use by run {run} of `{work}`"),
            None if self.is_run => write!(f, "`{buffer}`, in use by an earlier run of `{work}`"),
            None => write!(f, "`{buffer}`, in use by `{work}`"),
        }
    }
}

impl RunTimes {
    pub fn predicted(plan: &Planned) -> Self {
        let mut ops = vec![None; plan.graph.dag.node_count()];
        for step in &plan.schedule.steps {
            ops[step.op as usize] = Some((step.time_us.start, step.time_us.end));
        }
        let outline = Arc::new(Outline::new(plan));
        Self {
            outline,
            mode: RunMode::Predicted,
            arena: 0,
            ops,
            bytes: Vec::new(),
            turns: Vec::new(),
            misses: Vec::new(),
            lasting_waits: Vec::new(),
            host: None,
        }
    }

    /// Removes the hidden ops at either end, together with the host's time for them. Otherwise the
    /// host would look slow to submit or to see the end.
    pub(super) fn trim_hidden(&mut self) {
        let (mut leads, mut trails) = (false, false);
        let shown = self.outline.ops.iter().filter(|op| !op.hidden);
        let first_shown = shown.map(|op| op.segment).min().unwrap_or(0);
        for (op, span) in self.outline.ops.iter().zip(&mut self.ops).filter(|(op, _)| op.hidden) {
            *span = None;
            let submitted = self
                .host
                .as_mut()
                .and_then(|host| host.submitted.get_mut(op.segment as usize)?.take());
            *(if op.segment < first_shown { &mut leads } else { &mut trails }) |=
                submitted.is_some();
        }
        let Some(host) = &mut self.host else { return };
        let spans = || self.ops.iter().chain(&host.submitted).flatten();
        let first = spans().map(|span| span.0).reduce(f64::min).filter(|_| leads);
        let last = spans().map(|span| span.1).reduce(f64::max).filter(|_| trails);
        host.called = first.unwrap_or(host.called);
        if let Some(last) = last {
            (host.seen, host.woke) = (last, None);
        }
    }
}

impl<O> RunTimes<O> {
    pub fn with_outline<P>(self, outline: P) -> RunTimes<P> {
        let Self { mode, arena, ops, bytes, turns, misses, lasting_waits, host, .. } = self;
        RunTimes { outline, mode, arena, ops, bytes, turns, misses, lasting_waits, host }
    }

    /// The call to `run`. A predicted run starts at 0.
    pub(super) fn called(&self) -> f64 {
        self.host.as_ref().map_or(0.0, |host| host.called)
    }

    /// The timer's tolerance: timestamps this close count as equal.
    pub(super) fn jitter(&self) -> f64 {
        // The small part absorbs the rounding of sums.
        1e-6 + if self.mode == RunMode::Predicted { 0.0 } else { 1.0 }
    }

    pub(super) fn spans_mut(&mut self) -> impl Iterator<Item = &mut Span> {
        let submitted = self.host.iter_mut().flat_map(|host| &mut host.submitted);
        self.ops.iter_mut().chain(submitted).flatten()
    }

    pub(super) fn each_moment(&mut self, mut visit: impl FnMut(&mut f64)) {
        self.spans_mut().flat_map(|(start, end)| [start, end]).for_each(&mut visit);
        if let Some(HostTimes { called, seen, woke, .. }) = &mut self.host {
            [called, seen].into_iter().chain(woke).for_each(visit);
        }
    }
}

impl fmt::Display for RunMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Predicted => "predicted",
            Self::Streams => "streams",
            Self::Replay => "replay",
            Self::Cpu => "CPU",
        })
    }
}
