//! Where images come from: a folder, or a generator.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use image::{Rgb, RgbImage};
use overlane::BoxError;

use crate::decode;
use crate::output::{EDGES_SUFFIX, is_edges};
use crate::pipeline::MOST_PIXELS;

#[derive(Clone)]
pub enum Source {
    File(PathBuf),
    Made { index: u32, width: u32, height: u32 },
}

/// The PNG and JPEG files of a folder, by name. Reports each other entry, and why it is not taken.
pub fn in_folder(
    folder: &Path,
    mut pass_over: impl FnMut(&OsStr, &str),
) -> std::io::Result<Vec<Source>> {
    let mut names = std::fs::read_dir(folder)?
        .map(|entry| Ok(entry?.file_name()))
        .collect::<std::io::Result<Vec<_>>>()?;
    names.sort();
    let mut sources = Vec::new();
    for name in names {
        let path = folder.join(&name);
        match why_not(&path) {
            Some(reason) => pass_over(&name, reason),
            None => sources.push(Source::File(path)),
        }
    }
    Ok(sources)
}

fn why_not(path: &Path) -> Option<&'static str> {
    let name = path.to_string_lossy().to_lowercase();
    if path.is_dir() {
        Some("it is a folder, and those are not searched")
    } else if ![".png", ".jpg", ".jpeg"].iter().any(|end| name.ends_with(end)) {
        Some("its name does not end in .png, .jpg or .jpeg")
    } else if name.ends_with(EDGES_SUFFIX) && path.is_file() && is_edges(path) {
        Some("it is a result of this program")
    } else {
        None
    }
}

pub fn made() -> Vec<Source> {
    let sizes = [(640, 480), (1280, 720), (333, 777), (1920, 1080)].into_iter().cycle();
    (0..24)
        .zip(sizes)
        .map(|(index, (width, height))| Source::Made { index, width, height })
        .collect()
}

impl Source {
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::File(path) => Some(path),
            Self::Made { .. } => None,
        }
    }

    pub fn name(&self) -> OsString {
        match self {
            Self::File(path) => path.file_name().unwrap_or_default().to_owned(),
            Self::Made { index, .. } => format!("made-{index:02}").into(),
        }
    }

    /// Decodes only a file's header.
    pub fn pixels(&self) -> Result<usize, BoxError> {
        let (width, height) = match self {
            Self::File(path) => decode::dimensions(path)?,
            Self::Made { width, height, .. } => (*width, *height),
        };
        match u64::from(width) * u64::from(height) {
            pixels if pixels <= MOST_PIXELS as u64 => Ok(pixels as usize),
            _ => Err(format!("{width} x {height} is more than {MOST_PIXELS} pixels").into()),
        }
    }

    /// The image, turned upright if its camera says how.
    pub fn read(&self) -> Result<RgbImage, BoxError> {
        match self {
            Self::File(path) => decode::read(path),
            &Self::Made { index, width, height } => Ok(RgbImage::from_fn(width, height, |x, y| {
                let ring = (x.abs_diff(width / 2).pow(2) + y.abs_diff(height / 2).pow(2)).isqrt()
                    / (20 + 3 * index);
                let square = (x / 96 + y / 96) % 2;
                Rgb([(x * 255 / width) as u8, (ring % 2 * 200) as u8, (square * 255) as u8])
            })),
        }
    }
}
