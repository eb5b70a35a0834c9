//! Calls into the driver, with its status codes as errors.

use std::ffi::{CStr, c_char, c_int};

use cudarc::driver::sys::CUresult;

use super::driver;
use crate::base::error::{Error, ErrorKind, Result};

/// Codes after which the context has stopped for good: ECC and NVLink errors, illegal addresses and
/// instructions, time-outs, asserts, traps, and a client that MPS has ended.
const STICKY: [i32; 15] =
    [214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

pub(crate) fn status(call: &'static str, result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(error(call, result as c_int)) }
}

/// The code is an integer, as cudarc's enum lacks the codes of a driver that is newer than its bindings.
pub(crate) fn error(call: &'static str, code: c_int) -> Error {
    type GetErrorString = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
    let mut text = std::ptr::null();
    // SAFETY: that is the function's type. It takes any code, and gives a static string or null.
    let message = unsafe {
        _ = driver::function::<GetErrorString>("cuGetErrorString").map(|get| get(code, &mut text));
        if text.is_null() {
            "an unknown error".into()
        } else {
            CStr::from_ptr(text).to_string_lossy().into_owned()
        }
    };
    if STICKY.contains(&code) {
        ErrorKind::DeviceFault { code, message }.into()
    } else {
        ErrorKind::Driver { call, code, message }.into()
    }
}

/// Calls a driver function, within `unsafe`.
macro_rules! cu {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::nvidia::call::status(stringify!($name), cudarc::driver::sys::$name($($argument),*))
    };
}

/// Calls a driver function that writes its result through its first parameter, within `unsafe`.
macro_rules! cu_get {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        let mut out = std::mem::MaybeUninit::zeroed();
        $crate::nvidia::call::cu!($name(out.as_mut_ptr(), $($argument),*)).map(|()| out.assume_init())
    }};
}

pub(crate) use {cu, cu_get};

/// A driver handle. The driver lets any thread use one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Handle<T>(pub T);

// SAFETY: no driver object is tied to the thread that made it.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: driver calls are thread-safe, except on graph objects, which we use only through `&mut`.
unsafe impl<T> Sync for Handle<*mut T> {}

pub(crate) fn has_code(error: &Error, result: CUresult) -> bool {
    matches!(error.kind(), ErrorKind::Driver { code, .. } if *code == result as i32)
}
