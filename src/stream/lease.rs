//! A leased stream's line of tasks, and the register of who holds leases.

use std::collections::{BTreeMap, VecDeque};
use std::panic::Location;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::driver::{Queue, Task};
use crate::error::{Error, ErrorKind, Result};

const MOST_LEASES: usize = 1024;
/// A launch blocks when about a thousand commands are pending on its stream, and a task can add
/// three. Later tasks wait on the host.
const MOST_ON_DEVICE: usize = 256;

pub(super) struct Lease {
    pub queue: Arc<Queue>,
    pub line: Mutex<Line>,
    pub taken_at: &'static Location<'static>,
}

/// A stream's first error that `idle` has not reported yet.
pub(super) type Unreported = Mutex<Option<Error>>;

#[derive(Default)]
pub(super) struct Line {
    recent: VecDeque<Arc<Task>>,
    pub errors: Arc<Unreported>,
}

impl Line {
    /// Puts a task that is still held at the end.
    pub fn join(&mut self, task: &Arc<Task>) {
        while self.recent.front().is_some_and(|oldest| oldest.is_finished()) {
            self.recent.pop_front();
        }
        if self.recent.len() == MOST_ON_DEVICE {
            self.recent.pop_front().inspect(|oldest| task.follow_finish(oldest));
        }
        self.recent.back().inspect(|last| task.follow(last));
        self.recent.push_back(task.clone());
    }

    pub fn last(&self) -> Option<Arc<Task>> {
        self.recent.back().cloned()
    }
}

/// How many leases are held, by the source line that took them.
#[derive(Default)]
pub(crate) struct Leases(Mutex<BTreeMap<&'static Location<'static>, usize>>);

impl Leases {
    pub(super) fn take(&self, at: &'static Location<'static>) -> Result<()> {
        let mut held = self.0.lock();
        if held.values().sum::<usize>() == MOST_LEASES {
            let holders = held.iter().filter(|(_, count)| **count > 0);
            let holders = holders
                .map(|(at, count)| format!("{}:{} ({count})", at.file(), at.line()))
                .collect();
            return Err(ErrorKind::LeasesHeld { most: MOST_LEASES, holders }.into());
        }
        *held.entry(at).or_default() += 1;
        Ok(())
    }

    pub(super) fn give_back(&self, at: &'static Location<'static>) {
        self.0.lock().entry(at).and_modify(|count| *count -= 1);
    }
}
