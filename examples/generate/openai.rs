//! The body of a request to OpenAI's `/v1/chat/completions`.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::chat::Message;
use crate::model::Sampling;

const MAX_STOPS: usize = 4;
const MAX_STOP_BYTES: usize = 256;

pub struct Asked {
    pub model: String,
    pub messages: Vec<Message>,
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    pub stops: Vec<String>,
    pub is_streamed: bool,
    pub streams_usage: bool,
}

#[derive(Deserialize)]
struct Body {
    model: String,
    messages: Vec<Value>,
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    temperature: Option<f32>,
    seed: Option<i64>,
    stop: Option<Value>,
    stream: Option<bool>,
    stream_options: Option<Value>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// Whether a field that this server does not heed leaves the answer as it is.
fn changes_nothing(name: &str, value: &Value) -> bool {
    match name {
        _ if value.is_null() || *value == json!([]) || *value == json!({}) => true,
        "n" | "top_p" => value.as_f64() == Some(1.0),
        "frequency_penalty" | "presence_penalty" => value.as_f64() == Some(0.0),
        "tool_choice" => *value == "none" || *value == "auto",
        "modalities" => *value == json!(["text"]),
        "logprobs" => *value == false,
        "response_format" => *value == json!({"type": "text"}),
        _ => {
            ["metadata", "parallel_tool_calls", "prompt_cache_key", "service_tier", "store", "user"]
                .contains(&name)
        }
    }
}

fn message(given: &Value) -> Result<Message, String> {
    let role = match given["role"].as_str() {
        Some("system" | "developer") => "system",
        Some("user") => "user",
        Some("assistant") => "assistant",
        _ => return Err("each message needs the role system, developer, user or assistant".into()),
    };
    if !changes_nothing("tool_calls", &given["tool_calls"]) {
        return Err("`tool_calls` are not supported".into());
    }
    let content = match &given["content"] {
        Value::Array(parts) => parts.iter().map(|it| it["text"].as_str()).collect(),
        other => other.as_str().map(str::to_owned),
    };
    Ok(Message { role, content: content.ok_or("the content of a message must be text")? })
}

impl Asked {
    /// The error says what is wrong with the request.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let body: Body =
            serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(bytes))
                .map_err(|error| format!("the body is no chat request in JSON: {error}"))?;
        if let Some((name, _)) =
            body.others.iter().find(|(name, value)| !changes_nothing(name, value))
        {
            return Err(format!("`{name}` is not supported with this value; leave it out"));
        }
        let temperature = body.temperature.unwrap_or(1.0);
        if !(0.0..=2.0).contains(&temperature) {
            return Err("`temperature` must be from 0 to 2".into());
        } else if body.messages.is_empty() {
            return Err("`messages` is empty".into());
        }
        let stops = body.stop.unwrap_or(json!([]));
        let stops = stops.as_array().map_or(std::slice::from_ref(&stops), Vec::as_slice);
        let stop = |it: &Value| {
            it.as_str().filter(|it| (1..=MAX_STOP_BYTES).contains(&it.len())).map(str::to_owned)
        };
        let stops =
            stops.iter().map(stop).collect::<Option<Vec<_>>>().filter(|it| it.len() <= MAX_STOPS);
        Ok(Self {
            model: body.model,
            messages: body.messages.iter().map(message).collect::<Result<_, _>>()?,
            max_tokens: body.max_completion_tokens.or(body.max_tokens),
            sampling: Sampling {
                temperature,
                seed: body.seed.map_or_else(|| fastrand::u64(..), i64::cast_unsigned),
            },
            stops: stops.ok_or(format!(
                "`stop` takes up to {MAX_STOPS} texts of 1 to {MAX_STOP_BYTES} bytes"
            ))?,
            is_streamed: body.stream == Some(true),
            streams_usage: body.stream_options.is_some_and(|it| it["include_usage"] == true),
        })
    }
}
