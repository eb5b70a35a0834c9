//! Small models with seeded weights: their logits, their sampling and their files.

use std::path::Path;

use overlane::half::bf16;
use overlane::{Bytes, Device};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::*;
use crate::hub::Source;
use crate::model::config::Config;
use crate::model::{Part, Sampling};

/// For logits of up to 5.5. Run in bf16, transformers itself is off by as much.
const MAX_ERROR: f32 = 0.1;
const TEMPLATE: &str = "{% for it in messages %}{% if it.role == 'assistant' and loop.first %}\
    {{ raise_exception('a user must start') }}{% endif %}<s>{{ it.content.strip() }}{{ eos_token }}{% endfor %}<s>";

fn seeded(name: &str, shape: &[usize]) -> Vec<bf16> {
    let seed =
        name.bytes().fold(0u16, |seed, byte| seed.wrapping_mul(31).wrapping_add(byte.into()));
    let value = |at: u32| {
        let bits = (at + u32::from(seed)).wrapping_mul(2_654_435_761);
        let bits = (bits ^ bits >> 15).wrapping_mul(99_194_853) >> 24;
        bf16::from_f32(match shape {
            [_, columns] => (bits as f32 - 128.0) / (64 << columns.isqrt().ilog2()) as f32,
            _ => (bits / 4 + 96) as f32 / 128.0,
        })
    };
    (0..shape.iter().product::<usize>() as u32).map(value).collect()
}

pub fn tiny() -> Value {
    json!({
        "model_type": "llama", "vocab_size": 259, "max_position_embeddings": 400, "rms_norm_eps": 1e-5,
        "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1,
    })
}

