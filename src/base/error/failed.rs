//! An error that gives back what was moved into the call.

use std::fmt;

use crate::base::lock::Mutex;

use super::{Error, ErrorKind};

/// An [`Error`] together with the frame, `Vec` or buffer that the call took. `?` turns it into a
/// plain `Error`.
pub struct Failed<T> {
    error: Error,
    value: Option<Box<T>>,
}

impl<T> Failed<T> {
    pub(crate) fn new(error: Error, value: Option<T>) -> Self {
        let value = value.map(Box::new);
        Self { error, value }
    }

    /// Moves the caller's value out of `shared`, once the work that used it has ended with
    /// `result`.
    pub(crate) fn take_back<U, const RANK: u8>(
        result: Result<(), Error>,
        shared: &Mutex<U, RANK>,
        take: impl FnOnce(&mut U) -> T,
    ) -> Result<T, Self> {
        // `shared` can still be locked only in a forked child, by a thread that did not survive the
        // fork.
        match (result, shared.try_lock().map(|mut value| take(&mut value))) {
            (Ok(()), Some(value)) => Ok(value),
            (result, value) => {
                Err(Self::new(result.err().unwrap_or(ErrorKind::Forked.into()), value))
            }
        }
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The value that was moved into the call. `None` only if the executor could not prove that the
    /// device has finished with the value, which is then leaked.
    pub fn into_inner(self) -> Option<T> {
        self.value.map(|value| *value)
    }
}

impl<T> From<Failed<T>> for Error {
    fn from(failed: Failed<T>) -> Self {
        failed.error
    }
}

impl<T> fmt::Display for Failed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> fmt::Debug for Failed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for Failed<T> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}
