//! Finding, loading and calling NVIDIA's driver and libraries.

pub(crate) mod call;
pub(crate) mod catalog;
pub(crate) mod driver;
pub(crate) mod exit;
pub(crate) mod ffi;
pub(crate) mod files;
pub(crate) mod libraries;
pub(crate) mod newer;
pub(crate) mod nvtx;
pub(crate) mod status;
pub(crate) mod vendor;
