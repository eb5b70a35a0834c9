//! The one error type, and where an error came from.

mod failed;
mod first_error;
mod kind;

use std::any::Any;
use std::backtrace::{Backtrace, BacktraceStatus};
use std::fmt;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::Arc;

pub use failed::Failed;
pub(crate) use first_error::FirstError;
pub(crate) use kind::Holders;
pub use kind::{ErrorKind, Holder};

use crate::base::bytes::Bytes;
use crate::base::device::Space;

/// A `Result` whose error type defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error type, boxed, as a host task returns it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong, and in which op.
#[derive(Clone)]
pub struct Error(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    kind: ErrorKind,
    op: Option<Label>,
    backtrace: Arc<Backtrace>,
}

/// The name of an op or a buffer. Default names are static, and need no allocation.
#[derive(Clone, Debug)]
pub(crate) enum Name {
    Fixed(&'static str),
    Shared(Arc<str>),
}

impl std::ops::Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        match self {
            Self::Fixed(name) => name,
            Self::Shared(name) => name,
        }
    }
}

/// An op's name and the source line that made it, for error messages.
#[derive(Clone, Debug)]
pub(crate) struct Label {
    pub name: Name,
    pub location: Option<&'static Location<'static>>,
}

impl Label {
    #[track_caller]
    pub fn here(name: Name) -> Self {
        let location = Some(Location::caller());
        Self { name, location }
    }
}

impl Error {
    /// The cause, with its numbers.
    pub fn kind(&self) -> &ErrorKind {
        &self.0.kind
    }

    /// The name of the op at fault, if it is known.
    pub fn op(&self) -> Option<&str> {
        self.0.op.as_ref().map(|op| &*op.name)
    }

    /// The source line that made the op at fault.
    pub fn location(&self) -> Option<&'static Location<'static>> {
        self.0.op.as_ref()?.location
    }

    /// Where the error was raised. Captured when `RUST_BACKTRACE` or `RUST_LIB_BACKTRACE` is set.
    pub fn backtrace(&self) -> &Backtrace {
        &self.0.backtrace
    }

    /// Attributes the error to `op`, unless it names an op already. A device fault is reported by
    /// whichever CUDA call comes next, so a fault is left without an op.
    pub(crate) fn in_op(self, op: &Label) -> Self {
        if self.is_device_fault() { self } else { self.surely_in_op(op) }
    }

    /// Like `in_op`, but attributes a device fault too. For an op that ran alone on the device.
    pub(crate) fn surely_in_op(mut self, op: &Label) -> Self {
        if self.0.op.is_none() {
            Arc::make_mut(&mut self.0).op = Some(op.clone());
        }
        self
    }

    pub(crate) fn is_device_fault(&self) -> bool {
        matches!(self.kind(), ErrorKind::DeviceFault { .. })
    }

    /// The error for later work that needs `bytes` of `buffer`, whose writer failed with `self`.
    pub(crate) fn poisoning(self, buffer: &str, bytes: std::ops::Range<u64>) -> Self {
        let cause = match self.kind() {
            ErrorKind::DeviceFault { .. } => return self,
            ErrorKind::NoValues { buffer: of, .. } if of.is_empty() => {
                return ErrorKind::NoValues { buffer: buffer.to_owned(), bytes }.into();
            }
            // Only the first cause is kept, or a long chain of runs would nest errors without end.
            ErrorKind::Poisoned { cause, .. } => cause.clone(),
            _ => self,
        };
        ErrorKind::Poisoned { buffer: buffer.to_owned(), bytes, cause }.into()
    }

    pub(crate) fn invalid(problem: impl Into<String>) -> Self {
        let problem = problem.into();
        ErrorKind::Invalid { problem }.into()
    }

    /// With `follow_lengths`, the two may well look alike.
    pub(crate) fn shape_mismatch(first: String, mut second: String, follow_lengths: bool) -> Self {
        if follow_lengths {
            second += "; sizes that vary match only if they are one expression of the same lengths";
        }
        ErrorKind::ShapeMismatch { first, second }.into()
    }

    /// Adds to the message of a shape mismatch. Any other error stays as it is.
    pub(crate) fn with_shape_note(mut self, note: &str) -> Self {
        if let ErrorKind::ShapeMismatch { second, .. } = &mut Arc::make_mut(&mut self.0).kind {
            *second = format!("{second}; {note}");
        }
        self
    }

    pub(crate) fn out_of_memory(
        space: Space,
        asked: u64,
        free: Option<u64>,
        holders: Vec<Holder>,
    ) -> Self {
        ErrorKind::OutOfMemory { space, asked: Bytes(asked), free: free.map(Bytes), holders }.into()
    }

    pub(crate) fn no_thread(cause: std::io::Error) -> Self {
        let what = format!("a thread could not be started: {cause}");
        ErrorKind::Unavailable { what, remedy: "raise the limit on threads" }.into()
    }

    pub(crate) fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
        let message = text.unwrap_or("no message").to_owned();
        ErrorKind::Panicked { message }.into()
    }

    /// Wraps an error from a user's code. An Overlane error passes through unchanged.
    pub(crate) fn from_user(error: BoxError) -> Self {
        match error.downcast::<Self>() {
            Ok(ours) => *ours,
            Err(theirs) => {
                let error = theirs.into();
                ErrorKind::Task { error }.into()
            }
        }
    }
}

/// Runs a user's code, and turns its panic into an error.
pub(crate) fn contain<T>(code: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(code)).unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))
}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        let backtrace = Arc::new(Backtrace::capture());
        Self(Arc::new(Inner { kind, op: None, backtrace }))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.op(), self.location()) {
            (Some(op), Some(at)) => write!(f, "op `{op}` ({}:{}): ", at.file(), at.line())?,
            (Some(op), None) => write!(f, "op `{op}`: ")?,
            _ => {}
        }
        write!(f, "{}", self.0.kind)
    }
}

// `main` and `unwrap` print with `Debug`, so it is the readable message too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")?;
        if self.backtrace().status() == BacktraceStatus::Captured {
            write!(f, "\n{}", self.backtrace())?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self.kind() {
            ErrorKind::Task { error } => Some(&**error),
            ErrorKind::Io { error, .. } => Some(&**error),
            ErrorKind::Poisoned { cause, .. } => Some(cause),
            _ => None,
        }
    }
}
