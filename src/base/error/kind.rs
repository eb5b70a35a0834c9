//! Every cause of an error, with its numbers and its message.

use std::fmt;
use std::sync::Arc;

use super::Error;
use crate::base::bytes::Bytes;
use crate::base::device::{Device, Space};

/// The cause of an [`Error`].
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum ErrorKind {
    /// A handle was used with a graph, program or executor that did not make it.
    #[error("this {what} belongs to another {owner}")]
    #[non_exhaustive]
    Foreign { what: &'static str, owner: &'static str },
    /// A range reaches outside what it was taken from.
    #[error("elements {start}..{end} of `{buffer}` are outside 0..{len}")]
    #[non_exhaustive]
    OutOfRange { buffer: String, start: u64, end: u64, len: u64 },
    /// A size or a count is above what is supported.
    #[error("{what} is {asked}, above the limit of {most}")]
    #[non_exhaustive]
    Limit { what: String, asked: u128, most: u64 },
    /// Two views that must match do not.
    #[error("the shapes differ: {first} against {second}")]
    #[non_exhaustive]
    ShapeMismatch { first: String, second: String },
    /// An op writes bytes that another of its own accesses names.
    #[error(
        "its write to `{buffer}` overlaps another of its accesses; write to another buffer, or for a \
         kernel of your own, declare one `update`"
    )]
    #[non_exhaustive]
    SelfOverlap { buffer: String },
    /// An op was given a buffer that it cannot reach.
    #[error("`{buffer}` must be in {needed} memory here; copy it there first")]
    #[non_exhaustive]
    WrongSpace { buffer: String, needed: Space },
    /// An op reads bytes that no earlier op wrote.
    #[error(
        "it needs `{buffer}` at byte {offset}, which no earlier op is sure to write; fill it first, \
         or read it only up to the length that was written, for a region with `rows`. An `update` \
         needs the old bytes, and so does a write by a loop that may take no turn, or by a kernel \
         whose grid follows a device length"
    )]
    #[non_exhaustive]
    Unwritten { buffer: String, offset: u64 },
    /// Two ops of an imported DAG conflict, and no path orders them.
    #[error(
        "`{first}` and `{second}` conflict on `{buffer}`, and no path orders them; add an edge"
    )]
    #[non_exhaustive]
    Race { first: String, second: String, buffer: String },
    /// The edges form a cycle. `ops` holds the first few of its `len` ops.
    #[error("{len} ops form a cycle: {} -> ...", .ops.join(" -> "))]
    #[non_exhaustive]
    Cycle { ops: Vec<String>, len: usize },
    /// The arguments do not fit a kernel's or a task's parameters.
    #[error("wrong arguments: {problem}")]
    #[non_exhaustive]
    Arguments { problem: String },
    /// A per-run scalar or length is unset or outside its range.
    #[error("`{name}` {problem}")]
    #[non_exhaustive]
    Parameter { name: String, problem: String },
    /// A slot is unbound, or bound to a buffer that does not suit it.
    #[error("slot `{slot}` {problem}")]
    #[non_exhaustive]
    Binding { slot: String, problem: String },
    /// An option or a request makes no sense.
    #[error("{problem}")]
    #[non_exhaustive]
    Invalid { problem: String },
    /// A plan's budget is below what one op needs on the device at once.
    #[error(
        "it needs {} at once, which a budget of {budget} does not hold; the least that works \
         with {in_flight} in flight is {} bytes ({least})", Holders(.buffers), .least.get()
    )]
    #[non_exhaustive]
    Budget { budget: Bytes, least: Bytes, in_flight: usize, buffers: Vec<Holder> },
    /// A file cannot be read as what it should be. `place` is a line and a column, a path to an
    /// entry, or both.
    #[error("{place}: {problem}")]
    #[non_exhaustive]
    File { place: String, problem: String },
    /// The checker refused a plan. This is a bug in Overlane.
    #[error("the plan is unsound: {reason}")]
    #[non_exhaustive]
    Unsound { reason: String },
    /// A kernel did not compile or load.
    #[error("kernel `{kernel}` did not build:\n{log}")]
    #[non_exhaustive]
    Compile { kernel: String, log: String },
    /// A device, a library or a CPU twin is missing.
    #[error("{what}; {remedy}")]
    #[non_exhaustive]
    Unavailable { what: String, remedy: &'static str },
    /// An allocation failed. `free` is unknown where the system does not tell.
    #[error("out of {space} memory: asked for {asked}{}{}", Free(*.free), HeldBy(.holders))]
    #[non_exhaustive]
    OutOfMemory { space: Space, asked: Bytes, free: Option<Bytes>, holders: Vec<Holder> },
    /// An executor's budget has no room, and no work in flight is sure to free enough.
    #[error(
        "the executor's budget of {budget} of {space} memory has no room for {asked}{}; \
         drop something or raise the budget",
        HeldBy(.holders)
    )]
    #[non_exhaustive]
    OverBudget { space: Space, asked: Bytes, budget: Bytes, holders: Vec<Holder> },
    /// A lasting buffer is borrowed or in use in a way that conflicts with this use.
    #[error("`{buffer}` is in use by {by}")]
    #[non_exhaustive]
    InUse { buffer: String, by: &'static str },
    /// The contents of a tensor's side are needed, but the other side is newer.
    #[error("the {side} side of `{tensor}` is stale; {remedy} it first")]
    #[non_exhaustive]
    Stale { tensor: String, side: &'static str, remedy: &'static str },
    /// A tensor's device side has not been allocated.
    #[error("`{tensor}` has no device side; await its `upload` or `allocate` first")]
    #[non_exhaustive]
    NotOnDevice { tensor: String },
    /// A dry run freed a handle twice. Only the last 1,024 freed handles are remembered.
    #[error("handle {handle} on {device} has already been freed")]
    #[non_exhaustive]
    DoubleFree { device: Device, handle: u64 },
    /// A dry run freed a handle that it never booked, or freed long ago.
    #[error("handle {handle} is not booked on {device}")]
    #[non_exhaustive]
    UnknownHandle { device: Device, handle: u64 },
    /// A dry run booked a handle that is live.
    #[error("handle {handle} on {device} is booked by `{owner}`; free it or use another")]
    #[non_exhaustive]
    HandleInUse { device: Device, handle: u64, owner: String },
    /// An executor's tracker was asked to book or to free.
    #[error("an executor's tracker only shows its real memory; use `Tracker::new` for a dry run")]
    NotDryRun,
    /// Every stream that may be leased is leased.
    #[error("all {most} leases are held; drop one. They were taken at {}", .holders.join(", "))]
    #[non_exhaustive]
    LeasesHeld { most: usize, holders: Vec<String> },
    /// The driver or a library refused a call. The device stays usable.
    #[error("{call} failed: {message} (code {code})")]
    #[non_exhaustive]
    Driver { call: &'static str, code: i32, message: String },
    /// The device hit a fault, such as a trap or an illegal address, and has stopped.
    #[error(
        "the device has faulted: {message} (code {code}); it is unusable until the process ends"
    )]
    #[non_exhaustive]
    DeviceFault { code: i32, message: String },
    /// A Cholesky factorisation met a pivot that is not above 0. Pivots count from 0.
    #[error("the matrix is not positive definite, at pivot {pivot}")]
    #[non_exhaustive]
    NotPositiveDefinite { pivot: usize },

    /// An LU factorisation met a pivot that is exactly 0. Pivots count from 0.
    #[error("the matrix is singular, at pivot {pivot}")]
    #[non_exhaustive]
    Singular { pivot: usize },

    /// Every block of a resident kernel waited for another block, for the whole
    /// [limit](crate::PlanOptions::stall_limit). The device stays usable.
    #[error(
        "it waited for {limit:?} while no block task ran; some kernel may have written outside its views"
    )]
    #[non_exhaustive]
    Stalled { limit: std::time::Duration },
    /// The graphs of a communicator's ranks do not fit each other. The communicator stays usable.
    #[error("the ranks disagree: {problem}")]
    #[non_exhaustive]
    Disagreement { problem: String },
    /// A communicator was aborted because a rank died, failed or never joined. The device stays
    /// usable.
    #[error("the communicator has been aborted: {reason}")]
    #[non_exhaustive]
    Aborted { reason: String },
    /// A host task or a CPU twin returned an error.
    #[error("{error}")]
    #[non_exhaustive]
    Task { error: Arc<dyn std::error::Error + Send + Sync> },
    /// A host task, a CPU twin or another closure panicked.
    #[error("it panicked: {message}")]
    #[non_exhaustive]
    Panicked { message: String },
    /// The run was cancelled.
    #[error("cancelled: {reason}")]
    #[non_exhaustive]
    Cancelled { reason: &'static str },
    /// The work needs bytes of a lasting buffer that failed or cancelled work may have written.
    #[error(
        "`{buffer}` is poisoned at bytes {bytes:?} until they are overwritten, as work that had \
         started to write them failed: {cause}"
    )]
    #[non_exhaustive]
    Poisoned { buffer: String, bytes: std::ops::Range<u64>, cause: Error },
    /// The work needs bytes of an [`unwritten`](crate::Executor::unwritten) buffer that nothing has written.
    #[error(
        "`{buffer}` was made with no values, and nothing since is sure to have written its bytes \
         {bytes:?}; a write that follows a device length does not count"
    )]
    #[non_exhaustive]
    NoValues { buffer: String, bytes: std::ops::Range<u64> },
    /// The awaited work does not depend on a gate, but still cannot proceed while that gate is
    /// shut.
    #[error("it has waited {waited:?} for the shut gate `{gate}`, {why}")]
    #[non_exhaustive]
    Gated { gate: String, waited: std::time::Duration, why: &'static str },
    /// A run gave up waiting for an arena, because the run that holds it is paused until its values
    /// are received.
    #[error(
        "it has waited {waited:?} for the arena of an earlier run, whose values on `{channel}` are not \
         being received; take them, drop their receiver, await that run, or raise `in_flight` or `stall_limit`"
    )]
    #[non_exhaustive]
    Unreceived { channel: String, waited: std::time::Duration },
    /// An async host task cannot make progress, because `wait` blocks every thread of its tokio
    /// runtime.
    #[error(
        "for {waited:?}, `wait` has blocked every thread of the tokio runtime that this host task \
         runs on; use `.await` in async code"
    )]
    #[non_exhaustive]
    RuntimeBlocked { waited: std::time::Duration },
    /// The system refused to read or to write a file.
    #[error("cannot {action} {path:?}: {error}")]
    #[non_exhaustive]
    Io { action: &'static str, path: std::path::PathBuf, error: Arc<std::io::Error> },
    /// An executor, or CUDA, was used in a process that was forked after it had been opened.
    #[error(
        "this process was forked after the device had been opened; fork first, or start a new program"
    )]
    Forked,
    /// The executor has been shut down.
    #[error("the executor has been shut down")]
    ShutDown,
}

