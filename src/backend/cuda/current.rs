//! Makes a context current on the calling thread.

use cudarc::driver::sys::{self, CUcontext, CUstreamCaptureMode};

use crate::base::error::Result;
use crate::nvidia::call::{Handle, cu, cu_get};
use crate::nvidia::{driver, exit};

/// Prepares a thread for calls into the driver, and puts its own settings back afterwards.
///
/// The context is made current. The capture mode is made relaxed: otherwise a query or an allocation
/// of ours would fail, and break the capture, while other code captures a stream in global mode.
pub(super) struct Current {
    previous_context: Option<CUcontext>,
    previous_mode: CUstreamCaptureMode,
    _call: exit::Call,
}

impl Current {
    /// A thread that had no context keeps ours, which saves two calls next time, unless `must_restore`.
    pub fn enter(context: Handle<CUcontext>, must_restore: bool) -> Result<Self> {
        driver::ensure_not_forked()?;
        let call = exit::Call::begin()?;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the caller keeps the context alive, and each call changes only this thread.
        unsafe {
            cu!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
            let mut current = Self { previous_context: None, previous_mode: mode, _call: call };
            let previous = cu_get!(cuCtxGetCurrent())?;
            if previous != context.0 {
                cu!(cuCtxSetCurrent(context.0))?;
                current.previous_context =
                    (must_restore || !previous.is_null()).then_some(previous);
            }
            Ok(current)
        }
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: the thread had both a moment ago.
        unsafe {
            self.previous_context.inspect(|&previous| _ = sys::cuCtxSetCurrent(previous));
            sys::cuThreadExchangeStreamCaptureMode(&mut self.previous_mode);
        }
    }
}
