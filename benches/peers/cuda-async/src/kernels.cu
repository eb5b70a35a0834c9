// The kernels of the waiting cases.

typedef unsigned int u32;
typedef unsigned long long u64;

__device__ u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

extern "C" __global__ void empty() {}

// Lasts `micros`, a second at most.
extern "C" __global__ void spin(u32 micros) {
    for (u64 start = now(); now() - start < min(micros, 1000000u) * 1000ull;) {}
}