impl ErrorKind {
    /// Refuses an `asked` above `max`.
    #[inline]
    pub(crate) fn limit(what: impl fmt::Display, asked: u128, max: u64) -> Result<u64, Error> {
        if asked <= max.into() {
            return Ok(asked as u64);
        }
        Err(Self::above_limit(&what, asked, max))
    }

    #[cold]
    fn above_limit(what: &dyn fmt::Display, asked: u128, max: u64) -> Error {
        Self::Limit { what: what.to_string(), asked, most: max }.into()
    }
}

/// An owner of memory, as an error names it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// The owner's name.
    pub name: String,
    /// How much memory the owner holds.
    pub bytes: Bytes,
}

struct Free(Option<Bytes>);

impl fmt::Display for Free {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.map_or(Ok(()), |free| write!(f, " with {free} free"))
    }
}

struct HeldBy<'a>(&'a [Holder]);

impl fmt::Display for HeldBy<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() { Ok(()) } else { write!(f, "; held by {}", Holders(self.0)) }
    }
}

/// Displays the first eight holders, and a total for the rest.
pub(crate) struct Holders<'a>(pub &'a [Holder]);

impl fmt::Display for Holders<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shown, rest) = self.0.split_at(self.0.len().min(8));
        for (index, Holder { name, bytes }) in shown.iter().enumerate() {
            write!(f, "{}`{}` ({bytes})", if index == 0 { "" } else { ", " }, name.escape_debug())?;
        }
        match rest.iter().fold(0, |sum: u64, holder| sum.saturating_add(holder.bytes.0)) {
            _ if rest.is_empty() => Ok(()),
            bytes => write!(f, " and {} more ({})", rest.len(), Bytes(bytes)),
        }
    }
}
