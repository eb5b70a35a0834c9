// What a BERT encoder needs beside cuBLAS. `twins.rs` does the same on the CPU, but for `product`.
typedef unsigned int u32;

const int HIDDEN = 384, HEAD = 32, INNER = 1536;
const int QUERIES = 32, KEYS = 128;

__device__ float warp_sum(float value) {
    for (int lanes = 16; lanes > 0; lanes /= 2) value += __shfl_xor_sync(~0u, value, lanes);
    return value;
}

__device__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ float4 four(float value) { return {value, value, value, value}; }
__device__ float total(float4 a) { return a.x + a.y + a.z + a.w; }

// A warp has a token. Lane l has its groups of four l, l + 32 and l + 64. `norm` is a scale, then a shift.
__device__ void normalise(float4* out, float4 (&row)[3], const float4* norm) {
    float mean = warp_sum(total(row[0] + row[1] + row[2])) / HIDDEN;
    for (float4& part : row) part = part + four(-mean);
    float scale = rsqrtf(warp_sum(total(row[0] * row[0] + row[1] * row[1] + row[2] * row[2])) / HIDDEN + 1e-12f);
    for (int k = 0, at = threadIdx.x % 32; k < 3; k++, at += 32) out[at] = row[k] * four(scale) * norm[at] + norm[96 + at];
}

// A token is its position times 65,536 plus its id. `rest` is the two token types, then the norm.
extern "C" __global__ void look_up(float4* x, const u32* tokens, const float4* words, const float4* positions,
                                   const float4* rest, u32 count) {
    u32 token = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    if (token >= count) return;
    u32 id = tokens[token] & 0xffff, position = tokens[token] >> 16;
    float4 row[3];
    for (int k = 0, at = threadIdx.x % 32; k < 3; k++, at += 32) row[k] = words[id * 96 + at] + positions[position * 96 + at] + rest[at];
    normalise(x + token * 96, row, rest + 2 * 96);
}

// x times the transpose of w, for a few tokens, which cuBLAS spreads over too few multiprocessors. A
// block has 32 tokens, 32 outputs and one part of 384 inputs, and each of its eight warps 48 of those.
// A token gets a row of the result for each part.
extern "C" __global__ __launch_bounds__(256, 2) void product(float* out, const float4* x, const float4* w) {
    extern __shared__ float4 staged[];
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, pitch = gridDim.z * 96, first = blockIdx.z * 96 + warp * 12;
    // The thirteenth column keeps neighbouring rows in different banks.
    float4 *a = staged + warp * 2 * 32 * 13, *b = a + 32 * 13, loaded[2][12];
#pragma unroll
    for (int n = 0, at = lane; n < 12; n++, at += 32) {
        loaded[0][n] = x[(blockIdx.x * 32 + at / 12) * pitch + first + at % 12];
        loaded[1][n] = w[(blockIdx.y * 32 + at / 12) * pitch + first + at % 12];
    }
#pragma unroll
    for (int n = 0, at = lane; n < 12; n++, at += 32) a[at + at / 12] = loaded[0][n], b[at + at / 12] = loaded[1][n];
    __syncwarp();
    float sum[8][4] = {};
#pragma unroll 2
    for (int k = 0; k < 12; k++) {
        float4 columns[4];
        for (int j = 0; j < 4; j++) columns[j] = b[(lane % 8 + 8 * j) * 13 + k];
        for (int i = 0; i < 8; i++) {
            float4 row = a[(lane / 8 + 4 * i) * 13 + k];
            for (int j = 0; j < 4; j++)
                sum[i][j] = fmaf(row.x, columns[j].x, fmaf(row.y, columns[j].y, fmaf(row.z, columns[j].z, fmaf(row.w, columns[j].w, sum[i][j]))));
        }
    }
    __syncwarp();
    for (int i = 0; i < 8; i++)
        for (int j = 0; j < 4; j++) ((float*)a)[(lane / 8 + 4 * i) * 40 + lane % 8 + 8 * j] = sum[i][j];
    __syncthreads();
    float4 whole = four(0);
    const int token = threadIdx.x / 8, group = threadIdx.x % 8;
    for (int other = 0; other < 8; other++) whole = whole + staged[other * 2 * 32 * 13 + token * 10 + group];
    ((float4*)out)[(((blockIdx.x * 32 + token) * gridDim.z + blockIdx.z) * gridDim.y + blockIdx.y) * 8 + group] = whole;
}

