//! Adds commands to a CUDA Graph as nodes.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUgraph, CUgraphNode};

use super::support::Call;
use super::{Gpu, params, temporaries, timer};
use crate::backend::{Command, StreamId, Turns};
use crate::base::error::Result;
use crate::nvidia::call::{Handle, cu, cu_get};
use crate::nvidia::newer;

/// A graph, or the body of a loop in one.
#[derive(Clone, Copy)]
pub(super) struct Builder<'a> {
    pub gpu: &'a Arc<Gpu>,
    pub graph: CUgraph,
}

/// A WHILE node. A decider kernel before it sets the condition for the first turn, and another at the
/// end of its body sets it for each later turn.
pub(super) struct Conditional {
    pub handle: u64,
    pub body: Handle<CUgraph>,
    /// The decider before the node.
    pub first: Handle<CUgraphNode>,
}

/// The driver wants null for an empty list.
pub(super) fn list(nodes: &[CUgraphNode]) -> *const CUgraphNode {
    if nodes.is_empty() { null() } else { nodes.as_ptr() }
}

impl Builder<'_> {
    /// `may_overlap` allows a programmatic edge: `after` is then one kernel node.
    pub fn kernel(
        self,
        call: &Call<'_>,
        priority: u8,
        after: &[CUgraphNode],
        may_overlap: bool,
    ) -> Result<CUgraphNode> {
        let mut pointers = params::pointers(&call.values);
        let params = params::kernel_node(call.function, &call.geometry, &mut pointers);
        let is_programmatic = may_overlap && call.supports_pdl;
        let plain = if is_programmatic { &[] } else { after };
        // SAFETY: the values fit the function's parameters, and the driver copies them.
        unsafe {
            let node =
                cu_get!(cuGraphAddKernelNode_v2(self.graph, list(plain), plain.len(), &params))?;
            for attribute in params::attributes(&call.geometry, priority.min(self.gpu.top_priority))
            {
                cu!(cuGraphKernelNodeSetAttribute(node, attribute.id, &attribute.value))?;
            }
            if is_programmatic {
                let edge = &newer::PROGRAMMATIC_EDGE;
                newer::cuGraphAddDependencies_v2(self.graph, &after[0], &node, edge, 1)?;
            }
            Ok(node)
        }
    }

    /// Adds a command that is not a kernel launch. `None` if it cannot be captured.
    pub fn other(self, command: &Command, after: &[CUgraphNode]) -> Result<Option<CUgraphNode>> {
        let (graph, context, count, after) =
            (self.graph, self.gpu.context.raw.0, after.len(), list(after));
        // SAFETY: the graph and its nodes are ours, and the driver copies parameters and children.
        let node = unsafe {
            let adopt = |child| {
                let node = cu_get!(cuGraphAddChildGraphNode(graph, after, count, child));
                sys::cuGraphDestroy(child);
                node
            };
            match command {
                _ if command.is_empty() => cu_get!(cuGraphAddEmptyNode(graph, after, count)),
                Command::Copy { from, to } if !self.gpu.can_copy(from, to) => {
                    let by_rows = |stream| self.gpu.copy(stream, from, to);
                    return self.gpu.context.capture([], by_rows)?.map(adopt).transpose();
                }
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
                Command::Raw { code, values } if code.temporaries.is_some() => {
                    return temporaries::capture(self.gpu, code, values)?.map(adopt).transpose();
                }
                Command::Raw { code, values } => {
                    let context = &self.gpu.context;
                    let child = context.capture(code.libraries(), |stream| {
                        self.gpu.call_raw(stream, code, values).map(drop)
                    })?;
                    return child.map(adopt).transpose();
                }
                Command::Collective(link, exchange) => {
                    let issue = |stream: sys::CUstream| {
                        link.issue(StreamId(stream.expose_provenance()), exchange)
                    };
                    return self.gpu.context.capture([], issue)?.map(adopt).transpose();
                }
                Command::Time(timer) => {
                    cu_get!(cuGraphAddEventRecordNode(graph, after, count, timer::event(&**timer)))
                }
                _ => cu_get!(cuGraphAddEmptyNode(graph, after, count)),
            }
        };
        node.map(Some)
    }

    /// The body is empty, and its last decider is still to be added.
    pub fn conditional(
        self,
        turns: Turns,
        priority: u8,
        after: &[CUgraphNode],
    ) -> Result<(CUgraphNode, Conditional)> {
        let context = self.gpu.context.raw.0;
        let (mut handle, mut node) = (0, null_mut());
        // SAFETY: the graph is ours, and the call writes one handle.
        unsafe { newer::cuGraphConditionalHandleCreate(&mut handle, self.graph, context, 0, 0) }?;
        let first = self.kernel(&self.gpu.decide(handle, turns, true)?, priority, after, false)?;
        let mut params = newer::NodeParams::new(newer::NODE_TYPE_CONDITIONAL);
        let kind = newer::COND_TYPE_WHILE;
        params.of.conditional =
            newer::ConditionalParams { handle, kind, size: 1, bodies: null_mut(), context };
        // SAFETY: `first` is a node of the graph, and the driver points `bodies` at one graph.
        let body = unsafe {
            newer::cuGraphAddNode_v2(&mut node, self.graph, &first, null(), 1, &mut params)?;
            Handle(*params.of.conditional.bodies)
        };
        Ok((node, Conditional { handle, body, first: Handle(first) }))
    }
}
