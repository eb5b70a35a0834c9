//! Gets a device ready for a plan's code, before anything is allocated.

use std::sync::Arc;

use foldhash::HashMap;

use super::dispatch::Dispatch;
use super::resolve::{self, Resolver};
use crate::backend::{Backend, Command, Function};
use crate::base::error::Result;
use crate::graph::{Body, Launch, Operand};
use crate::kernel::{Kernel, Value};
use crate::runtime::Runtime;

/// A program's kernels, by device and digest. They stay as they were at its load.
#[derive(Default)]
pub(super) struct Functions(HashMap<(usize, [u8; 32]), Function>);

impl Functions {
    pub fn get(&self, device: usize, kernel: &Kernel) -> Function {
        // The CPU has none, and is spared the hashing of sources.
        let found = (!self.0.is_empty()).then(|| self.0.get(&(device, *kernel.digest()))).flatten();
        found.cloned().unwrap_or_default()
    }

    fn load(&mut self, device: usize, backend: &dyn Backend, kernel: &Kernel) -> Result<Function> {
        let known = self.get(device, kernel);
        if known.is_loaded() {
            return Ok(known);
        }
        let function = backend.prepare(kernel)?;
        if function.is_loaded() {
            self.0.insert((device, *kernel.digest()), function.clone());
        }
        Ok(function)
    }
}

/// Loads every kernel and library, and checks every launch at the bounds of its lengths. Blocks.
pub(super) fn prepare(
    devices: &[Arc<Runtime>],
    resolver: Resolver<'_>,
    functions: &mut Functions,
) -> Result<()> {
    let mut checked = None;
    for (index, op) in (0..).zip(resolver.plan.graph.dag.node_weights()) {
        let (alone, device) = (|| Dispatch::alone(index, 0), resolver.device(op));
        let backend = devices[device].backend();
        match &op.body {
            Body::Loop(..) => {
                let inputs = resolver.body_inputs(&alone());
                prepare(devices, resolver.body(&alone(), &inputs), functions)?;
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
                code.libraries().try_for_each(|library| backend.prepare_library(library))?;
                if backend.info().is_gpu() {
                    code.kernels.iter().try_for_each(|kernel| backend.prepare(kernel).map(drop))?;
                }
            }
            backend.check(&command)
        };
        (0..resolve::command_count(op))
            .try_for_each(check)
            .map_err(|error| error.in_op(&op.label))?;
    }
    Ok(())
}

/// Whether a back end's check gives the same answer for both.
fn are_alike(first: &[Launch], second: &[Launch]) -> bool {
    let same_operand = |(a, b): (&Operand, &Operand)| match (a, b) {
        (Operand::Access(_), Operand::Access(_)) => true,
        (Operand::Value(Value::Bytes(a, _)), Operand::Value(Value::Bytes(b, _))) => {
            a.len() == b.len()
        }
        (Operand::Count(a), Operand::Count(b)) => a == b,
        _ => false,
    };
    let same = |(a, b): (&Launch, &Launch)| {
        a.kernel.is(&b.kernel)
            && a.grid.has_blocks_like(&b.grid)
            && a.operands.len() == b.operands.len()
            && a.operands.iter().zip(&b.operands).all(same_operand)
    };
    first.len() == second.len() && first.iter().zip(second).all(same)
}
