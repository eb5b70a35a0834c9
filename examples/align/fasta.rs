//! Reads FASTA as people have it: any line ends, either case, blank and wrapped lines, comments.

use std::path::Path;

#[derive(Debug, PartialEq)]
pub struct Sequence {
    pub name: String,
    /// In upper case.
    pub letters: Vec<u8>,
}

pub fn read(path: &Path) -> Result<Vec<Sequence>, String> {
    let bytes =
        std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    parse(&bytes).map_err(|problem| format!("{}: {problem}", path.display()))
}

/// Letters before any `>` line are a sequence with no name. Spaces, position numbers, the gaps of an
/// earlier alignment and the `*` that ends a protein are passed over.
pub fn parse(bytes: &[u8]) -> Result<Vec<Sequence>, String> {
    if bytes.starts_with(&[0x1f, 0x8b]) {
        return Err("it is compressed; gunzip it first".into());
    }
    // A byte-order mark overrides the encoding.
    let text = encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n");
    let mut all = Vec::<Sequence>::new();
    for (number, line) in (1..).zip(text.split(['\n', '\r']).map(str::trim)) {
        if let Some(header) = line.strip_prefix('>') {
            let name = header.split_whitespace().next().unwrap_or("unnamed").to_owned();
            all.push(Sequence { name, letters: Vec::new() });
            continue;
        }
        if line.is_empty() || line.starts_with(';') {
            continue;
        }
        let is_filler =
            |it: &char| it.is_whitespace() || it.is_ascii_digit() || "-.*".contains(*it);
        let letters = line.chars().filter(|it| !is_filler(it));
        if let Some(wrong) = letters.clone().find(|it| !it.is_ascii_alphabetic()) {
            return Err(format!("line {number} has {wrong:?}, which is no letter of a sequence"));
        }
        if all.is_empty() {
            all.push(Sequence { name: "unnamed".into(), letters: Vec::new() });
        }
        let last = all.len() - 1;
        all[last].letters.extend(letters.map(|it| it.to_ascii_uppercase() as u8));
    }
    match all.iter().find(|sequence| sequence.letters.is_empty()) {
        Some(empty) => Err(format!("sequence `{}` has no letters", empty.name.escape_debug())),
        None if all.is_empty() => Err("it has no sequence".into()),
        None => Ok(all),
    }
}
