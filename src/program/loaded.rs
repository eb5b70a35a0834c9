//! Loads a plan on its devices: checks its kernels, allocates its arenas and lowers its segments.

use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::arenas;
use super::dispatch::Dispatch;
use super::frame::FrameUses;
use super::functions::Functions;
use super::inputs::Inputs;
use super::instances::{Instance, InstanceMemory, InstancePool, Reuse};
use super::map::Siblings;
use super::pages;
use super::prepare::prepare;
use super::private_loops::private_loops;
use super::replay::Recorders;
use super::resident::{self, Regions};
use super::resolve::{Level, Resolver};
use super::segment::LoadedSegment;
use super::slot_uses::SlotUses;
use super::status::{DeviceFailure, STOPPED};

use crate::base::error::{Error, ErrorKind, Result};
use crate::graph::{Body, Key, Op, PageList, Storage, Variable};
use crate::program::bindings::{Bindings, Bound};
use crate::program::ranks::Ranks;
use crate::program::ranks::agreement::Agreement;

use crate::plan::{Plan, Planned};
use crate::profile::ReplayMiss;
use crate::runtime::Runtime;
use crate::runtime::memory::{Grant, Request, make_room};
use crate::runtime::reactor::Queue;
use crate::runtime::shared_arena::Share;
use crate::schedule::Step;

/// What the clones of a `Program` share. Runs do not hold it, so its drop means that no more runs
/// can be started.
pub(super) struct ProgramOwner {
    loaded: Arc<LoadedProgram>,
    /// For each of [`LoadedProgram::slots`].
    pub bound_at_load: Vec<Option<Bound>>,
    pub siblings: Siblings,
}

/// What a program shares with its runs, which may outlive it.
pub(super) struct LoadedProgram {
    /// The first of `devices`.
    pub runtime: Arc<Runtime>,
    pub devices: Arc<[Arc<Runtime>]>,
    /// Set if the plan has collectives.
    pub ranks: Option<Arc<Ranks>>,
    pub plan: Plan,
    /// The name under which the memory pools account for the program's frames.
    pub frame_owner: Arc<str>,
    pub frame_uses: FrameUses,
    /// The indices of the scalars that an op uses.
    pub scalars: Vec<usize>,
    pub device_lengths: Vec<Variable>,
    /// The buffer indices of the slots that an op uses, sorted. Each run needs a buffer bound to each.
    pub slots: Vec<usize>,
    pub page_lists: Vec<PageList>,
    pub channels: Vec<Key>,
    pub recorders: Arc<Recorders>,
    pub instances: InstancePool,
    /// The number that a profile gives its first arena. Above 0 for a sibling.
    pub first_arena: AtomicU32,
    /// The uploads of its runs, and of its siblings'. Side by side they would share the link and end together,
    /// and leave it idle while all those runs compute.
    pub uploads: OnceLock<Arc<Queue>>,
    /// Set if the arenas are in the executor's shared block: what a run asks for if that is busy.
    pub own_arena: Option<Request>,
    pub segments: Vec<LoadedSegment>,
    pub functions: Functions,
    pub regions: Regions,
    /// The loops that may end early once their run is dropped, by op, sorted.
    pub private_loops: Vec<u32>,
    pub has_gates: bool,
    /// Whether the segments are all on the device, one after another, with no checkpoint.
    pub is_chain: bool,
}

fn used_slots(plan: &Planned) -> Vec<usize> {
    let buffers = plan.graph.buffers.list.iter().zip(&plan.usage).enumerate();
    let used = buffers.filter(|(_, (info, usage))| {
        matches!(info.storage, Storage::Slot | Storage::HostSlot) && usage.used
    });
    used.map(|(buffer, _)| buffer).collect()
}

fn is_chain(Planned { graph, schedule, .. }: &Planned) -> bool {
    !schedule.segments.is_empty()
        && schedule.segments.iter().enumerate().all(|(at, segment)| {
            let op = graph.op(schedule.steps[segment.steps.start].op);
            let follows_on = at == 0 || segment.after.contains(&(at as u32 - 1));
            follows_on && !op.is_on_host() && !matches!(op.body, Body::Checkpoint)
        })
}

/// What is bound to each slot in use.
fn bound_at_load(
    plan: &Planned,
    bindings: Bindings,
    devices: &[Arc<Runtime>],
) -> Result<Vec<Option<Bound>>> {
    let slots = used_slots(plan);
    let mut all = vec![None; slots.len()];
    for bound in bindings.checked(plan, devices)? {
        if let Ok(at) = slots.binary_search(&bound.slot.index()) {
            all[at] = Some(bound);
        }
    }
    Ok(all)
}

/// The communicator that the plan's collectives use, if it has any.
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

