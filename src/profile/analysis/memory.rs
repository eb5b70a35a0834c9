//! When each arena buffer was live, and how many bytes were live over time.

use super::timeline::{Bar, Timeline};
use crate::profile::times::Span;

/// One buffer in one run, from the start of its first op to the end of its last.
pub(crate) struct LiveRange {
    pub run: u32,
    pub buffer: u32,
    /// Its offset, with the arenas laid end to end.
    pub offset: u64,
    pub span: Span,
}

pub(crate) struct Memory {
    pub live_ranges: Vec<LiveRange>,
    /// Each time at which the live bytes change, and their new value.
    pub levels: Vec<(f64, u64)>,
    pub peak: u64,
    /// The size of all arenas.
    pub planned: u64,
}

impl Memory {
    pub fn new(timeline: &Timeline) -> Self {
        let (mut live_ranges, mut changes, mut planned) = (Vec::new(), Vec::new(), 0u64);
        for runs in &timeline.arenas {
            let outline = &timeline.runs[runs[0] as usize].outline;
            for &run in runs {
                let ops = &timeline.bars[timeline.ops_of[run as usize].clone()];
                let Some(whole) = hull(ops.iter().map(Bar::span)) else { continue };
                let bars = timeline.bars_by_op(run as usize);
                for (index, buffer) in (0..).zip(&outline.buffers) {
                    let uses = buffer.ops.iter().filter_map(|&op| bars[op as usize]);
                    let ends = [(buffer.from_start, whole.0), (buffer.to_end, whole.1)];
                    let ends = ends.into_iter().filter_map(|(lasts, at)| lasts.then_some((at, at)));
                    let Some(span) = hull(uses.map(|bar| timeline.bar(bar).span()).chain(ends))
                    else {
                        continue;
                    };
                    let offset = planned.saturating_add(buffer.offset);
                    live_ranges.push(LiveRange { run, buffer: index, offset, span });
                    let bytes = i128::from(buffer.bytes);
                    changes.extend([(span.0, bytes), (span.1, -bytes)]);
                }
            }
            planned = planned.saturating_add(outline.arena_bytes);
        }
        changes.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let mut live = 0;
        let levels = Vec::from_iter(changes.chunk_by(|a, b| a.0 == b.0).map(|changes| {
            live += changes.iter().map(|change| change.1).sum::<i128>();
            // Jitter can make a buffer seem to overlap the next buffer on its bytes.
            (changes[0].0, live.clamp(0, planned.into()) as u64)
        }));
        let peak = levels.iter().map(|level| level.1).max().unwrap_or(0);
        Self { live_ranges, levels, peak, planned }
    }
}

fn hull(spans: impl Iterator<Item = Span>) -> Option<Span> {
    spans.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}
