//! Compiles CUDA C++ to a cubin.
//!
//! NVRTC is loaded here and not through cudarc, which looks only for the major version that it was
//! built for, cannot be given a path, and panics when it finds nothing.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use libloading::Library;

use super::pdl;
use crate::base::error::{Error, ErrorKind, Result};
use crate::kernel::Kernel;
use crate::nvidia::{driver, exit, libraries};

pub(crate) const GET_NVRTC: &str = "install the CUDA toolkit or `pip install nvidia-cuda-nvrtc`, or name its folder in OVERLANE_LIBRARY_PATH";

type Program = *mut c_void;
type Strings = *const *const c_char;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Program, *mut u8) -> c_int;

pub(crate) struct Nvrtc {
    pub version: (u32, u32),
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
    /// Whether it starts with `griddepcontrol.wait`: see [`chaining`].
    pub supports_pdl: bool,
}

/// The NVRTC that compiles kernels.
pub(crate) fn found() -> Option<libraries::Found> {
    let (major, minor) = Nvrtc::get().ok()?.version;
    Some(libraries::Found {
        path: libraries::loaded_from("libnvrtc.so"),
        version: Some(format!("{major}.{minor}")),
    })
}

pub(super) fn c_string(kernel: &Kernel, text: &str) -> Result<CString> {
    CString::new(text)
        .map_err(|_| failure(kernel, "its name, source or options hold a NUL byte".into()))
}

pub(super) fn failure(kernel: &Kernel, log: String) -> Error {
    ErrorKind::Compile { kernel: kernel.name().to_owned(), log }.into()
}

impl Nvrtc {
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Option<Nvrtc>> = OnceLock::new();
        LOADED.get_or_init(Self::find).as_ref().ok_or_else(|| {
            let what = "NVRTC (libnvrtc), which compiles kernels, was not found".to_owned();
            ErrorKind::Unavailable { what, remedy: GET_NVRTC }.into()
        })
    }

    /// A driver loads cubins of its own major version and older ones.
    fn find() -> Option<Self> {
        let _call = exit::Call::begin_load().ok()?;
        let newest = driver::version().map_or(13, |version| version.0);
        let name = |major| {
            if cfg!(windows) {
                format!("nvrtc64_{major}0_0.dll")
            } else {
                format!("libnvrtc.so.{major}")
            }
        };
        let folders = libraries::folders();
        (12..=newest)
            .rev()
            .find_map(|major| folders.iter().find_map(|folder| Self::open(folder, &name(major))))
    }

    fn open(folder: &Path, name: &str) -> Option<Self> {
        // SAFETY: NVIDIA's libraries run only their own initialisers and are never unloaded, and
        // the types are those of nvrtc.h.
        unsafe {
            let library = Box::leak(Box::new(Library::new(folder.join(name)).ok()?));
            // NVRTC opens this one by name, which finds it in such a folder only if it is loaded.
            for builtins in libraries::entries(folder, "libnvrtc-builtins.so.") {
                std::mem::forget(Library::new(builtins));
            }
            macro_rules! function {
                ($name:literal) => {
                    *library.get($name).ok()?
                };
            }
            let version: unsafe extern "C" fn(*mut u32, *mut u32) -> c_int =
                function!("nvrtcVersion");
            let (mut major, mut minor) = (0, 0);
            version(&mut major, &mut minor);
            let near = std::iter::once(folder.to_owned()).chain(libraries::folders());
            let mut includes = near.filter_map(|folder| Some(folder.parent()?.join("include")));
            let include = includes.find(|folder| folder.join("cuda_fp16.h").exists());
            Some(Self {
                version: (major, minor),
                includes: include
                    .into_iter()
                    .flat_map(|folder| [folder.join("cccl"), folder])
                    .collect(),
                create: function!("nvrtcCreateProgram"),
                add_name: function!("nvrtcAddNameExpression"),
                compile: function!("nvrtcCompileProgram"),
                lowered_name: function!("nvrtcGetLoweredName"),
                log: (function!("nvrtcGetProgramLogSize"), function!("nvrtcGetProgramLog")),
                cubin: (function!("nvrtcGetCUBINSize"), function!("nvrtcGetCUBIN")),
                ptx: (function!("nvrtcGetPTXSize"), function!("nvrtcGetPTX")),
                destroy: function!("nvrtcDestroyProgram"),
            })
        }
    }

    /// Gives the PTX too.
    pub fn compile(
        &self,
        kernel: &Kernel,
        source: &str,
        (major, minor): (u32, u32),
    ) -> Result<(Compiled, String)> {
        let _call = exit::Call::begin_load()?;
        let mut options = kernel.options().to_vec();
        if !options
            .iter()
            .any(|option| option.starts_with("-arch") || option.starts_with("--gpu-architecture"))
        {
            options.push(format!("-arch=sm_{major}{minor}"));
        }
        // The working directory is not part of the cache key, so nothing may come from there.
        options.push("--no-source-include".into());
        options.extend(self.includes.iter().map(|folder| format!("-I{}", folder.display())));

        let strings = |texts: Vec<&String>| {
            texts.into_iter().map(|text| c_string(kernel, text)).collect::<Result<Vec<_>>>()
        };
        let pointers =
            |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).collect::<Vec<_>>();
        let (names, headers) = kernel.headers().iter().map(|(name, text)| (name, text)).unzip();
        let (names, headers, options) =
            (strings(names)?, strings(headers)?, strings(options.iter().collect())?);
        let (source, name) = (c_string(kernel, source)?, c_string(kernel, kernel.entry())?);

        // SAFETY: the strings outlive the program, which is destroyed once, after its last use.
        unsafe {
            let (mut program, mut symbol) = (null_mut(), null());
            let (count, headers, names) =
                (names.len() as c_int, pointers(&headers), pointers(&names));
            let code = (self.create)(
                &mut program,
                source.as_ptr(),
                c"kernel.cu".as_ptr(),
                count,
                headers.as_ptr(),
                names.as_ptr(),
            );
            if code != 0 {
                return Err(failure(kernel, format!("nvrtcCreateProgram gave code {code}")));
            }
            (self.add_name)(program, name.as_ptr());
            let code = (self.compile)(program, options.len() as c_int, pointers(&options).as_ptr());
            let fetch = |(get_size, get_bytes): (GetSize, GetBytes)| {
                let mut size = 0;
                get_size(program, &mut size);
                let mut bytes = vec![0; size];
                (size > 0 && get_bytes(program, bytes.as_mut_ptr()) == 0).then_some(bytes)
            };
            let is_built =
                code == 0 && (self.lowered_name)(program, name.as_ptr(), &mut symbol) == 0;
            let compiled = match fetch(self.cubin).filter(|_| is_built) {
                Some(image) => {
                    let symbol = CStr::from_ptr(symbol).to_owned();
                    let ptx =
                        String::from_utf8_lossy(&fetch(self.ptx).unwrap_or_default()).into_owned();
                    let supports_pdl = pdl::waits_first(&ptx, &symbol.to_string_lossy());
                    Ok((Compiled { symbol, image, supports_pdl }, ptx))
                }
                None => {
                    let log =
                        String::from_utf8_lossy(&fetch(self.log).unwrap_or_default()).into_owned();
                    Err(failure(
                        kernel,
                        match log.trim_end_matches(['\0', '\n']) {
                            "" => format!(
                                "NVRTC gave code {code} and no cubin; an -arch option must name an sm_ target"
                            ),
                            log => log.to_owned(),
                        },
                    ))
                }
            };
            (self.destroy)(&mut program);
            compiled
        }
    }
}
