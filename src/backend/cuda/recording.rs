//! Replay as a CUDA Graph, built node by node.
//!
//! A graph of kernels alone launches several times faster than one that also has copy nodes, and a
//! last kernel that writes the word is seen sooner than a write by the stream. So a recording that
//! has kernels does its small copies and its signal with the kernels of `support.ptx`.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;
use smallvec::SmallVec;

use super::call::{Handle, cu, cu_get};
use super::{Gpu, janitor, params, raw_stream};
use crate::backend::{Command, Node, Recording, StreamId, Word};
use crate::error::{Result, Verdict};
use crate::graph::{Geometry, RawCode};
use crate::kernel::Value;

const MOST_BYTES_BY_KERNEL: u64 = 64 << 10;
const COPY_THREADS: u32 = 128;

pub(super) struct CudaGraph {
    gpu: Arc<Gpu>,
    /// Updates name nodes of the source graph, so it is kept.
    graph: Handle<sys::CUgraph>,
    instance: Handle<sys::CUgraphExec>,
    /// Each node, and whether it is enabled.
    nodes: Vec<(Handle<sys::CUgraphNode>, bool)>,
    /// Set if the recording has kernels.
    word: Option<Word>,
}

fn line(blocks: u32, threads: u32) -> Geometry {
    Geometry { blocks: [blocks, 1, 1], threads: [threads, 1, 1], cluster: [1; 3], shared_bytes: 0 }
}

impl CudaGraph {
    pub fn new(gpu: &Arc<Gpu>, nodes: &[Node]) -> Result<Option<Self>> {
        let _current = gpu.context.enter()?;
        let has_kernels = nodes.iter().any(|node| matches!(node.command, Command::Launch { .. }));
        let word = has_kernels.then(|| gpu.context.word()).transpose()?;
        // SAFETY: a context is current.
        let graph = Handle(unsafe { cu_get!(cuGraphCreate(0)) }?);
        let mut this =
            Self { gpu: gpu.clone(), graph, instance: Handle(null_mut()), nodes: Vec::new(), word };

        let mut is_last = vec![true; nodes.len()];
        for node in nodes {
            node.after.iter().for_each(|&earlier| is_last[earlier as usize] = false);
            let after: SmallVec<[_; 8]> =
                node.after.iter().map(|&earlier| this.nodes[earlier as usize].0.0).collect();
            let Some(added) =
                this.add(&node.command, &after).map_err(|error| error.in_op(&node.op))?
            else {
                return Ok(None);
            };
            this.nodes.push((Handle(added), true));
        }
        if let Some(word) = word {
            let last: Vec<_> = this
                .nodes
                .iter()
                .zip(is_last)
                .filter(|node| node.1)
                .map(|node| node.0.0.0)
                .collect();
            this.add_kernel(
                gpu.finish.0,
                &line(1, 1),
                &[Value::Count(word.0.addr().get() as u64)],
                &last,
            )?;
        }
        // SAFETY: the graph is ours.
        this.instance = Handle(unsafe { cu_get!(cuGraphInstantiateWithFlags(graph.0, 0)) }?);
        for (index, node) in
            nodes.iter().enumerate().filter(|(_, node)| !matches!(node.command, Command::Nothing))
        {
            this.enable(index, !node.command.is_empty())?;
        }
        Ok(Some(this))
    }

