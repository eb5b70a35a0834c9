//! Reads a WAV file, or a file of bare samples, as one channel of `f32` from −1 to 1.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use clap::ValueEnum;
use hound::{SampleFormat, WavReader};
use overlane::BoxError;

/// Little-endian samples of one channel.
#[derive(Clone, Copy, ValueEnum)]
pub enum Raw {
    U8,
    I16,
    F32,
}

type Samples = Box<dyn Iterator<Item = Result<f32, String>> + Send>;

pub struct Source {
    /// For each channel.
    pub len: u64,
    /// Samples a second, if the file says.
    pub rate: Option<u32>,
    channels: u16,
    /// Of all channels in turn.
    samples: Samples,
    position: u64,
}

fn damaged(error: impl std::fmt::Display) -> String {
    format!("it is cut short or damaged: {error}")
}

fn bare<const BYTES: usize>(
    mut file: BufReader<File>,
    value: fn([u8; BYTES]) -> f32,
) -> Result<(u64, Samples), BoxError> {
    let (bytes, mut sample) = (file.get_ref().metadata()?.len(), [0; BYTES]);
    if bytes % BYTES as u64 != 0 {
        return Err(format!("its {bytes} bytes are not whole samples of {BYTES}").into());
    }
    let next = move || Some(file.read_exact(&mut sample).map(|()| value(sample)).map_err(damaged));
    Ok((bytes / BYTES as u64, Box::new(std::iter::from_fn(next))))
}

impl Source {
    pub fn open(path: &Path, raw: Option<Raw>) -> Result<Self, BoxError> {
        let mut file = BufReader::new(File::open(path)?);
        if !file.get_ref().metadata()?.is_file() {
            return Err("it is no regular file, so its length is not known".into());
        }
        let ((len, samples), rate, channels) = match (raw, file.fill_buf()?.starts_with(b"RIFF")) {
            (Some(_), true) => return Err("it is a WAV file, so leave out --raw".into()),
            (None, false) => {
                return Err(
                    "it is no WAV file; convert it to one, or name its samples with --raw".into()
                );
            }
            (Some(Raw::U8), _) => (bare(file, |[byte]| f32::from(byte) / 128.0 - 1.0)?, None, 1),
            (Some(Raw::I16), _) => {
                (bare(file, |bytes| f32::from(i16::from_le_bytes(bytes)) / 32768.0)?, None, 1)
            }
            (Some(Raw::F32), _) => (bare(file, f32::from_le_bytes)?, None, 1),
            (None, true) => {
                let reader = WavReader::new(file)
                    .map_err(|error| format!("it is no WAV file of integers or of f32: {error}"))?;
                let (spec, len) = (reader.spec(), reader.duration().into());
                let scale = 0.5f32.powi(i32::from(spec.bits_per_sample) - 1);
                let samples: Samples = match spec.sample_format {
                    SampleFormat::Float => {
                        Box::new(reader.into_samples().map(|it| it.map_err(damaged)))
                    }
                    SampleFormat::Int => Box::new(
                        reader
                            .into_samples::<i32>()
                            .map(move |it| Ok(it.map_err(damaged)? as f32 * scale)),
                    ),
                };
                ((len, samples), Some(spec.sample_rate), spec.channels)
            }
        };
        Ok(Self { len, rate, channels, samples, position: 0 })
    }

    /// Fills `block` with the means of the channels, and with zeros past the end.
    pub fn read(&mut self, block: &mut [f32]) -> Result<(), String> {
        let (present, rest) =
            block.split_at_mut((self.len - self.position).min(block.len() as u64) as usize);
        for sample in present {
            *sample = self.samples.by_ref().take(self.channels.into()).sum::<Result<f32, _>>()?
                / f32::from(self.channels);
            if sample.abs().partial_cmp(&1e9).is_none_or(|it| it.is_gt()) {
                return Err(format!(
                    "sample {} is {sample:e}, which is no sound; is the format right?",
                    self.position
                ));
            }
            self.position += 1;
        }
        rest.fill(0.0);
        Ok(())
    }
}
