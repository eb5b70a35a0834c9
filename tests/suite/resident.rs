//! Regions of block tasks, run.

use std::time::Duration;

use futures::StreamExt;
use overlane::half::f16;
use overlane::{
    Bindings, BlockTask, Buffer, ErrorKind, Executor, Graph, Grid, Op, Plain, PlanOptions,
    Resident, RunOptions, ops,
};

use crate::harness::{Outcome, Suite, load_plan};
use crate::kernels::{self, Affine};
use crate::layers::Layers;
use crate::random::Case;
use crate::regions::always;

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        random_wide_graphs_give_the_serial_bytes,
        random_graphs_of_every_kind_of_op_give_the_serial_bytes,
        scalars_lengths_and_slots_change_between_runs,
        built_in_ops_give_the_same_bits_on_blocks_of_any_size,
        a_profile_has_every_task_on_its_block,
        two_programs_that_each_fill_the_chip_both_finish,
    );
    suite.on(
        "resident::cancel_stops_it_between_tasks",
        overlane::Device::Cpu,
        cancel_stops_it_between_tasks,
    );
    // Another test's module load could hold up its launch until after the cancel.
    tests!(suite.exclusively_on_cuda: a_region_runs_on_if_a_kernel_needs_what_it_writes);
    tests!(suite.on_cuda:
        cancel_stops_it_between_tasks,
        a_long_task_is_waited_for_and_a_deadlock_is_not,
        sources_keep_their_own_names_macros_and_headers,
        wrong_arguments_and_too_much_shared_memory_are_refused_at_load,
    );
}

fn many(gpu: &Executor) -> u64 {
    if gpu.device().is_gpu() && std::env::var_os("OVERLANE_TEST_SHORT").is_none() {
        1000
    } else {
        20
    }
}

async fn random_wide_graphs_give_the_serial_bytes(gpu: Executor) -> Outcome {
    for seed in 0..many(&gpu) {
        let case =
            Layers::new(seed, if gpu.device().is_gpu() && seed % 20 == 0 { 400 } else { 40 });
        let serial = PlanOptions::new()
            .resident(Resident::Never)
            .lanes(1)
            .effort(Duration::ZERO)
            .replay(false);
        let blocks = [256, 1024, 7][seed as usize % 3];
        for (options, runs) in [(always().blocks(blocks).effort(Duration::ZERO), 3), (serial, 1)] {
            let program = load_plan(&gpu, case.graph.plan_with(options)?).await?;
            assert_eq!(program.plan().regions().is_empty(), runs == 1);
            for run in 0..runs {
                // A run on other data leaves other bytes in the arena and the caches.
                let mut frame = program.run(program.frame().await?).await?;
                frame[case.input].copy_from_slice(&case.given);
                assert!(
                    program.run(frame).await?[case.output] == case.expected,
                    "seed {seed}, run {run}"
                );
            }
        }
    }
    Ok(())
}

async fn random_graphs_of_every_kind_of_op_give_the_serial_bytes(gpu: Executor) -> Outcome {
    for seed in 0..many(&gpu) {
        let case = Case::of_tasks(seed);
        let program =
            load_plan(&gpu, case.graph.plan_with(always().lanes(1 + seed as usize % 8))?).await?;
        for run in 0..3 {
            let options = RunOptions::new().debug(run == 2 && seed % 5 == 0);
            assert!(case.is_right(&program, run, options).await?, "seed {seed}, run {run}");
        }
    }
    Ok(())
}

async fn scalars_lengths_and_slots_change_between_runs(gpu: Executor) -> Outcome {
    let source = "struct Affine { float scale; int shift; };
        template <class T> __device__ void affine(T* x, const Affine& f, short more, int n) {
            for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = x[i] * f.scale + f.shift + more;
        }";
    let affine = BlockTask::cuda("affine<float>", source).twin(
        |x: &mut [f32], Plain(f): Plain<Affine>, more: i16, _: usize| {
            x.iter_mut().for_each(|x| *x = *x * f.scale + f.shift as f32 + f32::from(more))
        },
    );
    let mut graph = Graph::new();
    let (len, more, slot) = (
        graph.length("len", 500),
        graph.scalar::<i16>("more", ..),
        graph.slot::<f32>("from", 1000),
    );
    let out = graph.output::<f32>("out", len * 2);
    graph.copy(slot.first(len * 2), out)?;
    // SAFETY: it touches as many elements as it is told.
    unsafe {
        graph.task(&affine, (out.update(), Plain(Affine { scale: 2.0, shift: 1 }), more, len * 2))
    }?;
    let program = load_plan(&gpu, graph.plan_with(always().in_flight(2))?).await?;
    assert_eq!(program.plan().regions()[0].len(), 2);
    for (run, count) in [500, 3, 0, 500, 77].into_iter().enumerate() {
        let (from, mut frame) =
            (gpu.upload("from", vec![run as f32; 1000]).await?, program.frame().await?);
        frame.bind(slot, &from)?;
        frame.set_len(len, count)?;
        frame.set(more, -(run as i16))?;
        assert_eq!(program.run(frame).await?[out], vec![run as f32 + 1.0; 2 * count]);
    }
    Ok(())
}

