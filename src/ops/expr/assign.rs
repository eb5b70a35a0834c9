//! The ops that expressions become: assignments, prefix sums and selections.

use petgraph::graph::NodeIndex;
use smallvec::SmallVec;

use super::build::{Builder, Level};
use super::item::Type;
use super::node::{Indexing, Node};
use super::program::{Pattern, Store};
use super::{Expr, Fits, Stored};
use crate::base::element::Number;
use crate::base::error::{ErrorKind, Result};
use crate::graph::{Access, Buffer, Graph, Op, Operand, View};

/// A view and its new value, for [`Op::assign_all`]. [`View::set`] makes one.
#[derive(Clone)]
#[must_use]
pub struct Assignment {
    target: Access,
    parts: SmallVec<[Node; 2]>,
}

impl std::fmt::Debug for Assignment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Assignment").field(&self.target).finish()
    }
}

impl<T: Stored> Expr<T> {
    fn parts(self) -> SmallVec<[Node; 2]> {
        let imaginary = (T::PARTS == 2).then(|| self.imaginary_or_zero());
        [self.real].into_iter().chain(imaginary).collect()
    }
}

impl<T: Stored> View<T> {
    /// This view as one of several results of an op.
    pub fn set(&self, value: impl Fits<T>) -> Assignment {
        Assignment { target: self.write(), parts: value.fit().parts() }
    }
}

#[track_caller]
pub(in crate::ops) fn assign_named(name: &'static str, all: &[Assignment]) -> Op {
    let mut builder = Builder::default();
    let built = all.iter().try_for_each(|Assignment { target, parts }| {
        if parts.iter().any(|part| part.0.has_fold) {
            let store = builder.store(target, Indexing::Line, parts, Level::After)?;
            builder.program.after.stores.push(store);
        } else {
            let store = builder.store(target, Indexing::Element, parts, Level::Each)?;
            builder.program.each.stores.push(store);
        }
        Ok(())
    });
    builder.op(name, built)
}

impl Op {
    /// `to[i] = value[i]`, or if `value` has a reduction, one element for each of its results.
    ///
    /// `to` may be the very same view as one that is read element by element. [`Graph::add`] refuses any
    /// other overlap with it, and views whose sizes do not match.
    #[track_caller]
    pub fn assign<T: Stored>(to: impl Into<View<T>>, value: impl Fits<T>) -> Self {
        assign_named("assign", &[to.into().set(value)])
    }

    /// Several assignments in one pass. Each sees the views as they were before the op. Some may have
    /// reductions, all along the same axis, of the shape that the others have.
    #[track_caller]
    pub fn assign_all(all: impl IntoIterator<Item = Assignment>) -> Self {
        assign_named("assign", &Vec::from_iter(all))
    }
}

/// `to[i] = values[0] + … + values[i]`: one running sum through all rows. `to` may be a view that `values` reads.
#[track_caller]
pub fn prefix_sum<T: Number>(values: impl Into<Expr<T>>, to: impl Into<View<T>>) -> Op {
    let (mut builder, parts) = (Builder::default(), values.into().parts());
    let store = builder.store(&to.into().write(), Indexing::Element, &parts, Level::Each);
    let built = store.map(|store| builder.program.pattern = Pattern::PrefixSum(store));
    builder.op("prefix sum", built)
}

impl Graph {
    /// Adds an [`Op::assign`].
    ///
    /// # Errors
    /// As for [`add`](Self::add).
    #[track_caller]
    pub fn assign<T: Stored>(
        &mut self,
        to: impl Into<View<T>>,
        value: impl Fits<T>,
    ) -> Result<NodeIndex> {
        self.add(Op::assign(to, value))
    }

    /// Adds an [`Op::assign_all`].
    ///
    /// # Errors
    /// As for [`add`](Self::add).
    #[track_caller]
    pub fn assign_all(&mut self, all: impl IntoIterator<Item = Assignment>) -> Result<NodeIndex> {
        self.add(Op::assign_all(all))
    }

    /// A new buffer with the `values` for which `test` holds, in order. Its length is a
    /// [device length](Self::device_length), which [`View::extent`] gives. An op that could read past
    /// that length is refused.
    ///
    /// # Errors
    /// As for [`add`](Self::add).
    #[track_caller]
    pub fn select<T: Stored>(
        &mut self,
        values: impl Into<Expr<T>>,
        test: impl Into<Expr<bool>>,
    ) -> Result<Buffer<T>> {
        let (mut builder, parts, test) =
            (Builder::default(), values.into().parts(), test.into().cast::<u32>());
        let mut flatten = || {
            let steps =
                parts.iter().map(|part| builder.step(part, Level::Each)).collect::<Result<_>>()?;
            let (test, bound) =
                (builder.step(&test.real, Level::Each)?, builder.shape()?.max_count());
            Ok((
                steps,
                test,
                ErrorKind::limit(
                    "the number of elements to select from",
                    bound.into(),
                    u32::MAX.into(),
                )?,
            ))
        };
        let (steps, test, bound) = match flatten() {
            Ok(flattened) => flattened,
            Err(error) => {
                return Err(self
                    .add(builder.op("select", Err(error)))
                    .expect_err("it has a defect"));
            }
        };
        let length = self.device_length("selected", bound as usize);
        let (kept, count) = (self.buffer::<T>("selected", length), self.buffer::<u32>("count", 1));
        let view = builder.view(&kept.range(..).write(), T::part_type(), Indexing::Packed);
        builder.view(&count.write(), Type::U32, Indexing::Single);
        builder.number(Type::U64, Operand::Count(bound.into()));
        builder.program.pattern = Pattern::Select { test, values: Store { view, steps } };
        self.add(builder.op("select", Ok(())))?;
        self.edit().buffers.edit_buffer(kept.key.index()).is_selection = true;
        self.set_len(length, count).map(|_| kept)
    }
}
