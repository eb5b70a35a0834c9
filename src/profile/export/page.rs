//! The page: its markup, style and scripts, joined with a profile's data in columns.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use serde::Serialize;
use smallvec::SmallVec;

use super::{KINDS, PALETTE, bar_kind, bar_name, rounded, row_heading, row_name};
use crate::base::printable::printable;
use crate::profile::Profile;
use crate::profile::analysis::{Analysis, Track};
use crate::profile::digest::Digest;
use crate::profile::json::encode;
use crate::profile::outline::Cause;

/// The scripts are concatenated into one scope, and each uses only those before it.
const SCRIPTS: [&str; 10] = [
    include_str!("page/model.js"),
    include_str!("page/choice.js"),
    include_str!("page/surface.js"),
    include_str!("page/lanes.js"),
    include_str!("page/memory.js"),
    include_str!("page/view.js"),
    include_str!("page/details.js"),
    include_str!("page/summary.js"),
    include_str!("page/search.js"),
    include_str!("page/controls.js"),
];

impl Profile {
    /// A self-contained HTML page: the summary, the lanes over time, and the memory.
    pub fn to_html(&self) -> String {
        // Only `<` can end a script element or open a comment in one, and it occurs only in strings.
        let data = encode(&Data::new(self)).replace('<', "\\u003c");
        format!(
            include_str!("page/page.html"),
            palette = PALETTE,
            style = include_str!("page/page.css"),
            data = data,
            script = SCRIPTS.concat(),
        )
    }
}

/// What `model.js` reads. Names and sources are indices into `texts`.
#[derive(Serialize)]
struct Data {
    digest: Digest,
    wall: f64,
    kinds: [&'static str; KINDS.len()],
    /// Those of [`Cause::ALL`], and then one for each op that waited for a lasting buffer.
    causes: Vec<String>,
    /// The graph and the mode of each run.
    runs: Vec<(usize, String)>,
    rows: Vec<Row>,
    bars: Bars,
    path: Vec<u32>,
    /// For each gap: the bar that ends it, its start and its cause.
    gaps: Vec<(u32, f64, usize)>,
    buffers: Vec<Buffer>,
    levels: Vec<(f64, u64)>,
    /// The peak's level, and the bar that starts it.
    peak: Option<(usize, u32)>,
    planned: u64,
    texts: Vec<String>,
}

/// Its name, its offset, its bytes, its first level, the level after its last, and its ops' bars.
type Buffer = (usize, u64, u64, usize, usize, SmallVec<[u32; 4]>);

#[derive(Serialize)]
struct Row {
    name: String,
    heading: Option<String>,
    moments: bool,
    bars: Vec<u32>,
}

/// A column for each field, indexed by bar. The columns from `source` on cover only the ops.
#[derive(Default, Serialize)]
struct Bars {
    name: Vec<usize>,
    kind: Vec<usize>,
    run: Vec<u32>,
    start: Vec<f64>,
    end: Vec<f64>,
    source: Vec<usize>,
    node: Vec<u32>,
    bytes: Vec<u64>,
    /// By bar, for loops.
    turns: BTreeMap<u32, u64>,
    /// Pairs of a bar and a cause.
    waits: Vec<Vec<(u32, usize)>>,
    /// Pairs of a cause and a time, from being ready to starting.
    delays: Vec<Vec<(usize, f64)>>,
}

/// Interns strings.
#[derive(Default)]
struct Texts<'a> {
    numbers: HashMap<Cow<'a, str>, usize>,
    list: Vec<String>,
}

impl<'a> Texts<'a> {
    fn number(&mut self, text: impl Into<Cow<'a, str>>) -> usize {
        *self.numbers.entry(text.into()).or_insert_with_key(|text| {
            self.list.push(printable(text));
            self.list.len() - 1
        })
    }
}

/// The words for each cause, where a wait for a lasting buffer names the buffer and the work.
struct Causes {
    list: Vec<String>,
    of_waiter: HashMap<u32, usize>,
}

