//! Code that people bring with them: a cubin of many kernels, and work that is issued through cudarc.

use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::{CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg};
use overlane::interop::cudarc_0_19 as interop;
use overlane::{Bindings, Graph, Grid, Module, Op};
use serde_json::Value;

use crate::nvrtc::compile;
use crate::pipeline::{FACTOR, churned};
use crate::rig::{ONE_THREAD, Outcome, Rig, Samples, ensure, micros, quantile};

/// Each side gets every kernel ready to launch, from bytes that it has not loaded. Ours also builds, plans
/// and loads a graph of them.
pub async fn module(rig: Rig) -> Outcome<Value> {
    let names = Vec::from_iter((0..100).map(|nth| format!("add_{nth}")));
    let kernel = |(nth, name)| {
        format!("extern \"C\" __global__ void {name}(unsigned* x) {{ *x += {nth}; }}\n")
    };
    let cubin = compile(&rig.context, &String::from_iter(names.iter().enumerate().map(kernel)))?;
    let (stream, ours) = (rig.context.new_stream()?, rig.gpu.zeros::<u32>("sum", 1).await?);
    let (mut theirs, mut samples) = (stream.alloc_zeros::<u32>(1)?, Samples::default());
    let mut planning = Vec::new();
    for _ in 0..21 {
        let (start, module, mut graph) =
            (Instant::now(), Module::cubin(cubin.clone()), Graph::new());
        let sum = graph.slot::<u32>("sum", 1);
        for name in &names {
            // SAFETY: it touches one element.
            unsafe { graph.launch(&module.kernel(name), Grid::new(1, 1), [sum.update()]) }?;
        }
        let plan = graph.plan()?;
        planning.push(micros(start));
        let program = rig.gpu.load_with(plan, Bindings::new().bind(sum, &ours)).await?;
        samples.ours.push(micros(start));
        program.run(program.frame().await?).await?;
        drop((program, graph, module));
        rig.gpu.trim().await?;

        let start = Instant::now();
        let module = rig.context.load_module(cudarc::nvrtc::Ptx::from_binary(cubin.clone()))?;
        let functions =
            names.iter().map(|name| module.load_function(name)).collect::<Result<Vec<_>, _>>()?;
        samples.baseline.push(micros(start));
        for function in &functions {
            // SAFETY: it touches one element.
            unsafe { stream.launch_builder(function).arg(&mut theirs).launch(ONE_THREAD) }?;
        }
        stream.synchronize()?;
    }
    ensure(
        ours.download().await? == [21 * 4950] && stream.clone_dtoh(&theirs)? == [21 * 4950],
        "the sums",
    )?;
    let mut line = samples.report("cudarc's `load_module`, and `load_function` for each");
    line["build_plan_us"] = quantile(&planning, 0.5).into();
    Ok(line)
}

const LEN: u32 = 4096;
const LAUNCHES: u32 = 200;

/// Each launch writes a new temporary, as a tensor library's would.
fn chain(
    stream: &Arc<CudaStream>,
    churn: &CudaFunction,
    x: &CudaSlice<u32>,
) -> Outcome<CudaSlice<u32>> {
    let step = |from: &CudaSlice<u32>| -> Outcome<_> {
        let config = LaunchConfig {
            grid_dim: (LEN / 256, 1, 1),
            block_dim: (256, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: the kernel reads and writes `LEN` elements.
        unsafe {
            let mut to = stream.alloc::<u32>(LEN as usize)?;
            stream
                .launch_builder(churn)
                .arg(&mut to)
                .arg(from)
                .arg(&LEN)
                .arg(&1u32)
                .arg(&FACTOR)
                .launch(config)?;
            Ok(to)
        }
    };
    (1..LAUNCHES).try_fold(step(x)?, |last, _| step(&last))
}

pub async fn replay(rig: Rig) -> Outcome<Value> {
    let (churn, own, stream) =
        (rig.function("churn")?, rig.context.new_stream()?, rig.context.new_stream()?);
    let function = churn.clone();
    let call = interop::call(&own.clone(), 1 << 20, move |views| -> Outcome {
        // SAFETY: the view has no other use, and each kernel gets the starts of temporaries.
        Ok(unsafe { views.deliver(1, &chain(&own, &function, &*views.slice(0)?)?) }?)
    })?;
    let mut graph = Graph::new();
    let (x, y) = (graph.slot::<u32>("x", LEN as usize), graph.slot::<u32>("y", LEN as usize));
    // SAFETY: the closure reads `x` and writes `y`.
    graph.add(unsafe { Op::raw(call, [x.read(), y.write()]) })?;
    let (input, output) = (
        rig.gpu.upload("x", vec![3; LEN as usize]).await?,
        rig.gpu.zeros("y", LEN as usize).await?,
    );
    let program =
        rig.gpu.load_with(graph.plan()?, Bindings::new().bind(x, &input).bind(y, &output)).await?;

    // Left at 0, the pool would give its memory back at each synchronise.
    keep_pool_memory(&rig)?;
    let their_input = stream.clone_htod(&[3; LEN as usize])?;
    let (mut frame, mut theirs) = (program.frame().await?, None);
    let samples = interleave!(10, 30, frame = program.run(frame).await?, {
        theirs = Some(chain(&stream, &churn, &their_input)?);
        stream.synchronize()?;
    });
    let expected = vec![(0..LAUNCHES).fold(3, |value, _| churned(value, 1)); LEN as usize];
    let theirs = theirs.map(|it| stream.clone_dtoh(&it)).transpose()?;
    ensure(output.download().await? == expected && theirs == Some(expected), "the last temporary")?;
    Ok(samples.report("the same code on its own stream"))
}

fn keep_pool_memory(rig: &Rig) -> Outcome {
    use cudarc::driver::sys::{self, CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD};
    let (mut pool, mut bytes) = (std::ptr::null_mut(), 64u64 << 20);
    // SAFETY: the device is valid, and the attribute is a `u64`.
    unsafe {
        sys::cuDeviceGetMemPool(&mut pool, rig.context.cu_device()).result()?;
        Ok(sys::cuMemPoolSetAttribute(
            pool,
            CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
            (&raw mut bytes).cast(),
        )
        .result()?)
    }
}
