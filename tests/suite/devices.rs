//! One graph on several devices.

use std::time::Duration;

use cudarc::driver::{CudaContext, DriverError, sys};
use overlane::interop::cudarc_0_19;
use overlane::profile::OpKind;
use overlane::testing::{Simulator, reading_stale_replicas, without_each_wait};
use overlane::{
    Bindings, Bytes, Device, DeviceGroup, ErrorKind, Executor, Graph, GraphFile, Op, Plan,
    PlanOptions, Profile, Resident, RunOptions, Space, devices, ops,
};

use crate::harness::{Outcome, Suite, runtime};
use crate::random::Case;

/// Makes a group of that many devices.
type Open = fn(usize) -> overlane::Result<DeviceGroup>;

pub fn register(suite: &mut Suite) {
    tests!(suite.plain:
        work_follows_its_data_and_the_load,
        branches_stay_together_unless_they_are_worth_the_copies,
        tiles_move_whole_and_once,
        the_checker_refuses_a_missing_wait_and_a_stale_replica,
        placements_survive_a_graph_file,
        placements_and_groups_that_make_no_sense_are_refused,
    );
    on_groups(
        suite,
        "devices::random_graphs_give_the_bytes_of_one_device",
        random_graphs_give_the_bytes_of_one_device,
    );
    on_groups(
        suite,
        "devices::slots_stay_on_their_devices_and_end_up_to_date",
        slots_stay_on_their_devices_and_end_up_to_date,
    );
    on_groups(
        suite,
        "devices::each_device_has_its_own_peak_budget_and_lanes",
        each_device_has_its_own_peak_budget_and_lanes,
    );
    tests!(suite.on_simulator: a_fault_fails_the_run_and_keeps_its_frame, any_device_can_shut_a_gated_run_down);
}

fn on_groups(
    suite: &mut Suite,
    name: &str,
    test: impl AsyncFn(Open) -> Outcome + Copy + Send + 'static,
) {
    fn of(
        executors: impl Iterator<Item = overlane::Result<Executor>>,
    ) -> overlane::Result<DeviceGroup> {
        DeviceGroup::new(executors.collect::<overlane::Result<Vec<_>>>()?)
    }
    let gpus = devices::count().unwrap_or(0);
    let kinds: [(&str, bool, Open); 5] = [
        ("cpu", true, |count| of((0..count).map(|_| Executor::open(Device::Cpu)))),
        ("sim", true, |count| {
            let simulator = Simulator::new(count as u64);
            of((0..count).map(|_| Ok(simulator.executor(1 << 30))))
        }),
        ("cuda", gpus > 0, |count| of((0..count).map(|_| Executor::open(Device::Cuda(0))))),
        // Two contexts do not see each other's memory, like cards with no peer access.
        ("cuda_contexts", gpus > 0, |count| {
            let apart = || cudarc_0_19::executor(&second_context().unwrap());
            of((0..count).map(|at| if at == 1 { apart() } else { Executor::open(Device::Cuda(0)) }))
        }),
        ("two_gpus", gpus > 1, |count| {
            of((0..count).map(|at| Executor::open(Device::Cuda(at % 2))))
        }),
    ];
    for (kind, can_run, open) in kinds {
        let trial = move || runtime().block_on(test(open));
        match kind {
            "two_gpus" => suite.only_if(&format!("{name}::{kind}"), can_run, trial),
            _ => suite.add(&format!("{name}::{kind}"), can_run, trial),
        }
    }
}

fn second_context() -> Result<std::sync::Arc<CudaContext>, DriverError> {
    let (device, mut raw) = (CudaContext::new(0)?.cu_device(), std::ptr::null_mut());
    // SAFETY: the new context is handed over, and is current on no thread.
    unsafe {
        sys::cuCtxCreate_v4(&mut raw, std::ptr::null_mut(), 0, device).result()?;
        sys::cuCtxPopCurrent_v2(&mut raw).result()?;
        CudaContext::from_raw_context(0, device, raw)
    }
}

fn on(devices: usize) -> PlanOptions {
    PlanOptions::new().devices(devices).check(true)
}

fn added(plan: &Plan, graph: &Graph) -> Vec<String> {
    let ops = plan.dag().node_weights().skip(graph.dag().node_count());
    ops.map(|op| op.name().split(" #").next().unwrap().to_owned()).collect()
}

