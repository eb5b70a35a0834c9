//! The versioned `.profile` format. Loading checks everything that the analysis relies on.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Profile;
use super::format::Format;
use super::outline::Outline;
use super::text::{name, truncate};
use super::times::{MAX_US, RunTimes, Span};
use crate::base::error::{Error, ErrorKind, Result};

const FORMAT: &str = "overlane-profile";
/// Readers ignore unknown fields, so only a change of meaning needs a new version.
const VERSION: u64 = 1;

/// Read first and alone, so that a newer file is refused for its version and not for its contents.
#[derive(Deserialize)]
#[serde(expecting = "a profile")]
struct Header {
    format: Option<String>,
    version: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct File {
    format: String,
    version: u64,
    #[serde(default)]
    device: String,
    #[serde(default)]
    dropped_runs: u64,
    programs: Vec<Arc<Outline>>,
    runs: Vec<RunTimes<usize>>,
}

impl Profile {
    /// The whole profile as versioned JSON, which [`from_json`](Self::from_json) reads.
    pub fn to_json(&self) -> String {
        let (mut programs, mut numbers) = (Vec::new(), HashMap::new());
        let runs = Vec::from_iter(self.0.runs.iter().map(|run| {
            let number = numbers.entry(Arc::as_ptr(&run.outline)).or_insert_with(|| {
                programs.push(run.outline.clone());
                programs.len() - 1
            });
            run.clone().with_outline(*number)
        }));
        let (device, dropped_runs) = (self.0.device.clone(), self.0.dropped);
        let format = FORMAT.to_owned();
        encode(&File { format, version: VERSION, device, dropped_runs, programs, runs }) + "\n"
    }

    /// Reads what [`to_json`](Self::to_json) wrote, in this release or an earlier one.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::File`], which names the place, if the text is malformed, inconsistent or of a
    /// newer version.
    ///
    /// # Examples
    ///
    /// ```
    /// let profile = overlane::Graph::new().plan()?.profile();
    /// assert_eq!(overlane::Profile::from_json(&profile.to_json())?.wall(), profile.wall());
    /// # Ok::<(), overlane::Error>(())
    /// ```
    pub fn from_json(text: &str) -> Result<Self> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        if let Some(Format { noun, .. }) = Format::of_export(text.as_bytes()) {
            let problem = format!("it is a {noun}; only a profile saved as `.profile` loads");
            return Err(file_error("line 1", problem));
        }
        check_header(decode(text)?)?;
        let File { device, dropped_runs, programs, runs, .. } = decode(text)?;
        for (at, outline) in programs.iter().enumerate() {
            check_outline(outline, &format!("programs[{at}]"))?;
        }
        let count = runs.len();
        let runs = runs.into_iter().enumerate().map(|(at, run)| {
            let place = format!("runs[{at}]");
            check_index(run.outline, programs.len(), "programs", format_args!("{place}.program"))?;
            let outline = programs[run.outline].clone();
            let run = run.with_outline(outline);
            check_run(&run, count, &place).map(|()| run)
        });
        Ok(Self::new(&device, runs.collect::<Result<_>>()?, dropped_runs))
    }
}

pub(super) fn encode(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("plain data with text for keys always has a JSON form")
}

fn decode<T: DeserializeOwned>(text: &str) -> Result<T> {
    let refuse = |path: String, error: &serde_json::Error| {
        let (line, column, message) = (error.line(), error.column(), error.to_string());
        let problem = message.trim_end_matches(&format!(" at line {line} column {column}"));
        let path =
            if path.len() > 1 { format!(", {}", truncate(&path, 100)) } else { String::new() };
        file_error(format_args!("line {line}, column {column}{path}"), truncate(problem, 300))
    };
    let mut reader = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut reader)
        .map_err(|error| refuse(error.path().to_string(), error.inner()))?;
    reader.end().map_err(|error| refuse(String::new(), &error))?;
    Ok(value)
}

pub(super) fn file_error(place: impl Display, problem: impl Display) -> Error {
    ErrorKind::File { place: place.to_string(), problem: problem.to_string() }.into()
}

fn check_header(Header { format, version }: Header) -> Result<()> {
    if format.as_deref() != Some(FORMAT) {
        let problem = format!("it is not \"{FORMAT}\"; only a profile saved as `.profile` loads");
        return Err(file_error("format", problem));
    }
    let problem = match version {
        Some(VERSION) => return Ok(()),
        Some(newer @ 2..) => {
            format!("it is {newer}, and this release reads {VERSION}; use a newer Overlane")
        }
        _ => format!("it must be {VERSION}"),
    };
    Err(file_error("version", problem))
}

