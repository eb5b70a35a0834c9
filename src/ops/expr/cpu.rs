//! Runs a program on the CPU, one step at a time over a batch of a row's elements.
//!
//! A result may be one of the inputs, so this uses raw pointers and never makes a slice of a view.

use std::cmp::Ordering::{Greater, Less};
use std::ptr::with_exposed_provenance_mut;

use super::arithmetic::{add, apply, compare};
use super::item::Type;
use super::node::{Axis, Fold, Indexing, Position};
use super::program::{Action, Pattern, Program, Scope, Store};
use crate::base::element::{Arithmetic, Wide};
use crate::kernel::Value;

const BATCH: usize = 256;

struct Machine<'a> {
    program: &'a Program,
    columns: usize,
    /// The address of each view, and the elements from one of its rows to the next.
    views: Vec<(*mut u8, usize)>,
    numbers: Vec<Wide>,
    /// A batch for each step.
    registers: Vec<Wide>,
    batch: usize,
}

/// `len` elements of a row, or results of a reduction, from `first` on.
#[derive(Clone, Copy)]
struct Batch {
    row: usize,
    first: usize,
    len: usize,
}

/// The state of one fold for one line.
#[derive(Clone, Copy)]
struct Total {
    value: Wide,
    position: u32,
}

impl Total {
    fn new(fold: Fold, of: Type) -> Self {
        let value = match fold {
            Fold::Sum => of.info().zero,
            Fold::Max | Fold::ArgMax => (of.info().range)()[0],
            Fold::Min | Fold::ArgMin => (of.info().range)()[1],
        };
        Self { value, position: u32::MAX }
    }

    fn add(&mut self, fold: Fold, value: Wide, position: usize) {
        let better = match fold {
            Fold::Sum => return self.value = add(self.value, value),
            Fold::Max | Fold::ArgMax => Greater,
            Fold::Min | Fold::ArgMin => Less,
        };
        let beats = compare(value, self.value)
            .map_or(compare(self.value, self.value).is_some(), |it| it == better);
        if beats || self.position == u32::MAX {
            // Only a fold that gives no position can have more elements than that.
            *self = Self { value, position: position.min(u32::MAX as usize - 1) as u32 };
        }
    }
}

impl Machine<'_> {
    fn values(&self, step: u16, len: usize) -> &[Wide] {
        &self.registers[step as usize * self.batch..][..len]
    }

    /// The address of a part of a batch's first element, and the bytes from one element to the next.
    fn place(&self, view: u16, part: usize, Batch { row, first, .. }: Batch) -> (*mut u8, usize) {
        let (kind, (address, pitch)) =
            (self.program.views[view as usize], self.views[view as usize]);
        let (element, step) = match kind.indexing {
            Indexing::Row => (row, 0),
            Indexing::Single => (0, 0),
            _ => (row * pitch + first, kind.bytes()),
        };
        (address.wrapping_add(element * kind.bytes() + part * kind.of.info().size), step)
    }

    /// # Safety
    /// The batch is within the shape that the view has been checked against.
    unsafe fn write(&self, view: u16, part: usize, batch: Batch, values: &[Wide]) {
        let (address, step) = self.place(view, part, batch);
        // SAFETY: the view has those elements, and the caller of `run` lends it.
        unsafe { (self.program.views[view as usize].of.info().store)(address, step, values) }
    }

    /// Does a scope's steps and stores. `totals` has all folds of the batch's first line, then of the next.
    ///
    /// # Safety
    /// As for [`write`](Self::write), for each view of the scope.
    unsafe fn compute(
        &mut self,
        scope: &Scope,
        batch @ Batch { row, first, len }: Batch,
        totals: &[Total],
    ) {
        let mut registers = std::mem::take(&mut self.registers);
        for (nth, step) in scope.steps.iter().enumerate() {
            let (earlier, rest) = registers.split_at_mut(nth * self.batch);
            let out = &mut rest[..len];
            let mut count_from = |start: usize, by: usize| {
                out.iter_mut()
                    .enumerate()
                    .for_each(|(at, it)| *it = Wide::Unsigned((start + by * at) as u64));
            };
            match step.action {
                Action::Position(Position::Index) => count_from(row * self.columns + first, 1),
                Action::Position(Position::Row) => count_from(row, 0),
                Action::Position(Position::Column) => count_from(first, 1),
                Action::Number(number) => out.fill(self.numbers[number as usize]),
                Action::Load { view, part } => {
                    let (address, bytes) = self.place(view, part.into(), batch);
                    // SAFETY: the view has those elements, and the caller of `run` lends it.
                    unsafe { (step.of.info().load)(address, bytes, out) }
                }
                Action::Apply(operation, inputs, count) => {
                    let input = |at: usize| {
                        &earlier[inputs[at % count as usize] as usize * self.batch..][..len]
                    };
                    apply(operation, step.of, [0, 1, 2].map(input), out);
                }
                Action::Total(nth) => {
                    let (folds, nth) = (&self.program.folds, nth as usize);
                    for (out, total) in
                        out.iter_mut().zip(totals[nth..].iter().step_by(folds.len()))
                    {
                        let is_position = matches!(folds[nth].0, Fold::ArgMin | Fold::ArgMax);
                        *out = if is_position {
                            Wide::Unsigned(total.position.into())
                        } else {
                            total.value
                        };
                    }
                }
            }
        }
        self.registers = registers;
        for Store { view, steps } in &scope.stores {
            for (part, &step) in steps.iter().enumerate() {
                // SAFETY: the caller vouches for the batch.
                unsafe { self.write(*view, part, batch, self.values(step, len)) };
            }
        }
    }
}

