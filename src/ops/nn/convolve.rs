//! The launches of `convolve.cu`, which follow cuDNN's convolution.

use bytemuck::{Pod, Zeroable};

use super::Sliding;
use crate::base::error::Result;
use crate::base::tensor_shape::TensorShape;
use crate::graph::RawLane;
use crate::kernel::Value;
use crate::ops::Float;
use crate::ops::template::{THREADS, Template};

const SOURCE: &str = concat!(include_str!("../number.cu"), include_str!("convolve.cu"));
/// Enough to fill a large GPU.
const MAX_BLOCKS: usize = 1024;

pub(super) const KERNELS: [Template; 2] = [
    Template { name: "find_not_finite", source: SOURCE },
    Template { name: "convolve_again", source: SOURCE },
];

/// Must match the struct in `convolve.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Shape {
    dims: [u32; 4],
    strides: [u32; 4],
}

/// Must match the struct in `convolve.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Convolution {
    shapes: [Shape; 3],
    padding: [u32; 2],
    stride: [u32; 2],
    dilation: [u32; 2],
}

fn narrow<const N: usize>(sizes: [usize; N]) -> [u32; N] {
    sizes.map(|size| size as u32)
}

/// Replaces the result with that of plain loops, if an operand has a NaN or an infinity.
///
/// # Safety
/// The lane's values are the image, the filters and the result, which have these shapes and are not
/// empty.
pub(super) unsafe fn again_if_not_finite<T: Float>(
    shapes: [TensorShape; 3],
    sliding: Sliding,
    lane: &RawLane<'_>,
) -> Result<()> {
    let how = Convolution {
        shapes: shapes.map(|it| Shape { dims: narrow(it.dims()), strides: narrow(it.strides()) }),
        padding: narrow(sliding.padding),
        stride: narrow(sliding.stride),
        dilation: narrow(sliding.dilation),
    };
    let found = lane.workspace().expect("a convolution has a workspace");
    let values = [lane.values, &[Value::Count(found), Value::of(how)]].concat();
    let blocks =
        shapes.iter().fold(0, |len, it| it.len().max(len)).div_ceil(THREADS).min(MAX_BLOCKS);
    // SAFETY: `values` match the parameters of both kernels. They touch the three tensors, and a
    // byte of the workspace for each block.
    KERNELS.into_iter().try_for_each(|it| unsafe { it.launch::<T>(lane, blocks, &values) })
}
