// Block tasks for the tests. `kernels.rs` has their twins.

typedef unsigned int u32;
typedef unsigned long long u64;

__device__ u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

// As the kernel of the same name. Its inputs are declared in the way that invites stale reads.
__device__ void mix(u32* out, u32 columns, u32 pitch, u32 n, u32 keep,
                    const u32* __restrict__ a, u32 a_len, const u32* __restrict__ b, u32 b_len, u32 salt) {
    for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
        u32* at = out + i / columns * pitch + i % columns;
        *at = (keep ? *at : 0) * 31 + a[i % a_len] * 17 + __ldg(&b[(i + salt) % b_len]) * 13 + salt + i;
    }
}

// Lasts `micros`, ten seconds at most, and then adds 1.
__device__ void slow_increment(u32* x, u32 micros) {
    if (threadIdx.x != 0) return;
    for (u64 start = now(); now() - start < min(micros, 10000000u) * 1000ull;) {}
    *x += 1;
}