fn batches(rows: usize, columns: usize) -> impl Iterator<Item = Batch> {
    let of_row = move |row| {
        (0..columns).step_by(BATCH).map(move |first| Batch {
            row,
            first,
            len: BATCH.min(columns - first),
        })
    };
    (0..rows).flat_map(of_row)
}

/// # Safety
/// The values are laid out as [`Program`] says, and their views are host memory that may be used as their modes say.
pub(super) unsafe fn run(program: &Program, values: &[Value]) {
    let mut values = values.iter();
    let mut next = |is_there: bool, of: Type| match is_there.then(|| values.next()).flatten() {
        Some(Value::Memory(rect, ..)) => Wide::Unsigned(rect.start),
        Some(&Value::Count(count)) => Wide::Unsigned(count),
        Some(Value::Bytes(bytes, _)) => {
            let mut number = [of.info().zero];
            // SAFETY: these are the bytes of a number of that type.
            unsafe { (of.info().load)(bytes.as_ptr(), 0, &mut number) };
            number[0]
        }
        None => Wide::Unsigned(0),
    };
    let mut count = |is_there| u64::narrow(next(is_there, Type::U64)) as usize;
    let (rows, columns) = (if program.has_rows { count(true) } else { 1 }, count(true));
    count(program.layout.second_team.is_some());
    let view = |&kind| (with_exposed_provenance_mut(count(true)), count(program.has_pitch(kind)));
    let views = program.views.iter().map(view).collect();
    let numbers = program.numbers.iter().map(|&of| next(true, of)).collect();
    let (steps, batch) = (
        program.each.steps.len().max(program.after.steps.len()),
        BATCH.min(rows.max(columns).max(1)),
    );
    let registers = vec![Wide::Unsigned(0); steps * batch];
    let mut machine = Machine { program, columns, views, numbers, registers, batch };

    // SAFETY: `shape.rs` has checked every view against these rows and columns, and no more elements are
    // kept than there are.
    unsafe {
        match &program.pattern {
            Pattern::Map => {
                batches(rows, columns).for_each(|batch| machine.compute(&program.each, batch, &[]))
            }
            &Pattern::Reduce(axis) => reduce(&mut machine, axis, rows),
            Pattern::PrefixSum(Store { view, steps }) => {
                let (mut sum, mut sums) = (program.type_of(steps[0]).info().zero, Vec::new());
                for batch in batches(rows, columns) {
                    machine.compute(&program.each, batch, &[]);
                    sums.clear();
                    for &term in machine.values(steps[0], batch.len) {
                        sum = add(sum, term);
                        sums.push(sum);
                    }
                    machine.write(*view, 0, batch, &sums);
                }
            }
            Pattern::Select { test, values: Store { view, steps } } => {
                let mut kept = Batch { row: 0, first: 0, len: 0 };
                for batch in batches(rows, columns) {
                    machine.compute(&program.each, batch, &[]);
                    for (part, &step) in steps.iter().enumerate() {
                        let all = machine
                            .values(step, batch.len)
                            .iter()
                            .zip(machine.values(*test, batch.len));
                        let values = Vec::from_iter(
                            all.filter(|it| u64::narrow(*it.1) == 1).map(|it| *it.0),
                        );
                        machine.write(*view, part, kept, &values);
                        kept.len = values.len();
                    }
                    kept.first += kept.len;
                }
                let (rest, bytes) = machine.place(*view, 0, kept);
                let bound = u64::narrow(machine.numbers[machine.numbers.len() - 1]) as usize;
                rest.write_bytes(0, (bound - kept.first) * bytes);
                machine.write(
                    program.views.len() as u16 - 1,
                    0,
                    kept,
                    &[Wide::Unsigned(kept.first as u64)],
                );
            }
        }
    }
}

/// # Safety
/// The machine's views have been checked against its columns and these rows.
unsafe fn reduce(machine: &mut Machine<'_>, axis: Axis, rows: usize) {
    let (program, columns) = (machine.program, machine.columns);
    let (folds, lines) = (&program.folds, [1, rows, columns][axis as usize]);
    let mut totals =
        Vec::from_iter(folds.iter().map(|&(fold, step)| Total::new(fold, program.type_of(step))))
            .repeat(lines);
    for batch @ Batch { row, first, len } in batches(rows, columns) {
        // SAFETY: the batch is within the shape.
        unsafe { machine.compute(&program.each, batch, &[]) };
        for (nth, &(fold, step)) in folds.iter().enumerate() {
            for (column, &value) in (first..).zip(machine.values(step, len)) {
                let (line, position) = match axis {
                    Axis::Whole => (0, row * columns + column),
                    Axis::PerRow => (row, column),
                    Axis::PerColumn => (column, row),
                };
                totals[line * folds.len() + nth].add(fold, value, position);
            }
        }
    }
    for batch in batches(1, lines) {
        // SAFETY: the views of that scope have an element for each line.
        unsafe { machine.compute(&program.after, batch, &totals[batch.first * folds.len()..]) };
    }
}
