//! A plan on a device: kernels checked, arenas allocated, and what is known of each segment.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::bindings::{Bindings, Bound};
use super::dispatch::{self, Dispatch};
use super::prepare::prepare;
use super::resident::{self, Region};
use super::resolve::{self, Inputs, Resolver};
use super::seats::Seats;

use crate::device::Space;
use crate::driver::Estimate;
use crate::error::{Error, Result};
use crate::graph::{Body, Home, Op};

use crate::memory::{Grant, Need, Request};
use crate::plan::{Plan, Planned, duration};
use crate::runtime::Runtime;
use crate::schedule::{Segment, Step};

// Streams run a long pipeline of large copies 1 to 2% faster than a recording does, if the host has
// this much time for each command.
const LONG_PIPELINE: usize = 64;
const PIPELINE_US_PER_COMMAND: f64 = 40.0;

/// What a program's handles share, and its runs do not.
pub(super) struct Owned {
    loaded: Arc<Loaded>,
    /// The buffer index of each slot that an op uses, in order, and what was bound to it at load.
    pub slots: Vec<(usize, Option<Bound>)>,
}

pub(super) struct Loaded {
    pub runtime: Arc<Runtime>,
    pub plan: Plan,
    /// How the pools know its frames.
    pub frame_owner: Arc<str>,
    /// The indices of the scalars and lengths that an op uses.
    pub parameters: Vec<usize>,
    pub seats: Seats,
    pub parts: Vec<Part>,
}

/// What is known of a segment.
pub(super) struct Part {
    pub dispatches: Box<[Dispatch]>,
    /// With those of loops.
    pub commands: usize,
    /// How many of those a replay may have to update.
    pub varying: usize,
    /// It calls a user's closure, which may block.
    pub has_raw_call: bool,
    pub has_loop: bool,
    pub can_replay: bool,
    pub has_run: AtomicBool,
    pub duration: Estimate,
}

impl Part {
    fn new(
        resolver: Resolver<'_>,
        segment: &Segment,
        regions: &mut std::vec::IntoIter<Region>,
    ) -> Self {
        let steps = &resolver.plan.schedule.steps[segment.steps.clone()];
        let start = steps.first().map_or(0.0, |step| step.time_us.start);
        let end = steps.iter().map(|step| step.time_us.end).fold(start, f64::max);
        let dispatches = dispatch::lower(resolver.plan, segment, regions);
        let mut part = Self {
            dispatches: Box::default(),
            commands: 0,
            varying: 0,
            has_raw_call: false,
            has_loop: false,
            can_replay: resolver.plan.options.replay,
            has_run: AtomicBool::new(false),
            duration: Estimate::new(duration(end - start)),
        };
        part.take_in(resolver, &dispatches);
        let copies =
            steps.iter().filter(|step| matches!(resolver.plan.shape.op(step.op).body, Body::Copy));
        let copying_us: f64 = copies.map(|step| step.time_us.end - step.time_us.start).sum();
        let is_long_pipeline = part.commands >= LONG_PIPELINE
            && copying_us.min(end - start) >= PIPELINE_US_PER_COMMAND * part.commands as f64;
        part.can_replay &= part.has_loop || !is_long_pipeline;
        Self { dispatches, ..part }
    }

    fn take_in(&mut self, resolver: Resolver<'_>, dispatches: &[Dispatch]) {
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
                Body::Loop(..) => {
                    self.has_loop = true;
                    let inputs = resolver.body_inputs(dispatch);
                    self.take_in(resolver.body(dispatch, &inputs), &dispatch.body);
                }
                _ => {}
            }
        }
    }
}

/// The arena and the spill area of one run in flight.
fn seat_requests(plan: &Planned) -> [Request; 2] {
    let request = |what, space, bytes| {
        Request::untyped(&format!("{what} of {}", plan.shape.name()).into(), space, bytes)
    };
    [
        request("arena", Space::Device, plan.schedule.arena_bytes + plan.schedule.list_bytes),
        request("spill", Space::Pinned, plan.schedule.spill_bytes),
    ]
}

/// All that loading the plan allocates.
pub(super) fn need(plan: &Plan) -> Need {
    Need::of(&seat_requests(&plan.0), plan.0.options.in_flight)
}

