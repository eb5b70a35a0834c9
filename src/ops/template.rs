//! Kernel templates over one element type, which library ops launch around their calls.

use std::collections::BTreeMap;

use crate::base::lock::Mutex;

use crate::base::element::Number;
use crate::base::error::Result;
use crate::graph::{Grid, RawLane};
use crate::kernel::{Kernel, Value};

/// The threads of each block. The templates' sources have the same number.
pub(super) const THREADS: usize = 256;

/// A `template <class T> __global__` function. No two have the same name.
#[derive(Clone, Copy)]
pub(super) struct Template {
    pub name: &'static str,
    pub source: &'static str,
}

impl Template {
    /// Instances are cached, so that each source is hashed once rather than at every launch.
    pub fn instance<T: Number>(self) -> Kernel {
        static KERNELS: Mutex<BTreeMap<[&str; 2], Kernel>> = Mutex::new(BTreeMap::new());
        let make = || Kernel::cuda(&format!("{}<{}>", self.name, T::DEVICE_NAME), self.source);
        KERNELS.lock().entry([self.name, T::DEVICE_NAME]).or_insert_with(make).clone()
    }

    /// Launches an instance on the lane's stream. Fails unless the op's `RawCode::kernels` has it.
    ///
    /// # Safety
    /// The values fit the kernel's parameters, and the kernel touches only the op's own memory.
    pub unsafe fn launch<T: Number>(
        self,
        lane: &RawLane<'_>,
        blocks: usize,
        values: &[Value],
    ) -> Result<()> {
        let geometry = Grid::new(blocks, THREADS).geometry();
        // SAFETY: the stream is the lane's, and the caller vouches for the values.
        unsafe { lane.launcher.launch(lane.stream, &self.instance::<T>(), geometry, values) }
    }
}
