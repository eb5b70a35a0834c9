// The kernels of `launches.rs`. Random programs use `copy_tiles`.

#include <cooperative_groups.h>
#include <stdint.h>

struct Span { uint32_t* data; int len; };
struct Nested { unsigned char shift; Span to; const uint32_t* from; size_t skip; uint32_t factor; };

__global__ void nested(uint32_t before, Nested it, uint32_t after) {
    if (threadIdx.x < it.to.len)
        it.to.data[threadIdx.x] = (it.from[it.skip + threadIdx.x] * it.factor << it.shift) + before - after;
}

// Each block reads what the next one wrote.
__global__ void rotate(uint32_t* to, uint32_t* scratch, uint32_t salt) {
    scratch[blockIdx.x] = blockIdx.x + salt;
    cooperative_groups::this_grid().sync();
    to[blockIdx.x] = scratch[(blockIdx.x + 1) % gridDim.x];
}

// Reads `early` at once, and adds it to `to` a while after its wait.
__global__ void add_early(uint32_t* to, const uint32_t* early, uint32_t micros) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
    const uint32_t amount = *(const volatile uint32_t*)early;
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    for (long long start = clock64(); clock64() - start < micros * 1000ll;) {}
    *to += amount;
}

__global__ void beside(uint32_t* to) { *to += 1; }

#if __CUDA_ARCH__ >= 900

__global__ void cluster_size(uint32_t* to) { to[blockIdx.x] = cooperative_groups::this_cluster().num_blocks(); }

struct alignas(64) TensorMap { unsigned char opaque[128]; };
struct Tiles { int first_row; TensorMap map; uint32_t* to; };

// Loads a tile of 8 rows of 16 elements, at this row and column.
__device__ void load_tile(const TensorMap* map, int row, int column, uint32_t* to) {
    __shared__ alignas(128) uint32_t tile[8 * 16];
    __shared__ uint64_t arrived;
    const uint32_t at = __cvta_generic_to_shared(tile), barrier = __cvta_generic_to_shared(&arrived);
    if (threadIdx.x == 0) {
        asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(barrier) : "memory");
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 512;" ::"r"(barrier) : "memory");
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%4, %2}], [%3];"
                     ::"r"(at), "l"(map), "r"(row), "r"(barrier), "r"(column) : "memory");
    }
    __syncthreads();
    for (uint32_t done = 0, tries = 0; !done && tries < 1000; tries++)
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0, 1000000; selp.u32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(barrier) : "memory");
    to[threadIdx.x] = tile[threadIdx.x];
}

__global__ void tile(int row, const __grid_constant__ TensorMap map, uint32_t* to) { load_tile(&map, row, 16, to); }
__global__ void tile_in_struct(const __grid_constant__ Tiles it) { load_tile(&it.map, it.first_row, 16, it.to); }
__global__ void copy_tiles(const __grid_constant__ TensorMap map, uint32_t* to) { load_tile(&map, 8 * blockIdx.x, 0, to + 128 * blockIdx.x); }

#endif
