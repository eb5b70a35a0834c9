//! Replay as a CUDA Graph, built node by node.
//!
//! A graph of kernels alone launches several times faster than one that also has copy nodes, and a
//! last kernel that writes a pinned counter is seen sooner than a write by the stream. So a recording that
//! has kernels does its small copies and its signal with the kernels of `support.ptx`.
//!
//! Kernel nodes are changed, and switched off, by the recording's updaters: see `updater.rs`. A kernel
//! that is off keeps the order of its neighbours, also across programmatic edges. A memset node does
//! not (driver 580), so a fill that can be empty is a kernel.

use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUgraphNode};
use smallvec::{SmallVec, smallvec};

use super::nodes::{Builder, Conditional};
use super::updater::Tables;
use super::{Gpu, cleanup, params, raw_stream};
use crate::backend::link::Link;
use crate::backend::{Command, Function, GraphExec, Node, Part, PinnedCounter, StreamId};
use crate::base::byte_rect::ByteRect;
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

pub(super) struct CudaGraph {
    gpu: Arc<Gpu>,
    /// Kept because the calls that update an instance take nodes of its source graph.
    graph: Handle<sys::CUgraph>,
    instance: Handle<sys::CUgraphExec>,
    nodes: Vec<Handle<CUgraphNode>>,
    /// Set if it has updaters.
    tables: Option<Tables>,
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
    pub fn new(gpu: &Arc<Gpu>, nodes: &[Node], values: &[u64]) -> Result<Option<Self>> {
        let _current = gpu.context.enter()?;
        let is_kernel = |node: &Node| {
            node.pieces.is_some()
                || matches!(
                    node.command,
                    Command::Launch { .. } | Command::Loop(_) | Command::Update(_)
                )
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
        let mut this = Self {
            gpu: gpu.clone(),
            graph,
            instance,
            nodes: Vec::new(),
            tables: None,
            functions,
            loops,
            counter,
            link,
        };
        this.tables = Tables::new(gpu, nodes, values)?;
        // A capture may hold kinds of node that a child graph or a loop's body cannot, and a card may
        // have no loops or updates on the device.
        let may_be_refused = |node: &Node| {
            matches!(
                node.command,
                Command::Raw { .. }
                    | Command::Collective(..)
                    | Command::Update(_)
                    | Command::Loop(_)
            )
        };
        match this.build(nodes) {
            Err(error) if !error.is_device_fault() && nodes.iter().any(may_be_refused) => {
                tracing::warn!(%error, "the driver has refused a recording, so its segment runs on streams");
                Ok(None)
            }
            built => Ok(built?.then_some(this)),
        }
    }

    fn build(&mut self, nodes: &[Node]) -> Result<bool> {
        let depths = kernel_depths(nodes);
        for (at, (node, &depth)) in nodes.iter().zip(&depths).enumerate() {
            let may_overlap = (node.parent.is_none() || depth > MIN_KERNELS_IN_A_TURN)
                && Node::overlapped(nodes, at).is_some();
            let Some(added) = self.add(node, may_overlap).map_err(|error| error.in_op(&node.op))?
            else {
                return Ok(false);
            };
            self.nodes.push(Handle(added));
        }
        self.close(nodes, &depths)?;
        let flags = if nodes.iter().any(|node| node.priority > 0) { USE_NODE_PRIORITY } else { 0 };
        // SAFETY: the graph is ours.
        self.instance =
            Handle(unsafe { cu_get!(cuGraphInstantiateWithFlags(self.graph.0, flags)) }?);
        if let Some(tables) = &self.tables {
            // SAFETY: the context is current, and the instance has just been made.
            unsafe { tables.upload(&self.gpu, self.instance.0) }?;
        }
        Ok(true)
    }

    fn builder(&self, parent: Option<u32>) -> Builder<'_> {
        let graph = parent.map_or(self.graph, |parent| self.loops[&(parent as usize)].body);
        Builder { gpu: &self.gpu, graph: graph.0 }
    }

    fn handles(&self, indices: &[u32]) -> SmallVec<[CUgraphNode; 8]> {
        indices.iter().map(|&index| self.nodes[index as usize].0).collect()
    }

