//! `overlane devices`: the GPUs, the driver and NVIDIA's libraries.

use std::io::Write;

use overlane::devices::DeviceInfo;
use overlane::{BoxError, Device, Executor, devices};

use crate::printable::printable;

/// Prints the report. A broken driver is returned as an error, after the rest has been printed.
pub fn print(out: &mut impl Write) -> Result<(), BoxError> {
    let gpus = devices::list();
    writeln!(out, "devices")?;
    for (index, gpu) in gpus.iter().flatten().enumerate() {
        let free = match devices::free_memory(index) {
            Ok(free) => format!("{free} free"),
            Err(error) => format!("free memory unknown ({error})"),
        };
        let (major, minor) = gpu.compute_capability.unwrap_or_default();
        writeln!(
            out,
            "{}, {free}, {} multiprocessors, compute capability {major}.{minor}",
            heading(gpu),
            gpu.processors
        )?;
    }
    let cpu = Executor::open(Device::Cpu)?;
    writeln!(out, "{}, {} threads", heading(cpu.device()), cpu.device().processors)?;

    writeln!(out, "\ndriver")?;
    match devices::driver_version() {
        Some((major, minor)) => writeln!(out, "  supports CUDA {major}.{minor}")?,
        // Only the error from opening a GPU says why there is none.
        None => {
            let why = Executor::open(Device::AnyCuda).err().map(|error| error.to_string());
            writeln!(out, "  no GPU: {}", why.unwrap_or_default())?
        }
    }

    writeln!(out, "\nlibraries")?;
    let libraries = devices::libraries();
    for library in &libraries {
        let (state, detail) = match (&library.problem, &library.version, &library.path) {
            (Some(problem), ..) => ("unusable", format!("{problem}; {}", library.remedy)),
            _ if !library.is_found => ("not found", library.remedy.to_owned()),
            (None, version, path) => (
                version.as_deref().unwrap_or("found"),
                path.as_ref().map(|path| path.display().to_string()).unwrap_or_default(),
            ),
        };
        writeln!(out, "{}", printable(&format!("  {:<9} {state:<10} {detail}", library.name)))?;
    }
    if libraries.iter().any(|library| !library.is_found) {
        writeln!(
            out,
            "\nTo use libraries from elsewhere, list their folders in OVERLANE_LIBRARY_PATH."
        )?;
    }
    Ok(gpus.map(drop)?)
}

fn heading(device: &DeviceInfo) -> String {
    format!("  {:<9} {}, {}", device.id, device.name, device.total_memory)
}
