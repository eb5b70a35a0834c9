//! The time for each op of graphs of a few shapes, beside what petgraph takes for the bare DAG.

use std::hint::black_box;
use std::time::Instant;

use overlane::petgraph::algo::toposort;
use overlane::petgraph::graph::DiGraph;
use overlane::{Device, Executor, Graph, Grid, Kernel, Result, ops};
use serde_json::json;

use crate::Outcome;

/// The median of some calls, in microseconds, and the last result.
fn time<T>(calls: usize, mut work: impl FnMut() -> T) -> (f64, T) {
    let mut times = Vec::new();
    loop {
        let start = Instant::now();
        let result = black_box(work());
        times.push(start.elapsed().as_secs_f64() * 1e6);
        if times.len() == calls {
            times.sort_by(f64::total_cmp);
            return ((times[calls / 2] * 10.0).round() / 10.0, result);
        }
    }
}

/// Eight chains on the elements of one slot.
fn chains(ops: usize) -> Result<Graph> {
    let (mut graph, kernel) = (Graph::new(), Kernel::cuda("nothing", "").twin(|_: &mut [u32]| {}));
    let slot = graph.slot::<u32>("counts", 8);
    for at in (0..8).cycle().take(ops) {
        // SAFETY: it is never launched.
        unsafe { graph.launch(&kernel, Grid::new(1, 1), [slot.range(at..=at).update()]) }?;
    }
    Ok(graph)
}

/// Each op makes a buffer of its own from two of the last 32.
fn tangle(ops: usize) -> Result<Graph> {
    let (mut graph, mut random) = (Graph::new(), fastrand::Rng::with_seed(1));
    let mut buffers = vec![graph.input::<f32>("x", 64)];
    for _ in 1..ops {
        let recent = &buffers[buffers.len().saturating_sub(32)..];
        let [a, b] = [(); 2].map(|()| recent[random.usize(..recent.len())].first(64));
        let out = graph.buffer::<f32>("y", 64 << random.u8(..12));
        graph.add(ops::add(a, b, out.first(64)))?;
        buffers.push(out);
    }
    Ok(graph)
}

pub fn measure() -> Outcome {
    for (shape, make) in [("chains", chains as fn(_) -> _), ("tangle", tangle)] {
        for (ops, calls) in [(10_000, 21), (100_000, 5)] {
            let (build_us, graph) = time(calls, || make(ops));
            let graph = graph?;
            let (plan_us, plan) = time(calls, || graph.plan());
            plan?.check()?;
            let edges = graph.dag().raw_edges().iter().map(|edge| (edge.source(), edge.target()));
            let (baseline_us, order) =
                time(calls, || toposort(&DiGraph::<(), ()>::from_edges(edges.clone()), None));
            order.map_err(|_| "a cycle")?;
            let line = json!({
                "case": format!("plan/{shape}-{ops}"), "ours_us": build_us + plan_us,
                "build_us": build_us, "plan_us": plan_us,
                "baseline": "petgraph builds and sorts the bare DAG", "baseline_us": baseline_us,
            });
            println!("{line}");
        }
    }
    run_overhead()
}

/// One tiny op on the CPU back end: the whole path of a run, with a hop to its lane and back.
fn run_overhead() -> Outcome {
    const CALLS: usize = 2001;
    let (cpu, mut graph) = (Executor::open(Device::Cpu)?, Graph::new());
    let (slot, count) = (graph.slot::<u32>("count", 1), cpu.zeros::<u32>("count", 1).wait()?);
    graph.add(ops::shift(slot, 1))?;
    let program =
        cpu.load_with(graph.plan()?, overlane::Bindings::new().bind(slot, &count)).wait()?;
    let mut frame = Some(program.frame().wait()?);
    let (ours_us, ()) =
        time(CALLS, || frame = frame.take().and_then(|it| program.run(it).wait().ok()));
    if count.download().wait()? != [CALLS as u32] {
        return Err("wrong result: the count".into());
    }

    let ((ask, asked), (answer, answered)) =
        (std::sync::mpsc::channel(), std::sync::mpsc::channel());
    std::thread::spawn(move || asked.iter().try_for_each(|()| answer.send(())));
    let (baseline_us, echo) = time(CALLS, || ask.send(()).map(|()| answered.recv()));
    echo??;
    let baseline = "a message to another thread and back";
    let line = json!({"case": "run/cpu", "ours_us": ours_us, "baseline": baseline, "baseline_us": baseline_us});
    println!("{line}");
    Ok(())
}
