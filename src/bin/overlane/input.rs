//! Reads a graph file or a profile, from a path or from standard input.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use overlane::{BoxError, Bytes, GraphFile, Profile};

const LIMIT: Bytes = GraphFile::LARGEST;

pub fn graph(path: &Path) -> Result<GraphFile, String> {
    read(path, |contents| match GraphFile::parse(contents) {
        Err(_) if parse_profile(contents).is_ok() => {
            Err("it is a profile, not a graph file; open it with `overlane profile`".into())
        }
        parsed => Ok(parsed?),
    })
}

pub fn profile(path: &Path) -> Result<Profile, String> {
    // The library saves profiles of any size, so only input that may never end has a limit.
    if path != Path::new("-") && path.is_file() {
        return Profile::load(path).map_err(|error| error.to_string());
    }
    read(path, parse_profile)
}

fn parse_profile(contents: &[u8]) -> Result<Profile, BoxError> {
    Ok(Profile::from_json(str::from_utf8(contents)?)?)
}

/// Every error starts with the file's name.
fn read<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T, BoxError>) -> Result<T, String> {
    let (name, contents) = if path == Path::new("-") {
        ("standard input".into(), bounded(io::stdin().lock(), 0))
    } else {
        (path.to_string_lossy(), from_path(path))
    };
    contents.and_then(|contents| parse(&contents)).map_err(|error| format!("{name}: {error}"))
}

fn from_path(path: &Path) -> Result<Vec<u8>, BoxError> {
    let metadata = path.metadata()?;
    let size = Bytes::new(metadata.len());
    if metadata.is_dir() {
        return Err("it is a folder; name a file".into());
    }
    if size > LIMIT {
        return Err(format!("it has {size}, and is larger than the limit of {LIMIT}").into());
    }
    bounded(File::open(path)?, size.get() as usize)
}

fn bounded(source: impl Read, expected: usize) -> Result<Vec<u8>, BoxError> {
    let mut contents = Vec::with_capacity(expected);
    source.take(LIMIT.get() + 1).read_to_end(&mut contents)?;
    if contents.len() as u64 > LIMIT.get() {
        return Err(format!("it is larger than the limit of {LIMIT}").into());
    }
    Ok(contents)
}
