//! The calls into cuDNN.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::Sliding;
use super::convolve::again_if_not_finite;
use crate::base::error::{ErrorKind, Result};
use crate::base::tensor_shape::{Layout, TensorShape};
use crate::graph::RawLane;
use crate::nvidia::ffi::{self, cudnnHandle_t, device_pointer};
use crate::ops::Float;
use crate::ops::float::{Factor, is_double, is_half};
use crate::ops::library::address;

/// The algorithms that multiply directly. FFT and Winograd lose precision. The first needs no
/// workspace.
const DIRECT: [ffi::cudnnConvolutionFwdAlgo_t; 3] = [
    ffi::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM,
    ffi::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
    ffi::CUDNN_CONVOLUTION_FWD_ALGO_GEMM,
];

/// Owns one of cuDNN's descriptors.
#[derive(Debug)]
struct Descriptor<Raw: Copy> {
    raw: Raw,
    destroy: unsafe fn(Raw) -> Result<()>,
}

/// A tensor's shape and element type as cuDNN takes them, from
/// [`Tensor::descriptor`](crate::Tensor::descriptor).
#[derive(Debug)]
pub struct TensorDescriptor(Descriptor<ffi::cudnnTensorDescriptor_t>);

// SAFETY: a descriptor is plain host memory, which any thread may destroy.
unsafe impl Send for Descriptor<ffi::cudnnTensorDescriptor_t> {}
// SAFETY: the descriptor is not changed once it is set, so threads only read it.
unsafe impl Sync for Descriptor<ffi::cudnnTensorDescriptor_t> {}

impl<Raw: Copy> Descriptor<Raw> {
    /// # Safety
    /// The functions are cuDNN's for making and destroying a `Raw`, which `wrap` makes of a
    /// pointer.
    unsafe fn new(
        wrap: fn(*mut c_void) -> Raw,
        create: unsafe fn(*mut Raw) -> Result<()>,
        destroy: unsafe fn(Raw) -> Result<()>,
    ) -> Result<Self> {
        let mut raw = wrap(null_mut());
        // SAFETY: the caller passes cuDNN's constructor, which writes only `raw`.
        unsafe { create(&raw mut raw) }?;
        Ok(Self { raw, destroy })
    }
}

impl<Raw: Copy> Drop for Descriptor<Raw> {
    fn drop(&mut self) {
        // SAFETY: this owns the descriptor, and cuDNN keeps none beyond a call.
        _ = unsafe { (self.destroy)(self.raw) };
    }
}

fn format(shape: TensorShape) -> ffi::cudnnTensorFormat_t {
    if shape.layout() == Layout::Nhwc { ffi::CUDNN_TENSOR_NHWC } else { ffi::CUDNN_TENSOR_NCHW }
}

fn ints<const N: usize>(sizes: [usize; N]) -> [c_int; N] {
    sizes.map(|size| size as c_int)
}

impl TensorDescriptor {
    pub(crate) fn new<T: Float>(shape: TensorShape) -> Result<Self> {
        ErrorKind::limit(
            "the number of a tensor's elements",
            shape.len() as u128,
            i32::MAX as u64,
        )?;
        let [n, c, h, w] = ints(shape.dims());
        // SAFETY: the functions are those of a tensor's descriptor, and cuDNN checks the numbers.
        unsafe {
            let descriptor = Descriptor::new(
                ffi::cudnnTensorDescriptor_t,
                ffi::cudnnCreateTensorDescriptor,
                ffi::cudnnDestroyTensorDescriptor,
            )?;
            ffi::cudnnSetTensor4dDescriptor(descriptor.raw, format(shape), T::CUDNN, n, c, h, w)?;
            Ok(Self(descriptor))
        }
    }

    /// The `cudnnTensorDescriptor_t`, valid until `self` is dropped.
    pub fn raw(&self) -> *mut c_void {
        self.0.raw.0
    }
}

fn filter_descriptor<T: Float>(
    shape: TensorShape,
) -> Result<Descriptor<ffi::cudnnFilterDescriptor_t>> {
    let [k, c, h, w] = ints(shape.dims());
    // SAFETY: the functions are those of a filter's descriptor, and cuDNN checks the numbers.
    unsafe {
        let descriptor = Descriptor::new(
            ffi::cudnnFilterDescriptor_t,
            ffi::cudnnCreateFilterDescriptor,
            ffi::cudnnDestroyFilterDescriptor,
        )?;
        ffi::cudnnSetFilter4dDescriptor(descriptor.raw, T::CUDNN, format(shape), k, c, h, w)?;
        Ok(descriptor)
    }
}

