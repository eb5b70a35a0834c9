typedef unsigned int u32;

// Overlane adds this wait to a kernel itself. The baseline's copy is compiled with it.
#ifndef WAIT
#define WAIT
#endif

extern "C" __global__ void add(u32 value, u32* x) {
    WAIT;
    x[blockIdx.x * blockDim.x + threadIdx.x] += value;
}

extern "C" __global__ void add_three(u32* x, const u32* a, const u32* b, const u32* c) {
    x[blockIdx.x * blockDim.x + threadIdx.x] += *a + *b + *c;
}

// One block counts the elements that are below `cut`.
extern "C" __global__ void count_below(u32* count, const u32* x, u32 n, u32 cut) {
    u32 total = 0;
    for (u32 i = threadIdx.x; i < n; i += blockDim.x) total += __syncthreads_count(x[i] < cut);
    if (threadIdx.x == 0) *count = total;
}

extern "C" __global__ void bump(u32* x, u32 n) {
    const u32 i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] += 1;
}
