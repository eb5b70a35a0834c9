//! Orders the starts and ends of ops that share a timestamp.
//!
//! An op with no cost, or one shorter than the timer's resolution, starts and ends at one time, and
//! so may a whole chain of them. Each such op is taken to last one *tick*: longer than nothing, and
//! shorter than any time.

use std::cmp::Ordering;

use super::timeline::Timeline;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Moment {
    pub us: f64,
    tick: u32,
}

impl Moment {
    fn at(us: f64) -> Self {
        // No time is negative, but -0 would sort before 0.
        Self { us: us.abs(), tick: 0 }
    }
}

impl Eq for Moment {}

impl Ord for Moment {
    fn cmp(&self, other: &Self) -> Ordering {
        self.us.total_cmp(&other.us).then(self.tick.cmp(&other.tick))
    }
}

impl PartialOrd for Moment {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The start and the end of each bar that is an op. Every start is before its end.
pub(super) fn of_ops(timeline: &Timeline) -> Vec<(Moment, Moment)> {
    let mut spans = vec![Default::default(); timeline.ops().len()];
    for runs in &timeline.arenas {
        let outline = &timeline.runs[runs[0] as usize].outline;
        // A segment waits only for earlier ones, so this puts each op after all that it waits for.
        let mut order = outline.topology().order;
        order.sort_by_key(|&op| outline.ops[op as usize].segment);
        for &run in runs {
            place_run(timeline, run as usize, &order, &mut spans);
        }
    }
    spans
}

fn place_run(timeline: &Timeline, run: usize, order: &[u32], spans: &mut [(Moment, Moment)]) {
    let outline = &timeline.runs[run].outline;
    let bars = timeline.bars_by_op(run);
    let mut op_ends = vec![Moment::default(); outline.ops.len()];
    let mut segment_ends = vec![Moment::default(); outline.segments.len()];
    let segment_of = |op: &u32| outline.ops[*op as usize].segment as usize;
    for ops in order.chunk_by(|a, b| segment_of(a) == segment_of(b)) {
        let segment = segment_of(&ops[0]);
        let earlier = outline.segments[segment].iter().map(|&other| segment_ends[other as usize]);
        let segment_start = earlier.max().unwrap_or_default();
        for op in ops.iter().map(|&op| op as usize) {
            let waits = outline.ops[op].waits.iter().map(|&(other, _)| op_ends[other as usize]);
            let ready = waits.fold(segment_start, Moment::max);
            op_ends[op] = match bars[op] {
                Some(bar) => {
                    spans[bar as usize] = place(timeline.bar(bar).span(), ready);
                    spans[bar as usize].1
                }
                // A skipped op still passes on the order of its neighbours.
                None => ready,
            };
            segment_ends[segment] = segment_ends[segment].max(op_ends[op]);
        }
    }
}

/// `ready` is the end of the last op that this one waits for.
fn place((start_us, end_us): (f64, f64), ready: Moment) -> (Moment, Moment) {
    let start = if ready.us == start_us { ready } else { Moment::at(start_us) };
    if end_us > start_us {
        (start, Moment::at(end_us))
    } else {
        (start, Moment { tick: start.tick + 1, ..start })
    }
}
