// One tile of the Smith-Waterman matrix, by one warp. `wavefront.rs` has its twin.

struct Scoring { int same, different, gap; };

// A thread has COLUMNS columns, and is one row behind the thread to its left.
//
// `top` holds the scores above the tile, and gets its last row. `side` holds the best score so far in
// this row of tiles, the score at the corner, and the scores left of the tile; it gets the same for
// the next tile.
template <int COLUMNS>
__device__ void tile(const unsigned char* down, int height, const unsigned char* across, int width,
                     int* top, int* side, Scoring scoring) {
    // For each row, its letter and the score left of it. There are 32 spare entries at each end.
    extern __shared__ int2 rows[];
    const int thread = threadIdx.x, first = thread * COLUMNS;

    // Columns past the end match no letter, so they never hold the best score.
    int letters[COLUMNS], above[COLUMNS];
#pragma unroll
    for (int k = 0; k < COLUMNS; k++) {
        letters[k] = first + k < width ? across[first + k] : -1;
        above[k] = first + k < width ? top[first + k] : 0;
    }
    int best = side[0], corner = side[1];
    for (int start = 0; start < height; start += 128) {
        int2 entries[4];
#pragma unroll
        for (int k = 0; k < 4; k++) {
            const int row = min(start + 32 * k + thread, height - 1);
            entries[k] = make_int2(down[row], side[2 + row]);
        }
#pragma unroll
        for (int k = 0; k < 4; k++) rows[32 + min(start + 32 * k + thread, height - 1)] = entries[k];
    }
    __syncwarp();

    int diagonal = __shfl_up_sync(~0u, above[COLUMNS - 1], 1);
    if (thread == 0) diagonal = corner;
    if (thread == 31) side[1] = above[COLUMNS - 1];
    int2 next = rows[32 - thread];
    auto step = [&](int row, bool is_inside) {
        const int2 entry = next;
        next = rows[33 + row];
        int left = __shfl_up_sync(~0u, above[COLUMNS - 1], 1);
        if (thread == 0) left = entry.y;
        int before = diagonal;
        if (is_inside) diagonal = left;
#pragma unroll
        for (int k = 0; k < COLUMNS; k++) {
            int paired = before + (letters[k] == entry.x ? scoring.same : scoring.different);
            before = above[k];
            left = __viaddmax_s32(left, scoring.gap, __viaddmax_s32_relu(before, scoring.gap, paired));
            above[k] = is_inside ? left : before;
            best = max(best, above[k]);
        }
        if (thread == 31 && is_inside) side[2 + row] = left;
    };
    // Only while the warp fills and drains is any thread outside the tile.
    int time = 0;
#pragma unroll 4
    for (; time < 32; time++) step(time - thread, (unsigned)(time - thread) < height);
#pragma unroll 4
    for (; time < height; time++) step(time - thread, true);
#pragma unroll 4
    for (; time < height + 31; time++) step(time - thread, (unsigned)(time - thread) < height);

#pragma unroll
    for (int k = 0; k < COLUMNS; k++)
        if (first + k < width) top[first + k] = above[k];
#if __CUDA_ARCH__ >= 800
    best = __reduce_max_sync(~0u, best);
#else
    for (int reach = 16; reach > 0; reach /= 2) best = max(best, __shfl_xor_sync(~0u, best, reach));
#endif
    if (thread == 0) side[0] = best;
}
