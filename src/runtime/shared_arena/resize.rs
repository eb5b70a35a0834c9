//! Programs' shares of the block, and the block's growing and shrinking as they come and go.
//!
//! A block that nobody uses goes back to the pool before the new one is allocated, and its room under the
//! budget passes straight on. So the two never count together.

use std::cmp::Reverse;
use std::sync::Arc;

use futures::FutureExt;

use super::{Block, Entry, ShareId, State, advance};
use crate::base::device::Space;
use crate::base::error::Result;
use crate::base::lock::MutexGuard;
use crate::runtime::Runtime;
use crate::runtime::memory::{Grant, PoolAlloc, Request};
use crate::runtime::reactor::{Ending, GatedMemory, Pace, Ready, Start, Submission, Work};

/// An outgrown block of this size is freed, if that holds no work up. A smaller one stays spare.
const MIN_FREED: u64 = 16 << 20;

/// A program's right to the shared block. It lasts until the program's last run has finished.
pub(crate) struct Share {
    pub(super) runtime: Arc<Runtime>,
    pub(super) id: ShareId,
}

impl Share {
    /// Makes the block as large as `request`. `grant` has what that was beyond
    /// [`reserved`](super::SharedArena::reserved) at the call to load. Blocks.
    pub fn new(runtime: &Arc<Runtime>, request: Request, grant: &Grant) -> Result<Self> {
        let arena = &runtime.shared_arena;
        let mut state = arena.state.lock();
        arena.changed.wait_while(&mut state, |state| state.is_resizing);
        // The budget may have promised all that open shares do not need to a request that waits.
        grant.cover(Space::Device, request.bytes.saturating_sub(state.reserved()))?;
        state.next_number += 1;
        let id = (request.bytes, Reverse(state.next_number));
        let mut grown = Ok(());
        if state.block.as_ref().is_none_or(|block| block.alloc.bytes < request.bytes) {
            state.is_resizing = true;
            // With no room beside the old block, its runs must end first, unless they wait for a gate.
            let busy = state.block.as_ref().filter(|_| !state.users.is_empty());
            if let Some(address) = busy.map(|block| block.alloc.address)
                && grant.cover(Space::Device, request.bytes).is_err()
                && !MutexGuard::unlocked(&mut state, GatedMemory::memory).contains(&address)
            {
                arena.changed.wait_while(&mut state, |state| !state.users.is_empty());
            }
            grown = replace(runtime, &mut state, (id, &request), grant);
            state.is_resizing = false;
            arena.changed.notify_all();
        }
        if grown.is_ok() {
            state.shares.insert(id, Entry { request, is_closed: false });
        }
        if !state.is_oversized() {
            state.stop_awaiting_shrink();
        }
        state.tell_budget();
        let mut ready = Ready::default();
        advance(runtime, state, &mut ready);
        ready.drive_briefly();
        grown.map(|()| Self { runtime: runtime.clone(), id })
    }

    /// The program has been dropped, so what only it needs will come back when its runs have ended.
    pub fn close(&self) {
        let mut state = self.runtime.shared_arena.state.lock();
        state.shares.entry(self.id).and_modify(|entry| entry.is_closed = true);
        state.tell_budget();
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let (mut state, mut ready) = (self.runtime.shared_arena.state.lock(), Ready::default());
        state.shares.remove(&self.id);
        state.tell_budget();
        advance(&self.runtime, state, &mut ready);
        ready.drive_briefly();
    }
}

impl State {
    fn take_idle_block(&mut self) -> Option<PoolAlloc> {
        let idle = self.block.take_if(|block| Arc::strong_count(&block.alloc) == 1);
        idle.and_then(|block| Arc::into_inner(block.alloc))
    }

    fn tell_budget(&self) {
        self.block.iter().for_each(|block| block.alloc.abandon_beyond(self.reserved()));
    }
}