async fn random_graphs_give_the_bytes_of_one_device(open: Open) -> Outcome {
    let (group, mut spilling) = (open(8)?, 0);
    for seed in 0..96 {
        let count = 1 + seed as usize / 2 % 8;
        let case = if seed % 3 == 0 { Case::new(seed) } else { Case::scattered(seed, count) };
        let mut options = group
            .plan_options()
            .devices(count)
            .check(true)
            .lanes(1 + seed as usize % 5)
            .effort(Duration::ZERO);
        if seed / 16 % 2 == 1 {
            options = options.peer_to_peer(false);
        }
        if seed >= 64 {
            options = options.budget(Bytes::new(9000));
        }
        let plan =
            case.graph.plan_with(options).map_err(|error| format!("seed {seed}: {error}"))?;
        spilling +=
            usize::from(plan.memory().budget.as_ref().is_some_and(|it| it.spilled.get() > 0));
        assert!(seed < 64 || plan.memory().devices.iter().all(|it| it.peak.get() <= 9000));
        let program = group.load(plan).await?;
        for run in 0..3 {
            let options = RunOptions::new().debug(run == 2 && seed % 5 == 0);
            assert!(case.is_right(&program, run, options).await?, "seed {seed}, run {run}");
        }
    }
    assert!(spilling > 10, "{spilling}");
    Ok(())
}

async fn slots_stay_on_their_devices_and_end_up_to_date(open: Open) -> Outcome {
    let (group, mut graph) = (open(3)?, Graph::new());
    let (len, state, step) = (
        graph.length("len", 100_000),
        graph.slot::<u32>("state", 100_000),
        graph.slot::<u32>("step", 100_000),
    );
    graph.place(state, 1)?;
    graph.add(ops::add(state, step, state).on(2))?;
    graph.repeat("thrice", 3, |body| body.add(ops::shift(state, 10)))?;
    graph.add(ops::fill(state.first(len), 7).on(0))?;
    let [first, second, _] = group.executors() else { unreachable!() };
    let (ours, ones) = (
        second.zeros::<u32>("state", 100_000).await?,
        first.upload("step", vec![1; 100_000]).await?,
    );
    let plan = graph.plan_with(group.plan_options().check(true).in_flight(2))?;
    assert_eq!(plan.dag().node_weights().take(3).map(Op::device).collect::<Vec<_>>(), [2, 1, 0]);
    assert_error!(
        group.load_with(plan.clone(), Bindings::new().bind(state, &ones)).await,
        ErrorKind::Foreign { .. }
    );

    let program = group.load_with(plan, Bindings::new().bind(step, &ones)).await?;
    for _ in 0..4 {
        let mut frame = program.frame().await?;
        frame.bind(state, &ours)?;
        frame.set_len(len, 5)?;
        drop(program.run(frame));
    }
    assert!(ours.download().await? == [vec![7; 5], vec![124; 99_995]].concat());
    Ok(())
}

/// Independent chains, each from an input to an output.
fn chains(count: usize, len: usize) -> overlane::Result<Graph> {
    let mut graph = Graph::new();
    for _ in 0..count {
        let (x, y) = (graph.input::<f32>("x", len), graph.output::<f32>("y", len));
        for op in [ops::shift(x, 1.0), ops::scale(x, 2.0), ops::add(x, x, y)] {
            graph.add(op.cost(Duration::from_millis(1)))?;
        }
    }
    Ok(graph)
}

async fn each_device_has_its_own_peak_budget_and_lanes(open: Open) -> Outcome {
    let (group, mut graph) = (open(2)?, chains(4, 1 << 18)?);
    let (x, sum) = (graph.buffer::<f32>("x", 1 << 18), graph.output::<f32>("sum", 1));
    graph.add(ops::fill(x, 1.0).on(1))?;
    graph.add(ops::sum(x, sum).on(0).named("last"))?;
    let plan = graph.plan_with(group.plan_options().in_flight(2).lanes(3))?;
    let peaks = Vec::from_iter(plan.memory().devices.iter().map(|it| it.peak));
    let second = &group.executors()[1];
    second.set_budget(Space::Device, Bytes::new(peaks[1].get() - 256)).await?;
    assert_error!(group.load(plan.clone()).await, ErrorKind::OverBudget { .. });
    second.set_budget(Space::Device, peaks[1]).await?;
    let program = group.load(plan).await?;
    assert_eq!(Vec::from_iter(group.executors().iter().map(|it| it.stats().device)), peaks);

    let run = program.run_with(program.frame().await?, RunOptions::new().profile(true));
    second.idle().await?;
    assert!(run.is_finished());
    let frame = run.await?;
    assert_eq!(frame[sum], [(1 << 18) as f32]);
    let profile = Profile::from_json(&frame.profile().await?.to_json())?;
    assert!(profile.ops().all(|op| op.device() == program.plan().dag()[op.node()].device()));
    let slack = Duration::from_micros(300);
    assert!(
        profile.ops().all(|op| op.waited_for().all(|(other, _)| other.end() <= op.start() + slack))
    );
    assert_eq!(profile.ops().len(), program.plan().dag().node_count());
    assert!(
        profile.to_svg().contains(">device 1<") && profile.to_trace().contains("device 1, lane")
    );
    Ok(())
}

