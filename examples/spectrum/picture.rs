//! Draws a spectrogram: time from left to right, frequency from the bottom up, and power as colour.

use image::{Rgb, RgbImage};

/// How far below the strongest bin the colours reach, in decibels.
const RANGE: f64 = 80.0;
const COLOURS: [[f64; 3]; 5] = [
    [0.0, 0.0, 10.0],
    [70.0, 20.0, 110.0],
    [190.0, 50.0, 80.0],
    [250.0, 150.0, 20.0],
    [255.0, 255.0, 200.0],
];

/// `columns` has the mean power of each bin, for each stretch of time.
pub fn draw(columns: &[Vec<f64>]) -> RgbImage {
    let strongest = columns.iter().flatten().fold(f64::MIN_POSITIVE, |most, &it| most.max(it));
    let bins = columns[0].len();
    RgbImage::from_fn(columns.len() as u32, bins as u32, |x, y| {
        let decibels = 10.0 * (columns[x as usize][bins - 1 - y as usize] / strongest).log10();
        let place = (1.0 + decibels / RANGE).clamp(0.0, 1.0) * (COLOURS.len() - 1) as f64;
        let [below, above] = [place.floor(), place.ceil()].map(|it| COLOURS[it as usize]);
        Rgb([0, 1, 2].map(|it| (below[it] + (above[it] - below[it]) * place.fract()) as u8))
    })
}
