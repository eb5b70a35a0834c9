//! The files that are written. Each may take the place only of an earlier one of its kind.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use overlane::BoxError;

/// What is appended to a file's name for its result. The whole name is kept, so `a.png` and `a.jpg`
/// do not collide.
pub const EDGES_SUFFIX: &str = ".edges.png";
const TABLE: &str = "histograms.csv";
/// The text chunk by which a picture of edges is known again.
const MARK: (&str, &str) = ("Software", "Overlane's images example");

/// The folder of results.
#[derive(Clone)]
pub struct Output(PathBuf);

impl Output {
    /// Makes the folder, and fails if a result would replace an input or a file of another kind.
    pub fn prepare<'a>(
        folder: &Path,
        names: impl Iterator<Item = OsString>,
        inputs: impl Iterator<Item = &'a Path>,
    ) -> Result<Self, BoxError> {
        fs::create_dir_all(folder).map_err(|error| format!("{folder:?}: {error}"))?;
        let output = Self(folder.to_owned());
        let inputs: HashSet<_> = inputs.filter_map(|path| path.canonicalize().ok()).collect();
        for path in names.map(|name| output.edges_path(name)) {
            if path.canonicalize().is_ok_and(|path| inputs.contains(&path)) {
                return Err(format!("{path:?} is an input; choose another --out").into());
            }
            check(&path, is_edges)?;
        }
        check(&folder.join(TABLE), is_table)?;
        Ok(output)
    }

    fn edges_path(&self, mut name: OsString) -> PathBuf {
        name.push(EDGES_SUFFIX);
        self.0.join(name)
    }

    pub fn save_edges(
        &self,
        name: OsString,
        (width, height): (u32, u32),
        levels: &[u8],
    ) -> Result<(), BoxError> {
        let mut bytes = Vec::new();
        let mut encoder = png::Encoder::new(&mut bytes, width, height);
        encoder.set_color(png::ColorType::Grayscale);
        encoder.set_compression(png::Compression::Fast);
        encoder.add_text_chunk(MARK.0.into(), MARK.1.into())?;
        let mut writer = encoder.write_header()?;
        writer.write_image_data(levels)?;
        writer.finish()?;
        replace(&self.edges_path(name), &bytes, is_edges)
    }

    pub fn save_table(&self, rows: &[(OsString, Vec<u32>)]) -> Result<(), BoxError> {
        let mut table = header().into_bytes();
        for (name, histogram) in rows {
            let counts: String = histogram.iter().map(|count| format!(",{count}")).collect();
            write!(table, "\n{}{counts}", cell(&name.to_string_lossy()))?;
        }
        writeln!(table)?;
        replace(&self.0.join(TABLE), &table, is_table)
    }
}

fn header() -> String {
    format!("image{}", String::from_iter((0..256).map(|level| format!(",{level}"))))
}

/// A spreadsheet runs a cell that starts like a formula, quoted or not. With `./` before it, the
/// cell is text and still names the file.
fn cell(name: &str) -> String {
    let is_formula = name.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
        || name.starts_with(char::is_control);
    format!("\"{}{}\"", if is_formula { "./" } else { "" }, name.replace('"', "\"\""))
}

/// True if this program wrote the picture.
pub fn is_edges(path: &Path) -> bool {
    let Ok(file) = File::open(path) else { return false };
    png::Decoder::new(BufReader::new(file)).read_info().is_ok_and(|reader| {
        let texts = &reader.info().uncompressed_latin1_text;
        texts.iter().any(|it| (&*it.keyword, &*it.text) == MARK)
    })
}

fn is_table(path: &Path) -> bool {
    let mut start = header().into_bytes();
    let is_read = File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    is_read && start == header().as_bytes()
}

fn check(path: &Path, is_own: fn(&Path) -> bool) -> Result<(), BoxError> {
    let is_free = match path.metadata() {
        Ok(old) => old.is_file() && (old.len() == 0 || is_own(path)),
        Err(_) => !path.is_symlink(),
    };
    if is_free {
        return Ok(());
    }
    Err(format!("{path:?} is not a result of this program; move it, or choose another --out")
        .into())
}

/// Replaces a file whole or not at all, and keeps a link to it.
fn replace(path: &Path, bytes: &[u8], is_own: fn(&Path) -> bool) -> Result<(), BoxError> {
    check(path, is_own)?;
    let write = || -> io::Result<()> {
        let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let folder = target.parent().unwrap_or(&target);
        // Made as any new file is, rather than for its owner alone.
        let mut draft = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
        draft.write_all(bytes)?;
        draft.persist(&target)?;
        Ok(())
    };
    Ok(write().map_err(|error| format!("{path:?}: {error}"))?)
}
