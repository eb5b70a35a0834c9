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
use super::outline::Outline;
use super::pdl;
use crate::base::error::{Error, ErrorKind, Result};
use crate::kernel::Source;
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

/// A cubin, or PTX that ends in a NUL, and what is in it.
#[derive(Debug, PartialEq)]
pub(crate) struct Compiled {
    pub image: Vec<u8>,
    pub outline: Outline,
}

/// One compilation of a module.
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    /// The kernel or the variable that it is compiled for, which errors name.
    pub name: &'a str,
    pub source: &'a Source,
    /// The text of its CUDA C++.
    pub text: &'a str,
    /// The template instances to compile besides the module's own.
    pub instances: &'a [&'a str],
}

pub(super) fn c_string(name: &str, text: &str) -> Result<CString> {
    CString::new(text)
        .map_err(|_| failure(name, "its name, source or options hold a NUL byte".into()))
}

pub(super) fn failure(name: &str, log: String) -> Error {
    ErrorKind::Compile { kernel: name.to_owned(), log }.into()
}

/// What NVRTC gives.
struct Output {
    /// Of the instances.
    symbols: Vec<String>,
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
    pub fn compile(&self, job: Job<'_>, target: Target) -> Result<(Compiled, String)> {
        let own = job.source.instances.iter().map(String::as_str);
        let instances = &Vec::from_iter(own.chain(job.instances.iter().copied()));
        let Output { symbols, cubin, ptx } =
            self.run(Job { instances, ..job }, target)?.map_err(|log| {
                let advice = includes::advice(&log, self.version.0);
                failure(job.name, advice.into_iter().fold(log, |log, it| log + "\n" + &it))
            })?;
        let image = match cubin {
            Some(cubin) => cubin,
            None if ptx.is_empty() => {
                let problem = "with these options NVRTC gives no cubin and no PTX";
                return Err(failure(job.name, problem.into()));
            }
            None => c_string(job.name, &ptx)?.into_bytes_with_nul(),
        };
        let mut outline = Outline::of(&ptx);
        instances.iter().zip(symbols).for_each(|(name, symbol)| outline.add_instance(name, symbol));
        for (symbol, entry) in &mut outline.kernels {
            entry.supports_pdl = pdl::waits_first(&ptx, symbol);
        }
        Ok((Compiled { image, outline }, ptx))
    }

    /// The inner error is the compiler's log.
    fn run(&self, job: Job<'_>, target: Target) -> Result<Result<Output, String>> {
        let _call = exit::Call::begin_load()?;
        let mut options = job.source.options.clone();
        if !options.iter().any(|it| it.starts_with("-arch") || it.starts_with("--gpu-architecture"))
        {
            options.push(format!("-arch={target}"));
        }
        options.extend(self.includes.iter().map(|folder| format!("-I{}", folder.display())));

        let strings = |texts: Vec<String>| {
            texts.iter().map(|text| c_string(job.name, text)).collect::<Result<Vec<_>>>()
        };
        let pointers = |texts: &[CString]| Vec::from_iter(texts.iter().map(|text| text.as_ptr()));
        let (names, headers) = includes::in_memory(job.source, &self.includes).into_iter().unzip();
        let (names, headers, options) = (strings(names)?, strings(headers)?, strings(options)?);
        let source = format!("#line 1 \"kernel.cu\"\n{}", includes::without_mark(job.text));
        let (source, file) =
            (c_string(job.name, &source)?, c_string(job.name, &format!("{NOWHERE}kernel.cu"))?);
        let instances = strings(job.instances.iter().map(|&it| it.to_owned()).collect())?;

        // SAFETY: the strings outlive the program, which is destroyed once, after its last use.
        unsafe {
            let mut program = null_mut();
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
            instances.iter().for_each(|name| _ = (self.add_name)(program, name.as_ptr()));
            let code = (self.compile)(program, options.len() as c_int, pointers(&options).as_ptr());
            let symbol = |name: &CString| {
                let mut symbol = null();
                (code == 0 && (self.lowered_name)(program, name.as_ptr(), &mut symbol) == 0)
                    .then(|| CStr::from_ptr(symbol).to_string_lossy().into_owned())
            };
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
            let output = match instances.iter().map(symbol).collect::<Option<_>>() {
                Some(symbols) if code == 0 => {
                    Ok(Output { symbols, cubin: fetch(self.cubin), ptx: text(self.ptx) })
                }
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
