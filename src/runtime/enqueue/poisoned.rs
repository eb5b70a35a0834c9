//! Asks which elements of a lasting buffer are poisoned, in the order of the calls.

use std::ops::Range;
use std::sync::Arc;

use crate::base::lock::Mutex;

use super::destination::{Destination, Job};
use crate::backend::StreamId;
use crate::base::error::Result;
use crate::base::pending::Pending;
use crate::kernel::Mode;
use crate::runtime::lasting::BufferRange;
use crate::runtime::reactor::{Pace, Start};

/// Reads the poison as its submission ends. Earlier writers have ended by then, and later ones have
/// not.
struct FindPoison<T> {
    range: BufferRange,
    found: Arc<Mutex<Vec<Range<usize>>>>,
    element: std::marker::PhantomData<fn() -> T>,
}

impl<T: 'static> Job for FindPoison<T> {
    fn pace(&self) -> Pace {
        Pace::Quick
    }

    fn enqueue(&mut self, _: &mut Start<'_>, _: StreamId) -> Result<()> {
        Ok(())
    }

    fn finish(&self) {
        *self.found.lock() = self.range.poisoned::<T>();
    }
}

pub(crate) fn poisoned<T: 'static>(range: Result<BufferRange>) -> Pending<Vec<Range<usize>>> {
    let found = Arc::<Mutex<Vec<_>>>::default();
    let submission = range.and_then(|range| {
        let (runtime, claim) = (range.memory.runtime.clone(), range.claim(Mode::Read));
        let job = FindPoison::<T> { range, found: found.clone(), element: Default::default() };
        Destination::pool(&runtime).submit(job, vec![claim.tolerating_poison()])
    });
    Pending::new(async move {
        submission?.ended().await?;
        Ok(std::mem::take(&mut *found.lock()))
    })
}
