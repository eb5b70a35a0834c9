//! Turns a PNG or JPEG file into upright RGB pixels, or says what is wrong with it.

use std::path::Path;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Rgb, RgbImage, RgbaImage};
use overlane::BoxError;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::pipeline::luma;

/// The grounds that a clear picture may be laid on, in order of preference.
const GROUNDS: [u8; 3] = [255, 0, 128];
/// A pixel that is closer than this to the ground's level hardly shows on it.
const MIN_CONTRAST: u8 = 48;

/// Decodes only the header.
pub fn dimensions(path: &Path) -> Result<(u32, u32), BoxError> {
    if is_jpeg(path)? {
        Ok(open_jpeg(path)?.1)
    } else {
        Ok(ImageReader::open(path)?.with_guessed_format()?.into_dimensions()?)
    }
}

pub fn read(path: &Path) -> Result<RgbImage, BoxError> {
    let (mut image, orientation) = if is_jpeg(path)? { jpeg(path)? } else { png(path)? };
    image.apply_orientation(orientation);
    Ok(if image.color().has_alpha() { flatten(&image.into_rgba8()) } else { image.into_rgb8() })
}

/// The contents decide, as files are often misnamed.
fn is_jpeg(path: &Path) -> Result<bool, BoxError> {
    // Opening a pipe would wait for a writer.
    if !path.metadata()?.is_file() {
        return Err("it is not a plain file".into());
    }
    Ok(ImageReader::open(path)?.with_guessed_format()?.format() == Some(ImageFormat::Jpeg))
}

fn png(path: &Path) -> Result<(DynamicImage, Orientation), BoxError> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    let orientation = decoder.orientation()?;
    Ok((DynamicImage::from_decoder(decoder)?, orientation))
}

type Jpeg = JpegDecoder<ZCursor<Vec<u8>>>;

/// Cameras leave harmless padding between headers, so only the pixels are decoded strictly.
fn open_jpeg(path: &Path) -> Result<(Jpeg, (u32, u32)), BoxError> {
    let options = DecoderOptions::default()
        .set_max_width(usize::MAX)
        .set_max_height(usize::MAX)
        .jpeg_set_out_colorspace(ColorSpace::RGB)
        .set_strict_mode(false);
    let mut decoder = Jpeg::new_with_options(ZCursor::new(std::fs::read(path)?), options);
    decoder.decode_headers().map_err(damaged)?;
    decoder.set_options(options.set_strict_mode(true));
    let (width, height) = decoder.dimensions().ok_or("it gives no size")?;
    Ok((decoder, (width.try_into()?, height.try_into()?)))
}

/// `image` is not used for this, as it fills in whatever a JPEG lacks and reports success.
fn jpeg(path: &Path) -> Result<(DynamicImage, Orientation), BoxError> {
    let (mut decoder, (width, height)) = open_jpeg(path)?;
    let pixels = decoder.decode().map_err(damaged)?;
    let image = RgbImage::from_raw(width, height, pixels).ok_or("it has too few pixels")?;
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    Ok((image.into(), orientation.unwrap_or(Orientation::NoTransforms)))
}

fn damaged(error: zune_jpeg::errors::DecodeErrors) -> String {
    format!("it is cut short, damaged or no ordinary JPEG: {}", error.to_string().trim())
}

/// Lays the picture on the ground that hides least of it: a white one would lose a white drawing.
fn flatten(image: &RgbaImage) -> RgbImage {
    let hidden_by = |ground: &u8| -> u64 {
        let pixels = image.as_chunks().0.iter();
        pixels
            .filter(|&&[red, green, blue, _]| {
                luma([red, green, blue]).abs_diff(*ground) < MIN_CONTRAST
            })
            .map(|&[.., alpha]| u64::from(alpha))
            .sum()
    };
    let ground = u32::from(GROUNDS.into_iter().min_by_key(hidden_by).unwrap_or(GROUNDS[0]));
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        Rgb([red, green, blue].map(|it| ((it * alpha + ground * (255 - alpha) + 127) / 255) as u8))
    })
}
