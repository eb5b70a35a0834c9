//! Wide graphs of tiny tasks: resident, replayed, on streams, and as a CUDA Graph built by hand.

use std::time::{Duration, Instant};

use cudarc::driver::CudaSlice;
use overlane::{
    Bindings, BlockTask, DeviceBuffer, Frame, Graph, Op, PlanOptions, Program, Resident, Slot,
};
use serde_json::{Value, json};

use crate::by_hand::{HandGraph, Launch};
use crate::rig::{Outcome, Rig, address, ensure, micros, quantile};

const SOURCE: &str = include_str!("tasks.cu");
const AS_A_KERNEL: &str = r#"extern "C" __global__ void cell_kernel(u32* out, const u32* a, const u32* b, const u32* c, u32 nanos) {
    cell(out, a, b, c, nanos);
}"#;
const BY_HAND: &str = "a CUDA Graph of the same tasks, built by hand";

/// A given row of cells, and tasks that each make one more cell from three earlier ones.
struct Cells {
    width: usize,
    /// What each reads, and how long it works in nanoseconds.
    tasks: Vec<([usize; 3], u32)>,
}

impl Cells {
    fn stencil(width: usize, steps: usize, nanos: u32) -> Self {
        let above = |task: usize| {
            let (row, column) = (task - task % width, task % width);
            [column.saturating_sub(1), column, (column + 1).min(width - 1)].map(|it| row + it)
        };
        Self { width, tasks: (0..width * steps).map(|task| (above(task), nanos)).collect() }
    }

    /// Layers of 96 to 160 tasks of 1 to 3 µs, each of which reads any three of the layer before.
    fn random(count: usize) -> Self {
        let (mut random, width) = (fastrand::Rng::with_seed(7), 128);
        let (mut tasks, mut before) = (Vec::new(), 0..width);
        while tasks.len() < count {
            for _ in 0..random.usize(96..=160).min(count - tasks.len()) {
                tasks.push((
                    [(); 3].map(|()| random.usize(before.clone())),
                    random.u32(1000..=3000),
                ));
            }
            before = before.end..width + tasks.len();
        }
        Self { width, tasks }
    }

    fn initial(&self) -> Vec<u32> {
        (0..self.width as u32).chain(self.tasks.iter().map(|_| 0)).collect()
    }

    fn expected(&self) -> Vec<u32> {
        let mut cells = self.initial();
        for (task, (reads, _)) in self.tasks.iter().enumerate() {
            let [left, middle, right] = reads.map(|at| u64::from(cells[at]));
            cells[self.width + task] = (left + 3 * middle + 5 * right + 1) as u32;
        }
        cells
    }

    fn graph(&self) -> Outcome<(Graph, Slot<u32>)> {
        let (mut graph, cell) = (Graph::new(), BlockTask::cuda("cell", SOURCE));
        let slot = graph.slot::<u32>("cells", self.width + self.tasks.len());
        for (at, &(reads, nanos)) in (self.width..).zip(&self.tasks) {
            let [left, middle, right] = reads.map(|at| slot.range(at..=at).read());
            // SAFETY: the task touches one element of each argument.
            let op = unsafe {
                Op::task(&cell, (slot.range(at..=at).write(), left, middle, right, nanos))
            };
            graph.add(if nanos > 0 { op.cost(Duration::from_nanos(nanos.into())) } else { op })?;
        }
        Ok((graph, slot))
    }

    /// Each kernel has the one thread that does the work.
    fn by_hand(&self, rig: &Rig) -> Outcome<(HandGraph, CudaSlice<u32>)> {
        let (stream, mut graph) = (rig.context.new_stream()?, HandGraph::new(rig)?);
        let cells = stream.clone_htod(&self.initial())?;
        stream.synchronize()?;
        let launch =
            Launch::one_thread(rig.load_raw("cell_kernel", format!("{SOURCE}{AS_A_KERNEL}"))?);
        for (at, &(reads, nanos)) in (self.width..).zip(&self.tasks) {
            let mut after =
                Vec::from_iter(reads.iter().filter_map(|at| at.checked_sub(self.width)));
            after.sort_unstable();
            after.dedup();
            let [out, a, b, c] =
                [at, reads[0], reads[1], reads[2]].map(|at| address(&cells) + 4 * at as u64);
            // SAFETY: all four are among the cells.
            unsafe { graph.add_launch(launch, &[&out, &a, &b, &c, &nanos], &after) }?;
        }
        Ok((graph, cells))
    }
}

/// The cells as one of our programs.
struct Ours {
    program: Program,
    frame: Option<Frame>,
    cells: DeviceBuffer<u32>,
}

impl Ours {
    async fn new(rig: &Rig, cells: &Cells, options: PlanOptions) -> Outcome<Self> {
        let ((graph, slot), cells) =
            (cells.graph()?, rig.gpu.upload("cells", cells.initial()).await?);
        let program = rig
            .gpu
            .load_with(graph.plan_with(options)?, Bindings::new().bind(slot, &cells))
            .await?;
        let frame = program.run(program.run(program.frame().await?).await?).await?;
        program.recorded().await?;
        Ok(Self { frame: Some(frame), program, cells })
    }

    async fn run(&mut self) -> Outcome {
        self.frame = Some(self.program.run(self.frame.take().ok_or("a run has failed")?).await?);
        Ok(())
    }

    async fn time(&mut self) -> Outcome<f64> {
        let start = Instant::now();
        self.run().await.map(|()| micros(start))
    }

    /// One more run from fresh cells, where a task that ran too early would read a 0.
    async fn check(&mut self, cells: &Cells) -> Outcome {
        self.cells.upload(cells.initial()).await?;
        self.run().await?;
        ensure(self.cells.download().await? == cells.expected(), "our cells")
    }
}

