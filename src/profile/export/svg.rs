//! A still picture of the lanes, whose size does not grow with the number of ops.

use std::fmt::{self, Write};

use super::{KINDS, PALETTE, bar_kind, bar_name, row_heading, row_name};
use crate::base::bytes::Bytes;
use crate::profile::Profile;
use crate::profile::analysis::{Analysis, Bar, Track};
use crate::profile::digest::Digest;
use crate::profile::text::{count, time, truncate};

const WIDTH: f64 = 900.0;
const MARGIN: f64 = 16.0;
/// Where the time axis starts, and how long it is.
const LEFT: f64 = 104.0;
const PLOT: f64 = WIDTH - LEFT - MARGIN;
const ROW: f64 = 24.0;
const BAR: f64 = 18.0;
const MAX_ROWS: usize = 40;
/// A generous width of an ordinary character. The reader's font is not known.
const CHARACTER: f64 = 7.6;

const STYLE: &str =
    "text{font:12px system-ui,'Segoe UI',Helvetica,Arial,sans-serif;fill:var(--ink)}
.title{font-size:15px;font-weight:600}.faint{fill:var(--faint)}.on-bar{fill:var(--on-bar)}
.paper{fill:var(--paper);stroke:var(--rule)}.rule{fill:var(--rule)}.panel{fill:var(--panel)}
.critical{fill:var(--critical)}.memory{fill:var(--memory)}.ink{fill:var(--ink)}.end{text-anchor:end}";

impl Profile {
    /// A picture of the lanes for a README, as SVG. It follows the reader's light or dark theme,
    /// and shows the first 40 rows.
    pub fn to_svg(&self) -> String {
        Picture { analysis: self.analysis(), digest: Digest::new(self) }.to_string()
    }
}

struct Picture<'a> {
    analysis: &'a Analysis,
    digest: Digest,
}

/// Draws from the top down.
struct Pen<'a> {
    analysis: &'a Analysis,
    out: String,
    y: f64,
}

