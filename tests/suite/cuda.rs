//! What only the real device shows.

use std::ffi::CString;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use cudarc::driver::{CudaContext, result, sys};
use overlane::{
    Device, ErrorKind, Executor, Graph, Grid, Kernel, Op, RawCall, RawLane, devices, ops,
};

use crate::harness::{Outcome, Suite, load};
use crate::kernels;
use crate::lasting::counter;
use crate::streams::increment;

pub fn register(suite: &mut Suite) {
    tests!(suite.on_cuda:
        kernels_come_as_source_ptx_or_cubin,
        launches_are_checked_against_the_real_kernel,
        shared_memory_goes_past_48_kib,
        clusters_hold_on_streams_and_in_replay,
        devices_describe_themselves,
        a_copy_of_more_than_4_gib_replays,
        captured_kernels_replay_inside_and_outside_loops,
    );
    tests!(suite.everywhere: a_raw_call_is_called_every_run_unless_it_is_capturable);
    tests!(suite.on_cuda: a_raw_call_has_its_workspace);
    tests!(suite.alone_on_cuda:
        loading_survives_a_thread_that_synchronises_the_device,
        dropping_a_buffer_does_not_wait_for_a_long_kernel,
    );
}

const SEVEN: &str = "
.version 7.0
.target sm_52
.address_size 64
.visible .entry seven(.param .u64 out) { .reg .b64 %at; ld.param.u64 %at, [out]; st.global.u32 [%at], 7; ret; }";

/// Launches `kernel` on one output element, on streams and replayed.
async fn result_of(gpu: &Executor, kernel: Kernel) -> overlane::Result<u32> {
    let mut graph = Graph::new();
    let out = graph.output::<u32>("out", 1);
    // SAFETY: each kernel given writes one element.
    unsafe { graph.launch(&kernel, Grid::new(1, 1), [out.write()]) }?;
    let program = load(gpu, &graph, 1).await?;
    let frame = program.run(program.frame().await?).await?;
    Ok(program.run(frame).await?[out][0])
}

async fn kernels_come_as_source_ptx_or_cubin(gpu: Executor) -> Outcome {
    let source =
        "#include \"n.h\"\ntemplate <int K> __global__ void k(unsigned* out) { *out = K * N + D; }";
    let kernel = Kernel::cuda("k<3>", source).header("n.h", "#define N 10").option("-DD=4");
    assert_eq!(result_of(&gpu, kernel.clone()).await?, 34);
    assert_eq!(result_of(&gpu, Kernel::ptx("seven", SEVEN)).await?, 7);

    let (major, minor) = gpu.device().compute_capability.unwrap();
    let (symbol, cubin) =
        overlane::testing::compile(&kernel.option(format!("-arch=sm_{major}{minor}")))?;
    assert_eq!(result_of(&gpu, Kernel::cubin(&symbol, cubin.clone())).await?, 34);
    for len in [0, 3, 70, cubin.len() / 2, cubin.len() - 1] {
        assert_error!(
            result_of(&gpu, Kernel::cubin(&symbol, cubin[..len].to_vec())).await,
            ErrorKind::Compile { .. },
            "whole"
        );
    }
    assert_error!(
        result_of(&gpu, Kernel::ptx("eight", SEVEN)).await,
        ErrorKind::Compile { .. },
        "`eight`"
    );
    assert_error!(
        result_of(&gpu, Kernel::ptx("seven", SEVEN.replace("ret", "oops"))).await,
        ErrorKind::Compile { .. },
        "oops"
    );
    Ok(())
}

async fn launches_are_checked_against_the_real_kernel(gpu: Executor) -> Outcome {
    let (kernel, one) = (kernels::named("reverse"), Grid::new(1, 1));
    let attempt = async |grid, rest: Vec<overlane::args::Arg>| {
        let mut graph = Graph::new();
        let args: Vec<_> =
            [graph.input::<u32>("x", 1).update().into()].into_iter().chain(rest).collect();
        // SAFETY: nothing runs.
        unsafe { graph.launch(&kernel, grid, args) }?;
        load(&gpu, &graph, 1).await
    };
    assert_error!(
        attempt(one, vec![]).await,
        ErrorKind::Arguments { .. },
        "`reverse`",
        "takes 2",
        "given 1"
    );
    assert_error!(
        attempt(one, vec![1u64.into()]).await,
        ErrorKind::Arguments { .. },
        "argument 2",
        "4 bytes"
    );
    assert_error!(attempt(one, vec![(1usize << 31).into()]).await, ErrorKind::Arguments { .. });
    assert_error!(
        attempt(one.shared_memory(1 << 20), vec![1u32.into()]).await,
        ErrorKind::Limit { .. },
        "1048576"
    );

    let (stream, x) = (gpu.stream()?, gpu.zeros::<u32>("x", 1).await?);
    // SAFETY: nothing runs.
    let launched = unsafe { stream.launch(&kernel, one, [x.update()]) };
    assert_error!(launched, ErrorKind::Arguments { .. });
    Ok(())
}

