//! Finds the memory that cannot come back before a gate is opened.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::super::{Driver, push_pruned};
use super::Task;

/// A marker can put a task behind a gate of another executor.
static DRIVERS: Mutex<Vec<Weak<Driver>>> = Mutex::new(Vec::new());

/// What shut gates hold up.
#[derive(Default)]
pub(crate) struct Stalled {
    /// Those that are still to be visited.
    pub tasks: Vec<Arc<Task>>,
    /// The addresses of blocks.
    pub memory: HashSet<u64>,
    visited: HashSet<usize>,
}

impl Stalled {
    /// Makes a driver's gates count.
    pub fn watch(driver: &Arc<Driver>) {
        push_pruned(&mut DRIVERS.lock(), Arc::downgrade(driver), |it| it.strong_count() > 0);
    }

    /// The addresses of the blocks that are held by tasks behind shut gates.
    pub fn memory() -> HashSet<u64> {
        let (mut stalled, drivers) = (Self::default(), DRIVERS.lock().clone());
        for driver in drivers.iter().filter_map(Weak::upgrade) {
            let latches = driver.latches.lock().clone();
            stalled.tasks.extend(latches.iter().filter_map(|latch| latch.upgrade()?.task()));
        }
        while let Some(task) = stalled.tasks.pop() {
            if stalled.is_new(&*task) {
                let state = task.state.lock();
                stalled.tasks.extend(state.on_submit.iter().chain(&state.on_finish).cloned());
                state.work.iter().for_each(|work| work.stall(&mut stalled));
            }
        }
        stalled.memory
    }

    /// Whether this is the first visit to `item`.
    pub fn is_new<T>(&mut self, item: &T) -> bool {
        self.visited.insert(std::ptr::from_ref(item).addr())
    }
}
