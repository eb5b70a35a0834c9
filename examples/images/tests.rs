//! The example from files to files.

use std::fs;
use std::io::sink;
use std::path::Path;

use image::{GrayImage, Luma, Rgba, RgbaImage};
use overlane::{Bytes, Device, Space};

use super::*;

/// Pictures of 48 x 32 pixels. The grey one asks for a quarter turn.
const JPEGS: [(&str, &[u8]); 3] = [
    ("baseline.jpg", include_bytes!("samples/baseline.jpg")),
    ("grey.jpg", include_bytes!("samples/grey.jpg")),
    ("progressive.jpg", include_bytes!("samples/progressive.jpg")),
];

/// A folder that holds both the inputs and the results.
struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn at(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn add_black(&self, name: &str, side: u32) {
        GrayImage::new(side, side).save(self.at(name)).unwrap();
    }

    fn options(&self) -> Options {
        Options { folder: Some(self.at("")), out: self.at(""), profile: None }
    }

    async fn run_on(&self, gpu: &Executor) -> Result<usize, String> {
        let console = &mut Console::new(sink(), sink());
        run(gpu, &self.options(), console).await.map_err(|error| error.to_string())
    }

    async fn run(&self) -> Result<usize, String> {
        self.run_on(&Executor::open(Device::Cpu).unwrap()).await
    }

    fn edges(&self, name: &str) -> GrayImage {
        image::open(self.at(&format!("{name}.edges.png"))).unwrap().into_luma8()
    }

    /// The first cell of each row of the table.
    fn rows(&self) -> Vec<String> {
        let table = fs::read_to_string(self.at("histograms.csv")).unwrap();
        table.lines().skip(1).map(|row| row[1..row.rfind('"').unwrap()].to_owned()).collect()
    }
}

async fn run_on(device: Device, folder: Option<&Path>) -> (tempfile::TempDir, usize) {
    let out = tempfile::tempdir().unwrap();
    let options = Options {
        folder: folder.map(Path::to_owned),
        out: out.path().to_owned(),
        profile: folder.map(|_| out.path().join("runs.profile")),
    };
    let console = &mut Console::new(sink(), sink());
    let skipped = run(&Executor::open(device).unwrap(), &options, console).await.unwrap();
    (out, skipped)
}

#[tokio::test]
async fn a_step_has_one_edge_and_a_bad_file_is_skipped() {
    let folder = tempfile::tempdir().unwrap();
    GrayImage::from_fn(12, 3, |x, _| Luma([if x < 6 { 0 } else { 64 }]))
        .save(folder.path().join("step.PNG"))
        .unwrap();
    GrayImage::new(1, 1).save(folder.path().join("dot.png")).unwrap();
    std::fs::write(folder.path().join("broken.png"), "not a picture").unwrap();
    std::fs::write(folder.path().join("notes.txt"), "not looked at").unwrap();

    let (out, skipped) = run_on(Device::Cpu, Some(folder.path())).await;
    assert_eq!(skipped, 1);
    assert_eq!(Profile::load(out.path().join("runs.profile")).unwrap().runs().len(), 2);
    // Blurred, the step is 0, 4, 20, 44, 60, 64; an edge is four times the rise over two pixels.
    let edges = image::open(out.path().join("step.PNG.edges.png")).unwrap().into_luma8();
    assert_eq!(edges.as_raw()[..12], [0, 0, 0, 16, 80, 160, 160, 80, 16, 0, 0, 0]);
    let table = std::fs::read_to_string(out.path().join("histograms.csv")).unwrap();
    assert!(
        table.contains("\n\"dot.png\",1,0,") && table.contains("\n\"step.PNG\",12,0,0,0,3,"),
        "{table}"
    );
}