impl Owned {
    /// Blocks.
    pub fn new(
        runtime: &Arc<Runtime>,
        plan: Plan,
        bindings: Bindings,
        grant: Grant,
    ) -> Result<Self> {
        let planned = &*plan.0;
        let (buffers, name) = (&planned.shape.buffers, planned.shape.name());
        let is_used_slot = |&index: &usize| {
            matches!(buffers.list[index].home, Home::Slot | Home::HostSlot)
                && planned.usage[index].used
        };
        let mut slots: Vec<_> =
            (0..buffers.list.len()).filter(is_used_slot).map(|index| (index, None)).collect();
        for bound in bindings.checked(planned, runtime)? {
            if let Ok(at) = slots.binary_search_by_key(&bound.slot.index(), |slot| slot.0) {
                slots[at].1 = Some(bound);
            }
        }
        let ops = planned.shape.dag.node_weights().take_while(|_| !buffers.parameters.is_empty());
        let mut parameters = Vec::from_iter(ops.flat_map(Op::parameters).map(|key| key.index()));
        parameters.sort_unstable();
        parameters.dedup();
        let defaults = buffers.parameters.iter().map(|parameter| parameter.default.unwrap_or(0));
        let inputs = &Inputs { parameters: defaults.collect(), ..Inputs::default() };
        let resolver =
            Resolver { plan: planned, inputs, arena: 0, spill: 0, status: 0, stamps: None };
        prepare(runtime.backend(), resolver)?;
        let device = runtime.backend().cooperative();
        let regions = device.map(|device| resident::load(device, planned)).transpose()?;
        let (regions, lists): (Vec<_>, Vec<_>) = regions.into_iter().flatten().unzip();
        let (segments, regions) = (planned.schedule.segments.iter(), &mut regions.into_iter());
        let parts = Vec::from_iter(segments.map(|segment| Part::new(resolver, segment, regions)));
        let [arena, spill] = seat_requests(planned);
        let arena = |_| Ok((grant.allocate(&arena)?, grant.allocate(&spill)?));
        let arenas = (0..planned.options.in_flight).map(arena).collect::<Result<Vec<_>>>()?;
        if let Some(device) = device.filter(|_| !lists.is_empty()) {
            let queue = runtime.driver.queue()?;
            for ((arena, _), (offset, bytes)) in
                arenas.iter().flat_map(|seat| lists.iter().map(move |it| (seat, it)))
            {
                // SAFETY: the arena has room for the lists, and nothing else has it yet.
                unsafe { device.write(queue.id, arena.address + offset, bytes) }?;
            }
        }
        let (seats, frame_owner) = (
            Seats::new(arenas, parts.len(), planned.has_status),
            format!("frames of {name}").into(),
        );
        let loaded =
            Loaded { runtime: runtime.clone(), plan, frame_owner, parameters, seats, parts };
        Ok(Self { loaded: Arc::new(loaded), slots })
    }
}

impl Deref for Owned {
    type Target = Arc<Loaded>;

    fn deref(&self) -> &Arc<Loaded> {
        &self.loaded
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.seats.close();
    }
}

impl Loaded {
    pub fn steps(&self, segment: usize) -> &[Step] {
        let schedule = &self.plan.0.schedule;
        &schedule.steps[schedule.segments[segment].steps.clone()]
    }

    /// The error that a library call or a region has left in a seat's status.
    pub fn failure(&self, status: u64) -> Result<()> {
        fn find(plan: &Planned, dispatches: &[Dispatch], status: u64) -> Result<()> {
            dispatches.iter().try_for_each(|dispatch| {
                let op = plan.shape.op(dispatch.ops[0]);
                let is_it = dispatch.tag() == (status >> 32) as u32;
                match (&op.body, plan.bodies.get(&dispatch.ops[0])) {
                    _ if is_it && dispatch.region.is_some() => {
                        Err(resident::failure(plan, &dispatch.ops, status as u32))
                    }
                    (_, Some(body)) => find(body, &dispatch.body, status),
                    (Body::Raw(code, _), _) if is_it => {
                        let pivot = (status as i32).max(1) as usize - 1;
                        code.failure.map_or(Ok(()), |failure| {
                            Err(Error::from(failure(pivot)).in_op(&op.label))
                        })
                    }
                    _ => Ok(()),
                }
            })
        }
        let mut parts = self.parts.iter().take_while(|_| status != 0);
        parts.try_for_each(|part| find(&self.plan.0, &part.dispatches, status))
    }

    /// Whether every other segment follows this one.
    pub fn is_first_alone(&self, segment: usize) -> bool {
        segment == 0 && self.plan.0.schedule.segments[1..].iter().all(|it| !it.after.is_empty())
    }

    pub fn first_op(&self, segment: usize) -> &Op {
        self.plan.0.shape.op(self.steps(segment)[0].op)
    }
}
