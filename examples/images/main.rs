//! Finds the edges and the histogram of each image in a folder, with several images in flight.
//!
//! Exits with 1 if some file was skipped, and with 2 if nothing could be done. Subfolders and files
//! of other kinds are named as passed over, and do not change the status.

#![warn(clippy::print_stdout, clippy::print_stderr)]

mod batch;
#[path = "../common/console.rs"]
mod console;
mod decode;
#[cfg(test)]
#[path = "../common/lost_output.rs"]
mod lost_output;
mod output;
mod pipeline;
mod source;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use batch::Batch;
use clap::Parser;
use console::Console;
use futures::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use output::Output;
use overlane::{BoxError, Error, ErrorKind, Executor, Profile};
use source::Source;

const IN_FLIGHT: usize = 3;
/// Every frame of a program has room for its largest image, so a larger one gets its own program.
const MAX_SHARED_PIXELS: usize = 1 << 26;
const MOST_PROFILED_OPS: usize = 100_000;

/// Finds the edges and the histogram of each PNG and JPEG file in a folder.
#[derive(Parser)]
struct Options {
    /// The folder to read. Without one, images are generated.
    folder: Option<PathBuf>,
    /// Where NAME.edges.png and histograms.csv are written.
    #[arg(long, value_name = "FOLDER", default_value = "target/images")]
    out: PathBuf,
    /// Writes the timeline of the runs: .html, .json (Perfetto), .svg or .profile.
    #[arg(long, value_name = "OUT")]
    profile: Option<PathBuf>,
}

#[tokio::main]
async fn main() -> ExitCode {
    let mut console = Console::standard();
    let options: Options = console.options();
    match async { run(&Executor::new()?, &options, &mut console).await }.await {
        Ok(0) => console.finish(0),
        Ok(_) => console.finish(1),
        Err(error) => console.fail(2, error),
    }
}

/// Returns how many files were skipped.
async fn run(
    gpu: &Executor,
    options: &Options,
    console: &mut Console<'_>,
) -> Result<usize, BoxError> {
    let mut passed_over = 0;
    let sources = match &options.folder {
        Some(folder) => source::in_folder(folder, |name, reason| {
            console.note(format!("passed over {name:?}: {reason}"));
            passed_over += 1;
        })
        .map_err(|error| format!("{folder:?}: {error}"))?,
        None => source::made(),
    };
    if sources.is_empty() {
        return Err("the folder has no PNG or JPEG file".into());
    }
    let names = sources.iter().map(Source::name);
    let output = Output::prepare(&options.out, names, sources.iter().filter_map(Source::path))?;
    options.profile.iter().try_for_each(Profile::check_path)?;
    writeln!(console, "device        {}", gpu.device());
    let profiler = options.profile.as_ref().map(|path| (gpu.profiler(MOST_PROFILED_OPS), path));

    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} images")?;
    let bar = ProgressBar::new(sources.len() as u64).with_style(style);
    let mut rows = Vec::new();
    let start = process_all(gpu, &sources, &output, console, |console, source, result| {
        match result {
            Ok(histogram) => rows.push((source.name(), histogram)),
            Err(error) => {
                bar.suspend(|| console.note(format!("skipped {:?}: {error}", source.name())))
            }
        }
        bar.inc(1);
    })
    .await?;
    bar.finish_and_clear();
    gpu.check()?;
    if rows.is_empty() {
        return Err("every image was skipped, so nothing was written".into());
    }
    rows.sort();
    output.save_table(&rows)?;

    let (done, skipped) = (rows.len(), sources.len() - rows.len());
    let pixels: u64 = rows.iter().flat_map(|row| &row.1).map(|&count| u64::from(count)).sum();
    let seconds = start.elapsed().as_secs_f64();
    let (images_a_second, megapixels_a_second) =
        (done as f64 / seconds, pixels as f64 / 1e6 / seconds);
    writeln!(
        console,
        "done          {done} images in {seconds:.2} s, {skipped} skipped, {passed_over} passed over, written to {}",
        options.out.display()
    );
    writeln!(
        console,
        "throughput    {images_a_second:.1} images/s, {megapixels_a_second:.1} Mpixel/s, with decoding and encoding"
    );
    if let Some((profiler, path)) = profiler {
        let profile = profiler.finish().await?;
        writeln!(console, "\n{profile}");
        profile.save(path)?;
    }
    Ok(skipped)
}

/// Reports each image's histogram or error, and returns when the first image was begun.
///
/// Images share one program. Any that it has no room for then go one at a time, each with a program
/// of its own size, so that a huge image can fail only itself.
async fn process_all(
    gpu: &Executor,
    sources: &[Source],
    output: &Output,
    console: &mut Console<'_>,
    mut report: impl FnMut(&mut Console, &Source, Result<Vec<u32>, BoxError>),
) -> Result<Instant, BoxError> {
    let (mut shared, mut alone) = (Vec::new(), Vec::new());
    for source in sources {
        match source.pixels() {
            Ok(pixels) if pixels <= MAX_SHARED_PIXELS => shared.push((source, pixels)),
            Ok(pixels) => alone.push((source, pixels)),
            Err(error) => report(console, source, Err(error)),
        }
    }

    let max_pixels = shared.iter().map(|&(_, pixels)| pixels).max().unwrap_or(0);
    let loaded = Batch::load(gpu, max_pixels, IN_FLIGHT).await;
    let start = Instant::now();
    match loaded {
        Ok(batch) => {
            writeln!(console, "{}", batch.program.plan().memory());
            let images = shared.iter().map(|&(source, _)| source.clone()).collect();
            let mut results = batch.process(images, output).zip(stream::iter(shared));
            while let Some((result, (source, pixels))) = results.next().await {
                match result {
                    Err(error) if error.downcast_ref().is_some_and(is_lack_of_memory) => {
                        alone.push((source, pixels));
                    }
                    result => report(console, source, result),
                }
            }
        }
        Err(error) if is_lack_of_memory(&error) => alone.extend(shared),
        Err(error) => return Err(error.into()),
    }

    for (source, pixels) in alone {
        gpu.trim().await?;
        let result = async {
            let batch = Batch::load(gpu, pixels, 1).await?;
            let result = batch.process(vec![source.clone()], output).next().await;
            result.expect("each image gives one result")
        };
        report(console, source, result.await);
    }
    Ok(start)
}

fn is_lack_of_memory(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::OutOfMemory { .. } | ErrorKind::OverBudget { .. })
}