async fn built_in_ops_give_the_same_bits_on_blocks_of_any_size(gpu: Executor) -> Outcome {
    let mut random = fastrand::Rng::with_seed(3);
    let data =
        Vec::from_iter((0..4001).map(|_| (random.f64() - 0.5) * 10f64.powi(random.i32(0..12))));
    let mut results = Vec::new();
    for (threads, resident) in [
        (32, Resident::Never),
        (32, Resident::Always),
        (96, Resident::Always),
        (1024, Resident::Always),
    ] {
        let mut graph = Graph::new();
        let (x, y, out) = (
            graph.input::<f64>("x", 4001),
            graph.output::<f64>("y", 4001),
            graph.output::<f64>("out", 2),
        );
        let (count, halves) = (graph.buffer::<u32>("count", 1), graph.output::<f16>("halves", 7));
        graph.add(ops::fill(count, 0))?;
        // SAFETY: it touches one element.
        unsafe { graph.task(&kernels::slow_task().threads(threads), (count.update(), 0u32)) }?;
        graph.add(ops::fill(y, 0.1))?;
        graph.add(ops::axpy(0.7, x, y))?;
        graph.add(ops::dot(x, y, out.first(1)))?;
        graph.add(ops::sum(y.region(100, ..40, 3..90), out.range(1..)))?;
        graph.add(ops::fill(halves, f16::ZERO))?;
        graph.add(ops::fill(halves.range(1..6), f16::PI))?;
        let program = load_plan(&gpu, graph.plan_with(always().resident(resident))?).await?;
        let mut frame = program.frame().await?;
        frame[x].copy_from_slice(&data);
        let frame = program.run(frame).await?;
        assert!(frame[y].iter().zip(&data).all(|(y, x)| *y == 0.7 * x + 0.1));
        results.push((frame[out].to_vec(), frame[halves].to_vec()));
    }
    assert!(results.iter().all(|result| *result == results[0]), "{results:?}");
    Ok(())
}

/// A counter for each list of times, with a chain of tasks that last so many microseconds.
fn chains(task: &BlockTask, chains: &[&[u32]]) -> overlane::Result<(Graph, Buffer<u32>)> {
    let mut graph = Graph::new();
    let counts = graph.output::<u32>("counts", chains.len());
    graph.add(ops::fill(counts, 0))?;
    for (at, &micros) in
        chains.iter().enumerate().flat_map(|(at, chain)| chain.iter().map(move |it| (at, it)))
    {
        // SAFETY: it touches one element.
        let op = unsafe { Op::task(task, (counts.range(at..=at).update(), micros)) };
        graph.add(op.cost(Duration::from_micros(micros.into())))?;
    }
    Ok((graph, counts))
}

async fn a_profile_has_every_task_on_its_block(gpu: Executor) -> Outcome {
    let (graph, counts) = chains(&kernels::slow_task(), &[&[200; 3][..]; 20])?;
    let program = load_plan(&gpu, graph.plan_with(always())?).await?;
    for debug in [false, false, false, true] {
        let run =
            program.run_with(program.frame().await?, RunOptions::new().profile(true).debug(debug));
        let progress = run.progress()?;
        let frame = run.await?;
        let last = progress.collect::<Vec<_>>().await.pop().unwrap();
        assert_eq!((&frame[counts], last.done, last.total), (&[3; 20][..], 62, 62));

        let profile = overlane::Profile::from_json(&frame.profile().await?.to_json())?;
        let lanes = program.plan().lanes();
        let tasks = Vec::from_iter(profile.ops().filter(|op| op.name() == "slow_increment"));
        assert_eq!((tasks.len(), tasks.iter().filter_map(|op| op.block()).max()), (60, Some(19)));
        for task in tasks {
            assert!(lanes[task.lane().unwrap()].contains(&task.node()));
            assert!(task.end() - task.start() > Duration::from_micros(195), "{task:?}");
            assert!(task.waited_for().all(|(other, _)| other.end() <= task.start()), "{task:?}");
        }
        assert!(profile.to_svg().contains(">block 19<"));
    }
    Ok(())
}

