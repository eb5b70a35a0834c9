//! Attributes delays: what each op waited for, which wait ended last, and why each lane stood idle.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::spans::overlap;
use super::timeline::{Bar, Timeline, Track};
use crate::profile::outline::{Cause, OpKind};
use crate::profile::times::{LastingWait, RunTimes, Span};

/// A device that is free starts an op within this time.
const LATENCY_US: f64 = 10.0;

/// A bar that had to end first, and why.
type Wait = (u32, Cause);

/// What held an op up before it started: `ready <= freed <= cleared <= submitted <= start`.
pub(crate) struct Hold {
    /// The guaranteed orderings. An op that only happened to be ahead on the lane is not included.
    pub waits: SmallVec<[Wait; 2]>,
    /// The blocker that ended last.
    pub last: Option<Wait>,
    /// When the run had been called and the op's dependencies had ended.
    pub ready: f64,
    /// When the other blockers had ended too: arena reuse and busy lanes.
    pub freed: f64,
    /// When earlier work had also finished with its lasting buffers.
    pub cleared: f64,
    /// That work, as an index into the run's `lasting_waits`, if the op waited for it.
    lasting: Option<u32>,
    /// When the host had also submitted the op's whole segment.
    pub submitted: f64,
}

/// By bar, for those that are ops.
pub(crate) struct Holds(Vec<Hold>);

/// A stretch in which a lane has no op.
pub(crate) struct Idle {
    pub start: f64,
    /// The bar of the op whose start ends the gap.
    pub before: u32,
    pub cause: Cause,
    /// If the cause is a lasting buffer, the bar that waited for it: `before`, or its dependency.
    pub waiter: Option<u32>,
}

impl Holds {
    pub fn new(timeline: &Timeline) -> Self {
        let (ahead, previous) = (ahead_on_lane(timeline), previous_in_arena(timeline));
        let (mut holds, mut by_end) = (Vec::with_capacity(timeline.ops().len()), ByEnd::default());
        for (run, previous) in previous.into_iter().enumerate() {
            let (stand_ins, predecessors) =
                (stand_ins(timeline, run), segment_predecessors(timeline, run));
            let RunTimes { outline, lasting_waits, .. } = &timeline.runs[run];
            let lasting_waits =
                HashMap::from_iter(lasting_waits.iter().map(|it| it.segment).zip(0..));
            for number in timeline.ops_of[run].clone() {
                let (bar, op) = (&timeline.bars[number], timeline.op(&timeline.bars[number]));
                let found = |&(op, cause): &Wait| Some((stand_ins[op as usize]?, cause));
                let mut waits: SmallVec<[Wait; 2]> = op.waits.iter().filter_map(found).collect();
                // A wait of a whole segment or run is recorded only on its first ops.
                let within = |&(other, _): &Wait| outline.ops[other as usize].segment == op.segment;
                let is_first = !op.waits.iter().any(within);
                if is_first {
                    let is_new =
                        |predecessor: &u32| waits.iter().all(|(other, _)| other != predecessor);
                    let predecessor = predecessors[op.segment as usize].filter(is_new);
                    waits.extend(predecessor.map(|predecessor| (predecessor, Cause::Dependency)));
                }
                if waits.is_empty() {
                    waits.extend(previous.map(|last| (last, Cause::ArenaReuse)));
                }
                let mut hold = Hold::new(timeline, bar, waits, ahead[number]);
                if let Some(&wait) = lasting_waits.get(&op.segment).filter(|_| is_first) {
                    hold.add_lasting_wait(timeline, bar, wait, &mut by_end);
                }
                holds.push(hold);
            }
        }
        let mut holds = Self(holds);
        OpKind::ALL.into_iter().for_each(|kind| holds.find_queues(timeline, kind));
        holds
    }

    /// Lanes share the device's engines. If an op started late, just as another op of its kind
    /// ended, it is taken to have queued behind that op, although the plan does not order them.
    fn find_queues(&mut self, timeline: &Timeline, kind: OpKind) {
        let end = |bar: u32| timeline.bar(bar).end;
        let bars = (0..).zip(timeline.ops()).filter(|(_, bar)| timeline.op(bar).kind == kind);
        let mut by_end = Vec::from_iter(bars.map(|(number, _)| number));
        by_end.sort_by(|&a, &b| end(a).total_cmp(&end(b)));
        for &number in &by_end {
            let (bar, hold) = (timeline.bar(number), &mut self.0[number as usize]);
            let latest = bar.start + timeline.run(bar).jitter();
            let ended =
                by_end.partition_point(|&other| end(other) <= latest && end(other) < bar.end);
            let Some(&other) = by_end[..ended].last() else { continue };
            if end(other) > hold.submitted + LATENCY_US && end(other) >= bar.start - LATENCY_US {
                let freed = end(other).min(bar.start);
                (hold.last, hold.lasting) = (Some((other, Cause::BusyLane)), None);
                (hold.freed, hold.cleared, hold.submitted) = (freed, freed, freed);
            }
        }
    }