async fn shared_memory_goes_past_48_kib(gpu: Executor) -> Outcome {
    let (mut graph, n) = (Graph::new(), 16_000usize);
    let (x, y) = (graph.input::<u32>("x", n), graph.output("y", n));
    // SAFETY: the kernel touches `n` elements, and has shared memory for them.
    unsafe {
        graph.launch(
            &kernels::named("reverse"),
            Grid::new(1, 256).shared_memory(4 * n),
            (x.update(), n),
        )
    }?;
    graph.copy(x, y)?;
    let program = load(&gpu, &graph, 1).await?;
    for _ in 0..2 {
        let mut frame = program.frame().await?;
        frame[x].iter_mut().zip(0..).for_each(|(x, value)| *x = value);
        assert!(program.run(frame).await?[y].iter().copied().eq((0..n as u32).rev()));
    }
    Ok(())
}

async fn clusters_hold_on_streams_and_in_replay(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let n = graph.length("n", 12);
    let out = graph.output::<u32>("out", n);
    // SAFETY: the kernel writes `n` elements.
    unsafe {
        graph.launch(&kernels::named("cluster_rank"), Grid::new(n, 1).cluster(4), (out.write(), n))
    }?;
    if gpu.device().compute_capability < Some((9, 0)) {
        assert_error!(load(&gpu, &graph, 1).await, ErrorKind::Unavailable { .. });
        return Ok(());
    }
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    for len in [12, 0, 5, 12] {
        frame.set_len(n, len)?;
        frame = program.run(frame).await?;
        assert!(
            frame[out].iter().copied().eq((0..len as u32).map(|block| 400 + block % 4)),
            "{:?}",
            &frame[out]
        );
    }
    assert_eq!(gpu.stats().replayed, 3);
    Ok(())
}

async fn devices_describe_themselves(gpu: Executor) -> Outcome {
    let (all, Device::Cuda(index)) = (devices::list()?, gpu.device().id) else {
        panic!("not a GPU")
    };
    assert_eq!((all.len(), &all[index]), (devices::count()?, gpu.device()));
    assert!(
        [gpu.free_memory()?, devices::free_memory(index)?]
            .iter()
            .all(|free| free.get() > 0 && *free < all[index].total_memory)
    );
    assert_eq!(devices::current()?, Some(index));
    assert_eq!(std::thread::spawn(devices::current).join().unwrap()?, None);
    assert_error!(Executor::open(Device::Cuda(all.len())), ErrorKind::Unavailable { .. });
    Ok(())
}

async fn a_copy_of_more_than_4_gib_replays(gpu: Executor) -> Outcome {
    let (mut graph, n) = (Graph::new(), (1 << 32) + 5);
    let (k, total) = (graph.scalar::<u8>("k", ..), graph.output::<u8>("total", 1));
    let (x, y) = (graph.buffer::<u8>("x", n), graph.buffer::<u8>("y", n));
    for op in [ops::fill(x, 1), ops::shift(x, k), Op::copy(x, y), ops::sum(y, total)] {
        graph.add(op)?;
    }
    let program = load(&gpu, &graph, 1).await?;
    for value in 1..3 {
        let mut frame = program.frame().await?;
        frame.set(k, value)?;
        assert_eq!(program.run(frame).await?[total], [5 * (value + 1)]);
    }
    Ok(())
}

/// Sets its view to its number, and counts its calls.
fn raw_fill(calls: Arc<AtomicUsize>) -> RawCall {
    let enqueue = move |lane: &RawLane| -> Outcome {
        calls.fetch_add(1, SeqCst);
        // SAFETY: the view has four elements.
        Ok(unsafe {
            sys::cuMemsetD32Async(lane.address(0)?, lane.value(1)?, 4, lane.stream().cast())
        }
        .result()?)
    };
    RawCall::new(enqueue).twin(|out: &mut [u32], value: u32| out.fill(value))
}

async fn a_raw_call_is_called_every_run_unless_it_is_capturable(gpu: Executor) -> Outcome {
    // Captured, it is called for the first run, for the capture, and for the run with another value.
    for (is_capturable, expected_calls) in [(false, 6), (true, 3)] {
        let (mut graph, calls) = (Graph::new(), Arc::new(AtomicUsize::new(0)));
        let (out, k, call) =
            (graph.output::<u32>("out", 4), graph.scalar::<u32>("k", ..), raw_fill(calls.clone()));
        let call = if is_capturable { call.capturable() } else { call };
        // SAFETY: it writes its view, on its stream.
        graph.add(unsafe { Op::raw(call, (out.write(), k)) })?;
        graph.add(ops::shift(out, 1))?;
        let program = load(&gpu, &graph, 1).await?;
        let mut frame = program.frame().await?;
        for value in [5, 5, 5, 9, 5, 5] {
            frame.set(k, value)?;
            frame = program.run(frame).await?;
            assert_eq!(frame[out], [value + 1; 4]);
        }
        assert_eq!(calls.load(SeqCst), if gpu.device().is_gpu() { expected_calls } else { 0 });
    }
    Ok(())
}

