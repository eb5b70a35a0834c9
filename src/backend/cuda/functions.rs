//! Loads kernels, and checks launches against their real parameters and limits.

use std::ops::Range;

use cudarc::driver::sys::{self, CUfunction_attribute as Attribute, CUresult};
use smallvec::SmallVec;

use super::names::no_such_kernel;
use super::nvrtc::{c_string, failure};
use super::part::{Part, load_function};
use super::signature::Signature;
use super::{Gpu, params};
use crate::backend::Function;
use crate::backend::stalls::SlowCall;
use crate::base::error::{Error, ErrorKind, Result};
use crate::graph::Geometry;
use crate::kernel::{Kernel, Value};
use crate::nvidia::call::{self, Handle, cu, cu_get, has_code};
use crate::nvidia::newer;

/// Every card that has clusters allows this many blocks in one.
const PORTABLE_CLUSTER: u32 = 8;

/// A kernel of a loaded module.
pub(super) struct Loaded {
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

    /// Blocks.
    pub fn new(gpu: &Gpu, part: &Part, kernel: &Kernel, symbol: &str) -> Result<Self> {
        let (device, name) = (&gpu.info, c_string(kernel.name(), symbol)?);
        let (_current, _slow) = (gpu.context.enter()?, SlowCall::begin());
        // SAFETY: the part is loaded, in the context that has just been entered.
        let raw =
            unsafe { load_function(part.module, &name) }.map_err(|error| match &part.kernels {
                _ if error.is_device_fault() => error,
                names if has_code(&error, CUresult::CUDA_ERROR_NOT_FOUND) && !names.is_empty() => {
                    no_such_kernel(kernel, names.clone())
                }
                _ => failure(kernel.name(), error.to_string()),
            })?;
        let entry = part.outline.kernels.get(symbol).cloned().unwrap_or_default();
        let (supports_pdl, signature) = (entry.supports_pdl, Signature::new(&entry.declaration));
        // SAFETY: the function has just been loaded, and each call writes only the numbers given.
        unsafe {
            let parameters = parameters(raw.0)?;
            if device.compute_capability >= Some((9, 0)) {
                let large = Attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
                cu!(cuFuncSetAttribute(raw.0, large, 1))?;
            }
            let get =
                |attribute| cu_get!(cuFuncGetAttribute(attribute, raw.0)).map(|value| value as u64);
            let all_shared = device.shared_memory_per_block.unwrap_or_default().get();
            let max_shared_bytes =
                all_shared.saturating_sub(get(Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?);
            let dynamic = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            cu!(cuFuncSetAttribute(raw.0, dynamic, max_shared_bytes as i32))?;
            let max_threads = get(Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
            Ok(Self { raw, supports_pdl, parameters, signature, max_threads, max_shared_bytes })
        }
    }

    /// How many blocks of this shape an idle chip holds at once.
    pub fn max_blocks(&self, gpu: &Gpu, geometry: &Geometry) -> Result<u64> {
        let (_current, raw) = (gpu.context.enter()?, self.raw.0);
        let (threads, shared) = (geometry.threads.iter().product::<u32>(), geometry.shared_bytes);
        let cluster = geometry.cluster.iter().product::<u32>();
        // SAFETY: the function is loaded, and each call writes one number.
        unsafe {
            if cluster > 1 {
                let one = Geometry { blocks: geometry.cluster, is_cooperative: false, ..*geometry };
                let mut attributes = params::attributes(&one, 0);
                let launch = params::launch(&one, std::ptr::null_mut(), &mut attributes);
                return match cu_get!(cuOccupancyMaxActiveClusters(raw, &launch)) {
                    Err(error) if has_code(&error, CUresult::CUDA_ERROR_INVALID_CLUSTER_SIZE) => {
                        Ok(0)
                    }
                    clusters => Ok(clusters? as u64 * u64::from(cluster)),
                };
            }
            let each = cu_get!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                raw,
                threads as i32,
                shared as usize
            ))?;
            Ok(each as u64 * gpu.info.processors as u64)
        }
    }

    /// Refuses clusters and cooperative grids that the card cannot hold.
    fn check_room(&self, gpu: &Gpu, geometry: &Geometry) -> Result<()> {
        let cluster = geometry.cluster.iter().product::<u32>();
        let lacks = |what: String, remedy| {
            Err(ErrorKind::Unavailable { what: format!("{} has {what}", gpu.info.name), remedy }
                .into())
        };
        if cluster > 1 && gpu.info.compute_capability < Some((9, 0)) {
            lacks("no clusters".into(), "they need compute capability 9.0")
        } else if cluster > PORTABLE_CLUSTER && self.max_blocks(gpu, geometry)? == 0 {
            lacks(format!("no room for a cluster of {cluster} such blocks"), "use 8 at most")
        } else if !geometry.is_cooperative {
            Ok(())
        } else if !gpu.features.has_cooperative_launch {
            lacks("no cooperative launches".into(), "split the kernel where its grid synchronises")
        } else {
            let blocks = geometry.blocks.into_iter().map(u128::from).product();
            let what = "the number of blocks in a cooperative launch of this kernel";
            ErrorKind::limit(what, blocks, self.max_blocks(gpu, geometry)?).map(drop)
        }
    }

    /// `values` has one for each parameter.
    pub fn check(&self, gpu: &Gpu, geometry: &Geometry, values: &[Value]) -> Result<()> {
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
        self.check_room(gpu, geometry)?;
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

/// The bytes of each parameter, among those of all.
///
/// # Safety
/// The function is loaded.
pub(super) unsafe fn parameters(function: sys::CUfunction) -> Result<Vec<Range<usize>>> {
    let mut all = Vec::new();
    loop {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: the caller vouches for the function, and the call writes two numbers.
        match unsafe {
            newer::code::cuFuncGetParamInfo(function, all.len(), &mut offset, &mut size)
        }? {
            0 => all.push(offset..offset + size),
            // The driver tells how many there are only by refusing the index after the last.
            code if code == CUresult::CUDA_ERROR_INVALID_VALUE as i32 => return Ok(all),
            code => return Err(call::error("cuFuncGetParamInfo", code)),
        }
    }
}
