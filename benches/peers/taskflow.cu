// The cases on Taskflow's `cudaGraph`, with the edges that the data asks for.

#include <taskflow/cuda/cudaflow.hpp>

#include "cases.cuh"

void add(tf::cudaGraph& graph, Chains& work) {
    std::vector<tf::cudaTask> last(work.width);
    for (int step = 0; step < work.steps; step++) {
        for (int chain = 0; chain < work.width; chain++) {
            auto task = graph.kernel(1, 1, 0, increment, work.cells.device + chain);
            if (step > 0) task.succeed(last[chain]);
            last[chain] = task;
        }
    }
}

void add(tf::cudaGraph& graph, Stencil& work) {
    std::vector<tf::cudaTask> tasks(work.cells.len);
    for (int row = 1; row <= work.steps; row++) {
        for (int column = 0; column < work.width; column++) {
            auto from = [&](int shift) -> const u32* { return work.at(row - 1, column + shift); };
            auto& task = tasks[work.index(row, column)];
            task = graph.kernel(1, 1, 0, stencil, work.at(row, column), from(-1), from(0), from(1));
            if (row == 1) continue;
            for (int above = work.index(row - 1, column - 1); above <= work.index(row - 1, column + 1); above++) {
                task.succeed(tasks[above]);
            }
        }
    }
}

int main() {
    const Peer peer{"Taskflow", tf::version()};
    load_kernels();
    cudaStream_t raw;
    CHECK(cudaStreamCreateWithFlags(&raw, cudaStreamNonBlocking));
    tf::cudaStream stream(raw);

    auto replay = [&](auto&& work) {
        tf::cudaGraph graph;
        add(graph, work);
        tf::cudaGraphExec instance(graph);
        peer.replay(work, [&] { stream.run(instance).synchronize(); });
    };
    each_replayed_case(replay);

    Chains wide = case_run_once();
    peer.once(wide, "graph", [&] {
        Timer timer;
        tf::cudaGraph graph;
        add(graph, wide);
        tf::cudaGraphExec instance(graph);
        stream.run(instance).synchronize();
        return timer.micros();
    });
}
