//! CUDA code as people bring it: its headers, its targets and its parameters. Most of this needs NVRTC and no GPU.

use overlane::testing::{check_signatures, compile, compile_for, kernels_of_cubin};
use overlane::{ErrorKind, Executor, Graph, Grid, Kernel, Module, Number, ops};

use crate::harness::{Outcome, Suite, is_child, load, rerun};

pub fn register(suite: &mut Suite) {
    tests!(suite.with_nvrtc:
        the_headers_of_c_compile_and_give_way_to_the_users,
        nothing_comes_from_the_working_folder,
        a_missing_header_says_what_to_install,
        a_byte_order_mark_changes_nothing,
        a_source_may_use_all_that_its_card_has,
        an_unknown_name_lists_the_kernels,
        an_argument_of_the_wrong_kind_is_refused,
        built_in_ops_pass_the_right_kinds,
    );
    let has_toolkit = suite.has_toolkit();
    suite.add("sources::the_toolkits_headers_compile", has_toolkit, the_toolkits_headers_compile);
    tests!(suite.on_cuda: loading_refuses_wrong_kinds_blocks_and_names, the_toolkits_libraries_run);
}

const OF_C: &str = "stdint.h cstdint math.h cmath float.h cfloat limits.h climits stddef.h cstddef \
                    stdio.h cstdio stdlib.h cstdlib string.h cstring assert.h cassert";
const USES_C: &str = r#"
    struct S { uint8_t a; std::int64_t b; };
    static_assert(sizeof(S) == 16 && sizeof(uintptr_t) == 8 && INT16_MIN == -32768, "");
    static_assert(UINT32_MAX + 1 == 0 && UINT64_C(1) << 63 == uint64_t(INT64_MAX) + 1, "");
    static_assert(DBL_MAX > FLT_MAX && 1 + FLT_EPSILON > 1, "");
    static_assert(1 + FLT_EPSILON / 2 == 1 && 1 + DBL_EPSILON / 2 == 1 && M_PI == 4 * M_PI_4, "");
    __global__ void k(float* x, std::size_t n) {
        static_assert(sizeof(std::sqrt(*x)) == 4 && sizeof(std::sqrt(2)) == 8, "");
        static_assert(sizeof(std::fmax(*x, std::expf(1))) == 4 && sizeof(std::fmax(*x, 0.0)) == 8, "");
        assert(x != NULL);
        memset(x, 0, n + offsetof(S, b));
        printf("%f", std::isnan(*x) ? NAN : std::sqrt(*x) + expf(-INFINITY) + INT_MAX);
    }"#;

const ON_THE_TOOLKIT: &str = include_str!("toolkit.cu");

fn including<'a>(headers: impl Iterator<Item = &'a str>, code: &str) -> Kernel {
    Kernel::cuda("k", String::from_iter(headers.map(|it| format!("#include <{it}>\n"))) + code)
}

fn the_headers_of_c_compile_and_give_way_to_the_users() -> Outcome {
    assert!(compile(&including(OF_C.split(' '), USES_C))?.1.starts_with(b"\x7fELF"));
    compile(&including(OF_C.split(' '), USES_C).option("-std=c++14"))?;
    let constants =
        "static_assert(INFINITY > FLT_MAX && HUGE_VAL > DBL_MAX, \"\"); __global__ void k() {}";
    compile(&including(["math.h"].into_iter(), constants))?;
    let own = including(["stdint.h"].into_iter(), "__global__ void k(uint64_t* x) { *x = MINE; }");
    compile(&own.header("stdint.h", "typedef unsigned long uint64_t;\n#define MINE 1"))?;

    let folder = tempfile::tempdir()?;
    std::fs::create_dir(folder.path().join("sub"))?;
    for (name, text) in [
        ("math.h", "#define A 1"),
        ("sub/string.h", "#define B 1"),
        ("sub/a.h", "#include \"string.h\""),
    ] {
        std::fs::write(folder.path().join(name), text)?;
    }
    let on_disk = including(
        ["math.h", "sub/a.h", "stdint.h"].into_iter(),
        "__global__ void k(int8_t* x) { *x = A + B; }",
    );
    compile(&on_disk.option(format!("-I{}", folder.path().display())))?;
    Ok(())
}

