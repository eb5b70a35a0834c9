//! A random program as plain data: its buffers, its steps, its plan options and a script of calls.
//!
//! Every element is a `u32` and all arithmetic wraps, so each result has exactly one right value.

use std::ops::Range;

use overlane::{Priority, Resident};

use super::calls::{Call, Part, Store};

pub const SCALARS: usize = 2;
pub const LENGTHS: usize = 2;

#[derive(Clone, Debug, PartialEq)]
pub struct Case {
    /// The bound of each `Length`.
    pub bounds: [usize; LENGTHS],
    /// The graph's buffers. One that no step uses is never declared.
    pub buffers: Vec<Declaration>,
    pub steps: Vec<Step>,
    pub options: Options,
    /// The lasting buffers, which slots are bound to.
    pub stores: Vec<Store>,
    pub script: Vec<Call>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Declaration {
    pub kind: Kind,
    /// Never `Rows`. A buffer that follows a length is only ever used whole.
    pub shape: Shape,
    /// As everywhere in a case, modulo `Options::devices`, so that the shrinker can lower that.
    pub device: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Input,
    Output,
    /// Belongs to the body, or the inlined graph, of the first step that uses it.
    Arena,
    Host,
    /// Bound to all of `store` until the script says otherwise.
    Slot {
        store: usize,
    },
    HostSlot {
        store: usize,
    },
}

/// A view of one of the graph's buffers.
#[derive(Clone, Copy, PartialEq)]
pub struct Span {
    pub buffer: usize,
    pub start: usize,
    pub shape: Shape,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Line(usize),
    /// As many elements as the run's value of a length, times `factor`.
    Follows {
        length: usize,
        factor: usize,
    },
    Rows {
        rows: usize,
        columns: usize,
        pitch: usize,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub action: Action,
    pub device: Option<usize>,
    pub cost_micros: Option<u64>,
}

/// What a step does. `model.rs` defines each.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Copy {
        from: Span,
        to: Span,
        via: Via,
    },
    Fill {
        to: Span,
        value: Amount,
        via: Via,
    },
    Binary {
        function: Function,
        a: Span,
        b: Span,
        to: Span,
    },
    Scale {
        x: Span,
        factor: Amount,
    },
    Shift {
        x: Span,
        amount: Amount,
    },
    Axpy {
        a: Amount,
        x: Span,
        y: Span,
    },
    Reduce {
        fold: Fold,
        x: Span,
        to: Span,
    },
    Dot {
        x: Span,
        y: Span,
        to: Span,
    },
    /// Casts to `u8`, copies between these byte offsets, and casts back.
    LowBytes {
        from: Span,
        to: Span,
        offsets: [usize; 2],
    },
    /// Multiplies the low bytes of two square matrices as `f32`, where the sums are exact.
    Gemm {
        side: usize,
        a: Span,
        b: Span,
        to: Span,
    },
    /// Hashes `from`, which may have any length, into `to`, after a delay of `micros`.
    Stir {
        code: Code,
        from: Span,
        to: Span,
        keeps_old: bool,
        salt: Amount,
        micros: u32,
    },
    Barrier,
    Gate,
    Checkpoint(Vec<Span>),
    Nested {
        nesting: Nesting,
        body: Vec<Step>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Via {
    BuiltIn,
    Closure,
    CapturableClosure,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Fixed(u32),
    /// Scalar 0 is below 4 in every run, so it can count the turns of a loop.
    Scalar(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Add,
    Sub,
    Mul,
    Div,
    Minimum,
    Maximum,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fold {
    Sum,
    Min,
    Max,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    /// Gets programmatic edges in a replay.
    Kernel,
    /// Has read-only loads, so it gets ordinary edges.
    RestrictKernel,
    BlockTask,
    HostTask,
    AsyncHostTask,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Nesting {
    Repeat { turns: u64 },
    While { flag: Span, max_turns: u64 },
    When { flag: Span },
    Inline,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Options {
    pub lanes: usize,
    pub in_flight: usize,
    pub replay: bool,
    /// Whether the planner searches, with its default effort, and adds waits to save any bytes.
    pub searches: bool,
    /// The budget, in per cent above the smallest that works.
    pub budget_slack: Option<u64>,
    pub priority: Priority,
    pub resident: Resident,
    pub blocks: usize,
    pub devices: usize,
    pub peer_to_peer: bool,
    /// Whether slots get their first stores at load, rather than from each frame.
    pub binds_at_load: bool,
}

impl Kind {
    pub fn is_on_host(self) -> bool {
        matches!(self, Self::Host | Self::HostSlot { .. })
    }

    pub fn first_store(self) -> Option<usize> {
        match self {
            Self::Slot { store } | Self::HostSlot { store } => Some(store),
            _ => None,
        }
    }
}

impl Shape {
    /// The number of elements, given the value of each length.
    pub fn count(self, lengths: [usize; LENGTHS]) -> usize {
        match self {
            Self::Line(len) => len,
            Self::Follows { length, factor } => lengths[length] * factor,
            Self::Rows { rows, columns, .. } => rows * columns,
        }
    }

    /// The distance from the first element to just past the last.
    pub fn reach(self, lengths: [usize; LENGTHS]) -> usize {
        match self {
            Self::Rows { rows, columns, pitch } => (rows - 1) * pitch + columns,
            _ => self.count(lengths),
        }
    }
}

impl Span {
    /// The smallest range that holds it.
    pub fn hull(self, lengths: [usize; LENGTHS]) -> Range<usize> {
        self.start..self.start + self.shape.reach(lengths)
    }
}

impl Action {
    /// The spans that it only reads, and the one that it writes. Those of a body are left out.
    pub fn operands(&self) -> (Vec<Span>, Option<Span>) {
        match *self {
            Self::Fill { to, .. } => (vec![], Some(to)),
            Self::Scale { x, .. } | Self::Shift { x, .. } => (vec![], Some(x)),
            Self::Copy { from, to, .. }
            | Self::LowBytes { from, to, .. }
            | Self::Stir { from, to, .. }
            | Self::Axpy { x: from, y: to, .. }
            | Self::Reduce { x: from, to, .. } => (vec![from], Some(to)),
            Self::Binary { a, b, to, .. }
            | Self::Gemm { a, b, to, .. }
            | Self::Dot { x: a, y: b, to } => (vec![a, b], Some(to)),
            Self::Checkpoint(ref spans) => (spans.clone(), None),
            Self::Nested {
                nesting: Nesting::While { flag, .. } | Nesting::When { flag }, ..
            } => (vec![flag], None),
            Self::Nested { .. } | Self::Barrier | Self::Gate => (vec![], None),
        }
    }

    pub fn spans(&self) -> impl Iterator<Item = Span> + use<> {
        let (read, written) = self.operands();
        read.into_iter().chain(written)
    }
}

/// The actions of `steps`, and of all bodies within them.
pub fn actions(steps: &[Step]) -> Vec<&Action> {
    let mut all = Vec::new();
    for step in steps {
        all.push(&step.action);
        if let Action::Nested { body, .. } = &step.action {
            all.extend(actions(body));
        }
    }
    all
}

/// Whether any of `steps` may write to `buffer`.
pub fn writes(steps: &[Step], buffer: usize) -> bool {
    let mut written = actions(steps).into_iter().filter_map(|action| action.operands().1);
    written.any(|span| span.buffer == buffer)
}

impl Case {
    /// The number of elements in a buffer, at the bound of any length.
    pub fn len(&self, buffer: usize) -> usize {
        self.buffers[buffer].shape.count(self.bounds)
    }

    pub fn whole_store(&self, store: usize) -> Part {
        Part { store, start: 0, len: self.stores[store].len }
    }
}
