//! The HTTP server: admission, limits and tokenising.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router, body::Bytes};
use overlane::BoxError;
use tokenizers::Tokenizer;
use tokio::sync::Semaphore;

use crate::batcher::{Batcher, MOST_PER_REQUEST};
use crate::formats::{Format, OpenAi, Own};

const MOST_BYTES: usize = 256 << 10;
/// A longer request is tokenised off the runtime's threads.
const MOST_BYTES_INLINE: usize = 1 << 10;

#[derive(Clone)]
pub struct Service {
    pub batcher: Batcher,
    pub tokenizer: Arc<Tokenizer>,
    /// A permit for each request that may be open at once.
    pub admission: Arc<Semaphore>,
    pub time_limit: Duration,
}

type Refusal = (StatusCode, String);

pub fn tokenise(tokenizer: &Tokenizer, texts: &[String]) -> Result<Vec<Vec<u32>>, BoxError> {
    texts
        .iter()
        .map(|text| Ok(tokenizer.encode_fast(text.as_str(), true)?.get_ids().to_vec()))
        .collect()
}

pub fn router(service: Service) -> Router {
    Router::new()
        .route("/embed", post(handle::<Own>))
        .route("/v1/embeddings", post(handle::<OpenAi>))
        .layer(DefaultBodyLimit::max(MOST_BYTES))
        .with_state(service)
}

/// A client that disconnects drops this future, as the time limit does.
async fn handle<F: Format>(State(service): State<Service>, request: Request) -> Response {
    let late = || {
        (
            StatusCode::GATEWAY_TIMEOUT,
            format!("there was no result within {:?}", service.time_limit),
        )
    };
    match tokio::time::timeout(service.time_limit, embed::<F>(&service, request))
        .await
        .unwrap_or_else(|_| Err(late()))
    {
        Ok(answer) => answer,
        Err((status, why)) => (status, Json(F::refusal(status, why))).into_response(),
    }
}

async fn embed<F: Format>(service: &Service, request: Request) -> Result<Response, Refusal> {
    let permit = service.admission.clone().try_acquire_owned();
    let permit = permit.map_err(|_| {
        (StatusCode::SERVICE_UNAVAILABLE, "the server is overloaded; try again shortly".into())
    })?;
    let body = Bytes::from_request(request, &()).await.map_err(|it| {
        (it.status(), format!("the body must be whole, and {MOST_BYTES} bytes at most"))
    })?;
    let mut asked: F = serde_json::from_slice(&body)
        .map_err(|error| (StatusCode::BAD_REQUEST, format!("send {}: {error}", F::SHAPE)))?;
    let inputs = asked.take_texts().map_err(|why| (StatusCode::BAD_REQUEST, why))?;
    if inputs.len() > MOST_PER_REQUEST {
        return Err((
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("{} inputs are more than {MOST_PER_REQUEST}", inputs.len()),
        ));
    }
    let tokenizer = service.tokenizer.clone();
    // The permit goes along, as a thread goes on after a disconnect.
    let work = move || (tokenise(&tokenizer, &inputs), permit);
    let embedded = async {
        let (sentences, _permit) = if body.len() <= MOST_BYTES_INLINE {
            work()
        } else {
            tokio::task::spawn_blocking(work).await?
        };
        let sentences = sentences?;
        let tokens = sentences.iter().map(Vec::len).sum();
        Ok::<_, BoxError>(asked.answer(service.batcher.embed(sentences).await?, tokens))
    };
    embedded.await.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}
