//! The loops of `examples/cholesky`, in `f64` at n = 32,768, against one call of cuSOLVER.

#[path = "../../examples/cholesky/tiled.rs"]
mod tiled;

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::{CudaSlice, CudaStream, LaunchConfig, PushKernelArg, sys};
use overlane::interop::cudarc_0_19 as interop;
use overlane::ops::linalg::Matrix;
use overlane::{Bindings, Bytes, Graph, PlanOptions};
use serde_json::Value;
use tiled::Tiling;

use crate::rig::{Outcome, Rig, Samples, address, ensure, micros};

const N: usize = 32_768;
const TILING: Tiling = Tiling { n: N, size: 2048 };
const ROUNDS: usize = 3;
const LOWER: i32 = 0;

type Potrf = unsafe extern "C" fn(usize, i32, i32, u64, i32, u64, i32, u64) -> i32;

/// The whole matrix, column-major, with a cuSOLVER handle of its own.
struct Baseline {
    rig: Rig,
    stream: Arc<CudaStream>,
    matrix: u64,
    /// The status, then the workspace.
    work: CudaSlice<f64>,
    handle: usize,
    potrf: Potrf,
}

impl Baseline {
    fn new(rig: &Rig, matrix: &CudaSlice<f64>) -> Outcome<Self> {
        let found = overlane::devices::libraries().into_iter().find(|it| it.name == "cuSOLVER");
        let (stream, matrix, mut handle, mut elements) =
            (matrix.stream().clone(), address(matrix), 0, 0);
        // SAFETY: the types are those of cusolverDn.h, and the library is never unloaded.
        unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(
                found.and_then(|it| it.path).ok_or("no cuSOLVER")?,
            )?));
            let create =
                library.get::<unsafe extern "C" fn(*mut usize) -> i32>("cusolverDnCreate")?;
            let set_stream = library
                .get::<unsafe extern "C" fn(usize, *mut c_void) -> i32>("cusolverDnSetStream")?;
            let size = library
                .get::<unsafe extern "C" fn(usize, i32, i32, u64, i32, *mut i32) -> i32>(
                    "cusolverDnDpotrf_bufferSize",
                )?;
            let codes = [
                create(&mut handle),
                set_stream(handle, stream.cu_stream().cast()),
                size(handle, LOWER, N as i32, matrix, N as i32, &mut elements),
            ];
            ensure(codes == [0; 3], "setting cuSOLVER up")?;
            let work = stream.alloc_zeros(32 + elements as usize)?;
            Ok(Self {
                rig: rig.clone(),
                stream,
                matrix,
                work,
                handle,
                potrf: *library.get("cusolverDnDpotrf")?,
            })
        }
    }

    fn fill(&self) -> Outcome {
        let config = LaunchConfig {
            grid_dim: (N as u32 / 256, N as u32, 1),
            block_dim: (256, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: the kernel writes N × N elements.
        unsafe {
            self.stream
                .launch_builder(&self.rig.function("definite")?)
                .arg(&self.matrix)
                .arg(&(N as u32))
                .launch(config)
        }?;
        Ok(self.stream.synchronize()?)
    }

    fn factor(&self) -> Outcome {
        let (info, elements) = (address(&self.work), self.work.len() as i32 - 32);
        self.rig.context.bind_to_thread()?;
        // SAFETY: the matrix and the workspace have the sizes given.
        ensure(
            unsafe {
                (self.potrf)(
                    self.handle,
                    LOWER,
                    N as i32,
                    self.matrix,
                    N as i32,
                    info + 256,
                    elements,
                    info,
                )
            } == 0,
            "potrf",
        )
    }

    /// Enqueues copies of the tiles of the lower triangle.
    ///
    /// # Safety
    /// `host` stays untouched until the stream has ended.
    unsafe fn copy(&self, host: &mut [f64], is_upload: bool) -> Outcome {
        self.rig.context.bind_to_thread()?;
        for ([i, j], place) in TILING.tiles() {
            let ends = [
                (host[place].as_mut_ptr().addr() as u64, TILING.size),
                (self.matrix + (8 * TILING.size * (j * N + i)) as u64, N),
            ];
            let ([from, to], unified) = (
                if is_upload { ends } else { [ends[1], ends[0]] },
                sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            );
            let copy = sys::CUDA_MEMCPY2D {
                srcXInBytes: 0,
                srcY: 0,
                srcMemoryType: unified,
                srcHost: std::ptr::null(),
                srcDevice: from.0,
                srcArray: std::ptr::null_mut(),
                srcPitch: 8 * from.1,
                dstXInBytes: 0,
                dstY: 0,
                dstMemoryType: unified,
                dstHost: std::ptr::null_mut(),
                dstDevice: to.0,
                dstArray: std::ptr::null_mut(),
                dstPitch: 8 * to.1,
                WidthInBytes: 8 * TILING.size,
                Height: TILING.size,
            };
            // SAFETY: both ends are whole tiles.
            unsafe { sys::cuMemcpy2DAsync_v2(&copy, self.stream.cu_stream()) }.result()?;
        }
        Ok(())
    }
}

fn ensure_alike(ours: &[f64], theirs: &[f64]) -> Outcome {
    ensure(
        ours.len() == theirs.len()
            && ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() < 1e-11)
            && ours.iter().any(|it| (1.0..200.0).contains(it)),
        "the factor",
    )
}

