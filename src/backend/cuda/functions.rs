//! Loads kernels, and checks launches against their real parameters and limits.

use std::ffi::{CStr, c_void};
use std::ops::Range;

use cudarc::driver::sys::{self, CUfunction_attribute as Attribute, CUjit_option, CUresult};
use smallvec::SmallVec;

use super::context::Context;
use super::headers::Headers;
use super::names::no_such_kernel;
use super::nvrtc::{Compiled, c_string, failure};
use super::signature::{self, Signature};
use super::{cache, image, includes};
use crate::backend::Function;
use crate::backend::stalls::SlowCall;
use crate::base::device::DeviceInfo;
use crate::base::error::{Error, ErrorKind, Result};
use crate::graph::Geometry;
use crate::kernel::{Code, Kernel, Value};
use crate::nvidia::call::{Handle, cu, cu_get};
use crate::nvidia::newer;

/// A module, and the one kernel of it that is used.
pub(super) struct Loaded {
    pub module: Handle<sys::CUmodule>,
    pub raw: Handle<sys::CUfunction>,
    /// Whether it starts with `griddepcontrol.wait`, and so can take a programmatic edge.
    pub supports_pdl: bool,
    /// The bytes of each, among those of all.
    pub parameters: Vec<Range<usize>>,
    signature: Signature,
    max_threads: u64,
    max_shared_bytes: u64,
}

impl Loaded {
    pub fn of(function: &Function) -> Result<&Self> {
        let loaded = function.0.as_deref().and_then(|any| any.downcast_ref());
        loaded.ok_or_else(|| Error::invalid("the kernel is not loaded"))
    }

