//! Programs that take turns share one arena, and those that run together get one each.

use overlane::testing::Simulator;
use overlane::{
    Bindings, Buffer, Bytes, DeviceBuffer, ErrorKind, Executor, Graph, Op, PlanOptions, Program,
    Result, Run, RunOptions, Space, ops,
};

use crate::harness::{Outcome, Suite, all_returned, until};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        programs_that_take_turns_use_the_memory_of_the_largest,
        a_run_passes_one_that_is_held_if_there_is_room_and_else_waits,
        the_block_shrinks_when_its_largest_program_goes,
        a_load_that_is_refused_leaves_the_others_their_arena,
        programs_come_and_go_while_others_run,
        the_room_of_a_dropped_program_is_there_at_once,
        chunks_do_not_wait_for_the_block_that_a_later_run_has,
    );
    tests!(suite.on_simulator:
        queued_programs_pass_the_arena_on,
        a_larger_load_waits_for_the_runs_in_the_block,
        a_run_behind_a_gate_does_not_keep_the_block_from_shrinking,
        a_failed_allocation_costs_no_program_its_arena,
    );
}

const MIB: u64 = 1 << 20;

/// Fills an arena of some MiB with its state, adds that up, and adds 1 to the state.
struct Summer {
    program: Program,
    sum: Buffer<u32>,
    len: u32,
}

impl Summer {
    async fn load(gpu: &Executor, mib: u64, state: Option<&DeviceBuffer<u32>>) -> Result<Self> {
        let (mut graph, len) =
            (Graph::named(&format!("{mib} MiB")), (mib * MIB / 4) as usize - 4096);
        let (big, sum) = (graph.buffer::<u32>("big", len), graph.output::<u32>("sum", 1));
        let (slot, mut bindings) = (graph.slot::<u32>("state", 1), Bindings::new());
        graph.add(ops::fill(big, mib as u32))?;
        if let Some(state) = state {
            graph.add(ops::shift(slot, 1))?;
            bindings = bindings.bind(slot, state);
        }
        graph.add(ops::sum(big, sum))?;
        let plan = graph.plan_with(PlanOptions::new().lanes(1).check(true))?;
        assert!((mib * MIB * 9 / 10..=mib * MIB).contains(&plan.memory().device.get()));
        let program = gpu.load_with(plan, bindings).await?;
        Ok(Self { program, sum, len: len as u32 * mib as u32 })
    }

    async fn start(&self, options: RunOptions) -> Result<Run> {
        Ok(self.program.run_with(self.program.frame().await?, options))
    }

    async fn check(&self, run: Run) -> Outcome {
        assert_eq!(run.await?[self.sum], [self.len]);
        Ok(())
    }

    async fn run(&self) -> Outcome {
        self.check(self.start(RunOptions::new()).await?).await
    }

    fn bytes(&self) -> Bytes {
        self.program.plan().memory().device
    }
}

/// A run at a shut gate, for others to be held behind.
async fn gated(gpu: &Executor) -> Result<(overlane::Gate, Run)> {
    let mut graph = Graph::new();
    let gate = graph.add(Op::gate())?;
    let program = gpu.load(graph.plan()?).await?;
    let mut run = program.run(program.frame().await?);
    Ok((run.gate(gate)?, run))
}

async fn programs_that_take_turns_use_the_memory_of_the_largest(gpu: Executor) -> Outcome {
    gpu.set_budget(Space::Device, Bytes::new(5 * MIB)).await?;
    let mut all = Vec::new();
    for nth in 0..35 {
        all.push(Summer::load(&gpu, 2 + nth / 9, None).await?);
    }
    for _ in 0..3 {
        for summer in &all {
            summer.run().await?;
        }
    }
    let device = gpu.tracker().total(Space::Device);
    assert_eq!([device.bytes, device.peak_bytes], [all[34].bytes(); 2]);
    assert!(gpu.stats().replayed == 70 || gpu.stats().on_streams == 105 && !gpu.device().is_gpu());
    drop(all);
    all_returned(&gpu).await;
    Ok(())
}

