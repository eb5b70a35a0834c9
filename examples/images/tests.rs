//! The example from files to files.

use image::{GrayImage, Luma, RgbImage};
use overlane::Device;

use super::*;

async fn run_on(device: Device, folder: Option<&Path>) -> (tempfile::TempDir, usize) {
    let out = tempfile::tempdir().unwrap();
    let options = Options {
        folder: folder.map(Path::to_owned),
        out: out.path().to_owned(),
        profile: folder.map(|_| out.path().join("runs.profile")),
    };
    let skipped = run(&Executor::open(device).unwrap(), &options).await.unwrap();
    (out, skipped)
}

#[tokio::test]
async fn a_step_has_one_edge_and_a_bad_file_is_skipped() {
    let folder = tempfile::tempdir().unwrap();
    GrayImage::from_fn(12, 3, |x, _| Luma([if x < 6 { 0 } else { 64 }]))
        .save(folder.path().join("step.PNG"))
        .unwrap();
    RgbImage::new(1, 1).save(folder.path().join("dot.jpg")).unwrap();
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
        table.contains("\n\"dot.jpg\",1,0,") && table.contains("\n\"step.PNG\",12,0,0,0,3,"),
        "{table}"
    );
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
