//! The analysis, on timelines whose answers are worked out here.

use overlane::Profile;
use overlane::profile::{Bound, Cause, OpKind};
use serde_json::{Value, json};

use super::sketch::Sketch;
use super::us;
use crate::harness::{Outcome, Suite};

pub fn register(suite: &mut Suite) {
    tests!(suite.plain:
               busy_time_is_a_union_and_only_copies_under_compute_are_hidden,
               a_copy_that_follows_a_length_has_the_rate_of_its_real_bytes,
               the_critical_path_follows_what_ended_last,
               a_wait_for_arena_bytes_is_named,
               a_dependency_stuck_in_a_queue_is_blamed_on_its_lane,
               a_slow_submission_is_blamed_on_the_host,
               a_late_start_after_submission_is_blamed_on_the_device,
               lanes_that_take_turns_on_an_engine_are_busy,
        a_host_task_holds_the_segment_after_it,
               runs_wait_for_their_arena_or_for_their_call,
               runs_in_two_arenas_overlap,
               a_microsecond_of_jitter_is_no_overlap_and_no_gap,
               skipped_and_hidden_ops_are_in_no_figure,
               the_time_of_hidden_stages_is_not_blamed_on_the_host,
    buffers_live_from_their_first_op_to_their_last,
               nothing_and_no_time_have_answers_too,
           );
}

const COMPUTE: Bound = Bound::Ops(OpKind::Compute);

fn path(profile: &Profile) -> Vec<&str> {
    profile.critical_path().map(|op| op.name()).collect()
}

fn parts(profile: &Profile) -> Vec<(Bound, u128)> {
    profile.critical_parts().map(|(bound, time)| (bound, time.as_micros())).collect()
}

/// The op after each gap, the gap's start and length, and its cause.
fn gaps(profile: &Profile) -> Vec<(&str, u128, u128, Cause)> {
    let gaps = profile.gaps();
    gaps.map(|g| (g.before().name(), g.start().as_micros(), g.duration().as_micros(), g.cause()))
        .collect()
}

fn busy_time_is_a_union_and_only_copies_under_compute_are_hidden() -> Outcome {
    let profile = Sketch::new()
        .op("a", "compute", 0, 1020.0, 1060.0)
        .op("b", "compute", 1, 1040.0, 1070.0)
        .op("c", "compute", 1, 1090.0, 1100.0)
        .op("up", "upload", 2, 1000.0, 1050.0)
        .op("down", "download", 3, 1065.0, 1095.0)
        .load()?;
    assert_eq!(profile.wall(), us(100));
    let kinds = [OpKind::Compute, OpKind::Upload, OpKind::Download, OpKind::HostTask];
    assert_eq!(kinds.map(|kind| profile.busy(kind)), [50 + 10, 50, 30, 0].map(us));
    // The upload from 20 to 50; the download from 65 to 70 and from 90 to 95.
    assert_eq!(profile.hidden_share(), Some((30.0 + 5.0 + 5.0) / 80.0));
    Ok(())
}

fn a_copy_that_follows_a_length_has_the_rate_of_its_real_bytes() -> Outcome {
    let profile = (Sketch::new().op("whole", "upload", 0, 0.0, 100.0).with("bytes", 5_000_000))
        .op("part", "upload", 0, 100.0, 150.0)
        .with("bytes", 5_000_000)
        .op("kernel", "compute", 1, 0.0, 10.0)
        .set("/runs/0/bytes", json!([[1, 1_000_000]]))
        .load()?;
    let rates = Vec::from_iter(profile.ops().map(|op| op.gb_per_s()));
    assert_eq!(rates, [Some(50.0), Some(20.0), None]);
    assert!(profile.to_string().contains("5.72 MiB at 40.0 GB/s"), "{profile}");
    // The second upload queues for the link, which more lanes would not change.
    assert_eq!(
        profile.verdict(),
        "Uploads bound the run, with 100% of the critical path, mostly in `whole`."
    );
    Ok(())
}

fn the_critical_path_follows_what_ended_last() -> Outcome {
    let profile = (Sketch::new().op("up", "upload", 0, 0.0, 10.0))
        .op("quick", "compute", 1, 10.0, 30.0)
        .after("up")
        .op("slow", "compute", 2, 10.0, 80.0)
        .after("up")
        .op("join", "compute", 1, 80.0, 100.0)
        .after("slow")
        .load()?;
    assert_eq!(path(&profile), ["up", "slow", "join"]);
    assert_eq!(parts(&profile), [(COMPUTE, 90), (Bound::Ops(OpKind::Upload), 10)]);
    let expected = [("quick", 0, 10), ("join", 30, 50), ("slow", 0, 10)];
    assert_eq!(gaps(&profile), expected.map(|(op, at, long)| (op, at, long, Cause::Dependency)));
    assert_eq!(
        profile.verdict(),
        "Compute bounds the run, with 90% of the critical path, mostly in `slow`."
    );
    Ok(())
}

