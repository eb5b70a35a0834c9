//! Makes a recording from the inputs of one run, usually on a worker while runs go on without it.

use std::sync::{Arc, Weak};

use fixedbitset::FixedBitSet;

use super::nodes::{self, Listed};
use super::{GraphCache, Key, SegmentGraph, Variation};
use crate::base::error::{ErrorKind, Result, contain};
use crate::base::lock::{Condvar, Mutex};
use crate::program::inputs::Inputs;
use crate::program::instances::Instance;
use crate::program::loaded::LoadedProgram;
use crate::program::probe::Probe;
use crate::program::resolve::Resolver;
use crate::program::run_state::RunState;
use crate::runtime::memory::make_room;

/// Counts the recordings of a program that are being made in the background.
#[derive(Default)]
pub(in crate::program) struct Recorders {
    count: Mutex<usize>,
    changed: Condvar,
}

impl Recorders {
    pub fn is_idle(&self) -> bool {
        *self.count.lock() == 0
    }

    /// Blocks until none is being made.
    pub fn wait(&self) {
        self.changed.wait_while(&mut self.count.lock(), |count| *count > 0);
    }
}

/// Keeps a program's arenas from going back to their pools.
struct Arenas(Arc<LoadedProgram>);

impl Drop for Arenas {
    fn drop(&mut self) {
        self.0.instances.stop_expecting_run();
    }
}

/// All that a recording is made from. It does not keep the run's memory from going back to its pools.
pub(in crate::program) struct Recorder {
    program: Arc<LoadedProgram>,
    instance: Arc<Instance>,
    /// The address of the run's arena, and its liveness, if that is not the instance's own.
    lent: Option<(u64, Weak<()>)>,
    segment: usize,
    inputs: Inputs,
    probe: Option<Arc<Probe>>,
    live: FixedBitSet,
    /// Set if the instance has yet to get its task lists.
    for_lists: Option<Arenas>,
    /// Of the frame and each slot, in the order of their words.
    liveness: Vec<(usize, Weak<()>)>,
}

/// What came of recording.
enum Outcome {
    Made(Key, SegmentGraph),
    Declined,
    /// The run's memory has been freed meanwhile.
    TooLate,
}

impl Recorder {
    pub fn new(
        run_state: &RunState,
        segment: usize,
        probe: Option<&Arc<Probe>>,
        cache: &GraphCache,
    ) -> Self {
        let inputs = run_state.inputs.clone();
        let words =
            [inputs.frame_index()].into_iter().chain(inputs.slot_index(0)..inputs.words.len());
        let program = &run_state.program;
        let needs_lists = program.segments[segment].tasks > 0
            && program.regions.of(run_state.instance()).is_empty();
        Self {
            for_lists: needs_lists
                .then(|| program.instances.expect_run())
                .map(|()| Arenas(program.clone())),
            program: program.clone(),
            instance: run_state.instance().clone(),
            lent: run_state
                .lent_arena()
                .copied()
                .zip(run_state.loan.as_ref().and_then(|it| it.liveness())),
            segment,
            probe: probe.cloned(),
            live: cache.live(),
            liveness: words.clone().zip(run_state.liveness(words)).collect(),
            inputs,
        }
    }

    /// Blocks.
    fn record(&self) -> Result<Outcome> {
        if let Some(Arenas(program)) = &self.for_lists {
            // SAFETY: `for_lists` keeps the arena.
            if let Err(error) = unsafe {
                program.regions.prepare(&program.runtime, &program.plan.0, &self.instance)
            } {
                tracing::warn!(%error, "there is no resident kernel, so each block task stays a kernel");
                return if matches!(error.kind(), ErrorKind::Compile { .. }) {
                    Ok(Outcome::Declined)
                } else {
                    Err(error)
                };
            }
        }
        let (backend, segment) =
            (self.program.runtime.backend(), &self.program.segments[self.segment]);
        let (lent, arena) = self.lent.as_ref().map(|(address, arena)| (address, arena)).unzip();
        let resolver = Resolver {
            stamps: self.probe.as_deref().map(Probe::task_stamps),
            reads_device: false,
            ..self.program.resolver(&self.instance, lent, &self.inputs)
        };
        let variation = segment
            .variation
            .get_or_init(|| Variation::new(resolver, &segment.dispatches, segment.has_kernels));
        let Listed { nodes, mut values, engine_copies } =
            nodes::list(resolver, segment, self.probe.as_deref(), &self.live);
        let bound = self.liveness.iter().filter(|it| variation.bound_words.contains(&it.0));
        let bound = Vec::from_iter(bound.map(|it| it.1.clone()));
        make_room(backend)?;
        // The driver looks at the memory that a node binds, so its free waits for these to be dropped.
        let held = bound.iter().chain(arena).chain(&self.instance.liveness).map(Weak::upgrade);
        let Some(_held) = held.collect::<Option<Vec<_>>>() else { return Ok(Outcome::TooLate) };
        let Some(exec) = backend.recording(&nodes, values.of_run(&self.inputs))? else {
            return Ok(Outcome::Declined);
        };
        let graph = SegmentGraph {
            exec,
            values,
            engine_copies,
            bound,
            arena: arena.cloned(),
            has_launched: false,
        };
        Ok(Outcome::Made(variation.key(&self.inputs, lent), graph))
    }

    fn keep(&self, outcome: Outcome, cache: &mut GraphCache) {
        match outcome {
            Outcome::Made(key, graph) => {
                cache.keep(key, graph, self.program.segments[self.segment].commands)
            }
            Outcome::Declined => cache.is_declined = true,
            Outcome::TooLate => {}
        }
    }

    /// Records into `cache` now. Blocks.
    pub fn run(self, cache: &mut GraphCache) -> Result<()> {
        self.record().map(|outcome| self.keep(outcome, cache))
    }

    /// Records on a worker, into the instance's cache that `cache` is.
    pub fn spawn(self, cache: &mut GraphCache) {
        cache.is_recording = true;
        let program = self.program.clone();
        *program.recorders.count.lock() += 1;
        program.runtime.reactor.workers.spawn(move || {
            let outcome = self.program.runtime.reactor.stop_on_fault(contain(|| self.record()));
            let mut caches = self.instance.segments[self.segment].lock();
            let cache = caches.graphs(self.probe.is_some());
            cache.is_recording = false;
            match outcome {
                Ok(outcome) => self.keep(outcome, cache),
                // No run depends on it, and a later one tries again.
                Err(error) => {
                    tracing::warn!(%error, "a recording failed, so its runs stay on streams")
                }
            }
            drop(caches);
            let recorders = self.program.recorders.clone();
            drop(self);
            *recorders.count.lock() -= 1;
            recorders.changed.notify_all();
        });
    }
}
