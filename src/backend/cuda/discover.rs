//! Lists the GPUs, and describes them.

use std::ffi::{CStr, c_int};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::current::Current;
use crate::base::bytes::Bytes;
use crate::base::card::{Attributes, Card};
use crate::base::device::{Device, DeviceInfo};
use crate::base::error::{ErrorKind, Result};
use crate::nvidia::call::{Handle, cu, cu_get};
use crate::nvidia::driver;

/// 0 where there is no GPU, and an error where there is one that cannot be used.
pub(crate) fn count() -> Result<usize> {
    if !driver::has_gpu()? {
        return Ok(0);
    }
    // SAFETY: the driver is usable.
    Ok(unsafe { cu_get!(cuDeviceGetCount()) }? as usize)
}

pub(super) fn device(index: usize) -> Result<sys::CUdevice> {
    driver::library()?;
    match count()? {
        // SAFETY: the driver is usable.
        count if index < count => unsafe { cu_get!(cuDeviceGet(index as c_int)) },
        count => {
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
        let attributes = Attributes {
            compute_capability: (major, minor),
            multiprocessors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            clock_khz: get(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?,
            memory_clock_khz: get(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?,
            memory_bus_bits: get(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?,
            f64_ratio: get(Attribute::CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO)?,
        };
        Ok(DeviceInfo {
            id: Device::Cuda(index),
            name: CStr::from_bytes_until_nul(&name)
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned(),
            total_memory: Bytes(cu_get!(cuDeviceTotalMem_v2(device))? as u64),
            processors: attributes.multiprocessors as usize,
            compute_capability: Some((major, minor)),
            shared_memory_per_block: Some(Bytes(shared.into())),
            card: Some(Card::estimate(attributes)),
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
