//! Factors a symmetric, positive definite matrix in tiles, out of core if the budget is small.
//!
//! Exits with 1 if the residual is too large, and with 2 if nothing could be done.

#![warn(clippy::print_stdout, clippy::print_stderr)]

#[path = "../common/console.rs"]
mod console;
#[cfg(test)]
#[path = "../common/gzip.rs"]
mod gzip;
#[path = "../common/input.rs"]
mod input;
#[cfg(test)]
#[path = "../common/lost_output.rs"]
mod lost_output;
mod market;
mod npy;
mod source;
mod square;
#[cfg(test)]
mod tests;
mod tiled;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, value_parser};
use console::Console;
use futures::StreamExt;
use indicatif::ProgressBar;
use overlane::{
    BoxError, Bytes, Device, DeviceGroup, Error, ErrorKind, Executor, Graph, PlanOptions, Profile,
    RunOptions,
};
use source::Symmetric;
use square::MOST_ROWS;
use tiled::Tiling;

const MOST_RESIDUAL: f64 = 1e-11;
const MOST_TILES: usize = 128;

/// Works out the Cholesky factor of a matrix in f64, and checks it.
#[derive(Parser)]
struct Options {
    /// A Matrix Market or .npy file, plain or gzipped. Without one, a matrix is made.
    file: Option<PathBuf>,
    /// The rows of the made matrix.
    #[arg(long, default_value_t = 4096, conflicts_with = "file", value_parser = value_parser!(u32).range(1..=MOST_ROWS as i64))]
    rows: u32,
    /// The rows of a tile [default: about a sixteenth of the matrix, 2048 at most]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    tile: Option<u32>,
    /// The most device memory to use, such as 1GiB.
    #[arg(long, value_name = "SIZE")]
    budget: Option<Bytes>,
    /// How many GPUs to spread it over. With none, that many executors of the CPU stand in.
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u8).range(1..=64))]
    devices: u8,
    /// Runs nothing, and prints what the planner's costs predict for 1, 2, 4 and 8 devices.
    #[arg(long, conflicts_with_all = ["devices", "profile"])]
    predict: bool,
    /// Writes the run's timeline: .html, .json (Perfetto), .svg or .profile.
    #[arg(long, value_name = "OUT")]
    profile: Option<PathBuf>,
}

#[tokio::main]
async fn main() -> ExitCode {
    let mut console = Console::standard();
    let options: Options = console.options();
    match async { run(&Executor::new()?, &options, &mut console).await }.await {
        Ok(residual) if residual <= MOST_RESIDUAL => console.finish(0),
        Ok(_) => console.fail(1, format!("the residual is above {MOST_RESIDUAL:e}")),
        Err(error) => console.fail(2, error),
    }
}

/// Returns the residual.
async fn run(
    gpu: &Executor,
    options: &Options,
    console: &mut Console<'_>,
) -> Result<f64, BoxError> {
    options.profile.iter().try_for_each(Profile::check_path)?;
    let matrix = match &options.file {
        Some(path) => {
            Symmetric::read(path).map_err(|error| format!("{}: {error}", path.display()))?
        }
        None => Symmetric::made(options.rows as usize),
    };
    let size = options
        .tile
        .map_or((matrix.n / 16).next_power_of_two().clamp(256, 2048), |size| size as usize);
    let tiling = Tiling { n: matrix.n, size };
    if tiling.count() > MOST_TILES {
        return Err(format!("that is over {MOST_TILES} tiles a side; use a larger --tile").into());
    }
    let mut graph = Graph::named("cholesky");
    let host = graph.host::<f64>("matrix", tiling.elements());
    tiled::factor_from_host(&mut graph, tiling, host.into())?;
    let budgeted = |plan: PlanOptions| options.budget.into_iter().fold(plan, PlanOptions::budget);
    if options.predict {
        return predict(&graph, budgeted(PlanOptions::new()), console).map(|()| 0.0);
    }
    let open = |index| {
        Executor::open(if gpu.device().is_gpu() { Device::Cuda(index) } else { Device::Cpu })
    };
    let group = match options.devices {
        1 => DeviceGroup::new([gpu.clone()])?,
        count => DeviceGroup::new((0..count.into()).map(open).collect::<Result<Vec<_>, _>>()?)?,
    };
    let plan = graph.plan_with(budgeted(group.plan_options()))?;
    group.executors().iter().for_each(|gpu| writeln!(console, "device        {}", gpu.device()));
    writeln!(console, "{}", plan.memory());
    let extra =
        plan.memory().budget.as_ref().map_or([0; 2], |it| [it.fetched.get(), it.spilled.get()]);
    let [up, down] = extra.map(|bytes| Bytes::new(bytes + 8 * host.len() as u64));

    let program = group.load(plan).await?;
    let mut frame = program.frame().await?;
    each_element(tiling, |i, j, at| frame[host][at] = matrix.get(i, j));
    let (bar, start) = (ProgressBar::new(program.plan().dag().node_count() as u64), Instant::now());
    let run = program.run_with(
        frame,
        RunOptions::new().profile(options.profile.is_some()).progress(!bar.is_hidden()),
    );
    if !bar.is_hidden() {
        run.progress()?.for_each(async |it| bar.set_position(it.done as u64)).await;
        bar.finish_and_clear();
    }
    let frame = run.await.map_err(|failed| in_whole_matrix(failed.into(), tiling))?;
    let seconds = start.elapsed().as_secs_f64();
    let (n, residual) = (matrix.n, residual(&matrix, tiling, &frame[host]));
    writeln!(
        console,
        "factored      {n} x {n} in tiles of {size}: {seconds:.3} s, {:.0} GFLOP/s",
        (n as f64).powi(3) / 3e9 / seconds
    );
    writeln!(console, "moved         {up} up, {down} down\nresidual      {residual:.1e}");
    if let Some(path) = &options.profile {
        let profile = frame.profile().await?;
        writeln!(console, "\n{profile}");
        profile.save(path)?;
    }
    Ok(residual)
}

