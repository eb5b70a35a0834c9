// Copies, fills and barriers, as block tasks.

typedef unsigned int u32;
typedef unsigned long long u64;

__device__ void copy(const unsigned char* from, unsigned char* to, u32 bytes) {
    u32 words = ((u64)from | (u64)to) % 4 == 0 ? bytes / 4 : 0;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < words; i += blockDim.x) ((u32*)to)[i] = ((const u32*)from)[i];
    for (u32 i = 4 * words + threadIdx.x; i < bytes; i += blockDim.x) to[i] = from[i];
}

__device__ void fill(unsigned char* to, u32 pattern, u32 bytes) {
    u32 words = (u64)to % 4 == 0 ? bytes / 4 : 0;
    for (u32 i = threadIdx.x; i < words; i += blockDim.x) ((u32*)to)[i] = pattern;
    for (u32 i = 4 * words + threadIdx.x; i < bytes; i += blockDim.x) to[i] = pattern >> i % 4 * 8;
}

__device__ void barrier() {}
