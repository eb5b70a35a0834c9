//! From `cusolverDn.h`.

use super::*;

handles!(cusolverDnHandle_t, cusolverDnParams_t);

enums! {
    cusolverStatus_t {
        CUSOLVER_STATUS_SUCCESS = 0,
        CUSOLVER_STATUS_ALLOC_FAILED = 2,
        CUSOLVER_STATUS_INVALID_VALUE = 3,
        CUSOLVER_STATUS_NOT_SUPPORTED = 9,
    }
}

functions! {
    CUSOLVER:
    fn cusolverDnCreate(handle: *mut cusolverDnHandle_t) -> cusolverStatus_t;
    fn cusolverDnDestroy(handle: cusolverDnHandle_t) -> cusolverStatus_t;
    fn cusolverDnSetStream(handle: cusolverDnHandle_t, streamId: cudaStream_t) -> cusolverStatus_t;
    fn cusolverDnXpotrf_bufferSize(
        handle: cusolverDnHandle_t, params: cusolverDnParams_t, uplo: cublasFillMode_t, n: i64,
        dataTypeA: cudaDataType, A: *const c_void, lda: i64, computeType: cudaDataType,
        workspaceInBytesOnDevice: *mut usize, workspaceInBytesOnHost: *mut usize,
    ) -> cusolverStatus_t;
    fn cusolverDnXpotrf(
        handle: cusolverDnHandle_t, params: cusolverDnParams_t, uplo: cublasFillMode_t, n: i64,
        dataTypeA: cudaDataType, A: *mut c_void, lda: i64, computeType: cudaDataType,
        bufferOnDevice: *mut c_void, workspaceInBytesOnDevice: usize, bufferOnHost: *mut c_void,
        workspaceInBytesOnHost: usize, info: *mut c_int,
    ) -> cusolverStatus_t;
    fn cusolverDnXgetrf_bufferSize(
        handle: cusolverDnHandle_t, params: cusolverDnParams_t, m: i64, n: i64,
        dataTypeA: cudaDataType, A: *const c_void, lda: i64, computeType: cudaDataType,
        workspaceInBytesOnDevice: *mut usize, workspaceInBytesOnHost: *mut usize,
    ) -> cusolverStatus_t;
    fn cusolverDnXgetrf(
        handle: cusolverDnHandle_t, params: cusolverDnParams_t, m: i64, n: i64,
        dataTypeA: cudaDataType, A: *mut c_void, lda: i64, ipiv: *mut i64,
        computeType: cudaDataType, bufferOnDevice: *mut c_void, workspaceInBytesOnDevice: usize,
        bufferOnHost: *mut c_void, workspaceInBytesOnHost: usize, info: *mut c_int,
    ) -> cusolverStatus_t;
    fn cusolverDnXgetrs(
        handle: cusolverDnHandle_t, params: cusolverDnParams_t, trans: cublasOperation_t, n: i64,
        nrhs: i64, dataTypeA: cudaDataType, A: *const c_void, lda: i64, ipiv: *const i64,
        dataTypeB: cudaDataType, B: *mut c_void, ldb: i64, info: *mut c_int,
    ) -> cusolverStatus_t;
}
