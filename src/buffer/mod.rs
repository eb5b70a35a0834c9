//! Buffers that outlive runs.

pub(crate) mod arg;
pub(crate) mod device_buffer;
pub(crate) mod host_buffer;
pub(crate) mod tensor;
