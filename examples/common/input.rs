//! Reads a file as it was saved: plain or gzipped, in UTF-8 or UTF-16, with any line ends.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use overlane::BoxError;

/// The file's bytes, unpacked as they are read.
pub fn open(path: &Path) -> Result<impl BufRead + use<>, BoxError> {
    let mut file = BufReader::new(File::open(path)?);
    // niffler would report any failure of its first read as a short file.
    if file.fill_buf()?.is_empty() {
        return Err("it is empty".into());
    }
    match niffler::get_reader(Box::new(file)) {
        Ok((bytes, _)) => Ok(BufReader::new(bytes)),
        Err(niffler::Error::FeatureDisabled) => {
            Err("it is compressed, but not with gzip; unpack it first".into())
        }
        Err(error) => Err(error.into()),
    }
}

/// Each line with its number. Bytes that are no text become U+FFFD, so they do no harm in a comment.
pub fn lines(bytes: impl Read) -> impl Iterator<Item = Result<(usize, String), String>> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    let text = decoder.encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(bytes);
    let lines = BufReader::new(text).lines().flat_map(|line| match line {
        Ok(line) => line.split('\r').map(|line| Ok(line.to_owned())).collect(),
        Err(error) => vec![Err(damaged(error))],
    });
    (1..).zip(lines).map(|(number, line)| Ok((number, line?)))
}

/// Explains a read that failed after the file was opened.
pub fn damaged(error: std::io::Error) -> String {
    format!("it is cut short or damaged: {error}")
}
