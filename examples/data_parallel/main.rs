//! Trains a small model on several ranks. Each layer's all-reduce overlaps the next one's backward pass.
//!
//! Under torchrun, mpirun or srun each process is a rank with a GPU. By itself it is one rank, or with
//! `--ranks` several on the CPU.

#![warn(clippy::print_stdout, clippy::print_stderr)]

#[path = "../common/console.rs"]
mod console;
mod id_file;
mod launch;
#[cfg(test)]
#[path = "../common/lost_output.rs"]
mod lost_output;
mod meeting;
mod model;
mod store;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Parser, value_parser};
use console::Console;
use futures::future::try_join_all;
use launch::Launched;
use meeting::Meeting;
use model::{Model, Trained};
use overlane::{BoxError, Communicator, CommunicatorId, Device, Executor, Profile, devices};

/// Data-parallel training.
#[derive(Parser)]
struct Options {
    /// The layers of the model.
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u16).range(1..=1000))]
    layers: u16,
    /// The inputs and the outputs of each layer.
    #[arg(long, default_value_t = 256, value_parser = value_parser!(u16).range(1..=16_384))]
    width: u16,
    /// The samples of one step, on all ranks together.
    #[arg(long, default_value_t = 512, value_parser = value_parser!(u32).range(1..=65_536))]
    batch: u32,
    /// The steps to make.
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    steps: u32,
    /// Runs this many ranks in this process, on the CPU.
    #[arg(long, value_parser = value_parser!(u8).range(1..=64))]
    ranks: Option<u8>,
    /// Where rank 0 leaves NCCL's id for the others [default: MASTER_ADDR, or a file in this folder].
    #[arg(long)]
    id_file: Option<PathBuf>,
    /// The most seconds to wait for another rank.
    #[arg(long, default_value_t = 60, value_parser = value_parser!(u64).range(1..=86_400))]
    time_limit: u64,
    /// Lets the ranks of one machine share a GPU, by talking over loopback. For trying it out.
    #[arg(long)]
    share_gpu: bool,
    /// Profiles every rank, and writes the timeline of rank 0's last step: .html, .json (Perfetto), .svg or .profile.
    #[arg(long, value_name = "OUT")]
    profile: Option<PathBuf>,
}

fn main() -> ExitCode {
    let mut console = Console::standard();
    let options: Options = console.options();
    match run(&options, &mut console) {
        Ok(()) => console.finish(0),
        Err(error) => console.fail(2, error),
    }
}

fn run(options: &Options, console: &mut Console) -> Result<(), BoxError> {
    options.profile.iter().try_for_each(Profile::check_path)?;
    let mut launched = Launched::find(|name| std::env::var(name).ok())?;
    if let Some(launched) = &mut launched {
        options.id_file.iter().for_each(|path| launched.meeting = Meeting::File(path.clone()));
        let host = format!("rank{}", launched.rank);
        let sharing =
            [("NCCL_HOSTID", &*host), ("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_NET", "Socket")];
        // SAFETY: the process has no other thread yet.
        sharing
            .into_iter()
            .filter(|_| options.share_gpu)
            .for_each(|(name, value)| unsafe { std::env::set_var(name, value) });
    }
    tokio::runtime::Runtime::new()?.block_on(train(options, launched, console))
}

/// All ranks of a communicator, in this process.
async fn join_here(
    executors: Vec<Executor>,
    limit: Duration,
) -> overlane::Result<Vec<(Executor, Communicator)>> {
    let (id, world) = (CommunicatorId::new(&executors[0])?, executors.len());
    let joining = executors
        .iter()
        .enumerate()
        .map(|(rank, it)| Communicator::join(it, &id, rank, world, limit));
    let joined = try_join_all(joining).await?;
    Ok(executors.into_iter().zip(joined).collect())
}

fn gpu_for(launched: &Launched, may_share: bool) -> Result<Executor, BoxError> {
    let count = devices::count()?;
    // A launcher may show each process only its own GPU.
    if launched.local_rank >= count && count != 1 && !(may_share && count > 0) {
        let rank = launched.local_rank;
        return Err(format!(
            "local rank {rank} needs a GPU, and there are {count}; use --ranks for the CPU"
        )
        .into());
    }
    Ok(Executor::open(Device::Cuda(launched.local_rank % count))?)
}

async fn train(
    options: &Options,
    launched: Option<Launched>,
    console: &mut Console<'_>,
) -> Result<(), BoxError> {
    let limit = Duration::from_secs(options.time_limit);
    let ranks = match (launched, options.ranks) {
        (Some(_), Some(_)) => {
            return Err("--ranks is for a process that no launcher started".into());
        }
        (Some(launched), None) => {
            let gpu = gpu_for(&launched, options.share_gpu)?;
            vec![(gpu.clone(), launched.join(&gpu, limit).await?)]
        }
        (None, Some(ranks)) => {
            join_here(
                (0..ranks).map(|_| Executor::open(Device::Cpu)).collect::<Result<_, _>>()?,
                limit,
            )
            .await?
        }
        (None, None) => join_here(vec![Executor::new()?], limit).await?,
    };
    let model = Model {
        layers: options.layers.into(),
        width: options.width.into(),
        batch: options.batch as usize,
    };
    let (start, steps, world) = (Instant::now(), options.steps as usize, ranks[0].1.world());
    if model.batch < world {
        return Err(
            format!("a batch of {} has no sample for each of {world} ranks", model.batch).into()
        );
    }
    let training =
        ranks.iter().map(|(gpu, ranks)| model.train(gpu, ranks, steps, options.profile.is_some()));
    for ((gpu, rank), Trained { weights, losses, profile }) in
        ranks.iter().zip(try_join_all(training).await?)
    {
        let norm = weights.iter().map(|&it| f64::from(it).powi(2)).sum::<f64>().sqrt();
        writeln!(
            console,
            "rank {} of {world} on {}: {steps} steps in {:.1?}, loss {:.5} to {:.5}, weights of norm {norm:.5}",
            rank.rank(),
            gpu.device(),
            start.elapsed(),
            losses[0],
            losses[steps - 1]
        );
        if let Some((profile, path)) =
            profile.zip(options.profile.as_ref()).filter(|_| rank.rank() == 0)
        {
            writeln!(console, "\n{profile}");
            profile.save(path)?;
        }
    }
    Ok(())
}
