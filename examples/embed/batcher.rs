//! Gathers the requests that come while the device is busy into its next batch.

use std::sync::Arc;

use overlane::BoxError;
use tokio::sync::{Mutex, mpsc, oneshot};

use crate::model::{Embeddings, IN_FLIGHT, LONGEST_SENTENCE, MOST_SENTENCES, MOST_TOKENS, Model};

/// So that any request fits in one batch.
pub const MOST_PER_REQUEST: usize = MOST_TOKENS / LONGEST_SENTENCE;

struct Request {
    sentences: Vec<Vec<u32>>,
    answer: oneshot::Sender<Result<Embeddings, String>>,
}

/// Its tasks end after the last clone has gone.
#[derive(Clone)]
pub struct Batcher(mpsc::Sender<Request>);

struct Queue {
    requests: mpsc::Receiver<Request>,
    /// One that did not fit in the last batch.
    held: Option<Request>,
}

impl Batcher {
    pub fn start(model: Model) -> Self {
        let (sender, requests) = mpsc::channel(2 * MOST_SENTENCES);
        let shared = Arc::new((model, Mutex::new(Queue { requests, held: None })));
        for shared in std::iter::repeat_n(shared, IN_FLIGHT) {
            tokio::spawn(async move { serve(&shared.0, &shared.1).await });
        }
        Self(sender)
    }

    /// Dropping the future withdraws the request, unless it is on the device already.
    pub async fn embed(&self, sentences: Vec<Vec<u32>>) -> Result<Embeddings, BoxError> {
        let (answer, answered) = oneshot::channel();
        self.0.send(Request { sentences, answer }).await.map_err(|_| "the model has stopped")?;
        Ok(answered.await??)
    }
}

impl Queue {
    async fn batch(&mut self) -> Option<Vec<Request>> {
        let (mut batch, mut sentences, mut tokens) = (Vec::new(), 0, 0);
        loop {
            let request = match self.held.take().or_else(|| self.requests.try_recv().ok()) {
                Some(request) => request,
                None if batch.is_empty() => self.requests.recv().await?,
                None => return Some(batch),
            };
            if request.answer.is_closed() {
                continue;
            }
            sentences += request.sentences.len();
            tokens += request.sentences.iter().map(Vec::len).sum::<usize>();
            if !batch.is_empty() && (sentences > MOST_SENTENCES || tokens > MOST_TOKENS) {
                self.held = Some(request);
                return Some(batch);
            }
            batch.push(request);
        }
    }
}

async fn serve(model: &Model, queue: &Mutex<Queue>) {
    while let Some(batch) = async { queue.lock().await.batch().await }.await {
        let sentences =
            Vec::from_iter(batch.iter().flat_map(|it| &it.sentences).map(Vec::as_slice));
        match model.embed(&sentences).await {
            Ok(embeddings) => {
                let mut embeddings = embeddings.into_iter();
                batch.into_iter().for_each(|it| {
                    _ = it.answer.send(Ok(embeddings.by_ref().take(it.sentences.len()).collect()))
                });
            }
            Err(error) => {
                batch.into_iter().for_each(|it| _ = it.answer.send(Err(error.to_string())))
            }
        }
    }
}
