// The image kernels, in integers so that every device gives the same bytes. One thread takes a pixel.

typedef unsigned char u8;
typedef unsigned int u32;

#define FOR_THIS_PIXEL(n) \
    u32 i = blockIdx.x * blockDim.x + threadIdx.x; \
    if (i >= n) return;

// A neighbour of pixel i, or the nearest pixel to it within the image.
__device__ int near(const u8* image, u32 n, u32 width, u32 i, int dx, int dy) {
    int x = min(max((int)(i % width) + dx, 0), (int)width - 1);
    int y = min(max((int)(i / width) + dy, 0), (int)(n / width) - 1);
    return image[min(y * width + x, n - 1)];
}

__global__ void grey(const u8* rgb, u8* out, u32 n) {
    FOR_THIS_PIXEL(n)
    out[i] = (77 * rgb[3 * i] + 150 * rgb[3 * i + 1] + 29 * rgb[3 * i + 2] + 128) >> 8;
}

// A 5 x 5 binomial filter.
__global__ void blur(const u8* image, u8* out, u32 n, u32 width) {
    FOR_THIS_PIXEL(n)
    const int weights[] = {1, 4, 6, 4, 1};
    int sum = 128;
    for (int dy = -2; dy <= 2; dy++)
        for (int dx = -2; dx <= 2; dx++) sum += weights[dy + 2] * weights[dx + 2] * near(image, n, width, i, dx, dy);
    out[i] = sum >> 8;
}

// The Sobel gradient's |x| + |y|, cut off at 255.
__global__ void edges(const u8* image, u8* out, u32 n, u32 width) {
    FOR_THIS_PIXEL(n)
    int across = 0, down = 0;
    for (int d = -1; d <= 1; d++) {
        across += (2 - abs(d)) * (near(image, n, width, i, 1, d) - near(image, n, width, i, -1, d));
        down += (2 - abs(d)) * (near(image, n, width, i, d, 1) - near(image, n, width, i, d, -1));
    }
    out[i] = min(abs(across) + abs(down), 255);
}

// Adds to 256 bins. Any number of blocks of 256 threads covers the image.
__global__ void histogram(const u8* image, u32* bins, u32 n) {
    __shared__ u32 own[256];
    own[threadIdx.x] = 0;
    __syncthreads();
    for (u32 i = blockIdx.x * 256 + threadIdx.x; i < n; i += gridDim.x * 256) atomicAdd(&own[image[i]], 1);
    __syncthreads();
    atomicAdd(&bins[threadIdx.x], own[threadIdx.x]);
}
