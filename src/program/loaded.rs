//! A plan on a device: kernels checked, arenas allocated, and what is known of each segment.

use std::ops::Deref;
use std::sync::Arc;

use super::dispatch::Dispatch;
use super::instances::InstancePool;
use super::prepare::{Functions, prepare};
use super::private_loops::private_loops;
use super::resident;
use super::resolve::{Inputs, Resolver};
use super::segment::LoadedSegment;
use super::status::STOPPED;

use crate::base::device::Space;
use crate::base::error::{Error, ErrorKind, Result};
use crate::graph::{Body, Op, Storage};
use crate::program::bindings::{Bindings, Bound};
use crate::program::ranks::Ranks;
use crate::program::ranks::agreement::Turn;

use crate::base::pending::block_on;
use crate::plan::{Plan, Planned};
use crate::runtime::Runtime;
use crate::runtime::memory::{Grant, Need, PoolAlloc, Request, make_room};
use crate::schedule::{Schedule, Step};

/// What a program's handles share, and its runs do not.
pub(super) struct Owned {
    loaded: Arc<Loaded>,
    /// The buffer index of each slot that an op uses, in order, and what was bound to it at load.
    pub slots: Vec<(usize, Option<Bound>)>,
}

pub(super) struct Loaded {
    /// The first of `devices`.
    pub runtime: Arc<Runtime>,
    pub devices: Arc<[Arc<Runtime>]>,
    /// Set if it has collectives.
    pub ranks: Option<Arc<Ranks>>,
    pub plan: Plan,
    /// How the pools know its frames.
    pub frame_owner: Arc<str>,
    /// The indices of the scalars and lengths that an op uses.
    pub parameters: Vec<usize>,
    pub instances: InstancePool,
    pub parts: Vec<LoadedSegment>,
    pub functions: Functions,
    pub private_loops: Vec<u32>,
    pub has_gates: bool,
}

fn request(plan: &Planned, what: &str, space: Space, bytes: u64) -> Request {
    Request::untyped(&format!("{what} of {}", plan.graph.name()).into(), space, bytes)
}

/// The first device's arena and the spill area, for one run in flight.
fn instance_requests(plan: &Planned) -> [Request; 2] {
    let Schedule { arenas, list_bytes, spill_bytes, .. } = &plan.schedule;
    [
        request(plan, "arena", Space::Device, arenas[0] + list_bytes),
        request(plan, "spill", Space::Pinned, *spill_bytes),
    ]
}

/// All that loading the plan allocates from the first device's pools.
pub(super) fn need(plan: &Plan) -> Need {
    Need::of(&instance_requests(&plan.0), plan.0.options.in_flight)
}

/// The arena of each device, and then the spill area. Blocks.
fn instance_memory(
    devices: &[Arc<Runtime>],
    plan: &Planned,
    grant: &Grant,
) -> Result<Vec<PoolAlloc>> {
    let [arena, spill] = instance_requests(plan);
    let others = devices.iter().zip(&plan.schedule.arenas).skip(1).map(|(device, &bytes)| {
        block_on(
            device.allocating(Ok(request(plan, "arena", Space::Device, bytes)), |_, block| block),
        )
    });
    [grant.allocate(&arena)].into_iter().chain(others).chain([grant.allocate(&spill)]).collect()
}

fn used_slots(
    plan: &Planned,
    bindings: Bindings,
    devices: &[Arc<Runtime>],
) -> Result<Vec<(usize, Option<Bound>)>> {
    let buffers = plan.graph.buffers.list.iter().zip(&plan.usage).enumerate();
    let used = buffers.filter(|(_, (info, usage))| {
        matches!(info.home, Storage::Slot | Storage::HostSlot) && usage.used
    });
    let mut slots = Vec::from_iter(used.map(|(index, _)| (index, None)));
    for bound in bindings.checked(plan, devices)? {
        if let Ok(at) = slots.binary_search_by_key(&bound.slot.index(), |slot| slot.0) {
            slots[at].1 = Some(bound);
        }
    }
    Ok(slots)
}

/// The ranks that the plan needs, if it needs any.
fn ranks_for(
    plan: &Planned,
    bindings: &Bindings,
    devices: &[Arc<Runtime>],
) -> Result<Option<Arc<Ranks>>> {
    let mut found = None;
    for op in plan.graph.dag.node_weights().filter(|op| matches!(op.body, Body::Collective(_))) {
        let unbound = || Error::invalid("a collective needs `Bindings::communicator`");
        let ranks = bindings.ranks.as_ref().ok_or_else(unbound);
        let owned = ranks.and_then(|it| {
            devices[op.device()].ensure_owns(&it.runtime, "communicator").map(|()| it)
        });
        found = Some(owned.map_err(|error| error.in_op(&op.label))?);
    }
    Ok(found.cloned())
}