async fn a_fault_fails_the_run_and_keeps_its_frame(gpu: Executor, simulator: Simulator) -> Outcome {
    let group = DeviceGroup::new([gpu, simulator.executor(1 << 30)])?;
    let program = group.load(chains(2, 16)?.plan_with(on(2))?).await?;
    simulator.pause(true);
    let run = program.run(program.frame().await?);
    tokio::time::sleep(Duration::from_millis(50)).await;
    simulator.trap();
    let failed = run.await.unwrap_err();
    assert!(matches!(failed.error().kind(), ErrorKind::DeviceFault { .. }), "{failed}");
    // The other device may still be writing to it.
    assert!(failed.into_inner().is_none());
    Ok(())
}

async fn any_device_can_shut_a_gated_run_down(gpu: Executor, simulator: Simulator) -> Outcome {
    let (group, mut graph) =
        (DeviceGroup::new([gpu, simulator.executor(1 << 30)])?, chains(2, 16)?);
    let gate = graph.add(Op::gate())?;
    let program = group.load(graph.plan_with(on(2))?).await?;
    let mut run = program.run(program.frame().await?);
    let _shut = run.gate(gate)?;
    group.executors()[1].shutdown().await?;
    assert_error!(run.await, ErrorKind::ShutDown);
    Ok(())
}

fn work_follows_its_data_and_the_load() -> Outcome {
    let graph = chains(8, 1 << 20)?;
    let [one, four] = [1, 4].map(|count| graph.plan_with(on(count).lanes(3)).unwrap());
    assert_eq!((added(&four, &graph).len(), four.lanes().len()), (0, 12));
    assert!(four.makespan() * 3 < one.makespan());
    assert!(four.memory().devices.iter().all(|it| it.peak == four.memory().devices[0].peak));
    assert_eq!(four.memory().device.get(), 4 * four.memory().devices[0].peak.get());

    let chain = chains(1, 1 << 20)?.plan_with(on(4))?;
    assert!(chain.dag().node_weights().all(|op| op.device() == 0));
    Ok(())
}

fn branches_stay_together_unless_they_are_worth_the_copies() -> Outcome {
    let diamonds = |micros| -> overlane::Result<_> {
        let (mut graph, cost) = (Graph::new(), Duration::from_micros(micros));
        let x = graph.slot::<f32>("x", 1 << 14);
        for _ in 0..10 {
            let branches = [(); 3].map(|()| graph.buffer::<f32>("branch", 1 << 14));
            for branch in branches {
                graph.add(ops::add(x, x, branch).cost(cost))?;
            }
            for branch in branches {
                graph.add(ops::add(x, branch, x).cost(Duration::from_micros(1)))?;
            }
        }
        let plan = |devices| graph.plan_with(on(devices).resident(Resident::Never));
        let (one, four) = (plan(1)?, plan(4)?);
        Ok((added(&four, &graph).len(), four.makespan() <= one.makespan()))
    };
    assert_eq!(diamonds(8)?, (0, true));
    assert!(diamonds(1000)?.0 >= 40);
    Ok(())
}

