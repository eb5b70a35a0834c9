//! Cuts the work before a segment's first use of a slot, and after its last, into segments of their own.
//!
//! Runs wait for each other segment by segment. So the next run's uploads, and the last run's downloads,
//! can then go on beside the ops that use a lasting buffer. A cut only adds order within a run, and the
//! packing stays valid.

use std::ops::Range;

use super::Planned;
use crate::graph::{Body, Op, Storage};
use crate::schedule::{Schedule, Segment, Step};

/// Each cut costs a launch and an event, so it must set free this much work, and this share of its segment.
const MIN_FREED_US: f64 = 100.0;
const MIN_FREED_SHARE: f64 = 0.05;
/// The same where slots are only read. The runs of one program do not conflict then, and others seldom do.
const MIN_FREED_OF_READER_US: f64 = 1000.0;
/// A cut makes all lanes meet, which may lengthen its segment by this share.
const MAX_DELAY_SHARE: f64 = 0.02;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Piece {
    Head,
    Middle,
    Tail,
}

/// The steps of one segment. `first` is the index of the first in the schedule.
#[derive(Clone, Copy)]
struct Steps<'a> {
    steps: &'a [Step],
    first: usize,
    lanes: usize,
}

/// Returns the new makespan, if any segment was cut.
pub(super) fn cut(Planned { graph, usage, schedule, options, .. }: &mut Planned) -> Option<f64> {
    let is_slot = |buffer: usize| {
        matches!(graph.buffers.list[buffer].storage, Storage::Slot | Storage::HostSlot)
    };
    let slots = || usage.iter().enumerate().filter(|(buffer, it)| it.used && is_slot(*buffer));
    // A run that can wait for the user is ordered whole.
    let waits_for_user = |op: &Op| matches!(op.body, Body::Gate) || op.is_sending_loop();
    if slots().next().is_none() || graph.dag.node_weights().any(waits_for_user) {
        return None;
    }
    let pieces = Vec::from_iter(schedule.segments.iter().map(|segment| {
        let steps = Steps::of(schedule, segment);
        let ops = || steps.steps.iter().map(|step| graph.op(step.op));
        let must_stay_whole = ops().any(|op| matches!(op.body, Body::Collective(_)))
            || steps.steps.iter().any(|step| step.lane as usize >= schedule.streams);
        let uses_slot =
            Vec::from_iter(ops().map(|op| op.accesses.iter().any(|it| is_slot(it.buffer()))));
        let mut accesses = ops().flat_map(|op| &op.accesses);
        let is_written = accesses.any(|it| is_slot(it.buffer()) && usage[it.buffer()].written);
        let min_us = if is_written { MIN_FREED_US } else { MIN_FREED_OF_READER_US };
        let min_us = (!options.always_cuts).then_some(min_us);
        (!must_stay_whole).then(|| steps.choose(&uses_slot, min_us)).flatten()
    }));
    pieces.iter().any(Option::is_some).then(|| apply(schedule, pieces))
}

impl<'a> Steps<'a> {
    fn of(schedule: &'a Schedule, segment: &Segment) -> Self {
        let (steps, first) = (&schedule.steps[segment.steps.clone()], segment.steps.start);
        Self { steps, first, lanes: schedule.lanes }
    }

    /// Each pair of a step and a later one that follows it directly, in the order of the later.
    fn orders(self) -> Vec<(usize, usize)> {
        let (mut last_on_lane, mut orders) = (vec![None; self.lanes], Vec::new());
        for (at, step) in self.steps.iter().enumerate() {
            let waits = step.waits.iter().map(|&wait| wait as usize - self.first);
            orders.extend(
                waits.chain(last_on_lane[step.lane as usize].replace(at)).map(|it| (it, at)),
            );
        }
        orders
    }

    /// From the first start to the last end of the steps that are `wanted`.
    fn span(self, wanted: impl Fn(usize) -> bool) -> Option<Range<f64>> {
        let times =
            (0..self.steps.len()).filter(|&at| wanted(at)).map(|at| &self.steps[at].time_us);
        times.cloned().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
    }

