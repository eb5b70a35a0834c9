//! Lowers a segment's steps to dispatches: merges neighbouring small copies, and sets priorities.

use smallvec::SmallVec;

use super::resident::Region;
use crate::backend::{MAX_BYTES_BY_KERNEL, MAX_COPIES};
use crate::base::device::Space;
use crate::graph::{Access, Body, Op, Storage};
use crate::plan::Planned;
use crate::schedule::{ResidentSteps, Segment, Step};

/// Merged copies end together, so this bounds the delay to the first of them: about 25 µs.
const MAX_MERGED_BYTES: u64 = 1 << 20;
/// Priorities are worth having only if an op off the critical path lasts this long.
const MIN_OBSTACLE_US: f64 = 20.0;
/// A device without resident kernels runs the lanes of a region's blocks on this many streams.
const STREAMS_FOR_BLOCKS: usize = 8;

/// What is submitted as a unit: one op, several merged small copies, or the block tasks of a
/// resident region. It follows the earlier dispatches on its lane.
pub(super) struct Dispatch {
    pub ops: SmallVec<[u32; 2]>,
    pub lane: u32,
    pub device: usize,
    /// The earlier dispatches on other lanes that it waits for.
    pub waits: SmallVec<[u32; 2]>,
    /// How many dispatches wait for it.
    pub waiters: u32,
    pub priority: u8,
    /// The dispatches of a loop's body, or one for each block task of a region.
    pub body: Box<[Dispatch]>,
    pub region: Option<Region>,
    /// Whether it is a loop with an op that can fail on the device.
    pub can_fail: bool,
}

impl Dispatch {
    pub fn alone(op: u32, priority: u8) -> Self {
        let (ops, waits) = (smallvec::smallvec![op], SmallVec::new());
        Self {
            ops,
            lane: 0,
            device: 0,
            waits,
            waiters: 0,
            priority,
            body: Box::default(),
            region: None,
            can_fail: false,
        }
    }

    /// Identifies the dispatch within its program, by its address: dispatches never move after loading.
    pub fn tag(&self) -> u32 {
        (std::ptr::from_ref(self).addr() / align_of::<Self>()) as u32
    }
}

/// The steps of one lane that are being merged.
///
/// They are submitted in the place of the first step that another lane waits for, or else of the
/// last. No step after that place may have waits, so nothing is submitted before what it waits for.
#[derive(Default)]
struct Batch {
    steps: SmallVec<[usize; 2]>,
    place: usize,
    is_waited_for: bool,
    bytes: u64,
}

/// Whether a kernel of `op` can reach one end of a copy. It reaches only some memory of another GPU,
/// and not that of a `cuMemAllocAsync` pool, which adopted slices come from.
pub(super) fn is_near(plan: &Planned, op: &Op, end: &Access) -> bool {
    let info = &plan.graph.buffers.list[end.buffer()];
    info.space() != Space::Device || info.device() == op.device()
}

fn small_copy_bytes(plan: &Planned, op: &Op) -> Option<u64> {
    let (Body::Copy, [from, to]) = (&op.body, &op.accesses[..]) else { return None };
    let suits = |end: &Access| {
        is_near(plan, op, end)
            && end.is_contiguous()
            && end.largest().total() <= MAX_BYTES_BY_KERNEL
    };
    (suits(from) && suits(to)).then(|| to.largest().total())
}

/// Whether the spans of two accesses meet. It compares physical bytes, as two buffers may share them.
pub(super) fn share_bytes(plan: &Planned, a: &Access, b: &Access) -> bool {
    let place = |access: &Access| {
        let (buffer, info) = (access.buffer(), &plan.graph.buffers.list[access.buffer()]);
        let start = plan.schedule.offsets[buffer] + access.rect.start;
        let slot = matches!(info.storage, Storage::Slot | Storage::HostSlot).then_some(buffer);
        (
            (info.storage, (info.storage == Storage::Arena).then(|| info.device()), slot),
            start..start + (access.rect.end() - access.rect.start),
        )
    };
    let ((area, a), (other, b)) = (place(a), place(b));
    area == other && a.start < b.end && b.start < a.end
}

/// Whether two copies must stay in order.
fn conflict(plan: &Planned, first: &Op, second: &Op) -> bool {
    let clash = |a, b| share_bytes(plan, a, b);
    let ([from, to], [next_from, next_to]) = (&first.accesses[..], &second.accesses[..]) else {
        return true;
    };
    clash(to, next_to) || clash(to, next_from) || clash(from, next_to)
}

