//! Library handles, closures that use them, and their place in recordings.

use std::ffi::c_void;

use overlane::ops::linalg::{self, Matrix};
use overlane::{
    ErrorKind, Executor, Graph, HandleState, Library, Op, RawCall, RawLane, TensorShape, devices,
    ops,
};

use crate::harness::{Outcome, Suite, is_child, load, rerun};

const MISSING_TEST: &str = "libraries::a_missing_library_is_an_error_at_load";

pub fn register(suite: &mut Suite) {
    tests!(suite.on_cuda:
        a_handle_is_made_destroyed_or_borrowed,
        a_closure_gets_the_lanes_handle_and_a_tensors_descriptor,
        factorisations_side_by_side_replay,
    );
    tests!(suite.without_gpu: the_cpu_has_no_handles);
    tests!(suite.everywhere: a_recording_is_kept_for_each_length_that_comes_back);
    suite.add(MISSING_TEST, suite.has_gpu, a_missing_library_is_an_error_at_load);
    suite.add("libraries::the_process_ends_cleanly_just_after_using_one", suite.has_gpu, || {
        // With its log on, cuSOLVER crashes on a call that comes after its own end.
        rerun("linalg::triangular_ops_and_factorisations_agree::cuda", |child| {
            child.env("CUSOLVERDN_LOG_LEVEL", "5")
        });
        Ok(())
    });
}

/// # Safety
/// `F` is the function's type.
unsafe fn function<F: Copy>(library: Library, name: &str) -> F {
    let found = devices::libraries().into_iter().find(|it| it.name == library.to_string());
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    unsafe {
        *Box::leak(Box::new(libloading::Library::new(found.unwrap().path.unwrap()).unwrap()))
            .get::<F>(name)
            .unwrap()
    }
}

/// Doubles the four `f32` of its first argument.
fn doubling() -> RawCall {
    type Scale = unsafe extern "C" fn(*mut c_void, i32, *const f32, u64, i32) -> i32;
    // SAFETY: that is its type.
    let scale = unsafe { function::<Scale>(Library::Blas, "cublasSscal_v2") };
    let call = move |lane: &RawLane| -> Outcome {
        // SAFETY: the view has four elements.
        assert_eq!(unsafe { scale(lane.handle(Library::Blas)?, 4, &2.0, lane.address(0)?, 1) }, 0);
        Ok(())
    };
    RawCall::new(call).uses(Library::Blas)
}

async fn a_handle_is_made_destroyed_or_borrowed(gpu: Executor) -> Outcome {
    let (x, stream) = (gpu.upload("x", vec![1f32; 4]).await?, gpu.stream()?);
    for library in [Library::Blas, Library::Solver, Library::Dnn] {
        assert_eq!(stream.handle_state(library), HandleState::Absent);
        stream.create_handle(library).await?;
        assert_eq!(stream.handle_state(library), HandleState::Owned);
        stream.destroy_handle(library).await?;
        assert_eq!(stream.handle_state(library), HandleState::Absent);
    }
    // SAFETY: it updates its view, on its stream.
    let double = || unsafe { stream.call(doubling(), [x.update()]) };
    double()?;
    stream.idle().await?;
    assert_eq!(stream.handle_state(Library::Blas), HandleState::Owned);

    let mut mine = std::ptr::null_mut();
    cudarc::driver::CudaContext::new(0)?.bind_to_thread()?;
    // SAFETY: those are the functions' types, and the handle is not used elsewhere until the end.
    unsafe {
        assert_eq!(
            function::<unsafe extern "C" fn(*mut *mut c_void) -> i32>(
                Library::Blas,
                "cublasCreate_v2"
            )(&mut mine),
            0
        );
        stream.borrow_handle(Library::Blas, mine).await?;
        assert_eq!(stream.handle_state(Library::Blas), HandleState::Borrowed);
        double()?;
        let raw = stream.raw();
        drop(stream);
        gpu.idle().await?;
        let leases = (0..8).map(|_| gpu.stream()).collect::<Result<Vec<_>, _>>()?;
        assert!(leases.iter().any(|it| it.raw() == raw));
        assert!(leases.iter().all(|it| it.handle_state(Library::Blas) == HandleState::Absent));
        assert_eq!(
            function::<unsafe extern "C" fn(*mut c_void) -> i32>(Library::Blas, "cublasDestroy_v2")(
                mine
            ),
            0
        );
    }
    assert_eq!(x.download().await?, [4.0; 4]);
    Ok(())
}

async fn the_cpu_has_no_handles(gpu: Executor) -> Outcome {
    let (x, stream) = (gpu.zeros::<u8>("x", 1).await?, gpu.stream()?);
    assert_error!(stream.create_handle(Library::Blas).await, ErrorKind::Unavailable { .. });
    assert_eq!(stream.handle_state(Library::Blas), HandleState::Absent);
    let call = || RawCall::new(|_| ()).twin(|x: &mut [u8]| x[0] = 7);
    // SAFETY: they enqueue nothing.
    unsafe {
        assert_error!(
            stream.call(call().workspace(1), [x.write()]),
            ErrorKind::Invalid { .. },
            "workspace"
        );
        stream.call(call(), [x.write()])?;
    }
    assert_eq!(x.download().await?, [7]);
    Ok(())
}

