//! Replay as a CUDA Graph, built node by node.
//!
//! A graph of kernels alone launches several times faster than one that also has copy nodes, and a
//! last kernel that writes a pinned counter is seen sooner than a write by the stream. So a recording that
//! has kernels does its small copies and its signal with the kernels of `support.ptx`.
//!
//! Only kernel nodes are ever disabled. A disabled memset node can drop the order of the kernels
//! around it (driver 580), so an empty fill or copy is an empty node, in a recording of its own.

use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUgraphNode};
use smallvec::{SmallVec, smallvec};

use super::nodes::{Builder, Conditional};
use super::support::Call;
use super::{Gpu, cleanup, params, raw_stream};
use crate::backend::link::Link;
use crate::backend::{Command, Function, GraphExec, Node, PinnedCounter, StreamId};
use crate::base::error::{FirstError, Result};
use crate::nvidia::call::{Handle, cu, cu_get};
use crate::nvidia::exit::ExitDelay;

/// cudarc's type for this flag differs with the toolkit.
const USE_NODE_PRIORITY: u64 = 8;

/// How many kernels, joined by ordinary edges, come before the decider in a loop's body. Empty kernels
/// make up the number.
///
/// With none or one, WHILE nodes that run at the same time fault the device (error 719, driver 580), in
/// plain CUDA C too, and sooner beside a kernel that writes to pinned memory. A kernel behind a
/// programmatic edge does not count, and a delay or a fence in the decider does not help. Two have not
/// been seen to fault, and the third is a margin.
const MIN_KERNELS_IN_A_TURN: u32 = 3;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Kernel {
        is_enabled: bool,
    },
    Loop,
    Empty,
    /// A copy, a memset, a captured call or an event.
    Other,
}

pub(super) struct CudaGraph {
    gpu: Arc<Gpu>,
    /// Kept because the calls that update an instance take nodes of its source graph.
    graph: Handle<sys::CUgraph>,
    instance: Handle<sys::CUgraphExec>,
    nodes: Vec<(Handle<CUgraphNode>, Kind)>,
    /// The kernels of its nodes, which stay loaded until it has been destroyed.
    functions: Vec<Function>,
    /// By node.
    loops: HashMap<usize, Conditional>,
    /// What its last kernel sets to 1. A recording without kernels has none.
    counter: Option<PinnedCounter>,
    /// The communicator of its collectives. NCCL cannot destroy that while a CUDA Graph holds it.
    link: Option<Arc<dyn Link>>,
}

impl CudaGraph {
    pub fn new(gpu: &Arc<Gpu>, nodes: &[Node]) -> Result<Option<Self>> {
        let _current = gpu.context.enter()?;
        let is_kernel = |node: &Node| {
            matches!(node.command, Command::Launch { .. } | Command::Copies(_) | Command::Loop(_))
        };
        let counter = nodes.iter().any(is_kernel).then(|| gpu.context.counter()).transpose()?;
        // SAFETY: a context is current.
        let graph = Handle(unsafe { cu_get!(cuGraphCreate(0)) }?);
        let (instance, loops) = (Handle(null_mut()), HashMap::new());
        let link = nodes.iter().find_map(|node| match &node.command {
            Command::Collective(link, _) => Some(link.clone()),
            _ => None,
        });
        let functions = Vec::from_iter(nodes.iter().filter_map(|node| match &node.command {
            Command::Launch { function, .. } => Some(function.clone()),
            _ => None,
        }));
        let gpu = gpu.clone();
        let mut this =
            Self { gpu, graph, instance, nodes: Vec::new(), functions, loops, counter, link };
        let is_captured =
            |node: &Node| matches!(node.command, Command::Raw { .. } | Command::Collective(..));
        match this.build(nodes) {
            // A capture may hold kinds of node that a child graph or a loop's body cannot.
            Err(error) if !error.is_device_fault() && nodes.iter().any(is_captured) => {
                tracing::warn!(%error, "a recording cannot hold a raw call, so its segment runs on streams");
                Ok(None)
            }
            built => Ok(built?.then_some(this)),
        }
    }

