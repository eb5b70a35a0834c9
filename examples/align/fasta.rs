//! Reads FASTA as people have it: either case, blank and wrapped lines, comments.

use std::path::Path;

use overlane::BoxError;

use crate::input;

/// The letters that stand for no nucleotide, not even an uncertain or a masked one.
const PROTEIN_ONLY: &[u8] = b"EFIJLOPQZ";

#[derive(Clone, Debug, PartialEq)]
pub struct Sequence {
    /// What follows the `>`.
    pub title: String,
    /// In upper case.
    pub letters: Vec<u8>,
}

/// The first word of a title.
pub fn name(title: &str) -> &str {
    title.split_whitespace().next().unwrap_or("unnamed")
}

/// Reads the records whose titles are wanted, and holds no others, so the file may be a genome.
pub fn read(
    path: &Path,
    mut is_wanted: impl FnMut(&str) -> bool,
) -> Result<Vec<Sequence>, BoxError> {
    let (mut records, mut has_title, mut is_kept) = (Vec::new(), false, false);
    for line in input::lines(input::open(path)?) {
        let (number, line) = line?;
        // Files that were joined with `cat` have byte-order marks in the middle.
        let line = line.trim_start_matches('\u{feff}').trim();
        if line.is_empty() || line.starts_with(';') {
            continue;
        }
        if let Some(title) = line.strip_prefix('>').map(str::trim) {
            (has_title, is_kept) = (true, is_wanted(title));
            if is_kept {
                records.push(Record { title: title.to_owned(), ..Record::default() });
            }
        } else if !has_title {
            // Words are valid proteins, so only a `>` tells a title from a sequence.
            return Err(format!(
                "line {number} comes before any title; start a title with `>`, or a comment with `;`"
            )
            .into());
        } else if is_kept && let Some(record) = records.last_mut() {
            record.add(number, line)?;
        }
    }
    records.into_iter().map(Record::finish).collect()
}

/// A sequence that is being read.
#[derive(Default)]
struct Record {
    title: String,
    letters: Vec<u8>,
    /// The first line with a letter that only proteins have, and that letter.
    protein_at: Option<(usize, char)>,
}

impl Record {
    /// Passes over spaces, position numbers, an earlier alignment's gaps and a protein's last `*`.
    fn add(&mut self, number: usize, line: &str) -> Result<(), String> {
        let is_filler = |it: char| it.is_whitespace() || it.is_ascii_digit() || "-.*".contains(it);
        for found in line.chars().filter(|&it| !is_filler(it)) {
            if !found.is_ascii_alphabetic() {
                return Err(format!(
                    "line {number} has {found:?}, which is no letter of a sequence"
                ));
            }
            let letter = found.to_ascii_uppercase() as u8;
            if PROTEIN_ONLY.contains(&letter) {
                self.protein_at.get_or_insert((number, found));
            }
            self.letters.push(letter);
        }
        Ok(())
    }

    /// Refuses words amid DNA or RNA, which are a title that has lost its `>`.
    fn finish(self) -> Result<Sequence, BoxError> {
        let Self { title, letters, protein_at } = self;
        if letters.is_empty() {
            return Err(format!("record {:?} has no letters", name(&title)).into());
        }
        let nucleotides = letters.iter().filter(|it| b"ACGTUN".contains(it)).count();
        match protein_at {
            Some((number, found)) if 10 * nucleotides >= 9 * letters.len() => Err(format!(
                "line {number} has {found:?} amid nucleotides; if it is a title, start it with `>`"
            )
            .into()),
            _ => Ok(Sequence { title, letters }),
        }
    }
}
