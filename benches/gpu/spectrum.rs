//! The graph of `examples/spectrum` against CuPy, on pinned blocks of 32 MiB.

#[path = "../../examples/spectrum/spectrometer.rs"]
mod spectrometer;

use std::time::Instant;

use futures::{TryStreamExt, stream};
use serde_json::{Value, json};
use spectrometer::Spectrometer;

use crate::python::Python;
use crate::rig::{Outcome, Rig, Samples, ensure, micros, quantile};

const SIZE: usize = 4096;
const FRAMES: usize = 4096;
const BLOCKS: usize = 64;
const ROUNDS: usize = 12;

pub async fn stream(rig: Rig) -> Outcome<Value> {
    let (file, mut random) = (tempfile::NamedTempFile::new()?, fastrand::Rng::with_seed(1));
    let block = Vec::from_iter((0..FRAMES * SIZE).map(|_| random.i16(..)));
    std::fs::write(&file, bytemuck::cast_slice(&block))?;
    let mut python = Python::start(
        include_str!("spectrum.py"),
        [file.path().as_os_str(), SIZE.to_string().as_ref()],
    )?;
    let Spectrometer { program, frames, samples: input, power, total } =
        Spectrometer::<i16>::new(&rig.gpu, SIZE, FRAMES).await?;
    let mut filled = Vec::new();
    for _ in 0..4 {
        let mut frame = program.frame().await?;
        frame.set_len(frames, FRAMES)?;
        frame[input].copy_from_slice(&block);
        filled.push(frame);
    }
    // As with CuPy, the samples are in pinned memory already. So each item swaps in a frame that has them.
    let (filled, mut samples, mut one_stream, mut theirs) =
        (std::sync::Mutex::new(filled), Samples::default(), Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        let start = Instant::now();
        let mut results = program.map(stream::iter(0..BLOCKS), |_, frame| -> Outcome {
            *frame = filled.lock().ok().and_then(|mut it| it.pop()).ok_or("too few frames")?;
            Ok(())
        });
        while let Some(((), frame)) = results.try_next().await? {
            ensure(frame[power][1] > 0.0, "the power")?;
            filled.lock().map_err(|_| "poisoned")?.push(frame);
        }
        let ours = micros(start);
        let (serial, _): (f64, Vec<f64>) = python.ask(json!([BLOCKS, 1]))?;
        let overlapped: f64;
        (overlapped, theirs) = python.ask(json!([BLOCKS, 3]))?;
        if round > 1 {
            samples.ours.push(ours);
            samples.baseline.push(overlapped);
            one_stream.push(serial);
        }
    }
    let ours = total.download().await?;
    let is_close =
        |(ours, theirs): (&f64, &f64)| (ours / ROUNDS as f64 / theirs - 1.0).abs() < 1e-4;
    ensure(ours.len() == theirs.len() && ours.iter().zip(&theirs).all(is_close), "the spectra")?;
    let mut line = samples.report(&format!("CuPy {} on three streams", python.version));
    line["one_stream_us"] = quantile(&one_stream, 0.5).into();
    Ok(line)
}
