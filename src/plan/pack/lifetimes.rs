//! Liveness and interference of arena buffers, valid for every interleaving of the lanes.

use smallvec::SmallVec;

use crate::graph::{GraphData, Lists};
use crate::plan::live::Live;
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
    first_step: u32,
    /// Where the meet of these uses' vector clocks starts in [`Lifetimes::meets`]. `None` if the
    /// first use happens before all others, so that its own clock serves.
    meet: Option<usize>,
    /// The lane and step of each use that happens before no other use. There are few, even with
    /// many lanes.
    last_uses: SmallVec<[(u32, u32); 2]>,
}

impl SegmentUses {
    fn has_ended_by(&self, clock: &[u32]) -> bool {
        self.last_uses.iter().all(|&(lane, step)| clock[lane as usize] > step)
    }
}

pub(super) struct Lifetimes<'a> {
    /// In the order of their first steps.
    pub items: Vec<Item>,
    pub table: &'a Timetable,
    pub live: Live,
    segments: &'a Segments,
    meets: Vec<u32>,
}

impl<'a> Lifetimes<'a> {
    pub fn new(
        graph: &GraphData,
        device: usize,
        table: &'a Timetable,
        segments: &'a Segments,
    ) -> Self {
        // Steps visit the ops in no cache-friendly order, so gather the uses compactly first.
        let uses = Uses::new(graph, device);
        let live = Live::new(table, &uses);
        let mut this = Self { items: Vec::new(), table, live, segments, meets: Vec::new() };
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
            let last_uses = SmallVec::new();
            item.by_segment.push(SegmentUses { segment, first_step: step, meet: None, last_uses });
        }
        let (last, clock) = (item.by_segment.len() - 1, self.table.clock(step));
        let uses = &mut item.by_segment[last];
        if !self.table.has_seen(step, uses.first_step) {
            let start = *uses.meet.get_or_insert_with(|| {
                self.meets.extend_from_slice(self.table.clock(uses.first_step));
                self.meets.len() - width
            });
            self.meets[start..].iter_mut().zip(clock).for_each(|(meet, &it)| *meet = it.min(*meet));
        }
        uses.last_uses.retain(|&mut (lane, earlier)| clock[lane as usize] <= earlier);
        uses.last_uses.push((placed.lane, step));
    }

    /// A vector clock of the steps that happen before all these uses, and maybe of the first use.
    fn clock_before(&self, uses: &SegmentUses) -> &[u32] {
        match uses.meet {
            Some(start) => &self.meets[start..][..self.table.width],
            None => self.table.clock(uses.first_step),
        }
    }

    /// Whether every use of `first` ends before any use of `second` starts.
    pub fn precedes(&self, first: u32, second: u32) -> bool {
        let (first, second) = (&self.items[first as usize], &self.items[second as usize]);
        first.last_step < second.first_step
            && first.by_segment.iter().all(|early| {
                second.by_segment.iter().all(|late| match early.segment == late.segment {
                    true => early.has_ended_by(self.clock_before(late)),
                    false => self.segments.precedes(early.segment, late.segment),
                })
            })
    }

    /// The first step of the item's first segment, and the clock before its uses there. A step that
    /// is below neither does not happen before the item.
    pub fn steps_before(&self, item: &Item) -> (u32, &[u32]) {
        let uses = &item.by_segment[0];
        (self.table.segments[uses.segment as usize].steps.start as u32, self.clock_before(uses))
    }

    /// About how many pairs of items conflict, from a seeded sample. It is 0 if there are no more
    /// than `few` pairs in all.
    fn estimate_conflicts(&self, few: usize) -> usize {
        let count = self.items.len();
        if count * count / 2 <= few {
            return 0;
        }
        let mut random = fastrand::Rng::with_seed(1);
        let pairs = (0..count).map(|_| [(); 2].map(|()| random.u32(..count as u32)));
        pairs.filter(|&[a, b]| a != b && !self.precedes(a.min(b), a.max(b))).count() * count / 2
    }

    /// The interference graph: for each item, the items that it may not share bytes with. `None` if
    /// building it takes more than `max_tests` comparisons.
    pub fn conflicts(&self, mut max_tests: usize) -> Option<Lists> {
        if self.estimate_conflicts(max_tests) > max_tests {
            return None;
        }
        let (width, is_bottleneck) = (self.table.width, self.segments.bottlenecks());
        // An item's horizon is the clock of the steps that happen before it and before all later
        // items that start in its segment. An item that has ended by then can leave the sweep.
        let clocks = self.items.iter().flat_map(|item| self.clock_before(&item.by_segment[0]));
        let mut horizons = Vec::from_iter(clocks.copied());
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
}
