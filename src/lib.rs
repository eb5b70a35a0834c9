#![doc = include_str!("../README.md")]

mod backend;
mod base;
mod buffer;
mod executor;
mod file;
mod graph;
pub mod interop;
mod kernel;
mod nvidia;
pub mod ops;
mod plan;
pub mod profile;
mod program;
mod runtime;
mod schedule;
mod stream;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;

pub use base::bytes::Bytes;
pub use base::device::{Device, DeviceInfo, HandleState, Library, Space};
pub use base::element::{Element, Number};
pub use base::error::{BoxError, Error, ErrorKind, Failed, Holder, Result};
pub use base::pending::Pending;
pub use base::tensor_shape::{Layout, TensorShape};
pub use buffer::arg::{StreamAccess, StreamArg};
pub use buffer::device_buffer::DeviceBuffer;
pub use buffer::host_buffer::{HostBuffer, HostSlice, HostSliceMut};
pub use buffer::tensor::Tensor;
pub use executor::chunks::Chunk;
pub use executor::communicator::{Communicator, CommunicatorId};
pub use executor::devices;
pub use executor::group::DeviceGroup;
pub use executor::{Executor, Footprint, Stats};
pub use file::{GraphFile, Rehearsal};
pub use graph::{
    Access, Arg, ArgList, Buffer, Buffers, Dag, Dims, Extent, Graph, Grid, Length, Links, Op,
    RawCall, RawLane, Scalar, Slot, View,
};
pub use kernel::{Args, BlockTask, HostFn, Kernel, Outcome, Param, Params, Plain, Rows, RowsMut};
pub use plan::{
    BudgetReport, DeviceMemory, MemoryReport, Placement, Plan, PlanOptions, Priority, Resident,
};
pub use profile::Profile;
pub use program::bindings::Bindings;
pub use program::frame::Frame;
pub use program::{Gate, Program, Progress, Run, RunOptions, Snapshot};
pub use runtime::lasting::{LastingBuffer, Side};
pub use runtime::marker::Marker;
pub use runtime::measure::Profiler;
pub use runtime::memory::{Account, Allocation, Tally, Tracker};
pub use stream::Stream;
pub use stream::stopwatch::{Laps, Stopwatch};
pub use {bytemuck, half, petgraph};