    fn build(&mut self, nodes: &[Node]) -> Result<bool> {
        let depths = kernel_depths(nodes);
        for (node, &depth) in nodes.iter().zip(&depths) {
            let may_overlap = (node.parent.is_none() || depth > MIN_KERNELS_IN_A_TURN)
                && always_runs_after_one_kernel(node, nodes);
            let Some((added, kind)) =
                self.add(node, may_overlap).map_err(|error| error.in_op(&node.op))?
            else {
                return Ok(false);
            };
            self.nodes.push((Handle(added), kind));
        }
        self.close(nodes, &depths)?;
        let flags = if nodes.iter().any(|node| node.priority > 0) { USE_NODE_PRIORITY } else { 0 };
        // SAFETY: the graph is ours.
        self.instance =
            Handle(unsafe { cu_get!(cuGraphInstantiateWithFlags(self.graph.0, flags)) }?);
        for (index, node) in nodes.iter().enumerate() {
            self.enable(index, !node.command.is_empty())?;
        }
        Ok(true)
    }

    fn builder(&self, parent: Option<u32>) -> Builder<'_> {
        let graph = parent.map_or(self.graph, |parent| self.loops[&(parent as usize)].body);
        Builder { gpu: &self.gpu, graph: graph.0 }
    }

    fn handles(&self, indices: &[u32]) -> SmallVec<[CUgraphNode; 8]> {
        indices.iter().map(|&index| self.nodes[index as usize].0.0).collect()
    }

    /// `may_overlap` allows a programmatic edge into the node.
    fn add(&mut self, node: &Node, may_overlap: bool) -> Result<Option<(CUgraphNode, Kind)>> {
        let (builder, after) = (self.builder(node.parent), self.handles(&node.after));
        if let Command::Loop(turns) = node.command {
            let (added, conditional) = builder.conditional(turns, node.priority, &after)?;
            self.loops.insert(self.nodes.len(), conditional);
            return Ok(Some((added, Kind::Loop)));
        }
        if let Some(call) = self.gpu.call(&node.command, self.counter.is_some())? {
            let added = builder.kernel(&call, node.priority, &after, may_overlap)?;
            return Ok(Some((added, Kind::Kernel { is_enabled: true })));
        }
        let kind = if node.command.is_empty() { Kind::Empty } else { Kind::Other };
        Ok(builder.other(&node.command, &after)?.map(|added| (added, kind)))
    }

    /// Adds the kernel that ends each loop's turn, and the one that ends the recording.
    fn close(&mut self, nodes: &[Node], depths: &[u32]) -> Result<()> {
        let mut is_last = vec![true; nodes.len()];
        nodes
            .iter()
            .flat_map(|node| &node.after)
            .for_each(|&earlier| is_last[earlier as usize] = false);
        let mut lasts = HashMap::<Option<u32>, Vec<u32>>::new();
        for (index, node) in (0..).zip(nodes).filter(|(index, _)| is_last[*index as usize]) {
            lasts.entry(node.parent).or_default().push(index);
        }
        for (index, node) in nodes.iter().enumerate() {
            let Command::Loop(turns) = node.command else { continue };
            let parent = Some(index as u32);
            let call = self.gpu.decide(self.loops[&index].handle, turns, false)?;
            let last = lasts.remove(&parent).unwrap_or_default();
            let depth = last.iter().map(|&index| depths[index as usize]).max().unwrap_or(0);
            let mut last = self.handles(&last);
            for _ in depth..MIN_KERNELS_IN_A_TURN {
                let nothing = self.gpu.nothing();
                last = smallvec![self.builder(parent).kernel(
                    &nothing,
                    node.priority,
                    &last,
                    false
                )?];
            }
            let added = self.builder(parent).kernel(&call, node.priority, &last, false)?;
            self.loops.entry(index).and_modify(|it| it.deciders[1] = Handle(added));
        }
        if let Some(counter) = self.counter {
            let last = self.handles(&lasts.remove(&None).unwrap_or_default());
            let priority = nodes.iter().map(|node| node.priority).max().unwrap_or(0);
            self.builder(None).kernel(&self.gpu.finish(counter), priority, &last, false)?;
        }
        Ok(())
    }

    fn enable(&mut self, index: usize, is_wanted: bool) -> Result<()> {
        if let (node, Kind::Kernel { is_enabled }) = &mut self.nodes[index]
            && *is_enabled != is_wanted
        {
            // SAFETY: the node belongs to the instance's source graph.
            unsafe { cu!(cuGraphNodeSetEnabled(self.instance.0, node.0, is_wanted.into())) }?;
            *is_enabled = is_wanted;
        }
        Ok(())
    }

    fn set_kernel(&self, node: Handle<CUgraphNode>, call: &Call<'_>) -> Result<()> {
        let mut pointers = params::pointers(&call.values);
        let params = params::kernel_node(call.function, &call.geometry, &mut pointers);
        // SAFETY: the node is a kernel node of this function, and the driver copies the values.
        unsafe { cu!(cuGraphExecKernelNodeSetParams_v2(self.instance.0, node.0, &params)) }
    }

    fn set(&self, index: usize, command: &Command) -> Result<bool> {
        let (instance, node, context) =
            (self.instance.0, self.nodes[index].0, self.gpu.context.raw.0);
        if let Some(call) = self.gpu.call(command, self.counter.is_some())? {
            return self.set_kernel(node, &call).map(|()| true);
        }
        // SAFETY: the node is of the command's kind.
        let updated = unsafe {
            match command {
                Command::Loop(turns) => {
                    let conditional = &self.loops[&index];
                    conditional.deciders.into_iter().zip([true, false]).try_for_each(
                        |(node, is_first)| {
                            self.set_kernel(
                                node,
                                &self.gpu.decide(conditional.handle, *turns, is_first)?,
                            )
                        },
                    )
                }
                Command::Copy { from, to, .. } if to.rows == 1 => {
                    cu!(cuGraphExecMemcpyNodeSetParams(
                        instance,
                        node.0,
                        &params::copy(from, to),
                        context
                    ))
                }
                Command::Fill { to, pattern, unit } => {
                    cu!(cuGraphExecMemsetNodeSetParams(
                        instance,
                        node.0,
                        &params::fill(to, *pattern, *unit),
                        context
                    ))
                }
                _ => return Ok(false),
            }
        };
        // The driver refuses some changes, such as to memory of another kind of allocation.
        Ok(updated
            .inspect_err(|error| tracing::debug!(%error, "a node could not be updated"))
            .is_ok())
    }
}