fn the_toolkits_headers_compile() -> Outcome {
    let others = "cooperative_groups.h mma.h cuda_runtime.h cuda_fp16.h cuda_bf16.h cuda/atomic \
                  type_traits limits utility array tuple";
    let code = USES_C.to_owned()
        + "static_assert(std::is_same_v<std::make_signed_t<uint64_t>, int64_t>, \"\");
           __global__ void other(float* x) {
               nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> sum;
               nvcuda::wmma::fill_fragment(sum, std::numeric_limits<float>::max());
               cooperative_groups::this_thread_block().sync();
               *x = sum.x[0] + std::get<0>(std::array<float, 1>{});
           }";
    for order in [[OF_C, others], [others, OF_C]] {
        let kernel = including(order.into_iter().flat_map(|it| it.split(' ')), &code);
        assert!(compile(&kernel)?.1.starts_with(b"\x7fELF"));
    }
    assert!(compile(&Kernel::cuda("sort_tiles", ON_THE_TOOLKIT))?.1.starts_with(b"\x7fELF"));
    Ok(())
}

async fn the_toolkits_libraries_run(gpu: Executor) -> Outcome {
    const LEN: usize = 8 * 256;
    let (mut graph, module, grid) = (Graph::new(), Module::cuda(ON_THE_TOOLKIT), Grid::new(8, 128));
    let (x, sorted) = (graph.input::<u32>("x", LEN), graph.output::<u32>("sorted", LEN));
    let (sums, squares) =
        (graph.output::<u32>("sums", LEN / 64), graph.output::<f32>("squares", LEN));
    graph.copy(x, sorted)?;
    // SAFETY: each block keeps to its tile, and each warp to its sum.
    unsafe {
        graph.launch(&module.kernel("sort_tiles"), grid, [sorted.update()])?;
        graph.launch(&module.kernel("sum_warps"), grid, (sums.write(), sorted.read()))?;
        graph.launch(&module.kernel("square_tiles"), grid, (squares.write(), sorted.read()))?;
    }
    let (program, mut random) = (load(&gpu, &graph, 1).await?, fastrand::Rng::with_seed(1));
    for _ in 0..3 {
        let mut frame = program.frame().await?;
        // Their products and sums are exact in `f32`.
        frame[x].fill_with(|| random.u32(..500));
        let mut expected = frame[x].to_vec();
        expected.chunks_mut(256).for_each(<[u32]>::sort_unstable);
        let square = |at: usize| {
            let (tile, row, column) = (&expected[at / 256 * 256..], at % 256 / 16, at % 16);
            (0..16).map(|k| tile[16 * row + k] * tile[16 * k + column]).sum::<u32>() as f32
        };
        let frame = program.run(frame).await?;
        assert_eq!(frame[sorted], expected);
        assert_eq!(
            frame[sums],
            Vec::<u32>::from_iter(expected.chunks(64).map(|it| it.iter().sum()))
        );
        assert_eq!(frame[squares], Vec::from_iter((0..LEN).map(square)));
    }
    assert_eq!(gpu.stats().replayed, 2);
    Ok(())
}

fn nothing_comes_from_the_working_folder() -> Outcome {
    if is_child() {
        let kernel = |name: &str| {
            Kernel::cuda("k", format!("#include \"{name}\"\n__global__ void k() {{}}"))
        };
        for kernel in [kernel("here.h"), kernel("own.h").header("own.h", "#include \"here.h\"")] {
            assert_error!(
                compile(&kernel),
                ErrorKind::Compile { .. },
                "open source file \"here.h\""
            );
        }
        let nested = kernel("a/own.h").header("a/own.h", "#include \"here.h\"");
        return Ok(compile(&nested.header("here.h", "")).map(drop)?);
    }
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("here.h"), "#error it was read")?;
    rerun("sources::nothing_comes_from_the_working_folder", |child| child.current_dir(&folder));
    Ok(())
}

fn a_missing_header_says_what_to_install() -> Outcome {
    let error = compile(&including(["cuda_absent.h"].into_iter(), "")).unwrap_err().to_string();
    assert!(error.contains("kernel.cu(1)") && !error.contains("/dev/null"), "{error}");
    assert!(
        error.contains("`cuda_absent.h`") && error.contains("pip install nvidia-cuda-runtime"),
        "{error}"
    );
    Ok(())
}

fn a_byte_order_mark_changes_nothing() -> Outcome {
    let with = |mark: &str| {
        let source =
            format!("{mark}#include \"a.h\"\r\n__global__ void k(int* x) {{ *x = A; }}\r\n");
        compile(&Kernel::cuda("k", source).header("a.h", format!("{mark}#define A 1\r\n")))
    };
    assert_eq!(with("\u{feff}")?, with("")?);
    Ok(())
}

