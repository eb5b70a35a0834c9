//! Turns a closure's work into a CUDA Graph, by stream capture.
//!
//! Synchronising a context while one of its streams is captured breaks the capture, and can crash
//! the driver (580) in the thread that synchronises. Other code in the process may do that at any
//! time. So the stream belongs to a green context, which has the whole device and shares the
//! primary context's memory and modules, and the captured nodes are moved back afterwards.

use std::ptr::null_mut;

use cudarc::driver::sys;

use super::context::Context;
use super::discover;
use crate::base::device::Library;
use crate::base::error::{Error, Result};
use crate::nvidia::call::{Handle, cu, cu_get};
use crate::nvidia::newer;

const NON_BLOCKING: u32 = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;

/// A graph that is destroyed when it is dropped.
pub(super) struct OwnedGraph(pub sys::CUgraph);

impl OwnedGraph {
    pub fn leak(self) -> sys::CUgraph {
        std::mem::ManuallyDrop::new(self).0
    }
}

impl Drop for OwnedGraph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours.
        unsafe { sys::cuGraphDestroy(self.0) };
    }
}

pub(super) fn warn_not_captured(error: &Error) {
    tracing::warn!(%error, "a raw call could not be captured, so its segment runs on streams");
}

/// # Safety
/// The graph is the caller's.
pub(super) unsafe fn nodes_of(graph: sys::CUgraph) -> Result<Vec<sys::CUgraphNode>> {
    let mut count = 0;
    // SAFETY: the first call writes a count, and the second that many nodes.
    unsafe {
        cu!(cuGraphGetNodes(graph, null_mut(), &mut count))?;
        let mut nodes = vec![null_mut(); count];
        (count > 0)
            .then(|| cu!(cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count)))
            .transpose()?;
        Ok(nodes)
    }
}

impl Context {
    /// `None` if the work must stay on streams, where an error of the closure's own shows too.
    pub fn capture(
        &self,
        libraries: impl IntoIterator<Item = Library>,
        call: impl FnOnce(sys::CUstream) -> Result<()>,
    ) -> Result<Option<sys::CUgraph>> {
        let mut private = self.capturing.lock();
        let stream = private.map_or_else(|| self.private_stream().map(Handle), Ok)?.0;
        if private.replace(Handle(stream)).is_none() {
            self.owned.lock().streams.push(Handle(stream));
        }
        let captured = self.capture_on(stream, libraries, call)?;
        // SAFETY: the graph has just been made.
        let rebound =
            captured.and_then(|(graph, ())| unsafe { self.rebind(graph.0) }.map(|()| graph));
        Ok(rebound.inspect_err(warn_not_captured).ok().map(OwnedGraph::leak))
    }

    /// Captures `call` on a stream that the caller has to itself. The inner error is the capture's own.
    pub fn capture_on<T>(
        &self,
        stream: sys::CUstream,
        libraries: impl IntoIterator<Item = Library>,
        call: impl FnOnce(sys::CUstream) -> Result<T>,
    ) -> Result<Result<(OwnedGraph, T)>> {
        libraries
            .into_iter()
            .try_for_each(|library| self.handles.get(stream, library, None).map(drop))?;
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the caller has the stream, and the capture always ends.
        Ok(unsafe {
            cu!(cuStreamBeginCapture_v2(stream, mode)).and_then(|()| {
                let called = call(stream);
                let mut graph = null_mut();
                let graph = cu!(cuStreamEndCapture(stream, &mut graph)).map(|()| OwnedGraph(graph));
                called.and_then(|called| Ok((graph?, called)))
            })
        })
    }

    /// Moves captured nodes to this context. An edge between contexts takes microseconds, and a
    /// loop's body may not have one.
    ///
    /// # Safety
    /// The graph is the caller's.
    unsafe fn rebind(&self, graph: sys::CUgraph) -> Result<()> {
        // SAFETY: each call writes only what it is given, and zero is valid for every parameter.
        unsafe {
            for node in nodes_of(graph)? {
                let mut kind = 0;
                newer::cuGraphNodeGetType(node, &mut kind)?;
                let mut any = newer::NodeParams::new(kind);
                match kind {
                    newer::NODE_TYPE_KERNEL => {
                        let mut params = std::mem::zeroed();
                        cu!(cuGraphKernelNodeGetParams_v2(node, &mut params))?;
                        params.ctx = self.raw.0;
                        cu!(cuGraphKernelNodeSetParams_v2(node, &params))?;
                    }
                    newer::NODE_TYPE_MEMSET => {
                        cu!(cuGraphMemsetNodeGetParams(node, &raw mut any.of.memset.fill))?;
                        any.of.memset.context = self.raw.0;
                        newer::cuGraphNodeSetParams(node, &mut any)?;
                    }
                    newer::NODE_TYPE_MEMCPY => {
                        cu!(cuGraphMemcpyNodeGetParams(node, &raw mut any.of.memcpy.copy))?;
                        any.of.memcpy.context = self.raw.0;
                        newer::cuGraphNodeSetParams(node, &mut any)?;
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn private_stream(&self) -> Result<sys::CUstream> {
        let green = self.green().inspect_err(|error| tracing::debug!(%error, "no green context"));
        // SAFETY: this context is current, and its green one lives as long as it does.
        unsafe {
            match green {
                Ok(Some(green)) => {
                    let mut stream = null_mut();
                    newer::cuGreenCtxStreamCreate(&mut stream, green, NON_BLOCKING, 0)?;
                    Ok(stream)
                }
                _ => cu_get!(cuStreamCreate(NON_BLOCKING)),
            }
        }
    }

    /// A green context with all multiprocessors. Only a primary context can have one.
    fn green(&self) -> Result<Option<newer::CUgreenCtx>> {
        if !discover::is_primary(self.device, self.raw.0)? {
            return Ok(None);
        }
        let (mut processors, mut all, mut green) = (Default::default(), null_mut(), null_mut());
        // SAFETY: the device is valid, and each call writes only the value that it is given.
        unsafe {
            newer::cuDeviceGetDevResource(self.device, &mut processors, newer::RESOURCE_TYPE_SM)?;
            newer::cuDevResourceGenerateDesc(&mut all, &mut processors, 1)?;
            newer::cuGreenCtxCreate(&mut green, all, self.device, newer::GREEN_CTX_DEFAULT_STREAM)?;
        }
        self.owned.lock().green = Some(Handle(green));
        Ok(Some(green))
    }
}
