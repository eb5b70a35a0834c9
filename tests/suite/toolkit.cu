// Kernels on the toolkit's own libraries. Each block has 128 threads and a tile of 256 elements.

#include <stdint.h>

#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cub/block/block_radix_sort.cuh>
#include <mma.h>

namespace cg = cooperative_groups;

__global__ void sort_tiles(uint32_t* x) {
    using Sort = cub::BlockRadixSort<uint32_t, 128, 2>;
    __shared__ Sort::TempStorage shared;
    x += 256 * blockIdx.x + 2 * threadIdx.x;
    uint32_t keys[2] = {x[0], x[1]};
    Sort(shared).Sort(keys);
    x[0] = keys[0];
    x[1] = keys[1];
}

__global__ void sum_warps(uint32_t* sums, const uint32_t* x) {
    auto warp = cg::tiled_partition<32>(cg::this_thread_block());
    size_t at = cg::this_grid().thread_rank();
    uint32_t sum = cg::reduce(warp, x[2 * at] + x[2 * at + 1], cg::plus<uint32_t>());
    if (warp.thread_rank() == 0) sums[at / 32] = sum;
}

// Multiplies a tile, as a matrix of 16 by 16, by itself.
__global__ void square_tiles(float* squares, const uint32_t* x) {
    using namespace nvcuda::wmma;
    __shared__ __align__(32) half tile[256];
    for (int at = threadIdx.x; at < 256; at += 128) tile[at] = __uint2half_rn(x[256 * blockIdx.x + at]);
    __syncthreads();
    if (threadIdx.x >= 32) return;
    fragment<matrix_a, 16, 16, 16, half, row_major> left;
    fragment<matrix_b, 16, 16, 16, half, row_major> right;
    fragment<accumulator, 16, 16, 16, float> product;
    load_matrix_sync(left, tile, 16);
    load_matrix_sync(right, tile, 16);
    fill_fragment(product, 0.0f);
    mma_sync(product, left, right, product);
    store_matrix_sync(squares + 256 * blockIdx.x, product, 16, mem_row_major);
}
