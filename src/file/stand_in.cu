// Stands in for an op of a graph file: hashes all that it reads, fills all that it writes from that
// hash, and lasts the op's cost. `stand_in.rs` lays out the launches, and has the twin.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

// These must match `stand_in.rs`.
const int THREADS = 512, MAX_BLOCKS = 128, MAX_LANES = 64, SPANS = 4;
const u64 STRIDE = 0x9e3779b97f4a7c15ull, MAX_NANOS = 60000000000ull;

struct Span { u64 bytes, rows, pitch, key; };

struct Step {
    Span spans[SPANS];
    u64 nanos;
    u32 lane, reads, writes, is_first, has_sums, unused;
};

// The start time and running sums that pass between an op's launches. A lane runs one op at a time.
__device__ u64 starts[MAX_LANES];
__device__ u64 sums[MAX_LANES][MAX_BLOCKS];

__device__ u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

__device__ u64 mix(u64 x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
    return x ^ (x >> 31);
}

// Sums `value` over the block. Every thread must call this, and gets the total.
__device__ u64 block_sum(u64 value) {
    __shared__ u64 of_warp[THREADS / 32];
    for (int step = 16; step > 0; step /= 2) value += __shfl_down_sync(0xffffffffu, value, step);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    u64 total = 0;
    for (int warp = 0; warp < THREADS / 32; warp++) total += of_warp[warp];
    __syncthreads();
    return total;
}

// Visits this thread's share of a span's words: their address, their size and their key. A word
// has 8 bytes, or fewer at the end of a row.
template <class Visit> __device__ __forceinline__ void each_word(u8* base, Span span, Visit visit) {
    u64 per_row = (span.bytes + 7) / 8, words = per_row * span.rows;
    u64 first = (u64)blockIdx.x * THREADS + threadIdx.x, threads = (u64)gridDim.x * THREADS;
    if (span.rows == 1 && ((u64)base | span.bytes) % 8 == 0) {
#pragma unroll 4
        for (u64 index = first; index < words; index += threads)
            visit(base + index * 8, 8, true, span.key + index * STRIDE);
        return;
    }
    for (u64 index = first; index < words; index += threads) {
        u64 row = span.rows == 1 ? 0 : index / per_row, column = (index - row * per_row) * 8;
        u8* at = base + row * span.pitch + column;
        int size = span.bytes - column < 8 ? (int)(span.bytes - column) : 8;
        visit(at, size, size == 8 && (u64)at % 8 == 0, span.key + index * STRIDE);
    }
}

// The first `reads` spans are read and the next `writes` are written. Only a single-block launch
// does both, and all launches of an op have the same number of blocks.
__global__ void __launch_bounds__(THREADS) stand_in(Step step, u8* a, u8* b, u8* c, u8* d) {
    u8* bases[SPANS] = {a, b, c, d};
    bool is_leader = blockIdx.x == 0 && threadIdx.x == 0;
    if (is_leader && step.is_first) starts[step.lane] = now();

    if (step.reads > 0) {
        u64 sum = 0;
#pragma unroll
        for (int span = 0; span < SPANS; span++) {
            if (span >= step.reads) continue;
            each_word(bases[span], step.spans[span], [&](u8* at, int size, bool is_whole, u64 key) {
                u64 word = 0;
                if (is_whole) word = *(u64*)at;
                else for (int byte = 0; byte < size; byte++) word |= (u64)at[byte] << (8 * byte);
                sum += mix(word + key);
            });
        }
        sum = block_sum(sum);
        u64* mine = &sums[step.lane][blockIdx.x];
        if (threadIdx.x == 0) *mine = step.is_first ? sum : *mine + sum;
        __syncthreads();
    }

    if (step.writes > 0) {
        bool has_one = step.has_sums && threadIdx.x < gridDim.x;
        u64 seed = mix(block_sum(has_one ? sums[step.lane][threadIdx.x] : 0));
#pragma unroll
        for (int span = 0; span < SPANS; span++) {
            if (span < step.reads || span >= step.reads + step.writes) continue;
            each_word(bases[span], step.spans[span], [&](u8* at, int size, bool is_whole, u64 key) {
                u64 word = mix(seed + key);
                if (is_whole) *(u64*)at = word;
                else for (int byte = 0; byte < size; byte++) at[byte] = (u8)(word >> (8 * byte));
            });
        }
    }

    if (is_leader) {
        u64 start = starts[step.lane], nanos = min(step.nanos, MAX_NANOS);
        while (now() - start < nanos) {}
    }
}
