// The device code of random programs: one function, as three kernels and as a block task. `code.rs`
// has the twin, and picks the entry point with a macro.

typedef unsigned int u32;
typedef unsigned long long u64;

__device__ u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

// Waits `micros`, a millisecond at most. Then each of the `n` elements of a region of `to` becomes
// a hash of its old value (if `keeps_old`), its index, the salt and an element of `from`. That is
// read backwards and in cycles, so a thread reads what another thread of an earlier op wrote.
__device__ __forceinline__ void stir(u32* to, u32 columns, u32 pitch, u32 n, u32 keeps_old,
                                     const u32* from, u32 from_len, u32 salt, u32 micros) {
    if (micros > 0)
        for (u64 start = now(); now() - start < min(micros, 1000u) * 1000ull;) {}
    for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
        u32* at = to + i / columns * pitch + i % columns;
        u32 old = keeps_old ? *at : 0;
        u32 other = from_len > 0 ? from[from_len - 1 - i % from_len] : 0;
        *at = old * 31 + other * 17 + (salt ^ i);
    }
}

#if defined(PLAIN_KERNEL)

__global__ void stir_plain(u32* to, u32 columns, u32 pitch, u32 n, u32 keeps_old,
                           const u32* from, u32 from_len, u32 salt, u32 micros) {
    stir(to, columns, pitch, n, keeps_old, from, from_len, salt, micros);
}

#elif defined(RESTRICT_KERNEL)

__global__ void stir_restrict(u32* __restrict__ to, u32 columns, u32 pitch, u32 n, u32 keeps_old,
                              const u32* __restrict__ from, u32 from_len, u32 salt, u32 micros) {
    stir(to, columns, pitch, n, keeps_old, from, from_len, salt, micros);
}

#elif defined(EARLY_KERNEL)

struct Arguments { u32* to; u64 columns, pitch, n; u32 keeps_old; const u32* from; u32 from_len, salt, micros; };

// It has a thread for each element.
__global__ void stir_early(Arguments it) {
    const u32 i = blockIdx.x * blockDim.x + threadIdx.x;
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
    const volatile u32* from = it.from;
    const u32 other = i < it.n && it.from_len > 0 ? from[it.from_len - 1 - i % it.from_len] : 0;
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    stir(it.to, it.columns, it.pitch, it.n, it.keeps_old, &other, 1, it.salt, it.micros);
}

#else

// `__restrict__` would give stale reads in a region, if the library let it through.
__device__ void stir_task(u32* __restrict__ to, u32 columns, u32 pitch, u32 n, u32 keeps_old,
                          const u32* __restrict__ from, u32 from_len, u32 salt, u32 micros) {
    stir(to, columns, pitch, n, keeps_old, from, from_len, salt, micros);
}

#endif
