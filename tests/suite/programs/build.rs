//! Makes a graph and a plan of a case.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::time::Duration;

use overlane::args::Arg;
use overlane::expr;
use overlane::ops::linalg::{self, Matrix};
use overlane::petgraph::graph::NodeIndex;
use overlane::{
    Buffer, Channel, ErrorKind, Extent, Graph, Grid, Length, Links, Op, Pages, Plan, PlanOptions,
    Result, Scalar, Slot, Struct, TensorMap, View, ops,
};

use super::calls::MAX_PAGES;
use super::case::{
    Action, Amount, Case, Code, Count, Fold, Function, HOST_LENGTHS, Kind, LENGTHS, Move, Nesting,
    Options, SCALARS, Shape, Span, Step, Varies, Via, actions, writes,
};
use super::code;

/// What the host needs to run a case's graph. A `usize` is the index of a buffer of the case.
pub struct Handles {
    pub scalars: [Scalar<u32>; SCALARS],
    pub lengths: [Length; LENGTHS],
    pub channel: Channel<u32>,
    pub in_frame: Vec<(usize, Buffer<u32>)>,
    pub slots: Vec<(usize, Slot<u32>)>,
    pub pages: BTreeMap<usize, Pages<u32>>,
    pub gates: Vec<NodeIndex>,
    /// The loops and branches that are neither nested nor inlined.
    pub loops: Vec<NodeIndex>,
    pub checkpoints: Vec<(NodeIndex, Vec<View<u32>>)>,
}

pub fn build(case: &Case) -> Result<(Plan, Handles)> {
    let mut graph = Graph::new();
    let mut builder = Builder::new(case, &mut graph, |length| length < HOST_LENGTHS);
    for step in &case.steps {
        // A body cannot declare inputs, outputs or slots, so those come just before it.
        for span in actions(std::slice::from_ref(step)).into_iter().flat_map(Action::spans) {
            if case.buffers[span.buffer].kind != Kind::Arena {
                builder.declare(&mut graph, span.buffer)?;
            }
        }
        for action in actions(std::slice::from_ref(step)) {
            if let Action::Paged { slot, .. } = action {
                builder.declare_pages(&mut graph, slot.buffer)?;
            }
        }
        builder.step(&mut graph, step)?;
    }
    overlane::GraphFile::parse(graph.to_json()?.as_bytes())?;
    Ok((plan(&graph, case.options)?, builder.handles))
}

fn plan(graph: &Graph, chosen: Options) -> Result<Plan> {
    let mut options = PlanOptions::new()
        .check(true)
        .lanes(chosen.lanes)
        .in_flight(chosen.in_flight)
        .replay(chosen.replay)
        .priority(chosen.priority)
        .resident(chosen.resident)
        .blocks(chosen.blocks)
        .devices(chosen.devices)
        .peer_to_peer(chosen.peer_to_peer);
    options = match chosen.searches {
        true => overlane::testing::saving_any_bytes(options),
        false => options.effort(Duration::ZERO),
    };
    if chosen.always_cuts {
        options = overlane::testing::always_cutting(options);
    }
    if chosen.records_in_background {
        options = overlane::testing::recording_in_background(options);
    }
    let Some(slack) = chosen.budget_slack else { return graph.plan_with(options) };
    // The refusal of a budget of 0 names the smallest that works.
    graph.plan_with(options.clone().budget(0)).or_else(|error| match error.kind() {
        ErrorKind::Budget { least, .. } => {
            graph.plan_with(options.budget(least.get() * (100 + slack) / 100))
        }
        _ => Err(error),
    })
}

/// The least that the channel may have, so that loops often pause.
fn capacity(case: &Case) -> usize {
    /// The most that `steps` send in all, and in one turn of an outermost loop.
    fn sent(case: &Case, steps: &[Step]) -> [usize; 2] {
        let each = steps.iter().map(|step| match step.action {
            Action::Send(span) => [span.shape.count(case.bounds); 2],
            Action::Nested { nesting, ref body } => {
                let [all, in_a_turn] = sent(case, body);
                match nesting {
                    Nesting::Repeat { turns } | Nesting::While { max_turns: turns, .. } => {
                        [all * turns as usize, all]
                    }
                    Nesting::RepeatFor { length } => [all * case.bounds[length], all],
                    Nesting::When { .. } => [all; 2],
                    Nesting::Inline => [all, in_a_turn],
                }
            }
            _ => [0; 2],
        });
        each.fold([0; 2], |[all, max], [more, in_a_turn]| [all + more, max.max(in_a_turn)])
    }
    // A loop with no turns is checked too.
    let bodies = actions(&case.steps).into_iter().filter_map(|action| match action {
        Action::Nested { body, .. } => Some(sent(case, body)[1]),
        _ => None,
    });
    bodies.fold(sent(case, &case.steps)[1], usize::max)
}

