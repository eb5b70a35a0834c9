//! Draws a case from a seed: its plan options and its steps.

use fastrand::Rng;
use overlane::{Priority, Resident};

use super::case::{
    Action, Amount, Case, Code, Declaration, Fold, Function, HOST_LENGTHS, Kind, LENGTHS, Nesting,
    Options, SCALARS, Shape, Span, Step, Via, writes,
};
use super::script;
use super::spans::Side::{Device, Host};
use super::spans::{Draft, MAX_SMALL};

/// With few buffers in use at a time, most steps depend on the ones just before them.
const MAX_LIVE: usize = 7;
const MAX_DEPTH: usize = 2;
/// cuBLAS is slow to start on each stream, so only one seed in this many has a `Gemm`.
const GEMM_PERIOD: u64 = 64;

pub fn generate(seed: u64) -> Case {
    let mut random = Rng::with_seed(seed);
    let has_gemm = seed % GEMM_PERIOD == 1;
    let case = Case {
        bounds: [8, 50, 4, 8, 50].map(|end| random.usize(1..end)),
        buffers: Vec::new(),
        steps: Vec::new(),
        options: options(&mut random, seed, has_gemm),
        stores: Vec::new(),
        script: Vec::new(),
    };
    let has_large_buffers = random.u8(..5) == 0;
    let usable = Vec::from_iter(0..HOST_LENGTHS);
    let mut unset = Vec::from_iter((HOST_LENGTHS..LENGTHS).filter(|_| !seed.is_multiple_of(3)));
    random.shuffle(&mut unset);
    let mut draft = Draft { case, random, live: Vec::new(), usable, unset, has_large_buffers };
    for _ in 0..draft.random.usize(..=3) {
        draft.declare_slot(Device);
    }
    if draft.one_in(3) {
        draft.declare_slot(Host);
    }
    // The host's steps cut a graph into segments, so half of the cases go without them.
    let scope = Scope { depth: 0, is_in_loop: false, allows_host: draft.random.bool() };
    let count = draft.random.usize(3..32);
    let gemm_at = has_gemm.then(|| draft.random.usize(..count));
    let mut steps = Vec::new();
    for at in 0..count {
        if gemm_at == Some(at) {
            let gemm = draft.gemm();
            steps.push(draft.step(gemm, scope));
        }
        draft.add_steps(&mut steps, scope);
        draft.retire(&mut steps, scope, MAX_LIVE);
    }
    draft.retire(&mut steps, scope, 0);
    if seed % 4 == 3 {
        draft.add_paged_steps(&mut steps);
    }
    draft.case.steps = steps;
    script::draw(&mut draft, seed);
    draft.case
}

fn options(random: &mut Rng, seed: u64, has_gemm: bool) -> Options {
    let devices = if random.u8(..6) == 0 { random.usize(2..=3) } else { 1 };
    let budget_slack = (random.u8(..4) == 0).then(|| [0, 0, 10, 40, 150][random.usize(..5)]);
    let resident = match random.u8(..6) {
        _ if devices > 1 || has_gemm => Resident::Never,
        // `Always` is refused if its regions do not fit the budget.
        0 | 1 if budget_slack.is_none() => Resident::Always,
        0..=2 => Resident::Auto,
        _ => Resident::Never,
    };
    Options {
        lanes: random.usize(1..=8),
        in_flight: random.usize(1..=3),
        replay: random.u8(..8) > 0,
        records_in_background: random.u8(..4) == 0,
        searches: random.u8(..8) < 3,
        budget_slack,
        priority: if random.u8(..8) == 0 { Priority::High } else { Priority::Normal },
        resident,
        blocks: [1, 2, 5, 32, 256][random.usize(..5)],
        devices,
        peer_to_peer: random.bool(),
        binds_at_load: random.bool(),
        always_cuts: seed % 5 < 3,
        has_variables: seed % 17 == 3,
        programs: [3, 2, 2, 1, 1, 1, 1][seed as usize % 7],
    }
}

/// Where the steps that are being drawn will stand.
#[derive(Clone, Copy)]
struct Scope {
    depth: usize,
    is_in_loop: bool,
    allows_host: bool,
}

