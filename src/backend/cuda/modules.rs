//! The modules that are loaded on a device, and when they are unloaded.
//!
//! A module stays loaded while a program, a recording, a launch or a variable's buffer holds it, or the user has
//! its code. Unloading waits for the whole device, so it happens only beside a load, which does too, and in `trim`.

use std::sync::Arc;

use foldhash::HashMap;

use super::Gpu;
use super::build::Build;
use super::functions::Loaded;
use super::headers::Headers;
use super::nvrtc::Compiled;
use super::part::Part;
use crate::backend::stalls::SlowCall;
use crate::backend::{Function, Variable};
use crate::base::error::{Error, Result};
use crate::base::lock::{Mutex, rank};
use crate::kernel::{ByModule, Kernel, Module};

/// How many unused modules stay loaded, for programs that make the same kernels again.
const MAX_UNUSED: usize = 64;

#[derive(Default)]
pub(super) struct Modules(Mutex<State>);

#[derive(Default)]
struct State {
    by_code: ByModule<Entry>,
    /// Those that a new load of their code has replaced.
    outdated: Vec<Instance>,
    clock: u64,
}

#[derive(Default)]
struct Entry {
    /// Held by the thread that compiles or loads this code.
    turn: Arc<Mutex<(), { rank::BACKEND }>>,
    loaded: Instance,
    headers: Headers,
    last_use: u64,
}

/// One load of a module.
#[derive(Default)]
struct Instance {
    /// See `build.rs`.
    parts: Vec<Arc<Part>>,
    /// By the kernel's name in its module.
    functions: HashMap<String, Arc<Loaded>>,
    /// A variable that the host has asked for.
    taken: Option<String>,
    /// The buffers of its variables hold this.
    variables: Arc<()>,
}

impl Instance {
    fn is_held(&self) -> bool {
        Arc::strong_count(&self.variables) > 1
            || self.functions.values().any(|function| Arc::strong_count(function) > 1)
    }
}

impl Entry {
    fn is_held(&self) -> bool {
        Arc::strong_count(&self.turn) > 1 || self.loaded.is_held()
    }
}

impl State {
    /// Removes the unused modules, except the `kept` most recently used.
    fn take_unused(&mut self, kept: usize) -> Vec<Instance> {
        let unused = self.by_code.unused().filter(|entry| !entry.is_held());
        let mut uses = Vec::from_iter(unused.map(|entry| entry.last_use));
        uses.sort_unstable();
        let newest_gone = uses.iter().nth_back(kept);
        let is_gone = |entry: &Entry| !entry.is_held() && Some(&entry.last_use) <= newest_gone;
        let gone = self.by_code.take_unused(is_gone).into_iter().map(|entry| entry.loaded);
        gone.chain(self.outdated.extract_if(.., |loaded| !loaded.is_held())).collect()
    }
}

impl Modules {
    /// The headers of this very `Module` were read when it was prepared, and are not read again.
    pub fn prepared(&self, kernel: &Kernel) -> Option<Function> {
        let (state, module) = (&mut *self.0.lock(), kernel.module());
        let entry = state.by_code.get(module)?;
        if entry.value.headers != Headers::InMemory && !entry.has_user(module) {
            return None;
        }
        entry.add_user(module);
        state.clock += 1;
        entry.value.last_use = state.clock;
        Some(Function(Some(entry.value.loaded.functions.get(kernel.entry())?.clone())))
    }

    fn with_entry<T>(&self, module: &Module, then: impl FnOnce(&mut Entry) -> T) -> T {
        then(&mut self.0.lock().by_code.get_or_default(module).value)
    }

    /// Loads kernels that all have the same code. Blocks.
    pub fn prepare(&self, gpu: &Gpu, kernels: &[&Kernel]) -> Result<Vec<Function>> {
        let module = kernels[0].module();
        let turn = self.with_entry(module, |entry| entry.turn.clone());
        let _turn = turn.lock();
        let (build, parts) = self.load(gpu, module, kernels[0].name(), kernels)?;
        let function = |kernel: &&Kernel| {
            let name = kernel.entry();
            let known = self.with_entry(module, |it| it.loaded.functions.get(name).cloned());
            let loaded = known.map_or_else(
                || {
                    let mut found = parts
                        .iter()
                        .filter_map(|it| Some((it, build.symbol(&it.outline, kernel)?)));
                    let (part, symbol) = found.next().expect("a part has been loaded for it");
                    Loaded::new(gpu, part, kernel, symbol).map(Arc::new)
                },
                Ok,
            )?;
            let mut state = self.0.lock();
            let entry = state.by_code.get_or_default(kernel.module());
            entry.add_user(kernel.module());
            entry.value.loaded.functions.insert(name.to_owned(), loaded.clone());
            Ok(Function(Some(loaded)))
        };
        kernels.iter().map(function).collect()
    }

