//! The example from its arguments to its residual.

use std::io::sink;

use overlane::Device;
use overlane::half::f16;

use super::*;
use crate::gzip::gzip;

async fn run_with(device: Device, arguments: &str, file: Option<&[u8]>) -> Result<f64, String> {
    let mut options =
        Options::parse_from(["cholesky"].into_iter().chain(arguments.split_whitespace()));
    let kept = tempfile::NamedTempFile::new().unwrap();
    options.file =
        file.map(|bytes| std::fs::write(&kept, bytes).map(|()| kept.path().to_owned()).unwrap());
    let console = &mut Console::new(sink(), sink());
    run(&Executor::open(device).unwrap(), &options, console)
        .await
        .map_err(|error| error.to_string())
}

async fn factors_in_core_and_out(device: Device) {
    for arguments in ["--rows 1", "--rows 333 --tile 50", "--rows 900 --tile 128 --budget 5MiB"] {
        assert!(run_with(device, arguments, None).await.unwrap() < 1e-14, "{arguments}");
    }
    if device == Device::Cpu {
        assert!(run_with(device, "--rows 900 --tile 128 --devices 3", None).await.unwrap() < 1e-14);
    }
    let indefinite =
        b"%%MatrixMarket matrix coordinate real symmetric\n4 4 4\n1 1 1\n2 2 1\n3 3 1\n4 4 -1\n";
    assert!(
        run_with(device, "--tile 2", Some(indefinite))
            .await
            .unwrap_err()
            .ends_with("not positive definite, at row 4")
    );
}

#[tokio::test]
async fn on_the_cpu() {
    factors_in_core_and_out(Device::Cpu).await;
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn on_a_gpu() {
    factors_in_core_and_out(Device::AnyCuda).await;
}

#[tokio::test]
async fn lost_output_still_leaves_the_profile() {
    lost_output::ends_well(async |console| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run.profile");
        let mut options = Options::parse_from(["cholesky", "--rows", "8"]);
        options.profile = Some(path.clone());
        let gpu = Executor::open(Device::Cpu).unwrap();
        run(&gpu, &options, console).await.unwrap();
        assert_eq!(Profile::load(path).unwrap().runs().len(), 1);
    })
    .await;
}

#[test]
fn a_wrong_factor_has_a_large_residual() {
    let (matrix, tiling) = (Symmetric::made(1), Tiling { n: 1, size: 1 });
    assert_eq!([1.0, 2.0].map(|factor| residual(&matrix, tiling, &[factor]).round()), [0.0, 3.0]);
}

fn numpy(kind: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!(
        "{:117}\n",
        format!("{{'descr': '{kind}', 'fortran_order': False, 'shape': {shape}, }}")
    );
    [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), data].concat()
}

fn read(bytes: &[u8]) -> Result<Vec<f64>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let matrix = Symmetric::read(file.path()).map_err(|error| error.to_string())?;
    Ok((0..matrix.n * matrix.n).map(|at| matrix.get(at / matrix.n, at % matrix.n)).collect())
}

