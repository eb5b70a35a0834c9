//! A recording's array of values: those that the host gives it, and the instructions that compute
//! the rest on the device.
//!
//! An updater costs a run about 4 µs. So only the *live* words of the inputs are followed, which are
//! those that have been seen to differ. The others are *baked* into the nodes.

use std::collections::BTreeMap;

use fixedbitset::FixedBitSet;
use foldhash::HashMap;

use crate::backend::{Instruction, Operation};
use crate::graph::formula::Factor;
use crate::graph::{Formula, Variable};
use crate::plan::limits::Limit;
use crate::program::inputs::{Inputs, Source};
use crate::program::status::Status;

/// What the host gives a recording at each launch.
#[derive(Default)]
pub(super) struct HostValues {
    all: Vec<u64>,
    /// The values that follow live words, by index.
    live: Vec<(usize, Source)>,
    /// The words that the recording holds as constants, by index.
    baked: BTreeMap<usize, u64>,
}

impl HostValues {
    pub fn of_run(&mut self, inputs: &Inputs) -> &[u64] {
        self.live.iter().for_each(|(at, source)| self.all[*at] = source.at(inputs));
        &self.all
    }

    /// The baked words that a run has other values for.
    pub fn outdated(&self, inputs: &Inputs) -> impl Iterator<Item = usize> {
        self.baked.iter().filter(|&(&word, &value)| inputs.words[word] != value).map(|it| *it.0)
    }
}

/// The instructions of one updater.
#[derive(Default)]
pub(super) struct Code {
    pub instructions: Vec<Instruction>,
    /// The value that each instruction gives, so that none is repeated.
    results: HashMap<(Operation, u32, u32), u32>,
}

/// Builds the array.
pub(super) struct Values<'a> {
    inputs: &'a Inputs,
    live: &'a FixedBitSet,
    status: Option<Status>,
    host: HostValues,
    indices: HashMap<Source, u32>,
    /// The value that has each device length, once an instruction has set or loaded it.
    lengths: HashMap<Variable, u32>,
    /// The updater that comes before all nodes. It loads the lengths that earlier segments have set.
    pub first: Code,
}

impl<'a> Values<'a> {
    pub fn new(inputs: &'a Inputs, live: &'a FixedBitSet, status: Option<Status>) -> Self {
        let (host, indices, lengths, first) = Default::default();
        Self { inputs, live, status, host, indices, lengths, first }
    }

    /// Whether the first updater has anything to do.
    pub fn needs_first(&self) -> bool {
        !self.host.live.is_empty() || !self.first.instructions.is_empty()
    }

    pub fn finish(self) -> HostValues {
        self.host
    }

    /// Whether the recording must follow a source. If not, it holds for this run's words alone.
    pub fn follows(&mut self, source: &Source) -> bool {
        let follows = source.formula.follows_device() || source.words().any(|word| self.live[word]);
        if !follows {
            self.host.baked.extend(source.words().map(|word| (word, self.inputs.words[word])));
        }
        follows
    }

    fn push(&mut self, value: u64) -> u32 {
        self.host.all.push(value);
        self.host.all.len() as u32 - 1
    }

    fn on_host(&mut self, source: impl Into<Source>) -> u32 {
        let source = source.into();
        if let Some(&index) = self.indices.get(&source) {
            return index;
        }
        let index = self.push(source.at(self.inputs));
        if self.follows(&source) {
            self.host.live.push((index as usize, source.clone()));
        }
        self.indices.insert(source, index);
        index
    }

    fn apply(&mut self, code: &mut Code, operation: Operation, a: u32, b: u32) -> u32 {
        *code.results.entry((operation, a, b)).or_insert_with(|| {
            let to = self.push(0);
            code.instructions.push(Instruction { operation, to, a, b });
            to
        })
    }

    /// The index of a source's value. What only the device can compute is added to `code`.
    pub fn of(&mut self, code: &mut Code, source: &Source) -> u32 {
        if !source.formula.follows_device() {
            return self.on_host(source.clone());
        }
        let base = Source { word: source.word, formula: source.formula.constant().into() };
        let mut sum = (base != Source::default()).then(|| self.on_host(base));
        for term in source.formula.terms() {
            let mut product = (term.coefficient != 1).then(|| self.on_host(term.coefficient));
            for factor in &term.factors {
                let factor = self.factor(code, factor);
                product =
                    Some(product.map_or(factor, |it| self.apply(code, Operation::Mul, it, factor)));
            }
            let term = product.expect("a term has a factor");
            sum = Some(sum.map_or(term, |it| self.apply(code, Operation::Add, it, term)));
        }
        sum.expect("a formula that follows a length has a term")
    }

    fn formula(&mut self, code: &mut Code, formula: &Formula) -> u32 {
        self.of(code, &formula.clone().into())
    }

    fn factor(&mut self, code: &mut Code, factor: &Factor) -> u32 {
        match factor {
            &Factor::Length(length) if length.is_on_device => self.device_length(length),
            &Factor::Length(length) => self.on_host(Formula::from(length)),
            Factor::DivCeil(dividend, divisor) => {
                let (dividend, divisor) = (self.formula(code, dividend), self.on_host(*divisor));
                self.apply(code, Operation::DivCeil, dividend, divisor)
            }
            Factor::Min(a, b) => {
                let (a, b) = (self.formula(code, a), self.formula(code, b));
                self.apply(code, Operation::Min, a, b)
            }
        }
    }

    fn status(&self) -> Status {
        self.status.expect("a plan with a device length has a status")
    }

    fn device_length(&mut self, length: Variable) -> u32 {
        if let Some(&index) = self.lengths.get(&length) {
            return index;
        }
        let (cell, to) = (self.on_host(self.status().length_address(length)), self.push(0));
        self.first.instructions.push(Instruction {
            operation: Operation::Load,
            to,
            a: cell,
            b: cell,
        });
        self.lengths.insert(length, to);
        to
    }

    /// Adds the instructions that read a device length from `address` and publish it. If it breaks a
    /// limit they report it under `tag`, and take 0 instead.
    pub fn set_length(
        &mut self,
        code: &mut Code,
        length: Variable,
        address: &Source,
        limits: &[Limit],
        tag: u32,
    ) {
        use Operation::{Add, Exceeds, Load, Mul, Report, Store};
        let (status, address) = (self.status(), self.of(code, address));
        let given = self.apply(code, Load, address, address);
        self.lengths.insert(length, given);
        // A value past the bound may overflow in a limit, but it has been refused by then.
        let bound = self.on_host(length.max);
        let mut breaches = self.apply(code, Exceeds, given, bound);
        for Limit { need, room, .. } in limits {
            let (need, room) = (self.formula(code, need), self.formula(code, room));
            let breach = self.apply(code, Exceeds, need, room);
            breaches = self.apply(code, Add, breaches, breach);
        }
        let [zero, one, tag, failure, cell] =
            [0, 1, u64::from(tag) << 32, status.address, status.length_address(length)]
                .map(|it| self.on_host(it));
        let (is_bad, is_good) =
            (self.apply(code, Exceeds, breaches, zero), self.apply(code, Exceeds, one, breaches));
        let value = self.apply(code, Mul, given, is_good);
        self.lengths.insert(length, value);
        self.apply(code, Store, cell, value);
        let report = self.apply(code, Add, tag, given);
        let report = self.apply(code, Mul, report, is_bad);
        self.apply(code, Report, failure, report);
    }
}
