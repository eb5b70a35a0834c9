//! Why a segment ran on streams, and not as a CUDA Graph.

use std::fmt;

/// Why a segment of a run was not replayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReplayMiss {
    /// The plan was made with `replay(false)`.
    Disabled,
    /// A segment is recorded only once it runs again.
    FirstRun,
    /// Its recording was being made, which no run waits for.
    Recording,
    /// A library call, a closure or a large copy had arguments that were not seen before.
    NewShape,
    /// Such arguments come back too seldom to pay for their recordings. Let lengths move
    /// [in steps](crate::Extent::in_steps).
    TooManyShapes,
    /// It has a closure or a library call that cannot be captured.
    NotCapturable,
    /// A library call, a closure, a copy between devices, or a kernel with a tensor map or a
    /// cooperative grid follows a device length, which the host must read for it.
    DeviceLength,
    /// It is a long pipeline of large copies, which streams run faster.
    LongPipeline,
    /// It has ops on several devices.
    SeveralDevices,
    /// The run was in debug mode.
    Debug,
    /// The back end has no CUDA Graphs, or the driver refused this one and the log says why.
    Declined,
    /// It is a large checkpoint, whose copies go to other memory in each run.
    Checkpoint,
}

impl ReplayMiss {
    pub(crate) const ALL: [Self; 12] = [
        Self::Disabled,
        Self::FirstRun,
        Self::Recording,
        Self::NewShape,
        Self::TooManyShapes,
        Self::NotCapturable,
        Self::DeviceLength,
        Self::LongPipeline,
        Self::SeveralDevices,
        Self::Debug,
        Self::Declined,
        Self::Checkpoint,
    ];
}

impl fmt::Display for ReplayMiss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Disabled => "replay is off",
            Self::FirstRun => "first run",
            Self::Recording => "still being recorded",
            Self::NewShape => "new shape of a captured call",
            Self::TooManyShapes => "too many shapes of captured calls",
            Self::NotCapturable => "a call cannot be captured",
            Self::DeviceLength => "a call follows a device length",
            Self::LongPipeline => "a long pipeline is faster on streams",
            Self::SeveralDevices => "several devices",
            Self::Debug => "debug mode",
            Self::Declined => "no CUDA Graph could be made",
            Self::Checkpoint => "a large checkpoint",
        })
    }
}

/// How many segments ran on streams for each reason.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct ReplayMisses(pub(crate) [u64; ReplayMiss::ALL.len()]);

impl ReplayMisses {
    /// How many did for this reason.
    pub fn count(&self, reason: ReplayMiss) -> u64 {
        self.0[reason as usize]
    }

    /// Each reason that has come up, with its count.
    pub fn iter(&self) -> impl Iterator<Item = (ReplayMiss, u64)> + use<> {
        ReplayMiss::ALL.into_iter().zip(self.0).filter(|&(_, count)| count > 0)
    }
}

impl fmt::Debug for ReplayMisses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
