//! The memory that a loaded plan needs: arenas of its own or a share of its executor's, and spill areas.

use std::sync::Arc;

use super::instances::InstanceMemory;
use crate::base::device::Space;
use crate::base::error::Result;
use crate::base::pending::block_on;
use crate::graph::{ALIGN, Body, Op};
use crate::plan::{Plan, Planned};
use crate::runtime::Runtime;
use crate::runtime::memory::{Grant, Need, Request};
use crate::runtime::shared_arena::Share;
use crate::schedule::Schedule;

fn request(plan: &Planned, what: &str, space: Space, bytes: u64) -> Request {
    Request::untyped(&format!("{what} of {}", plan.graph.name()).into(), space, bytes)
}

/// Whether the plan's arenas lie in its executor's shared block.
///
/// A run that waits for the user, the user's code or other ranks could keep that block from a run which
/// they in turn wait for. A resident kernel's lists stay in the arena from load on.
pub(super) fn shares_arena(plan: &Planned) -> bool {
    let Planned { graph, schedule, options, .. } = plan;
    let can_wait =
        |op: &Op| op.is_on_host() || op.is_sending_loop() || matches!(op.body, Body::Collective(_));
    schedule.arenas[0].saturating_mul(options.in_flight as u64) >= options.min_saving
        && options.may_share_arena
        && options.devices == 1
        && schedule.regions.is_empty()
        && !graph.dag.node_weights().any(can_wait)
}

/// The first device's arena and the spill area that each instance has for its own.
fn instance_requests(plan: &Planned, shares_arena: bool) -> [Request; 2] {
    let Schedule { arenas, list_bytes, spill_bytes, .. } = &plan.schedule;
    [
        request(
            plan,
            "arena",
            Space::Device,
            if shares_arena { 0 } else { arenas[0] + list_bytes },
        ),
        request(plan, "spill", Space::Pinned, *spill_bytes),
    ]
}

/// One run's arena, for a plan that shares.
pub(super) fn one_arena(plan: &Planned) -> Request {
    request(plan, "arena", Space::Device, plan.schedule.arenas[0])
}

/// The distance from one instance's arena to the next in the shared block.
pub(super) fn stride(plan: &Planned) -> u64 {
    plan.schedule.arenas[0].next_multiple_of(ALIGN)
}

/// The arenas of all instances, one after another.
pub(super) fn all_arenas(plan: &Planned) -> Request {
    let bytes = stride(plan).saturating_mul(plan.options.in_flight as u64).min(1 << 62);
    request(plan, "arena", Space::Device, bytes)
}

/// All that loading the plan takes from the first device's pools.
pub(super) fn need(plan: &Plan, runtime: &Runtime) -> Need {
    let (plan, shares_arena) = (&*plan.0, shares_arena(&plan.0));
    let own = Need::of(&instance_requests(plan, shares_arena), plan.options.in_flight);
    let more = all_arenas(plan).bytes.saturating_sub(runtime.shared_arena.reserved());
    own.and(Space::Device, if shares_arena { more } else { 0 })
}

/// Allocates the memory of all instances. Blocks.
pub(super) fn allocate(
    devices: &[Arc<Runtime>],
    plan: &Planned,
    grant: &Grant,
) -> Result<(Vec<InstanceMemory>, Option<Share>)> {
    let shares_arena = shares_arena(plan);
    let memory = (0..plan.options.in_flight)
        .map(|_| instance_memory(devices, plan, shares_arena, grant))
        .collect::<Result<_>>()?;
    Ok((
        memory,
        shares_arena.then(|| Share::new(&devices[0], all_arenas(plan), grant)).transpose()?,
    ))
}

/// The memory of one instance with an arena of its own, if the pools have it to spare.
pub(super) fn reuse(runtime: &Runtime, plan: &Planned) -> Option<InstanceMemory> {
    let [arena, spill] = instance_requests(plan, false).map(|it| runtime.memory.reuse(&it));
    Some(InstanceMemory { arenas: vec![arena?], spill: spill? })
}

fn instance_memory(
    devices: &[Arc<Runtime>],
    plan: &Planned,
    shares_arena: bool,
    grant: &Grant,
) -> Result<InstanceMemory> {
    let [arena, spill] = instance_requests(plan, shares_arena);
    let others = devices.iter().zip(&plan.schedule.arenas).skip(1).map(|(device, &bytes)| {
        block_on(
            device.allocating(Ok(request(plan, "arena", Space::Device, bytes)), |_, block| block),
        )
    });
    let (arena, spill) = (grant.allocate(&arena), grant.allocate(&spill));
    let arenas = [arena].into_iter().chain(others).collect::<Result<_>>()?;
    Ok(InstanceMemory { arenas, spill: spill? })
}
