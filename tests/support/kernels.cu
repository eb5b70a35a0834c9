// Kernels for the tests. `kernels.rs` has their twins.

typedef unsigned int u32;
typedef unsigned long long u64;

__device__ u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

// Lasts `micros`, ten seconds at most, and then adds 1.
__global__ void slow_increment(u32* x, u32 micros) {
    for (u64 start = now(); now() - start < min(micros, 10000000u) * 1000ull;) {}
    *x += 1;
}

// Every element of a region of `out` gets a hash of its old value (if `keep`), two inputs and a salt.
__global__ void mix(u32* out, u32 columns, u32 pitch, u32 n, u32 keep,
                    const u32* a, u32 a_len, const u32* b, u32 b_len, u32 salt) {
    u32 i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    u32* at = out + i / columns * pitch + i % columns;
    *at = (keep ? *at : 0) * 31 + a[i % a_len] * 17 + b[(i + salt) % b_len] * 13 + salt + i;
}

struct Affine { float scale; int shift; };

template <class T> __global__ void affine(T* x, Affine f, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] = x[i] * f.scale + f.shift;
}

// Reverses through dynamic shared memory.
__global__ void reverse(u32* x, u32 n) {
    extern __shared__ u32 staged[];
    for (u32 i = threadIdx.x; i < n; i += blockDim.x) staged[i] = x[i];
    __syncthreads();
    for (u32 i = threadIdx.x; i < n; i += blockDim.x) x[i] = staged[n - 1 - i];
}

// Each block writes the size of its cluster, in hundreds, plus its rank there.
__global__ void cluster_rank(u32* out, u32 n) {
#if __CUDA_ARCH__ >= 900
    u32 rank, size;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
    if (blockIdx.x < n) out[blockIdx.x] = size * 100 + rank;
#endif
}

__global__ void trap_after(u32 micros) {
    for (u64 start = now(); now() - start < min(micros, 10000000u) * 1000ull;) {}
    __trap();
}
