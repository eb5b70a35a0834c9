//! MiniLM on a device: its weights, and a graph for small batches and one for large.

#[path = "encoder.rs"]
mod encoder;

use encoder::{Encoder, PRODUCT_SHARED_BYTES};
use overlane::{BoxError, Executor};

pub const HIDDEN: usize = 384;
pub const LONGEST_SENTENCE: usize = 256;
pub const MOST_TOKENS: usize = 8192;
pub const MOST_SENTENCES: usize = 256;
/// Batches on the device at once.
pub const IN_FLIGHT: usize = 2;
const INNER: usize = 1536;
const POSITIONS: usize = 512;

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

pub type Embeddings = Vec<Vec<f32>>;

/// Its batches share one copy of the weights.
pub struct Model {
    size: Size,
    /// The smallest first.
    encoders: Vec<Encoder>,
}

impl Model {
    pub async fn load(gpu: &Executor, size: Size, weights: Vec<f32>) -> Result<Self, BoxError> {
        let (weights, mut encoders) = (gpu.upload("weights", weights).await?, Vec::new());
        if gpu
            .device()
            .shared_memory_per_block
            .is_some_and(|it| it.get() >= PRODUCT_SHARED_BYTES as u64)
        {
            encoders.push(Encoder::load(gpu, size, &weights, true).await?);
        }
        encoders.push(Encoder::load(gpu, size, &weights, false).await?);
        Ok(Self { size, encoders })
    }

    /// A unit vector for each sentence of token ids.
    pub async fn embed(&self, sentences: &[&[u32]]) -> Result<Embeddings, BoxError> {
        let is_sound = |ids: &&[u32]| {
            (1..=LONGEST_SENTENCE).contains(&ids.len())
                && ids.iter().all(|&id| (id as usize) < self.size.words)
        };
        if !sentences.iter().all(is_sound) {
            return Err(
                "a sentence is empty or too long, or has a token that the model lacks".into()
            );
        }
        self.encoders
            .iter()
            .find(|it| it.takes(sentences))
            .ok_or("the batch is too large")?
            .run(sentences)
            .await
    }
}
