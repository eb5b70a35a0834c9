//! Finds the edges and the histogram of each image in a folder, with several images in flight.
//!
//! Exits with 1 if some file was skipped, and with 2 if nothing could be done.

mod pipeline;
mod source;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use futures::{StreamExt, stream};
use image::{ExtendedColorType, ImageEncoder, codecs::png::PngEncoder};
use indicatif::{ProgressBar, ProgressStyle};
use overlane::{BoxError, Executor, Frame, PlanOptions, Profile, Program};
use pipeline::Pipeline;
use source::{RESULT_SUFFIX, Source};
use tokio::task::spawn_blocking;

const IN_FLIGHT: usize = 3;
const MOST_PROFILED_OPS: usize = 100_000;

/// An image's name, width and height.
type Tag = (std::ffi::OsString, (u32, u32));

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
    let options = Options::parse();
    match async { run(&Executor::new()?, &options).await }.await {
        Ok(0) => ExitCode::SUCCESS,
        Ok(_) => ExitCode::from(1),
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(2)
        }
    }
}

/// Returns how many files were skipped.
async fn run(gpu: &Executor, options: &Options) -> Result<usize, BoxError> {
    let at = |path: &Path, error: std::io::Error| format!("{}: {error}", path.display());
    let sources = match &options.folder {
        Some(folder) => source::in_folder(folder).map_err(|error| at(folder, error))?,
        None => source::made(),
    };
    if sources.is_empty() {
        return Err("the folder has no PNG or JPEG file".into());
    }
    std::fs::create_dir_all(&options.out).map_err(|error| at(&options.out, error))?;

    options.profile.iter().try_for_each(Profile::check_path)?;
    let most_pixels = sources.iter().filter_map(|source| source.pixels().ok()).max().unwrap_or(0);
    let (graph, pipeline) = Pipeline::new(most_pixels)?;
    let plan = graph.plan_with(PlanOptions::new().in_flight(IN_FLIGHT))?;
    println!("device        {}\n{}", gpu.device(), plan.memory());
    let program = gpu.load(plan).await?;
    let profiler = options.profile.as_ref().map(|path| (gpu.profiler(MOST_PROFILED_OPS), path));

    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} images")?;
    let (bar, start) = (ProgressBar::new(sources.len() as u64).with_style(style), Instant::now());
    let mut results =
        process(&program, pipeline, sources.clone(), &options.out).zip(stream::iter(&sources));
    let (mut table, mut pixels, mut skipped) = (Vec::new(), 0, 0);
    writeln!(table, "image{}", (0..256).map(|level| format!(",{level}")).collect::<String>())?;
    while let Some((result, source)) = results.next().await {
        let name = source.name().to_string_lossy().into_owned();
        match result {
            Ok(histogram) => {
                pixels += histogram.iter().map(|&count| u64::from(count)).sum::<u64>();
                let counts: String = histogram.iter().map(|count| format!(",{count}")).collect();
                writeln!(table, "\"{}\"{counts}", name.replace('"', "\"\""))?;
            }
            Err(error) => {
                bar.suspend(|| eprintln!("skipped {name}: {error}"));
                skipped += 1;
            }
        }
        bar.inc(1);
    }
    bar.finish_and_clear();
    save(&options.out.join("histograms.csv"), &table)?;
    gpu.check()?;

    let (done, seconds) = (sources.len() - skipped, start.elapsed().as_secs_f64());
    let (images_a_second, megapixels_a_second) =
        (done as f64 / seconds, pixels as f64 / 1e6 / seconds);
    println!(
        "done          {done} images in {seconds:.2} s, {skipped} skipped, written to {}",
        options.out.display()
    );
    println!(
        "throughput    {images_a_second:.1} images/s, {megapixels_a_second:.1} Mpixel/s, with decoding and encoding"
    );
    if let Some((profiler, path)) = profiler {
        let profile = profiler.finish().await?;
        println!("\n{profile}");
        profile.save(path)?;
    }
    Ok(skipped)
}

/// Decodes on threads, runs on the device, and encodes on threads. Yields each image's histogram.
fn process(
    program: &Program,
    pipeline: Pipeline,
    sources: Vec<Source>,
    out: &Path,
) -> impl futures::Stream<Item = Result<Vec<u32>, BoxError>> + Unpin {
    let threads = std::thread::available_parallelism().map_or(2, usize::from).min(16);
    let decode = |source: Source| {
        spawn_blocking(move || source.pixels().and_then(|_| Ok((source.name(), source.read()?))))
    };
    let decoded = stream::iter(sources).map(decode).buffered(threads);
    let computed = program.map(decoded, move |decoded, frame| {
        let (name, image) = decoded??;
        pipeline.fill(frame, &image)?;
        Ok::<_, BoxError>((name, image.dimensions()))
    });
    let encode = move |computed: Result<(Tag, Frame), BoxError>| {
        let out = out.to_owned();
        spawn_blocking(move || {
            let ((mut name, (width, height)), frame) = computed?;
            let mut png = Vec::new();
            PngEncoder::new(&mut png).write_image(
                &frame[pipeline.edges],
                width,
                height,
                ExtendedColorType::L8,
            )?;
            name.push(RESULT_SUFFIX);
            save(&out.join(name), &png)?;
            Ok(frame[pipeline.histogram].to_vec())
        })
    };
    computed.map(encode).buffered(threads).map(|joined| joined?)
}

/// Replaces a file whole or not at all.
fn save(path: &Path, bytes: &[u8]) -> Result<(), BoxError> {
    let partial = path.with_extension("partial");
    let saved = std::fs::write(&partial, bytes).and_then(|()| std::fs::rename(&partial, path));
    saved.map_err(|error| {
        _ = std::fs::remove_file(&partial);
        format!("{}: {error}", path.display()).into()
    })
}