/// For each step, the steps that are submitted in its place: itself, a batch, a region, or none.
fn merge(
    plan: &Planned,
    steps: &[Step],
    first: usize,
    regions: &[ResidentSteps],
) -> Vec<SmallVec<[usize; 2]>> {
    let (mut is_waited_for, op) =
        (vec![false; steps.len()], |at: usize| plan.graph.op(steps[at].op));
    steps
        .iter()
        .flat_map(|step| &step.waits)
        .for_each(|&wait| is_waited_for[wait as usize - first] = true);
    let mut placed = vec![SmallVec::new(); steps.len()];
    let mut open = Vec::from_iter((0..plan.schedule.lanes).map(|_| Batch::default()));
    let close = |batch: &mut Batch, placed: &mut [SmallVec<_>]| {
        if !batch.steps.is_empty() {
            let Batch { steps, place, .. } = std::mem::take(batch);
            placed[place] = steps;
        }
    };
    for region in regions {
        placed[region.steps.start - first].extend(region.steps.clone().map(|at| at - first));
    }
    let is_alone = |(_, step): &(usize, &Step)| {
        regions.is_empty() || (step.lane as usize) < plan.schedule.streams
    };
    for (at, step) in steps.iter().enumerate().filter(is_alone) {
        let batch = &mut open[step.lane as usize];
        let Some(bytes) = small_copy_bytes(plan, op(at)) else {
            close(batch, &mut placed);
            placed[at].push(at);
            continue;
        };
        let is_full = batch.steps.len() == MAX_COPIES || batch.bytes + bytes > MAX_MERGED_BYTES;
        if is_full
            || (batch.is_waited_for && !step.waits.is_empty())
            || batch.steps.iter().any(|&earlier| conflict(plan, op(earlier), op(at)))
        {
            close(batch, &mut placed);
        }
        if !batch.is_waited_for {
            (batch.place, batch.is_waited_for) = (at, is_waited_for[at]);
        }
        batch.steps.push(at);
        batch.bytes += bytes;
    }
    open.iter_mut().for_each(|batch| close(batch, &mut placed));
    placed
}

/// For each step, whether it gets a higher priority, because delaying it would delay the segment.
fn urgent(plan: &Planned, steps: &[Step], first: usize) -> Vec<bool> {
    let length = |step: &Step| step.time_us.end - step.time_us.start;
    // The longest path from the end of each step, and from the start of the next on each lane.
    let (mut rest, mut lanes) = (vec![0.0f64; steps.len()], vec![0.0f64; plan.schedule.lanes]);
    for (at, step) in steps.iter().enumerate().rev() {
        rest[at] = rest[at].max(lanes[step.lane as usize]);
        let path = rest[at] + length(step);
        lanes[step.lane as usize] = path;
        step.waits
            .iter()
            .map(|&wait| wait as usize - first)
            .for_each(|at| rest[at] = rest[at].max(path));
    }
    let (start, longest) = (steps[0].time_us.start, lanes.into_iter().fold(0.0, f64::max));
    let is_critical = |at: usize| steps[at].time_us.end - start + rest[at] >= longest * 0.99;
    let is_obstacle = |at: usize| {
        !is_critical(at)
            && length(&steps[at]) >= MIN_OBSTACLE_US
            && !matches!(plan.graph.op(steps[at].op).body, Body::Copy)
    };
    let is_worth_it = (0..steps.len()).any(is_obstacle);
    (0..steps.len()).map(|at| is_worth_it && is_critical(at)).collect()
}

