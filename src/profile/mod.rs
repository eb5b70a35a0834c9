//! Timelines of runs, what follows from them, and their export. No device takes part.

mod outline;
mod times;

use std::sync::Arc;

pub(crate) use outline::Outline;
pub use outline::{Cause, OpKind};
pub use times::RunMode;
pub(crate) use times::{HostTimes, RunTimes};

use crate::plan::Plan;

/// When each op of one run or of many ran, and why not sooner. Cheap to clone.
#[derive(Clone)]
pub struct Profile(Arc<Inner>);

struct Inner {
    device: String,
    runs: Vec<RunTimes>,
    dropped: u64,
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
    pub(crate) fn new(device: &str, runs: Vec<RunTimes>, dropped: u64) -> Self {
        Self(Arc::new(Inner { device: device.to_owned(), runs, dropped }))
    }

    /// For each op of `outline`, the median of its durations in microseconds, over the runs that
    /// share that very outline. An op that never ran has none.
    pub(crate) fn medians_us(&self, outline: &Arc<Outline>) -> Vec<Option<f64>> {
        let runs =
            Vec::from_iter(self.0.runs.iter().filter(|run| Arc::ptr_eq(&run.outline, outline)));
        let median = |op: usize| {
            let spans = runs.iter().filter_map(|run| run.ops[op]);
            let mut all = Vec::from_iter(spans.map(|(start, end)| end - start));
            all.sort_unstable_by(f64::total_cmp);
            Some((all.get(all.len() / 2)? + all[(all.len() - 1) / 2]) / 2.0)
        };
        (0..outline.ops.len()).map(median).collect()
    }
}
