//! Loops and branches mean the same in a recording, on streams and on the CPU.

use overlane::{Buffer, ErrorKind, Executor, Graph, GraphFile, Op, PlanOptions, RunOptions, ops};

use crate::harness::{Outcome, Suite, load, load_plan};

pub fn register(suite: &mut Suite) {
    tests!(suite.plain:
            a_body_that_cannot_run_is_refused_and_changes_nothing,
            a_loop_follows_only_what_its_body_conflicts_with,
    a_body_may_use_a_buffer_up_to_several_multiples_of_a_length,
        );
    tests!(suite.everywhere:
        a_loop_ends_at_its_flag_or_its_limit_and_profiles_as_one_op,
        nested_loops_and_branches_agree_with_plain_rust,
        a_body_follows_lengths_slots_and_frames,
        independent_loops_in_one_body_end_in_every_run,
    );
    tests!(suite.alone_on_cuda: a_body_with_next_to_nothing_in_it_lasts_many_turns);
}

fn a_body_that_cannot_run_is_refused_and_changes_nothing() -> Outcome {
    let mut graph = Graph::new();
    let (flag, x, host) =
        (graph.input::<u32>("flag", 2), graph.output::<u32>("x", 1), graph.host::<u32>("h", 1));
    let (one, before) = (flag.first(1), format!("{graph:?}"));
    for op in [Op::host((), || ()), Op::gate(), Op::checkpoint([x.read()])] {
        assert_error!(
            graph.repeat("l", 2, |body| body.add(op.named("misfit"))),
            ErrorKind::Invalid { .. },
            "`misfit`",
            "stays on the device"
        );
    }
    assert_error!(
        graph.when("w", flag, |_| Ok(())),
        ErrorKind::ShapeMismatch { .. },
        "`w`",
        "2 elements"
    );
    assert_error!(graph.when("w", host, |_| Ok(())), ErrorKind::WrongSpace { .. });
    assert_error!(
        graph.when("w", Graph::new().buffer("f", 1), |_| Ok(())),
        ErrorKind::Foreign { .. }
    );
    assert_error!(graph.repeat("l", 2, |body| Ok(std::mem::take(body))), ErrorKind::Foreign { .. });
    assert_error!(
        graph.when("w", one, |body| Ok(body.output::<u8>("stale", 1))),
        ErrorKind::Invalid { .. },
        "outputs outside"
    );
    let reads_last_turn = |body: &mut Graph| {
        let own = body.buffer::<u32>("own", 1);
        body.add(ops::shift(own, 1))
    };
    assert_error!(graph.repeat("l", 2, reads_last_turn), ErrorKind::Unwritten { .. }, "`own`");
    assert_eq!(format!("{graph:?}"), before);

    let mut escaped = None;
    graph.when("maybe", one, |body| {
        let own = *escaped.insert(body.buffer::<u32>("own", 1));
        body.add(ops::fill(own, 1))?;
        body.copy(own, x)
    })?;
    assert_error!(graph.copy(escaped.unwrap(), x), ErrorKind::Invalid { .. }, "`own`", "outside");
    // With no turn, `x` would be downloaded unwritten.
    assert_error!(graph.plan(), ErrorKind::Unwritten { .. }, "`maybe`", "`x`");
    Ok(())
}

fn a_loop_follows_only_what_its_body_conflicts_with() -> Outcome {
    let mut graph = Graph::new();
    let (x, host) = (graph.buffer::<u32>("x", 4), graph.host::<u32>("host", 1));
    let cell = |at: usize| x.range(at..=at);
    let fills = [0, 1, 2].map(|at| graph.add(ops::fill(cell(at), 1)).unwrap());
    let node = graph.repeat("loop", 3, |body| {
        body.add(ops::add(cell(0), cell(2), cell(3)))?;
        body.copy(cell(3), cell(0))?;
        body.copy(cell(3), host)
    })?;
    let (reads_read, reads_written) =
        (graph.copy(cell(2), cell(1))?, graph.add(ops::shift(cell(3), 1))?);
    let edges = [
        (fills[0], node),
        (fills[1], node),
        (fills[2], node),
        (node, reads_read),
        (node, reads_written),
    ];
    assert_eq!(
        edges.map(|(from, to)| graph.dag().contains_edge(from, to)),
        [true, false, true, false, true]
    );
    let file = GraphFile::parse(graph.to_json()?.as_bytes())?;
    assert_eq!(file.plan(PlanOptions::new())?.critical_path(), graph.plan()?.critical_path());
    Ok(())
}

