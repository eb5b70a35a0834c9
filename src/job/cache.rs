//! The plans and the programs of the shapes that an executor has seen last.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use super::shape::Shape;
use crate::base::byte_rect::ByteRect;
use crate::base::lock::{Mutex, rank};
use crate::plan::Plan;
use crate::program::Program;
use crate::runtime::marker::Marker;

const MAX_SHAPES: usize = 64;
/// Of a shape that has come only once, just the hash is kept.
const MAX_HASHES: usize = 1024;
const MAX_PROGRAMS_OF_A_SHAPE: usize = 4;
/// For the arenas of all programs. A larger program gives its arena back after each run.
const MAX_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub(crate) struct Cache(Mutex<State, { rank::JOBS }>);

#[derive(Default)]
struct State {
    entries: HashMap<Arc<Shape>, Entry>,
    /// The newest is last.
    seen: VecDeque<u64>,
    clock: u64,
}

struct Entry {
    plan: Plan,
    /// Each with its last run.
    programs: Vec<(Program, Place, Marker)>,
    last_use: u64,
}

/// What a job can have to wait for.
#[derive(PartialEq)]
pub(super) struct Place {
    /// The number of its [`Stream`](crate::Stream), which no other has had.
    pub stream: Option<u64>,
    pub buffers: Vec<ByteRect>,
}

fn bytes(program: &Program) -> u64 {
    program.plan().memory().device.get()
}

impl Cache {
    pub(super) fn has_seen(&self, hash: u64) -> bool {
        self.0.lock().seen.iter().rev().any(|&it| it == hash)
    }

    /// Notes a shape whose kernels and libraries have been loaded.
    pub(super) fn note(&self, hash: u64) {
        let seen = &mut self.0.lock().seen;
        if seen.len() == MAX_HASHES {
            seen.pop_front();
        }
        seen.push_back(hash);
    }

    /// The shape's plan, and a program that the caller has to itself until it calls [`keep`](Self::keep).
    ///
    /// Runs of one program wait for each other. So it is one that is idle, or whose last run waits for
    /// nothing that the job at `place` would not wait for anyway, such as another stream's gate.
    pub(super) fn take(&self, shape: &Shape, place: &Place) -> Option<(Plan, Option<Program>)> {
        let state = &mut *self.0.lock();
        let entry = state.entries.get_mut(shape)?;
        let is_free = |(_, last, end): &(_, Place, Marker)| {
            last == place
                || (place.stream.is_some() && last.stream == place.stream)
                || end.0.as_ref().is_none_or(|it| it.has_ended())
        };
        let program = entry.programs.iter().position(is_free).map(|at| entry.programs.remove(at).0);
        Some((entry.plan.clone(), program))
    }

    /// Notes a plan that has been loaded, and a program with the run that it has just started.
    pub(super) fn keep(
        &self,
        shape: Arc<Shape>,
        plan: Plan,
        program: Option<(Program, Place, Marker)>,
    ) {
        let mut guard = self.0.lock();
        let State { entries, clock, .. } = &mut *guard;
        *clock += 1;
        let entry = entries.entry(shape).or_insert_with(|| Entry {
            plan: plan.clone(),
            programs: Vec::new(),
            last_use: 0,
        });
        entry.last_use = *clock;
        // They are dropped once the lock is free.
        let (mut plans, mut programs) = (Vec::new(), Vec::from_iter(program));
        let is_kept = entry.programs.len() < MAX_PROGRAMS_OF_A_SHAPE
            && programs.iter().any(|it| bytes(&it.0) <= MAX_BYTES);
        if is_kept {
            entry.programs.insert(0, programs.remove(0));
            while entries.values().flat_map(|it| &it.programs).map(|it| bytes(&it.0)).sum::<u64>()
                > MAX_BYTES
            {
                let holders = entries.values_mut().filter(|it| !it.programs.is_empty());
                programs
                    .extend(holders.min_by_key(|it| it.last_use).and_then(|it| it.programs.pop()));
            }
        }
        if entries.len() > MAX_SHAPES {
            let oldest = entries.values().map(|it| it.last_use).min();
            for (_, entry) in entries.extract_if(|_, it| Some(it.last_use) == oldest) {
                plans.push(entry.plan);
                programs.extend(entry.programs);
            }
        }
        drop(guard);
    }

    pub fn clear(&self) {
        let _dropped_unlocked = std::mem::take(&mut *self.0.lock());
    }
}
