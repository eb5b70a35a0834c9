//! Gives each arena buffer an offset. Two buffers share bytes only if every use of one ends
//! before any use of the other starts, however the lanes interleave. Packing adds no waits.

mod greedy;
mod lifetimes;
mod online;
mod search;

use greedy::Fit;
use lifetimes::Lifetimes;

use super::effort::Effort;
use super::segments::Segments;
use super::timetable::Timetable;
use crate::graph::GraphData;

/// Comparisons allowed for building the interference graph, even with no effort. If they do not
/// suffice, the one-pass packing is kept.
const MIN_TESTS: usize = 2_000_000;
const MIN_TESTS_PER_ITEM: usize = 48;
/// Further comparisons for each second of effort.
const TESTS_PER_SECOND: f64 = 4e6;
const MAX_TESTS: usize = 30_000_000;

pub(super) struct Packing {
    /// For each buffer of the graph. Buffers that were not packed have 0.
    pub offsets: Vec<u64>,
    /// By device.
    pub arenas: Vec<Arena>,
}

pub(super) struct Arena {
    pub bytes: u64,
    pub lower_bound: u64,
    pub without_reuse: u64,
    pub peak_op: Option<u32>,
    pub live_at_peak: Vec<usize>,
}

impl Packing {
    /// The size of the largest arena, which is what a budget bounds.
    pub fn bytes(&self) -> u64 {
        self.arenas.iter().map(|arena| arena.bytes).max().unwrap_or(0)
    }

    /// The size of all arenas together.
    pub fn total(&self) -> u64 {
        self.arenas.iter().map(|arena| arena.bytes).sum()
    }
}

/// Packs each device's arena. With a `target`, the search stops at that many bytes, and is skipped
/// if the lower bound is above it.
pub(super) fn pack(
    graph: &GraphData,
    table: &Timetable,
    segments: &Segments,
    target: Option<u64>,
    effort: &mut Effort,
) -> Packing {
    let (mut offsets, devices) = (vec![0; graph.buffers.list.len()], graph.devices());
    let arenas = Vec::from_iter((0..devices).map(|device| {
        let lifetimes = Lifetimes::new(graph, device, table, segments);
        effort.share((devices - device) as u32, |effort| {
            pack_one(&lifetimes, &mut offsets, target, effort)
        })
    }));
    Packing { offsets, arenas }
}

fn pack_one(
    lifetimes: &Lifetimes<'_>,
    offsets: &mut [u64],
    target: Option<u64>,
    effort: &mut Effort,
) -> Arena {
    let items = &lifetimes.items;
    let sizes: Vec<u64> = items.iter().map(|item| item.size).collect();
    let height =
        |offsets: &[u64]| offsets.iter().zip(&sizes).map(|(at, size)| at + size).max().unwrap_or(0);
    let mut lower_bound = lifetimes.live.peak_bytes;
    let enough = target.unwrap_or(0);
    let is_worth_improving = |height: u64, bound: u64| {
        height > bound.max(enough) && target.is_none_or(|target| bound <= target)
    };

    let mut best = online::pack(lifetimes);
    let extra_tests = (effort.0.as_secs_f64() * TESTS_PER_SECOND) as usize;
    let max_tests = MAX_TESTS.min(MIN_TESTS.max(MIN_TESTS_PER_ITEM * items.len()) + extra_tests);
    if let Some(conflicts) = is_worth_improving(height(&best), lower_bound)
        .then(|| lifetimes.conflicts(max_tests))
        .flatten()
    {
        for fit in [Fit::Lowest, Fit::Tightest] {
            let offsets = greedy::pack(&sizes, &conflicts, fit, |item| items[item as usize].buffer);
            best = std::cmp::min_by_key(best, offsets, |offsets| height(offsets));
        }
        let spans: Vec<_> = items.iter().map(|item| (item.first_step, item.last_step)).collect();
        let problem = search::PackProblem { sizes: &sizes, spans: &spans, conflicts: &conflicts };
        lower_bound = lower_bound.max(search::lower_bound(&problem));
        if is_worth_improving(height(&best), lower_bound) {
            effort.0 = search::improve(&problem, &mut best, lower_bound.max(enough), effort.0);
        }
    }
    items.iter().zip(&best).for_each(|(item, &offset)| offsets[item.buffer] = offset);
    Arena { lower_bound, ..describe(lifetimes, offsets) }
}

/// Computes the arenas' figures for offsets that were chosen elsewhere.
pub(super) fn from_offsets(
    graph: &GraphData,
    table: &Timetable,
    segments: &Segments,
    offsets: Vec<u64>,
) -> Packing {
    let arena = |device| describe(&Lifetimes::new(graph, device, table, segments), &offsets);
    Packing { arenas: (0..graph.devices()).map(arena).collect(), offsets }
}

fn describe(lifetimes: &Lifetimes<'_>, offsets: &[u64]) -> Arena {
    let (items, live) = (&lifetimes.items, &lifetimes.live);
    Arena {
        bytes: items.iter().map(|item| offsets[item.buffer] + item.size).max().unwrap_or(0),
        lower_bound: live.peak_bytes,
        without_reuse: items.iter().fold(0, |sum, item| item.size.saturating_add(sum)),
        peak_op: live.peak_step().map(|step| lifetimes.table.steps[step as usize].op),
        live_at_peak: items
            .iter()
            .map(|item| item.buffer)
            .filter(|&it| live.is_live_at_peak(it))
            .collect(),
    }
}
