//! The static description of a plan, which the timelines of all its runs share.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::json_names::{self, OpKindName};
use crate::base::error::Name;
use crate::graph::{Body, GraphData, Op, Stage, Storage, Topology};
use crate::plan::Planned;
use crate::plan::cost::{self, Class};

/// What an op does, as a profile tells ops apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OpKind {
    /// A kernel, a library call or a closure on a lane.
    Compute,
    /// A copy from the host to the device.
    Upload,
    /// A copy from the device to the host, or a checkpoint.
    Download,
    /// A copy or a fill within a device, or a copy straight from another.
    DeviceCopy,
    /// A task on a thread of the host.
    HostTask,
    /// A barrier or a gate.
    Sync,
    /// Work with the other ranks of a communicator.
    Collective,
}

/// Why an op did not start sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// The op depends on another op in the graph.
    Dependency,
    /// The op reuses arena bytes that another op was still using.
    ArenaReuse,
    /// Another op occupied the lane, or a device engine that their lanes share.
    BusyLane,
    /// The host had not submitted the op, or an earlier host task or gate had not finished.
    Host,
    /// The op was submitted and everything before it had ended. This is launch latency, or work
    /// that the profile does not show.
    Device,
    /// Earlier work was still using the same bytes of a lasting buffer:
    /// [`Gap::buffer_wait`](super::Gap::buffer_wait) names both.
    LastingBuffer,
}

impl OpKind {
    pub(super) const ALL: [Self; 7] = [
        Self::Compute,
        Self::Upload,
        Self::Download,
        Self::DeviceCopy,
        Self::HostTask,
        Self::Sync,
        Self::Collective,
    ];

    pub(super) fn is_copy(self) -> bool {
        self.is_host_transfer() || self == Self::DeviceCopy
    }

    pub(super) fn is_host_transfer(self) -> bool {
        matches!(self, Self::Upload | Self::Download)
    }
}

impl Cause {
    pub(super) const ALL: [Self; 6] = [
        Self::Dependency,
        Self::ArenaReuse,
        Self::BusyLane,
        Self::Host,
        Self::Device,
        Self::LastingBuffer,
    ];
}

/// A plan without its code. The waits of its ops form no cycle.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Outline {
    pub graph: Arc<str>,
    /// The number of devices beyond the first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub more_devices: usize,
    /// The devices' arenas, laid end to end. The first includes the task lists of resident kernels.
    pub arena_bytes: u64,
    /// By op index.
    pub ops: Vec<OpOutline>,
    /// For each segment, the earlier ones that end before it starts.
    pub segments: Vec<Vec<u32>>,
    pub buffers: Vec<BufferOutline>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct OpOutline {
    pub name: Arc<str>,
    /// The file and line that created the op.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<Arc<str>>,
    #[serde(with = "OpKindName")]
    pub kind: OpKind,
    /// As [`Plan::lanes`](crate::Plan::lanes) counts them. Host tasks and gates have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lane: Option<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub device: u32,
    /// Set if the op's lane is a block of a resident kernel.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub block: Option<u32>,
    pub segment: u32,
    /// The bytes that a copy moves when every `Length` is at its maximum.
    #[serde(default, skip_serializing_if = "is_default")]
    pub bytes: u64,
    /// The ops that this op waits for directly, each listed once.
    #[serde(default, skip_serializing_if = "SmallVec::is_empty", with = "json_names::waits")]
    pub waits: SmallVec<[(u32, Cause); 2]>,
    /// True for an op outside [`Stage::Main`], which appears in no bar or figure.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hidden: bool,
}

/// One placement in the arena.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct BufferOutline {
    pub name: Arc<str>,
    pub offset: u64,
    pub bytes: u64,
    /// The ops that use the buffer, except hidden ones.
    pub ops: SmallVec<[u32; 4]>,
    /// True if a hidden op uses the buffer before the run, so it is live from the start.
    #[serde(default, skip_serializing_if = "is_default")]
    pub from_start: bool,
    /// True if a hidden op uses the buffer after the run, so it is live to the end.
    #[serde(default, skip_serializing_if = "is_default")]
    pub to_end: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl OpOutline {
    /// The display name of the op's lane.
    pub(super) fn lane_name(&self) -> String {
        match self.block {
            Some(block) => format!("block {block}"),
            None => format!("lane {}", self.lane.unwrap_or(0)),
        }
    }
}

impl Outline {
    pub fn new(plan: &Planned) -> Self {
        let Planned { graph, schedule, .. } = plan;
        let mut sources = HashMap::new();
        let mut ops: Vec<_> = (graph.dag.node_weights())
            .map(|op| {
                let source = op.label.location.map(|at| {
                    let text = || Arc::from(format!("{}:{}", at.file(), at.line()));
                    Arc::clone(sources.entry(std::ptr::from_ref(at)).or_insert_with(text))
                });
                describe(graph, op, source)
            })
            .collect();
        for edge in graph.dag.raw_edges() {
            ops[edge.target().index()]
                .waits
                .push((edge.source().index() as u32, Cause::Dependency));
        }
        for (number, segment) in (0..).zip(&schedule.segments) {
            let mut last_on = vec![None; schedule.lanes];
            for step in &schedule.steps[segment.steps.clone()] {
                let op = &mut ops[step.op as usize];
                op.segment = number;
                // If the wait is also an edge, the deduplication below keeps `Dependency`.
                let waits = step.waits.iter().map(|&wait| schedule.steps[wait as usize].op);
                op.waits.extend(waits.map(|other| (other, Cause::ArenaReuse)));
                if op.hidden || graph.op(step.op).is_on_host() {
                    continue;
                }
                (op.lane, op.block) =
                    (Some(step.lane), step.lane.checked_sub(schedule.streams as u32));
                op.waits.extend(last_on[step.lane as usize].replace(step.op).map(|other| {
                    let reuses = plan.options.budget.is_some() && share_bytes(plan, other, step.op);
                    (other, if reuses { Cause::ArenaReuse } else { Cause::BusyLane })
                }));
            }
        }
        let lanes = Vec::from_iter(BTreeSet::from_iter(ops.iter().filter_map(|op| op.lane)));
        for op in &mut ops {
            op.lane = op.lane.map(|lane| lanes.partition_point(|&other| other < lane) as u32);
            op.waits.retain(|&mut (other, _)| graph.op(other).stage == Stage::Main);
            op.waits.sort_unstable();
            op.waits.dedup_by_key(|&mut (other, _)| other);
        }
        Self {
            graph: graph.name().into(),
            more_devices: graph.more_devices,
            arena_bytes: schedule.arenas.iter().sum::<u64>() + schedule.list_bytes,
            ops,
            segments: schedule.segments.iter().map(|segment| segment.after.clone()).collect(),
            buffers: buffers(plan),
        }
    }

