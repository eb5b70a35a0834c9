//! From an answer's tokens to its text, in pieces that are safe to show at once.

use std::sync::Arc;

use overlane::BoxError;

use crate::chat::Chat;
use crate::engine::{End, Event, Events};

/// Dropping it ends the request.
pub struct Answer {
    chat: Arc<Chat>,
    events: Events,
    /// The text ends before the first of these. None is empty.
    stops: Vec<String>,
    /// A token's text depends on the one before, and a character can span several. So the last few are
    /// decoded together. The text of the first `decoded` of them has been taken.
    recent: Vec<u32>,
    decoded: usize,
    /// Text that may be the start of a stop.
    held: String,
    pub tokens: usize,
    pub end: Option<End>,
}

impl Answer {
    pub fn new(chat: Arc<Chat>, events: Events, stops: Vec<String>) -> Self {
        Self {
            chat,
            events,
            stops,
            recent: Vec::new(),
            decoded: 0,
            held: String::new(),
            tokens: 0,
            end: None,
        }
    }

    /// `None` once `end` is set and all text has been given.
    pub async fn next(&mut self) -> Result<Option<String>, BoxError> {
        while self.end.is_none() {
            match self.events.recv().await.ok_or("the model has stopped")? {
                Event::Failed(error) => return Err(error.into()),
                Event::End(end) => self.end = Some(end),
                Event::Token(token) => {
                    self.recent.push(token);
                    self.tokens += 1;
                }
            }
            self.decode()?;
            let piece = self.release();
            if !piece.is_empty() {
                return Ok(Some(piece));
            }
        }
        Ok(None)
    }

    fn decode(&mut self) -> Result<(), BoxError> {
        let decode = |tokens| self.chat.tokenizer.decode(tokens, true);
        let (before, all) = (decode(&self.recent[..self.decoded])?, decode(&self.recent)?);
        let is_whole = all.len() > before.len() && !all.ends_with(char::REPLACEMENT_CHARACTER);
        if is_whole || self.end.is_some() {
            self.held.extend(all.chars().skip(before.chars().count()));
            self.recent.drain(..self.decoded);
            self.decoded = self.recent.len();
        }
        Ok(())
    }

    /// Takes the text that can be part of no stop.
    fn release(&mut self) -> String {
        if let Some(at) = self.stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            self.held.truncate(at);
            self.end = Some(End::Stop);
            self.events.close();
        }
        let may_stop = |&at: &usize| {
            self.end.is_none() && self.stops.iter().any(|it| it.starts_with(&self.held[at..]))
        };
        let end = self.held.char_indices().map(|it| it.0).find(may_stop);
        self.held.drain(..end.unwrap_or(self.held.len())).collect()
    }
}
