//! What resident kernels need of a GPU.

use super::functions::Loaded;
use super::{Cuda, raw_stream};
use crate::backend::{Backend, Function, ResidentDevice, StreamId};
use crate::base::error::{ErrorKind, Result};
use crate::graph::Geometry;
use crate::kernel::Kernel;
use crate::nvidia::call::cu;

impl ResidentDevice for Cuda {
    fn max_blocks(&self, kernel: &Kernel, geometry: &Geometry) -> Result<(Function, usize)> {
        let function = self.prepare(kernel)?;
        let (threads, shared) = (geometry.threads[0], geometry.shared_bytes);
        if let blocks @ 1.. = Loaded::of(&function)?.max_blocks(&self.0, geometry)? {
            return Ok((function, blocks as usize));
        }
        let what = format!(
            "{} has no room for a resident block of {threads} threads and {shared} shared bytes",
            self.0.info.name
        );
        Err(ErrorKind::Unavailable { what, remedy: "plan with `Resident::Never`" }.into())
    }

    unsafe fn write(&self, stream: StreamId, address: u64, bytes: &[u8]) -> Result<()> {
        let _current = self.0.context.enter()?;
        // SAFETY: the caller owns the stream and the target. The driver has staged `bytes` when it returns.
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
