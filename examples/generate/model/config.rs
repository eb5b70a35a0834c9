//! The shape of a model of the Llama family, from its `config.json`.

use std::f32::consts::TAU;

use overlane::BoxError;
use serde::Deserialize;
use serde_json::Value;

/// The tokens in a page of the cache.
pub const PAGE: usize = 64;
/// No side of a matrix is longer, so the kernels can count rows and columns in an `int`.
const MAX_SIDE: usize = 1 << 20;
const MAX_LAYERS: usize = 1024;

#[derive(Clone)]
pub struct Config {
    pub hidden: usize,
    pub inner: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    /// The numbers in one head.
    pub head: usize,
    pub vocabulary: usize,
    pub context: usize,
    pub epsilon: f32,
    /// Whether the embeddings also give the logits.
    pub is_tied: bool,
    /// By how many radians each pair of a head's numbers turns from one position to the next.
    pub frequencies: Vec<f32>,
}

#[derive(Deserialize)]
struct File {
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: usize,
    rms_norm_eps: f32,
    #[serde(default)]
    tie_word_embeddings: bool,
}

#[derive(Deserialize)]
struct Llama3Scaling {
    factor: f32,
    low_freq_factor: f32,
    high_freq_factor: f32,
    original_max_position_embeddings: f32,
}

impl Llama3Scaling {
    /// Slow pairs turn `factor` times more slowly, fast ones are kept, and those between are blended.
    fn apply(&self, frequency: f32) -> f32 {
        let turns = self.original_max_position_embeddings * frequency / TAU;
        let kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor);
        let kept = kept.clamp(0.0, 1.0);
        kept * frequency + (1.0 - kept) * frequency / self.factor
    }
}

fn frequencies(json: &Value, head: usize) -> Result<Vec<f32>, BoxError> {
    // transformers 5 has moved both the base and the scaling into `rope_parameters`.
    let rope =
        json.get("rope_parameters").filter(|it| !it.is_null()).unwrap_or(&json["rope_scaling"]);
    let base = rope["rope_theta"].as_f64().or(json["rope_theta"].as_f64()).unwrap_or(1e4) as f32;
    if base < 1.0
        || [json, rope]
            .iter()
            .any(|it| it["partial_rotary_factor"].as_f64().is_some_and(|it| it != 1.0))
    {
        return Err("`rope_theta` must be at least 1, and `partial_rotary_factor` just 1".into());
    }
    let plain = (0..head / 2).map(|pair| 1.0 / base.powf((2 * pair) as f32 / head as f32));
    match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
        "default" => Ok(plain.collect()),
        "llama3" => {
            let scaling = Llama3Scaling::deserialize(rope)?;
            Ok(plain.map(|it| scaling.apply(it)).collect())
        }
        other => Err(format!("the rotary scaling `{other}` is not supported; `llama3` is").into()),
    }
}

impl Config {
    pub fn parse(json: &Value) -> Result<Self, BoxError> {
        let supported: [(_, Value); 6] = [
            ("model_type", "llama".into()),
            ("hidden_act", "silu".into()),
            ("attention_bias", false.into()),
            ("mlp_bias", false.into()),
            ("rope_interleaved", false.into()),
            ("quantization_config", Value::Null),
        ];
        for (key, only) in supported {
            if let Some(given) = json.get(key).filter(|&it| *it != only) {
                return Err(format!("`{key}` is {given}, and only {only} is supported").into());
            }
        }
        let file = serde_path_to_error::deserialize::<_, File>(json)?;
        let (hidden, inner, heads) =
            (file.hidden_size, file.intermediate_size, file.num_attention_heads);
        let kv_heads = file.num_key_value_heads.unwrap_or(heads);
        let head = file.head_dim.unwrap_or(hidden / heads.max(1));
        let sides = [hidden, inner, heads.saturating_mul(head), file.vocab_size];
        if ![32, 64, 128, 256].contains(&head) {
            return Err(
                format!("heads of {head} are not supported; 32, 64, 128 and 256 are").into()
            );
        } else if !sides.iter().all(|it| (1..=MAX_SIDE).contains(it))
            || file.num_hidden_layers > MAX_LAYERS
        {
            return Err(format!(
                "sizes must be from 1 to {MAX_SIDE}, with {MAX_LAYERS} layers at most"
            )
            .into());
        } else if !hidden.is_multiple_of(8) || !inner.is_multiple_of(8) {
            return Err(format!("the widths {hidden} and {inner} must be multiples of 8").into());
        } else if !(0.0..1.0).contains(&file.rms_norm_eps) {
            return Err("`rms_norm_eps` must be from 0 to 1".into());
        } else if !heads.is_multiple_of(kv_heads) {
            return Err(
                format!("{heads} heads cannot share {kv_heads} heads of keys evenly").into()
            );
        }
        Ok(Self {
            hidden,
            inner,
            layers: file.num_hidden_layers,
            heads,
            kv_heads,
            head,
            vocabulary: file.vocab_size,
            context: file.max_position_embeddings,
            epsilon: file.rms_norm_eps,
            is_tied: file.tie_word_embeddings,
            frequencies: frequencies(json, head)?,
        })
    }

    /// The numbers in a token's queries.
    pub fn queries(&self) -> usize {
        self.heads * self.head
    }

    /// The numbers in a token's queries, keys and values.
    pub fn projected(&self) -> usize {
        (self.heads + 2 * self.kv_heads) * self.head
    }

    /// The numbers in a page, which are by layer, head of keys and then of values, token, and place in the head.
    pub fn page_len(&self) -> usize {
        self.layers * 2 * self.kv_heads * PAGE * self.head
    }

    /// The name and the shape of each tensor, in the order in which the weights hold them.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let (hidden, inner, keys) = (self.hidden, self.inner, self.kv_heads * self.head);
        let layer = [
            ("input_layernorm", vec![hidden]),
            ("self_attn.q_proj", vec![self.queries(), hidden]),
            ("self_attn.k_proj", vec![keys, hidden]),
            ("self_attn.v_proj", vec![keys, hidden]),
            ("self_attn.o_proj", vec![hidden, self.queries()]),
            ("post_attention_layernorm", vec![hidden]),
            ("mlp.gate_proj", vec![inner, hidden]),
            ("mlp.up_proj", vec![inner, hidden]),
            ("mlp.down_proj", vec![hidden, inner]),
        ];
        let mut all = vec![("model.embed_tokens.weight".to_owned(), vec![self.vocabulary, hidden])];
        for nth in 0..self.layers {
            all.extend(
                layer
                    .clone()
                    .map(|(name, shape)| (format!("model.layers.{nth}.{name}.weight"), shape)),
            );
        }
        all.push(("model.norm.weight".to_owned(), vec![hidden]));
        if !self.is_tied {
            all.push(("lm_head.weight".to_owned(), vec![self.vocabulary, hidden]));
        }
        all
    }

    /// The numbers in all tensors.
    pub fn weights_len(&self) -> usize {
        self.tensors().iter().map(|it| it.1.iter().product::<usize>()).sum()
    }
}
