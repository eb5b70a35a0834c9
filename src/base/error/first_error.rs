//! The first error of a piece of work, shared by the threads that do the work.

use std::sync::OnceLock;

use super::{Error, Result};

/// Empty while nothing has gone wrong. The first error stays.
#[derive(Debug, Default)]
pub(crate) struct FirstError(OnceLock<Error>);

impl FirstError {
    pub fn fail(&self, error: Error) {
        self.0.get_or_init(|| error);
    }

    pub fn note(&self, result: Result<()>) {
        if let Err(error) = result {
            self.fail(error);
        }
    }

    pub fn has_failed(&self) -> bool {
        self.0.get().is_some()
    }

    pub fn result(&self) -> Result<()> {
        self.0.get().cloned().map_or(Ok(()), Err)
    }
}
