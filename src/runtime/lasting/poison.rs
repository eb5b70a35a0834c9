//! The bytes of a lasting buffer that failed work may have left half written.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::base::lock::Mutex;
use rangemap::RangeMap;

use crate::base::byte_rect::ByteRect;
use crate::base::error::Error;

/// It changes as work *ends*, and work that conflicts ends in the order of its calls. So it is exact
/// for a submission once all that the submission follows has finished.
#[derive(Default)]
pub(super) struct Poison {
    /// By address.
    causes: Mutex<RangeMap<u64, Cause>>,
    /// Spares the lock while there is none.
    has_any: AtomicBool,
}

#[derive(Clone)]
struct Cause(Arc<Error>);

impl PartialEq for Cause {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Cause {}

impl Poison {
    /// The first poisoned addresses among `run`, and why they are.
    pub fn first_within(&self, run: Range<u64>) -> Option<(Range<u64>, Error)> {
        if run.is_empty() || !self.has_any.load(Ordering::Acquire) {
            return None;
        }
        let causes = self.causes.lock();
        let (found, cause) = causes.overlapping(&run).next()?;
        Some((found.start.max(run.start)..found.end.min(run.end), (*cause.0).clone()))
    }

    /// All poisoned addresses of a contiguous region, whatever their causes.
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

    pub fn cure(&self, runs: impl Iterator<Item = Range<u64>>) {
        if self.has_any.load(Ordering::Acquire) {
            let mut causes = self.causes.lock();
            runs.for_each(|run| causes.remove(run));
            self.has_any.store(!causes.is_empty(), Ordering::Release);
        }
    }
}
