// The benchmark's kernels. Overlane and the baselines launch the same ones.

typedef unsigned int u32;
typedef unsigned long long u64;

extern "C" __global__ void empty() {}

extern "C" __global__ void increment(u32* x) { *x += 1; }

// Hashes each element `rounds` times over.
extern "C" __global__ void churn(u32* x, u32 n, u32 rounds, u32 factor) {
    u32 i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    u32 value = x[i];
    for (u32 round = 0; round < rounds; round++) value = (value ^ value >> 15) * factor + 1;
    x[i] = value;
}
