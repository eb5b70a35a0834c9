//! How good the plans are for a folder of instances, beside those made with no search.
//!
//! A `.json` file is a graph file. A `.csv` file is a packing instance in MiniMalloc's form: a header,
//! then `id,lower,upper,size` for each buffer, which is live over `lower..upper`.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use overlane::{GraphFile, PlanOptions};
use serde_json::json;

use crate::Outcome;

/// A chain with an op for each time at which some buffer's life starts.
fn packing_as_graph(csv: &str) -> Outcome<String> {
    let mut rows = Vec::new();
    for line in csv.lines().skip(1).filter(|line| !line.trim().is_empty()) {
        let numbers = line.split(',').skip(1).map(|field| field.trim().parse());
        let numbers = numbers.collect::<Result<Vec<u64>, _>>()?;
        rows.push(<[u64; 3]>::try_from(numbers).map_err(|_| format!("not four fields: {line}"))?);
    }
    let times = Vec::from_iter(BTreeSet::from_iter(rows.iter().map(|row| row[0])));
    let (mut writes, mut reads) = (vec![Vec::new(); times.len()], vec![Vec::new(); times.len()]);
    for (buffer, &[lower, upper, _]) in rows.iter().enumerate() {
        let [first, end] = [lower, upper].map(|time| times.partition_point(|&other| other < time));
        writes[first].push(buffer.to_string());
        if end > first + 1 {
            reads[end - 1].push(buffer.to_string());
        }
    }
    let buffers =
        rows.iter().enumerate().map(|(at, row)| json!({"name": at.to_string(), "bytes": row[2]}));
    let ops = (0..times.len()).map(|at| {
        let after = Vec::from_iter(at.checked_sub(1).map(|before| format!("t{before}")));
        json!({"name": format!("t{at}"), "reads": reads[at], "writes": writes[at], "after": after})
    });
    Ok(json!({"buffers": Vec::from_iter(buffers), "ops": Vec::from_iter(ops)}).to_string())
}

fn report(path: &Path, file: &GraphFile, lanes: usize, effort: Option<u64>) -> Outcome {
    let options = PlanOptions::new().lanes(lanes);
    let plain = file.plan(options.clone().effort(Duration::ZERO))?;
    let start = Instant::now();
    let plan =
        file.plan(effort.map(Duration::from_secs).into_iter().fold(options, PlanOptions::effort))?;
    let seconds = start.elapsed().as_secs_f64();
    plan.check()?;
    let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
    let line = json!({
        "case": path.file_name().map(|name| name.to_string_lossy()), "lanes": lanes, "effort": effort,
        "seconds": (seconds * 1e3).round() / 1e3, "waits": plan.waits().len(),
        "arena_bytes": plan.memory().arena.get(), "lower_bound_bytes": plan.memory().lower_bound.get(),
        "makespan_us": micros(plan.makespan()), "critical_path_us": micros(plan.critical_path()),
        "baseline": "no search", "baseline_arena_bytes": plain.memory().arena.get(),
        "baseline_makespan_us": micros(plain.makespan()),
    });
    println!("{line}");
    Ok(())
}

fn measure_file(path: &Path) -> Outcome {
    let (contents, settings) = match path.extension().and_then(|it| it.to_str()) {
        Some("csv") => (
            packing_as_graph(&std::fs::read_to_string(path)?)?.into_bytes(),
            &[(1, None), (1, Some(10))][..],
        ),
        Some("json") => (
            std::fs::read(path)?,
            &[(1, None), (8, None), (2, Some(1)), (4, Some(1)), (8, Some(1)), (16, Some(1))][..],
        ),
        _ => return Ok(()),
    };
    let file = GraphFile::parse(&contents)?;
    settings.iter().try_for_each(|&(lanes, effort)| report(path, &file, lanes, effort))
}

pub fn measure(folder: &Path) -> Outcome {
    let entries =
        std::fs::read_dir(folder).map_err(|error| format!("{}: {error}", folder.display()))?;
    let paths = entries.map(|entry| Ok(entry?.path())).collect::<Outcome<BTreeSet<_>>>()?;
    paths.iter().try_for_each(|path| {
        measure_file(path).map_err(|error| format!("{}: {error}", path.display()).into())
    })
}
