//! One node of a graph: what it does, and which bytes it reads and writes.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use smallvec::{SmallVec, smallvec};

use super::GraphData;
use super::access::Access;
use super::arg::{ArgList, Operand};
use super::channel::Traffic;
use super::collective::Collective;
use super::composite::Flattened;
use super::formula::{Formula, Variable};
use super::grid::{Geometry, Grid};
use super::handle::Key;
use super::raw::{RawCall, RawCode};
use super::view::View;
use crate::base::element::Element;
use crate::base::error::{BoxError, Error, Label, Name};
use crate::kernel::{Args, HostCode, HostFn, Kernel, Mode, Packing};

/// A copy, a computation or a point of synchronisation. Built-in ones come from
/// [`ops`](crate::ops).
#[derive(Clone)]
pub struct Op {
    pub(crate) label: Label,
    pub(crate) cost_us: Option<f64>,
    pub(crate) accesses: SmallVec<[Access; 2]>,
    pub(crate) body: Body,
    pub(crate) stage: Stage,
    pub(crate) device: Option<u32>,
    /// Whether it is a user's kernel whose grid the host can make empty while a view that it writes is not.
    pub(crate) may_skip_writes: bool,
    /// An error found while the op was built. `Graph::add` returns it.
    pub(crate) defect: Option<Error>,
}

/// When an op runs, relative to all others. A graph file's inputs are on the device from the start,
/// and its outputs stay to the end. Their copies therefore get stages of their own, which count as
/// taking no time and appear in no report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    /// The upload of a whole buffer, before every other op.
    Before,
    Main,
    /// The download of a whole buffer, after every other op.
    After,
}

pub(crate) type AsyncCode =
    dyn for<'a> Fn(Args<'a>) -> BoxFuture<'a, Result<(), BoxError>> + Send + Sync;

/// What an op does.
#[derive(Clone)]
pub(crate) enum Body {
    /// Copies the first access to the second.
    Copy,
    /// Sets the first access to a repeated pattern of four bytes.
    Fill(u32),
    /// Kernels, one after another. If `scratch > 0`, validation appends a workspace of that size.
    Launch {
        launches: Box<[Launch]>,
        scratch: u64,
    },
    Raw(Arc<RawCode>, Vec<Operand>),
    Host(HostCode, Vec<Operand>),
    AsyncHost(Arc<AsyncCode>, Vec<Operand>),
    Loop(Arc<Loop>),
    /// Gives a device length the value of the `u32` that is the op's one access.
    SetLength(Variable),
    Collective(Collective),
    Barrier,
    Gate,
    /// Validation appends a write to a hidden host buffer for each access, in the same order.
    Checkpoint,
}

#[derive(Clone)]
pub(crate) struct Launch {
    pub kernel: Kernel,
    /// With every length at its bound.
    pub geometry: Geometry,
    /// The number of blocks along each axis, if any of them varies.
    pub blocks: Option<Box<[Formula; 3]>>,
    pub operands: Vec<Operand>,
    pub packing: Option<Arc<Packing>>,
    /// Why no device can launch the grid. `Graph::add` returns it.
    pub(super) defect: Option<Error>,
}

impl Launch {
    pub fn new(kernel: Kernel, grid: Grid, operands: Vec<Operand>) -> Self {
        let blocks = grid.varies().then(|| Box::new(grid.blocks()));
        let (geometry, defect) = (grid.geometry(), grid.check().err());
        Self { kernel, geometry, blocks, operands, packing: None, defect }
    }

    /// The op's accesses that the kernel reads before its wait.
    pub fn early(&self) -> &[usize] {
        self.packing.as_ref().map_or(&[], |packing| &packing.early)
    }

    /// Whether it has a tensor map or a cooperative grid, which no updater can change.
    pub fn has_frozen_numbers(&self) -> bool {
        let has_map = |it: &Arc<Packing>| (0..it.values.len()).any(|at| it.is_tensor_map(at));
        self.geometry.is_cooperative || self.packing.as_ref().is_some_and(has_map)
    }
}

/// The data of a loop op. The op's last access is the loop's hidden [state](Loop::STATE_BYTES).
#[derive(Clone)]
pub(crate) struct Loop {
    /// The body's buffers are all slots, which stand for buffers of the enclosing graph. Its scalars
    /// and lengths are those of the outermost graph, and not in its own table.
    pub body: Arc<GraphData>,
    /// One for each slot of the body.
    pub anchors: Vec<Anchor>,
    /// The slots that stand for arena buffers which only the body uses.
    pub locals: Vec<usize>,
    /// `None` if the loop always takes all its `turns`.
    pub flag: Option<Flag>,
    pub turns: Formula,
    /// The scalars that the body uses, and the lengths that it follows but does not set.
    pub(super) scalars: Vec<Key>,
    pub(super) lengths: Vec<Variable>,
    pub(super) lengths_set: Vec<Variable>,
    /// One for each channel that the body sends to.
    pub traffic: Vec<Traffic>,
    /// The depth of nesting: 1 if the body has no loops.
    pub(super) depth: usize,
}

