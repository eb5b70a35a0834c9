//! What a case must give: its steps, one at a time, on vectors. Nothing here calls the library.

use std::ops::Range;

use super::calls::{Part, Values};
use super::case::{
    Action, Amount, Case, Fold, Function, HOST_LENGTHS, Kind, LENGTHS, Nesting, Span, Step,
};

/// The contents of each buffer of a case, by index.
pub type Memory = Vec<Vec<u32>>;

/// What lasts from one run to the next.
pub struct Model<'a> {
    case: &'a Case,
    stores: Vec<Vec<u32>>,
    /// What each slot is bound to, by the index of its buffer.
    pub bindings: Vec<Option<Part>>,
}

/// What a run shows beside its frame and its stores.
#[derive(Default)]
pub struct Observed {
    /// The contents of each view of each checkpoint, in order.
    pub snapshots: Vec<Vec<u32>>,
    /// Those of each loop and branch that is neither nested nor inlined.
    pub turns: Vec<u32>,
    pub sent: Vec<u32>,
    /// As they are in the end.
    pub lengths: [usize; LENGTHS],
}

/// Test data. One element in eight is 0, as divisors and flags should sometimes be.
pub fn data(seed: u64, len: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| random.u32(..)).map(|x| if x < u32::MAX / 8 { 0 } else { x }).collect()
}

impl<'a> Model<'a> {
    pub fn new(case: &'a Case) -> Self {
        let stores = (0..).zip(&case.stores).map(|(seed, store)| data(seed, store.len));
        let first_stores = case.buffers.iter().map(|buffer| buffer.kind.first_store());
        let bindings = first_stores.map(|store| store.map(|store| case.whole_store(store)));
        Self { case, stores: stores.collect(), bindings: bindings.collect() }
    }

    pub fn read(&self, part: Part) -> Vec<u32> {
        self.stores[part.store][part.range()].to_vec()
    }

    pub fn write(&mut self, part: Part, elements: &[u32]) {
        self.stores[part.store][part.range()].copy_from_slice(elements);
    }

    pub fn launch(&mut self, from: Part, to: Part, salt: u32) {
        self.write(to, &stirred(&self.read(to), &self.read(from), salt));
    }

    pub fn submit(&mut self, from: Part, to: Part, factor: u32) {
        let pairs = self.read(to).into_iter().zip(self.read(from));
        self.write(to, &Vec::from_iter(pairs.map(|(old, new)| old.wrapping_mul(factor) ^ new)));
    }

    pub fn new_frame(&self) -> Memory {
        (0..self.case.buffers.len()).map(|buffer| vec![0; self.case.len(buffer)]).collect()
    }

    pub fn run(&mut self, frame: &mut Memory, mut values: Values) -> Observed {
        values.lengths[HOST_LENGTHS..].fill(0);
        let (bounds, observed) = (self.case.bounds, Observed::default());
        let mut machine = Machine { memory: frame.clone(), bounds, values, observed };
        for (buffer, binding) in self.bindings.iter().enumerate() {
            if let Some(part) = *binding {
                machine.memory[buffer] = self.read(part);
            }
        }
        machine.steps(&self.case.steps);
        for (buffer, contents) in machine.memory.into_iter().enumerate() {
            if let Some(part) = self.bindings[buffer] {
                self.write(part, &contents);
            } else if matches!(self.case.buffers[buffer].kind, Kind::Output | Kind::Host) {
                frame[buffer] = contents;
            }
        }
        Observed { lengths: machine.values.lengths, ..machine.observed }
    }
}

/// One run.
struct Machine {
    memory: Memory,
    bounds: [usize; LENGTHS],
    values: Values,
    observed: Observed,
}

impl Machine {
    fn steps(&mut self, steps: &[Step]) {
        steps.iter().for_each(|step| self.act(&step.action));
    }

