//! The id in a file that all ranks see, for launchers that name no address to meet at.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

/// How an id file starts, which tells one that a killed job left from a file of the user's.
const ID_HEADER: &[u8] = b"Overlane communicator id\n";

/// The id's bytes, if this is an id file.
fn id_in(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(4096).read_to_end(&mut bytes).ok()?;
    bytes.strip_prefix(ID_HEADER).map(<[u8]>::to_vec)
}

/// Writes by renaming, so that nobody reads half of it.
pub fn write(path: &Path, id: &[u8]) -> io::Result<()> {
    if let Ok(old) = path.symlink_metadata()
        && !(old.is_file() && (old.len() == 0 || id_in(path).is_some()))
    {
        return Err(io::Error::other("what is there is no id file; choose another --id-file"));
    }
    let path = std::path::absolute(path)?;
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    draft.write_all(&[ID_HEADER, id].concat())?;
    draft.persist(&path)?;
    Ok(())
}

/// A file that is older than `max_age` is left from a job that was killed.
pub fn read(path: &Path, max_age: Duration) -> Option<Vec<u8>> {
    let written = path.metadata().and_then(|it| it.modified()).ok()?;
    id_in(path).filter(|_| written.elapsed().unwrap_or_default() < max_age)
}
