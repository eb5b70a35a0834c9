//! What varies between runs without a new plan: scalars and lengths.

use std::marker::PhantomData;
use std::ops::{Mul, RangeBounds};
use std::sync::Arc;

use super::handle::{Key, typed_handle};
use crate::base::element::{ElementType, Number};
use crate::base::error::{ErrorKind, Result};

/// A number that each run sets with [`Frame::set`](crate::Frame::set).
pub struct Scalar<T> {
    pub(crate) key: Key,
    pub(crate) element: PhantomData<fn() -> T>,
}

typed_handle!(Scalar, key);

/// A count that each run may lower with [`Frame::set_len`](crate::Frame::set_len). Memory is
/// planned for its bound; copies, built-in ops and grids follow the run's value.
#[derive(Clone, Copy, Debug)]
pub struct Length {
    pub(crate) key: Key,
    pub(crate) max: u64,
}

/// A number of elements: a `usize`, a [`Length`], or a `Length` times a `usize`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Extent {
    /// The value with any `Length` at its maximum. Saturates on overflow, so limits refuse it.
    pub(crate) max: u64,
    /// The `Length` that the value follows, and the factor that multiplies it. `None` if fixed.
    pub(crate) follows: Option<(Key, u64)>,
}

impl Extent {
    pub(crate) fn fixed(max: u64) -> Self {
        Self { max, follows: None }
    }

    pub(crate) fn times(self, factor: u64) -> Self {
        let follows = self.follows.map(|(key, old)| (key, old.saturating_mul(factor)));
        Self { max: self.max.saturating_mul(factor), follows }
    }

    /// The value in a run with these parameters.
    pub(crate) fn at(self, parameters: &[u64]) -> u64 {
        let scaled = |(key, factor): (Key, u64)| parameters[key.index()].saturating_mul(factor);
        self.follows.map_or(self.max, scaled).min(self.max)
    }
}

impl From<usize> for Extent {
    fn from(count: usize) -> Self {
        Self::fixed(count as u64)
    }
}

impl From<Length> for Extent {
    fn from(length: Length) -> Self {
        Self { max: length.max, follows: Some((length.key, 1)) }
    }
}

impl Mul<usize> for Length {
    type Output = Extent;

    fn mul(self, factor: usize) -> Extent {
        Extent::from(self).times(factor as u64)
    }
}

/// Checks a value, given as bits. Returns the reason if the value is out of range.
type RangeCheck = dyn Fn(u64) -> Option<String> + Send + Sync;

/// A scalar or a length, as the graph keeps it. Values travel as the low bytes of a `u64`.
#[derive(Clone)]
pub(crate) struct ParameterInfo {
    pub key: Key,
    pub name: Arc<str>,
    pub element: &'static ElementType,
    /// A length starts at its bound. A scalar has no default.
    pub default: Option<u64>,
    range_checks: Vec<Arc<RangeCheck>>,
}

impl ParameterInfo {
    pub fn new<T: Number>(key: Key, name: &str, range: impl RangeBounds<T>) -> Self {
        use std::ops::Bound::{Excluded, Included, Unbounded};
        let range = (range.start_bound().cloned(), range.end_bound().cloned());
        let range_check = move |bits: u64| {
            let value: T = bytemuck::pod_read_unaligned(&bits.to_ne_bytes()[..size_of::<T>()]);
            if range.contains(&value) {
                return None;
            }
            let low = match range.0 {
                Included(low) | Excluded(low) => format!("{low:?}"),
                Unbounded => String::new(),
            };
            Some(match range.1 {
                Included(high) => format!("is {value:?}, outside {low}..={high:?}"),
                Excluded(high) => format!("is {value:?}, outside {low}..{high:?}"),
                Unbounded => format!("is {value:?}, outside {low}.."),
            })
        };
        let (name, element) = (name.into(), ElementType::of::<T>());
        Self { key, name, element, default: None, range_checks: vec![Arc::new(range_check)] }
    }

    /// Intersects this parameter's range with that of `other`.
    pub fn narrow(&mut self, other: &Self) {
        for theirs in &other.range_checks {
            if !self.range_checks.iter().any(|ours| Arc::ptr_eq(ours, theirs)) {
                self.range_checks.push(theirs.clone());
            }
        }
    }

    pub fn bits<T: Number>(value: T) -> u64 {
        let mut bytes = [0; 8];
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        u64::from_ne_bytes(bytes)
    }

    pub fn check(&self, value: Option<u64>) -> Result<()> {
        let problem = match value {
            Some(bits) => self.range_checks.iter().find_map(|range_check| range_check(bits)),
            None => Some("is not set; set it on the frame before the run".to_owned()),
        };
        problem.map_or(Ok(()), |problem| {
            Err(ErrorKind::Parameter { name: self.name.to_string(), problem }.into())
        })
    }
}
