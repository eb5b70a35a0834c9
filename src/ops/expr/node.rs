//! An expression without its Rust type: a DAG of operations on real numbers and `bool`s.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Expr;
use super::item::Type;
use crate::base::element::Number;
use crate::graph::{Access, Operand};
use crate::kernel::Value;

/// Bounds the operations of one op, and so the depth to which nodes are walked and dropped.
pub(super) const MAX_STEPS: usize = 1000;

#[derive(Clone)]
pub struct Node(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub of: Type,
    pub kind: Kind,
    pub inputs: SmallVec<[Node; 2]>,
    pub has_fold: bool,
    depth: usize,
}

pub(super) enum Kind {
    /// The last field is 1 for the imaginary part of a complex view.
    Load(Box<Access>, Indexing, u8),
    /// A constant, a scalar or a count. Each is an argument of the kernel, so its value needs no new code.
    Number(Operand),
    Position(Position),
    Apply(Operation),
    Fold(Fold, Axis),
    /// Stands for an expression past [`MAX_STEPS`], which `Graph::add` refuses.
    TooDeep,
}

/// Which element of a view goes with a place in the op's shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Indexing {
    Element,
    Column,
    Row,
    Single,
    /// One for each result of the op's reductions.
    Line,
    /// The elements that `select` keeps.
    Packed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Position {
    Index,
    Row,
    Column,
}

/// `operations.cu` has a function for each but the last, under the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Operation {
    Cast,
    Neg,
    Abs,
    Not,
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    Minimum,
    Maximum,
    And,
    Or,
    Xor,
    Shl,
    Shr,
    Less,
    LessOrEqual,
    Equal,
    MulAdd,
    Choose,
    /// One of [`FUNCTIONS`].
    Function(&'static str),
}

type Function = fn(f64, f64) -> f64;

/// The functions of floats, by their names in C. Those of one argument ignore the second.
pub(super) const FUNCTIONS: [(&str, Function); 25] = [
    ("sqrt", |x, _| x.sqrt()),
    ("cbrt", |x, _| x.cbrt()),
    ("exp", |x, _| x.exp()),
    ("exp2", |x, _| x.exp2()),
    ("expm1", |x, _| x.exp_m1()),
    ("log", |x, _| x.ln()),
    ("log2", |x, _| x.log2()),
    ("log10", |x, _| x.log10()),
    ("log1p", |x, _| x.ln_1p()),
    ("sin", |x, _| x.sin()),
    ("cos", |x, _| x.cos()),
    ("tan", |x, _| x.tan()),
    ("asin", |x, _| x.asin()),
    ("acos", |x, _| x.acos()),
    ("atan", |x, _| x.atan()),
    ("sinh", |x, _| x.sinh()),
    ("cosh", |x, _| x.cosh()),
    ("tanh", |x, _| x.tanh()),
    ("erf", |x, _| libm::erf(x)),
    ("floor", |x, _| x.floor()),
    ("ceil", |x, _| x.ceil()),
    ("round", |x, _| x.round()),
    ("pow", f64::powf),
    ("atan2", f64::atan2),
    ("hypot", f64::hypot),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Fold {
    Sum,
    Min,
    Max,
    ArgMin,
    ArgMax,
}

/// What a reduction gives one result for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Axis {
    Whole,
    PerRow,
    PerColumn,
}

impl Node {
    pub(super) fn new<const N: usize>(of: Type, kind: Kind, inputs: [&Self; N]) -> Self {
        let depth = 1 + inputs.iter().map(|it| it.0.depth).max().unwrap_or(0);
        if depth > MAX_STEPS {
            return Self::new(of, Kind::TooDeep, []);
        }
        let has_fold = matches!(kind, Kind::Fold(..)) || inputs.iter().any(|it| it.0.has_fold);
        Self(Arc::new(Inner {
            of,
            kind,
            inputs: inputs.into_iter().cloned().collect(),
            has_fold,
            depth,
        }))
    }

    pub(super) fn number<T: Number>(operand: Operand) -> Self {
        Self::new(Type::of::<T>(), Kind::Number(operand), [])
    }

    pub(super) fn constant<T: Number>(value: T) -> Self {
        Self::number::<T>(Operand::Value(Value::of(value)))
    }

    pub(super) fn zero(of: Type) -> Self {
        Self::constant(0u8).cast(of)
    }

    pub(super) fn position(position: Position) -> Expr<u64> {
        Expr::new(Self::new(Type::U64, Kind::Position(position), []))
    }

    pub(super) fn cast(&self, to: Type) -> Self {
        if to == self.0.of {
            self.clone()
        } else {
            Self::new(to, Kind::Apply(Operation::Cast), [self])
        }
    }

    /// An operation whose result has the type of its last input.
    pub(super) fn apply<const N: usize>(operation: Operation, inputs: [&Self; N]) -> Self {
        Self::new(inputs[N - 1].0.of, Kind::Apply(operation), inputs)
    }
}
