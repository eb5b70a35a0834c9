//! The file formats that a profile is saved in, and how to recognise a file of each.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::Profile;
use crate::base::error::{Error, Result};

/// Each format's `signature` comes within this many bytes.
const HEAD_BYTES: u64 = 16 << 10;

pub(super) struct Format {
    extension: &'static str,
    pub noun: &'static str,
    pub export: fn(&Profile) -> String,
    /// How the file starts, with white space left out.
    start: &'static str,
    /// Text that tells the file from another program's file with the same start.
    signature: &'static str,
}

static FORMATS: [Format; 4] = [
    Format {
        extension: "html",
        noun: "page",
        export: Profile::to_html,
        start: "<!doctypehtml>",
        signature: "<title>Overlaneprofile</title>",
    },
    Format {
        extension: "json",
        noun: "trace",
        export: Profile::to_trace,
        start: r#"{"displayTimeUnit":"ns","otherData":{"#,
        signature: r#""dropped_runs":"#,
    },
    Format {
        extension: "svg",
        noun: "picture",
        export: Profile::to_svg,
        start: "<svg",
        signature: "--device-copy:",
    },
    Format {
        extension: "profile",
        noun: "profile",
        export: Profile::to_json,
        start: "{",
        signature: r#""format":"overlane-profile""#,
    },
];

impl Format {
    /// The format that the path's extension names.
    pub fn of(path: &Path) -> Result<&'static Self> {
        // `extension` looks past a trailing separator, which names a directory.
        let names_a_file = !path.to_string_lossy().ends_with(std::path::is_separator);
        let extension = path.extension().filter(|_| names_a_file).unwrap_or_default();
        FORMATS.iter().find(|format| extension.eq_ignore_ascii_case(format.extension)).ok_or_else(|| {
            Error::invalid(format!(
                "a profile cannot be saved as {path:?}; end the name in .html (a page), .json (a \
                 trace for Perfetto), .svg (a picture) or .profile (to load again)"
            ))
        })
    }

    /// True if Overlane saved the file in this format. The contents decide, so no link or other
    /// spelling of a path can get an input file overwritten.
    pub fn matches(&self, path: &Path) -> io::Result<bool> {
        let mut head = Vec::new();
        File::open(path)?.take(HEAD_BYTES).read_to_end(&mut head)?;
        Ok(self.begins(&head))
    }

    /// The format of some contents, if they are one of the exports that cannot be loaded.
    pub fn of_export(contents: &[u8]) -> Option<&'static Self> {
        let head = &contents[..contents.len().min(HEAD_BYTES as usize)];
        FORMATS.iter().find(|format| format.begins(head)).filter(|it| it.extension != "profile")
    }

    fn begins(&self, head: &[u8]) -> bool {
        let head = String::from_iter(encoding_rs::UTF_8.decode(head).0.split_whitespace());
        head.starts_with(self.start) && head.contains(self.signature)
    }
}
