//! Turns a closure's work into a CUDA Graph, by stream capture.
//!
//! Synchronising a context while one of its streams is captured breaks the capture, and can crash
//! the driver (580) in the thread that synchronises. Other code in the process may do that at any
//! time. So the stream belongs to a green context, which has the whole device and shares the
//! primary context's memory and modules.

use std::ptr::null_mut;

use cudarc::driver::sys;

use super::call::{Handle, cu, cu_get};
use super::context::Context;
use super::discover;
use crate::error::Result;
use crate::graph::RawCode;
use crate::kernel::Value;

const NON_BLOCKING: u32 = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;

impl Context {
    /// `None` if the work must stay on streams, where an error of the closure's own shows too.
    pub fn capture(&self, code: &RawCode, values: &[Value]) -> Result<Option<sys::CUgraph>> {
        let (stream, mut graph) = (self.private_stream()?, null_mut());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is ours from its creation to its end, and the capture always ends.
        unsafe {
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

    fn private_stream(&self) -> Result<sys::CUstream> {
        let green = self.green().inspect_err(|error| tracing::debug!(%error, "no green context"));
        // SAFETY: this context is current, and its green one lives as long as it does.
        unsafe {
            match green {
                Ok(Some(green)) => cu_get!(cuGreenCtxStreamCreate(green, NON_BLOCKING, 0)),
                _ => cu_get!(cuStreamCreate(NON_BLOCKING)),
            }
        }
    }

    /// Only the primary context has any.
    fn green(&self) -> Result<Option<sys::CUgreenCtx>> {
        static MAKING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let _making = MAKING.lock();
        if let Some(green) = self.owned.lock().green {
            return Ok(Some(green.0));
        }
        if !discover::is_primary(self.device, self.raw.0)? {
            return Ok(None);
        }
        // SAFETY: each call writes only the value that it is given.
        let green = unsafe {
            let mut processors = std::mem::zeroed();
            let kind = sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
            cu!(cuDeviceGetDevResource(self.device, &mut processors, kind))?;
            let all = cu_get!(cuDevResourceGenerateDesc(&mut processors, 1))?;
            let flags = sys::CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM as u32;
            cu_get!(cuGreenCtxCreate(all, self.device, flags))?
        };
        self.owned.lock().green = Some(Handle(green));
        Ok(Some(green))
    }
}
