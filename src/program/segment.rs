//! One segment of a loaded plan: its dispatches, and what decides how they are submitted.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use super::dispatch::{self, Dispatch, is_near};
use super::replay::Variation;
use super::resolve::{self, Resolver};
use super::slot_uses::SlotUses;
use crate::graph::{Body, Op};
use crate::plan::cost::{self, Class};
use crate::plan::{duration, snapshot_bytes};
use crate::profile::ReplayMiss;
use crate::runtime::reactor::Estimate;
use crate::schedule::Segment;

// Streams run a long pipeline of large copies 1 to 2% faster than a recording does, if the host has
// this much time for each command.
const LONG_PIPELINE: usize = 64;
const PIPELINE_US_PER_COMMAND: f64 = 40.0;
/// A shorter upload gains less from a queue than the event costs.
const MIN_UPLOAD_US: f64 = 100.0;

pub(super) struct LoadedSegment {
    pub dispatches: Box<[Dispatch]>,
    /// How many commands it has, counting those of loops' bodies.
    pub commands: usize,
    /// How many block tasks its regions have.
    pub tasks: usize,
    /// Whether a recording of it has kernels, besides any for its copies.
    pub has_kernels: bool,
    /// Whether an op sets or follows a device length. On streams the host must then wait for the device.
    pub has_device_length: bool,
    /// Whether it calls a closure, a library or NCCL, any of which may block.
    pub has_raw_call: bool,
    pub has_loop: bool,
    pub has_collective: bool,
    /// Whether it has nothing but uploads, and long ones.
    pub is_upload: bool,
    /// Why it is never run as a CUDA Graph, if it is not.
    pub never_replays: Option<ReplayMiss>,
    /// Found along with its first recording.
    pub variation: OnceLock<Variation>,
    pub has_run: AtomicBool,
    pub slot_uses: SlotUses,
    /// Whether it uses a slot, or follows a segment that does.
    pub follows_slot: bool,
    /// Set if it is a checkpoint with memory of its own.
    pub snapshot_bytes: Option<u64>,
    /// The last such segment that it follows.
    pub last_snapshot: Option<usize>,
    /// How long it takes on the device: the plan's guess at first, and then learnt from runs.
    pub duration: Estimate,
}

impl LoadedSegment {
    pub fn new(resolver: Resolver<'_>, segment: &Segment, has_resident: bool) -> Self {
        let steps = &resolver.plan.schedule.steps[segment.steps.clone()];
        let start = steps.first().map_or(0.0, |step| step.time_us.start);
        let end = steps.iter().map(|step| step.time_us.end).fold(start, f64::max);
        let dispatches = dispatch::lower(resolver.plan, segment, has_resident);
        let graph = &resolver.plan.graph;
        let mut loaded = Self {
            dispatches: Box::default(),
            commands: 0,
            tasks: dispatches.iter().filter(|it| it.region.is_some()).map(|it| it.ops.len()).sum(),
            has_kernels: false,
            has_device_length: false,
            has_raw_call: false,
            has_loop: false,
            has_collective: false,
            is_upload: (end - start >= MIN_UPLOAD_US || resolver.plan.options.always_cuts)
                && steps.iter().all(|step| cost::class(graph, graph.op(step.op)) == Class::Upload),
            never_replays: (!resolver.plan.options.replay).then_some(ReplayMiss::Disabled),
            variation: OnceLock::new(),
            has_run: AtomicBool::new(false),
            slot_uses: SlotUses::default(),
            follows_slot: false,
            snapshot_bytes: snapshot_bytes(graph, graph.op(steps[0].op)),
            last_snapshot: None,
            duration: Estimate::new(duration(end - start)),
        };
        loaded.forbid(loaded.snapshot_bytes.is_some(), ReplayMiss::Checkpoint);
        loaded.tally(resolver, &dispatches);
        let copies =
            steps.iter().filter(|step| matches!(resolver.plan.graph.op(step.op).body, Body::Copy));
        let copying_us: f64 = copies.map(|step| step.time_us.end - step.time_us.start).sum();
        let is_long_pipeline = loaded.commands >= LONG_PIPELINE
            && copying_us.min(end - start) >= PIPELINE_US_PER_COMMAND * loaded.commands as f64;
        loaded.forbid(
            is_long_pipeline && !loaded.has_loop && !loaded.has_device_length,
            ReplayMiss::LongPipeline,
        );
        // A CUDA Graph is built for the first device only.
        loaded.forbid(
            dispatches.iter().any(|dispatch| dispatch.device != 0),
            ReplayMiss::SeveralDevices,
        );
        Self { dispatches, ..loaded }
    }

    /// Keeps the segment on streams if `applies`. The first reason stays.
    pub fn forbid(&mut self, applies: bool, reason: ReplayMiss) {
        self.never_replays = self.never_replays.or(applies.then_some(reason));
    }

    /// Counts the commands of `dispatches` and of their loops' bodies, and notes their kinds.
    fn tally(&mut self, resolver: Resolver<'_>, dispatches: &[Dispatch]) {
        for dispatch in dispatches {
            let op = resolver.op(dispatch);
            self.commands += resolve::command_count(op);
            let follows_device = |op: &Op| op.device_lengths().next().is_some();
            let follows_device = !resolver.inputs.parameters().is_empty()
                && dispatch.ops.iter().any(|&op| follows_device(resolver.plan.graph.op(op)));
            self.has_device_length |= follows_device;
            self.has_kernels |= dispatch.ops.len() > 1 || dispatch.region.is_some();
            match &op.body {
                Body::Launch { launches, .. } => {
                    self.has_kernels = true;
                    let is_frozen = follows_device && launches[0].has_frozen_numbers();
                    self.forbid(is_frozen, ReplayMiss::DeviceLength);
                }
                Body::SetLength(_) => (self.has_kernels, self.has_device_length) = (true, true),
                Body::Copy => {
                    let is_near = op.accesses.iter().all(|end| is_near(resolver.plan, op, end));
                    self.forbid(follows_device && !is_near, ReplayMiss::DeviceLength);
                }
                Body::Raw(code, _) => {
                    self.has_raw_call = true;
                    self.forbid(!code.capturable, ReplayMiss::NotCapturable);
                    self.forbid(follows_device, ReplayMiss::DeviceLength);
                }
                Body::Collective(_) => (self.has_raw_call, self.has_collective) = (true, true),
                Body::Loop(_) => {
                    (self.has_loop, self.has_kernels) = (true, true);
                    let places = resolver.body_places(dispatch);
                    self.tally(resolver.body(dispatch, &places), &dispatch.body);
                }
                _ => {}
            }
        }
    }
}
