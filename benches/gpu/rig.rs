//! What every case shares: the device for both sides, timing, and the report.

use std::ffi::CString;
use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::{
    CudaContext, CudaFunction, CudaModule, CudaSlice, DevicePtr, LaunchConfig, result, sys,
};
use overlane::{Bindings, BoxError, Device, DeviceBuffer, Executor, Graph, Kernel, Program, Slot};

use crate::nvrtc::compile;

pub type Outcome<T = ()> = Result<T, BoxError>;

const SOURCE: &str = include_str!("kernels.cu");

pub const ONE_THREAD: LaunchConfig =
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };

#[derive(Clone)]
pub struct Rig {
    pub gpu: Executor,
    /// For the baselines, with cudarc's event tracking off.
    pub context: Arc<CudaContext>,
    module: Arc<CudaModule>,
    /// The same code as a `CUmodule`, which cudarc does not give out.
    raw_module: usize,
}

impl Rig {
    pub fn new() -> Outcome<Self> {
        let (gpu, context) = (Executor::open(Device::Cuda(0))?, CudaContext::new(0)?);
        // SAFETY: each baseline orders its own streams.
        unsafe { context.disable_event_tracking() };
        let cubin = compile(&context, SOURCE)?;
        let raw_module = load(&context, &cubin)?;
        let module = context.load_module(cudarc::nvrtc::Ptx::from_binary(cubin))?;
        Ok(Self { gpu, context, module, raw_module })
    }

    pub fn raw_function(&self, name: &str) -> Outcome<RawFunction> {
        RawFunction::find(self.raw_module, name)
    }

    /// An `extern "C"` kernel of another source.
    pub fn load_raw(&self, name: &str, source: String) -> Outcome<RawFunction> {
        RawFunction::find(load(&self.context, &compile(&self.context, &source)?)?, name)
    }

    /// Loads a graph with the default options, and its one slot bound to a buffer that holds `data`.
    pub async fn load_on(
        &self,
        graph: &Graph,
        slot: Slot<u32>,
        data: Vec<u32>,
    ) -> Outcome<(Program, DeviceBuffer<u32>)> {
        let buffer = self.gpu.upload("state", data).await?;
        Ok((self.gpu.load_with(graph.plan()?, Bindings::new().bind(slot, &buffer)).await?, buffer))
    }

    pub fn function(&self, name: &str) -> Outcome<CudaFunction> {
        Ok(self.module.load_function(name)?)
    }
}

/// A `CUfunction` of a module that is never unloaded.
#[derive(Clone, Copy)]
pub struct RawFunction(usize);

impl RawFunction {
    pub fn find(module: usize, name: &str) -> Outcome<Self> {
        let module = std::ptr::with_exposed_provenance_mut(module);
        // SAFETY: the module is never unloaded.
        Ok(Self(
            unsafe { result::module::get_function(module, CString::new(name)?) }?
                .expose_provenance(),
        ))
    }

    pub fn get(self) -> sys::CUfunction {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

pub fn load(context: &CudaContext, cubin: &[u8]) -> Outcome<usize> {
    context.bind_to_thread()?;
    // SAFETY: the image is a whole cubin.
    Ok(unsafe { result::module::load_data(cubin.as_ptr().cast()) }?.expose_provenance())
}

pub fn address<T>(slice: &CudaSlice<T>) -> u64 {
    slice.device_ptr(slice.stream()).0
}

pub fn kernel(name: &str) -> Kernel {
    Kernel::cuda(name, SOURCE)
}

/// Times of both sides, in microseconds.
#[derive(Default)]
pub struct Samples {
    pub ours: Vec<f64>,
    pub baseline: Vec<f64>,
}

/// Times `$ours` and `$baseline` in turn, `$burst` times each in each of `$rounds` rounds, after one
/// round that is not counted. A macro, so that both can borrow the same state and await.
macro_rules! interleave {
    ($rounds:expr, $burst:expr, $ours:expr, $baseline:expr) => {{
        let mut samples = $crate::rig::Samples::default();
        for round in 0..=$rounds {
            for _ in 0..$burst {
                let start = std::time::Instant::now();
                $ours;
                samples.ours.extend((round > 0).then(|| $crate::rig::micros(start)));
            }
            for _ in 0..$burst {
                let start = std::time::Instant::now();
                $baseline;
                samples.baseline.extend((round > 0).then(|| $crate::rig::micros(start)));
            }
        }
        samples
    }};
}

pub fn micros(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e6
}

pub fn quantile(times: &[f64], share: f64) -> f64 {
    let mut sorted = times.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[((sorted.len() - 1) as f64 * share).round() as usize] * 100.0).round() / 100.0
}

impl Samples {
    pub fn report(&self, baseline: &str) -> serde_json::Value {
        let (ours_us, baseline_us) = (quantile(&self.ours, 0.5), quantile(&self.baseline, 0.5));
        serde_json::json!({
            "ours_us": ours_us,
            "baseline": baseline,
            "baseline_us": baseline_us,
            "speed_up": (baseline_us / ours_us * 1000.0).round() / 1000.0,
            "ours_p99_us": quantile(&self.ours, 0.99),
            "baseline_p99_us": quantile(&self.baseline, 0.99),
        })
    }
}

pub fn ensure(is_right: bool, what: &str) -> Outcome {
    if is_right { Ok(()) } else { Err(format!("wrong result: {what}").into()) }
}
