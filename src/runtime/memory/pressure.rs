//! Frees the spare memory of all executors on a device when it runs short, so that no pool starves
//! another executor, the driver or a library.

use std::sync::{Arc, Weak};

use crate::base::lock::Mutex;

use super::Memory;
use crate::backend::Backend;
use crate::base::device::Space;
use crate::base::error::Result;

/// What is kept free for modules, CUDA Graphs, library handles and kernels' stacks.
const DRIVER_RESERVE: u64 = 1 << 30;
/// Less spare memory than this is not worth a wait for the device.
const MIN_SPARE: u64 = 32 << 20;

static ALL_POOLS: Mutex<Vec<Weak<Memory>>> = Mutex::new(Vec::new());

pub(super) fn register(memory: &Arc<Memory>) {
    let mut all = ALL_POOLS.lock();
    all.retain(|other| other.strong_count() > 0);
    all.push(Arc::downgrade(memory));
}

/// The pools that draw on the same physical memory as `backend`, and their spare bytes in all.
fn sharing_pools(backend: &dyn Backend, space: Space) -> (Vec<Arc<Memory>>, u64) {
    let all = Vec::from_iter(ALL_POOLS.lock().iter().filter_map(Weak::upgrade));
    let is_shared = |other: &Arc<Memory>| backend.shares_memory(&*other.backend, space);
    let sharing_pools = Vec::from_iter(all.into_iter().filter(is_shared));
    let spare = sharing_pools.iter().map(|memory| memory.counts(space).spare).sum();
    (sharing_pools, spare)
}

/// Frees all pools' spare memory after an allocation of `bytes` has failed, unless even that would
/// be too little. Blocks.
pub(super) fn reclaim(backend: &dyn Backend, space: Space, bytes: u64) -> Result<()> {
    let (sharing_pools, spare) = sharing_pools(backend, space);
    if backend.free_bytes(space)?.is_some_and(|free| free.saturating_add(spare) < bytes) {
        return Ok(());
    }
    sharing_pools.iter().try_for_each(|memory| memory.trim_space(space))
}

/// How much an allocation may cost others.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Urgency {
    /// It may have spare memory freed, and take what is kept for the driver.
    Needed,
    /// It only makes something faster.
    Optional,
}

/// Whether the device has room for `bytes`, so that trying to allocate them is worth a possible wait.
pub(crate) fn has_room(backend: &dyn Backend, bytes: u64, urgency: Urgency) -> Result<bool> {
    let Some(free) = backend.free_bytes(Space::Device)? else { return Ok(true) };
    Ok(match urgency {
        Urgency::Needed => free.saturating_add(sharing_pools(backend, Space::Device).1) >= bytes,
        Urgency::Optional if backend.info().is_gpu() => free >= bytes + DRIVER_RESERVE,
        Urgency::Optional => free >= bytes,
    })
}

/// Frees spare memory if the device is nearly full. Blocks.
///
/// Call it before the driver or a library may allocate. Such a call cannot be retried, as it may
/// fail after it has enqueued some of its work.
pub(crate) fn make_room(backend: &dyn Backend) -> Result<()> {
    if !backend.info().is_gpu() {
        return Ok(());
    }
    let (sharing_pools, spare) = sharing_pools(backend, Space::Device);
    if spare < MIN_SPARE || backend.free_bytes(Space::Device)? >= Some(DRIVER_RESERVE) {
        return Ok(());
    }
    sharing_pools.iter().try_for_each(|memory| memory.trim_space(Space::Device))
}
