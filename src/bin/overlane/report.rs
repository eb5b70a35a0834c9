//! Prints a plan for people to read, in a screen or so however large the graph is.

use std::io::{self, Write};
use std::time::Duration;

use overlane::Plan;
use overlane::petgraph::graph::NodeIndex;

use crate::Outcome;
use crate::printable::printable;

const MAX_LANES_SHOWN: usize = 8;
const MAX_NAMES_SHOWN: usize = 4;
const MAX_NAME_CHARS: usize = 24;

pub fn print(outcome: &Outcome, out: &mut impl Write) -> io::Result<()> {
    let (plan, lanes) = (outcome.plan, outcome.plan.lanes());
    let name = outcome.file.name().map(|name| format!("{}: ", short(name))).unwrap_or_default();
    let (ops, waits) = (lanes.iter().map(Vec::len).sum(), plan.waits().len());
    let [ops, lane_count, waits] =
        [(ops, "op"), (lanes.len(), "lane"), (waits, "wait")].map(|(n, noun)| counted(n, noun));
    writeln!(out, "{name}{ops} on {lane_count}, with {waits}\n")?;

    let (makespan, critical_path) = (plan.makespan(), plan.critical_path());
    let against = match makespan.saturating_sub(critical_path) {
        Duration::ZERO => "which is the critical path".to_owned(),
        over => format!("{} over the critical path of {}", time(over), time(critical_path)),
    };
    writeln!(out, "makespan      {}, {against}", time(makespan))?;
    for (index, lane) in lanes.iter().enumerate().take(MAX_LANES_SHOWN) {
        let device = match plan.memory().devices.len() {
            1 => String::new(),
            _ => format!("on device {}, ", plan.dag()[lane[0]].device()),
        };
        writeln!(
            out,
            "  lane {index:<6} {device}{}: {}",
            counted(lane.len(), "op"),
            names(plan, lane)
        )?;
    }
    if let Some(more @ 1..) = lanes.len().checked_sub(MAX_LANES_SHOWN) {
        writeln!(out, "  and {}", counted(more, "more lane"))?;
    }
    writeln!(out, "\n{}", plan.memory())?;

    if let Some((rehearsal, device)) = outcome.run {
        writeln!(out, "\nrehearsed on  {device}")?;
        writeln!(out, "  took        {}, with inputs and outputs", time(rehearsal.elapsed))?;
        writeln!(out, "  peak        {} tracked on the device", rehearsal.peak)?;
        writeln!(out, "  digest      {}", rehearsal.digest)?;
    }
    outcome.profile.iter().try_for_each(|profile| writeln!(out, "\n{profile}"))
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn time(time: Duration) -> String {
    if time.is_zero() { "0µs".to_owned() } else { format!("{time:.2?}") }
}

fn short(name: &str) -> String {
    match name.char_indices().nth(MAX_NAME_CHARS) {
        Some((end, _)) => printable(&name[..end]) + "...",
        None => printable(name),
    }
}

fn names(plan: &Plan, ops: &[NodeIndex]) -> String {
    let shown = ops.iter().take(MAX_NAMES_SHOWN).map(|&op| short(plan.dag()[op].name()));
    let more = (ops.len() > MAX_NAMES_SHOWN).then(|| "...".to_owned());
    shown.chain(more).collect::<Vec<_>>().join(", ")
}
