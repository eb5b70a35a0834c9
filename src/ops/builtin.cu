// The built-in ops, compiled after `number.cu`. `twins.rs` does the same on the CPU.

// Signed overflow is undefined in C++, so signed integers wrap through u64.
struct Add {
    template <class W> static __device__ W of(W a, W b) { return a + b; }
    static __device__ i64 of(i64 a, i64 b) { return (u64)a + (u64)b; }
    template <class T> static __device__ typename Traits<T>::Wide identity() { return 0; }
};
struct Sub {
    template <class W> static __device__ W of(W a, W b) { return a - b; }
    static __device__ i64 of(i64 a, i64 b) { return (u64)a - (u64)b; }
};
struct Mul {
    template <class W> static __device__ W of(W a, W b) { return a * b; }
    static __device__ i64 of(i64 a, i64 b) { return (u64)a * (u64)b; }
    // These are never fused with an addition, so the device rounds as the CPU does.
    static __device__ f32 of(f32 a, f32 b) { return __fmul_rn(a, b); }
    static __device__ f64 of(f64 a, f64 b) { return __dmul_rn(a, b); }
};
struct Div {
    template <class W> static __device__ W of(W a, W b) { return a / b; }
    static __device__ u64 of(u64 a, u64 b) { return b == 0 ? 0 : a / b; }
    static __device__ i64 of(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? Sub::of(0ll, a) : a / b; }
};
struct Min {
    template <class W> static __device__ W of(W a, W b) { return b < a || b != b ? b : a; }
    template <class T> static __device__ typename Traits<T>::Wide identity() { return Traits<T>::highest(); }
};
struct Max {
    template <class W> static __device__ W of(W a, W b) { return b > a || b != b ? b : a; }
    template <class T> static __device__ typename Traits<T>::Wide identity() { return Traits<T>::lowest(); }
};

template <class F, class T> __device__ T apply(T a, T b) {
    return Traits<T>::store(F::of(Traits<T>::load(a), Traits<T>::load(b)));
}

// a * x + y. For f16 and bf16 the product is not rounded.
template <class T> __device__ T mul_add(T a, T x, T y) { return apply<Add>(apply<Mul>(a, x), y); }
template <class T> __device__ T fused_mul_add(T a, T x, T y) {
    f32 wide_a = Traits<T>::load(a), wide_x = Traits<T>::load(x), wide_y = Traits<T>::load(y);
    return Traits<T>::store(odd_of(__fmaf_rd(wide_a, wide_x, wide_y), __fmaf_ru(wide_a, wide_x, wide_y)));
}
__device__ inline f16 mul_add(f16 a, f16 x, f16 y) { return fused_mul_add(a, x, y); }
__device__ inline bf16 mul_add(bf16 a, bf16 x, bf16 y) { return fused_mul_add(a, x, y); }

// Element i of a view. `columns` is 0 when every view of the op is contiguous.
template <class T> __device__ T& at(T* view, u64 pitch, u64 columns, u64 i) {
    return view[columns == 0 ? i : i / columns * pitch + i % columns];
}

// Sets out[i] = value(i). A thread loads all of its elements before it stores any, which keeps
// several loads in flight although `out` may be one of the inputs.
#define PER_THREAD 4
template <class T, class Value>
__device__ void each(u64 n, u64 columns, T* out, u64 pitch, Value value) {
    const u64 per_block = (u64)blockDim.x * PER_THREAD;
#pragma unroll 1
    for (u64 first = blockIdx.x * per_block + threadIdx.x; first < n; first += gridDim.x * per_block) {
        T values[PER_THREAD];
#pragma unroll
        for (int k = 0; k < PER_THREAD; k++)
            if (first + k * blockDim.x < n) values[k] = value(first + k * blockDim.x);
#pragma unroll
        for (int k = 0; k < PER_THREAD; k++)
            if (first + k * blockDim.x < n) at(out, pitch, columns, first + k * blockDim.x) = values[k];
    }
}

#define OUT(T) u64 n, u64 columns, T *out, u64 out_pitch
#define IN(T, name) const T *name, u64 name##_pitch
#define GET(name) at(name, name##_pitch, columns, i)
#define SET(value) each(n, columns, out, out_pitch, [=](u64 i) { return value; })

template <class T> __global__ void fill(OUT(T), T value) { SET(value); }

template <class From, class To> __global__ void cast(OUT(To), IN(From, a)) {
    SET(Traits<To>::store(Traits<From>::load(GET(a))));
}

template <class T, class F> __global__ void binary(OUT(T), IN(T, a), IN(T, b)) {
    SET(apply<F>(GET(a), GET(b)));
}

template <class T, class F> __global__ void with_scalar(OUT(T), IN(T, a), T k) {
    SET(apply<F>(GET(a), k));
}

template <class T> __global__ void axpy(OUT(T), IN(T, x), IN(T, y), T k) {
    SET(mul_add(k, GET(x), GET(y)));
}

// Folds value(i) over this block's share of 0..n, in the order that THREADS threads would, however
// many the block has. `deliver` in `twins.rs` keeps the same order.
// Thread 0 gets the result.
#define THREADS 256
template <class T, class F, class Value> __device__ typename Traits<T>::Wide fold(u64 n, Value value) {
    typedef typename Traits<T>::Wide Wide;
    __shared__ Wide warps[THREADS / 32];
    for (u32 thread = threadIdx.x; thread < THREADS; thread += blockDim.x) {
        Wide part = F::template identity<T>();
#pragma unroll 4
        for (u64 i = (u64)blockIdx.x * THREADS + thread; i < n; i += (u64)gridDim.x * THREADS)
            part = F::of(part, (Wide)value(i));
        for (int step = 16; step > 0; step /= 2) part = F::of(part, __shfl_down_sync(~0u, part, step));
        if (thread % 32 == 0) warps[thread / 32] = part;
    }
    __syncthreads();
    Wide total = warps[0];
    if (threadIdx.x == 0)
        for (int warp = 1; warp < THREADS / 32; warp++) total = F::of(total, warps[warp]);
    return total;
}

// A grid of one block writes the result. Otherwise each block writes a partial result, for `combine`.
template <class T> __device__ void deliver(void* out, typename Traits<T>::Wide total) {
    if (threadIdx.x != 0) return;
    if (gridDim.x == 1) *(T*)out = Traits<T>::store(total);
    else ((typename Traits<T>::Wide*)out)[blockIdx.x] = total;
}

template <class T, class F> __global__ void reduce(void* out, u64 n, u64 columns, IN(T, a)) {
    deliver<T>(out, fold<T, F>(n, [=](u64 i) { return Traits<T>::load(GET(a)); }));
}

template <class T> __global__ void dot(void* out, u64 n, u64 columns, IN(T, a), IN(T, b)) {
    typedef typename Traits<T>::Wide Wide;
    auto product = [=](u64 i) { return Mul::of((Wide)Traits<T>::load(GET(a)), (Wide)Traits<T>::load(GET(b))); };
    deliver<T>(out, fold<T, Add>(n, product));
}

template <class T, class F> __global__ void combine(T* out, u64 n, const typename Traits<T>::Wide* partial) {
    deliver<T>(out, fold<T, F>(n, [=](u64 i) { return partial[i]; }));
}
