//! Every kernel that ships compiles. This needs NVRTC and no GPU.

use std::collections::BTreeMap;

use overlane::expr::Complex;
use overlane::half::{bf16, f16};
use overlane::ops::linalg::{self, Matrix, Pivots};
use overlane::ops::nn::{self, Pooling, Shaped, Sliding};
use overlane::testing::{check_signatures, compile, is_chained, kernels, resident_kernels};
use overlane::{
    BlockTask, ErrorKind, Graph, Kernel, Number, PlanOptions, Resident, TensorShape, ops,
};

use crate::harness::{Outcome, Suite, is_child, rerun};

pub fn register(suite: &mut Suite) {
    tests!(suite.with_nvrtc:
        every_built_in_kernel_compiles,
        the_kernels_of_library_ops_compile,
        every_kernel_of_the_examples_benchmarks_and_tests_compiles,
        the_language_models_launches_fit_its_kernels,
        an_error_carries_the_log_of_the_compiler,
        options_and_headers_reach_the_compiler_and_the_cache_key,
        only_a_kernel_that_is_sure_to_wait_is_chained,block_tasks_compile_alone_and_in_one_kernel,
        the_code_of_random_programs_compiles,
        the_cache_serves_two_processes_and_survives_damage,
    );
}

/// Random expressions try the other types.
fn every_built_in_kernel_compiles() -> Outcome {
    fn add_all<T: Number>(graph: &mut Graph, len: usize) -> Outcome {
        let (x, one, k) = (
            *graph.buffer::<T>("x", len),
            *graph.buffer::<T>("one", 1),
            graph.scalar::<T>("k", ..),
        );
        let all = [
            ops::div(x, x, x),
            ops::min(x, one),
            ops::axpy(k, x, x),
            ops::dot(x, x, one),
            ops::prefix_sum(x, x),
        ];
        Ok(all.into_iter().try_for_each(|op| graph.add(op).map(drop))?)
    }
    let (mut graph, mut small) = (Graph::new(), Graph::new());
    add_all::<bf16>(&mut graph, 1 << 20)?;
    add_all::<i8>(&mut graph, 1 << 20)?;
    let z = graph.buffer::<Complex<f32>>("z", 1 << 20);
    graph.select(z.exp() / z, z.norm().gt(z.arg().erf()))?;
    check_signatures(&graph)?;

    let (x, rows) = (small.slot::<f32>("x", 100), small.slot::<u32>("rows", 10));
    small.assign(x, x.sin() * 2.0)?;
    small.assign(rows, x.per_row().argmax())?;
    small.assign(x.range(..1), rows.sum_as::<f32>())?;
    let plan = small.plan_with(PlanOptions::new().resident(Resident::Always))?;
    assert_eq!(plan.regions().concat().len(), 3);
    assert!(compile(&resident_kernels(&plan)[0])?.1.starts_with(b"\x7fELF"));
    Ok(())
}

fn the_kernels_of_library_ops_compile() -> Outcome {
    fn add_layers<T: ops::Float>(graph: &mut Graph) -> Outcome {
        let [x, y] = ["x", "y"]
            .map(|name| Shaped::new(graph.buffer::<T>(name, 1), TensorShape::nchw(1, 1, 1, 1)));
        for pooling in [Pooling::Max, Pooling::Mean] {
            graph.add(nn::pool(pooling, [1, 1], x, Sliding::new(), y))?;
        }
        graph.add(nn::softmax(x, y))?;
        graph.add(nn::convolve(x, x, Sliding::new(), y))?;
        Ok(())
    }
    fn add_factorisations<T: ops::Real>(graph: &mut Graph) -> Outcome {
        let a = Matrix::column_major(graph.buffer::<T>("a", 1), 1, 1);
        let pivots = Pivots::new(graph, 1);
        graph.add(linalg::potrf(a))?;
        graph.add(linalg::getrf(a, pivots))?;
        Ok(())
    }
    let mut graph = Graph::new();
    for add in [
        add_layers::<f16>,
        add_layers::<bf16>,
        add_layers::<f32>,
        add_layers::<f64>,
        add_factorisations::<f32>,
        add_factorisations::<f64>,
    ] {
        add(&mut graph)?;
    }
    assert_eq!(kernels(&graph).count(), 4 * 5 + 2 * 7);
    for kernel in kernels(&graph) {
        assert!(compile(&kernel)?.1.starts_with(b"\x7fELF"));
    }
    Ok(())
}