struct Builder<'a> {
    case: &'a Case,
    handles: Handles,
    /// For each buffer that has been declared, a view, and the element that this starts at. An
    /// inlined graph sees only the range that it uses.
    views: BTreeMap<usize, (View<u32>, usize)>,
}

impl<'a> Builder<'a> {
    /// `is_known` says which lengths have their values from outside the graph.
    fn new(case: &'a Case, graph: &mut Graph, is_known: impl Fn(usize) -> bool) -> Self {
        let handles = Handles {
            scalars: std::array::from_fn(|at| graph.scalar(&format!("scalar{at}"), ..)),
            lengths: std::array::from_fn(|at| {
                let declare = if is_known(at) { Graph::length } else { Graph::device_length };
                declare(graph, &format!("length{at}"), case.bounds[at])
            }),
            channel: graph.channel("channel", capacity(case)),
            in_frame: Vec::new(),
            slots: Vec::new(),
            pages: BTreeMap::new(),
            gates: Vec::new(),
            loops: Vec::new(),
            checkpoints: Vec::new(),
        };
        Self { case, handles, views: BTreeMap::new() }
    }

    fn declare(&mut self, graph: &mut Graph, buffer: usize) -> Result<()> {
        if self.views.contains_key(&buffer) {
            return Ok(());
        }
        let declaration = self.case.buffers[buffer];
        let name = &format!("b{buffer}");
        let extent = self.extent(declaration.shape);
        let mut in_frame = |handle: Buffer<u32>| {
            self.handles.in_frame.push((buffer, handle));
            *handle
        };
        let mut slot = |handle: Slot<u32>| {
            self.handles.slots.push((buffer, handle));
            *handle
        };
        let view = match declaration.kind {
            Kind::Input => in_frame(graph.input(name, extent)),
            Kind::Output => in_frame(graph.output(name, extent)),
            Kind::Host => in_frame(graph.host(name, extent)),
            Kind::Arena => *graph.buffer(name, extent),
            Kind::Slot { .. } => slot(graph.slot(name, extent)),
            Kind::HostSlot { .. } => slot(graph.host_slot(name, extent)),
        };
        self.views.insert(buffer, (view, 0));
        declaration.device.map_or(Ok(()), |it| graph.place(view, it % self.case.options.devices))
    }

    fn declare_pages(&mut self, graph: &mut Graph, buffer: usize) -> Result<()> {
        let Handles { slots, pages, .. } = &mut self.handles;
        for &(_, slot) in slots.iter().filter(|it| it.0 == buffer) {
            if let Entry::Vacant(entry) = pages.entry(buffer) {
                entry.insert(graph.pages("pages", slot, MAX_PAGES)?);
            }
        }
        Ok(())
    }

    fn extent(&self, shape: Shape) -> Extent {
        let lengths = self.handles.lengths;
        let Shape::Follows { count, factor } = shape.flat() else {
            return shape.count(self.case.bounds).into();
        };
        factor
            * match count {
                Count::Of(length) => lengths[length].into(),
                Count::Sum(a, b) => lengths[a] + lengths[b],
                Count::Product(a, b) => lengths[a] * lengths[b],
                Count::Min(a, b) => lengths[a].min(lengths[b]),
                Count::InSteps { length, step, .. } => lengths[length].in_steps(step),
            }
    }

    /// The rows and the columns of `Rows`.
    fn sides(&self, rows: usize, columns: usize, varies: Varies) -> [Extent; 2] {
        match varies {
            Varies::Neither => [rows.into(), columns.into()],
            Varies::Rows(length) => [self.handles.lengths[length].into(), columns.into()],
            Varies::Columns(length) => [rows.into(), self.handles.lengths[length].into()],
        }
    }

    fn view(&self, span: Span) -> View<u32> {
        let (view, first) = self.views[&span.buffer];
        let (rest, none) = (view.range(span.start - first..), Extent::from(0));
        let moves = span
            .moves
            .map(|Move { length, step }| (Extent::from(self.handles.lengths[length]), step));
        let Shape::Rows { rows, columns, pitch, varies } = span.shape else {
            return rest
                .at(moves.map_or(none, |(length, step)| length * step), self.extent(span.shape));
        };
        let [down, right] = match moves {
            Some((length, step)) if step == pitch => [length, none],
            Some((length, _)) => [none, length],
            None => [none; 2],
        };
        let all = rest.region(pitch, ..rows + down.bound(), ..columns + right.bound());
        let [rows, columns] = self.sides(rows, columns, varies);
        all.rows(down, rows).columns(right, columns)
    }

