//! The launch of `softmax.cu`.

use crate::base::tensor_shape::{Layout, TensorShape};
use crate::graph::{Grid, Launch, Operand};
use crate::kernel::HostCode;
use crate::ops::Float;
use crate::ops::template::{THREADS, Template};

const SOFTMAX: Template = Template {
    name: "softmax",
    source: concat!(include_str!("../number.cu"), include_str!("softmax.cu")),
};
const WARP: usize = 32;
const CHANNELS_PER_THREAD: usize = 4;

/// The launch that writes the softmax of the op's first access to its second.
pub(super) fn launch<T: Float>(shape: TensorShape, twin: HostCode) -> Launch {
    let [_, channels, height, width] = shape.dims();
    let inner = if shape.layout() == Layout::Nchw { height.saturating_mul(width) } else { 1 };
    let places = shape.len().checked_div(channels).unwrap_or(0);
    // `lanes` threads share one place. For coalesced loads, a warp takes many places if those lie
    // side by side in memory, and otherwise the channels of one place.
    let lanes = if inner >= WARP {
        1
    } else {
        (channels / CHANNELS_PER_THREAD).min(THREADS).next_power_of_two()
    };
    // An empty batch may have sides too large for the kernel's parameters. It launches no block.
    let counts = [places, channels, inner, lanes].map(|count| count.min(shape.len()) as u64);
    Launch::new(
        SOFTMAX.instance::<T>().with_host_code(twin),
        Grid::new(places.div_ceil(THREADS / lanes), THREADS),
        (0..2).map(Operand::Access).chain(counts.map(|it| Operand::Count(it.into()))).collect(),
    )
}
