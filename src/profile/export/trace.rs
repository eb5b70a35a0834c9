//! Chrome's trace format, which Perfetto reads.

use serde_json::{Value, json};

use super::{KINDS, arena_name, bar_kind, bar_name, rounded, row_arena, row_device, row_name};
use crate::profile::Profile;
use crate::profile::analysis::{Analysis, Role};
use crate::profile::json::encode;
use crate::profile::json_names::JsonCause;
use crate::profile::text::gb_per_s;

impl Profile {
    /// Chrome trace JSON, for Perfetto: a track for each lane, an arrow for each wait between
    /// lanes, and a counter of the live bytes.
    pub fn to_trace(&self) -> String {
        let analysis = self.analysis();
        let mut events = String::new();
        let mut emit = |event: Value| {
            events += if events.is_empty() { "\n" } else { ",\n" };
            events += &encode(&event);
        };
        names(analysis, &mut emit);
        slices(analysis, &mut emit);
        flows(analysis, &mut emit);
        for &(at, bytes) in &analysis.memory.levels {
            emit(json!({
                "ph": "C", "name": "live arena", "pid": HOST, "ts": rounded(at),
                "args": {"bytes": bytes},
            }));
        }
        let about = json!({
            "device": self.device(), "dropped_runs": self.dropped_runs(), "verdict": self.verdict(),
        });
        format!(
            "{{\"displayTimeUnit\":\"ns\",\"otherData\":{about},\"traceEvents\":[{events}\n]}}\n"
        )
    }
}

/// The process id of the host's rows. Each arena gets one of the following ids. Viewers reserve 0.
const HOST: usize = 1;

/// The process and the thread that stand for a row.
fn ids(analysis: &Analysis, row: u32) -> (usize, u32) {
    let arena = row_arena(&analysis.timeline.rows[row as usize]);
    (arena.map_or(HOST, |arena| HOST + 1 + arena), row + 1)
}

fn names(analysis: &Analysis, emit: &mut impl FnMut(Value)) {
    let timeline = &analysis.timeline;
    let mut meta = |what: &str, (pid, tid): (usize, u32), args: Value| {
        emit(json!({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": args}));
    };
    let arenas = (0..timeline.arenas.len()).map(|arena| arena_name(timeline, arena));
    for (pid, name) in (HOST..).zip(["host".to_owned()].into_iter().chain(arenas)) {
        meta("process_name", (pid, 0), json!({"name": name}));
    }
    for (number, row) in (0..).zip(&timeline.rows) {
        let name = row_device(timeline, row)
            .into_iter()
            .fold(row_name(timeline, row), |name, it| format!("device {it}, {name}"));
        meta("thread_name", ids(analysis, number), json!({"name": name}));
        meta("thread_sort_index", ids(analysis, number), json!({"sort_index": number}));
    }
}

fn slices(analysis: &Analysis, emit: &mut impl FnMut(Value)) {
    let Analysis { timeline, path, .. } = analysis;
    let mut critical = vec![false; timeline.bars.len()];
    path.bars.iter().for_each(|&bar| critical[bar as usize] = true);
    for row in &timeline.rows {
        for (at, &number) in row.bars.iter().enumerate() {
            let bar = timeline.bar(number);
            let (pid, tid) = ids(analysis, bar.row);
            let mut event = json!({
                "name": bar_name(timeline, bar), "cat": KINDS[bar_kind(timeline, bar)],
                "pid": pid, "tid": tid, "ts": rounded(bar.start), "args": {"run": bar.run},
            });
            if matches!(bar.role, Role::Op | Role::Submit) {
                // Viewers drop a slice that overlaps its neighbour, as jitter can make it do.
                let next = row.bars.get(at + 1).map_or(bar.end, |&next| timeline.bar(next).start);
                event["ph"] = "X".into();
                event["dur"] = rounded(rounded(bar.end.min(next)) - rounded(bar.start)).into();
            } else {
                (event["ph"], event["s"]) = ("i".into(), "t".into());
            }
            if bar.role == Role::Op {
                let (op, args) = (timeline.op(bar), &mut event["args"]);
                (args["node"], args["critical"]) =
                    (bar.index.into(), critical[number as usize].into());
                if let Some(source) = &op.source {
                    args["source"] = (**source).into();
                }
                if let Some(turns) = bar.turns {
                    args["turns"] = turns.into();
                }
                if op.kind.is_copy() {
                    args["bytes"] = bar.bytes.into();
                    args["GB/s"] = gb_per_s(bar.bytes as f64, bar.length()).into();
                }
            }
            emit(event);
        }
    }
}

fn flows(analysis: &Analysis, emit: &mut impl FnMut(Value)) {
    let Analysis { timeline, holds, .. } = analysis;
    let waits = (0..).zip(timeline.ops()).flat_map(|(number, to)| {
        holds.of(number).waits.iter().map(move |&(from, cause)| (timeline.bar(from), to, cause))
    });
    for (id, (from, to, cause)) in (1u64..).zip(waits.filter(|(from, to, _)| from.row != to.row)) {
        for (phase, bar) in [("s", from), ("f", to)] {
            let (pid, tid) = ids(analysis, bar.row);
            // An arrow binds to the slice at its timestamp. Use the middle, because an end may also
            // belong to a neighbouring slice.
            let ts = rounded(bar.start + bar.length() / 2.0);
            emit(json!({
                "ph": phase, "bp": "e", "id": id, "name": JsonCause(cause), "cat": "wait",
                "pid": pid, "tid": tid, "ts": ts,
            }));
        }
    }
}
