//! The kernels that are loaded on a device, and when they are unloaded.
//!
//! A module stays loaded while a program, a recording or a launch holds its function, or the user holds its `Kernel`.
//! Unloading waits for the whole device, so it happens only beside a load, which does too, and in `trim`.

use std::sync::Arc;

use crate::base::lock::Mutex;
use foldhash::HashMap;

use super::context::Context;
use super::functions::Loaded;
use super::headers::Headers;
use crate::backend::Function;
use crate::backend::stalls::SlowCall;
use crate::base::device::DeviceInfo;
use crate::base::error::Result;
use crate::kernel::{Kernel, WeakKernel};

/// How many unused modules stay loaded, for programs that make the same kernels again.
const MAX_UNUSED: usize = 64;

#[derive(Default)]
pub(super) struct Modules(Mutex<State>);

#[derive(Default)]
struct State {
    by_digest: HashMap<[u8; 32], Entry>,
    /// Compiled from headers that have changed since.
    outdated: Vec<Arc<Loaded>>,
    clock: u64,
}

struct Entry {
    loaded: Arc<Loaded>,
    headers: Headers,
    /// One of the `Kernel`s that have this code.
    kernel: WeakKernel,
    last_use: u64,
}

impl State {
    fn get(&mut self, kernel: &Kernel, is_current: impl Fn(&Entry) -> bool) -> Option<Function> {
        let entry = self.by_digest.get_mut(kernel.digest()).filter(|entry| is_current(entry))?;
        self.clock += 1;
        entry.last_use = self.clock;
        if entry.headers != Headers::InMemory || !entry.kernel.is_alive() {
            entry.kernel = kernel.downgrade();
        }
        Some(Function(Some(entry.loaded.clone())))
    }

    /// Removes the unused modules, except the `kept` most recently used.
    fn take_unused(&mut self, kept: usize) -> Vec<Arc<Loaded>> {
        let is_unheld = |loaded: &Arc<Loaded>| Arc::strong_count(loaded) == 1;
        let unused =
            self.by_digest.iter().filter(|(_, it)| is_unheld(&it.loaded) && !it.kernel.is_alive());
        let mut unused = Vec::from_iter(unused.map(|(digest, entry)| (entry.last_use, *digest)));
        unused.sort_unstable();
        unused.truncate(unused.len().saturating_sub(kept));
        let unused = unused.iter().filter_map(|(_, digest)| self.by_digest.remove(digest));
        let outdated = self.outdated.extract_if(.., |loaded| is_unheld(loaded));
        unused.map(|entry| entry.loaded).chain(outdated).collect()
    }
}

impl Modules {
    /// The headers of this very `Kernel` were read when it was prepared, and are not read again.
    pub fn prepared(&self, kernel: &Kernel) -> Option<Function> {
        self.0.lock().get(kernel, |it| it.headers == Headers::InMemory || it.kernel.is(kernel))
    }

    pub fn prepare(
        &self,
        context: &Context,
        device: &DeviceInfo,
        kernel: &Kernel,
    ) -> Result<Function> {
        if let Some(function) = self.0.lock().get(kernel, |it| it.headers == Headers::InMemory) {
            return Ok(function);
        }
        let headers = Headers::of(kernel);
        let is_current = |entry: &Entry| entry.headers.is_unchanged(headers);
        if let Some(function) = self.0.lock().get(kernel, is_current) {
            return Ok(function);
        }
        let loaded = Arc::new(Loaded::new(context, device, kernel, &headers)?);
        let is_edited = !headers.is_unchanged(Headers::of(kernel));
        let headers = if is_edited { Headers::Unknown } else { headers };
        let function = Function(Some(loaded.clone()));

        let mut state = self.0.lock();
        state.clock += 1;
        let entry = Entry { loaded, headers, kernel: kernel.downgrade(), last_use: state.clock };
        let replaced = state.by_digest.insert(*kernel.digest(), entry);
        state.outdated.extend(replaced.map(|entry| entry.loaded));
        drop(state);
        self.unload(context, MAX_UNUSED).map(|()| function)
    }

    /// Blocks.
    pub fn unload(&self, context: &Context, kept: usize) -> Result<()> {
        let unused = self.0.lock().take_unused(kept);
        unused.iter().try_for_each(|loaded| {
            let (_current, _slow) = (context.enter()?, SlowCall::begin());
            // SAFETY: nothing else holds its function, so no launch or recording uses it.
            unsafe { context.unload(loaded.module) }
        })
    }
}
