//! Arithmetic on stretches of time.

use crate::profile::times::Span;

/// The length of the intersection of two spans.
pub(super) fn overlap(a: Span, b: Span) -> f64 {
    (a.1.min(b.1) - a.0.max(b.0)).max(0.0)
}

/// A union of spans, kept sorted and disjoint.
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

    /// The length of the intersection. A partial overlap of `jitter` or less is timer noise, and
    /// does not count.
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
