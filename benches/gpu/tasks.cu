// The block tasks of the resident cases. The baselines launch the same function as a kernel.

typedef unsigned int u32;
typedef unsigned long long u64;

__device__ u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

// Reads three cells, works for `nanos`, which 32 bits keep under five seconds, and writes one.
__device__ void cell(u32* out, const u32* left, const u32* middle, const u32* right, u32 nanos) {
    if (threadIdx.x != 0) return;
    u32 value = *left + 3 * *middle + 5 * *right + 1;
    if (nanos > 0) {
        // The work starts when its inputs are there.
        u64 start;
        asm volatile("{ .reg .pred p; setp.eq.u32 p, %1, 0; @p mov.u64 %0, %%globaltimer; @!p mov.u64 %0, %%globaltimer; }"
                     : "=l"(start) : "r"(value));
        while (now() - start < nanos) {}
    }
    *out = value;
}