async fn two_programs_that_each_fill_the_chip_both_finish(gpu: Executor) -> Outcome {
    // No chip holds that many blocks of this size, and the barriers make each wait for all.
    let (mut graph, task) = (Graph::new(), kernels::slow_task().threads(1024));
    let (width, steps) = if gpu.device().is_gpu() { (1000, 10) } else { (20, 3) };
    let counts = graph.output::<u32>("counts", width);
    graph.add(ops::fill(counts, 0))?;
    for _ in 0..steps {
        for at in 0..width {
            // SAFETY: it touches one element.
            unsafe { graph.task(&task, (counts.range(at..=at).update(), 20u32)) }?;
        }
        graph.add(Op::barrier())?;
    }
    let plan = graph.plan_with(always().blocks(1024).in_flight(2))?;
    let programs = [load_plan(&gpu, plan.clone()).await?, load_plan(&gpu, plan).await?];
    let mut runs = Vec::new();
    for program in programs.iter().cycle().take(16) {
        runs.push(program.run(program.frame().await?));
    }
    for run in runs {
        assert_eq!(run.await?[counts], vec![steps; width]);
    }
    Ok(())
}

async fn cancel_stops_it_between_tasks(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (micros, state) = (graph.scalar::<u32>("micros", ..), graph.slot::<u32>("state", 2));
    let task = kernels::slow_task();
    for at in (0..2).cycle().take(4000) {
        // SAFETY: it touches one element.
        unsafe { graph.task(&task, (state.range(at..=at).update(), micros)) }?;
    }
    graph.add(ops::shift(state, 1))?;
    let program = load_plan(&gpu, graph.plan_with(always())?).await?;
    for _ in 0..3 {
        let (mut frame, buffer) = (program.frame().await?, gpu.zeros::<u32>("state", 2).await?);
        frame.bind(state, &buffer)?;
        frame.set(micros, 10_000)?;
        let mut run = program.run_with(frame, RunOptions::new().progress(true));
        let mut progress = run.progress()?;
        while progress.next().await.is_some_and(|it| it.done == 0) {}
        run = run.cancel();
        let failed = run.await.unwrap_err();
        assert!(matches!(failed.error().kind(), ErrorKind::Cancelled { .. }), "{failed}");
        assert!(progress.collect::<Vec<_>>().await.iter().all(|it| it.done < 2000));
        assert_error!(buffer.download().await, ErrorKind::Poisoned { .. });

        // Neither the request nor the stopped flags outlast their run.
        let (mut frame, buffer) =
            (failed.into_inner().unwrap(), gpu.zeros::<u32>("state", 2).await?);
        frame.bind(state, &buffer)?;
        frame.set(micros, 0)?;
        program.run(frame).await?;
        assert_eq!(buffer.download().await?, [2001; 2]);
    }
    Ok(())
}

async fn a_region_runs_on_if_a_kernel_needs_what_it_writes(gpu: Executor) -> Outcome {
    let (mut graph, counts) = chains(&kernels::slow_task(), &[&[5000; 100]])?;
    // SAFETY: it touches one element.
    unsafe { graph.launch(&kernels::slow_increment(), Grid::new(1, 1), (counts.update(), 0u32)) }?;
    let program = load_plan(&gpu, graph.plan_with(always())?).await?;
    let run = program.run(program.frame().await?);
    tokio::time::sleep(Duration::from_millis(100)).await;
    assert_eq!(run.cancel().await?[counts], [101]);
    Ok(())
}

