//! A random program as plain data: its buffers, its steps, its plan options and a script of calls.
//!
//! Every element is a `u32` and all arithmetic wraps, so each result has exactly one right value.

use std::ops::Range;

use overlane::{Priority, Resident};

use super::calls::{Call, Part, Store};

pub const SCALARS: usize = 2;
/// The host sets the first lengths, and steps may set the rest.
pub const HOST_LENGTHS: usize = 2;
pub const LENGTHS: usize = HOST_LENGTHS + 3;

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
    pub moves: Option<Move>,
}

/// A view starts `step` elements later for each unit of a length. `Rows` move by their pitch, or by 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Move {
    pub length: usize,
    pub step: usize,
}

/// An expression of lengths, by their indices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Count {
    Of(usize),
    Sum(usize, usize),
    Product(usize, usize),
    Min(usize, usize),
    InSteps { length: usize, step: usize, bound: usize },
}

/// Which side of some `Rows` follows a length. That side is then the length's bound.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Varies {
    Neither,
    Rows(usize),
    Columns(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Line(usize),
    /// As many elements as the run's value of `count`, times `factor`.
    Follows {
        count: Count,
        factor: usize,
    },
    Rows {
        rows: usize,
        columns: usize,
        pitch: usize,
        varies: Varies,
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
    /// Multiplies the low bytes of two square matrices as `f32`, where the sums are exact. The product
    /// then goes through a Fourier transform and back, if `side` is even.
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
    /// Stirs each of the run's pages of a whole slot in turn, or else adds them up in `sum`.
    Paged {
        slot: Span,
        sum: Option<Span>,
    },
    /// Sets a device length to the one element of `from`, modulo one more than its bound.
    SetLength {
        length: usize,
        from: Span,
    },
    /// Sends the elements through the case's one channel.
    Send(Span),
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
    /// It goes through a temporary that it allocates.
    AllocatingClosure,
    /// Only for a copy.
    TensorMap,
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
    /// A longer expression, with a choice and the element's index.
    Formula,
    /// The running sum of `a ^ b`.
    PrefixSum,
    /// Each `a` that is above its `b`, and then zeros.
    Select,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fold {
    Sum,
    Min,
    Max,
    ArgMax,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    /// Gets programmatic edges in a replay.
    Kernel,
    /// Has read-only loads, so it gets ordinary edges.
    RestrictKernel,
    /// Takes a struct, lets the next kernel start at once, and reads its source before its own wait.
    EarlyKernel,
    CooperativeKernel,
    BlockTask,
    HostTask,
    AsyncHostTask,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Nesting {
    Repeat { turns: u64 },
    RepeatFor { length: usize },
    While { flag: Span, max_turns: u64 },
    When { flag: Span },
    Inline,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Options {
    pub lanes: usize,
    pub in_flight: usize,
    pub replay: bool,
    /// If not, runs wait for their recordings, so that more of them replay.
    pub records_in_background: bool,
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
    /// Whether segments are cut round their uses of slots, however small they are.
    pub always_cuts: bool,
    /// Whether the stores on devices are variables of modules.
    pub has_variables: bool,
    /// How often the plan is loaded. Runs go to each program in turn.
    pub programs: usize,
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

impl Count {
    pub fn at(self, lengths: [usize; LENGTHS]) -> usize {
        match self {
            Self::Of(length) => lengths[length],
            Self::Sum(a, b) => lengths[a] + lengths[b],
            Self::Product(a, b) => lengths[a] * lengths[b],
            Self::Min(a, b) => lengths[a].min(lengths[b]),
            Self::InSteps { length, step, bound } => {
                lengths[length].next_multiple_of(step).min(bound)
            }
        }
    }

    pub fn follows_device(self) -> bool {
        match self {
            Self::Of(length) | Self::InSteps { length, .. } => length >= HOST_LENGTHS,
            Self::Sum(a, b) | Self::Product(a, b) | Self::Min(a, b) => a.max(b) >= HOST_LENGTHS,
        }
    }
}

impl Shape {
    /// The rows, the columns and the pitch, given the value of each length.
    pub fn rect(self, lengths: [usize; LENGTHS]) -> [usize; 3] {
        match self {
            Self::Line(len) => [1, len, 0],
            Self::Follows { count, factor } => [1, count.at(lengths) * factor, 0],
            Self::Rows { rows, columns, pitch, varies } => match varies {
                Varies::Neither => [rows, columns, pitch],
                Varies::Rows(length) => [lengths[length], columns, pitch],
                Varies::Columns(length) => [rows, lengths[length], pitch],
            },
        }
    }

    /// The number of elements.
    pub fn count(self, lengths: [usize; LENGTHS]) -> usize {
        let [rows, columns, _] = self.rect(lengths);
        rows * columns
    }

    /// The distance from the first element to just past the last, at the lengths' bounds.
    pub fn reach(self, bounds: [usize; LENGTHS]) -> usize {
        let [rows, columns, pitch] = self.rect(bounds);
        (rows - 1) * pitch + columns
    }

    /// A contiguous shape with as many elements in every run.
    pub fn flat(self) -> Self {
        let Self::Rows { rows, columns, varies, .. } = self else { return self };
        match varies {
            Varies::Neither => Self::Line(rows * columns),
            Varies::Rows(length) => Self::Follows { count: Count::Of(length), factor: columns },
            Varies::Columns(length) => Self::Follows { count: Count::Of(length), factor: rows },
        }
    }
}

impl Span {
    pub fn first(self, lengths: [usize; LENGTHS]) -> usize {
        self.start + self.moves.map_or(0, |Move { length, step }| lengths[length] * step)
    }

    /// The smallest range that holds it in every run.
    pub fn hull(self, bounds: [usize; LENGTHS]) -> Range<usize> {
        self.start..self.first(bounds) + self.shape.reach(bounds)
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
            Self::Paged { slot, sum: None } => (vec![], Some(slot)),
            Self::Paged { slot, sum } => (vec![slot], sum),
            Self::SetLength { from, .. } | Self::Send(from) => (vec![from], None),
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
