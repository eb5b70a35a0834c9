//! A profile's summary as text of bounded length, for the terminal, the HTML page and the SVG.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::Profile;
use super::analysis::{Analysis, Bound, Idle};
use super::outline::{Cause, OpKind};
use super::text::{count, name, percent, rate, time};
use crate::base::bytes::Bytes;

/// The most lines in a list.
const LINES: usize = 5;
/// The verdict mentions ready ops that were held up for at least this share of the wall time.
const NOTABLE: f64 = 0.2;

#[derive(Serialize)]
pub(super) struct Digest {
    pub title: String,
    pub about: String,
    pub verdict: String,
    pub figures: Vec<Figure>,
    pub lists: Vec<List>,
}

#[derive(Serialize)]
pub(super) struct Figure {
    pub label: String,
    pub value: String,
    pub note: String,
}

#[derive(Serialize)]
pub(super) struct List {
    title: String,
    note: String,
    lines: Vec<Line>,
    /// How many lines were left out.
    more: usize,
}

#[derive(Serialize)]
struct Line {
    bar: u32,
    time: String,
    detail: String,
    name: String,
}

impl Digest {
    pub fn new(profile: &Profile) -> Self {
        let analysis = profile.analysis();
        let runs = &analysis.timeline.runs;
        let graphs = first_few(runs.iter().map(|run| &*run.outline.graph), name);
        let modes = first_few(runs.iter().map(|run| run.mode), |mode| mode.to_string());
        let mut about = vec![count(runs.len(), "run"), count(analysis.timeline.ops().len(), "op")];
        about.extend((!runs.is_empty()).then_some(modes));
        about.extend(profile.device().map(|device| format!("on {}", name(device))));
        let dropped = profile.dropped_runs();
        about.extend((dropped > 0).then(|| format!("{} dropped", count(dropped, "more run"))));
        let lists = [path(analysis), copies(analysis), gaps(analysis)];
        Self {
            title: if runs.is_empty() { "empty profile".to_owned() } else { graphs },
            about: about.join(", "),
            verdict: verdict(analysis),
            figures: figures(analysis),
            lists: lists.into_iter().filter(|list| !list.lines.is_empty()).collect(),
        }
    }
}

/// Joins the first three distinct items, with an ellipsis if there are more.
fn first_few<T: PartialEq>(items: impl Iterator<Item = T>, show: impl Fn(T) -> String) -> String {
    let mut few = Vec::new();
    for item in items {
        if few.len() < 4 && !few.contains(&item) {
            few.push(item);
        }
    }
    let shown =
        few.into_iter().enumerate().map(|(at, item)| if at < 3 { show(item) } else { "…".into() });
    shown.collect::<Vec<_>>().join(" + ")
}

pub(super) fn verdict(Analysis { timeline, path, .. }: &Analysis) -> String {
    let Some(&(bound, us)) = path.parts.first() else {
        return "Nothing took any time.".to_owned();
    };
    let subject = match bound {
        Bound::Ops(OpKind::Compute) => "Compute bounds",
        Bound::Ops(OpKind::Upload) => "Uploads bound",
        Bound::Ops(OpKind::Download) => "Downloads bound",
        Bound::Ops(OpKind::DeviceCopy) => "Device copies bound",
        Bound::Ops(OpKind::HostTask) => "Host tasks bound",
        Bound::Ops(OpKind::Sync) => "Barriers bound",
        Bound::Ops(OpKind::Collective) => "Collectives bound",
        Bound::Host => "The host bounds",
        Bound::Device => "The device's latency between ops bounds",
    };
    let object = if timeline.runs.len() == 1 { "the run" } else { "the runs" };
    let share = |us| percent(us, timeline.wall_us);
    let mut sentence = format!("{subject} {object}, with {} of the critical path", share(us));

    let mut by_name = BTreeMap::<&str, f64>::new();
    for bar in path.bars.iter().map(|&bar| timeline.bar(bar)) {
        if Bound::Ops(timeline.op(bar).kind) == bound {
            *by_name.entry(&timeline.op(bar).name).or_default() += bar.length();
        }
    }
    if let Some((heavy, _)) = by_name.into_iter().find(|&(_, own)| own > us / 2.0) {
        sentence += &format!(", mostly in `{}`", name(heavy));
    }
    let (cause, held) = path.held;
    if held >= NOTABLE * timeline.wall_us {
        sentence += &format!("; for {} of it, {cause} held ops that were ready", share(held));
    }
    sentence + "."
}

