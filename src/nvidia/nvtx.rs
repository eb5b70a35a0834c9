//! Named ranges for Nsight and other tools, where one listens and NVTX is installed.

use std::ffi::{CString, c_char, c_int};
use std::sync::OnceLock;

use libloading::Library;

use super::libraries;

/// A tool that wants ranges names its own library here, and NVTX passes them on.
const LISTENER: &str = "NVTX_INJECTION64_PATH";

static NVTX: OnceLock<Option<Nvtx>> = OnceLock::new();

struct Nvtx {
    start: unsafe extern "C" fn(*const c_char) -> u64,
    end: unsafe extern "C" fn(u64),
    push: unsafe extern "C" fn(*const c_char) -> c_int,
    pop: unsafe extern "C" fn() -> c_int,
}

/// Blocks the first time.
pub(crate) fn load() {
    NVTX.get_or_init(|| {
        std::env::var_os(LISTENER)?;
        // SAFETY: the library runs only its own initialisers and is never unloaded, and the types
        // are those of nvToolsExt.h.
        unsafe {
            let library = Box::leak(Box::new(Library::new(libraries::nvtx()?.file).ok()?));
            Some(Nvtx {
                start: *library.get("nvtxRangeStartA").ok()?,
                end: *library.get("nvtxRangeEnd").ok()?,
                push: *library.get("nvtxRangePushA").ok()?,
                pop: *library.get("nvtxRangePop").ok()?,
            })
        }
    });
}

fn text(name: &str) -> CString {
    CString::new(name.replace('\0', " ")).unwrap_or_default()
}

/// A range that may end on another thread.
pub(crate) struct Range(&'static Nvtx, u64);

impl Range {
    pub fn start(what: &str, graph: &str) -> Option<Self> {
        let nvtx = NVTX.get()?.as_ref()?;
        // SAFETY: the text ends in a NUL, and is copied.
        Some(Self(nvtx, unsafe { (nvtx.start)(text(&format!("{what} {graph}")).as_ptr()) }))
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        // SAFETY: `start` gave this id.
        unsafe { (self.0.end)(self.1) };
    }
}

/// Calls `work` within a range of this thread. Tools give its name to what is launched there.
pub(crate) fn within<T>(name: &str, work: impl FnOnce() -> T) -> T {
    let Some(Some(nvtx)) = NVTX.get() else { return work() };
    // SAFETY: the text ends in a NUL, and is copied.
    unsafe { (nvtx.push)(text(name).as_ptr()) };
    let result = work();
    // SAFETY: it takes no arguments.
    unsafe { (nvtx.pop)() };
    result
}
