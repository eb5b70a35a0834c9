//! The launches of `pivots.cu`.

use std::sync::LazyLock;

use super::matrix::Placed;
use crate::error::Result;
use crate::graph::{Grid, RawLane};
use crate::kernel::{Kernel, Value};
use crate::ops::Real;
use crate::ops::float::is_double;

const SOURCE: &str = include_str!("pivots.cu");
const THREADS: usize = 1024;

/// What [`find_nan_pivot`] launches.
pub(super) fn kernel<T: Real>() -> &'static Kernel {
    static SINGLE: LazyLock<Kernel> =
        LazyLock::new(|| Kernel::cuda("find_nan_pivot<float>", SOURCE));
    static DOUBLE: LazyLock<Kernel> =
        LazyLock::new(|| Kernel::cuda("find_nan_pivot<double>", SOURCE));
    if is_double::<T>() { &DOUBLE } else { &SINGLE }
}

/// # Safety
/// The lane's call may read `factor`, and update the `i32` at `info`.
pub(super) unsafe fn find_nan_pivot<T: Real>(
    lane: &RawLane<'_>,
    factor: Placed,
    info: u64,
) -> Result<()> {
    let geometry = Grid::new(1, THREADS).geometry(|items| items.most);
    let values = [factor.address, factor.pitch as u64, factor.rows as u64, info].map(Value::Count);
    // SAFETY: those are the kernel's parameters, and it touches only the diagonal and `info`.
    unsafe { lane.launcher.launch(lane.stream, kernel::<T>(), geometry, &values) }
}
