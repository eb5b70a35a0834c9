//! Loads a resident region: one kernel that walks lists of block tasks at the end of the arena.

mod lists;

use std::sync::OnceLock;
use std::time::Duration;

use lists::{Needs, padded_input_count};

use super::instances::Instance;
use super::segment::LoadedSegment;
use crate::backend::{Command, Function, ResidentDevice};
use crate::base::element::ElementType;
use crate::base::error::{Error, ErrorKind, Result};
use crate::graph::{Body, Geometry};
use crate::kernel::{Kernel, Value};
use crate::plan::layout::{Input, Layout};
use crate::plan::{Planned, Resident};
use crate::runtime::Runtime;

/// How many words of its list a block keeps in shared memory, unless one task has more.
const WINDOW: usize = 512;
/// Room for `Roster` in `resident.cu`.
const ROSTER_BYTES: u64 = 16;
/// The extra time for a task on a block that shares the lists, and so fetches tasks one by one.
const SHARED_TASK_US: f64 = 1.5;
/// Bounds the roll call, in which blocks wait for each other to start, whatever the tasks' costs say.
const MAX_WORK_US: f64 = 1e6;
/// A waiting block reports that about once a millisecond, and must do so within half the stall limit.
const MIN_STALL_LIMIT: Duration = Duration::from_millis(20);

/// What launching a task as a kernel takes, and how long a first run may spend on its tasks that way.
const LAUNCH_US: f64 = 4.0;
const MAX_SERIAL_US: f64 = 20_000.0;

/// When the kernel's blocks check whether the run has been cancelled. `Looks` in `resident.cu`.
#[derive(Clone, Copy, PartialEq)]
enum Looks {
    Never,
    NowAndThen,
    /// Also before the first task, as earlier work of the run may have stopped.
    FirstToo,
}

pub(super) struct LoadedRegion {
    kernel: Kernel,
    function: Function,
    tasks: u64,
    work_nanoseconds: u64,
    geometry: Geometry,
    /// Where the region's lists start in the arena.
    offset: u64,
    layout: Layout,
    inputs: Vec<Input>,
    /// Where a block's window on its list lies in shared memory, in words. The tasks use what is
    /// before it.
    window_start: u64,
    window_length: u64,
    looks: Looks,
    /// What every instance gets a copy of, at `offset`.
    lists: Vec<u8>,
}

/// A dispatch's place among the regions.
#[derive(Clone, Copy)]
pub(super) struct Region {
    /// Among those of the plan.
    pub number: usize,
    /// How many tasks the earlier regions of the same segment have.
    pub first_task: usize,
}

/// The resident kernels of a program. Compiling one takes about half a second, so they are left to the
/// first recording. Until an instance has their lists, its runs launch each task as a kernel.
#[derive(Default)]
pub(super) struct Regions(OnceLock<Result<Vec<LoadedRegion>>>);

impl Regions {
    pub fn is_loaded(&self) -> bool {
        self.0.get().is_some_and(Result::is_ok)
    }

    /// All of them, or none if the instance is not ready.
    pub fn of(&self, instance: &Instance) -> &[LoadedRegion] {
        let loaded = instance.lists.get().filter(|it| it.is_ok()).and(self.0.get());
        loaded.and_then(|it| it.as_deref().ok()).unwrap_or_default()
    }

    /// Makes an instance ready. Blocks.
    ///
    /// # Safety
    /// The instance is of `plan`, and keeps its arena during the call.
    pub unsafe fn prepare(
        &self,
        runtime: &Runtime,
        plan: &Planned,
        instance: &Instance,
    ) -> Result<()> {
        let device = runtime.backend().resident().filter(|_| !plan.schedule.regions.is_empty());
        let Some(device) = device else { return Ok(()) };
        let write = || {
            let loaded =
                self.0.get_or_init(|| load(device, plan)).as_ref().map_err(Error::clone)?;
            let (queue, arena) = (runtime.reactor.take_stream()?, instance.arenas[0]);
            // SAFETY: the arena has room for the lists, and no run reads them before this has returned.
            loaded
                .iter()
                .try_for_each(|it| unsafe { device.write(queue.id, arena + it.offset, &it.lists) })
        };
        instance.lists.get_or_init(write).clone()
    }
}