    /// The ops, linked by their waits.
    pub(super) fn topology(&self) -> Topology {
        let ops = (0..).zip(&self.ops);
        let edges = ops.flat_map(|(to, op)| op.waits.iter().map(move |&(from, _)| (from, to)));
        Topology::from_edges(self.ops.len(), edges)
    }
}

fn shared(name: &Name) -> Arc<str> {
    match name {
        Name::Fixed(name) => Arc::from(*name),
        Name::Shared(name) => name.clone(),
    }
}

/// The parts of an op's outline that do not depend on the schedule.
fn describe(graph: &GraphData, op: &Op, source: Option<Arc<str>>) -> OpOutline {
    let named = || op.accesses.iter().map(|access| access.largest().total()).sum::<u64>();
    let (kind, bytes) = match (cost::class(graph, op), &op.body) {
        // Both ends of a copy are among its accesses.
        (Class::Upload, _) => (OpKind::Upload, named() / 2),
        (Class::Download, _) => (OpKind::Download, named() / 2),
        (_, Body::Copy) => (OpKind::DeviceCopy, named() / 2),
        (_, Body::Fill(_)) => (OpKind::DeviceCopy, named()),
        (_, Body::Collective(_)) => (OpKind::Collective, 0),
        (_, Body::Barrier | Body::Gate) => (OpKind::Sync, 0),
        _ if op.is_on_host() => (OpKind::HostTask, 0),
        _ => (OpKind::Compute, 0),
    };
    let (name, hidden) = (shared(&op.label.name), op.stage != Stage::Main);
    OpOutline {
        name,
        source,
        kind,
        lane: None,
        device: op.device() as u32,
        block: None,
        segment: 0,
        bytes,
        waits: SmallVec::new(),
        hidden,
    }
}

/// True if the two ops use different buffers that overlap in one device's arena.
fn share_bytes(plan: &Planned, first: u32, second: u32) -> bool {
    let placed = |op: u32| {
        plan.graph.op(op).accesses.iter().filter_map(|access| {
            let (buffer, info) = (access.buffer(), &plan.graph.buffers.list[access.buffer()]);
            let start = plan.schedule.offsets[buffer];
            (info.storage == Storage::Arena && info.bytes() > 0)
                .then(|| (buffer, info.device(), start..start + info.bytes()))
        })
    };
    placed(first).any(|(ours, our_device, a)| {
        placed(second).any(|(theirs, their_device, b)| {
            ours != theirs && our_device == their_device && a.start < b.end && b.start < a.end
        })
    })
}

fn buffers(Planned { graph, schedule, usage, .. }: &Planned) -> Vec<BufferOutline> {
    let arena_start = |device: usize| match device {
        0 => 0,
        _ => schedule.arenas[..device].iter().sum::<u64>() + schedule.list_bytes,
    };
    let mut found: Vec<_> = (graph.buffers.list.iter().zip(&schedule.offsets).zip(usage))
        .map(|((info, &offset), usage)| {
            (info.storage == Storage::Arena && info.bytes() > 0 && usage.used).then(|| {
                BufferOutline {
                    name: shared(&info.name),
                    offset: offset + arena_start(info.device()),
                    bytes: info.padded(),
                    ops: SmallVec::new(),
                    from_start: false,
                    to_end: false,
                }
            })
        })
        .collect();
    for (index, op) in (0..).zip(graph.dag.node_weights()) {
        for access in &op.accesses {
            let Some(buffer) = &mut found[access.buffer()] else { continue };
            match op.stage {
                Stage::Before => buffer.from_start = true,
                Stage::After => buffer.to_end = true,
                Stage::Main if buffer.ops.last() == Some(&index) => {}
                Stage::Main => buffer.ops.push(index),
            }
        }
    }
    let task_lists = (schedule.list_bytes > 0).then(|| BufferOutline {
        name: "task lists".into(),
        offset: schedule.arenas[0],
        bytes: schedule.list_bytes,
        ops: SmallVec::new(),
        from_start: true,
        to_end: true,
    });
    found.into_iter().flatten().chain(task_lists).collect()
}

impl fmt::Display for OpKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Compute => "compute",
            Self::Upload => "upload",
            Self::Download => "download",
            Self::DeviceCopy => "device copy",
            Self::HostTask => "host task",
            Self::Sync => "sync",
            Self::Collective => "collective",
        })
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Dependency => "a dependency",
            Self::ArenaReuse => "arena reuse",
            Self::BusyLane => "a busy lane",
            Self::Host => "the host",
            Self::Device => "device latency",
            Self::LastingBuffer => "a lasting buffer",
        })
    }
}
