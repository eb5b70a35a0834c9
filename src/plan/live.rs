//! When each arena buffer is live by a timetable's times, with its segments taken one after another.
//! That is one of the ways in which the timetable may run, so no arena for it is below the peak.

use super::lanes::sortable;
use super::timetable::Timetable;
use super::uses::Uses;

/// A segment, a [`sortable`] time and a step. The step orders ops that take no time.
type Moment = (u32, u64, u32);

pub(super) struct Live {
    /// For each buffer that is used: when its first op starts, and when its last op ends.
    spans: Vec<Option<[Moment; 2]>>,
    pub peak_bytes: u64,
    /// When the peak begins.
    peak: Option<Moment>,
}

impl Live {
    pub fn new(table: &Timetable, uses: &Uses) -> Self {
        let mut spans = vec![None; uses.sizes.len()];
        for (number, segment) in (0..).zip(&table.segments) {
            for (at, step) in segment.steps.clone().zip(&table.steps[segment.steps.clone()]) {
                let [start, end] = [step.time_us.start, step.time_us.end]
                    .map(|time| (number, sortable(time), at as u32));
                for (buffer, _) in uses.of(step.op) {
                    let span: &mut [Moment; 2] = spans[buffer as usize].get_or_insert([start, end]);
                    *span = [span[0].min(start), span[1].max(end)];
                }
            }
        }
        let [starts, ends] = [0, 1].map(|side| {
            let all = spans.iter().zip(&uses.sizes);
            let mut all =
                Vec::from_iter(all.filter_map(|(span, &size)| Some(((*span)?[side], size))));
            all.sort_by_key(|event| event.0);
            all
        });
        let (mut ends, mut live) = (ends.into_iter().peekable(), 0);
        let mut this = Self { spans, peak_bytes: 0, peak: None };
        for (start, size) in starts {
            while let Some((_, size)) = ends.next_if(|(end, _)| *end < start) {
                live -= size;
            }
            live += size;
            if live > this.peak_bytes {
                (this.peak_bytes, this.peak) = (live, Some(start));
            }
        }
        this
    }

    /// The step with which the peak begins.
    pub fn peak_step(&self) -> Option<u32> {
        self.peak.map(|(_, _, step)| step)
    }

    pub fn is_live_at_peak(&self, buffer: usize) -> bool {
        self.spans[buffer]
            .zip(self.peak)
            .is_some_and(|([start, end], peak)| (start..=end).contains(&peak))
    }
}