    pub fn of(&self, bar: u32) -> &Hold {
        &self.0[bar as usize]
    }

    /// The gaps of each lane, from the call of its first run until its last op.
    pub fn gaps(&self, timeline: &Timeline) -> Vec<Idle> {
        let mut gaps = Vec::new();
        let lanes = timeline.rows.chunk_by(|a, b| a.track == b.track);
        for rows in lanes.filter(|rows| matches!(rows[0].track, Track::Lane { .. })) {
            let mut bars = Vec::from_iter(rows.iter().flat_map(|row| &row.bars).copied());
            timeline.sort_by_start(&mut bars);
            let mut busy_until = None;
            for before in bars {
                let (bar, run) = (timeline.bar(before), timeline.run(timeline.bar(before)));
                let start = busy_until.unwrap_or(run.called());
                if bar.start - start > run.jitter() {
                    let cause = self.blame(timeline, before, (start, bar.start));
                    let waiter = [Some(before), self.last_dependency(timeline, before)]
                        .into_iter()
                        .flatten()
                        .find(|&it| cause == Cause::LastingBuffer && self.of(it).lasting.is_some());
                    gaps.push(Idle { start, before, cause, waiter });
                }
                busy_until = Some(bar.end.max(start));
            }
        }
        gaps
    }

    fn last_dependency(&self, timeline: &Timeline, bar: u32) -> Option<u32> {
        let dependencies = self.of(bar).waits.iter().filter(|wait| wait.1 == Cause::Dependency);
        timeline.latest(dependencies.map(|wait| wait.0))
    }

    /// The earlier work on a lasting buffer that held a bar up, if any did.
    pub fn lasting_wait<'a>(&self, timeline: &'a Timeline, bar: u32) -> Option<&'a LastingWait> {
        Some(&timeline.run(timeline.bar(bar)).lasting_waits[self.of(bar).lasting? as usize])
    }

    /// The cause that takes the most of a gap.
    fn blame(&self, timeline: &Timeline, before: u32, gap: Span) -> Cause {
        let (bar, hold) = (timeline.bar(before), self.of(before));
        let called = timeline.run(bar).called().min(hold.ready);
        let mut times = [0.0; Cause::ALL.len()];
        times[Cause::Host as usize] = overlap(gap, (0.0, called));
        for (cause, span) in hold.delays(timeline, bar) {
            times[cause as usize] += overlap(gap, span);
        }
        // Time in which the dependency was itself ready but blocked goes to its blocker.
        let depending = (gap.0.max(called), hold.ready);
        let mut left = overlap(gap, depending);
        if let Some(other) = self.last_dependency(timeline, before) {
            for (cause, span) in self.of(other).delays(timeline, timeline.bar(other)) {
                times[cause as usize] += overlap(depending, span);
                left -= overlap(depending, span);
            }
            times[seen_as(timeline, (other, Cause::Dependency)) as usize] += left;
        }
        // `max_by` keeps the last of equals, so reverse to let the plainest cause win a tie.
        let causes = Cause::ALL.into_iter().rev();
        causes
            .max_by(|&a, &b| times[a as usize].total_cmp(&times[b as usize]))
            .unwrap_or(Cause::Host)
    }
}

impl Hold {
    fn new(timeline: &Timeline, bar: &Bar, waits: SmallVec<[Wait; 2]>, ahead: Option<u32>) -> Self {
        let (run, end) = (timeline.run(bar), |wait: &Wait| timeline.bar(wait.0).end);
        // A dependency wins a tie within the jitter, as it would have held the op anyway.
        let rank = |wait: &Wait| match wait.1 {
            Cause::Dependency => end(wait) + run.jitter(),
            _ => end(wait),
        };
        let ahead = ahead.map(|other| (other, Cause::BusyLane));
        let all = ahead.into_iter().chain(waits.iter().copied());
        let last = all.max_by(|a, b| rank(a).total_cmp(&rank(b)));
        let dependencies = waits.iter().filter(|wait| wait.1 == Cause::Dependency);
        let ready = dependencies.map(end).fold(run.called(), f64::max).min(bar.start);
        let freed = last.as_ref().map_or(ready, end).max(ready).min(bar.start);
        let segment = timeline.op(bar).segment as usize;
        let submitted = match run.host.as_ref().and_then(|host| *host.submitted.get(segment)?) {
            _ if timeline.op(bar).lane.is_none() => bar.start,
            Some((_, handed_over)) => handed_over.max(freed).min(bar.start),
            None => freed,
        };
        Self { waits, last, ready, freed, cleared: freed, lasting: None, submitted }
    }

