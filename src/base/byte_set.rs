//! A set of bytes whose cost goes by the rectangles that are added, not by their rows.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use rangemap::RangeSet;

use super::byte_rect::ByteRect;

#[derive(Default)]
pub(crate) struct ByteSet {
    runs: RangeSet<u64>,
    /// A strided rectangle is cut into bands of `1 << level` rows, each aligned to its height. This
    /// has the columns of each band, by level and pitch and then by the band's number.
    bands: BTreeMap<(Reverse<u32>, u64), HashMap<u64, RangeSet<u64>>>,
}

/// Bytes from some offset to `end` that are no gap. Nor are they when moved on by a multiple of
/// `period`, short of `until`.
struct Stretch {
    end: u64,
    period: u64,
    until: u64,
}

impl ByteSet {
    pub fn insert(&mut self, rect: ByteRect) {
        if rect.is_contiguous() {
            return self.runs.extend(rect.runs());
        }
        for (Range { mut start, end }, columns) in rect.on_grid(rect.pitch) {
            while start < end {
                let level = start.trailing_zeros().min((end - start).ilog2());
                let bands = self.bands.entry((Reverse(level), rect.pitch)).or_default();
                bands.entry(start >> level).or_default().insert(columns.clone());
                start += 1 << level;
            }
        }
    }

    /// The first byte of `rect` that is not in the set.
    pub fn first_gap(&self, rect: ByteRect) -> Option<u64> {
        let (rect, mut at) = (rect.flat(), rect.start);
        while at < rect.end() {
            // Once a whole period of the patterns met so far has no gap, there is none until one of
            // those patterns ends.
            let (from, mut period, mut until) = (at, 1, rect.end());
            while at < until && at - from < period {
                let Some(stretch) = between_rows(rect, at).or_else(|| self.stretch(at)) else {
                    return Some(at);
                };
                period = (period / gcd(period, stretch.period)).saturating_mul(stretch.period);
                (at, until) = (stretch.end, until.min(stretch.until));
            }
            at = at.max(until);
        }
        None
    }

    fn stretch(&self, at: u64) -> Option<Stretch> {
        if let Some(run) = self.runs.get(&at) {
            return Some(Stretch { end: run.end, period: 1, until: run.end });
        }
        self.bands.iter().find_map(|(&(Reverse(level), pitch), bands)| {
            let (band, column) = ((at / pitch) >> level, at % pitch);
            let end = at - column + bands.get(&band)?.get(&column)?.end;
            Some(Stretch { end, period: pitch, until: ((band + 1) << level) * pitch })
        })
    }
}

/// The bytes up to the next row of `rect`, if `at` is between two rows.
fn between_rows(rect: ByteRect, at: u64) -> Option<Stretch> {
    let column = (at - rect.start) % rect.pitch;
    let stretch = Stretch { end: at - column + rect.pitch, period: rect.pitch, until: u64::MAX };
    (column >= rect.bytes).then_some(stretch)
}

fn gcd(mut a: u64, mut b: u64) -> u64 {
    while b > 0 {
        (a, b) = (b, a % b);
    }
    a
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_gap_is_that_of_a_plain_set_of_bytes() {
        let (mut random, mut covered) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..1500 {
            let pitches = [random.u64(1..9), random.u64(1..9)];
            let mut draw = || {
                let pitch = pitches[usize::from(random.u8(..4) == 0)];
                let (start, bytes, rows) =
                    (random.u64(..40), random.u64(..=pitch), random.u64(..30));
                ByteRect { start, bytes, rows, pitch }
            };
            let (mut set, mut plain) = (ByteSet::default(), [false; 300]);
            for _ in 0..12 {
                let (added, asked) = (draw(), draw());
                set.insert(added);
                added.runs().flatten().for_each(|byte| plain[byte as usize] = true);
                let gap = asked.runs().flatten().find(|&byte| !plain[byte as usize]);
                assert_eq!(set.first_gap(asked), gap, "{asked:?}");
                covered += usize::from(gap.is_none() && asked.rows > 4 && asked.bytes > 0);
            }
        }
        assert!(covered > 2000, "only {covered} rectangles had no gap");
    }
}
