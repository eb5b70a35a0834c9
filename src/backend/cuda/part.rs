//! One `CUmodule`: loads it, and finds its functions and variables.

use std::ffi::{CStr, c_void};

use cudarc::driver::sys::{self, CUjit_option, CUresult};
use hmac_sha256::Hash as Sha256;

use super::context::Context;
use super::names::{in_source, most_alike_first};
use super::nvrtc::{Compiled, c_string, failure};
use super::outline::Outline;
use super::{Gpu, image};
use crate::backend::stalls::SlowCall;
use crate::base::byte_rect::ByteRect;
use crate::base::error::{Error, Result};
use crate::nvidia::call::{Handle, cu, cu_get, has_code};
use crate::nvidia::newer;

/// A loaded module, or one of its parts: see `build.rs`.
pub(super) struct Part {
    pub module: Handle<sys::CUmodule>,
    pub outline: Outline,
    /// The symbols of its kernels, if they are known.
    pub kernels: Vec<String>,
    /// Of its image, if it has variables that a second load would start anew.
    digest: Option<[u8; 32]>,
}

fn digest(compiled: &Compiled) -> Option<[u8; 32]> {
    (!compiled.outline.variables.is_empty()).then(|| Sha256::hash(&compiled.image))
}

impl Part {
    /// Errors give `name`. Blocks.
    pub fn load(gpu: &Gpu, name: &str, compiled: Compiled) -> Result<Self> {
        let (_current, _slow) = (gpu.context.enter()?, SlowCall::begin());
        let module =
            load_module(&gpu.context, &compiled.image).map_err(|(error, log)| {
                match error.is_device_fault() {
                    true => error,
                    false => failure(name, format!("{error}\n{log}").trim_end().to_owned()),
                }
            })?;
        gpu.printing.note(&gpu.context, &compiled.image)?;
        let kernels = image::kernels(&compiled.image)
            .unwrap_or_else(|| compiled.outline.kernels.keys().cloned().collect());
        Ok(Self { module, kernels, digest: digest(&compiled), outline: compiled.outline })
    }

    /// Whether it was loaded from this very image, and must therefore stand for it.
    pub fn is(&self, compiled: &Compiled) -> bool {
        self.digest.is_some() && self.digest == digest(compiled)
    }

    /// `name` is the variable's symbol, or its name in the source. Blocks.
    pub fn variable(&self, gpu: &Gpu, name: &str) -> Result<ByteRect> {
        let symbols = || self.outline.variables.keys();
        let symbol = symbols().find(|it| in_source(it) == name).map_or(name, String::as_str);
        let (symbol, mut address, mut bytes) = (c_string(name, symbol)?, 0, 0);
        let (_current, _slow) = (gpu.context.enter()?, SlowCall::begin());
        // SAFETY: the module is loaded, and the call writes two numbers.
        let found = unsafe {
            cu!(cuModuleGetGlobal_v2(&mut address, &mut bytes, self.module.0, symbol.as_ptr()))
        };
        match found {
            Err(error) if has_code(&error, CUresult::CUDA_ERROR_NOT_FOUND) => {
                let mut problem = format!("the code has no variable `{name}`");
                if self.outline != Outline::default() {
                    let names = symbols().map(|it| in_source(it)).collect();
                    problem += &format!("; it has {}", most_alike_first(name, names));
                }
                Err(Error::invalid(problem))
            }
            found => found.map(|()| ByteRect::line(address, bytes as u64)),
        }
    }
}

/// Loads a module in the current context, or gives an error and the driver's log.
pub(super) fn load_module(
    context: &Context,
    image: &[u8],
) -> Result<Handle<sys::CUmodule>, (Error, String)> {
    let mut log = vec![0u8; 16 << 10];
    let mut options =
        [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values: [*mut c_void; 2] =
        [log.as_mut_ptr().cast(), std::ptr::without_provenance_mut(log.len() - 1)];
    // SAFETY: the image is whole, or is text that ends in a NUL. The log has the size given.
    let loaded = unsafe {
        cu_get!(cuModuleLoadDataEx(
            image.as_ptr().cast(),
            2,
            options.as_mut_ptr(),
            values.as_mut_ptr()
        ))
    };
    let module = loaded.map(Handle).map_err(|error| {
        (error, CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into_owned())
    })?;
    context.owned.lock().modules.push(module);
    Ok(module)
}

/// Loads a kernel now. Left to its first launch, that could block a caller until other kernels end.
///
/// # Safety
/// The module is loaded, in the current context.
pub(super) unsafe fn load_function(
    module: Handle<sys::CUmodule>,
    symbol: &CStr,
) -> Result<Handle<sys::CUfunction>> {
    // SAFETY: the caller vouches for the module.
    unsafe {
        let function = cu_get!(cuModuleGetFunction(module.0, symbol.as_ptr()))?;
        newer::cuFuncLoad(function).map(|()| Handle(function))
    }
}