    fn amount(&self, amount: Amount) -> ops::Amount<u32> {
        match amount {
            Amount::Fixed(value) => value.into(),
            Amount::Scalar(scalar) => self.handles.scalars[scalar].into(),
        }
    }

    fn arg(&self, amount: Amount) -> Arg {
        match amount {
            Amount::Fixed(value) => value.into(),
            Amount::Scalar(scalar) => self.handles.scalars[scalar].into(),
        }
    }

    fn steps(&mut self, graph: &mut Graph, steps: &[Step]) -> Result<()> {
        steps.iter().try_for_each(|step| self.step(graph, step))
    }

    fn step(&mut self, graph: &mut Graph, step: &Step) -> Result<()> {
        step.action.spans().try_for_each(|span| self.declare(graph, span.buffer))?;
        let view = |span| self.view(span);
        let mut op = match step.action {
            Action::Copy { from, to, via: Via::BuiltIn } => Op::copy(view(from), view(to)),
            Action::Copy { from, to, via: Via::TensorMap } => {
                Op::copy(self.through_tiles(graph, from)?, view(to))
            }
            Action::Copy { from, to, via } => {
                self.closure(code::Closure::Copy, via, to, view(from).read().into())
            }
            Action::Fill { to, value, via: Via::BuiltIn } => {
                ops::fill(view(to), self.amount(value))
            }
            Action::Fill { to, value, via } => {
                self.closure(code::Closure::Fill, via, to, self.arg(value))
            }
            Action::Binary { function: Function::Select, a, b, to } => {
                let (kept, to) = (graph.select(view(a), view(a).gt(view(b)))?, view(to));
                graph.add(ops::fill(to, 0))?;
                Op::copy(kept, to.first(kept.extent()))
            }
            Action::Binary { function, a, b, to } => {
                let (a, b, to) = (view(a), view(b), view(to));
                let op = match function {
                    Function::Formula => |a: View<u32>, b: View<u32>, to| {
                        Op::assign(
                            to,
                            a.lt(b).choose((a << 3) ^ b, a - expr::index().cast::<u32>()),
                        )
                    },
                    Function::PrefixSum => |a: View<u32>, b, to| ops::prefix_sum(a ^ b, to),
                    Function::Select => unreachable!("it has an arm of its own"),
                    Function::Add => ops::add,
                    Function::Sub => ops::sub,
                    Function::Mul => ops::mul,
                    Function::Div => ops::div,
                    Function::Minimum => ops::minimum,
                    Function::Maximum => ops::maximum,
                };
                op(a, b, to)
            }
            Action::Scale { x, factor } => ops::scale(view(x), self.amount(factor)),
            Action::Shift { x, amount } => ops::shift(view(x), self.amount(amount)),
            Action::Axpy { a, x, y } => ops::axpy(self.amount(a), view(x), view(y)),
            Action::Reduce { fold: Fold::Sum, x, to } => ops::sum(view(x), view(to)),
            Action::Reduce { fold: Fold::Min, x, to } => ops::min(view(x), view(to)),
            Action::Reduce { fold: Fold::Max, x, to } => ops::max(view(x), view(to)),
            Action::Reduce { fold: Fold::ArgMax, x, to } => Op::assign(view(to), view(x).argmax()),
            Action::Dot { x, y, to } => ops::dot(view(x), view(y), view(to)),
            Action::LowBytes { from, to, offsets } => {
                let [first, second] = offsets.map(|offset| self.bytes(graph, from, offset));
                graph.add(ops::cast(view(from), first))?;
                graph.copy(first, second)?;
                ops::cast(second, view(to))
            }
            Action::Gemm { side, a, b, to } => {
                let floats = [(); 3].map(|()| graph.buffer::<f32>("floats", side * side));
                for (span, floats) in [a, b].into_iter().zip(floats) {
                    let bytes = self.bytes(graph, span, 0);
                    graph.add(ops::cast(view(span), bytes))?;
                    graph.add(ops::cast(bytes, floats))?;
                }
                let [a, b, c] = floats.map(|floats| Matrix::row_major(floats, side, side));
                graph.add(linalg::gemm(1.0, a, b, 0.0, c))?;
                if side % 2 == 1 {
                    ops::cast(floats[2], view(to))
                } else {
                    let spectra = graph.buffer("spectra", side * side);
                    graph.add(ops::fft::forward_real(2, floats[2], spectra))?;
                    graph.add(ops::fft::inverse_real(2, spectra, floats[0]))?;
                    Op::assign(view(to), (floats[0] / 2.0).round().cast::<u32>())
                }
            }
            Action::Stir { code, from, to, keeps_old, salt, micros } => {
                self.stir(code, from, to, keeps_old, salt, micros)
            }
            Action::Paged { slot, sum } => {
                let (pages, grid) = (self.handles.pages[&slot.buffer], Grid::new(1, 1));
                let (list, count, salt) = (pages.list(), pages.count(), self.handles.scalars[1]);
                // SAFETY: the kernels touch only the listed ranges of the slot, and one element of `sum`.
                unsafe {
                    match sum.map(view) {
                        Some(sum) => Op::launch(
                            &code::SUM_PAGES,
                            grid,
                            (view(slot).read(), list, count, sum.write()),
                        ),
                        None => Op::launch(
                            &code::STIR_PAGES,
                            grid,
                            (view(slot).update(), list, count, salt),
                        ),
                    }
                }
            }
            Action::SetLength { length, from } => {
                let (value, modulus) =
                    (graph.buffer::<u32>("value", 1), self.case.bounds[length] as u32 + 1);
                // SAFETY: the kernel touches one element of each view.
                unsafe {
                    graph.launch(
                        &code::REMAINDER,
                        Grid::new(1, 1),
                        (value.write(), view(from).read(), modulus),
                    )
                }?;
                Op::set_len(self.handles.lengths[length], value)
            }
            Action::Send(span) => return graph.send(view(span), self.handles.channel).map(drop),
            Action::Barrier => Op::barrier(),
            Action::Gate => Op::gate(),
            Action::Checkpoint(ref spans) => {
                Op::checkpoint(spans.iter().map(|&it| view(it).read()))
            }
            Action::Nested { nesting, ref body } => return self.nested(graph, nesting, body),
        };
        if let Some(device) = step.device {
            op = op.on(device % self.case.options.devices);
        }
        if let Some(micros) = step.cost_micros {
            op = op.cost(Duration::from_micros(micros));
        }
        let node = graph.add(op)?;
        match &step.action {
            Action::Gate => self.handles.gates.push(node),
            Action::Checkpoint(spans) => {
                let views = spans.iter().map(|&span| self.view(span)).collect();
                self.handles.checkpoints.push((node, views));
            }
            _ => {}
        }
        Ok(())
    }

