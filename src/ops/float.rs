//! The element types that NVIDIA's libraries compute in.

use half::{bf16, f16};

use crate::element::{Arithmetic, Number, Wide};

/// `f16`, `bf16`, `f32` or `f64`. Sealed.
pub trait Float: Number + sealed::Float {}

/// `f32` or `f64`. Sealed.
pub trait Real: Float {}

pub(crate) mod sealed {
    pub trait Float {
        /// Its `cudaDataType_t` and its `cudnnDataType_t`.
        const CUDA: i32;
        const CUDNN: i32;
    }
}

macro_rules! floats {
    ($($type:ident $cuda:literal $cudnn:literal),*) => {$(
        impl Float for $type {}
        impl sealed::Float for $type {
            const CUDA: i32 = $cuda;
            const CUDNN: i32 = $cudnn;
        }
    )*};
}
floats!(f32 0 0, f64 1 1, f16 2 2, bf16 14 9);
impl Real for f32 {}
impl Real for f64 {}

pub(super) const fn is_double<T>() -> bool {
    size_of::<T>() == 8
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

/// A factor as the libraries take it, by address: an `f64` for `f64` data, and otherwise an `f32`.
pub(super) fn factor<T>(value: f64) -> u64 {
    if is_double::<T>() { value.to_bits() } else { (value as f32).to_bits().into() }
}
