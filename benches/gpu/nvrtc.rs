//! Compiles the baselines' kernels. cudarc cannot: it looks for NVRTC only under the version of its
//! bindings, and not in Python's wheels.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use cudarc::driver::CudaContext;
use libloading::Library;

use crate::rig::Outcome;

type Program = *mut c_void;
type Texts = *const *const c_char;
type Create =
    unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Texts) -> c_int;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Program, *mut u8) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

/// A cubin of the source for the context's device, from the same NVRTC that Overlane uses.
pub fn compile(context: &CudaContext, source: &str) -> Outcome<Vec<u8>> {
    let found = overlane::devices::libraries().into_iter().find(|it| it.name == "NVRTC");
    let path = found.and_then(|it| it.path).ok_or("NVRTC was not found")?;
    let (major, minor) = context.compute_capability()?;
    let arch = CString::new(format!("-arch=sm_{major}{minor}"))?;
    let source = CString::new(source)?;

    // SAFETY: Overlane has loaded this library already, the types are those of nvrtc.h, each buffer
    // has the size that NVRTC gave, and the program is destroyed after its last use.
    unsafe {
        let nvrtc = Library::new(path)?;
        let mut program = null_mut();
        let create = nvrtc.get::<Create>("nvrtcCreateProgram")?;
        let code = create(&mut program, source.as_ptr(), null(), 0, null(), null());
        if code != 0 {
            return Err(format!("nvrtcCreateProgram gave code {code}").into());
        }
        let fetch = |what: &str| -> Outcome<Vec<u8>> {
            let mut size = 0;
            nvrtc.get::<GetSize>(&*format!("nvrtcGet{what}Size"))?(program, &mut size);
            let mut bytes = vec![0; size];
            nvrtc.get::<GetBytes>(&*format!("nvrtcGet{what}"))?(program, bytes.as_mut_ptr());
            Ok(bytes)
        };
        let cubin = match nvrtc.get::<Compile>("nvrtcCompileProgram")?(program, 1, &arch.as_ptr()) {
            0 => fetch("CUBIN"),
            _ => Err(String::from_utf8_lossy(&fetch("ProgramLog")?).into()),
        };
        nvrtc.get::<Destroy>("nvrtcDestroyProgram")?(&mut program);
        cubin
    }
}
