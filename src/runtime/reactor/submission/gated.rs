//! Finds the memory that cannot come back before a gate is opened.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use crate::base::lock::Mutex;

use super::super::{Reactor, push_pruned};
use super::Submission;

/// Every reactor of the process, as a marker can put a submission behind another executor's gate.
static REACTORS: Mutex<Vec<Weak<Reactor>>> = Mutex::new(Vec::new());

/// A walk over the submissions behind shut gates, which collects the memory that they hold.
///
/// A budget must not wait for that memory, as the gate may never be opened.
#[derive(Default)]
pub(crate) struct GatedMemory {
    /// The submissions that are still to be visited.
    pub submissions: Vec<Arc<Submission>>,
    /// The addresses of the pool allocations found so far.
    pub memory: HashSet<u64>,
    visited: HashSet<usize>,
}

impl GatedMemory {
    /// Includes this reactor's gates in every later walk.
    pub fn watch(reactor: &Arc<Reactor>) {
        push_pruned(&mut REACTORS.lock(), Arc::downgrade(reactor), |it| it.strong_count() > 0);
    }

    /// The addresses of the pool allocations held by submissions behind shut gates.
    pub fn memory() -> HashSet<u64> {
        let (mut gated, reactors) = (Self::default(), REACTORS.lock().clone());
        for reactor in reactors.iter().filter_map(Weak::upgrade) {
            let latches = reactor.latches.lock().clone();
            gated
                .submissions
                .extend(latches.iter().filter_map(|latch| latch.upgrade()?.submission()));
        }
        while let Some(submission) = gated.submissions.pop() {
            if gated.is_new(&*submission) {
                let state = submission.state.lock();
                let later =
                    state.on_submit.iter().chain(&state.on_finish).chain(&state.ends_before);
                gated.submissions.extend(later.cloned());
                state.work.iter().for_each(|work| work.add_gated(&mut gated));
            }
        }
        gated.memory
    }

    /// Whether this is the first visit to `item`.
    pub fn is_new<T>(&mut self, item: &T) -> bool {
        self.visited.insert(std::ptr::from_ref(item).addr())
    }
}
