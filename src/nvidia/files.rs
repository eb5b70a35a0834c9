//! The files of each library that is called through `ffi`, and how to get them.

use std::ffi::c_int;

use super::vendor::{Major, SharedLibrary};

pub(crate) static CUBLAS: SharedLibrary = SharedLibrary::new(
    "cuBLAS",
    "cublas",
    &[Major { version: 13, cuda: 13 }, Major { version: 12, cuda: 12 }],
    ["pip install nvidia-cublas-cu12", "pip install nvidia-cublas"],
    None,
);
pub(crate) static CUSOLVER: SharedLibrary = SharedLibrary::new(
    "cuSOLVER",
    "cusolver",
    &[Major { version: 12, cuda: 13 }, Major { version: 11, cuda: 12 }],
    ["pip install nvidia-cusolver-cu12", "pip install nvidia-cusolver"],
    None,
);
pub(crate) static CUDNN: SharedLibrary = SharedLibrary::new(
    "cuDNN",
    "cudnn",
    &[Major { version: 9, cuda: 12 }],
    ["pip install nvidia-cudnn-cu12", "pip install nvidia-cudnn-cu13"],
    None,
);
pub(crate) static CUFFT: SharedLibrary = SharedLibrary::new(
    "cuFFT",
    "cufft",
    &[Major { version: 12, cuda: 13 }, Major { version: 11, cuda: 12 }],
    ["pip install nvidia-cufft-cu12", "pip install nvidia-cufft"],
    None,
);
pub(crate) static NCCL: SharedLibrary = SharedLibrary::new(
    "NCCL",
    "nccl",
    &[Major { version: 2, cuda: 12 }],
    ["pip install --upgrade nvidia-nccl-cu12", "pip install --upgrade nvidia-nccl-cu13"],
    Some(old_nccl),
);

/// Versions before 2.28 may launch within a call, which can then block where no abort reaches it.
fn old_nccl(library: &libloading::Library) -> Option<&'static str> {
    let mut version = 0;
    // SAFETY: that is its type, and it writes only the number.
    unsafe {
        let get = library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion");
        _ = get.map(|get| get(&mut version));
    }
    (version < 22_800).then_some("is older than 2.28")
}
