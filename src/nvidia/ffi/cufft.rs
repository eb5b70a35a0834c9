//! From `cufft.h` and `cufftXt.h`.

use super::*;

enums! {
    cufftResult {
        CUFFT_SUCCESS = 0,
        CUFFT_ALLOC_FAILED = 2,
        CUFFT_INVALID_VALUE = 4,
        CUFFT_INVALID_SIZE = 8,
        CUFFT_NOT_SUPPORTED = 16,
    }
    cufftType {
        CUFFT_R2C = 0x2a,
        CUFFT_C2R = 0x2c,
        CUFFT_C2C = 0x29,
        CUFFT_D2Z = 0x6a,
        CUFFT_Z2D = 0x6c,
        CUFFT_Z2Z = 0x69,
    }
}

functions! {
    CUFFT:
    fn cufftCreate(handle: *mut c_int) -> cufftResult;
    fn cufftDestroy(plan: c_int) -> cufftResult;
    fn cufftSetAutoAllocation(plan: c_int, autoAllocate: c_int) -> cufftResult;
    fn cufftMakePlanMany64(
        plan: c_int, rank: c_int, n: *mut c_longlong, inembed: *mut c_longlong, istride: c_longlong,
        idist: c_longlong, onembed: *mut c_longlong, ostride: c_longlong, odist: c_longlong,
        type_: cufftType, batch: c_longlong, workSize: *mut usize,
    ) -> cufftResult;
    fn cufftSetStream(plan: c_int, stream: cudaStream_t) -> cufftResult;
    fn cufftSetWorkArea(plan: c_int, workArea: *mut c_void) -> cufftResult;
    fn cufftXtExec(plan: c_int, input: *mut c_void, output: *mut c_void, direction: c_int) -> cufftResult;
}
