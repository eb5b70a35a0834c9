//! Hooks for this crate's own tests: simulated devices and broken plans. None is a stable API.

#[cfg(all(test, shuttle))]
mod model;

use std::sync::Arc;

use crate::backend::cuda::build::Build;
use crate::backend::cuda::headers::Headers;
use crate::backend::cuda::outline::Entry;
use crate::backend::cuda::packing::pack;
use crate::backend::cuda::signature::Signature;
pub use crate::backend::sim::Simulator;
use crate::base::error::Result;
use crate::base::pending::Pending;
use crate::executor::Executor;
use crate::graph::{Graph, Operand, Storage};
use crate::kernel::{Kernel, Value};
use crate::plan::{Plan, PlanOptions};
use crate::program::Program;
use crate::program::frame::Frame;

impl Simulator {
    /// An executor on this device, which has `capacity` bytes for all spaces together. Several
    /// have separate memories, and their lanes are shuffled together.
    pub fn executor(&self, capacity: u64) -> Executor {
        Executor::on(self.backend(capacity))
    }

    /// Two executors of one device, which draw on the same `capacity`.
    pub fn rivals(&self, capacity: u64) -> [Executor; 2] {
        let backend = self.backend(capacity);
        [backend.clone(), backend].map(Executor::on)
    }
}

/// Options with which even a small graph gets waits that only save memory, shares its arena, and has
/// its checkpoints outside the frame.
pub fn saving_any_bytes(options: PlanOptions) -> PlanOptions {
    PlanOptions { min_saving: 1, ..options }
}

/// Options with which every segment is cut round its uses of slots.
pub fn always_cutting(options: PlanOptions) -> PlanOptions {
    PlanOptions { always_cuts: true, ..options }
}

/// A frame as `Program::map` makes them, which is zeroed only as far as it is used.
pub fn lazy_frame(program: &Program) -> Pending<Frame> {
    program.lazy_frame()
}

/// From now on, new options make a run wait for its recording. A segment's second run then replays.
pub fn wait_for_recordings() {
    crate::plan::options::WAITS_FOR_RECORDINGS.store(true, std::sync::atomic::Ordering::Relaxed);
}

/// Options with which no run waits for a recording, as outside the tests.
pub fn recording_in_background(options: PlanOptions) -> PlanOptions {
    PlanOptions { waits_for_recordings: false, ..options }
}

/// One broken plan for each wait between lanes or between segments, with that wait taken out.
pub fn without_each_wait(plan: &Plan) -> impl Iterator<Item = Plan> {
    enum Wait {
        OfStep { at: usize, wait: usize },
        OfSegment { at: usize, wait: usize },
    }

    let schedule = &plan.0.schedule;
    let lanes =
        schedule.steps.iter().enumerate().flat_map(|(at, step)| {
            (0..step.waits.len()).map(move |wait| Wait::OfStep { at, wait })
        });
    let segments = schedule.segments.iter().enumerate().flat_map(|(at, segment)| {
        (0..segment.after.len()).map(move |wait| Wait::OfSegment { at, wait })
    });
    lanes.chain(segments).map(|removed| {
        let mut mutant = (*plan.0).clone();
        match removed {
            Wait::OfStep { at, wait } => mutant.schedule.steps[at].waits.remove(wait),
            Wait::OfSegment { at, wait } => mutant.schedule.segments[at].after.remove(wait),
        };
        Plan(Arc::new(mutant))
    })
}

/// The plan with the first block task of its first region waiting for the last one of another block.
pub fn with_a_deadlock(plan: &Plan) -> Plan {
    let mut mutant = (*plan.0).clone();
    let steps = mutant.schedule.regions[0].steps.clone();
    let lane = |step: usize| plan.0.schedule.steps[step].lane;
    let last = steps.clone().rfind(|&step| lane(step) != lane(steps.start));
    mutant.schedule.steps[steps.start].waits.extend(last.map(|step| step as u32));
    Plan(Arc::new(mutant))
}

/// The plan with every arena buffer at offset 0.
pub fn with_one_offset(plan: &Plan) -> Plan {
    let mut mutant = (*plan.0).clone();
    let buffers = plan.0.graph.buffers.list.iter().zip(&mut mutant.schedule.offsets);
    buffers.filter(|(info, _)| info.storage == Storage::Arena).for_each(|(_, offset)| *offset = 0);
    Plan(Arc::new(mutant))
}

