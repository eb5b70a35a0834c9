// Block i, of 32 threads, sums the 1,024 elements of input i. The headers list the inputs.
extern "C" __global__ void sums(unsigned* out
#include "parameters"
) {
    const unsigned* input = nullptr;
    switch (blockIdx.x) {
#include "cases"
    }
    unsigned sum = 0;
    for (int i = threadIdx.x; i < 1024; i += 32) sum += input[i];
    for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
    if (threadIdx.x == 0) out[blockIdx.x] = sum;
}