    /// A byte for each element of `span`, `offset` bytes into a new buffer.
    fn bytes(&self, graph: &mut Graph, span: Span, offset: usize) -> View<u8> {
        let buffer = graph.buffer("bytes", offset + span.shape.count(self.case.bounds));
        buffer.range(offset..).first(self.extent(span.shape))
    }

    /// A copy of `span` that a kernel has loaded through a tensor map, which needs aligned memory.
    fn through_tiles(&self, graph: &mut Graph, span: Span) -> Result<View<u32>> {
        let (tiles, len) =
            (span.shape.count(self.case.bounds).div_ceil(128), self.extent(span.shape));
        let [from, to] = [(); 2].map(|()| graph.buffer::<u32>("tiles", 128 * tiles));
        graph.add(ops::fill(from, 0))?;
        graph.copy(self.view(span), from.first(len))?;
        let map = TensorMap::new(from.read(), [8 * tiles, 16], [8, 16]);
        // SAFETY: each block loads one tile, and writes its 128 elements.
        unsafe { graph.launch(&code::COPY_TILES, Grid::new(tiles, 128), (map, to.write())) }?;
        Ok(to.first(len))
    }

    fn closure(&self, kind: code::Closure, via: Via, to: Span, source: Arg) -> Op {
        let call = code::closure(kind, via == Via::AllocatingClosure);
        let call = match via {
            Via::CapturableClosure => call.capturable(),
            Via::AllocatingClosure => {
                call.temporaries(4 * to.shape.count(self.case.bounds) as u64 + 512)
            }
            _ => call,
        };
        // SAFETY: both closures write just `to`, read just `source`, and use the lane's stream.
        unsafe { Op::raw(call, (self.view(to).write(), self.extent(to.shape), source)) }
    }

