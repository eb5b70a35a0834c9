//! The files of each library that is called through `ffi`, and how to get them.

use super::vendor::{Major, SharedLibrary};

pub(crate) static CUBLAS: SharedLibrary = SharedLibrary::new(
    "cuBLAS",
    "cublas",
    &[Major { version: 13, cuda: 13 }, Major { version: 12, cuda: 12 }],
    "pip install nvidia-cublas",
);
pub(crate) static CUSOLVER: SharedLibrary = SharedLibrary::new(
    "cuSOLVER",
    "cusolver",
    &[Major { version: 12, cuda: 13 }, Major { version: 11, cuda: 12 }],
    "pip install nvidia-cusolver",
);
pub(crate) static CUDNN: SharedLibrary = SharedLibrary::new(
    "cuDNN",
    "cudnn",
    &[Major { version: 9, cuda: 12 }],
    "pip install nvidia-cudnn-cu13",
);
pub(crate) static NCCL: SharedLibrary = SharedLibrary::new(
    "NCCL",
    "nccl",
    &[Major { version: 2, cuda: 12 }],
    "pip install nvidia-nccl-cu13",
);
