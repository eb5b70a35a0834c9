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
pub use base::device::{Device, HandleState, Library, Space};
pub use base::element::{Element, Number};
pub use base::error::{BoxError, Error, ErrorKind, Failed, Result};
pub use base::pending::Pending;
pub use base::tensor_shape::{Layout, TensorShape};
pub use buffer::device_buffer::DeviceBuffer;
pub use buffer::host_buffer::HostBuffer;
pub use buffer::tensor::Tensor;
pub use executor::Executor;
pub use executor::chunks::Chunk;
pub use executor::communicator::{Communicator, CommunicatorId};
pub use executor::devices;
pub use executor::group::DeviceGroup;
pub use file::GraphFile;
pub use graph::{
    Access, Buffer, Buffers, Dag, Extent, Graph, Grid, Length, Links, Op, RawCall, RawLane, Scalar,
    Slot, View,
};
pub use kernel::{Args, BlockTask, Kernel, Param, Plain, Rows, RowsMut};
pub use plan::{Plan, PlanOptions, Priority, Resident};
pub use profile::Profile;
pub use program::bindings::Bindings;
pub use program::frame::Frame;
pub use program::{Gate, Program, Run, RunOptions};
pub use runtime::lasting::Side;
pub use runtime::memory::Tracker;
pub use stream::Stream;
pub use stream::stopwatch::Stopwatch;
pub use {bytemuck, half, petgraph};

/// What calls accept: the traits in their bounds, and the types that arguments turn into.
pub mod args {
    pub use crate::buffer::arg::{StreamAccess, StreamArg};
    pub use crate::graph::{Arg, ArgList, Dims};
    pub use crate::kernel::{HostFn, Outcome, Params};
    pub use crate::runtime::lasting::LastingBuffer;
    pub use crate::runtime::marker::Marker;
}

/// Reports on memory, from a plan, a tracker or an error, and the guards of host buffers.
pub mod memory {
    pub use crate::base::error::Holder;
    pub use crate::buffer::host_buffer::{HostSlice, HostSliceMut};
    pub use crate::executor::Footprint;
    pub use crate::plan::{BudgetReport, DeviceMemory, MemoryReport};
    pub use crate::runtime::memory::{Account, Allocation, Tally};
}

/// What a plan, a run or an executor tells about its work.
pub mod observe {
    pub use crate::executor::Stats;
    pub use crate::file::Rehearsal;
    pub use crate::plan::Placement;
    pub use crate::program::{Progress, Snapshot};
    pub use crate::runtime::measure::Profiler;
    pub use crate::stream::stopwatch::Laps;
}
