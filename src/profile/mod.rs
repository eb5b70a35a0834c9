//! Timelines of runs: what overlapped, what did not, and why. See [`Profile`].

mod analysis;
mod digest;
mod export;
mod format;
mod json;
mod json_names;
mod learn;
mod outline;
mod replay_miss;
mod save;
mod text;
mod times;
mod views;

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use analysis::Analysis;
pub use analysis::Bound;
use digest::Digest;
pub(crate) use outline::Outline;
pub use outline::{Cause, OpKind};
pub use replay_miss::{ReplayMiss, ReplayMisses};
pub(crate) use times::LastingWait;
use times::MAX_US;
pub use times::RunMode;
pub(crate) use times::{HostTimes, RunTimes};
pub use views::{BufferWait, Gap, TimedOp, TimedRun};

use crate::base::bytes::Bytes;
use crate::plan::{Plan, duration};

/// When each op of one run or of many ran, and why not sooner. Cheap to clone.
///
/// It prints as a short table, and [`save`](Self::save) writes a page, a trace or a picture.
///
/// ```
/// use overlane::{Graph, ops, profile::{Bound, OpKind}};
///
/// let mut graph = Graph::new();
/// for _ in 0..4 {
///     let (x, y) = (graph.input::<f32>("x", 1 << 20), graph.output::<f32>("y", 1 << 20));
///     graph.add(ops::add(x, x, y).cost(std::time::Duration::from_micros(200)))?;
/// }
/// let profile = graph.plan_with(overlane::PlanOptions::new().lanes(3))?.profile();
/// println!("{profile}");
/// assert_eq!(profile.bound(), Some(Bound::Ops(OpKind::Compute)));
/// assert!(profile.hidden_share() > Some(0.7));
/// for op in profile.ops() {
///     assert!(op.waited_for().all(|(other, _)| other.end() <= op.start()));
/// }
/// # Ok::<(), overlane::Error>(())
/// ```
#[derive(Clone)]
pub struct Profile(Arc<Inner>);

struct Inner {
    device: String,
    /// In the order of their calls. The earliest timestamp is 0, and no span ends before it starts.
    runs: Arc<[RunTimes]>,
    dropped: u64,
    analysis: OnceLock<Analysis>,
}

impl Plan {
    /// The timeline of one run as the ops' costs predict it. It needs no device.
    pub fn profile(&self) -> Profile {
        Profile::new("", vec![RunTimes::predicted(&self.0)], 0)
    }
}

impl Profile {
    /// The runs may come in any order and their clock may start anywhere. Nothing is analysed
    /// until it is asked for.
    pub(crate) fn new(device: &str, mut runs: Vec<RunTimes>, dropped: u64) -> Self {
        let mut first = MAX_US;
        for run in &mut runs {
            run.trim_hidden();
            run.spans_mut().for_each(|(start, end)| *end = end.max(*start));
            run.each_moment(|at| first = first.min(*at));
        }
        for run in &mut runs {
            run.each_moment(|at| *at = (*at - first).min(MAX_US));
        }
        let mut runs = Vec::from_iter(runs.into_iter().enumerate());
        runs.sort_by(|a, b| a.1.called().total_cmp(&b.1.called()));
        let mut sorted = vec![0; runs.len()];
        runs.iter().zip(0..).for_each(|((given, _), at)| sorted[*given] = at);
        let mut runs = Vec::from_iter(runs.into_iter().map(|(_, run)| run));
        for wait in runs.iter_mut().flat_map(|run| &mut run.lasting_waits) {
            wait.until = (wait.until - first).clamp(0.0, MAX_US);
            wait.run = wait.run.map(|given| sorted[given as usize]);
        }
        let (device, runs) = (device.to_owned(), runs.into());
        Self(Arc::new(Inner { device, runs, dropped, analysis: OnceLock::new() }))
    }

    fn analysis(&self) -> &Analysis {
        self.0.analysis.get_or_init(|| Analysis::new(self.0.runs.clone()))
    }

    /// The name of the device that the runs were measured on. A predicted profile has none.
    pub fn device(&self) -> Option<&str> {
        Some(&*self.0.device).filter(|name| !name.is_empty())
    }

    /// The runs, in the order in which they were called.
    pub fn runs(&self) -> impl ExactSizeIterator<Item = TimedRun<'_>> {
        let analysis = self.analysis();
        (0..self.0.runs.len()).map(move |run| TimedRun { analysis, run })
    }

    /// How many runs were left out to bound the profile's memory. No figure includes them.
    pub fn dropped_runs(&self) -> u64 {
        self.0.dropped
    }

    /// The ops of all runs, run by run.
    pub fn ops(&self) -> impl ExactSizeIterator<Item = TimedOp<'_>> {
        let analysis = self.analysis();
        (0..analysis.timeline.ops().len() as u32).map(move |bar| TimedOp { analysis, bar })
    }

    /// The time from the first event to the last, including the host's events.
    pub fn wall(&self) -> Duration {
        duration(self.analysis().timeline.wall_us)
    }

    /// The time in which at least one op of a kind was running.
    pub fn busy(&self, kind: OpKind) -> Duration {
        duration(self.analysis().busy_us[kind as usize])
    }

    /// The share of upload and download time that overlapped compute, from 0 to 1. `None` if those
    /// copies took no time.
    pub fn hidden_share(&self) -> Option<f64> {
        self.analysis().hidden_share
    }

    /// The most bytes of arena buffers that were live at once. A buffer counts even if its ops took
    /// no time.
    pub fn peak_memory(&self) -> Bytes {
        Bytes(self.analysis().memory.peak.as_ref().map_or(0, |peak| peak.bytes))
    }

    /// The chain of ops that ends last, from first to last. Each op is the last thing that the next
    /// one waited for.
    pub fn critical_path(&self) -> impl ExactSizeIterator<Item = TimedOp<'_>> {
        let analysis = self.analysis();
        analysis.path.bars.iter().map(move |&bar| TimedOp { analysis, bar })
    }

    /// What the critical path was spent on, the longest part first. They add up to the wall time.
    pub fn critical_parts(&self) -> impl ExactSizeIterator<Item = (Bound, Duration)> {
        self.analysis().path.parts.iter().map(|&(bound, us)| (bound, duration(us)))
    }

    /// The longest of the [`critical_parts`](Self::critical_parts), unless nothing took any time.
    pub fn bound(&self) -> Option<Bound> {
        self.critical_parts().next().map(|(bound, _)| bound)
    }

    /// One sentence on what bounds the run. Its wording may change.
    pub fn verdict(&self) -> String {
        digest::verdict(self.analysis())
    }

    /// Each stretch in which a lane stood idle before an op, lane by lane.
    pub fn gaps(&self) -> impl ExactSizeIterator<Item = Gap<'_>> {
        let analysis = self.analysis();
        analysis.gaps.iter().map(move |idle| Gap { analysis, idle })
    }
}

/// A summary table for a terminal, of 40 lines at most.
impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Digest::new(self).fmt(f)
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profile")
            .field("device", &self.device())
            .field("runs", &self.0.runs.len())
            .field("dropped_runs", &self.0.dropped)
            .finish_non_exhaustive()
    }
}