    fn stir(
        &self,
        code: Code,
        from: Span,
        to: Span,
        keeps_old: bool,
        salt: Amount,
        micros: u32,
    ) -> Op {
        let count = self.extent(to.shape);
        let (columns, pitch) = match to.shape {
            Shape::Rows { rows, columns, pitch, varies } => {
                (self.sides(rows, columns, varies)[1], pitch)
            }
            shape => (shape.count(self.case.bounds).into(), 0),
        };
        let target = if keeps_old { self.view(to).update() } else { self.view(to).write() };
        let mut args: Vec<Arg> = vec![
            target.into(),
            columns.into(),
            pitch.into(),
            count.into(),
            u32::from(keeps_old).into(),
            self.view(from).read().into(),
            self.extent(from.shape).into(),
            self.arg(salt),
            micros.into(),
        ];
        let grid = Grid::cover(count, 64);
        // SAFETY: `stir` touches `count` elements of the region, and reads within `from`. It has no
        // `__syncthreads`, and the two views are of different buffers.
        unsafe {
            match code {
                Code::Kernel => Op::launch(&code::PLAIN_KERNEL, grid, args),
                Code::RestrictKernel => Op::launch(&code::RESTRICT_KERNEL, grid, args),
                Code::CooperativeKernel => {
                    Op::launch(&code::PLAIN_KERNEL, grid.cooperative(), args)
                }
                Code::EarlyKernel => {
                    args[5] = self.view(from).read().early().into();
                    args[6] = Struct::int(self.extent(from.shape));
                    Op::launch(&code::EARLY_KERNEL, grid, [Struct::new(args)])
                }
                Code::BlockTask => Op::task(&code::BLOCK_TASK, args),
                Code::HostTask => code::host_task(args),
                Code::AsyncHostTask => code::async_host_task(args),
            }
        }
    }

    fn nested(&mut self, graph: &mut Graph, nesting: Nesting, steps: &[Step]) -> Result<()> {
        let known = self.handles.loops.len();
        let added = match nesting {
            Nesting::Repeat { turns } => graph.repeat("repeat", turns, |it| self.steps(it, steps)),
            Nesting::RepeatFor { length } => {
                graph.repeat("repeat for", self.handles.lengths[length], |it| self.steps(it, steps))
            }
            Nesting::While { flag, max_turns } => {
                graph.repeat_while("while", self.view(flag), max_turns, |it| self.steps(it, steps))
            }
            Nesting::When { flag } => {
                graph.when("when", self.view(flag), |it| self.steps(it, steps))
            }
            Nesting::Inline => {
                self.inline(graph, steps)?;
                self.handles.loops.truncate(known);
                return Ok(());
            }
        };
        self.handles.loops.truncate(known);
        self.handles.loops.push(added?);
        Ok(())
    }

    /// Builds `steps` as a graph of their own, linked to the range that they use of each buffer here.
    fn inline(&self, graph: &mut Graph, steps: &[Step]) -> Result<()> {
        let mut other = Graph::new();
        let sets = |action: &Action, wanted| matches!(*action, Action::SetLength { length, .. } if length == wanted);
        let is_known = |length| !actions(steps).into_iter().any(|action| sets(action, length));
        let mut inner = Builder::new(self.case, &mut other, is_known);
        let mut links = Links::new().channel(inner.handles.channel, self.handles.channel);
        for (theirs, ours) in inner.handles.scalars.into_iter().zip(self.handles.scalars) {
            links = links.scalar(theirs, ours);
        }
        for (theirs, ours) in inner.handles.lengths.into_iter().zip(self.handles.lengths) {
            links = links.length(theirs, ours);
        }
        let mut used = BTreeMap::<usize, Range<usize>>::new();
        for span in actions(steps).into_iter().flat_map(Action::spans) {
            let hull = span.hull(self.case.bounds);
            let range = used.entry(span.buffer).or_insert(hull.clone());
            *range = range.start.min(hull.start)..range.end.max(hull.end);
        }
        used.retain(|buffer, _| self.views.contains_key(buffer));
        for (buffer, range) in used {
            let name = &format!("linked b{buffer}");
            let theirs = if self.case.buffers[buffer].kind.is_on_host() {
                *other.host_slot(name, range.len())
            } else if writes(steps, buffer) {
                *other.slot(name, range.len())
            } else {
                *other.input(name, range.len())
            };
            let ours =
                Span { buffer, start: range.start, shape: Shape::Line(range.len()), moves: None };
            links = links.view(theirs, self.view(ours));
            inner.views.insert(buffer, (theirs, range.start));
        }
        inner.steps(&mut other, steps)?;
        graph.inline(&other, links).map(drop)
    }
}
