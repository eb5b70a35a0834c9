// What the baselines of the `generate` cases need beside the model's own kernels, which come before this.

// Picks the likeliest token, tells the host, and makes it the next step's row.
extern "C" __global__ void __launch_bounds__(1024) advance(Row* row, const float4* logits, u32* for_host) {
    __shared__ u64 best[32];
    u64 own = 0;
#pragma unroll 4
    for (u32 at = threadIdx.x; at < VOCABULARY / 4; at += 1024) {
        const float4 four = logits[at];
        const float each[4] = {four.x, four.y, four.z, four.w};
        for (int k = 0; k < 4; k++) {
            // Ordered by the logit, and then by the earlier token.
            const u32 bits = __float_as_uint(each[k]);
            own = max(own, (u64)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~(4 * at + k));
        }
    }
    for (int step = 16; step > 0; step /= 2) own = max(own, __shfl_xor_sync(~0u, own, step));
    best[threadIdx.x / 32] = own;
    __syncthreads();
    if (threadIdx.x > 0) return;
    for (int warp = 1; warp < 32; warp++) own = max(own, best[warp]);
    *for_host = row->token = ~(u32)own;
    row->position++;
}

// Reads `count` pieces of 16 bytes, four for each thread. `seen` gets the exclusive or of all their words.
extern "C" __global__ void read_all(u32* seen, const uint4* from, u64 count) {
    uint4 pieces[4] = {};
#pragma unroll
    for (int k = 0; k < 4; k++) {
        const u64 at = (blockIdx.x * 4ull + k) * blockDim.x + threadIdx.x;
        if (at < count) pieces[k] = __ldcs(from + at);
    }
    u32 all = 0;
#pragma unroll
    for (int k = 0; k < 4; k++) all ^= pieces[k].x ^ pieces[k].y ^ pieces[k].z ^ pieces[k].w;
    for (int step = 16; step > 0; step /= 2) all ^= __shfl_xor_sync(~0u, all, step);
    if (threadIdx.x % 32 == 0) seen[blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32] = all;
}