async fn a_loop_ends_at_its_flag_or_its_limit_and_profiles_as_one_op(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (left, sum) = (graph.input::<u32>("left", 1), graph.output::<u32>("sum", 1));
    let step = graph.scalar::<u32>("step", ..);
    graph.add(ops::fill(sum, 0))?;
    let node = graph.repeat_while("count down", left, 300, |body| {
        body.add(ops::shift(left, u32::MAX))?;
        body.add(ops::shift(sum, step))
    })?;
    graph.repeat("never", 0, |body| body.add(ops::fill(sum, 0)))?;
    graph.repeat("empty", 1000, |_| Ok(()))?;
    for replay in [true, false] {
        let program =
            load_plan(&gpu, graph.plan_with(PlanOptions::new().replay(replay).check(true))?)
                .await?;
        let on_streams = gpu.stats().on_streams;
        for (nth, (start, by)) in
            [(7, 2), (0, 2), (1000, 3), (1, 5), (300, 5)].into_iter().enumerate()
        {
            let mut frame = program.frame().await?;
            frame[left][0] = start;
            frame.set(step, by)?;
            let frame = program.run_with(frame, RunOptions::new().profile(nth % 2 == 0)).await?;
            assert_eq!(frame[sum], [start.min(300) * by]);
            assert_eq!(frame.turns(node)?, u64::from(start.min(300)));
            if nth % 2 == 0 {
                let profile = frame.profile().await?;
                let turns = Vec::from_iter(profile.ops().filter_map(|op| op.turns()));
                assert_eq!((turns, profile.ops().len()), (vec![start.min(300).into(), 0, 1000], 6));
                assert!(profile.ops().any(|op| op.node() == node && op.name() == "count down"));
                assert!(profile.to_trace().contains("\"turns\":1000"));
            }
        }
        if gpu.device().is_gpu() {
            assert_eq!(gpu.stats().on_streams - on_streams, if replay { 0 } else { 5 });
        }
    }
    Ok(())
}

/// A step of a seeded program on the cells of one buffer and on buffers of its own.
enum Step {
    Mix([usize; 3]),
    Loop { flag: Option<usize>, most: u64, body: Vec<Step> },
}

const CELLS: usize = 6;

fn steps(random: &mut fastrand::Rng, depth: u32) -> Vec<Step> {
    let step = |random: &mut fastrand::Rng| match random.u8(..5) {
        kind @ 0..2 if depth < 3 => Step::Loop {
            flag: (kind == 0).then(|| random.usize(..CELLS)),
            most: random.u64(..4),
            body: steps(random, depth + 1),
        },
        _ => Step::Mix([(); 3].map(|()| random.usize(..CELLS))),
    };
    (0..random.usize(1..6)).map(|_| step(random)).collect()
}

/// Cells keep only their top two bits, so flags are often 0.
const SCALE: u32 = 1 << 30;

fn build(graph: &mut Graph, cells: &[Buffer<u32>], steps: &[Step]) -> overlane::Result<()> {
    steps.iter().try_for_each(|step| match step {
        Step::Mix(at) => {
            let ([a, b, out], sum) = (at.map(|at| cells[at]), graph.buffer::<u32>("sum", 1));
            graph.add(ops::add(a, b, sum))?;
            graph.add(ops::shift(sum, SCALE))?;
            graph.copy(sum, out).map(drop)
        }
        Step::Loop { flag: None, most, body } => {
            graph.repeat("for", *most, |it| build(it, cells, body)).map(drop)
        }
        Step::Loop { flag: Some(flag), most, body } => {
            graph.repeat_while("while", cells[*flag], *most, |it| build(it, cells, body)).map(drop)
        }
    })
}

fn evaluate(cells: &mut [u32; CELLS], steps: &[Step]) {
    for step in steps {
        match step {
            &Step::Mix([a, b, out]) => {
                cells[out] = cells[a].wrapping_add(cells[b]).wrapping_add(SCALE)
            }
            Step::Loop { flag, most, body } => {
                for _ in 0..*most {
                    if flag.is_some_and(|flag| cells[flag] == 0) {
                        break;
                    }
                    evaluate(cells, body);
                }
            }
        }
    }
}