fn always_launches(node: &Node) -> bool {
    node.is_never_empty && matches!(node.command, Command::Launch { .. })
}

/// For each node, how many kernels that always run are on the longest chain that ends with it.
fn kernel_depths(nodes: &[Node]) -> Vec<u32> {
    let mut depths = Vec::with_capacity(nodes.len());
    for node in nodes {
        let before = node.after.iter().map(|&index| depths[index as usize]).max().unwrap_or(0);
        depths.push(before + u32::from(always_launches(node)));
    }
    depths
}

fn always_runs_after_one_kernel(node: &Node, all: &[Node]) -> bool {
    node.is_never_empty && matches!(node.after[..], [only] if always_launches(&all[only as usize]))
}

impl GraphExec for CudaGraph {
    fn update(&mut self, index: usize, command: &Command) -> Result<bool> {
        let _current = self.gpu.context.enter()?;
        let is_updated = match (self.nodes[index].1, command.is_empty()) {
            (Kind::Kernel { .. } | Kind::Empty, true) => true,
            (Kind::Empty, false) | (Kind::Loop | Kind::Other, true) => false,
            (_, false) => self.set(index, command)?,
        };
        self.enable(index, !command.is_empty()).map(|()| is_updated)
    }

    fn binds_allocations(&self, index: usize) -> bool {
        self.nodes[index].1 == Kind::Other
    }

    unsafe fn launch(
        &mut self,
        stream: StreamId,
        _: &Arc<FirstError>,
    ) -> Result<Option<PinnedCounter>> {
        let _current = self.gpu.context.enter()?;
        self.counter.inspect(|counter| counter.set(0));
        // SAFETY: the instance is ours, and the caller keeps every node's memory until completion.
        unsafe { cu!(cuGraphLaunch(self.instance.0, raw_stream(stream))) }.map(|()| self.counter)
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        let (gpu, graph, instance, counter) =
            (self.gpu.clone(), self.graph, self.instance, self.counter);
        // Dropping the link defers more clean-up, and the process must not exit between the two.
        let link = self.link.take().map(|link| (link, ExitDelay::new(ExitDelay::BRIEF)));
        let functions = std::mem::take(&mut self.functions);
        cleanup::defer(move || {
            let (graph, instance, _current) = (graph, instance, gpu.context.enter());
            // SAFETY: both are ours, and the last launch has ended.
            unsafe {
                (!instance.0.is_null()).then(|| sys::cuGraphExecDestroy(instance.0));
                sys::cuGraphDestroy(graph.0);
            }
            gpu.context.owned.lock().spare_counters.extend(counter);
            drop((functions, link));
        });
    }
}
