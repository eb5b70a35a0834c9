//! An op's expressions as lists of steps, with no addresses, sizes or constants in them.
//!
//! Equal programs share a kernel. `cuda.rs` writes that, and `cpu.rs` interprets the same steps.

use smallvec::SmallVec;

use super::item::Type;
use super::layout::Layout;
use super::node::{Axis, Fold, Indexing, Operation, Position};

/// A launch takes: the rows if the program has any, the columns, the parts if it is split, each view with
/// a pitch after it if that [has one](Program::has_pitch), each number, and a workspace if it is split.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Program {
    pub views: SmallVec<[ViewKind; 4]>,
    pub numbers: SmallVec<[Type; 4]>,
    /// What is done for each element.
    pub each: Scope,
    /// Each reduction, with the step of `each` that it takes.
    pub folds: Vec<(Fold, u16)>,
    /// What is done for each result of those.
    pub after: Scope,
    pub pattern: Pattern,
    /// False if all elements can be taken as one row.
    pub has_rows: bool,
    pub layout: Layout,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ViewKind {
    pub of: Type,
    /// 2 if it is complex.
    pub parts: u8,
    pub indexing: Indexing,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Scope {
    /// Each takes only earlier ones.
    pub steps: Vec<Step>,
    /// These happen after all loads of the same element.
    pub stores: SmallVec<[Store; 1]>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Step {
    pub of: Type,
    pub action: Action,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Action {
    Load {
        view: u16,
        part: u8,
    },
    Number(u16),
    Position(Position),
    /// It takes as many of the steps as the count says.
    Apply(Operation, [u16; 3], u8),
    /// The result of one of the folds.
    Total(u16),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Store {
    pub view: u16,
    /// One for each part.
    pub steps: SmallVec<[u16; 2]>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) enum Pattern {
    #[default]
    Map,
    Reduce(Axis),
    /// Stores the running sums of its one step.
    PrefixSum(Store),
    /// Stores the elements for which the step `test` is 1, and then zeros up to its last number. The last
    /// view gets their count.
    Select {
        test: u16,
        values: Store,
    },
}

impl Program {
    pub fn has_pitch(&self, view: ViewKind) -> bool {
        self.has_rows && view.indexing == Indexing::Element
    }

    pub fn type_of(&self, step: u16) -> Type {
        self.each.steps[step as usize].of
    }
}

impl ViewKind {
    pub fn bytes(self) -> usize {
        self.of.info().size * self.parts as usize
    }
}