async fn a_long_task_is_waited_for_and_a_deadlock_is_not(gpu: Executor) -> Outcome {
    let (mut graph, counts) = chains(&kernels::slow_task(), &[&[600_000], &[0], &[0]])?;
    let total = graph.output::<u32>("total", 1);
    graph.add(ops::sum(counts, total))?;
    let all = graph.output::<u32>("all", 2);
    graph.copy(total, all.range(..1))?;
    graph.copy(total, all.range(1..))?;
    let plan = graph.plan_with(always().stall_limit(Duration::from_millis(50)))?;
    let program = load_plan(&gpu, plan.clone()).await?;
    assert_eq!(program.run(program.frame().await?).await?[all], [3, 3]);

    let broken = load_plan(&gpu, overlane::testing::with_a_deadlock(&plan)).await?;
    for _ in 0..2 {
        assert_error!(broken.run(broken.frame().await?).await, ErrorKind::Stalled { .. }, "50ms");
    }
    assert_eq!(program.run(program.frame().await?).await?[all], [3, 3]);
    Ok(())
}

async fn sources_keep_their_own_names_macros_and_headers(gpu: Executor) -> Outcome {
    let with = |macro_value: u32, helper: u32| {
        format!("#ifndef __CUDACC__\n#define __device__\n#endif\n#define STEP {macro_value}\ntypedef unsigned u64;\n__device__ u64 now() {{ return {helper}; }}
                 __device__ void run(u64* x) {{ if (threadIdx.x == 0) *x = *x * T + STEP + now(); }} // no end of line")
    };
    let staged = "#include <cuda_fp16.h>\n#include \"ten.h\"\nextern \"C\" __device__ void staged(unsigned* x) {
        extern __shared__ __align__(1024) unsigned rows[];
        rows[24872 + threadIdx.x] = *x * TEN + (int)__ldg((const __half*)x + 1) + blockIdx.x + gridDim.x;
        __syncthreads();
        if (threadIdx.x == 0) *x = rows[24999];
    }";
    let tasks = [
        BlockTask::cuda("run", with(1, 2)).option("-DT=10"),
        BlockTask::cuda("run", with(4, 1)).option("-DT=10"),
        BlockTask::cuda("run", with(4, 1)).option("-DT=100"),
        BlockTask::cuda("staged", staged).header("ten.h", "#define TEN 10").shared_memory(100_000),
    ];
    for (resident, regions) in [(Resident::Always, 2), (Resident::Never, 0)] {
        let mut graph = Graph::new();
        let x = graph.slot::<u32>("x", 1);
        // SAFETY: each touches one element.
        tasks.iter().try_for_each(|task| unsafe { graph.task(task, [x.update()]) }.map(drop))?;
        graph.add(ops::shift(x, 1))?;
        let (plan, buffer) =
            (graph.plan_with(always().resident(resident))?, gpu.zeros::<u32>("x", 1).await?);
        assert_eq!(plan.regions().len(), regions);
        let program = gpu.load_with(plan, Bindings::new().bind(x, &buffer)).await?;
        program.run(program.frame().await?).await?;
        assert_eq!(buffer.download().await?, [35_052]);
    }
    Ok(())
}

async fn wrong_arguments_and_too_much_shared_memory_are_refused_at_load(gpu: Executor) -> Outcome {
    let load = async |tasks: &[BlockTask]| {
        let mut graph = Graph::new();
        let x = graph.slot::<u32>("x", 1);
        // SAFETY: nothing runs.
        tasks.iter().try_for_each(|task| unsafe { graph.task(task, [x.update()]) }.map(drop))?;
        gpu.load(graph.plan_with(always())?).await
    };
    let task = |name, source: &str| BlockTask::cuda(name, source.to_owned());
    let two = task("two", "__device__ void two(int*, int) {}");
    assert_error!(load(&[two]).await, ErrorKind::Arguments { .. }, "op `two`", "takes 2");
    assert_error!(
        load(&[task("oops", "\n__device__ void oops(int*) { what; }")]).await,
        ErrorKind::Compile { .. },
        "task.cu(2)"
    );
    let large = "template <int N> __device__ void large(int* x) { __shared__ int s[10000]; s[*x] = N; __syncthreads(); *x = s[1]; }";
    let many = ["large<1>", "large<2>", "large<3>", "large<4>", "large<5>", "large<6>"]
        .map(|name| task(name, large));
    load(&many[..1]).await?;
    assert_error!(load(&many).await, ErrorKind::Compile { .. }, "dynamic shared memory");
    let all = gpu.device().shared_memory_per_block.unwrap().get() as usize;
    let greedy = task("greedy", "__device__ void greedy(int*) {}").shared_memory(all);
    assert_error!(load(&[greedy]).await, ErrorKind::Unavailable { .. }, "Resident::Never");
    Ok(())
}
