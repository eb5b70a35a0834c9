//! One piece of device work, with real addresses and this run's values.

use std::sync::Arc;

use crate::graph::{Geometry, RawCode};
use crate::kernel::{Kernel, Values};
use crate::region::Region;

#[derive(Clone)]
pub(crate) enum Command {
    Nothing,
    /// Both regions have the same rows. `most` is the size at the bound of any length.
    Copy {
        from: Region,
        to: Region,
        most: u64,
    },
    /// Repeats the first `unit` bytes of `pattern` over a contiguous region.
    Fill {
        to: Region,
        pattern: u32,
        unit: u64,
    },
    Launch {
        kernel: Kernel,
        geometry: Geometry,
        values: Values,
    },
    Raw {
        code: Arc<RawCode>,
        values: Values,
    },
}

impl Command {
    pub fn copy(from: Region, to: Region, most: u64) -> Self {
        Self::Copy { from: from.shaped_like(to), to: to.shaped_like(from), most }
    }

    /// Whether it has nothing to do with this run's lengths.
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Nothing => true,
            Self::Copy { to, .. } | Self::Fill { to, .. } => to.is_empty(),
            Self::Launch { geometry, .. } => geometry.is_empty(),
            Self::Raw { .. } => false,
        }
    }

    /// Compares two commands of the same op.
    pub fn has_changed_from(&self, old: &Self) -> bool {
        match (self, old) {
            (Self::Copy { from, to, .. }, Self::Copy { from: was_from, to: was_to, .. }) => {
                (from, to) != (was_from, was_to)
            }
            (Self::Fill { to, .. }, Self::Fill { to: was, .. }) => to != was,
            (
                Self::Launch { geometry, values, .. },
                Self::Launch { geometry: was, values: were, .. },
            ) => (geometry, values) != (was, were),
            (Self::Raw { values, .. }, Self::Raw { values: were, .. }) => values != were,
            _ => false,
        }
    }
}
