// The cases on CUDASTF. Tokens order the tasks, so it moves and allocates no data of its own.

#include <cuda/experimental/stf.cuh>

#include "cases.cuh"

namespace stf = cuda::experimental::stf;

template <class Context> std::vector<stf::token> tokens(Context& context, size_t count) {
    std::vector<stf::token> all;
    while (all.size() < count) all.push_back(context.token());
    return all;
}

// `cuda_kernel` makes a kernel node of a graph, where `task` would capture a child graph.
template <class Context> std::vector<stf::token> add(Context& context, Chains& work) {
    auto chains = tokens(context, work.width);
    for (int step = 0; step < work.steps; step++) {
        for (int chain = 0; chain < work.width; chain++) {
            auto launch = [&] { return stf::cuda_kernel_desc(increment, 1, 1, 0, work.cells.device + chain); };
            if (step == 0) context.cuda_kernel(chains[chain].write())->*launch;
            else context.cuda_kernel(chains[chain].rw())->*launch;
        }
    }
    return chains;
}

template <class Context> std::vector<stf::token> add(Context& context, Stencil& work) {
    auto cells = tokens(context, work.cells.len);
    for (int row = 1; row <= work.steps; row++) {
        for (int column = 0; column < work.width; column++) {
            auto from = [&](int shift) -> const u32* { return work.at(row - 1, column + shift); };
            auto read = [&](int shift) { return cells[work.index(row - 1, column + shift)].read(); };
            auto task = [&](auto... reads) {
                context.cuda_kernel(cells[work.index(row, column)].write(), std::move(reads)...)->*[&] {
                    return stf::cuda_kernel_desc(stencil, 1, 1, 0, work.at(row, column), from(-1), from(0), from(1));
                };
            };
            if (row == 1) task();
            else if (column == 0) task(read(0), read(1));
            else if (column == work.width - 1) task(read(-1), read(0));
            else task(read(-1), read(0), read(1));
        }
    }
    return cells;
}

int main() {
    const Peer peer{"CUDASTF", std::to_string(CCCL_MAJOR_VERSION) + "." + std::to_string(CCCL_MINOR_VERSION) +
                                   "." + std::to_string(CCCL_PATCH_VERSION)};
    load_kernels();
    cudaStream_t stream;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    // One pool of streams serves every context.
    stf::async_resources_handle resources;

    auto replay = [&](auto&& work) {
        stf::graph_ctx context(resources);
        context.set_graph_cache_policy([] { return false; });
        auto kept = add(context, work);
        context.finalize();
        auto instance = context.get_exec_graph();
        peer.replay(work, [&] {
            CHECK(cudaGraphLaunch(*instance, stream));
            CHECK(cudaStreamSynchronize(stream));
        });
    };
    each_replayed_case(replay);

    Chains wide = case_run_once();
    peer.once(wide, "streams", [&] {
        Timer timer;
        stf::stream_ctx context(resources);
        auto kept = add(context, wide);
        CHECK(cudaStreamSynchronize(context.fence()));
        double micros = timer.micros();
        context.finalize();
        return micros;
    });
    peer.once(wide, "graph", [&] {
        Timer timer;
        stf::graph_ctx context(resources);
        // A graph that runs once is not in the cache.
        context.set_graph_cache_policy([] { return false; });
        auto kept = add(context, wide);
        context.finalize();
        return timer.micros();
    });
}
