//! Reads a graph file from a path or from standard input.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use overlane::{BoxError, Bytes, GraphFile};

/// Every error starts with the file's name.
pub fn read(path: &Path) -> Result<GraphFile, String> {
    let (name, contents) = match path == Path::new("-") {
        true => ("standard input".into(), bounded(io::stdin().lock(), 0)),
        false => (path.to_string_lossy(), from_path(path)),
    };
    let file = contents.and_then(|contents| Ok(GraphFile::parse(&contents)?));
    file.map_err(|error| format!("{name}: {error}"))
}

fn from_path(path: &Path) -> Result<Vec<u8>, BoxError> {
    let metadata = path.metadata()?;
    let (size, max) = (Bytes::new(metadata.len()), GraphFile::LARGEST);
    if metadata.is_dir() {
        return Err("it is a folder; name a graph file".into());
    }
    if size > max {
        return Err(format!("it has {size}, and is larger than the limit of {max}").into());
    }
    bounded(File::open(path)?, size.get() as usize)
}

/// Stops one byte past the limit, which is enough for the file to be refused.
fn bounded(source: impl Read, expected: usize) -> Result<Vec<u8>, BoxError> {
    let mut contents = Vec::with_capacity(expected);
    source.take(GraphFile::LARGEST.get() + 1).read_to_end(&mut contents)?;
    Ok(contents)
}
