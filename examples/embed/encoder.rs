//! The encoder as one graph, for batches of any size up to its own.
//!
//! A batch's sentences lie end to end, with no padding between them. Their tokens are rounded up to
//! one of 28 counts, so that the recordings of the matrix products are few and are used again.

#[path = "twins.rs"]
mod twins;

use overlane::ops::linalg::{self, Matrix};
use overlane::{
    Bindings, BoxError, Buffer, DeviceBuffer, Executor, Frame, Graph, Grid, Kernel, Length, Op,
    PlanOptions, Program, View,
};
use parking_lot::Mutex;

use super::{
    Embeddings, HIDDEN, IN_FLIGHT, INNER, LONGEST_SENTENCE, MOST_SENTENCES, MOST_TOKENS, POSITIONS,
    Size,
};

pub const PRODUCT_SHARED_BYTES: usize = 8 * 2 * 32 * 13 * 16;
const HEAD: usize = 32;
const QUERIES: usize = 32;
/// The most tokens and sentences of a small batch.
const FEW: [usize; 2] = [256, 32];

pub struct Encoder {
    program: Program,
    frames: Mutex<Vec<Frame>>,
    /// Tokens and sentences.
    most: [usize; 2],
    /// How many tokens, tiles and sentences a batch has, and their descriptions.
    lengths: [Length; 3],
    inputs: [Buffer<u32>; 3],
    embeddings: Buffer<f32>,
}

/// A multiple of 32, with four steps from each power of two to the next.
fn bucket(tokens: usize) -> usize {
    tokens.next_multiple_of((tokens.next_power_of_two() / 8).max(32))
}

impl Encoder {
    /// One for few tokens multiplies with a kernel of its own, and one for many with cuBLAS.
    pub async fn load(
        gpu: &Executor,
        size: Size,
        weights: &DeviceBuffer<f32>,
        is_for_few: bool,
    ) -> Result<Self, BoxError> {
        let (mut graph, most) =
            (Graph::named("embed"), if is_for_few { FEW } else { [MOST_TOKENS, MOST_SENTENCES] });
        let (n, sentences) = (graph.length("tokens", most[0]), graph.length("sentences", most[1]));
        let tile_count = graph.length("tiles", most[0] / QUERIES + most[1] + 1);
        let [tokens, tiles, spans] =
            [("tokens", n * 1), ("tiles", tile_count * 3), ("spans", sentences * 2)]
                .map(|(name, len)| graph.input::<u32>(name, len));
        let (x, embeddings) = (
            graph.buffer::<f32>("x", n * HIDDEN),
            graph.output::<f32>("embeddings", sentences * HIDDEN),
        );
        let (slot, mut taken) = (graph.slot::<f32>("weights", weights.len()), 0);
        let mut next = |rows: usize| {
            taken += rows * HIDDEN;
            slot.range(taken - rows * HIDDEN..taken)
        };

        let kernel = |name| Kernel::cuda(name, include_str!("kernels.cu"));
        let (attend, add_norm, gelu) = (
            kernel("attend").twin(twins::attend),
            kernel("add_norm").twin(twins::add_norm),
            kernel("gelu").twin(twins::gelu),
        );
        let parts = |inputs: usize| if is_for_few { inputs / HIDDEN } else { 1 };
        let linear = |graph: &mut Graph,
                      name,
                      from: Buffer<f32>,
                      weights: View<f32>,
                      [inputs, outputs]: [usize; 2]| {
            let to = graph.buffer::<f32>(name, n * (outputs * parts(inputs)));
            let product = if is_for_few {
                let grid = Grid::cover((n * 8, outputs / 32, parts(inputs)), 256)
                    .shared_memory(PRODUCT_SHARED_BYTES);
                // SAFETY: `n` is a multiple of 32, so the grid covers just the three matrices.
                unsafe {
                    Op::launch(&kernel("product"), grid, (to.write(), from.read(), weights.read()))
                }
            } else {
                let weights = Matrix::row_major(weights, outputs, inputs).t();
                linalg::gemm(
                    1.0,
                    Matrix::row_major(from, n, inputs),
                    weights,
                    0.0,
                    Matrix::row_major(to, n, outputs),
                )
            };
            graph.add(product.named(name)).map(|_| to)
        };
        let a_warp_a_token = Grid::cover(n * 32, 128);
        // SAFETY: each kernel keeps to `n` tokens and to its weights. The model checks ids and lengths, and
        // `fill` makes tiles that cover each token once and spans that are within the tokens.
        unsafe {
            let args = (
                x.write(),
                tokens.read(),
                next(size.words).read(),
                next(POSITIONS).read(),
                next(4).read(),
                n,
            );
            graph.launch(&kernel("look_up").twin(twins::look_up), a_warp_a_token, args)?;
            for _ in 0..size.layers {
                let (qkv, mixed) = (
                    linear(&mut graph, "qkv", x, next(3 * HIDDEN), [HIDDEN, 3 * HIDDEN])?,
                    graph.buffer::<f32>("mixed", n * HIDDEN),
                );
                graph.launch(
                    &attend,
                    Grid::new((tile_count, HIDDEN / HEAD), 4 * QUERIES),
                    (mixed.write(), qkv.read(), next(3).read(), tiles.read()),
                )?;
                let y = linear(&mut graph, "out", mixed, next(HIDDEN), [HIDDEN, HIDDEN])?;
                graph.launch(
                    &add_norm,
                    a_warp_a_token,
                    (x.update(), y.read(), next(3).read(), n, 1usize),
                )?;
                let inner = linear(&mut graph, "up", x, next(INNER), [HIDDEN, INNER])?;
                graph.launch(
                    &gelu,
                    Grid::cover(n * (INNER / 4), 256),
                    (inner.update(), next(INNER / HIDDEN).read(), n),
                )?;
                let y = linear(&mut graph, "down", inner, next(INNER), [INNER, HIDDEN])?;
                graph.launch(
                    &add_norm,
                    a_warp_a_token,
                    (x.update(), y.read(), next(3).read(), n, parts(INNER)),
                )?;
            }
            graph.launch(
                &kernel("pool").twin(twins::pool),
                Grid::new(sentences, HIDDEN),
                (embeddings.write(), x.read(), spans.read()),
            )?;
        }
        let bindings = Bindings::new().bind(slot, weights);
        let program = gpu
            .load_with(graph.plan_with(PlanOptions::new().in_flight(IN_FLIGHT))?, bindings)
            .await?;
        Ok(Self {
            program,
            frames: Mutex::default(),
            most,
            lengths: [n, tile_count, sentences],
            inputs: [tokens, tiles, spans],
            embeddings,
        })
    }