/// The dispatches of a segment. `has_resident` says whether the device has resident kernels.
pub(super) fn lower(plan: &Planned, segment: &Segment, has_resident: bool) -> Box<[Dispatch]> {
    let (schedule, first) = (&plan.schedule, segment.steps.start);
    let regions = if has_resident { &schedule.regions[..] } else { &[] };
    let [from, to] =
        [first, segment.steps.end].map(|end| regions.partition_point(|it| it.steps.end <= end));
    let (own, mut next) = (&regions[from..to], Region { number: from, first_task: 0 });
    let steps = &schedule.steps[segment.steps.clone()];
    let (urgent, mut dispatch_of) = (urgent(plan, steps, first), vec![0; steps.len()]);
    let (mut dispatches, mut last_region) = (Vec::<Dispatch>::new(), None);
    let batches = merge(plan, steps, first, own).into_iter().filter(|batch| !batch.is_empty());
    let mut own = own.iter().peekable();
    for batch in batches {
        let (number, Step { op, lane, .. }) = (dispatches.len() as u32, &steps[batch[0]]);
        let priority = 2 * plan.options.priority as u8 + u8::from(urgent[batch[0]]);
        let mut this = Dispatch {
            ops: batch.iter().map(|&at| steps[at].op).collect(),
            lane: *lane,
            device: plan.graph.op(*op).device(),
            ..Dispatch::alone(*op, priority)
        };
        for &at in &batch {
            dispatch_of[at] = number;
            let waits = steps[at].waits.iter().map(|&wait| dispatch_of[wait as usize - first]);
            this.waits.extend(waits.filter(|&wait| wait != number));
        }
        if let Some(region) = own.next_if(|region| region.steps.start == first + batch[0]) {
            (this.lane, this.region) = (region.stream, Some(next));
            next = Region {
                number: next.number + 1,
                first_task: next.first_task + region.steps.len(),
            };
            this.body = this.ops.iter().map(|&op| Dispatch::alone(op, priority)).collect();
            // The plan orders regions only by their blocks' lanes, which are not streams.
            this.waits.extend(last_region.replace(number));
        } else if let Some(block) = (*lane as usize).checked_sub(schedule.streams) {
            this.lane = (schedule.streams + block % STREAMS_FOR_BLOCKS) as u32;
        } else if let Some(body) = plan.bodies.get(op) {
            let lowered = body.schedule.segments.first().map(|only| lower(body, only, false));
            this.body = lowered.unwrap_or_default();
            this.can_fail = body.graph.can_fail();
        }
        // Of several waits for one lane, the last implies the rest.
        this.waits.retain(|wait| dispatches[*wait as usize].lane != this.lane);
        this.waits.sort_unstable_by_key(|&wait: &u32| (dispatches[wait as usize].lane, !wait));
        this.waits.dedup_by_key(|wait| dispatches[*wait as usize].lane);
        this.waits.iter().for_each(|&wait| dispatches[wait as usize].waiters += 1);
        dispatches.push(this);
    }
    dispatches.into()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{Graph, PlanOptions, Priority, ops};

    fn lowered(graph: &Graph, options: PlanOptions) -> Box<[Dispatch]> {
        let plan = graph.plan_with(options).unwrap();
        lower(&plan.0, &plan.0.schedule.segments[0], false)
    }

    #[test]
    fn small_copies_merge_unless_they_share_bytes() {
        let sizes = |targets: usize| {
            let mut graph = Graph::new();
            let (host, slot) = (graph.host::<u8>("host", 300), graph.slot::<u8>("slot", 300));
            for at in 0..300 {
                graph.copy(host.range(at..=at), slot.range(at % targets..=at % targets)).unwrap();
            }
            let options = PlanOptions::new().effort(Duration::ZERO);
            Vec::from_iter(lowered(&graph, options).iter().map(|dispatch| dispatch.ops.len()))
        };
        assert_eq!(
            (sizes(300), sizes(100), sizes(1)),
            (vec![128, 128, 44], vec![100; 3], vec![1; 300])
        );
    }

    #[test]
    fn copies_between_cards_stay_with_the_copy_engines() {
        let mut graph = Graph::new();
        for _ in 0..4 {
            let (near, far) = (graph.slot::<u8>("near", 8), graph.slot::<u8>("far", 8));
            graph.place(far, 1).unwrap();
            graph.copy(far, near).unwrap();
        }
        let plan = graph.plan_with(PlanOptions::new().devices(2)).unwrap();
        let plan = &*plan.0;
        let crosses = |op: &Op| {
            op.accesses
                .iter()
                .any(|it| plan.graph.buffers.list[it.buffer()].device() != op.device())
        };
        let all = lower(plan, &plan.schedule.segments[0], false);
        let crossing = Vec::from_iter(
            all.iter().filter(|it| it.ops.iter().any(|&op| crosses(plan.graph.op(op)))),
        );
        assert_eq!(crossing.len(), 4);
        for dispatch in crossing {
            let op = plan.graph.op(dispatch.ops[0]);
            assert!(dispatch.ops.len() == 1 && small_copy_bytes(plan, op).is_none());
        }
    }

    #[test]
    fn the_critical_path_goes_first_where_a_long_op_could_hold_it_up() {
        let priorities = |side_us, priority| {
            let mut graph = Graph::new();
            let (long, side) = (graph.slot::<u32>("long", 1), graph.slot::<u32>("side", 1));
            for (slot, micros) in [(long, 50), (long, 50), (side, side_us)] {
                graph.add(ops::shift(slot, 1).cost(Duration::from_micros(micros))).unwrap();
            }
            let mut all = lowered(&graph, PlanOptions::new().priority(priority));
            all.sort_by_key(|dispatch| dispatch.ops[0]);
            Vec::from_iter(all.iter().map(|dispatch| dispatch.priority))
        };
        assert_eq!(priorities(60, Priority::Normal), [1, 1, 0]);
        assert_eq!(priorities(60, Priority::High), [3, 3, 2]);
        assert_eq!(priorities(5, Priority::Normal), [0, 0, 0]);
    }
}