/// A model with a token for each byte, in so many files.
pub fn folder(config: &Value, shards: usize) -> (TempDir, Source) {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, json: &Value| {
        std::fs::write(folder.path().join(name), json.to_string()).unwrap()
    };
    write("config.json", config);
    write(
        "tokenizer_config.json",
        &json!({"chat_template": TEMPLATE, "eos_token": {"content": "</s>"}}),
    );
    let mut alphabet = Vec::from_iter(ByteLevel::alphabet());
    alphabet.sort_unstable();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let marker = |id, text| json!({"id": id, "content": text, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    write(
        "tokenizer.json",
        &json!({
            "pre_tokenizer": bytes, "decoder": bytes, "added_tokens": [marker(256, "<s>"), marker(257, "</s>")],
            "model": {"type": "BPE", "merges": [], "vocab": Value::from_iter(alphabet.iter().map(char::to_string).zip(0..))},
        }),
    );
    let (tensors, mut places) = (Config::parse(config).unwrap().tensors(), json!({}));
    for shard in 0..shards {
        let file = if shards == 1 {
            "model.safetensors".to_owned()
        } else {
            format!("model-{shard}.safetensors")
        };
        let own = Vec::from_iter(
            tensors
                .iter()
                .skip(shard)
                .step_by(shards)
                .map(|(name, shape)| (name, shape, seeded(name, shape))),
        );
        own.iter().for_each(|it| places[it.0] = file.clone().into());
        let views = own.iter().map(|(name, shape, data)| {
            (
                name,
                TensorView::new(Dtype::BF16, shape.to_vec(), bytemuck::cast_slice(data)).unwrap(),
            )
        });
        safetensors::serialize_to_file(views, None, &folder.path().join(file)).unwrap();
    }
    if shards > 1 {
        write("model.safetensors.index.json", &json!({"weight_map": places}));
    }
    let source = Source::Folder(folder.path().into());
    (folder, source)
}

/// In even rounds the request is alone. In odd ones up to 40 others share each step.
async fn logits_match(device: Device, rounds: usize) {
    let (gpu, mut random) = (open(device), fastrand::Rng::with_seed(1));
    let tokens = Vec::from_iter((0..300).map(|at| (7 * at * at + at) % 259));
    for (case, shards) in REFERENCE["seeded"].as_array().unwrap().iter().zip(1..) {
        let (mut model, mut worst) =
            (load(&gpu, &folder(&case["config"], shards).1, 45).await, 0f32);
        for round in 0..rounds {
            let (mut pages, mut position) = (Vec::from_iter(0..45), 0);
            random.shuffle(&mut pages);
            for (end, expected) in parsed::<Vec<(usize, Vec<f32>)>>(&case["logits"]) {
                let others = pages[5..].chunks(1).take(round % 2 * random.usize(1..=40));
                let mut parts = Vec::from_iter(others.map(|pages| Part {
                    position: 0,
                    tokens: &tokens[random.usize(..200)..][..random.usize(1..=3)],
                    pages,
                    sampling: random.bool().then_some(Sampling { temperature: 1.0, seed: 1 }),
                }));
                let at = random.usize(..=parts.len());
                let pick = parts[..at].iter().filter(|it| it.sampling.is_some()).count();
                parts.insert(
                    at,
                    Part {
                        position,
                        tokens: &tokens[position..end],
                        pages: &pages[..5],
                        sampling: Some(Sampling::default()),
                    },
                );
                let picked = model.step(&parts).await.unwrap()[pick];
                let ours = logits(&model, pick).await;
                assert!(ours.iter().all(|&it| it <= ours[picked as usize]));
                let error = error(ours.into_iter().step_by(6), &expected);
                assert!(
                    error <= MAX_ERROR,
                    "off by {error} at {end}, in round {round} of {}",
                    case["config"]
                );
                (position, worst) = (end, worst.max(error));
            }
        }
        println!("the largest error is {worst}");
    }
    assert_eq!(gpu.stats().replayed > 0, gpu.device().is_gpu());
}

#[tokio::test(flavor = "multi_thread")]
async fn logits_match_transformers_whatever_shares_the_batch() {
    logits_match(Device::Cpu, 2).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a GPU"]
async fn on_the_gpu_logits_match_transformers_whatever_shares_the_batch() {
    logits_match(Device::Cuda(0), 16).await;
}

async fn samples_follow_the_softmax(device: Device) {
    const TEMPERATURE: f32 = 0.4;
    let mut model = load(&open(device), &folder(&tiny(), 1).1, 64).await;
    let (pages, mut all) = (Vec::from_iter(0..64), Vec::new());
    for first in (0..40).chain([0]).map(|round| 64 * round) {
        let part = |(pages, seed)| Part {
            position: 0,
            tokens: &[5],
            pages,
            sampling: Some(Sampling { temperature: TEMPERATURE, seed }),
        };
        all.extend(
            model.step(&Vec::from_iter(pages.chunks(1).zip(first..).map(part))).await.unwrap(),
        );
    }
    assert_eq!(all.split_off(2560), all[..64], "a seed must repeat");
    let weights = Vec::from_iter(logits(&model, 0).await.iter().map(|it| (it / TEMPERATURE).exp()));
    for (token, weight) in (0..).zip(&weights) {
        let (expected, seen) = (
            2560.0 * weight / weights.iter().sum::<f32>(),
            all.iter().filter(|&&it| it == token).count(),
        );
        assert!(
            (seen as f32 - expected).abs() < 4.0 * expected.sqrt() + 3.0,
            "{token}: {seen} for {expected}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn samples_follow_the_softmax_and_their_seeds() {
    samples_follow_the_softmax(Device::Cpu).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a GPU"]
async fn on_the_gpu_samples_follow_the_softmax_and_their_seeds() {
    samples_follow_the_softmax(Device::Cuda(0)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_cache_takes_what_a_budget_leaves() {
    let (gpu, (_folder, source), budget) =
        (open(Device::Cpu), folder(&tiny(), 1), Bytes::new(24 << 20));
    let config = Config::parse(&tiny()).unwrap();
    let planned = Planned::within(&gpu, &config, budget, usize::MAX).unwrap();
    let (total, weights) =
        (planned.total(), files::weights(&gpu, &source, &config, &mut quiet()).await.unwrap());
    let model = planned.load(&gpu, &weights).await.unwrap();
    assert!(gpu.stats().device <= total && total <= budget, "{:?} for {total}", gpu.stats());
    assert!(Planned::new(&gpu, &config, model.pages + 2).unwrap().total() > budget);
    let refused = Planned::within(&gpu, &config, Bytes::new(1000), usize::MAX).err().unwrap();
    assert!(refused.to_string().contains("with one page"), "{refused}");
}

async fn answer(folder: &Path, more: &[&str]) -> Result<String, String> {
    let arguments = ["generate", "Hi", "--max-tokens=9", "--model", folder.to_str().unwrap()];
    let (options, mut out) =
        (clap::Parser::try_parse_from([&arguments, more].concat()).unwrap(), Vec::new());
    crate::run(&open(Device::Cpu), options, &mut Console::new(&mut out, sink()))
        .await
        .map_err(|it| it.to_string())?;
    Ok(String::from_utf8(out).unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_model_that_is_damaged_or_unsupported_is_refused_with_the_cause() {
    let (folder, _) = folder(&tiny(), 2);
    let (folder, clean) = (folder.path(), answer(folder.path(), &[]).await.unwrap());
    let with = async |name: &str, change: &dyn Fn(&[u8]) -> Vec<u8>| {
        let old = std::fs::read(folder.join(name)).unwrap();
        std::fs::write(folder.join(name), change(&old)).unwrap();
        let result = answer(folder, &[]).await;
        std::fs::write(folder.join(name), old).unwrap();
        result
    };
    for (key, value, words) in [
        ("model_type", json!("gpt2"), "only \"llama\""),
        ("attention_bias", json!(true), "`attention_bias`"),
        ("rope_scaling", json!({"rope_type": "yarn"}), "`yarn`"),
        ("rope_interleaved", json!(true), "`rope_interleaved`"),
        ("rope_theta", json!(0), "`rope_theta`"),
        ("hidden_size", json!("32"), "hidden_size: invalid"),
        ("head_dim", json!(96), "heads of 96"),
        ("num_key_value_heads", json!(0), "evenly"),
        ("hidden_size", json!(64), "config.json makes it"),
        ("num_hidden_layers", json!(2), "lack `model.layers.1."),
        ("num_hidden_layers", json!(0), "no part of the model"),
        ("vocab_size", json!(200), "the model only 200"),
        ("max_position_embeddings", json!(12), "past the context of 12"),
    ] {
        let mut config = tiny();
        config[key] = value;
        let refusal = with("config.json", &|_| config.to_string().into()).await.unwrap_err();
        assert!(refusal.contains(words), "{refusal}");
    }
    for name in [
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors.index.json",
        "model-1.safetensors",
    ] {
        let refusal = with(name, &|old| old[..old.len() - 2].to_vec()).await.unwrap_err();
        assert!(refusal.contains(name), "{refusal}");
        if name.ends_with(".json") {
            assert_eq!(
                with(name, &|old| [b"\xef\xbb\xbf", old, b"\r\n"].concat()).await.as_ref(),
                Ok(&clean)
            );
        }
    }
    let outside = |_: &[u8]| br#"{"weight_map": {"a": "../b"}}"#.to_vec();
    assert!(
        with("model.safetensors.index.json", &outside).await.unwrap_err().contains("not beside")
    );
    assert!(
        with("tokenizer_config.json", &|_| b"{}".to_vec())
            .await
            .unwrap_err()
            .contains("no chat template")
    );
    assert!(answer(&folder.join("absent"), &[]).await.unwrap_err().contains("no folder"));

    let profile = folder.join("step.html");
    assert_eq!(answer(folder, &["--profile", profile.to_str().unwrap()]).await, Ok(clean));
    assert!(std::fs::read_to_string(profile).unwrap().contains("add_attended"));
}
