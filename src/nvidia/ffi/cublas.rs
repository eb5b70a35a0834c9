//! From `cublas_api.h`, with the types of CUDA's that all the libraries take.

use super::*;

handles!(cudaStream_t, cublasHandle_t);

enums! {
    cudaDataType { CUDA_R_32F = 0, CUDA_R_64F = 1, CUDA_R_16F = 2, CUDA_R_16BF = 14 }
    cublasStatus_t {
        CUBLAS_STATUS_SUCCESS = 0,
        CUBLAS_STATUS_ALLOC_FAILED = 3,
        CUBLAS_STATUS_INVALID_VALUE = 7,
        CUBLAS_STATUS_NOT_SUPPORTED = 15,
    }
    cublasOperation_t { CUBLAS_OP_N = 0, CUBLAS_OP_T = 1 }
    cublasFillMode_t { CUBLAS_FILL_MODE_LOWER = 0, CUBLAS_FILL_MODE_UPPER = 1 }
    cublasSideMode_t { CUBLAS_SIDE_LEFT = 0, CUBLAS_SIDE_RIGHT = 1 }
    cublasDiagType_t { CUBLAS_DIAG_NON_UNIT = 0, CUBLAS_DIAG_UNIT = 1 }
    cublasComputeType_t {
        CUBLAS_COMPUTE_32F = 68,
        CUBLAS_COMPUTE_64F = 70,
        CUBLAS_COMPUTE_32F_FAST_TF32 = 77,
    }
    cublasGemmAlgo_t { CUBLAS_GEMM_DFALT = -1 }
    cublasPointerMode_t { CUBLAS_POINTER_MODE_HOST = 0 }
    cublasMath_t { CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16 }
}

functions! {
    CUBLAS:
    fn cublasCreate_v2(handle: *mut cublasHandle_t) -> cublasStatus_t;
    fn cublasDestroy_v2(handle: cublasHandle_t) -> cublasStatus_t;
    fn cublasSetStream_v2(handle: cublasHandle_t, streamId: cudaStream_t) -> cublasStatus_t;
    fn cublasSetPointerMode_v2(handle: cublasHandle_t, mode: cublasPointerMode_t) -> cublasStatus_t;
    fn cublasSetMathMode(handle: cublasHandle_t, mode: cublasMath_t) -> cublasStatus_t;
    fn cublasSetWorkspace_v2(
        handle: cublasHandle_t, workspace: *mut c_void, workspaceSizeInBytes: usize,
    ) -> cublasStatus_t;
    fn cublasGemmEx(
        handle: cublasHandle_t, transa: cublasOperation_t, transb: cublasOperation_t, m: c_int,
        n: c_int, k: c_int, alpha: *const c_void, A: *const c_void, Atype: cudaDataType, lda: c_int,
        B: *const c_void, Btype: cudaDataType, ldb: c_int, beta: *const c_void, C: *mut c_void,
        Ctype: cudaDataType, ldc: c_int, computeType: cublasComputeType_t, algo: cublasGemmAlgo_t,
    ) -> cublasStatus_t;
    fn cublasGemmStridedBatchedEx(
        handle: cublasHandle_t, transa: cublasOperation_t, transb: cublasOperation_t, m: c_int,
        n: c_int, k: c_int, alpha: *const c_void, A: *const c_void, Atype: cudaDataType, lda: c_int,
        strideA: c_longlong, B: *const c_void, Btype: cudaDataType, ldb: c_int, strideB: c_longlong,
        beta: *const c_void, C: *mut c_void, Ctype: cudaDataType, ldc: c_int, strideC: c_longlong,
        batchCount: c_int, computeType: cublasComputeType_t, algo: cublasGemmAlgo_t,
    ) -> cublasStatus_t;
    fn cublasSsyrk_v2(
        handle: cublasHandle_t, uplo: cublasFillMode_t, trans: cublasOperation_t, n: c_int,
        k: c_int, alpha: *const f32, A: *const f32, lda: c_int, beta: *const f32, C: *mut f32,
        ldc: c_int,
    ) -> cublasStatus_t;
    fn cublasDsyrk_v2(
        handle: cublasHandle_t, uplo: cublasFillMode_t, trans: cublasOperation_t, n: c_int,
        k: c_int, alpha: *const f64, A: *const f64, lda: c_int, beta: *const f64, C: *mut f64,
        ldc: c_int,
    ) -> cublasStatus_t;
    fn cublasStrsm_v2(
        handle: cublasHandle_t, side: cublasSideMode_t, uplo: cublasFillMode_t,
        trans: cublasOperation_t, diag: cublasDiagType_t, m: c_int, n: c_int, alpha: *const f32,
        A: *const f32, lda: c_int, B: *mut f32, ldb: c_int,
    ) -> cublasStatus_t;
    fn cublasDtrsm_v2(
        handle: cublasHandle_t, side: cublasSideMode_t, uplo: cublasFillMode_t,
        trans: cublasOperation_t, diag: cublasDiagType_t, m: c_int, n: c_int, alpha: *const f64,
        A: *const f64, lda: c_int, B: *mut f64, ldb: c_int,
    ) -> cublasStatus_t;
}