    /// Compiles and loads. Blocks.
    pub fn new(
        context: &Context,
        device: &DeviceInfo,
        kernel: &Kernel,
        headers: &Headers,
    ) -> Result<Self> {
        let given = |image, declaration| {
            c_string(kernel, kernel.name()).map(|symbol| Compiled {
                symbol,
                image,
                supports_pdl: false,
                declaration,
            })
        };
        let Compiled { symbol, image, supports_pdl, declaration } = match kernel.code() {
            Code::Source(source) => cache::compile(
                kernel,
                source,
                headers,
                device.compute_capability.unwrap_or_default(),
                true,
            )?,
            _ if !kernel.options().is_empty() || !kernel.headers().is_empty() => {
                return Err(failure(
                    kernel,
                    "options and headers apply only to CUDA source".into(),
                ));
            }
            Code::Ptx(ptx) => {
                let ptx = includes::without_mark(ptx).trim_end_matches('\0');
                given(
                    c_string(kernel, ptx)?.into_bytes_with_nul(),
                    signature::declaration(ptx, kernel.name()),
                )?
            }
            Code::Cubin(bytes) if image::is_whole(bytes) => given(bytes.to_vec(), String::new())?,
            Code::Cubin(_) => {
                return Err(failure(kernel, "the bytes are not a whole cubin or fatbin".into()));
            }
        };
        let _current = context.enter()?;
        let _slow = SlowCall::begin();
        let (module, raw) = load_entry(context, &image, &symbol).map_err(|(error, log)| {
            let names = match kernel.code() {
                Code::Ptx(ptx) => signature::kernels(ptx),
                _ => image::kernels(&image).unwrap_or_default(),
            };
            match error.is_device_fault() {
                true => error,
                false if has_code(&error, CUresult::CUDA_ERROR_NOT_FOUND) && !names.is_empty() => {
                    no_such_kernel(kernel, &names)
                }
                false => failure(kernel, format!("{error}\n{log}").trim_end().to_owned()),
            }
        })?;
        let (mut parameters, signature) = (Vec::new(), Signature::new(&declaration));
        // SAFETY: the function has just been loaded, and each call writes only the numbers given.
        unsafe {
            loop {
                let (mut offset, mut size) = (0, 0);
                match newer::cuFuncGetParamInfo(raw.0, parameters.len(), &mut offset, &mut size) {
                    // The driver tells how many there are only by refusing the index after the last.
                    Err(error) if has_code(&error, CUresult::CUDA_ERROR_INVALID_VALUE) => break,
                    result => result?,
                }
                parameters.push(offset..offset + size);
            }
            let get =
                |attribute| cu_get!(cuFuncGetAttribute(attribute, raw.0)).map(|value| value as u64);
            let all_shared = device.shared_memory_per_block.unwrap_or_default().get();
            let max_shared_bytes =
                all_shared.saturating_sub(get(Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?);
            let dynamic = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            cu!(cuFuncSetAttribute(raw.0, dynamic, max_shared_bytes as i32))?;
            let max_threads = get(Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
            Ok(Self {
                module,
                raw,
                supports_pdl,
                parameters,
                signature,
                max_threads,
                max_shared_bytes,
            })
        }
    }

    pub fn check(&self, device: &DeviceInfo, geometry: &Geometry, values: &[Value]) -> Result<()> {
        let threads = geometry.threads.into_iter().map(u128::from).product();
        ErrorKind::limit(
            "the number of threads in a block of this kernel",
            threads,
            self.max_threads,
        )?;
        ErrorKind::limit(
            "the dynamic shared memory in bytes",
            geometry.shared_bytes.into(),
            self.max_shared_bytes,
        )?;
        if geometry.cluster != [1; 3] && device.compute_capability < Some((9, 0)) {
            let what = format!("{} has no clusters", device.name);
            return Err(ErrorKind::Unavailable {
                what,
                remedy: "they need compute capability 9.0",
            }
            .into());
        }
        let sizes = SmallVec::<[usize; 16]>::from_iter(self.parameters.iter().map(Range::len));
        let fits = |at: usize| match &values[at] {
            Value::Memory(..) => sizes[at] == 8,
            Value::Bytes(bytes, _) => sizes[at] == bytes.len(),
            // The parameter may be signed.
            Value::Count(count) => sizes[at] == 8 || (sizes[at] == 4 && *count <= i32::MAX as u64),
        };
        let problem = if values.len() != sizes.len() {
            format!("the kernel takes {}, and was given {}", sizes.len(), values.len())
        } else if let Some(at) = (0..values.len()).find(|&at| !fits(at)) {
            format!(
                "argument {} is {:?}, but the kernel's parameter has {} bytes",
                at + 1,
                values[at],
                sizes[at]
            )
        } else {
            return self.signature.check(geometry.threads, values);
        };
        Err(ErrorKind::Arguments { problem }.into())
    }
}

fn has_code(error: &Error, result: CUresult) -> bool {
    matches!(error.kind(), ErrorKind::Driver { code, .. } if *code == result as i32)
}

/// Loads a module in the current context and returns it with one entry, or an error and the driver's log.
pub(super) fn load_entry(
    context: &Context,
    image: &[u8],
    symbol: &CStr,
) -> Result<(Handle<sys::CUmodule>, Handle<sys::CUfunction>), (Error, String)> {
    let mut log = vec![0u8; 16 << 10];
    let mut options =
        [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values: [*mut c_void; 2] =
        [log.as_mut_ptr().cast(), std::ptr::without_provenance_mut(log.len() - 1)];
    // SAFETY: the image is whole, or is text that ends in a NUL. The log has the size given.
    let mut load = || unsafe {
        let module = cu_get!(cuModuleLoadDataEx(
            image.as_ptr().cast(),
            2,
            options.as_mut_ptr(),
            values.as_mut_ptr()
        ))?;
        context.owned.lock().modules.push(Handle(module));
        // Left to the first launch, loading could block a caller until other kernels end.
        cu_get!(cuModuleGetFunction(module, symbol.as_ptr()))
            .and_then(|function| {
                newer::cuFuncLoad(function).map(|()| (Handle(module), Handle(function)))
            })
            .inspect_err(|_| _ = context.unload(Handle(module)))
    };
    load().map_err(|error| {
        (error, CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into_owned())
    })
}