impl Draft {
    /// Appends one action, with any that it needs before it.
    fn add_steps(&mut self, steps: &mut Vec<Step>, scope: Scope) {
        let is_top = scope.depth == 0;
        let action = match self.random.u8(..45) {
            0..6 => self.new_buffer(scope),
            6..18 => {
                let to = self.span(Device);
                self.overwrite(to, scope)
            }
            18..23 => self.update(scope),
            23..26 => self.reduction(scope),
            26..31 => self.transfer(),
            31 | 32 if scope.depth < MAX_DEPTH => self.nested(steps, scope),
            33 => Action::Barrier,
            40..44 if !self.unset.is_empty() => {
                let (from, length) = (self.fit(Device, Shape::Line(1), &[]), self.unset.remove(0));
                // Twice, so that later steps are likely to follow it.
                self.usable.extend([length; 2]);
                Action::SetLength { length, from }
            }
            38 | 39 | 44 if scope.is_in_loop => Action::Send(self.line(Device)),
            44 if scope.allows_host => Action::Send(self.line(Device)),
            34 if scope.allows_host && is_top => Action::Gate,
            35 if scope.allows_host && is_top => {
                let count = self.random.usize(..3);
                Action::Checkpoint((0..count).map(|_| self.span(Device)).collect())
            }
            36 | 37 if scope.allows_host => {
                let to = self.span(Host);
                let code = self.pick(&[Code::HostTask, Code::AsyncHostTask]);
                let from = self.span_outside(Host, false, Some(to.buffer));
                let keeps_old = self.random.bool();
                Action::Stir { code, from, to, keeps_old, salt: self.amount(), micros: 0 }
            }
            _ => {
                let to = self.span(Device);
                self.stir(to, true)
            }
        };
        steps.push(self.step(action, scope));
    }

    /// Inserts steps that keep to pages: of a slot that others use too, or of one that only they do.
    fn add_paged_steps(&mut self, steps: &mut Vec<Step>) {
        if self.random.bool() {
            self.declare_slot(Device);
        }
        let can_be_paged =
            |it: &Declaration| matches!((it.kind, it.shape), (Kind::Slot { .. }, Shape::Line(_)));
        let Some(buffer) = self.case.buffers.iter().rposition(can_be_paged) else { return };
        for _ in 0..self.random.usize(1..4) {
            let sum = self.one_in(3).then(|| self.declare(Kind::Output, Shape::Line(1), None));
            let action = Action::Paged { slot: self.whole(buffer), sum };
            let mut step = Step { action, device: None, cost_micros: None };
            if self.one_in(4) {
                let nesting = Nesting::Repeat { turns: self.random.u64(1..3) };
                step.action = Action::Nested { nesting, body: vec![step.clone()] };
            }
            steps.insert(self.random.usize(..=steps.len()), step);
        }
    }

    fn step(&mut self, action: Action, scope: Scope) -> Step {
        let is_send = matches!(action, Action::Send(_));
        let device = if scope.is_in_loop || is_send { None } else { self.placement() };
        let cost_micros = self.one_in(3).then(|| self.random.u64(..50));
        Step { action, device, cost_micros }
    }

    /// Whether an op on `span` may become a task of a region. NVRTC compiles a kernel for each set
    /// of functions that a region has, so such ops keep to six: copy, constant fill, barrier,
    /// `stir`, `add` and `sum`.
    fn may_be_resident(&self, span: Span, scope: Scope) -> bool {
        self.case.options.resident != Resident::Never
            && !scope.is_in_loop
            && span.shape.count(self.case.bounds) <= MAX_SMALL
    }

    fn amount(&mut self) -> Amount {
        if self.random.bool() {
            Amount::Scalar(self.random.usize(..SCALARS))
        } else {
            Amount::Fixed(self.random.u32(..))
        }
    }

    fn via(&mut self, spans: &[Span]) -> Via {
        let has_rows = spans.iter().any(|span| matches!(span.shape, Shape::Rows { .. }));
        match self.random.u8(..24) {
            // One of these keeps its whole segment from replaying.
            0 if !has_rows => Via::Closure,
            1..3 if !has_rows => Via::CapturableClosure,
            3 if !has_rows => Via::AllocatingClosure,
            _ => Via::BuiltIn,
        }
    }

