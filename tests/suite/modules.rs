//! The code that runs is the code that was given, and it is unloaded when nothing holds it.

use overlane::testing::compile;
use overlane::{Buffer, Executor, Graph, Grid, Kernel, PlanOptions, Program, Resident};

use crate::harness::{Outcome, Suite, is_child, runtime};

pub fn register(suite: &mut Suite) {
    tests!(suite.with_nvrtc: an_edited_header_is_compiled_again, the_wait_changes_no_string);
    tests!(suite.on_cuda: a_program_keeps_its_code_and_a_new_load_gets_an_edited_header);
    suite.add(PRINTS, suite.has_gpu, what_a_kernel_prints_shows_when_its_work_has_ended);
    tests!(suite.exclusively_on_cuda: kernels_that_nothing_holds_are_unloaded);
}

/// Kernels that write `VALUE`, which each gets from `value.h` in its own way.
fn including(folder: &std::path::Path) -> [Kernel; 3] {
    let (folder, body) = (folder.display(), "__global__ void k(unsigned* y) { *y = VALUE; }");
    [
        Kernel::cuda("k", format!("#include \"{folder}/value.h\"\n{body}")),
        Kernel::cuda("k", format!("#include <value.h>\n{body}")).option(format!("-I{folder}")),
        Kernel::cuda("k", format!("#define NAME \"{folder}/value.h\"\n#include NAME\n{body}")),
    ]
}

fn an_edited_header_is_compiled_again() -> Outcome {
    let folder = tempfile::tempdir()?;
    for kernel in including(folder.path()) {
        let with = |value: u32| {
            std::fs::write(folder.path().join("value.h"), format!("#define VALUE {value}"))
                .unwrap();
            compile(&kernel)
        };
        assert_ne!(with(1)?, with(2)?);
        assert_eq!(with(1)?, with(1)?);
    }
    Ok(())
}

fn the_wait_changes_no_string() -> Outcome {
    // The assertions fail to compile if the edit reaches the strings, and the kernel is then unchained.
    let source = "#define TEXT(x) #x\n\
        static_assert(sizeof(R\"(\n__global__ void a() {})\") == 24);\n\
        static_assert(sizeof(TEXT(__global__ void a() {})) == 23);\n\
        __global__ void k(int* x) { *x = 1'000; }";
    assert!(overlane::testing::is_chained(&Kernel::cuda("k", source))?);
    Ok(())
}

async fn loaded(gpu: &Executor, kernel: &Kernel) -> overlane::Result<(Program, Buffer<u32>)> {
    let mut graph = Graph::new();
    let y = graph.output::<u32>("y", 1);
    // SAFETY: each of these kernels writes one element.
    unsafe { graph.launch(kernel, Grid::new(1, 1), [y.write()]) }?;
    Ok((gpu.load(graph.plan_with(PlanOptions::new().resident(Resident::Never))?).await?, y))
}

async fn result((program, y): &(Program, Buffer<u32>)) -> overlane::Result<u32> {
    Ok(program.run(program.frame().await?).await?[*y][0])
}

async fn a_program_keeps_its_code_and_a_new_load_gets_an_edited_header(gpu: Executor) -> Outcome {
    let (folder, stream) = (tempfile::tempdir()?, gpu.stream()?);
    let out = gpu.zeros::<u32>("out", 1).await?;
    for way in 0..3 {
        let (kernel, mut programs) = (including(folder.path())[way].clone(), Vec::new());
        for value in [1, 2] {
            std::fs::write(folder.path().join("value.h"), format!("#define VALUE {value}"))?;
            // SAFETY: it writes one element.
            unsafe {
                stream.launch(&including(folder.path())[way], Grid::new(1, 1), [out.write()])
            }?;
            assert_eq!(stream.download(&out).await?, [value]);
            programs.push(loaded(&gpu, &kernel).await?);
        }
        gpu.trim().await?;
        for _ in 0..3 {
            assert_eq!([result(&programs[0]).await?, result(&programs[1]).await?], [1, 2]);
        }
    }
    Ok(())
}

async fn kernels_that_nothing_holds_are_unloaded(gpu: Executor) -> Outcome {
    const TABLE: u64 = 8 << 20;
    let kernel = |value: u32| {
        let ptx = format!(
            ".version 7.0\n.target sm_52\n.address_size 64\n.visible .global .b8 table[{TABLE}];\n\
             .visible .entry k(.param .u64 y) {{ .reg .b64 %at; ld.param.u64 %at, [y];\n\
             st.global.u8 [table], 1; st.global.u32 [%at], {value}; ret; }}"
        );
        Kernel::ptx("k", ptx)
    };
    let kept = loaded(&gpu, &kernel(1000)).await?;
    assert_eq!([result(&kept).await?, result(&kept).await?], [1000; 2]);
    let before = gpu.footprint()?.driver.get();
    let tables = || gpu.footprint().map(|it| it.driver.get().saturating_sub(before) / TABLE);
    for value in 0..140 {
        let program = loaded(&gpu, &kernel(value)).await?;
        assert_eq!([result(&program).await?, result(&program).await?], [value; 2]);
    }
    assert!((32..100).contains(&tables()?), "{} tables are loaded", tables()?);
    gpu.idle().await?;
    gpu.trim().await?;
    assert!(tables()? <= 1, "{} tables are loaded", tables()?);
    assert_eq!(result(&kept).await?, 1000);
    Ok(())
}

const PRINTS: &str = "modules::what_a_kernel_prints_shows_when_its_work_has_ended::cuda";

fn what_a_kernel_prints_shows_when_its_work_has_ended() -> Outcome {
    if !is_child() {
        let text = crate::harness::rerun(PRINTS, |child| child.arg("--nocapture"));
        let order =
            String::from_iter(text.split('@').skip(1).filter_map(|rest| rest.chars().next()));
        assert_eq!(order, "dh".repeat(40), "{text}");
        return Ok(());
    }
    let said = || {
        // SAFETY: null stands for all of C's streams.
        unsafe { libc::fflush(std::ptr::null_mut()) };
        println!("@host");
    };
    runtime().block_on(async {
        let kernel =
            Kernel::cuda("k", r#"__global__ void k(unsigned* y) { printf("@device\n"); *y = 1; }"#);
        let gpu = Executor::new()?;
        let (program, stream) = (loaded(&gpu, &kernel).await?, gpu.stream()?);
        let out = gpu.zeros::<u32>("out", 1).await?;
        for _ in 0..20 {
            result(&program).await.map(|_| said())?;
            // SAFETY: it writes one element.
            unsafe { stream.launch(&kernel, Grid::new(1, 1), [out.write()]) }?;
            stream.idle().await.map(|()| said())?;
        }
        Ok(())
    })
}