/// Whether a load prepares the resident kernels. It does if they are asked for, if no recording would, or
/// if the first run would take long without them.
pub(super) fn is_needed_at_load(plan: &Planned, segments: &[LoadedSegment]) -> bool {
    let tasks =
        plan.schedule.regions.iter().flat_map(|region| &plan.schedule.steps[region.steps.clone()]);
    let serial_us: f64 = tasks.map(|it| (it.time_us.end - it.time_us.start).max(LAUNCH_US)).sum();
    let is_needed = plan.options.resident == Resident::Always || serial_us > MAX_SERIAL_US;
    segments.iter().any(|it| it.tasks > 0 && (is_needed || it.never_replays.is_some()))
}

/// What a run passes to a resident kernel, besides the inputs of its block tasks.
#[derive(Clone, Copy)]
pub(super) struct RegionArgs {
    /// The address of the first device's arena.
    pub arena: u64,
    /// The address of the instance's status words.
    pub status: u64,
    /// Identifies the dispatch in the status words if the kernel stalls.
    pub tag: u32,
    /// Where the region's block tasks write their timestamps, if the run is measured.
    pub stamps: Option<u64>,
    pub stall_limit: Duration,
}

#[cfg(feature = "testing")]
pub(crate) fn kernels(plan: &Planned) -> Vec<Kernel> {
    plan.schedule.regions.iter().map(|region| Needs::new(plan, region).kernel()).collect()
}

/// Compiles the kernel and encodes the lists of each region of a plan. Blocks.
fn load(device: &dyn ResidentDevice, plan: &Planned) -> Result<Vec<LoadedRegion>> {
    let (schedule, mut loaded) = (&plan.schedule, Vec::new());
    let mut offset = schedule.arenas[0];
    for (region, looks) in schedule.regions.iter().zip(looks(plan)) {
        let (needs, layout) =
            (Needs::new(plan, region), Layout::new(&plan.graph, &schedule.steps, region));
        let window_start = needs.shared_bytes.div_ceil(8) as u64;
        let window_length = needs.longest.max(WINDOW) as u64;
        let mut geometry = Geometry {
            shared_bytes: (8 * (window_start + window_length) + ROSTER_BYTES)
                .try_into()
                .unwrap_or(u32::MAX),
            ..Geometry::plain([1; 3], needs.threads() as u32)
        };
        let kernel = needs.kernel();
        let label = &plan.graph.op(schedule.steps[region.steps.start].op).label;
        let (function, max) =
            device.max_blocks(&kernel, &geometry).map_err(|error| explained(error).in_op(label))?;
        let blocks = layout.blocks.min(max);
        geometry.blocks[0] = blocks as u32;
        let lists = lists::write(plan, region, &needs, &layout, blocks);
        let (inputs, bytes) = (Vec::from_iter(needs.inputs), layout.bytes);
        let steps = &schedule.steps[region.steps.clone()];
        let work_us: f64 =
            steps.iter().map(|it| it.time_us.end - it.time_us.start + SHARED_TASK_US).sum();
        let (tasks, work_nanoseconds) =
            (steps.len() as u64, (work_us.min(MAX_WORK_US) * 1e3) as u64);
        loaded.push(LoadedRegion {
            kernel,
            function,
            tasks,
            work_nanoseconds,
            geometry,
            offset,
            layout,
            inputs,
            window_start,
            window_length,
            looks,
            lists,
        });
        offset += bytes;
    }
    Ok(loaded)
}

/// Adds advice to a compile error. Each task has already compiled alone, so combining them is the
/// cause.
fn explained(error: Error) -> Error {
    let ErrorKind::Compile { kernel, log } = error.kind() else { return error };
    let advice = "The tasks build alone, but not in one kernel, where their static shared memory adds up. \
                  Use dynamic shared memory, or plan with `Resident::Never`.";
    ErrorKind::Compile { kernel: kernel.clone(), log: format!("{log}\n{advice}") }.into()
}

