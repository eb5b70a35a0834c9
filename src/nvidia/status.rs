//! The status codes of NVIDIA's libraries, as errors.

use std::ffi::{CStr, c_char, c_int};

use super::ffi::{self, Returned};
use super::files::{CUBLAS, CUDNN, CUFFT, CUSOLVER};
use super::vendor::SharedLibrary;
use crate::base::error::{ErrorKind, Result};

const NO_MEMORY: &str = "could not allocate memory";
const UNSUPPORTED: &str = "does not support this";
const WRONG_VALUE: &str = "was given a wrong value";
const OTHER: &str = "reported an error";

fn failure(library: &SharedLibrary, call: &'static str, code: c_int, meaning: &str) -> Result<()> {
    Err(ErrorKind::Driver { call, code, message: format!("{} {meaning}", library.name) }.into())
}

impl Returned for ffi::cublasStatus_t {
    type Checked = ();

    fn check(self, call: &'static str) -> Result<()> {
        let meaning = match self {
            ffi::CUBLAS_STATUS_SUCCESS => return Ok(()),
            ffi::CUBLAS_STATUS_ALLOC_FAILED => NO_MEMORY,
            ffi::CUBLAS_STATUS_NOT_SUPPORTED => UNSUPPORTED,
            ffi::CUBLAS_STATUS_INVALID_VALUE => WRONG_VALUE,
            _ => OTHER,
        };
        failure(&CUBLAS, call, self.0, meaning)
    }
}

impl Returned for ffi::cusolverStatus_t {
    type Checked = ();

    fn check(self, call: &'static str) -> Result<()> {
        let meaning = match self {
            ffi::CUSOLVER_STATUS_SUCCESS => return Ok(()),
            ffi::CUSOLVER_STATUS_ALLOC_FAILED => NO_MEMORY,
            ffi::CUSOLVER_STATUS_NOT_SUPPORTED => UNSUPPORTED,
            ffi::CUSOLVER_STATUS_INVALID_VALUE => WRONG_VALUE,
            _ => OTHER,
        };
        failure(&CUSOLVER, call, self.0, meaning)
    }
}

impl Returned for ffi::cufftResult {
    type Checked = ();

    fn check(self, call: &'static str) -> Result<()> {
        let meaning = match self {
            ffi::CUFFT_SUCCESS => return Ok(()),
            ffi::CUFFT_ALLOC_FAILED => NO_MEMORY,
            ffi::CUFFT_NOT_SUPPORTED | ffi::CUFFT_INVALID_SIZE => UNSUPPORTED,
            ffi::CUFFT_INVALID_VALUE => WRONG_VALUE,
            _ => OTHER,
        };
        failure(&CUFFT, call, self.0, meaning)
    }
}

impl Returned for ffi::cudnnStatus_t {
    type Checked = ();

    fn check(self, call: &'static str) -> Result<()> {
        // Each thousand codes are the details of the first among them.
        let category = Self(self.0 / 1000 * 1000);
        let meaning = match self {
            ffi::CUDNN_STATUS_SUCCESS => return Ok(()),
            ffi::CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED
            | ffi::CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED => NO_MEMORY,
            _ if category == ffi::CUDNN_STATUS_NOT_SUPPORTED => UNSUPPORTED,
            _ if category == ffi::CUDNN_STATUS_BAD_PARAM => WRONG_VALUE,
            _ => OTHER,
        };
        failure(&CUDNN, call, self.0, meaning)
    }
}

/// How far NCCL is with a call that has not failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    Done,
    InProgress,
}

impl Returned for ffi::ncclResult_t {
    type Checked = Progress;

    fn check(self, call: &'static str) -> Result<Progress> {
        match self {
            ffi::ncclSuccess => Ok(Progress::Done),
            ffi::ncclInProgress => Ok(Progress::InProgress),
            _ => {
                // SAFETY: it takes any code, and returns a static C string.
                let text = unsafe { ffi::ncclGetErrorString(self).map(|it| CStr::from_ptr(it)) };
                let message = text.map(CStr::to_string_lossy).unwrap_or_default().into_owned();
                Err(ErrorKind::Driver { call, code: self.0, message }.into())
            }
        }
    }
}

impl Returned for *const c_char {
    type Checked = Self;

    fn check(self, _: &'static str) -> Result<Self> {
        Ok(self)
    }
}