async fn a_run_passes_one_that_is_held_if_there_is_room_and_else_waits(gpu: Executor) -> Outcome {
    let (large, small) = (Summer::load(&gpu, 4, None).await?, Summer::load(&gpu, 2, None).await?);
    for has_room in [true, false, true] {
        gpu.set_budget(Space::Device, Bytes::new(if has_room { 6 * MIB } else { 4 * MIB })).await?;
        let (gate, ahead) = gated(&gpu).await?;
        let held = large.start(RunOptions::new().after(&ahead)).await?;
        gpu.tracker().reset_peaks();
        if has_room {
            for _ in 0..3 {
                small.run().await?;
            }
            let peak = gpu.tracker().total(Space::Device).peak_bytes;
            assert_eq!(peak.get(), large.bytes().get() + small.bytes().get());
            assert_eq!(gpu.stats().device, large.bytes());
        }
        let (cancelled, behind) =
            (small.start(RunOptions::new()).await?, small.start(RunOptions::new()).await?);
        assert!(cancelled.cancel().await.is_err() || has_room);
        assert!(has_room || !behind.is_finished());
        gate.open();
        small.check(behind).await?;
        large.check(held).await?;
    }
    Ok(())
}

async fn the_block_shrinks_when_its_largest_program_goes(gpu: Executor) -> Outcome {
    gpu.set_budget(Space::Device, Bytes::new(8 * MIB)).await?;
    let small = Summer::load(&gpu, 2, None).await?;
    for _ in 0..5 {
        let large = Summer::load(&gpu, 8, None).await?;
        assert_error!(
            gpu.zeros::<u8>("more", MIB as usize).await,
            ErrorKind::OverBudget { .. },
            "arena of 8 MiB"
        );
        drop((large.start(RunOptions::new()).await?, large));
        let (buffer, run) =
            (gpu.zeros::<u8>("more", 6 << 20), small.start(RunOptions::new()).await?);
        let buffer = buffer.await?;
        small.check(run).await?;
        gpu.idle().await?;
        let live = gpu.tracker().leaks().into_iter().filter(|it| it.space == Space::Device);
        let mut owners = Vec::from_iter(live.map(|it| it.owner.to_string()));
        owners.sort();
        assert_eq!(owners, ["arena of 2 MiB", "more"]);
        drop(buffer);
    }
    Ok(())
}

async fn a_load_that_is_refused_leaves_the_others_their_arena(gpu: Executor) -> Outcome {
    gpu.set_budget(Space::Device, Bytes::new(5 * MIB)).await?;
    let loaded = Summer::load(&gpu, 3, None).await?;
    assert_error!(
        Summer::load(&gpu, 6, None).await,
        ErrorKind::OverBudget { .. },
        "arena of 3 MiB"
    );
    loaded.run().await?;
    // While the block is in use, a larger one has to fit beside it.
    let (gate, ahead) = gated(&gpu).await?;
    let held = loaded.start(RunOptions::new().after(&ahead)).await?;
    assert_error!(Summer::load(&gpu, 4, None).await, ErrorKind::OverBudget { .. });
    gpu.set_budget(Space::Device, Bytes::new(7 * MIB)).await?;
    let larger = Summer::load(&gpu, 4, None).await?;
    larger.run().await?;
    gate.open();
    loaded.check(held).await?;
    loaded.run().await?;
    assert_eq!(gpu.stats().device, larger.bytes());
    Ok(())
}

async fn programs_come_and_go_while_others_run(gpu: Executor) -> Outcome {
    let state = gpu.zeros::<u32>("state", 1).await?;
    let task =
        async |gpu: Executor, state: DeviceBuffer<u32>, seed| -> Result<u32, overlane::BoxError> {
            let (mut random, mut increments) = (fastrand::Rng::with_seed(seed), 0);
            for _ in 0..8 {
                let state = random.bool().then_some(&state);
                let (summer, mut runs) =
                    (Summer::load(&gpu, random.u64(2..5), state).await?, Vec::new());
                for _ in 0..random.usize(..4) {
                    runs.push(summer.start(RunOptions::new()).await?);
                    increments += u32::from(state.is_some());
                }
                for run in runs.into_iter().filter(|_| random.bool()) {
                    summer.check(run).await?;
                }
            }
            Ok(increments)
        };
    let tasks = (0..4).map(|seed| tokio::spawn(task(gpu.clone(), state.clone(), seed)));
    let mut total = 0;
    for increments in futures::future::join_all(tasks).await {
        total += increments??;
    }
    assert_eq!(state.download().await?, [total]);
    drop(state);
    all_returned(&gpu).await;
    Ok(())
}

