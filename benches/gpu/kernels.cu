// The benchmark's kernels. Overlane and the baselines launch the same ones.
typedef unsigned int u32;
typedef unsigned long long u64;

extern "C" __global__ void empty() {}

extern "C" __global__ void increment(u32* x) { *x += 1; }

extern "C" __global__ void stencil(u32* out, const u32* left, const u32* middle, const u32* right) {
    *out = *left + 3 * *middle + 5 * *right + 1;
}

__device__ u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

// Lasts `nanos`, which 32 bits keep under five seconds, and then adds 1.
extern "C" __global__ void spin(u32* x, u32 nanos) {
    for (u64 start = now(); now() - start < nanos;) {}
    atomicAdd(x, 1);
}

// Hashes each element `rounds` times over.
extern "C" __global__ void churn(u32* out, const u32* in, u32 n, u32 rounds, u32 factor) {
    u32 i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    u32 value = in[i];
    for (u32 round = 0; round < rounds; round++) value = (value ^ value >> 15) * factor + 1;
    out[i] = value;
}

// A symmetric matrix whose diagonal outweighs the rest. A block's y is its column.
extern "C" __global__ void definite(double* a, u32 n) {
    u64 i = blockIdx.x * blockDim.x + threadIdx.x, j = blockIdx.y;
    a[j * n + i] = i == j ? n : (i + 1) * (j + 1) % 1021 / 1021.0 - 0.5;
}

// One step of a five-point stencil on a square grid whose edges wrap round. A block's y is its row.
extern "C" __global__ void relax(u32* out, const u32* in, u32 side) {
    u32 x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y, last = side - 1;
    auto at = [&](u32 row, u32 column) { return in[(row & last) * side + (column & last)]; };
    out[y * side + x] = at(y, x) + at(y - 1, x) + at(y + 1, x) + at(y, x - 1) + at(y, x + 1);
}

// Five operations on four elements for each thread.
extern "C" __global__ void fused(float4* __restrict__ out, const float4* __restrict__ x, const float4* __restrict__ y) {
    const u32 i = blockIdx.x * blockDim.x + threadIdx.x;
    const float4 a = x[i], b = y[i];
    auto one = [](float x, float y) { return fmaxf((x * 1.5f + y) * x - 2.0f, y); };
    out[i] = {one(a.x, b.x), one(a.y, b.y), one(a.z, b.z), one(a.w, b.w)};
}

extern "C" __global__ void add(u32* x, u32 amount) { x[blockIdx.x * blockDim.x + threadIdx.x] += amount; }
