//! Formats numbers and names for people to read.

use crate::base::printable::printable;

/// Three significant digits, in the unit that suits.
pub(super) fn time(us: f64) -> String {
    match us {
        0.0 => "0 µs".to_owned(),
        ..999.5 => format!("{} µs", digits(us)),
        ..999_500.0 => format!("{} ms", digits(us / 1e3)),
        _ => format!("{} s", digits(us / 1e6)),
    }
}

fn digits(value: f64) -> String {
    match value {
        ..9.995 => format!("{value:.2}"),
        ..99.95 => format!("{value:.1}"),
        ..1e7 => format!("{value:.0}"),
        _ => format!("{value:.2e}"),
    }
}

pub(super) fn percent(part: f64, whole: f64) -> String {
    format!("{:.0}%", if whole > 0.0 { 100.0 * part / whole } else { 0.0 })
}

pub(super) fn gb_per_s(bytes: f64, us: f64) -> Option<f64> {
    Some(bytes / us / 1e3).filter(|rate| rate.is_finite())
}

pub(super) fn rate(bytes: f64, us: f64) -> String {
    gb_per_s(bytes, us).map_or("no time".to_owned(), |rate| format!("{} GB/s", digits(rate)))
}

pub(super) fn count(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// Escapes unprintable characters, and truncates to `max` characters.
pub(super) fn truncate(text: &str, max: usize) -> String {
    let mut shown = printable(text);
    let mut rest = shown.char_indices().skip(max.saturating_sub(1));
    if let (Some((at, _)), Some(_)) = (rest.next(), rest.next()) {
        shown.replace_range(at.., "…");
    }
    shown
}

/// A name as it goes into a sentence or a table.
pub(super) fn name(text: &str) -> String {
    truncate(text, 48)
}