#[tokio::test]
async fn what_is_passed_over_is_named_with_the_reason() {
    let (folder, gpu) = (Folder::new(), Executor::open(Device::Cpu).unwrap());
    folder.add_black("a.png", 2);
    assert_eq!(folder.run().await, Ok(0));
    fs::write(folder.at("b.heic"), "a photo").unwrap();
    fs::create_dir(folder.at("more.png")).unwrap();
    let run = async || {
        let (mut out, mut notes) = (Vec::new(), Vec::new());
        let skipped = run(&gpu, &folder.options(), &mut Console::new(&mut out, &mut notes)).await;
        (skipped.ok(), String::from_utf8(out).unwrap(), String::from_utf8(notes).unwrap())
    };
    let expected = [
        r#"passed over "a.png.edges.png": it is a result of this program"#,
        r#"passed over "b.heic": its name does not end in .png, .jpg or .jpeg"#,
        r#"passed over "histograms.csv": its name does not end in .png, .jpg or .jpeg"#,
        r#"passed over "more.png": it is a folder, and those are not searched"#,
    ];
    let (skipped, out, notes) = run().await;
    assert_eq!((skipped, Vec::from_iter(notes.lines())), (Some(0), expected.to_vec()));
    assert!(out.contains("0 skipped, 4 passed over"), "{out}");

    fs::remove_file(folder.at("a.png")).unwrap();
    assert_eq!(run().await, (None, String::new(), notes));
}

