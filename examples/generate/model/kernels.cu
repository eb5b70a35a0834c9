// The kernels of a step. `kernels.rs` defines the model's sizes, and `twins.rs` does the same on the CPU.
// Each kernel lets the next one start at once, and waits before it touches anything but weights, rows and pages.

typedef unsigned short bf16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr int QUERIES = HEADS * HEAD, PROJECTED = (HEADS + 2 * KV_HEADS) * HEAD;

// A token of the step. Its request's pages are listed from `table` on.
struct Row { u32 token, position, table; };
struct Page { u64 start, end; };

__device__ __forceinline__ void let_next_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void wait_for_earlier() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ bf16 narrow(float x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Eight neighbouring numbers.
struct Piece { float at[8]; };

__device__ __forceinline__ Piece widen(uint4 packed) {
    const u32 words[4] = {packed.x, packed.y, packed.z, packed.w};
    Piece piece;
#pragma unroll
    for (int k = 0; k < 8; k++) piece.at[k] = __uint_as_float(k % 2 ? words[k / 2] & 0xffff0000 : words[k / 2] << 16);
    return piece;
}

__device__ __forceinline__ Piece load(const bf16* from) { return widen(*(const uint4*)from); }

__device__ __forceinline__ Piece load(const float* from) {
    const float4 a = *(const float4*)from, b = *(const float4*)(from + 4);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

__device__ __forceinline__ float dot(const Piece& a, const Piece& b) {
    float sum = 0;
#pragma unroll
    for (int k = 0; k < 8; k++) sum += a.at[k] * b.at[k];
    return sum;
}

// The sum over the lanes whose numbers differ only in the bits from FROM up to, but not, TO.
template <int FROM, int TO> __device__ __forceinline__ float sum_lanes(float x) {
#pragma unroll
    for (int step = FROM; step < TO; step *= 2) x += __shfl_xor_sync(~0u, x, step);
    return x;
}

// Where the cache has a position's keys of one head. The heads from KV_HEADS on are those of values.
__device__ __forceinline__ u64 entry(const Page* pages, u32 position, int layer, int head) {
    return pages[position / PAGE].start + (((u64)layer * 2 * KV_HEADS + head) * PAGE + position % PAGE) * HEAD;
}

// Gives a function that takes a token's projections `first` and `first + HEAD / 2`, turns them by its position,
// and stores them.
__device__ __forceinline__ auto placer(int first, float* queries, bf16* cache, const Page* pages, Row row,
                                       const float* frequencies, int layer) {
    const int head = first / HEAD, pair = first % HEAD;
    float sine = 0, cosine = 1;
    if (head < HEADS + KV_HEADS) sincosf(row.position * frequencies[pair], &sine, &cosine);
    const u64 at = entry(pages + row.table, row.position, layer, head - HEADS) + pair;
    return [=](float a, float b) {
        const float low = a * cosine - b * sine, high = b * cosine + a * sine;
        if (head < HEADS) queries[first] = low, queries[first + HEAD / 2] = high;
        else cache[at] = narrow(low), cache[at + HEAD / 2] = narrow(high);
    };
}

// A block for each row of `x`. Those past the tokens are padding.
extern "C" __global__ void embed(float* x, const bf16* table, const Row* rows, int tokens) {
    let_next_start();
    wait_for_earlier();
    const bf16* from = blockIdx.x < tokens ? table + (u64)rows[blockIdx.x].token * HIDDEN : nullptr;
    for (int k = threadIdx.x; k < HIDDEN; k += blockDim.x)
        x[(u64)blockIdx.x * HIDDEN + k] = from ? __uint_as_float((u32)from[k] << 16) : 0;
}

// A thread for each pair of projections.
extern "C" __global__ void append(float* projected, bf16* cache, const Page* pages, const Row* rows,
                                  const float* frequencies, int layer, int tokens) {
    let_next_start();
    wait_for_earlier();
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, row = thread / (PROJECTED / 2), pair = thread % (PROJECTED / 2);
    if (row >= tokens) return;
    const int first = pair / (HEAD / 2) * HEAD + pair % (HEAD / 2);
    float* own = projected + (u64)row * PROJECTED;
    placer(first, own, cache, pages, rows[row], frequencies, layer)(own[first], own[first + HEAD / 2]);
}

// A block for each head of each row. A group of lanes takes every GROUPS-th position, DEPTH at a time, with a
// softmax of its own.
template <int BLOCK, int DEPTH>
__device__ __forceinline__ void attend(bf16* attended, const float* queries, int pitch, const bf16* cache, const Page* pages,
                                       const Row* rows, int layer, int tokens) {
    constexpr int LANES = HEAD / 8, GROUPS = BLOCK / LANES, WARPS = BLOCK / 32;
    __shared__ float tops[WARPS], totals[WARPS], sums[WARPS][HEAD];
    const int nth = blockIdx.x / HEADS, head = blockIdx.x % HEADS, lane = threadIdx.x % LANES, warp = threadIdx.x / 32;
    bf16* out = attended + (u64)blockIdx.x * HEAD;
    let_next_start();
    if (nth >= tokens) {
        wait_for_earlier();
        if (threadIdx.x < HEAD) out[threadIdx.x] = 0;
        return;
    }
    const Row row = rows[nth];
    // `top` is finite, so a group with no position gets a weight of 0 and not NaN.
    float top = -1e30f, total = 0;
    Piece sum = {};
    // Every warp takes the first turn, which has the wait, and the others if it has a position in them.
    u32 first = 0;
    do {
        const u32 own = first + threadIdx.x / LANES;
        const bf16* places[DEPTH];
#pragma unroll
        for (int d = 0; d < DEPTH; d++)
            places[d] = cache + entry(pages + row.table, min(own + d * GROUPS, row.position), layer, head / (HEADS / KV_HEADS)) + lane * 8;
        wait_for_earlier();
        uint4 keys[DEPTH], values[DEPTH];
#pragma unroll
        for (int d = 0; d < DEPTH; d++) keys[d] = *(const uint4*)places[d], values[d] = *(const uint4*)(places[d] + KV_HEADS * PAGE * HEAD);
        const Piece query = load(queries + (u64)nth * pitch + head * HEAD + lane * 8);
        float scores[DEPTH], higher = top;
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            const float score = sum_lanes<1, LANES>(dot(query, widen(keys[d]))) * rsqrtf(HEAD);
            scores[d] = own + d * GROUPS <= row.position ? score : -3e38f;
            higher = fmaxf(higher, scores[d]);
        }
        const float fade = __expf(top - higher);
        top = higher, total *= fade;
#pragma unroll
        for (int k = 0; k < 8; k++) sum.at[k] *= fade;
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            const float weight = __expf(scores[d] - top);
            const Piece value = widen(values[d]);
#pragma unroll
            for (int k = 0; k < 8; k++) sum.at[k] += weight * value.at[k];
            total += weight;
        }
        first += GROUPS * DEPTH;
    } while (first + warp * (32 / LANES) <= row.position);
    float warps_top = top;
    for (int step = LANES; step < 32; step *= 2) warps_top = fmaxf(warps_top, __shfl_xor_sync(~0u, warps_top, step));
    const float fade = __expf(top - warps_top);
    total = sum_lanes<LANES, 32>(total * fade);
#pragma unroll
    for (int k = 0; k < 8; k++) {
        const float all = sum_lanes<LANES, 32>(sum.at[k] * fade);
        if (threadIdx.x % 32 < LANES) sums[warp][lane * 8 + k] = all;
    }
    if (threadIdx.x % 32 == 0) tops[warp] = warps_top, totals[warp] = total;
    __syncthreads();
    if (threadIdx.x >= HEAD) return;
    float above = 0, below = 0;
    for (int w = 0; w < WARPS; w++) top = fmaxf(top, tops[w]);
    for (int w = 0; w < WARPS; w++) {
        const float weight = __expf(tops[w] - top);
        above += weight * sums[w][threadIdx.x], below += weight * totals[w];
    }
    out[threadIdx.x] = narrow(above / below);
}

