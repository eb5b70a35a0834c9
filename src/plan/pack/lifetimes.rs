//! Liveness and interference of arena buffers, valid for every interleaving of the lanes.

use smallvec::SmallVec;

use crate::graph::{GraphData, Lists};
use crate::plan::segments::Segments;
use crate::plan::timetable::Timetable;
use crate::plan::uses::Uses;

/// An arena buffer that has bytes and is used.
pub(super) struct Item {
    pub buffer: usize,
    pub size: u64,
    pub first_step: u32,
    pub last_step: u32,
    pub last_lane: u32,
    by_segment: SmallVec<[SegmentUses; 1]>,
}

/// The uses of an item in one segment.
struct SegmentUses {
    segment: u32,
    /// Where these uses' vector clock starts in [`Lifetimes::ended_before`].
    ended_before: usize,
    /// The lane and step of each use that happens before no other use. There are few, even with
    /// many lanes.
    last_uses: SmallVec<[(u32, u32); 2]>,
}

impl SegmentUses {
    fn has_ended_by(&self, clock: &[u32]) -> bool {
        self.last_uses.iter().all(|&(lane, step)| clock[lane as usize] > step)
    }
}

pub(super) struct Peak {
    pub bytes: u64,
    pub step: u32,
}

pub(super) struct Lifetimes<'a> {
    /// In the order of their first steps.
    pub items: Vec<Item>,
    pub table: &'a Timetable,
    segments: &'a Segments,
    /// For each [`SegmentUses`], a vector clock of the steps that happen before all of those uses.
    ended_before: Vec<u32>,
}

impl<'a> Lifetimes<'a> {
    pub fn new(
        graph: &GraphData,
        device: usize,
        table: &'a Timetable,
        segments: &'a Segments,
    ) -> Self {
        let mut this = Self { items: Vec::new(), table, segments, ended_before: Vec::new() };
        // Steps visit the ops in no cache-friendly order, so gather the uses compactly first.
        let uses = Uses::new(graph, device);
        let mut item_of = vec![None; graph.buffers.list.len()];
        for (step, placed) in (0..).zip(&table.steps) {
            for buffer in uses.of(placed.op).map(|used| used.0 as usize) {
                let item = *item_of[buffer].get_or_insert_with(|| {
                    let (size, by_segment) = (uses.sizes[buffer], SmallVec::new());
                    this.items.push(Item {
                        buffer,
                        size,
                        first_step: step,
                        last_step: step,
                        last_lane: 0,
                        by_segment,
                    });
                    this.items.len() - 1
                });
                this.add_use(item, step);
            }
        }
        this
    }

    fn add_use(&mut self, item: usize, step: u32) {
        let (placed, width) = (&self.table.steps[step as usize], self.table.width);
        let (item, segment) = (&mut self.items[item], self.segments.of_op[placed.op as usize]);
        (item.last_step, item.last_lane) = (step, placed.lane);
        if item.by_segment.last().is_none_or(|uses| uses.segment != segment) {
            item.by_segment.push(SegmentUses {
                segment,
                ended_before: self.ended_before.len(),
                last_uses: SmallVec::new(),
            });
            self.ended_before.resize(self.ended_before.len() + width, u32::MAX);
        }
        let (last, clock) = (item.by_segment.len() - 1, self.table.clock(step));
        let uses = &mut item.by_segment[last];
        for (open, &known) in self.ended_before[uses.ended_before..].iter_mut().zip(clock) {
            // `min(step)` removes the step itself from its own clock.
            *open = known.min(step).min(*open);
        }
        uses.last_uses.retain(|&mut (lane, earlier)| clock[lane as usize] <= earlier);
        uses.last_uses.push((placed.lane, step));
    }

    /// Whether every use of `first` ends before any use of `second` starts.
    pub fn precedes(&self, first: u32, second: u32) -> bool {
        let (first, second) = (&self.items[first as usize], &self.items[second as usize]);
        first.last_step < second.first_step
            && first.by_segment.iter().all(|early| {
                second.by_segment.iter().all(|late| match early.segment == late.segment {
                    true => early.has_ended_by(&self.ended_before[late.ended_before..]),
                    false => self.segments.precedes(early.segment, late.segment),
                })
            })
    }

    /// The interference graph: for each item, the items that it may not share bytes with. `None` if
    /// building it takes more than `max_tests` comparisons.
    pub fn conflicts(&self, mut max_tests: usize) -> Option<Lists> {
        let (width, is_bottleneck) = (self.table.width, self.segments.bottlenecks());
        // An item's horizon is the clock of the steps that happen before it and before all later
        // items that start in its segment. An item that has ended by then can leave the sweep.
        let ended_before = |item: &Item| {
            self.ended_before[item.by_segment[0].ended_before..][..width].iter().copied()
        };
        let mut horizons: Vec<_> = self.items.iter().flat_map(ended_before).collect();
        for (item, pair) in self.items.windows(2).enumerate().rev() {
            if pair[0].by_segment[0].segment == pair[1].by_segment[0].segment {
                (item * width..(item + 1) * width)
                    .for_each(|at| horizons[at] = horizons[at].min(horizons[at + width]));
            }
        }
        let (mut open, mut pairs) = (Vec::<u32>::new(), Vec::new());
        for item in 0..self.items.len() as u32 {
            max_tests = max_tests.checked_sub(open.len())?;
            let (segment, horizon) = (
                self.items[item as usize].by_segment[0].segment,
                &horizons[item as usize * width..],
            );
            let is_over = |uses: &SegmentUses| {
                is_bottleneck[uses.segment as usize]
                    && (uses.segment < segment || uses.has_ended_by(horizon))
            };
            open.retain(|&earlier| {
                if !self.precedes(earlier, item) {
                    pairs.push((earlier, item));
                    return true;
                }
                !self.items[earlier as usize].by_segment.iter().all(is_over)
            });
            open.push(item);
        }
        Some(Lists::new(self.items.len(), pairs.iter().flat_map(|&(a, b)| [(a, b), (b, a)])))
    }

    /// The most bytes live at one step, and that step. The order of the steps is one of the
    /// interleavings, so no arena for these lanes can be smaller.
    pub fn peak(&self) -> Peak {
        let mut change = vec![0i128; self.table.steps.len() + 1];
        for item in &self.items {
            change[item.first_step as usize] += i128::from(item.size);
            change[item.last_step as usize + 1] -= i128::from(item.size);
        }
        let (mut live, mut peak) = (0, Peak { bytes: 0, step: 0 });
        for (step, change) in (0..).zip(change) {
            live += change;
            if live as u64 > peak.bytes {
                peak = Peak { bytes: live as u64, step };
            }
        }
        peak
    }
}
