//! A schedule under construction. A vector clock for each step drops the waits that others imply.

use std::ops::Range;

use smallvec::SmallVec;

use crate::schedule::{ResidentSteps, Segment, Step};

/// The steps that must happen before an op. None of them happens before another.
pub(super) type Needs = SmallVec<[u32; 8]>;

#[derive(Clone)]
pub(super) struct Timetable {
    pub steps: Vec<Step>,
    pub segments: Vec<Segment>,
    /// The number of lanes.
    pub width: usize,
    /// Lanes below this are streams, and the rest are blocks of resident kernels.
    pub streams: usize,
    pub regions: Vec<ResidentSteps>,
    /// A vector clock for each step. Its entry for a lane is 1 + the index of the last step on that
    /// lane, in the same segment, that must have ended when this step has. 0 means none.
    clocks: Vec<u32>,
    step_of: Vec<u32>,
    /// The last step of each lane in the current segment.
    last: Vec<Option<u32>>,
    /// When the last step of each lane ends.
    free_at: Vec<f64>,
    segment_ends: Vec<f64>,
}

impl Timetable {
    pub fn new(ops: usize, width: usize) -> Self {
        Self {
            steps: Vec::with_capacity(ops),
            segments: Vec::new(),
            width,
            streams: width,
            regions: Vec::new(),
            clocks: Vec::with_capacity(ops * width),
            step_of: vec![0; ops],
            last: vec![None; width],
            free_at: vec![0.0; width],
            segment_ends: Vec::new(),
        }
    }

    /// The ops one after another, taking no time, in one segment.
    pub fn serial(order: &[u32]) -> Self {
        let mut table = Self::new(order.len(), 1);
        table.begin_segment(Vec::new());
        order.iter().for_each(|&op| table.append(op, 0, &Needs::new(), 0.0..0.0));
        table
    }

    /// Starts a segment on empty lanes, and returns the time at which it can begin.
    pub fn begin_segment(&mut self, after: Vec<u32>) -> f64 {
        let start =
            after.iter().map(|&other| self.segment_ends[other as usize]).fold(0.0, f64::max);
        self.segments.push(Segment { steps: self.steps.len()..self.steps.len(), after });
        self.segment_ends.push(start);
        self.last.fill(None);
        self.free_at.fill(0.0);
        start
    }

    pub fn last_on(&self, lane: usize) -> Option<u32> {
        self.last[lane]
    }

    pub fn free_at(&self, lane: usize) -> f64 {
        self.free_at[lane]
    }

    /// When the first of these lanes is free, or `now` if one is free by then.
    pub fn first_free(&self, lanes: Range<usize>, now: f64) -> f64 {
        let times = &self.free_at[lanes];
        match times.iter().any(|&time| time <= now) {
            true => now,
            false => times.iter().copied().fold(f64::INFINITY, f64::min),
        }
    }

    /// Those of these lanes that are free at `now`, and whose last step is `step` or a later one.
    pub fn free_after(
        &self,
        lanes: Range<usize>,
        now: f64,
        step: Option<u32>,
    ) -> impl Iterator<Item = usize> {
        let all = lanes.clone().zip(&self.last[lanes.clone()]).zip(&self.free_at[lanes]);
        all.filter(move |&((_, &last), &time)| last >= step && time <= now)
            .map(|((lane, _), _)| lane)
    }

    pub fn clock(&self, step: u32) -> &[u32] {
        &self.clocks[step as usize * self.width..][..self.width]
    }

    /// True if `other` is `step` or happens before it. Both must be in the same segment.
    pub fn has_seen(&self, step: u32, other: u32) -> bool {
        step >= other && self.clock(step)[self.steps[other as usize].lane as usize] > other
    }

    /// The smallest set of steps to wait for, in order to run after all of `ops`.
    pub fn needs(&self, ops: impl Iterator<Item = u32>) -> Needs {
        let mut needs = Needs::new();
        for step in ops.map(|op| self.step_of[op as usize]) {
            if !needs.iter().any(|&need| self.has_seen(need, step)) {
                needs.retain(|&mut need| !self.has_seen(step, need));
                needs.push(step);
            }
        }
        needs
    }

    /// The needs that the next step on `lane` would have to wait for.
    pub fn unmet(&self, lane: usize, needs: &Needs) -> impl Iterator<Item = u32> {
        let last = self.last[lane];
        needs
            .iter()
            .copied()
            .filter(move |&need| !last.is_some_and(|last| self.has_seen(last, need)))
    }

    pub fn append(&mut self, op: u32, lane: usize, needs: &Needs, time_us: Range<f64>) {
        let step = self.steps.len() as u32;
        let waits: SmallVec<[u32; 2]> = self.unmet(lane, needs).collect();
        let start = self.clocks.len();
        match self.last[lane].map(|last| last as usize * self.width) {
            Some(last) => self.clocks.extend_from_within(last..last + self.width),
            None => self.clocks.resize(start + self.width, 0),
        }
        let (earlier, clock) = self.clocks.split_at_mut(start);
        for &other in &waits {
            let known = &earlier[other as usize * self.width..];
            clock.iter_mut().zip(known).for_each(|(ours, &theirs)| *ours = theirs.max(*ours));
        }
        clock[lane] = step + 1;
        self.step_of[op as usize] = step;
        self.last[lane] = Some(step);
        self.free_at[lane] = time_us.end;
        if let (Some(segment), Some(end)) = (self.segments.last_mut(), self.segment_ends.last_mut())
        {
            segment.steps.end += 1;
            *end = end.max(time_us.end);
        }
        self.steps.push(Step { op, lane: lane as u32, waits, time_us });
    }

    pub fn makespan_us(&self) -> f64 {
        self.segment_ends.iter().copied().fold(0.0, f64::max)
    }

    /// Drops unused lanes and renumbers the rest from 0. This discards the clocks, so nothing can
    /// be appended or packed afterwards.
    pub fn compact_lanes(&mut self) {
        let mut in_use = vec![false; self.width];
        let lanes = self.steps.iter_mut().map(|step| &mut step.lane);
        let mut lanes =
            Vec::from_iter(lanes.chain(self.regions.iter_mut().map(|it| &mut it.stream)));
        lanes.iter().for_each(|lane| in_use[**lane as usize] = true);
        let count = |lanes: usize| in_use[..lanes].iter().filter(|&&used| used).count();
        let numbers: Vec<_> = (0..self.width).map(|lane| count(lane) as u32).collect();
        lanes.iter_mut().for_each(|lane| **lane = numbers[**lane as usize]);
        (self.width, self.streams, self.clocks) =
            (count(self.width), count(self.streams), Vec::new());
    }
}
