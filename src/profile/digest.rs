//! A profile's summary as text of bounded length, for the terminal, the HTML page and the SVG.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::Profile;
use super::analysis::{Analysis, Bar, Bound, Idle, Timeline};
use super::outline::{Cause, OpKind};
use super::text::{count, name, percent, rate, time};
use super::times::RunMode;
use crate::base::bytes::Bytes;

/// The most lines in a list. With more, the terminal's table could pass 40 lines.
const LINES: usize = 4;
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
    target: Option<Target>,
}

/// What a click on a line or a figure chooses in the page. `choice.js` has the same four kinds.
#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Target {
    Bar(u32),
    /// The gap before a bar.
    Gap(u32),
    /// An index of the memory's live ranges.
    Buffer(usize),
    /// An index of the memory's levels.
    Level(usize),
}

#[derive(Serialize)]
pub(super) struct List {
    title: String,
    note: String,
    lines: Vec<Line>,
    /// Says how many lines were left out, if any were.
    more: Option<String>,
}

#[derive(Serialize)]
struct Line {
    target: Target,
    /// A time or a size. The page formats its own, so that a line and its details round alike.
    #[serde(skip)]
    amount: String,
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
        let misses = || runs.iter().flat_map(|run| &run.misses).map(|(_, miss)| miss.0);
        let reasons = first_few(misses(), |miss| miss.to_string());
        about.extend(misses().next().map(|_| format!("not replayed: {reasons}")));
        about.extend(profile.device().map(|device| format!("on {}", name(device))));
        let dropped = profile.dropped_runs();
        about.extend((dropped > 0).then(|| format!("{} dropped", count(dropped, "more run"))));
        let lists =
            [path(analysis), copies(analysis), gaps(analysis)].into_iter().chain(peak(analysis));
        Self {
            title: if runs.is_empty() { "empty profile".to_owned() } else { graphs },
            about: about.join(", "),
            verdict: verdict(analysis),
            figures: figures(analysis),
            lists: lists.filter(|list| !list.lines.is_empty()).collect(),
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

pub(super) fn verdict(Analysis { timeline, path, holds, .. }: &Analysis) -> String {
    let Some(&(bound, us)) = path.parts.first() else {
        let is_predicted = |bar| timeline.run(bar).mode == RunMode::Predicted;
        if timeline.ops().first().is_some_and(is_predicted) {
            return "Nothing took any time, as no op has a cost.".to_owned();
        }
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
        Bound::LastingBuffer => "A lasting buffer bounds",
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
    let is_notable = held >= NOTABLE * timeline.wall_us;
    if is_notable && (bound, cause) != (Bound::LastingBuffer, Cause::LastingBuffer) {
        sentence += &format!("; for {} of it, {cause} held ops that were ready", share(held));
    }
    if bound == Bound::LastingBuffer || (is_notable && cause == Cause::LastingBuffer) {
        let waited = |bar: u32| holds.of(bar).cleared - holds.of(bar).freed;
        let longest = path.bars.iter().copied().max_by(|&a, &b| waited(a).total_cmp(&waited(b)));
        if let Some(wait) = longest.and_then(|bar| holds.lasting_wait(timeline, bar)) {
            sentence += &format!(". The longest wait was for {wait}");
        }
    }
    sentence + "."
}

fn figures(analysis: &Analysis) -> Vec<Figure> {
    let Analysis { timeline, memory, .. } = analysis;
    let figure =
        |label: &str, value, note| Figure { label: label.to_owned(), value, note, target: None };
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
    if let Some(peak) = &memory.peak {
        let note = format!("at {}, of {} in arenas", time(peak.at), Bytes(memory.planned));
        let target = Some(Target::Level(peak.level));
        figures
            .push(Figure { target, ..figure("peak memory", Bytes(peak.bytes).to_string(), note) });
    }
    figures
}

impl List {
    /// Keeps the first few of `lines`, which are sorted so that none is `greater` than one before.
    fn new(
        title: &str,
        note: String,
        lines: impl ExactSizeIterator<Item = Line>,
        greater: &str,
    ) -> Self {
        let left_out = lines.len().saturating_sub(LINES);
        let more = (left_out > 0).then(|| format!("and {left_out} more, none {greater}"));
        Self { title: title.to_owned(), note, lines: lines.take(LINES).collect(), more }
    }
}

fn longest_first<T>(items: impl Iterator<Item = T>, length: impl Fn(&T) -> f64) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort_by(|a, b| length(b).total_cmp(&length(a)));
    items
}

/// Lists the longest of some ops.
fn ops(
    timeline: &Timeline,
    (title, note): (&str, String),
    bars: impl Iterator<Item = u32>,
    detail: impl Fn(&Bar) -> String,
) -> List {
    let bars = longest_first(bars, |&bar| timeline.bar(bar).length());
    let lines = bars.into_iter().map(|number| {
        let bar = timeline.bar(number);
        Line {
            target: Target::Bar(number),
            amount: time(bar.length()),
            detail: detail(bar),
            name: name(&timeline.op(bar).name),
        }
    });
    List::new(title, note, lines, "longer")
}

fn path(analysis: &Analysis) -> List {
    let Analysis { timeline, path, .. } = analysis;
    let parts = path.parts.iter().filter(|part| part.1 >= 0.005 * timeline.wall_us);
    let parts = parts.map(|(bound, us)| format!("{bound} {}", percent(*us, timeline.wall_us)));
    let heading = ("critical path", parts.collect::<Vec<_>>().join(", "));
    ops(timeline, heading, path.bars.iter().copied(), |bar| {
        format!("{} at {}", timeline.op(bar).kind, time(bar.start))
    })
}

fn copies(analysis: &Analysis) -> List {
    let timeline = &analysis.timeline;
    let copies = (0..).zip(timeline.ops()).filter(|(_, bar)| timeline.op(bar).kind.is_copy());
    ops(timeline, ("copies", String::new()), copies.map(|(number, _)| number), |bar| {
        format!("{} at {}", Bytes(bar.bytes), rate(bar.bytes as f64, bar.length()))
    })
}

fn gaps(analysis: &Analysis) -> List {
    let Analysis { timeline, gaps, holds, .. } = analysis;
    let length = |gap: &Idle| timeline.bar(gap.before).start - gap.start;
    let totals = Cause::ALL.into_iter().filter_map(|cause| {
        let total =
            gaps.iter().filter(|gap| gap.cause == cause).map(length).reduce(|a, b| a + b)?;
        Some(format!("{cause} {}", time(total)))
    });
    let lines = longest_first(gaps.iter(), |gap| length(gap)).into_iter().map(|gap| {
        let op = timeline.op(timeline.bar(gap.before));
        let wait = gap.waiter.and_then(|bar| holds.lasting_wait(timeline, bar));
        let wait = wait.map(|wait| format!(": {wait}")).unwrap_or_default();
        Line {
            target: Target::Gap(gap.before),
            amount: time(length(gap)),
            detail: format!("{}, {}", op.lane_name(), gap.cause),
            name: format!("before {}{wait}", name(&op.name)),
        }
    });
    List::new("idle gaps", totals.collect::<Vec<_>>().join(", "), lines, "longer")
}

fn peak(Analysis { timeline, memory, .. }: &Analysis) -> Option<List> {
    let peak = memory.peak.as_ref()?;
    let op = name(&timeline.op(timeline.bar(peak.bar)).name);
    let lines = peak.live.iter().map(|&index| {
        let range = &memory.live_ranges[index];
        let buffer = range.buffer(timeline);
        let (start, end) = memory.span(range);
        Line {
            target: Target::Buffer(index),
            amount: Bytes(buffer.bytes).to_string(),
            detail: format!("{} to {}", time(start), time(end)),
            name: name(&buffer.name),
        }
    });
    let note = format!("at {}, when `{op}` starts", time(peak.at));
    Some(List::new("live at the peak", note, lines, "larger"))
}

/// The terminal table. Names come last on their lines, so that wide characters cannot misalign the
/// columns.
impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}\n{}\n", self.title, self.about, self.verdict)?;
        for Figure { label, value, note, .. } in &self.figures {
            write!(f, "\n{}", format!("{label:<16} {value:>11}  {note}").trim_end())?;
        }
        for List { title, note, lines, more } in &self.lists {
            write!(f, "\n\n{title}{}{note}", if note.is_empty() { "" } else { ": " })?;
            let widest = |column: fn(&Line) -> &str| {
                lines.iter().map(|line| column(line).chars().count()).max().unwrap_or(0)
            };
            let amounts = widest(|line| &line.amount).max(8);
            let details = widest(|line| &line.detail);
            for Line { amount, detail, name, .. } in lines {
                write!(f, "\n  {amount:>amounts$}  {detail:<details$}  {name}")?;
            }
            if let Some(more) = more {
                write!(f, "\n  {more}")?;
            }
        }
        Ok(())
    }
}
