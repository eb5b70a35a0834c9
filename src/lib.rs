#![doc = include_str!("../README.md")]
#![warn(clippy::missing_errors_doc, clippy::missing_panics_doc)]

mod backend;
mod base;
mod buffer;
mod executor;
mod file;
mod graph;
pub mod interop;
mod job;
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
pub use base::host_data::RawBytes;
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
    Access, Buffer, Buffers, Channel, Dag, Extent, Graph, Grid, Length, Links, Op, Pages, RawCall,
    RawLane, Scalar, Slot, Struct, TensorMap, View,
};
pub use job::{Job, Results, Submitted};
pub use kernel::{Args, BlockTask, Kernel, Module, Param, Plain, Rows, RowsMut};
pub use ops::expr::{self, Expr};
pub use plan::{Plan, PlanOptions, Priority, Resident};
pub use profile::Profile;
pub use program::bindings::Bindings;
pub use program::frame::Frame;
pub use program::{Gate, Program, Receiver, Run, RunOptions};
pub use runtime::lasting::Side;
pub use runtime::memory::Tracker;
pub use stream::Stream;
pub use stream::stopwatch::Stopwatch;
pub use {bytemuck, half, num_complex, petgraph};

/// What calls accept: the traits in their bounds, and the types that arguments turn into.
pub mod args {
    pub use crate::base::host_data::{HostData, HostDataMut};
    pub use crate::buffer::arg::{StreamAccess, StreamArg};
    pub use crate::graph::{Arg, ArgList, Dims, Early, Turns};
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

/// Compiles and runs the Rust blocks of the pages in `docs/`.
///
/// Every page that has such a block is listed here, and no block is ignored:
///
/// ```
/// let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
/// let list = std::fs::read_to_string(root.join("src/lib.rs"))?;
/// for entry in std::fs::read_dir(root.join("docs"))? {
///     let name = entry?.file_name().to_string_lossy().into_owned();
///     if !name.ends_with(".md") {
///         continue;
///     }
///     let page = std::fs::read_to_string(root.join("docs").join(&name))?;
///     let fences = page.lines().filter_map(|line| line.trim_start().strip_prefix("```"));
///     // Opening and closing fences alternate. Rustdoc takes a block with no language for Rust.
///     for language in fences.step_by(2) {
///         assert!(!language.contains("ignore"), "docs/{name} has a block that is ignored");
///         if language.is_empty() || language.starts_with("rust") || language == "no_run" {
///             let is_listed = list.contains(&format!("include_str!(\"../docs/{name}\")"));
///             assert!(is_listed, "add docs/{name} to `mod docs` in src/lib.rs");
///         }
///     }
/// }
/// # Ok::<(), std::io::Error>(())
/// ```
#[cfg(doctest)]
mod docs {
    #[doc = include_str!("../docs/buffers.md")]
    mod buffers {}
    #[cfg(feature = "cudarc_0_19")]
    #[doc = include_str!("../docs/cudarc.md")]
    mod cudarc {}
    #[doc = include_str!("../docs/devices.md")]
    mod devices {}
    #[doc = include_str!("../docs/expressions.md")]
    mod expressions {}
    #[doc = include_str!("../docs/graphs.md")]
    mod graphs {}
    #[doc = include_str!("../docs/guide.md")]
    mod guide {}
    #[doc = include_str!("../docs/kernels.md")]
    mod kernels {}
    #[doc = include_str!("../docs/libraries.md")]
    mod libraries {}
    #[doc = include_str!("../docs/loops.md")]
    mod loops {}
    #[doc = include_str!("../docs/memory.md")]
    mod memory {}
    #[doc = include_str!("../docs/overlap.md")]
    mod overlap {}
    #[doc = include_str!("../docs/profiling.md")]
    mod profiling {}
    #[doc = include_str!("../docs/resident.md")]
    mod resident {}
    #[doc = include_str!("../docs/running.md")]
    mod running {}
    #[doc = include_str!("../docs/varying.md")]
    mod varying {}
}
