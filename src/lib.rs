#![doc = include_str!("../README.md")]

mod backend;
mod bindings;
mod bytes;
mod check;
mod chunks;
mod communicator;
mod device;
mod device_buffer;
pub mod devices;
mod driver;
mod element;
mod error;
mod executor;
mod file;
mod fork;
mod frame;
mod graph;
mod group;
mod host_buffer;
pub mod interop;
mod kernel;
mod lasting;
mod leases;
mod marker;
mod measure;
mod memory;
#[cfg(all(test, shuttle))]
mod model;
pub mod ops;
mod pending;
mod plan;
mod printable;
pub mod profile;
mod program;
mod ranks;
mod region;
mod runtime;
mod schedule;
mod stopwatch;
mod stream;
mod tensor;
mod tensor_shape;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;
mod threads;

pub use bindings::Bindings;
pub use bytes::Bytes;
pub use chunks::Chunk;
pub use communicator::{Communicator, CommunicatorId};
pub use device::{Device, DeviceInfo, HandleState, Library, Space};
pub use device_buffer::DeviceBuffer;
pub use element::{Element, Number};
pub use error::{BoxError, Error, ErrorKind, Failed, Holder, Result};
pub use executor::{Executor, Footprint, Stats};
pub use file::{GraphFile, Rehearsal};
pub use frame::Frame;
pub use graph::{
    Access, Arg, ArgList, Buffer, Buffers, Dag, Dims, Extent, Graph, Grid, Length, Links, Op,
    RawCall, RawLane, Scalar, Slot, View,
};
pub use group::DeviceGroup;
pub use host_buffer::{HostBuffer, HostSlice, HostSliceMut};
pub use kernel::{Args, BlockTask, HostFn, Kernel, Outcome, Param, Params, Plain, Rows, RowsMut};
pub use lasting::{LastingBuffer, Side};
pub use marker::Marker;
pub use measure::Profiler;
pub use memory::{Account, Allocation, Tally, Tracker};
pub use pending::Pending;
pub use plan::{
    BudgetReport, DeviceMemory, MemoryReport, Placement, Plan, PlanOptions, Priority, Resident,
};
pub use profile::Profile;
pub use program::{Gate, Program, Progress, Run, RunOptions, Snapshot};
pub use stopwatch::{Laps, Stopwatch};
pub use stream::{Stream, StreamAccess, StreamArg};
pub use tensor::Tensor;
pub use tensor_shape::{Layout, TensorShape};
pub use {bytemuck, half, petgraph};