/// Costs take each op to have its device to itself, so each device gets one lane for compute.
fn predict(graph: &Graph, options: PlanOptions, console: &mut Console) -> Result<(), BoxError> {
    writeln!(
        console,
        "predicted, not measured\ndevices  peer to peer  through the host  most on one device"
    );
    for devices in [1, 2, 4, 8] {
        let plan = |is_direct| {
            graph.plan_with(options.clone().lanes(3).devices(devices).peer_to_peer(is_direct))
        };
        let (direct, staged) = (plan(true)?, plan(false)?);
        let peak = direct.memory().devices.iter().map(|it| it.peak).max().unwrap_or_default();
        writeln!(
            console,
            "{devices:7}  {:12.0?}  {:16.0?}  {peak}",
            direct.makespan(),
            staged.makespan()
        );
    }
    Ok(())
}

fn in_whole_matrix(error: Error, tiling: Tiling) -> BoxError {
    let tile = error.op().and_then(|name| name.strip_prefix("potrf ")?.parse::<usize>().ok());
    match (error.kind(), tile) {
        (ErrorKind::NotPositiveDefinite { pivot, .. }, Some(tile)) => format!(
            "the matrix is not positive definite, at row {}",
            tile * tiling.size + pivot + 1
        )
        .into(),
        _ => error.into(),
    }
}

/// The row, the column and the place of each element of the lower triangle.
fn each_element(tiling: Tiling, mut visit: impl FnMut(usize, usize, usize)) {
    for ([rows, columns], place) in
        tiling.tiles().map(|(at, place)| (at.map(|it| tiling.span(it)), place))
    {
        for (j, start) in columns.zip(place.step_by(rows.len())) {
            (rows.start.max(j)..rows.end).for_each(|i| visit(i, j, start + i - rows.start));
        }
    }
}

/// The length of `A x - L Lᵀ x` over that of `|A| |x|`, for one random `x`.
fn residual(matrix: &Symmetric, tiling: Tiling, factor: &[f64]) -> f64 {
    let mut random = fastrand::Rng::with_seed(1);
    let x = Vec::from_iter((0..matrix.n).map(|_| random.f64() - 0.5));
    let [mut error, mut scale, mut half] = [(); 3].map(|()| vec![0.0; matrix.n]);
    each_element(tiling, |i, j, at| {
        let a = matrix.get(i, j);
        half[j] += factor[at] * x[i];
        for (row, column) in [(i, j), (j, i)].into_iter().take(1 + usize::from(i != j)) {
            error[row] += a * x[column];
            scale[row] += (a * x[column]).abs();
        }
    });
    each_element(tiling, |i, j, at| error[i] -= factor[at] * half[j]);
    let length = |vector: &[f64]| vector.iter().fold(0.0, |length: f64, it| length.hypot(*it));
    length(&error) / length(&scale)
}
