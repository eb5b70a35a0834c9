// <stdint.h> and <limits.h>. The 64-bit types are `long long`, as in the toolkit's own headers for NVRTC.
#pragma once

// libcu++ defines the macros whether or not they exist, so it goes first.
#if __cplusplus >= 201703L && __has_include(<cuda/std/cstdint>)
#include <cuda/std/climits>
#include <cuda/std/cstdint>
#endif

#define OVERLANE_INTEGERS(bits, type)                                                 \
    typedef signed type int##bits##_t, int_least##bits##_t, int_fast##bits##_t;       \
    typedef unsigned type uint##bits##_t, uint_least##bits##_t, uint_fast##bits##_t;  \
    namespace std {                                                                   \
    using ::int##bits##_t; using ::int_least##bits##_t; using ::int_fast##bits##_t;    \
    using ::uint##bits##_t; using ::uint_least##bits##_t; using ::uint_fast##bits##_t; \
    }
OVERLANE_INTEGERS(8, char)
OVERLANE_INTEGERS(16, short)
OVERLANE_INTEGERS(32, int)
OVERLANE_INTEGERS(64, long long)
#undef OVERLANE_INTEGERS

typedef int64_t intptr_t, intmax_t;
typedef uint64_t uintptr_t, uintmax_t;
namespace std {
using ::intmax_t; using ::intptr_t; using ::uintmax_t; using ::uintptr_t;
using ::ptrdiff_t; using ::size_t;
}

#ifndef INT8_MAX
#define INT8_MAX 0x7f
#define INT16_MAX 0x7fff
#define INT32_MAX 0x7fffffff
#define INT64_MAX 0x7fffffffffffffffLL
#define INT8_MIN (-INT8_MAX - 1)
#define INT16_MIN (-INT16_MAX - 1)
#define INT32_MIN (-INT32_MAX - 1)
#define INT64_MIN (-INT64_MAX - 1)
#define UINT8_MAX 0xff
#define UINT16_MAX 0xffff
#define UINT32_MAX 0xffffffffU
#define UINT64_MAX 0xffffffffffffffffULL
#define INTPTR_MIN INT64_MIN
#define INTPTR_MAX INT64_MAX
#define UINTPTR_MAX UINT64_MAX
#define INTMAX_MIN INT64_MIN
#define INTMAX_MAX INT64_MAX
#define UINTMAX_MAX UINT64_MAX
#define PTRDIFF_MIN INT64_MIN
#define PTRDIFF_MAX INT64_MAX
#define SIZE_MAX UINT64_MAX
#define INT8_C(value) value
#define INT16_C(value) value
#define INT32_C(value) value
#define INT64_C(value) value##LL
#define UINT8_C(value) value
#define UINT16_C(value) value
#define UINT32_C(value) value##U
#define UINT64_C(value) value##ULL
#endif

#ifndef INT_MAX
#define CHAR_BIT 8
#define SCHAR_MAX 0x7f
#define SHRT_MAX 0x7fff
#define INT_MAX 0x7fffffff
#define LLONG_MAX 0x7fffffffffffffffLL
#define SCHAR_MIN (-SCHAR_MAX - 1)
#define SHRT_MIN (-SHRT_MAX - 1)
#define INT_MIN (-INT_MAX - 1)
#define LONG_MIN (-LONG_MAX - 1)
#define LLONG_MIN (-LLONG_MAX - 1)
#define UCHAR_MAX 0xff
#define USHRT_MAX 0xffff
#define UINT_MAX 0xffffffffU
#define ULLONG_MAX 0xffffffffffffffffULL
#define CHAR_MIN (char(-1) < 0 ? SCHAR_MIN : 0)
#define CHAR_MAX (char(-1) < 0 ? SCHAR_MAX : UCHAR_MAX)
#ifdef __LP64__
#define LONG_MAX 0x7fffffffffffffffL
#define ULONG_MAX 0xffffffffffffffffUL
#else
#define LONG_MAX 0x7fffffffL
#define ULONG_MAX 0xffffffffUL
#endif
#endif
