//! Saving profiles, and loading them from files that may be wrong in any way.

use std::fs;

use overlane::profile::RunMode;
use overlane::{ErrorKind, Profile};
use serde_json::{Value, json};

use super::samples::{self, VERSION_1};
use super::sketch::Sketch;
use super::us;
use crate::harness::{Outcome, Suite};

pub fn register(suite: &mut Suite) {
    tests!(suite.plain:
        a_file_of_version_1_still_loads,
        a_saved_profile_loads_as_it_was,
        a_wrong_file_is_refused_with_the_place,
        whatever_loads_can_be_analysed_and_exported,
        the_extension_picks_the_form,
        a_path_that_cannot_be_saved_is_refused_and_nothing_is_left,
        only_a_profile_of_the_same_form_is_replaced,
    );
    #[cfg(unix)]
    tests!(suite.plain: saving_replaces_the_file_whole_and_keeps_its_link_and_mode);
}

fn version_1() -> Sketch {
    Sketch(serde_json::from_str(VERSION_1).unwrap())
}

fn a_file_of_version_1_still_loads() -> Outcome {
    let from_windows = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"));
    let grown = version_1().set("/programs/0/ops/0/turns", json!(3)).0.to_string();
    for text in [VERSION_1, &from_windows, &grown] {
        let profile = Profile::from_json(text)?;
        assert_eq!((profile.device(), profile.dropped_runs()), (Some("Sample GPU"), 2));
        assert_eq!((profile.wall(), profile.ops().len()), (us(700), 11));
        let run = profile.runs().nth(1).unwrap();
        assert_eq!((run.graph(), run.mode()), ("filter", RunMode::Replay));
        assert_eq!(
            [run.called(), run.end_seen(), run.woke()],
            [40, 478, 490].map(|at| Some(us(at)))
        );
        assert_eq!(Vec::from_iter(run.submissions()), [us(42)..us(50)]);
    }
    Ok(())
}

fn a_saved_profile_loads_as_it_was() -> Outcome {
    for profile in [samples::pipeline(3)?, samples::awkward_names()?, version_1().load()?] {
        let again = Profile::from_json(&profile.to_json())?;
        assert_eq!((again.to_json(), again.to_html()), (profile.to_json(), profile.to_html()));
    }
    Ok(())
}

fn a_wrong_file_is_refused_with_the_place() -> Outcome {
    for (pointer, value, place, problem) in [
        ("/version", json!(2), "version", "use a newer Overlane"),
        ("/version", json!(0), "version", "must be 1"),
        ("/format", Value::Null, "format", ".profile"),
        ("/runs/1/program", json!(2), "runs[1].program", "0..2"),
        ("/runs/1/ops/-", Value::Null, "runs[1].ops", "is 4, and its program needs 3"),
        ("/runs/0/ops/2", json!([9, 8]), "runs[0].ops[2]", "before its start"),
        ("/runs/0/ops/2", json!([0, 1e308]), "runs[0].ops[2]", "1e308"),
        ("/runs/0/ops/2", json!([0, null]), "runs[0].ops[2][1]", "null"),
        ("/runs/0/bytes", json!([[3, 1]]), "runs[0].bytes", "0..3"),
        ("/runs/0/host/submitted", json!([]), "runs[0].host.submitted", "needs 1"),
        ("/runs/0/host/woke", json!(-1e200), "runs[0].host.woke", "-1e200"),
        ("/programs/0/ops/1/kind", json!("\u{1b}[2J"), "programs[0].ops[1].kind", "\\u{1b}"),
        ("/programs/0/ops/1/segment", json!(1), "programs[0].ops[1].segment", "0..1"),
        ("/programs/0/ops/1/waits/0/0", json!(3), "programs[0].ops[1].waits", "0..3"),
        ("/programs/0/ops/1/waits/0/0", json!(2), "programs[0].ops[1].waits", "cycle"),
        ("/programs/1/segments/1", json!([1]), "programs[1].segments[1]", "earlier"),
        ("/programs/0/buffers/0/ops/0", json!(7), "programs[0].buffers[0].ops", "0..3"),
        ("/programs/0/buffers/1/offset", json!(u64::MAX), "programs[0].buffers[1]", "past"),
    ] {
        assert_error!(
            version_1().set(pointer, value).load(),
            ErrorKind::File { .. },
            place,
            problem
        );
    }
    let newer = r#"{"runs": "of another shape", "format": "overlane-profile", "version": 7}"#;
    let (infinite, trailing) = (VERSION_1.replace("1700", "1e999"), format!("{VERSION_1}]"));
    for (text, words) in [
        (newer, "it is 7"),
        (&infinite, "runs[2].host.seen"),
        (&trailing, "trailing"),
        (&VERSION_1[..400], "line "),
        ("", "line 1"),
        (&"[".repeat(100_000), "line 1"),
        (&version_1().load()?.to_trace(), ".profile"),
    ] {
        assert_error!(Profile::from_json(text), ErrorKind::File { .. }, words);
    }
    Ok(())
}

