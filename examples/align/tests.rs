//! The tiles against the plain version, and FASTA in its many forms.

use overlane::{Device, PlanOptions, Resident};

use super::*;
use crate::fasta::parse;
use crate::wavefront::{made_pair, plain_score};

const SCORING: Scoring = Scoring { same: 3, different: -3, gap: -2 };

#[test]
fn the_plain_version_scores_a_pair_that_can_be_checked_by_eye() {
    // GTT-AC against GTTGAC: five equal letters and a gap.
    assert_eq!(plain_score(b"TGTTACGG", b"GGTTGACTA", SCORING), 13);
    assert_eq!(plain_score(b"AAAA", b"CCC", SCORING), 0);
}

async fn tiles_agree_at_every_edge(device: Device) {
    let gpu = Executor::open(device).unwrap();
    let lens = [[1, 1], [1, 300], [300, 1], [128, 128], [129, 257], [30, 64], [700, 1000]];
    let tiles = [Tile::BEST, Tile { height: 20, width: 32 }, Tile { height: 64, width: 256 }];
    for (seed, (lens, tile)) in
        (0..).zip(lens.iter().flat_map(|lens| tiles.map(|tile| (*lens, tile))))
    {
        let [down, across] = made_pair(1000, seed);
        let (down, across) = (&down[..lens[0]], &across[..lens[1]]);
        let wavefront = Wavefront::new(lens, SCORING, tile).unwrap();
        for resident in [Resident::Always, Resident::Never] {
            let plan = wavefront.graph.plan_with(PlanOptions::new().resident(resident).check(true));
            let program = gpu.load(plan.unwrap()).await.unwrap();
            let mut frame = program.frame().await.unwrap();
            frame[wavefront.down].copy_from_slice(down);
            frame[wavefront.across].copy_from_slice(across);
            let score = program.run(frame).await.unwrap()[wavefront.score][0];
            assert_eq!(score, plain_score(down, across, SCORING), "{lens:?} {tile:?} {resident:?}");
        }
    }
}

#[tokio::test]
async fn on_the_cpu() {
    tiles_agree_at_every_edge(Device::Cpu).await;
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn on_a_gpu() {
    tiles_agree_at_every_edge(Device::AnyCuda).await;
}

#[test]
fn long_sequences_get_larger_tiles_up_to_a_limit() {
    assert_eq!(tile_for([30_000; 2]).unwrap().height, Tile::BEST.height);
    assert_eq!(tile_for([900_000; 2]).unwrap().height, 3584);
    assert!(tile_for([5_000_000; 2]).unwrap_err().contains("too many"));
}

#[test]
fn fasta_reads_the_same_however_it_was_saved() {
    let plain = ">one first\nACGTACGTAC\n>two\nMKV\n";
    let expected = parse(plain.as_bytes()).unwrap();
    assert_eq!((&*expected[0].name, &*expected[0].letters), ("one", &b"ACGTACGTAC"[..]));
    assert_eq!((&*expected[1].name, &*expected[1].letters), ("two", &b"MKV"[..]));
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{plain}").encode_utf16().flat_map(unit).collect()
    };
    let forms: [Vec<u8>; 9] = [
        plain.replace('\n', "\r\n").into(),
        plain.replace('\n', "\r").into(),
        format!("\u{feff}{plain}").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        "\n\n>one\nacgt\n\nACgt \nac\n\n> two\nmkv*".into(),
        "; a comment\n>one\n  1 ACGTA CGTAC\n>two\nM-K.V\n".into(),
        b">one caf\xe9\nACGTACGTAC\n>two\nMKV".into(),
        plain.replace('\n', "\t\n").into(),
    ];
    for form in forms {
        assert_eq!(parse(&form).unwrap(), expected, "{:?}", String::from_utf8_lossy(&form));
    }
}

#[test]
fn what_is_not_fasta_is_refused_with_its_place() {
    for (bytes, words) in [
        (&b""[..], "no sequence"),
        (b">a\n\n>b\nAC", "`a` has no letters"),
        (b">a\r\nAC\r\nA,C", "line 3 has ','"),
        (b"@read\nACGT\n+\n!!!!", "line 1 has '@'"),
        (b"\x1f\x8b\x08", "gunzip"),
    ] {
        let problem = parse(bytes).unwrap_err();
        assert!(problem.contains(words), "{problem}");
    }
}

#[tokio::test]
async fn lost_output_still_leaves_the_profile() {
    lost_output::ends_well(async |console| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run.profile");
        let mut options = Options::parse_from(["align", "--length", "100"]);
        options.profile = Some(path.clone());
        assert!(align(&options, console).await.unwrap());
        assert_eq!(Profile::load(path).unwrap().runs().len(), 1);
    })
    .await;
}
