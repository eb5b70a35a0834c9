//! Where images come from: a folder, or a generator.

use std::ffi::OsString;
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

/// The PNG and JPEG files of a folder, by name, without this program's own results.
pub fn in_folder(folder: &Path) -> std::io::Result<Vec<Source>> {
    let mut paths = std::fs::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(|path| {
        let name = path.to_string_lossy().to_lowercase();
        [".png", ".jpg", ".jpeg"].iter().any(|end| name.ends_with(end))
            && !(name.ends_with(EDGES_SUFFIX) && path.is_file() && is_edges(path))
            && !path.is_dir()
    });
    paths.sort();
    Ok(paths.into_iter().map(Source::File).collect())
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
