//! Runs the `overlane` tool as its users do. A test that needs a GPU is ignored where there is none.

mod tool;

use std::collections::HashSet;
use std::io::Write;
use std::process::{ExitCode, Stdio};

use libtest_mimic::{Arguments, Trial};
use serde_json::json;
use tool::{command, run};

const SAMPLE: &str = include_str!("../samples/graph-v1.json");
const PROFILE: &str = include_str!("../samples/profile-v1.profile");

fn main() -> ExitCode {
    let has_gpu = overlane::devices::count().is_ok_and(|count| count > 0);
    macro_rules! trials {
        ($can_run:expr => $($test:ident),+ $(,)?) => {
            vec![$(Trial::test(stringify!($test), || {
                $test();
                Ok(())
            }).with_ignored_flag(!$can_run)),+]
        };
    }
    let mut trials = trials!(true =>
        the_json_of_a_plan_has_every_op_and_device_buffer,
        a_path_reads_as_standard_input_does,
        a_budget_is_kept_or_refused_with_the_least_that_works,
        the_report_stays_short_for_a_large_graph,
        devices_each_get_their_lanes_and_their_budget,
        dot_marks_each_wait,
        bad_input_exits_with_1_and_bad_usage_with_2,
        endless_input_is_refused,
        a_closed_pipe_ends_the_tool_quietly,
        control_characters_and_direction_marks_never_reach_the_terminal,
        the_cpu_rehearses_the_plan_that_is_printed,
        a_profile_is_predicted_or_measured_in_the_form_that_its_name_asks_for,
        a_profile_never_replaces_the_graph,
        a_saved_profile_is_summarised_and_exported,
        opening_a_profile_replaces_no_input_and_no_other_file,
        a_file_of_the_wrong_kind_is_named_as_such,
        the_graph_file_in_the_help_plans_and_rehearses,
        devices_says_what_is_missing_and_what_is_found,
    );
    trials.extend(trials!(has_gpu => the_gpu_rehearses_as_the_cpu_does, devices_lists_the_gpu));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// Ops that share nothing, each with an output.
fn wide(ops: usize) -> String {
    let buffer = |n| json!({"name": format!("b{n}"), "bytes": 300, "kind": "output"});
    let op = |n| json!({"name": format!("op{n}"), "cost_us": 1, "writes": [format!("b{n}")]});
    json!({"buffers": Vec::from_iter((0..ops).map(buffer)), "ops": Vec::from_iter((0..ops).map(op))})
        .to_string()
}

fn devices_each_get_their_lanes_and_their_budget() {
    let plan = run("plan - --json --devices 4 --lanes 2", &wide(16)).json();
    let devices = plan["devices"].as_array().unwrap();
    assert_eq!(
        (devices.len(), plan["lanes"].as_array().unwrap().len(), &plan["makespan_us"]),
        (4, 8, &json!(2.0))
    );
    assert_eq!(
        devices[3],
        json!({"arena_bytes": 2048, "lower_bound_bytes": 2048, "lanes": [6, 7]})
    );
    let text = run("plan - --devices 4 --budget 2KiB", &wide(16)).text();
    assert!(text.contains("8.00 KiB on 4 devices") && text.contains("kept at no cost"), "{text}");
    run("plan - --devices 3 --no-peer-to-peer", SAMPLE).text();
    run("plan - --devices 0", SAMPLE).fails(2, &["--devices"]);
}

fn the_json_of_a_plan_has_every_op_and_device_buffer() {
    let plan = run("plan - --json --lanes 1 --effort 0.01", SAMPLE).json();
    assert_eq!(plan["lanes"][0].as_array().unwrap().len(), 9);
    assert_eq!((&plan["makespan_us"], &plan["critical_path_us"]), (&json!(94.5), &json!(60.0)));
    assert_eq!(plan["waits"], json!([]));
    assert!(plan["lower_bound_bytes"].as_u64().unwrap() <= plan["arena_bytes"].as_u64().unwrap());
    let offsets = plan["offsets"].as_object().unwrap();
    let on_device = ["blurred", "edges", "filter", "image", "nothing", "result", "sharp", "unused"];
    assert_eq!(Vec::from_iter(offsets.keys()), on_device);
    assert!(offsets.values().all(|offset| offset.as_u64().unwrap() % 256 == 0));
    assert_eq!(run("plan - --json", "{}").json()["lanes"], json!([]));
}

fn a_path_reads_as_standard_input_does() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(SAMPLE.as_bytes()).unwrap();
    let from_path = tool::feed(command("plan --json").arg(file.path()), "");
    assert_eq!(from_path.text(), run("plan --json -", SAMPLE).text());
}

