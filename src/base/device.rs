//! Names and descriptions of devices, as plain data.

use std::fmt;

use crate::base::bytes::Bytes;
use crate::base::card::Card;

/// Which device an executor runs on. It parses from `auto`, `cpu`, `cuda` and `cuda:N`, as
/// `OVERLANE_DEVICE` does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The GPU with the most free memory, or the CPU where there is no GPU.
    #[default]
    Auto,
    /// The CPU back end.
    Cpu,
    /// The GPU with the most free memory. Never falls back to the CPU.
    AnyCuda,
    /// The GPU with this index.
    Cuda(usize),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Cpu => f.pad("cpu"),
            Self::AnyCuda => f.pad("cuda"),
            Self::Cuda(index) => f.pad(&format!("cuda:{index}")),
        }
    }
}

/// A device's fixed properties.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// [`Device::Cpu`], or [`Device::Cuda`] with its index.
    pub id: Device,
    /// The product name, as its maker gives it.
    pub name: String,
    /// The size of the device's memory, used and free.
    pub total_memory: Bytes,
    /// Multiprocessors on a GPU, hardware threads on the CPU.
    pub processors: usize,
    /// Major and minor compute capability. The CPU has none.
    pub compute_capability: Option<(u32, u32)>,
    /// The most shared memory that one block can ask for. The CPU has none.
    pub shared_memory_per_block: Option<Bytes>,
    /// The GPU's rates, for planning. They are estimated from its clocks and its generation. The CPU
    /// has none.
    pub card: Option<Card>,
}

impl DeviceInfo {
    /// Whether this is a GPU.
    pub fn is_gpu(&self) -> bool {
        self.id != Device::Cpu
    }
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, {})", self.id, self.name, self.total_memory)
    }
}

/// A kind of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Space {
    /// On the device.
    Device,
    /// Page-locked host memory, which the device copies to and from at full speed.
    Pinned,
    /// Ordinary host memory.
    Host,
}

impl fmt::Display for Space {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Device => "device",
            Self::Pinned => "pinned host",
            Self::Host => "host",
        })
    }
}

/// Declares [`Library`] together with the list of its variants.
macro_rules! libraries {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// One of NVIDIA's libraries, for which each stream can have a handle.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Library { $($(#[$doc])* $name,)* }

        impl Library {
            pub(crate) const COUNT: usize = [$(Self::$name),*].len();
            pub(crate) const ALL: [Self; Self::COUNT] = [$(Self::$name),*];
        }
    };
}

// `nvidia/catalog.rs` says how to find and call each library.
libraries! {
    /// cuBLAS.
    Blas,
    /// The dense part of cuSOLVER.
    Solver,
    /// cuDNN.
    Dnn,
}

/// Whether a stream has a handle of some [`Library`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HandleState {
    /// The stream has no handle yet. First use creates it.
    Absent,
    /// The executor created the handle, and will destroy it.
    Owned,
    /// The user supplied the handle, and still owns it.
    Borrowed,
}
