// The operations of expressions, compiled after `number.cu`. `cpu.rs` does the same on the CPU.

template <class T> constexpr bool IS_FLOAT = false;
template <> constexpr bool IS_FLOAT<f16> = true;
template <> constexpr bool IS_FLOAT<bf16> = true;
template <> constexpr bool IS_FLOAT<f32> = true;
template <> constexpr bool IS_FLOAT<f64> = true;

// Signed overflow is undefined in C++, so integers wrap as unsigned numbers of 32 or 64 bits.
template <int BYTES> struct Wrapping { typedef u32 Type; };
template <> struct Wrapping<8> { typedef u64 Type; };
template <class T> __device__ typename Wrapping<sizeof(T)>::Type bits(T x) { return x; }

// A value in a type that has arithmetic.
template <class T> __device__ T up(T x) { return x; }
__device__ inline f32 up(f16 x) { return Traits<f16>::load(x); }
__device__ inline f32 up(bf16 x) { return Traits<bf16>::load(x); }

template <class T> struct Converter { template <class From> static __device__ T of(From x) { return Traits<T>::store(x); } };
template <> struct Converter<bool> { static __device__ bool of(u64 x) { return x & 1; } };
template <class To, class From> __device__ To Cast(From x) { return Converter<To>::of(Traits<From>::load(x)); }
template <class To> __device__ To Cast(bool x) { return Converter<To>::of((u64)x); }

// These are never fused, so the device rounds as the CPU does.
__device__ inline f32 rounded_sum(f32 a, f32 b) { return __fadd_rn(a, b); }
__device__ inline f64 rounded_sum(f64 a, f64 b) { return __dadd_rn(a, b); }
__device__ inline f32 rounded_product(f32 a, f32 b) { return __fmul_rn(a, b); }
__device__ inline f64 rounded_product(f64 a, f64 b) { return __dmul_rn(a, b); }

template <class T> __device__ T Neg(T a) {
    if constexpr (IS_FLOAT<T>) return Cast<T>(-up(a));
    else return 0 - bits(a);
}
template <class T> __device__ T Abs(T a) {
    if constexpr (IS_FLOAT<T>) return Cast<T>(fabs(up(a)));
    else return a > 0 || T(-1) > 0 ? a : Neg(a);
}
template <class T> __device__ T Add(T a, T b) {
    if constexpr (IS_FLOAT<T>) return Cast<T>(rounded_sum(up(a), up(b)));
    else return bits(a) + bits(b);
}
template <class T> __device__ T Sub(T a, T b) {
    if constexpr (IS_FLOAT<T>) return Cast<T>(rounded_sum(up(a), -up(b)));
    else return bits(a) - bits(b);
}
template <class T> __device__ T Mul(T a, T b) {
    if constexpr (IS_FLOAT<T>) return Cast<T>(rounded_product(up(a), up(b)));
    else return bits(a) * bits(b);
}
template <class T> __device__ T Div(T a, T b) {
    if constexpr (IS_FLOAT<T>) return Cast<T>(up(a) / up(b));
    else return b == 0 ? 0 : T(-1) < 1 && b == T(-1) ? Neg(a) : a / b;
}
template <class T> __device__ T Rem(T a, T b) {
    if constexpr (IS_FLOAT<T>) return Cast<T>(fmod(up(a), up(b)));
    else return b == 0 || (T(-1) < 1 && b == T(-1)) ? 0 : a % b;
}
template <class T> __device__ T MulAdd(T a, T x, T y) {
    if constexpr (!IS_FLOAT<T>) return Add(Mul(a, x), y);
    else if constexpr (sizeof(T) > 2) return fma(a, x, y);
    else {
        const f32 below = __fmaf_rd(up(a), up(x), up(y)), above = __fmaf_ru(up(a), up(x), up(y));
        return Cast<T>(odd_of(below, above));
    }
}

template <class T> __device__ bool Less(T a, T b) { return up(a) < up(b); }
template <class T> __device__ bool LessOrEqual(T a, T b) { return up(a) <= up(b); }
template <class T> __device__ bool Equal(T a, T b) { return up(a) == up(b); }
template <class T> __device__ T Minimum(T a, T b) { return Less(b, a) || !Equal(b, b) ? b : a; }
template <class T> __device__ T Maximum(T a, T b) { return Less(a, b) || !Equal(b, b) ? b : a; }
template <class T> __device__ T Choose(bool test, T a, T b) { return test ? a : b; }

template <class T> __device__ T Not(T a) { return ~a; }
__device__ inline bool Not(bool a) { return !a; }
template <class T> __device__ T And(T a, T b) { return a & b; }
template <class T> __device__ T Or(T a, T b) { return a | b; }
template <class T> __device__ T Xor(T a, T b) { return a ^ b; }
template <class T> __device__ T Shl(T a, T b) { return bits(a) << (b & (8 * sizeof(T) - 1)); }
template <class T> __device__ T Shr(T a, T b) { return a >> (b & (8 * sizeof(T) - 1)); }
