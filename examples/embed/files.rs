//! The model's weights and tokenizer, from a folder or from the model hub.

use std::path::{Path, PathBuf};
use std::time::Duration;

use overlane::BoxError;
use overlane::half::f16;
use safetensors::{Dtype, SafeTensors};
use tokenizers::{Tokenizer, TruncationParams};
use ureq::tls::{RootCerts, TlsConfig};

use crate::console::Console;
use crate::model::{LONGEST_SENTENCE, Size};

const REPOSITORY: &str = "sentence-transformers/all-MiniLM-L6-v2";
const WEIGHTS: &str = "model.safetensors";
const TOKENIZER: &str = "tokenizer.json";

/// Reads the folder, or else the hub's copy, which is kept in the user's cache. Blocks.
pub fn read(
    folder: Option<&Path>,
    console: &mut Console,
) -> Result<(Vec<f32>, Tokenizer), BoxError> {
    let folder = folder.map_or_else(|| downloaded(console), |folder| Ok(folder.to_owned()))?;
    let at = |name: &str| {
        let path = folder.join(name);
        move |error: BoxError| format!("{}: {error}", path.display())
    };
    let weights = weights(&folder.join(WEIGHTS)).map_err(at(WEIGHTS))?;
    let mut tokenizer = Tokenizer::from_file(folder.join(TOKENIZER)).map_err(at(TOKENIZER))?;
    tokenizer.with_padding(None).with_truncation(Some(TruncationParams {
        max_length: LONGEST_SENTENCE,
        ..Default::default()
    }))?;
    Ok((weights, tokenizer))
}

fn weights(path: &Path) -> Result<Vec<f32>, BoxError> {
    let (bytes, mut weights) = (std::fs::read(path)?, Vec::new());
    let file = SafeTensors::deserialize(&bytes)?;
    if file.tensor(&format!("encoder.layer.{}.output.dense.bias", Size::MINI_LM.layers)).is_ok() {
        return Err(format!("it has more layers than {REPOSITORY}").into());
    }
    for (name, len) in Size::MINI_LM.tensors() {
        let tensor = file.tensor(&name)?;
        match tensor.dtype() {
            _ if tensor.shape().iter().product::<usize>() != len => {
                return Err(format!(
                    "`{name}` is {:?}, unlike that of {REPOSITORY}",
                    tensor.shape()
                )
                .into());
            }
            Dtype::F32 => {
                weights.extend(tensor.data().as_chunks().0.iter().map(|it| f32::from_le_bytes(*it)))
            }
            Dtype::F16 => weights.extend(
                tensor.data().as_chunks().0.iter().map(|it| f16::from_le_bytes(*it).to_f32()),
            ),
            other => return Err(format!("`{name}` is {other:?}; it must be F32 or F16").into()),
        }
    }
    Ok(weights)
}

fn downloaded(console: &mut Console) -> Result<PathBuf, BoxError> {
    let cache = std::env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let folder = cache
        .ok_or("there is no home folder to keep the model in; use --model")?
        .join("overlane-models")
        .join(REPOSITORY);
    let hub = std::env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let agent = ureq::Agent::config_builder()
        .tls_config(tls)
        .timeout_global(Some(Duration::from_secs(1800)))
        .build()
        .new_agent();
    for name in [TOKENIZER, WEIGHTS].into_iter().filter(|name| !folder.join(name).exists()) {
        let url = format!("{hub}/{REPOSITORY}/resolve/main/{name}");
        console.note(format!("fetching {url}"));
        let fetch = || -> Result<_, BoxError> {
            std::fs::create_dir_all(&folder)?;
            let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
            std::io::copy(&mut agent.get(&url).call()?.into_body().into_reader(), &mut draft)?;
            Ok(draft.persist(folder.join(name))?)
        };
        fetch().map_err(|error| format!("{url}: {error}; or name a folder with --model"))?;
    }
    Ok(folder)
}
