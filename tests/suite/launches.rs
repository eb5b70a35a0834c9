//! Launches beyond a list of pointers and numbers: structs, tensor maps, whole grids that work together,
//! and kernels that wait for themselves.

use std::sync::LazyLock;

use overlane::args::Arg;
use overlane::testing::{check_signatures, is_chained};
use overlane::{
    BlockTask, ErrorKind, Executor, Graph, Grid, Kernel, Module, Op, PlanOptions, Rows, Struct,
    TensorMap,
};

use crate::harness::{Outcome, Suite, load, load_plan};

pub fn register(suite: &mut Suite) {
    tests!(suite.plain: arguments_that_cannot_be_passed_are_refused);
    let has_toolkit = suite.has_toolkit();
    let name = "launches::a_kernel_with_its_own_wait_leaves_the_others_theirs";
    suite.add(name, has_toolkit, a_kernel_with_its_own_wait_leaves_the_others_theirs);
    tests!(suite.everywhere:
        a_struct_follows_scalars_lengths_and_bindings,
        a_tensor_map_follows_its_view,
        a_cooperative_grid_can_synchronise,
        an_early_read_never_meets_a_write,
    );
    tests!(suite.on_cuda: a_cluster_can_have_16_blocks, loading_refuses_a_wrong_struct_or_too_many_blocks);
}

pub static MODULE: LazyLock<Module> = LazyLock::new(|| Module::cuda(include_str!("launches.cu")));

fn add_early() -> Kernel {
    let twin = |to: &mut [u32], early: &[u32], _: u32| to[0] = to[0].wrapping_add(early[0]);
    // SAFETY: it waits before it touches `to`.
    unsafe { MODULE.kernel("add_early").twin(twin).waits_itself() }
}

fn arguments_that_cannot_be_passed_are_refused() -> Outcome {
    let mut graph = Graph::new();
    let (x, kernel) = (graph.slot::<u32>("x", 64 * 64), MODULE.kernel("beside"));
    let map = |shape, tile| TensorMap::new(x.read(), shape, tile);
    let refused: [(Arg, &str); 9] = [
        (x.read().early().into(), "`waits_itself`"),
        (x.update().early().into(), "only a read"),
        (Struct::new([1u8]).align(24).into(), "aligned to 24"),
        (Struct::new([Struct::int(1 << 31)]).into(), "an `int`"),
        (map([64, 32], [8, 8]).into(), "a tensor map of [64, 32]"),
        (map([2048, 2], [8, 4]).into(), "multiple of 16"),
        (map([64, 64], [512, 4]).into(), "1 to 256"),
        (map([64, 64], [8, 16]).swizzle(32).into(), "span of its swizzle"),
        (Struct::new((x.read(), x.range(4..8).write())).into(), "overlaps"),
    ];
    // SAFETY: nothing runs.
    unsafe {
        for (argument, words) in refused {
            assert_error!(graph.launch(&kernel, Grid::new(1, 1), [argument]), _, words);
        }
        let task = Op::task(&BlockTask::cuda("t", ""), [Struct::new([x.read()])]);
        assert_error!(graph.add(task), ErrorKind::Invalid { .. }, "only a kernel");
    }
    assert_eq!(graph.dag().node_count(), 0);
    Ok(())
}

fn a_kernel_with_its_own_wait_leaves_the_others_theirs() -> Outcome {
    assert!(is_chained(&MODULE.kernel("beside"))? && !is_chained(&MODULE.kernel("add_early"))?);
    let mut graph = Graph::new();
    let x = graph.slot::<u32>("x", 1);
    // SAFETY: nothing runs.
    unsafe {
        graph.launch(
            &MODULE.kernel("nested"),
            Grid::new(1, 1),
            (1u32, Struct::new([x.read()]), 1f32),
        )
    }?;
    assert_error!(check_signatures(&graph), ErrorKind::Arguments { .. }, "argument 3");
    Ok(())
}