/// Puts a block for this share in the place of the old one. On error there is still one of the old size,
/// unless the device has lost that memory to another process meanwhile.
fn replace(
    runtime: &Arc<Runtime>,
    state: &mut MutexGuard<'_, State>,
    (owner, request): (ShareId, &Request),
    grant: &Grant,
) -> Result<()> {
    let idle = state.take_idle_block();
    let largest = state.shares.last_key_value().map(|(id, entry)| (*id, entry.request.clone()));
    let allocate = |owner, request: &Request| {
        grant.cover(Space::Device, request.bytes)?;
        grant.allocate(request).map(|alloc| Block { alloc: Arc::new(alloc), owner })
    };
    let (new, result) = MutexGuard::unlocked(state, || {
        let Some(old) = idle else {
            return allocate(owner, request)
                .map_or_else(|it| (None, Err(it)), |it| (Some(it), Ok(())));
        };
        let is_outgrown = (MIN_FREED..request.bytes).contains(&old.bytes);
        grant.absorb(old, request.bytes);
        let is_idle = is_outgrown && runtime.reactor.idle().now_or_never().is_some();
        let freed = if is_idle { runtime.memory.trim_space(Space::Device) } else { Ok(()) };
        match freed.and_then(|()| allocate(owner, request)) {
            Ok(new) => (Some(new), Ok(())),
            Err(error) => {
                (largest.and_then(|(id, request)| allocate(id, &request).ok()), Err(error))
            }
        }
    });
    if let Some(new) = new {
        // The runs that still use the old block keep it, and hold nobody up.
        state.users.clear();
        state.stop_awaiting_shrink();
        if let Some(old) = state.block.replace(new) {
            old.alloc.abandon_beyond(0);
        }
    }
    result
}

/// Lets go of a block that does not fit the shares, once its runs have finished.
pub(super) fn start_if_due(
    runtime: &Arc<Runtime>,
    mut state: MutexGuard<'_, State>,
    ready: &mut Ready,
) {
    let has_failed = state.block.is_none() && state.waiting.is_empty();
    if state.is_resizing || !state.users.is_empty() || has_failed {
        return;
    }
    let Some((_, Entry { request, .. })) = state.shares.last_key_value() else {
        let _unused = (state.block.take(), std::mem::take(&mut state.behind));
        return drop(state);
    };
    let (grant, bytes) = (runtime.memory.empty_grant(request), request.bytes);
    let old = state.take_idle_block();
    state.is_resizing = true;
    drop(state);
    // Here and not on the worker, so that the room is there for the caller's next request.
    old.into_iter().for_each(|old| grant.absorb(old, bytes));
    let shrink = Shrink { runtime: runtime.clone(), grant };
    Submission::new(&runtime.reactor, Arc::default(), false, shrink).release(ready);
}

/// Allocates a block for the largest share.
struct Shrink {
    runtime: Arc<Runtime>,
    grant: Grant,
}

impl Work for Shrink {
    fn pace(&self) -> Pace {
        Pace::Slow
    }

    fn start(&mut self, _: &mut Start<'_>) -> Result<()> {
        let mut state = self.runtime.shared_arena.state.lock();
        let Some((&id, Entry { request, .. })) = state.shares.last_key_value() else {
            return Ok(());
        };
        let request = request.clone();
        let replaced = replace(&self.runtime, &mut state, (id, &request), &self.grant);
        state.tell_budget();
        drop(state);
        replaced
    }

    fn finish(self: Box<Self>, ending: Ending<'_>) {
        let mut state = self.runtime.shared_arena.state.lock();
        state.is_resizing = false;
        self.runtime.shared_arena.changed.notify_all();
        let Err(error) = ending.first_error.result() else {
            return advance(&self.runtime, state, ending.ready);
        };
        // Nothing else would wake them. A later run tries again.
        let (waiting, is_unused) = (std::mem::take(&mut state.waiting), state.shares.is_empty());
        let _unused = state.block.take_if(|_| is_unused);
        drop(state);
        for waiter in waiting {
            waiter.first.first_error.fail(error.clone());
            waiter.first.release(ending.ready);
        }
    }
}
