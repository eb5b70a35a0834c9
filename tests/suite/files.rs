//! Graph files: what is read, what is refused, what is written, and rehearsals.

use std::collections::HashSet;
use std::time::Duration;

use overlane::petgraph::algo::has_path_connecting;
use overlane::{Device, ErrorKind, Executor, Graph, GraphFile, Op, Plan, PlanOptions, ops};
use serde_json::{Value, json};

use crate::harness::{Outcome, Suite};
use crate::random::Case;

const SAMPLE: &str = include_str!("../samples/graph-v1.json");

pub fn register(suite: &mut Suite) {
    tests!(suite.plain:
        a_file_reads_the_same_however_it_was_saved,
        whatever_is_wrong_is_refused_with_its_place_and_cause,
        no_damage_to_a_file_makes_the_reader_panic,
        inputs_are_there_from_the_start_and_outputs_stay_to_the_end,
        a_written_graph_reads_back_with_its_edges_and_its_critical_path,
        slots_lengths_checkpoints_and_repeated_names_are_written,
        the_digest_follows_the_data_flow,
        names_stay_text_in_dot,
    );
    tests!(suite.everywhere:
        the_digest_is_the_same_with_all_lanes_and_budgets,
        written_graphs_rehearse_as_they_do_on_one_lane_of_the_cpu,
        stand_ins_take_any_number_size_and_alignment_of_accesses,
        an_op_too_long_to_stand_in_for_is_refused,
    );
}

fn checked() -> PlanOptions {
    PlanOptions::new().check(true).effort(Duration::ZERO)
}

fn read(file: &Value) -> overlane::Result<GraphFile> {
    GraphFile::parse(file.to_string().as_bytes())
}

fn serial_digest(file: &GraphFile) -> overlane::Result<String> {
    Ok(file.rehearse(&Executor::open(Device::Cpu)?, checked().lanes(1))?.digest)
}

