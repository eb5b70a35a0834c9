//! Calls into cuBLAS, cuSOLVER and cuDNN, which are loaded on first use.

use std::ffi::c_int;
use std::sync::OnceLock;

use super::call::cu;
use super::libraries;
use crate::device::Library;
use crate::error::{ErrorKind, Result};
use crate::graph::RawLane;

/// Blocks the first time.
pub(crate) fn load(library: Library) -> Result<&'static libloading::Library> {
    static LOADED: [OnceLock<Result<libloading::Library, String>>; 3] =
        [const { OnceLock::new() }; 3];
    let loaded = LOADED[library as usize].get_or_init(|| {
        let path =
            libraries::vendor(library).and_then(|found| found.path).ok_or("was not found")?;
        // SAFETY: NVIDIA's libraries run only their own initialisers, and it is never unloaded.
        unsafe { libloading::Library::new(&path) }
            .map_err(|error| format!("could not be loaded from {path:?}: {error}"))
    });
    loaded.as_ref().map_err(|why| {
        ErrorKind::Unavailable { what: format!("{library} {why}"), remedy: library.remedy() }.into()
    })
}

/// # Safety
/// `F` is the function's type.
pub(crate) unsafe fn function<F: Copy>(library: Library, name: &str) -> Result<F> {
    // SAFETY: passed on from the caller.
    let found = unsafe { load(library)?.get::<F>(name) }.map(|symbol| *symbol);
    found.map_err(|_| {
        ErrorKind::Unavailable {
            what: format!("this {library} has no {name}"),
            remedy: library.remedy(),
        }
        .into()
    })
}

pub(crate) fn status(library: Library, call: &'static str, code: c_int) -> Result<()> {
    let meaning = match (library, code) {
        (_, 0) => return Ok(()),
        (Library::Blas, 3) | (Library::Solver, 2) | (Library::Dnn, 4003 | 4004) => {
            "could not allocate memory"
        }
        (Library::Blas, 15) | (Library::Solver, 9) | (Library::Dnn, 3000..4000) => {
            "does not support this"
        }
        (Library::Blas, 7) | (Library::Solver, 3) | (Library::Dnn, 2000..3000) => {
            "was given a wrong value"
        }
        _ => "reported an error",
    };
    Err(ErrorKind::Driver { call, code, message: format!("{library} {meaning}") }.into())
}

/// Blocks until the work on the lane's stream has ended.
pub(crate) fn synchronize(lane: &RawLane<'_>) -> Result<()> {
    // SAFETY: a lane's stream is valid, and its context current, for as long as it is lent.
    unsafe { cu!(cuStreamSynchronize(lane.stream().cast())) }
}

/// Calls a library's function by name, within `unsafe`. The arguments' types must be its parameters'.
macro_rules! vendor {
    ($library:expr, $name:expr $(, $argument:expr)* $(,)?) => {{
        use $crate::backend::cuda::vendor::{function, status};
        let (library, name) = ($library, $name);
        function::<unsafe extern "C" fn($($crate::backend::cuda::vendor::vendor!(@type $argument)),*) -> std::ffi::c_int>(library, name)
            .and_then(|found| status(library, name, found($($argument),*)))
    }};
    (@type $argument:expr) => { _ };
}
pub(crate) use vendor;