async fn loading_survives_a_thread_that_synchronises_the_device(gpu: Executor) -> Outcome {
    let (context, is_done) = (CudaContext::new(0)?, Arc::new(AtomicBool::new(false)));
    let (event, stop) = (context.new_event(None)?, is_done.clone());
    let pest = std::thread::spawn(move || {
        while !stop.load(SeqCst) {
            _ = (context.synchronize(), event.is_complete());
        }
    });
    for turn in 0..200u32 {
        let mut graph = Graph::new();
        let out = graph.output::<u32>("out", 4);
        // SAFETY: it writes its view, on its stream.
        let fill = unsafe { Op::raw(raw_fill(Arc::default()).capturable(), (out.write(), turn)) };
        graph.add(fill)?;
        graph.add(ops::scale(out, 2))?;
        let program = load(&gpu, &graph, 1).await?;
        for _ in 0..3 {
            assert_eq!(program.run(program.frame().await?).await?[out], [2 * turn; 4]);
        }
    }
    is_done.store(true, SeqCst);
    pest.join().unwrap();
    Ok(())
}

async fn dropping_a_buffer_does_not_wait_for_a_long_kernel(gpu: Executor) -> Outcome {
    let (x, y) = (gpu.zeros::<u32>("x", 1).await?, gpu.zeros::<u32>("y", 1).await?);
    let (program, doomed) =
        (counter(&gpu, &x, 3_000_000).await?, gpu.zeros::<u8>("doomed", 1 << 28).await?);
    let (long, stream) = (program.run(program.frame().await?), gpu.stream()?);
    drop(doomed);
    increment(&stream, &y, 0)?;
    assert_eq!(stream.download(&y).await?, [1]);
    assert!(!long.is_finished());
    Ok(long.await.map(drop)?)
}

async fn a_raw_call_has_its_workspace(gpu: Executor) -> Outcome {
    let through_workspace = |lane: &RawLane| -> Outcome {
        let (workspace, stream) = (lane.workspace().ok_or("no workspace")?, lane.stream().cast());
        // SAFETY: the workspace has 1,024 elements, and the view four.
        unsafe {
            sys::cuMemsetD32Async(workspace, 9, 1024, stream).result()?;
            Ok(sys::cuMemcpyAsync(lane.address(0)?, workspace + 4080, 16, stream).result()?)
        }
    };
    let mut graph = Graph::new();
    let (kept, out) = (graph.output::<u32>("kept", 1024), graph.output::<u32>("out", 4));
    graph.add(ops::fill(kept, 1))?;
    let call = RawCall::new(through_workspace).workspace(4096).capturable();
    // SAFETY: it writes its view and its workspace, on its stream.
    graph.add(unsafe { Op::raw(call, [out.write()]) })?;
    graph.add(ops::sum(out, kept.first(1)))?;
    let program = load(&gpu, &graph, 1).await?;
    for _ in 0..3 {
        let frame = program.run(program.frame().await?).await?;
        assert_eq!((&frame[out], frame[kept].iter().sum::<u32>()), (&[9; 4][..], 36 + 1023));
    }
    Ok(())
}

async fn captured_kernels_replay_inside_and_outside_loops(gpu: Executor) -> Outcome {
    let context = CudaContext::new(0)?;
    let (symbol, cubin) = overlane::testing::compile(&kernels::named("slow_increment"))?;
    let image = cubin.as_ptr().cast();
    // SAFETY: the image is whole, and the module is never unloaded.
    let function = unsafe {
        result::module::get_function(result::module::load_data(image)?, CString::new(symbol)?)
    }?;
    let function = function.expose_provenance();
    let increment = move |lane: &RawLane| -> Outcome {
        context.bind_to_thread()?;
        let (mut x, mut micros) = (lane.address(0)?, 0u32);
        let mut args = [(&raw mut x).cast(), (&raw mut micros).cast()];
        let function = std::ptr::with_exposed_provenance_mut(function);
        // SAFETY: the kernel touches one element.
        Ok(unsafe {
            result::launch_kernel(
                function,
                (1, 1, 1),
                (1, 1, 1),
                0,
                lane.stream().cast(),
                &mut args,
            )
        }?)
    };
    let mut graph = Graph::new();
    let x = graph.output::<u32>("x", 1);
    // SAFETY: it updates its view, on its stream.
    let op = unsafe { Op::raw(RawCall::new(increment).capturable(), [x.update()]) };
    for op in [ops::fill(x, 0), op.clone(), ops::scale(x, 100)] {
        graph.add(op)?;
    }
    for (runs, expected) in [(2, 100), (3, 110)] {
        let (program, replayed) = (load(&gpu, &graph, 1).await?, gpu.stats().replayed);
        for _ in 0..3 {
            assert_eq!(program.run(program.frame().await?).await?[x], [expected]);
        }
        assert_eq!(gpu.stats().replayed - replayed, runs);
        graph.repeat("ten", 10, |body| body.add(op.clone()))?;
    }
    Ok(())
}
