//! Turns a file's bytes into text.

use std::borrow::Cow;

use super::{GraphFile, file_error};
use crate::base::error::Result;

pub(super) const WHOLE_FILE: &str = "the file";

/// Reads UTF-8, or the encoding that a byte-order mark names.
pub(super) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    if bytes.len() as u64 > GraphFile::LARGEST.get() {
        let problem = format!("it is larger than the limit of {}", GraphFile::LARGEST);
        return Err(file_error(WHOLE_FILE, problem));
    }
    let (text, encoding, is_broken) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') {
        let problem = "it has zero bytes, so it is UTF-16 with no byte-order mark, UTF-32 or not \
                       text; save it as UTF-8";
        return Err(file_error(WHOLE_FILE, problem));
    }
    if is_broken {
        let before = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        let line = before.split('\n').count();
        let column = before.rsplit('\n').next().unwrap_or_default().len() + 1;
        let problem = format!("this is not valid {}; save the file as UTF-8", encoding.name());
        return Err(file_error(format_args!("line {line}, column {column}"), problem));
    }
    Ok(text)
}
