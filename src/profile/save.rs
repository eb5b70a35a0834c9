//! Profiles to and from files, in the form that a path's extension asks for.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::NamedTempFile;

use super::Profile;
use super::json::wrong;
use crate::error::{Error, ErrorKind, Result};

impl Profile {
    /// Writes the form that the extension names. A file that is there is replaced whole or not at
    /// all.
    ///
    /// | extension | form |
    /// |---|---|
    /// | `.html` | the page, [`to_html`](Self::to_html) |
    /// | `.json` | the trace, [`to_trace`](Self::to_trace) |
    /// | `.svg` | the picture, [`to_svg`](Self::to_svg) |
    /// | `.profile` | what [`load`](Self::load) reads, [`to_json`](Self::to_json) |
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let export = form(path)?;
        let write = || {
            let (mut draft, target) = draft(path)?;
            draft.write_all(export(self).as_bytes())?;
            draft.as_file().sync_all()?;
            draft.persist(target).map(drop).map_err(|refusal| refusal.error)
        };
        write().map_err(refused("write", path))
    }

    /// Fails as [`save`](Self::save) would for an unknown extension or a place that cannot be
    /// written, and leaves nothing behind. Call it before long work.
    ///
    /// ```
    /// assert!(overlane::Profile::check_path("timeline.png").is_err());
    /// ```
    pub fn check_path(path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        form(path)?;
        draft(path).map(drop).map_err(refused("write", path))
    }

    /// Reads a file that was saved as `.profile`.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = fs::read(path).map_err(refused("read", path))?;
        let text = str::from_utf8(&bytes).map_err(|error| {
            wrong(format_args!("byte {}", error.valid_up_to()), "it is not UTF-8")
        });
        text.and_then(Self::from_json).map_err(|error| match error.kind() {
            ErrorKind::File { place, problem } => wrong(format_args!("{path:?}, {place}"), problem),
            _ => error,
        })
    }
}

fn form(path: &Path) -> Result<fn(&Profile) -> String> {
    // `extension` looks past a trailing separator, which names a directory.
    let names_a_file = !path.to_string_lossy().ends_with(std::path::is_separator);
    let extension = path.extension().filter(|_| names_a_file).unwrap_or_default();
    match extension.to_ascii_lowercase().to_str() {
        Some("html") => Ok(Profile::to_html),
        Some("json") => Ok(Profile::to_trace),
        Some("svg") => Ok(Profile::to_svg),
        Some("profile") => Ok(Profile::to_json),
        _ => Err(Error::invalid(format!(
            "a profile cannot be saved as {path:?}; end the name in .html (a page), .json (a trace \
             for Perfetto), .svg (a picture) or .profile (to load again)"
        ))),
    }
}

/// An empty file that can take the place of `path`, and that place with links followed.
fn draft(path: &Path) -> io::Result<(NamedTempFile, PathBuf)> {
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let old = match fs::metadata(&target) {
        Ok(old) if !old.is_file() => return Err(io::Error::other("it is not a plain file")),
        Ok(old) if old.permissions().readonly() => {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        old => old.ok(),
    };
    // Made as any new file is, rather than for its owner alone.
    let folder = target.parent().unwrap_or(&target);
    let draft = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
    if let Some(old) = old {
        draft.as_file().set_permissions(old.permissions())?;
    }
    Ok((draft, target))
}

fn refused(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| ErrorKind::Io { action, path: path.to_owned(), error: Arc::new(error) }.into()
}
