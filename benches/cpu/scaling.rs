//! The time and memory to build and plan graphs of awkward shapes, at two sizes ten times apart.

use std::process::Command;
use std::time::Instant;

use overlane::{Graph, PlanOptions, Result};
use serde_json::json;

use crate::{Outcome, shapes};

/// Names the one case that a child process measures, so that each has a peak memory of its own.
pub const CASE: &str = "OVERLANE_BENCH_CASE";

type Make = Box<dyn Fn() -> Result<Graph>>;

fn cases() -> Vec<(String, Make, PlanOptions)> {
    let mut all = Vec::<(_, Make, _)>::new();
    for (name, shape) in shapes::ALL {
        for ops in [10_000, 100_000] {
            all.push((format!("{name}-{ops}"), Box::new(move || shape(ops)), PlanOptions::new()));
        }
    }
    for (name, is_in_loop) in [("interleave", false), ("interleave-in-loop", true)] {
        for pixels in [3840 * 216, 3840 * 2160] {
            let make = Box::new(move || shapes::interleave(pixels, is_in_loop));
            all.push((format!("{name}-{pixels}"), make, PlanOptions::new()));
        }
    }
    let make = Box::new(|| shapes::stencil(32_768, 64, 16));
    all.push(("stencil-in-1GiB".into(), make, PlanOptions::new().budget(1u64 << 30)));
    all
}

pub fn measure() -> Outcome {
    for (name, ..) in cases() {
        if !Command::new(std::env::current_exe()?).env(CASE, &name).status()?.success() {
            return Err(format!("{name} failed").into());
        }
    }
    Ok(())
}

pub fn measure_one(name: &str) -> Outcome {
    let (_, make, options) =
        cases().into_iter().find(|case| case.0 == name).ok_or("no such case")?;
    let start = Instant::now();
    let graph = make()?;
    let built = start.elapsed();
    let plan = graph.plan_with(options)?;
    let (planned, peak_mib) = (start.elapsed(), peak_mib());
    plan.check()?;
    let millis = |time: std::time::Duration| time.as_micros() as f64 / 1e3;
    let line = json!({
        "case": format!("scale/{name}"), "build_ms": millis(built), "plan_ms": millis(planned - built),
        "check_ms": millis(start.elapsed() - planned), "peak_mib": peak_mib,
        "nodes": graph.dag().node_count(), "edges": graph.dag().edge_count(),
        "arena": plan.memory().arena.to_string(),
        "fetched": plan.memory().budget.as_ref().map(|it| it.fetched.to_string()),
        "spilled": plan.memory().budget.as_ref().map(|it| it.spilled.to_string()),
    });
    println!("{line}");
    Ok(())
}

/// The most memory that this process has held, where Linux tells it.
fn peak_mib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.trim().strip_suffix(" kB")?.parse::<u64>().ok()? / 1024)
}
