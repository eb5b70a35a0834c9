//! Work that runs once: its place in the order, the cache of shapes, and buffers with no values.

use std::time::Duration;

use overlane::ops::linalg::{self, Matrix};
use overlane::{Bindings, Buffer, DeviceBuffer, ErrorKind, Executor, Graph, Job, Op, Space, ops};

use crate::harness::{Outcome, Suite};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        jobs_take_their_places_at_the_call,
        a_shape_that_returns_is_replayed_with_new_data_and_buffers,
        jobs_that_differ_in_anything_get_their_own_plans,
        a_job_never_waits_for_another_of_its_shape_behind_a_gate,
        the_cache_is_bounded_and_trim_empties_it,
        an_unwritten_buffer_is_read_only_where_it_has_been_written,
        a_stream_takes_any_op_and_reports_its_error,
        mistakes_are_errors,
    );
}

/// `state = state * factor + data`, and the sum of that.
fn step(state: &DeviceBuffer<u32>, factor: u32, data: u32) -> (Job, Buffer<u32>) {
    let mut job = Job::new();
    let (data, factor) = (job.upload("data", vec![data; state.len()]), job.value("factor", factor));
    let (state, sum) = (job.share(state), job.output("sum", 1));
    job.assign_all([state.set(state * factor + data), sum.set((state * factor + data).sum())])
        .unwrap();
    (job, sum)
}

async fn jobs_take_their_places_at_the_call(gpu: Executor) -> Outcome {
    for len in [3, 100_000] {
        let (state, mut expected, mut started) =
            (gpu.zeros::<u32>("state", len).await?, 0u32, Vec::new());
        for turn in 0..40 {
            expected = expected.wrapping_mul(turn).wrapping_add(turn + 1);
            let (job, sum) = step(&state, turn, turn + 1);
            let submitted = gpu.submit(job);
            started.extend((turn % 3 > 0).then_some((submitted, sum, state.download(), expected)));
            if turn == 20 {
                gpu.idle().await?;
            }
        }
        for (submitted, sum, download, expected) in started.into_iter().rev() {
            assert_eq!(submitted.await?[sum], [expected.wrapping_mul(len as u32)]);
            assert_eq!(download.await?, vec![expected; len]);
        }
    }
    Ok(())
}

async fn a_shape_that_returns_is_replayed_with_new_data_and_buffers(gpu: Executor) -> Outcome {
    for turn in 0..10 {
        let (a, mut job) = (gpu.upload("a", vec![turn as f32; 4]).await?, Job::new());
        let (a, b, c) =
            (job.share(&a), job.upload("b", vec![1.0, 2.0, 3.0, turn as f32]), job.output("c", 4));
        let own = job.buffer::<f32>("own", 4);
        job.copy(a, own)?;
        let [own, b, product] = [own, b, c].map(|it| Matrix::row_major(it, 2, 2));
        job.add(linalg::gemm(1.0, own, b, 0.0, product))?;
        let (results, turn) = (gpu.submit(job).await?, turn as f32);
        assert_eq!(results[c], [4.0 * turn, turn * (2.0 + turn)].repeat(2));
    }
    let stats = gpu.stats();
    assert!(stats.on_streams == 2 && stats.replayed == 8 || !gpu.device().is_gpu(), "{stats:?}");
    Ok(())
}

async fn jobs_that_differ_in_anything_get_their_own_plans(gpu: Executor) -> Outcome {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let [constant, start, operation, is_transposed, has_select] =
            [(); 5].map(|()| random.usize(..2));
        let (mut job, data) = (Job::new(), [(); 5].map(|()| f32::from(random.u8(1..))));
        let (x, y, z) =
            (job.upload("x", data.to_vec()), job.buffer::<f32>("y", 4), job.output::<f32>("z", 4));
        let (x, constant) = (x.range(start..start + 4), constant as f32 + 2.0);
        job.assign(y, if operation == 0 { x + constant } else { x * constant })?;
        let (a, b) = (
            Matrix::row_major(y, 2, 2),
            [Matrix::row_major, Matrix::column_major][is_transposed](x, 2, 2),
        );
        job.add(linalg::gemm(1.0, a, b, 0.0, Matrix::row_major(z, 2, 2)))?;
        let kept = job.select(x, x.gt(100.0 * has_select as f32))?;
        let out = job.output::<f32>("kept", kept.extent());
        job.copy(kept, out)?;

        let (results, x) = (gpu.submit(job).await?, &data[start..start + 4]);
        let y = Vec::from_iter(
            x.iter().map(|x| if operation == 0 { x + constant } else { x * constant }),
        );
        let b =
            if is_transposed == 0 { [x[0], x[1], x[2], x[3]] } else { [x[0], x[2], x[1], x[3]] };
        assert_eq!(
            results[z],
            [0, 1, 2, 3].map(|at| y[at & 2] * b[at & 1] + y[at | 1] * b[at | 2])
        );
        assert_eq!(
            results[out],
            Vec::from_iter(x.iter().copied().filter(|&it| it > 100.0 * has_select as f32))
        );
    }
    Ok(())
}