impl Owned {
    /// Blocks.
    pub fn new(
        devices: Vec<Arc<Runtime>>,
        plan: Plan,
        bindings: Bindings,
        turn: Option<Turn>,
        grant: Grant,
    ) -> Result<Self> {
        let mut made = used_slots(&plan.0, bindings.clone(), &devices)
            .and_then(|slots| Ok((slots, Loaded::new(devices, &plan, &bindings, grant)?)));
        if let Some(turn) = turn {
            let parts =
                made.as_mut().map(|it| it.1.parts.iter_mut().filter(|part| part.has_collective));
            let mut parts = parts.map(Vec::from_iter).map_err(|error| error.clone());
            let own = parts
                .as_ref()
                .map(|parts| parts.iter().all(|part| part.can_replay))
                .map_err(Error::clone);
            let can_replay = turn.agree(&plan.0, own)?;
            parts.iter_mut().flatten().for_each(|part| part.can_replay = can_replay);
        }
        made.map(|(slots, loaded)| Self { loaded: Arc::new(loaded), slots })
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
        self.instances.close();
    }
}

impl Loaded {
    fn new(
        devices: Vec<Arc<Runtime>>,
        plan: &Plan,
        bindings: &Bindings,
        grant: Grant,
    ) -> Result<Self> {
        let (planned, runtime) = (&*plan.0, devices[0].clone());
        let (buffers, ranks) = (&planned.graph.buffers, ranks_for(planned, bindings, &devices)?);
        let ops = planned.graph.dag.node_weights().take_while(|_| !buffers.parameters.is_empty());
        let mut parameters = Vec::from_iter(ops.flat_map(Op::parameters).map(|key| key.index()));
        parameters.sort_unstable();
        parameters.dedup();

        let defaults = buffers.parameters.iter().map(|parameter| parameter.default.unwrap_or(0));
        let inputs = &Inputs { parameters: defaults.collect(), ..Inputs::default() };
        let (none_yet, mut functions) = (Functions::default(), Functions::default());
        let resolver = Resolver::has_no_instance(planned, inputs, &none_yet);
        devices.iter().try_for_each(|device| make_room(device.backend()))?;
        prepare(&devices, resolver, &mut functions)?;
        let cooperative = runtime.backend().cooperative();
        let regions = cooperative.map(|device| resident::load(device, planned)).transpose()?;
        let (regions, lists): (Vec<_>, Vec<_>) = regions.into_iter().flatten().unzip();
        let (segments, regions) = (planned.schedule.segments.iter(), &mut regions.into_iter());
        let parts =
            Vec::from_iter(segments.map(|segment| LoadedSegment::new(resolver, segment, regions)));

        let blocks = (0..planned.options.in_flight)
            .map(|_| instance_memory(&devices, planned, &grant))
            .collect::<Result<Vec<_>>>()?;
        if let Some(device) = cooperative.filter(|_| !lists.is_empty()) {
            let queue = runtime.reactor.take_stream()?;
            for (instance, (offset, bytes)) in
                blocks.iter().flat_map(|instance| lists.iter().map(move |it| (instance, it)))
            {
                // SAFETY: the arena has room for the lists, and nothing else has it yet.
                unsafe { device.write(queue.id, instance[0].address + offset, bytes) }?;
            }
        }
        let instances = InstancePool::new(blocks, planned);
        let first_ops =
            planned.schedule.segments.iter().map(|it| planned.schedule.steps[it.steps.start].op);
        let has_gates =
            first_ops.map(|op| planned.graph.op(op)).any(|op| matches!(op.body, Body::Gate));
        let frame_owner = format!("frames of {}", planned.graph.name()).into();
        Ok(Self {
            runtime,
            devices: devices.into(),
            ranks,
            plan: plan.clone(),
            frame_owner,
            parameters,
            instances,
            parts,
            functions,
            private_loops: private_loops(planned),
            has_gates,
        })
    }

    pub fn steps(&self, segment: usize) -> &[Step] {
        let schedule = &self.plan.0.schedule;
        &schedule.steps[schedule.segments[segment].steps.clone()]
    }

    /// The error that a library call, a loop or a region has left in an instance's status.
    pub fn failure(&self, status: u64) -> Result<()> {
        fn find(plan: &Planned, dispatches: &[Dispatch], status: u64) -> Result<()> {
            dispatches.iter().try_for_each(|dispatch| {
                let op = plan.graph.op(dispatch.ops[0]);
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
        if status as u32 == STOPPED {
            return Err(ErrorKind::Cancelled { reason: "`cancel` was called" }.into());
        }
        let mut parts = self.parts.iter().take_while(|_| status != 0);
        parts.try_for_each(|part| find(&self.plan.0, &part.dispatches, status))
    }

    /// Whether every other segment follows this one.
    pub fn is_first_alone(&self, segment: usize) -> bool {
        segment == 0 && self.plan.0.schedule.segments[1..].iter().all(|it| !it.after.is_empty())
    }

    pub fn first_op(&self, segment: usize) -> &Op {
        self.plan.0.graph.op(self.steps(segment)[0].op)
    }
}
