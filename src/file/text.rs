//! Turns a file's bytes into text.

use std::borrow::Cow;

use super::{GraphFile, fault};
use crate::error::{Error, Result};

pub(super) const WHOLE_FILE: &str = "the file";

/// JSON starts with an ASCII character, so the zeros beside it tell the encoding where no mark does.
pub(super) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    if bytes.len() as u64 > GraphFile::LARGEST.get() {
        let problem = format!("it is larger than the limit of {}", GraphFile::LARGEST);
        return Err(fault(WHOLE_FILE, problem));
    }
    match bytes {
        [0xff, 0xfe, 0, 0, ..] | [_, 0, 0, 0, ..] | [0, 0, ..] => {
            Err(fault(WHOLE_FILE, "it is UTF-32 or not text; save it as UTF-8"))
        }
        [0xff, 0xfe, rest @ ..] | rest @ [_, 0, ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] | rest @ [0, ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest)
            .map(Cow::Borrowed)
            .map_err(|error| broken(&rest[..error.valid_up_to()], "UTF-8")),
    }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<Cow<'static, str>> {
    let (pairs, odd) = bytes.as_chunks();
    let mut text = String::with_capacity(pairs.len());
    for character in char::decode_utf16(pairs.iter().copied().map(unit)) {
        text.push(character.map_err(|_| broken(text.as_bytes(), "UTF-16"))?);
    }
    if odd.is_empty() { Ok(text.into()) } else { Err(broken(text.as_bytes(), "UTF-16")) }
}

fn broken(before: &[u8], encoding: &str) -> Error {
    let lines = before.split(|&byte| byte == b'\n');
    let (line, column) = lines.fold((0, 0), |(count, _), line| (count + 1, line.len() + 1));
    let problem = format!("this is not valid {encoding}; save the file as UTF-8");
    fault(format_args!("line {line}, column {column}"), problem)
}
