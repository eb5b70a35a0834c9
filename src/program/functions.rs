//! The device functions that a program's kernels were loaded as.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;

use crate::backend::{Backend, Function};
use crate::base::error::Result;
use crate::graph::Body;
use crate::kernel::{Kernel, Source};
use crate::plan::Planned;
use crate::runtime::Runtime;
use crate::runtime::reactor::cores;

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
    /// Loads a plan's kernels module by module, so that instances of templates can share variables, and
    /// several modules at once. One that fails is left to [`load`](Self::load), whose caller knows the op at fault. Blocks.
    pub fn load_modules(&mut self, devices: &[Arc<Runtime>], plan: &Planned) {
        let mut groups = Groups::default();
        if devices[0].backend().info().is_gpu() {
            add_kernels(plan, None, &mut groups);
        }
        groups.retain(|&(device, _), kernels| {
            kernels.keys().any(|&id| !self.0.contains_key(&(device, id)))
        });
        let is_new = |((device, _), kernels): &(&(usize, _), &IndexMap<_, &Kernel>)| {
            kernels.values().any(|kernel| devices[*device].backend().prepared(kernel).is_none())
        };
        let (threads, next) =
            (groups.iter().filter(is_new).count().min(cores()), AtomicUsize::new(0));
        let load_some = || {
            let mut loaded = Vec::new();
            while let Some((&(device, _), kernels)) = groups.get_index(next.fetch_add(1, Relaxed)) {
                let all = Vec::from_iter(kernels.values().copied());
                // With one thread, `load` might as well do a single kernel, and compile it once if it fails.
                let is_worth_it = all.len() > 1 || threads > 1;
                let functions =
                    is_worth_it.then(|| devices[device].backend().prepare_together(&all).ok());
                loaded.extend(
                    kernels
                        .keys()
                        .map(|&id| (device, id))
                        .zip(functions.flatten().unwrap_or_default()),
                );
            }
            loaded
        };
        std::thread::scope(|scope| {
            let spawn = |_| {
                std::thread::Builder::new()
                    .name("overlane-compile".into())
                    .spawn_scoped(scope, load_some)
                    .ok()
            };
            let others = Vec::from_iter((1..threads).filter_map(spawn));
            self.0.extend(load_some());
            self.0.extend(others.into_iter().flat_map(|other| other.join().unwrap_or_default()));
        });
    }

    /// The functions of a plan for one device, if all are loaded already.
    pub fn prepared(backend: &dyn Backend, plan: &Planned) -> Option<Self> {
        let mut groups = Groups::default();
        add_kernels(plan, None, &mut groups);
        let kernels = groups.into_values().flatten();
        kernels
            .map(|(id, kernel)| Some(((0, id), backend.prepared(kernel)?)))
            .collect::<Option<_>>()
            .map(Self)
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
