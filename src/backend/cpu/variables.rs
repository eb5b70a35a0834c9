//! Memory that stands in for the variables of modules, which the CPU never compiles.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::heap::Heap;
use crate::backend::Variable;
use crate::base::byte_rect::ByteRect;
use crate::base::device::Space;
use crate::base::error::{Error, Result};
use crate::base::lock::{Mutex, rank};
use crate::kernel::{ByModule, Module};

#[derive(Default)]
pub(super) struct Variables(Mutex<ByModule<OfModule>, { rank::BACKEND }>);

#[derive(Default)]
struct OfModule {
    by_name: BTreeMap<String, ByteRect>,
    held: Arc<()>,
}

impl Variables {
    pub fn get(&self, heap: &Heap, module: &Module, name: &str, bytes: u64) -> Result<Variable> {
        let mut all = self.0.lock();
        all.get_or_default(module).add_user(module);
        for unused in all.take_unused(|it| Arc::strong_count(&it.held) == 1) {
            // SAFETY: no buffer holds this memory, so no work uses it.
            unused.by_name.values().for_each(|rect| unsafe { heap.free(rect.start) });
        }
        let OfModule { by_name, held } = &mut all.get_or_default(module).value;
        if !by_name.contains_key(name) {
            let refusal = || Error::out_of_memory(Space::Device, bytes, None, Vec::new());
            let address = heap.allocate(bytes).ok_or_else(refusal)?;
            by_name.insert(name.to_owned(), ByteRect::line(address, bytes));
        }
        Ok(Variable { rect: by_name[name], module: held.clone() })
    }
}
