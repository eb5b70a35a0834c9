//! The ways in which a case can fail.

use std::fmt;
use std::mem::discriminant;

use overlane::{Error, Failed};

pub type Checked<T = ()> = Result<T, Failure>;

#[derive(Debug)]
pub enum Failure {
    /// Bytes differ from the model's.
    Wrong(String),
    Error(Error),
    Panic(String),
}

impl Failure {
    /// Whether the two could have one cause. Shrinking often makes a graph that is rightly refused,
    /// and that must not pass for the failure that is being shrunk.
    pub fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Error(a), Self::Error(b)) => discriminant(a.kind()) == discriminant(b.kind()),
            _ => discriminant(self) == discriminant(other),
        }
    }
}

pub fn compare(what: fmt::Arguments<'_>, found: &[u32], expected: &[u32]) -> Checked {
    if found == expected {
        return Ok(());
    }
    let wrong = Vec::from_iter((0..found.len()).filter(|&at| expected.get(at) != Some(&found[at])));
    Err(Failure::Wrong(match wrong[..] {
        [first, ..] if found.len() == expected.len() => format!(
            "{what}: {} of {} elements are wrong, in {first}..={}; the first is {:#x}, not {:#x}",
            wrong.len(),
            found.len(),
            wrong[wrong.len() - 1],
            found[first],
            expected[first],
        ),
        _ => format!("{what}: there are {} elements, not {}", found.len(), expected.len()),
    }))
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl<T> From<Failed<T>> for Failure {
    fn from(failed: Failed<T>) -> Self {
        Self::Error(failed.into())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Wrong(text) => f.write_str(text),
            Self::Error(error) => error.fmt(f),
            Self::Panic(text) => write!(f, "a panic: {text}"),
        }
    }
}
