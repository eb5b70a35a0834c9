// The element types on the device, and conversions between them. `element.rs` is the CPU's twin.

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

// Rounds to odd: of the two f32 around an inexact value, takes the one whose last bit is set. The
// result is never a tie between two f16 or bf16 values, so a second rounding to those types is
// still correct.
__device__ inline f32 odd_of(f32 below, f32 above) { return __float_as_uint(below) & 1 ? below : above; }
__device__ inline f32 round_to_odd(f32 x) { return x; }
__device__ inline f32 round_to_odd(f64 x) { return odd_of(__double2float_rd(x), __double2float_ru(x)); }
__device__ inline f32 round_to_odd(i64 x) { return odd_of(__ll2float_rd(x), __ll2float_ru(x)); }
__device__ inline f32 round_to_odd(u64 x) { return odd_of(__ull2float_rd(x), __ull2float_ru(x)); }

template <> struct Traits<f16> : Float {
    static __device__ f32 load(f16 x) {
        f32 out;
        asm("cvt.f32.f16 %0, %1;" : "=f"(out) : "h"(x.bits));
        return out;
    }
    template <class From> static __device__ f16 store(From x) {
        f16 out;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(round_to_odd(x)));
        return out;
    }
};

template <> struct Traits<bf16> : Float {
    static __device__ f32 load(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
    template <class From> static __device__ bf16 store(From from) {
        f32 x = round_to_odd(from);
        u32 bits = __float_as_uint(x);
        u32 to_nearest_even = bits + 0x7fff + (bits >> 16 & 1);
        return bf16{(u16)(x != x ? bits >> 16 | 0x40 : to_nearest_even >> 16)};
    }
};
