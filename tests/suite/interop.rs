//! Working beside cudarc.

use cudarc::driver::{CudaContext, CudaFunction, LaunchConfig, PushKernelArg, sys};
use overlane::interop::cudarc_0_19::{self as interop, CudaStreamExt};
use overlane::{Device, ErrorKind, Executor};

use crate::harness::{Outcome, Suite};
use crate::kernels;
use crate::lasting::counter;

pub fn register(suite: &mut Suite) {
    tests!(suite.on_cuda:
        a_cudarc_stream_can_be_awaited,
        cudarc_memory_is_used_in_place_and_given_back,
        idle_covers_work_on_the_raw_handle,
    );
}

const ONE_THREAD: LaunchConfig =
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };

fn slow_increment(
    context: &std::sync::Arc<CudaContext>,
) -> Result<CudaFunction, overlane::BoxError> {
    let (major, minor) = context.compute_capability()?;
    let (symbol, cubin) = overlane::testing::compile(
        &kernels::slow_increment().option(format!("-arch=sm_{major}{minor}")),
    )?;
    Ok(context.load_module(cudarc::nvrtc::Ptx::from_binary(cubin))?.load_function(&symbol)?)
}

async fn a_cudarc_stream_can_be_awaited(_: Executor) -> Outcome {
    let context = CudaContext::new(0)?;
    let kernel = slow_increment(&context)?;
    for stream in [context.new_stream()?, context.default_stream()] {
        let mut x = stream.alloc_zeros::<u32>(1)?;
        // SAFETY: the kernel touches one element.
        unsafe { stream.launch_builder(&kernel).arg(&mut x).arg(&50_000u32).launch(ONE_THREAD) }?;
        let after = stream.record_event(None)?;
        stream.idle().await?;
        assert!(after.is_complete());
    }
    Ok(())
}

async fn cudarc_memory_is_used_in_place_and_given_back(_: Executor) -> Outcome {
    let context = CudaContext::new(0)?;
    let (stream, kernel, gpu) =
        (context.new_stream()?, slow_increment(&context)?, interop::executor(&context)?);
    let refused = interop::adopt(&Executor::open(Device::Cpu)?, "x", stream.clone_htod(&[40u32])?)
        .unwrap_err();
    assert!(matches!(refused.error().kind(), ErrorKind::Foreign { .. }));
    let mut slice = refused.into_inner().unwrap();
    // SAFETY: the kernel touches one element.
    unsafe { stream.launch_builder(&kernel).arg(&mut slice).arg(&200_000u32).launch(ONE_THREAD) }?;

    let buffer = interop::adopt(&gpu, "x", slice)?;
    assert_eq!(buffer.download().await?, [41]);
    let program = counter(&gpu, &buffer, 1000).await?;
    program.run(program.frame().await?).await?;
    let buffer = interop::release(buffer).await.unwrap_err().into_inner().unwrap();
    drop((program.run(program.frame().await?), program));
    assert_eq!(stream.clone_dtoh(&interop::release(buffer).await?)?, [43]);
    assert!(context.is_event_tracking());
    Ok(())
}

async fn idle_covers_work_on_the_raw_handle(gpu: Executor) -> Outcome {
    let context = CudaContext::new(0)?;
    let (theirs, kernel, ours) = (context.new_stream()?, slow_increment(&context)?, gpu.stream()?);
    let mut x = theirs.alloc_zeros::<u32>(1)?;
    // SAFETY: the kernel touches one element, and the handle is used while `ours` lives.
    let after = unsafe {
        theirs.launch_builder(&kernel).arg(&mut x).arg(&300_000u32).launch(ONE_THREAD)?;
        let after = theirs.record_event(None)?;
        sys::cuStreamWaitEvent(ours.raw().unwrap().cast(), after.cu_event(), 0).result()?;
        after
    };
    ours.idle().await?;
    assert!(after.is_complete());
    Ok(())
}
