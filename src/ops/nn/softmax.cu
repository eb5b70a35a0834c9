// Softmax, compiled after `number.cu`. Where every channel is -infinity, some of cuDNN's kernels give
// NaN and others 0.

#define THREADS 256

// Folds the values of each `lanes` neighbouring threads, and gives each of them the result.
template <class W, class F> __device__ W across_lanes(W value, u32 lanes, F combine) {
    __shared__ W values[THREADS];
    values[threadIdx.x] = value;
    __syncthreads();
    for (u32 step = lanes / 2; step > 0; step /= 2) {
        if (threadIdx.x % lanes < step) values[threadIdx.x] = combine(values[threadIdx.x], values[threadIdx.x + step]);
        __syncthreads();
    }
    value = values[threadIdx.x / lanes * lanes];
    __syncthreads();
    return value;
}

// Every layout is [outer][channel][inner]. A place is one `outer` and one `inner`, and has `lanes`
// threads, a power of 2 up to THREADS.
template <class T> __global__ void softmax(const T* x, T* y, u32 places, u32 channels, u32 inner, u32 lanes) {
    typedef decltype(Traits<T>::load(T())) W;
    u32 place = blockIdx.x * (THREADS / lanes) + threadIdx.x / lanes, lane = threadIdx.x % lanes;
    // Threads past the last place still come to every barrier.
    u32 end = place < places ? channels : 0;
    u32 first = place / inner * channels * inner + place % inner;
    auto get = [=](u32 channel) { return Traits<T>::load(x[first + channel * inner]); };

    W greatest = Traits<T>::lowest();
    for (u32 channel = lane; channel < end; channel += lanes) greatest = fmax(greatest, get(channel));
    greatest = across_lanes(greatest, lanes, [](W a, W b) { return fmax(a, b); });
    f64 sum = 0;
    for (u32 channel = lane; channel < end; channel += lanes) sum += exp(get(channel) - greatest);
    W total = across_lanes(sum, lanes, [](f64 a, f64 b) { return a + b; });
    for (u32 channel = lane; channel < end; channel += lanes)
        y[first + channel * inner] = Traits<T>::store(exp(get(channel) - greatest) / total);
}