/// Locates a slot of a loop's body: it starts `offset` bytes before one of the op's accesses.
#[derive(Clone, Copy)]
pub(crate) struct Anchor {
    /// An index into the accesses of the loop's op.
    pub access: usize,
    pub offset: u64,
}

/// Where the `u32` is that a loop tests before each turn.
#[derive(Clone, Copy)]
pub(crate) struct Flag {
    /// An index into the buffers of the loop's body.
    pub slot: usize,
    /// In bytes, from the start of the slot.
    pub offset: u64,
}

impl Loop {
    /// The size of a loop's state on the device: a `u64` count of turns, and a `u64` time of the
    /// last check of the host's stop request.
    pub const STATE_BYTES: u64 = 16;
    /// Where the arena of the body's plan starts, from the start of the state.
    pub const ARENA_OFFSET: u64 = super::ALIGN;
}

impl Op {
    #[track_caller]
    pub(crate) fn new(name: Name, accesses: SmallVec<[Access; 2]>, body: Body) -> Self {
        let label = Label::here(name);
        Self {
            label,
            cost_us: None,
            accesses,
            body,
            stage: Stage::Main,
            device: None,
            may_skip_writes: false,
            defect: None,
        }
    }

    /// A copy that the planner adds, from the first access to the second.
    pub(crate) fn added_copy(name: String, accesses: [Access; 2], stage: Stage) -> Self {
        let label = Label { name: Name::Shared(name.into()), location: None };
        Self { label, stage, ..Self::new(Name::Fixed(""), accesses.into(), Body::Copy) }
    }

    /// A barrier that edge inference adds, so that later ops need one edge in place of many.
    pub(super) fn join() -> Self {
        let label = Label { name: Name::Fixed("join"), location: None };
        Self { label, ..Self::new(Name::Fixed(""), SmallVec::new(), Body::Barrier) }
    }

    #[track_caller]
    fn with_args(name: Name, args: impl ArgList, body: impl FnOnce(Vec<Operand>) -> Body) -> Self {
        let Flattened { accesses, operands, packing, defect } = Flattened::new(args);
        let mut op = Self { defect, ..Self::new(name, accesses, body(operands)) };
        let problem = match (&mut op.body, packing) {
            (_, None) => return op,
            (Body::Launch { launches, .. }, Some(packing))
                if launches[0].kernel.task().is_none() =>
            {
                let is_allowed = packing.early.is_empty() || launches[0].kernel.has_own_wait();
                launches[0].packing = Some(Arc::new(packing));
                (!is_allowed).then_some("an early read needs a kernel that `waits_itself`")
            }
            _ => Some("only a kernel takes a struct, a tensor map, or an early or unpassed access"),
        };
        op.defect = op.defect.or(problem.map(Error::invalid));
        op
    }

    /// Copies between two views with equally many elements: host to device, device to host, or
    /// device to device. If both are 2-D regions, their rows must be equally long.
    #[track_caller]
    pub fn copy<T: Element>(from: impl Into<View<T>>, to: impl Into<View<T>>) -> Self {
        let accesses = smallvec![from.into().read(), to.into().write()];
        Self::new(Name::Fixed("copy"), accesses, Body::Copy)
    }

    /// Launches a kernel on device buffers. Each access becomes a pointer.
    ///
    /// A grid of no blocks launches nothing, and its views keep their old bytes. A run is refused if that
    /// would leave a view that the kernel writes with no value.
    ///
    /// # Safety
    /// For every value that its scalars and lengths may take, the kernel must touch only the views
    /// that it is given, and only as they are declared. A variable of its module that anything writes
    /// is such a view too, unless your own edges and awaits order its uses. That must also hold if an earlier loop was
    /// stopped early, after any of its turns. If it is given [lists of pages](crate::Pages::list), it
    /// must touch only their ranges of their slots.
    #[track_caller]
    pub unsafe fn launch(kernel: &Kernel, grid: Grid, args: impl ArgList) -> Self {
        let mut op = Self::with_args(Name::Shared(kernel.shared_name()), args, |operands| {
            let launches = Box::new([Launch::new(kernel.clone(), grid, operands)]);
            Body::Launch { launches, scratch: 0 }
        });
        if grid.varies() || op.launches()[0].geometry.blocks.contains(&0) {
            // The host can refuse a run only for lengths that it knows.
            let [known, unknown] = [true, false].map(|is_known| {
                let axes = grid.blocks().into_iter();
                Vec::from_iter(axes.filter(|it| is_known == (it.varies() && !it.follows_device())))
            });
            for write in op.accesses.iter_mut().filter(|it| it.mode == Mode::Write) {
                let can_miss = |blocks: &Formula| !write.bytes().vanishes_with(blocks);
                op.may_skip_writes |= known.iter().any(can_miss);
                if unknown.iter().any(can_miss) {
                    write.mode = Mode::Update;
                }
            }
        }
        op
    }

