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

    /// Takes a value back from work that has ended with `result`.
    pub(crate) fn take_back<U, const RANK: u8>(
        result: Result<(), Error>,
        shared: &Mutex<U, RANK>,
        take: impl FnOnce(&mut U) -> T,
    ) -> Result<T, Self> {
        // Only in a forked child can it still be locked, by a thread that is gone.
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

    /// What the call took. It is `None` only if the driver could not show that the device has
    /// let go of it, in which case it is leaked.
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
