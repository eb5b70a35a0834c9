//! The happens-before relation of a schedule, rebuilt from its lanes, waits and segments.

use fixedbitset::FixedBitSet;
use smallvec::SmallVec;

use super::{ensure, unsound};
use crate::base::error::Result;
use crate::graph::{GraphData, Op};
use crate::schedule::Schedule;

/// In `step_of`, an op whose step has not been found yet.
const NO_STEP: usize = usize::MAX;

/// A set of steps, reduced to the last one on each lane of each segment.
pub(super) type Latest = SmallVec<[usize; 2]>;

pub(super) struct Order<'a> {
    pub graph: &'a GraphData,
    pub schedule: &'a Schedule,
    pub step_of: Vec<usize>,
    segment_of: Vec<usize>,
    earlier_segments: Vec<FixedBitSet>,
    /// Each step's position on its lane within its segment, from 1.
    position: Vec<u32>,
    /// For each step and lane, how many of the lane's steps have ended when it starts.
    ended: Vec<u32>,
}

impl<'a> Order<'a> {
    /// Also proves that the schedule cannot deadlock: every wait is for an earlier step.
    pub fn new(graph: &'a GraphData, schedule: &'a Schedule) -> Result<Self> {
        let (steps, lanes) = (&schedule.steps, schedule.lanes);
        ensure(steps.len() == graph.dag.node_count(), "the steps are not one for each op")?;
        ensure(schedule.offsets.len() == graph.buffers.list.len(), "a buffer has no offset")?;
        let mut this = Self {
            graph,
            schedule,
            step_of: vec![NO_STEP; steps.len()],
            segment_of: Vec::new(),
            earlier_segments: Vec::new(),
            position: Vec::new(),
            ended: vec![0; steps.len() * lanes],
        };
        for (index, segment) in schedule.segments.iter().enumerate() {
            let follows_on = segment.steps.start == this.position.len();
            ensure(
                follows_on && segment.steps.end <= steps.len(),
                "segments skip or repeat steps",
            )?;
            let mut earlier = FixedBitSet::with_capacity(index);
            for &other in &segment.after {
                ensure((other as usize) < index, "a segment waits for a later one")?;
                earlier.insert(other as usize);
                earlier.union_with(&this.earlier_segments[other as usize]);
            }
            this.earlier_segments.push(earlier);
            this.walk_segment(index)?;
        }
        ensure(this.position.len() == steps.len(), "a step is in no segment")?;
        Ok(this)
    }

    fn walk_segment(&mut self, segment: usize) -> Result<()> {
        let (steps, lanes) = (&self.schedule.steps, self.schedule.lanes);
        let range = self.schedule.segments[segment].steps.clone();
        let mut previous: Vec<Option<usize>> = vec![None; lanes];
        for at in range.clone() {
            let (op, lane) = (steps[at].op as usize, steps[at].lane as usize);
            ensure(self.step_of.get(op) == Some(&NO_STEP), "an op is unknown or runs twice")?;
            ensure(lane < lanes, "a step is on a lane that does not exist")?;
            ensure(
                range.len() == 1 || !self.op(at).is_on_host(),
                "a lane would wait for the host",
            )?;
            self.step_of[op] = at;
            self.segment_of.push(segment);
            self.position.push(previous[lane].map_or(1, |step| self.position[step] + 1));
            for other in steps[at].waits.iter().map(|&wait| wait as usize).chain(previous[lane]) {
                ensure((range.start..at).contains(&other), "a wait is not for an earlier step")?;
                for lane in 0..lanes {
                    let is_its_lane = lane == steps[other].lane as usize;
                    let known = if is_its_lane {
                        self.position[other]
                    } else {
                        self.ended[other * lanes + lane]
                    };
                    self.ended[at * lanes + lane] = self.ended[at * lanes + lane].max(known);
                }
            }
            previous[lane] = Some(at);
        }
        Ok(())
    }

    pub fn op(&self, step: usize) -> &'a Op {
        self.graph.op(self.schedule.steps[step].op)
    }

    fn track(&self, step: usize) -> (usize, usize) {
        (self.segment_of[step], self.schedule.steps[step].lane as usize)
    }

    /// Adds a step that is no earlier than any in `latest`.
    pub fn keep_latest(&self, latest: &mut Latest, step: usize) {
        match latest.iter_mut().find(|other| self.track(**other) == self.track(step)) {
            Some(other) => *other = step.max(*other),
            None => latest.push(step),
        }
    }

    /// Whether step `first` happens before step `second`.
    pub fn precedes(&self, first: usize, second: usize) -> bool {
        let (segment, lane) = self.track(first);
        match segment == self.segment_of[second] {
            true => self.ended[second * self.schedule.lanes + lane] >= self.position[first],
            false => self.earlier_segments[self.segment_of[second]].contains(segment),
        }
    }

    /// Fails unless step `first` happens before step `second`. `because` says why it must.
    pub fn require(&self, first: usize, second: usize, because: impl Fn() -> String) -> Result<()> {
        if self.precedes(first, second) {
            return Ok(());
        }
        let (first, second) = (self.op(first), self.op(second));
        Err(unsound(format!("`{second}` may start before `{first}` ends, but {}", because())))
    }
}
