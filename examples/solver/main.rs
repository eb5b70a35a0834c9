//! Solves Poisson's equation by conjugate gradient, in a loop that stays on the device.
//!
//! Exits with 1 if it did not converge, and with 2 if nothing could be done.

#![warn(clippy::print_stdout, clippy::print_stderr)]

#[path = "../common/console.rs"]
mod console;
#[cfg(test)]
#[path = "../common/lost_output.rs"]
mod lost_output;
mod poisson;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, value_parser};
use console::Console;
use overlane::{BoxError, Executor, Profile, RunOptions};
use poisson::Poisson;

/// Solves Poisson's equation on a square grid.
#[derive(Parser)]
struct Options {
    /// The points along each side.
    #[arg(long, default_value_t = 256, value_parser = value_parser!(u16).range(1..=16_384))]
    side: u16,
    /// The residual to reach, as a share of the load.
    #[arg(long, default_value_t = 1e-8, value_parser = share)]
    tolerance: f64,
    /// The most turns to make.
    #[arg(long, default_value_t = 100_000)]
    most_turns: u64,
    /// Writes the run's timeline: .html, .json (Perfetto), .svg or .profile.
    #[arg(long, value_name = "OUT")]
    profile: Option<PathBuf>,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|share| (1e-100..1.0).contains(share))
        .ok_or("use a number between 0 and 1")
}

#[tokio::main]
async fn main() -> ExitCode {
    let mut console = Console::standard();
    let options: Options = console.options();
    match async { solve(&Executor::new()?, &options, &mut console).await }.await {
        // The residual that the loop carries along drifts from the true one by rounding.
        Ok(residual) if residual <= 2.0 * options.tolerance => console.finish(0),
        Ok(_) => console.fail(1, "it did not converge; raise --most-turns or --tolerance"),
        Err(error) => console.fail(2, error),
    }
}

/// Returns the true residual.
async fn solve(
    gpu: &Executor,
    options: &Options,
    console: &mut Console<'_>,
) -> Result<f64, BoxError> {
    options.profile.iter().try_for_each(Profile::check_path)?;
    let side = usize::from(options.side);
    let ((graph, poisson), load) =
        (Poisson::new(side, options.most_turns)?, poisson::made_load(side));
    let plan = graph.plan()?;
    writeln!(console, "device        {}\n{}", gpu.device(), plan.memory());
    let program = gpu.load(plan).await?;
    let mut frame = program.frame().await?;
    poisson.fill(&mut frame, &load, options.tolerance)?;

    let start = Instant::now();
    let frame =
        program.run_with(frame, RunOptions::new().profile(options.profile.is_some())).await?;
    let (took, turns) = (start.elapsed(), frame[poisson.turns][0]);
    let residual = poisson::residual(&load, &frame[poisson.solution], side);
    writeln!(
        console,
        "ran           {turns} turns on {side} x {side} points in {took:.1?}\nresidual      {residual:.2e}"
    );
    if let Some(path) = &options.profile {
        let profile = frame.profile().await?;
        writeln!(console, "\n{profile}");
        profile.save(path)?;
    }
    Ok(residual)
}

#[cfg(test)]
mod tests {
    use std::io::sink;

    use overlane::Device;

    use super::*;

    async fn converges_and_stops_at_the_limit(device: Device) {
        let gpu = Executor::open(device).unwrap();
        let options = |most_turns| Options { side: 40, tolerance: 1e-9, most_turns, profile: None };
        let console = &mut Console::new(sink(), sink());
        assert!((1e-11..2e-9).contains(&solve(&gpu, &options(1000), console).await.unwrap()));
        assert!(solve(&gpu, &options(5), console).await.unwrap() > 1e-3);
    }

    #[tokio::test]
    async fn on_the_cpu() {
        converges_and_stops_at_the_limit(Device::Cpu).await;
    }

    #[tokio::test]
    #[ignore = "needs a GPU"]
    async fn on_a_gpu() {
        converges_and_stops_at_the_limit(Device::AnyCuda).await;
    }

    #[tokio::test]
    async fn lost_output_still_leaves_the_profile() {
        lost_output::ends_well(async |console| {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("run.profile");
            let mut options = Options::parse_from(["solver", "--side", "8"]);
            options.profile = Some(path.clone());
            let gpu = Executor::open(Device::Cpu).unwrap();
            solve(&gpu, &options, console).await.unwrap();
            assert_eq!(Profile::load(path).unwrap().runs().len(), 1);
        })
        .await;
    }
}
