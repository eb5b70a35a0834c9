//! The C declarations of NVIDIA's libraries, under the names of their headers.
//!
//! cudarc has them too, but takes long to compile them and panics if a library is missing. `.ci/ffi`
//! compiles the same files with macros of its own, which compare each declaration with cudarc's. So
//! those files hold nothing but calls of the four macros below.

#![allow(
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    reason = "the names are C's"
)]

use std::ffi::{c_char, c_int, c_longlong, c_uint, c_void};
use std::sync::OnceLock;

use super::files;
use crate::base::error::Result;

/// What a C function returns. `status.rs` turns each library's codes into errors.
pub trait Returned {
    type Checked;
    fn check(self, call: &'static str) -> Result<Self::Checked>;
}

/// Pointers to objects that only their library looks into.
macro_rules! handles {
    ($($name:ident),* $(,)?) => {$(
        #[derive(Clone, Copy, Debug)]
        #[repr(transparent)]
        pub struct $name(pub *mut c_void);
    )*};
}

/// C enums, with the values that this crate uses. A library may return any other.
macro_rules! enums {
    ($($name:ident { $($constant:ident = $value:literal),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub c_int);
        $(pub const $constant: $name = $name($value);)*
    )*};
}

macro_rules! structs {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

/// Functions of a library of [`files`]. Each is looked up at its first call, which may load
/// the library, and gives its status as a `Result`.
macro_rules! functions {
    ($library:ident: $(fn $name:ident($($parameter:ident: $type:ty),* $(,)?) -> $returned:ty;)*) => {$(
        /// # Safety
        /// The arguments are valid as the library's manual describes them.
        #[allow(clippy::too_many_arguments, reason = "the signature is C's")]
        pub unsafe fn $name($($parameter: $type),*) -> Result<<$returned as Returned>::Checked> {
            static FOUND: OnceLock<Result<unsafe extern "C" fn($($type),*) -> $returned>> = OnceLock::new();
            // SAFETY: the type is the declared one, which `.ci/ffi` checks.
            let found = FOUND.get_or_init(|| unsafe { files::$library.function(stringify!($name)) });
            let function = found.clone()?;
            // SAFETY: the caller vouches for the arguments.
            unsafe { function($($parameter),*) }.check(stringify!($name))
        }
    )*};
}

mod cublas;
mod cudnn;
mod cufft;
mod cusolver;
mod nccl;

pub(crate) use cublas::*;
pub(crate) use cudnn::*;
pub(crate) use cufft::*;
pub(crate) use cusolver::*;
pub(crate) use nccl::*;

/// A device address as a library takes it.
pub(crate) fn device_pointer<T>(address: u64) -> *mut T {
    std::ptr::with_exposed_provenance_mut(address as usize)
}
