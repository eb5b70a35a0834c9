//! What submission does for speed changes no result: merged copies, shared lanes and priorities.

use std::time::Duration;

use overlane::{Executor, Graph, Grid, Kernel, Op, PlanOptions, Priority, ops};

use crate::harness::{Outcome, Suite, load, load_plan};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        hundreds_of_small_copies_of_any_size_and_alignment_arrive,
        a_long_segment_with_many_waits_is_submitted_by_several_threads,
        a_chain_is_right_when_a_length_empties_some_of_its_kernels,
    );
    tests!(suite.alone_on_cuda: a_program_with_priority_overtakes_one_that_fills_the_device);
}

async fn hundreds_of_small_copies_of_any_size_and_alignment_arrive(gpu: Executor) -> Outcome {
    let (mut graph, mut random) = (Graph::new(), fastrand::Rng::with_seed(3));
    let len = graph.length("len", 5000);
    let (source, target) =
        (graph.host::<u8>("source", 300 * 5100), graph.host::<u8>("target", 300 * 5100));
    let (device, mut ranges) = (graph.buffer::<u8>("device", 300 * 5100), Vec::new());
    for at in 0..300 {
        ranges.push((at * 5100 + random.usize(..32), (at % 7 > 0).then(|| random.usize(..5000))));
    }
    for (from, to) in [(source, device), (device, target)] {
        for &(start, fixed) in &ranges {
            let bytes = fixed.map_or(len.into(), overlane::Extent::from);
            graph.copy(from.range(start..).first(bytes), to.range(start..).first(bytes))?;
        }
    }
    let (program, mut frames) = (load(&gpu, &graph, 1).await?, Vec::new());
    for varying in [5000, 17, 0, 4999] {
        let (mut frame, mut expected) = (program.frame().await?, vec![0; target.len()]);
        frame.set_len(len, varying)?;
        random.fill(&mut frame[source]);
        for range in ranges.iter().map(|&(start, fixed)| start..start + fixed.unwrap_or(varying)) {
            expected[range.clone()].copy_from_slice(&frame[source][range]);
        }
        frames.push(program.run(frame).await?);
        assert!(frames.last().unwrap()[target] == expected, "length {varying}");
    }
    Ok(())
}

async fn a_long_segment_with_many_waits_is_submitted_by_several_threads(gpu: Executor) -> Outcome {
    let (mut graph, mut random) = (Graph::new(), fastrand::Rng::with_seed(4));
    let (cells, mut expected) = (graph.output::<u32>("cells", 32), [1u32; 32]);
    graph.add(ops::fill(cells, 1))?;
    for _ in 0..3000 {
        let at = [(); 3].map(|()| random.usize(..32));
        let [a, b, out] = at.map(|at| cells.range(at..=at));
        graph.add(ops::add(a, b, out))?;
        expected[at[2]] = expected[at[0]].wrapping_add(expected[at[1]]);
    }
    let program =
        load_plan(&gpu, graph.plan_with(PlanOptions::new().effort(Duration::ZERO))?).await?;
    assert!(program.plan().waits().len() > 500);
    for _ in 0..3 {
        assert_eq!(program.run(program.frame().await?).await?[cells], expected);
    }
    Ok(())
}

async fn a_chain_is_right_when_a_length_empties_some_of_its_kernels(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (len, x) = (graph.length("len", 1 << 18), graph.output::<u32>("x", 1 << 18));
    graph.add(ops::fill(x, 0))?;
    for _ in 0..20 {
        for op in [ops::shift(x, 1), ops::shift(x.range(1..), 10), ops::shift(x.first(len), 100)] {
            graph.add(op)?;
        }
    }
    let program = load(&gpu, &graph, 1).await?;
    for items in [1 << 18, 0, 1 << 18, 0] {
        let mut frame = program.frame().await?;
        frame.set_len(len, items)?;
        let (frame, extra) = (program.run(frame).await?, if items == 0 { 0 } else { 2000 });
        assert!(frame[x][0] == 20 + extra && frame[x][1..].iter().all(|&it| it == 220 + extra));
    }
    Ok(())
}

const WAVES: &str = r#"
__global__ void waves() {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - start < 1000000);
}"#;

async fn a_program_with_priority_overtakes_one_that_fills_the_device(gpu: Executor) -> Outcome {
    let mut programs = Vec::new();
    for (waves, priority) in [(200, Priority::Normal), (10, Priority::High)] {
        let (mut graph, grid) =
            (Graph::new(), Grid::new(2 * waves * gpu.device().processors, 1024));
        // SAFETY: it touches nothing.
        graph.add(unsafe { Op::launch(&Kernel::cuda("waves", WAVES), grid, ()) })?;
        programs
            .push(load_plan(&gpu, graph.plan_with(PlanOptions::new().priority(priority))?).await?);
    }
    for _ in 0..3 {
        let frames = (programs[0].frame().await?, programs[1].frame().await?);
        let long = programs[0].run(frames.0);
        tokio::time::sleep(Duration::from_millis(20)).await;
        programs[1].run(frames.1).await?;
        assert!(!long.is_finished());
        long.await?;
    }
    Ok(())
}