// A lone token has few blocks, so each takes as many positions at once as its registers hold.
extern "C" __global__ void __launch_bounds__(LONE_THREADS)
attend_alone(bf16* attended, const float* queries, int pitch, const bf16* cache, const Page* pages, const Row* rows, int layer, int tokens) {
    attend<LONE_THREADS, 8>(attended, queries, pitch, cache, pages, rows, layer, tokens);
}

extern "C" __global__ void __launch_bounds__(THREADS)
attend_in_batch(bf16* attended, const float* queries, int pitch, const bf16* cache, const Page* pages, const Row* rows, int layer, int tokens) {
    attend<THREADS, 4>(attended, queries, pitch, cache, pages, rows, layer, tokens);
}

// The products of one token. A team of warps takes two rows of the matrix, APART rows apart, and has them in
// registers before the kernel before it has ended. An `x` in f32 is normalised on the way, with `gain`.
// `finisher` is given the rows' numbers before the wait, and what it returns is given their sums.
template <int ROWS, int COLUMNS, int APART, class X, class Finisher>
__device__ __forceinline__ void multiply(const bf16* matrix, const bf16* gain, const X* x, Finisher finisher) {
    // `blocks` in `kernels.rs` has the same rule.
    constexpr int TEAM = COLUMNS <= 1024 ? 32 : COLUMNS <= 2048 ? 64 : COLUMNS <= 4096 ? 128 : 256;
    constexpr int PIECES = (COLUMNS / 8 + TEAM - 1) / TEAM;
    constexpr bool NORMALISES = sizeof(X) == 4;
    __shared__ float partial[THREADS / 32][3];
    const int pair = (blockIdx.x * THREADS + threadIdx.x) / TEAM, member = threadIdx.x % TEAM;
    const int first = pair / APART * 2 * APART + pair % APART, second = min(first + APART, ROWS - 1);
    auto column = [&](int piece) { return (piece * TEAM + member) * 8; };
    auto has = [&](int piece) { return first < ROWS && column(piece) < COLUMNS; };
    let_next_start();
    uint4 loaded[PIECES][3] = {};
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
        if (!has(piece)) continue;
        loaded[piece][0] = __ldcs((const uint4*)(matrix + (u64)first * COLUMNS + column(piece)));
        loaded[piece][1] = __ldcs((const uint4*)(matrix + (u64)second * COLUMNS + column(piece)));
        if (NORMALISES) loaded[piece][2] = __ldca((const uint4*)(gain + column(piece)));
    }
    const auto finish = finisher(first, second);
    wait_for_earlier();
    // Of the first row, of the second, and of the squares of `x`.
    float sums[3] = {};
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
        Piece own = has(piece) ? load(x + column(piece)) : Piece{};
        if (NORMALISES) {
            const Piece gains = widen(loaded[piece][2]);
            sums[2] += dot(own, own);
#pragma unroll
            for (int k = 0; k < 8; k++) own.at[k] *= gains.at[k];
        }
        sums[0] += dot(own, widen(loaded[piece][0])), sums[1] += dot(own, widen(loaded[piece][1]));
    }
