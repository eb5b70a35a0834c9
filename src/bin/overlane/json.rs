//! Prints a plan as JSON, straight from the plan to the output.

use std::collections::HashSet;
use std::io::{self, Write};
use std::time::Duration;

use overlane::Bytes;
use overlane::petgraph::graph::NodeIndex;

use crate::Outcome;
use crate::printable::steers;

pub fn print<W: Write>(outcome: &Outcome, out: &mut W) -> io::Result<()> {
    let (plan, memory) = (outcome.plan, outcome.plan.memory());
    writeln!(out, "{{")?;
    if let Some((rehearsal, device)) = outcome.run {
        writeln!(out, r#"  "digest": "{}","#, rehearsal.digest)?;
        writeln!(out, r#"  "device": "{}","#, device.id)?;
        size(out, "peak", rehearsal.peak)?;
        writeln!(out, r#"  "elapsed_us": {:?},"#, micros(rehearsal.elapsed))?;
    }
    let sizes = [
        ("arena", memory.arena),
        ("lower_bound", memory.lower_bound),
        ("bound_for_any_lanes", memory.bound_for_any_lanes),
        ("min_budget", memory.min_budget),
        ("without_reuse", memory.without_reuse),
        ("frame", memory.frame),
        ("spill", memory.spill),
    ];
    sizes.into_iter().try_for_each(|(key, bytes)| size(out, key, bytes))?;
    if let Some(budget) = &memory.budget {
        let sizes = [
            ("budget", budget.limit),
            ("unbounded", budget.unbounded),
            ("spilled", budget.spilled),
            ("fetched", budget.fetched),
        ];
        sizes.into_iter().try_for_each(|(key, bytes)| size(out, key, bytes))?;
        writeln!(out, r#"  "delay_us": {:?},"#, micros(budget.delay))?;
    }
    writeln!(out, r#"  "makespan_us": {:?},"#, micros(plan.makespan()))?;
    writeln!(out, r#"  "critical_path_us": {:?},"#, micros(plan.critical_path()))?;

    // Lanes and waits visit ops in scattered order, so first pack the escaped names together.
    let (mut names, mut bounds) = (Vec::new(), vec![0]);
    for op in plan.dag().node_weights() {
        string(&mut names, op.name())?;
        bounds.push(names.len());
    }
    let ops = |out: &mut W, ops: &[NodeIndex]| {
        out.write_all(b"[")?;
        for (nth, &op) in ops.iter().enumerate() {
            out.write_all(if nth == 0 { b"" } else { b", " })?;
            out.write_all(&names[bounds[op.index()]..bounds[op.index() + 1]])?;
        }
        out.write_all(b"]")
    };
    lines(out, ("lanes", "[", "],"), plan.lanes(), |out, lane| ops(out, &lane))?;
    lines(out, ("waits", "[", "],"), plan.waits(), |out, (first, second)| {
        ops(out, &[first, second])
    })?;
    if memory.devices.len() > 1 {
        let lanes = plan.lanes();
        lines(
            out,
            ("devices", "[", "],"),
            memory.devices.iter().enumerate(),
            |out, (device, it)| {
                let own = Vec::from_iter(
                    (0..lanes.len()).filter(|&lane| plan.dag()[lanes[lane][0]].device() == device),
                );
                write!(
                    out,
                    r#"{{"arena_bytes": {}, "lower_bound_bytes": {}, "lanes": {own:?}}}"#,
                    it.arena.get(),
                    it.lower_bound.get()
                )
            },
        )?;
    }
    // Only a budget or another device gives a buffer further placements.
    let is_simple = memory.budget.is_none() && memory.devices.len() == 1;
    let (placements, mut seen) = (plan.placements(), HashSet::new());
    let firsts = placements.iter().filter(|place| is_simple || seen.insert(&place.buffer));
    lines(out, ("offsets", "{", "}"), firsts, |out, placement| {
        string(out, &placement.buffer)?;
        write!(out, ": {}", placement.offset.get())
    })?;
    writeln!(out, "}}")
}

fn size(out: &mut impl Write, key: &str, bytes: Bytes) -> io::Result<()> {
    writeln!(out, r#"  "{key}_bytes": {},"#, bytes.get())
}

fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

/// Writes a key whose value is an array or an object, with one item on each line.
fn lines<W: Write, T>(
    out: &mut W,
    (key, open, close): (&str, &str, &str),
    items: impl IntoIterator<Item = T>,
    item: impl Fn(&mut W, T) -> io::Result<()>,
) -> io::Result<()> {
    write!(out, r#"  "{key}": {open}"#)?;
    let mut is_empty = true;
    for next in items {
        out.write_all(if std::mem::take(&mut is_empty) { b"\n    " } else { b",\n    " })?;
        item(out, next)?;
    }
    writeln!(out, "{}{close}", if is_empty { "" } else { "\n  " })
}

/// Writes a JSON string. Terminal control characters are escaped even where JSON allows them.
fn string(out: &mut impl Write, text: &str) -> io::Result<()> {
    out.write_all(b"\"")?;
    let mut start = 0;
    for (at, special) in text.char_indices().filter(|&(_, c)| steers(c) || c == '"' || c == '\\') {
        out.write_all(&text.as_bytes()[start..at])?;
        match steers(special) {
            true => write!(out, "\\u{:04x}", u32::from(special))?,
            false => write!(out, "\\{special}")?,
        }
        start = at + special.len_utf8();
    }
    out.write_all(&text.as_bytes()[start..])?;
    out.write_all(b"\"")
}