    fn new_buffer(&mut self, scope: Scope) -> Action {
        let kind = if scope.depth == 0 && self.one_in(4) { Kind::Output } else { Kind::Arena };
        let device = if scope.depth == 0 { self.placement() } else { None };
        let shape = self.new_shape();
        let to = self.declare(kind, shape, device);
        let action = self.overwrite(to, scope);
        self.live.push(to.buffer);
        action
    }

    /// An action that writes all of `to` and does not read it.
    fn overwrite(&mut self, to: Span, scope: Scope) -> Action {
        let is_free = !self.may_be_resident(to, scope);
        let is_contiguous = !matches!(to.shape, Shape::Rows { .. });
        match self.random.u8(..16) {
            0..4 => {
                let from = self.matching(Device, to);
                let via = if self.one_in(12) { Via::TensorMap } else { self.via(&[from, to]) };
                Action::Copy { from, to, via }
            }
            4..7 if is_free || is_contiguous => {
                Action::Fill { to, value: Amount::Fixed(self.random.u32(..)), via: self.via(&[to]) }
            }
            7 if is_free => Action::Fill { to, value: self.amount(), via: self.via(&[to]) },
            8..11 => {
                let a = self.matching(Device, to);
                let b = self.matching(Device, to);
                Action::Binary { function: self.function(is_free), a, b, to }
            }
            11 if is_free && is_contiguous => {
                let offsets = [self.random.usize(..17), self.random.usize(..17)];
                Action::LowBytes { from: self.matching(Device, to), to, offsets }
            }
            _ => self.stir(to, false),
        }
    }

    fn function(&mut self, is_free: bool) -> Function {
        use Function::{Add, Div, Formula, Maximum, Minimum, Mul, PrefixSum, Sub};
        if is_free {
            self.pick(&[Add, Sub, Sub, Mul, Div, Minimum, Maximum, Formula, PrefixSum])
        } else {
            Add
        }
    }

    /// A built-in op in place.
    fn update(&mut self, scope: Scope) -> Action {
        let x = self.span(Device);
        let is_free = !self.may_be_resident(x, scope);
        match self.random.u8(..4) {
            0 if is_free => Action::Scale { x, factor: self.amount() },
            1 if is_free => Action::Shift { x, amount: self.amount() },
            2 if is_free => Action::Axpy { a: self.amount(), x: self.matching(Device, x), y: x },
            3 if is_free
                && matches!(x.shape, Shape::Line(_))
                && self.case.options.devices == 1
                && self.one_in(3) =>
            {
                Action::Binary {
                    function: Function::Select,
                    a: x,
                    b: self.matching(Device, x),
                    to: x,
                }
            }
            _ => {
                let b = self.matching(Device, x);
                Action::Binary { function: self.function(is_free), a: x, b, to: x }
            }
        }
    }

    fn stir(&mut self, to: Span, keeps_old: bool) -> Action {
        let prefers_tasks = self.case.options.resident != Resident::Never && self.random.bool();
        let codes = [Code::Kernel, Code::Kernel, Code::RestrictKernel, Code::BlockTask];
        let code = match self.random.u8(..16) {
            _ if prefers_tasks => Code::BlockTask,
            0 => Code::CooperativeKernel,
            1..5 => Code::EarlyKernel,
            _ => self.pick(&codes),
        };
        // A late op turns a missing wait after it into wrong bytes.
        let micros = if self.one_in(4) { self.random.u32(5..40) } else { 0 };
        let from = self.span_outside(Device, false, Some(to.buffer));
        Action::Stir { code, from, to, keeps_old, salt: self.amount(), micros }
    }

    fn reduction(&mut self, scope: Scope) -> Action {
        let x = self.span(Device);
        let is_free = !self.may_be_resident(x, scope);
        if is_free && self.one_in(4) {
            let y = self.matching(Device, x);
            return Action::Dot { x, y, to: self.fit(Device, Shape::Line(1), &[x, y]) };
        }
        let fold = if is_free {
            self.pick(&[Fold::Sum, Fold::Min, Fold::Max, Fold::ArgMax])
        } else {
            Fold::Sum
        };
        Action::Reduce { fold, x, to: self.fit(Device, Shape::Line(1), &[x]) }
    }

