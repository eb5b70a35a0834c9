//! The choices that one run is started with.

use crate::runtime::marker::Marker;

/// Options for [`Program::run_with`](crate::Program::run_with). All are off by default.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RunOptions {
    pub(super) profile: bool,
    pub(super) progress: bool,
    pub(super) debug: bool,
    pub(super) after: Option<Marker>,
}

impl RunOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether each op is timed, for [`Frame::profile`](crate::Frame::profile).
    pub fn profile(self, profile: bool) -> Self {
        Self { profile, ..self }
    }

    /// Whether [`Run::progress`](crate::Run::progress) can follow it. It costs what a profile does.
    pub fn progress(self, progress: bool) -> Self {
        Self { progress, ..self }
    }

    /// Whether ops run one at a time, so that a device fault names its op. The arena, and whatever an
    /// op says that it overwrites, are first filled with ones, which are NaN as floats.
    ///
    /// `OVERLANE_DEBUG=1` turns it on for every run.
    pub fn debug(self, debug: bool) -> Self {
        Self { debug, ..self }
    }

    /// Starts it after another run, or after a stream's work so far.
    pub fn after(self, earlier: impl Into<Marker>) -> Self {
        Self { after: Some(earlier.into()), ..self }
    }
}
