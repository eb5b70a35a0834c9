//! A point in a stream's or a run's work, for other work to wait for.

use std::fmt;
use std::sync::Arc;

use crate::runtime::reactor::Submission;

/// The end of a [`Run`](crate::Run), or of what a [`Stream`](crate::Stream) has been given so far.
/// Made with `Marker::from(&run)` or `Marker::from(&stream)`.
///
/// Work waits for it on the device, with no trip through the host, unless it belongs to another
/// executor or to a run in which the host takes part. It only orders work: a failure does not
/// travel through it.
#[derive(Clone)]
pub struct Marker(pub(crate) Option<Arc<Submission>>);

impl fmt::Debug for Marker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Marker").finish_non_exhaustive()
    }
}
