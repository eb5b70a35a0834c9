//! The element types that NVIDIA's libraries compute in.

use std::ffi::c_void;

use half::{bf16, f16};

use crate::base::element::{Arithmetic, Number, Wide};
use crate::nvidia::ffi;

/// `f16`, `bf16`, `f32` or `f64`. Sealed.
pub trait Float: Number + sealed::Float {}

/// `f32` or `f64`. Sealed.
pub trait Real: Float {}

/// What a product of matrices of `T` can be stored as: `T` itself, or `f32` for `f16` and `bf16`. Sealed.
pub trait Holds<T: Float>: Float + sealed::Holds<T> {}

impl<T: Float, C: Float + sealed::Holds<T>> Holds<T> for C {}
impl<T: Float> sealed::Holds<T> for T {}
impl sealed::Holds<f16> for f32 {}
impl sealed::Holds<bf16> for f32 {}

pub(crate) mod sealed {
    use super::ffi;

    pub trait Holds<T> {}

    pub trait Float {
        const CUDA: ffi::cudaDataType;
        const CUDNN: ffi::cudnnDataType_t;
        fn single(self) -> f32;
    }
}

macro_rules! floats {
    ($($type:ident $cuda:ident $cudnn:ident $single:expr,)*) => {$(
        impl Float for $type {}
        impl sealed::Float for $type {
            const CUDA: ffi::cudaDataType = ffi::$cuda;
            const CUDNN: ffi::cudnnDataType_t = ffi::$cudnn;

            #[inline]
            fn single(self) -> f32 {
                $single(self)
            }
        }
    )*};
}

floats! {
    f16 CUDA_R_16F CUDNN_DATA_HALF f16::to_f32,
    bf16 CUDA_R_16BF CUDNN_DATA_BFLOAT16 bf16::to_f32,
    f32 CUDA_R_32F CUDNN_DATA_FLOAT f32::from,
    f64 CUDA_R_64F CUDNN_DATA_DOUBLE |it| it as f32,
}

impl Real for f32 {}
impl Real for f64 {}

pub(super) const fn is_double<T>() -> bool {
    size_of::<T>() == 8
}

pub(super) const fn is_half<T>() -> bool {
    size_of::<T>() == 2
}

pub(super) fn to_f64<T: Float>(value: T) -> f64 {
    f64::narrow(value.widen())
}

pub(super) fn from_f64<T: Float>(value: f64) -> T {
    T::narrow(Wide::Float(value))
}

/// Whether a factor is 0 once it has the precision that products of `T` are summed in.
pub(super) fn is_zero_factor<T>(value: f64) -> bool {
    if is_double::<T>() { value == 0.0 } else { value as f32 == 0.0 }
}

/// An `alpha` or a `beta`, in the precision that the libraries take it in.
pub(super) enum Factor {
    Single(f32),
    Double(f64),
}

impl Factor {
    /// The factor for a call on elements of type `T`.
    pub fn new<T>(value: f64) -> Self {
        if is_double::<T>() { Self::Double(value) } else { Self::Single(value as f32) }
    }

    pub fn as_ptr(&self) -> *const c_void {
        match self {
            Self::Single(value) => std::ptr::from_ref(value).cast(),
            Self::Double(value) => std::ptr::from_ref(value).cast(),
        }
    }
}