fn every_kernel_of_the_examples_benchmarks_and_tests_compiles() -> Outcome {
    for name in crate::kernels::NAMES {
        assert!(compile(&crate::kernels::named(name))?.1.starts_with(b"\x7fELF"));
    }
    // Compiling one entry compiles its whole file.
    let files = [
        ("stand_in", include_str!("../../src/file/stand_in.cu")),
        ("grey", include_str!("../../examples/images/kernels.cu")),
        ("pool", include_str!("../../examples/embed/kernels.cu")),
        ("squash", include_str!("../../examples/data_parallel/kernels.cu")),
        ("apply", include_str!("../../examples/solver/kernels.cu")),
        ("stir_pages", include_str!("programs/pages.cu")),
        ("empty", include_str!("../../benches/gpu/kernels.cu")),
    ];
    let sums = Kernel::cuda("sums", include_str!("../../benches/gpu/sums.cu"));
    assert!(compile(&sums.header("parameters", "").header("cases", ""))?.1.starts_with(b"\x7fELF"));
    for (entry, source) in files {
        assert!(compile(&Kernel::cuda(entry, source))?.1.starts_with(b"\x7fELF"));
    }
    Ok(())
}

#[path = "../../examples/generate/model"]
#[allow(dead_code, reason = "only the graph is built here")]
mod llama {
    pub mod config;
    pub mod graph;
    pub mod kernels;
    mod twins;
}

fn the_language_models_launches_fit_its_kernels() -> Outcome {
    let config = llama::config::Config::parse(&serde_json::json!({
        "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 1, "num_attention_heads": 32,
        "num_key_value_heads": 8, "vocab_size": 128_256, "max_position_embeddings": 512, "rms_norm_eps": 1e-5,
    }))?;
    let kernels = llama::kernels::Kernels::new(&config);
    for padding in [None, Some(16)] {
        check_signatures(&llama::graph::build(&config, &kernels, 8, padding)?.0)?;
    }
    let baselines = llama::kernels::source(&config) + include_str!("../../benches/gpu/generate.cu");
    assert!(compile(&Kernel::cuda("advance", baselines))?.1.starts_with(b"\x7fELF"));
    assert!(
        overlane::testing::compile_for(&kernels.attend_alone, (7, 5))?.1.starts_with(b"\x7fELF")
    );
    Ok(())
}

fn an_error_carries_the_log_of_the_compiler() -> Outcome {
    assert_error!(
        compile(&Kernel::cuda("k", "\n__global__ void k() { oops(); }")),
        ErrorKind::Compile { .. },
        "kernel.cu(2)",
        "oops"
    );
    assert_error!(
        compile(&Kernel::cuda("absent", "__global__ void k() {}")),
        ErrorKind::Compile { .. },
        "absent"
    );
    assert_error!(compile(&Kernel::cuda("k", "\0")), ErrorKind::Compile { .. }, "NUL");
    assert_error!(
        compile(&Kernel::cuda("k", "__global__ void k() {}").option("--nonsense")),
        ErrorKind::Compile { .. },
        "nonsense"
    );
    Ok(())
}

fn options_and_headers_reach_the_compiler_and_the_cache_key() -> Outcome {
    let kernel = Kernel::cuda("k", "#include \"b.h\"\n__global__ void k(int* x) { *x = A + B; }");
    let with = |a: &str, b: &str| {
        compile(&kernel.clone().option(format!("-DA={a}")).header("b.h", format!("#define B {b}")))
    };
    assert_eq!(with("1", "2")?, with("1", "2")?);
    assert_ne!(with("1", "2")?, with("5", "2")?);
    assert_ne!(with("1", "2")?, with("1", "7")?);
    Ok(())
}

fn only_a_kernel_that_is_sure_to_wait_is_chained() -> Outcome {
    for (source, expected) in [
        ("__global__ void k(int* x) { *x += 1; }", true),
        (
            "// __global__ {\n__global__ void k(int*);\n__global__ __launch_bounds__(32) void k(int* x) { *x = 1; }",
            true,
        ),
        ("#define MAKE(name) __global__ void name(int* x) \\\n{ *x = 1; }\nMAKE(k)", true),
        // The keyword is hidden, so no wait is put in.
        (
            "#define KERNEL __global__\n__device__ void other();\nKERNEL void k(int* x) { *x = 1; }",
            false,
        ),
        // A load that the assembler may move ahead of the wait.
        ("__global__ void k(int* x, const int* y) { *x = __ldg(y); }", false),
    ] {
        assert_eq!(is_chained(&Kernel::cuda("k", source))?, expected, "{source}");
    }
    let mut graph = Graph::new();
    let (x, sum) = (graph.input::<f32>("x", 1 << 20), graph.output::<f32>("sum", 1));
    graph.add(ops::axpy(2.0, x, x))?;
    graph.add(ops::dot(x, x, sum))?;
    for kernel in kernels(&graph) {
        assert!(is_chained(&kernel)?, "{kernel:?}");
    }
    assert_error!(
        is_chained(&Kernel::cuda("k", "__global__ void k() { oops(); }")),
        ErrorKind::Compile { .. },
        "{ oops(); }"
    );
    Ok(())
}

