//! The table of the libraries that have a handle for each stream.

use std::ffi::c_void;
use std::fmt;

use super::ffi::{self, cublasHandle_t, cudaStream_t, cudnnHandle_t, cusolverDnHandle_t};
use super::files::{CUBLAS, CUDNN, CUSOLVER};
use super::vendor::SharedLibrary;
use crate::base::device::Library;
use crate::base::error::Result;

type Raw = *mut c_void;
/// Takes the address and the size of the call's workspace.
type Reset = unsafe fn(Raw, Option<(u64, u64)>) -> Result<()>;

/// A [`Library`], of which each stream can have a handle.
///
/// The functions need a current context, and a live handle of this library that no other thread is
/// using.
pub(crate) struct Entry {
    pub shared: &'static SharedLibrary,
    /// Writes a new handle.
    pub create: unsafe fn(&mut Raw) -> Result<()>,
    /// The handle's work must have ended.
    pub destroy: unsafe fn(Raw) -> Result<()>,
    pub set_stream: unsafe fn(Raw, cudaStream_t) -> Result<()>,
    /// What a handle of the executor's needs before each call, after `set_stream`.
    pub reset: Option<Reset>,
}

/// An entry from a handle's type and its three functions.
macro_rules! entry {
    ($shared:ident, $handle:ident, $create:ident, $destroy:ident, $set_stream:ident, $reset:expr) => {
        Entry {
            shared: &$shared,
            // SAFETY: a handle is a transparent pointer, so one can be written there.
            create: |raw| unsafe { ffi::$create(std::ptr::from_mut(raw).cast::<$handle>()) },
            // SAFETY: the caller gives a live handle of this library, whose work has ended.
            destroy: |raw| unsafe { ffi::$destroy($handle(raw)) },
            // SAFETY: the caller gives a live handle of this library, and a stream of its context.
            set_stream: |raw, stream| unsafe { ffi::$set_stream($handle(raw), stream) },
            reset: $reset,
        }
    };
}

impl Library {
    /// Blocks the first time.
    pub(crate) fn load(self) -> Result<()> {
        self.entry().shared.load().map(drop)
    }

    pub(crate) fn entry(self) -> Entry {
        match self {
            Self::Blas => entry!(
                CUBLAS,
                cublasHandle_t,
                cublasCreate_v2,
                cublasDestroy_v2,
                cublasSetStream_v2,
                Some(reset_cublas)
            ),
            Self::Solver => entry!(
                CUSOLVER,
                cusolverDnHandle_t,
                cusolverDnCreate,
                cusolverDnDestroy,
                cusolverDnSetStream,
                None
            ),
            Self::Dnn => {
                entry!(CUDNN, cudnnHandle_t, cudnnCreate, cudnnDestroy, cudnnSetStream, None)
            }
        }
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.entry().shared.name)
    }
}

/// Setting the stream has reset the workspace, and a user's closure may have left other modes.
///
/// # Safety
/// As for the functions of an [`Entry`]. The workspace is device memory of the next call's.
unsafe fn reset_cublas(raw: Raw, workspace: Option<(u64, u64)>) -> Result<()> {
    let handle = cublasHandle_t(raw);
    // SAFETY: the handle is live and the caller's, and so is the workspace.
    unsafe {
        ffi::cublasSetPointerMode_v2(handle, ffi::CUBLAS_POINTER_MODE_HOST)?;
        // Sums of half-precision products stay in `f32`.
        ffi::cublasSetMathMode(handle, ffi::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)?;
        workspace.map_or(Ok(()), |(address, bytes)| {
            ffi::cublasSetWorkspace_v2(handle, ffi::device_pointer(address), bytes as usize)
        })
    }
}
