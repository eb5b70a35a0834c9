//! Compiles CUDA C++ to a cubin or to PTX.
//!
//! NVRTC is loaded here and not through cudarc, which looks only for the major version that it was
//! built for, cannot be given a path, and panics when it finds nothing.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use libloading::Library;

use super::compilers::Target;
use super::includes::{self, NOWHERE};
use super::names::{in_source, no_such_kernel};
use super::pdl;
use super::signature;
use crate::base::error::{Error, ErrorKind, Result};
use crate::kernel::Kernel;
use crate::nvidia::exit;
use crate::nvidia::libraries::{self, Found};

type Program = *mut c_void;
type Strings = *const *const c_char;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Program, *mut u8) -> c_int;

pub(crate) struct Nvrtc {
    pub version: (u32, u32),
    pub file: PathBuf,
    /// Such as 90, for compute capability 9.0.
    pub architectures: Vec<u32>,
    /// The toolkit's headers, for sources that include `cuda_fp16.h` and the like.
    pub includes: Vec<PathBuf>,
    create: unsafe extern "C" fn(
        *mut Program,
        *const c_char,
        *const c_char,
        c_int,
        Strings,
        Strings,
    ) -> c_int,
    add_name: unsafe extern "C" fn(Program, *const c_char) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Strings) -> c_int,
    lowered_name: unsafe extern "C" fn(Program, *const c_char, *mut *const c_char) -> c_int,
    log: (GetSize, GetBytes),
    cubin: (GetSize, GetBytes),
    ptx: (GetSize, GetBytes),
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
}

/// A module's image, and the symbol of the kernel in it.
#[derive(Debug, PartialEq)]
pub(crate) struct Compiled {
    pub symbol: CString,
    pub image: Vec<u8>,
    /// Whether it starts with `griddepcontrol.wait`: see [`pdl`].
    pub supports_pdl: bool,
    /// See [`signature::declaration`]. It is empty where there is no PTX.
    pub declaration: String,
}

pub(super) fn c_string(kernel: &Kernel, text: &str) -> Result<CString> {
    CString::new(text)
        .map_err(|_| failure(kernel, "its name, source or options hold a NUL byte".into()))
}

pub(super) fn failure(kernel: &Kernel, log: String) -> Error {
    ErrorKind::Compile { kernel: kernel.name().to_owned(), log }.into()
}

/// What one compilation gives.
struct Output {
    symbol: CString,
    cubin: Option<Vec<u8>>,
    ptx: String,
}

