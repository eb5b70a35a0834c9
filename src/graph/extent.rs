//! `Extent`: the handle to a count that follows a graph's lengths, and its arithmetic.
//!
//! A handle is `Copy`, so its formula is kept here, in the table of the newest length that it
//! follows. That table goes with the last graph or plan that has the length.

use std::collections::BTreeMap;
use std::ops::{Add, Mul};

use indexmap::IndexSet;
use parking_lot::Mutex;

use super::formula::Formula;
use super::handle::Key;
use super::parameter::Length;

/// By the serial number of a length. The lock has no rank, as a graph may be dropped under any other.
static TABLES: Mutex<BTreeMap<u32, IndexSet<Formula>>> = Mutex::new(BTreeMap::new());

/// Keeps the table of one length.
pub(super) struct FormulaTable(u32);

impl FormulaTable {
    pub fn new(length: Key) -> Self {
        TABLES.lock().insert(length.serial(), IndexSet::new());
        Self(length.serial())
    }
}

impl Drop for FormulaTable {
    fn drop(&mut self) {
        let formulas = TABLES.lock().remove(&self.0);
        drop(formulas);
    }
}

/// A number of elements, rows or blocks, which may differ from run to run: a `usize`, a
/// [`Length`], or an expression of them.
///
/// ```
/// # let mut graph = overlane::Graph::new();
/// let (seen, rows) = (graph.offset("seen", 4095), graph.length("rows", 64));
/// let keys = (seen + rows).min(4096) * 128;
/// assert_eq!((keys.bound(), keys.div_ceil(256).bound()), (4096 * 128, 2048));
/// assert_eq!((seen + rows) * 2, 2 * rows + seen * 2);
/// ```
///
/// Memory is planned for the bound. The arithmetic never fails. An op is refused if one of its
/// extents can overflow 64 bits, is divided by 0, or has over 256 factors when multiplied out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Extent {
    /// The value with every length at its bound.
    pub(crate) max: u64,
    /// The table that has its formula, and the place there. `None` if it is fixed.
    entry: Option<(u32, u32)>,
}

impl Extent {
    pub(crate) fn fixed(max: u64) -> Self {
        Self { max, entry: None }
    }

    pub(crate) fn varies(self) -> bool {
        self.entry.is_some()
    }

    pub(crate) fn formula(self) -> Formula {
        let Some((table, place)) = self.entry else { return self.max.into() };
        let found = TABLES.lock().get(&table).and_then(|it| it.get_index(place as usize).cloned());
        found.unwrap_or_else(|| Formula::unusable(Key::in_no_graph(table), self.max))
    }
}

impl From<Formula> for Extent {
    fn from(formula: Formula) -> Self {
        let (max, mut newest) = (formula.max(), None);
        formula.each_length(&mut |length| newest = newest.max(Some(length.key.serial())));
        let entry = newest.map(|table| {
            let place = TABLES.lock().get_mut(&table).map(|it| it.insert_full(formula).0);
            (table, place.unwrap_or(0) as u32)
        });
        Self { max, entry }
    }
}

impl From<usize> for Extent {
    fn from(count: usize) -> Self {
        Self::fixed(count as u64)
    }
}

impl From<Length> for Extent {
    fn from(length: Length) -> Self {
        Formula::from(length.0).into()
    }
}

fn formula(extent: impl Into<Extent>) -> Formula {
    extent.into().formula()
}

macro_rules! arithmetic {
    ($($type:ty),*) => {$(
        impl $type {
            /// The greatest value that it can take.
            pub fn bound(self) -> usize {
                Extent::from(self).max as usize
            }

            /// The quotient, rounded up.
            pub fn div_ceil(self, divisor: usize) -> Extent {
                formula(self).div_ceil(divisor as u64).into()
            }

            /// The lesser of the two, in each run.
            pub fn min(self, other: impl Into<Extent>) -> Extent {
                formula(self).minimum(&formula(other)).into()
            }

            /// Rounded up to a multiple of `step`, but not past its bound.
            ///
            /// A library call needs a recording for each shape that it has. If its dimensions move
            /// in steps, a few recordings serve all runs.
            pub fn in_steps(self, step: usize) -> Extent {
                (self.div_ceil(step) * step.max(1)).min(self.bound())
            }
        }

        impl<T: Into<Extent>> Add<T> for $type {
            type Output = Extent;

            fn add(self, other: T) -> Extent {
                formula(self).add(&formula(other)).into()
            }
        }

        impl<T: Into<Extent>> Mul<T> for $type {
            type Output = Extent;

            fn mul(self, other: T) -> Extent {
                formula(self).mul(&formula(other)).into()
            }
        }

        impl Add<$type> for usize {
            type Output = Extent;

            fn add(self, other: $type) -> Extent {
                other + self
            }
        }

        impl Mul<$type> for usize {
            type Output = Extent;

            fn mul(self, other: $type) -> Extent {
                other * self
            }
        }
    )*};
}

arithmetic!(Length, Extent);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Graph;

    #[test]
    fn formulas_go_with_the_last_graph_that_has_their_length() {
        let mut graph = Graph::new();
        let length = graph.length("length", 9);
        let (extent, plan) = (length * 2 + 1, graph.plan().unwrap());
        let has_table = || TABLES.lock().contains_key(&length.0.key.serial());
        drop(graph);
        assert!(has_table() && extent.formula().lengths() == [length.0]);
        drop(plan);
        assert_eq!(((extent * 2).bound(), has_table()), (38, false));
    }
}
