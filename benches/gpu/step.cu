// One stage of a stand-in for a decoder's step: a matrix of 16-bit weights times a vector. The
// arithmetic is on integers, so that the result has exactly one right value.
typedef unsigned int u32;

// A warp takes a row of 1,024 weights.
extern "C" __global__ void stage(u32* y, const uint4* weights, const uint4* x) {
    const u32 row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    u32 sum = 0;
#pragma unroll
    for (u32 piece = lane; piece < 128; piece += 32) {
        const uint4 w = weights[row * 128 + piece], a = x[2 * piece], b = x[2 * piece + 1];
        sum += (w.x & 0xffff) * a.x + (w.x >> 16) * a.y + (w.y & 0xffff) * a.z + (w.y >> 16) * a.w;
        sum += (w.z & 0xffff) * b.x + (w.z >> 16) * b.y + (w.w & 0xffff) * b.z + (w.w >> 16) * b.w;
    }
    for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (lane == 0) y[row] = sum ^ sum >> 15;
}
