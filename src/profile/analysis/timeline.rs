//! The ops and host events of all runs as bars, laid out in rows in which none overlap.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use crate::profile::outline::OpOutline;
use crate::profile::times::{RunTimes, Span};

/// What a bar stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Op,
    Call,
    Submit,
    Seen,
    Woke,
}

pub(crate) struct Bar {
    pub role: Role,
    pub run: u32,
    /// The index of its op, or of the segment that is submitted.
    pub index: u32,
    pub row: u32,
    pub start: f64,
    pub end: f64,
    pub bytes: u64,
    pub turns: Option<u64>,
}

/// The group of rows that a bar belongs to, in display order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Track {
    Moments,
    Submissions,
    Tasks,
    /// A lane of one of [`Timeline::arenas`].
    Lane {
        arena: u32,
        device: u32,
        lane: u32,
    },
}

/// A track has several rows if its bars overlap.
pub(crate) struct Row {
    pub track: Track,
    /// By start.
    pub bars: Vec<u32>,
}

pub(crate) struct Timeline {
    pub runs: Arc<[RunTimes]>,
    /// The ops by run and op index, then the host's bars.
    pub bars: Vec<Bar>,
    /// For each run, where its ops are among the bars.
    pub ops_of: Vec<Range<usize>>,
    /// For each arena of each program, its runs.
    pub arenas: Vec<Vec<u32>>,
    pub rows: Vec<Row>,
    pub wall_us: f64,
}

impl Bar {
    fn new(role: Role, run: u32, index: u32, (start, end): Span) -> Self {
        Self { role, run, index, row: 0, start, end, bytes: 0, turns: None }
    }

    pub fn span(&self) -> Span {
        (self.start, self.end)
    }

    pub fn length(&self) -> f64 {
        self.end - self.start
    }
}

impl Timeline {
    pub fn new(runs: Arc<[RunTimes]>) -> Self {
        let (mut bars, mut ops_of) = (Vec::new(), Vec::new());
        for (number, run) in (0..).zip(&*runs) {
            let (first, real) = (bars.len(), HashMap::<_, _>::from_iter(run.bytes.iter().copied()));
            let turns = HashMap::<_, _>::from_iter(run.turns.iter().copied());
            for ((index, op), span) in (0..).zip(&run.outline.ops).zip(&run.ops) {
                let bytes = real.get(&index).copied().unwrap_or(op.bytes);
                let bar = |span| Bar {
                    bytes,
                    turns: turns.get(&index).copied(),
                    ..Bar::new(Role::Op, number, index, span)
                };
                bars.extend(span.map(bar));
            }
            ops_of.push(first..bars.len());
        }
        for (number, run) in (0..).zip(&*runs) {
            let Some(host) = &run.host else { continue };
            let moment = |role, at| Bar::new(role, number, 0, (at, at));
            bars.extend([moment(Role::Call, host.called), moment(Role::Seen, host.seen)]);
            bars.extend(host.woke.map(|at| moment(Role::Woke, at)));
            for (segment, span) in (0..).zip(&host.submitted) {
                bars.extend(span.map(|span| Bar::new(Role::Submit, number, segment, span)));
            }
        }
        let wall_us = bars.iter().map(|bar| bar.end).fold(0.0, f64::max);
        let arenas = by_arena(&runs);
        let mut timeline = Self { runs, bars, ops_of, arenas, rows: Vec::new(), wall_us };
        for (track, bars) in timeline.tracks() {
            timeline.add_rows(track, bars);
        }
        timeline
    }

    /// The bars that are ops.
    pub fn ops(&self) -> &[Bar] {
        &self.bars[..self.ops_of.last().map_or(0, |last| last.end)]
    }

    pub fn bar(&self, bar: u32) -> &Bar {
        &self.bars[bar as usize]
    }

    pub fn run(&self, bar: &Bar) -> &RunTimes {
        &self.runs[bar.run as usize]
    }

    /// Only for a bar that is an op.
    pub fn op(&self, bar: &Bar) -> &OpOutline {
        &self.run(bar).outline.ops[bar.index as usize]
    }

    /// Of some bars, the one that ends last.
    pub fn latest(&self, bars: impl IntoIterator<Item = u32>) -> Option<u32> {
        bars.into_iter().max_by(|&a, &b| self.bar(a).end.total_cmp(&self.bar(b).end))
    }

    /// The op that ends a run.
    pub fn last_of(&self, run: usize) -> Option<u32> {
        self.latest(self.ops_of[run].clone().map(|bar| bar as u32))
    }

    /// For each op of a run, its bar.
    pub fn bars_by_op(&self, run: usize) -> Vec<Option<u32>> {
        let mut bars = vec![None; self.runs[run].ops.len()];
        for bar in self.ops_of[run].clone() {
            bars[self.bars[bar].index as usize] = Some(bar as u32);
        }
        bars
    }

    pub fn sort_by_start(&self, bars: &mut [u32]) {
        bars.sort_by(|&a, &b| {
            let (a, b) = (self.bar(a), self.bar(b));
            a.start.total_cmp(&b.start).then(a.end.total_cmp(&b.end))
        });
    }

    fn tracks(&self) -> BTreeMap<Track, Vec<u32>> {
        let mut arena_of = vec![0; self.runs.len()];
        for (arena, runs) in (0..).zip(&self.arenas) {
            runs.iter().for_each(|&run| arena_of[run as usize] = arena);
        }
        let mut tracks = BTreeMap::<_, Vec<u32>>::new();
        for (number, bar) in (0..).zip(&self.bars) {
            let arena = arena_of[bar.run as usize];
            let track = match bar.role {
                Role::Op => self.op(bar).lane.map_or(Track::Tasks, |lane| Track::Lane {
                    arena,
                    device: self.op(bar).device,
                    lane,
                }),
                Role::Submit => Track::Submissions,
                Role::Call | Role::Seen | Role::Woke => Track::Moments,
            };
            tracks.entry(track).or_default().push(number);
        }
        tracks
    }

    /// Puts each bar in the first row that is free.
    fn add_rows(&mut self, track: Track, mut bars: Vec<u32>) {
        self.sort_by_start(&mut bars);
        let (mut taken, mut free) = (BinaryHeap::new(), BinaryHeap::new());
        for number in bars {
            // Times are not negative, so their bit patterns sort in the same order.
            let now = (self.bar(number).start + self.run(self.bar(number)).jitter()).to_bits();
            while let Some(&Reverse((_, row))) =
                taken.peek().filter(|Reverse((end, _))| *end <= now)
            {
                taken.pop();
                free.push(Reverse(row));
            }
            let Reverse(row) = free.pop().unwrap_or_else(|| {
                self.rows.push(Row { track, bars: Vec::new() });
                Reverse(self.rows.len() as u32 - 1)
            });
            self.rows[row as usize].bars.push(number);
            self.bars[number as usize].row = row;
            taken.push(Reverse((self.bar(number).end.abs().to_bits(), row)));
        }
    }
}

/// Programs come in the order of their first runs, and the arenas of each by number.
fn by_arena(runs: &[RunTimes]) -> Vec<Vec<u32>> {
    let (mut programs, mut arenas) = (HashMap::new(), BTreeMap::<_, Vec<u32>>::new());
    for (number, run) in (0..).zip(runs) {
        let program = *programs.entry(Arc::as_ptr(&run.outline)).or_insert(number);
        arenas.entry((program, run.arena)).or_default().push(number);
    }
    arenas.into_values().collect()
}
