//! The tiles against the plain version, and FASTA in its many forms.

use overlane::{Device, PlanOptions, Resident};

use super::*;
use crate::gzip::gzip;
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

/// The name and the letters of both sequences, as `name=LETTERS name=LETTERS`.
fn read(files: &[&[u8]], flags: &[&str]) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    let mut arguments = vec!["align".into()];
    for (index, bytes) in files.iter().enumerate() {
        let path = folder.path().join(format!("{index}.fasta"));
        std::fs::write(&path, bytes).unwrap();
        arguments.push(path);
    }
    arguments.extend(flags.iter().map(PathBuf::from));
    let pair = sequences(&Options::parse_from(arguments)).map_err(|error| error.to_string())?;
    Ok(pair.map(|it| format!("{}={}", fasta::name(&it.title), it.letters.escape_ascii())).join(" "))
}

#[test]
fn fasta_reads_the_same_however_it_was_saved() {
    let plain = ">one first\nACGTACGTAC\n>two\nMKV\n";
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{plain}").encode_utf16().flat_map(unit).collect()
    };
    let forms: [Vec<u8>; 11] = [
        plain.into(),
        plain.replace('>', "\u{feff}>").into(),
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
    for form in forms.iter().flat_map(|form| [form.clone(), gzip(form)]) {
        assert_eq!(
            read(&[&form], &[]).unwrap(),
            "one=ACGTACGTAC two=MKV",
            "{}",
            form.escape_ascii()
        );
    }
}

#[test]
fn records_are_picked_by_name_or_by_title() {
    let many = &b">1 cat\nAA\n>10\nCC\n>x one\nGG\n>x two\nTT\n>empty\n"[..];
    let (one, two) = (&b">1\nAC"[..], &b">a\nAG\n>b\nAT"[..]);
    for (files, flags, expected) in [
        (&[many][..], &["--first=10", "--second=1"][..], "10=CC 1=AA"),
        (&[many], &["--first=x two", "--second=>x two"], "x=TT x=TT"),
        (&[many, one], &["--first=1"], "1=AA 1=AC"),
        (&[one, many], &["--second=x one"], "1=AC x=GG"),
        (&[two], &["--first=b"], "b=AT a=AG"),
    ] {
        assert_eq!(read(files, flags).unwrap(), expected);
    }
    let reads = ">r\nA\n".repeat(20);
    for (files, flags, words) in [
        (&[many][..], &[][..], r#"it has "1", "10", "x", "x", "empty"; pick records with --first"#),
        (&[many], &["--first=1"], "pick records"),
        (&[one, two], &[], r#"1.fasta: it has "a", "b"; pick"#),
        (&[reads.as_bytes()], &[], r#""r" and 12 more; pick"#),
        (&[one], &[], r#"two sequences are needed, and it has only "1""#),
        (&[two], &["--second=c"], r#"no record is called "c"; it has "a", "b""#),
        (&[many, one], &["--first=x"], r#"fits both "x one" and "x two""#),
    ] {
        let problem = read(files, flags).unwrap_err();
        assert!(problem.contains(words), "{problem}");
    }
}

#[test]
fn a_title_without_its_mark_is_no_sequence() {
    let dna = "ACGT".repeat(30);
    for (text, words) in [
        (format!("Human gene 1\n{dna}\n"), "line 1 comes before any title"),
        (format!("\r\nCat\r\n>a\r\n{dna}\r\n"), "line 2 comes before any title"),
        (format!(">a\nHomo sapiens\n{dna}\n"), "line 2 has 'o' amid nucleotides"),
        (format!(">a\n{dna}\nSample 2\n{dna}\n"), "line 3 has 'p' amid nucleotides"),
    ] {
        let problem = read(&[text.as_bytes(), b">b\nAC"], &[]).unwrap_err();
        assert!(problem.contains(words), "{problem}");
    }
    let uncertain = format!(">a\n{dna}RYKMSWBDHVX\n>b\nMEEPQSDPSV");
    assert!(read(&[uncertain.as_bytes()], &[]).unwrap().ends_with("HVX b=MEEPQSDPSV"));
}

#[test]
fn what_is_not_fasta_is_refused_with_its_place() {
    let packed = gzip(b">a\nACGT\n>b\nACGT\n");
    for (bytes, words) in [
        (&b""[..], "it is empty"),
        (b"; a comment\n", "no sequence"),
        (b">a\n\n>b\nAC", "\"a\" has no letters"),
        (b">a\r\nAC\r\nA,C", "line 3 has ','"),
        (b"@read\nACGT\n+\n!!!!", "line 1 comes before"),
        (b"BZh91AY&SY", "not with gzip"),
        (&packed[..packed.len() - 3], "cut short"),
    ] {
        let problem = read(&[bytes], &[]).unwrap_err();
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
