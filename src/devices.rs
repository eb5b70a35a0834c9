//! Questions about this machine's GPUs that need no executor.
//!
//! A machine with no GPU has none to list. A GPU whose driver is missing, too old or broken is an
//! error.

use crate::backend::cuda::discover;
use crate::bytes::Bytes;
use crate::device::DeviceInfo;
use crate::error::Result;

/// How many GPUs there are.
pub fn count() -> Result<usize> {
    discover::count()
}

/// Every GPU, by index.
pub fn list() -> Result<Vec<DeviceInfo>> {
    (0..count()?).map(discover::describe).collect()
}

/// The index of the GPU whose context is current on this thread, if any is.
pub fn current() -> Result<Option<usize>> {
    discover::current()
}

/// The free memory of the GPU with this index. It blocks while a context is made on that GPU.
pub fn free_memory(index: usize) -> Result<Bytes> {
    discover::free_memory(index).map(Bytes)
}
