//! Analyses the times of runs. Every pass is a sort or a sweep, and none recurses.

mod holds;
mod memory;
mod moments;
mod path;
mod spans;
mod timeline;

use std::sync::Arc;

pub(super) use holds::{Holds, Idle};
pub(super) use memory::Memory;
pub use path::Bound;
pub(super) use path::Path;
use spans::Union;
pub(super) use timeline::{Bar, Role, Row, Timeline, Track};

use super::outline::OpKind;
use super::times::RunTimes;

pub(super) struct Analysis {
    pub timeline: Timeline,
    pub holds: Holds,
    /// By lane, then by time.
    pub gaps: Vec<Idle>,
    pub path: Path,
    pub memory: Memory,
    /// By [`OpKind`].
    pub busy_us: [f64; OpKind::ALL.len()],
    pub hidden_share: Option<f64>,
}

impl Analysis {
    pub fn new(runs: Arc<[RunTimes]>) -> Self {
        let timeline = Timeline::new(runs);
        let holds = Holds::new(&timeline);
        let busy = OpKind::ALL.map(|kind| {
            let bars = timeline.ops().iter().filter(|bar| timeline.op(bar).kind == kind);
            Union::new(bars.map(Bar::span))
        });
        let copies = [OpKind::Upload, OpKind::Download].map(|kind| &busy[kind as usize]);
        let jitter = timeline.runs.iter().map(RunTimes::jitter).fold(0.0, f64::max);
        let behind = |copies: &&Union| copies.shared_with(&busy[OpKind::Compute as usize], jitter);
        let copying: f64 = copies.iter().map(|copies| copies.length()).sum();
        let hidden: f64 = copies.iter().map(behind).sum();
        Self {
            gaps: holds.gaps(&timeline),
            path: Path::new(&timeline, &holds),
            memory: Memory::new(&timeline),
            busy_us: busy.each_ref().map(Union::length),
            hidden_share: (copying > 0.0).then(|| (hidden / copying).min(1.0)),
            timeline,
            holds,
        }
    }
}