/// One broken plan for each fetch from spill memory: it reads an older spilled copy of its buffer.
/// A fetch of a part, from anywhere, reads from a byte too early instead.
pub fn fetching_stale_bytes(plan: &Plan) -> impl Iterator<Item = Plan> {
    let (graph, buffers) = (&plan.0.graph, &plan.0.graph.buffers.list);
    graph.dag.node_indices().filter_map(move |op| {
        let source = &buffers[graph.dag[op].accesses.first()?.buffer()];
        if graph.dag[op].name().starts_with("fetch part") {
            let mut mutant = (*plan.0).clone();
            let from = &mut Arc::make_mut(&mut mutant.graph).dag[op].accesses[0].rect;
            from.start = from.start.checked_sub(1)?;
            return Some(Plan(Arc::new(mutant)));
        }
        let mut earlier = buffers[..source.key.index()]
            .iter()
            .rev()
            .filter(|info| info.storage == Storage::Spill);
        let older = earlier
            .find(|info| source.storage == Storage::Spill && info.key.stands_for(source.key))?;
        // Copies alone may have brought the older bytes back.
        let writers = |key| {
            let ops = graph.dag.node_weights();
            ops.filter(move |op| op.accesses.iter().any(|it| it.key == key && it.mode.writes()))
        };
        let spilled = writers(source.key).next()?.accesses[0].key;
        writers(spilled).find(|op| !matches!(op.body, crate::graph::Body::Copy))?;
        let mut mutant = (*plan.0).clone();
        Arc::make_mut(&mut mutant.graph).dag[op].accesses[0].key = older.key;
        Some(Plan(Arc::new(mutant)))
    })
}

/// One broken plan for each copy to a replica: that copy does nothing.
pub fn reading_stale_replicas(plan: &Plan) -> impl Iterator<Item = Plan> {
    let moves = plan.dag().node_indices().filter(|&op| plan.dag()[op].name().starts_with("move "));
    moves.map(|op| {
        let mut mutant = (*plan.0).clone();
        Arc::make_mut(&mut mutant.graph).dag[op]
            .accesses
            .iter_mut()
            .for_each(|it| it.rect.bytes = 0);
        Plan(Arc::new(mutant))
    })
}

/// The kernels that a graph launches.
pub fn kernels(graph: &Graph) -> impl Iterator<Item = Kernel> {
    graph.dag().node_weights().flat_map(|op| {
        let in_call =
            if let crate::graph::Body::Raw(code, _) = &op.body { &code.kernels[..] } else { &[] };
        op.launches().iter().map(|launch| &launch.kernel).chain(in_call).cloned()
    })
}

fn build(kernel: &Kernel, capability: (u32, u32), wants_pdl: bool) -> Build<'_> {
    Build { source: kernel.source(), headers: Headers::of(kernel.source()), capability, wants_pdl }
}

/// The kernel's symbol, what its PTX says of it, and its module's image.
fn compiled(kernel: &Kernel, card: (u32, u32), to_chain: bool) -> Result<(String, Entry, Vec<u8>)> {
    let build = build(kernel, card, to_chain);
    let mut part = build.missing_parts(&[kernel], &[], None)?.pop().expect("none was loaded");
    let symbol = build.symbol(&part.outline, kernel).expect("it was built for this").to_owned();
    let entry = part.outline.kernels.remove(&symbol).unwrap_or_default();
    Ok((symbol, entry, part.image))
}

/// How many `CUmodule`s it takes to load these lists of one module's kernels, one list after another.
pub fn count_parts(loads: &[&[&Kernel]]) -> Result<usize> {
    let (build, mut parts) = (build(loads[0][0], (9, 0), true), Vec::new());
    for kernels in loads {
        let new = build.missing_parts(kernels, &Vec::from_iter(&parts), None)?;
        parts.extend(new.into_iter().map(|part| part.outline));
    }
    Ok(parts.len())
}

/// Compiles a kernel's source as it is for compute capability 9.0, and returns its symbol and its
/// cubin.
pub fn compile(kernel: &Kernel) -> Result<(String, Vec<u8>)> {
    compile_for(kernel, (9, 0))
}

/// As [`compile`], for any compute capability. It may give PTX.
pub fn compile_for(kernel: &Kernel, card: (u32, u32)) -> Result<(String, Vec<u8>)> {
    compiled(kernel, card, false).map(|(symbol, _, image)| (symbol, image))
}

/// Whether a replay may launch the kernel ahead of the one before it.
pub fn is_chained(kernel: &Kernel) -> Result<bool> {
    compiled(kernel, (9, 0), true).map(|it| it.1.supports_pdl)
}

/// Checks the kinds of each launch's arguments, and its block, as loading on a GPU does.
pub fn check_signatures(graph: &Graph) -> Result<()> {
    graph.dag().node_weights().flat_map(|op| op.launches()).try_for_each(|launch| {
        let values = Vec::from_iter(launch.operands.iter().map(|operand| match operand {
            Operand::Value(value) => value.clone(),
            Operand::Scalar(_, element) => Value::from_bits(0, element),
            Operand::Access(_) | Operand::Count(_) => Value::Count(0),
        }));
        let values = pack(launch.packing.as_deref(), &values, |_, _, _| Ok([0; 128]))?;
        Signature::new(&compiled(&launch.kernel, (9, 0), false)?.1.declaration)
            .check(launch.geometry.threads, &values)
    })
}

/// The symbols of a cubin's kernels.
pub fn kernels_of_cubin(image: &[u8]) -> Option<Vec<String>> {
    crate::backend::cuda::image::kernels(image)
}

/// The kernel of each region.
pub fn resident_kernels(plan: &Plan) -> Vec<Kernel> {
    crate::program::resident_kernels(&plan.0)
}
