//! The memory that a plan needs.

use std::fmt;

use crate::bytes::Bytes;

/// The memory that a [`Plan`](crate::Plan) needs, known before anything is allocated.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MemoryReport {
    /// The device memory of one run.
    pub arena: Bytes,
    /// No arena for these lanes and waits can be smaller than this.
    pub lower_bound: Bytes,
    /// What the arena would take if no two buffers shared bytes.
    pub without_reuse: Bytes,
    /// How many runs may be in flight, each with an arena.
    pub in_flight: usize,
    /// All the arenas: what loading the plan allocates on the device.
    pub device: Bytes,
    /// The pinned host memory of each frame.
    pub frame: Bytes,
    /// The lasting buffers that its slots take. They are yours, and not counted in `device`.
    pub slots: Bytes,
}

impl fmt::Display for MemoryReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { arena, lower_bound, without_reuse, in_flight, device, frame, slots } = self;
        writeln!(f, "planned peak  {device} on the device ({in_flight} in flight)")?;
        writeln!(
            f,
            "  each run    {arena} (lower bound {lower_bound}, without reuse {without_reuse})"
        )?;
        write!(f, "  each frame  {frame} pinned")?;
        if slots.get() > 0 {
            write!(f, "\n  slots       {slots} in lasting buffers")?;
        }
        Ok(())
    }
}