    /// `may_overlap` allows a programmatic edge into the node.
    fn add(&mut self, node: &Node, may_overlap: bool) -> Result<Option<CUgraphNode>> {
        let (builder, after) = (self.builder(node.parent), self.handles(&node.after));
        let call = match (&node.command, &self.tables) {
            (&Command::Loop(turns), _) => {
                let (added, conditional) = builder.conditional(turns, node.priority, &after)?;
                self.add_patches(node, conditional.first.0)?;
                self.loops.insert(self.nodes.len(), conditional);
                return Ok(Some(added));
            }
            (Command::Update(update), Some(tables)) => {
                Some(tables.call(&self.gpu, self.nodes.len() as u32, update)?)
            }
            (command @ Command::Copy { to, .. }, _)
                if node.patches.iter().all(|it| it.field.part == Part::Start) =>
            {
                self.gpu.call(command, node.pieces)?.map(|call| call.spread(*to))
            }
            (command, _) => self.gpu.call(command, node.pieces)?,
        };
        let Some(call) = call else { return builder.other(&node.command, &after) };
        let added = builder.kernel(&call, node.priority, &after, may_overlap)?;
        self.add_patches(node, added).map(|()| Some(added))
    }

    fn add_patches(&mut self, node: &Node, kernel: CUgraphNode) -> Result<()> {
        self.tables.as_mut().map_or(Ok(()), |tables| tables.add_patches(node, kernel))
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
            self.add_patches(node, added)?;
        }
        if let Some(counter) = self.counter {
            let last = self.handles(&lasts.remove(&None).unwrap_or_default());
            let priority = nodes.iter().map(|node| node.priority).max().unwrap_or(0);
            self.builder(None).kernel(&self.gpu.finish(counter, 1), priority, &last, false)?;
        }
        Ok(())
    }
}

/// For each node, how many kernels that always run are on the longest chain that ends with it.
fn kernel_depths(nodes: &[Node]) -> Vec<u32> {
    let mut depths = Vec::with_capacity(nodes.len());
    for node in nodes {
        let before = node.after.iter().map(|&index| depths[index as usize]).max().unwrap_or(0);
        depths.push(before + u32::from(node.always_launches));
    }
    depths
}

impl GraphExec for CudaGraph {
    fn update_copy(&mut self, node: usize, from: ByteRect, to: ByteRect) -> Result<bool> {
        let (_current, context) = (self.gpu.context.enter()?, self.gpu.context.raw.0);
        let (instance, node) = (self.instance.0, self.nodes[node].0);
        // SAFETY: the node is a copy in the instance's source graph.
        let updated = unsafe {
            cu!(cuGraphExecMemcpyNodeSetParams(instance, node, &params::copy(&from, &to), context))
        };
        // The driver refuses some changes, such as to memory of another kind of allocation.
        Ok(updated
            .inspect_err(|error| tracing::debug!(%error, "a copy could not be updated"))
            .is_ok())
    }

    unsafe fn launch(
        &mut self,
        stream: StreamId,
        values: &[u64],
        _: &Arc<FirstError>,
    ) -> Result<Option<PinnedCounter>> {
        let _current = self.gpu.context.enter()?;
        if let Some(tables) = &mut self.tables {
            tables.set_values(values);
        }
        self.counter.inspect(|counter| counter.set(0));
        // SAFETY: the instance is ours, and the caller keeps every node's memory until completion.
        unsafe { cu!(cuGraphLaunch(self.instance.0, raw_stream(stream))) }?;
        self.gpu.flush(raw_stream(stream)).map(|()| self.counter)
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        let (gpu, graph, instance, counter) =
            (self.gpu.clone(), self.graph, self.instance, self.counter);
        // Dropping the link defers more clean-up, and the process must not exit between the two.
        let link = self.link.take().map(|link| (link, ExitDelay::new(ExitDelay::BRIEF)));
        let (functions, tables) = (std::mem::take(&mut self.functions), self.tables.take());
        cleanup::defer(move || {
            let (graph, instance, _current) = (graph, instance, gpu.context.enter());
            // SAFETY: both are ours, and the last launch has ended.
            unsafe {
                (!instance.0.is_null()).then(|| sys::cuGraphExecDestroy(instance.0));
                sys::cuGraphDestroy(graph.0);
            }
            gpu.context.owned.lock().spare_counters.extend(counter);
            drop((functions, tables, link));
        });
    }
}
