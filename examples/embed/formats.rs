//! The bodies of requests and answers: the example's own, and OpenAI's.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::files::REPOSITORY;
use crate::model::{Embeddings, HIDDEN};

/// A request's body. Answers are structs, as a `Value` would print each `f32` with the digits of an `f64`.
pub trait Format: DeserializeOwned + Send {
    /// Shown to a client that sent something else.
    const SHAPE: &str;
    fn take_texts(&mut self) -> Result<Vec<String>, String>;
    fn answer(self, embeddings: Embeddings, tokens: usize) -> Response;
    fn refusal(status: StatusCode, why: String) -> Value;
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "the input must be a text or a list of texts")]
enum Texts {
    One(String),
    Many(Vec<String>),
}

impl Texts {
    fn take(&mut self) -> Vec<String> {
        match self {
            Self::One(text) => vec![std::mem::take(text)],
            Self::Many(texts) => std::mem::take(texts),
        }
    }
}

#[derive(Deserialize)]
pub struct Own {
    inputs: Texts,
}

impl Format for Own {
    const SHAPE: &str = r#"{"inputs": [text, …]}"#;

    fn take_texts(&mut self) -> Result<Vec<String>, String> {
        Ok(self.inputs.take())
    }

    fn answer(self, embeddings: Embeddings, _: usize) -> Response {
        #[derive(Serialize)]
        struct Answer {
            embeddings: Embeddings,
        }
        Json(Answer { embeddings }).into_response()
    }

    fn refusal(_: StatusCode, why: String) -> Value {
        json!({"error": why})
    }
}

/// There is one model, so the request's `model` is not read.
#[derive(Deserialize)]
pub struct OpenAi {
    input: Texts,
    encoding_format: Option<Encoding>,
    dimensions: Option<usize>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    Base64,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Float(Vec<f32>),
    Base64(String),
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "embedding")]
struct Item {
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "list")]
struct List {
    data: Vec<Item>,
    model: &'static str,
    usage: Value,
}

impl Format for OpenAi {
    const SHAPE: &str = r#"{"input": [text, …]}"#;

    fn take_texts(&mut self) -> Result<Vec<String>, String> {
        match self.dimensions {
            None | Some(HIDDEN) => Ok(self.input.take()),
            Some(other) => Err(format!("the model has {HIDDEN} dimensions, not {other}")),
        }
    }

    fn answer(self, embeddings: Embeddings, tokens: usize) -> Response {
        let encode = |numbers: Vec<f32>| match self.encoding_format {
            Some(Encoding::Base64) => {
                Vector::Base64(BASE64_STANDARD.encode(bytemuck::cast_slice(&numbers)))
            }
            Some(Encoding::Float) | None => Vector::Float(numbers),
        };
        let data = embeddings.into_iter().map(encode).enumerate();
        let data = data.map(|(index, embedding)| Item { index, embedding }).collect();
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        Json(List { data, model: REPOSITORY, usage }).into_response()
    }

    fn refusal(status: StatusCode, why: String) -> Value {
        let kind = if status.is_client_error() { "invalid_request_error" } else { "server_error" };
        json!({"error": {"message": why, "type": kind}})
    }
}
