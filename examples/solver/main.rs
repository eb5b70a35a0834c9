//! Solves Poisson's equation by conjugate gradient, in a loop that stays on the device.
//!
//! Exits with 1 if it did not converge, and with 2 if nothing could be done.

mod poisson;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, value_parser};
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
    let options = Options::parse();
    match async { solve(&Executor::new()?, &options).await }.await {
        // The residual that the loop carries along drifts from the true one by rounding.
        Ok(residual) if residual <= 2.0 * options.tolerance => ExitCode::SUCCESS,
        Ok(_) => {
            eprintln!("error: it did not converge; raise --most-turns or --tolerance");
            ExitCode::from(1)
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(2)
        }
    }
}

/// Returns the true residual.
async fn solve(gpu: &Executor, options: &Options) -> Result<f64, BoxError> {
    options.profile.iter().try_for_each(Profile::check_path)?;
    let side = usize::from(options.side);
    let ((graph, poisson), load) =
        (Poisson::new(side, options.most_turns)?, poisson::made_load(side));
    let plan = graph.plan()?;
    println!("device        {}\n{}", gpu.device(), plan.memory());
    let program = gpu.load(plan).await?;
    let mut frame = program.frame().await?;
    poisson.fill(&mut frame, &load, options.tolerance)?;

    let start = Instant::now();
    let frame =
        program.run_with(frame, RunOptions::new().profile(options.profile.is_some())).await?;
    let (took, turns) = (start.elapsed(), frame[poisson.turns][0]);
    let residual = poisson::residual(&load, &frame[poisson.solution], side);
    println!(
        "ran           {turns} turns on {side} x {side} points in {took:.1?}\nresidual      {residual:.2e}"
    );
    if let Some(path) = &options.profile {
        let profile = frame.profile().await?;
        println!("\n{profile}");
        profile.save(path)?;
    }
    Ok(residual)
}

#[cfg(test)]
mod tests {
    use overlane::Device;

    use super::*;

    async fn converges_and_stops_at_the_limit(device: Device) {
        let gpu = Executor::open(device).unwrap();
        let options = |most_turns| Options { side: 40, tolerance: 1e-9, most_turns, profile: None };
        assert!((1e-11..2e-9).contains(&solve(&gpu, &options(1000)).await.unwrap()));
        assert!(solve(&gpu, &options(5)).await.unwrap() > 1e-3);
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
}