impl fmt::Display for Picture<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut pen = Pen { analysis: self.analysis, out: String::new(), y: MARGIN };
        pen.answers(&self.digest)?;
        pen.lanes()?;
        pen.memory()?;
        pen.legend()?;
        let height = pen.y + MARGIN;
        let size = format!(r#"width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}""#);
        writeln!(f, r#"<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">"#)?;
        writeln!(f, "<title>{}</title>\n<style>{PALETTE}{STYLE}", escape(&self.digest.verdict))?;
        KINDS.map(class).iter().try_for_each(|kind| write!(f, ".{kind}{{fill:var(--{kind})}}"))?;
        let paper = format!(r#"width="{}" height="{}""#, WIDTH - 1.0, height - 1.0);
        writeln!(f, "</style>\n<rect class=\"paper\" x=\".5\" y=\".5\" {paper} rx=\"6\"/>")?;
        writeln!(f, "{}</svg>", pen.out)
    }
}

impl Pen<'_> {
    fn x(&self, us: f64) -> f64 {
        LEFT + PLOT * (us / self.analysis.timeline.wall_us.max(f64::MIN_POSITIVE))
    }

    fn rect(&mut self, class: &str, x: f64, width: f64, down: f64, height: f64) -> fmt::Result {
        let y = self.y + down;
        let place = format!(r#"x="{x:.1}" y="{y}" width="{width:.1}" height="{height}""#);
        writeln!(self.out, r#"<rect class="{class}" {place}/>"#)
    }

    fn text(&mut self, class: &str, x: f64, text: &str) -> fmt::Result {
        if text.is_empty() {
            return Ok(());
        }
        let y = self.y + 13.0;
        writeln!(self.out, r#"<text class="{class}" x="{x:.1}" y="{y}">{}</text>"#, escape(text))
    }

    /// Lines of `parts`, broken only between them.
    fn paragraph<'a>(
        &mut self,
        class: &str,
        parts: impl Iterator<Item = &'a str>,
        between: &str,
    ) -> fmt::Result {
        let mut lines = Vec::<String>::new();
        for part in parts {
            match lines.last_mut() {
                Some(line) if width(line) + width(between) + width(part) < WIDTH - 2.0 * MARGIN => {
                    *line += &format!("{between}{part}")
                }
                _ => lines.push(part.to_owned()),
            }
        }
        for line in lines {
            self.text(class, MARGIN, &line)?;
            self.y += 18.0;
        }
        Ok(())
    }

    fn answers(&mut self, digest: &Digest) -> fmt::Result {
        let title = format!("{}: {}", digest.title, digest.about);
        self.text("title", MARGIN, &fit(&title, (WIDTH - 2.0 * MARGIN) * 0.72))?;
        self.y += ROW;
        self.paragraph("", digest.verdict.split(' '), " ")?;
        let figures =
            digest.figures.iter().map(|figure| format!("{} {}", figure.label, figure.value));
        self.paragraph("faint", Vec::from_iter(figures).iter().map(String::as_str), " · ")?;
        self.y += 8.0;
        Ok(())
    }

    fn axis(&mut self, height: f64) -> fmt::Result {
        let wall = self.analysis.timeline.wall_us.max(1e-3);
        let power = 10f64.powf((wall / 8.0).log10().floor());
        let step = [1.0, 2.0, 5.0].map(|n| n * power).into_iter().find(|step| wall / step <= 10.0);
        let ticks = (0..=10).map(|tick| f64::from(tick) * step.unwrap_or(10.0 * power));
        for at in ticks.take_while(|&at| at <= self.analysis.timeline.wall_us) {
            let (x, label) = (self.x(at), time(at));
            self.rect("rule", x, 1.0, 2.0, height + 18.0)?;
            if x + width(&label) < WIDTH - MARGIN {
                self.text("faint", x + 4.0, &label)?;
            }
        }
        self.y += 22.0;
        Ok(())
    }

    fn lanes(&mut self) -> fmt::Result {
        let Analysis { timeline, path, .. } = self.analysis;
        let rows = &timeline.rows[..timeline.rows.len().min(MAX_ROWS)];
        let headings = Vec::from_iter((0..rows.len()).map(|row| row_heading(timeline, row)));
        self.axis(ROW * (rows.len() + headings.iter().flatten().count()) as f64)?;
        for ((number, row), heading) in (0..).zip(rows).zip(headings) {
            if let Some(heading) = heading {
                self.text("", MARGIN, &heading)?;
                self.y += ROW;
            }
            self.text("faint", MARGIN, &row_name(timeline, row))?;
            let bars = || row.bars.iter().map(|&bar| timeline.bar(bar));
            for (kind, name) in KINDS.into_iter().enumerate() {
                let min = if row.track == Track::Moments { 2.0 } else { 1.0 };
                for (x, width) in self.blocks(bars().filter(|bar| bar_kind(timeline, bar) == kind))
                {
                    self.rect(&class(name), x, width.max(min), 0.0, BAR)?;
                }
            }
            let critical = path.bars.iter().map(|&bar| timeline.bar(bar));
            for (x, width) in self.blocks(critical.filter(|bar| bar.row == number)) {
                self.rect("critical", x, width, BAR + 1.0, 2.5)?;
            }
            for bar in bars() {
                let room = self.x(bar.end) - self.x(bar.start) - 6.0;
                if room > 3.0 * CHARACTER {
                    self.text(
                        "on-bar",
                        self.x(bar.start) + 3.0,
                        &fit_name(&bar_name(timeline, bar), room),
                    )?;
                }
            }
            self.y += ROW;
        }
        if timeline.rows.len() > rows.len() {
            let more = count(timeline.rows.len() - rows.len(), "more row");
            self.text("faint", LEFT, &format!("and {more}, which the HTML page shows"))?;
            self.y += ROW;
        }
        Ok(())
    }

    /// The left edge and the width of each bar, with those too thin to tell apart joined.
    fn blocks<'a>(&self, bars: impl Iterator<Item = &'a Bar>) -> Vec<(f64, f64)> {
        let mut blocks = Vec::<(f64, f64)>::new();
        for (left, right) in bars.map(|bar| (self.x(bar.start), self.x(bar.end))) {
            match blocks.last_mut() {
                Some(last) if right - left < 3.0 && left < last.1 + 1.0 => {
                    last.1 = last.1.max(right)
                }
                _ => blocks.push((left, right)),
            }
        }
        // Bars are drawn slightly short, so that neighbours stay apart.
        blocks.into_iter().map(|(left, right)| (left, (right - left - 0.7).max(1.0))).collect()
    }

    fn memory(&mut self) -> fmt::Result {
        const HEIGHT: f64 = 44.0;
        let memory = &self.analysis.memory;
        let Some(peak) = &memory.peak else { return Ok(()) };
        // The highest level within each pixel.
        let mut columns = vec![0; PLOT as usize];
        for pair in memory.levels.windows(2) {
            let [from, to] = [pair[0].0, pair[1].0].map(|at| (self.x(at) - LEFT).round() as usize);
            // A level that starts at the very end still gets the last pixel.
            let from = from.min(PLOT as usize - 1);
            let covered = columns.iter_mut().take(to.max(from + 1)).skip(from);
            covered.for_each(|max| *max = pair[0].1.max(*max));
        }
        let label = format!("peak {} at {}", Bytes(peak.bytes), time(peak.at));
        let x = self.x(peak.at);
        let fits_right = x + 4.0 + width(&label) < WIDTH - MARGIN;
        if fits_right {
            self.text("", x + 4.0, &label)?;
        } else {
            self.text("end", x - 4.0, &label)?;
        }
        self.y += 18.0;
        self.rect("panel", LEFT, PLOT, 0.0, HEIGHT)?;
        let floor = self.y + HEIGHT;
        write!(self.out, r#"<path class="memory" d="M{LEFT} {floor}"#)?;
        for same in columns.chunk_by(|a, b| a == b) {
            let top = floor - HEIGHT * same[0] as f64 / memory.planned as f64;
            write!(self.out, "V{top:.1}h{}", same.len())?;
        }
        writeln!(self.out, r#"V{floor}z"/>"#)?;
        self.rect("ink", x, 1.0, -14.0, HEIGHT + 14.0)?;
        self.text("faint", MARGIN, "live memory")?;
        self.y += 16.0;
        self.text("faint", MARGIN, &format!("of {}", Bytes(memory.planned)))?;
        self.y = floor + 4.0;
        Ok(())
    }

    fn legend(&mut self) -> fmt::Result {
        let timeline = &self.analysis.timeline;
        let mut used = [false; KINDS.len()];
        timeline.bars.iter().for_each(|bar| used[bar_kind(timeline, bar)] = true);
        self.y += 6.0;
        let mut x = LEFT;
        for (name, _) in KINDS.into_iter().zip(used).filter(|&(_, used)| used) {
            self.rect(&class(name), x, 10.0, 4.0, 10.0)?;
            self.text("faint", x + 14.0, name)?;
            x += width(name) + 28.0;
        }
        self.rect("critical", x, 12.0, 8.0, 2.5)?;
        self.text("faint", x + 16.0, "critical path")?;
        self.y += 14.0;
        Ok(())
    }
}

fn class(kind: &str) -> String {
    kind.replace(' ', "-")
}

/// Estimates a character's width. From U+1100 (Hangul Jamo) on, most are full-width.
fn advance(c: char) -> f64 {
    match c {
        ' ' | '.' | ',' | ':' | ';' | '/' | 'f' | 'i' | 'j' | 'l' | 'r' | 't' => 0.6 * CHARACTER,
        'm' | 'w' | 'M' | 'W' | '%' | '@' | '\u{1100}'.. => 1.6 * CHARACTER,
        'A'..='Z' | '<' | '>' | '=' | '+' | '&' | '#' => 1.3 * CHARACTER,
        _ => CHARACTER,
    }
}

fn width(text: &str) -> f64 {
    text.chars().map(advance).sum()
}

/// As much of the start of a text as there is room for.
fn fit(text: &str, mut room: f64) -> String {
    if width(text) <= room {
        return text.to_owned();
    }
    let fits = |&c: &char| {
        room -= advance(c);
        room >= advance('…')
    };
    text.chars().take_while(fits).chain(['…']).collect()
}

/// Shortens a name from the front, because neighbouring names tend to differ in their last words.
fn fit_name(name: &str, room: f64) -> String {
    let name = truncate(name, 256);
    let tails = name.match_indices([' ', '/']).map(|(at, _)| format!("…{}", &name[at + 1..]));
    let fitting = [name.clone()].into_iter().chain(tails).find(|text| width(text) <= room);
    fitting.unwrap_or_else(|| if room > 5.0 * CHARACTER { fit(&name, room) } else { String::new() })
}

/// For text that is printable already.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
