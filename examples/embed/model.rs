//! The MiniLM encoder as one graph, for batches of any size.
//!
//! A batch's sentences lie end to end, with no padding between them. Their tokens are rounded up to
//! one of 28 counts, so that the recordings of the matrix products are few and are used again.

#[path = "twins.rs"]
mod twins;

use overlane::ops::linalg::{self, Matrix};
use overlane::{
    Bindings, BoxError, Buffer, Executor, Frame, Graph, Grid, Kernel, Length, PlanOptions, Program,
};

pub const HIDDEN: usize = 384;
pub const LONGEST_SENTENCE: usize = 256;
pub const MOST_TOKENS: usize = 8192;
pub const MOST_SENTENCES: usize = 256;
/// Batches on the device at once.
pub const IN_FLIGHT: usize = 2;
const HEAD: usize = 32;
const INNER: usize = 1536;
const POSITIONS: usize = 512;
const QUERIES: usize = 32;

#[derive(Clone, Copy)]
pub struct Size {
    pub words: usize,
    pub layers: usize,
}

impl Size {
    pub const MINI_LM: Self = Self { words: 30_522, layers: 6 };

    /// The name and the elements of each tensor, in the order in which the weights hold them.
    pub fn tensors(self) -> Vec<(String, usize)> {
        let embeddings = [
            ("word_embeddings.weight", self.words),
            ("position_embeddings.weight", POSITIONS),
            ("token_type_embeddings.weight", 2),
            ("LayerNorm.weight", 1),
            ("LayerNorm.bias", 1),
        ];
        let layer = [
            ("attention.self.query.weight", HIDDEN),
            ("attention.self.key.weight", HIDDEN),
            ("attention.self.value.weight", HIDDEN),
            ("attention.self.query.bias", 1),
            ("attention.self.key.bias", 1),
            ("attention.self.value.bias", 1),
            ("attention.output.dense.weight", HIDDEN),
            ("attention.output.dense.bias", 1),
            ("attention.output.LayerNorm.weight", 1),
            ("attention.output.LayerNorm.bias", 1),
            ("intermediate.dense.weight", INNER),
            ("intermediate.dense.bias", INNER / HIDDEN),
            ("output.dense.weight", INNER),
            ("output.dense.bias", 1),
            ("output.LayerNorm.weight", 1),
            ("output.LayerNorm.bias", 1),
        ];
        let layers = (0..self.layers).flat_map(|nth| {
            layer.map(|(name, rows)| (format!("encoder.layer.{nth}.{name}"), rows))
        });
        let all = embeddings
            .map(|(name, rows)| (format!("embeddings.{name}"), rows))
            .into_iter()
            .chain(layers);
        all.map(|(name, rows)| (name, rows * HIDDEN)).collect()
    }
}

/// The encoder on a device. Its batches share one copy of the weights.
pub struct Model {
    pub program: Program,
    size: Size,
    /// How many tokens, tiles and sentences a batch has, and their descriptions.
    lengths: [Length; 3],
    inputs: [Buffer<u32>; 3],
    embeddings: Buffer<f32>,
}

/// A multiple of 32, with four steps from each power of two to the next.
fn bucket(tokens: usize) -> usize {
    tokens.next_multiple_of((tokens.next_power_of_two() / 8).max(32))
}

impl Model {
    pub async fn load(gpu: &Executor, size: Size, weights: Vec<f32>) -> Result<Self, BoxError> {
        let mut graph = Graph::named("embed");
        let n = graph.length("tokens", MOST_TOKENS);
        let tile_count = graph.length("tiles", MOST_TOKENS / QUERIES + MOST_SENTENCES + 1);
        let sentences = graph.length("sentences", MOST_SENTENCES);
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
        let linear =
            |graph: &mut Graph, name, from: Buffer<f32>, weights, [inputs, outputs]: [usize; 2]| {
                let (to, weights) = (
                    graph.buffer::<f32>(name, n * outputs),
                    Matrix::row_major(weights, outputs, inputs),
                );
                let product = linalg::gemm(
                    1.0,
                    Matrix::row_major(from, n, inputs),
                    weights.t(),
                    0.0,
                    Matrix::row_major(to, n, outputs),
                );
                graph.add(product.named(name)).map(|_| to)
            };
        let a_warp_a_token = Grid::cover(n * 32, 128);
        // SAFETY: each kernel keeps to `n` tokens and to its weights. `fill` keeps ids and positions in
        // range, and makes tiles that cover each token once and spans that are within the tokens.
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
                    (x.update(), y.read(), next(3).read(), n),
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
                    (x.update(), y.read(), next(3).read(), n),
                )?;
            }
            graph.launch(
                &kernel("pool").twin(twins::pool),
                Grid::new(sentences, HIDDEN),
                (embeddings.write(), x.read(), spans.read()),
            )?;
        }
        let bindings = Bindings::new().bind(slot, &gpu.upload("weights", weights).await?);
        let program = gpu
            .load_with(graph.plan_with(PlanOptions::new().in_flight(IN_FLIGHT))?, bindings)
            .await?;
        Ok(Self {
            program,
            size,
            lengths: [n, tile_count, sentences],
            inputs: [tokens, tiles, spans],
            embeddings,
        })
    }

    /// Puts a batch of token ids into a frame.
    pub fn fill(&self, frame: &mut Frame, sentences: &[&[u32]]) -> Result<(), BoxError> {
        let is_sound = |ids: &&[u32]| {
            (1..=LONGEST_SENTENCE).contains(&ids.len())
                && ids.iter().all(|&id| (id as usize) < self.size.words)
        };
        if !sentences.iter().all(is_sound) {
            return Err(
                "a sentence is empty or too long, or has a token that the model lacks".into()
            );
        }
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

    /// One unit vector for each sentence of the frame's run.
    pub fn embeddings<'a>(&self, frame: &'a Frame) -> impl Iterator<Item = &'a [f32]> + use<'a> {
        frame[self.embeddings].chunks(HIDDEN)
    }
}
