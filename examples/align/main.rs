//! Scores the best local alignment of two sequences, as a wavefront of tiles in one resident kernel.
//!
//! Exits with 1 if the score differs from the plain version's, and with 2 if nothing could be done.

#![warn(clippy::print_stdout, clippy::print_stderr)]

#[path = "../common/console.rs"]
mod console;
mod fasta;
#[cfg(test)]
#[path = "../common/gzip.rs"]
mod gzip;
#[path = "../common/input.rs"]
mod input;
#[cfg(test)]
#[path = "../common/lost_output.rs"]
mod lost_output;
mod pick;
#[cfg(test)]
mod tests;
mod wavefront;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, value_parser};
use console::Console;
use fasta::Sequence;
use overlane::{BoxError, Executor, Profile, RunOptions};
use wavefront::{Scoring, Tile, Wavefront};

/// Planning takes about 2 KB and 10 µs for each tile, so long sequences get larger ones.
const MOST_TILES: usize = 260_000;
const LARGEST: Tile = Tile { height: 3584, width: 1024 };

/// Smith-Waterman scores for two FASTA sequences.
#[derive(Parser)]
struct Options {
    /// Two files with a sequence each, or one with both, plain or gzipped. With none, two related sequences are made.
    #[arg(num_args = 0..=2)]
    files: Vec<PathBuf>,
    /// The record to take from the first file, by the first word of its title or by all of it.
    #[arg(long, value_name = "NAME", requires = "files")]
    first: Option<String>,
    /// The record to take from the second file, or from the only one.
    #[arg(long, value_name = "NAME", requires = "files")]
    second: Option<String>,
    /// The length of the sequences that are made.
    #[arg(long, default_value_t = 5000, value_parser = value_parser!(u32).range(1..=900_000), conflicts_with = "files")]
    length: u32,
    /// What two equal letters add.
    #[arg(long = "match", default_value_t = 2, value_parser = value_parser!(i32).range(1..=1000))]
    same: i32,
    /// What two different letters take away.
    #[arg(long, default_value_t = 3, value_parser = value_parser!(i32).range(1..=1000))]
    mismatch: i32,
    /// What each letter against a gap takes away.
    #[arg(long, default_value_t = 4, value_parser = value_parser!(i32).range(1..=1000))]
    gap: i32,
    /// Leaves out the plain version, which takes about 2 s for 30,000 letters each.
    #[arg(long)]
    no_check: bool,
    /// Writes the run's timeline: .html, .json (Perfetto), .svg or .profile.
    #[arg(long, value_name = "OUT")]
    profile: Option<PathBuf>,
}

#[tokio::main]
async fn main() -> ExitCode {
    let mut console = Console::standard();
    let options: Options = console.options();
    match align(&options, &mut console).await {
        Ok(true) => console.finish(0),
        Ok(false) => console.fail(1, "the two scores differ"),
        Err(error) => console.fail(2, error),
    }
}

fn sequences(options: &Options) -> Result<[Sequence; 2], BoxError> {
    if options.files.is_empty() {
        let made = wavefront::made_pair(options.length as usize, 1);
        return Ok(made.map(|letters| Sequence { title: "made".into(), letters }));
    }
    let choices = [options.first.as_deref(), options.second.as_deref()];
    let mut picked = Vec::new();
    for (path, choices) in options.files.iter().zip(choices.chunks(2 / options.files.len())) {
        picked.extend(
            pick::pick(path, choices).map_err(|error| format!("{}: {error}", path.display()))?,
        );
    }
    Ok(picked.try_into().expect("each choice gives one sequence"))
}

fn tile_for([rows, columns]: [usize; 2]) -> Result<Tile, String> {
    let double = |tile: &Tile| {
        (tile.height < LARGEST.height)
            .then(|| Tile { height: 2 * tile.height, width: LARGEST.width.min(2 * tile.width) })
    };
    std::iter::successors(Some(Tile::BEST), double)
        .find(|tile| rows.div_ceil(tile.height) * columns.div_ceil(tile.width) <= MOST_TILES)
        .ok_or_else(|| {
            format!("{rows} by {columns} letters are too many; about 900,000 each are the most")
        })
}

/// Says whether the plain version agrees.
async fn align(options: &Options, console: &mut Console<'_>) -> Result<bool, BoxError> {
    options.profile.iter().try_for_each(Profile::check_path)?;
    let [down, across] = sequences(options)?;
    let lens = [down.letters.len(), across.letters.len()];
    let scoring = Scoring { same: options.same, different: -options.mismatch, gap: -options.gap };
    let (gpu, wavefront) = (Executor::new()?, Wavefront::new(lens, scoring, tile_for(lens)?)?);
    let plan = wavefront.graph.plan()?;
    writeln!(console, "device        {}", gpu.device());
    writeln!(
        console,
        "sequences     {} ({} letters), {} ({} letters)",
        fasta::name(&down.title).escape_debug(),
        lens[0],
        fasta::name(&across.title).escape_debug(),
        lens[1]
    );
    let resident = plan.regions().iter().map(Vec::len).sum::<usize>();
    writeln!(
        console,
        "ops           {}, of which {resident} are resident\n{}",
        plan.dag().node_count(),
        plan.memory()
    );

    let program = gpu.load(plan).await?;
    let mut frame = program.frame().await?;
    frame[wavefront.down].copy_from_slice(&down.letters);
    frame[wavefront.across].copy_from_slice(&across.letters);
    let start = Instant::now();
    let frame =
        program.run_with(frame, RunOptions::new().profile(options.profile.is_some())).await?;
    let score = frame[wavefront.score][0];
    writeln!(console, "score         {score}, in {:.1?}", start.elapsed());
    if let Some(path) = &options.profile {
        let profile = frame.profile().await?;
        writeln!(console, "\n{profile}");
        profile.save(path)?;
    }
    if options.no_check {
        return Ok(true);
    }
    let start = Instant::now();
    let plain = wavefront::plain_score(&down.letters, &across.letters, scoring);
    writeln!(console, "plain score   {plain}, in {:.1?}", start.elapsed());
    Ok(plain == score)
}
