//! The calls into cuDNN.
//!
//! Each op's is `unsafe`: the handle is cuDNN's, and the lane's values are tensors of the shapes given.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::Sliding;
use crate::backend::cuda::vendor::vendor;
use crate::device::Library::Dnn;
use crate::error::{ErrorKind, Result};
use crate::graph::RawLane;
use crate::ops::Float;
use crate::ops::float::{factor, is_double};
use crate::ops::library::address;
use crate::tensor_shape::{Layout, TensorShape};

type Handle = *mut c_void;

const CROSS_CORRELATION: i32 = 1;
const TENSOR_CORES: i32 = 1;
const FMA_ONLY: i32 = 3;
/// The algorithms that multiply directly. Transforms lose precision.
const DIRECT: std::ops::Range<i32> = 0..3;

/// With the function that destroys it.
#[derive(Debug)]
struct Descriptor(Handle, &'static str);

// SAFETY: a descriptor is plain host memory, which is not changed once it is set.
unsafe impl Send for Descriptor {}
// SAFETY: as above.
unsafe impl Sync for Descriptor {}

/// A tensor's shape and element type as cuDNN takes them, from
/// [`Tensor::descriptor`](crate::Tensor::descriptor).
#[derive(Debug)]
pub struct TensorDescriptor(Descriptor);

/// `cudnnConvolutionFwdAlgoPerf_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Choice {
    algorithm: i32,
    status: i32,
    time: f32,
    memory: usize,
    rest: [i32; 5],
}

macro_rules! descriptor {
    ($kind:literal, $set:literal $(, $argument:expr)*) => {{
        let mut raw: Handle = null_mut();
        vendor!(Dnn, concat!("cudnnCreate", $kind, "Descriptor"), &raw mut raw)?;
        let made = Descriptor(raw, concat!("cudnnDestroy", $kind, "Descriptor"));
        vendor!(Dnn, $set, raw $(, $argument)*)?;
        made
    }};
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is ours, and of that kind.
        _ = unsafe { vendor!(Dnn, self.1, self.0) };
    }
}

fn format(shape: TensorShape) -> i32 {
    (shape.layout() == Layout::Nhwc).into()
}

fn ints<const N: usize>(sizes: [usize; N]) -> [i32; N] {
    sizes.map(|size| size as i32)
}

impl TensorDescriptor {
    pub(crate) fn new<T: Float>(shape: TensorShape) -> Result<Self> {
        ErrorKind::limit(
            "the number of a tensor's elements",
            shape.len() as u128,
            i32::MAX as u64,
        )?;
        let [n, c, h, w] = ints(shape.dims());
        // SAFETY: the types are those of cuDNN's headers.
        Ok(Self(unsafe {
            descriptor!("Tensor", "cudnnSetTensor4dDescriptor", format(shape), T::CUDNN, n, c, h, w)
        }))
    }

    /// The `cudnnTensorDescriptor_t`, valid as long as this is.
    pub fn raw(&self) -> *mut c_void {
        self.0.0
    }
}

pub(super) unsafe fn convolve<T: Float>(
    handle: Handle,
    shapes @ [x, filters, y]: [TensorShape; 3],
    sliding: Sliding,
    lane: &RawLane<'_>,
) -> Result<()> {
    if y.is_empty() {
        return Ok(());
    }
    let (x, y, [k, c, r, s]) =
        (TensorDescriptor::new::<T>(x)?, TensorDescriptor::new::<T>(y)?, ints(filters.dims()));
    let [[pad_h, pad_w], [u, v], [dilate_h, dilate_w]] =
        [sliding.padding, sliding.stride, sliding.dilation].map(ints);
    let ((work, room), [one, zero]) =
        (lane.workspace.unwrap_or_default(), [1.0, 0.0].map(factor::<T>));
    // SAFETY: see the module.
    unsafe {
        let w = descriptor!(
            "Filter",
            "cudnnSetFilter4dDescriptor",
            T::CUDNN,
            format(filters),
            k,
            c,
            r,
            s
        );
        let how = descriptor!(
            "Convolution",
            "cudnnSetConvolution2dDescriptor",
            pad_h,
            pad_w,
            u,
            v,
            dilate_h,
            dilate_w,
            CROSS_CORRELATION,
            i32::from(is_double::<T>())
        );
        vendor!(
            Dnn,
            "cudnnSetConvolutionMathType",
            how.0,
            if size_of::<T>() == 2 { TENSOR_CORES } else { FMA_ONLY }
        )?;
        let (mut choices, mut count) = ([Choice::default(); 16], 0i32);
        vendor!(
            Dnn,
            "cudnnGetConvolutionForwardAlgorithm_v7",
            handle,
            x.raw(),
            w.0,
            how.0,
            y.raw(),
            16,
            &raw mut count,
            choices.as_mut_ptr()
        )?;
        let fits = |&algorithm: &i32| {
            let mut bytes = 0usize;
            let asked = vendor!(
                Dnn,
                "cudnnGetConvolutionForwardWorkspaceSize",
                handle,
                x.raw(),
                w.0,
                how.0,
                y.raw(),
                algorithm,
                &raw mut bytes
            );
            DIRECT.contains(&algorithm) && asked.is_ok() && bytes as u64 <= room
        };
        let advised =
            choices.iter().take(count as usize).filter(|it| it.status == 0).map(|it| it.algorithm);
        let algorithm = advised.chain(DIRECT).find(fits).unwrap_or(0);
        vendor!(
            Dnn,
            "cudnnConvolutionForward",
            handle,
            &raw const one,
            x.raw(),
            address(lane.values, 0),
            w.0,
            address(lane.values, 1),
            how.0,
            algorithm,
            work,
            room as usize,
            &raw const zero,
            y.raw(),
            address(lane.values, 2)
        )?;
        super::convolve::again_if_not_finite::<T>(shapes, sliding, lane)
    }
}