    /// An upload or a download.
    fn transfer(&mut self) -> Action {
        let [first, second] = self.pick(&[[Device, Host], [Host, Device]]);
        let one = self.span(first);
        let other = self.matching(second, one);
        let [from, to] = self.pick(&[[one, other], [other, one]]);
        Action::Copy { from, to, via: Via::BuiltIn }
    }

    fn gemm(&mut self) -> Action {
        let side = self.pick(&[3, 8]);
        let [a, b, to] = [(); 3].map(|()| self.fit(Device, Shape::Line(side * side), &[]));
        Action::Gemm { side, a, b, to }
    }

    fn nested(&mut self, steps: &mut Vec<Step>, outer: Scope) -> Action {
        let (length, usable) = (self.length(), self.usable.len());
        let nesting = match self.random.u8(..5) {
            4 if self.case.bounds[length] < 8 => Nesting::RepeatFor { length },
            0 => Nesting::Repeat { turns: self.random.u64(..4) },
            1 => Nesting::While { flag: self.flag(steps, outer), max_turns: self.random.u64(..4) },
            2 => Nesting::When { flag: self.flag(steps, outer) },
            _ => Nesting::Inline,
        };
        let is_in_loop = outer.is_in_loop || nesting != Nesting::Inline;
        let allows_host = outer.allows_host && !is_in_loop;
        let scope = Scope { depth: outer.depth + 1, is_in_loop, allows_host };
        let first_own = self.case.buffers.len();
        let mut body = Vec::new();
        for _ in 0..self.random.usize(1..6) {
            self.add_steps(&mut body, scope);
        }
        let is_own = |&it: &usize| it >= first_own && self.case.buffers[it].kind == Kind::Arena;
        let (own, others): (Vec<_>, _) = self.live.iter().copied().partition(is_own);
        self.live = others;
        // The body's buffers end here, so their contents go where they will be seen.
        for buffer in own {
            let action = Action::Stir {
                code: Code::Kernel,
                from: self.whole(buffer),
                to: self.span(Device),
                keeps_old: true,
                salt: Amount::Fixed(0),
                micros: 0,
            };
            body.push(self.step(action, scope));
        }
        if let Nesting::While { flag, .. } = nesting {
            let count_down = Action::Shift { x: flag, amount: Amount::Fixed(u32::MAX) };
            body.push(self.step(count_down, scope));
        }
        if nesting != Nesting::Inline {
            self.usable.truncate(usable);
        }
        Action::Nested { nesting, body }
    }

    /// Appends a step that sets a flag, to 0 in a good share of runs.
    fn flag(&mut self, steps: &mut Vec<Step>, scope: Scope) -> Span {
        let x = self.line(Device);
        let to = Span { moves: None, ..self.fit(Device, Shape::Line(1), &[x]) };
        let action = if matches!(x.shape, Shape::Follows { .. }) {
            Action::Reduce { fold: Fold::Sum, x, to }
        } else if self.may_be_resident(to, scope) {
            Action::Fill { to, value: Amount::Fixed(self.random.u32(..4)), via: Via::BuiltIn }
        } else {
            Action::Fill { to, value: Amount::Scalar(0), via: Via::BuiltIn }
        };
        steps.push(self.step(action, scope));
        to
    }

    /// Takes buffers out of use until `keep` are left, slots aside. The device's are copied to
    /// outputs first, so that no wrong byte in them goes unseen.
    fn retire(&mut self, steps: &mut Vec<Step>, scope: Scope, keep: usize) {
        let mut candidates = self.live.clone();
        candidates.retain(|&buffer| self.case.buffers[buffer].kind.first_store().is_none());
        self.random.shuffle(&mut candidates);
        for buffer in candidates.into_iter().skip(keep) {
            self.live.retain(|&live| live != buffer);
            let is_changed = writes(steps, buffer);
            if is_changed && matches!(self.case.buffers[buffer].kind, Kind::Arena | Kind::Input) {
                let from = self.whole(buffer);
                let to = self.declare(Kind::Output, from.shape, None);
                steps.push(self.step(Action::Copy { from, to, via: Via::BuiltIn }, scope));
            }
        }
    }
}
