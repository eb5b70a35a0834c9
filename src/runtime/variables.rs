//! The variables of modules, as lasting buffers.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::Runtime;
use super::lasting::{BufferRange, Lasting};
use super::memory::{Liveness, make_room};
use crate::backend::Variable;
use crate::backend::cuda::cleanup;
use crate::base::element::ElementType;
use crate::base::error::{ErrorKind, Result};
use crate::base::lock::Mutex;
use crate::graph::checked_bytes;
use crate::kernel::Module;

/// By address. All buffers of one variable must share a history, or their work would not be ordered.
#[derive(Default)]
pub(crate) struct Variables(Mutex<BTreeMap<u64, Weak<Lasting>>>);

/// Keeps a module loaded until no recording that names its variable is being made.
struct Hold(Option<(Arc<()>, Liveness)>);

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some((module, liveness)) = self.0.take() {
            cleanup::defer(|| {
                liveness.end();
                drop(module);
            });
        }
    }
}

impl Runtime {
    /// Blocks.
    pub fn variable(
        self: &Arc<Self>,
        module: &Module,
        name: &str,
        element: &'static ElementType,
        len: u64,
    ) -> Result<BufferRange> {
        self.reactor.ensure_open()?;
        let bytes = checked_bytes(name, element, len)?;
        make_room(self.backend())?;
        let Variable { rect, module } = self.backend().variable(module, name, bytes)?;
        if rect.bytes != bytes || !rect.start.is_multiple_of(element.align) {
            let first = format!("`{name}`, of {} bytes", rect.bytes);
            let second = format!("{len} aligned elements of {element:?}, of {bytes} bytes");
            return Err(ErrorKind::ShapeMismatch { first, second }.into());
        }
        let mut known = self.variables.0.lock();
        known.retain(|_, memory| memory.strong_count() > 0);
        let memory = known.get(&rect.start).and_then(Weak::upgrade).unwrap_or_else(|| {
            let liveness = Liveness::default();
            let hold = Hold(Some((module, liveness.clone())));
            // SAFETY: `hold` keeps the module loaded, and this is the variable's only buffer. The callers
            // of `launch` promise to declare their kernels' uses of it.
            let mut memory = unsafe { Lasting::new(self, name.into(), rect, hold) };
            memory.liveness = liveness;
            Arc::new(memory)
        });
        known.insert(rect.start, Arc::downgrade(&memory));
        Ok(BufferRange::whole(memory))
    }
}