fn whatever_loads_can_be_analysed_and_exported() -> Outcome {
    let (mut pointers, mut open) = (Vec::new(), vec![(String::new(), version_1().0)]);
    while let Some((pointer, value)) = open.pop() {
        let inside = |(key, value): (String, Value)| (format!("{pointer}/{key}"), value);
        match value {
            Value::Object(map) => open.extend(map.into_iter().map(inside)),
            Value::Array(list) => {
                open.extend((0..).map(|at: u32| at.to_string()).zip(list).map(inside));
            }
            Value::Number(_) => pointers.push(pointer),
            _ => {}
        }
    }
    let values =
        json!([0, 0, 1, 1, 2, 1200, 1500, u32::MAX, u64::MAX, -0.0, 5e-324, 1e100, -1e100, null]);
    let (mut random, mut loaded) = (fastrand::Rng::with_seed(4), 0);
    let mut sketch = version_1();
    // Damage that loads is kept, so that it piles up.
    for _ in 0..crate::harness::rounds(1000) {
        let pointer = random.choice(&pointers).unwrap();
        let value = random.choice(values.as_array().unwrap()).unwrap();
        let damaged = Sketch(sketch.0.clone()).set(pointer, value.clone());
        let Ok(profile) = damaged.load() else { continue };
        assert!(profile.to_string().lines().count() <= 40);
        assert!(!profile.to_svg().contains("NaN") && !profile.to_html().contains(",null"));
        serde_json::from_str::<Value>(&profile.to_trace())?;
        assert!(profile.gaps().all(|gap| gap.start() <= gap.before().start()));
        assert_eq!(Profile::from_json(&profile.to_json())?.wall(), profile.wall());
        loaded += 1;
        sketch = if loaded % 25 == 0 { version_1() } else { damaged };
    }
    assert!(loaded > 300, "only {loaded} loaded");
    Ok(())
}

fn the_extension_picks_the_form() -> Outcome {
    let (folder, profile) = (tempfile::tempdir()?, samples::pipeline(3)?);
    for (name, text) in [
        ("a.html", profile.to_html()),
        ("a.json", profile.to_trace()),
        ("a.SVG", profile.to_svg()),
        ("a.profile", profile.to_json()),
    ] {
        let path = folder.path().join(name);
        Profile::check_path(&path)?;
        assert!(!path.exists());
        profile.save(&path)?;
        assert_eq!(fs::read_to_string(path)?, text);
    }
    assert_eq!(fs::read_dir(&folder)?.count(), 4);
    let load = |name| Profile::load(folder.path().join(name));
    assert_eq!(load("a.profile")?.wall(), profile.wall());
    assert_error!(load("a.html"), ErrorKind::File { .. }, "a.html", "it is a page");
    assert_error!(load("b.profile"), ErrorKind::Io { .. }, "cannot read", "b.profile");
    fs::write(folder.path().join("b.profile"), b"{\xff")?;
    assert_error!(load("b.profile"), ErrorKind::File { .. }, "byte 1", "UTF-8");
    Ok(())
}

