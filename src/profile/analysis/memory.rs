//! When each arena buffer was live, how many bytes were live over time, and when the most were.

use std::cmp::Reverse;
use std::ops::Range;

use smallvec::SmallVec;

use super::moments::{self, Moment};
use super::timeline::Timeline;
use crate::profile::outline::BufferOutline;
use crate::profile::times::Span;

/// One buffer in one run, from the start of its first op to the end of its last.
pub(crate) struct LiveRange {
    run: u32,
    buffer: u32,
    /// Its offset, with the arenas laid end to end.
    pub offset: u64,
    /// The ops that use it.
    pub bars: SmallVec<[u32; 4]>,
    /// The indices of the [`Memory::levels`] that count it.
    pub levels: Range<usize>,
}

/// The first time that the most bytes are live.
pub(crate) struct Peak {
    pub bytes: u64,
    pub at: f64,
    /// Its index in [`Memory::levels`].
    pub level: usize,
    /// The op whose start brings it about.
    pub bar: u32,
    /// Indices of [`Memory::live_ranges`], the largest buffer first.
    pub live: Vec<usize>,
}

pub(crate) struct Memory {
    pub live_ranges: Vec<LiveRange>,
    /// Each time at which the live bytes change, and their new value. Around ops that take no time,
    /// several levels have the same time.
    pub levels: Vec<(f64, u64)>,
    /// `None` if no byte is ever live.
    pub peak: Option<Peak>,
    /// The size of all arenas.
    pub planned: u64,
}

impl LiveRange {
    pub fn buffer<'a>(&self, timeline: &'a Timeline) -> &'a BufferOutline {
        &timeline.runs[self.run as usize].outline.buffers[self.buffer as usize]
    }
}

impl Memory {
    pub fn new(timeline: &Timeline) -> Self {
        let op_spans = moments::of_ops(timeline);
        let (mut ranges, mut planned) = (Vec::new(), 0u64);
        for runs in &timeline.arenas {
            for &run in runs {
                ranges.extend(ranges_of(timeline, run, planned, &op_spans));
            }
            planned = planned.saturating_add(timeline.runs[runs[0] as usize].outline.arena_bytes);
        }

        let mut changes = Vec::from_iter(ranges.iter().flat_map(|(range, (start, end))| {
            let bytes = i128::from(range.buffer(timeline).bytes);
            [(*start, bytes), (*end, -bytes)]
        }));
        changes.sort_unstable_by_key(|&(at, _)| at);
        let (mut moments, mut levels, mut live) = (Vec::new(), Vec::new(), 0);
        for together in changes.chunk_by(|a, b| a.0 == b.0) {
            let at = together[0].0;
            live += together.iter().map(|&(_, bytes)| bytes).sum::<i128>();
            moments.push(at);
            // Jitter can make a buffer seem to overlap the next buffer on its bytes.
            levels.push((at.us, live.clamp(0, planned.into()) as u64));
        }

        let level_at = |at: Moment| moments.partition_point(|&other| other < at);
        let live_ranges = Vec::from_iter(ranges.into_iter().map(|(range, (start, end))| {
            LiveRange { levels: level_at(start)..level_at(end), ..range }
        }));
        let mut memory = Self { live_ranges, levels, peak: None, planned };
        memory.peak = memory.find_peak(timeline, |bar, level| op_spans[bar].0 == moments[level]);
        memory
    }

    pub fn span(&self, range: &LiveRange) -> Span {
        (self.levels[range.levels.start].0, self.levels[range.levels.end].0)
    }

    /// `starts_at` says whether an op's bar starts just as a level does.
    fn find_peak(
        &self,
        timeline: &Timeline,
        starts_at: impl Fn(usize, usize) -> bool,
    ) -> Option<Peak> {
        let Self { live_ranges: ranges, levels, .. } = self;
        let bytes = levels.iter().map(|level| level.1).max().filter(|&bytes| bytes > 0)?;
        let level = levels.iter().position(|level| level.1 == bytes)?;
        let mut live =
            Vec::from_iter((0..ranges.len()).filter(|&it| ranges[it].levels.contains(&level)));
        live.sort_by_key(|&it| Reverse(ranges[it].buffer(timeline).bytes));
        // Several ops may start together. The one to name uses the largest of the new buffers.
        let new = live.iter().map(|&it| &ranges[it]).filter(|range| range.levels.start == level);
        let users = new.flat_map(|range| &range.bars).map(|&bar| bar as usize);
        let bar = users.chain(0..timeline.ops().len()).find(|&bar| starts_at(bar, level))?;
        Some(Peak { bytes, at: levels[level].0, level, bar: bar as u32, live })
    }
}

/// The buffers that a run uses, each with its first and last moment and as yet without its levels.
fn ranges_of(
    timeline: &Timeline,
    run: u32,
    arena_offset: u64,
    op_spans: &[(Moment, Moment)],
) -> Vec<(LiveRange, (Moment, Moment))> {
    let own = &op_spans[timeline.ops_of[run as usize].clone()];
    let Some((first, last)) = hull(own.iter().copied()) else { return Vec::new() };
    let bar_of = timeline.bars_by_op(run as usize);
    let buffers = (0..).zip(&timeline.runs[run as usize].outline.buffers);
    let ranges = buffers.filter_map(|(index, buffer)| {
        let bars = SmallVec::from_iter(buffer.ops.iter().filter_map(|&op| bar_of[op as usize]));
        let uses = bars.iter().map(|&bar| op_spans[bar as usize]);
        let from_start = buffer.from_start.then_some((first, first));
        let to_end = buffer.to_end.then_some((last, last));
        let span = hull(uses.chain(from_start).chain(to_end))?;
        let offset = arena_offset.saturating_add(buffer.offset);
        Some((LiveRange { run, buffer: index, offset, bars, levels: 0..0 }, span))
    });
    ranges.collect()
}

fn hull(spans: impl Iterator<Item = (Moment, Moment)>) -> Option<(Moment, Moment)> {
    spans.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}
