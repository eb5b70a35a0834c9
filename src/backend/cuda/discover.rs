//! Finds the driver and its devices. Nothing calls cudarc before `count` has found a usable driver,
//! because cudarc panics on a missing library or symbol.

use std::ffi::{CStr, c_int, c_uint};
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use libloading::Library;

use super::context::Current;
use crate::base::bytes::Bytes;
use crate::base::device::{Device, DeviceInfo};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::fork::Process;
use crate::nvidia::call::{Handle, cu, cu_get};
use crate::nvidia::exit;

const OLDEST_DRIVER: c_int = 12_080;
const STUB_LIBRARY: c_int = 34;
const NO_DEVICE: c_int = 100;
const GET_A_DRIVER: &str =
    "install NVIDIA's driver, 570 or newer, from nvidia.com/drivers, or set OVERLANE_DEVICE=cpu";

#[derive(Clone)]
enum Probe {
    /// The driver's CUDA version, as 1000 × major + 10 × minor.
    Usable(c_int, Process),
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
    let library = Box::leak(Box::new(library));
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
            Probe::Usable(version, Process::current())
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
pub(crate) fn driver_version() -> Option<(u32, u32)> {
    let &Probe::Usable(version, _) = probe() else { return None };
    Some((version as u32 / 1000, version as u32 % 1000 / 10))
}

/// CUDA does not work in a child that was forked after the driver had started.
pub(super) fn ensure_not_forked() -> Result<()> {
    match probe() {
        Probe::Usable(_, process) => process.ensure_current(),
        _ => Ok(()),
    }
}

/// 0 where there is no GPU, and an error where there is one that cannot be used.
pub(crate) fn count() -> Result<usize> {
    match probe() {
        Probe::Usable(_, process) => {
            process.ensure_current()?;
            // SAFETY: the driver is usable.
            Ok(unsafe { cu_get!(cuDeviceGetCount()) }? as usize)
        }
        Probe::NoGpu(_) => Ok(0),
        Probe::Broken(why) => Err(unavailable(why.clone())),
    }
}

pub(super) fn device(index: usize) -> Result<sys::CUdevice> {
    match (count()?, probe()) {
        (_, Probe::NoGpu(why)) => Err(unavailable((*why).to_owned())),
        // SAFETY: the driver is usable.
        (count, _) if index < count => unsafe { cu_get!(cuDeviceGet(index as c_int)) },
        (count, _) => {
            let what = format!("there is no cuda:{index}, as this machine shows {count} GPUs");
            Err(ErrorKind::Unavailable { what, remedy: "they are numbered from 0" }.into())
        }
    }
}

pub(crate) fn describe(index: usize) -> Result<DeviceInfo> {
    let device = device(index)?;
    let mut name = [0u8; 256];
    // SAFETY: the device is valid, and `name` is longer than the length that is passed.
    unsafe {
        let get =
            |attribute| cu_get!(cuDeviceGetAttribute(attribute, device)).map(|value| value as u32);
        cu!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        let major = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let shared = get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        Ok(DeviceInfo {
            id: Device::Cuda(index),
            name: CStr::from_bytes_until_nul(&name)
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned(),
            total_memory: Bytes(cu_get!(cuDeviceTotalMem_v2(device))? as u64),
            processors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            compute_capability: Some((major, minor)),
            shared_memory_per_block: Some(Bytes(shared.into())),
        })
    }
}

/// Asking takes a context, which is given up again so that it holds no memory on an unused card.
pub(crate) fn free_memory(index: usize) -> Result<u64> {
    let device = device(index)?;
    // SAFETY: the device is valid, and the context is retained while it is current.
    unsafe {
        let context = Handle(cu_get!(cuDevicePrimaryCtxRetain(device))?);
        let free =
            Current::enter(context, true).and_then(|_current| cu_get!(cuMemGetInfo_v2(&mut 0)));
        cu!(cuDevicePrimaryCtxRelease_v2(device))?;
        Ok(free? as u64)
    }
}

/// The GPU with the most free memory. One that cannot be asked counts as full.
pub(crate) fn roomiest() -> Result<usize> {
    Ok(match count()? {
        0 | 1 => 0,
        count => (0..count).rev().max_by_key(|&index| free_memory(index).unwrap_or(0)).unwrap_or(0),
    })
}

/// The device of the calling thread's context.
pub(crate) fn current() -> Result<Option<usize>> {
    // SAFETY: `count` found a usable driver.
    unsafe {
        if count()? == 0 || cu_get!(cuCtxGetCurrent())?.is_null() {
            return Ok(None);
        }
        Ok(Some(cu_get!(cuCtxGetDevice())? as usize))
    }
}

/// Whether `context` is the device's primary one. It makes none.
pub(super) fn is_primary(device: sys::CUdevice, context: sys::CUcontext) -> Result<bool> {
    let mut is_active = 0;
    // SAFETY: the device is valid, and what is retained is released.
    unsafe {
        cu!(cuDevicePrimaryCtxGetState(device, &mut 0, &mut is_active))?;
        if is_active == 0 {
            return Ok(false);
        }
        let primary = cu_get!(cuDevicePrimaryCtxRetain(device))?;
        cu!(cuDevicePrimaryCtxRelease_v2(device)).map(|()| primary == context)
    }
}