    /// Counts one of the run's `lasting_waits`, if it outlasted all else that held the op.
    fn add_lasting_wait(&mut self, timeline: &Timeline, bar: &Bar, wait: u32, by_end: &mut ByEnd) {
        let (run, jitter) = (timeline.run(bar), timeline.run(bar).jitter());
        let LastingWait { run: other, until, .. } = run.lasting_waits[wait as usize];
        // The host sees an end late, so the other run's own times are better where there are any.
        let seen = until.min(bar.start + jitter);
        let other = other.filter(|&other| other < bar.run.into());
        let blocker = other.and_then(|other| by_end.last_until(timeline, other as usize, seen));
        let cleared = blocker.map_or(seen, |it| timeline.bar(it).end).min(bar.start);
        if cleared > self.freed + jitter {
            (self.lasting, self.cleared) = (Some(wait), cleared);
            self.submitted = self.submitted.max(cleared);
            let blocker = blocker.map(|it| (it, Cause::LastingBuffer));
            self.last = blocker.or(self.last);
            self.waits.extend(blocker);
        }
    }

    /// Splits the time between `ready` and the op's start by cause.
    pub fn delays(&self, timeline: &Timeline, bar: &Bar) -> [(Cause, Span); 4] {
        let blocker = self.last.map_or(Cause::Dependency, |wait| seen_as(timeline, wait));
        [
            (blocker, (self.ready, self.freed)),
            (Cause::LastingBuffer, (self.freed, self.cleared)),
            (Cause::Host, (self.cleared, self.submitted)),
            (Cause::Device, (self.submitted, bar.start)),
        ]
    }
}

/// The bars of some runs, sorted by their ends when first asked for.
#[derive(Default)]
struct ByEnd(HashMap<usize, Vec<u32>>);

impl ByEnd {
    /// The run's last op that ends by `time`.
    fn last_until(&mut self, timeline: &Timeline, run: usize, time: f64) -> Option<u32> {
        let end = |bar: &u32| timeline.bar(*bar).end;
        let bars = self.0.entry(run).or_insert_with(|| {
            let mut bars = Vec::from_iter(timeline.ops_of[run].clone().map(|bar| bar as u32));
            bars.sort_by(|a, b| end(a).total_cmp(&end(b)));
            bars
        });
        bars[..bars.partition_point(|bar| end(bar) <= time)].last().copied()
    }
}

/// To depend on a host task or a gate is to wait for the host.
fn seen_as(timeline: &Timeline, (bar, cause): Wait) -> Cause {
    match timeline.op(timeline.bar(bar)).lane {
        None if cause == Cause::Dependency => Cause::Host,
        _ => cause,
    }
}

/// For each op of a run, its bar. A skipped op gets the last bar that it would have waited for.
fn stand_ins(timeline: &Timeline, run: usize) -> Vec<Option<u32>> {
    let (outline, mut bars) = (&timeline.runs[run].outline, timeline.bars_by_op(run));
    if outline.ops.iter().zip(&bars).any(|(op, bar)| bar.is_none() && !op.hidden) {
        for op in outline.topology().order.into_iter().map(|op| op as usize) {
            let waits = outline.ops[op].waits.iter().filter_map(|&(other, _)| bars[other as usize]);
            bars[op] = bars[op].or_else(|| timeline.latest(waits));
        }
    }
    bars
}

/// For each segment of a run, the last op of the segments that come before it.
fn segment_predecessors(timeline: &Timeline, run: usize) -> Vec<Option<u32>> {
    let segments = &timeline.runs[run].outline.segments;
    let mut lasts = vec![None; segments.len()];
    for bar in timeline.ops_of[run].clone() {
        let last = &mut lasts[timeline.op(&timeline.bars[bar]).segment as usize];
        *last = timeline.latest(last.iter().copied().chain([bar as u32]));
    }
    let predecessor = |(segment, after): (usize, &Vec<u32>)| {
        let predecessor = timeline.latest(after.iter().filter_map(|&other| lasts[other as usize]));
        lasts[segment] = lasts[segment].or(predecessor);
        predecessor
    };
    segments.iter().enumerate().map(predecessor).collect()
}

/// For each op, the previous op on its lane if that is in another segment of the same run. The plan
/// does not order such a pair, but the stream does.
fn ahead_on_lane(timeline: &Timeline) -> Vec<Option<u32>> {
    let mut ahead = vec![None; timeline.ops().len()];
    for row in timeline.rows.iter().filter(|row| matches!(row.track, Track::Lane { .. })) {
        for pair in row.bars.windows(2) {
            let (a, b) = (timeline.bar(pair[0]), timeline.bar(pair[1]));
            if a.run == b.run && timeline.op(a).segment != timeline.op(b).segment {
                ahead[pair[1] as usize] = Some(pair[0]);
            }
        }
    }
    ahead
}

/// For each run, the last op of the previous run in its arena, if that op had not ended when this
/// run was called.
fn previous_in_arena(timeline: &Timeline) -> Vec<Option<u32>> {
    let mut previous = vec![None; timeline.runs.len()];
    for runs in &timeline.arenas {
        let mut lasts =
            Vec::from_iter(runs.iter().filter_map(|&run| timeline.last_of(run as usize)));
        timeline.sort_by_start(&mut lasts);
        for pair in lasts.windows(2) {
            let (earlier, later) = (timeline.bar(pair[0]), timeline.bar(pair[1]));
            if earlier.end > timeline.run(later).called() {
                previous[later.run as usize] = Some(pair[0]);
            }
        }
    }
    previous
}