fn a_wait_for_arena_bytes_is_named() -> Outcome {
    let profile = (Sketch::new().op("reader", "compute", 0, 0.0, 60.0))
        .op("next", "upload", 1, 60.0, 100.0)
        .waits("reader", "arena_reuse")
        .load()?;
    assert_eq!(gaps(&profile), [("next", 0, 60, Cause::ArenaReuse)]);
    assert!(profile.verdict().ends_with("for 60% of it, arena reuse held ops that were ready."));
    Ok(())
}

fn a_dependency_stuck_in_a_queue_is_blamed_on_its_lane() -> Outcome {
    let behind = |until: f64| {
        (Sketch::new().op("other", "compute", 0, 0.0, until))
            .op("needed", "compute", 0, until, 100.0)
            .op("user", "compute", 1, 100.0, 110.0)
            .after("needed")
            .load()
    };
    assert_eq!(gaps(&behind(80.0)?), [("user", 0, 100, Cause::BusyLane)]);
    assert_eq!(gaps(&behind(20.0)?), [("user", 0, 100, Cause::Dependency)]);
    assert_eq!(path(&behind(80.0)?), ["other", "needed", "user"]);
    Ok(())
}

fn two_short_ops() -> Sketch {
    Sketch::new().op("a", "compute", 0, 10.0, 15.0).op("b", "compute", 0, 80.0, 90.0).after("a")
}

fn a_slow_submission_is_blamed_on_the_host() -> Outcome {
    let profile = two_short_ops().host(0.0, &[(5.0, 78.0)], 100.0).load()?;
    assert_eq!(gaps(&profile), [("a", 0, 10, Cause::Host), ("b", 15, 65, Cause::Host)]);
    // Before a, from a until all was submitted, and after b.
    assert_eq!(parts(&profile), [(Bound::Host, 10 + 63 + 10), (COMPUTE, 15), (Bound::Device, 2)]);
    assert_eq!(profile.verdict(), "The host bounds the run, with 83% of the critical path.");
    Ok(())
}

fn a_late_start_after_submission_is_blamed_on_the_device() -> Outcome {
    let profile = two_short_ops().host(0.0, &[(5.0, 8.0)], 100.0).load()?;
    assert_eq!(gaps(&profile), [("a", 0, 10, Cause::Host), ("b", 15, 65, Cause::Device)]);
    assert_eq!(parts(&profile), [(Bound::Device, 2 + 65), (Bound::Host, 8 + 10), (COMPUTE, 15)]);
    Ok(())
}

fn lanes_that_take_turns_on_an_engine_are_busy() -> Outcome {
    let profile = (Sketch::new().op("first", "compute", 0, 0.0, 60.0))
        .op("second", "compute", 1, 62.0, 100.0)
        .host(0.0, &[(0.0, 5.0)], 100.0)
        .load()?;
    assert_eq!(gaps(&profile), [("second", 0, 62, Cause::BusyLane)]);
    assert_eq!(parts(&profile), [(COMPUTE, 98), (Bound::Device, 2)]);
    assert_eq!(path(&profile), ["first", "second"]);
    assert!(profile.ops().all(|op| op.waited_for().len() == 0));
    Ok(())
}

fn a_host_task_holds_the_segment_after_it() -> Outcome {
    let profile = (Sketch::new().op("down", "download", 0, 0.0, 10.0))
        .op("task", "host_task", 9, 12.0, 80.0)
        .with("lane", Value::Null)
        .with("segment", 1)
        .op("up", "upload", 1, 85.0, 100.0)
        .with("segment", 2)
        .set("/programs/0/segments", json!([[], [0], [1]]))
        .host(0.0, &[(0.0, 0.0), (11.0, 11.0), (82.0, 85.0)], 100.0)
        .load()?;
    assert_eq!(path(&profile), ["down", "task", "up"]);
    assert_eq!(gaps(&profile), [("up", 0, 85, Cause::Host)]);
    assert_eq!(parts(&profile)[0], (Bound::Ops(OpKind::HostTask), 68));
    assert_eq!(parts(&profile)[3], (Bound::Host, 2 + 5));
    Ok(())
}

/// An upload of 10 µs and a kernel of 40, at 0 and again at `start`.
fn twice(arena: u32, called: f64, start: f64) -> overlane::Result<Profile> {
    let second = json!({
        "program": 0, "mode": "replay", "arena": arena,
        "ops": [[start, start + 10.0], [start + 10.0, start + 50.0]],
        "host": {"called": called, "submitted": [[called, called]], "seen": start + 50.0},
    });
    (Sketch::new().op("up", "upload", 0, 0.0, 10.0).op("f", "compute", 1, 10.0, 50.0).after("up"))
        .host(0.0, &[(0.0, 0.0)], 50.0)
        .set("/runs/-", second)
        .load()
}

