// Sets every row of a batch of matrices to `bias`, before a product is added to them. It is compiled
// after `number.cu`. A matrix has `lines` lines of `line` elements, which are its rows or its columns.
template <class T>
__global__ void spread_bias(T* c, const T* bias, u64 count, u64 lines, u64 line, u64 pitch, u64 stride,
                            u64 lines_are_rows) {
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += (u64)gridDim.x * blockDim.x) {
        const u64 within = i % line, nth = i / line % lines, matrix = i / line / lines;
        c[matrix * stride + nth * pitch + within] = bias[lines_are_rows ? within : nth];
    }
}
