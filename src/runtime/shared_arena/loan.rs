//! One run's arena: the shared block, or else an allocation of its own for as long as the run lasts.

use std::sync::{Arc, OnceLock, Weak};

use super::{Share, ShareId, User, Waiter, advance};
use crate::base::error::Result;
use crate::base::lock::Mutex;
use crate::runtime::Runtime;
use crate::runtime::memory::{PoolAlloc, Request, Urgency, has_room};
use crate::runtime::reactor::{Ending, GatedMemory, Pace, Ready, Start, Submission, Work};

pub(crate) struct Loan {
    runtime: Arc<Runtime>,
    pub(super) share: ShareId,
    /// Set before any op of the run starts.
    place: OnceLock<Place>,
    /// Held until the run has finished.
    alloc: Mutex<Option<Arc<PoolAlloc>>>,
}

struct Place {
    address: u64,
    liveness: Weak<()>,
    /// If so, the memory has the arenas of all the program's instances, one after another.
    is_shared: bool,
}

impl Share {
    /// For a run that is about to be called.
    pub fn loan(&self) -> Arc<Loan> {
        let (runtime, share) = (self.runtime.clone(), self.id);
        Arc::new(Loan { runtime, share, place: OnceLock::new(), alloc: Mutex::default() })
    }
}

impl Loan {
    pub(super) fn fill(&self, alloc: Arc<PoolAlloc>, is_shared: bool) {
        let (address, liveness) = (alloc.address, alloc.liveness.downgrade());
        _ = self.place.set(Place { address, liveness, is_shared });
        *self.alloc.lock() = Some(alloc);
    }

    /// Takes the run's turn at the shared block. The caller holds the runtime's order lock, and still
    /// holds `first`, which already follows the earlier work that it conflicts with.
    ///
    /// If the run has to wait, this returns a held submission, which `first` follows. That tries to
    /// allocate `own` for the run, and is to be released when the run could otherwise start.
    pub fn ask(
        self: &Arc<Self>,
        [first, last]: [&Arc<Submission>; 2],
        own: &Request,
        urgency: Urgency,
    ) -> Option<Arc<Submission>> {
        let (followed, user) =
            (first.predecessors(), User { loan: self.clone(), last: last.clone() });
        let mut state = self.runtime.shared_arena.state.lock();
        let awaits_shrink = state.is_oversized();
        if state.waiting.is_empty() && !awaits_shrink {
            // A run that follows all users on the device loses nothing by taking over from them there.
            let is_followed = |user: &User| followed.iter().any(|it| Arc::ptr_eq(it, &user.last));
            let takes_over =
                state.holder() != Some(self.share) && state.users.iter().all(is_followed);
            let previous = (takes_over && state.usable_block().is_some())
                .then(|| std::mem::take(&mut state.users));
            if state.lend(&user) {
                let behind = state.behind.clone();
                state.behind.extend(previous.into_iter().flatten().map(|user| user.last));
                drop(state);
                behind.iter().for_each(|earlier| first.follow(earlier));
                return None;
            }
        }
        first.hold();
        state.waiting.push_back(Waiter { user, first: first.clone(), awaits_shrink });
        drop(state);
        let work = TryOwn { loan: self.clone(), request: own.clone(), urgency, alloc: None };
        let attempt = Submission::new(&first.reactor, first.first_error.clone(), false, work);
        first.follow_finish(&attempt);
        Some(attempt)
    }

    /// The address of the run's arena, if its instance has this offset in the shared block.
    ///
    /// # Panics
    /// If the run has no arena yet.
    pub fn address(&self, offset: u64) -> u64 {
        let place = self.place.get().expect("a run's ops are held back until it has an arena");
        place.address + if place.is_shared { offset } else { 0 }
    }

    /// A `Weak` that dies when the arena's memory is freed.
    pub fn liveness(&self) -> Option<Weak<()>> {
        self.place.get().map(|place| place.liveness.clone())
    }

    /// Called when the run has finished. If that is not proven, the memory leaks.
    pub fn give_back(&self, is_proven: bool, ready: &mut Ready) {
        let alloc = self.alloc.lock().take();
        if is_proven {
            drop(alloc)
        } else {
            std::mem::forget(alloc)
        }
        if self.place.get().is_some_and(|place| place.is_shared) {
            let mut state = self.runtime.shared_arena.state.lock();
            let at = state.users.iter().position(|user| std::ptr::eq(&*user.loan, self));
            let _user = at.map(|at| state.users.remove(at));
            advance(&self.runtime, state, ready);
        }
    }

    /// Adds what a stalled run keeps from others through its arena.
    pub fn add_gated(&self, gated: &mut GatedMemory) {
        let (arena, place) = (&self.runtime.shared_arena, self.place.get());
        gated.memory.extend(place.map(|place| place.address));
        if place.is_none_or(|place| place.is_shared) {
            arena.add_gated(gated);
        }
    }
}

/// Tries to give a run that waits for the shared block an arena of its own. Without room, the run goes on
/// waiting.
struct TryOwn {
    loan: Arc<Loan>,
    request: Request,
    urgency: Urgency,
    alloc: Option<PoolAlloc>,
}

impl Work for TryOwn {
    fn pace(&self) -> Pace {
        Pace::Quick
    }

    fn start(&mut self, start: &mut Start<'_>) -> Result<()> {
        let Runtime { memory, reactor, .. } = &*self.loan.runtime;
        if self.loan.place.get().is_some() {
            return Ok(());
        }
        self.alloc = memory.reuse(&self.request);
        if self.alloc.is_none() && !start.may_block() {
            start.retry_on_worker();
        } else if self.alloc.is_none()
            && has_room(start.backend(), self.request.bytes, self.urgency)?
        {
            self.alloc = reactor.stop_on_fault(memory.at_once(self.request.clone())).ok();
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>, ending: Ending<'_>) {
        self.alloc.iter_mut().for_each(PoolAlloc::abandon);
        let mut state = self.loan.runtime.shared_arena.state.lock();
        // A run that has failed needs no arena.
        let leaves = self.alloc.is_some() || ending.first_error.has_failed();
        let is_it = |waiter: &Waiter| Arc::ptr_eq(&waiter.user.loan, &self.loan);
        if leaves
            && self.loan.place.get().is_none()
            && let Some(at) = state.waiting.iter().position(is_it)
            && let Some(waiter) = state.waiting.remove(at)
        {
            self.alloc.take().into_iter().for_each(|it| self.loan.fill(Arc::new(it), false));
            waiter.first.release(ending.ready);
        }
        advance(&self.loan.runtime, state, ending.ready);
    }
}