    pub fn takes(&self, sentences: &[&[u32]]) -> bool {
        sentences.iter().map(|ids| ids.len()).sum::<usize>() <= self.most[0]
            && sentences.len() <= self.most[1]
    }

    pub async fn run(&self, sentences: &[&[u32]]) -> Result<Embeddings, BoxError> {
        let spare = self.frames.lock().pop();
        let mut frame = match spare {
            Some(frame) => frame,
            None => self.program.frame().await?,
        };
        self.fill(&mut frame, sentences)?;
        let frame = self.program.run(frame).await?;
        let embeddings = frame[self.embeddings].chunks(HIDDEN).map(<[f32]>::to_vec).collect();
        self.frames.lock().push(frame);
        Ok(embeddings)
    }

    fn fill(&self, frame: &mut Frame, sentences: &[&[u32]]) -> Result<(), BoxError> {
        let (mut tokens, mut tiles, mut spans) = (Vec::new(), Vec::new(), Vec::new());
        // The padding is one more sentence, which has no span.
        let real = sentences.iter().map(|ids| ids.len()).sum();
        let padding = vec![0; bucket(real) - real];
        for ids in sentences.iter().copied().chain(padding.chunks(LONGEST_SENTENCE)) {
            let [start, len] = [tokens.len(), ids.len()].map(|it| it as u32);
            spans.extend([start, len]);
            tiles.extend((0..len).step_by(QUERIES).flat_map(|first| [start, len, first]));
            tokens.extend((0..).zip(ids).map(|(position, id)| position << 16 | id));
        }
        spans.truncate(2 * sentences.len());
        for (nth, (data, width)) in [(tokens, 1), (tiles, 3), (spans, 2)].into_iter().enumerate() {
            frame.set_len(self.lengths[nth], data.len() / width)?;
            frame[self.inputs[nth]].copy_from_slice(&data);
        }
        Ok(())
    }
}
