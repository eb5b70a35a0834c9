//! One segment of a loaded plan: its dispatches, and what decides how they are submitted.

use std::sync::atomic::AtomicBool;

use super::dispatch::{self, Dispatch};
use super::resident::LoadedRegion;
use super::resolve::{self, Resolver};
use crate::graph::Body;
use crate::plan::duration;
use crate::runtime::reactor::Estimate;
use crate::schedule::Segment;

// Streams run a long pipeline of large copies 1 to 2% faster than a recording does, if the host has
// this much time for each command.
const LONG_PIPELINE: usize = 64;
const PIPELINE_US_PER_COMMAND: f64 = 40.0;

pub(super) struct LoadedSegment {
    pub dispatches: Box<[Dispatch]>,
    /// How many commands it has, counting those of loops' bodies.
    pub commands: usize,
    /// How many of the commands depend on a run's inputs, so that a replay may have to update them.
    pub varying: usize,
    /// Whether it calls a closure, a library or NCCL, any of which may block.
    pub has_raw_call: bool,
    pub has_loop: bool,
    pub has_collective: bool,
    /// Whether it may be run as a CUDA Graph.
    pub can_replay: bool,
    pub has_run: AtomicBool,
    /// How long it takes on the device: the plan's guess at first, and then learnt from runs.
    pub duration: Estimate,
}

impl LoadedSegment {
    pub fn new(
        resolver: Resolver<'_>,
        segment: &Segment,
        regions: &mut std::vec::IntoIter<LoadedRegion>,
    ) -> Self {
        let steps = &resolver.plan.schedule.steps[segment.steps.clone()];
        let start = steps.first().map_or(0.0, |step| step.time_us.start);
        let end = steps.iter().map(|step| step.time_us.end).fold(start, f64::max);
        let dispatches = dispatch::lower(resolver.plan, segment, regions);
        let mut loaded = Self {
            dispatches: Box::default(),
            commands: 0,
            varying: 0,
            has_raw_call: false,
            has_loop: false,
            has_collective: false,
            can_replay: resolver.plan.options.replay,
            has_run: AtomicBool::new(false),
            duration: Estimate::new(duration(end - start)),
        };
        loaded.tally(resolver, &dispatches);
        let copies =
            steps.iter().filter(|step| matches!(resolver.plan.graph.op(step.op).body, Body::Copy));
        let copying_us: f64 = copies.map(|step| step.time_us.end - step.time_us.start).sum();
        let is_long_pipeline = loaded.commands >= LONG_PIPELINE
            && copying_us.min(end - start) >= PIPELINE_US_PER_COMMAND * loaded.commands as f64;
        loaded.can_replay &= loaded.has_loop || !is_long_pipeline;
        // A CUDA Graph is built for the first device only.
        loaded.can_replay &= dispatches.iter().all(|dispatch| dispatch.device == 0);
        Self { dispatches, ..loaded }
    }

    /// Counts the commands of `dispatches` and of their loops' bodies, and notes their kinds.
    fn tally(&mut self, resolver: Resolver<'_>, dispatches: &[Dispatch]) {
        for dispatch in dispatches {
            let op = resolver.op(dispatch);
            let count = resolve::command_count(op);
            self.commands += count;
            self.varying += if resolve::varies(resolver.plan, dispatch) { count } else { 0 };
            match &op.body {
                Body::Raw(code, _) => {
                    self.has_raw_call = true;
                    self.can_replay &= code.capturable;
                }
                Body::Collective(_) => (self.has_raw_call, self.has_collective) = (true, true),
                Body::Loop(..) => {
                    self.has_loop = true;
                    let inputs = resolver.body_inputs(dispatch);
                    self.tally(resolver.body(dispatch, &inputs), &dispatch.body);
                }
                _ => {}
            }
        }
    }
}