fn a_budget_is_kept_or_refused_with_the_least_that_works() {
    let plan = run("plan - --json --budget 132KiB", SAMPLE).json();
    assert_eq!((&plan["arena_bytes"], &plan["budget_bytes"]), (&json!(135_168), &json!(135_168)));
    let ops = plan["lanes"].as_array().unwrap().iter().flat_map(|lane| lane.as_array().unwrap());
    assert_eq!(ops.clone().collect::<HashSet<_>>().len(), ops.count());
    run("plan - --budget 132kB", SAMPLE).fails(1, &["135168 bytes"]);
}

fn the_report_stays_short_for_a_large_graph() {
    let report = run("plan - --lanes 64 --effort 0", &wide(2000)).text();
    assert!(report.starts_with("2000 ops on 64 lanes"), "{report}");
    assert!(report.contains("over the critical path") && report.contains("planned peak"));
    assert!(report.len() < 1500, "{report}");
}

fn dot_marks_each_wait() {
    let waits = run("plan - --json", SAMPLE).json()["waits"].as_array().unwrap().len();
    let dot = run("plan - --dot", SAMPLE).text();
    assert!(waits > 0 && dot.matches("wait\"").count() == waits, "{dot}");
    assert_eq!(dot.matches("fillcolor").count(), 9);
}

fn bad_input_exits_with_1_and_bad_usage_with_2() {
    let misspelt = SAMPLE.replace("writes", "wirtes");
    run("plan -", &misspelt).fails(1, &["standard input: line 17", "did you mean \"writes\""]);
    run("rehearse -", "").fails(1, &["empty"]);
    run("plan .", "").fails(1, &["folder"]);
    run("plan no-such-file.json", "").fails(1, &["no-such-file.json"]);
    run("rehearse - --device cuda:999", SAMPLE).fails(1, &[]);
    tool::feed(command("rehearse -").env("OVERLANE_DEVICE", "abacus"), SAMPLE)
        .fails(1, &["abacus"]);
    let flags = ["--lanes 0", "--lanes 65", "--budget 1,5G", "--budget -1G", "--effort -1"];
    for flag in flags.into_iter().chain(["--effort nan", "--json --dot", "--device abacus"]) {
        run(&format!("rehearse - {flag}"), SAMPLE).fails(2, &[flag.split(' ').next().unwrap()]);
    }
    run("plan", "").fails(2, &["FILE"]);
}

fn endless_input_is_refused() {
    let mut child = command("plan -").spawn().unwrap();
    let (mut input, spaces) = (child.stdin.take().unwrap(), vec![b' '; 1 << 20]);
    while input.write_all(&spaces).is_ok() {}
    tool::Ended(child.wait_with_output().unwrap()).fails(1, &["limit of 512.00 MiB"]);
}

fn a_closed_pipe_ends_the_tool_quietly() {
    for flags in ["", "--json", "--dot"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = command(&format!("plan - {flags}"));
        assert_eq!(tool::feed(command.stdout(Stdio::from(writer)), SAMPLE).text(), "");
    }
}

fn control_characters_and_direction_marks_never_reach_the_terminal() {
    let marks = "\u{202e}\u{2066}\u{200e}\u{200f}\u{61c}";
    let name = &*format!("a\u{1b}[2J\u{9b}\r\"\\\nb{marks}");
    let file = json!({"name": name, "buffers": [{"name": name, "bytes": 999}],
        "ops": [{"name": name, "writes": [name]}]});
    let (file, misspelt) = (file.to_string(), json!({name: 1}).to_string());
    let runs =
        [("", &file), ("--json", &file), ("--dot", &file), ("--budget 1", &file), ("", &misspelt)];
    for (flags, file) in runs {
        let output = run(&format!("plan - {flags}"), file).0;
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(text.contains("[2J") && !text.contains("\nb"), "{text:?}");
        assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
        assert!(!text.contains(|c| marks.contains(c)), "{text:?}");
    }
    assert_eq!(run("plan - --json", &file).json()["lanes"], json!([[name]]));
}

