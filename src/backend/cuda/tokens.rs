//! Cuts CUDA C++ into just enough tokens to tell code from comments, literals and directives.

/// Comments, literals, words, numbers, line splices and single other characters. They add up to `source`.
pub(super) fn tokens(source: &str) -> impl Iterator<Item = &str> {
    let mut rest = source;
    std::iter::from_fn(move || {
        let (token, after) = rest.split_at(token_len(rest));
        rest = after;
        (!token.is_empty()).then_some(token)
    })
}

/// Whether the compiler takes it for a space. The end of a line is not one, as it ends a directive.
pub(super) fn is_blank(token: &str) -> bool {
    token != "\n"
        && (token.trim().is_empty() || ["//", "/*", "\\"].iter().any(|it| token.starts_with(it)))
}

fn is_in_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn token_len(text: &str) -> usize {
    let Some(first) = text.chars().next() else { return 0 };
    if let Some(splice) = ["\\\n", "\\\r\n"].into_iter().find(|it| text.starts_with(it)) {
        return splice.len();
    }
    match first {
        '/' if text.starts_with("//") => line_len(text),
        '/' if text.starts_with("/*") => text[2..].find("*/").map_or(text.len(), |at| at + 4),
        '"' | '\'' => quoted_len(text, first),
        // A digit separator is no quote.
        '0'..='9' => text.find(|it| !is_in_word(it) && it != '\'').unwrap_or(text.len()),
        _ if is_in_word(first) => {
            let word = text.find(|it| !is_in_word(it)).unwrap_or(text.len());
            word + raw_string_len(&text[..word], &text[word..]).unwrap_or(0)
        }
        _ => first.len_utf8(),
    }
}

/// Up to the first end of a line that is not spliced.
fn line_len(text: &str) -> usize {
    let mut ends = text.match_indices('\n').map(|(at, _)| at);
    ends.find(|&at| !text[..at].trim_end_matches('\r').ends_with('\\')).unwrap_or(text.len())
}

/// One that is not closed ends with its line, as an apostrophe does in an `#error`.
fn quoted_len(text: &str, quote: char) -> usize {
    let mut is_escaped = false;
    for (at, character) in text.char_indices().skip(1) {
        match character {
            '\r' => {}
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            '\n' => return at,
            _ if character == quote => return at + 1,
            _ => {}
        }
    }
    text.len()
}

/// Of `"delimiter( ... )delimiter"`, if it follows a prefix such as `R`.
fn raw_string_len(prefix: &str, text: &str) -> Option<usize> {
    if !["R", "LR", "uR", "UR", "u8R"].contains(&prefix) {
        return None;
    }
    let (delimiter, _) = text.strip_prefix('"')?.split_once('(')?;
    let end = format!("){delimiter}\"");
    Some(text.find(&end).map_or(text.len(), |at| at + end.len()))
}
