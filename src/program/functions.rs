//! The device functions that a program's kernels were loaded as.

use foldhash::HashMap;

use crate::backend::{Backend, Function};
use crate::base::error::Result;
use crate::kernel::Kernel;

/// A program's functions, by device and kernel digest. They do not change after the program is loaded.
#[derive(Default)]
pub(super) struct Functions(HashMap<(usize, [u8; 32]), Function>);

impl Functions {
    pub fn get(&self, device: usize, kernel: &Kernel) -> Function {
        // The CPU back end has no functions, and so is spared hashing the kernel's source.
        let found = (!self.0.is_empty()).then(|| self.0.get(&(device, *kernel.digest()))).flatten();
        found.cloned().unwrap_or_default()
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
            self.0.insert((device, *kernel.digest()), function.clone());
        }
        Ok(function)
    }
}
