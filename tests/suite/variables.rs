//! One source is one module: its kernels share its variables, which the host can copy and order work on.

use overlane::testing::count_parts;
use overlane::{Bindings, ErrorKind, Executor, Graph, Grid, Kernel, Module};

use crate::harness::{Outcome, Suite};

pub fn register(suite: &mut Suite) {
    tests!(suite.with_nvrtc: a_source_is_compiled_again_only_for_instances_that_share_nothing);
    tests!(suite.everywhere: a_variable_is_a_lasting_buffer_that_orders_kernels);
    tests!(suite.on_cuda:
        kernels_and_instances_of_one_source_share_its_variables,
        a_wrong_variable_is_refused,
    );
}

const SOURCE: &str = "
    namespace state { __device__ unsigned total = 7; }
    __constant__ unsigned factors[2];
    template <int N> __global__ void add() { state::total += N; }
    static __global__ void scale(unsigned nth) { state::total *= factors[nth]; }
    namespace { __global__ void get(unsigned* y) { *y = state::total; } }";

fn a_source_is_compiled_again_only_for_instances_that_share_nothing() -> Outcome {
    let [one, two, scale, get] =
        &["add<1>", "add<2>", "scale", "get"].map(|it| Kernel::cuda(it, SOURCE));
    assert_eq!(count_parts(&[&[scale], &[get]])?, 1);
    assert_eq!(count_parts(&[&[get, one, two], &[scale, two]])?, 1);
    assert_error!(
        count_parts(&[&[one], &[two]]),
        ErrorKind::Compile { .. },
        "`state::total`",
        "Module::instance"
    );
    let named = Module::cuda(SOURCE).instance("add< 2 >");
    assert_eq!(count_parts(&[&[&named.kernel("get")], &[&named.kernel("add<2>")]])?, 1);

    let tables = r#"__device__ int table[3] = {1, 2, 3}; __constant__ int more[2] = {4, 5};
        template <int N> __global__ void f(int* x) { printf("%d", N); *x = table[*x] + more[*x] + sinf(*x); }"#;
    let [one, two] = &["f<1>", "f<2>"].map(|it| Kernel::cuda(it, tables));
    assert_eq!(count_parts(&[&[one], &[two], &[one]])?, 2);
    Ok(())
}

async fn a_variable_is_a_lasting_buffer_that_orders_kernels(gpu: Executor) -> Outcome {
    let module = Module::cuda(SOURCE);
    let scale = module
        .kernel("scale")
        .twin(|total: &mut [u32], nth: u32, by: &[u32]| total[0] *= by[nth as usize]);
    gpu.variable::<u32>(&module, "state::total", 1).await?.upload(vec![1]).await?;
    gpu.trim().await?;
    let mut graph = Graph::new();
    let (total, factors) = (graph.slot::<u32>("total", 1), graph.slot::<u32>("factors", 2));
    let (given, result) = (graph.input::<u32>("given", 2), graph.output::<u32>("result", 1));
    graph.copy(given, factors)?;
    for nth in [0u32, 1] {
        // SAFETY: it touches the two variables.
        unsafe {
            graph.launch(
                &scale,
                Grid::new(1, 1),
                (total.update().unpassed(), nth, factors.read().unpassed()),
            )
        }?;
    }
    graph.copy(total, result)?;
    let bindings = Bindings::new()
        .bind(total, &gpu.variable(&module, "state::total", 1).await?)
        .bind(factors, &gpu.variable(&module, "factors", 2).await?);
    let (program, mut runs) = (gpu.load_with(graph.plan()?, bindings).await?, Vec::new());
    for run in 1..=6 {
        let mut frame = program.frame().await?;
        frame[given].copy_from_slice(&[2, run]);
        runs.push(program.run(frame));
    }
    let same = gpu.variable::<u32>(&Module::cuda(SOURCE), "state::total", 1).await?;
    assert_eq!(same.download().await?, [46_080]);
    let frames = futures::future::try_join_all(runs).await?;
    assert_eq!(
        Vec::from_iter(frames.iter().map(|it| it[result][0])),
        [2, 8, 48, 384, 3840, 46_080]
    );
    Ok(())
}

async fn kernels_and_instances_of_one_source_share_its_variables(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (y, one) = (graph.output::<u32>("y", 1), Grid::new(1, 1));
    // SAFETY: the edges order the uses of the variable.
    let nodes = unsafe {
        [
            graph.launch(&Kernel::cuda("add<10>", SOURCE), one, ())?,
            graph.launch(&Kernel::cuda("add<200>", SOURCE), one, ())?,
            graph.launch(&Kernel::cuda("get", SOURCE), one, [y.write()])?,
        ]
    };
    nodes.windows(2).try_for_each(|pair| graph.order(pair[0], pair[1]))?;
    let program = gpu.load(graph.plan()?).await?;
    for expected in [217, 427, 637] {
        assert_eq!(program.run(program.frame().await?).await?[y], [expected]);
    }
    let (stream, out) = (gpu.stream()?, gpu.zeros::<u32>("out", 1).await?);
    // SAFETY: no other work is in flight.
    unsafe { stream.launch(&Kernel::cuda("get", SOURCE.to_owned()), one, [out.write()]) }?;
    assert_eq!(stream.download(&out).await?, [637]);
    assert_error!(
        gpu.prepare(&Kernel::cuda("add<3>", SOURCE)).await,
        ErrorKind::Compile { .. },
        "Module::instance"
    );
    Ok(())
}

async fn a_wrong_variable_is_refused(gpu: Executor) -> Outcome {
    let module = Module::cuda(SOURCE);
    assert_error!(
        gpu.variable::<u32>(&module, "total", 1).await,
        ErrorKind::Invalid { .. },
        "it has state::total, factors"
    );
    assert_error!(
        gpu.variable::<u32>(&module, "factors", 3).await,
        ErrorKind::ShapeMismatch { .. },
        "8 bytes"
    );
    assert_eq!(gpu.variable::<u32>(&module, "state::total", 1).await?.download().await?, [7]);
    Ok(())
}
