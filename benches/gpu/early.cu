// Matrix-vector products of a language model's shape: y = sin(W x), with W in bf16. The kernels differ only
// in when they load the weights, and add in the same order, so all give the same bytes.
typedef unsigned int u32;

// Fills the weights with numbers of either sign, from 1/32 to 1/16.
extern "C" __global__ void seed(u32* words, unsigned long long count) {
    for (unsigned long long i = blockIdx.x * 256ull + threadIdx.x; i < count; i += gridDim.x * 256ull) {
        u32 mixed = (u32)i * 2654435761u;
        mixed = (mixed ^ mixed >> 15) * 2246822519u;
        words[i] = (mixed ^ mixed >> 13) & 0x807f807f | 0x3d003d00;
    }
}

__device__ float dot(uint4 w, const float4* x, float sum) {
    const float4 a = x[0], b = x[32];
    const u32 words[4] = {w.x, w.y, w.z, w.w};
    const float values[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
    for (int k = 0; k < 8; k++)
        sum = fmaf(__uint_as_float(k % 2 ? words[k / 2] & 0xffff0000 : words[k / 2] << 16), values[k], sum);
    return sum;
}

// A warp takes ROWS rows of PIECES * 256 weights, and has them all in registers before it needs `x`.
template <int PIECES, int ROWS, bool IS_EARLY>
__device__ void product(float* y, const uint4* weights, const float4* x) {
    const u32 first = (blockIdx.x * blockDim.x + threadIdx.x) / 32 * ROWS, lane = threadIdx.x % 32;
#if __CUDA_ARCH__ >= 900
    if (IS_EARLY) asm volatile("griddepcontrol.launch_dependents;");
#endif
    uint4 loaded[ROWS][PIECES];
#pragma unroll
    for (int row = 0; row < ROWS; row++)
#pragma unroll
        for (int piece = 0; piece < PIECES; piece++)
            loaded[row][piece] = __ldcs(weights + ((size_t)(first + row) * PIECES + piece) * 32 + lane);
#if __CUDA_ARCH__ >= 900
    if (IS_EARLY) asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    float sums[ROWS] = {};
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++)
#pragma unroll
        for (int row = 0; row < ROWS; row++) sums[row] = dot(loaded[row][piece], x + piece * 64 + lane, sums[row]);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        for (int step = 16; step > 0; step /= 2) sums[row] += __shfl_xor_sync(~0u, sums[row], step);
        if (lane == 0) y[first + row] = __sinf(sums[row]);
    }
}

#define KERNELS(P, R) \
    extern "C" __global__ void plain_##P##_##R(float* __restrict__ y, const uint4* __restrict__ w, const float4* __restrict__ x) { \
        product<P, R, false>(y, w, x); \
    } \
    extern "C" __global__ void early_##P##_##R(float* y, const uint4* w, const float4* x) { product<P, R, true>(y, w, x); }
#define ALL_ROWS(P) KERNELS(P, 1) KERNELS(P, 2) KERNELS(P, 4)

ALL_ROWS(1) ALL_ROWS(4) ALL_ROWS(8) ALL_ROWS(12)
