//! The device functions that a program's kernels were loaded as.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;

use crate::backend::{Backend, Function};
use crate::base::error::Result;
use crate::graph::Body;
use crate::kernel::{Kernel, Source};
use crate::plan::Planned;
use crate::runtime::Runtime;

/// A program's functions, by device and [kernel](Kernel::id). They do not change after the program is loaded.
#[derive(Default)]
pub(super) struct Functions(HashMap<(usize, usize), Function>);

/// The kernels of each device and module, by their ids.
type Groups<'a> = IndexMap<(usize, &'a Source), IndexMap<usize, &'a Kernel>>;

/// `of_loop` is the device of the loop whose body the plan is.
fn add_kernels<'a>(plan: &'a Planned, of_loop: Option<usize>, groups: &mut Groups<'a>) {
    let mut seen = HashSet::default();
    for (index, op) in (0..).zip(plan.graph.dag.node_weights()) {
        let device = of_loop.unwrap_or(op.device());
        if let Body::Loop(_) = op.body {
            add_kernels(&plan.bodies[&index], Some(device), groups);
        }
        for kernel in op.launches().iter().map(|launch| &launch.kernel) {
            if seen.insert((device, kernel.id())) {
                groups.entry((device, kernel.source())).or_default().insert(kernel.id(), kernel);
            }
        }
    }
}

impl Functions {
    /// Loads a plan's kernels module by module, so that instances of templates can share variables. A
    /// module that fails is left to [`load`](Self::load), whose caller knows the op at fault. Blocks.
    pub fn load_modules(&mut self, devices: &[Arc<Runtime>], plan: &Planned) {
        let mut groups = Groups::default();
        if devices[0].backend().info().is_gpu() {
            add_kernels(plan, None, &mut groups);
        }
        for ((device, _), kernels) in groups.into_iter().filter(|group| group.1.len() > 1) {
            let all = Vec::from_iter(kernels.values().copied());
            let functions = devices[device].backend().prepare_together(&all).unwrap_or_default();
            self.0.extend(kernels.keys().map(|&id| (device, id)).zip(functions));
        }
    }

    pub fn get(&self, device: usize, kernel: &Kernel) -> Function {
        self.0.get(&(device, kernel.id())).cloned().unwrap_or_default()
    }

    pub fn load(
        &mut self,
        device: usize,
        backend: &dyn Backend,
        kernel: &Kernel,
    ) -> Result<Function> {
        let known = self.get(device, kernel);
        if known.is_loaded() {
            return Ok(known);
        }
        let function = backend.prepare(kernel)?;
        if function.is_loaded() {
            self.0.insert((device, kernel.id()), function.clone());
        }
        Ok(function)
    }
}