fn figures(analysis: &Analysis) -> Vec<Figure> {
    let Analysis { timeline, memory, .. } = analysis;
    let figure = |label: &str, value, note| Figure { label: label.to_owned(), value, note };
    let mut figures = vec![figure("wall time", time(timeline.wall_us), String::new())];
    for kind in OpKind::ALL.into_iter().filter(|&kind| kind != OpKind::Sync) {
        let bars = timeline.ops().iter().filter(|bar| timeline.op(bar).kind == kind);
        let Some(bytes) = bars.map(|bar| bar.bytes).reduce(u64::saturating_add) else { continue };
        let busy = analysis.busy_us[kind as usize];
        let mut note = format!("{} of wall", percent(busy, timeline.wall_us));
        if kind.is_copy() {
            note += &format!(", {} at {}", Bytes(bytes), rate(bytes as f64, busy));
        }
        figures.push(figure(&format!("{kind} busy"), time(busy), note));
    }
    if let Some(share) = analysis.hidden_share {
        let note = "of copy time is behind compute".to_owned();
        figures.push(figure("copies hidden", percent(share, 1.0), note));
    }
    if memory.planned > 0 {
        let note = format!("live of {} in arenas", Bytes(memory.planned));
        figures.push(figure("peak memory", Bytes(memory.peak).to_string(), note));
    }
    figures
}

/// Lists the longest of `items`, which are pairs of a bar and a time. `detail` gets an item's index
/// and its bar.
fn list(
    analysis: &Analysis,
    (title, note): (&str, String),
    items: impl Iterator<Item = (u32, f64)>,
    detail: impl Fn(usize, u32) -> String,
) -> List {
    let mut items = Vec::from_iter(items.enumerate());
    items.sort_by(|(_, a), (_, b)| b.1.total_cmp(&a.1));
    let lines = Vec::from_iter(items.iter().take(LINES).map(|&(at, (bar, us))| {
        let name = name(&analysis.timeline.op(analysis.timeline.bar(bar)).name);
        Line { bar, time: time(us), detail: detail(at, bar), name }
    }));
    List { title: title.to_owned(), note, more: items.len() - lines.len(), lines }
}

fn path(analysis: &Analysis) -> List {
    let Analysis { timeline, path, .. } = analysis;
    let parts = path.parts.iter().filter(|part| part.1 >= 0.005 * timeline.wall_us);
    let parts = parts.map(|(bound, us)| format!("{bound} {}", percent(*us, timeline.wall_us)));
    let heading = ("critical path", parts.collect::<Vec<_>>().join(", "));
    let items = path.bars.iter().map(|&bar| (bar, timeline.bar(bar).length()));
    list(analysis, heading, items, |_, bar| {
        format!("{} at {}", timeline.op(timeline.bar(bar)).kind, time(timeline.bar(bar).start))
    })
}

fn copies(analysis: &Analysis) -> List {
    let timeline = &analysis.timeline;
    let copies = (0..).zip(timeline.ops()).filter(|(_, bar)| timeline.op(bar).kind.is_copy());
    let items = copies.map(|(number, bar)| (number, bar.length()));
    list(analysis, ("copies", String::new()), items, |_, bar| {
        let bar = timeline.bar(bar);
        format!("{} at {}", Bytes(bar.bytes), rate(bar.bytes as f64, bar.length()))
    })
}

fn gaps(analysis: &Analysis) -> List {
    let Analysis { timeline, gaps, .. } = analysis;
    let length = |gap: &Idle| timeline.bar(gap.before).start - gap.start;
    let totals = Cause::ALL.into_iter().filter_map(|cause| {
        let total =
            gaps.iter().filter(|gap| gap.cause == cause).map(length).reduce(|a, b| a + b)?;
        Some(format!("{cause} {}", time(total)))
    });
    let heading = ("idle gaps", totals.collect::<Vec<_>>().join(", "));
    let mut list =
        list(analysis, heading, gaps.iter().map(|gap| (gap.before, length(gap))), |at, bar| {
            format!("{}, {}", timeline.op(timeline.bar(bar)).lane_name(), gaps[at].cause)
        });
    list.lines.iter_mut().for_each(|line| line.name.insert_str(0, "before "));
    list
}

/// The terminal table. Names come last on their lines, so that wide characters cannot misalign the
/// columns.
impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}\n{}\n", self.title, self.about, self.verdict)?;
        for Figure { label, value, note } in &self.figures {
            write!(f, "\n{}", format!("{label:<16} {value:>11}  {note}").trim_end())?;
        }
        for List { title, note, lines, more } in &self.lists {
            write!(f, "\n\n{title}{}{note}", if note.is_empty() { "" } else { ": " })?;
            let width = lines.iter().map(|line| line.detail.chars().count()).max().unwrap_or(0);
            for Line { time, detail, name, .. } in lines {
                write!(f, "\n  {time:>8}  {detail:<width$}  {name}")?;
            }
            if *more > 0 {
                write!(f, "\n  and {more} more, none longer")?;
            }
        }
        Ok(())
    }
}
