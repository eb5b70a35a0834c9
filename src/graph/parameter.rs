//! What varies between runs without a new plan: scalars and lengths.

use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use super::extent::FormulaTable;
use super::formula::Variable;
use super::handle::{Key, typed_handle};
use crate::base::element::{ElementType, Number};
use crate::base::error::{ErrorKind, Result};

/// A number that each run sets with [`Frame::set`](crate::Frame::set).
pub struct Scalar<T> {
    pub(crate) key: Key,
    pub(crate) element_type: &'static ElementType,
    pub(crate) element: PhantomData<fn() -> T>,
}

typed_handle!(Scalar, key);

/// A count or an offset, from 0 to a bound, that differs from run to run. The host sets it with
/// [`Frame::set_len`](crate::Frame::set_len), or the device with [`Op::set_len`](crate::Op::set_len).
///
/// Memory is planned for the bound. Views, copies, built-in ops, grids and loops follow the run's
/// value. Arithmetic on it gives an [`Extent`](crate::Extent).
#[derive(Clone, Copy, Debug)]
pub struct Length(pub(crate) Variable);

/// Checks a value, given as bits. Returns the reason if the value is out of range.
type RangeCheck = dyn Fn(u64) -> Option<String> + Send + Sync;

/// A scalar or a length, as the graph keeps it. Values travel as the low bytes of a `u64`.
#[derive(Clone)]
pub(crate) struct ParameterInfo {
    pub key: Key,
    pub name: Arc<str>,
    /// What a new frame has for it. A scalar has no default.
    pub default: Option<u64>,
    /// Set unless it is a scalar.
    pub length: Option<Variable>,
    _formulas: Option<Arc<FormulaTable>>,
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
        let range_checks = vec![Arc::new(range_check) as _];
        Self { key, name: name.into(), default: None, length: None, _formulas: None, range_checks }
    }

    pub fn of_length(length: Variable, name: &str, default: u64) -> Self {
        Self {
            default: Some(default),
            length: Some(length),
            _formulas: Some(Arc::new(FormulaTable::new(length.key))),
            ..Self::new(length.key, name, 0..=length.max)
        }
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
            None => Some(
                "is not set; set it on the frame before the run, or in a job, use `value`"
                    .to_owned(),
            ),
        };
        problem.map_or(Ok(()), |problem| {
            Err(ErrorKind::Parameter { name: self.name.to_string(), problem }.into())
        })
    }
}
