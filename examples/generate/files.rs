//! Reads a model's files: its shape, its chat template and tokenizer, and its weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use overlane::half::bf16;
use overlane::{BoxError, DeviceBuffer, Executor};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::chat::Chat;
use crate::console::Console;
use crate::hub::Source;
use crate::model::config::Config;

const WEIGHTS: &str = "model.safetensors";
const TEMPLATE: &str = "chat_template.jinja";
const INDEX: &str = "model.safetensors.index.json";

/// `model` is a folder, or else a repository of the hub.
pub fn source(model: &str) -> Result<Source, BoxError> {
    let is_name = |it: &str| {
        it.starts_with(char::is_alphanumeric)
            && it.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
    };
    match model.split_once('/') {
        _ if Path::new(model).is_dir() => Ok(Source::Folder(model.into())),
        Some((owner, name)) if is_name(owner) && is_name(name) => Source::hub(model),
        _ => Err(format!("`{model}` is no folder, and no `owner/name` of the model hub").into()),
    }
}

/// Heeds a byte-order mark.
fn text(path: &Path) -> Result<String, BoxError> {
    Ok(encoding_rs::UTF_8.decode(&std::fs::read(path)?).0.into_owned())
}

fn json(path: &Path) -> Result<Value, BoxError> {
    Ok(serde_json::from_str(&text(path)?)?)
}

pub async fn config(source: &Source, console: &mut Console<'_>) -> Result<Config, BoxError> {
    let json = source.read("config.json", json, console).await?;
    Config::parse(&json).map_err(|error| format!("config.json: {error}").into())
}

pub async fn chat(
    source: &Source,
    config: &Config,
    console: &mut Console<'_>,
) -> Result<Chat, BoxError> {
    let tokenizer: Tokenizer =
        source.read("tokenizer.json", |path| text(path)?.parse(), console).await?;
    if let Some(id) =
        tokenizer.get_vocab(true).into_values().find(|&id| id as usize >= config.vocabulary)
    {
        return Err(format!(
            "tokenizer.json has the token {id}, and the model only {}",
            config.vocabulary
        )
        .into());
    }
    let settings = source.read("tokenizer_config.json", json, console).await?;
    let mut named = settings["chat_template"].as_array().into_iter().flatten();
    let given = named
        .find(|it| it["name"] == "default")
        .map_or(&settings["chat_template"], |it| &it["template"]);
    let template = match source.has(TEMPLATE, console).await? {
        true => source.read(TEMPLATE, text, console).await?,
        false => given
            .as_str()
            .ok_or("the model has no chat template; take one that is tuned for chat")?
            .into(),
    };
    let mut stops = Vec::new();
    for name in ["config.json", "generation_config.json"] {
        if source.has(name, console).await? {
            let ids = source.read(name, json, console).await?["eos_token_id"].take();
            let ids = ids.as_array().map_or(std::slice::from_ref(&ids), Vec::as_slice);
            stops.extend(ids.iter().filter_map(|it| u32::deserialize(it).ok()));
        }
    }
    Chat::new(tokenizer, template, &settings, stops)
}

/// The files that hold the tensors.
async fn shards(source: &Source, console: &mut Console<'_>) -> Result<BTreeSet<String>, BoxError> {
    if source.has(WEIGHTS, console).await? || !source.has(INDEX, console).await? {
        return Ok([WEIGHTS.to_owned()].into());
    }
    let parse = |path: &Path| {
        let names = BTreeMap::<String, String>::deserialize(&json(path)?["weight_map"])?;
        match names.values().find(|name| Path::new(name).file_name() != Some(name.as_ref())) {
            Some(name) => Err(format!("`{name}` is not beside it").into()),
            None => Ok(names.into_values().collect()),
        }
    };
    source.read(INDEX, parse, console).await
}

/// Puts the tensors of [`Config::tensors`] on the device, one after another.
pub async fn weights(
    gpu: &Executor,
    source: &Source,
    config: &Config,
    console: &mut Console<'_>,
) -> Result<DeviceBuffer<bf16>, BoxError> {
    let (weights, mut missing, mut end) =
        (gpu.unwritten("weights", config.weights_len()).await?, BTreeMap::new(), 0);
    for (name, shape) in config.tensors() {
        let start = end;
        end += shape.iter().product::<usize>();
        missing.insert(name, (shape, start..end));
    }
    let read_whole = |path: &Path| {
        let bytes = std::fs::read(path)?;
        SafeTensors::read_metadata(&bytes)
            .map_err(|error| format!("it is damaged, or a pointer of Git LFS: {error}"))?;
        Ok(bytes)
    };
    for shard in shards(source, console).await? {
        let bytes = source.read(&shard, read_whole, console).await?;
        for (name, tensor) in SafeTensors::deserialize(&bytes)?.tensors() {
            let refuse = |problem| Err(format!("{shard}: `{name}` {problem}").into());
            let Some((shape, place)) = missing.remove(&name) else {
                // Some files also hold what follows from the others.
                if name.ends_with("rotary_emb.inv_freq")
                    || (config.is_tied && name == "lm_head.weight")
                {
                    continue;
                }
                return refuse("is no part of the model that config.json describes".to_owned());
            };
            if tensor.dtype() != Dtype::BF16 {
                return refuse(format!("is {:?}, and only BF16 is supported", tensor.dtype()));
            } else if tensor.shape() != shape {
                return refuse(format!(
                    "is {:?}, and config.json makes it {shape:?}",
                    tensor.shape()
                ));
            }
            weights.range(place).upload(bytemuck::pod_collect_to_vec(tensor.data())).await?;
        }
    }
    match missing.keys().next() {
        Some(name) => Err(format!("the weights lack `{name}`").into()),
        None => Ok(weights),
    }
}
