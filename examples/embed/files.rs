//! The model's weights and tokenizer, from a folder or from the model hub.

use std::path::Path;

use overlane::BoxError;
use overlane::half::f16;
use safetensors::{Dtype, SafeTensors};
use tokenizers::{Tokenizer, TruncationParams};

use crate::console::Console;
use crate::hub::Source;
use crate::model::{LONGEST_SENTENCE, Size};

pub const REPOSITORY: &str = "sentence-transformers/all-MiniLM-L6-v2";

/// Reads the folder, or else the hub's copy.
pub async fn read(
    folder: Option<&Path>,
    console: &mut Console<'_>,
) -> Result<(Vec<f32>, Tokenizer), BoxError> {
    let source =
        folder.map_or_else(|| Source::hub(REPOSITORY), |it| Ok(Source::Folder(it.into())))?;
    let mut tokenizer =
        source.read("tokenizer.json", |path| Tokenizer::from_file(path), console).await?;
    let weights = source.read("model.safetensors", weights, console).await?;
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
