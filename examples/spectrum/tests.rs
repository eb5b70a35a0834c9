use std::io::sink;
use std::path::Path;

use hound::{SampleFormat, WavSpec, WavWriter};
use overlane::Device;

use super::*;

/// 1,000 Hz for a second, and then 3,000 Hz at half the amplitude for a little longer.
fn tones() -> impl Iterator<Item = f32> {
    let wave = |hertz: f64, at: u32| (TAU * hertz * f64::from(at) / 8000.0).sin() as f32;
    (0..16_050)
        .map(move |at| if at < 8000 { 0.8 * wave(1000.0, at) } else { 0.4 * wave(3000.0, at) })
}

fn write_wav(path: &Path, channels: u16, bits_per_sample: u16, sample_format: SampleFormat) {
    let mut writer = WavWriter::create(
        path,
        WavSpec { channels, sample_rate: 8000, bits_per_sample, sample_format },
    )
    .unwrap();
    for sample in tones().flat_map(|sample| vec![sample; channels.into()]) {
        match sample_format {
            SampleFormat::Float => writer.write_sample(sample).unwrap(),
            SampleFormat::Int => writer
                .write_sample((sample * 2f32.powi(i32::from(bits_per_sample) - 1)) as i32)
                .unwrap(),
        }
    }
}

/// What it prints, and the brightest row of each column.
async fn run(device: Device, file: &Path, flags: &[&str]) -> Result<(String, Vec<u32>), String> {
    let (out, mut printed) = (file.with_extension("png"), Vec::new());
    let arguments = [
        "spectrum",
        file.to_str().unwrap(),
        "--out",
        out.to_str().unwrap(),
        "--size",
        "200",
        "--width",
        "9",
    ];
    let (gpu, options) =
        (Executor::open(device).unwrap(), Options::parse_from(arguments.iter().chain(flags)));
    assert!(
        analyse(&gpu, &options, &mut Console::new(&mut printed, sink()))
            .await
            .map_err(|error| error.to_string())?
    );
    let image = image::open(out).unwrap().into_luma8();
    let brightest = |x| (0..image.height()).max_by_key(|&y| image[(x, y)].0).unwrap();
    Ok((String::from_utf8(printed).unwrap(), (0..image.width()).map(brightest).collect()))
}

async fn tones_show_in_every_format(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    let (file, rows) = (folder.path().join("tones"), [75, 75, 75, 75, 75, 25, 25, 25, 25]);
    for (channels, bits, format) in [
        (1, 8, SampleFormat::Int),
        (2, 16, SampleFormat::Int),
        (6, 24, SampleFormat::Int),
        (1, 32, SampleFormat::Float),
    ] {
        write_wav(&file, channels, bits, format);
        let (printed, brightest) = run(device, &file, &[]).await.unwrap();
        assert!(printed.contains("1000.0 Hz") && brightest == rows, "{printed} {brightest:?}");
    }
    std::fs::write(
        &file,
        Vec::from_iter(tones().flat_map(|it| ((it * 32768.0) as i16).to_le_bytes())),
    )
    .unwrap();
    let (printed, brightest) = run(device, &file, &["--raw", "i16"]).await.unwrap();
    assert!(printed.contains("0.12500 cycles") && brightest == rows, "{printed} {brightest:?}");
}

#[tokio::test]
async fn on_the_cpu() {
    tones_show_in_every_format(Device::Cpu).await;
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn on_a_gpu() {
    tones_show_in_every_format(Device::AnyCuda).await;
}

#[tokio::test]
async fn a_bad_file_is_refused_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("sound");
    write_wav(&file, 1, 16, SampleFormat::Int);
    let wav = std::fs::read(&file).unwrap();
    let cases: [(&[u8], &[&str], &str); 6] = [
        (&wav[..5001], &[], "cut short"),
        (&wav, &["--raw", "u8"], "leave out --raw"),
        (b"ID3 and so on", &[], "no WAV file"),
        (b"", &["--raw", "f32"], "no samples"),
        (b"12345", &["--raw", "i16"], "not whole samples"),
        (&[255; 8], &["--raw", "f32"], "sample 0 is NaN"),
    ];
    for (bytes, flags, cause) in cases {
        std::fs::write(&file, bytes).unwrap();
        let error = run(Device::Cpu, &file, flags).await.unwrap_err();
        assert!(error.contains(cause) && error.contains("sound"), "{error}");
    }
}