#[test]
fn every_form_of_a_file_reads_the_same_and_a_wrong_one_says_why() {
    let expected = [4.0, 1.0, 1.0, 3.0];
    let market = |rest: &str| format!("%%MatrixMarket matrix {rest}").into_bytes();
    for file in [
        market("array real general\n2 2\n4\n1\n1\n3"),
        market("ARRAY integer Symmetric\r\n% a comment\r\n\r\n 2 2\r\n4\r\n1\r\n3\r\n"),
        [
            "\u{feff}".into(),
            market("coordinate real symmetric\n2 2 3\n2 1 1.0D0\n1 1 4e0\n2\t2 3\n"),
        ]
        .concat(),
        "\u{feff}%%MatrixMarket matrix array real symmetric\n2 2\n4\n1\n3"
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect(),
        numpy("<f8", "(2, 2)", &expected.map(f64::to_le_bytes).concat()),
        numpy(">f4", "(2, 2)", &expected.map(|it| (it as f32).to_be_bytes()).concat()),
        numpy("<f2", "(2, 2)", &expected.map(|it| f16::from_f64(it).to_le_bytes()).concat()),
    ] {
        assert_eq!(read(&file).unwrap(), expected);
        assert_eq!(read(&gzip(&file)).unwrap(), expected);
    }
    for (file, words) in [
        (Vec::new(), "it is empty"),
        (b"4,1\n1,3\n".into(), "neither .npy nor Matrix Market, as it starts with \"4,1\""),
        (b"PK\x03\x04-\0".into(), ".npz"),
        (market("array real general\n1.5 1.5\n1"), "line 2 must have the sizes"),
        (market("coordinate complex general\n"), "real or integer"),
        (market("array real general\n2 3\n"), "square"),
        (market("array real general\n2 2\n4\n1\n2\n3"), "not symmetric"),
        (market("array real general\n2 2\n1e200\n0\n1e199\n1e200"), "not symmetric"),
        (market("array real general\n2 2\n4\n1\n"), "ends early"),
        (market("array real general\n1 1\n4\n1\n"), "line 4 is past"),
        (market("array real general\n1 1\nnan\n"), "finite"),
        (market("coordinate real general\n2 2 1\n3 1 1"), "line 3 is outside"),
        (market("coordinate real general\n2 2 1\n1 1 one"), "line 3 must have 3"),
        (numpy("<c16", "(1, 1)", &[0; 16]), "its dtype is '<c16'"),
        (numpy("|O", "(1, 1)", &[0; 8]), "`object`"),
        (numpy("<f8", "(4,)", &[0; 32]), "its shape is [4]"),
        (numpy("<f8", "(0, 0)", &[]), "its shape is [0, 0]"),
        (numpy("<f8", "(9999, 9999)", &[0; 12]), "cut short, after 1 of 9999 × 9999"),
        (numpy("<f8", "(1, 1)", &[])[..50].into(), "cut short in its header"),
        (numpy("<f8", "(1, 1)", &[0; 9]), "goes on after"),
    ] {
        let problem = read(&file).unwrap_err();
        assert!(problem.contains(words), "{problem}");
    }
}

#[test]
fn integers_of_every_width_keep_their_sign_and_byte_order() {
    for width in [1, 2, 4, 8] {
        let little = [vec![0xfe], vec![0xff; width - 1]].concat();
        let big = Vec::from_iter(little.iter().copied().rev());
        for (kind, value) in [('i', -2.0), ('u', 256_f64.powi(width as i32) - 2.0)] {
            for (order, bytes) in [('<', &little), ('>', &big)] {
                let dtype = format!("{order}{kind}{width}");
                assert_eq!(read(&numpy(&dtype, "(1, 1)", bytes)).unwrap(), [value], "{dtype}");
            }
        }
    }
}

#[test]
fn a_wrong_element_is_named_by_its_place_in_either_order() {
    let by_rows =
        |elements: [f64; 4]| numpy("<f8", "(2, 2)", &elements.map(f64::to_le_bytes).concat());
    let by_columns = |[a, b, c, d]: [f64; 4]| {
        let mut file = by_rows([a, c, b, d]);
        let at = file.windows(5).position(|it| it == b"False").unwrap();
        file[at..at + 5].copy_from_slice(b"True ");
        file
    };
    for (elements, words) in [
        ([4.0, 1.0, 2.0, 3.0], "row 2, column 1 is 2.0, but row 1, column 2 is 1.0"),
        ([4.0, f64::NAN, 1.0, 3.0], "row 1, column 2 is NaN"),
    ] {
        for file in [by_rows(elements), by_columns(elements)] {
            let problem = read(&file).unwrap_err();
            assert!(problem.contains(words), "{problem}");
        }
    }
}

#[test]
fn a_gzipped_file_that_is_cut_or_has_a_wrong_checksum_is_refused() {
    let market = b"%%MatrixMarket matrix array real general\n1 1\n4\n";
    for mut packed in [gzip(market), gzip(&numpy("|u1", "(1, 1)", &[4]))] {
        let end = packed.len();
        assert!(read(&packed[..end - 3]).unwrap_err().contains("cut short"));
        packed[end - 8] ^= 1;
        assert!(read(&packed).unwrap_err().contains("checksum"));
    }
}