// x = norm(x + y + bias), where a token of y is the sum of `parts` rows. `rest` is the bias, then the norm.
extern "C" __global__ void add_norm(float4* x, const float4* y, const float4* rest, u32 count, u32 parts) {
    u32 token = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    if (token >= count) return;
    float4 row[3];
    for (int k = 0, at = threadIdx.x % 32; k < 3; k++, at += 32) row[k] = x[token * 96 + at] + rest[at];
    for (int part = 0; part < parts; part++)
        for (int k = 0, at = threadIdx.x % 32; k < 3; k++, at += 32) row[k] = row[k] + y[(token * parts + part) * 96 + at];
    normalise(x + token * 96, row, rest + 96);
}

__device__ float smooth(float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }

extern "C" __global__ void gelu(float4* x, const float4* bias, u32 count) {
    u32 at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= count * (INNER / 4)) return;
    float4 sum = x[at] + bias[at % (INNER / 4)];
    x[at] = {smooth(sum.x), smooth(sum.y), smooth(sum.z), smooth(sum.w)};
}

// A block has one head and one tile: a sentence's start and length, and the first of 32 queries. Four
// threads share a query, each with every fourth key and a running softmax of its own.
extern "C" __global__ __launch_bounds__(4 * QUERIES) void attend(float4* out, const float4* qkv, const float4* bias, const u32* tiles) {
    // The ninth column keeps the four threads' keys in different banks.
    __shared__ float4 keys[KEYS][9], values[KEYS][9];
    const int head = blockIdx.y * (HEAD / 4), part = threadIdx.x % 4;
    const int start = tiles[3 * blockIdx.x], len = tiles[3 * blockIdx.x + 1], own = tiles[3 * blockIdx.x + 2] + threadIdx.x / 4;
    float4 query[8], sum[8];
    for (int d = 0; d < 8; d++) {
        query[d] = (qkv[(start + min(own, len - 1)) * 288 + head + d] + bias[head + d]) * four(0.17677669f);
        sum[d] = four(0);
    }
    float most = -1e30f, weight = 0;
    for (int first = 0; first < len; first += KEYS) {
        int count = min(KEYS, len - first);
        __syncthreads();
        for (int at = threadIdx.x; at < count * 8; at += 4 * QUERIES) {
            // The keys' bias adds the same to every score, and so changes nothing.
            const float4* row = qkv + (start + first + at / 8) * 288 + head + at % 8;
            keys[at / 8][at % 8] = row[96];
            values[at / 8][at % 8] = row[192];
        }
        __syncthreads();
        for (int key = part; key < count; key += 4) {
            float4 products = four(0);
            for (int d = 0; d < 8; d++) products = products + query[d] * keys[key][d];
            float score = total(products);
            if (score > most) {
                float shrink = __expf(most - score);
                most = score;
                weight *= shrink;
                for (int d = 0; d < 8; d++) sum[d] = sum[d] * four(shrink);
            }
            float share = __expf(score - most);
            weight += share;
            for (int d = 0; d < 8; d++) sum[d] = sum[d] + four(share) * values[key][d];
        }
    }
    auto of_four = [](float value) {
        value += __shfl_xor_sync(~0u, value, 1);
        return value + __shfl_xor_sync(~0u, value, 2);
    };
    float overall = fmaxf(most, __shfl_xor_sync(~0u, most, 1));
    float scale = __expf(most - fmaxf(overall, __shfl_xor_sync(~0u, overall, 2)));
    scale /= of_four(weight * scale);
    for (int d = 0; d < 8; d++) {
        float4 mine = sum[d] * four(scale), whole = {of_four(mine.x), of_four(mine.y), of_four(mine.z), of_four(mine.w)};
        if (d % 4 == part && own < len) out[(start + own) * 96 + head + d] = whole + bias[192 + head + d];
    }
}

// A block of 384 threads has a sentence's start and length, and makes the unit vector along its mean.
extern "C" __global__ void pool(float* out, const float* x, const u32* spans) {
    __shared__ float warps[HIDDEN / 32];
    const float* column = x + spans[2 * blockIdx.x] * HIDDEN + threadIdx.x;
    float sum = 0;
#pragma unroll 16
    for (int token = 0, len = spans[2 * blockIdx.x + 1]; token < len; token++) sum += column[token * HIDDEN];
    float squares = warp_sum(sum * sum);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = 0;
    for (float each : warps) squares += each;
    out[blockIdx.x * HIDDEN + threadIdx.x] = sum / fmaxf(sqrtf(squares), 1e-12f);
}
