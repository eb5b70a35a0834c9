// <stddef.h>, <stdio.h>, <stdlib.h>, <string.h> and <assert.h>, as far as device code can use them. NVRTC
// has the functions built in.
#pragma once

#ifndef NULL
#define NULL nullptr
#endif
#ifndef offsetof
#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))
#endif

namespace std {
using ::ptrdiff_t; using ::size_t;
using ::abs; using ::free; using ::malloc; using ::memcpy; using ::memset; using ::printf;
typedef decltype(nullptr) nullptr_t;
}
