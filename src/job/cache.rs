//! The plans and the programs of the shapes that an executor has seen last.

use std::sync::Arc;

use foldhash::HashMap;

use super::shape::Shape;
use crate::base::byte_rect::ByteRect;
use crate::base::lock::{Mutex, rank};
use crate::plan::Plan;
use crate::program::Program;
use crate::runtime::marker::Marker;

const MAX_SHAPES: usize = 64;
const MAX_PROGRAMS_OF_A_SHAPE: usize = 4;
/// For the arenas of all programs. A larger program gives its arena back after each run.
const MAX_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub(crate) struct Cache(Mutex<State, { rank::JOBS }>);

#[derive(Default)]
struct State {
    entries: HashMap<Arc<Shape>, Entry>,
    clock: u64,
}

struct Entry {
    /// Its graph keeps the shape's kernels alive, and so their identities apart.
    known: Known,
    /// Each with its last run.
    programs: Vec<(Program, Place, Marker)>,
    last_use: u64,
}

#[derive(Clone)]
pub(super) struct Known {
    pub plan: Plan,
    /// Whether it was planned in haste, for a shape that had not been seen.
    pub is_hasty: bool,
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
    /// The shape's plan, and a program that the caller has to itself until it calls [`keep`](Self::keep).
    ///
    /// Runs of one program wait for each other. So it is one that is idle, or whose last run waits for
    /// nothing that the job at `place` would not wait for anyway, such as another stream's gate.
    pub(super) fn take(&self, shape: &Shape, place: &Place) -> Option<(Known, Option<Program>)> {
        let state = &mut *self.0.lock();
        let entry = state.entries.get_mut(shape)?;
        let is_free = |(_, last, end): &(_, Place, Marker)| {
            last == place
                || (place.stream.is_some() && last.stream == place.stream)
                || end.0.as_ref().is_none_or(|it| it.has_ended())
        };
        let program = entry.programs.iter().position(is_free).map(|at| entry.programs.remove(at).0);
        Some((entry.known.clone(), program))
    }

    /// Notes a plan that has been loaded, and a program with the run that it has just started.
    pub(super) fn keep(
        &self,
        shape: Arc<Shape>,
        known: Known,
        program: Option<(Program, Place, Marker)>,
    ) {
        let mut guard = self.0.lock();
        let State { entries, clock } = &mut *guard;
        *clock += 1;
        let entry = entries.entry(shape).or_insert_with(|| Entry {
            known: known.clone(),
            programs: Vec::new(),
            last_use: 0,
        });
        entry.last_use = *clock;
        // They are dropped once the lock is free.
        let (mut plans, mut programs) = (Vec::new(), Vec::from_iter(program));
        if entry.known.is_hasty && !known.is_hasty {
            plans.push(std::mem::replace(&mut entry.known, known));
        }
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
                plans.push(entry.known);
                programs.extend(entry.programs);
            }
        }
        drop(guard);
    }

    pub fn clear(&self) {
        let _dropped_unlocked = std::mem::take(&mut self.0.lock().entries);
    }
}