async fn a_struct_follows_scalars_lengths_and_bindings(gpu: Executor) -> Outcome {
    let twin = |before: u32,
                shift: u8,
                to: &mut [u32],
                _: i32,
                from: &[u32],
                skip: usize,
                factor: u32,
                after: u32| {
        to.iter_mut()
            .zip(&from[skip..])
            .for_each(|(to, from)| *to = ((from * factor) << shift) + before - after);
    };
    let mut graph = Graph::new();
    let (len, skip) = (graph.length("len", 32), graph.length("skip", 8));
    let (shift, factor) = (graph.scalar::<u8>("shift", ..), graph.scalar::<u32>("factor", ..));
    let (from, to) = (graph.slot::<u32>("from", 40), graph.output::<u32>("to", len));
    let span = Struct::new((to.write(), Struct::int(len)));
    let nested = Struct::new((shift, span, from.read(), skip, factor));
    // SAFETY: it writes `len` elements, and reads within 40.
    unsafe {
        graph.launch(&MODULE.kernel("nested").twin(twin), Grid::new(1, 32), (5u32, nested, factor))
    }?;
    let (program, mut random) = (load(&gpu, &graph, 1).await?, fastrand::Rng::with_seed(1));
    for run in 0..10 {
        let data = Vec::from_iter((0..40).map(|_| random.u32(1..1000)));
        let (count, skipped, by) = (random.usize(..=32), random.usize(..=8), random.u32(..5));
        let mut frame = program.frame().await?;
        frame.bind(from, &gpu.upload("from", data.clone()).await?)?;
        frame.set_len(len, count).and(frame.set_len(skip, skipped))?;
        frame.set(shift, run).and(frame.set(factor, by))?;
        let expected =
            Vec::from_iter(data[skipped..][..count].iter().map(|it| ((it * by) << run) + 5 - by));
        assert_eq!(program.run(frame).await?[to], expected);
    }
    assert!(!gpu.device().is_gpu() || gpu.stats().replayed >= 6, "{:?}", gpu.stats());
    Ok(())
}

async fn a_tensor_map_follows_its_view(gpu: Executor) -> Outcome {
    fn tile(first: i32, rows: Rows<u32>, to: &mut [u32]) {
        to.fill(0);
        rows.iter()
            .skip(first as usize)
            .zip(to.chunks_mut(16))
            .for_each(|(row, to)| to.copy_from_slice(&row[16..]));
    }
    let mut graph = Graph::new();
    let (rows, first) = (graph.length("rows", 16), graph.scalar::<i32>("first", ..));
    let matrix = graph.slot::<u32>("matrix", 16 * 40);
    let map =
        TensorMap::new(matrix.region(40, 0..16, 4..36).rows(0, rows).read(), [16, 32], [8, 16]);
    let outputs = ["alone", "in a struct"].map(|name| graph.output::<u32>(name, 128));
    let [alone, in_struct] = ["tile", "tile_in_struct"].map(|name| MODULE.kernel(name).twin(tile));
    // SAFETY: each loads one tile through the map, and writes 128 elements.
    unsafe {
        graph.launch(&alone, Grid::new(1, 128), (first, map.clone(), outputs[0].write()))?;
        graph.launch(
            &in_struct,
            Grid::new(1, 128),
            [Struct::new((first, map, outputs[1].write()))],
        )?;
    }
    let program = load(&gpu, &graph, 1).await?;
    let data = |base: u32| Vec::from_iter(base..base + 640);
    let buffers = [gpu.upload("a", data(0)).await?, gpu.upload("b", data(1000)).await?];
    for run in 0..24 {
        let (which, count, start) = (run % 2, [16, 9][run / 2 % 2], run % 7);
        let mut frame = program.frame().await?;
        frame.bind(matrix, &buffers[which])?;
        frame.set_len(rows, count).and(frame.set(first, start as i32))?;
        let at = |row: usize, column: usize| {
            if row < count { 1000 * which + 40 * row + 20 + column } else { 0 }
        };
        let expected = Vec::from_iter((0..128).map(|i| at(start + i / 16, i % 16) as u32));
        let frame = program.run(frame).await?;
        assert_eq!(outputs.map(|it| frame[it].to_vec()), [expected.clone(), expected]);
    }
    assert!(!gpu.device().is_gpu() || gpu.stats().replayed >= 8, "{:?}", gpu.stats());
    Ok(())
}

fn rotate() -> Kernel {
    MODULE.kernel("rotate").twin(|to: &mut [u32], scratch: &mut [u32], salt: u32| {
        (0..).zip(&mut *scratch).for_each(|(at, it)| *it = at + salt);
        to.copy_from_slice(scratch);
        to.rotate_left(1);
    })
}

