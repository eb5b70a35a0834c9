//! Takes images through one program: decodes on threads, runs on the device, and encodes on threads.

use std::ffi::OsString;

use futures::{Stream, StreamExt, stream};
use overlane::{BoxError, Executor, Frame, PlanOptions, Program, Result};
use tokio::task::spawn_blocking;

use crate::output::Output;
use crate::pipeline::Pipeline;
use crate::source::Source;

/// An image's name, width and height.
type Tag = (OsString, (u32, u32));

/// A program for images up to some size.
pub struct Batch {
    pub program: Program,
    pipeline: Pipeline,
}

impl Batch {
    pub async fn load(gpu: &Executor, max_pixels: usize, in_flight: usize) -> Result<Self> {
        let (graph, pipeline) = Pipeline::new(max_pixels)?;
        let plan = graph.plan_with(PlanOptions::new().in_flight(in_flight))?;
        Ok(Self { program: gpu.load(plan).await?, pipeline })
    }

    /// Saves each image's edges, and yields its histogram.
    pub fn process(
        &self,
        sources: Vec<Source>,
        output: &Output,
    ) -> impl Stream<Item = Result<Vec<u32>, BoxError>> + Unpin {
        let pipeline = self.pipeline;
        let threads = std::thread::available_parallelism().map_or(2, usize::from).min(16);
        let decode = |source: Source| {
            spawn_blocking(move || source.read().map(|image| (source.name(), image)))
        };
        let decoded = stream::iter(sources).map(decode).buffered(threads);
        let computed = self.program.map(decoded, move |decoded, frame| {
            let (name, image) = decoded??;
            pipeline.fill(frame, &image)?;
            Ok::<_, BoxError>((name, image.dimensions()))
        });
        let encode = move |computed: Result<(Tag, Frame), BoxError>| {
            let output = output.clone();
            spawn_blocking(move || {
                let ((name, dimensions), frame) = computed?;
                output.save_edges(name, dimensions, &frame[pipeline.edges])?;
                Ok(frame[pipeline.histogram].to_vec())
            })
        };
        computed.map(encode).buffered(threads).map(|joined| joined?)
    }
}