    /// Calls `visit` with the launch that stands for the command, if one does.
    fn as_kernel<T>(
        &self,
        command: &Command,
        visit: impl FnOnce(sys::CUfunction, &Geometry, &[Value]) -> Result<T>,
    ) -> Result<Option<T>> {
        match command {
            Command::Launch { kernel, geometry, values } => {
                visit(self.gpu.functions.prepared(kernel)?.raw.0, geometry, values).map(Some)
            }
            Command::Copy { from, to, most }
                if self.word.is_some() && to.rows == 1 && *most <= MOST_BYTES_BY_KERNEL =>
            {
                let blocks = (to.bytes as u32).div_ceil(16 * COPY_THREADS);
                let values = [to.start, from.start, to.bytes].map(Value::Count);
                visit(self.gpu.copy.0, &line(blocks, COPY_THREADS), &values).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn add_kernel(
        &self,
        function: sys::CUfunction,
        geometry: &Geometry,
        values: &[Value],
        after: &[sys::CUgraphNode],
    ) -> Result<sys::CUgraphNode> {
        let mut pointers = params::pointers(values);
        let params = params::kernel_node(function, geometry, &mut pointers);
        // SAFETY: the values fit the function's parameters, and the driver copies them.
        unsafe {
            let node =
                cu_get!(cuGraphAddKernelNode_v2(self.graph.0, list(after), after.len(), &params))?;
            if let Some(cluster) = params::cluster(geometry) {
                cu!(cuGraphKernelNodeSetAttribute(node, cluster.id, &cluster.value))?;
            }
            Ok(node)
        }
    }

    fn add(
        &self,
        command: &Command,
        after: &[sys::CUgraphNode],
    ) -> Result<Option<sys::CUgraphNode>> {
        let add_kernel = |function, geometry: &Geometry, values: &[Value]| {
            self.add_kernel(function, geometry, values, after)
        };
        if let Some(node) = self.as_kernel(command, add_kernel)? {
            return Ok(Some(node));
        }
        let (graph, context, count, after) =
            (self.graph.0, self.gpu.context.raw.0, after.len(), list(after));
        // SAFETY: the graph and its nodes are ours, and the driver copies parameters and children.
        let node = unsafe {
            match command {
                Command::Copy { from, to, .. } => cu_get!(cuGraphAddMemcpyNode(
                    graph,
                    after,
                    count,
                    &params::copy(from, to),
                    context
                )),
                Command::Fill { to, pattern, unit } => {
                    cu_get!(cuGraphAddMemsetNode(
                        graph,
                        after,
                        count,
                        &params::fill(to, *pattern, *unit),
                        context
                    ))
                }
                Command::Raw { code, values } => {
                    let Some(child) = self.capture(code, values)? else { return Ok(None) };
                    let node = cu_get!(cuGraphAddChildGraphNode(graph, after, count, child));
                    sys::cuGraphDestroy(child);
                    node
                }
                Command::Nothing | Command::Launch { .. } => {
                    cu_get!(cuGraphAddEmptyNode(graph, after, count))
                }
            }
        };
        node.map(Some)
    }

    /// Captures on a private stream. Another thread can break a capture by synchronising the
    /// device; the work then stays on streams, where an error of the closure's own shows too.
    fn capture(&self, code: &RawCode, values: &[Value]) -> Result<Option<sys::CUgraph>> {
        // SAFETY: the stream is ours from its creation to its end, and the capture always ends.
        unsafe {
            let stream =
                cu_get!(cuStreamCreate(sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
            let mut graph = null_mut();
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            let captured = cu!(cuStreamBeginCapture_v2(stream, mode)).and_then(|()| {
                let called = super::call_raw(stream, code, values);
                cu!(cuStreamEndCapture(stream, &mut graph)).and(called)
            });
            sys::cuStreamDestroy_v2(stream);
            if let Err(error) = &captured {
                tracing::warn!(%error, "a raw call could not be captured, so its segment runs on streams");
                (!graph.is_null()).then(|| sys::cuGraphDestroy(graph));
            }
            Ok(captured.is_ok().then_some(graph))
        }
    }

    fn enable(&mut self, index: usize, is_enabled: bool) -> Result<()> {
        let node = &mut self.nodes[index];
        if node.1 != is_enabled {
            // SAFETY: the node belongs to the instance's source graph.
            unsafe { cu!(cuGraphNodeSetEnabled(self.instance.0, node.0.0, is_enabled.into())) }?;
            node.1 = is_enabled;
        }
        Ok(())
    }
}

/// The driver wants null for an empty list.
fn list(nodes: &[sys::CUgraphNode]) -> *const sys::CUgraphNode {
    if nodes.is_empty() { std::ptr::null() } else { nodes.as_ptr() }
}

impl Recording for CudaGraph {
    fn update(&mut self, index: usize, command: &Command) -> Result<bool> {
        let _current = self.gpu.context.enter()?;
        let (instance, node, context) =
            (self.instance.0, self.nodes[index].0.0, self.gpu.context.raw.0);
        let update_kernel = |function, geometry: &Geometry, values: &[Value]| {
            let mut pointers = params::pointers(values);
            let params = params::kernel_node(function, geometry, &mut pointers);
            // SAFETY: the node is a kernel node of this function, and the driver copies the values.
            unsafe { cu!(cuGraphExecKernelNodeSetParams_v2(instance, node, &params)) }
        };
        if !command.is_empty() && self.as_kernel(command, update_kernel)?.is_none() {
            // SAFETY: the node is of the command's kind.
            let updated = unsafe {
                match command {
                    Command::Copy { from, to, .. } if to.rows == 1 => {
                        cu!(cuGraphExecMemcpyNodeSetParams(
                            instance,
                            node,
                            &params::copy(from, to),
                            context
                        ))
                    }
                    Command::Fill { to, pattern, unit } => {
                        cu!(cuGraphExecMemsetNodeSetParams(
                            instance,
                            node,
                            &params::fill(to, *pattern, *unit),
                            context
                        ))
                    }
                    _ => return Ok(false),
                }
            };
            // The driver refuses some changes, such as to memory of another kind of allocation.
            if let Err(error) = updated {
                tracing::debug!(%error, "a node could not be updated, so this run goes on streams");
                return Ok(false);
            }
        }
        self.enable(index, !command.is_empty()).map(|()| true)
    }

    unsafe fn launch(&mut self, stream: StreamId, _: &Arc<Verdict>) -> Result<Option<Word>> {
        let _current = self.gpu.context.enter()?;
        self.word.inspect(|word| word.set(0));
        // SAFETY: rule 1, as the caller promised.
        unsafe { cu!(cuGraphLaunch(self.instance.0, raw_stream(stream))) }.map(|()| self.word)
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        let (gpu, graph, instance, word) = (self.gpu.clone(), self.graph, self.instance, self.word);
        janitor::defer(move || {
            let (graph, instance, _current) = (graph, instance, gpu.context.enter());
            // SAFETY: both are ours, and the last launch has ended.
            unsafe {
                (!instance.0.is_null()).then(|| sys::cuGraphExecDestroy(instance.0));
                sys::cuGraphDestroy(graph.0);
            }
            gpu.context.owned.lock().spare_words.extend(word);
        });
    }
}
