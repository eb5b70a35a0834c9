//! Keeps compiled cubins on disk. A cache that is missing, damaged or read-only only costs time.
//!
//! A file holds the SHA-256 of its name and the rest, the module's outline as a line of JSON, and the
//! cubin or PTX.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use hmac_sha256::Hash as Sha256;

use super::compilers;
use super::headers::Headers;
use super::nvrtc::{Compiled, Job, Nvrtc};
use super::pdl;
use crate::base::error::Result;

/// Past either bound, the entries that have gone unused for longest are removed.
const MAX_BYTES: u64 = 512 << 20;
const MAX_ENTRIES: usize = 4096;
/// Raised whenever the same kernel would now compile to other code.
const REVISION: u8 = 5;

/// With `wants_pdl`, the source gets `griddepcontrol.wait` where that can be done: see [`pdl`].
pub(crate) fn compile(
    job: Job<'_>,
    headers: &Headers,
    capability: (u32, u32),
    wants_pdl: bool,
) -> Result<Compiled> {
    let (nvrtc, target) = compilers::for_card(capability)?;
    let folder = folder().filter(|_| *headers != Headers::Unknown);
    let (major, minor) = nvrtc.version;
    let wants_pdl = wants_pdl && capability >= (9, 0);
    let form = if wants_pdl { "chained" } else { "plain" };
    let name = format!("{}-nvrtc{major}.{minor}-{target}-{form}", key(job, headers, nvrtc));
    if let Some(compiled) = folder.as_ref().and_then(|folder| read(folder, &name)) {
        return Ok(compiled);
    }
    // An error's log must be about the source as it was given.
    let with_waits = |except: &[String]| {
        nvrtc.compile(Job { text: &pdl::with_waits(job.text, except), ..job }, target).ok()
    };
    let chained = wants_pdl.then(|| with_waits(&[])).flatten().and_then(|first| {
        let with_own = pdl::waiting_twice(&first.1);
        if with_own.is_empty() { Some(first) } else { with_waits(&with_own) }
    });
    let compiled = match chained {
        Some((compiled, ptx)) if !pdl::has_stray_wait(&ptx) => compiled,
        _ => nvrtc.compile(job, target)?.0,
    };
    // A header may have been edited meanwhile.
    if let Some(folder) = folder.filter(|_| headers.is_unchanged(Headers::of(job.source))) {
        let kept =
            write(&folder, &name, &compiled).and_then(|()| prune(&folder, MAX_BYTES, MAX_ENTRIES));
        _ = kept
            .inspect_err(|error| tracing::warn!(%error, "a compiled kernel could not be cached"));
    }
    Ok(compiled)
}

fn key(Job { source, text, instances, .. }: Job<'_>, headers: &Headers, nvrtc: &Nvrtc) -> String {
    let toolkit =
        nvrtc.includes.iter().map(|it| (it, it.metadata().and_then(|it| it.modified()).ok()));
    let given = (text, &source.options, &source.headers, &source.instances, instances);
    let all = format!("{:?}", (REVISION, given, headers, Vec::from_iter(toolkit)));
    let hash = Sha256::hash(all.as_bytes());
    hash.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The folder may be one that the user keeps other files in.
fn is_entry(name: &str) -> bool {
    name.split_once("-nvrtc").is_some_and(|(key, rest)| {
        (key.len() == 64 && key.bytes().all(|it| it.is_ascii_hexdigit()))
            && (rest.ends_with("-chained") || rest.ends_with("-plain"))
    })
}

fn prune(folder: &Path, max_bytes: u64, max_entries: usize) -> io::Result<()> {
    let ours =
        folder.read_dir()?.flatten().filter(|it| it.file_name().to_str().is_some_and(is_entry));
    let mut entries = Vec::from_iter(ours.filter_map(|entry| {
        let metadata = entry.metadata().ok()?;
        Some((metadata.modified().ok()?, metadata.len(), entry.path()))
    }));
    entries.sort_unstable();
    let mut bytes = 0;
    for (newer, (_, len, path)) in entries.into_iter().rev().enumerate() {
        bytes += len;
        if bytes > max_bytes || newer >= max_entries {
            // Another process may have removed it already.
            _ = fs::remove_file(path);
        }
    }
    Ok(())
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
    let (line, image) = rest.split_at(rest.iter().position(|&byte| byte == b'\n')? + 1);
    // `prune` takes this for the time of the last use.
    _ = file.set_modified(std::time::SystemTime::now());
    Some(Compiled { image: image.to_vec(), outline: serde_json::from_slice(line).ok()? })
}

/// Renaming a private temporary file means that no process sees half an entry.
fn write(folder: &Path, name: &str, compiled: &Compiled) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder)?;
    let rest = [&serde_json::to_vec(&compiled.outline)?, &b"\n"[..], &compiled.image].concat();
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&checksum(name, &rest))?;
    file.write_all(&rest)?;
    file.persist(folder.join(name))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::outline::Outline;
    use super::*;

    #[test]
    fn an_entry_reads_back_whole_or_not_at_all() {
        let root = tempfile::tempdir().unwrap();
        let (folder, outline) =
            (root.path().join("a/b"), Outline::of(".entry f(\n.param .f32 a) {}"));
        let compiled = Compiled { image: vec![0, 10, 2, 0], outline };
        write(&folder, "k", &compiled).unwrap();
        assert_eq!(read(&folder, "k"), Some(compiled));
        let bytes = fs::read(folder.join("k")).unwrap();
        for len in 0..bytes.len() {
            fs::write(folder.join("k"), &bytes[..len]).unwrap();
            assert_eq!(read(&folder, "k"), None, "cut at {len}");
        }
    }

    #[test]
    fn pruning_keeps_what_was_used_last_and_every_other_file() {
        let folder = tempfile::tempdir().unwrap();
        let name = |nth: u64| format!("{nth:064x}-nvrtc13.0-sm90-plain");
        let compiled = Compiled { image: vec![1; 25], outline: Outline::default() };
        for nth in 0..5 {
            write(folder.path(), &name(nth), &compiled).unwrap();
            let long_ago = std::time::UNIX_EPOCH + std::time::Duration::from_secs(nth);
            fs::File::open(folder.path().join(name(nth))).unwrap().set_modified(long_ago).unwrap();
        }
        fs::write(folder.path().join("notes"), [0; 1000]).unwrap();
        read(folder.path(), &name(0)).unwrap();
        let left = || Vec::from_iter((0..5).filter(|&nth| folder.path().join(name(nth)).exists()));
        prune(folder.path(), 1000, 4).unwrap();
        assert_eq!(left(), [0, 2, 3, 4]);
        prune(folder.path(), 250, 4).unwrap();
        assert_eq!(left(), [0, 4]);
        assert!(folder.path().join("notes").exists());
    }

    #[test]
    #[cfg(unix)]
    fn entries_are_private_and_only_such_are_read() {
        use std::os::unix::fs::PermissionsExt;
        let root = tempfile::tempdir().unwrap();
        let (folder, mode) = (root.path().join("cache"), |path: &Path| {
            path.metadata().unwrap().permissions().mode() & 0o777
        });
        let compiled = Compiled { image: vec![1], outline: Outline::default() };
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