async fn a_closure_gets_the_lanes_handle_and_a_tensors_descriptor(gpu: Executor) -> Outcome {
    type Scale = unsafe extern "C" fn(*mut c_void, *mut c_void, u64, *const f32) -> i32;
    let descriptor = gpu.tensor::<f32>("t", TensorShape::batch(2, 2)).await?.descriptor()?;
    // SAFETY: that is its type.
    let scale = unsafe { function::<Scale>(Library::Dnn, "cudnnScaleTensor") };
    let tripling = RawCall::new(move |lane| -> Outcome {
        // SAFETY: the view has the descriptor's four elements.
        let code =
            unsafe { scale(lane.handle(Library::Dnn)?, descriptor.raw(), lane.address(0)?, &3.0) };
        assert_eq!(code, 0);
        Ok(())
    });
    let mut graph = Graph::new();
    let x = graph.output::<f32>("x", 4);
    graph.add(ops::fill(x, 1.0))?;
    for call in [doubling(), tripling.uses(Library::Dnn)] {
        // SAFETY: it updates its view, on its stream.
        graph.add(unsafe { Op::raw(call.capturable(), [x.update()]) })?;
    }
    let program = load(&gpu, &graph, 1).await?;
    for _ in 0..3 {
        assert_eq!(program.run(program.frame().await?).await?[x], [6.0; 4]);
    }
    assert_eq!(gpu.stats().replayed, 2);
    Ok(())
}

/// Their captures share one handle, and must share no memory through it.
async fn factorisations_side_by_side_replay(gpu: Executor) -> Outcome {
    const N: usize = 1100;
    let mut graph = Graph::new();
    let hosts = [(); 6].map(|()| graph.host::<f64>("host", N * N));
    for (nth, host) in hosts.into_iter().enumerate() {
        let a = graph.buffer::<f64>("a", N * N);
        graph.copy(host, a)?;
        graph.add(linalg::potrf(if nth % 2 == 0 {
            Matrix::column_major(a, N, N)
        } else {
            Matrix::row_major(a, N, N)
        }))?;
        graph.copy(a, host)?;
    }
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    for _ in 0..4 {
        // The factor of min(i, j) + 1 is all ones.
        for (scale, host) in (1..).zip(hosts) {
            frame[host]
                .iter_mut()
                .enumerate()
                .for_each(|(at, it)| *it = (scale * scale * ((at / N).min(at % N) + 1)) as f64);
        }
        frame = program.run(frame).await?;
        for (scale, host) in (1..).zip(hosts) {
            assert!(
                frame[host].iter().step_by(N + 1).all(|it| (it - f64::from(scale)).abs() < 1e-9)
            );
        }
    }
    assert_eq!(gpu.stats().replayed, 3);
    Ok(())
}

async fn a_recording_is_kept_for_each_length_that_comes_back(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let rows = graph.length("rows", 100);
    let (x, w, y) = (
        graph.input::<f32>("x", rows * 8),
        graph.input::<f32>("w", 32),
        graph.output::<f32>("y", rows * 4),
    );
    graph.add(linalg::gemm(
        1.0,
        Matrix::row_major(x, rows, 8),
        Matrix::row_major(w, 8, 4),
        0.0,
        Matrix::row_major(y, rows, 4),
    ))?;
    let program = load(&gpu, &graph, 1).await?;
    for (nth, len) in (1..).zip([100, 3, 0, 41].repeat(4)) {
        let mut frame = program.frame().await?;
        frame.set_len(rows, len)?;
        frame[x].fill(nth as f32);
        frame[w].fill(2.0);
        assert_eq!(program.run(frame).await?[y], vec![16.0 * nth as f32; 4 * len]);
    }
    // The first run, and the first with each length after that of the first recording.
    assert!(
        gpu.stats().on_streams == 4 || gpu.device().name == "CPU back end",
        "{:?}",
        gpu.stats()
    );
    Ok(())
}

fn a_missing_library_is_an_error_at_load() -> Outcome {
    if !is_child() {
        let empty = tempfile::tempdir()?;
        rerun(MISSING_TEST, |child| child.env("OVERLANE_LIBRARY_PATH", empty.path()));
        return Ok(());
    }
    let mut graph = Graph::new();
    let a = graph.input::<f32>("a", 1);
    graph.add(linalg::potrf(Matrix::row_major(a, 1, 1)))?;
    let loaded = Executor::open(overlane::Device::AnyCuda)?.load(graph.plan()?).wait();
    assert_error!(
        loaded,
        ErrorKind::Unavailable { .. },
        "`potrf`",
        "cuSOLVER",
        "pip install nvidia-cusolver"
    );
    Ok(())
}
