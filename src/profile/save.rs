//! Profiles to and from files, in the form that a path's extension asks for.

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
    /// Writes the form that the extension names. A profile that was saved there in the same form is
    /// replaced, whole or not at all. Any other file that is not empty is refused.
    ///
    /// | extension | form |
    /// |---|---|
    /// | `.html` | the page, [`to_html`](Self::to_html) |
    /// | `.json` | the trace, [`to_trace`](Self::to_trace) |
    /// | `.svg` | the picture, [`to_svg`](Self::to_svg) |
    /// | `.profile` | what [`load`](Self::load) reads, [`to_json`](Self::to_json) |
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

    /// Fails as [`save`](Self::save) would for an unknown extension, a file of another kind or a
    /// place that cannot be written, and leaves nothing behind. Call it before long work.
    ///
    /// ```
    /// assert!(overlane::Profile::check_path("timeline.png").is_err());
    /// ```
    pub fn check_path(path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        temp_file_for(path, Format::of(path)?).map(drop).map_err(io_error("write", path))
    }

    /// Reads a file that was saved as `.profile`.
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

/// An empty file that can take the place of `path`, and that place with links followed.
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
    // Made as any new file is, rather than for its owner alone.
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
