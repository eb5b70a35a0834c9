//! From the headers of cuDNN 9.

use super::*;

handles! {
    cudnnHandle_t, cudnnTensorDescriptor_t, cudnnFilterDescriptor_t, cudnnConvolutionDescriptor_t,
}

enums! {
    cudnnStatus_t {
        CUDNN_STATUS_SUCCESS = 0,
        CUDNN_STATUS_BAD_PARAM = 2000,
        CUDNN_STATUS_NOT_SUPPORTED = 3000,
        CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED = 4003,
        CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED = 4004,
    }
    cudnnDataType_t {
        CUDNN_DATA_FLOAT = 0,
        CUDNN_DATA_DOUBLE = 1,
        CUDNN_DATA_HALF = 2,
        CUDNN_DATA_BFLOAT16 = 9,
    }
    cudnnTensorFormat_t { CUDNN_TENSOR_NCHW = 0, CUDNN_TENSOR_NHWC = 1 }
    cudnnConvolutionMode_t { CUDNN_CROSS_CORRELATION = 1 }
    cudnnMathType_t { CUDNN_TENSOR_OP_MATH = 1, CUDNN_FMA_MATH = 3 }
    cudnnDeterminism_t {}
    cudnnConvolutionFwdAlgo_t {
        CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM = 0,
        CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM = 1,
        CUDNN_CONVOLUTION_FWD_ALGO_GEMM = 2,
    }
}

structs! {
    #[derive(Default)]
    cudnnConvolutionFwdAlgoPerf_t {
        algo: cudnnConvolutionFwdAlgo_t,
        status: cudnnStatus_t,
        time: f32,
        memory: usize,
        determinism: cudnnDeterminism_t,
        mathType: cudnnMathType_t,
        reserved: [c_int; 3],
    }
}

functions! {
    CUDNN:
    fn cudnnCreate(handle: *mut cudnnHandle_t) -> cudnnStatus_t;
    fn cudnnDestroy(handle: cudnnHandle_t) -> cudnnStatus_t;
    fn cudnnSetStream(handle: cudnnHandle_t, streamId: cudaStream_t) -> cudnnStatus_t;
    fn cudnnCreateTensorDescriptor(tensorDesc: *mut cudnnTensorDescriptor_t) -> cudnnStatus_t;
    fn cudnnDestroyTensorDescriptor(tensorDesc: cudnnTensorDescriptor_t) -> cudnnStatus_t;
    fn cudnnSetTensor4dDescriptor(
        tensorDesc: cudnnTensorDescriptor_t, format: cudnnTensorFormat_t, dataType: cudnnDataType_t,
        n: c_int, c: c_int, h: c_int, w: c_int,
    ) -> cudnnStatus_t;
    fn cudnnCreateFilterDescriptor(filterDesc: *mut cudnnFilterDescriptor_t) -> cudnnStatus_t;
    fn cudnnDestroyFilterDescriptor(filterDesc: cudnnFilterDescriptor_t) -> cudnnStatus_t;
    fn cudnnSetFilter4dDescriptor(
        filterDesc: cudnnFilterDescriptor_t, dataType: cudnnDataType_t, format: cudnnTensorFormat_t,
        k: c_int, c: c_int, h: c_int, w: c_int,
    ) -> cudnnStatus_t;
    fn cudnnCreateConvolutionDescriptor(
        convDesc: *mut cudnnConvolutionDescriptor_t,
    ) -> cudnnStatus_t;
    fn cudnnDestroyConvolutionDescriptor(convDesc: cudnnConvolutionDescriptor_t) -> cudnnStatus_t;
    fn cudnnSetConvolution2dDescriptor(
        convDesc: cudnnConvolutionDescriptor_t, pad_h: c_int, pad_w: c_int, u: c_int, v: c_int,
        dilation_h: c_int, dilation_w: c_int, mode: cudnnConvolutionMode_t,
        computeType: cudnnDataType_t,
    ) -> cudnnStatus_t;
    fn cudnnSetConvolutionMathType(
        convDesc: cudnnConvolutionDescriptor_t, mathType: cudnnMathType_t,
    ) -> cudnnStatus_t;
    fn cudnnGetConvolutionForwardAlgorithm_v7(
        handle: cudnnHandle_t, srcDesc: cudnnTensorDescriptor_t,
        filterDesc: cudnnFilterDescriptor_t, convDesc: cudnnConvolutionDescriptor_t,
        destDesc: cudnnTensorDescriptor_t, requestedAlgoCount: c_int, returnedAlgoCount: *mut c_int,
        perfResults: *mut cudnnConvolutionFwdAlgoPerf_t,
    ) -> cudnnStatus_t;
    fn cudnnGetConvolutionForwardWorkspaceSize(
        handle: cudnnHandle_t, xDesc: cudnnTensorDescriptor_t, wDesc: cudnnFilterDescriptor_t,
        convDesc: cudnnConvolutionDescriptor_t, yDesc: cudnnTensorDescriptor_t,
        algo: cudnnConvolutionFwdAlgo_t, sizeInBytes: *mut usize,
    ) -> cudnnStatus_t;
    fn cudnnConvolutionForward(
        handle: cudnnHandle_t, alpha: *const c_void, xDesc: cudnnTensorDescriptor_t,
        x: *const c_void, wDesc: cudnnFilterDescriptor_t, w: *const c_void,
        convDesc: cudnnConvolutionDescriptor_t, algo: cudnnConvolutionFwdAlgo_t,
        workSpace: *mut c_void, workSpaceSizeInBytes: usize, beta: *const c_void,
        yDesc: cudnnTensorDescriptor_t, y: *mut c_void,
    ) -> cudnnStatus_t;
}
