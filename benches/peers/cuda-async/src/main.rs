//! What it costs a tokio task to launch one kernel through cuda-async and await it.

use std::sync::Arc;
use std::time::Instant;

use cuda_async::device_context::with_device;
use cuda_async::device_operation::DeviceOp;
use cuda_async::launch::AsyncKernelLaunchBuilder;
use cuda_async::scheduling_policies::SingleStream;
use cuda_core::{CudaFunction, LaunchConfig};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

const VERSION: &str = "0.5.0";
/// `kernels.cu`, as `benches/peers/build` compiles it.
const PTX: &str = include_str!(env!("KERNELS_PTX"));
const ONE_THREAD: LaunchConfig =
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };

struct Case {
    name: &'static str,
    kernel: Arc<CudaFunction>,
    /// How long the kernel spins, unless it is the empty one.
    micros: Option<u32>,
    runs: usize,
}

/// The user and system time of all threads, in microseconds.
fn cpu_micros() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only `time`.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    time.tv_sec as f64 * 1e6 + time.tv_nsec as f64 / 1e3
}

fn quantile(times: &mut [f64], share: f64) -> f64 {
    times.sort_by(f64::total_cmp);
    times[((times.len() - 1) as f64 * share).round() as usize]
}

impl Case {
    /// From the launch until the task knows of its end, in microseconds.
    async fn run(&self, stream: Option<&SingleStream>) -> Outcome<f64> {
        let start = Instant::now();
        let launch = {
            let mut builder = AsyncKernelLaunchBuilder::new(self.kernel.clone());
            if let Some(micros) = self.micros {
                builder.push_scalar_arg(micros);
            }
            // SAFETY: the kernel touches no memory, and has been given its arguments.
            unsafe { builder.finalize_unchecked(ONE_THREAD) }
        };
        match stream {
            Some(stream) => launch.schedule(stream)?.await?,
            None => launch.await?,
        }
        let took = start.elapsed().as_secs_f64() * 1e6;
        if took < f64::from(self.micros.unwrap_or(0)) {
            return Err(format!("{}: the wait ended before the kernel", self.name).into());
        }
        Ok(took)
    }

    async fn measure(&self, stream: Option<&SingleStream>, how: &str) -> Outcome {
        for _ in 0..self.runs.div_ceil(10) {
            self.run(stream).await?;
        }
        let (mut times, before) = (Vec::with_capacity(self.runs), cpu_micros());
        for _ in 0..self.runs {
            times.push(self.run(stream).await?);
        }
        let cpu_us = (cpu_micros() - before) / self.runs as f64;
        let (name, [us, p99_us]) = (self.name, [0.5, 0.99].map(|it| quantile(&mut times, it)));
        println!(
            r#"{{"case":"{name}","peer":"cuda-async","version":"{VERSION}","how":"{how}","us":{us:.2},"p99_us":{p99_us:.2},"cpu_us":{cpu_us:.2}}}"#
        );
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Outcome {
    let context = with_device(0, Arc::clone)?;
    let (module, stream) = (context.load_module_from_ptx_src(PTX)?, SingleStream::new(&context)?);
    let [empty, spin] = ["empty", "spin"].map(|name| module.load_function(name).map(Arc::new));
    let (empty, spin) = (empty?, spin?);
    let cases = [
        Case { name: "await/empty", kernel: empty, micros: None, runs: 5000 },
        Case { name: "await/200us", kernel: spin.clone(), micros: Some(200), runs: 1000 },
        Case { name: "await/200ms", kernel: spin, micros: Some(200_000), runs: 3 },
    ];
    let waits = std::env::args().nth(1).unwrap_or_else(|| "default wait".into());
    tokio::spawn(async move {
        for case in cases {
            case.measure(None, &format!("{waits}, stream pool")).await?;
            case.measure(Some(&stream), &format!("{waits}, one stream")).await?;
        }
        Ok(())
    })
    .await?
}
