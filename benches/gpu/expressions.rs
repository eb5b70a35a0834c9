//! Expressions and copies that memory bounds: against PyTorch, a kernel fused by hand, and a stream.

use std::time::Instant;

use cudarc::driver::{LaunchConfig, PushKernelArg};
use overlane::half::f16;
use overlane::{Bindings, DeviceBuffer, Expr, Frame, Graph, Job, Number, Op, Program, View, expr};
use serde_json::{Value, json};

use crate::python::Python;
use crate::rig::{Outcome, Rig, Samples, ensure, micros};

const SIDE: usize = 1 << 14;
const LEN: usize = SIDE * SIDE;
/// Each side does its operation this often in a run, so that the time to start one counts for little.
const REPEATS: usize = 4;

/// An operation on two inputs, which count through 7 and through 5 numbers round 0.
struct Loaded<T> {
    program: Program,
    frame: Option<Frame>,
    buffers: [DeviceBuffer<T>; 3],
}

impl<T: Number> Loaded<T> {
    async fn new(rig: &Rig, results: usize, op: impl Fn([View<T>; 3]) -> Op) -> Outcome<Self> {
        let gpu = &rig.gpu;
        let buffers = [
            gpu.unwritten("x", LEN).await?,
            gpu.unwritten("y", LEN).await?,
            gpu.unwritten("out", results).await?,
        ];
        let mut job = Job::new();
        let values = [(0, 7), (1, 5)].map(|(at, period)| {
            job.share(&buffers[at])
                .set(((expr::index() % period).cast::<i32>() - period as i32 / 2).cast::<T>())
        });
        job.assign_all(values)?;
        gpu.submit(job).await?;
        let mut graph = Graph::new();
        let slots = buffers.each_ref().map(|it| graph.slot::<T>(it.name(), it.len()));
        (0..REPEATS).try_for_each(|_| graph.add(op(slots.map(Into::into))).map(drop))?;
        let bindings = slots
            .into_iter()
            .zip(&buffers)
            .fold(Bindings::new(), |all, (slot, it)| all.bind(slot, it));
        let program = gpu.load_with(graph.plan()?, bindings).await?;
        let mut loaded = Self { frame: Some(program.frame().await?), program, buffers };
        for _ in 0..2 {
            loaded.run().await?;
        }
        loaded.program.recorded().await?;
        Ok(loaded)
    }

    async fn run(&mut self) -> Outcome {
        self.frame = Some(self.program.run(self.frame.take().ok_or("a run has failed")?).await?);
        Ok(())
    }
}

async fn against_torch<T: Number + Into<f64>>(
    rig: &Rig,
    python: &mut Python,
    name: &str,
) -> Outcome<Value> {
    let (results, arrays) = match name {
        "add" => (LEN, 3),
        "scale" => (LEN, 2),
        "dot" => (1, 2),
        "rows" | "columns" => (SIDE, 1),
        _ => (1, 1),
    };
    let op = |[x, y, out]: [View<T>; 3]| match name {
        "add" => Op::assign(out, x + y),
        "scale" => Op::assign(out, x * Expr::from(3).cast::<T>()),
        "sum" => Op::assign(out, x.sum()),
        "max" => Op::assign(out, x.max()),
        "dot" => overlane::ops::dot(x, y, out),
        "rows" => Op::assign(out, x.per_row().sum()),
        _ => Op::assign(out, x.per_column().sum()),
    };
    let kind = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
    let (mut ours, mut samples, mut theirs) =
        (Loaded::new(rig, results, op).await?, Samples::default(), 0.0);
    for round in 0..5 {
        let times: Vec<f64>;
        (times, theirs) = python.ask(json!([name, kind, SIDE, REPEATS]))?;
        for time in times {
            let start = Instant::now();
            ours.run().await?;
            samples.ours.extend((round > 0).then(|| micros(start) / REPEATS as f64));
            samples.baseline.extend((round > 0).then_some(time / REPEATS as f64));
        }
    }
    // The inputs repeat every 35 elements, and their terms cancel within that.
    let term = |at: usize| match (name, (at % 7) as f64 - 3.0, (at % 5) as f64 - 2.0) {
        ("add", x, y) => x + y,
        ("scale", x, _) => 3.0 * x,
        ("dot", x, y) => x * y,
        (_, x, _) => x,
    };
    let expected = if name == "max" { 3.0 } else { (0..LEN % 35).map(term).sum() };
    let got = ours.buffers[2].download().await?;
    ensure(got.iter().map(|&it| it.into()).sum::<f64>() == expected && theirs == expected, name)?;
    ensure(results < LEN || (0..LEN).step_by(1009).all(|at| got[at].into() == term(at)), name)?;
    let mut line = samples.report(&format!("PyTorch {}, replayed", python.version));
    line["operation"] = format!("{name} of {kind}").into();
    line["gb_per_second"] =
        ((arrays * LEN * size_of::<T>()) as f64 / line["ours_us"].as_f64().unwrap_or(0.0) / 1e3)
            .round()
            .into();
    Ok(line)
}

