//! The peak of live memory: its size, its time and its buffers.

use overlane::{Graph, GraphFile, PlanOptions, Profile, ops};
use serde_json::{Value, json};

use super::samples;
use super::sketch::Sketch;
use crate::harness::{Outcome, Suite};
use crate::random::Case;
use crate::regions::always;

pub fn register(suite: &mut Suite) {
    tests!(suite.plain:
        the_table_gives_the_time_the_op_and_the_buffers_of_the_peak,
        ops_with_no_cost_have_the_peak_that_they_have_with_a_small_one,
        a_buffer_counts_in_every_form_if_its_ops_take_no_time,
        ops_at_one_time_are_ordered_through_segments_and_skipped_ops,
        the_arena_includes_the_task_lists,
    );
}

fn the_table_gives_the_time_the_op_and_the_buffers_of_the_peak() -> Outcome {
    let table = samples::swelling([10.0, 20.0, 30.0])?.to_string();
    for words in [
        "peak memory         1.00 MiB  at 10.0 µs, of 1.00 MiB in arenas",
        "live at the peak: at 10.0 µs, when `expand` starts",
        "\n  1.00 MiB  10.0 µs to 60.0 µs  large\n  2.00 KiB  0 µs to 30.0 µs     small",
    ] {
        assert!(table.contains(words), "`{words}` is not in:\n{table}");
    }
    Ok(())
}

fn ops_with_no_cost_have_the_peak_that_they_have_with_a_small_one() -> Outcome {
    for seed in 0..30 {
        let mut file: Value = serde_json::from_str(&Case::new(seed).graph.to_json()?)?;
        file["ops"].as_array_mut().unwrap().iter_mut().for_each(|op| op["cost_us"] = json!(1));
        let options = PlanOptions::new().lanes(1 + seed as usize % 4);
        let timed = GraphFile::parse(file.to_string().as_bytes())?.plan(options)?.profile();
        let mut saved: Value = serde_json::from_str(&timed.to_json())?;
        let spans = saved["runs"][0]["ops"].as_array_mut().unwrap();
        spans.iter_mut().filter(|span| !span.is_null()).for_each(|span| *span = json!([0, 0]));
        assert_eq!(Sketch(saved).load()?.peak_memory(), timed.peak_memory(), "seed {seed}");
    }
    Ok(())
}

fn a_buffer_counts_in_every_form_if_its_ops_take_no_time() -> Outcome {
    for costs in [[0.0, 0.0, 0.0], [5.0, 0.0, 0.0], [0.0, 0.0, 5.0], [0.0, 5.0, 0.0]] {
        let profile = samples::swelling(costs)?;
        let bytes = (1 << 20) + 2048;
        assert_eq!(profile.peak_memory().get(), bytes, "{costs:?}");
        assert!(profile.to_string().contains("when `expand` starts"), "{profile}");
        assert!(profile.to_trace().contains(&format!(r#"{{"bytes":{bytes}}}"#)), "{costs:?}");
        assert!(profile.to_svg().contains(">peak 1.00 MiB at "), "{costs:?}");
    }
    let verdict = samples::swelling([0.0; 3])?.verdict();
    assert_eq!(verdict, "Nothing took any time, as no op has a cost.");
    Ok(())
}

fn ops_at_one_time_are_ordered_through_segments_and_skipped_ops() -> Outcome {
    let peak = |sketch: Sketch| {
        let buffers = json!([
            {"name": "x", "offset": 0, "bytes": 256, "ops": [0]},
            {"name": "y", "offset": 256, "bytes": 512, "ops": [2]},
        ]);
        let sketch = sketch.set("/programs/0/buffers", buffers);
        sketch.set("/programs/0/arena_bytes", json!(4096)).load().unwrap().peak_memory().get()
    };
    let unordered = || {
        (Sketch::new().op("a", "compute", 0, 7.0, 7.0))
            .op("skipped", "compute", 1, 7.0, 7.0)
            .after("a")
            .set("/runs/0/ops/1", Value::Null)
            .op("b", "compute", 2, 7.0, 7.0)
    };
    assert_eq!(peak(unordered()), 256 + 512);
    assert_eq!(peak(unordered().after("skipped")), 512);
    let segments = json!([[], [0]]);
    assert_eq!(peak(unordered().with("segment", 1).set("/programs/0/segments", segments)), 512);
    Ok(())
}

fn the_arena_includes_the_task_lists() -> Outcome {
    let mut graph = Graph::new();
    let x = graph.output::<f32>("x", 64);
    graph.add(ops::fill(x, 1.0))?;
    for _ in 0..8 {
        graph.add(ops::scale(x, 2.0))?;
    }
    let plan = graph.plan_with(always())?;
    let memory = plan.memory();
    assert!(memory.task_lists.get() > 0);
    let profile = Profile::from_json(&plan.profile().to_json())?;
    assert_eq!(profile.peak_memory(), memory.arena);
    let table = profile.to_string();
    assert!(table.contains(&format!("of {} in arenas", memory.arena)), "{table}");
    assert!(table.contains("task lists"), "{table}");
    Ok(())
}