impl Nvrtc {
    /// `None` if it does not load, or is no NVRTC.
    pub fn open(found: &Found) -> Option<&'static Self> {
        // SAFETY: NVIDIA's libraries run only their own initialisers and are never unloaded, and
        // the types are those of nvrtc.h.
        unsafe {
            let library = Box::leak(Box::new(Library::new(&found.file).ok()?));
            // NVRTC opens this one by name, which finds it in such a folder only if it is loaded.
            let stem = if cfg!(windows) { "nvrtc-builtins64_" } else { "libnvrtc-builtins.so." };
            for builtins in libraries::entries(found.file.parent()?, stem) {
                std::mem::forget(Library::new(builtins));
            }
            macro_rules! function {
                ($name:literal) => {
                    *library.get($name).ok()?
                };
            }
            type Get = unsafe extern "C" fn(*mut u32) -> c_int;
            let version: unsafe extern "C" fn(*mut u32, *mut u32) -> c_int =
                function!("nvrtcVersion");
            let (get_count, get_architectures): (Get, Get) =
                (function!("nvrtcGetNumSupportedArchs"), function!("nvrtcGetSupportedArchs"));
            let (mut major, mut minor, mut count) = (0, 0, 0);
            version(&mut major, &mut minor);
            get_count(&mut count);
            let mut architectures = vec![0; count as usize];
            get_architectures(architectures.as_mut_ptr());
            Some(Box::leak(Box::new(Self {
                version: (major, minor),
                file: found.file.clone(),
                architectures,
                includes: includes::toolkit(&found.file),
                create: function!("nvrtcCreateProgram"),
                add_name: function!("nvrtcAddNameExpression"),
                compile: function!("nvrtcCompileProgram"),
                lowered_name: function!("nvrtcGetLoweredName"),
                log: (function!("nvrtcGetProgramLogSize"), function!("nvrtcGetProgramLog")),
                cubin: (function!("nvrtcGetCUBINSize"), function!("nvrtcGetCUBIN")),
                ptx: (function!("nvrtcGetPTXSize"), function!("nvrtcGetPTX")),
                destroy: function!("nvrtcDestroyProgram"),
            })))
        }
    }

    /// Gives the PTX too.
    pub fn compile(
        &self,
        kernel: &Kernel,
        source: &str,
        target: Target,
    ) -> Result<(Compiled, String)> {
        let Output { symbol, cubin, ptx } =
            match self.run(kernel, source, target, Some(kernel.entry()))? {
                Ok(output) => output,
                Err(log) => return Err(self.explain(kernel, source, target, log)),
            };
        let image = match cubin {
            Some(cubin) => cubin,
            None if ptx.is_empty() => {
                return Err(failure(
                    kernel,
                    "with these options NVRTC gives no cubin and no PTX".into(),
                ));
            }
            None => c_string(kernel, &ptx)?.into_bytes_with_nul(),
        };
        let name = symbol.to_string_lossy();
        let (supports_pdl, declaration) =
            (pdl::waits_first(&ptx, &name), signature::declaration(&ptx, &name));
        Ok((Compiled { symbol, image, supports_pdl, declaration }, ptx))
    }

    fn explain(&self, kernel: &Kernel, source: &str, target: Target, log: String) -> Error {
        if let Some(advice) = includes::advice(&log, self.version.0) {
            return failure(kernel, format!("{log}\n{advice}"));
        }
        // NVRTC reports on the name as if it were a line of this file.
        let is_unknown = log.starts_with("__nv_name_map") && log.contains("is undefined");
        // A template has no symbol until it is named, and its arguments may be what is unknown.
        if is_unknown
            && !kernel.entry().contains('<')
            && let Ok(Ok(Output { ptx, .. })) = self.run(kernel, source, target, None)
        {
            let names = Vec::from_iter(signature::kernels(&ptx).iter().map(|it| in_source(it)));
            return no_such_kernel(kernel, &names);
        }
        failure(kernel, log)
    }

    /// The inner error is the compiler's log.
    fn run(
        &self,
        kernel: &Kernel,
        source: &str,
        target: Target,
        entry: Option<&str>,
    ) -> Result<Result<Output, String>> {
        let _call = exit::Call::begin_load()?;
        let mut options = kernel.options().to_vec();
        if !options.iter().any(|it| it.starts_with("-arch") || it.starts_with("--gpu-architecture"))
        {
            options.push(format!("-arch={target}"));
        }
        options.extend(self.includes.iter().map(|folder| format!("-I{}", folder.display())));

        let strings = |texts: Vec<String>| {
            texts.iter().map(|text| c_string(kernel, text)).collect::<Result<Vec<_>>>()
        };
        let pointers = |texts: &[CString]| Vec::from_iter(texts.iter().map(|text| text.as_ptr()));
        let (names, headers) = includes::in_memory(kernel, &self.includes).into_iter().unzip();
        let (names, headers, options) = (strings(names)?, strings(headers)?, strings(options)?);
        let source = format!("#line 1 \"kernel.cu\"\n{}", includes::without_mark(source));
        let (source, file) =
            (c_string(kernel, &source)?, c_string(kernel, &format!("{NOWHERE}kernel.cu"))?);
        let entry = entry.map(|entry| c_string(kernel, entry)).transpose()?;

        // SAFETY: the strings outlive the program, which is destroyed once, after its last use.
        unsafe {
            let (mut program, mut symbol) = (null_mut(), null());
            let (count, headers, names) =
                (names.len() as c_int, pointers(&headers), pointers(&names));
            let code = (self.create)(
                &mut program,
                source.as_ptr(),
                file.as_ptr(),
                count,
                headers.as_ptr(),
                names.as_ptr(),
            );
            if code != 0 {
                return Ok(Err(format!("nvrtcCreateProgram gave code {code}")));
            }
            entry.iter().for_each(|entry| _ = (self.add_name)(program, entry.as_ptr()));
            let mut code =
                (self.compile)(program, options.len() as c_int, pointers(&options).as_ptr());
            if let Some(entry) = entry.filter(|_| code == 0) {
                code = (self.lowered_name)(program, entry.as_ptr(), &mut symbol);
            }
            let fetch = |(get_size, get_bytes): (GetSize, GetBytes)| {
                let mut size = 0;
                get_size(program, &mut size);
                let mut bytes = vec![0; size];
                (size > 0 && get_bytes(program, bytes.as_mut_ptr()) == 0).then_some(bytes)
            };
            let text = |getters| {
                let bytes = fetch(getters).unwrap_or_default();
                String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_owned()
            };
            let output = match code {
                0 => Ok(Output {
                    symbol: if symbol.is_null() {
                        CString::default()
                    } else {
                        CStr::from_ptr(symbol).into()
                    },
                    cubin: fetch(self.cubin),
                    ptx: text(self.ptx),
                }),
                _ => Err(match text(self.log).trim_end() {
                    "" => format!("NVRTC gave code {code}"),
                    log => log.replace(NOWHERE, "").replace(": Not a directory", ""),
                }),
            };
            (self.destroy)(&mut program);
            Ok(output)
        }
    }
}
