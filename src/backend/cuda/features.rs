//! What a card and its driver can do, where the back end has a slower way round a lack.
//!
//! Conditional and device-updatable nodes are not here: the driver has no attribute for them, and
//! `recording.rs` leaves a segment on streams if it refuses one.

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use crate::base::device::DeviceInfo;
use crate::base::error::{ErrorKind, Result};
use crate::nvidia::call::cu_get;

/// The target of the back end's own PTX.
const OLDEST_CARD: (u32, u32) = (5, 2);

#[derive(Clone, Copy)]
pub(super) struct Features {
    /// Without it a kernel signals the end of a stream's work.
    pub has_64_bit_writes: bool,
    pub has_cooperative_launch: bool,
    /// Without it each block task is a kernel of its own.
    pub has_resident_kernels: bool,
    /// Rows that lie further apart are copied one by one.
    pub max_pitch: u64,
    /// Whether the driver holds launches back until someone asks about them, as it does under Windows.
    pub batches_launches: bool,
}

impl Features {
    pub fn of(device: sys::CUdevice, info: &DeviceInfo) -> Result<Self> {
        let is_windows = cfg!(windows) || std::path::Path::new("/dev/dxg").exists();
        // SAFETY: the device is valid.
        let ask = |attribute| unsafe { cu_get!(cuDeviceGetAttribute(attribute, device)) };
        Self::from_answers(&info.name, info.compute_capability.unwrap_or_default(), is_windows, ask)
    }

    fn from_answers(
        name: &str,
        capability @ (major, minor): (u32, u32),
        is_windows: bool,
        ask: impl Fn(Attribute) -> Result<i32>,
    ) -> Result<Self> {
        if capability < OLDEST_CARD {
            let what = format!("{name} has compute capability {major}.{minor}, and 5.2 is needed");
            let remedy = "use a newer card, or set OVERLANE_DEVICE=cpu";
            return Err(ErrorKind::Unavailable { what, remedy }.into());
        }
        let has = |attribute| ask(attribute).map(|answer| answer != 0);
        // A display's watchdog ends a kernel after some seconds, and a resident kernel adds up its tasks.
        let has_time_limit = has(Attribute::CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)?;
        Ok(Self {
            has_64_bit_writes: has(Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS)?,
            has_cooperative_launch: has(Attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)?,
            has_resident_kernels: capability >= (7, 0) && !has_time_limit,
            max_pitch: ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_PITCH)? as u64,
            batches_launches: is_windows && !has(Attribute::CU_DEVICE_ATTRIBUTE_TCC_DRIVER)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_cards_displays_and_windows_get_the_slower_ways() {
        let of = |capability, is_windows, set: &[Attribute]| {
            Features::from_answers("it", capability, is_windows, |it| Ok(set.contains(&it).into()))
        };
        let resident = |capability, set| of(capability, false, set).unwrap().has_resident_kernels;
        let display = [Attribute::CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT];
        assert!(resident((7, 0), &[]) && !resident((6, 1), &[]) && !resident((8, 9), &display));
        let batches = |is_windows, set| of((8, 9), is_windows, set).unwrap().batches_launches;
        let tcc = [Attribute::CU_DEVICE_ATTRIBUTE_TCC_DRIVER];
        assert!(batches(true, &[]) && !batches(true, &tcc) && !batches(false, &[]));
        assert!(of((5, 0), false, &[]).is_err_and(|it| it.to_string().contains("5.2 is needed")));
    }
}
