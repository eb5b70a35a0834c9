//! A model of the Llama family on a device: its weights, a paged cache, and a program for each kind of step.

pub mod config;
mod graph;
pub mod kernels;
mod twins;

use std::fmt;

use config::{Config, PAGE};
use graph::Handles;
pub use graph::{MAX_PICKS, MAX_TOKENS};
use kernels::{Kernels, Row};
use overlane::half::bf16;
use overlane::{Bindings, BoxError, Bytes, DeviceBuffer, Executor, Frame, Plan, Program};

#[derive(Clone, Copy, Default)]
pub struct Sampling {
    /// At 0 the likeliest token is picked.
    pub temperature: f32,
    pub seed: u64,
}

/// One request's share of a step.
pub struct Part<'a> {
    /// How many of its tokens the cache has already.
    pub position: usize,
    pub tokens: &'a [u32],
    /// Its pages, in order. No other request has them.
    pub pages: &'a [usize],
    /// How to pick the token that follows, if one is wanted.
    pub sampling: Option<Sampling>,
}

/// The plans and the memory of a model, before anything is loaded.
pub struct Planned {
    config: Config,
    pages: usize,
    /// For a lone token, and for a batch.
    plans: [(Plan, Handles); 2],
}

impl Planned {
    /// With a cache of so many pages.
    pub fn new(gpu: &Executor, config: &Config, pages: usize) -> Result<Self, BoxError> {
        let kernels = Kernels::new(config);
        // Each size of a cuBLAS call needs a recording of its own.
        let padding = if gpu.device().is_gpu() { 16 } else { 1 };
        let plan = |padding| {
            let (graph, handles) = graph::build(config, &kernels, pages, padding)?;
            graph.plan_with(gpu.plan_options()).map(|plan| (plan, handles))
        };
        Ok(Self { config: config.clone(), pages, plans: [plan(None)?, plan(Some(padding))?] })
    }

    /// With as many pages as fit a budget for all its memory on the device, up to `max_pages`.
    pub fn within(
        gpu: &Executor,
        config: &Config,
        budget: Bytes,
        max_pages: usize,
    ) -> Result<Self, BoxError> {
        let least = Self::new(gpu, config, 1)?.total();
        let spare = budget.get().checked_sub(least.get());
        let spare = spare.ok_or_else(|| {
            format!(
                "the model needs {least} with one page of cache, and there is room for {budget}"
            )
        })?;
        // Each page also has 16 bytes in the list of each plan.
        let mut pages =
            (1 + spare / (2 * config.page_len() as u64 + 32)).min(max_pages as u64) as usize;
        loop {
            match Self::new(gpu, config, pages)? {
                planned if planned.total() <= budget => return Ok(planned),
                _ => pages -= 1,
            }
        }
    }

    fn parts(&self) -> [(&str, u64); 3] {
        let config = &self.config;
        let arenas: u64 = self.plans.iter().map(|it| it.0.memory().device.get()).sum();
        [
            ("weights", (2 * config.weights_len() + 4 * config.frequencies.len()) as u64),
            ("cache", (2 * self.pages * config.page_len()) as u64),
            ("steps", arenas + (4 * MAX_PICKS * config.vocabulary) as u64),
        ]
    }

    pub fn total(&self) -> Bytes {
        Bytes::new(self.parts().iter().map(|it| it.1).sum())
    }

    /// The ops of a lone token's step.
    pub fn ops(&self) -> usize {
        self.plans[0].0.dag().node_count()
    }

    /// `weights` has the tensors of [`Config::tensors`], one after another.
    pub async fn load(
        self,
        gpu: &Executor,
        weights: &DeviceBuffer<bf16>,
    ) -> Result<Model, BoxError> {
        let Self { config, pages, plans } = self;
        let frequencies = gpu.upload("frequencies", config.frequencies.clone()).await?;
        let cache = gpu.zeros("cache", pages * config.page_len()).await?;
        let logits = gpu.zeros("logits", MAX_PICKS * config.vocabulary).await?;
        let mut steps = Vec::new();
        for (plan, handles) in plans {
            let bindings = Bindings::new()
                .bind(handles.weights, weights)
                .bind(handles.frequencies, &frequencies)
                .bind(handles.cache, &cache)
                .bind(handles.logits, &logits);
            steps.push(Step {
                program: gpu.load_with(plan, bindings).await?,
                handles,
                frame: None,
            });
        }
        Ok(Model { config, pages, cache, logits, steps })
    }
}

impl fmt::Display for Planned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "planned peak  {}, for {} tokens in the cache", self.total(), self.pages * PAGE)?;
        self.parts()
            .iter()
            .try_for_each(|&(name, bytes)| write!(f, "\n  {name:12}{}", Bytes::new(bytes)))
    }
}

struct Step {
    program: Program,
    handles: Handles,
    frame: Option<Frame>,
}

pub struct Model {
    pub config: Config,
    pub pages: usize,
    #[allow(dead_code, reason = "the benchmark reads it")]
    pub cache: DeviceBuffer<bf16>,
    /// A row for each token that the last step has picked.
    #[allow(dead_code, reason = "the tests and the benchmark read it")]
    pub logits: DeviceBuffer<f32>,
    steps: Vec<Step>,
}

impl Model {
    /// Adds tokens to the cache. Returns the next token of each part that has a `sampling`.
    pub async fn step(&mut self, parts: &[Part<'_>]) -> Result<Vec<u32>, BoxError> {
        // The rows to pick from go first, so that no op has to gather them.
        let (mut rows, mut others, mut pages, mut picks) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for part in parts {
            let end = part.position + part.tokens.len();
            let own = part.pages.get(..end.div_ceil(PAGE)).ok_or("a request has too few pages")?;
            if part.tokens.is_empty()
                || part.tokens.iter().any(|&it| it as usize >= self.config.vocabulary)
            {
                return Err("a request has no tokens, or one that the model lacks".into());
            }
            let row = |(position, &token)| Row { token, position, table: pages.len() as u32 };
            others.extend((part.position as u32..).zip(part.tokens).map(row));
            if let Some(sampling) = part.sampling {
                rows.extend(others.pop());
                picks.push((sampling.temperature, mixed(sampling.seed, end)));
            }
            pages.extend_from_slice(own);
        }
        rows.append(&mut others);

        let Step { program, handles, frame: spare } = &mut self.steps[usize::from(rows.len() != 1)];
        let mut frame = match spare.take() {
            Some(frame) => frame,
            None => program.frame().await?,
        };
        for (length, count) in handles.counts.into_iter().flatten().zip([rows.len(), picks.len()]) {
            frame.set_len(length, count)?;
        }
        let len = self.config.page_len();
        frame.set_pages(handles.pages, pages.iter().map(|page| page * len..(page + 1) * len))?;
        frame[handles.rows].copy_from_slice(&rows);
        for (nth, &(temperature, seed)) in picks.iter().enumerate() {
            (frame[handles.temperatures][nth], frame[handles.seeds][nth]) = (temperature, seed);
        }
        let frame = spare.insert(program.run(frame).await?);
        Ok(frame[handles.picked][..picks.len()].to_vec())
    }
}

/// A seed for one position, so that a request's noise does not depend on its batch.
fn mixed(seed: u64, position: usize) -> u64 {
    let first = fastrand::Rng::with_seed(seed).u64(..);
    fastrand::Rng::with_seed(first ^ position as u64).u64(..)
}