fn a_path_that_cannot_be_saved_is_refused_and_nothing_is_left() -> Outcome {
    let (folder, profile) = (tempfile::tempdir()?, samples::pipeline(3)?);
    fs::create_dir(folder.path().join("folder.html"))?;
    let results = |name| {
        let path = folder.path().join(name);
        [Profile::check_path(&path), profile.save(&path)]
    };
    for result in ["a.png", "a", ".html", "a.html/"].into_iter().flat_map(results) {
        assert_error!(result, ErrorKind::Invalid { .. }, ".html", ".json", ".svg", ".profile");
    }
    for result in ["missing/a.html", "folder.html"].into_iter().flat_map(results) {
        assert_error!(result, ErrorKind::Io { .. }, "cannot write", ".html");
    }
    assert_eq!(fs::read_dir(&folder)?.count(), 1);
    Ok(())
}

fn only_a_profile_of_the_same_form_is_replaced() -> Outcome {
    let (folder, profile) = (tempfile::tempdir()?, samples::pipeline(3)?);
    let earlier = samples::awkward_names()?;
    let forms = [
        ("a.html", earlier.to_html(), profile.to_html()),
        ("a.json", earlier.to_trace(), profile.to_trace()),
        ("a.svg", earlier.to_svg(), profile.to_svg()),
        ("a.profile", earlier.to_json(), profile.to_json()),
    ];
    let strangers = [
        r#"{"name": "overlane-profile", "buffers": [], "ops": []}"#,
        r#"{"displayTimeUnit": "ns", "otherData": {}, "traceEvents": []}"#,
        "<!doctype html><title>Notes</title>",
        r#"<svg xmlns="http://www.w3.org/2000/svg"/>"#,
        "export PATH=/bin",
    ];
    for (name, own, new) in &forms {
        let path = folder.path().join(name);
        let other_forms = forms.iter().map(|form| &*form.1).filter(|text| text != own);
        for text in other_forms.chain(strangers) {
            fs::write(&path, text)?;
            for result in [Profile::check_path(&path), profile.save(&path)] {
                assert_error!(result, ErrorKind::Io { .. }, name, "saved by Overlane");
            }
            assert_eq!(fs::read_to_string(&path)?, text);
        }
        for text in [own, ""] {
            fs::write(&path, text)?;
            profile.save(&path)?;
            assert_eq!(fs::read_to_string(&path)?, *new);
        }
    }
    fs::write(folder.path().join("a.profile"), VERSION_1)?;
    Profile::check_path(folder.path().join("a.profile"))?;
    assert_eq!(fs::read_dir(&folder)?.count(), forms.len());
    Ok(())
}

#[cfg(unix)]
fn saving_replaces_the_file_whole_and_keeps_its_link_and_mode() -> Outcome {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let (folder, profile) = (tempfile::tempdir()?, samples::pipeline(3)?);
    let [file, link] = ["file.svg", "link.svg"].map(|name| folder.path().join(name));
    let old = version_1().load()?.to_svg();
    fs::write(&file, &old)?;
    fs::set_permissions(&file, fs::Permissions::from_mode(0o640))?;
    symlink(&file, &link)?;
    let reader = fs::File::open(&file)?;
    profile.save(&link)?;
    assert_eq!(std::io::read_to_string(reader)?, old);
    assert_eq!(fs::read_to_string(&file)?, profile.to_svg());
    assert!(link.is_symlink() && fs::metadata(&file)?.permissions().mode() & 0o777 == 0o640);
    fs::remove_file(&file)?;
    assert_error!(profile.save(&link), ErrorKind::Io { .. }, "link to nothing");
    Ok(())
}