#[tokio::test]
async fn whole_jpegs_are_read_upright_and_with_harmless_padding() {
    let folder = Folder::new();
    for (name, bytes) in JPEGS {
        fs::write(folder.at(name), bytes).unwrap();
    }
    let whole = JPEGS[0].1;
    let second_header = 4 + usize::from(u16::from_be_bytes([whole[4], whole[5]]));
    let (first, rest) = whole.split_at(second_header);
    fs::write(folder.at("padded.png"), [first, &[0; 9], rest, b"a trailer"].concat()).unwrap();

    assert_eq!(folder.run().await, Ok(0));
    assert_eq!(folder.edges("grey.jpg").dimensions(), (32, 48));
    assert_eq!(folder.edges("baseline.jpg").dimensions(), (48, 32));
    assert_eq!(folder.edges("progressive.jpg"), folder.edges("baseline.jpg"));
    assert_eq!(folder.edges("padded.png"), folder.edges("baseline.jpg"));
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused_or_has_all_its_pixels() {
    let folder = Folder::new();
    let path = folder.at("cut.png");
    GrayImage::from_fn(48, 32, |x, y| Luma([(x * y) as u8])).save(&path).unwrap();
    let png = fs::read(&path).unwrap();
    for (name, bytes) in JPEGS.into_iter().chain([("png", &png[..])]) {
        let read = |bytes: &[u8]| {
            fs::write(&path, bytes).unwrap();
            decode::read(&path).ok()
        };
        let whole = read(bytes).unwrap();
        for len in 0..bytes.len() {
            assert!(read(&bytes[..len]).is_none_or(|it| it == whole), "{name}, {len} bytes");
        }
        // A download that stops may leave zeros, and a tool that mends files adds the end marker.
        let half = &bytes[..bytes.len() / 2];
        for rest in [&vec![0; bytes.len() - half.len()][..], b"\xff\xd9"] {
            assert!(read(&[half, rest].concat()).is_none(), "{name}, then {} bytes", rest.len());
        }
    }
}

#[tokio::test]
async fn a_drawing_on_a_clear_ground_keeps_its_edges() {
    let folder = Folder::new();
    // Each drawing is a bar at either end, and its clear pixels hide a colour that must not count.
    let drawings = [("black", [0, 0], 255), ("white", [255, 255], 0), ("both", [0, 255], 128)];
    for (name, inks, ground) in drawings {
        let ink = |x| [Some(inks[0]), None, Some(inks[1])][x as usize / 8];
        let clear = RgbaImage::from_fn(24, 4, |x, _| {
            ink(x).map_or(Rgba([inks[0], inks[0], inks[0], 0]), |it| Rgba([it, it, it, 255]))
        });
        clear.save(folder.at(&format!("{name}.png"))).unwrap();
        let opaque = GrayImage::from_fn(24, 4, |x, _| Luma([ink(x).unwrap_or(ground)]));
        opaque.save(folder.at("opaque.png")).unwrap();

        assert_eq!(folder.run().await, Ok(0));
        let edges = folder.edges(&format!("{name}.png"));
        assert_eq!(edges, folder.edges("opaque.png"), "{name}");
        assert_eq!([8, 12, 16].map(|x| edges[(x, 0)].0[0]), [255, 0, 255], "{name}");
    }
}

#[tokio::test]
async fn the_table_stays_if_no_image_was_done() {
    let folder = Folder::new();
    folder.add_black("a.png", 2);
    assert_eq!(folder.run().await, Ok(0));
    fs::write(folder.at("a.png"), "no longer a picture").unwrap();
    assert!(folder.run().await.unwrap_err().contains("nothing was written"));
    assert_eq!(folder.rows(), ["a.png"]);
}

#[tokio::test]
async fn a_picture_that_does_not_fit_fails_only_itself() {
    let folder = Folder::new();
    for (name, side) in [("a.png", 8), ("b.png", 2000), ("c.png", 300), ("d.png", 8)] {
        folder.add_black(name, side);
    }
    for space in [Space::Device, Space::Pinned] {
        let gpu = Executor::open(Device::Cpu).unwrap();
        gpu.set_budget(space, Bytes::new(1 << 20)).await.unwrap();
        assert_eq!(folder.run_on(&gpu).await, Ok(1));
        assert_eq!(folder.rows(), ["a.png", "c.png", "d.png"]);
    }
}

#[tokio::test]
async fn no_name_is_a_formula() {
    let folder = Folder::new();
    for name in [" =1.png", "+1.png", "-1.png", "=SUM(1).png", "@A1.png", "a=1.png"] {
        folder.add_black(name, 1);
    }
    assert_eq!(folder.run().await, Ok(0));
    let cells = ["./ =1.png", "./+1.png", "./-1.png", "./=SUM(1).png", "./@A1.png", "a=1.png"];
    assert_eq!(folder.rows(), cells);
}

#[tokio::test]
async fn only_earlier_results_are_replaced() {
    let folder = Folder::new();
    folder.add_black("a.png", 2);
    for name in ["histograms.csv", "a.png.edges.png"] {
        fs::copy(folder.at("a.png"), folder.at(name)).unwrap();
        assert!(folder.run().await.unwrap_err().contains(name));
        assert_eq!(fs::read(folder.at(name)).unwrap(), fs::read(folder.at("a.png")).unwrap());
        assert_eq!(fs::read_dir(&folder.0).unwrap().count(), 2);
        fs::remove_file(folder.at(name)).unwrap();
    }

    fs::write(folder.at("histograms.partial"), "notes").unwrap();
    for side in [2, 3] {
        folder.add_black("a.png", side);
        assert_eq!(folder.run().await, Ok(0));
        assert_eq!((folder.edges("a.png").width(), folder.rows().len()), (side, 1));
    }
    assert_eq!(fs::read(folder.at("histograms.partial")).unwrap(), b"notes");

    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("a.png.edges.png", folder.at("b.png")).unwrap();
        assert!(folder.run().await.unwrap_err().contains("is an input"));
    }
}

#[tokio::test]
async fn lost_output_still_leaves_the_results_and_the_profile() {
    lost_output::ends_well(async |console| {
        let (folder, gpu) = (Folder::new(), Executor::open(Device::Cpu).unwrap());
        folder.add_black("a.png", 2);
        let options = Options { profile: Some(folder.at("run.profile")), ..folder.options() };
        assert_eq!(run(&gpu, &options, console).await.unwrap(), 0);
        assert_eq!(folder.rows(), ["a.png"]);
        assert_eq!(Profile::load(folder.at("run.profile")).unwrap().runs().len(), 1);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn the_gpu_and_the_cpu_write_the_same_files() {
    let ((gpu, _), (cpu, _)) =
        (run_on(Device::AnyCuda, None).await, run_on(Device::Cpu, None).await);
    let names: Vec<_> =
        std::fs::read_dir(&cpu).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(names.len(), 25);
    for name in names {
        assert!(
            std::fs::read(gpu.path().join(&name)).unwrap()
                == std::fs::read(cpu.path().join(&name)).unwrap(),
            "{name:?}"
        );
    }
}
