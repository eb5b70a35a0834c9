//! Continuous batching on a paged cache.
//!
//! Each step takes one token of every request that is decoding, and fills up with chunks of prompts. A request
//! gets pages as it grows. If there are none, the youngest gives up its own, and is computed again later.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::model::config::PAGE;
use crate::model::{MAX_PICKS, MAX_TOKENS, Model, Part, Sampling};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Stop,
    Length,
}

#[derive(Debug, PartialEq)]
pub enum Event {
    Token(u32),
    End(End),
    Failed(String),
}

/// Dropping it frees the request's pages before the next step. No step waits for a slow reader.
pub type Events = mpsc::UnboundedReceiver<Event>;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(
        "the prompt has {prompt} tokens, which with {answer} for the answer is past the context of {context}"
    )]
    TooLong { prompt: usize, answer: usize, context: usize },
    #[error("the prompt and the answer need at least one token each")]
    Empty,
    #[error("the queue is full; try again shortly")]
    Busy,
}

#[derive(Clone)]
pub struct Engine {
    requests: mpsc::UnboundedSender<Request>,
    /// A permit for each request that may run or wait.
    admission: Arc<Semaphore>,
    /// The tokens of a prompt and its answer, as the model and the cache allow.
    pub context: usize,
    pub pages_in_use: Arc<AtomicUsize>,
}

struct Request {
    /// The prompt, and the answer so far.
    tokens: Vec<u32>,
    max_len: usize,
    /// How many of `tokens` its pages hold.
    cached: usize,
    pages: Vec<usize>,
    sampling: Sampling,
    events: mpsc::UnboundedSender<Event>,
    has_ended: bool,
    _permit: OwnedSemaphorePermit,
}

struct Batcher {
    model: Model,
    stops: Vec<u32>,
    free: Vec<usize>,
    /// Both have the oldest first, and all that run are older than all that wait.
    running: Vec<Request>,
    waiting: VecDeque<Request>,
}

impl Engine {
    /// Runs until all its clones have been dropped and all requests have ended.
    pub fn start(model: Model, stops: Vec<u32>, max_requests: usize) -> Self {
        let (requests, mut arrivals) = mpsc::unbounded_channel();
        let (context, pages_in_use) =
            (model.config.context.min(model.pages * PAGE), Arc::<AtomicUsize>::default());
        let (free, in_use) = ((0..model.pages).rev().collect(), pages_in_use.clone());
        let mut batcher =
            Batcher { model, stops, free, running: Vec::new(), waiting: VecDeque::new() };
        tokio::spawn(async move {
            loop {
                batcher.waiting.extend(std::iter::from_fn(|| arrivals.try_recv().ok()));
                batcher.give_out_pages();
                in_use.store(batcher.model.pages - batcher.free.len(), Relaxed);
                if batcher.running.is_empty() {
                    let Some(request) = arrivals.recv().await else { break };
                    batcher.waiting.push_back(request);
                } else {
                    batcher.step().await;
                }
            }
        });
        Self { requests, admission: Arc::new(Semaphore::new(max_requests)), context, pages_in_use }
    }

    /// With no `max_tokens`, the answer may fill the context.
    pub fn submit(
        &self,
        tokens: Vec<u32>,
        max_tokens: Option<usize>,
        sampling: Sampling,
    ) -> Result<Events, Refusal> {
        let (prompt, answer, context) = (tokens.len(), max_tokens.unwrap_or(1), self.context);
        if prompt == 0 || answer == 0 {
            return Err(Refusal::Empty);
        } else if prompt.saturating_add(answer) > context {
            return Err(Refusal::TooLong { prompt, answer, context });
        }
        let _permit = self.admission.clone().try_acquire_owned().map_err(|_| Refusal::Busy)?;
        let (max_len, (events, receiver)) =
            (max_tokens.map_or(context, |it| prompt + it), mpsc::unbounded_channel());
        // If the batcher has gone, the receiver finds its channel closed.
        _ = self.requests.send(Request {
            tokens,
            max_len,
            cached: 0,
            pages: Vec::new(),
            sampling,
            events,
            has_ended: false,
            _permit,
        });
        Ok(receiver)
    }
}

impl Request {
    fn pages_lacking(&self) -> usize {
        self.tokens.len().div_ceil(PAGE) - self.pages.len()
    }

    fn end(&mut self, event: Event) {
        _ = self.events.send(event);
        self.has_ended = true;
    }
}

impl Batcher {
    /// Leaves every running request with pages for all its tokens.
    fn give_out_pages(&mut self) {
        let Self { free, running, waiting, .. } = self;
        free.extend(
            running
                .extract_if(.., |it| it.has_ended || it.events.is_closed())
                .flat_map(|it| it.pages),
        );
        waiting.retain(|it| !it.events.is_closed());
        let mut lacking: usize = running.iter().map(Request::pages_lacking).sum();
        // One request always fits, as the context is no larger than the cache.
        while let Some(mut youngest) = running.pop_if(|_| lacking > free.len()) {
            lacking -= youngest.pages_lacking();
            free.append(&mut youngest.pages);
            waiting.push_front(Request { cached: 0, ..youngest });
        }
        // A spare page for each that runs keeps a new request from being put back at once.
        while running.len() < MAX_PICKS
            && let Some(oldest) = waiting.front()
            && lacking + oldest.pages_lacking() + running.len() <= free.len()
        {
            lacking += oldest.pages_lacking();
            running.extend(waiting.pop_front());
        }
        for request in running {
            let rest = free.len() - request.pages_lacking();
            request.pages.extend(free.drain(rest..).rev());
        }
    }

    async fn step(&mut self) {
        let mut batch = Vec::from_iter(&mut self.running);
        // Those that decode go first, and the prompts in their order.
        batch.sort_by_key(|it| it.tokens.len() - it.cached > 1);
        let (mut parts, mut room) = (Vec::new(), MAX_TOKENS);
        for request in &batch {
            let left = &request.tokens[request.cached..];
            let tokens = &left[..left.len().min(room)];
            if tokens.is_empty() {
                break;
            }
            room -= tokens.len();
            let sampling = (tokens.len() == left.len()).then_some(request.sampling);
            parts.push(Part { position: request.cached, tokens, pages: &request.pages, sampling });
        }
        let counts = Vec::from_iter(parts.iter().map(|part| part.tokens.len()));
        let mut picked = match self.model.step(&parts).await {
            Ok(picked) => picked.into_iter(),
            Err(error) => {
                return batch.into_iter().for_each(|it| it.end(Event::Failed(error.to_string())));
            }
        };
        for (request, count) in batch.into_iter().zip(counts) {
            request.cached += count;
            let Some(token) =
                (request.cached == request.tokens.len()).then(|| picked.next()).flatten()
            else {
                continue;
            };
            if self.stops.contains(&token) {
                request.end(Event::End(End::Stop));
                continue;
            }
            request.tokens.push(token);
            _ = request.events.send(Event::Token(token));
            if request.tokens.len() == request.max_len {
                request.end(Event::End(End::Length));
            }
        }
    }
}