fn check_index(index: usize, len: usize, of: &str, place: impl Display) -> Result<()> {
    match index < len {
        true => Ok(()),
        false => {
            Err(file_error(place, format_args!("{index} is outside the {of}, which are 0..{len}")))
        }
    }
}

fn check_outline(outline: &Outline, place: &str) -> Result<()> {
    let Outline { ops, segments, buffers, arena_bytes, .. } = outline;
    for (at, op) in ops.iter().enumerate() {
        check_index(
            op.segment as usize,
            segments.len(),
            "segments",
            format_args!("{place}.ops[{at}].segment"),
        )?;
        for &(other, _) in &op.waits {
            check_index(other as usize, ops.len(), "ops", format_args!("{place}.ops[{at}].waits"))?;
        }
    }
    for (at, after) in segments.iter().enumerate() {
        for &other in after {
            check_index(
                other as usize,
                at,
                "earlier segments",
                format_args!("{place}.segments[{at}]"),
            )?;
        }
    }
    for (at, buffer) in buffers.iter().enumerate() {
        for &op in &buffer.ops {
            check_index(op as usize, ops.len(), "ops", format_args!("{place}.buffers[{at}].ops"))?;
        }
        let end = u128::from(buffer.offset) + u128::from(buffer.bytes);
        if end > u128::from(*arena_bytes) {
            let problem = format!("it ends at byte {end}, past the arena's {arena_bytes}");
            return Err(file_error(format_args!("{place}.buffers[{at}]"), problem));
        }
    }
    let mut stuck = vec![true; ops.len()];
    outline.topology().order.iter().for_each(|&op| stuck[op as usize] = false);
    stuck.iter().position(|&stuck| stuck).map_or(Ok(()), |at| {
        let problem = format!("the waits of `{}` lead round a cycle", name(&ops[at].name));
        Err(file_error(format_args!("{place}.ops[{at}].waits"), problem))
    })
}

fn check_run(run: &RunTimes, runs: usize, place: &str) -> Result<()> {
    let Outline { ops, segments, .. } = &*run.outline;
    check_spans(&run.ops, ops.len(), &format!("{place}.ops"))?;
    for &(op, _) in &run.bytes {
        check_index(op as usize, ops.len(), "ops", format_args!("{place}.bytes"))?;
    }
    for &(op, _) in &run.turns {
        check_index(op as usize, ops.len(), "ops", format_args!("{place}.turns"))?;
    }
    for &(segment, _) in &run.misses {
        check_index(segment as usize, segments.len(), "segments", format_args!("{place}.misses"))?;
    }
    for (at, wait) in run.lasting_waits.iter().enumerate() {
        let place = format!("{place}.lasting_waits[{at}]");
        check_index(wait.segment as usize, segments.len(), "segments", &place)?;
        wait.run.map_or(Ok(()), |other| check_index(other as usize, runs, "runs", &place))?;
        check_span((wait.until, wait.until), &place)?;
    }
    let Some(host) = &run.host else { return Ok(()) };
    check_spans(&host.submitted, segments.len(), &format!("{place}.host.submitted"))?;
    [("called", Some(host.called)), ("seen", Some(host.seen)), ("woke", host.woke)]
        .into_iter()
        .filter_map(|(field, at)| Some((field, at?)))
        .try_for_each(|(field, at)| check_span((at, at), format_args!("{place}.host.{field}")))
}

fn check_spans(spans: &[Option<Span>], needed: usize, place: &str) -> Result<()> {
    if spans.len() != needed {
        let problem = format!("its length is {}, and its program needs {needed}", spans.len());
        return Err(file_error(place, problem));
    }
    let mut spans = spans.iter().enumerate().filter_map(|(at, span)| Some((at, (*span)?)));
    spans.try_for_each(|(at, span)| check_span(span, format_args!("{place}[{at}]")))
}

fn check_span((start, end): Span, place: impl Display) -> Result<()> {
    match [start, end].into_iter().find(|at| at.abs() > MAX_US) {
        Some(at) => {
            Err(file_error(place, format_args!("{at:e} µs is further from 0 than {MAX_US:e}")))
        }
        None if end < start => Err(file_error(
            place,
            format_args!("it ends at {end:?} µs, before its start at {start:?}"),
        )),
        None => Ok(()),
    }
}