/// Returns the digest.
fn rehearses_the_printed_plan(device: &str) -> String {
    let rehearse = |flags| {
        let ran = run(&format!("rehearse - --json --device {device} {flags}"), SAMPLE).json();
        let planned = run(&format!("plan - --json {flags}"), SAMPLE).json();
        assert!(planned.as_object().unwrap().iter().all(|(key, value)| ran[key] == *value));
        assert_eq!(ran["peak_bytes"], planned["arena_bytes"]);
        assert!(ran["device"].as_str().unwrap().starts_with(device));
        ran["digest"].as_str().unwrap().to_owned()
    };
    let digests = ["", "--lanes 1", "--lanes 3 --budget 132K"].map(rehearse);
    assert!(digests.iter().all(|digest| *digest == digests[0]), "{digests:?}");
    digests[0].clone()
}

fn the_cpu_rehearses_the_plan_that_is_printed() {
    let digest = rehearses_the_printed_plan("cpu");
    let report = tool::feed(command("rehearse -").env("OVERLANE_DEVICE", "cpu"), SAMPLE).text();
    assert!(report.contains(&digest) && report.contains("rehearsed on  cpu"), "{report}");
}

fn the_gpu_rehearses_as_the_cpu_does() {
    assert_eq!(rehearses_the_printed_plan("cuda"), rehearses_the_printed_plan("cpu"));
}

fn devices_says_what_is_missing_and_what_is_found() {
    let folder = tempfile::tempdir().unwrap();
    let cudnn = if cfg!(windows) { "cudnn64_9.dll" } else { "libcudnn.so.9" };
    std::fs::write(folder.path().join(cudnn), "").unwrap();
    let mut devices = command("devices");
    devices.env("OVERLANE_LIBRARY_PATH", folder.path()).env("CUDA_VISIBLE_DEVICES", "");
    let text = tool::feed(&mut devices, "").text();
    let line = |name| text.lines().find(|line| line.trim_start().starts_with(name)).unwrap();
    assert!(line("cpu").contains("threads") && line("no GPU").contains("driver"), "{text}");
    assert!(line("cuDNN").ends_with(cudnn), "{text}");
    for name in ["NVRTC", "cuBLAS", "cuSOLVER", "NCCL", "NVTX"] {
        assert!(line(name).contains("not found  pip install"), "{text}");
    }
}

fn devices_lists_the_gpu() {
    let text = run("devices", "").text();
    assert!(
        ["cuda:0", " free, ", "supports CUDA"].iter().all(|part| text.contains(part)),
        "{text}"
    );
}

fn a_profile_is_predicted_or_measured_in_the_form_that_its_name_asks_for() {
    let folder = tempfile::tempdir().unwrap();
    let with = |arguments: &str, name: &str| {
        let path = folder.path().join(name);
        (tool::feed(command(arguments).arg("--profile").arg(&path), SAMPLE), path)
    };
    for (arguments, is_measured) in [("plan -", false), ("rehearse - --device cpu", true)] {
        for (name, start) in [("a.html", "<!doctype html"), ("a.json", "{"), ("a.svg", "<svg")] {
            let (ended, path) = with(arguments, name);
            assert!(ended.text().contains("critical path"));
            assert!(
                std::fs::read_to_string(path).unwrap().to_lowercase().starts_with(start),
                "{name}"
            );
        }
        let (ended, path) = with(&format!("{arguments} --json"), "a.profile");
        let (plan, profile) = (ended.json(), overlane::Profile::load(path).unwrap());
        assert_eq!((profile.ops().len(), profile.device().is_some()), (9, is_measured));
        assert!(profile.wall().as_secs_f64() * 1e6 >= plan["critical_path_us"].as_f64().unwrap());
        with(arguments, "a.png").0.fails(1, &["a.png", ".html"]);
    }
}

