//! Other crates' types, each behind a feature that names its version.

#[cfg(feature = "cudarc_0_19")]
pub mod cudarc_0_19;
#[cfg(feature = "ndarray_0_17")]
pub mod ndarray_0_17;