impl ProgramOwner {
    /// Loads the plan, and agrees on it with the other ranks if there are any. Blocks.
    pub fn new(
        devices: Vec<Arc<Runtime>>,
        plan: Plan,
        bindings: Bindings,
        agreement: Option<Agreement>,
        grant: Grant,
    ) -> Result<Self> {
        let mut loaded = bound_at_load(&plan.0, bindings.clone(), &devices).and_then(|slots| {
            devices.iter().try_for_each(|device| make_room(device.backend()))?;
            let allocate = |devices: &[_]| arenas::allocate(devices, &plan.0, &grant);
            Ok((
                slots,
                LoadedProgram::new(devices, &plan, &bindings, Functions::default(), allocate)?,
            ))
        });
        if let Some(agreement) = agreement {
            let segments = loaded
                .as_mut()
                .map(|it| it.1.segments.iter_mut().filter(|segment| segment.has_collective));
            let mut segments = segments.map(Vec::from_iter).map_err(|error| error.clone());
            let own = segments
                .as_ref()
                .map(|segments| segments.iter().all(|segment| segment.never_replays.is_none()))
                .map_err(Error::clone);
            let can_replay = agreement.reach(&plan.0, own)?;
            segments
                .iter_mut()
                .flatten()
                .for_each(|segment| segment.forbid(!can_replay, ReplayMiss::NotCapturable));
        }
        loaded.map(|(bound_at_load, loaded)| Self {
            loaded: Arc::new(loaded),
            bound_at_load,
            siblings: Siblings::default(),
        })
    }

    /// Loads the plan if its kernels are loaded and spare memory serves. That does not block, provided that
    /// the plan has one instance and no resident regions, and its raw calls have been prepared before.
    pub fn at_once(runtime: &Arc<Runtime>, plan: &Plan) -> Option<Result<Self>> {
        let functions = Functions::prepared(runtime.backend(), &plan.0)?;
        let memory = vec![arenas::reuse(runtime, &plan.0)?];
        let loaded =
            LoadedProgram::new(vec![runtime.clone()], plan, &Bindings::new(), functions, |_| {
                Ok((memory, None))
            });
        Some(loaded.map(|loaded| Self {
            bound_at_load: vec![None; loaded.slots.len()],
            loaded: Arc::new(loaded),
            siblings: Siblings::default(),
        }))
    }
}

impl Deref for ProgramOwner {
    type Target = Arc<LoadedProgram>;

    fn deref(&self) -> &Arc<LoadedProgram> {
        &self.loaded
    }
}

impl Drop for ProgramOwner {
    fn drop(&mut self) {
        self.instances.close();
    }
}

impl LoadedProgram {
    fn new(
        devices: Vec<Arc<Runtime>>,
        plan: &Plan,
        bindings: &Bindings,
        mut functions: Functions,
        allocate: impl FnOnce(&[Arc<Runtime>]) -> Result<(Vec<InstanceMemory>, Option<Share>)>,
    ) -> Result<Self> {
        let (planned, runtime) = (&*plan.0, devices[0].clone());
        let (buffers, ranks) = (&planned.graph.buffers, ranks_for(planned, bindings, &devices)?);
        let ops = planned.graph.dag.node_weights().take_while(|_| !buffers.parameters.is_empty());
        let mut scalars = Vec::from_iter(ops.flat_map(Op::scalars).map(|key| key.index()));
        scalars.sort_unstable();
        scalars.dedup();
        let lengths = || buffers.parameters.iter().map(|parameter| parameter.length);
        let bounds = Vec::from_iter(lengths().map(|length| length.map_or(0, |it| it.max)));
        let inputs = &Inputs::new(&bounds, 0);
        let none_yet = Functions::default();
        let resolver = Resolver::without_instance(planned, inputs, &none_yet);
        prepare(&devices, resolver, &mut functions)?;
        let has_resident = runtime.backend().resident().is_some();
        let segments = planned.schedule.segments.iter();
        let mut segments =
            Vec::from_iter(segments.map(|it| LoadedSegment::new(resolver, it, has_resident)));
        let can_record = runtime.backend().can_record();
        segments.iter_mut().for_each(|segment| segment.forbid(!can_record, ReplayMiss::Declined));
        let (slots, page_lists) = (used_slots(planned), pages::lists(planned));
        // A twin gets a slice of all that it declares, which no other thread may use meanwhile.
        let keeps_to_pages = !page_lists.is_empty()
            && !devices.iter().any(|device| device.backend().runs_twins_at_once());
        for (at, segment) in planned.schedule.segments.iter().enumerate() {
            let slot_uses = SlotUses::new(planned, segment, &slots, keeps_to_pages);
            segments[at].follows_slot = !slot_uses.is_empty()
                || segment.after.iter().any(|&earlier| segments[earlier as usize].follows_slot);
            segments[at].slot_uses = slot_uses;
            let last_checkpoint = |&earlier: &u32| match segments[earlier as usize].snapshot_bytes {
                Some(_) => Some(earlier as usize),
                None => segments[earlier as usize].last_snapshot,
            };
            segments[at].last_snapshot = segment.after.iter().filter_map(last_checkpoint).max();
        }

        let (memory, share) = allocate(&devices)?;
        let own_arena = share.is_some().then(|| arenas::one_arena(planned));
        let first_ops =
            planned.schedule.segments.iter().map(|it| planned.schedule.steps[it.steps.start].op);
        let has_gates =
            first_ops.map(|op| planned.graph.op(op)).any(|op| matches!(op.body, Body::Gate));
        let reuse = if ranks.is_some() { Reuse::RoundRobin } else { Reuse::SameFrame };
        let channels =
            Vec::from_iter(buffers.list.iter().filter(|it| it.is_channel()).map(|it| it.key));
        let instances =
            InstancePool::new(memory, share, planned, reuse, has_gates || !channels.is_empty());
        let regions = Regions::default();
        if resident::is_needed_at_load(planned, &segments) {
            for instance in instances.idle().iter() {
                // SAFETY: `instances` has the arenas.
                unsafe { regions.prepare(&runtime, planned, instance) }?;
            }
        }
        let frame_owner = format!("frames of {}", planned.graph.name()).into();
        Ok(Self {
            runtime,
            devices: devices.into(),
            ranks,
            plan: plan.clone(),
            frame_owner,
            frame_uses: FrameUses::new(planned),
            scalars,
            device_lengths: lengths().flatten().filter(|length| length.is_on_device).collect(),
            slots,
            page_lists,
            channels,
            recorders: Arc::default(),
            instances,
            first_arena: AtomicU32::new(0),
            uploads: OnceLock::new(),
            own_arena,
            segments,
            functions,
            regions,
            private_loops: private_loops(planned),
            has_gates,
            is_chain: is_chain(planned),
        })
    }

