//! The measured critical path, and how the wall time divides along it.

use std::fmt;

use fixedbitset::FixedBitSet;

use super::holds::Holds;
use super::spans::{Union, overlap};
use super::timeline::Timeline;
use crate::profile::outline::{Cause, OpKind};

/// What a part of the critical path was spent on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Bound {
    /// Ops of one kind.
    Ops(OpKind),
    /// The host: to call, to submit, to open a gate, to see the end and to wake.
    Host,
    /// The device's latency between one op and the next.
    Device,
    /// Work on a lasting buffer that is not in the profile.
    LastingBuffer,
}

pub(crate) struct Path {
    /// From first to last.
    pub bars: Vec<u32>,
    /// Longest first, without empty parts. They add up to the wall time.
    pub parts: Vec<(Bound, f64)>,
    /// Whichever of arena reuse, busy lanes and lasting buffers kept ready ops of the path waiting
    /// longest, and for how long.
    pub held: (Cause, f64),
}

impl Path {
    /// Walks back from the op that ends last, each time to the blocker that ended last.
    pub fn new(timeline: &Timeline, holds: &Holds) -> Self {
        let mut run_ends =
            Vec::from_iter((0..timeline.runs.len()).filter_map(|run| timeline.last_of(run)));
        run_ends.sort_by(|&a, &b| timeline.bar(a).end.total_cmp(&timeline.bar(b).end));
        let end = |bar: Option<u32>| bar.map_or(0.0, |bar| timeline.bar(bar).end);

        let mut path = Self { bars: Vec::new(), parts: Vec::new(), held: (Cause::BusyLane, 0.0) };
        let mut visited = FixedBitSet::with_capacity(timeline.ops().len());
        let mut next = run_ends.last().copied();
        // All time after `now` is accounted for. It never increases, whatever the timer's jitter.
        let mut now = end(next);
        path.spend(Bound::Host, timeline.wall_us - now);
        while let Some(number) = next {
            visited.insert(number as usize);
            path.bars.push(number);
            let (bar, hold) = (timeline.bar(number), holds.of(number));
            let op = timeline.op(bar);
            let is_gate = op.kind == OpKind::Sync && op.lane.is_none();
            path.spend(if is_gate { Bound::Host } else { Bound::Ops(op.kind) }, now - bar.start);
            now = now.min(bar.start);

            // An op without a blocker waited for the host, so the path continues at the last run
            // that ended before this run was called.
            let called = timeline.run(bar).called().min(bar.start);
            let over =
                &run_ends[..run_ends.partition_point(|&last| timeline.bar(last).end <= called)];
            next = hold.last.map(|(other, _)| other).or(over.last().copied());
            next = next.filter(|&other| !visited.contains(other as usize));
            let between = (end(next).min(now), now);
            let shared = overlap(between, (hold.freed, hold.cleared));
            path.spend(Bound::LastingBuffer, shared);
            path.spend(Bound::Host, overlap(between, (0.0, hold.submitted)) - shared);
            path.spend(Bound::Device, overlap(between, (hold.submitted, now)));
            now = between.0;
        }
        path.bars.reverse();
        path.parts.sort_by(|a, b| b.1.total_cmp(&a.1));
        let held = [Cause::LastingBuffer, Cause::BusyLane, Cause::ArenaReuse]
            .map(|cause| (cause, held_by(cause, &path.bars, timeline, holds)));
        path.held = held.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or(path.held);
        path
    }

    fn spend(&mut self, on: Bound, us: f64) {
        match self.parts.iter_mut().find(|part| part.0 == on) {
            _ if us <= 0.0 => {}
            Some(part) => part.1 += us,
            None => self.parts.push((on, us)),
        }
    }
}

/// For how long some op of the path was ready, and held by `cause`.
fn held_by(cause: Cause, path: &[u32], timeline: &Timeline, holds: &Holds) -> f64 {
    let kind = |bar: u32| timeline.op(timeline.bar(bar)).kind;
    let held = path.iter().filter_map(|&bar| {
        let hold = holds.of(bar);
        if cause == Cause::LastingBuffer {
            return Some((hold.freed, hold.cleared));
        }
        let (other, why) = hold.last?;
        // Copies in one direction share the link, so more lanes would not help them.
        let queues =
            why == Cause::BusyLane && kind(bar) == kind(other) && kind(bar).is_host_transfer();
        (why == cause && !queues).then_some((hold.ready, hold.freed))
    });
    Union::new(held).length()
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ops(kind) => kind.fmt(f),
            Self::Host => Cause::Host.fmt(f),
            Self::Device => Cause::Device.fmt(f),
            Self::LastingBuffer => Cause::LastingBuffer.fmt(f),
        }
    }
}
