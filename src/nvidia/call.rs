//! Calls into the driver, with its status codes as errors.

use std::ffi::CStr;

use cudarc::driver::sys::{self, CUresult};

use crate::base::error::{ErrorKind, Result};

/// Codes after which the context has stopped for good: ECC and NVLink errors, illegal addresses and
/// instructions, time-outs, asserts and traps.
const STICKY: [i32; 14] = [214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 911];

pub(crate) fn status(call: &'static str, result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: the driver is loaded, as it returned `result`. It gives a static string or null.
    let message = unsafe {
        sys::cuGetErrorString(result, &mut text);
        if text.is_null() {
            "an unknown error".into()
        } else {
            CStr::from_ptr(text).to_string_lossy().into_owned()
        }
    };
    Err(match result as i32 {
        code if STICKY.contains(&code) => ErrorKind::DeviceFault { code, message }.into(),
        code => ErrorKind::Driver { call, code, message }.into(),
    })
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

// SAFETY: see above. Graph handles, which take one thread at a time, are only used through `&mut`.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}
