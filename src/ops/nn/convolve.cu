// Does a convolution again if an operand has a NaN or an infinity. Compiled after `number.cu`.
//
// Some of cuDNN's kernels skip the padding, where 0 times an infinite weight is NaN, and some give 0
// for -infinity.

#define THREADS 256

// Indexed as [n, c, h, w]. A tensor has fewer than 2^31 elements, and a padded side fewer than 2^32.
struct Shape {
    u32 dims[4], strides[4];
    __device__ u32 len() const { return dims[0] * dims[1] * dims[2] * dims[3]; }
    __device__ u32 at(u32 n, u32 c, u32 h, u32 w) const {
        return n * strides[0] + c * strides[1] + h * strides[2] + w * strides[3];
    }
};

struct Convolution {
    Shape x, filters, y;
    u32 padding[2], stride[2], dilation[2];
};

// Both kernels have the same grid, and `found` has an element for each block.
#define PARAMETERS const T *x, const T *filters, T *y, bool *found, Convolution how
#define EACH(index, len) for (u32 index = blockIdx.x * THREADS + threadIdx.x; index < (len); index += gridDim.x * THREADS)

template <class T> __global__ void find_not_finite(PARAMETERS) {
    bool is_finite = true;
#pragma unroll 8
    EACH(index, how.x.len()) is_finite &= isfinite(Traits<T>::load(x[index]));
    EACH(index, how.filters.len()) is_finite &= isfinite(Traits<T>::load(filters[index]));
    bool any = __syncthreads_or(!is_finite);
    if (threadIdx.x == 0) found[blockIdx.x] = any;
}

template <class T> __global__ void convolve_again(PARAMETERS) {
    bool any = false;
    for (u32 block = threadIdx.x; block < gridDim.x; block += THREADS) any |= found[block];
    if (!__syncthreads_or(any)) return;
    EACH(index, how.y.len()) {
        u32 place[4];
        for (int axis = 0; axis < 4; axis++) place[axis] = index / how.y.strides[axis] % how.y.dims[axis];
        f64 sum = 0;
        for (u32 c = 0; c < how.filters.dims[1]; c++)
            for (u32 r = 0; r < how.filters.dims[2]; r++)
                for (u32 s = 0; s < how.filters.dims[3]; s++) {
                    // In the padding before the image, these wrap to beyond it.
                    u32 h = place[2] * how.stride[0] + r * how.dilation[0] - how.padding[0];
                    u32 w = place[3] * how.stride[1] + s * how.dilation[1] - how.padding[1];
                    bool is_inside = h < how.x.dims[2] && w < how.x.dims[3];
                    f64 value = is_inside ? Traits<T>::load(x[how.x.at(place[0], c, h, w)]) : 0;
                    sum += value * Traits<T>::load(filters[how.filters.at(place[1], c, r, s)]);
                }
        y[index] = Traits<T>::store(sum);
    }
}