fn a_profile_never_replaces_the_graph() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name| folder.path().join(name);
    std::fs::write(at("m.json"), SAMPLE).unwrap();
    std::fs::create_dir(at("inner")).unwrap();
    std::fs::hard_link(at("m.json"), at("hard.profile")).unwrap();
    let mut outputs = vec!["m.json", "./inner/../m.json", "hard.profile"];
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("m.json", at("soft.html")).unwrap();
        outputs.push("soft.html");
    }
    // There is no such device, so an error about the output shows that no work had begun.
    for arguments in ["plan m.json", "plan -", "rehearse m.json --device cuda:999"] {
        for output in &outputs {
            let mut command = command(&format!("{arguments} --profile {output}"));
            tool::feed(command.current_dir(&folder), SAMPLE).fails(1, &[output, "another name"]);
            assert_eq!(std::fs::read_to_string(at(output)).unwrap(), SAMPLE);
        }
    }
}

fn a_saved_profile_is_summarised_and_exported() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name| folder.path().join(name);
    std::fs::write(at("a.profile"), PROFILE).unwrap();
    let profile = overlane::Profile::from_json(PROFILE).unwrap();
    assert_eq!(run("profile -", PROFILE).text(), format!("{profile}\n"));
    // The second time replaces the exports of the first.
    for _ in 0..2 {
        let mut command = command("profile a.profile --out a.html --out a.json --out a.SVG");
        assert_eq!(tool::feed(command.current_dir(&folder), "").text(), format!("{profile}\n"));
    }
    let written = ["a.html", "a.json", "a.SVG"].map(|it| std::fs::read_to_string(at(it)).unwrap());
    assert!(written == [profile.to_html(), profile.to_trace(), profile.to_svg()]);
}

fn opening_a_profile_replaces_no_input_and_no_other_file() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let files = [("a.profile", PROFILE), ("renamed.json", PROFILE), ("graph.json", SAMPLE)];
    files.iter().for_each(|(name, text)| std::fs::write(at(name), text).unwrap());
    std::fs::hard_link(at("a.profile"), at("link.html")).unwrap();
    for (arguments, code, words) in [
        ("a.profile --out a.profile", 2, ".html, .json or .svg"),
        ("- --out a.PROFILE", 2, ".html, .json or .svg"),
        ("a.profile --out a.png", 2, ".html, .json or .svg"),
        ("a.profile --out link.html", 1, "another name"),
        ("renamed.json --out renamed.json", 1, "another name"),
        ("a.profile --out new.svg --out graph.json", 1, "another name"),
    ] {
        let mut command = command(&format!("profile {arguments}"));
        tool::feed(command.current_dir(&folder), PROFILE).fails(code, &[words]);
    }
    assert!(files.iter().all(|(name, text)| std::fs::read_to_string(at(name)).unwrap() == *text));
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), files.len() + 1);
}

fn a_file_of_the_wrong_kind_is_named_as_such() {
    let page = overlane::Profile::from_json(PROFILE).unwrap().to_html();
    run("plan -", PROFILE).fails(1, &["it is a profile", "`overlane profile`"]);
    run("profile -", &page).fails(1, &["standard input", "it is a page"]);
    run("profile -", SAMPLE).fails(1, &["saved as `.profile`"]);
    run("profile -", &PROFILE[..400]).fails(1, &["line 7"]);
    run("profile .", "").fails(1, &["folder"]);
    run("profile no-such.profile", "").fails(1, &["no-such.profile"]);
}

fn the_graph_file_in_the_help_plans_and_rehearses() {
    for arguments in ["--help", "plan --help", "rehearse -h"] {
        let help = run(arguments, "").text();
        let file = &help[help.find("\n{").expect("the help ends with a graph file")..];
        assert_eq!(run("plan - --json", file).json()["arena_bytes"], json!(20 << 20));
        if arguments.starts_with("rehearse") {
            assert!(run("rehearse - --device cpu", file).text().contains("digest"));
        }
    }
}