pub async fn device(rig: Rig) -> Outcome<Value> {
    let memory = rig.context.new_stream()?.alloc_zeros::<f64>(N * N)?;
    let (theirs, mut graph) = (Baseline::new(&rig, &memory)?, Graph::new());
    let (matrix, slot) =
        (interop::adopt(&rig.gpu, "matrix", memory)?, graph.slot::<f64>("matrix", N * N));
    tiled::factor(&mut graph, TILING.count(), |i, j| {
        Matrix::column_major(slot, N, N).block(TILING.span(i), TILING.span(j))
    })?;
    let program = rig.gpu.load_with(graph.plan()?, Bindings::new().bind(slot, &matrix)).await?;
    // The last column of each column of tiles, from the diagonal down.
    let sample = async || {
        let columns = (0..TILING.count()).map(|j| TILING.span(j).end - 1);
        let parts = columns.map(|j| matrix.range(j * N + j..(j + 1) * N).download());
        futures::future::try_join_all(parts).await.map(|parts| parts.concat())
    };
    let mut samples = Samples::default();
    for round in 0..ROUNDS + 2 {
        theirs.fill()?;
        let start = Instant::now();
        program.run(program.frame().await?).await?;
        samples.ours.extend((round > 1).then(|| micros(start)));
        let ours = sample().await?;
        theirs.fill()?;
        let start = Instant::now();
        theirs.factor()?;
        theirs.stream.synchronize()?;
        samples.baseline.extend((round > 1).then(|| micros(start)));
        ensure_alike(&ours, &sample().await?)?;
    }
    Ok(samples.report("one cuSOLVER potrf"))
}

async fn from_host(rig: Rig, budget: Option<Bytes>) -> Outcome<Value> {
    let memory = rig.context.new_stream()?.alloc_zeros::<f64>(N * N)?;
    let (theirs, mut graph) = (Baseline::new(&rig, &memory)?, Graph::new());
    let host = graph.host::<f64>("matrix", TILING.elements());
    tiled::factor_from_host(&mut graph, TILING, host.into())?;
    let program = rig
        .gpu
        .load(graph.plan_with(budget.into_iter().fold(PlanOptions::new(), PlanOptions::budget))?)
        .await?;
    let (mut frame, mut samples) = (program.frame().await?, Samples::default());
    // The last row of each tile.
    let sample = |host: &[f64]| {
        Vec::from_iter(host.iter().copied().skip(TILING.size - 1).step_by(TILING.size))
    };
    let restore = |host: &mut [f64]| -> Outcome {
        theirs.fill()?;
        // SAFETY: it waits for the stream.
        unsafe { theirs.copy(host, false) }.and(Ok(theirs.stream.synchronize()?))
    };
    for round in 0..ROUNDS + 2 {
        restore(&mut frame[host])?;
        let start = Instant::now();
        frame = program.run(frame).await?;
        samples.ours.extend((round > 1).then(|| micros(start)));
        let ours = sample(&frame[host]);
        restore(&mut frame[host])?;
        let start = Instant::now();
        // SAFETY: it waits for the stream.
        unsafe {
            theirs
                .copy(&mut frame[host], true)
                .and(theirs.factor())
                .and(theirs.copy(&mut frame[host], false))
        }?;
        theirs.stream.synchronize()?;
        samples.baseline.extend((round > 1).then(|| micros(start)));
        ensure_alike(&ours, &sample(&frame[host]))?;
    }
    let (mut line, memory) =
        (samples.report("upload the lower triangle, potrf, download it"), program.plan().memory());
    line["arena_bytes"] = memory.arena.get().into();
    line["fetched_again_bytes"] = memory.budget.as_ref().map(|it| it.fetched.get()).into();
    line["spilled_bytes"] = memory.budget.as_ref().map(|it| it.spilled.get()).into();
    Ok(line)
}

pub async fn host(rig: Rig) -> Outcome<Value> {
    from_host(rig, None).await
}

pub async fn quarter(rig: Rig) -> Outcome<Value> {
    from_host(rig, Some(Bytes::new((N * (N + 1) / 2 * 8 / 4) as u64))).await
}