async fn queued_programs_pass_the_arena_on(gpu: Executor, sim: Simulator) -> Outcome {
    let (state, mut all) = (gpu.zeros::<u32>("state", 1).await?, Vec::new());
    for _ in 0..12 {
        all.push(Summer::load(&gpu, 2, Some(&state)).await?);
    }
    let (stream, copy) = (gpu.stream()?, gpu.zeros::<u32>("copy", 1).await?);
    // With work between them, a run does not follow the one before it directly.
    for (has_work_between, max_arenas) in [(false, 1), (true, 3)] {
        gpu.tracker().reset_peaks();
        sim.pause(true);
        let (submitted, mut runs) = (gpu.stats().on_streams, Vec::new());
        for summer in &all {
            runs.push(summer.start(RunOptions::new()).await?);
            if has_work_between {
                stream.copy(&state, &copy)?;
                stream.copy(&copy, &state)?;
            }
        }
        until(|| has_work_between || gpu.stats().on_streams == submitted + 12).await;
        sim.pause(false);
        for (summer, run) in all.iter().zip(runs) {
            summer.check(run).await?;
        }
        assert!(gpu.tracker().total(Space::Device).peak_bytes.get() <= max_arenas * 2 * MIB);
    }
    assert_eq!(state.download().await?, [24]);
    Ok(())
}

async fn a_failed_allocation_costs_no_program_its_arena(gpu: Executor, sim: Simulator) -> Outcome {
    let small = Summer::load(&gpu, 2, None).await?;
    for call in 0..12 {
        gpu.trim().await?;
        sim.fail_after(call);
        drop(Summer::load(&gpu, 4, None).await);
        until(|| gpu.stats().device <= small.bytes()).await;
        gpu.idle().await?;
        sim.fail_after(u64::MAX / 2);
        small.run().await?;
        assert_eq!(gpu.stats().device, small.bytes());
    }
    Ok(())
}

async fn chunks_do_not_wait_for_the_block_that_a_later_run_has(gpu: Executor) -> Outcome {
    const ITEMS: usize = 1 << 20;
    let state = gpu.zeros::<u32>("state", 1).await?;
    let (summer, (gate, ahead)) = (Summer::load(&gpu, 8, Some(&state)).await?, gated(&gpu).await?);
    let first = summer.start(RunOptions::new().after(&ahead)).await?;
    let chunks = gpu.map_chunks(vec![1u32; ITEMS], vec![0u32; ITEMS], ITEMS, |chunk| {
        let (state, one) = (chunk.share(&state)?, chunk.graph.buffer::<u32>("one", 1));
        chunk.graph.copy(state, one)?;
        chunk.graph.copy(chunk.input, chunk.output)
    });
    let later = summer.start(RunOptions::new()).await?;
    gpu.set_budget(Space::Device, Bytes::new(8 * MIB)).await?;
    gate.open();
    // With no room it is refused, which ends its turn.
    drop(chunks.await);
    summer.check(first).await?;
    summer.check(later).await
}

async fn a_run_behind_a_gate_does_not_keep_the_block_from_shrinking(
    gpu: Executor,
    sim: Simulator,
) -> Outcome {
    gpu.set_budget(Space::Device, Bytes::new(8 * MIB)).await?;
    let (small, large) = (Summer::load(&gpu, 2, None).await?, Summer::load(&gpu, 8, None).await?);
    let (gate, ahead) = gated(&gpu).await?;
    sim.pause(true);
    drop((large.start(RunOptions::new()).await?, large));
    let buffer = gpu.zeros::<u8>("more", 6 << 20);
    let held = small.start(RunOptions::new().after(&ahead)).await?;
    sim.pause(false);
    let _buffer = buffer.await?;
    gate.open();
    small.check(held).await
}

async fn the_room_of_a_dropped_program_is_there_at_once(gpu: Executor) -> Outcome {
    let small = Summer::load(&gpu, 2, None).await?;
    for _ in 0..50 {
        gpu.set_budget(Space::Device, Bytes::new(8 * MIB)).await?;
        drop(Summer::load(&gpu, 8, None).await?);
        gpu.set_budget(Space::Device, Bytes::new(3 * MIB)).await?;
        drop(gpu.zeros::<u8>("more", 1 << 20).await?);
    }
    small.run().await
}

async fn a_larger_load_waits_for_the_runs_in_the_block(gpu: Executor, sim: Simulator) -> Outcome {
    gpu.set_budget(Space::Device, Bytes::new(4 * MIB)).await?;
    let small = Summer::load(&gpu, 3, None).await?;
    sim.pause(true);
    let run = small.start(RunOptions::new()).await?;
    let resume = async {
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        sim.pause(false);
    };
    tokio::join!(Summer::load(&gpu, 4, None), resume).0?.run().await?;
    small.check(run).await
}
