// The baseline of `resident/align`. It follows the example's `tile.cu`.

extern "C" __global__ void clear(int* scores, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) scores[i] = 0;
}

// A block for each tile of one anti-diagonal. Both sequences have `len` letters.
extern "C" __global__ void __launch_bounds__(32)
diagonal(const unsigned char* letters, int len, int height, int* scores, Scoring scoring, int first_row, int number) {
    const int width = 32 * TILE_COLUMNS, i = first_row + blockIdx.x;
    const int row = i * height, column = (number - i) * width;
    tile<TILE_COLUMNS>(letters + row, min(height, len - row), letters + len + column, min(width, len - column),
                       scores + column, scores + len + i * (height + 2), scoring);
}