    /// Blocks.
    pub fn variable(&self, gpu: &Gpu, module: &Module, name: &str) -> Result<Variable> {
        let turn = self.with_entry(module, |entry| entry.turn.clone());
        let _turn = turn.lock();
        let [part] = &self.load(gpu, module, name, &[])?.1[..] else {
            return Err(Error::invalid(format!(
                "instances of templates have been loaded with a copy of `{name}` each; \
                 name them with `Module::instance`"
            )));
        };
        let rect = part.variable(gpu, name)?;
        let mut state = self.0.lock();
        let entry = state.by_code.get_or_default(module);
        entry.add_user(module);
        entry.value.loaded.taken = Some(name.to_owned());
        Ok(Variable { rect, module: entry.value.loaded.variables.clone() })
    }

    /// Makes sure that the module is loaded with these kernels and with its headers as they are now, and
    /// returns its parts. The caller has its turn.
    fn load<'a>(
        &self,
        gpu: &Gpu,
        module: &'a Module,
        name: &str,
        kernels: &[&Kernel],
    ) -> Result<(Build<'a>, Vec<Arc<Part>>)> {
        let (known, mut parts, taken, is_needed) = {
            let mut state = self.0.lock();
            let entry = state.by_code.get_or_default(module);
            let Entry { headers, loaded, .. } = &entry.value;
            (
                *headers,
                loaded.parts.clone(),
                loaded.taken.clone(),
                entry.is_used() || loaded.is_held(),
            )
        };
        let source = module.source();
        let headers = if known == Headers::InMemory { known } else { Headers::of(source) };
        let capability = gpu.info.compute_capability.unwrap_or_default();
        let build = Build { source, headers, capability, wants_pdl: true };
        let afresh = || match kernels {
            [] => build.part(name, &[]).map(|part| vec![part]),
            _ => build.missing_parts(kernels, &[], None),
        };
        let (new, replaces) = if known.is_unchanged(headers) {
            let outlines = Vec::from_iter(parts.iter().map(|part| &part.outline));
            match build.missing_parts(kernels, &outlines, taken.as_deref()) {
                // Nobody can tell if the variables of a module that is only cached start anew.
                Err(_) if !is_needed => (afresh()?, true),
                missing => (missing?, false),
            }
        } else {
            let (new, is_loaded) = (afresh()?, |new: &Compiled| parts.iter().any(|it| it.is(new)));
            if new.iter().all(is_loaded) { (Vec::new(), false) } else { (new, true) }
        };
        let is_edited = !new.is_empty() && !headers.is_unchanged(Headers::of(source));
        let new = new.into_iter().map(|part| Part::load(gpu, name, part).map(Arc::new));
        let new = new.collect::<Result<Vec<_>>>()?;
        let has_loaded = !new.is_empty();
        parts = if replaces { new } else { [parts, new].concat() };

        let mut guard = self.0.lock();
        let state = &mut *guard;
        let entry = &mut state.by_code.get_or_default(module).value;
        state.outdated.extend(replaces.then(|| std::mem::take(&mut entry.loaded)));
        state.clock += 1;
        entry.headers = if is_edited { Headers::Unknown } else { headers };
        (entry.loaded.parts, entry.last_use) = (parts.clone(), state.clock);
        drop(guard);
        if has_loaded {
            self.unload(gpu, MAX_UNUSED)?;
        }
        Ok((build, parts))
    }

    /// Blocks.
    pub fn unload(&self, gpu: &Gpu, kept: usize) -> Result<()> {
        let unused = self.0.lock().take_unused(kept);
        unused.iter().flat_map(|loaded| &loaded.parts).try_for_each(|part| {
            let (_current, _slow) = (gpu.context.enter()?, SlowCall::begin());
            // SAFETY: nothing else holds its functions or variables, so no launch or recording uses it.
            unsafe { gpu.context.unload(part.module) }
        })
    }
}
