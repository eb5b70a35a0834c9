//! The graph: window, transform, power and a running sum, for one block of samples.

use std::f32::consts::TAU;

use overlane::expr::{self, Complex};
use overlane::ops::fft;
use overlane::{
    Bindings, Buffer, DeviceBuffer, Executor, Graph, Job, Length, Number, Program, Result,
};

/// A block is some frames of `size` samples, which do not overlap.
pub struct Spectrometer<Sample> {
    pub program: Program,
    pub frames: Length,
    pub samples: Buffer<Sample>,
    /// The power in each bin, summed over the block's frames.
    pub power: Buffer<f32>,
    /// The same over all blocks so far.
    pub total: DeviceBuffer<f64>,
}

impl<Sample: Number> Spectrometer<Sample> {
    pub async fn new(gpu: &Executor, size: usize, most_frames: usize) -> Result<Self> {
        let bins = size / 2 + 1;
        let (hann, total) = (gpu.unwritten("window", size).await?, gpu.zeros("total", bins).await?);
        let mut job = Job::new();
        let (window, angle) = (job.share(&hann), expr::index().cast::<f32>() * (TAU / size as f32));
        job.assign(window, (1.0 - angle.cos()) / 2.0)?;
        gpu.submit(job).await?;

        let mut graph = Graph::named("spectrum");
        let frames = graph.length("frames", most_frames);
        let (samples, power) = (graph.input("samples", frames * size), graph.output("power", bins));
        let (window, sum) = (graph.slot::<f32>("window", size), graph.slot::<f64>("total", bins));
        let windowed = graph.buffer::<f32>("windowed", frames * size);
        let spectra = graph.buffer::<Complex<f32>>("spectra", frames * bins);
        graph.assign(windowed, samples.cast::<f32>() * window.each_row())?;
        graph.add(fft::forward_real(size, windowed, spectra))?;
        graph.assign(power, spectra.norm_sqr().per_column().sum())?;
        graph.assign(sum, sum + power.cast::<f64>())?;

        let bindings = Bindings::new().bind(window, &hann).bind(sum, &total);
        let program = gpu.load_with(graph.plan()?, bindings).await?;
        Ok(Self { program, frames, samples, power, total })
    }
}
