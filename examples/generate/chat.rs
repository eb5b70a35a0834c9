//! From messages to tokens, by the model's own template.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use overlane::BoxError;
use serde_json::{Value, json};
use tokenizers::Tokenizer;

/// A noncharacter of Unicode. The prompt is tokenised in pieces, which end at these.
const BREAK: char = '\u{fdd0}';

pub struct Message {
    pub role: &'static str,
    pub content: String,
}

pub struct Chat {
    pub tokenizer: Tokenizer,
    /// The tokens that end an answer.
    pub stops: Vec<u32>,
    templates: Environment<'static>,
    /// The text of each token that marks a turn or the like.
    markers: Vec<String>,
}

impl Chat {
    /// `settings` is `tokenizer_config.json`.
    pub fn new(
        mut tokenizer: Tokenizer,
        template: String,
        settings: &Value,
        mut stops: Vec<u32>,
    ) -> Result<Self, BoxError> {
        tokenizer.with_padding(None).with_truncation(None)?;
        let mut templates = Environment::new();
        // As transformers sets Jinja up.
        templates
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        templates.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        templates.add_function("raise_exception", |problem: String| {
            Err::<String, _>(minijinja::Error::new(ErrorKind::InvalidOperation, problem))
        });
        templates.add_function("strftime_now", |format: &str| {
            let now = jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now());
            now.map_err(|error| {
                minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string())
            })
        });
        ["tools", "documents"].into_iter().for_each(|name| templates.add_global(name, ()));
        for name in ["bos_token", "eos_token", "pad_token", "unk_token"] {
            let Some(text) = settings[name].as_str().or(settings[name]["content"].as_str()) else {
                continue;
            };
            templates.add_global(name, text);
            stops.extend(tokenizer.token_to_id(text).filter(|_| name == "eos_token"));
        }
        templates
            .add_template_owned("chat", template)
            .map_err(|error| format!("the chat template: {error}"))?;
        let added = tokenizer.get_added_tokens_decoder().into_values();
        let markers = added.filter(|it| it.special).map(|it| it.content).collect();
        Ok(Self { tokenizer, stops, templates, markers })
    }

    /// Breaks each marker in a message in two, so that it is read as text and cannot end a turn.
    fn as_text(&self, content: &str) -> Result<String, BoxError> {
        if content.contains(BREAK) {
            return Err(format!("a message holds the noncharacter {BREAK:?}").into());
        }
        Ok(self.markers.iter().filter(|it| content.contains(*it)).fold(
            content.to_owned(),
            |text, marker| {
                let (first, rest) =
                    marker.split_at(marker.chars().next().map_or(0, char::len_utf8));
                text.replace(marker, &format!("{first}{BREAK}{rest}"))
            },
        ))
    }

    /// The prompt that asks for the assistant's next turn.
    pub fn prompt(&self, messages: &[Message]) -> Result<Vec<u32>, BoxError> {
        let message =
            |it: &Message| Ok(json!({"role": it.role, "content": self.as_text(&it.content)?}));
        let messages = messages.iter().map(message).collect::<Result<Vec<_>, BoxError>>()?;
        let rendered = self
            .templates
            .get_template("chat")?
            .render(Serde(json!({"messages": messages, "add_generation_prompt": true})));
        let mut tokens = Vec::new();
        for piece in rendered.map_err(|error| format!("the chat template: {error}"))?.split(BREAK) {
            tokens.extend(self.tokenizer.encode_fast(piece, false)?.get_ids());
        }
        Ok(tokens)
    }
}