fn block_tasks_compile_alone_and_in_one_kernel() -> Outcome {
    let mut graph = Graph::new();
    let (x, y) = (graph.slot::<f32>("x", 64), graph.slot::<f32>("y", 64));
    let own = [
        ("cell", include_str!("../../benches/gpu/tasks.cu")),
        ("tile<4>", include_str!("../../examples/align/tile.cu")),
    ];
    let tasks = own.map(|(name, source)| BlockTask::cuda(name, source)).into_iter();
    for task in tasks.chain(
        ["mix", "slow_increment"]
            .map(|name| BlockTask::cuda(name, include_str!("../support/tasks.cu"))),
    ) {
        // SAFETY: nothing runs.
        unsafe { graph.task(&task, [x.update()]) }?;
    }
    let built_in = [
        ops::fill(y, 0.0),
        ops::axpy(2.0, x, y),
        ops::dot(x, x, y.first(1)),
        overlane::Op::copy(x, y),
    ];
    built_in.into_iter().try_for_each(|op| graph.add(op).map(drop))?;
    let resident = resident_kernels(&graph.plan_with(crate::regions::always())?);
    assert_eq!(resident.len(), 1);
    for kernel in kernels(&graph).chain(resident) {
        assert!(compile(&kernel)?.1.starts_with(b"\x7fELF"));
    }
    Ok(())
}

fn the_code_of_random_programs_compiles() -> Outcome {
    use crate::programs::code::{BLOCK_TASK, PLAIN_KERNEL, RESTRICT_KERNEL};

    // Between them the two kernels must have both kinds of edge.
    assert!(is_chained(&PLAIN_KERNEL)? && !is_chained(&RESTRICT_KERNEL)?);
    let mut graph = Graph::new();
    let x = graph.slot::<u32>("x", 2);
    for [to, from] in [[x.first(1), x.range(1..)], [x.range(1..), x.first(1)]] {
        let args = (to.write(), 1u32, 1u32, 1u32, 0u32, from.read(), 1usize, 0u32, 0u32);
        // SAFETY: nothing runs.
        unsafe { graph.task(&BLOCK_TASK, args) }?;
    }
    let resident = resident_kernels(&graph.plan_with(crate::regions::always())?);
    assert_eq!(resident.len(), 1);
    for kernel in kernels(&graph).chain(resident) {
        assert!(compile(&kernel)?.1.starts_with(b"\x7fELF"));
    }
    Ok(())
}

fn the_cache_serves_two_processes_and_survives_damage() -> Outcome {
    if is_child() {
        for value in 0..6 {
            let kernel =
                Kernel::cuda("k", format!("__global__ void k(int* x) {{ *x = {value}; }}"));
            let first = compile(&kernel)?;
            assert!(first.1.starts_with(b"\x7fELF") && first == compile(&kernel)?);
        }
        return Ok(());
    }
    let with = |cache: &std::path::Path| {
        rerun("compile::the_cache_serves_two_processes_and_survives_damage", |child| {
            child.env("OVERLANE_CACHE_DIR", cache)
        })
    };
    let root = tempfile::tempdir()?;
    let folder = root.path().join("cache");
    std::thread::scope(|scope| (0..2).for_each(|_| drop(scope.spawn(|| with(&folder)))));
    let entries = || {
        BTreeMap::from_iter(
            folder
                .read_dir()
                .unwrap()
                .map(|it| it.unwrap().path())
                .map(|it| (it.clone(), std::fs::read(it).unwrap())),
        )
    };
    let whole = entries();
    // The harness compiles one more, to find NVRTC.
    assert_eq!(whole.len(), 7);
    whole
        .iter()
        .enumerate()
        .try_for_each(|(nth, (path, bytes))| std::fs::write(path, &bytes[..nth * 30]))?;
    with(&folder);
    assert!(entries() == whole);
    // Not even root can make a folder there, or write to the second.
    with(&whole.keys().next().unwrap().join("below a file"));
    with("/proc/self".as_ref());
    Ok(())
}