async fn a_job_never_waits_for_another_of_its_shape_behind_a_gate(gpu: Executor) -> Outcome {
    let (held, free) = (gpu.zeros::<u32>("state", 2).await?, gpu.zeros::<u32>("state", 2).await?);
    for _ in 0..4 {
        gpu.submit(step(&free, 1, 1).0).await?;
    }
    let mut graph = Graph::new();
    let (slot, gate) = (graph.slot::<u32>("held", 2), graph.add(Op::gate())?);
    graph.add(ops::fill(slot, 7))?;
    let program = gpu.load_with(graph.plan()?, Bindings::new().bind(slot, &held)).await?;
    let mut run = program.run(program.frame().await?);
    let gate = run.gate(gate)?;
    let ((behind, sum), (beside, other)) = (step(&held, 2, 0), step(&free, 1, 1));
    let behind = gpu.submit(behind);
    assert_eq!(
        tokio::time::timeout(Duration::from_secs(60), gpu.submit(beside)).await??[other],
        [10]
    );
    gate.open();
    assert_eq!(behind.await?[sum], [28]);
    Ok(run.await.map(drop)?)
}

async fn the_cache_is_bounded_and_trim_empties_it(gpu: Executor) -> Outcome {
    let run = async |len: usize| -> Outcome {
        for _ in 0..2 {
            let mut job = Job::new();
            let (room, out) = (job.buffer::<u8>("room", len), job.output::<u8>("out", 1));
            job.add(ops::fill(room.range(..1), 9))?;
            job.copy(room.range(..1), out)?;
            assert_eq!(gpu.submit(job).await?[out], [9]);
        }
        Ok(gpu.idle().await?)
    };
    let held = || gpu.tracker().total(Space::Device).bytes.get();
    for len in 1..200 {
        run(len).await?;
    }
    assert!((1..=64 * 512).contains(&held()), "{}", gpu.tracker());
    for mib in [100, 101, 102, 300] {
        run(mib << 20).await?;
        assert!(held() <= 256 << 20, "{}", gpu.tracker());
    }
    gpu.trim().await?;
    assert_eq!(held(), 0);
    gpu.set_budget(Space::Device, overlane::Bytes::new(150 << 20)).await?;
    for mib in [100, 101] {
        run(mib << 20).await?;
    }
    Ok(())
}

async fn an_unwritten_buffer_is_read_only_where_it_has_been_written(gpu: Executor) -> Outcome {
    drop(gpu.upload("secret", vec![5u32; 100]).await?);
    let buffer = gpu.unwritten::<u32>("fresh", 100).await?;
    assert_error!(buffer.download().await, ErrorKind::NoValues { .. }, "`fresh`");
    assert_error!(gpu.submit(step(&buffer, 1, 1).0).await, ErrorKind::NoValues { .. });
    for end in [10, 20, 30] {
        let mut job = Job::new();
        let part = job.share(&buffer.range(end - 10..end));
        job.assign(part, overlane::expr::index().cast::<u32>() % 2)?;
        let _unawaited = gpu.submit(job);
        assert_eq!(buffer.range(..end).download().await?, [0, 1].repeat(end / 2));
        assert_error!(buffer.range(..=end).download().await, ErrorKind::NoValues { .. });
    }
    Ok(())
}

async fn a_stream_takes_any_op_and_reports_its_error(gpu: Executor) -> Outcome {
    let (stream, x) = (gpu.stream()?, gpu.zeros::<f32>("x", 4).await?);
    let total = gpu.unwritten::<f32>("total", 1).await?;
    for turn in 0..5 {
        let _upload = stream.upload(vec![turn as f32; 4], &x);
        stream.add(|job| ops::mul(job.share(&x), job.share(&x), job.share(&x)))?;
        stream.add(|job| Op::assign(job.share(&total), job.share(&x).sum()))?;
        assert_eq!(stream.download(&total).await?, [(4 * turn * turn) as f32]);
    }
    assert_error!(
        stream.add(|job| ops::sum(job.share(&x), job.share(&x.range(..2)))),
        ErrorKind::ShapeMismatch { .. }
    );
    stream.add(|job| ops::fill(job.share(&x), -1.0))?;
    stream.add(|job| linalg::potrf(Matrix::column_major(job.share(&x), 2, 2)))?;
    assert_error!(stream.idle().await, ErrorKind::NotPositiveDefinite { .. });
    Ok(stream.idle().await?)
}

async fn mistakes_are_errors(gpu: Executor) -> Outcome {
    let state = gpu.zeros::<u32>("state", 4).await?;
    let [(first, sum), (second, _)] = [(); 2].map(|()| step(&state, 1, 1));
    assert_eq!(gpu.submit(first.clone()).await?[sum], [4]);
    assert_error!(gpu.submit(second).await?.get(sum), ErrorKind::Foreign { .. });
    let mut job = Job::new();
    let x = job.upload("x", vec![1u32]);
    job.assign(x, x + 1)?;
    assert_error!(gpu.submit(job).await?.get(x), ErrorKind::Invalid { .. }, "not an output");
    assert_error!(gpu.submit(Graph::clone(&first)).await, _, "`data` has no data");
    let mut job = Job::new();
    let (factor, all) = (job.scalar::<u32>("factor", ..), job.share(&state));
    job.assign(all, all * factor)?;
    assert_error!(gpu.submit(job).await, _, "`factor`", "`value`");
    assert_error!(
        Executor::open(overlane::Device::Cpu)?.submit(first.clone()).await,
        ErrorKind::Foreign { .. }
    );
    let mut job = Job::new();
    job.share(&state.range(2..9));
    assert_error!(gpu.submit(job).await, ErrorKind::OutOfRange { .. });
    let mut job = Job::new();
    let [from, to] = [0..3, 1..4].map(|range| job.share(&state.range(range)));
    job.copy(from, to)?;
    assert_error!(gpu.submit(job).await, ErrorKind::Binding { .. });
    assert_eq!(state.download().await?, [2; 4]);
    gpu.shutdown().await?;
    assert_error!(gpu.submit(first).await, ErrorKind::ShutDown);
    Ok(())
}
