//! Arithmetic on stretches of time.

use crate::profile::times::Span;

/// How long two spans run together.
pub(super) fn overlap(a: Span, b: Span) -> f64 {
    (a.1.min(b.1) - a.0.max(b.0)).max(0.0)
}

/// The moments that any of some spans covers, as spans that are in order and apart.
pub(super) struct Union(Vec<Span>);

impl Union {
    pub fn new(spans: impl IntoIterator<Item = Span>) -> Self {
        let mut spans = Vec::from_iter(spans.into_iter().filter(|(start, end)| start < end));
        spans.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        spans.dedup_by(|next, kept| {
            let joins = next.0 <= kept.1;
            if joins {
                kept.1 = kept.1.max(next.1);
            }
            joins
        });
        Self(spans)
    }

    pub fn length(&self) -> f64 {
        self.0.iter().fold(0.0, |sum, (start, end)| sum + (end - start))
    }

    /// The time that both cover. Where the end of one span only grazes the start of another, by
    /// `jitter` or less, the timer is to blame and they share nothing.
    pub fn shared_with(&self, other: &Self, jitter: f64) -> f64 {
        let (mut ours, mut theirs, mut sum) = (0, 0, 0.0);
        while let (Some(&a), Some(&b)) = (self.0.get(ours), other.0.get(theirs)) {
            let shared = overlap(a, b);
            if shared > jitter || shared >= (a.1 - a.0).min(b.1 - b.0) {
                sum += shared;
            }
            if a.1 < b.1 { ours += 1 } else { theirs += 1 }
        }
        sum
    }
}