#pragma unroll
    for (int k = 0; k < 2 + NORMALISES; k++) sums[k] = sum_lanes<1, 32>(sums[k]);
    if (TEAM > 32) {
        if (threadIdx.x % 32 == 0)
            for (int k = 0; k < 3; k++) partial[threadIdx.x / 32][k] = sums[k];
        __syncthreads();
        if (member == 0)
            for (int warp = 1; warp < TEAM / 32; warp++)
                for (int k = 0; k < 3; k++) sums[k] += partial[threadIdx.x / 32 + warp][k];
    }
    const float scale = NORMALISES ? rsqrtf(sums[2] / COLUMNS + EPSILON) : 1;
    if (member == 0 && first < ROWS) finish(sums[0] * scale, sums[1] * scale);
}

#define PRODUCT extern "C" __global__ void __launch_bounds__(THREADS)

PRODUCT project(float* queries, const bf16* matrix, const bf16* gain, const float* x, bf16* cache, const Page* pages,
                const Row* rows, const float* frequencies, int layer) {
    multiply<PROJECTED, HIDDEN, HEAD / 2>(matrix, gain, x, [=](int first, int) {
        return placer(first, queries, cache, pages, *rows, frequencies, layer);
    });
}

PRODUCT gate(bf16* inner, const bf16* matrix, const bf16* gain, const float* x) {
    multiply<2 * INNER, HIDDEN, INNER>(matrix, gain, x, [=](int first, int) {
        return [=](float a, float b) { inner[first] = narrow(a / (1 + __expf(-a)) * b); };
    });
}

PRODUCT score(float* logits, const bf16* matrix, const bf16* gain, const float* x) {
    multiply<VOCABULARY, HIDDEN, 1>(matrix, gain, x, [=](int first, int second) {
        return [=](float a, float b) { logits[first] = a, logits[second] = b; };
    });
}

// Only one thread adds to each number, so the result is the same in every run. An atomic spares it a load.
template <int COLUMNS> __device__ __forceinline__ void add_product(float* x, const bf16* matrix, const bf16* from) {
    multiply<HIDDEN, COLUMNS, 1>(matrix, nullptr, from, [=](int first, int second) {
        return [=](float a, float b) { atomicAdd(x + first, a), atomicAdd(x + second, b); };
    });
}

PRODUCT add_attended(float* x, const bf16* matrix, const bf16* attended) { add_product<QUERIES>(x, matrix, attended); }

PRODUCT add_inner(float* x, const bf16* matrix, const bf16* inner) { add_product<INNER>(x, matrix, inner); }
