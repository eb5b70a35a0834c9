//! Exports a profile as HTML, SVG or a trace. This file has the labels that they share.

mod page;
mod svg;
mod trace;

use std::borrow::Cow;

use super::analysis::{Bar, Role, Row, Timeline, Track};
use super::text::name;

/// The colours of the page and the picture, for light and dark.
const PALETTE: &str = include_str!("palette.css");

fn bar_name<'a>(timeline: &'a Timeline, bar: &Bar) -> Cow<'a, str> {
    match bar.role {
        Role::Op => Cow::Borrowed(&timeline.op(bar).name),
        Role::Call => "run called".into(),
        Role::Submit if timeline.run(bar).outline.segments.len() == 1 => "submit".into(),
        Role::Submit => format!("submit segment {}", bar.index).into(),
        Role::Seen => "end seen".into(),
        Role::Woke => "future woke".into(),
    }
}

/// What a bar is coloured by: its op's kind, or the host.
fn bar_kind(timeline: &Timeline, bar: &Bar) -> usize {
    match bar.role {
        Role::Op => timeline.op(bar).kind as usize,
        _ => KINDS.len() - 1,
    }
}

/// By [`bar_kind`]. With hyphens for spaces, they name the palette's colours.
const KINDS: [&str; 8] =
    ["compute", "upload", "download", "device copy", "host task", "sync", "collective", "host"];

fn row_name(timeline: &Timeline, row: &Row) -> String {
    match row.track {
        Track::Moments => "host".to_owned(),
        Track::Submissions => "submitting".to_owned(),
        Track::Tasks => "tasks, gates".to_owned(),
        Track::Lane { .. } => timeline.op(timeline.bar(row.bars[0])).lane_name(),
    }
}

/// The arena that a row is a lane of.
fn row_arena(row: &Row) -> Option<usize> {
    match row.track {
        Track::Lane { arena, .. } => Some(arena as usize),
        _ => None,
    }
}

/// The device that a row is a lane of, if its program has several.
fn row_device(timeline: &Timeline, row: &Row) -> Option<u32> {
    let Track::Lane { device, .. } = row.track else { return None };
    (timeline.run(timeline.bar(row.bars[0])).outline.more_devices > 0).then_some(device)
}

fn arena_name(timeline: &Timeline, arena: usize) -> String {
    let run = &timeline.runs[timeline.arenas[arena][0] as usize];
    format!("{}, arena {}", name(&run.outline.graph), run.arena)
}

/// The heading above the first row of each arena or device, if there are several to tell apart.
fn row_heading(timeline: &Timeline, row: usize) -> Option<String> {
    let group = |row: usize| {
        Some((row_arena(&timeline.rows[row])?, row_device(timeline, &timeline.rows[row])))
    };
    let (arena, device) =
        group(row).filter(|&own| row.checked_sub(1).and_then(group) != Some(own))?;
    let parts = [
        (timeline.arenas.len() > 1).then(|| arena_name(timeline, arena)),
        device.map(|it| format!("device {it}")),
    ];
    parts.into_iter().flatten().reduce(|arena, device| format!("{arena}, {device}"))
}

/// Rounds microseconds to the nanosecond, which keeps numbers short.
fn rounded(us: f64) -> f64 {
    (us * 1e3).round() / 1e3
}