fn convolution_descriptor<T: Float>(
    sliding: Sliding,
) -> Result<Descriptor<ffi::cudnnConvolutionDescriptor_t>> {
    let [[pad_h, pad_w], [stride_h, stride_w], [dilation_h, dilation_w]] =
        [sliding.padding, sliding.stride, sliding.dilation].map(ints);
    let compute = if is_double::<T>() { ffi::CUDNN_DATA_DOUBLE } else { ffi::CUDNN_DATA_FLOAT };
    // Tensor cores would round `f32` to TF32.
    let math = if is_half::<T>() { ffi::CUDNN_TENSOR_OP_MATH } else { ffi::CUDNN_FMA_MATH };
    // SAFETY: the functions are those of a convolution's descriptor, and cuDNN checks the numbers.
    unsafe {
        let descriptor = Descriptor::new(
            ffi::cudnnConvolutionDescriptor_t,
            ffi::cudnnCreateConvolutionDescriptor,
            ffi::cudnnDestroyConvolutionDescriptor,
        )?;
        ffi::cudnnSetConvolution2dDescriptor(
            descriptor.raw,
            pad_h,
            pad_w,
            stride_h,
            stride_w,
            dilation_h,
            dilation_w,
            ffi::CUDNN_CROSS_CORRELATION,
            compute,
        )?;
        ffi::cudnnSetConvolutionMathType(descriptor.raw, math)?;
        Ok(descriptor)
    }
}

/// # Safety
/// The handle is the lane's, and the lane's values are the image, the filters and the result, which
/// have these shapes.
pub(super) unsafe fn convolve<T: Float>(
    handle: cudnnHandle_t,
    shapes @ [x, filters, y]: [TensorShape; 3],
    sliding: Sliding,
    lane: &RawLane<'_>,
) -> Result<()> {
    if y.is_empty() {
        return Ok(());
    }
    let (x, y) = (TensorDescriptor::new::<T>(x)?.0, TensorDescriptor::new::<T>(y)?.0);
    let (filters, convolution) =
        (filter_descriptor::<T>(filters)?, convolution_descriptor::<T>(sliding)?);
    let (workspace, workspace_bytes) = lane.workspace.expect("a convolution has a workspace");

    let (mut choices, mut count) = ([ffi::cudnnConvolutionFwdAlgoPerf_t::default(); 16], 0);
    // SAFETY: the descriptors are live, and cuDNN writes only `count` and within `choices`.
    unsafe {
        ffi::cudnnGetConvolutionForwardAlgorithm_v7(
            handle,
            x.raw,
            filters.raw,
            convolution.raw,
            y.raw,
            choices.len() as c_int,
            &raw mut count,
            choices.as_mut_ptr(),
        )
    }?;
    let fits = |&algorithm: &ffi::cudnnConvolutionFwdAlgo_t| {
        let mut bytes = 0;
        // SAFETY: the descriptors are live, and the query writes only `bytes`.
        let asked = unsafe {
            ffi::cudnnGetConvolutionForwardWorkspaceSize(
                handle,
                x.raw,
                filters.raw,
                convolution.raw,
                y.raw,
                algorithm,
                &raw mut bytes,
            )
        };
        DIRECT.contains(&algorithm) && asked.is_ok() && bytes as u64 <= workspace_bytes
    };
    let advised =
        choices.iter().take(count as usize).filter(|it| it.status == ffi::CUDNN_STATUS_SUCCESS);
    let algorithm = advised.map(|it| it.algo).chain(DIRECT).find(fits).unwrap_or(DIRECT[0]);

    let [one, zero] = [1.0, 0.0].map(Factor::new::<T>);
    let [image, weights, result] =
        [0, 1, 2].map(|at| device_pointer::<c_void>(address(lane.values, at)));
    // SAFETY: each tensor goes with the descriptor of its shape, the workspace with its size, and
    // the factors have the compute type.
    unsafe {
        ffi::cudnnConvolutionForward(
            handle,
            one.as_ptr(),
            x.raw,
            image,
            filters.raw,
            weights,
            convolution.raw,
            algorithm,
            device_pointer(workspace),
            workspace_bytes as usize,
            zero.as_ptr(),
            y.raw,
            result,
        )
    }?;
    // SAFETY: the caller vouches for the lane's values, and the result is not empty.
    unsafe { again_if_not_finite::<T>(shapes, sliding, lane) }
}
