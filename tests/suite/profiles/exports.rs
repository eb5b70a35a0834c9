//! The table, the trace, the picture and the page, as text. tests/page opens them in a browser.

use std::collections::BTreeMap;

use overlane::{Graph, PlanOptions, Profile};
use serde_json::Value;

use super::samples::{self, NAMES};
use crate::harness::{Outcome, Suite};

/// Where the browser's test wants its pages.
const PAGES: &str = "OVERLANE_TEST_PAGES";

pub fn register(suite: &mut Suite) {
    tests!(suite.plain:
        the_table_gives_every_answer,
        the_trace_has_slices_arrows_and_a_memory_counter,
        names_stay_text_in_every_form,
    );
    let name = "profiles::exports::samples_are_saved_for_the_browser";
    if std::env::var_os(PAGES).is_some() {
        suite.plain(name, samples_are_saved_for_the_browser);
    }
}

fn the_table_gives_every_answer() -> Outcome {
    let table = Profile::from_json(samples::VERSION_1)?.to_string();
    for words in [
        "3 runs, 11 ops, streams + replay, on Sample GPU, 2 more runs dropped",
        "wall time             700 µs",
        "upload busy           150 µs  21% of wall, 6.00 MiB at 41.9 GB/s",
        "copies hidden",
        "critical path: compute",
        "idle gaps: a dependency",
    ] {
        assert!(table.contains(words), "`{words}` is not in:\n{table}");
    }
    Ok(())
}

fn events(profile: &Profile, phase: &str) -> Vec<Value> {
    let trace: Value = serde_json::from_str(&profile.to_trace()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter();
    events.filter(|event| event["ph"] == phase).cloned().collect()
}

fn the_trace_has_slices_arrows_and_a_memory_counter() -> Outcome {
    let profile = samples::pipeline(3)?;
    let number = |event: &Value, key: &str| event[key].as_f64().unwrap();
    let slices = events(&profile, "X");
    assert_eq!(slices.len(), 24);
    for slice in &slices {
        let op = profile.ops().find(|op| slice["name"] == op.name()).unwrap();
        assert!((number(slice, "ts") - op.start().as_secs_f64() * 1e6).abs() < 0.01);
        assert!((number(slice, "dur") - op.duration().as_secs_f64() * 1e6).abs() < 0.01);
    }

    // An end of an arrow belongs to the slice around it.
    let ends = |phase| {
        BTreeMap::from_iter(events(&profile, phase).iter().map(|end| {
            let around = slices.iter().find(|slice| {
                let into = number(end, "ts") - number(slice, "ts");
                slice["tid"] == end["tid"] && (0.0..number(slice, "dur")).contains(&into)
            });
            (end["id"].as_u64().unwrap(), around.unwrap()["name"].as_str().unwrap())
        }))
    };
    let (from, to) = (ends("s"), ends("f"));
    let arrows = Vec::from_iter(from.iter().map(|(id, from)| (*from, to[id])));
    assert_eq!(arrows.len(), 16 + 5, "two for each chunk, and the waits to reuse bytes");
    assert!(
        arrows.contains(&("upload x3", "filter 3"))
            && arrows.contains(&("filter 3", "download y3"))
    );

    let levels = Vec::from_iter(events(&profile, "C").iter().map(|c| c["args"]["bytes"].as_u64()));
    assert_eq!(levels.iter().max(), Some(&Some(profile.peak_memory().get())));
    assert_eq!(levels.last(), Some(&Some(0)));

    // The call and the end of three runs, and two wakes.
    assert_eq!(events(&Profile::from_json(samples::VERSION_1)?, "i").len(), 8);
    Ok(())
}

fn names_stay_text_in_every_form() -> Outcome {
    let profile = samples::awkward_names()?;
    let slices = events(&profile, "X");
    assert!(NAMES.iter().all(|name| slices.iter().any(|slice| slice["name"] == *name)));
    let (page, picture) = (profile.to_html(), profile.to_svg());
    assert_eq!((page.matches("<script").count(), page.matches("</script").count()), (2, 2));
    assert!(!picture.contains("<script") && !picture.contains("]]>"));
    for text in [&page, &picture] {
        assert!(!text.contains("<!--") && !text.contains("<img"));
    }
    for text in [page, picture, profile.to_string()] {
        let steers = |c: char| c.is_control() || "\u{2028}\u{2029}\u{202e}\u{ffff}".contains(c);
        assert_eq!(text.chars().find(|&c| c != '\n' && steers(c)), None);
    }
    Ok(())
}

fn samples_are_saved_for_the_browser() -> Outcome {
    let folder = std::path::PathBuf::from(std::env::var(PAGES)?);
    std::fs::create_dir_all(&folder)?;
    let tight = PlanOptions::new().budget(3 * samples::CHUNK_BYTES);
    for (name, profile) in [
        ("pipeline", samples::pipeline(3)?),
        ("budget", samples::chunks()?.plan_with(tight)?.profile()),
        ("inception", samples::branching("inception", 9, 4)?),
        ("wide", samples::branching("wide", 3, 60)?),
        ("large", samples::branching("large", 8334, 6)?),
        ("measured", Profile::from_json(samples::VERSION_1)?),
        ("swelling", samples::swelling([10.0, 20.0, 30.0])?),
        ("costless", samples::swelling([0.0; 3])?),
        ("last-instant", samples::swelling([5.0, 0.0, 0.0])?),
        ("names", samples::awkward_names()?),
        ("empty", Graph::new().plan()?.profile()),
    ] {
        profile.save(folder.join(format!("{name}.html")))?;
        profile.save(folder.join(format!("{name}.svg")))?;
    }
    Ok(())
}
