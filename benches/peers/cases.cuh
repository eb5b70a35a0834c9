// The work that the C++ peers share with benches/gpu: kernels, shapes, checks and the report.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

typedef unsigned int u32;

#define CHECK(call) ensure((call) == cudaSuccess, #call)

inline void ensure(bool is_right, const char* what) {
    if (is_right) return;
    fprintf(stderr, "failed: %s (%s)\n", what, cudaGetErrorString(cudaGetLastError()));
    exit(1);
}

__global__ void increment(u32* x) { *x += 1; }

__host__ __device__ inline u32 blended(u32 left, u32 middle, u32 right) {
    return left + 3 * middle + 5 * right + 1;
}

__global__ void stencil(u32* out, const u32* left, const u32* middle, const u32* right) {
    *out = blended(*left, *middle, *right);
}

// The driver loads a kernel at its first use, which no case times.
inline void load_kernels() {
    cudaFuncAttributes attributes;
    CHECK(cudaFuncGetAttributes(&attributes, increment));
    CHECK(cudaFuncGetAttributes(&attributes, stencil));
}

struct Cells {
    u32* device;
    size_t len;

    explicit Cells(size_t len) : len(len) { CHECK(cudaMalloc(&device, len * sizeof(u32))); }
    Cells(const Cells&) = delete;
    ~Cells() { cudaFree(device); }

    void set(const std::vector<u32>& values) {
        CHECK(cudaMemcpy(device, values.data(), len * sizeof(u32), cudaMemcpyHostToDevice));
        CHECK(cudaDeviceSynchronize());
    }

    void expect(const std::vector<u32>& expected) const {
        std::vector<u32> values(len);
        CHECK(cudaMemcpy(values.data(), device, len * sizeof(u32), cudaMemcpyDeviceToHost));
        ensure(values == expected, "the results");
    }
};

// `width` counters, each incremented by a chain of `steps` kernels.
struct Chains {
    const char* name;
    int width, steps;
    Cells cells;

    Chains(const char* name, int width, int steps)
        : name(name), width(width), steps(steps), cells(width) {
        reset();
    }

    void reset() { cells.set(std::vector<u32>(width)); }
    void check(int runs) const { cells.expect(std::vector<u32>(width, runs * steps)); }
};

// A given row, and `steps` rows that are each made from the one before.
struct Stencil {
    static constexpr const char* name = "replay/stencil";
    static constexpr int width = 32, steps = 32;
    Cells cells{width * (steps + 1)};

    Stencil() { reset(); }

    static int index(int row, int column) { return row * width + std::clamp(column, 0, width - 1); }
    u32* at(int row, int column) const { return cells.device + index(row, column); }

    std::vector<u32> given() const {
        std::vector<u32> values(cells.len);
        for (int column = 0; column < width; column++) values[column] = column;
        return values;
    }

    void reset() { cells.set(given()); }

    void check(int) const {
        auto values = given();
        for (int row = 1; row <= steps; row++) {
            for (int column = 0; column < width; column++) {
                auto above = [&](int shift) { return values[index(row - 1, column + shift)]; };
                values[index(row, column)] = blended(above(-1), above(0), above(1));
            }
        }
        cells.expect(values);
    }
};

template <class Replay> void each_replayed_case(Replay replay) {
    replay(Chains("replay/chain", 1, 1000));
    replay(Chains("replay/independent", 1000, 1));
    replay(Stencil());
}

inline Chains case_run_once() { return Chains("once/wide", 8, 1250); }

struct Timer {
    std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();

    double micros() const {
        return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
    }
};

struct Peer {
    const char* name;
    std::string version;

    // Prints the median of the times that `run` returns, after `unused` runs that do not count.
    template <class Work, class Run>
    void measure(Work& work, const char* how, int unused, int counted, Run run) const {
        work.reset();
        std::vector<double> times;
        for (int turn = 0; turn < unused + counted; turn++) {
            double micros = run();
            if (turn >= unused) times.push_back(micros);
        }
        work.check(unused + counted);
        std::sort(times.begin(), times.end());
        printf("{\"case\":\"%s\",\"peer\":\"%s\",\"version\":\"%s\",\"how\":\"%s\",\"us\":%.2f}\n",
               work.name, name, version.c_str(), how, times[times.size() / 2]);
        fflush(stdout);
    }

    // `launch` replays a graph and blocks until it has ended.
    template <class Work, class Launch> void replay(Work& work, Launch launch) const {
        measure(work, "graph", 10, 151, [&] {
            Timer timer;
            launch();
            return timer.micros();
        });
    }

    // `run` builds and runs, and stops its own timer, so that tearing down is left out.
    template <class Run> void once(Chains& work, const char* how, Run run) const {
        measure(work, how, 1, 7, run);
    }
};
