//! The launch of `pool.cu`.

use bytemuck::{Pod, Zeroable};

use super::{Pooling, Sliding};
use crate::base::tensor_shape::{Layout, TensorShape};
use crate::graph::{Grid, Launch, Operand};
use crate::kernel::{HostCode, Kernel, Value};
use crate::ops::Float;

const SOURCE: &str = concat!(include_str!("../number.cu"), include_str!("pool.cu"));
const THREADS: usize = 256;

/// Must match the struct in `pool.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Axis {
    input: u32,
    output: u32,
    window: u32,
    padding: u32,
    stride: u32,
}

/// Must match the struct in `pool.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Geometry {
    rows: Axis,
    columns: Axis,
    inner: u32,
    results: u32,
}

/// Pools the op's first access into its second. Sizes that do not fit a `u32` are cut short here,
/// and refused when the op is added.
pub(super) fn launch<T: Float>(
    [x, y]: [TensorShape; 2],
    (pooling, window, sliding): (Pooling, [usize; 2], Sliding),
    twin: HostCode,
) -> Launch {
    let [rows, columns] = [0, 1].map(|axis| Axis {
        input: x.dims()[2 + axis] as u32,
        output: y.dims()[2 + axis] as u32,
        window: window[axis] as u32,
        padding: sliding.padding[axis] as u32,
        stride: sliding.stride[axis] as u32,
    });
    let inner = if x.layout() == Layout::Nhwc { x.dims()[1] as u32 } else { 1 };
    let geometry = Geometry { rows, columns, inner, results: y.len() as u32 };
    let pooling = match pooling {
        Pooling::Max => "Max",
        Pooling::Mean => "Mean",
    };
    let name = format!("pool<{}, {pooling}>", T::DEVICE_NAME);
    Launch::new(
        Kernel::cuda(&name, SOURCE).with_host_code(twin),
        Grid::cover(y.len(), THREADS),
        vec![Operand::Access(0), Operand::Access(1), Operand::Value(Value::of(geometry))],
    )
}
