// <math.h> and <float.h>. NVRTC has the functions built in.
#pragma once

#if __cplusplus >= 201703L && __has_include(<cuda/std/cfloat>)
#include <cuda/std/cfloat>
#endif

#ifndef INFINITY
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#endif
#ifndef NAN
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#endif
#ifndef HUGE_VAL
#define HUGE_VAL ((double)INFINITY)
#define HUGE_VALF INFINITY
#endif

#ifndef M_PI
#define M_PI 3.141592653589793
#endif
#define M_PI_2 1.5707963267948966
#define M_PI_4 0.7853981633974483
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476

#ifndef FLT_MAX
#define FLT_RADIX 2
#define FLT_MANT_DIG 24
#define FLT_DIG 6
#define FLT_MIN_EXP (-125)
#define FLT_MAX_EXP 128
#define FLT_MIN_10_EXP (-37)
#define FLT_MAX_10_EXP 38
#define FLT_MAX 3.40282347e+38f
#define FLT_MIN 1.17549435e-38f
#define FLT_TRUE_MIN 1.40129846e-45f
#define FLT_EPSILON 1.19209290e-7f
#define DBL_MANT_DIG 53
#define DBL_DIG 15
#define DBL_MIN_EXP (-1021)
#define DBL_MAX_EXP 1024
#define DBL_MIN_10_EXP (-307)
#define DBL_MAX_10_EXP 308
#define DBL_MAX 1.7976931348623157e+308
#define DBL_MIN 2.2250738585072014e-308
#define DBL_TRUE_MIN 4.9406564584124654e-324
#define DBL_EPSILON 2.2204460492503131e-16
#endif

namespace overlane_math {
template <class T> struct Number {};
#define OVERLANE_NUMBER(type) template <> struct Number<type> { typedef double Double; };
OVERLANE_NUMBER(int) OVERLANE_NUMBER(long) OVERLANE_NUMBER(long long) OVERLANE_NUMBER(float) OVERLANE_NUMBER(double)
OVERLANE_NUMBER(unsigned) OVERLANE_NUMBER(unsigned long) OVERLANE_NUMBER(unsigned long long)
#undef OVERLANE_NUMBER
}

// The templates take integers and mixed types, as doubles. An exact overload comes before them.
#define OVERLANE_ANY(name) using ::name; using ::name##f;
#define OVERLANE_1(name) OVERLANE_ANY(name)                                                          \
    template <class A> __device__ typename overlane_math::Number<A>::Double name(A a) { return ::name(double(a)); }
#define OVERLANE_2(name) OVERLANE_ANY(name)                                                          \
    template <class A, class B, class = typename overlane_math::Number<B>::Double>                   \
    __device__ typename overlane_math::Number<A>::Double name(A a, B b) { return ::name(double(a), double(b)); }

namespace std {
OVERLANE_1(fabs) OVERLANE_1(sqrt) OVERLANE_1(cbrt) OVERLANE_1(exp) OVERLANE_1(exp2) OVERLANE_1(expm1)
OVERLANE_1(log) OVERLANE_1(log2) OVERLANE_1(log10) OVERLANE_1(log1p) OVERLANE_1(logb)
OVERLANE_1(erf) OVERLANE_1(erfc) OVERLANE_1(lgamma) OVERLANE_1(tgamma)
OVERLANE_1(sin) OVERLANE_1(cos) OVERLANE_1(tan) OVERLANE_1(asin) OVERLANE_1(acos) OVERLANE_1(atan)
OVERLANE_1(sinh) OVERLANE_1(cosh) OVERLANE_1(tanh) OVERLANE_1(asinh) OVERLANE_1(acosh) OVERLANE_1(atanh)
OVERLANE_1(ceil) OVERLANE_1(floor) OVERLANE_1(trunc) OVERLANE_1(round) OVERLANE_1(rint) OVERLANE_1(nearbyint)
OVERLANE_2(fmin) OVERLANE_2(fmax) OVERLANE_2(fdim) OVERLANE_2(fmod) OVERLANE_2(remainder) OVERLANE_2(hypot)
OVERLANE_2(pow) OVERLANE_2(atan2) OVERLANE_2(nextafter) OVERLANE_2(copysign)
OVERLANE_ANY(fma) OVERLANE_ANY(lround) OVERLANE_ANY(llround) OVERLANE_ANY(lrint) OVERLANE_ANY(llrint)
OVERLANE_ANY(frexp) OVERLANE_ANY(ldexp) OVERLANE_ANY(modf) OVERLANE_ANY(scalbn) OVERLANE_ANY(ilogb)
using ::abs; using ::isnan; using ::isinf; using ::isfinite; using ::signbit;
}
#undef OVERLANE_ANY
#undef OVERLANE_1
#undef OVERLANE_2
