//! What resident kernels need of a GPU.

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH;

use super::call::{cu, cu_get};
use super::{Cuda, raw_stream};
use crate::backend::{Backend, Cooperative, StreamId};
use crate::error::{ErrorKind, Result};
use crate::graph::Geometry;
use crate::kernel::Kernel;

impl Cooperative for Cuda {
    fn most_blocks(&self, kernel: &Kernel, geometry: &Geometry) -> Result<usize> {
        self.prepare(kernel)?;
        let (_current, (function, _)) = (self.0.context.enter()?, self.0.functions.handle(kernel)?);
        let (threads, shared) = (geometry.threads[0], geometry.shared_bytes);
        // SAFETY: the device and the function are valid, and each call writes one number.
        let (is_supported, each) = unsafe {
            (
                cu_get!(cuDeviceGetAttribute(
                    CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH,
                    self.0.context.device
                ))? != 0,
                cu_get!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    function,
                    threads as i32,
                    shared as usize
                ))?,
            )
        };
        let name = &self.0.info.name;
        let what = match each {
            _ if !is_supported => format!("{name} has no cooperative launches"),
            0 => format!(
                "{name} has no room for a resident block of {threads} threads and {shared} shared bytes"
            ),
            _ => return Ok(each as usize * self.0.info.processors),
        };
        Err(ErrorKind::Unavailable { what, remedy: "plan with `Resident::Never`" }.into())
    }

    unsafe fn write(&self, stream: StreamId, address: u64, bytes: &[u8]) -> Result<()> {
        let _current = self.0.context.enter()?;
        // SAFETY: passed on from the caller. The driver has taken ordinary memory in when it returns.
        unsafe {
            cu!(cuMemcpyHtoDAsync_v2(
                address,
                bytes.as_ptr().cast(),
                bytes.len(),
                raw_stream(stream)
            ))
        }?;
        self.synchronize(stream)
    }
}
