//! When each arena buffer is in use, in terms that hold for every interleaving of the lanes.

use smallvec::SmallVec;

use crate::graph::{Lists, Shape};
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
    /// For each segment that uses it: the segment, and where its clocks start.
    parts: SmallVec<[(u32, usize); 1]>,
}

pub(super) struct Lifetimes<'a> {
    /// In the order of their first steps.
    pub items: Vec<Item>,
    pub table: &'a Timetable,
    segments: &'a Segments,
    /// For each part, what has ended before all of its uses.
    opens: Vec<u32>,
    /// For each part, its last use on each lane.
    closes: Vec<u32>,
}

impl<'a> Lifetimes<'a> {
    pub fn new(shape: &Shape, device: usize, table: &'a Timetable, segments: &'a Segments) -> Self {
        let mut this =
            Self { items: Vec::new(), table, segments, opens: Vec::new(), closes: Vec::new() };
        // The steps jump about the graph, so what they need of it is first gathered in one place.
        let uses = Uses::new(shape, device);
        let mut item_of = vec![None; shape.buffers.list.len()];
        for (step, placed) in (0..).zip(&table.steps) {
            for buffer in uses.of(placed.op).map(|used| used.0 as usize) {
                let item = *item_of[buffer].get_or_insert_with(|| {
                    let (size, parts) = (uses.sizes[buffer], SmallVec::new());
                    this.items.push(Item {
                        buffer,
                        size,
                        first_step: step,
                        last_step: step,
                        last_lane: 0,
                        parts,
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
        if item.parts.last().is_none_or(|part| part.0 != segment) {
            item.parts.push((segment, self.opens.len()));
            self.opens.resize(self.opens.len() + width, u32::MAX);
            self.closes.resize(self.opens.len(), 0);
        }
        let at = item.parts[item.parts.len() - 1].1;
        for (open, &known) in self.opens[at..].iter_mut().zip(self.table.clock(step)) {
            // The cap takes the step itself out of its own clock.
            *open = known.min(step).min(*open);
        }
        self.closes[at + placed.lane as usize] = step + 1;
    }

    fn closed_by(&self, part: usize, clock: &[u32]) -> bool {
        self.closes[part..][..self.table.width].iter().zip(clock).all(|(close, open)| close <= open)
    }

    /// Whether every use of `first` ends before any use of `second` starts.
    pub fn precedes(&self, first: u32, second: u32) -> bool {
        let (first, second) = (&self.items[first as usize], &self.items[second as usize]);
        first.last_step < second.first_step
            && first.parts.iter().all(|&(early, closes)| {
                second.parts.iter().all(|&(late, opens)| match early == late {
                    true => self.closed_by(closes, &self.opens[opens..]),
                    false => self.segments.precedes(early, late),
                })
            })
    }

    /// For each item, those that it may not share bytes with; or `None` if finding them takes more
    /// than `most_tests` comparisons.
    pub fn conflicts(&self, mut most_tests: usize) -> Option<Lists> {
        let (width, is_bottleneck) = (self.table.width, self.segments.bottlenecks());
        // What has ended before this item, and before all later ones that start in its segment.
        let opens = |item: &Item| self.opens[item.parts[0].1..][..width].iter().copied();
        let mut horizons: Vec<_> = self.items.iter().flat_map(opens).collect();
        for (item, pair) in self.items.windows(2).enumerate().rev() {
            if pair[0].parts[0].0 == pair[1].parts[0].0 {
                (item * width..(item + 1) * width)
                    .for_each(|at| horizons[at] = horizons[at].min(horizons[at + width]));
            }
        }
        let (mut open, mut pairs) = (Vec::<u32>::new(), Vec::new());
        for item in 0..self.items.len() as u32 {
            most_tests = most_tests.checked_sub(open.len())?;
            let (segment, horizon) =
                (self.items[item as usize].parts[0].0, &horizons[item as usize * width..]);
            let is_over = |&(part, closes): &(u32, usize)| {
                is_bottleneck[part as usize] && (part < segment || self.closed_by(closes, horizon))
            };
            open.retain(|&earlier| {
                if !self.precedes(earlier, item) {
                    pairs.push((earlier, item));
                    return true;
                }
                !self.items[earlier as usize].parts.iter().all(is_over)
            });
            open.push(item);
        }
        Some(Lists::new(self.items.len(), pairs.iter().flat_map(|&(a, b)| [(a, b), (b, a)])))
    }

    /// The most bytes live at one step, and that step. The order of the steps is one of the
    /// interleavings, so no arena for these lanes can be smaller.
    pub fn peak(&self) -> (u64, u32) {
        let mut change = vec![0i128; self.table.steps.len() + 1];
        for item in &self.items {
            change[item.first_step as usize] += i128::from(item.size);
            change[item.last_step as usize + 1] -= i128::from(item.size);
        }
        let (mut live, mut peak) = (0, (0, 0));
        for (step, change) in (0..).zip(change) {
            live += change;
            if live as u64 > peak.0 {
                peak = (live as u64, step);
            }
        }
        peak
    }
}
