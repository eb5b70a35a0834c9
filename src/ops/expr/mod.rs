//! Typed expressions over views, written with Rust's operators. Each assignment is one op, whose
//! accesses, kernel and CPU version all follow from it.
//!
//! ```
//! use overlane::{Executor, Graph};
//!
//! let mut graph = Graph::new();
//! let (points, weights) = (graph.input::<i16>("points", 3 * 2), graph.input::<f32>("weights", 2));
//! let lengths = graph.output::<f32>("lengths", 3);
//! let scaled = points.cast::<f32>() * weights.each_row();
//! graph.assign(lengths, (&scaled * &scaled).per_row().sum().sqrt())?;
//!
//! let program = Executor::new()?.load(graph.plan()?).wait()?;
//! let mut frame = program.frame().wait()?;
//! frame[points].copy_from_slice(&[3, 2, 5, 6, 0, 1]);
//! frame[weights].copy_from_slice(&[1.0, 2.0]);
//! assert_eq!(program.run(frame).wait()?[lengths], [5.0, 13.0, 2.0]);
//! # Ok::<(), overlane::Error>(())
//! ```
//!
//! Types never change by themselves, so a mistake in them does not compile:
//!
//! ```compile_fail,E0277
//! let mut graph = overlane::Graph::new();
//! let (x, n) = (graph.input::<f32>("x", 4), graph.input::<u32>("n", 4));
//! graph.assign(x, x * n);
//! ```
//! ```compile_fail,E0277
//! let mut graph = overlane::Graph::new();
//! let x = graph.input::<f32>("x", 4);
//! graph.assign(x, x.gt(0.0));
//! ```

mod arithmetic;
mod assign;
mod build;
mod complex;
mod cpu;
mod cuda;
mod item;
mod layout;
mod methods;
mod node;
mod operators;
mod program;
mod reduce;
mod shape;

use std::fmt;
use std::marker::PhantomData;

pub(super) use assign::assign_named;
pub use assign::{Assignment, prefix_sum};
pub use complex::Fits;
pub use item::{Bits, Integer, Item, Stored};
use node::{Indexing, Kind, Node, Position};
pub use num_complex::Complex;
pub use reduce::Lines;

use crate::base::element::Number;
use crate::graph::{Buffer, Extent, Length, Operand, Scalar, Slot, View};

/// A value for each element of some views. It computes nothing until it is
/// [assigned](crate::Graph::assign). Cheap to clone, and a part that is used twice is computed once.
///
/// Views, buffers, slots, numbers and [`Scalar`]s all turn into expressions. Operators take any of
/// those, or a reference to an expression.
#[must_use]
pub struct Expr<T> {
    real: Node,
    /// `None` unless it is complex, and then too if it is known to be real.
    imaginary: Option<Node>,
    item: PhantomData<fn() -> T>,
}

impl<T> Expr<T> {
    fn new(real: Node) -> Self {
        Self { real, imaginary: None, item: PhantomData }
    }
}

impl<T> Clone for Expr<T> {
    fn clone(&self) -> Self {
        Self { imaginary: self.imaginary.clone(), ..Self::new(self.real.clone()) }
    }
}

impl<T> fmt::Debug for Expr<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Expr<{}>", std::any::type_name::<T>())
    }
}

impl<T: Item> From<T> for Expr<T> {
    fn from(constant: T) -> Self {
        let (real, imaginary) = constant.nodes();
        Self { imaginary, ..Self::new(real) }
    }
}

impl<T: Item> From<&Expr<T>> for Expr<T> {
    fn from(other: &Self) -> Self {
        other.clone()
    }
}

impl<T: Number> From<Scalar<T>> for Expr<T> {
    fn from(scalar: Scalar<T>) -> Self {
        Self::new(Node::number::<T>(Operand::Scalar(scalar.key, scalar.element_type)))
    }
}

impl From<Extent> for Expr<u64> {
    fn from(count: Extent) -> Self {
        Self::new(Node::number::<u64>(Operand::Count(count.formula())))
    }
}

impl From<Length> for Expr<u64> {
    fn from(length: Length) -> Self {
        Extent::from(length).into()
    }
}

macro_rules! from_views {
    ($($handle:ty),*) => {$(
        impl<T: Stored> From<$handle> for Expr<T> {
            fn from(view: $handle) -> Self {
                view.load(Indexing::Element)
            }
        }
    )*};
}

from_views!(View<T>, &View<T>, Buffer<T>, Slot<T>);

impl<T: Stored> View<T> {
    fn load(&self, indexing: Indexing) -> Expr<T> {
        let part =
            |part| Node::new(T::part_type(), Kind::Load(Box::new(self.read()), indexing, part), []);
        Expr { imaginary: (T::PARTS == 2).then(|| part(1)), ..Expr::new(part(0)) }
    }

    /// This contiguous view as every row of a 2-D shape: it has an element for each column.
    pub fn each_row(&self) -> Expr<T> {
        self.load(Indexing::Column)
    }

    /// This contiguous view as every column of a 2-D shape: it has an element for each row.
    pub fn each_column(&self) -> Expr<T> {
        self.load(Indexing::Row)
    }

    /// The view's one element, everywhere. That brings in a number which an earlier op has computed.
    pub fn single(&self) -> Expr<T> {
        self.load(Indexing::Single)
    }
}

/// Each element's place in its views, counted row by row from 0.
pub fn index() -> Expr<u64> {
    Node::position(Position::Index)
}

/// Each element's row. The op needs a [`region`](crate::View::region), a repeated row or column, or a
/// reduction by lines, to say how long a row is.
pub fn row() -> Expr<u64> {
    Node::position(Position::Row)
}

/// Each element's column, in an op that could take its [`row`].
pub fn column() -> Expr<u64> {
    Node::position(Position::Column)
}