/// For each region, when it checks for cancellation.
///
/// Ops that have been submitted run even if a region before them stops early, and then read bytes
/// that it never wrote. Copies and built-in ops do no harm that way, but other code might. So a
/// region that such code follows never stops early.
fn looks(plan: &Planned) -> Vec<Looks> {
    let (steps, regions) = (&plan.schedule.steps, &plan.schedule.regions);
    let (mut needs_inputs, mut looks) =
        (vec![false; steps.len()], vec![Looks::Never; regions.len()]);
    let is_needed = |needs_inputs: &[bool], at: usize| {
        plan.graph.dag.neighbors(steps[at].op.into()).any(|next| needs_inputs[next.index()])
    };
    let (mut end, mut regions) = (steps.len(), regions.iter().enumerate().rev().peekable());
    while regions.peek().is_some() {
        if let Some((number, region)) = regions.next_if(|(_, region)| region.steps.end == end) {
            let must_finish = region.steps.clone().any(|at| is_needed(&needs_inputs, at));
            region.steps.clone().for_each(|at| needs_inputs[steps[at].op as usize] = must_finish);
            let may_follow_a_stop = number > 0 || plan.graph.can_fail();
            looks[number] = match (must_finish, may_follow_a_stop) {
                (true, _) => Looks::Never,
                (false, false) => Looks::NowAndThen,
                (false, true) => Looks::FirstToo,
            };
            end = region.steps.start;
            continue;
        }
        end -= 1;
        let op = plan.graph.op(steps[end].op);
        let is_user_code = matches!(
            op.body,
            Body::Raw(..) | Body::Loop(_) | Body::SetLength(_) | Body::Collective(_)
        ) || op.launches().iter().any(|launch| !launch.kernel.is_built_in());
        // A failed run starts no host task, and nothing after one.
        needs_inputs[steps[end].op as usize] =
            !op.is_on_host() && (is_user_code || is_needed(&needs_inputs, end));
    }
    looks
}

impl LoadedRegion {
    /// The kernel launch for one run. Its only argument is the struct `Launch` of `resident.cu`.
    /// `value_of` is given each input, and its offset in that struct.
    pub fn command(
        &self,
        args: RegionArgs,
        mut value_of: impl FnMut(&Input, usize) -> u64,
    ) -> Command {
        let start = args.arena + self.offset;
        let mut words = Vec::with_capacity(13 + padded_input_count(self.inputs.len()));
        words.extend([start, start + self.layout.words, start + self.layout.sources]);
        words.extend([start + self.layout.order, self.tasks, self.work_nanoseconds]);
        words.extend([args.status, args.tag.into(), self.looks as u64]);
        words.push(args.stamps.unwrap_or(0));
        words.push(args.stall_limit.max(MIN_STALL_LIMIT).as_nanos() as u64);
        words.extend([self.window_start, self.window_length]);
        let end = words.len() + padded_input_count(self.inputs.len());
        words.push(0);
        self.inputs.iter().for_each(|input| words.push(value_of(input, 8 * words.len())));
        words.resize(end, 0);
        let launch = Value::Bytes(bytemuck::cast_slice(&words).into(), ElementType::of::<u8>());
        Command::Launch {
            kernel: self.kernel.clone(),
            function: self.function.clone(),
            geometry: self.geometry,
            values: smallvec::smallvec![launch],
            packing: None,
        }
    }
}

/// The error for a stalled region. `code` is the number of the stalled task among `tasks`, from 1.
pub(super) fn failure(plan: &Planned, tasks: &[u32], code: u32) -> Error {
    let error = Error::from(ErrorKind::Stalled { limit: plan.options.stall_limit });
    tasks
        .get(code as usize - 1)
        .into_iter()
        .fold(error, |error, &op| error.in_op(&plan.graph.op(op).label))
}