async fn a_cooperative_grid_can_synchronise(gpu: Executor) -> Outcome {
    for is_in_loop in [false, true] {
        let mut graph = Graph::new();
        let (blocks, salt) = (graph.length("blocks", 64), graph.scalar::<u32>("salt", ..));
        let to = graph.output::<u32>("to", blocks);
        graph.add(overlane::ops::fill(to, 0))?;
        let add = |graph: &mut Graph| {
            let (scratch, grid) =
                (graph.buffer::<u32>("scratch", blocks), Grid::new(blocks, 32).cooperative());
            // SAFETY: each block writes one element of each.
            unsafe { graph.launch(&rotate(), grid, (to.write(), scratch.write(), salt)) }.map(drop)
        };
        if is_in_loop { graph.repeat("twice", 2, add).map(drop) } else { add(&mut graph) }?;
        let (program, before) = (load(&gpu, &graph, 1).await?, gpu.stats().replayed);
        for run in 0..12 {
            let (mut frame, count) = (program.frame().await?, [64, 5][run as usize % 2]);
            frame.set_len(blocks, count as usize).and(frame.set(salt, run))?;
            assert_eq!(
                program.run(frame).await?[to],
                Vec::from_iter((1..=count).map(|it| it % count + run))
            );
        }
        assert!(!gpu.device().is_gpu() || gpu.stats().replayed >= before + 6, "{:?}", gpu.stats());
    }
    Ok(())
}

/// One lane of slow kernels that all signal at once. Each reads early what an earlier one has written,
/// and some are switched off.
async fn an_early_read_never_meets_a_write(gpu: Executor) -> Outcome {
    const WORDS: usize = 6;
    let (kernel, mut random, mut graph) = (add_early(), fastrand::Rng::with_seed(2), Graph::new());
    let (given, on) = (graph.input::<u32>("given", WORDS), graph.length("on", 1));
    let words = graph.output::<u32>("words", WORDS);
    graph.copy(given, words)?;
    let steps = Vec::from_iter((0..200).map(|_| {
        let to = random.usize(..WORDS);
        (to, (to + random.usize(1..WORDS)) % WORDS, random.u8(..5) == 0)
    }));
    for &(to, from, is_optional) in &steps {
        let grid = if is_optional { Grid::new(on, 1) } else { Grid::new(1, 1) };
        let args = (words.at(to, 1).update(), words.at(from, 1).read().early(), 10u32);
        // SAFETY: it touches one element of each.
        unsafe { graph.launch(&kernel, grid, args) }?;
    }
    let program = load_plan(&gpu, graph.plan_with(PlanOptions::new().lanes(1))?).await?;
    for run in 0..8 {
        let (mut frame, mut expected) =
            (program.frame().await?, [(); WORDS].map(|()| random.u32(..)));
        frame[given].copy_from_slice(&expected);
        frame.set_len(on, run % 2)?;
        for &(to, from, _) in steps.iter().filter(|step| !step.2 || run % 2 == 1) {
            expected[to] = expected[to].wrapping_add(expected[from]);
        }
        assert_eq!(program.run(frame).await?[words], expected);
    }
    Ok(())
}

async fn a_cluster_can_have_16_blocks(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let sizes = graph.output::<u32>("sizes", 32);
    // SAFETY: each block writes one element.
    unsafe {
        graph.launch(&MODULE.kernel("cluster_size"), Grid::new(32, 1).cluster(16), [sizes.write()])
    }?;
    let program = load(&gpu, &graph, 1).await?;
    for _ in 0..3 {
        assert_eq!(program.run(program.frame().await?).await?[sizes], [16; 32]);
    }
    assert_eq!(gpu.stats().replayed, 2);
    Ok(())
}

async fn loading_refuses_a_wrong_struct_or_too_many_blocks(gpu: Executor) -> Outcome {
    let load = async |name, grid, args: &dyn Fn(&mut Graph) -> Vec<Arg>| {
        let mut graph = Graph::new();
        let args = args(&mut graph);
        // SAFETY: nothing runs.
        unsafe { graph.launch(&MODULE.kernel(name), grid, args) }?;
        gpu.load(graph.plan()?).await
    };
    let view = |graph: &mut Graph| Arg::from(graph.slot::<u32>("x", 1).update());
    let short =
        |graph: &mut Graph| vec![1u32.into(), Struct::new([view(graph)]).into(), 1u32.into()];
    assert_error!(
        load("nested", Grid::new(1, 1), &short).await,
        ErrorKind::Arguments { .. },
        "argument 2",
        "48 bytes"
    );
    let three = |graph: &mut Graph| vec![view(graph), view(graph), 1u32.into()];
    let crowd = Grid::new(100_000, 1024).cooperative();
    assert_error!(load("rotate", crowd, &three).await, ErrorKind::Limit { .. }, "cooperative");
    Ok(())
}