async fn against_hand_graph(rig: Rig, cells: Cells) -> Outcome<Value> {
    let (mut ours, (mut by_hand, theirs)) =
        (Ours::new(&rig, &cells, PlanOptions::new()).await?, cells.by_hand(&rig)?);
    let samples = interleave!(20, 5, ours.run().await?, by_hand.run()?);
    ours.check(&cells).await?;
    ensure(theirs.stream().clone_dtoh(&theirs)? == cells.expected(), "the baseline's cells")?;
    Ok(samples.report(BY_HAND))
}

pub async fn stencil(rig: Rig, width: usize, steps: usize) -> Outcome<Value> {
    against_hand_graph(rig, Cells::stencil(width, steps, 0)).await
}

pub async fn random(rig: Rig) -> Outcome<Value> {
    against_hand_graph(rig, Cells::random(20_000)).await
}

/// The automatic choice beside both forced modes, on the cases above and on some that are close.
pub async fn choice(rig: Rig) -> Outcome<Value> {
    let mut all = vec![("random".to_owned(), Cells::random(20_000))];
    let stencils = [
        (128, 125, 0),
        (32, 32, 0),
        (8, 125, 0),
        (8, 32, 10_000),
        (4, 8, 100_000),
        (1, 1000, 0),
        (1, 100, 5000),
        (1, 24, 0),
        (1, 8, 0),
        (4, 3, 0),
        (4, 5, 0),
        (2, 2, 0),
        (1, 4, 0),
        (1, 3, 0),
        (20, 1, 0),
        (1000, 1, 0),
    ];
    all.extend(stencils.map(|(width, steps, nanos)| {
        (format!("{width} x {steps} of {nanos} ns"), Cells::stencil(width, steps, nanos))
    }));
    let (mut lines, mut worst) = (serde_json::Map::new(), 0.0f64);
    for (name, cells) in all {
        let mut modes = Vec::new();
        for mode in [Resident::Auto, Resident::Always, Resident::Never] {
            modes.push((
                Ours::new(&rig, &cells, PlanOptions::new().resident(mode)).await?,
                Vec::new(),
            ));
        }
        for _ in 0..if cells.tasks.len() > 2000 { 10 } else { 100 } {
            for (ours, times) in &mut modes {
                ours.run().await?;
                for _ in 0..3 {
                    times.push(ours.time().await?);
                }
            }
        }
        for (ours, _) in &mut modes {
            ours.check(&cells).await?;
        }
        let [auto, always, never] = [0, 1, 2].map(|mode| quantile(&modes[mode].1, 0.5));
        worst = worst.max(auto / always.min(never));
        let is_resident = !modes[0].0.program.plan().regions().is_empty();
        lines.insert(name, json!({ "auto_us": auto, "always_us": always, "never_us": never, "chose_resident": is_resident }));
    }
    Ok(json!({ "graphs": lines, "worst_ratio": (worst * 1000.0).round() / 1000.0 }))
}

/// From the work of each task and the time of each step: the mode's peak, in tasks at work at once,
/// and where half of that is reached. Task Bench gives that point as the time that a worker takes
/// for each task, overhead included, which is twice the work.
fn half_peak(points: &[(f64, f64)], width: usize) -> Value {
    let busy = |&(work, step): &(f64, f64)| width as f64 * work / step;
    let peak = points.iter().map(busy).fold(0.0, f64::max);
    let work = match points.iter().position(|point| busy(point) >= peak / 2.0) {
        Some(at @ 1..) => {
            let (low, high) = (&points[at - 1], &points[at]);
            low.0 * (high.0 / low.0).powf((peak / 2.0 - busy(low)) / (busy(high) - busy(low)))
        }
        _ => points[0].0,
    };
    let round = |value: f64| (value * 100.0).round() / 100.0;
    json!({ "peak_tasks_at_once": round(peak), "work_us": round(work), "granularity_us": round(2.0 * work) })
}

/// The minimum effective task granularity on the stencil, 128 wide.
pub async fn metg(rig: Rig) -> Outcome<Value> {
    const WIDTH: usize = 128;
    let never = PlanOptions::new().resident(Resident::Never);
    let modes = [
        ("resident", PlanOptions::new().resident(Resident::Always)),
        ("replay", never.clone()),
        ("streams", never.replay(false)),
    ];
    let mut points = [const { Vec::new() }; 4];
    for nanos in
        (0..=22).map(|half_octaves| (125.0 * 2f64.powf(f64::from(half_octaves) / 2.0)) as u32)
    {
        let steps = if nanos < 20_000 { 125 } else { 16 };
        let cells = Cells::stencil(WIDTH, steps, nanos);
        let point =
            |times: &[f64]| (f64::from(nanos) / 1e3, quantile(&times[2..], 0.5) / steps as f64);
        for ((_, options), points) in modes.iter().zip(&mut points) {
            let (mut ours, mut times) =
                (Ours::new(&rig, &cells, options.clone()).await?, Vec::new());
            for _ in 0..5 {
                times.push(ours.time().await?);
            }
            ours.check(&cells).await?;
            points.push(point(&times));
        }
        let (mut by_hand, _cells) = cells.by_hand(&rig)?;
        let time = |_| {
            let start = Instant::now();
            by_hand.run().map(|()| micros(start))
        };
        points[3].push(point(&(0..5).map(time).collect::<Outcome<Vec<_>>>()?));
    }
    let names = modes.iter().map(|mode| mode.0).chain(["by_hand"]);
    Ok(names.zip(&points).map(|(name, points)| (name, half_peak(points, WIDTH))).collect())
}
