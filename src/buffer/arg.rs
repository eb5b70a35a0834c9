//! The arguments of a launch on a stream.

use std::fmt;

use crate::base::element::{Element, ElementType, Number};
use crate::base::error::{ErrorKind, Result};
use crate::graph::ArgList;
use crate::kernel::{Mode, Plain, Value, Values};
use crate::runtime::lasting::Claim;

/// A [`DeviceBuffer`](crate::DeviceBuffer) together with what a launch does to it.
#[derive(Clone)]
pub struct StreamAccess {
    pub(crate) claimed: Result<Claim>,
    pub(crate) mode: Mode,
    pub(crate) element: &'static ElementType,
}

/// One argument of a launch on a stream: a [`StreamAccess`], a number, a `usize` or a [`Plain`] struct.
#[derive(Clone)]
pub struct StreamArg(Result<(Value, Option<Claim>)>);

impl From<StreamAccess> for StreamArg {
    fn from(StreamAccess { claimed, mode, element }: StreamAccess) -> Self {
        Self(claimed.map(|claim| (Value::Memory(claim.rect(), mode, element), Some(claim))))
    }
}

impl<T: Number> From<T> for StreamArg {
    fn from(value: T) -> Self {
        Plain(value).into()
    }
}

impl<T: Element> From<Plain<T>> for StreamArg {
    fn from(value: Plain<T>) -> Self {
        Self(Ok((Value::of(value.0), None)))
    }
}

impl From<usize> for StreamArg {
    fn from(count: usize) -> Self {
        Self(Ok((Value::Count(count as u64), None)))
    }
}

/// Splits arguments into values and claims. Fails if a written buffer overlaps another argument.
pub(crate) fn resolve(args: impl ArgList<StreamArg>) -> Result<(Values, Vec<Claim>)> {
    let (mut values, mut claims, mut refusal) = (Values::new(), Vec::new(), None);
    args.each(|StreamArg(arg)| match arg {
        Ok((value, claim)) => {
            if let (Value::Memory(rect, mode, _), Some(claim)) = (&value, &claim) {
                let conflicts = |other: &Value| {
                    matches!(other, Value::Memory(other, other_mode, _)
                    if (mode.writes() || other_mode.writes()) && rect.overlaps(*other))
                };
                if values.iter().any(conflicts) {
                    refusal = Some(
                        ErrorKind::SelfOverlap { buffer: claim.memory.name.to_string() }.into(),
                    );
                }
            }
            values.push(value);
            claims.extend(claim);
        }
        Err(error) => refusal = Some(error),
    });
    refusal.map_or(Ok((values, claims)), Err)
}

impl fmt::Debug for StreamAccess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        StreamArg::from(self.clone()).fmt(f)
    }
}

impl fmt::Debug for StreamArg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.as_ref().map(|arg| &arg.0).fmt(f)
    }
}