fn a_file_reads_the_same_however_it_was_saved() -> Outcome {
    let plan = |bytes: &[u8]| -> overlane::Result<_> {
        let plan = GraphFile::parse(bytes)?.plan(checked())?;
        Ok((plan.to_dot(), plan.placements(), plan.makespan()))
    };
    let text = SAMPLE.replace("clamp", "clämp 🙂");
    let texts = [
        text.replace('\n', "\r\n"),
        format!("\u{feff}{text}"),
        text.replace("4096", "4096.0").replace("65536", "6.553600000000000000e+04"),
        (text.replace("65536", r#""64KiB""#).replace("4096", r#"" 4 k""#))
            .replace(r#""offset": 101"#, r#""offset": "101 B""#)
            .replace(r#""pitch": 256"#, r#""pitch": "0.25KiB""#)
            .replace("60000", r#""60kB""#),
        text.replace("\"input", "\"Input").replace("\"copy", "\"COPY").replace("[]", "null"),
        text.replace("\"image\", \"f", "\"\\u0069mage\", \"f"),
        // This sorts the keys, which puts the version last.
        serde_json::from_str::<Value>(&text)?.to_string(),
    ];
    let expected = plan(text.as_bytes())?;
    for text in texts {
        assert_eq!(plan(text.as_bytes())?, expected);
        let unmarked = text.trim_start_matches('\u{feff}');
        for unit in [u16::to_le_bytes, u16::to_be_bytes] {
            let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(unit));
            assert_eq!(plan(&utf16(&format!("\u{feff}{unmarked}")))?, expected);
            assert_error!(plan(&utf16(unmarked)), ErrorKind::File { .. }, "no byte-order mark");
        }
    }
    Ok(())
}

fn whatever_is_wrong_is_refused_with_its_place_and_cause() -> Outcome {
    // What is replaced in the sample, by what, the place, and the cause.
    #[rustfmt::skip]
    let edits = [
        (r#""cost_us": 15"#, r#""cost": 15"#, "in ops[6]", r#"did you mean "cost_us""#),
        (r#""buffers""#, r#""bufers""#, "line 4,", r#"did you mean "buffers""#),
        (r#""pitch""#, r#""stride""#, "ops[1].writes[0]", "use one of buffer, offset"),
        (r#""input""#, r#""inptu""#, "buffers[0].kind", r#"did you mean "input""#),
        (r#""bytes": 512"#, r#""bytes": 512, "bytes": 8"#, "buffers[7]", "repeated"),
        (r#", "bytes": 512"#, "", "buffers[7]", r#"needs the key "bytes""#),
        (r#""unused""#, r#""image""#, r#"buffers[7] "image""#, "buffers[0] has it"),
        (r#""clamp""#, r#""load""#, r#"ops[7] "load""#, "ops[0] has it"),
        (r#"["blurred"]"#, r#"["blured"]"#, r#"ops[6] "find edges".reads[0]"#, r#"mean "blurred""#),
        (r#"["halfway"]"#, r#"["\u001b[2J"]"#, r#""peek".after[0]"#, r#"unknown op "\u{1b}[2J""#),
        (r#""after": []"#, r#""after": ["pool"]"#, r#"ops[8] "pool""#, "cycle of length 1"),
        (r#""cost_us": 3"#, r#""after": ["clamp"]"#, "ops[", r#""find edges" -> "clamp""#),
        ("512", "-512", "buffers[7].bytes", "negative"),
        ("512", "51.2", "buffers[7].bytes", "51.2 is not a whole number"),
        ("512", "1e30", "buffers[7].bytes", "above the limit"),
        ("512", r#""4 megs""#, "buffers[7].bytes", r#""4 megs" is not a size"#),
        ("512", r#""-4MiB""#, "buffers[7].bytes", "not a size"),
        ("512", r#""65TiB""#, "buffers[7].bytes", "above the limit of 64.00 TiB"),
        ("512", r#""99EiB""#, "buffers[7].bytes", "99EiB"),
        ("512", "true", "buffers[7].bytes", r#"such as "4MiB""#),
        (r#""offset": 95"#, r#""offset": "1,5K""#, "ops[4].reads[0].offset", "comma"),
        (r#""rows": 10"#, r#""rows": "1K""#, "ops[4].reads[0].rows", "without quotes"),
        ("12.5", "NaN", "ops[3].cost_us", "NaN"),
        ("12.5", "null", "ops[3].cost_us", "a number"),
        ("12.5", "1e999", "ops[3].cost_us", "out of range"),
        ("60000", "65534", r#""pool".reads[1]"#, "bytes 3..65537 reach past"),
        (r#""rows": 10"#, r#""rows": 7e13"#, r#""peek".reads[0]"#, "reach past"),
        (r#""rows": 10, "#, "", r#""peek".reads[0]"#, "needs all of"),
        (r#""bytes": 12,"#, r#""bytes": 300,"#, r#""peek".reads[0]"#, "overlap at a pitch of 256"),
        ("120", "121", r#"ops[4] "peek""#, "reads 10 rows of 12 but writes 121 bytes"),
        (r#"["weights"]"#, "[]", r#"ops[0] "load""#, "one read and one write, not 0 and 1"),
        (r#"["blurred"]"#, r#"["weights"]"#, r#""find edges""#, r#"host buffer "weights""#),
        (r#"["blurred"]"#, r#"["unused"]"#, r#""find edges""#, r#"reads "unused" at byte 0"#),
        (r#"["result"]"#, r#"[{"buffer": "result", "bytes": 9}]"#, r#"buffers[8] "result""#, "byte 9"),
        (r#"["result"]"#, r#"["result", {"buffer": "edges", "bytes": 9}]"#, r#""pool""#, "overlaps"),
        (r#""version": 1"#, r#""colour": [{}], "version": 2"#, "version", "version 2 is newer"),
        ("  ]\n}", "", "line 30", "cut off"),
        ("  ]\n}", "  ]\n}}", "line 30", "trailing characters"),
    ];
    let edited = edits.map(|(old, new, place, cause)| {
        assert!(SAMPLE.contains(old), "{old}");
        (SAMPLE.replacen(old, new, 1).into_bytes(), place, cause)
    });
    let many_rows = json!({"buffers": [{"name": "x", "bytes": 1e12}], "ops": [{"name": "f",
        "writes": [{"buffer": "x", "bytes": 1, "rows": 1e11, "pitch": 2}]}]});
    let others = [
        (b" \n".to_vec(), "the file", "empty"),
        (b"{\n \"name\": \"\xe4\"}".to_vec(), "line 2, column 11", "UTF-8"),
        (b"\xff\xfe{\0}".to_vec(), "line 1, column 2", "UTF-16"),
        (b"\xff\xfe\0\0{\0\0\0".to_vec(), "the file", "UTF-32"),
        (b"[]".to_vec(), "line 1", "expected a graph"),
        (format!("{{\"ops\": {}", "[".repeat(1 << 20)).into_bytes(), "ops[0]", "expected an op"),
        (many_rows.to_string().into_bytes(), "writes[0]", "limit of 50000000 rows"),
    ];
    for (contents, place, cause) in edited.into_iter().chain(others) {
        assert_error!(GraphFile::parse(&contents), ErrorKind::File { .. }, place, cause);
    }
    Ok(())
}

fn no_damage_to_a_file_makes_the_reader_panic() -> Outcome {
    let mut random = fastrand::Rng::with_seed(1);
    let mut planned = 0;
    for _ in 0..crate::harness::rounds(3000) {
        let mut contents = SAMPLE.as_bytes().to_vec();
        let at = random.usize(..contents.len());
        match random.u8(..4) {
            0 => drop(contents.remove(at)),
            1 => contents[at] = random.u8(..),
            _ if contents[at].is_ascii_digit() => contents.insert(at, random.u8(b'0'..=b'9')),
            _ => contents.truncate(at),
        }
        match GraphFile::parse(&contents) {
            Ok(file) => planned += file.plan(checked()).map(|_| 1)?,
            Err(error) => assert!(matches!(error.kind(), ErrorKind::File { .. }), "{error}"),
        }
    }
    assert!(planned > 100, "only {planned} were planned");
    Ok(())
}

fn inputs_are_there_from_the_start_and_outputs_stay_to_the_end() -> Outcome {
    let arena = |early: &str, late: &str| {
        let file = json!({
            "buffers": [{"name": "early", "bytes": 256, "kind": early},
                        {"name": "late", "bytes": 256, "kind": late}],
            "ops": [{"name": "upload late", "writes": ["early"]},
                    {"name": "g", "writes": ["late"], "after": ["upload late"]}]});
        let plan = read(&file)?.plan(checked())?;
        let names: HashSet<_> = plan.dag().node_weights().map(Op::name).collect();
        assert_eq!((names.len(), plan.lanes().concat().len()), (plan.dag().node_count(), 2));
        overlane::Result::<_>::Ok(plan.memory().arena.get())
    };
    assert_eq!([arena("temp", "temp")?, arena("input", "output")?], [256; 2]);
    assert_eq!([arena("output", "temp")?, arena("temp", "input")?], [512; 2]);
    assert!(read(&json!({}))?.plan(checked())?.lanes().is_empty());
    Ok(())
}

fn round_trip(graph: &Graph) -> overlane::Result<Plan> {
    let plan = GraphFile::parse(graph.to_json()?.as_bytes())?.plan(checked())?;
    let paths = [&plan, &graph.plan_with(checked())?].map(Plan::critical_path);
    assert!(paths[0].abs_diff(paths[1]) < Duration::from_nanos(2), "{paths:?}");
    Ok(plan)
}

fn a_written_graph_reads_back_with_its_edges_and_its_critical_path() -> Outcome {
    for seed in 0..30 {
        let graph = Case::new(seed).graph;
        round_trip(&graph)?;
        // The same graph, with names by which its ops can be found again.
        let mut chain = Graph::new();
        let ours =
            graph.dag().node_indices().map(|op| Op::host((), || ()).named(format!("{op:?}")));
        ours.map(|op| chain.add(op)).collect::<Result<Vec<_>, _>>()?;
        let edges = || graph.dag().raw_edges().iter().map(|edge| (edge.source(), edge.target()));
        edges().try_for_each(|(first, second)| chain.order(first, second))?;
        let plan = round_trip(&chain)?;
        let dag = plan.dag();
        let find = |op| dag.node_indices().find(|&at| dag[at].name() == format!("{op:?}")).unwrap();
        assert!(edges().all(|(a, b)| has_path_connecting(dag, find(a), find(b), None)));
    }
    Ok(())
}

fn slots_lengths_checkpoints_and_repeated_names_are_written() -> Outcome {
    let mut graph = Graph::named("a \"name\"\n");
    let len = graph.length("len", 9000);
    let (x, total) = (graph.input::<f32>("x", len), graph.output::<f32>("x", 1));
    let (state, fresh) = (graph.slot::<f32>("x#2", 9000), graph.slot::<f32>("fresh", 3));
    graph.add(ops::axpy(2.0, x, state.first(len)))?;
    graph.add(Op::gate())?;
    graph.add(ops::sum(x, total))?;
    graph.add(Op::checkpoint([x.read(), state.range(1..3).read()]))?;
    graph.add(ops::fill(fresh, 1.0).cost(Duration::from_micros(7)))?;
    round_trip(&graph)?;

    let file: Value = serde_json::from_str(&graph.to_json()?)?;
    let has = |list: &str, entry: Value| file[list].as_array().unwrap().contains(&entry);
    assert!(has("buffers", json!({"name": "x", "bytes": 36000})), "{file}");
    assert!(has("buffers", json!({"name": "x#3", "bytes": 4})));
    assert!(has("buffers", json!({"name": "x#2", "bytes": 36000, "kind": "input"})));
    assert!(has("buffers", json!({"name": "fresh", "bytes": 12, "kind": "output"})));
    let fill = json!({"name": "fill", "kind": "compute", "cost_us": 7, "writes": ["fresh"], "after": ["gate"]});
    assert!(has("ops", fill), "{file}");

    graph.order(1.into(), 0.into())?;
    assert_error!(graph.to_json(), ErrorKind::Cycle { .. });
    Ok(())
}

fn the_digest_follows_the_data_flow() -> Outcome {
    let edits = [
        ("", ""),
        ("image", "other image"),
        ("weights", "other weights"),
        (r#"["image", "filter"]"#, r#"["filter", "image"]"#),
        (r#"["image", "filter"]"#, r#"["image"]"#),
        (r#"["blurred"]"#, r#"["sharp"]"#),
        (r#""reads": ["edges"], "#, ""),
        (r#""offset": 3"#, r#""offset": 4"#),
        (r#""offset": 95"#, r#""offset": 96"#),
        ("60000", "60001"),
    ];
    let mut digests = HashSet::new();
    for (old, new) in edits {
        let file = GraphFile::parse(SAMPLE.replace(old, new).as_bytes())?;
        assert!(digests.insert(serial_digest(&file)?), "{old} became {new}");
    }
    Ok(())
}

fn names_stay_text_in_dot() -> Outcome {
    let file = json!({"name": "\"{", "ops": [{"name": "a\"]; x [b\\\n</script>&lt;\u{1b}"}]});
    let dot = read(&file)?.plan(checked())?.to_dot();
    assert!(dot.starts_with(r#"digraph "\"{" {"#), "{dot}");
    assert!(dot.contains(r#"[label="a\"]; x [b\\\\n</script>&amp;lt;\\u{1b}\nlane 0""#), "{dot}");
    Ok(())
}

async fn the_digest_is_the_same_with_all_lanes_and_budgets(gpu: Executor) -> Outcome {
    let file = GraphFile::parse(SAMPLE.as_bytes())?;
    let (mut most, mut has_spilled) = (0, false);
    for budget in [135_168, 200_000, 1 << 20] {
        for lanes in [1, 2, 8] {
            let options = checked().lanes(lanes).budget(budget);
            let rehearsal = file.rehearse(&gpu, options.clone())?;
            assert_eq!(rehearsal.digest, serial_digest(&file)?, "{lanes} lanes, {budget} bytes");
            let (ran, planned) = (&rehearsal.plan, file.plan(options)?);
            assert_eq!((ran.lanes(), ran.placements()), (planned.lanes(), planned.placements()));
            most = ran.memory().device.get().max(most);
            assert_eq!(rehearsal.peak.get(), most);
            has_spilled |= ran.memory().spill.get() > 0;
        }
    }
    assert!(has_spilled);
    Ok(())
}

async fn written_graphs_rehearse_as_they_do_on_one_lane_of_the_cpu(gpu: Executor) -> Outcome {
    let mut digests = HashSet::new();
    for seed in 0..12 {
        let file = GraphFile::parse(Case::new(seed).graph.to_json()?.as_bytes())?;
        let digest = file.rehearse(&gpu, checked())?.digest;
        assert_eq!(digest, serial_digest(&file)?, "seed {seed}");
        assert!(digests.insert(digest));
    }
    Ok(())
}

async fn stand_ins_take_any_number_size_and_alignment_of_accesses(gpu: Executor) -> Outcome {
    for (count, bytes) in [(1, 1), (3, 7), (11, 13), (9, 40_003), (1, 5 << 20)] {
        let pitch = bytes + bytes % 2 * 2;
        let parts = |buffer: &str| -> Vec<_> {
            let part = |nth| json!({"buffer": buffer, "offset": nth * pitch, "bytes": bytes});
            (0..count).map(part).collect()
        };
        let rows = json!({"buffer": "y", "bytes": bytes, "rows": count, "pitch": pitch});
        let file = read(&json!({
            "buffers": [{"name": "x", "bytes": count * pitch, "kind": "input"},
                        {"name": "y", "bytes": count * pitch, "kind": "output"}],
            "ops": [{"name": "clear", "writes": ["y"]},
                    {"name": "parts", "reads": parts("x"), "writes": parts("y")},
                    {"name": "rows", "reads": [rows], "writes": [rows]},
                    {"name": "idle", "kind": "sync", "cost_us": 1}]}))?;
        assert_eq!(
            file.rehearse(&gpu, checked())?.digest,
            serial_digest(&file)?,
            "{count} of {bytes}"
        );
    }
    Ok(())
}

async fn an_op_too_long_to_stand_in_for_is_refused(gpu: Executor) -> Outcome {
    let lasting = |cost_us: f64| read(&json!({"ops": [{"name": "slow", "cost_us": cost_us}]}));
    assert_error!(
        lasting(61e6)?.rehearse(&gpu, checked()),
        ErrorKind::Invalid { .. },
        "slow",
        "60s"
    );
    // No load on the machine can make a run shorter.
    assert!(lasting(20e3)?.rehearse(&gpu, checked())?.elapsed >= Duration::from_millis(20));
    Ok(())
}