fn tiles_move_whole_and_once() -> Outcome {
    let mut graph = Graph::new();
    let (matrix, sums) = (graph.buffer::<f32>("matrix", 64 * 64), graph.output::<f32>("sums", 2));
    for (device, columns) in [(0, 0..16), (1, 16..32), (0, 32..48), (1, 48..64)] {
        graph.add(ops::fill(matrix.region(64, .., columns), 1.0).on(device))?;
    }
    (0..2).try_for_each(|at| graph.add(ops::sum(matrix, sums.range(at..=at)).on(1)).map(drop))?;
    let direct = graph.plan_with(on(2))?;
    assert_eq!(added(&direct, &graph), ["move matrix 0 to 1"; 2]);
    let moves = direct.profile();
    assert!(
        moves
            .ops()
            .filter(|op| op.name().starts_with("move"))
            .all(|op| op.kind() == OpKind::DeviceCopy)
    );
    let staged = graph.plan_with(on(2).peer_to_peer(false))?;
    assert_eq!(added(&staged, &graph), ["stage matrix from 0", "move matrix 0 to 1"].repeat(2));
    assert_eq!(staged.memory().frame.get() - direct.memory().frame.get(), 2 * 64 * 16 * 4);

    // A copy that the user wrote between two devices is the only one.
    let mut graph = Graph::new();
    let (from, to) = (graph.input::<u8>("from", 9), graph.output::<u8>("to", 9));
    graph.place(from, 1)?;
    graph.place(to, 0)?;
    graph.copy(from, to)?;
    assert!(added(&graph.plan_with(on(2))?, &graph).is_empty());
    Ok(())
}

fn the_checker_refuses_a_missing_wait_and_a_stale_replica() -> Outcome {
    let mut stale = 0;
    for seed in 0..6 {
        let plan = Case::scattered(seed, 3).graph.plan_with(on(3).peer_to_peer(seed < 3))?;
        assert!(without_each_wait(&plan).all(|mutant| mutant.check().is_err()), "seed {seed}");
        for mutant in reading_stale_replicas(&plan).take(10) {
            assert_error!(mutant.check(), ErrorKind::Unsound { .. });
            stale += 1;
        }
    }
    assert!(stale > 30, "{stale}");
    Ok(())
}

fn placements_survive_a_graph_file() -> Outcome {
    let mut graph = Graph::new();
    let (x, y) = (graph.input::<f32>("x", 64), graph.output::<f32>("y", 64));
    graph.place(x, 2)?;
    graph.add(ops::add(x, x, y).on(1).named("add"))?;
    let plan = GraphFile::parse(graph.to_json()?.as_bytes())?.plan(on(3))?;
    let device =
        |name: &str| plan.dag().node_weights().find(|op| op.name() == name).map(Op::device);
    assert_eq!((device("upload x"), device("add")), (Some(2), Some(1)));
    for (entry, words) in
        [(r#""device": 64"#, "0 to 63"), (r#""space": "host", "device": 0"#, "on the host")]
    {
        let text = format!(r#"{{"buffers": [{{"name": "b", "bytes": 1, {entry}}}]}}"#);
        assert_error!(
            GraphFile::parse(text.as_bytes()),
            ErrorKind::File { .. },
            "buffers[0]",
            words
        );
    }
    Ok(())
}

fn placements_and_groups_that_make_no_sense_are_refused() -> Outcome {
    let mut graph = Graph::new();
    let (x, host) = (graph.slot::<u32>("x", 1), graph.host::<u32>("host", 1));
    assert_error!(graph.place(host, 0), ErrorKind::Invalid { .. }, "`host`");
    assert_error!(Graph::new().place(x, 0), ErrorKind::Foreign { .. });
    let mut looping = graph.clone();
    looping.repeat("loop", 2, |body| body.add(ops::shift(x, 1).on(1)))?;
    assert_error!(looping.plan_with(on(2)), ErrorKind::Invalid { .. }, "as a whole");
    graph.add(ops::shift(x, 1).on(2))?;
    assert_error!(graph.plan_with(on(2)), ErrorKind::Invalid { .. }, "op `shift`", "device 2");
    assert_error!(graph.plan_with(on(65)), ErrorKind::Invalid { .. }, "`devices`");
    assert_error!(graph.plan_with(on(3).resident(Resident::Always)), ErrorKind::Invalid { .. });

    let cpu = Executor::open(Device::Cpu)?;
    assert_error!(
        cpu.load(graph.plan_with(on(3))?).wait(),
        ErrorKind::Invalid { .. },
        "3 devices",
        "DeviceGroup"
    );
    assert_error!(DeviceGroup::new([]), ErrorKind::Invalid { .. });
    assert_error!(DeviceGroup::new([cpu.clone(), cpu]), ErrorKind::Invalid { .. }, "twice");
    graph.place(x, usize::MAX)?;
    assert_error!(graph.plan_with(on(3)), ErrorKind::Invalid { .. }, "`x`");
    Ok(())
}
