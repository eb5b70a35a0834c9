// Pooling, compiled after `number.cu`. `pool` in `on_cpu.rs` does the same arithmetic in the same order.
//
// cuDNN's maximum is wrong for a wide window past 2^23 results, and for a window of -infinity.

// A tensor has fewer than 2^31 elements, and a padded side fewer than 2^32, so u32 holds any index.
struct Axis { u32 input, output, window, padding, stride; };

// Both layouts are [outer][row][column][inner]: the channels are `inner` in NHWC, and part of
// `outer` in NCHW.
struct Geometry { Axis rows, columns; u32 inner, results; };

// The part of a window that is not padding, along one axis.
struct Span {
    u32 first, end;
    __device__ Span(Axis axis, u32 result) {
        u32 start = result * axis.stride;
        first = max(start, axis.padding) - axis.padding;
        end = min(start + axis.window - axis.padding, axis.input);
    }
};

template <class T> struct Max {
    decltype(Traits<T>::load(T())) value = Traits<T>::lowest();
    template <class W> __device__ void add(W x) { value = x > value || x != x ? x : value; }
    __device__ T result(u32) { return Traits<T>::store(value); }
};

template <class T> struct Mean {
    f64 sum = -0.0;
    __device__ void add(f64 x) { sum += x; }
    __device__ T result(u32 count) { return Traits<T>::store(sum / count); }
};

template <class T, template <class> class Pooling>
__global__ void pool(const T* x, T* y, Geometry shape) {
    u32 index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= shape.results) return;
    u32 pixel = index / shape.inner, line = pixel / shape.columns.output;
    u32 outer = line / shape.rows.output;
    Span rows(shape.rows, line % shape.rows.output), columns(shape.columns, pixel % shape.columns.output);
    Pooling<T> pooling;
    for (u32 row = rows.first; row < rows.end; row++) {
        const T* from = x + (outer * shape.rows.input + row) * shape.columns.input * shape.inner + index % shape.inner;
        for (u32 column = columns.first; column < columns.end; column++)
            pooling.add(Traits<T>::load(from[column * shape.inner]));
    }
    y[index] = pooling.result((rows.end - rows.first) * (columns.end - columns.first));
}