async fn nested_loops_and_branches_agree_with_plain_rust(gpu: Executor) -> Outcome {
    for seed in 0..24 {
        let (mut random, mut graph) = (fastrand::Rng::with_seed(seed), Graph::new());
        let (steps, cells) =
            (steps(&mut random, 0), [(); CELLS].map(|()| graph.input::<u32>("cell", 1)));
        build(&mut graph, &cells, &steps)?;
        let out = graph.output::<u32>("out", CELLS);
        (0..CELLS).try_for_each(|at| graph.copy(cells[at], out.range(at..=at)).map(drop))?;
        let mut options = PlanOptions::new().check(true);
        if let (ErrorKind::Budget { least, .. }, 0) =
            (graph.plan_with(options.clone().budget(0)).unwrap_err().kind(), seed % 2)
        {
            options = options.budget(*least);
        }
        let program = load_plan(&gpu, graph.plan_with(options)?).await?;
        for turn in 0..3 {
            let (mut values, mut frame) =
                ([(); CELLS].map(|()| random.u32(..4) * SCALE), program.frame().await?);
            cells.iter().zip(values).for_each(|(&cell, value)| frame[cell][0] = value);
            evaluate(&mut values, &steps);
            let frame = program.run_with(frame, RunOptions::new().debug(turn == 2)).await?;
            assert_eq!(frame[out], values, "seed {seed}, turn {turn}");
        }
    }
    Ok(())
}

async fn a_body_follows_lengths_slots_and_frames(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let len = graph.length("len", 100_000);
    let (flag, state, host) = (
        graph.slot::<u32>("flag", 1),
        graph.slot::<u32>("state", 100_000),
        graph.host::<u32>("host", len),
    );
    graph.repeat_while("add", flag, 3, |body| {
        let staged = body.buffer::<u32>("staged", len);
        body.copy(host, staged)?;
        body.add(ops::add(staged, state.first(len), state.first(len)))
    })?;
    let (program, mut frames) = (load(&gpu, &graph, 1).await?, Vec::new());
    for (is_set, items) in [(1, 5), (1, 0), (0, 7), (1, 100_000), (1, 1)] {
        let (flags, values) =
            (gpu.upload("flag", vec![is_set]).await?, gpu.zeros("state", 100_000).await?);
        let mut frame = program.frame().await?;
        frame.set_len(len, items)?;
        frame[host].fill(2);
        frame.bind(flag, &flags)?;
        frame.bind(state, &values)?;
        frames.push(program.run(frame).await?);
        let expected =
            Vec::from_iter((0..100_000).map(|at| if at < items { 6 * is_set } else { 0 }));
        assert!(values.download().await? == expected, "{items} items");
    }
    // A copy engine's node cannot be switched off, so an empty copy is another shape.
    let stats = gpu.stats();
    let new_shapes = stats.why_on_streams.count(overlane::profile::ReplayMiss::NewShape);
    let is_cpu = !gpu.device().is_gpu() && stats.replayed == 0;
    assert!(is_cpu || (stats.on_streams, new_shapes) == (1, 1), "{stats:?}");
    Ok(())
}

async fn a_body_with_next_to_nothing_in_it_lasts_many_turns(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (len, x) = (graph.length("len", 1), graph.output::<u32>("x", 2));
    graph.add(ops::fill(x, 0))?;
    let bodies = [
        None,
        Some(Op::barrier()),
        Some(ops::shift(x.first(len), 1)),
        Some(ops::fill(x.first(1), 0)),
        Some(ops::shift(x.range(1..), 1)),
    ];
    for op in bodies {
        graph.repeat("loop", 2000, |body| op.map(|op| body.add(op)).transpose())?;
    }
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    frame.set_len(len, 0)?;
    for _ in 0..60 {
        frame = program.run(frame).await?;
        assert_eq!(frame[x], [0, 2000]);
    }
    Ok(())
}

fn a_body_may_use_a_buffer_up_to_several_multiples_of_a_length() -> Outcome {
    let mut graph = Graph::new();
    let len = graph.length("len", 8);
    let x = graph.input::<u32>("x", len * 2);
    graph.repeat("loop", 2, |body| {
        body.add(ops::shift(x.first(len), 1))?;
        body.add(ops::scale(x, 2))
    })?;
    Ok(graph.plan()?.check()?)
}

async fn independent_loops_in_one_body_end_in_every_run(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let counts = [(); 3].map(|()| graph.input::<u32>("count", 1));
    graph.repeat("outer", 4, |body| {
        let inner =
            |count| body.repeat("inner", 5, |body| body.add(ops::shift(count, 1))).map(drop);
        counts.into_iter().try_for_each(inner)
    })?;
    let totals = graph.output::<u32>("totals", 3);
    for (at, count) in counts.into_iter().enumerate() {
        graph.copy(count, totals.at(at, 1))?;
    }
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    for _ in 0..if gpu.device().is_gpu() { 2000 } else { 3 } {
        frame = program.run(frame).await?;
        assert_eq!(frame[totals], [20; 3]);
    }
    Ok(())
}