    /// The piece of each step, if a cut is worth making. With no `min_us`, any cut is.
    fn choose(self, uses_slot: &[bool], min_us: Option<f64>) -> Option<Vec<Piece>> {
        let (all, using) = (self.span(|_| true)?, self.span(|at| uses_slot[at])?);
        let length = all.end - all.start;
        let (min_us, limit) = min_us.map_or((0.0, f64::INFINITY), |min_us| {
            (min_us.max(MIN_FREED_SHARE * length), all.end + MAX_DELAY_SHARE * length)
        });
        let (wants_head, wants_tail) =
            (using.start - all.start >= min_us, all.end - using.end >= min_us);
        let orders = self.orders();
        let tries = [(true, true), (true, false), (false, true)].into_iter();
        let tries = tries.filter(|&(head, tail)| head <= wants_head && tail <= wants_tail);
        let pieces = tries.map(|(has_head, has_tail)| {
            let piece = |(step, &uses_slot): (&Step, &bool)| match &step.time_us {
                _ if uses_slot => Piece::Middle,
                time if has_head && time.end <= using.start => Piece::Head,
                time if has_tail && time.start >= using.end => Piece::Tail,
                _ => Piece::Middle,
            };
            let mut pieces = Vec::from_iter(self.steps.iter().zip(uses_slot).map(piece));
            // Ops that take no time can tie with a neighbour of another piece.
            for &(earlier, later) in &orders {
                pieces[later] = pieces[later].max(pieces[earlier].min(Piece::Middle));
            }
            for &(earlier, later) in orders.iter().rev() {
                pieces[earlier] = pieces[earlier].min(pieces[later].max(Piece::Middle));
            }
            pieces
        });
        pieces.into_iter().find(|pieces| {
            let end = self.retimed(pieces, 0.0).into_iter().map(|it| it.end).fold(0.0, f64::max);
            end <= limit && pieces.iter().any(|&piece| piece != Piece::Middle)
        })
    }

    /// The steps' times if none starts before `start`, and each piece follows all of the one before.
    fn retimed(self, pieces: &[Piece], start: f64) -> Vec<Range<f64>> {
        let mut times = Vec::from_iter(self.steps.iter().map(|step| step.time_us.clone()));
        let (mut free_at, mut end) = (vec![0.0; self.lanes], start);
        for piece in [Piece::Head, Piece::Middle, Piece::Tail] {
            free_at.fill(end);
            for (at, step) in self.steps.iter().enumerate().filter(|it| pieces[it.0] == piece) {
                let waits = step.waits.iter().map(|&wait| times[wait as usize - self.first].end);
                let ready = waits.fold(free_at[step.lane as usize], f64::max);
                let delay = (ready - step.time_us.start).max(0.0);
                times[at] = step.time_us.start + delay..step.time_us.end + delay;
                free_at[step.lane as usize] = times[at].end;
                end = end.max(times[at].end);
            }
        }
        times
    }
}

/// Makes a segment of each piece, and returns the makespan.
fn apply(schedule: &mut Schedule, pieces: Vec<Option<Vec<Piece>>>) -> f64 {
    let (mut steps, mut segments) = (Vec::with_capacity(schedule.steps.len()), Vec::new());
    // For each old segment: its last new one, and when that ends.
    let mut lasts = Vec::<(u32, f64)>::new();
    for (segment, pieces) in schedule.segments.iter().zip(pieces) {
        let old = Steps::of(schedule, segment);
        let pieces = pieces.unwrap_or_else(|| vec![Piece::Middle; old.steps.len()]);
        let (mut after, ends): (Vec<_>, Vec<_>) =
            segment.after.iter().map(|&earlier| lasts[earlier as usize]).unzip();
        let times = old.retimed(&pieces, ends.into_iter().fold(0.0, f64::max));
        let mut order = Vec::from_iter(0..old.steps.len());
        order.sort_by_key(|&at| pieces[at]);
        let mut moved_to = vec![0; order.len()];
        for piece in order.chunk_by(|&a, &b| pieces[a] == pieces[b]) {
            let start = steps.len();
            for &at in piece {
                moved_to[at] = steps.len() as u32;
                let waits = old.steps[at].waits.iter().map(|&wait| wait as usize - old.first);
                let waits = waits.filter(|&it| pieces[it] == pieces[at]).map(|it| moved_to[it]);
                steps.push(Step {
                    waits: waits.collect(),
                    time_us: times[at].clone(),
                    ..old.steps[at]
                });
            }
            let after = std::mem::replace(&mut after, vec![segments.len() as u32]);
            segments.push(Segment { steps: start..steps.len(), after });
        }
        lasts.push((segments.len() as u32 - 1, times.iter().map(|it| it.end).fold(0.0, f64::max)));
    }
    (schedule.steps, schedule.segments) = (steps, segments);
    lasts.into_iter().map(|(_, end)| end).fold(0.0, f64::max)
}