    /// The numbers of blocks that can be 0 in a run in which this write of its own has bytes.
    pub(crate) fn blocks_needed_by(&self, access: &Access) -> impl Iterator<Item = &Formula> {
        let is_write = self.may_skip_writes && access.mode == Mode::Write;
        let (launches, bytes) = (self.launches().iter().filter(move |_| is_write), access.bytes());
        let axes = launches.filter_map(|launch| launch.blocks.as_deref()).flatten();
        axes.filter(move |blocks| !bytes.vanishes_with(blocks))
    }

    /// Calls `call` to enqueue work of its own on the lane's stream, such as a library call.
    ///
    /// # Safety
    /// The closure must put all its device work on the stream that it is given. That work must
    /// touch only the views in `args`, as they are declared, and memory that the closure owns. Lists of
    /// pages bind it as they do a [kernel](Self::launch).
    #[track_caller]
    pub unsafe fn raw(call: RawCall, args: impl ArgList) -> Self {
        Self::with_args(Name::Fixed("raw call"), args, |operands| {
            Body::Raw(Arc::new(call.0), operands)
        })
    }

    /// Runs `task` on a thread of the executor, where it may block. Its views must be of host
    /// buffers. A panic or an error fails the run.
    #[track_caller]
    pub fn host<Signature>(args: impl ArgList, task: impl HostFn<Signature>) -> Self {
        Self::with_args(Name::Fixed("host task"), args, |operands| {
            Body::Host(HostCode::new(task), operands)
        })
    }

    /// As [`Op::host`], but awaits a future: on the tokio runtime that started the run, or on a
    /// thread of the executor if there is none.
    ///
    /// ```
    /// # let mut graph = overlane::Graph::new();
    /// let data = graph.host::<u8>("data", 16);
    /// graph.add(overlane::Op::host_async([data.write()], |args| {
    ///     Box::pin(async move {
    ///         let (data,): (&mut [u8],) = args.unpack()?;
    ///         tokio::task::yield_now().await;
    ///         data.fill(7);
    ///         Ok(())
    ///     })
    /// }))?;
    /// # Ok::<(), overlane::Error>(())
    /// ```
    #[track_caller]
    pub fn host_async<F>(args: impl ArgList, task: F) -> Self
    where
        F: for<'a> Fn(Args<'a>) -> BoxFuture<'a, Result<(), BoxError>> + Send + Sync + 'static,
    {
        Self::with_args(Name::Fixed("host task"), args, |operands| {
            Body::AsyncHost(Arc::new(task), operands)
        })
    }

    /// Does nothing, between its predecessors and its successors.
    #[track_caller]
    pub fn barrier() -> Self {
        Self::new(Name::Fixed("barrier"), SmallVec::new(), Body::Barrier)
    }

    /// Holds its successors until the host opens it: see [`Run::gate`](crate::Run::gate).
    #[track_caller]
    pub fn gate() -> Self {
        Self::new(Name::Fixed("gate"), SmallVec::new(), Body::Gate)
    }

    /// Copies device views to the host, where they can be awaited while the run goes on: see
    /// [`Run::checkpoint`](crate::Run::checkpoint).
    #[track_caller]
    pub fn checkpoint(views: impl IntoIterator<Item = Access>) -> Self {
        let reads = views.into_iter().map(|view| Access { mode: Mode::Read, ..view });
        Self::new(Name::Fixed("checkpoint"), reads.collect(), Body::Checkpoint)
    }

    /// Names the op, for errors and reports.
    pub fn named(mut self, name: impl AsRef<str>) -> Self {
        self.label.name = Name::Shared(name.as_ref().into());
        self
    }

    /// Tells the planner how long the op takes. A wrong estimate costs speed, never correctness.
    /// The default depends on the bytes that the op accesses, and is at least 5 µs for a kernel.
    pub fn cost(mut self, estimate: Duration) -> Self {
        self.cost_us = Some(estimate.as_secs_f64() * 1e6);
        self
    }

    /// Places the op on one of the plan's [devices](crate::PlanOptions::devices), counted from 0.
    /// An op that is not placed runs on the device of a buffer that it writes. Failing that, the
    /// planner chooses by where the op's data is and how busy the devices are.
    pub fn on(mut self, device: usize) -> Self {
        self.device = Some(device.try_into().unwrap_or(u32::MAX));
        self
    }

    /// The device that the op is placed on, or 0. In a [plan's DAG](crate::Plan::dag), the device
    /// that the op runs on.
    pub fn device(&self) -> usize {
        self.device.unwrap_or(0) as usize
    }

    /// The op's name.
    pub fn name(&self) -> &str {
        &self.label.name
    }

    /// True if the op runs on the host, and not on a lane.
    pub(crate) fn is_on_host(&self) -> bool {
        matches!(self.body, Body::Host(..) | Body::AsyncHost(..) | Body::Gate)
    }

    pub(crate) fn launches(&self) -> &[Launch] {
        match &self.body {
            Body::Launch { launches, .. } => launches,
            _ => &[],
        }
    }
}

/// A barrier. petgraph's `extend_with_edges` asks for a default.
impl Default for Op {
    #[track_caller]
    fn default() -> Self {
        Self::barrier()
    }
}

impl fmt::Debug for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
