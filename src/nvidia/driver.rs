//! Finds NVIDIA's driver. Nothing calls cudarc before a usable one has been found here, because cudarc
//! panics on a missing library or symbol.

use std::ffi::{c_int, c_uint};
use std::sync::OnceLock;

use libloading::Library;

use super::exit;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::fork::Process;

const OLDEST_DRIVER: c_int = 12_080;
const OLDEST_CARD_OF_CUDA_13: (u32, u32) = (7, 5);
const STUB_LIBRARY: c_int = 34;
const NO_DEVICE: c_int = 100;
const GET_A_DRIVER: &str =
    "install NVIDIA's driver, 570 or newer, from nvidia.com/drivers, or set OVERLANE_DEVICE=cpu";

#[derive(Clone)]
enum Probe {
    /// The driver's CUDA version, as 1000 × major + 10 × minor.
    Usable(c_int, Process, &'static Library),
    NoGpu(&'static str),
    Broken(String),
}

fn probe() -> &'static Probe {
    static PROBE: OnceLock<Probe> = OnceLock::new();
    PROBE.get_or_init(|| match load() {
        Probe::NoGpu(why)
            if why.contains("driver") && std::path::Path::new("/dev/nvidia0").exists() =>
        {
            Probe::Broken(format!("this machine has a GPU, but {why}"))
        }
        probe => probe,
    })
}

fn load() -> Probe {
    if cfg!(miri) {
        return Probe::NoGpu("Miri cannot call CUDA");
    }
    // In the order in which cudarc tries them.
    let names: &[&str] =
        if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };
    // SAFETY: loading NVIDIA's driver runs only its own initialisers.
    let Some(library) = names.iter().find_map(|name| unsafe { Library::new(*name) }.ok()) else {
        return Probe::NoGpu("the CUDA driver (libcuda) was not found");
    };
    let library: &Library = Box::leak(Box::new(library));
    let mut version = 0;
    let _call = exit::Call::begin_load();
    // SAFETY: these are the functions' signatures in every CUDA version.
    let status = unsafe {
        let init = library.get::<unsafe extern "C" fn(c_uint) -> c_int>("cuInit");
        let get_version =
            library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("cuDriverGetVersion");
        let (Ok(init), Ok(get_version)) = (init, get_version) else {
            return Probe::Broken("libcuda is not a CUDA driver: it lacks cuInit".into());
        };
        get_version(&mut version);
        init(0)
    };
    match status {
        STUB_LIBRARY => Probe::NoGpu("libcuda is the toolkit's stub and not a driver"),
        NO_DEVICE => Probe::NoGpu("no CUDA device is visible"),
        0 if version >= OLDEST_DRIVER => {
            exit::register_handler();
            Probe::Usable(version, Process::current(), library)
        }
        0 => Probe::Broken(format!(
            "the driver supports CUDA {}.{}, and 12.8 is needed",
            version / 1000,
            version % 1000 / 10
        )),
        code => Probe::Broken(format!("the CUDA driver did not start (cuInit gave code {code})")),
    }
}

fn unavailable(what: String) -> Error {
    ErrorKind::Unavailable { what, remedy: GET_A_DRIVER }.into()
}

/// The newest CUDA version that the driver supports, if there is a usable one.
pub(crate) fn version() -> Option<(u32, u32)> {
    let &Probe::Usable(version, ..) = probe() else { return None };
    Some((version as u32 / 1000, version as u32 % 1000 / 10))
}

/// CUDA does not work in a child that was forked after the driver had started.
pub(crate) fn ensure_not_forked() -> Result<()> {
    match probe() {
        Probe::Usable(_, process, _) => process.ensure_current(),
        _ => Ok(()),
    }
}

/// False where there is no GPU, and an error where there is one that cannot be used.
pub(crate) fn has_gpu() -> Result<bool> {
    match probe() {
        Probe::NoGpu(_) => Ok(false),
        _ => library().map(|_| true),
    }
}

/// libcuda, or why it cannot be used.
pub(crate) fn library() -> Result<&'static Library> {
    match probe() {
        Probe::Usable(_, process, library) => process.ensure_current().map(|()| *library),
        Probe::NoGpu(why) => Err(unavailable((*why).to_owned())),
        Probe::Broken(why) => Err(unavailable(why.clone())),
    }
}

/// # Safety
/// `F` is the function's type.
pub(crate) unsafe fn function<F: Copy>(name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    let found = unsafe { library()?.get::<F>(name) };
    found.map(|symbol| *symbol).map_err(|_| unavailable(format!("the CUDA driver has no {name}")))
}

/// The newest major version of CUDA whose libraries run here, if there is a usable driver.
pub(crate) fn newest_toolkit() -> Option<u32> {
    let has_old_card = capabilities().into_iter().any(|it| it < OLDEST_CARD_OF_CUDA_13);
    version().map(|(major, _)| if has_old_card { 12 } else { major })
}

/// Of two ways to get a library, the one that suits the driver and the cards.
pub(crate) fn suitable_remedy([for_cuda_12, for_cuda_13]: [&'static str; 2]) -> &'static str {
    if newest_toolkit() == Some(12) { for_cuda_12 } else { for_cuda_13 }
}

/// The compute capability of each card.
pub(crate) fn capabilities() -> Vec<(u32, u32)> {
    const MAJOR: c_int = 75;
    const MINOR: c_int = 76;
    type GetAttribute = unsafe extern "C" fn(*mut u32, c_int, c_int) -> c_int;
    // SAFETY: that is its type.
    let get = unsafe { function::<GetAttribute>("cuDeviceGetAttribute") }.ok();
    let attribute = |attribute, device| {
        let mut value = 0;
        // SAFETY: it writes one number, and refuses the device after the last.
        (unsafe { get?(&mut value, attribute, device) } == 0).then_some(value)
    };
    (0..).map_while(|device| attribute(MAJOR, device).zip(attribute(MINOR, device))).collect()
}
