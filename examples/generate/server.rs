//! The HTTP server, which answers as OpenAI's does.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures::{Stream, StreamExt, stream};
use serde_json::{Value, json};

use crate::answer::Answer;
use crate::chat::Chat;
use crate::engine::{End, Engine, Refusal};
use crate::openai::Asked;

const MAX_BODY_BYTES: usize = 2 << 20;

#[derive(Clone)]
pub struct Service {
    /// The model's name, which each request must give.
    pub name: String,
    pub chat: Arc<Chat>,
    pub engine: Engine,
}

struct Failure(StatusCode, String);

impl Failure {
    fn json(&self) -> Value {
        let kind = if self.0.is_server_error() { "server_error" } else { "invalid_request_error" };
        json!({"error": {"message": self.1, "type": kind}})
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, Json(self.json())).into_response()
    }
}

fn bad_request(why: impl ToString) -> Failure {
    Failure(StatusCode::BAD_REQUEST, why.to_string())
}

fn our_fault(why: impl ToString) -> Failure {
    Failure(StatusCode::INTERNAL_SERVER_ERROR, why.to_string())
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

pub fn router(service: Service) -> Router {
    let model =
        json!({"id": service.name, "object": "model", "created": now(), "owned_by": "local"});
    let unknown = || {
        Failure(
            StatusCode::NOT_FOUND,
            "there are POST /v1/chat/completions and GET /v1/models".into(),
        )
    };
    Router::new()
        .route("/v1/models", get(async move || Json(json!({"object": "list", "data": [model]}))))
        .route("/v1/chat/completions", post(complete))
        .fallback(async move || unknown())
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(service)
}

struct Reply {
    answer: Answer,
    prompt_tokens: usize,
    /// The fields that all its messages have.
    head: Value,
}

impl Reply {
    fn with_choices(&self, choices: Value) -> Value {
        let mut message = self.head.clone();
        message["choices"] = choices;
        message
    }

    fn finish_reason(&self) -> Option<&'static str> {
        self.answer.end.map(|end| if end == End::Stop { "stop" } else { "length" })
    }

    fn with_usage(&self, choices: Value) -> Value {
        let (mut message, prompt, made) =
            (self.with_choices(choices), self.prompt_tokens, self.answer.tokens);
        message["usage"] = json!({"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made});
        message
    }

    fn chunk(&self, delta: Value, finish_reason: Option<&str>) -> String {
        self.with_choices(json!([{"index": 0, "delta": delta, "finish_reason": finish_reason}]))
            .to_string()
    }

    async fn whole(mut self) -> Result<Value, Failure> {
        let mut content = String::new();
        while let Some(piece) = self.answer.next().await.map_err(our_fault)? {
            content += &piece;
        }
        let message = json!({"role": "assistant", "content": content});
        Ok(self.with_usage(
            json!([{"index": 0, "message": message, "finish_reason": self.finish_reason()}]),
        ))
    }

    fn streamed(self, has_usage: bool) -> impl Stream<Item = String> {
        let first = self.chunk(json!({"role": "assistant", "content": ""}), None);
        let rest = stream::unfold(Some(self), move |reply| async move {
            let mut reply = reply?;
            Some(match reply.answer.next().await {
                Ok(Some(piece)) => {
                    (vec![reply.chunk(json!({"content": piece}), None)], Some(reply))
                }
                Err(error) => (vec![our_fault(error).json().to_string()], None),
                Ok(None) => {
                    let mut last = vec![reply.chunk(json!({}), reply.finish_reason())];
                    last.extend(has_usage.then(|| reply.with_usage(json!([])).to_string()));
                    last.push("[DONE]".into());
                    (last, None)
                }
            })
        });
        stream::iter([first]).chain(rest.flat_map(stream::iter))
    }
}

/// A client that disconnects drops this future or its stream, and with it the answer.
async fn complete(
    State(service): State<Service>,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, Failure> {
    let body = body.map_err(|it| {
        Failure(it.status(), format!("the body must be whole, and {MAX_BODY_BYTES} bytes at most"))
    })?;
    let Asked { model, messages, max_tokens, sampling, stops, is_streamed, streams_usage } =
        Asked::parse(&body).map_err(bad_request)?;
    if model != service.name {
        return Err(Failure(
            StatusCode::NOT_FOUND,
            format!("the model here is `{}`", service.name),
        ));
    }
    let chat = service.chat.clone();
    let prompt = tokio::task::spawn_blocking(move || chat.prompt(&messages))
        .await
        .map_err(our_fault)?
        .map_err(bad_request)?;
    let prompt_tokens = prompt.len();
    let events =
        service.engine.submit(prompt, max_tokens, sampling).map_err(|refusal| match refusal {
            Refusal::Busy => Failure(StatusCode::SERVICE_UNAVAILABLE, refusal.to_string()),
            _ => bad_request(refusal),
        })?;
    let object = if is_streamed { "chat.completion.chunk" } else { "chat.completion" };
    let head = json!({"id": format!("chatcmpl-{:x}", fastrand::u128(..)), "object": object, "created": now(), "model": model});
    let reply = Reply { answer: Answer::new(service.chat, events, stops), prompt_tokens, head };
    if is_streamed {
        let events =
            reply.streamed(streams_usage).map(|it| Ok::<_, Infallible>(Event::default().data(it)));
        return Ok(Sse::new(events).into_response());
    }
    Ok(Json(reply.whole().await?).into_response())
}