    fn act(&mut self, action: &Action) {
        match *action {
            Action::Copy { from, to, .. } => self.write(to, self.read(from)),
            Action::Fill { to, value, .. } => self.write(to, vec![self.get(value); self.count(to)]),
            Action::Binary { function, a, b, to } => {
                let pairs = self.read(a).into_iter().zip(self.read(b));
                self.write(to, apply(function, pairs.collect()));
            }
            Action::Scale { x, factor } => {
                self.write(x, self.map(x, |x| x.wrapping_mul(self.get(factor))));
            }
            Action::Shift { x, amount } => {
                self.write(x, self.map(x, |x| x.wrapping_add(self.get(amount))));
            }
            Action::Axpy { a, x, y } => {
                self.write(y, self.zip(x, y, |x, y| x.wrapping_mul(self.get(a)).wrapping_add(y)));
            }
            Action::Reduce { fold, x, to } => self.write(to, vec![reduce(fold, self.read(x))]),
            Action::Dot { x, y, to } => {
                self.write(to, vec![reduce(Fold::Sum, self.zip(x, y, u32::wrapping_mul))]);
            }
            Action::LowBytes { from, to, .. } => self.write(to, self.map(from, |x| x & 0xff)),
            Action::Gemm { side, a, b, to } => {
                let [a, b] = [a, b].map(|matrix| self.map(matrix, |x| x & 0xff));
                let entry = |at: usize| {
                    (0..side).map(|k| a[at / side * side + k] * b[k * side + at % side]).sum()
                };
                self.write(to, (0..side * side).map(entry).collect());
            }
            Action::Stir { from, to, keeps_old, salt, .. } => {
                let old = if keeps_old { self.read(to) } else { vec![0; self.count(to)] };
                self.write(to, stirred(&old, &self.read(from), self.get(salt)));
            }
            Action::Paged { slot, sum } => {
                let (mut elements, mut total) = (self.read(slot), 0u32);
                for at in self.values.pages(elements.len()).into_iter().flatten() {
                    total = total.wrapping_add(self.memory[slot.buffer][at]);
                    elements[at] =
                        elements[at].wrapping_mul(31).wrapping_add(self.values.scalars[1]);
                }
                match sum {
                    Some(sum) => self.write(sum, vec![total]),
                    None => self.write(slot, elements),
                }
            }
            Action::SetLength { length, from } => {
                self.values.lengths[length] =
                    self.read(from)[0] as usize % (self.bounds[length] + 1);
            }
            Action::Send(span) => self.observed.sent.extend(self.read(span)),
            Action::Barrier | Action::Gate => {}
            Action::Checkpoint(ref spans) => {
                spans.iter().for_each(|&span| self.observed.snapshots.push(self.read(span)));
            }
            Action::Nested { nesting, ref body } => {
                let (flag, max_turns) = match nesting {
                    Nesting::Repeat { turns } => (None, turns),
                    Nesting::RepeatFor { length } => (None, self.values.lengths[length] as u64),
                    Nesting::While { flag, max_turns } => (Some(flag), max_turns),
                    Nesting::When { flag } => (Some(flag), 1),
                    Nesting::Inline => (None, 1),
                };
                let (known, mut turns) = (self.observed.turns.len(), 0);
                while turns < max_turns && flag.is_none_or(|flag| self.read(flag) != [0]) {
                    self.steps(body);
                    turns += 1;
                }
                self.observed.turns.truncate(known);
                self.observed.turns.extend((nesting != Nesting::Inline).then_some(turns as u32));
            }
        }
    }

    fn get(&self, amount: Amount) -> u32 {
        match amount {
            Amount::Fixed(value) => value,
            Amount::Scalar(scalar) => self.values.scalars[scalar],
        }
    }

    fn count(&self, span: Span) -> usize {
        span.shape.count(self.values.lengths)
    }

    fn rows(&self, span: Span) -> impl Iterator<Item = Range<usize>> + use<> {
        let ([rows, columns, pitch], first) =
            (span.shape.rect(self.values.lengths), span.first(self.values.lengths));
        (0..rows).map(move |row| first + row * pitch).map(move |start| start..start + columns)
    }

    fn read(&self, span: Span) -> Vec<u32> {
        Vec::from_iter(self.rows(span).map(|row| &self.memory[span.buffer][row])).concat()
    }

    fn write(&mut self, span: Span, elements: Vec<u32>) {
        assert_eq!(elements.len(), self.count(span), "{span:?}");
        for (index, row) in self.rows(span).enumerate() {
            let source = &elements[index * row.len()..][..row.len()];
            self.memory[span.buffer][row].copy_from_slice(source);
        }
    }

    fn map(&self, x: Span, function: impl Fn(u32) -> u32) -> Vec<u32> {
        self.read(x).into_iter().map(function).collect()
    }

    fn zip(&self, a: Span, b: Span, function: impl Fn(u32, u32) -> u32) -> Vec<u32> {
        self.read(a).into_iter().zip(self.read(b)).map(|(a, b)| function(a, b)).collect()
    }
}

fn apply(function: Function, pairs: Vec<(u32, u32)>) -> Vec<u32> {
    let (mut sum, mut kept) = (0u32, pairs.iter().filter(|(a, b)| a > b));
    let value = |(at, &(a, b)): (u32, &(u32, u32))| match function {
        Function::Add => a.wrapping_add(b),
        Function::Sub => a.wrapping_sub(b),
        Function::Mul => a.wrapping_mul(b),
        Function::Div => a.checked_div(b).unwrap_or(0),
        Function::Minimum => a.min(b),
        Function::Maximum => a.max(b),
        Function::Formula if a < b => (a << 3) ^ b,
        Function::Formula => a.wrapping_sub(at),
        Function::PrefixSum => {
            sum = sum.wrapping_add(a ^ b);
            sum
        }
        Function::Select => kept.next().map_or(0, |it| it.0),
    };
    (0..).zip(&pairs).map(value).collect()
}

fn reduce(fold: Fold, elements: Vec<u32>) -> u32 {
    match fold {
        Fold::Sum => elements.into_iter().fold(0, u32::wrapping_add),
        Fold::Min => elements.into_iter().fold(u32::MAX, u32::min),
        Fold::Max => elements.into_iter().fold(0, u32::max),
        Fold::ArgMax => (0..).zip(elements).min_by_key(|it| !it.1).map_or(u32::MAX, |it| it.0),
    }
}

fn stirred(old: &[u32], from: &[u32], salt: u32) -> Vec<u32> {
    let backwards = from.iter().copied().rev().cycle().chain(std::iter::repeat(0));
    let stir = |(index, (&old, new)): (u32, (&u32, u32))| {
        old.wrapping_mul(31).wrapping_add(new.wrapping_mul(17)).wrapping_add(salt ^ index)
    };
    (0..).zip(old.iter().zip(backwards)).map(stir).collect()
}
