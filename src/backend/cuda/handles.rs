//! The library handles of each stream.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::CUstream;

use super::call::Handle;
use super::context::Context;
use super::exit;
use super::vendor::vendor;
use crate::device::{HandleState, Library};
use crate::error::Result;

/// Sums of half-precision products stay in `f32`.
const NO_REDUCED_REDUCTIONS: i32 = 16;

/// By stream.
#[derive(Default)]
pub(super) struct Handles(HashMap<(usize, Library), (Handle<*mut c_void>, HandleState)>);

/// # Safety
/// The handle is ours, and its work has ended.
unsafe fn destroy(library: Library, raw: *mut c_void) -> Result<()> {
    // SAFETY: passed on from the caller.
    unsafe {
        vendor!(
            library,
            ["cublasDestroy_v2", "cusolverDnDestroy", "cudnnDestroy"][library as usize],
            raw
        )
    }
}

impl Handles {
    /// A library sets up more of itself as it is used, and tears that down first at exit.
    pub fn guard_exit(&self) {
        if !self.0.is_empty() {
            exit::register_handler();
        }
    }

    /// # Safety
    /// Their context is current, and their work has ended.
    pub unsafe fn release(self) {
        for ((_, library), (raw, _)) in
            self.0.into_iter().filter(|(_, it)| it.1 == HandleState::Owned)
        {
            // SAFETY: passed on from the caller.
            _ = unsafe { destroy(library, raw.0) };
        }
    }
}

impl Context {
    pub fn handle_state(&self, stream: CUstream, library: Library) -> HandleState {
        self.owned
            .lock()
            .handles
            .0
            .get(&(stream.addr(), library))
            .map_or(HandleState::Absent, |it| it.1)
    }

    /// The stream's handle, set to work on it and in a workspace. The caller has the stream, and this
    /// context is current. Blocks to make one.
    pub fn handle(
        &self,
        stream: CUstream,
        library: Library,
        workspace: Option<(u64, u64)>,
    ) -> Result<*mut c_void> {
        let (key, at) = ((stream.addr(), library), library as usize);
        let known = self.owned.lock().handles.0.get(&key).map(|it| (it.0.0, it.1));
        let (mut raw, state) = known.unwrap_or((null_mut(), HandleState::Owned));
        // SAFETY: the types are those of the libraries' headers, and the handle is this stream's.
        unsafe {
            if known.is_none() {
                vendor!(
                    library,
                    ["cublasCreate_v2", "cusolverDnCreate", "cudnnCreate"][at],
                    &raw mut raw
                )?;
                self.owned.lock().handles.0.insert(key, (Handle(raw), state));
                exit::register_handler();
            }
            vendor!(
                library,
                ["cublasSetStream_v2", "cusolverDnSetStream", "cudnnSetStream"][at],
                raw,
                stream
            )?;
            // Setting the stream has reset the workspace, and a closure may have left other modes.
            if library == Library::Blas && state == HandleState::Owned {
                vendor!(library, "cublasSetPointerMode_v2", raw, 0)?;
                vendor!(library, "cublasSetMathMode", raw, NO_REDUCED_REDUCTIONS)?;
                workspace.map_or(Ok(()), |(at, bytes)| {
                    vendor!(library, "cublasSetWorkspace_v2", raw, at, bytes as usize)
                })?;
            }
        }
        Ok(raw)
    }

    /// Puts a borrowed handle, or none, in the place of the stream's.
    ///
    /// # Safety
    /// The caller has the stream, and the work of a handle that it owns has ended.
    pub unsafe fn replace_handle(
        &self,
        stream: CUstream,
        library: Library,
        borrowed: Option<*mut c_void>,
    ) -> Result<()> {
        let (key, mut owned) = ((stream.addr(), library), self.owned.lock());
        let old = owned.handles.0.remove(&key).filter(|old| old.1 == HandleState::Owned);
        owned.handles.0.extend(borrowed.map(|raw| (key, (Handle(raw), HandleState::Borrowed))));
        drop(owned);
        let Some((raw, _)) = old else { return Ok(()) };
        let _current = self.enter()?;
        // SAFETY: passed on from the caller.
        unsafe { destroy(library, raw.0) }
    }
}
