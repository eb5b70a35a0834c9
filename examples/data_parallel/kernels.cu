// The activation, x / (1 + |x|), and its gradient. `model.rs` has their twins.

__global__ void squash(float* x, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] /= 1 + fabsf(x[i]);
}

// `y` is what `squash` made.
__global__ void unsquash(float* gradient, const float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) gradient[i] *= (1 - fabsf(y[i])) * (1 - fabsf(y[i]));
}