fn a_source_may_use_all_that_its_card_has() -> Outcome {
    let hopper = r#"__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }"#;
    assert!(compile(&Kernel::cuda("k", hopper))?.1.starts_with(b"\x7fELF"));
    let plain = Kernel::cuda("k", "__global__ void k() {}");
    for card in [(7, 5), (8, 9), (10, 0), (12, 0), (99, 0)] {
        let image = compile_for(&plain, card)?.1;
        let is_ptx = image.ends_with(b"\0") && String::from_utf8_lossy(&image).contains(".entry");
        assert!(is_ptx || (card < (99, 0) && image.starts_with(b"\x7fELF")), "{card:?}");
    }
    Ok(())
}

const THREE: &str = r#"namespace a { __global__ void blur(int*) {} }
    __device__ __noinline__ int helper(int x) { return x * x; }
    __global__ void sharpen(int* x) { *x = helper(*x); }
    extern "C" __global__ void grey() {}"#;

fn an_unknown_name_lists_the_kernels() -> Outcome {
    assert_error!(
        compile(&Kernel::cuda("blur", THREE)),
        ErrorKind::Compile { .. },
        "the code has a::blur, grey, sharpen"
    );
    let mut symbols = kernels_of_cubin(&compile(&Kernel::cuda("grey", THREE))?.1).unwrap();
    symbols.sort();
    assert_eq!(symbols, ["_Z7sharpenPi", "_ZN1a4blurEPi", "grey"]);
    Ok(())
}

const SCALE: &str = "__global__ void scale(float* x, float by, int n) { x[n] *= by; }";

/// The first launch is right, and the second has these arguments.
fn scaling(by: impl Number, n: impl Number) -> overlane::Result<Graph> {
    let (mut graph, kernel) = (Graph::new(), Kernel::cuda("scale", SCALE));
    let x = graph.input::<f32>("x", 1);
    // SAFETY: nothing runs.
    unsafe {
        graph.launch(&kernel, Grid::new(1, 1), (x.update(), 2f32, 0i32))?;
        graph.launch(&kernel, Grid::new(1, 1), (x.update(), by, n))?;
    }
    Ok(graph)
}

fn an_argument_of_the_wrong_kind_is_refused() -> Outcome {
    check_signatures(&scaling(20f32, 0u32)?)?;
    assert_error!(
        check_signatures(&scaling(20i32, 0i32)?),
        ErrorKind::Arguments { .. },
        "argument 2",
        "a float"
    );
    assert_error!(
        check_signatures(&scaling(20f32, 0f32)?),
        ErrorKind::Arguments { .. },
        "argument 3",
        "integer"
    );
    Ok(())
}

fn built_in_ops_pass_the_right_kinds() -> Outcome {
    fn check<T: Number>(k: T) -> Outcome {
        let mut graph = Graph::new();
        let (x, one) = (graph.slot::<T>("x", 1 << 20), graph.slot::<T>("one", 1));
        for op in [ops::fill(x, k), ops::scale(x, k), ops::axpy(k, x, x), ops::dot(x, x, one)] {
            graph.add(op)?;
        }
        Ok(check_signatures(&graph)?)
    }
    check(2f32).and(check(2f64)).and(check(2i32))
}

async fn loading_refuses_wrong_kinds_blocks_and_names(gpu: Executor) -> Outcome {
    let plan = scaling(20i32, 0i32)?.plan()?;
    assert_error!(gpu.load(plan).await, ErrorKind::Arguments { .. }, "argument 2", "a float");

    let ptx =
        ".version 8.0\n.target sm_52\n.address_size 64\n.visible .entry k() .reqntid 64 { ret; }";
    let mut graph = Graph::new();
    // SAFETY: it touches nothing.
    unsafe { graph.launch(&Kernel::ptx("k", ptx), Grid::new(1, 32), ()) }?;
    assert_error!(gpu.load(graph.plan()?).await, ErrorKind::Arguments { .. }, "[64, 1, 1]");

    let card = gpu.device().compute_capability.unwrap();
    let cubin = compile_for(&Kernel::cuda("grey", THREE), card)?.1;
    for (kernel, words) in
        [(Kernel::ptx("j", ptx), "has k"), (Kernel::cubin("gray", cubin), "has grey")]
    {
        assert_error!(gpu.prepare(&kernel).await, ErrorKind::Compile { .. }, words);
    }
    Ok(())
}