impl Causes {
    fn new(Analysis { timeline, holds, .. }: &Analysis) -> Self {
        let list = Vec::from_iter(Cause::ALL.map(|cause| cause.to_string()));
        let mut causes = Self { list, of_waiter: HashMap::default() };
        for bar in 0..timeline.ops().len() as u32 {
            if let Some(wait) = holds.lasting_wait(timeline, bar) {
                causes.of_waiter.insert(bar, causes.list.len());
                causes.list.push(wait.to_string());
            }
        }
        causes
    }

    fn number(&self, cause: Cause, waiter: Option<u32>) -> usize {
        let waiter = waiter.filter(|_| cause == Cause::LastingBuffer);
        waiter.and_then(|bar| self.of_waiter.get(&bar).copied()).unwrap_or(cause as usize)
    }
}

impl Data {
    fn new(profile: &Profile) -> Self {
        let analysis = profile.analysis();
        let Analysis { timeline, memory, path, gaps, .. } = analysis;
        let mut texts = Texts::default();
        let rows = timeline.rows.iter().enumerate().map(|(number, row)| Row {
            name: row_name(timeline, row),
            heading: row_heading(timeline, number),
            moments: row.track == Track::Moments,
            bars: row.bars.clone(),
        });
        let buffers = Vec::from_iter(memory.live_ranges.iter().map(|range| {
            let buffer = range.buffer(timeline);
            let Range { start, end } = range.levels;
            (
                texts.number(&*buffer.name),
                range.offset,
                buffer.bytes,
                start,
                end,
                range.bars.clone(),
            )
        }));
        let (runs, causes) = (timeline.runs.iter(), Causes::new(analysis));
        Self {
            digest: Digest::new(profile),
            wall: rounded(timeline.wall_us),
            kinds: KINDS,
            runs: runs
                .map(|run| (texts.number(&*run.outline.graph), run.mode.to_string()))
                .collect(),
            rows: rows.collect(),
            bars: Bars::new(analysis, &causes, &mut texts),
            path: path.bars.clone(),
            gaps: gaps
                .iter()
                .map(|gap| (gap.before, rounded(gap.start), causes.number(gap.cause, gap.waiter)))
                .collect(),
            causes: causes.list,
            buffers,
            levels: memory.levels.iter().map(|&(at, bytes)| (rounded(at), bytes)).collect(),
            peak: memory.peak.as_ref().map(|peak| (peak.level, peak.bar)),
            planned: memory.planned,
            texts: texts.list,
        }
    }
}

impl Bars {
    fn new<'a>(
        Analysis { timeline, holds, .. }: &'a Analysis,
        causes: &Causes,
        texts: &mut Texts<'a>,
    ) -> Self {
        let mut bars = Self::default();
        for bar in &timeline.bars {
            bars.name.push(texts.number(bar_name(timeline, bar)));
            bars.kind.push(bar_kind(timeline, bar));
            bars.run.push(bar.run);
            bars.start.push(rounded(bar.start));
            bars.end.push(rounded(bar.end));
        }
        for (number, bar) in (0..).zip(timeline.ops()) {
            let hold = holds.of(number);
            bars.source.push(texts.number(timeline.op(bar).source.as_deref().unwrap_or_default()));
            bars.node.push(bar.index);
            bars.bytes.push(bar.bytes);
            bars.turns.extend(bar.turns.map(|turns| (number, turns)));
            bars.waits.push(hold.waits.iter().map(|&(bar, cause)| (bar, cause as usize)).collect());
            let delays = hold.delays(timeline, bar).into_iter();
            let delays = delays.map(|(cause, (from, to))| {
                (causes.number(cause, Some(number)), rounded(to - from))
            });
            bars.delays.push(delays.filter(|&(_, us)| us > 0.0).collect());
        }
        bars
    }
}