    pub fn steps(&self, segment: usize) -> &[Step] {
        let schedule = &self.plan.0.schedule;
        &schedule.steps[schedule.segments[segment].steps.clone()]
    }

    /// `lent` is the address of the run's arena, if that is not the instance's own.
    pub fn resolver<'a>(
        &'a self,
        instance: &'a Instance,
        lent: Option<&'a u64>,
        inputs: &'a Inputs,
    ) -> Resolver<'a> {
        Resolver {
            plan: &self.plan.0,
            inputs,
            arenas: lent.map_or(&instance.arenas, std::slice::from_ref),
            link: self.ranks.as_ref().map(|ranks| &ranks.link),
            spill: instance.spill,
            snapshot: 0,
            status: instance.status,
            reads_device: true,
            stamps: None,
            functions: &self.functions,
            regions: self.regions.of(instance),
            level: Level::Top { slots: &self.slots, private_loops: &self.private_loops },
        }
    }

    /// Whether `map` has loaded it, to overlap the runs of another program.
    pub fn is_sibling(&self) -> bool {
        self.first_arena.load(Relaxed) > 0
    }

    /// Whether a run can keep its instance for as long as the user likes.
    pub fn waits_for_user(&self) -> bool {
        self.has_gates || !self.channels.is_empty()
    }

    /// Turns a failure that the device has reported into an error that names its op. `lengths` gives
    /// the values that the run has for them.
    pub fn explain(
        &self,
        DeviceFailure { tag, code }: DeviceFailure,
        lengths: &impl Fn(Variable) -> u64,
    ) -> Result<()> {
        let plan = &*self.plan.0;
        let found = self.segments.iter().find_map(|segment| find(plan, &segment.dispatches, tag));
        let op = found.map(|(plan, dispatch)| plan.graph.op(dispatch.ops[0]));
        match (found, op.map(|op| &op.body)) {
            (_, Some(&Body::SetLength(length))) => {
                plan.limits.check_length(&plan.graph, (length, code.into()), lengths)
            }
            _ if code == STOPPED => {
                return Err(ErrorKind::Cancelled { reason: "`cancel` was called" }.into());
            }
            (Some((plan, Dispatch { ops, region: Some(_), .. })), _) => {
                return Err(resident::failure(plan, ops, code));
            }
            (_, Some(Body::Raw(call, _))) => {
                let pivot = (code as i32).max(1) as usize - 1;
                call.failure.map_or(Ok(()), |failure| Err(failure(pivot).into()))
            }
            _ => Ok(()),
        }
        .map_err(|error| op.into_iter().fold(error, |error, op| error.in_op(&op.label)))
    }

    /// Whether every other segment follows this one, so that nothing else of the run starts sooner.
    pub fn precedes_all_others(&self, segment: usize) -> bool {
        segment == 0 && self.plan.0.schedule.segments[1..].iter().all(|it| !it.after.is_empty())
    }

    pub fn first_op(&self, segment: usize) -> &Op {
        self.plan.0.graph.op(self.steps(segment)[0].op)
    }
}

/// The dispatch with this tag and its plan, if it is among `dispatches` or in their loops' bodies.
fn find<'a>(
    plan: &'a Planned,
    dispatches: &'a [Dispatch],
    tag: u32,
) -> Option<(&'a Planned, &'a Dispatch)> {
    dispatches.iter().find_map(|dispatch| match plan.bodies.get(&dispatch.ops[0]) {
        Some(body) => find(body, &dispatch.body, tag),
        None => (dispatch.tag() == tag).then_some((plan, dispatch)),
    })
}