fn runs_wait_for_their_arena_or_for_their_call() -> Outcome {
    let queued = twice(0, 1.0, 50.0)?;
    assert_eq!(gaps(&queued)[0], ("up", 10, 40, Cause::ArenaReuse));
    assert_eq!(path(&queued), ["up", "f", "up", "f"]);

    let late = twice(0, 200.0, 200.0)?;
    assert_eq!(gaps(&late)[0], ("up", 10, 190, Cause::Host));
    assert_eq!(path(&late), ["up", "f", "up", "f"]);
    assert_eq!(parts(&late)[..2], [(Bound::Host, 150), (COMPUTE, 80)]);
    Ok(())
}

fn runs_in_two_arenas_overlap() -> Outcome {
    let profile = twice(1, 20.0, 20.0)?;
    assert_eq!((profile.wall(), profile.busy(OpKind::Compute)), (us(70), us(60)));
    assert_eq!(profile.hidden_share(), Some(0.5));
    assert!(profile.ops().all(|op| op.waited_for().all(|w| w.0.run().index() == op.run().index())));
    Ok(())
}

fn a_microsecond_of_jitter_is_no_overlap_and_no_gap() -> Outcome {
    let profile = (Sketch::new().op("up", "upload", 0, 0.0, 51.0))
        .op("f", "compute", 0, 50.0, 99.0)
        .op("down", "download", 0, 100.0, 150.0)
        .load()?;
    assert_eq!((profile.hidden_share(), gaps(&profile)), (Some(0.0), vec![]));
    assert_eq!(path(&profile), ["up", "f", "down"]);
    assert_eq!(parts(&profile).iter().map(|part| part.1).sum::<u128>(), 150);
    assert_eq!(profile.to_svg().matches(">lane 0<").count(), 1);

    // Of two that end as good as together, the dependency is the one that matters.
    let tie = (Sketch::new().op("needed", "compute", 0, 0.0, 50.0))
        .op("ahead", "compute", 1, 0.0, 50.5)
        .op("f", "compute", 1, 51.0, 60.0)
        .after("needed");
    assert_eq!(path(&tie.load()?), ["needed", "f"]);
    Ok(())
}

fn skipped_and_hidden_ops_are_in_no_figure() -> Outcome {
    let profile = (Sketch::new().op("a", "compute", 0, 0.0, 10.0))
        .op("skipped", "upload", 1, 0.0, 0.0)
        .after("a")
        .set("/runs/0/ops/1", Value::Null)
        .op("b", "compute", 2, 10.0, 20.0)
        .after("skipped")
        .op("hidden", "download", 3, 5.0, 500.0)
        .with("hidden", true)
        .load()?;
    assert_eq!(Vec::from_iter(profile.ops().map(|op| op.node().index())), [0, 2]);
    assert_eq!((profile.wall(), profile.hidden_share()), (us(20), None));
    assert_eq!(path(&profile), ["a", "b"]);
    Ok(())
}

fn the_time_of_hidden_stages_is_not_blamed_on_the_host() -> Outcome {
    let profile = (Sketch::new().op("input", "upload", 1, 5.0, 900.0).with("hidden", true))
        .op("f", "compute", 0, 915.0, 1010.0)
        .with("segment", 1)
        .op("output", "download", 2, 1020.0, 1900.0)
        .with("hidden", true)
        .with("segment", 2)
        .set("/programs/0/segments", json!([[], [0], [1]]))
        .host(0.0, &[(1.0, 4.0), (910.0, 915.0), (1015.0, 1018.0)], 1910.0)
        .load()?;
    assert_eq!(parts(&profile), [(COMPUTE, 95), (Bound::Host, 5)]);
    Ok(())
}

fn buffers_live_from_their_first_op_to_their_last() -> Outcome {
    let peak = |input_stays: bool| {
        let buffers = json!([
            {"name": "x", "offset": 0, "bytes": 256, "ops": [0], "to_end": input_stays},
            {"name": "y", "offset": 256, "bytes": 512, "ops": [0, 1]},
            {"name": "z", "offset": 768, "bytes": 1024, "ops": [1]},
        ]);
        let sketch = two_short_ops().set("/programs/0/buffers", buffers);
        sketch.set("/programs/0/arena_bytes", json!(4096)).load().unwrap().peak_memory().get()
    };
    assert_eq!([peak(false), peak(true)], [512 + 1024, 256 + 512 + 1024]);
    Ok(())
}

fn nothing_and_no_time_have_answers_too() -> Outcome {
    let instants = Sketch::new().op("a", "upload", 0, 5.0, 5.0).with("bytes", 8);
    let instants = instants.op("b", "sync", 1, 5.0, 5.0).after("a");
    assert_eq!(path(&instants.load()?), ["a", "b"]);
    for sketch in [Sketch::new().set("/runs", json!([])), Sketch::new(), instants] {
        let profile = sketch.load()?;
        assert_eq!((profile.wall(), profile.bound(), profile.hidden_share()), (us(0), None, None));
        assert_eq!((&*profile.verdict(), profile.gaps().len()), ("Nothing took any time.", 0));
        assert!(profile.ops().all(|op| op.gb_per_s().is_none()));
        for text in [profile.to_string(), profile.to_svg(), profile.to_trace()] {
            assert!(!text.contains("NaN") && !text.contains("inf"), "{text}");
        }
    }
    Ok(())
}
