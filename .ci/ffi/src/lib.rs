//! Compiles only if the declarations in `src/nvidia/ffi` are those of cudarc's bindings, which
//! are generated from NVIDIA's headers. Here the name of each type stands for cudarc's.

macro_rules! handles {
    ($($name:ident),* $(,)?) => {$(
        const _: $name = std::ptr::null_mut();
    )*};
}

macro_rules! enums {
    ($($name:ident { $($constant:ident = $value:literal),* $(,)? })*) => {$(
        const _: () = assert!(size_of::<$name>() == size_of::<c_int>());
        $(const _: () = assert!($name::$constant as c_int == $value, stringify!($constant));)*
    )*};
}

macro_rules! structs {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        const _: () = {
            #[allow(non_snake_case)]
            #[repr(C)]
            struct Declared { $($field: $type),* }
            // It must have every field, each with its type.
            let _ = |ours: Declared| $name { $($field: ours.$field),* };
            $(assert!(offset_of!(Declared, $field) == offset_of!($name, $field), stringify!($field));)*
        };
    )*};
}

macro_rules! functions {
    ($library:ident: $(fn $name:ident($($parameter:ident: $type:ty),* $(,)?) -> $returned:ty;)*) => {$(
        const _: unsafe fn($($type),*) -> $returned = $name;
    )*};
}

/// cudarc has no bindings for `cufftXt.h`, so only the tests on a GPU check this one.
#[allow(non_snake_case, dead_code)]
fn cufftXtExec<Plan, Pointer, Way>(_: Plan, _: Pointer, _: Pointer, _: Way) -> cudarc::cufft::sys::cufftResult {
    unreachable!()
}

macro_rules! libraries {
    ($($name:ident in $file:literal,)*) => {$(
        #[path = "../../../src/nvidia/ffi"]
        mod $name {
            #![allow(unused_imports)]
            use std::ffi::*;
            use std::mem::offset_of;

            use cudarc::$name::sys::*;

            use crate::cufftXtExec;

            #[path = $file]
            mod declared;
        }
    )*};
}

libraries! {
    cublas in "cublas.rs",
    cudnn in "cudnn.rs",
    cufft in "cufft.rs",
    cusolver in "cusolver.rs",
    nccl in "nccl.rs",
}
