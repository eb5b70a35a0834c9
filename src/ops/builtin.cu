// The built-in ops. `element.rs` and `twins.rs` do the same arithmetic on the CPU.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;
// NVRTC has no cuda_fp16.h without a toolkit.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

// How a type is computed with: `load` gives its working type and `store` takes any working type,
// as Rust's `as` does. `Wide` is what its reductions accumulate in.
template <class T> struct Traits;

template <class T, class W, W LOW, W HIGH> struct Integer {
    typedef W Wide;
    static __device__ W lowest() { return LOW; }
    static __device__ W highest() { return HIGH; }
    static __device__ W load(T x) { return x; }
    static __device__ T store(i64 x) { return (T)x; }
    static __device__ T store(u64 x) { return (T)x; }
    static __device__ T store(f32 x) { return store((f64)x); }
    static __device__ T store(f64 x) {
        return x != x ? 0 : x <= (f64)LOW ? (T)LOW : x >= (f64)HIGH ? (T)HIGH : (T)x;
    }
};

template <> struct Traits<u8> : Integer<u8, u64, 0, 0xff> {};
template <> struct Traits<u16> : Integer<u16, u64, 0, 0xffff> {};
template <> struct Traits<u32> : Integer<u32, u64, 0, 0xffffffff> {};
template <> struct Traits<u64> : Integer<u64, u64, 0, ~0ull> {};
template <> struct Traits<i8> : Integer<i8, i64, -0x80, 0x7f> {};
template <> struct Traits<i16> : Integer<i16, i64, -0x8000, 0x7fff> {};
template <> struct Traits<i32> : Integer<i32, i64, -0x80000000ll, 0x7fffffff> {};
template <> struct Traits<i64> : Integer<i64, i64, -0x7fffffffffffffffll - 1, 0x7fffffffffffffffll> {};

struct Float {
    typedef f64 Wide;
    static __device__ f64 highest() { return __longlong_as_double(0x7ff0000000000000ll); }
    static __device__ f64 lowest() { return -highest(); }
};

template <class T> struct Native : Float {
    static __device__ T load(T x) { return x; }
    template <class From> static __device__ T store(From x) { return (T)x; }
};

template <> struct Traits<f32> : Native<f32> {};
template <> struct Traits<f64> : Native<f64> {};

template <> struct Traits<f16> : Float {
    static __device__ f32 load(f16 x) {
        f32 out;
        asm("cvt.f32.f16 %0, %1;" : "=f"(out) : "h"(x.bits));
        return out;
    }
    template <class From> static __device__ f16 store(From x) {
        f16 out;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"((f32)x));
        return out;
    }
};

template <> struct Traits<bf16> : Float {
    static __device__ f32 load(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
    template <class From> static __device__ bf16 store(From from) {
        f32 x = (f32)from;
        u32 bits = __float_as_uint(x);
        u32 to_nearest_even = bits + 0x7fff + (bits >> 16 & 1);
        return bf16{(u16)(x != x ? bits >> 16 | 0x40 : to_nearest_even >> 16)};
    }
};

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
    SET(apply<Add>(apply<Mul>(k, GET(x)), GET(y)));
}

// Folds value(i) over this block's share of 0..n, in the order that THREADS threads would, however
// many the block has. Thread 0 gets the result.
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

// A lone block writes the result. Each of several writes a partial one, for `combine`.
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
