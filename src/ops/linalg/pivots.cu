// Gives cuSOLVER's factorisations the status that LAPACK's have.

// Lowers `info` to the first pivot on the factor's diagonal that is NaN, as cuSOLVER lets those pass.
// `info` counts from 1, and is 0 if nothing has failed. It takes one block.
template <class T> __global__ void find_nan_pivot(const T* factor, size_t pitch, unsigned n, unsigned* info) {
    for (unsigned pivot = threadIdx.x; pivot < n; pivot += blockDim.x) {
        T value = factor[pivot * (pitch + 1)];
        if (value == value) continue;
        if (atomicCAS(info, 0, pivot + 1) != 0) atomicMin(info, pivot + 1);
        return;
    }
}
