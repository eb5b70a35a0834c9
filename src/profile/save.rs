//! Saves and loads profiles, in the format that a path's extension names.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::NamedTempFile;

use super::Profile;
use super::format::Format;
use super::json::file_error;
use crate::base::error::{Error, ErrorKind, Result};

impl Profile {
    /// Writes the format that the extension names. A profile saved there earlier in the same format
    /// is replaced atomically.
    ///
    /// | extension | format |
    /// |---|---|
    /// | `.html` | the page, [`to_html`](Self::to_html) |
    /// | `.json` | the trace, [`to_trace`](Self::to_trace) |
    /// | `.svg` | the picture, [`to_svg`](Self::to_svg) |
    /// | `.profile` | what [`load`](Self::load) reads, [`to_json`](Self::to_json) |
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`] for any other extension. [`ErrorKind::Io`] if the file cannot be
    /// written, or the path holds any other file that is not empty.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let format = Format::of(path)?;
        let write = || {
            let (mut temp, target) = temp_file_for(path, format)?;
            temp.write_all((format.export)(self).as_bytes())?;
            temp.as_file().sync_all()?;
            temp.persist(target).map(drop).map_err(|refusal| refusal.error)
        };
        write().map_err(io_error("write", path))
    }

    /// Checks that [`save`](Self::save) could write to `path`, and leaves nothing behind. Call it
    /// before long work.
    ///
    /// # Errors
    ///
    /// As for [`save`](Self::save).
    ///
    /// # Examples
    ///
    /// ```
    /// assert!(overlane::Profile::check_path("timeline.png").is_err());
    /// ```
    pub fn check_path(path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        temp_file_for(path, Format::of(path)?).map(drop).map_err(io_error("write", path))
    }

    /// Reads a file that was saved as `.profile`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Io`] if the file cannot be read, and [`ErrorKind::File`] if it is not a valid
    /// profile.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = fs::read(path).map_err(io_error("read", path))?;
        let text = str::from_utf8(&bytes).map_err(|error| {
            file_error(format_args!("byte {}", error.valid_up_to()), "it is not UTF-8")
        });
        text.and_then(Self::from_json).map_err(|error| match error.kind() {
            ErrorKind::File { place, problem } => {
                file_error(format_args!("{path:?}, {place}"), problem)
            }
            _ => error,
        })
    }
}

/// Creates an empty temporary file that can be renamed over `path`. Also returns `path` with links
/// resolved.
fn temp_file_for(path: &Path, format: &Format) -> io::Result<(NamedTempFile, PathBuf)> {
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let old = match fs::metadata(&target) {
        Ok(old) if !old.is_file() => return Err(io::Error::other("it is not a plain file")),
        Ok(old) if old.permissions().readonly() => {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok(old) if old.len() > 0 && !format.matches(&target)? => {
            let problem = format!(
                "a file is there that is not a {} saved by Overlane; move it, or choose another name",
                format.noun
            );
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, problem));
        }
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        Err(_) if target.is_symlink() => return Err(io::Error::other("it is a link to nothing")),
        old => old.ok(),
    };
    // Use the default permissions of a new file, not a temporary file's owner-only ones.
    let folder = target.parent().unwrap_or(&target);
    let temp = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
    if let Some(old) = old {
        temp.as_file().set_permissions(old.permissions())?;
    }
    Ok((temp, target))
}

fn io_error(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| ErrorKind::Io { action, path: path.to_owned(), error: Arc::new(error) }.into()
}
