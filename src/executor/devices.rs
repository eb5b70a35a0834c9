//! Questions about this machine's GPUs, driver and libraries that need no executor.
//!
//! A machine with no GPU has none to list. A GPU whose driver is missing, too old or broken is an
//! error.

use std::path::PathBuf;

use crate::backend::cuda::{compilers, discover};
use crate::base::bytes::Bytes;
pub use crate::base::card::Card;
pub use crate::base::device::DeviceInfo;
use crate::base::device::Library;
use crate::base::error::{ErrorKind, Result};
use crate::nvidia::driver;
use crate::nvidia::files::{CUFFT, NCCL};
use crate::nvidia::libraries::{self, Found};

/// How many GPUs there are.
///
/// # Errors
/// Fails if there is a GPU whose driver is missing, too old or broken.
pub fn count() -> Result<usize> {
    discover::count()
}

/// Every GPU, by index.
///
/// # Errors
/// As for [`count`].
pub fn list() -> Result<Vec<DeviceInfo>> {
    (0..count()?).map(discover::describe).collect()
}

/// The index of the GPU whose context is current on this thread, if any is.
///
/// # Errors
/// As for [`count`].
pub fn current() -> Result<Option<usize>> {
    discover::current()
}

/// The free memory of the GPU with this index. It blocks while a context is made on that GPU.
///
/// # Errors
/// Fails if there is no such GPU, or the driver cannot make a context on it.
pub fn free_memory(index: usize) -> Result<Bytes> {
    discover::free_memory(index).map(Bytes)
}

/// The newest CUDA version that the driver supports, as major and minor, if there is a usable GPU.
pub fn driver_version() -> Option<(u32, u32)> {
    driver::version()
}

/// One of NVIDIA's libraries, and whether this machine has it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LibraryInfo {
    /// NVIDIA's name for it, such as `cuBLAS`.
    pub name: &'static str,
    /// Whether one was found that suits the driver and the cards.
    pub is_found: bool,
    /// Its file, if it was found and the system tells where.
    pub path: Option<PathBuf>,
    /// Its version, if it was found. This may be the major version alone.
    pub version: Option<String>,
    /// What is wrong with the one that is installed, if none suits.
    pub problem: Option<String>,
    /// How to get one that suits.
    pub remedy: &'static str,
}

/// Looks for NVRTC, cuBLAS, cuSOLVER, cuDNN, cuFFT, NCCL and NVTX. It needs no GPU, and may load them.
///
/// It asks the system's loader, then looks in CUDA toolkits and among Python's wheels.
/// `OVERLANE_LIBRARY_PATH`, a list of folders, replaces that search.
pub fn libraries() -> Vec<LibraryInfo> {
    let called = Library::ALL.into_iter().map(|it| it.entry().shared).chain([&CUFFT, &NCCL]);
    let nvtx = driver::suitable_remedy(["pip install nvidia-nvtx-cu12", "pip install nvidia-nvtx"]);
    let all = std::iter::once(("NVRTC", nvrtc(), compilers::remedy()))
        .chain(called.map(|it| (it.name, it.find(), it.remedy())))
        .chain([("NVTX", libraries::nvtx().ok_or(None), nvtx)]);
    let describe = |(name, found, remedy): (_, Result<Found, _>, _)| {
        let (is_found, path) = (found.is_ok(), found.as_ref().ok().and_then(Found::path));
        let (version, problem) =
            found.map_or_else(|problem| (None, problem), |it| (Some(it.version), None));
        LibraryInfo { name, is_found, path, version, problem, remedy }
    };
    all.map(describe).collect()
}

/// The one for the first card, if there is one for every card.
fn nvrtc() -> Result<Found, Option<String>> {
    let mut cards = driver::capabilities();
    // With no card, take one that every NVRTC knows.
    cards.resize(cards.len().max(1), (9, 0));
    match cards.into_iter().map(compilers::for_card).collect::<Result<Vec<_>>>() {
        Ok(chosen) => {
            let (major, minor) = chosen[0].0.version;
            Ok(Found { file: chosen[0].0.file.clone(), version: format!("{major}.{minor}") })
        }
        Err(error) => Err(match error.kind() {
            ErrorKind::Unavailable { what, .. }
                if compilers::installed(12..=13).next().is_some() =>
            {
                Some(what.clone())
            }
            _ => None,
        }),
    }
}
