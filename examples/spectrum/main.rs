//! Streams a sound file of any length through window, FFT and power, to a spectrogram.
//!
//! Exits with 1 if the result differs from a direct transform, and with 2 if nothing could be done.

#![warn(clippy::print_stdout, clippy::print_stderr)]
#![forbid(unsafe_code)]

#[path = "../common/console.rs"]
mod console;
mod picture;
mod source;
mod spectrometer;
#[cfg(test)]
mod tests;

use std::f64::consts::TAU;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, value_parser};
use console::Console;
use futures::{TryStreamExt, stream};
use overlane::expr::Complex;
use overlane::{BoxError, Executor};
use source::{Raw, Source};
use spectrometer::Spectrometer;

const MAX_BLOCK_SAMPLES: u64 = 8 << 20;

/// Draws the spectrogram of a WAV file. Its channels are averaged.
#[derive(Parser)]
struct Options {
    file: PathBuf,
    /// The PNG file to write.
    #[arg(long, short, default_value = "spectrogram.png")]
    out: PathBuf,
    /// The file has no header, and samples of this type.
    #[arg(long)]
    raw: Option<Raw>,
    /// The samples in each transform. The picture is half as high.
    #[arg(long, default_value_t = 1024, value_parser = value_parser!(u32).range(2..=65_536))]
    size: u32,
    /// The most columns of the picture. Each averages some transforms.
    #[arg(long, default_value_t = 1600, value_parser = value_parser!(u32).range(1..=8192))]
    width: u32,
}

#[tokio::main]
async fn main() -> ExitCode {
    let mut console = Console::standard();
    let options: Options = console.options();
    match async { analyse(&Executor::new()?, &options, &mut console).await }.await {
        Ok(true) => console.finish(0),
        Ok(false) => console.fail(1, "the result differs from a direct transform"),
        Err(error) => console.fail(2, error),
    }
}

/// The power of one bin in some frames, by the definition.
fn direct(samples: &[f32], size: usize, bin: usize) -> f64 {
    let angle = |at: usize| TAU * (at % size) as f64 / size as f64;
    let weights = Vec::from_iter(
        (0..size).map(|at| Complex::cis(-angle(at * bin)) * (1.0 - angle(at).cos()) / 2.0),
    );
    let amplitude = |frame: &[f32]| {
        frame.iter().zip(&weights).map(|(&x, weight)| weight * f64::from(x)).sum::<Complex<f64>>()
    };
    samples.chunks(size).map(|frame| amplitude(frame).norm_sqr()).sum()
}

/// Returns whether the block in the middle of the file matches a direct transform.
async fn analyse(
    gpu: &Executor,
    options: &Options,
    console: &mut Console<'_>,
) -> Result<bool, BoxError> {
    let in_file = |error: &dyn std::fmt::Display| format!("{}: {error}", options.file.display());
    if !options.out.extension().is_some_and(|it| it.eq_ignore_ascii_case("png")) {
        return Err("the name for --out must end in .png".into());
    }
    let mut source = Source::open(&options.file, options.raw).map_err(|error| in_file(&error))?;
    let (len, rate, size) = (source.len, source.rate, options.size as usize);
    let all_frames = Some(len.div_ceil(size as u64))
        .filter(|&it| it > 0)
        .ok_or_else(|| in_file(&"it has no samples"))?;
    let per_column = all_frames.div_ceil(options.width.into());
    let per_block = per_column.min(MAX_BLOCK_SAMPLES / size as u64);
    let frames_in = move |column: u64| per_column.min(all_frames - column * per_column);
    let width = all_frames.div_ceil(per_column);
    let blocks = (0..width).flat_map(|column| {
        (0..frames_in(column))
            .step_by(per_block as usize)
            .map(move |first| (column, first, per_block.min(frames_in(column) - first)))
    });

    let Spectrometer { program, frames, samples, power, total } =
        Spectrometer::<f32>::new(gpu, size, per_block as usize).await?;
    writeln!(console, "device        {}\n{}", gpu.device(), program.plan().memory());
    let (start, mut columns, mut is_right) =
        (Instant::now(), vec![vec![0.0; total.len()]; width as usize], false);
    let mut results = program.map(stream::iter(blocks), |(column, first, count), frame| {
        frame.set_len(frames, count as usize)?;
        source.read(&mut frame[samples]).map_err(|error| in_file(&error))?;
        Ok::<_, BoxError>((column, first))
    });
    while let Some(((column, first), frame)) = results.try_next().await? {
        for (mean, &power) in columns[column as usize].iter_mut().zip(&frame[power]) {
            *mean += f64::from(power) / frames_in(column) as f64;
        }
        if (column, first) == (width / 2, 0) {
            let allowed = 1e-4 * f64::from(frame[power].iter().copied().fold(1e-30, f32::max));
            let mut bins = frame[power].iter().enumerate().step_by(total.len().div_ceil(32));
            is_right = bins.all(|(bin, &got)| {
                (f64::from(got) - direct(&frame[samples], size, bin)).abs() <= allowed
            });
        }
    }
    let (total, took) = (total.download().await?, start.elapsed());
    picture::draw(&columns)
        .save(&options.out)
        .map_err(|error| format!("{}: {error}", options.out.display()))?;

    let peak = (0..total.len()).rev().max_by(|&a, &b| total[a].total_cmp(&total[b])).unwrap_or(0)
        as f64
        / size as f64;
    let peak = rate.map_or(format!("{peak:.5} cycles a sample"), |rate| {
        format!("{:.1} Hz", peak * f64::from(rate))
    });
    writeln!(
        console,
        "ran           {len} samples as {all_frames} transforms in {took:.1?}\nstrongest     {peak}"
    );
    writeln!(console, "wrote         {}, {width} x {}", options.out.display(), total.len());
    Ok(is_right)
}
