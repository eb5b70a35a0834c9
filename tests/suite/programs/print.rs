//! Prints a case with one line for each buffer, step and call.

use std::collections::BTreeSet;
use std::fmt::{self, Formatter};

use super::case::{Action, Case, Shape, Span, Step, actions};

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { buffer, start, shape, moves } = *self;
        write!(f, "b{buffer}[{start}")?;
        moves.iter().try_for_each(|it| write!(f, " + length{} * {}", it.length, it.step))?;
        match shape {
            Shape::Line(len) => write!(f, "..][..{len}]"),
            Shape::Follows { count, factor } => write!(f, "..][..{count:?} * {factor}]"),
            Shape::Rows { rows, columns, pitch, varies } => {
                write!(f, "..][{rows} x {columns}, pitch {pitch}, varying {varies:?}]")
            }
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:?}\nbounds of the lengths: {:?}\nbuffers:", self.options, self.bounds)?;
        let spans = actions(&self.steps).into_iter().flat_map(Action::spans);
        for buffer in BTreeSet::from_iter(spans.map(|span| span.buffer)) {
            writeln!(f, "  b{buffer}: {:?}", self.buffers[buffer])?;
        }
        writeln!(f, "steps:")?;
        print_steps(f, &self.steps, 2)?;
        writeln!(f, "stores:")?;
        for (index, store) in self.stores.iter().enumerate() {
            writeln!(f, "  {index}: {store:?}")?;
        }
        writeln!(f, "script:")?;
        self.script.iter().enumerate().try_for_each(|(at, call)| writeln!(f, "  {at}: {call:?}"))
    }
}

fn print_steps(f: &mut Formatter<'_>, steps: &[Step], indent: usize) -> fmt::Result {
    for Step { action, device, cost_micros } in steps {
        write!(f, "{:indent$}", "")?;
        if let Action::Nested { nesting, body } = action {
            writeln!(f, "{nesting:?}:")?;
            print_steps(f, body, indent + 2)?;
            continue;
        }
        write!(f, "{action:?}")?;
        if let Some(device) = device {
            write!(f, ", on device {device}")?;
        }
        if let Some(micros) = cost_micros {
            write!(f, ", cost {micros} µs")?;
        }
        writeln!(f)?;
    }
    Ok(())
}
