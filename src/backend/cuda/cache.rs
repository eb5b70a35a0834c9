//! Keeps compiled cubins on disk. A cache that is missing, damaged or read-only only costs time.
//!
//! A file holds the SHA-256 of its name and the rest, a byte that says whether the kernel waits for the one
//! before it, the kernel's symbol, a NUL, and the cubin.

use std::ffi::CStr;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use hmac_sha256::Hash as Sha256;

use super::chaining;
use super::nvrtc::{Compiled, Nvrtc};
use crate::error::Result;
use crate::kernel::Kernel;

/// With `to_chain`, the kernel is made to wait for the one before it where that can be done.
pub(crate) fn compile(
    kernel: &Kernel,
    source: &str,
    capability: (u32, u32),
    to_chain: bool,
) -> Result<Compiled> {
    let nvrtc = Nvrtc::get()?;
    // Headers on disk can change without the kernel changing.
    let reads_files = |option: &String| option.starts_with("-I") || option.contains("-include");
    let folder = folder().filter(|_| !kernel.options().iter().any(reads_files));
    let digest: String = kernel.digest().iter().map(|byte| format!("{byte:02x}")).collect();
    let ((major, minor), (sm, sm_minor)) = (nvrtc.version, capability);
    let to_chain = to_chain && capability >= (9, 0);
    let form = if to_chain { "chained" } else { "plain" };
    let name = format!("{digest}-nvrtc{major}.{minor}-sm{sm}{sm_minor}-{form}");
    if let Some(compiled) = folder.as_ref().and_then(|folder| read(folder, &name)) {
        return Ok(compiled);
    }
    // An error's log must be about the source as it was given.
    let chained =
        to_chain.then(|| nvrtc.compile(kernel, &chaining::with_waits(source), capability));
    let compiled = match chained {
        Some(Ok(compiled)) => compiled,
        _ => nvrtc.compile(kernel, source, capability)?,
    };
    if let Some(Err(error)) = folder.map(|folder| write(&folder, &name, &compiled)) {
        tracing::warn!(%error, "a compiled kernel could not be cached");
    }
    Ok(compiled)
}

/// An empty `OVERLANE_CACHE_DIR` switches the cache off.
fn folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    if env::var_os("OVERLANE_CACHE_DIR").is_some() {
        return variable("OVERLANE_CACHE_DIR");
    }
    let base = variable("XDG_CACHE_HOME").or_else(|| variable("LOCALAPPDATA"));
    Some(base.or_else(|| Some(variable("HOME")?.join(".cache")))?.join("overlane"))
}

fn checksum(name: &str, rest: &[u8]) -> [u8; 32] {
    let mut hash = Sha256::new();
    hash.update(name);
    hash.update(rest);
    hash.finalize()
}

/// An entry is code that will run, so it counts only if no other user can have written it.
#[cfg(unix)]
fn is_private(file: &fs::File) -> bool {
    use std::os::unix::fs::MetadataExt;
    unsafe extern "C" {
        safe fn geteuid() -> u32;
    }
    file.metadata().is_ok_and(|it| it.is_file() && it.uid() == geteuid() && it.mode() & 0o022 == 0)
}

/// The default folder is within the user's profile.
#[cfg(not(unix))]
fn is_private(_: &fs::File) -> bool {
    true
}

fn read(folder: &Path, name: &str) -> Option<Compiled> {
    let (mut file, mut bytes) =
        (fs::File::open(folder.join(name)).ok().filter(is_private)?, Vec::new());
    file.read_to_end(&mut bytes).ok()?;
    let (_, rest) =
        bytes.split_at_checked(32).filter(|(sum, rest)| **sum == checksum(name, rest))?;
    let (&flag, rest) = rest.split_first()?;
    let symbol = CStr::from_bytes_until_nul(rest).ok()?;
    let image = rest[symbol.count_bytes() + 1..].to_vec();
    Some(Compiled { symbol: symbol.to_owned(), image, waits_itself: flag == 1 })
}

/// Renaming a private temporary file means that no process sees half of one.
fn write(folder: &Path, name: &str, compiled: &Compiled) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder)?;
    let rest =
        [&[compiled.waits_itself.into()], compiled.symbol.as_bytes_with_nul(), &compiled.image]
            .concat();
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&checksum(name, &rest))?;
    file.write_all(&rest)?;
    file.persist(folder.join(name))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_reads_back_whole_or_not_at_all() {
        let root = tempfile::tempdir().unwrap();
        let (folder, compiled) = (
            root.path().join("a/b"),
            Compiled { symbol: c"_Z1f".into(), image: vec![0, 1, 2, 0], waits_itself: true },
        );
        write(&folder, "k", &compiled).unwrap();
        assert_eq!(read(&folder, "k"), Some(compiled));
        let bytes = fs::read(folder.join("k")).unwrap();
        for len in 0..bytes.len() {
            fs::write(folder.join("k"), &bytes[..len]).unwrap();
            assert_eq!(read(&folder, "k"), None, "cut at {len}");
        }
    }

    #[test]
    #[cfg(unix)]
    fn entries_are_private_and_only_such_are_read() {
        use std::os::unix::fs::PermissionsExt;
        let root = tempfile::tempdir().unwrap();
        let (folder, mode) = (root.path().join("cache"), |path: &Path| {
            path.metadata().unwrap().permissions().mode() & 0o777
        });
        let compiled = Compiled { symbol: c"k".into(), image: vec![1], waits_itself: false };
        ["k", "shared", "theirs"]
            .into_iter()
            .for_each(|name| write(&folder, name, &compiled).unwrap());
        assert_eq!((mode(&folder), mode(&folder.join("k"))), (0o700, 0o600));
        fs::rename(folder.join("k"), folder.join("renamed")).unwrap();
        fs::set_permissions(folder.join("shared"), fs::Permissions::from_mode(0o666)).unwrap();
        assert_eq!((read(&folder, "renamed"), read(&folder, "shared")), (None, None));
        // Only root can give a file away.
        let is_given_away =
            std::os::unix::fs::chown(folder.join("theirs"), Some(12_345), None).is_ok();
        assert_eq!(read(&folder, "theirs").is_none(), is_given_away);
    }
}
