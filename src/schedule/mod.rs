//! The planner's output as plain data: where and when each op runs, and each buffer's offset.

pub(crate) mod check;

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Schedule {
    pub lanes: usize,
    /// The lanes below this become streams, and the others blocks of resident kernels.
    pub streams: usize,
    /// In the order of their steps.
    pub regions: Vec<ResidentSteps>,
    /// Every op once, segment by segment, in an order in which it can be submitted.
    pub steps: Vec<Step>,
    pub segments: Vec<Segment>,
    /// For each buffer, its offset in the arena, the frame or the spill area. Slots have 0.
    pub offsets: Vec<u64>,
    /// The size of each device's arena.
    pub arenas: Vec<u64>,
    /// The size of the regions' task lists, which follow the first arena's buffers.
    pub list_bytes: u64,
    pub frame_bytes: u64,
    pub spill_bytes: u64,
    /// The number of copies between devices. They are numbered after the graph's own ops, and
    /// before the copies that spilling adds.
    pub transfers: usize,
    pub spills: Spills,
}

/// A region: consecutive steps on block lanes, which are launched as one resident kernel.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ResidentSteps {
    pub steps: Range<usize>,
    /// The stream lane on which the kernel is launched.
    pub stream: u32,
}

/// What spilling has appended to the graph's ops and buffers.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Spills {
    pub copies: usize,
    /// For each added buffer that holds only a part of its original, where that part starts.
    pub part_starts: BTreeMap<usize, u64>,
}

/// One op on a lane. It follows the lane's earlier steps in its segment, and its waits.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Step {
    pub op: u32,
    pub lane: u32,
    /// Earlier steps of the same segment, on other lanes.
    pub waits: SmallVec<[u32; 2]>,
    /// The predicted start and end.
    pub time_us: Range<f64>,
}

/// Steps that are submitted together, because none of them waits for the host. A host task, a gate
/// or a checkpoint is a segment by itself.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Segment {
    pub steps: Range<usize>,
    /// Earlier segments that end before this one starts. Nothing else orders segments.
    pub after: Vec<u32>,
}