/// Reports the operation with the least speed-up, and lists all.
pub async fn worst(rig: Rig, cases: &[(&str, &str)]) -> Outcome<Value> {
    let (mut python, mut lines) =
        (Python::start(include_str!("expressions.py"), [""; 0])?, Vec::new());
    for &(name, kind) in cases {
        lines.push(match kind {
            "i8" => against_torch::<i8>(&rig, &mut python, name).await?,
            "f16" => against_torch::<f16>(&rig, &mut python, name).await?,
            _ => against_torch::<f32>(&rig, &mut python, name).await?,
        });
    }
    let all = Vec::from_iter(
        lines.iter().map(|it| json!([it["operation"], it["speed_up"], it["gb_per_second"]])),
    );
    let speed_up = |line: &Value| line["speed_up"].as_f64().unwrap_or(0.0);
    let mut worst =
        lines.into_iter().min_by(|a, b| speed_up(a).total_cmp(&speed_up(b))).ok_or("no case")?;
    worst["all"] = all.into();
    Ok(worst)
}

pub async fn chain(rig: Rig) -> Outcome<Value> {
    let op = |[x, y, out]: [View<f32>; 3]| Op::assign(out, ((x * 1.5 + y) * x - 2.0).maximum(y));
    let (mut ours, stream, fused) =
        (Loaded::new(&rig, LEN, op).await?, rig.context.new_stream()?, rig.function("fused")?);
    let [x, y] = [
        stream.clone_htod(&ours.buffers[0].download().await?)?,
        stream.clone_htod(&ours.buffers[1].download().await?)?,
    ];
    let mut out = stream.alloc_zeros::<f32>(LEN)?;
    let config = LaunchConfig {
        grid_dim: (LEN as u32 / 1024, 1, 1),
        block_dim: (256, 1, 1),
        shared_mem_bytes: 0,
    };
    let samples = interleave!(10, 3, ours.run().await?, {
        for _ in 0..REPEATS {
            // SAFETY: each thread takes four of the `LEN` elements.
            unsafe { stream.launch_builder(&fused).arg(&mut out).arg(&x).arg(&y).launch(config) }?;
        }
        stream.synchronize()?;
    });
    let got = ours.buffers[2].download().await?;
    ensure(got[..2] == [17.5, 6.0] && got == stream.clone_dtoh(&out)?, "the elements")?;
    Ok(samples.report("one kernel fused by hand, with 16-byte loads"))
}

pub async fn copy(rig: Rig) -> Outcome<Value> {
    let (mut ours, stream) = (
        Loaded::<f32>::new(&rig, LEN, |[x, _, out]| Op::copy(x, out)).await?,
        rig.context.new_stream()?,
    );
    let (data, replayed) = (ours.buffers[0].download().await?, rig.gpu.stats().replayed);
    let (from, mut to) = (stream.clone_htod(&data)?, stream.alloc_zeros::<f32>(LEN)?);
    let samples = interleave!(10, 3, ours.run().await?, {
        (0..REPEATS).try_for_each(|_| stream.memcpy_dtod(&from, &mut to))?;
        stream.synchronize()?;
    });
    ensure(rig.gpu.stats().replayed == replayed + 33, "it was not replayed")?;
    ensure(
        ours.buffers[2].download().await? == data && stream.clone_dtoh(&to)? == data,
        "the copies",
    )?;
    Ok(samples.report("a copy on a stream"))
}
