//! Loads and checks a plan's kernels and libraries, before anything is allocated.

use std::sync::Arc;

use super::dispatch::Dispatch;
use super::functions::Functions;
use super::resolve::{self, Level, Resolver};
use crate::backend::Command;
use crate::base::error::Result;
use crate::graph::{Body, Geometry, Launch, Operand};
use crate::kernel::Value;
use crate::runtime::Runtime;

/// Loads every kernel and library, and checks every launch at the bounds of its lengths. Blocks.
pub(super) fn prepare(
    devices: &[Arc<Runtime>],
    resolver: Resolver<'_>,
    functions: &mut Functions,
) -> Result<()> {
    if let Level::Top { .. } = resolver.level {
        functions.load_modules(devices, resolver.plan);
    }
    let mut checked = None;
    for (index, op) in (0..).zip(resolver.plan.graph.dag.node_weights()) {
        let (alone, device) = (|| Dispatch::alone(index, 0), resolver.device(op));
        let backend = devices[device].backend();
        match &op.body {
            Body::Loop(..) => {
                let places = resolver.body_places(&alone());
                prepare(devices, resolver.body(&alone(), &places), functions)?;
                continue;
            }
            // Large graphs repeat a few launches, and each needs checking once.
            Body::Launch { launches, .. }
                if checked.is_some_and(|(device, last)| {
                    device == op.device() && are_alike(last, launches)
                }) =>
            {
                continue;
            }
            Body::Launch { launches, .. } => checked = Some((op.device(), launches)),
            Body::Raw(..) => {}
            _ => continue,
        }
        let check = |index| {
            let mut command = resolver.command(&alone(), index);
            if let Command::Launch { kernel, function, .. } = &mut command {
                *function = functions.load(device, backend, kernel)?;
            }
            if let Command::Raw { code, .. } = &command {
                backend.prepare_call(code)?;
            }
            backend.check(&command)
        };
        (0..resolve::command_count(op))
            .try_for_each(check)
            .map_err(|error| error.in_op(&op.label))?;
    }
    Ok(())
}

/// Whether a back end's check must give the same answer for both lists of launches.
fn are_alike(first: &[Launch], second: &[Launch]) -> bool {
    let same_operand = |(a, b): (&Operand, &Operand)| match (a, b) {
        (Operand::Access(_), Operand::Access(_)) => true,
        (Operand::Value(Value::Bytes(a, a_type)), Operand::Value(Value::Bytes(b, b_type))) => {
            a.len() == b.len() && a_type == b_type
        }
        (Operand::Count(a), Operand::Count(b)) => a == b,
        _ => false,
    };
    let same = |(a, b): (&Launch, &Launch)| {
        a.kernel.is(&b.kernel)
            && Geometry { blocks: b.geometry.blocks, ..a.geometry } == b.geometry
            && a.packing == b.packing
            && (!a.geometry.is_cooperative || a.geometry == b.geometry)
            && a.operands.len() == b.operands.len()
            && a.operands.iter().zip(&b.operands).all(same_operand)
    };
    first.len() == second.len() && first.iter().zip(second).all(same)
}
