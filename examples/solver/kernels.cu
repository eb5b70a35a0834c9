// One turn of conjugate gradient, in three kernels of 256 blocks of 256 threads. A dot product is
// left as one part for each block, and every block of the next kernel adds the parts up.
typedef unsigned int u32;

#define EACH(i, n) for (u32 i = blockIdx.x * 256 + threadIdx.x; i < (n); i += 256 * 256)

// Gives every thread the sum over its block.
__device__ double total(double value) {
    __shared__ double warps[8];
    for (int lanes = 16; lanes > 0; lanes /= 2) value += __shfl_xor_sync(~0u, value, lanes);
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    double sum = 0;
    for (int warp = 0; warp < 8; warp++) sum += warps[warp];
    return sum;
}

// q = A p, with the parts of p . q.
extern "C" __global__ void apply(const double* p, double* q, double* pq, u32 side) {
    double sum = 0;
    EACH(i, side * side) {
        u32 x = i % side, y = i / side;
        double around = (x > 0 ? p[i - 1] : 0) + (x + 1 < side ? p[i + 1] : 0) +
                        (y > 0 ? p[i - side] : 0) + (y + 1 < side ? p[i + side] : 0);
        double own = p[i], value = 4 * own - around;
        q[i] = value;
        sum += own * value;
    }
    sum = total(sum);
    if (threadIdx.x == 0) pq[blockIdx.x] = sum;
}

// Steps along p, with the parts of the new r . r. It keeps the old one.
extern "C" __global__ void advance(double* x, double* r, const double* p, const double* q,
                                   const double* pq, const double* rr, double* old, double* parts, u32 n) {
    double before = *rr, alpha = before / total(pq[threadIdx.x]), sum = 0;
    EACH(i, n) {
        double residual = r[i] - alpha * q[i];
        x[i] += alpha * p[i];
        r[i] = residual;
        sum += residual * residual;
    }
    sum = total(sum);
    if (threadIdx.x == 0) parts[blockIdx.x] = sum;
    if (threadIdx.x == 0 && blockIdx.x == 0) *old = before;
}

// Makes the next direction, and says whether r . r is still above the limit.
extern "C" __global__ void turn(double* p, const double* r, const double* parts, const double* old,
                                double* rr, u32* goes_on, u32* turns, double limit, u32 n) {
    double before = *old, now = total(parts[threadIdx.x]);
    EACH(i, n) p[i] = r[i] + now / before * p[i];
    if (threadIdx.x == 0 && blockIdx.x == 0) {
        *rr = now;
        *goes_on = now > limit;
        *turns += 1;
    }
}
