//! A stack of square layers, and one step of training it on a rank's share of a batch.

use overlane::ops;
use overlane::ops::collective::{self, Reduction};
use overlane::ops::linalg::{self, Matrix};
use overlane::{
    Bindings, Buffer, Communicator, Executor, Graph, Grid, Kernel, Profile, Result, RunOptions,
    Slot, View,
};

const SOURCE: &str = include_str!("kernels.cu");
const RATE: f32 = 0.2;

#[derive(Clone, Copy)]
pub struct Model {
    pub layers: usize,
    pub width: usize,
    /// The samples of one step, on all ranks together.
    pub batch: usize,
}

struct Step {
    graph: Graph,
    weights: Slot<f32>,
    samples: Buffer<f32>,
    loss: Buffer<f32>,
}

pub struct Trained {
    pub weights: Vec<f32>,
    /// The mean squared error of each step.
    pub losses: Vec<f32>,
    pub profile: Option<Profile>,
}

impl Model {
    /// The model learns to give back its samples.
    fn step(self, rows: usize) -> Result<Step> {
        let squash = Kernel::cuda("squash", SOURCE)
            .twin(|x: &mut [f32], _: usize| x.iter_mut().for_each(|x| *x /= 1.0 + x.abs()));
        let unsquash =
            Kernel::cuda("unsquash", SOURCE).twin(|gradient: &mut [f32], y: &[f32], _: usize| {
                gradient
                    .iter_mut()
                    .zip(y)
                    .for_each(|(gradient, y)| *gradient *= (1.0 - y.abs()).powi(2))
            });
        let (mut graph, Self { layers, width, batch }) = (Graph::named("training step"), self);
        let (len, grid) = (rows * width, Grid::cover(rows * width, 256));
        let weights = graph.slot::<f32>("weights", layers * width * width);
        let of_layer = |layer: usize| weights.range(layer * width * width..).first(width * width);
        let (square, tall) = (
            |it: View<f32>| Matrix::row_major(it, width, width),
            |it: Buffer<f32>| Matrix::row_major(it, rows, width),
        );

        let mut values = vec![graph.input::<f32>("samples", len)];
        for layer in 0..layers {
            let next = graph.buffer::<f32>(&format!("values {layer}"), len);
            graph.add(
                linalg::gemm(1.0, tall(values[layer]), square(of_layer(layer)), 0.0, tall(next))
                    .named(format!("forward {layer}")),
            )?;
            // SAFETY: the kernel touches `len` elements.
            unsafe { graph.launch(&squash, grid, (next.update(), len)) }?;
            values.push(next);
        }
        let (mut error, loss) = (graph.buffer::<f32>("error", len), graph.output::<f32>("loss", 1));
        graph.add(ops::sub(values[layers], values[0], error))?;
        graph.add(ops::dot(error, error, loss))?;

        // Nothing here speaks of overlap. An all-reduce and the next layer's products share no data.
        for layer in (0..layers).rev() {
            let gradient = *graph.buffer::<f32>(&format!("gradient {layer}"), width * width);
            // SAFETY: the kernel touches `len` elements of each.
            unsafe {
                graph.launch(&unsquash, grid, (error.update(), values[layer + 1].read(), len))
            }?;
            graph.add(
                linalg::gemm(1.0, tall(values[layer]).t(), tall(error), 0.0, square(gradient))
                    .named(format!("gradient {layer}")),
            )?;
            graph.add(
                collective::all_reduce(gradient, Reduction::Sum)
                    .named(format!("all-reduce {layer}")),
            )?;
            if layer > 0 {
                let earlier = graph.buffer::<f32>(&format!("error {layer}"), len);
                graph.add(
                    linalg::gemm(1.0, tall(error), square(of_layer(layer)).t(), 0.0, tall(earlier))
                        .named(format!("backward {layer}")),
                )?;
                error = earlier;
            }
            graph.add(
                ops::axpy(-RATE / batch as f32, gradient, of_layer(layer))
                    .named(format!("update {layer}")),
            )?;
        }
        graph.add(collective::all_reduce(loss, Reduction::Sum))?;
        Ok(Step { graph, weights, samples: values[0], loss })
    }

    /// Every rank starts from the same weights, and makes just its own samples of the same batches.
    pub async fn train(
        self,
        gpu: &Executor,
        ranks: &Communicator,
        steps: usize,
        profiles: bool,
    ) -> Result<Trained> {
        let own = self.batch * ranks.rank() / ranks.world()
            ..self.batch * (ranks.rank() + 1) / ranks.world();
        let (step, mut random) = (self.step(own.len())?, fastrand::Rng::with_seed(0));
        let reach = (3.0 / self.width as f32).sqrt();
        let initial = (0..step.weights.len()).map(|_| (2.0 * random.f32() - 1.0) * reach).collect();
        let weights = gpu.upload("weights", initial).await?;
        let bindings = Bindings::new().bind(step.weights, &weights).communicator(ranks);
        let program = gpu.load_with(step.graph.plan()?, bindings).await?;

        let (mut frame, mut losses) = (program.frame().await?, Vec::new());
        for number in 0..steps {
            for (sample, row) in own.clone().zip(frame[step.samples].chunks_mut(self.width)) {
                let mut random =
                    fastrand::Rng::with_seed((1 + number * self.batch + sample) as u64);
                row.fill_with(|| random.f32() - 0.5);
            }
            frame = program.run_with(frame, RunOptions::new().profile(profiles)).await?;
            losses.push(frame[step.loss][0] / (self.batch * self.width) as f32);
        }
        let profile = if profiles { Some(frame.profile().await?) } else { None };
        Ok(Trained { weights: weights.download().await?, losses, profile })
    }
}
