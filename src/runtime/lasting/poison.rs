//! The bytes of a lasting buffer that failed work may have left half written.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::base::lock::Mutex;
use rangemap::RangeMap;

use crate::base::byte_rect::ByteRect;
use crate::base::error::Error;

/// The poisoned bytes of one buffer.
///
/// The set changes when work *ends*, and conflicting work ends in the order of its calls. So it is
/// exact for some work once all that it conflicts with has ended.
#[derive(Default)]
pub(super) struct Poison {
    /// By address.
    causes: Mutex<RangeMap<u64, Cause>>,
    /// Saves taking the lock while nothing is poisoned.
    has_any: AtomicBool,
}

/// Compared by identity, so that the map merges neighbouring ranges of the same failure.
#[derive(Clone)]
struct Cause(Arc<Error>);

impl PartialEq for Cause {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Cause {}

impl Poison {
    pub fn has_any(&self) -> bool {
        self.has_any.load(Ordering::Acquire)
    }

    /// The first poisoned addresses among `run`, and why they are.
    pub fn first_within(&self, run: Range<u64>) -> Option<(Range<u64>, Error)> {
        if run.is_empty() || !self.has_any() {
            return None;
        }
        let causes = self.causes.lock();
        let (found, cause) = causes.overlapping(&run).next()?;
        Some((found.start.max(run.start)..found.end.min(run.end), (*cause.0).clone()))
    }

    /// All poisoned addresses of a contiguous `rect`, whatever their causes.
    pub fn within(&self, rect: ByteRect) -> rangemap::RangeSet<u64> {
        let causes = self.causes.lock();
        let clipped = |run: Range<u64>| {
            let found = causes.overlapping(run.clone()).map(|(found, _)| found);
            found.map(move |found| found.start.max(run.start)..found.end.min(run.end))
        };
        rect.runs().flat_map(clipped).collect()
    }

    /// Bytes that are poisoned already keep their first cause.
    pub fn add(&self, runs: impl Iterator<Item = Range<u64>>, cause: &Error) {
        let cause = Cause(Arc::new(cause.clone()));
        let mut causes = self.causes.lock();
        for run in runs {
            let fresh = Vec::from_iter(causes.gaps(&run));
            causes.extend(fresh.into_iter().map(|gap| (gap, cause.clone())));
        }
        self.has_any.store(!causes.is_empty(), Ordering::Release);
    }

    /// Clears the poison on bytes that have been overwritten.
    pub fn cure(&self, runs: impl Iterator<Item = Range<u64>>) {
        if self.has_any() {
            let mut causes = self.causes.lock();
            runs.for_each(|run| causes.remove(run));
            self.has_any.store(!causes.is_empty(), Ordering::Release);
        }
    }
}
